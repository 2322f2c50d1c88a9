"""The compile that this thread is in."""

from contextvars import ContextVar
from typing import NamedTuple

from ..target import Target


class Variant(NamedTuple):
    """All that a kernel imposes on the functions it calls. Each variant has its own code for each of them."""

    target: Target
    checks: bool = False
    every_line: bool = False  # each function has line information, whatever its own options
    profile: bool = False


class Compile(NamedTuple):
    """A compile in progress, with the words that its errors need."""

    variant: Variant
    name: str
    reason: str


current_compile: ContextVar[Compile | None] = ContextVar("current_compile", default=None)
every_line: ContextVar[bool] = ContextVar("every_line", default=False)
