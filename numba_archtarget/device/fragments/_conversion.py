"""Converts a fragment to another element type, two elements at a time where an instruction can.

The GPU's own conversion from a narrow integer runs at a fraction of the rate of arithmetic. So the integer's bits are
put into the mantissa of a float whose last place is worth 1, and that float's own value is subtracted, which is exact.
"""

from collections.abc import Callable

from numba.cuda import types

from ..._frontend import kernel_state
from ..._numba.types import Float8, bfloat16, element_of
from .._core.code import Value
from .._core.definition import Constant, Steps, method
from .._core.ptx import emit
from ..formats import NARROW
from ._exchange import in_layout
from ._types import Distributed, built, cells_of, fragment_of, registers_of

_BYTES = (types.int8, types.uint8)


@method(Distributed)
def _astype(matrix: Value, dtype: Constant) -> Steps:
    """Returns the elements as a fragment of another type. Floats round to nearest, and fp8 saturates."""
    yield matrix.type.like(dtype=dtype)
    return converted(matrix, dtype)


def converted(matrix: Value, dtype: types.Type) -> Value:
    code, source, kind = matrix.code, matrix.type.dtype, matrix.type.like(dtype=dtype)
    if dtype == source:
        return fragment_of(code, kind, registers_of(matrix))
    if source in _BYTES and dtype == bfloat16 and kernel_state.active_target().provides("cvt.bf16"):
        return fragment_of(code, kind, [_bfloat16_pair(pair, source.signed) for pair in registers_of(matrix)])
    fits_float16 = source in (*_BYTES, types.float16) or isinstance(source, Float8)
    if fits_float16 and (dtype == types.float16 or isinstance(dtype, Float8)):
        halves = [_float16_pair(pair, source) for pair in registers_of(matrix)]
        if isinstance(dtype, Float8):
            text = f"cvt.rn.satfinite.{element_of(dtype).ptx}x2.f16x2 %0, %1;"
            halves = [emit(code, text, pair, results=[types.uint16], pure=True)[0] for pair in halves]
        return fragment_of(code, kind, halves)
    through_float32 = matrix.type.element.itemsize <= 2 and dtype in (*NARROW, types.float32)
    return built(code, kind, reader(matrix, types.float32 if through_float32 else matrix.type.working_type, kind))


def reader(operand: Value, dtype: types.Type, like: Distributed) -> Callable[[int, int], Value]:
    """Gives each of the thread's elements of a matrix or a number, converted, and broadcast to the cells of `like`."""
    if not isinstance(operand.type, Distributed):
        cells = [[operand.to(dtype)]]
    elif isinstance(operand.type.dtype, Float8):
        return reader(converted(operand, types.float16), dtype, like)
    else:
        cells = [[_cast(cell, dtype) for cell in row] for row in cells_of(in_layout(operand, like.layout))]
    return lambda row, column: cells[row % len(cells)][column % len(cells[0])]


def _cast(number: Value, dtype: types.Type) -> Value:
    code = number.code
    if dtype == types.float32 and number.type == types.boolean:
        return code.select(number, code.constant(1, types.float32), 0)
    if dtype != types.float32 or not isinstance(number.type, types.Integer) or number.type.bitwidth > 16:
        return number.to(dtype)
    bits = number.type.bitwidth
    sign = number.type.signed << bits - 1
    unsigned = number.bitcast(types.Integer.from_bitwidth(bits, signed=False)).to(types.uint32)
    biased, bias = (each ^ (0x4B000000 | sign) for each in (unsigned, code.constant(0)))  # 2 ** 23
    return _computed("sub.f32 %0, %1, %2;", biased.bitcast(types.float32), bias.bitcast(types.float32))


def _float16_pair(pair: Value, source: types.Type) -> Value:
    if source == types.float16:
        return pair
    if isinstance(source, Float8):
        text = f"cvt.rn.f16x2.{element_of(source).ptx}x2 %0, %1;"
        return emit(pair.code, text, pair, results=[types.uint32], pure=True)[0]
    bias = pair.code.constant(_twice(0x6400 | source.signed << 7))  # 1024, or 1024 + 128
    return _computed("sub.rn.f16x2 %0, %1, %2;", _spread(pair) ^ bias, bias)


def _bfloat16_pair(pair: Value, signed: bool) -> Value:
    code, spread = pair.code, _spread(pair)
    code.require("cvt.bf16")
    # Its mantissa holds 7 bits. These are 128 + the low bits, and 128 + the top bit.
    text, exponent = "lop3.b32 %0, %1, %2, %3, 0xea;", code.constant(_twice(0x4300))  # a & b | c
    low, top = (_computed(text, spread, code.constant(_twice(mask)), exponent) for mask in (0x7F, 0x80))
    fma, minus_one = "fma.rn.bf16x2 %0, %1, %2, %3;", code.constant(_twice(0xBF80))
    if not signed:
        top = _computed(fma, top, minus_one, code.constant(_twice(0x4380)))  # 256 - top
    return _computed(fma, top, minus_one, low)


def _spread(pair: Value) -> Value:
    """The two bytes of a uint16, each in one half of a uint32."""
    return _computed("prmt.b32 %0, %1, 0, 0x4140;", pair.to(types.uint32))


def _twice(half: int) -> int:
    return half * 0x10001


def _computed(text: str, first: Value, *others: Value) -> Value:
    return emit(first.code, text, first, *others, results=[first.type], pure=True)[0]
