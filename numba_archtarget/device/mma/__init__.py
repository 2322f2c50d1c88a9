"""`mma.sync`: a warp multiplies matrices in its registers. `multiply` takes fragments, and `sync` registers."""

import itertools
from typing import Any

from numba.cuda import types

from ..._numba.types import bfloat16, element_of, float8_e4m3, float8_e5m2
from ...errors import CompileError
from .._core.code import Operand, Value
from .._core.definition import Constant, Steps, instruction
from .._core.ptx import emit, vector
from ..fragments._exchange import in_layout
from ..fragments._layout import MMA, QUAD, Layout
from ..fragments._memory import as_words, read_tile
from ..fragments._types import Accumulator, Distributed, Fragment, new_accumulator, overwrite, registers_of
from ..tiles import Tile
from ._narrow import check_tuple, sync_mixed, sync_scaled

__all__ = ["accumulator", "multiply", "sync", "sync_mixed", "sync_scaled"]

_FORMATS = {
    bfloat16: "bf16",
    types.float16: "f16",
    types.float32: "tf32",
    float8_e4m3: "e4m3",
    float8_e5m2: "e5m2",
    types.int8: "s8",
    types.uint8: "u8",
    types.float64: "f64",
}


def _sum_type(name: str, dtype: Any) -> types.Type:
    if dtype not in _FORMATS:
        raise CompileError(
            f"{name} multiplies bfloat16, float16, float32, float64, 8-bit floats or 8-bit integers, not {dtype}."
        )
    return types.int32 if isinstance(dtype, types.Integer) else dtype if dtype == types.float64 else types.float32


def _issue(dtype: types.Type, a: list[Value], b: list[Value], total: list[Value]) -> list[Value]:
    word = types.uint64 if dtype == types.float64 else types.uint32
    depth, summed, name = (
        len(b) * QUAD.size * word.bitwidth // dtype.bitwidth,
        element_of(total[0].type).ptx,
        _FORMATS[dtype],
    )
    template = (
        f"mma.sync.aligned.m16n8k{depth}.row.col.{summed}.{name}.{name}.{summed} "
        f"{vector(0, 4)}, {vector(4, len(a))}, {vector(4 + len(a), len(b))}, {vector(0, 4)};"
    )
    inputs = (item if dtype == types.float64 else item.bitcast(word) for item in (*a, *b))
    return emit(total[0].code, template, *inputs, tied=total, memory=False)


@instruction(needs="mma.sync")
def sync(a: Operand, b: Operand, total: Operand, dtype: Constant[Any]) -> Steps:
    """Returns `total + a @ b`, as a tuple of four float32, of four int32 for 8-bit integers, or of four float64.

    `a` is four uint32 and `b` two, laid out as `matrix.ldmatrix` loads them: `a` from the rows 0-7 and 8-15 of the
    first half of K and then of the second, `b` from the two halves of K of its transpose. Lane `l` holds columns
    `2 * (l % 4)` and the next of `total`, in row `l // 4` and then 8 rows down. float32 is multiplied as tf32.

    float64 needs sm_90. Then `b` is 1, 2 or 4 float64 for a K of 4, 8 or 16, and `a` is twice as many.
    """
    summed, count = (
        _sum_type("mma.sync", dtype),
        len(b.items) if dtype == types.float64 and len(b.items) in (1, 4) else 2,
    )
    words = (dtype,) if dtype == types.float64 else (types.uint32, types.int32, *[dtype] * (dtype == types.float32))
    check_tuple("a", a, 2 * count, words)
    check_tuple("b", b, count, words)
    check_tuple("total", total, 4, (summed,))
    code = yield types.UniTuple(summed, 4)
    return code.pack(_issue(dtype, a.items, b.items, total.items))


@instruction()
def accumulator(rows: Constant[int], columns: Constant[int], dtype: Constant = types.float32) -> Steps:
    """Returns an accumulator of zeros in the registers of this warp. `dtype` is float32, float64 or int32."""
    if rows < 1 or columns < 1 or rows % 16 or columns % 8:
        raise CompileError(
            f"mma.accumulator has a multiple of 16 rows and of 8 columns, not the shape {rows, columns}."
        )
    if dtype not in (types.float32, types.float64, types.int32):
        raise CompileError(f"mma.accumulator holds float32, float64 or int32, not {dtype}.")
    kind = Accumulator((rows, columns), dtype, MMA)
    code = yield kind
    return new_accumulator(code, kind, [code.constant(0, dtype)] * len(kind.order))


def _words_by_row(operand: Value, layout: Layout) -> list[list[Value]]:
    """For each of a thread's rows of A, or columns of B, its registers along K.

    Both operands spread K alike over the lanes, and its order does not matter to the sum. So no type needs a shuffle.
    """
    kind = Fragment(operand.type.shape, operand.type.dtype, layout)
    matrix = read_tile(operand, kind) if isinstance(operand.type, Tile) else in_layout(operand, layout)
    held = sorted((cell[::-1] if layout.transposed else cell, at) for at, cell in enumerate(kind.order))
    registers = registers_of(matrix)
    rows = [[registers[at] for _, at in row] for _, row in itertools.groupby(held, lambda each: each[0][0])]
    return [as_words(row) for row in rows] if kind.register == types.uint16 else rows


@instruction(needs="mma.sync")
def multiply(total: Operand, a: Operand, b: Operand) -> Steps:
    """Adds `a @ b` to an `mma.accumulator`, with as many `mma.sync` as the shapes need. The whole warp calls it.

    `a` is (M, K) and `b` is (K, N), each a tile or a fragment. Fragments are used in place if `a` has the layout of
    `total`, and `b` has the `.T` of that layout.
    """
    kind = total.expect(Accumulator, "`total`").type
    if kind.layout != MMA or not all(isinstance(x.type, Tile | Distributed) and x.type.ndim == 2 for x in (a, b)):
        raise CompileError(
            f"mma.multiply takes an mma.accumulator and two 2-D tiles or fragments, not {kind}, {a.type} and {b.type}."
        )
    dtype, (rows, depth) = a.type.dtype, a.type.shape
    if b.type.dtype != dtype or _sum_type("mma.multiply", dtype) != kind.dtype:
        raise CompileError(f"mma.multiply cannot multiply {dtype} by {b.type.dtype} into {kind.dtype}.")
    step = max(8, 256 // dtype.bitwidth)
    if depth != b.type.shape[0] or kind.shape != (rows, b.type.shape[1]) or depth % step:
        raise CompileError(
            f"mma.multiply adds (M, K) @ (K, N) to (M, N), with K a multiple of {step} for {dtype}, but the shapes are "
            f"{a.type.shape} @ {b.type.shape} and {kind.shape}."
        )
    yield None
    left, right = _words_by_row(a, MMA), _words_by_row(b, MMA.T)
    sums = dict(zip(kind.order, registers_of(total), strict=True))
    run = 4 if dtype == types.float64 and depth % 16 == 0 else 2  # the words of B in one instruction
    for k, top, column in itertools.product(range(0, len(left[0]), run), range(0, kind.height, 2), range(len(right))):
        cells = list(itertools.product((top, top + 1), (2 * column, 2 * column + 1)))
        words = [left[row][at] for at in range(k, k + run) for row in (top, top + 1)]
        sums.update(
            zip(cells, _issue(dtype, words, right[column][k : k + run], [sums[at] for at in cells]), strict=True)
        )
    overwrite(total, list(sums.values()))
    return None
