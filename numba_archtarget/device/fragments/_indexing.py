"""Slices, transposes and printing of fragments."""

import operator

import numpy as np
from numba.cuda import types

from ...errors import CompileError
from .._core import printing
from .._core.checks import check
from .._core.code import Operand, Value
from .._core.definition import Constant, Steps, attribute, function, method, operation
from .._core.subscripts import Pick, picks
from ._exchange import check_movable, in_layout, is_first_thread, is_free, part, printing_window, whole
from ._types import Distributed, Fragment, FragmentLayout, cells_of, fragment_of, registers_of

printing.accept(Distributed, is_first_thread, printing_window)


def transposed_type(kind: Distributed, shape: tuple[int, ...] | None = None) -> Fragment:
    return Fragment(shape or kind.extents[::-1], kind.dtype, kind.layout.T)


def reshaped(matrix: Value, kind: Distributed) -> Value:
    """The same registers as a fragment that is transposed, or has one axis of extent 1 more or less."""
    return fragment_of(matrix.code, kind, registers_of(matrix))


@attribute(Distributed, name="T")
@method(Distributed, name="transpose")
@function(Distributed, np.transpose)
def _transposed(matrix: Value) -> Steps:
    """The transpose. It takes no instruction, since only the layout changes."""
    kind = transposed_type(matrix.type) if matrix.type.ndim == 2 else matrix.type.like()
    yield kind
    return reshaped(matrix, kind)


@operation(len, Distributed)
def _length(matrix: Value) -> Steps:
    """Returns the length of the first axis."""
    kind = types.literal(matrix.type.shape[0])
    code = yield kind
    return code.constant(matrix.type.shape[0], kind)


@operation(operator.getitem, Distributed)
def _getitem(matrix: Value, index: Operand = None) -> Steps:
    """Returns a slice or an element, as in NumPy. `None` adds an axis to a vector."""
    source, index = matrix.type, index or Value(matrix.code, types.none)
    if any(isinstance(item.type, Distributed) for item in index.items):
        raise CompileError(source.refuse_call("getitem", [source, index.type]))
    spelled = picks(index, source.shape, source)
    taken = [Pick(0, 1, is_kept=False)] * (source.ndim == 1) + [pick for pick in spelled if pick]
    held = source.like(tuple(pick.length for pick in taken))
    shape = tuple(pick.length if pick else 1 for pick in spelled if not pick or pick.is_kept)
    if len(shape) > 2:
        raise CompileError(f"A fragment has at most two axes, but this subscript of {source} gives the shape {shape}.")
    is_turned = (1, 1, *shape)[-2:] != held.extents
    kind = source.dtype if not shape else transposed_type(held, shape) if is_turned else held.like(shape)
    code = yield kind
    for axis, (pick, extent) in enumerate(zip(taken, source.extents, strict=True)):
        if isinstance(pick.start, Value):
            start = pick.start.to(types.int32)
            start = start if pick.is_kept else code.select(start < 0, start + extent, start)
            fits = start.to(types.uint32) < extent - pick.step * (pick.length - 1)
            check(code, fits, f"the index {{}} is out of range for an axis of {extent} of a fragment", pick.start)
            taken[axis] = pick._replace(start=start)
    result = part(matrix, held, taken)
    return reshaped(result, kind) if shape else cells_of(result)[0][0]


def _aligned_part(matrix: Value, axis: int, start: int, count: int) -> Steps:
    source, noun, taken = matrix.type, ("rows", "columns")[axis], whole(matrix.type)
    taken[axis], step = Pick(start, count), source.layout.period(axis)
    shape = tuple(pick.length for pick in taken)
    if count < 1 or count % step or not is_free(source, kind := source.like(shape), taken):
        raise CompileError(
            f"The {noun} of {source} are taken in multiples of {step}, within its shape, not {count} of them from "
            f"{start}. A slice takes any others, through shared memory."
        )
    yield kind
    return part(matrix, kind, taken)


@method(Distributed)
def _rows(matrix: Value, start: Constant[int], count: Constant[int]) -> Steps:
    """Returns a fragment of `count` rows, from row `start` on. Unlike a slice, it refuses what is not free."""
    return _aligned_part(matrix, 0, start, count)


@method(Distributed)
def _columns(matrix: Value, start: Constant[int], count: Constant[int]) -> Steps:
    """Returns a fragment of `count` columns, from column `start` on. Unlike a slice, it refuses what is not free."""
    return _aligned_part(matrix, 1, start, count)


@method(Distributed)
def _to_layout(matrix: Value, layout: Operand) -> Steps:
    """Returns the same elements in another layout for as many threads."""
    kind = Fragment(matrix.type.shape, matrix.type.dtype, layout.expect(FragmentLayout, "the layout").type.layout)
    check_movable(matrix.code.name, matrix.type, kind)
    yield kind
    return reshaped(in_layout(matrix, kind.layout), kind)


@method(Distributed)
@function(Distributed, np.copy)
def _copy(matrix: Value) -> Steps:
    """Returns a fragment of the present elements, which later changes of an accumulator leave as they are."""
    yield matrix.type.like()
    return reshaped(matrix, matrix.type)
