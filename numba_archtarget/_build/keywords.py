"""The keyword arguments of `jit`, `compile`, `export` and `requirements`, as editors and type checkers see them."""

import os
from collections.abc import Sequence
from typing import Any, TypedDict

from ..target import Spelling


class KernelOptions(TypedDict, total=False):
    """The options of a kernel, which `jit` describes. None stands for an option's default."""

    threads: int | None
    cluster: int | Sequence[int] | None
    checks: bool | None
    default_bits: int | None
    profile: bool | str | os.PathLike[str] | None
    link: Any
    debug: bool | None
    lineinfo: bool | None
    opt: bool | None
    fastmath: bool | None
    lto: bool | None
    max_registers: int | None
    launch_bounds: int | Sequence[int] | None
    shared_memory_carveout: int | str | None
    cache: bool | None
    device: bool | None
    inline: Any
    forceinline: bool | None
    extensions: Sequence[Any] | None


class TargetedOptions(KernelOptions, total=False):
    """The same for a function that chooses targets by itself, and so takes `target` only to ignore it."""

    target: Spelling | None
