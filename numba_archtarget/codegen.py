"""Python to NVVM IR for one target, with the list of what must be linked to it."""

import contextlib
import functools
import math
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cuda import pathfinder
from llvmlite import ir
from numba.cuda import types

from . import features, linker, nvvm
from ._frontend import block, by_value, kernel_state, link_inputs, narrow_casts, nvmath_target, timeline
from ._frontend.options import Options
from ._linking import early_reads
from ._linking.resolving import PrototypeError
from ._model.compile_context import Compile, Variant, every_line
from ._model.compiled_kernel import CompiledKernel, FeatureUse, LaunchNeeds, Location, Raise
from ._model.listings import Listings
from ._model.timeline_format import Profile
from ._numba import settings
from ._numba.compiler import frontend
from ._numba.compiler.lowered import ByValue, Lowered, entry_name, normalize_signature
from ._numba.types import TensorMapType
from .binaries import Binary
from .binaries.symbols import Prototype
from .errors import CompileError, PerformanceWarning, TargetError
from .linker import Declaration
from .nvrtc import Source
from .target import Target

_I32 = ir.IntType(32)
_TENSOR_MAP_ALIGNMENT = 64
_FAST_MATH = ("-ftz=1", "-fma=1", "-prec-div=0", "-prec-sqrt=0")


@dataclass(frozen=True)
class Generated:
    """A kernel or a device function as NVVM IR."""

    target: Target
    options: Options
    lowered: Lowered
    texts: list[str]
    links: tuple[Any, ...]  # the user's inputs, and those of numba-cuda's that the code calls
    declarations: tuple[Declaration, ...]
    features: tuple[FeatureUse, ...]
    needs: LaunchNeeds
    entry: str | None  # None for a device function
    profile: Profile | None = None
    with_lineinfo: Callable[[], "Generated"] | None = None  # generates a kernel again, to find the line of an advisory

    @property
    def raises(self) -> tuple[Raise, ...]:
        return tuple(_raise(*exception) for exception in self.lowered.exceptions) if self.options.debug else ()

    @property
    def form_to_link(self) -> str:
        # From sm_100 on, NVVM 13.5 checks the immediates of LTO-IR before anything has been unrolled.
        too_early = self.target.major >= 10 and kernel_state.needs_unrolling(self.lowered.modules)
        return "ltoir" if self.options.lto and not too_early else "ptx"

    @functools.cached_property
    def ptx(self) -> str:
        return ptx_of(self.texts, self.lowered.name, self.target, self.options)

    def translate(self, output: str) -> list[Binary]:
        """Its PTX or LTO-IR."""
        return translate(self.texts, self.lowered.name, self.target, self.options, output)

    def link(self, inputs: Sequence[Binary | Source]) -> linker.Linked:
        """This code and those inputs, as one cubin. Each of its advisories is also a warning."""
        linked = self._link_adapted(inputs)
        if self.with_lineinfo and any(map(early_reads.is_unlocated, linked.advisories)):
            with warnings.catch_warnings(action="ignore"):  # the first compile has given them
                with_lines = self.with_lineinfo()._link_adapted(inputs).advisories
            linked = replace(linked, advisories=early_reads.merged(linked.advisories, with_lines))
        for advisory in linked.advisories:
            warnings.warn(f"{self.lowered.name}: {advisory}", PerformanceWarning, stacklevel=2)
        return linked

    def _link_adapted(self, inputs: Sequence[Binary | Source]) -> linker.Linked:
        try:
            return self._adapted({})._link(inputs)
        except PrototypeError as mismatch:
            adapted = self._adapted(mismatch.defined)
            if adapted is self:
                raise
        return adapted._link(inputs)

    def _link(self, inputs: Sequence[Binary | Source]) -> linker.Linked:
        return linker.link(
            [*self.translate(self.form_to_link), *inputs],
            self.target,
            lto=self.options.lto,
            entry=self.entry,
            max_registers=self.options.max_registers,
            debug=self.options.debug,
            lineinfo=self.options.lineinfo,
            include_paths=link_inputs.include_paths(),
            declarations=self.declarations,
            warn=False,
        )

    def _adapted(self, defined: Mapping[str, Prototype]) -> "Generated":
        """The same code, passing numbers by value as C does. `defined` has the definitions that are known so far."""
        prototypes = _prototypes(self.lowered)
        adapters = {
            call.symbol: adapter
            for call in self.lowered.external_calls()
            if call.symbol in prototypes
            and (
                adapter := by_value.adapter(
                    call.symbol, call.signature, prototypes[call.symbol], defined.get(call.symbol)
                )
            )
        }
        if not adapters:
            return self
        texts = [functools.reduce(by_value.redirected, adapters.values(), text) for text in self.texts]
        declarations = tuple(_declarations(self.lowered, adapters))
        return replace(self, texts=[*texts, by_value.module([*adapters.values()])], declarations=declarations)

    def listings(self) -> Listings:
        """What the `inspect_*` methods show of it, for the cache to keep."""
        return Listings(self.texts, self.lowered.llvm, str(self.lowered.type_annotation))


