"""Matrices and vectors in the registers of a group of threads, used without knowing which thread holds which element.

Operators, broadcasting, slices, reductions and NumPy's functions mean what they do in NumPy. Accumulators take part
as fragments do. A `layout` says how the threads share the elements, and by default it is that of `wgmma`.
"""

from typing import Any

import numpy as np
from numba.cuda import types

from ...errors import CompileError
from .._core import scalars
from .._core.code import Operand, Value
from .._core.definition import Constant, Steps, instruction
from .._core.threads import MAX_THREADS, WARP
from ..tiles import Tile
from . import _layout, _reductions  # noqa: F401  (the second gives fragments their reductions)
from ._arrays import array_axes, check_tile, read_array
from ._math import applied, chosen, filled, indices, operated
from ._memory import read_tile
from ._scattered import atomic_add, gather, scatter
from ._types import Fragment, FragmentLayout, described, fragment_of

__all__ = [
    "apply",
    "atomic_add",
    "column_indices",
    "from_registers",
    "full",
    "gather",
    "load",
    "maximum",
    "minimum",
    "mma_layout",
    "row_indices",
    "scatter",
    "striped_layout",
    "where",
]


@instruction()
def mma_layout() -> Steps:
    """Returns the layout of `mma.sync`, in which each warp has a fragment of its own."""
    return described(_layout.MMA)


@instruction()
def striped_layout(threads: Constant[int], vector: Constant[int], across: Constant = None) -> Steps:
    """Returns a layout for memory-bound work, in which each thread has runs of `vector` neighbours of a row.

    `threads` hold one fragment: a warp, a warpgroup, or the whole of a block that names its `threads`. `across` of
    them, by default all, share each row. Runs of 16 B make the fastest loads and stores.
    """
    across = threads if across is None else across
    is_power = all(type(each) is int and each > 0 and each.bit_count() == 1 for each in (threads, vector, across))
    if not (is_power and WARP <= threads <= MAX_THREADS and across <= threads):
        raise CompileError(
            f"fragments.striped_layout takes powers of two: {WARP} to {MAX_THREADS} threads, a vector, and at most as "
            f"many threads across, not {threads}, {vector} and {across}."
        )
    return described(_layout.striped(threads, vector, across))


def _kind(shape: Any, dtype: Any, warp_rows: int, layout: Value | None) -> Fragment:
    shape = (shape,) if type(shape) is int else shape
    if warp_rows not in _layout.BY_WARP_ROWS:
        raise CompileError(f"`warp_rows` is 16, or 32 for a multiple of 128 rows, not {warp_rows}.")
    given = layout and layout.expect(FragmentLayout, "`layout`").type.layout
    return Fragment(shape, dtype, given or _layout.BY_WARP_ROWS[warp_rows])


@instruction()
def full(
    shape: Constant,
    value: Operand,
    dtype: Constant = types.float32,
    warp_rows: Constant[int] = 16,
    layout: Operand = None,
) -> Steps:
    """Returns a fragment with one value in every element.

    Here and elsewhere, `layout` is another fragment's `.layout`, or one that this module returns. `warp_rows=32` is
    short for the layout of 128 rows from tensor memory.
    """
    return filled(_kind(shape, dtype, warp_rows, layout), value)


@instruction()
def row_indices(
    count: Constant[int], start: Operand = 0, warp_rows: Constant[int] = 16, layout: Operand = None
) -> Steps:
    """Returns the (count, 1) fragment of int32 that counts up from `start`."""
    return indices(_kind((count, 1), types.int32, warp_rows, layout), 0, start)


@instruction()
def column_indices(count: Constant[int], start: Operand = 0, layout: Operand = None) -> Steps:
    """Returns the (1, count) fragment of int32 that counts up from `start`."""
    return indices(_kind((1, count), types.int32, 16, layout), 1, start)


@instruction()
def load(
    source: Operand,
    shape: Constant = None,
    origin: Operand = None,
    warp_rows: Constant[int] = 16,
    layout: Operand = None,
    fill: Operand = 0,
) -> Steps:
    """Loads a tile as a fragment, or the part of an array that has `shape` and starts at `origin`.

    Elements beyond the edges of the array are `fill`.
    """
    if isinstance(source.type, Tile):
        if source.type.ndim > 2:
            raise CompileError(f"fragments.load takes a 2-D tile, not a {source.type.layout}. Index its first axes.")
        kind = _kind(shape or source.type.shape, source.type.dtype, warp_rows, layout)
        if kind.size != np.prod(source.type.shape) or origin is not None:
            raise CompileError("fragments.load reads the whole of a tile. Take a slice of the tile.")
        check_tile(source, kind)
        yield kind
        return read_tile(source, kind)
    kind = _kind(shape, source.expect(types.Array, "the source, if not a tile").type.dtype, warp_rows, layout)
    array_axes(source, kind, origin)
    next(filled(kind, fill))
    yield kind
    return read_array(source, kind, origin, fill)


@instruction()
def from_registers(
    registers: Operand,
    shape: Constant,
    dtype: Constant = types.float32,
    warp_rows: Constant[int] = 16,
    layout: Operand = None,
) -> Steps:
    """Returns the fragment whose `.registers` are this tuple."""
    kind = _kind(shape, dtype, warp_rows, layout)
    if [item.type for item in registers.items] != list(kind.storage()):
        raise CompileError(f"{kind} is {len(kind.order)} registers of {kind.register}, not {registers.type}.")
    code = yield kind
    return fragment_of(code, kind, registers.items)


@instruction()
def apply(function: Operand, *operands: Operand, args: Operand = None) -> Steps:
    """Calls a device function, an instruction or one of `math`'s on each element.

    Fragments are broadcast, and arrive one element at a time, 8- and 16-bit ones widened to 32 bits. Any other
    operand, such as an array, is passed as it is, and so are the members of the tuple `args`, after the operands.
    """
    return applied(function, [*operands, *(args.items if args else ())])


@instruction()
def where(condition: Operand, if_true: Operand, if_false: Operand) -> Steps:
    """Picks each element from `if_true` or `if_false`, which are fragments or numbers, as `np.where` does."""
    return chosen(condition, if_true, if_false)


@instruction()
def maximum(left: Operand, right: Operand) -> Steps:
    """Returns the elementwise maximum. If one of two elements is NaN, the result is the other, as with `np.fmax`."""
    return operated(scalars.FUNCTIONS[np.fmax]._replace(takes="numbers"), left, right)


@instruction()
def minimum(left: Operand, right: Operand) -> Steps:
    """Returns the elementwise minimum. If one of two elements is NaN, the result is the other, as with `np.fmin`."""
    return operated(scalars.FUNCTIONS[np.fmin]._replace(takes="numbers"), left, right)
