"""What Numba's compile result holds, and the edits that turn its function into a kernel."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from llvmlite import ir
from numba.cuda import itanium_mangler, types
from numba.cuda.compiler import ExternFunction, kernel_fixup
from numba.cuda.core import sigutils
from numba.cuda.cudadrv import nvvm
from numba.cuda.dispatcher import CUDADispatcher

from ...errors import CompileError

# LTO refuses to merge a flag that Numba marks "warn on a mismatch" with NVRTC's "fail on a mismatch".
_DEBUG_VERSION_FLAG = ('i32 2, !"Debug Info Version"', 'i32 1, !"Debug Info Version"')

normalize_signature = sigutils.normalize_signature


class ExternalCall(NamedTuple):
    """A call of a function from `declare_device`."""

    symbol: str
    signature: Any
    file: str
    line: int


class Lowered:
    """A Python function and all that it calls, as LLVM modules."""

    def __init__(self, result: Any) -> None:
        self._result = result
        self._libraries = _reachable(result.library)
        _refuse_certain_raises(self._libraries)
        self.function: ir.Function = result.library.get_function(result.fndesc.llvm_func_name)
        self.modules: list[ir.Module] = [library._module for library in self._libraries]
        self.name: str = result.fndesc.qualname
        self.start: tuple[str, int] = (
            result.type_annotation.func_id.filename,
            result.type_annotation.func_id.firstlineno,
        )
        self.signature = result.signature
        self.type_annotation = result.type_annotation
        self.cooperative: bool = result.library.use_cooperative
        self.metadata: dict = result.metadata or {}

    @property
    def result(self) -> Any:
        """Numba's compile result, for the programs that read it from numba-cuda's kernels."""
        return self._result

    @property
    def llvm(self) -> str:
        return "\n\n".join(map(str, self.modules))

    @property
    def links(self) -> list[Any]:
        """The paths and objects that its declarations and callees link."""
        return list(self._result.library._linking_files)

    @property
    def captured(self) -> tuple[object, ...]:
        """The device arrays whose addresses are in the code."""
        return tuple(self._result.library.referenced_objects.values())

    @property
    def exceptions(self) -> list[tuple]:
        """The class, arguments and `(function, file, line)` of each `raise`, in the order of their codes."""
        helper = self._result.call_helper
        return list(helper.exceptions.values()) if helper else []

    def annotations(self) -> list[Any]:
        """The typed IR of each function that does not ask for 64 bits."""
        typed = (each for each in self._libraries if hasattr(each, "type_annotation"))
        return [each.type_annotation for each in typed if each.default_bits != 64]

    def external_calls(self) -> Iterator[ExternalCall]:
        for annotation in [each.type_annotation for each in self._libraries if hasattr(each, "type_annotation")]:
            for block in annotation.blocks.values():
                for call in block.find_exprs("call"):
                    callee = getattr(annotation.typemap.get(call.func.name), "typing_key", None)
                    if isinstance(callee, ExternFunction):
                        yield ExternalCall(callee.name, callee.sig, call.loc.filename, call.loc.line)

    def make_kernel(self, debug: bool, launch_bounds: tuple[int, ...] | None) -> None:
        kernel_fixup(self.function, debug)
        nvvm.set_launch_bounds(self.function, launch_bounds)

    def flat_arguments(self) -> Iterator[tuple[types.Type, range]]:
        """Each argument, tuples opened, with the positions of the LLVM arguments that carry it."""
        start = 0
        for leaf in _leaves(self.signature.args):
            count = len(self._result.target_context.get_arg_packer([leaf]).argument_types)
            yield leaf, range(start, start + count)
            start += count

    def size_in_bits(self, llvm_type: ir.Type) -> int:
        return 0 if llvm_type == ir.VoidType() else 8 * self._result.target_context.get_abi_sizeof(llvm_type)

    def texts(self) -> list[str]:
        """The modules as NVVM reads them, the function's own first."""
        for module in self.modules:
            for function in module.functions:
                _locate_calls(function)
        return [nvvm.llvm_replace(str(module)).replace(*_DEBUG_VERSION_FLAG) for module in self.modules]


class ByValue(ir.values.ArgumentAttributes):
    """The attributes of a pointer argument that is passed by value, spelled for one dialect of NVVM."""

    def __init__(self, spelling: str, alignment: int) -> None:
        super().__init__()
        self._spelled = [spelling, f"align {alignment}"]

    def _to_list(self, *_: object) -> list[str]:
        return self._spelled

    def __bool__(self) -> bool:
        return True


def entry_name(function: Callable, argtypes: tuple) -> str:
    """A name that profilers demangle to the Python name and the argument types, the same in every process."""
    return itanium_mangler.mangle(f"{function.__module__}.{function.__qualname__}", argtypes)


def unwrap(function: Any) -> tuple[Callable, dict[str, Any]]:
    """The Python function inside a jitted one, and the options that it was jitted with."""
    if isinstance(function, CUDADispatcher):
        cached = getattr(function, "cached", False) or function._cache.cache_path is not None
        return function.py_func, {**function.targetoptions, "cache": cached}
    return getattr(function, "py_func", function), {}


def _refuse_certain_raises(libraries: list[Any]) -> None:
    """Only linked code counts, since typing also compiles callees for the first value of a variable that changes."""
    outcomes = [each.outcome for each in libraries if hasattr(each, "outcome")]
    if outcomes[0].error_as_written:  # what numba-cuda compiles keeps its meaning
        for outcome in outcomes:
            if outcome.certain_raise:
                raise CompileError(outcome.certain_raise)


def _locate_calls(function: ir.Function) -> None:
    """Numba gives no line to some calls, such as NRT's for the arguments, and LTO breaks on inlining those."""
    if "dbg" in function.metadata:
        instructions = [each for block in function.blocks for each in block.instructions]
        line = next((each.metadata["dbg"] for each in instructions if "dbg" in each.metadata), None)
        for each in instructions:
            line = each.metadata.get("dbg", line)
            if line is not None and isinstance(each, ir.CallInstr) and "dbg" not in each.metadata:
                each.set_metadata("dbg", line)


def _reachable(root: Any) -> list[Any]:
    """The libraries with LLVM code that `root` links, each once, in an order that does not depend on addresses.

    Callers come before their callees, since NVVM drops a function that nothing has called by the time it is read.
    """
    callees_first: dict[Any, None] = {}

    def visit(library: Any) -> None:
        if library not in callees_first:
            linked = [each for each in library._linking_libraries if hasattr(each, "_module")]
            for callee in sorted(linked, key=lambda each: [function.name for function in each._module.functions]):
                visit(callee)
            callees_first[library] = None

    visit(root)
    return list(reversed(callees_first))


def _leaves(argtypes: Any) -> Iterator[types.Type]:
    for argtype in argtypes:
        if isinstance(argtype, types.BaseTuple):
            yield from _leaves(argtype)
        else:
            yield argtype
