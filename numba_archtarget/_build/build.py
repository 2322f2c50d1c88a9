"""From a Python function to a compiled kernel: the one path behind `compile`, `jit` and `install`."""

import functools
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Unpack

from numba.cuda import types

from .. import codegen, linker
from .._cache import kernel_cache
from .._frontend import link_inputs
from .._frontend.options import Options
from .._model.compiled_kernel import CompiledKernel
from .._numba import settings
from .._numba.compiler.lowered import normalize_signature, unwrap
from .._numba.types import describe
from ..binaries import Binary
from ..codegen import Build, Generated
from ..errors import Error, PerformanceWarning, TargetError, listing
from ..target import Spelling, Target
from . import float64_advisory
from .keywords import KernelOptions
from .target_selection import Selection, candidates

__all__ = ["compile"]


def compile(fn: Callable, sig: Any, target: Spelling | None = None, **options: Unpack[KernelOptions]) -> CompiledKernel:
    """Compile a kernel and return it as a `CompiledKernel`. No GPU or driver is needed.

    Args:
        fn: A Python function or a jitted one. A jitted function's own options and target hold unless others are given.
        sig: A signature, its text, or a tuple of argument types.
        target: The target to compile for. Without one, `NUMBA_CUDA_FORCE_CC` or the current device decides.
        **options: The options of `jit`.

    Raises:
        TargetError: The target cannot be built, or lacks an instruction that the kernel uses.
    """
    function, argtypes, own_target, checked = prepare(fn, sig, options)
    return build_first(function, argtypes, candidates(own_target if target is None else target), checked).compiled


def prepare(fn: Callable, sig: Any, given: Mapping[str, Any]) -> tuple[Callable, tuple, Spelling | None, Options]:
    """The Python function of a kernel, its argument types, the target that it names, and its options."""
    if given.get("device"):
        raise TypeError("Only kernels are built here. For a device function, use cuda.compile under nat.install().")
    function, own = unwrap(fn)
    return function, kernel_argtypes(function, sig), own.get("target"), Options.of(_merged(own, given))


def kernel_argtypes(function: Callable, sig: Any) -> tuple[types.Type, ...]:
    """The argument types of a signature that `function` can have as a kernel."""
    if not inspect.isfunction(function):
        raise TypeError(f"A kernel is a Python function or a jitted one, not {function!r}.")
    argtypes, return_type = normalize_signature(tuple(sig) if isinstance(sig, list) else sig)
    codegen.require_void(function, return_type)
    expected = len(inspect.signature(function).parameters)
    if len(argtypes) != expected:
        raise TypeError(f"{function.__name__} takes {expected} arguments, but the signature has {len(argtypes)}.")
    return tuple(argtypes)


def build(function: Callable, argtypes: tuple, selection: Selection, options: Options) -> Build:
    """The kernel for one signature and one target, from the disk cache where the options allow."""
    finish = functools.partial(_finish, function, argtypes)
    if options.cache:
        return kernel_cache.load_or_build(function, argtypes, *selection, options, finish)
    return finish(codegen.kernel(function, argtypes, *selection, options))


def build_first(function: Callable, argtypes: tuple, selections: Sequence[Selection], options: Options) -> Build:
    """The kernel for the first of these targets that it builds for."""
    refusals: dict[Target, Error] = {}
    for selection in selections:
        try:
            return build(function, argtypes, selection, options)
        except Error as refusal:
            refusals[selection.target] = refusal
    raise telling_refusal(function, refusals)


def telling_refusal(function: Callable, refusals: Mapping[Target, Error]) -> Error:
    """Of the errors that several targets gave, one that is the kernel's own fault if there is one, else the last."""
    error = max(reversed([*refusals.values()]), key=lambda each: not isinstance(each, TargetError))
    if len(refusals) > 1:
        error.add_note(f"{function.__name__} builds for none of {listing(refusals, 'and')}.")
    return error


def link(generated: Generated) -> linker.Linked:
    """Generated code and all that it calls, as one cubin."""
    options = generated.options
    linked = generated.link([*map(link_inputs.read, generated.links)])
    if settings.dumps_assembly():
        _dump(f"ASSEMBLY {generated.lowered.name}", generated.translate("ptx"))
        if options.lto:
            _dump(f"ASSEMBLY (AFTER LTO) {generated.lowered.name}", linked.modules())
    return linked


def _finish(function: Callable, argtypes: tuple, generated: Generated, stored: CompiledKernel | None = None) -> Build:
    """The kernel of this IR. `stored` is an earlier one of the same IR, whose link is then not made again."""
    linked, of_types = stored or link(generated), float64_advisory.advisories(generated)
    for advisory in () if stored else of_types:  # the cache gives the advisories of what it has stored
        warnings.warn(f"{function.__qualname__}: {advisory}", PerformanceWarning, stacklevel=2)
    compiled = CompiledKernel(
        name=function.__qualname__,
        entry=stored.entry if stored else generated.lowered.function.name,
        target=generated.target,
        cubin=linked.cubin,
        parameters=tuple(map(describe, argtypes)),
        needs=generated.needs,
        resources=linked.resources,
        make_modules=linked.make_modules if isinstance(linked, CompiledKernel) else linked.modules,
        features=generated.features,
        raises=generated.raises,
        advisories=(*(each for each in linked.advisories if not float64_advisory.is_one(each)), *of_types),
        profile=generated.profile,
        from_cache=stored is not None,
    )
    return Build(compiled, generated.links, generated)


def _merged(own: dict[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    # `jit` has filled these in from its own `debug`, so they follow a new one.
    derived = ("lto", "opt") if given.get("debug") else ()
    return {**{name: value for name, value in own.items() if name not in derived}, **given}


def _dump(title: str, modules: Sequence[Binary]) -> None:
    print(title.center(80, "-"), *(module.text for module in modules if module.kind == "ptx"), "=" * 80, sep="\n")
