"""Elementwise operators and functions on fragments and accumulators, with NumPy's broadcasting."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba.cuda import types

from ..._numba.compiler import calls
from ..._numba.types import element_of
from ...errors import CompileError
from .._core import scalars
from .._core.code import Operand, Value
from .._core.definition import Constant, Steps, appended, function, method, operation
from .._core.scalars import FUNCTIONS, Function, Scalar
from ..tiles import Tile
from ._conversion import reader
from ._exchange import check_movable, is_free, whole
from ._types import Accumulator, Distributed, Fragment, built, computed, first_cell, overwrite

_MAX_PRODUCTS = 8  # a constant power up to this is multiplied out


def joint_shape(operands: Sequence[Value]) -> tuple[int, ...]:
    name = operands[0].code.name
    for operand in operands:
        if not isinstance(operand.type, Distributed | types.Number | types.Boolean) or isinstance(
            operand.type, types.Complex
        ):
            hint = " Load it with fragments.load." * hasattr(operand.type, "ndim")
            raise CompileError(f"{name} takes fragments, accumulators and real numbers, not {operand.type}.{hint}")
    shapes = [operand.type.shape for operand in operands if isinstance(operand.type, Distributed)]
    if not shapes:
        raise CompileError(f"{name} takes at least one fragment or accumulator.")
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        hint = " Reduce with keepdims=True, or write `vector[:, None]`." * (len({*map(len, shapes)}) > 1)
        raise CompileError(f"{name}: the shapes {' and '.join(map(str, shapes))} do not broadcast.{hint}") from None


def joint_fragment(operands: Sequence[Value], dtype: types.Type) -> Fragment:
    """The result, in that layout of its operands for which the fewest elements change threads."""
    shape = joint_shape(operands)
    kinds = [operand.type for operand in operands if isinstance(operand.type, Distributed)]

    def cost(kind: Distributed) -> tuple[int, ...]:
        layout = kind.layout
        if not layout.holds((1, *shape)[-2:]):
            return (1,)
        moved = (each for each in kinds if not is_free(each, Fragment(each.shape, each.dtype, layout), whole(each)))
        return 0, layout.threads, sum(each.size for each in moved), layout.transposed, -kind.extents[0]

    layouts = {kind.layout: kind for kind in sorted(kinds, key=lambda kind: kind.extents[0])}
    result = Fragment(shape, dtype, (min(layouts.values(), key=cost) if len(layouts) > 1 else kinds[0]).layout)
    for kind in kinds:
        check_movable(operands[0].code.name, kind, result.like(kind.shape, kind.dtype))
    return result


def joint_type(operands: Sequence[Value], *, floating: bool = False) -> types.Type:
    """As in NumPy 2, numbers do not widen a matrix: `x * 0.5` stays float32."""
    held = [operand.type.working_type for operand in operands if isinstance(operand.type, Distributed)]
    numbers = [types.unliteral(operand.type) for operand in operands if not isinstance(operand.type, Distributed)]
    if types.float64 in held:
        return types.float64
    if floating or any(element_of(kind).is_float for kind in held + numbers):
        return types.float32
    if all(kind == types.boolean for kind in held + numbers):
        return types.boolean
    return max((kind for kind in held if kind != types.boolean), key=lambda kind: kind.bitwidth, default=types.int32)


def elementwise(operands: Sequence[Value], dtypes: Sequence[types.Type], result: types.Type, compute: Scalar) -> Steps:
    kind = joint_fragment(operands, result)
    code = yield kind
    readers = [reader(operand, dtype, kind) for operand, dtype in zip(operands, dtypes, strict=True)]
    return built(code, kind, lambda row, column: compute(*(read(row, column) for read in readers)))


def _operand_type(known: Function, operands: Sequence[Value]) -> types.Type:
    name = operands[0].code.name
    if len(operands) != known.arity:
        raise CompileError(f"{name} takes {known.arity} operands here, not {len(operands)}. It has no `out`.")
    joint_shape(operands)
    dtype = types.boolean if known.takes == "booleans" else joint_type(operands, floating=known.takes == "floats")
    if known.takes in ("bits", "integers") and isinstance(dtype, types.Float):
        raise CompileError(f"{name} takes integers or booleans, not {dtype}.")
    if known.is_test and dtype in (types.int32, types.uint32) and not all(_fits(each, dtype) for each in operands):
        return types.int64  # -1 is below every unsigned number
    return types.int32 if dtype == types.boolean and known.takes in ("numbers", "integers") else dtype


def _fits(operand: Value, dtype: types.Integer) -> bool:
    if isinstance(operand.type, Distributed):
        return getattr(operand.type.working_type, "signed", dtype.signed) == dtype.signed
    return operand.constant is None or dtype.minval <= operand.constant <= dtype.maxval


def operated(known: Function, *operands: Value) -> Steps:
    dtype, exponent = _operand_type(known, operands), operands[-1].constant
    compute = known.compute
    if compute is FUNCTIONS[pow].compute and type(exponent) is int:
        if exponent < 0 and isinstance(dtype, types.Integer):
            raise CompileError("Integers have no negative powers. Convert the fragment with .astype(float32).")
        if 0 < abs(exponent) <= _MAX_PRODUCTS:
            compute = functools.partial(_multiplied_out, exponent)
    return elementwise(operands, [dtype] * len(operands), types.boolean if known.is_test else dtype, compute)


def _multiplied_out(exponent: int, x: Value, _: Value) -> Value:
    product = functools.reduce(lambda left, right: scalars.multiply(left, right).to(x.type), [x] * abs(exponent))
    return product if exponent > 0 else scalars.divide(x.code.constant(1, x.type), product)


def _expect_fits(accumulator: Value, source: Value) -> None:
    if joint_shape([accumulator, source]) != accumulator.type.shape:
        raise CompileError(f"{accumulator.code.name}: {source.type} does not fit into {accumulator.type}.")


def _updated(known: Function, matrix: Value, operand: Value) -> Steps:
    steps = operated(known, matrix, operand)
    if not isinstance(matrix.type, Accumulator):
        return (yield from steps)
    _expect_fits(matrix, operand)
    dtype = next(steps).dtype  # type: ignore[union-attr]
    if isinstance(dtype, types.Float) and not matrix.type.element.is_float:
        raise CompileError(f"{matrix.type} cannot be updated in place with {dtype}. Write `y = x * scale` instead.")
    code = yield matrix.type
    assign(matrix, appended(operated(known, matrix, operand), code))
    return matrix


def assign(accumulator: Value, source: Value) -> None:
    kind = accumulator.type
    overwrite(accumulator, computed(accumulator.code, kind, reader(source, kind.working_type, kind)))


def _has_matrix(operands: Sequence[types.Type]) -> bool:
    return any(isinstance(kind, Distributed) for kind in operands)


def _define(spelling: Any, apply: Callable[..., Steps]) -> None:
    def definition(*operands: Value) -> Steps:
        return apply(*operands)

    is_operator = getattr(operator, spelling.__name__, None) is spelling
    (operation(spelling, Distributed, _has_matrix) if is_operator else function(Distributed, spelling))(definition)


for _spelling, _known in FUNCTIONS.items():
    _define(_spelling, functools.partial(operated, _known))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    _define(
        getattr(operator, f"__i{_name}__"), functools.partial(_updated, FUNCTIONS[getattr(operator, f"__{_name}__")])
    )


@function(Distributed, divmod, np.divmod)
def _divmod(left: Value, right: Value) -> Steps:
    halves = [FUNCTIONS[operator.floordiv], FUNCTIONS[operator.mod]]
    code = yield types.UniTuple(next(operated(halves[0], left, right)), 2)
    return code.pack([appended(operated(half, left, right), code) for half in halves])


@function(Distributed, np.where)
def chosen(condition: Value, x: Value, y: Value) -> Steps:
    joint_shape([condition, x, y])
    dtype = joint_type([x, y])
    return elementwise([condition, x, y], [types.boolean, dtype, dtype], dtype, condition.code.select)


@method(Distributed)
@function(Distributed, np.clip)
def _clip(matrix: Value, min: Operand = None, max: Operand = None) -> Steps:
    """Returns the elements limited to a range. None leaves one side open."""
    limits = [(limit, bound) for limit, bound in ((min, scalars.maximum), (max, scalars.minimum)) if limit is not None]
    operands = [matrix, *(limit for limit, _ in limits)]
    joint_shape(operands)
    dtype = joint_type(operands)

    def compute(x: Value, *values: Value) -> Value:
        for value, (_, bound) in zip(values, limits, strict=True):
            x = bound(x, value)
        return x

    return elementwise(operands, [dtype] * len(operands), dtype, compute)


def filled(kind: Fragment, value: Value) -> Steps:
    if not isinstance(value.type, types.Number | types.Boolean) or isinstance(value.type, types.Complex):
        raise CompileError(f"{value.code.name} takes a real number as the value, not {value.type}.")
    code = yield kind
    return built(code, kind, reader(value, kind.working_type, kind))


def indices(kind: Fragment, axis: int, start: Value) -> Steps:
    start.expect(types.Integer, "the start")
    code = yield kind
    first = start.to(types.int32) + first_cell(code, kind)[axis]
    return built(code, kind, lambda *cell: first + kind.steps[axis][cell[axis]])


def applied(function: Value, operands: Sequence[Value]) -> Steps:
    matrices = [operand for operand in operands if isinstance(operand.type, Distributed)]
    if not matrices or not isinstance(function.type, types.Callable):
        raise CompileError(
            f"{function.code.name} takes a function, then its arguments, at least one of them a fragment."
        )
    dtypes = [each.type.working_type if each in matrices else each.type for each in operands]
    result = calls.result_type(function.type, dtypes)
    if result is None:
        raise CompileError(f"{function.code.name} cannot call {function.type} on ({', '.join(map(str, dtypes))}).")
    kind = joint_fragment(matrices, types.unliteral(result))
    code = yield kind
    compute = scalars.as_numba_does(function.type, code, *dtypes)
    readers: dict[Value, Any] = {matrix: reader(matrix, matrix.type.working_type, kind) for matrix in matrices}
    return built(code, kind, lambda *cell: compute(*(readers[x](*cell) if x in readers else x for x in operands)))


@function(Distributed, np.full_like)
def _full_like(a: Value, fill_value: Value, dtype: Constant = None) -> Steps:
    return filled(a.expect(Distributed, "the model").type.like(dtype=dtype), fill_value)


def _define_like(spelling: Any, number: int) -> None:
    @function(Distributed, spelling)
    def definition(a: Value, dtype: Constant = None) -> Steps:
        kind = a.type.like(dtype=dtype)
        code = yield kind
        return appended(filled(kind, code.constant(number)), code)


_define_like(np.zeros_like, 0)
_define_like(np.ones_like, 1)


@method(Accumulator)
def _assign(accumulator: Value, source: Value) -> Steps:
    """Overwrites the accumulator with a fragment, another accumulator or a number."""
    _expect_fits(accumulator, source)
    yield None
    assign(accumulator, source)
    return None


@method(Distributed)
def _mask(matrix: Value, stop: Value, fill: Operand = 0) -> Steps:
    """Returns a fragment with `fill` in the columns from `stop` on. `stop` is an integer, or one for each row."""
    joint_shape([matrix, stop, fill])
    is_matrix = isinstance(stop.type, Distributed)
    if not isinstance(stop.type.dtype if is_matrix else stop.type, types.Integer) or (
        is_matrix and stop.type.extents[1] > 1
    ):
        raise CompileError(f"{matrix.code.name} takes an integer, or a column of them, as `stop`, not {stop.type}.")
    kind = joint_fragment([matrix, stop, fill], matrix.type.dtype)
    code = yield kind
    kept, filler = (reader(each, kind.working_type, kind) for each in (matrix, fill))
    # Measured from the thread's first column, each element is one comparison with an immediate.
    first, limit = first_cell(code, kind)[1], reader(stop, types.int32, kind)
    limits = [limit(row, 0) - first for row in range(kind.height)]

    def masked(row: int, column: int) -> Value:
        return code.select(limits[row] > kind.steps[1][column], kept(row, column), filler(row, column))

    return built(code, kind, masked)


_LINEAR_ALGEBRA = np.linalg.norm, np.linalg.inv, np.linalg.solve, np.dot, np.vdot, np.outer, operator.matmul


@function(Distributed, *_LINEAR_ALGEBRA)
@function(Tile, *_LINEAR_ALGEBRA)
def _refuse(*operands: Value) -> Steps:
    """Numba's own versions of these would first ask for SciPy."""
    kinds = [operand.type for operand in operands]
    ours = next((kind for kind in kinds if isinstance(kind, Distributed | Tile)), None)
    name = operands[0].code.name
    raise CompileError(ours.refuse_call(name, kinds) if ours else f"`{name}` takes no tuple of fragments or tiles.")
