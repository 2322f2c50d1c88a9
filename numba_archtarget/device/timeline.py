"""Named ranges for the timeline of `profile=True`. Without that option they are no code at all."""

from .._frontend import timeline
from ._core.definition import Constant, Steps, instruction

__all__ = ["begin", "end"]


@instruction()
def begin(name: Constant[str]) -> Steps:
    """Starts a range of this warp's time. Ranges may nest."""
    code = yield None
    timeline.mark(code.builder, "begin", name)


@instruction()
def end(name: Constant[str]) -> Steps:
    """Ends the range of this name that began last. One that is never ended lasts until the warp exits."""
    code = yield None
    timeline.mark(code.builder, "end", name)