class Build(NamedTuple):
    """A compiled kernel, and what belongs to it that is not data."""

    compiled: CompiledKernel
    inputs: tuple[Any, ...]  # as the user gave them, with their callbacks
    generated: Generated | None = None  # None after a cache hit
    packed_listings: bytes = b""  # what a cache hit has in its place


def ptx_of(texts: list[str], name: str, target: Target, options: Options) -> str:
    """The PTX that NVVM makes of these modules, before any link."""
    return "\n".join(module.text.strip() for module in translate(texts, name, target, options, "ptx"))


def translate(texts: list[str], name: str, target: Target, options: Options, output: str) -> list[Binary]:
    """The PTX or LTO-IR that NVVM makes of these modules."""
    flags = [f"-opt={3 if options.opt else 0}", *(_FAST_MATH if options.fastmath else ())]
    groups = [texts]
    if options.debug:
        flags.append("-g")
        if nvvm.supports_options([*flags, "-numba-debug"]):
            flags.append("-numba-debug")
        if output == "ptx":  # NVVM takes debug information from one module only
            groups = [[text] for text in texts]
    return [
        nvvm.compile(
            main,
            target,
            name=name,
            modules=[(f"{name}: callee {number}", text) for number, text in enumerate(others, 1)],
            libdevice=True,
            output=output,
            options=flags,
        )
        for main, *others in groups
    ]


def kernel(
    function: Callable,
    argtypes: tuple,
    target: Target,
    reason: str,
    options: Options,
    abi_info: dict | None = None,
    return_type: Any = types.void,
) -> Generated:
    """`function` as a kernel. `reason` says in errors why the target is this one. None infers the `return_type`."""
    if options.cluster and not target.provides("barrier.cluster"):
        raise TargetError(
            f"cluster={options.cluster} needs {features.needs('barrier.cluster')}, but {function.__name__} is being "
            f"compiled for {target} ({reason})."
        )
    abi_info = {"abi_name": entry_name(function, argtypes), **(abi_info or {})}
    lowered = _lower(function, argtypes, return_type, target, reason, options, abi_info=abi_info)
    require_void(function, lowered.signature.return_type)
    used = kernel_state.features_used(lowered.modules)
    if options.cluster:
        code = function.__code__
        used = (FeatureUse("barrier.cluster", Location(code.co_filename, code.co_firstlineno)), *used)
    bounds = _launch_bounds(options, used)
    lowered.make_kernel(options.debug, bounds)
    kernel_state.answer_entry_registers(lowered.modules, _entry_registers(bounds, options.max_registers))
    warps = block.warps_at_most(options.threads, bounds[0] if bounds else None)
    path = f"{function.__name__.strip('<>')}.trace.json" if options.profile is True else options.profile
    profile = timeline.instrument(lowered.function, lowered.modules, path, Location(*lowered.start)) if path else None
    block.settle(lowered.modules, options.threads, warps, options.cluster and math.prod(options.cluster))
    kernel_state.answer_questions(lowered.modules)
    kernel_state.check_pairs(lowered.modules, options.cluster)
    for axis, blocks in zip("xyz", options.cluster or (), strict=False):
        _annotate(lowered.function, f"cluster_dim_{axis}", _I32(blocks))
    _pass_tensor_maps_by_value(lowered, target)
    tile_bytes = kernel_state.lay_out_shared(lowered.modules)
    generated = replace(_generated(lowered, target, options, used, tile_bytes, lowered.function.name), profile=profile)
    if options.lineinfo or options.debug:
        return generated
    arguments = function, argtypes, target, reason, replace(options, lineinfo=True), abi_info, return_type
    return replace(generated, with_lineinfo=functools.partial(kernel, *arguments))


