"""The compiled kernel: the value that `compile` returns, the cache and bundles store, and the runtime launches."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

from .. import binaries
from .._linking.modules import Modules
from ..binaries import Binary, Resources
from ..target import Target
from . import map_uses
from .call_signature import ParameterName
from .map_uses import MapUses
from .parameters import Parameter
from .timeline_format import Profile

__all__ = ["CompiledKernel"]


class Location(NamedTuple):
    """A line of the user's source, given by its `file` and its `line` number."""

    file: str
    line: int


class FeatureUse(NamedTuple):
    """A feature of the instruction table, and where a kernel needs it."""

    feature: str
    location: Location


class Raise(NamedTuple):
    """An exception that a debug build reports, by its position in `CompiledKernel.raises`, counted from 1."""

    module: str
    name: str
    arguments: tuple[object, ...]
    function: str | None
    location: Location | None


@dataclass(frozen=True)
class LaunchNeeds:
    """A kernel's launch requirements: what a launch must provide besides the arguments."""

    tile_bytes: int = 0  # dynamic shared memory that tiles take, on top of what the launch asks for
    threads: int | None = None  # the exact size of a block
    cluster: tuple[int, int, int] | None = None
    cooperative: bool = False
    carveout: int | None = None
    max_registers: int | None = None  # holds again when PTX is JIT-compiled for a later GPU
    nrt: bool = False
    debug: bool = False  # the kernel leaves an error code in `<entry>__errcode__`
    checks: bool = False


@dataclass(frozen=True)
class CompiledKernel:
    """A kernel compiled for one signature and one target, as `compile` returns it.

    It is immutable data, which can be compared, hashed and pickled.

    Attributes:
        name: The qualified name of the Python function.
        entry: The kernel's symbol in the cubin.
        target: The target that it was compiled for.
        cubin: The linked machine code.
        parameters: The layout of each argument.
        needs: The launch requirements, such as the block size, the cluster shape and dynamic shared memory.
        resources: The registers and memory that the kernel uses.
        make_modules: A callable that gives `modules`. It is called only when they are first read.
        features: Each use of a feature, with its source line.
        raises: The exceptions that a debug build can report.
        advisories: The text of each `PerformanceWarning` that the build gave.
        from_cache: Whether the kernel was read from the disk cache.
        parameter_names: The names and defaults of the function's parameters. Only a bundle's kernels have them.
        recorded_map_uses: What `map_uses` was before `export` dropped the PTX that it is read from.
        profile: With `profile=True`, the path of its timeline and the meaning of its records.
    """

    name: str
    entry: str
    target: Target
    cubin: bytes = field(repr=False)
    parameters: tuple[Parameter, ...] = field(repr=False)
    needs: LaunchNeeds
    resources: Resources
    # This package always gives a `Modules`. It is not compared, as a stored kernel holds PTX in place of LTO-IR.
    make_modules: Callable[[], tuple[Binary, ...]] = field(repr=False, compare=False)
    features: tuple[FeatureUse, ...] = field(default=(), repr=False)
    raises: tuple[Raise, ...] = field(default=(), repr=False)
    advisories: tuple[str, ...] = field(default=(), repr=False)  # the text of each PerformanceWarning
    from_cache: bool = field(default=False, compare=False)
    parameter_names: tuple[ParameterName, ...] = field(default=(), repr=False, compare=False)
    recorded_map_uses: MapUses | None = field(default=None, repr=False, compare=False)
    profile: Profile | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        state = {each.name: getattr(self, each.name) for each in fields(self)}
        if "modules" in vars(self) or not isinstance(self.make_modules, Modules):  # a caller's function may not pickle
            state["make_modules"] = Modules(tuple(self.modules))
        return state

    @property
    def _reports(self) -> bool:
        """Whether the host waits for each launch, to read what the kernel has to tell."""
        return self.needs.debug or self.needs.checks or self.profile is not None

    @cached_property
    def modules(self) -> tuple[Binary, ...]:
        """The inputs for JIT-compiling the kernel for a later GPU: its PTX, and linked code that is not part of it.

        Under LTO, the first read costs a second link.
        """
        return self.make_modules()

    @cached_property
    def ptx(self) -> str:
        """The PTX of the kernel, followed by that of each linked input that has PTX."""
        return "\n".join(module.text for module in self.modules if module.kind == "ptx")

    @cached_property
    def map_uses(self) -> MapUses:
        """Which parameters of the PTX the kernel loads and stores through as tensor maps."""
        if not any(parameter.has_tensor_maps for parameter in self.parameters):
            return MapUses()
        return self.recorded_map_uses or map_uses.find(self.entry, self.modules, self.cubin)

    @cached_property
    def sass(self) -> str:
        """The machine code (SASS), as nvdisasm prints it."""
        return binaries.disassemble(self.cubin)
