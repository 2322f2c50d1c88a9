"""A jitted function: its kernels by signature and target, and its code as a device function."""

from collections.abc import Callable, Sequence
from typing import Any

from .. import codegen
from .._build import target_selection
from .._build.build import build_first, kernel_argtypes
from .._build.target_selection import NoTargetError, Selection
from .._cache import store
from .._frontend.options import Options, check_default_bits
from .._numba.compiler import frontend
from .._numba.dispatch.dispatching import BaseDispatcher, compiler_lock
from .._numba.error_types import as_numba_cuda_raises
from .._numba.types import constant_positions
from ..runtime.launch import Launcher
from ..target import Target
from .overload import Kernel


class Dispatcher(Launcher, BaseDispatcher):
    """A jitted function, as `jit` returns it. Launch it as `kernel[grid, block](...)`, or call it from another kernel.

    It has the methods of numba-cuda's dispatcher, and keeps a kernel for each signature and target. For each signature,
    `overloads` holds the kernel of the target that was used last.
    """

    _is_installed = False  # whether `cuda.jit` now makes these

    def __init__(self, py_func: Callable, targetoptions: dict[str, Any], **keywords: Any) -> None:
        super().__init__(py_func, targetoptions, **keywords)
        check_default_bits(targetoptions)
        self._kernels: dict[tuple[tuple, tuple[Target, ...]], Kernel] = {}
        self._constant_positions = constant_positions(py_func)
        # A kernel with one of our options is laid out by hand, often a block to an SM.
        self._warns_of_small_grids = not targetoptions.keys() & {"target", "threads", "cluster", "checks", "profile"}
        self._orders_as_numba_cuda = self._is_installed and self._warns_of_small_grids
        self._watched_variables = () if isinstance(targetoptions.get("target"), Target) else target_selection.VARIABLES

    def compile(self, sig: Any) -> Kernel:
        """Compile the kernel for a signature and the current target, and return it.

        No GPU is needed, because a kernel is loaded at its first launch. The result's `compiled` attribute is its
        `CompiledKernel`.
        """
        if self.specialized:
            return self._kernel(next(iter(self.overloads)))
        argtypes = kernel_argtypes(self.py_func, sig)
        if not (self.can_compile or argtypes in self.overloads):
            raise RuntimeError(f"Compilation disabled: {self.__name__} takes only {self.signatures}.")
        return self._kernel(argtypes)

    def compile_device(self, args: tuple, return_type: Any = None) -> Any:
        """Compile the function as a device function with these argument types.

        If no target is named and there is no GPU, this returns None, and the first kernel that calls the function
        compiles it.
        """
        self.declared.append((args, return_type))
        try:
            chosen = self._candidates()[-1]
        except NoTargetError:
            return None
        with codegen.compiling(self.py_func, *chosen):
            return frontend.per_target_copy(self).compile_device(args, return_type)

    def specialize(self, *args: Any) -> "Dispatcher":
        """Return a dispatcher that is compiled for the types of `args` and takes no others."""
        if self.specialized:
            raise RuntimeError("Dispatcher already specialized")
        argtypes = tuple(map(self.typeof_pyval, self._typed(args)))
        key = self._candidates(), argtypes
        if key not in self.specializations:
            self.specializations[key] = self._fixed_to(argtypes)
        return self.specializations[key]

    def recompile(self) -> None:
        """Compile every signature again, with the current values of the function's globals."""
        self._forget_launches()
        replaced, self._kernels = self._kernels, {}
        for argtypes in filter(self._is_callee, self.signatures):  # the next caller compiles these
            del self.overloads[argtypes]
        super().recompile()
        del replaced  # numba-cuda's table held them, without a reference, until now

    @property
    def stats(self) -> tuple:
        """The folder of the disk cache, and the counts of hits and misses for each signature."""
        return self._stats(store.folder() if self.cached else None)

    def inspect_asm(self, signature: Any = None) -> Any:
        """Return the PTX of the Python code for the current target, before anything is linked.

        Without a signature, return a dict with an entry for each.
        """

        def ptx(argtypes: tuple) -> str:
            return (
                self._device_code(argtypes).ptx if self._is_callee(argtypes) else self._kernel(argtypes).inspect_asm()
            )

        return self._each(signature, ptx)

    def inspect_lto_ptx(self, signature: Any = None) -> Any:
        """Return the PTX after link-time optimisation, including linked code.

        Without a signature, return a dict with an entry for each.
        """
        return self._inspect(signature, Kernel.inspect_lto_ptx)

    def inspect_sass(self, signature: Any = None) -> Any:
        """Return the machine code (SASS) for the current target.

        Without a signature, return a dict with an entry for each.
        """
        return self._inspect(signature, Kernel.inspect_sass)

    def inspect_sass_cfg(self, signature: Any = None) -> Any:
        """Return the control flow graph of the machine code, in Graphviz's DOT language.

        Without a signature, return a dict with an entry for each.
        """
        return self._inspect(signature, Kernel.inspect_sass_cfg)

    def _inspect(self, signature: Any, show: Callable[[Kernel], str]) -> Any:
        if self.targetoptions.get("device"):
            raise RuntimeError(f"Cannot inspect SASS of a device function, nor linked PTX. Inspect a caller of {self}.")
        if signature is None:
            return {each: show(self._kernel(each)) for each in self.signatures if not self._is_callee(each)}
        return show(self._kernel(codegen.argument_types(signature)))

    def _each(self, signature: Any, show: Callable[[tuple], str]) -> Any:
        if signature is None:
            return {argtypes: show(argtypes) for argtypes in self.signatures}
        return show(codegen.argument_types(signature))

    def _device_code(self, argtypes: tuple) -> codegen.Generated:
        return_type = dict(self.declared).get(argtypes)
        options = Options.of({**self.targetoptions, "lto": False})
        listed = self.overloads.get(argtypes)
        name = {"abi_name": listed.fndesc.mangled_name} if listed else None
        chosen = self._candidates()[-1]
        return codegen.device_function(self.py_func, argtypes, return_type, *chosen, options, abi_info=name)

    def _candidates(self) -> tuple[Selection, ...]:
        return target_selection.candidates(self.targetoptions.get("target"))

    def _kernel(self, argtypes: tuple) -> Kernel:
        if self.targetoptions.get("device"):
            raise RuntimeError(f"Cannot compile a device function as a kernel: remove device=True from {self}.")
        candidates = self._candidates()
        key = argtypes, tuple(each.target for each in candidates)
        if key not in self._kernels:
            built = self._build(argtypes, candidates)  # unlocked, so that threads link side by side
            with compiler_lock:
                self._list(argtypes, self._kernels.setdefault(key, built))
        kernel = self.overloads[argtypes] = self._kernels[key]
        return kernel

    @as_numba_cuda_raises()
    def _build(self, argtypes: tuple, candidates: Sequence[Selection]) -> Kernel:
        options = Options.of({**self.targetoptions, "cache": self.cached})
        build = build_first(self.py_func, argtypes, candidates, options)
        self._count(argtypes, hit=build.compiled.from_cache)
        return Kernel(build, self.py_func, argtypes, options, self.extensions or [])

    def _program_for(self, args: Sequence[Any], launch: Any) -> Kernel:
        dispatcher, listed = self._match(tuple(args), launch)
        return dispatcher._kernel(listed.argument_types)
