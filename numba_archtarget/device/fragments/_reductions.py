"""NumPy's reductions and scans of fragments."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.cuda import types

from ...errors import CompileError
from .._core import scalars
from .._core.code import Operand, Value
from .._core.definition import Constant, Steps, appended, function, method
from .._core.ptx import emit
from ._combining import Combine, Lines, in_registers, reduced, scanned
from ._conversion import reader
from ._indexing import transposed_type
from ._layout import QUAD, WGMMA
from ._types import Distributed, built, first_cell, registers_of


def _axes(matrix: Value, axis: Any) -> list[int]:
    """Which of the two `extents` an `axis` argument names, the last first."""
    kind = matrix.expect(Distributed, "its first argument").type
    named = range(kind.ndim) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    if not named or not all(type(each) is int and -kind.ndim <= each < kind.ndim for each in named):
        raise CompileError(f"{matrix.code.name}: {kind} has no axis {axis!r}.")
    return sorted({each % kind.ndim + 2 - kind.ndim for each in named}, reverse=True)


def _lines(kind: Distributed, axis: int, read: Callable[[int, int], Value]) -> Lines:
    if axis:
        return [[read(row, column) for column in range(kind.width)] for row in range(kind.height)]
    return [[read(row, column) for row in range(kind.height)] for column in range(kind.width)]


def _reduction(
    matrix: Value,
    axes: list[int],
    keepdims: bool,
    dtypes: tuple[types.Type, types.Type],
    combine: Combine,
    commutes: bool = True,
    prepare: Callable[[Value, int, int], Value] = lambda element, row, column: element,
    finish: Callable[[Value], Value] = lambda total: total,
) -> Steps:
    """`dtypes` are what the elements are read as, and what the result has."""
    source, (read_as, dtype) = matrix.type, dtypes
    extents = tuple(1 if axis in axes else extent for axis, extent in enumerate(source.extents))
    kept = source.like(extents[-source.ndim :], dtype)
    is_number = not keepdims and len(axes) == source.ndim
    is_turned = not keepdims and not is_number and axes == [1]
    kind = kept if keepdims else transposed_type(kept, extents[:1]) if is_turned else kept.like(extents[1:])
    code = yield dtype if is_number else kind
    read = reader(matrix, read_as, source)
    lines = _lines(source, axes[0], lambda *cell: prepare(read(*cell), *cell))
    totals = reduced(source, axes[0], lines, combine, commutes)
    if len(axes) == 2:
        totals = reduced(source.like((source.extents[0], 1)), 0, [totals], combine, commutes)
    totals = list(map(finish, totals))
    return totals[0] if is_number else built(code, kind, lambda row, column: totals[row + column])


def _scan(matrix: Value, axis: Any, dtype: types.Type, combine: Combine, commutes: bool) -> Steps:
    source, axes = matrix.type, _axes(matrix, axis)
    if len(axes) > 1:
        raise CompileError(f"{matrix.code.name} runs along one axis of {source}. Give axis=0 or axis=1.")
    kind = source.like(dtype=dtype)
    code = yield kind
    lines = scanned(source, axes[0], _lines(source, axes[0], reader(matrix, dtype, source)), combine, commutes)
    return built(code, kind, lambda row, column: lines[row][column] if axes[0] else lines[column][row])


def _total_type(matrix: Value, dtype: Any, spelling: Any) -> types.Type:
    """NumPy adds and multiplies integers in 64 bits. Sums of narrow ones cannot fill 32."""
    kind = matrix.expect(Distributed, "its first argument").type
    if dtype is not None:
        return kind.like(dtype=dtype).working_type
    if kind.element.is_float:
        return kind.working_type
    if spelling is np.add and kind.element.itemsize < 4:
        return types.int32
    return types.int64 if getattr(kind.dtype, "signed", True) else types.uint64


def _of(spelling: Any, dtype: types.Type) -> Combine:
    return lambda left, right: scalars.FUNCTIONS[spelling].compute(left, right).to(dtype)


def _both(name: str, doc: str, definition: Callable[..., Steps], *aliases: Any) -> None:
    """Defines a method, and NumPy's function of that name."""
    definition.__doc__ = doc
    method(Distributed, name=name)(function(Distributed, getattr(np, name), *aliases)(definition))


def _define_totals(name: str, noun: str, spelling: Any) -> None:
    def total(
        matrix: Value, axis: Constant = None, dtype: Constant = None, *, keepdims: Constant[bool] = False
    ) -> Steps:
        dtype = _total_type(matrix, dtype, spelling)
        return _reduction(matrix, _axes(matrix, axis), keepdims, (dtype, dtype), _of(spelling, dtype))

    def running(matrix: Value, axis: Constant = None, dtype: Constant = None) -> Steps:
        dtype = _total_type(matrix, dtype, spelling)
        return _scan(matrix, axis, dtype, _of(spelling, dtype), commutes=True)

    _both(name, f"Returns the {noun} along an axis, or that of all elements as a number.", total)
    _both(f"cum{name}", f"Returns the running {noun} along an axis.", running)