def device_function(
    function: Callable, argtypes: tuple, return_type: Any, target: Target, reason: str, options: Options, **abi: Any
) -> Generated:
    """`function` as a device function for code outside Numba to call."""
    options = replace(options, profile=False)  # only a kernel has a timeline
    lowered = _lower(function, argtypes, return_type, target, reason, options, **abi)
    kernel_state.answer_entry_registers(lowered.modules, None)
    block.settle(lowered.modules, None, 1, None)
    kernel_state.answer_questions(lowered.modules)
    if kernel_state.lay_out_shared(lowered.modules):
        raise CompileError(
            f"{function.__name__} allocates shared tiles or barriers, which are laid out for a whole kernel. "
            "Compile the kernel that calls it."
        )
    return _generated(lowered, target, options, kernel_state.features_used(lowered.modules), 0, None)


@contextlib.contextmanager
def compiling(
    function: Callable, target: Target, reason: str, checks: bool = False, profile: bool = False
) -> Iterator[None]:
    """Within this, Numba compiles for `target`."""
    compile_ = Compile(Variant(target, checks, every_line.get(), profile), function.__name__, reason)
    with (
        frontend.compiling(compile_),
        narrow_casts.enabled(),
        nvmath_target.followed(target),
        kernel_state.errors_located(),
    ):
        yield


def require_void(function: Callable, return_type: Any) -> None:
    if return_type not in (None, types.void):
        raise TypeError(f"CUDA kernel must have void return type, but that of {function.__name__} is {return_type}.")


def argument_types(signature: Any) -> tuple:
    """The argument types of a signature in any of Numba's forms."""
    return tuple(normalize_signature(signature)[0])


def _lower(
    function: Callable, argtypes: tuple, return_type: Any, target: Target, reason: str, options: Options, **abi: Any
) -> Lowered:
    flags = {**vars(options), "link": (), "forceinline": abi.pop("forceinline", False)}
    with compiling(function, target, reason, options.checks, bool(options.profile)):
        return Lowered(frontend.lower(function, argtypes, return_type, flags, **abi))


def _generated(
    lowered: Lowered, target: Target, options: Options, used: tuple[FeatureUse, ...], tile_bytes: int, entry: str | None
) -> Generated:
    prototypes = _prototypes(lowered)
    links = list(dict.fromkeys([*options.link, *sorted(lowered.links, key=_order)]))
    nrt = any(name.startswith("NRT_") for name in prototypes) or any(getattr(each, "nrt", False) for each in links)
    if nrt:
        links.append(settings.NRT_SOURCE)
    if settings.RESHAPE_FUNCTIONS & prototypes.keys():
        links.append(settings.RESHAPE_SOURCE)
    if lowered.cooperative:
        links.append(pathfinder.find_static_lib("cudadevrt"))
    needs = LaunchNeeds(
        tile_bytes=tile_bytes,
        threads=options.threads,
        cluster=options.cluster,
        cooperative=lowered.cooperative,
        carveout=options.carveout,
        max_registers=options.max_registers,
        nrt=nrt,
        debug=options.debug,
        checks=options.checks,
    )
    declarations = tuple(_declarations(lowered, {}))
    return Generated(target, options, lowered, lowered.texts(), tuple(links), declarations, used, needs, entry)


