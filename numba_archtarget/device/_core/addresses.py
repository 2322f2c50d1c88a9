"""Where an instruction reads or writes: an element of an array or a tile, or an address with an offset in bytes."""

from dataclasses import dataclass

from llvmlite import ir
from numba.cuda import cgutils, types

from ..._numba.types import element_of
from ...errors import CompileError
from .checks import check
from .code import SHARED_SPACE, Code, Value
from .proxies import Access
from .ptx import emit

_BYTE = ir.IntType(8)


def itemsize(dtype: types.Type) -> int:
    return element_of(dtype).itemsize


@dataclass(frozen=True)
class Address:
    """`base` is an array, a pointer, a tile, a uint32 address in shared memory or a uint64 address anywhere.

    A tile's type has `dtype`, `shape`, `layout` and `address_of(value, indices, access)`.
    """

    base: Value
    index: Value
    access: Access = Access.ADDRESS

    def __post_init__(self) -> None:
        kind, name = self.base.type, self.base.code.name
        if not (isinstance(kind, types.Array | types.CPointer) or self._is_address or self._is_tile):
            raise CompileError(
                f"{name} takes an array, a tile, a uint32 shared address or a uint64 address, not "
                f"{types.unliteral(kind)}. Numba widens sums to int64: pass an offset as the index instead."
            )
        indices = [item.expect(types.Integer, "an index") for item in self.index.items]
        wanted = len(kind.shape) if self._is_tile else getattr(kind, "ndim", 1)
        if len(indices) != wanted:
            raise CompileError(f"{name} needs {wanted} indices for {kind}, not {len(indices)}.")

    @property
    def dtype(self) -> types.Type | None:
        """None for an address."""
        return getattr(self.base.type, "dtype", None)

    @property
    def _is_address(self) -> bool:
        return self.base.type in (types.uint32, types.uint64)

    @property
    def _is_tile(self) -> bool:
        return hasattr(self.base.type, "address_of")

    @property
    def _is_shared(self) -> bool:
        return self.base.type == types.uint32 or self._is_tile

    def require_writable(self) -> None:
        if not getattr(self.base.type, "mutable", True) and isinstance(self.base.type, types.Array):
            raise CompileError(f"{self.base.code.name} cannot write to a {self.base.type}.")

    def pointer(self, code: Code, nbytes: int = 1) -> ir.Value:
        """An LLVM pointer for an access of `nbytes`, which must be contiguous and aligned to their size."""
        if self._is_shared:
            return code.builder.inttoptr(self.shared(code, nbytes).ir, _BYTE.as_pointer(SHARED_SPACE))
        self._refuse_misaligned(code, nbytes)
        pointer = code.builder.bitcast(self._generic(code, nbytes), _BYTE.as_pointer())
        _check_aligned(code, Value(code, types.uint64, code.builder.ptrtoint(pointer, ir.IntType(64))), nbytes)
        return pointer

    def generic(self, code: Code) -> ir.Value:
        """An LLVM pointer that names no address space."""
        pointer = self.pointer(code)
        return code.builder.addrspacecast(pointer, _BYTE.as_pointer()) if pointer.type.addrspace else pointer

    def shared(self, code: Code, nbytes: int = 1) -> Value:
        """The uint32 address in shared memory."""
        kind = self.base.type
        if self._is_tile and kind.layout.transposed and nbytes > itemsize(kind.dtype):
            raise CompileError(f"{code.name} runs along the last axis, which is not contiguous in a transposed tile.")
        if self._is_shared:
            self._refuse_misaligned(code, nbytes)
            indices = self.index.items
            address = kind.address_of(self.base, indices, self.access) if self._is_tile else self.base + self.index
            _check_aligned(code, address, nbytes)
            return address
        pointer = self.pointer(code, nbytes)
        check_space(code, pointer, "shared")
        shared = code.builder.addrspacecast(pointer, _BYTE.as_pointer(SHARED_SPACE))
        return Value(code, types.uint32, code.builder.ptrtoint(shared, ir.IntType(32)))

    def in_global(self, code: Code, nbytes: int = 1) -> Value:
        """The uint64 address in global memory."""
        if self._is_shared:
            raise CompileError(f"{code.name} needs global memory here, but {self.base.type} is in shared memory.")
        pointer = self.pointer(code, nbytes)
        check_space(code, pointer, "global")
        converted = code.builder.addrspacecast(pointer, _BYTE.as_pointer(1))
        return Value(code, types.uint64, code.builder.ptrtoint(converted, ir.IntType(64)))

    def _generic(self, code: Code, nbytes: int) -> ir.Value:
        kind, builder = self.base.type, code.builder
        indices = [item.to(types.intp).ir for item in self.index.items]
        if self._is_address:
            return builder.gep(builder.inttoptr(self.base.ir, _BYTE.as_pointer()), indices)
        if isinstance(kind, types.CPointer):
            return builder.gep(self.base.ir, indices)
        array = code.context.make_array(kind)(code.context, builder, self.base.ir)
        if kind.layout != "C" and kind.ndim and nbytes > itemsize(kind.dtype):
            if kind.layout == "F" and kind.ndim > 1:
                raise CompileError(f"{code.name} runs along the last axis, which is not contiguous in {kind}. Use .T.")
            stride = Value(code, types.intp, builder.extract_value(array.strides, kind.ndim - 1))
            check(
                code, stride.eq(itemsize(kind.dtype)), f"{code.name} meets a last axis with a stride of {{}} B", stride
            )
        return cgutils.get_item_pointer(code.context, builder, kind, array, indices)

    def _refuse_misaligned(self, code: Code, nbytes: int) -> None:
        """Arrays and tiles start aligned, so a constant index can be judged now. Any other is left to `checks`."""
        if self.dtype is None or nbytes == 1 or not self.index.items:
            return
        *leading, last = (item.constant for item in self.index.items)
        if last is not None and (self._is_tile or all(each == 0 for each in leading)):
            offset = last * itemsize(self.dtype)
            if offset % nbytes:
                raise CompileError(
                    f"{code.name} needs an address that is a multiple of {nbytes} B, but index {last} of "
                    f"{element_of(self.dtype)} is {offset} B in."
                )


def check_space(code: Code, pointer: ir.Value, space: str) -> None:
    def is_there() -> Value:
        address = Value(code, types.voidptr, pointer)
        return emit(code, f"isspacep.{space} %0, %1;", address, results=[types.boolean], pure=True)[0]

    check(code, is_there, f"{code.name} is given an array that is not in {space} memory")


def _check_aligned(code: Code, address: Value, nbytes: int) -> None:
    if nbytes > 1:
        excess = address % nbytes
        check(code, excess.eq(0), f"{code.name} is given an address {{}} B past a multiple of {nbytes} B", excess)
