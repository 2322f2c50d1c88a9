"""Addresses, and vector loads and stores of up to 16 bytes.

A location is an array or a tile with an index, or an address with an offset in bytes. A uint32 address is in shared
memory, and a uint64 address is generic. Indices do not wrap around.
"""

from typing import Any

from llvmlite import ir
from numba.cuda import types

from .._frontend.narrow_casts import is_real
from ..errors import CompileError
from ._core.addresses import Address, itemsize
from ._core.code import Code, Operand, Value
from ._core.definition import Constant, Steps, instruction
from ._core.proxies import Access
from .formats import packed, split

__all__ = ["address", "load", "shared_address", "store"]

VECTOR_BYTES = 16


@instruction()
def address(array: Operand, index: Operand) -> Steps:
    """Returns the uint64 generic address of an element."""
    location = Address(array, index)
    code = yield types.uint64
    return Value(code, types.uint64, code.builder.ptrtoint(location.generic(code), ir.IntType(64)))


@instruction()
def shared_address(array: Operand, index: Operand) -> Steps:
    """Returns the uint32 address of an element in shared memory, as PTX's `.shared` instructions take it."""
    location = Address(array, index)
    code = yield types.uint32
    return location.shared(code)


@instruction()
def load(array: Operand, index: Operand, count: Constant[Any] = None, dtype: Constant[Any] = None) -> Steps:
    """Loads a tuple of `count` consecutive elements, by default 16 bytes of them.

    With `dtype`, it reads the bytes as that type.
    """
    location = Address(array, index, Access.READ)
    dtype = _element_type(location, dtype)
    count = VECTOR_BYTES // itemsize(dtype) if count is None else count
    word, words = _words(array.code, dtype, count)
    code = yield types.UniTuple(dtype, count)
    pointer = _vector_pointer(code, location, word, words)
    vector = code.builder.load(pointer, align=count * itemsize(dtype))
    parts = (Value(code, word, code.builder.extract_element(vector, ir.IntType(32)(at))) for at in range(words))
    return code.pack([value for part in parts for value in split(part, dtype)])


@instruction()
def store(array: Operand, index: Operand, values: Operand, dtype: Constant[Any] = None) -> Steps:
    """Writes a tuple to consecutive elements, converted to the array's type or to `dtype`."""
    location = Address(array, index, Access.WRITE)
    location.require_writable()
    dtype = _element_type(location, dtype)
    items = [item.expect(types.Number, "a value") for item in values.items]
    word, words = _words(array.code, dtype, len(items))
    code = yield None
    pointer = _vector_pointer(code, location, word, words)
    vector, each = ir.Constant(pointer.type.pointee, ir.Undefined), len(items) // words
    for at in range(words):
        bits = packed(code, items[at * each : (at + 1) * each], dtype)
        vector = code.builder.insert_element(vector, bits.ir, ir.IntType(32)(at))
    code.builder.store(vector, pointer, align=len(items) * itemsize(dtype))
    return None


def _element_type(location: Address, dtype: Any) -> types.Type:
    dtype = location.dtype if dtype is None else dtype
    if not is_real(dtype):
        raise CompileError(f"{location.base.code.name} moves real numbers, not {dtype}. Say which with `dtype=`.")
    return dtype


def _words(code: Code, dtype: types.Type, count: Any) -> tuple[types.Integer, int]:
    """The type and the number of the registers that hold `count` elements."""
    if type(count) is not int or count * itemsize(dtype) not in (1, 2, 4, 8, VECTOR_BYTES):
        raise CompileError(f"{code.name} moves 1, 2, 4, 8 or 16 bytes, but not {count} of {dtype}.")
    bits = max(dtype.bitwidth, min(count * dtype.bitwidth, 32))
    return types.Integer.from_bitwidth(bits, signed=False), count * dtype.bitwidth // bits


def _vector_pointer(code: Code, location: Address, word: types.Integer, words: int) -> ir.Value:
    pointer = location.pointer(code, words * word.bitwidth // 8)
    vector = ir.VectorType(ir.IntType(word.bitwidth), words)
    return code.builder.bitcast(pointer, vector.as_pointer(pointer.type.addrspace))
