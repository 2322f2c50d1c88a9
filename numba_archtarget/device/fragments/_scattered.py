"""Reads, writes and atomically updates the elements of an array or a tile that fragments of indices pick."""

import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

from numba import cuda
from numba.cuda import cgutils, types

from ..._numba.compiler import calls, overrides
from ...errors import CompileError
from .._core import scalars
from .._core.code import Operand, Value
from .._core.definition import Steps, appended, function, instruction, operation
from ..cluster import RemoteTile
from ..tiles import Tile, subscripted
from ._arrays import check_tile
from ._conversion import reader
from ._math import joint_fragment
from ._memory import write_tile
from ._types import Distributed, Fragment, built, is_original

_ATOMIC_TYPES = (types.float32, types.float64, types.int32, types.int64, types.uint32, types.uint64)


def _joint(array: Value, index: Value, *others: Value | None) -> Fragment:
    name, kind = array.code.name, array.type
    if not isinstance(kind, types.Array | Tile | RemoteTile):
        raise CompileError(f"{name} takes an array or a tile, not {kind}.")
    dtypes = [getattr(item.type, "dtype", item.type) for item in index.items]
    if [isinstance(dtype, types.Integer) for dtype in dtypes] != [True] * kind.ndim:
        raise CompileError(
            f"{name} takes an integer or a fragment of integers for each of the {kind.ndim} axes of {kind}, not "
            f"{types.unliteral(index.type)}. For a condition, pass `where=` to fragments.gather or fragments.scatter."
        )
    return joint_fragment([*index.items, *filter(None, others)], kind.dtype)


def _picked(array: Value, index: Value, where: Value | None, kind: Fragment) -> Iterator[tuple[int, int, Value]]:
    """Each cell with its indices. The caller's code for it runs only if they lie inside and `where` holds."""
    code = array.code
    if not isinstance(array.type, types.Array):
        shape = [code.constant(extent, types.int64) for extent in array.type.shape]
    else:
        view = code.context.make_array(array.type)(code.context, code.builder, array.ir)
        shape = [Value(code, types.int64, each) for each in cgutils.unpack_tuple(code.builder, view.shape)]
    readers = [reader(item, types.int64, kind) for item in index.items]
    wanted = reader(where or code.constant(True, types.boolean), types.boolean, kind)
    for cell in itertools.product(range(kind.height), range(kind.width)):
        given = [read(*cell) for read in readers]
        indices = [code.select(i < 0, i + n, i) for i, n in zip(given, shape, strict=True)]
        fits = (i.to(types.uint64) < n for i, n in zip(indices, shape, strict=True))
        inside = functools.reduce(operator.and_, fits, wanted(*cell))
        with code.when(inside):
            yield *cell, code.pack(indices) if len(indices) > 1 else indices[0]


def _call(callee: Any, *values: Value) -> Value:
    return scalars.as_numba_does(callee, values[0].code, *(value.type for value in values))(*values)


def _gathered(array: Value, index: Value, where: Operand = None, fill: Operand = 0) -> Steps:
    kind = _joint(array, index, where, fill)
    code = yield kind
    filler, cells = reader(fill, kind.working_type, kind), {}
    for cell in itertools.product(range(kind.height), range(kind.width)):
        cells[cell] = code.variable(kind.dtype)
        cells[cell][0] = filler(*cell)
    for row, column, at in _picked(array, index, where, kind):
        cells[row, column][0] = _call(operator.getitem, array, at)
    return built(code, kind, lambda *cell: cells[cell][0])


@instruction()
def gather(array: Operand, index: Operand, where: Operand = None, fill: Operand = 0) -> Steps:
    """Returns `array[index]` for an array or a tile, where `index` is a fragment or a tuple that has some.

    Elements whose index is out of range, or for which `where` is false, are `fill`.
    """
    return _gathered(array, index, where, fill)


def _written(callee: Any, array: Value, index: Value, values: Value, where: Value | None) -> Steps:
    kind = _joint(array, index, values, where)
    if isinstance(array.type, types.Array) and not array.type.mutable:
        raise CompileError(f"{array.code.name} cannot write to the read-only {array.type}.")
    if callee is not operator.setitem and kind.dtype not in _ATOMIC_TYPES:
        raise CompileError(f"{array.code.name} takes arrays of floats or integers of 32 or 64 bits, not {kind.dtype}.")
    code = yield None
    read = reader(values, getattr(values.type, "working_type", kind.working_type), kind)
    writes = is_original(code, kind)  # copies of an element in other threads must not add it again
    for row, column, at in _picked(array, index, where, kind):
        with code.when(writes):
            _call(callee, array, at, read(row, column).to(kind.dtype))
    return None


@instruction()
def scatter(array: Operand, index: Operand, values: Operand, where: Operand = None) -> Steps:
    """Does `array[index] = values` with an index as for `gather`, except out of range and where `where` is false."""
    return _written(operator.setitem, array, index, values, where)


@instruction()
def atomic_add(array: Operand, index: Operand, values: Operand, where: Operand = None) -> Steps:
    """Works as `scatter` does, but adds each value atomically, so indices may repeat."""
    return _written(calls.member(cuda.atomic, "add"), array, index, values, where)


def _has_matrix(kind: types.Type) -> bool:
    return any(isinstance(part, Distributed) for part in overrides.parts(kind))


def _is_picking(args: Sequence[types.Type]) -> bool:
    return isinstance(args[0], types.Array | Tile | RemoteTile) and _has_matrix(args[1])


operation(operator.getitem, Distributed, _is_picking)(_gathered)


@operation(operator.setitem, Distributed, _is_picking)
def _setitem(array: Value, index: Value, values: Value) -> Steps:
    return _written(operator.setitem, array, index, values, None)


@operation(operator.setitem, Distributed, lambda args: isinstance(args[0], Tile) and _is_storing(args))
def _set_slice(tile: Value, index: Value, matrix: Value) -> Steps:
    view = Value(tile.code, next(subscripted(tile, index)))
    if not isinstance(view.type, Tile):
        raise CompileError(matrix.type.refuse_call("setitem", [tile.type, index.type, matrix.type]))
    check_tile(view, matrix.type)
    code = yield None
    write_tile(matrix, appended(subscripted(tile, index), code))
    return None


def _is_storing(args: Sequence[types.Type]) -> bool:
    return isinstance(args[2], Distributed) and not _has_matrix(args[1])


def _define_atomic(name: str) -> None:
    @function(Distributed, getattr(cuda.atomic, name))
    def update(array: Value, index: Value, values: Value) -> Steps:
        return _written(calls.member(cuda.atomic, name), array, index, values, None)


for _name in ("add", "max", "min"):
    _define_atomic(_name)