def _order(linked: Any) -> tuple[str, str]:
    """Numba keeps its links in a set. Sorting them makes the cubin the same from run to run."""
    return (linked.name, str(linked.data)) if hasattr(linked, "data") else (str(linked), "")


def _launch_bounds(options: Options, used: tuple[FeatureUse, ...]) -> tuple[int, ...] | None:
    bounds = options.launch_bounds or ((options.threads,) if options.threads else None)
    # ptxas keeps setmaxnreg only if it can work out the registers at entry, which takes a count of blocks.
    if bounds and len(bounds) == 1 and any(use.feature == "setmaxnreg" for use in used):
        return (*bounds, 1)
    return bounds


def _entry_registers(bounds: tuple[int, ...] | None, max_registers: int | None) -> int | None:
    if not bounds:
        return max_registers  # with launch bounds, ptxas ignores it
    threads, blocks = (*bounds, 1)[:2]
    return block.entry_registers(threads * blocks)


def _pass_tensor_maps_by_value(lowered: Lowered, target: Target) -> None:
    kernel = lowered.function
    positions = [span[0] for argtype, span in lowered.flat_arguments() if isinstance(argtype, TensorMapType)]
    for position in positions:
        argument = kernel.args[position]
        # NVVM reads LLVM 7 up to sm_90a and a later dialect from sm_100 on, and each refuses the other's spelling.
        spelling = "byval" if target.major < 10 else f"byval({argument.type.pointee})"
        argument.attributes = ByValue(spelling, _TENSOR_MAP_ALIGNMENT)
    if positions:
        _annotate(kernel, "grid_constant", kernel.module.add_metadata([_I32(at + 1) for at in positions]))


def _annotate(kernel: ir.Function, name: str, value: ir.Value) -> None:
    module = kernel.module
    module.add_named_metadata("nvvm.annotations", [kernel, ir.MetaDataString(module, name), value])


def _prototypes(lowered: Lowered) -> dict[str, ir.FunctionType]:
    return {each.name: each.ftype for module in lowered.modules for each in module.functions if each.is_declaration}


def _declarations(lowered: Lowered, adapters: Mapping[str, by_value.Adapter]) -> Iterator[Declaration]:
    prototypes = _prototypes(lowered)
    for call in {call.symbol: call for call in lowered.external_calls()}.values():
        if prototype := prototypes.get(call.symbol):
            signature = re.sub(r"^\((.*?),?\) -> (.*)$", r"\2(\1)", str(call.signature))
            origin = f'declare_device("{call.symbol}", "{signature}"), called at "{call.file}", line {call.line}'
            kinds = [prototype.return_type, *prototype.args]
            if adapter := adapters.get(call.symbol):
                kinds = [adapter.returned, *(kind for _, kind in adapter.parameters())]
            (result, *parameters), structs = zip(*(_passed(lowered, kind) for kind in kinds), strict=True)
            yield Declaration(call.symbol, result, tuple(parameters), origin, structs)


def _passed(lowered: Lowered, kind: ir.Type | by_value.Struct) -> tuple[int, int]:
    """The width in bits, and the alignment in bytes if it is a struct."""
    if isinstance(kind, by_value.Struct):
        return sum(map(lowered.size_in_bits, kind.fields)), kind.alignment
    bits = lowered.size_in_bits(kind)
    if isinstance(kind, ir.Aggregate):
        return bits, max(
            (_passed(lowered, each)[1] or lowered.size_in_bits(each) // 8 for each in kind.elements), default=1
        )
    return bits, bits // 8 if isinstance(kind, ir.VectorType) or bits > 64 else 0


def _raise(kind: type | None, arguments: tuple | None, origin: tuple | None) -> Raise:
    kind = kind or RuntimeError  # a bare `raise`
    function, location = (origin[0], Location(*origin[1:])) if origin else (None, None)
    return Raise(kind.__module__, kind.__qualname__, arguments or (), function, location)