def _define_extremes(name: str, noun: str, spelling: Any, precedes: Callable[[Value, Value], Value]) -> None:
    def extreme(matrix: Value, axis: Constant = None, *, keepdims: Constant[bool] = False) -> Steps:
        axes, dtype = _axes(matrix, axis), matrix.type.working_type
        return _reduction(matrix, axes, keepdims, (dtype, dtype), _of(spelling, dtype))

    def better(left: Value, right: Value) -> Value:
        (x, i), (y, j) = left.items, right.items
        x_is_nan, y_is_nan = map(scalars.is_nan, (x, y))
        ties = scalars.equal(x, y) | (x_is_nan & y_is_nan)
        return left.code.select(left.code.select(ties, i < j, x_is_nan | precedes(x, y)), left, right)

    def position(matrix: Value, axis: Constant = None, *, keepdims: Constant[bool] = False) -> Steps:
        axes, kind = _axes(matrix, axis), matrix.type
        strides = (kind.extents[1], 1) if len(axes) == 2 else (1 - axes[0], axes[0])

        @functools.cache
        def first() -> Value:
            row, column = first_cell(matrix.code, kind)
            return (row * strides[0] + column * strides[1]).to(types.int32)

        def indexed(element: Value, row: int, column: int) -> Value:
            offset = kind.steps[0][row] * strides[0] + kind.steps[1][column] * strides[1]
            return matrix.code.pack([element, first() + offset])

        dtypes = types.int32 if kind.dtype == types.boolean else kind.working_type, types.int32
        return _reduction(matrix, axes, keepdims, dtypes, better, True, indexed, lambda best: best.items[1])

    doc = f"Returns the {noun} element along an axis, or that of all as a number. A NaN wins."
    _both(name, doc, extreme, getattr(np, f"a{name}"))
    _both(f"arg{name}", f"Returns the int32 index of the first {noun} element along an axis, or among all.", position)


def _define_test(name: str, combine: Combine) -> None:
    def test(matrix: Value, axis: Constant = None, *, keepdims: Constant[bool] = False) -> Steps:
        return _reduction(matrix, _axes(matrix, axis), keepdims, (types.boolean, types.boolean), combine)

    _both(name, f"Returns whether {name} of the elements along an axis, or of the whole, are true.", test)


_define_totals("sum", "sum", np.add)
_define_totals("prod", "product", np.multiply)
_define_extremes("max", "largest", np.maximum, lambda x, y: scalars.less(y, x))
_define_extremes("min", "smallest", np.minimum, scalars.less)
_define_test("any", operator.or_)
_define_test("all", operator.and_)


@method(Distributed)
@function(Distributed, np.mean)
def _mean(matrix: Value, axis: Constant = None, *, keepdims: Constant[bool] = False) -> Steps:
    """Returns the mean along an axis, or that of all elements as a number."""
    axes, kind = _axes(matrix, axis), matrix.type
    dtype = types.float64 if kind.dtype == types.float64 else types.float32
    count = int(np.prod([kind.extents[each] for each in axes]))

    def divided(total: Value) -> Value:
        return scalars.divide(total, total.code.constant(count, dtype))

    return _reduction(matrix, axes, keepdims, (dtype, dtype), _of(np.add, dtype), finish=divided)


@method(Distributed)
def _reduce(
    matrix: Value,
    op: Operand,
    axis: Constant = None,
    *,
    keepdims: Constant[bool] = False,
    commutative: Constant[bool] = False,
) -> Steps:
    """Returns the elements along an axis combined by `op`, an associative function of two numbers.

    They are combined in their order. If `op` is `commutative`, saying so saves most of the shuffles.
    """
    dtype = matrix.type.working_type
    return _reduction(matrix, _axes(matrix, axis), keepdims, (dtype, dtype), scalars.combining(op, dtype), commutative)


@method(Distributed)
def _accumulate(matrix: Value, op: Operand, axis: Constant = None) -> Steps:
    """Returns each element combined by `op` with those before it along an axis. `op` is as in `reduce`."""
    dtype = matrix.type.working_type
    return _scan(matrix, axis, dtype, scalars.combining(op, dtype), commutes=False)


def _by_rows(matrix: Value, spelling: Any) -> Steps:
    dtype = types.int32 if matrix.type.dtype == types.boolean else matrix.type.working_type
    return _reduction(matrix, [1], True, (dtype, dtype), _of(spelling, dtype))


@method(Distributed)
def _row_max(matrix: Value) -> Steps:
    """Returns the largest element of each row, as a column. Unlike `max`, it passes over a NaN."""
    return _by_rows(matrix, np.fmax)


@method(Distributed)
def _row_min(matrix: Value) -> Steps:
    """Returns the smallest element of each row, as a column. Unlike `min`, it passes over a NaN."""
    return _by_rows(matrix, np.fmin)


@method(Distributed)
def _row_sum(matrix: Value, partial: Constant[bool] = False) -> Steps:
    """Returns the sum of each row, as a column.

    With `partial`, it returns four columns that add up to that sum, which costs no shuffle.
    """
    source, whole = matrix.type, next(_by_rows(matrix, np.add))
    if not partial:
        code = yield whole
        return appended(_by_rows(matrix, np.add), code)
    if source.layout.patterns[1] != WGMMA.columns or source.extents[1] < QUAD.size:
        raise CompileError(f"Partial sums need rows of 4 or more in a layout of the tensor cores, not {source}.")
    dtype = whole.dtype  # type: ignore[union-attr]
    kind = source.like((source.extents[0], QUAD.size), dtype)
    code = yield kind
    lines = _lines(source, 1, reader(matrix, dtype, source))
    return built(code, kind, lambda row, _: in_registers(lines[row], _of(np.add, dtype)))


@method(Distributed)
def _any_in_warp(matrix: Value) -> Steps:
    """Returns whether any element that this warp holds is true.

    The warp's threads agree, so they can skip work together.
    """
    if matrix.type.dtype != types.boolean:
        raise CompileError(f"{matrix.code.name} takes booleans, such as a comparison gives, not {matrix.type}.")
    code = yield types.boolean
    mine = functools.reduce(operator.or_, registers_of(matrix))
    return emit(code, "vote.sync.any.pred %0, %1, -1;", mine, results=[types.boolean], memory=False)[0]
