"""Numba's front end, run for one target: Python to LLVM modules, with every callee built for that target too."""

import contextlib
import functools
import gc
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from numba.cuda.compiler import compile_cuda
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.descriptor import cuda_target
from numba.cuda.dispatcher import CUDADispatcher

from ..._model.compile_context import Compile, Variant, current_compile
from ...errors import TargetError
from ...target import Target
from ..constants import attempts, default_bits, folding
from ..dispatch.overloads import BaseOverload
from ..replacing import replaced
from ..settings import import_array_support
from . import fixes, overrides, refusals, struct_loops, structs  # noqa: F401  (`struct_loops` registers itself)

_internal_functions: defaultdict[Variant, dict] = defaultdict(dict)


@contextlib.contextmanager
def compiling(compile_: Compile) -> Iterator[None]:
    """Hold Numba's compiler lock, and redirect each callee that it compiles meanwhile to its per-target copy."""
    with global_compiler_lock, contextlib.ExitStack() as undo:
        import_array_support()
        if current_compile.get() is None:
            undo.enter_context(folding.enabled())
            undo.callback(cuda_target.target_context._get_constants._cache.clear)  # it would keep each callee's type
            for name, redirect in _REDIRECTS.items():
                undo.enter_context(replaced(CUDADispatcher, name, redirect))
            for module in (fixes, overrides, refusals, structs):
                for replacement in module.REPLACEMENTS:
                    undo.enter_context(replaced(*replacement))
            if gc.isenabled():  # a compile makes many objects and little garbage, so collecting only takes time
                gc.disable()
                undo.callback(gc.enable)
        helpers = _internal_functions[compile_.variant]
        undo.enter_context(replaced(cuda_target.target_context, "cached_internal_func", helpers))
        undo.callback(current_compile.reset, current_compile.set(compile_))
        undo.enter_context(attempts.new_round())
        yield


def lower(function: Callable, argtypes: tuple, return_type: Any, options: Mapping[str, Any], **abi: Any) -> Any:
    """Numba's compile result for `function`, in the variant being compiled."""
    compile_ = current_compile.get()
    assert compile_ is not None
    target, checks, every_line, profile = compile_.variant
    flags = {name: options.get(name) for name in ("debug", "lineinfo", "forceinline", "fastmath")}
    flags["forceinline"] = flags["forceinline"] or (
        profile and attempts.is_callee()
    )  # it records in the kernel's registers
    if every_line and not flags["debug"]:
        flags["lineinfo"] = True
    run = functools.partial(
        compile_cuda,
        function,
        return_type,
        argtypes,
        **flags,
        inline=options.get("inline", "never"),
        nvvm_options={"opt": 3 if options.get("opt") else 0, **({"g": None} if options.get("debug") else {})},
        # Numba keys the implementations of overloads by this, so it must tell variants apart.
        cc=(*target, *["checks"] * checks, *["lines"] * every_line, *["profile"] * profile),
        **abi,
    )
    bits = options.get("default_bits")
    token = default_bits.narrowed_function.set(function if bits == 32 else None)
    try:
        result, outcome = attempts.compiled(function, tuple(argtypes), (return_type, repr(flags), bits), run)
    finally:
        default_bits.narrowed_function.reset(token)
    result.library.default_bits = bits
    result.library.type_annotation, result.library.outcome = result.type_annotation, outcome
    for linked in options.get("link") or ():
        result.library.add_linking_file(linked)
    return result


def per_target_copy(dispatcher: CUDADispatcher) -> CUDADispatcher:
    """The per-target copy of `dispatcher`, which holds its code as a device function for the variant being compiled.

    Outside our compiles, the copy compiles as numba-cuda does, for the kernels that numba-cuda compiles.
    """
    if isinstance(dispatcher, _PerTargetCopy):
        return dispatcher
    compile_ = current_compile.get()
    variant = compile_ and compile_.variant
    copies = vars(dispatcher).setdefault("_per_target_copies", {})
    round_ = attempts.current_round.get()
    key = variant, bool(round_ and round_.folds_helpers)  # other callers must not see what is folded only then
    if key not in copies:
        copies[key] = _PerTargetCopy(dispatcher, variant)
    return copies[key]


def declared_signatures(dispatcher: CUDADispatcher) -> list[tuple[tuple, Any]]:
    """The argument types and return type of each signature that it was given or has compiled."""
    compiled = [(tuple(each.args), each.return_type) for each in dispatcher.nopython_signatures]
    return getattr(dispatcher, "declared", None) or compiled


def forget_per_target_copies(dispatcher: CUDADispatcher) -> None:
    vars(dispatcher).pop("_per_target_copies", None)


def _check_named_target(dispatcher: CUDADispatcher, compile_: Compile | None) -> None:
    named = dispatcher.targetoptions.get("target")
    if compile_ and isinstance(named, Target) and not compile_.variant.target.includes(named):
        raise TargetError(
            f"{dispatcher.__name__} names target={named}, but its caller {compile_.name} is being compiled for "
            f"{compile_.variant.target} ({compile_.reason}). A kernel has one target: remove `target=` from "
            f"{dispatcher.__name__}, or compile {compile_.name} for {named}."
        )


class _PerTargetCopy(CUDADispatcher):
    def __init__(self, original: CUDADispatcher, variant: Variant | None) -> None:
        super().__init__(original.py_func, original.targetoptions)
        self._variant = variant
        # Typing recognises a recursive call by asking either of the two whether it is compiling.
        self._compiling_counter = original._compiling_counter
        # A callee of ours lists its latest code, as one of numba-cuda's does.
        self._shown = original.overloads if hasattr(original, "declared") else {}
        self._original = weakref.proxy(original)

    def __repr__(self) -> str:
        return f"CUDADispatcher({self.py_func})"

    def get_call_template(self, args: tuple, kws: dict) -> tuple:
        _check_named_target(self, current_compile.get())
        self._can_compile = self._original._can_compile
        if not self._can_compile:
            for argtypes, return_type in declared_signatures(self._original):
                self.compile_device(argtypes, return_type)
        return _ORIGINALS["get_call_template"](self, args, kws)

    def get_overload(self, sig: Any) -> Any:
        return _ORIGINALS["get_overload"](self, sig)

    def compile_device(self, args: tuple, return_type: Any = None) -> Any:
        if self._variant is None:
            return super().compile_device(args, return_type)
        round_ = attempts.current_round.get()
        assert round_ is not None
        if args in self.overloads:
            round_.reuse(self.py_func, self.overloads[args].library.outcome)
        else:
            with self._compiling_counter:
                result = lower(self.py_func, args, return_type, self.targetoptions)
            result.target_context.insert_user_function(result.entry_point, result.fndesc, [result.library])
            self.overloads[args] = result
            if not isinstance(self._shown.get(args), BaseOverload):
                self._shown[args] = result
        return self.overloads[args]


def _redirected(original: Callable) -> Callable:
    @functools.wraps(original)
    def redirect(dispatcher: CUDADispatcher, *args: Any) -> Any:
        # Another thread may come by while the methods are patched, and is not part of this compile.
        if current_compile.get() is None or isinstance(dispatcher, _PerTargetCopy):
            return original(dispatcher, *args)
        copy = per_target_copy(dispatcher)
        return getattr(copy, original.__name__)(*args) if args else original(copy)

    return redirect


_ORIGINALS = {name: getattr(CUDADispatcher, name) for name in ("get_call_template", "get_overload")}
_REDIRECTS = {
    **{name: _redirected(original) for name, original in _ORIGINALS.items()},
    "_numba_type_": property(_redirected(CUDADispatcher._numba_type_.fget)),
}
