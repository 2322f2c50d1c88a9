"""Programmatic dependent launch (PDL).

A kernel launched with `dependent=True` may start before the previous kernel of its stream has ended.
"""

from ._core.definition import Steps, instruction
from ._core.ptx import emit

__all__ = ["launch_dependents", "wait"]


@instruction()
def launch_dependents() -> Steps:
    """Lets the next kernel of the stream start, once every block has called this or ended.

    Call it after `wait`. Otherwise the next kernel may overlap the previous one too.
    """
    code = yield None
    emit(code, "griddepcontrol.launch_dependents;", convergent=False)


@instruction()
def wait() -> Steps:
    """Waits until the previous kernel has ended and its writes are visible. In a launch without PDL it does nothing."""
    code = yield None
    with code.timed():
        emit(code, "griddepcontrol.wait;", convergent=False)
