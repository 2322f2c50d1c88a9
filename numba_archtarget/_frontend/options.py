"""The options of a kernel, checked and in one spelling."""

import difflib
import math
import operator
import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from .._numba import settings
from ..errors import CompileError

_CARVEOUTS = {"default": -1, "maxl1": 0, "maxshared": 100}
_MAX_THREADS = 1024
_MAX_CLUSTER_BLOCKS = 16
# `jit` takes these too, but they do not change a kernel's code.
_IGNORED = ("device", "extensions", "forceinline", "inline", "target")


@dataclass(frozen=True)
class Options:
    """Everything that changes the code of a kernel, besides its source, signature and target."""

    link: tuple[Any, ...] = ()
    debug: bool = False
    lineinfo: bool = False
    opt: bool = True
    fastmath: bool = False
    lto: bool = True
    max_registers: int | None = None
    launch_bounds: tuple[int, ...] | None = None
    carveout: int | None = None
    threads: int | None = None
    cluster: tuple[int, int, int] | None = None
    checks: bool = False
    cache: bool = False
    default_bits: int | None = None
    profile: bool | str = False  # or the path of the timeline

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """The options that these keyword arguments of `jit` ask for. None stands for the default."""
        values = {name: value for name, value in given.items() if value is not None and name not in _IGNORED}
        if unknown := values.keys() - _CONVERSIONS.keys():
            name = min(unknown)
            close = difflib.get_close_matches(name, [*_CONVERSIONS, *_IGNORED], n=1)
            hint = f"Did you mean {close[0]!r}?" if close else f"The options are {', '.join(_CONVERSIONS)}."
            raise TypeError(f"A kernel has no option {name!r}. {hint}")
        values = {name: _CONVERSIONS[name](value) for name, value in values.items()}
        values["carveout"] = values.pop("shared_memory_carveout", None)
        values.setdefault("debug", settings.default_debug())
        values.setdefault("opt", settings.default_opt() and not values["debug"])
        values.setdefault("lto", not values["debug"])
        return cls(**values)

    def __post_init__(self) -> None:
        if self.lto and self.debug:
            raise CompileError(
                "lto=True cannot be combined with debug=True: the link-time optimiser does not read Numba's debug "
                "information. Leave `lto` out, or use lineinfo=True to keep both LTO and source lines."
            )
        if self.profile and (self.debug or not self.opt):
            raise ValueError("profile=True measures optimised code, so it cannot be combined with debug or opt=False.")
        if self.threads and self.launch_bounds and self.launch_bounds[0] != self.threads:
            raise ValueError(f"threads={self.threads} contradicts launch_bounds={self.launch_bounds}. Make them agree.")
        if self.cluster and len(self.launch_bounds or ()) > 2:
            raise ValueError("`cluster` fixes the blocks of a cluster, so launch_bounds must not limit them too.")


def check_default_bits(given: Mapping[str, Any]) -> None:
    """Device functions have this option too, and never become `Options`."""
    bits = given.get("default_bits")
    if bits is not None and _default_bits(bits) == 32 and given.get("inline", "never") != "never":
        raise ValueError(
            "default_bits=32 cannot be combined with `inline`, which pastes the source. Use forceinline=True."
        )


def as_links(link: Any) -> tuple[Any, ...]:
    """The inputs in a `link=` argument, which may be one input by itself."""
    return tuple(link) if isinstance(link, list | tuple | set | frozenset) else (link,)


def _counts(name: str, value: Any, parts: str) -> tuple[int, ...]:
    counts = tuple(map(operator.index, value if isinstance(value, list | tuple) else [value]))
    if len(counts) > 3:
        raise ValueError(f"Got {len(counts)} {name}: {value}. At most three are supported: {parts}.")
    if not counts or min(counts) < 1:
        raise ValueError(f"The {name} must be positive, not {value}.")
    return counts


def _launch_bounds(value: Any) -> tuple[int, ...]:
    return _counts("launch bounds", value, "threads per block, blocks per SM and blocks per cluster")


def _cluster(value: Any) -> tuple[int, ...]:
    shape = (*_counts("cluster dimensions", value, "x, y and z"), 1, 1)[:3]
    if math.prod(shape) > _MAX_CLUSTER_BLOCKS:
        raise ValueError(f"A cluster has at most {_MAX_CLUSTER_BLOCKS} blocks, but {value} has {math.prod(shape)}.")
    return shape


def _threads(value: Any) -> int:
    if not 1 <= operator.index(value) <= _MAX_THREADS:
        raise ValueError(f"A block has 1 to {_MAX_THREADS} threads, not {value}.")
    return operator.index(value)


def _carveout(value: Any) -> int:
    percent = _CARVEOUTS.get(value.strip().lower()) if isinstance(value, str) else operator.index(value)
    if percent is None or not -1 <= percent <= 100:
        raise ValueError(f"shared_memory_carveout is -1 to 100, 'default', 'MaxL1' or 'MaxShared', not {value!r}.")
    return percent


def _default_bits(value: Any) -> int:
    if value not in (32, 64):
        raise ValueError(f"default_bits is 32 or 64, not {value!r}.")
    return int(value)


_CONVERSIONS: dict[str, Any] = {
    **{field.name: bool for field in fields(Options) if field.type is bool},
    "link": as_links,
    "max_registers": lambda value: operator.index(value) or None,
    "launch_bounds": _launch_bounds,
    "shared_memory_carveout": _carveout,
    "threads": _threads,
    "cluster": _cluster,
    "default_bits": _default_bits,
    "profile": lambda value: os.fspath(value) if isinstance(value, str | os.PathLike) else bool(value),
}
