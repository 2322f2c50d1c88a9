"""Typed, aligned and swizzled tiles in dynamic shared memory."""

import contextlib
import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

from numba.cuda import types

from .._frontend import kernel_state
from .._numba.compiler.overrides import parts
from .._numba.constants.constant_types import Sliceable
from .._numba.types import TensorMapType, element_of, numba_type
from ..errors import CompileError, listing
from ._core import atomics, printing, proxies
from ._core.addresses import Address
from ._core.checks import check
from ._core.code import Operand, Value
from ._core.definition import Constant, DeviceType, Steps, appended, attribute, expose, instruction, method, operation
from ._core.proxies import Access
from ._core.ptx import emit
from ._core.subscripts import picks
from ._core.threads import GROUPS, place_in, synchronize
from ._core.tile_layout import ATOM_ROWS, Layout

__all__ = ["allocate", "layout", "like"]


class Shaped(DeviceType, Sliceable):
    def __init__(self, layout: Layout, /, **members: types.Type) -> None:
        self.layout = layout
        self.dtype, self.shape = numba_type(layout.element), layout.visible_shape
        self.ndim, self.swizzle, self.nbytes = len(self.shape), layout.swizzle, layout.nbytes
        self.size = math.prod(self.shape)
        placing = f"strides {(*layout.strides, layout.panel_stride)}, aligned to {layout.alignment}"
        super().__init__(f"{type(self).__name__}({layout}, {placing})", **members)


class TileLayout(Shaped):
    """The description of a tile, with no memory, as `tiles.layout` returns it."""


class Tile(Shaped):
    """A tile in shared memory, or a view of one."""

    is_tracked = True
    instead = {  # noqa: RUF012
        "": "For arithmetic on a whole tile, load it with `fragments.load(tile)`.",
        **dict.fromkeys(("sum", "max", "min", "mean", "astype", "copy"), "Load it first: `fragments.load(tile)`."),
        **dict.fromkeys(("reshape", "view", "ravel"), "Use `.reinterpret(tiles.layout(shape, dtype))`."),
        **dict.fromkeys(("matmul", "dot"), "Use `wgmma.mma` or `mma.multiply`."),
        "getiter": "Loop over `range(len(tile))`.",
        "setitem": "Copy into a tile with `tma.load`, or with `tile[:] = fragments.load(source)`.",
    }

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout, address=types.uint32, accessed=proxies.FLAG, fences=types.boolean)

    def address_of(self, tile: Value, indices: Sequence[Value], access: Access) -> Value:
        return element_address(tile, indices, access)


class _InnerTile(Tile):
    """A view within one instruction, which has the fences that its accesses need."""

    is_tracked = False


atomics.accept(Tile, lambda tile, index: Address(tile, index, Access.UPDATE).generic(tile.code))
expose(
    Shaped,
    shape="The shape, as a tuple of integers.",
    ndim="The number of axes.",
    size="The number of elements.",
    dtype="The element type.",
    swizzle="The width of the swizzle in bytes, or 0 for none.",
    nbytes="The size of the elements together, in bytes.",
)
expose(
    TensorMapType,
    dtype="The element type.",
    box="The shape of the box that one TMA copy moves.",
    swizzle="The width of the swizzle in bytes, or 0 for none.",
)


def tile_at(stored: Layout, address: Value, owner: Value) -> Value:
    """A tile at a shared address. `owner` is the tile or the ring that this memory is part of."""
    fences = owner.member("fences") if isinstance(owner.type, Tile) else True
    return address.code.make(Tile(stored), address=address, accessed=owner.member("accessed"), fences=fences)


def inner_tile(stored: Layout, address: Value) -> Value:
    return address.code.make(_InnerTile(stored), address=address, accessed=proxies.no_flag(address.code), fences=False)


def layout_of(source: Value) -> Layout:
    """The layout of a new tile that is like a tensor map's box, a `tiles.layout` or another tile."""
    kind = source.type
    if isinstance(kind, TensorMapType):
        if kind.swizzle and kind.box[-1] * kind.element.itemsize != kind.swizzle:
            raise CompileError(
                f"{source.code.name} needs a box whose rows fill its swizzle of {kind.swizzle} B, but a row of "
                f"{kind} takes {kind.box[-1] * kind.element.itemsize} B. Widen the box or use a smaller swizzle."
            )
        return Layout.of_box(kind.box, kind.element, kind.swizzle)
    if not isinstance(kind, Shaped):
        raise CompileError(f"{source.code.name} takes a tensor map, a tiles.layout or a tile, not {kind}.")
    dense = Layout.dense(kind.layout.shape, kind.layout.element, kind.swizzle)
    return dense.T if isinstance(kind, TileLayout) and kind.layout.transposed else dense


def _described(name: str, shape: Any, dtype: Any, swizzle: int) -> Layout:
    shape = shape if isinstance(shape, tuple) else (shape,)
    if not all(type(extent) is int for extent in shape) or not isinstance(dtype, types.Type):
        raise CompileError(f"{name} takes a shape of integers and an element type, not {shape} and {dtype!r}.")
    return Layout.dense(shape, element_of(dtype), swizzle)


def _reserved(described: Layout, fences: bool) -> Steps:
    code = yield Tile(described)
    address = kernel_state.reserve_shared(code.builder, described.nbytes, described.alignment)
    start = Value(code, types.uint32, address)
    return code.make(Tile(described), address=start, accessed=proxies.no_flag(code), fences=fences)


@instruction()
def allocate(shape: Constant, dtype: Constant, swizzle: Constant[int] = 0, fences: Constant[bool] = True) -> Steps:
    """Allocates a tile, which belongs to this line of the kernel.

    The launch adds its bytes to the dynamic shared memory. With `fences=False`, copies and MMAs of the tile issue no
    proxy fence, and the kernel calls `fence.proxy_async` itself.
    """
    return _reserved(_described("tiles.allocate", shape, dtype, swizzle), fences)


@instruction()
def like(source: Operand, fences: Constant[bool] = True) -> Steps:
    """Allocates a tile for one box of a tensor map, for a `tiles.layout`, or shaped as another tile is stored.

    `fences` is as in `allocate`.
    """
    return _reserved(layout_of(source), fences)


@instruction()
def layout(shape: Constant, dtype: Constant, swizzle: Constant[int] = 0, order: Constant[str] = "C") -> Steps:
    """Describes a tile without allocating it, for `pipeline.ring` and `Tile.reinterpret`.

    With the `order` "F", a 2-D tile is stored by columns, so it is the `.T` of one that is stored by rows.
    """
    if order != "C" and (order != "F" or not isinstance(shape, tuple) or len(shape) != 2):
        raise CompileError(f'tiles.layout takes the order "C", or "F" for two axes, not {order!r} for {shape}.')
    stored = _described("tiles.layout", shape[::-1] if order == "F" else shape, dtype, swizzle)
    kind = TileLayout(stored.T if order == "F" else stored)
    code = yield kind
    return code.make(kind)


def _column_offset(stored: Layout, column: Value) -> Value:
    if not stored.swizzle:
        return column * stored.element.itemsize
    width = stored.panel_columns
    return column // width * stored.panel_stride + column % width * stored.element.itemsize


def _unswizzled(stored: Layout, address: Value, indices: Sequence[Value]) -> Value:
    """The address of the element, or of the start of the slice, at these indices of the tile as it is stored."""
    for index, stride in zip(indices, stored.strides, strict=False):
        address += index * stride
    return address + _column_offset(stored, indices[-1]) if len(indices) == len(stored.shape) else address


def locator(tile: Value, access: Access, *origin: Value) -> Callable[[int, int], Value]:
    """Gives the address of the element some rows (a multiple of 8) and columns away from `origin`, as stored.

    The column steps must have no bit in common with the origin's column. Then all the addresses are a few
    registers, each with constant offsets.
    """
    proxies.note_access(tile, access)
    stored, address = tile.type.layout, tile.member("address")
    # The swizzle does not see whole atoms. Leaving those out lets all stages of a ring share the rest of the address.
    atoms = address & -ATOM_ROWS * stored.swizzle if stored.alignment >= ATOM_ROWS * stored.swizzle else address & 0
    start = _unswizzled(stored, address ^ atoms, origin)
    flipped = (start >> 3) & stored.swizzle_mask

    def locate(rows: int, columns: int) -> Value:
        within = columns % stored.panel_columns if stored.swizzle else 0
        beyond = rows * stored.pitch + stored.column_offset(columns - within)
        return ((start + stored.column_offset(within)) ^ flipped) + atoms + beyond

    return locate


def _checked_indices(tile: Value, indices: Sequence[Value]) -> list[Value]:
    """The indices in the order of storage. Literal ones count from the end when negative."""
    code, checked = tile.code, []
    for index, extent in zip(indices, tile.type.shape, strict=False):
        if index.constant is not None:
            if not -extent <= index.constant < extent:
                raise CompileError(f"The index {index.constant} is out of range for a {tile.type.layout}.")
            index = code.constant(index.constant % extent)
        checked.append(index.to(types.uint32))
        check(code, checked[-1] < extent, f"the index {{}} is out of range for an axis of {extent} of a tile", index)
    return checked[::-1] if tile.type.layout.transposed else checked


def element_address(tile: Value, indices: Sequence[Value], access: Access) -> Value:
    _expect_indices(tile, indices)
    return locator(tile, access, *_checked_indices(tile, indices))(0, 0)


def _expect_indices(tile: Value, indices: Sequence[Value]) -> None:
    stored = tile.type.layout
    if len(indices) != len(stored.shape):
        raise CompileError(f"An element of a {stored} has {len(stored.shape)} indices, not {len(indices)}.")
    for index in indices:
        index.expect(types.Integer, "an index")


def is_element(tile: Value, index: Value) -> bool:
    return [isinstance(item.type, types.Integer) for item in index.items] == [True] * tile.type.ndim


def subscripted(tile: Value, index: Value) -> Steps:
    stored = tile.type.layout
    if is_element(tile, index):
        code = yield tile.type.dtype
        return code.shared(element_address(tile, index.items, Access.READ), tile.type.dtype)[0]
    spelled = picks(index, tile.type.shape, f"a {stored}")
    if None in spelled:
        raise CompileError(f"`None` adds no axis to a {stored}. Load it with fragments.load, or use .reinterpret.")
    taken = [pick for pick in spelled if pick][:: -1 if stored.transposed else 1]
    view = stored.sliced(taken)
    code = yield Tile(view)
    starts = [code.value(pick.start, types.uint32) for pick in taken]
    for pick, start, extent in zip(taken, starts, stored.shape, strict=True):
        if isinstance(pick.start, Value):
            fits = start < extent - pick.step * (pick.length - 1)
            check(code, fits, f"the index {{}} is out of range for an axis of {extent} of a tile", pick.start)
    return tile_at(view, _unswizzled(stored, tile.member("address"), starts), tile)


def has_no_fragment(owner: type, args: Sequence[types.Type]) -> bool:
    """Fragments define the subscripts that they are part of."""
    return isinstance(args[0], owner) and not any(
        isinstance(part, Sliceable) for each in args[1:] for part in parts(each)
    )


@operation(operator.getitem, Tile, functools.partial(has_no_fragment, Tile))
def _getitem(tile: Value, index: Value) -> Steps:
    """Returns an element, or a view, as an array's subscript does. A slice has a constant length."""
    return subscripted(tile, index)


def expect_storable(tile: Value, value: Value) -> None:
    loses_part = isinstance(value.type, types.Complex) and not isinstance(tile.type.dtype, types.Complex)
    if loses_part or not isinstance(value.type, types.Number | types.Boolean):
        raise CompileError(f"An element of a {tile.type.layout} cannot hold {value.type}.")


@operation(operator.setitem, Tile, functools.partial(has_no_fragment, Tile))
def _setitem(tile: Value, index: Value, value: Value) -> Steps:
    """Writes one element, fills a slice with a number as `fill` does, or stores a fragment to a slice."""
    expect_storable(tile, value)
    next(subscripted(tile, index))
    code = yield None
    if is_element(tile, index):
        code.shared(element_address(tile, index.items, Access.WRITE), tile.type.dtype)[0] = value
    else:
        appended(_fill(appended(subscripted(tile, index), code), value), code)
    return None


@method(Tile)
def _fill(tile: Value, value: Operand, scope: Constant = None) -> Steps:
    """Sets every element to `value`.

    As with an array, each thread that calls it may then count on all elements. With a `scope` of "warp", "warpgroup"
    or "block", all threads of that group call it, share the work, and wait for each other at the end.
    """
    expect_storable(tile, value)
    if scope is not None and scope not in GROUPS:
        raise CompileError(f"Tile.fill takes {listing(map(repr, GROUPS), 'or')} as `scope`, not {scope!r}.")
    code = yield None
    if scope is None:
        text = "{ .reg .b32 below; activemask.b32 %0; mov.u32 below, %lanemask_lt; and.b32 below, below, %0; "
        here, rank, count = emit(code, text + "popc.b32 %1, below; popc.b32 %2, %0; }", results=[types.uint32] * 3)
    else:
        rank, count = place_in(code, GROUPS[scope])
    with code.loop(0, (count - 1 - rank + tile.type.size) // count) as turn:
        indices = _unravelled(turn * count + rank, tile.type.shape)
        code.shared(element_address(tile, indices, Access.WRITE), tile.type.dtype)[0] = value
    if scope is None:
        emit(code, "bar.warp.sync %0;", here)
    else:
        synchronize(code, GROUPS[scope], may_be_short=True)
    return None


def _unravelled(position: Value, shape: Sequence[int]) -> list[Value]:
    return [position // math.prod(shape[axis + 1 :]) % extent for axis, extent in enumerate(shape)]


def _printing_window(tile: Value) -> printing.Window:
    def window(row: Value, column: Value, count: int) -> Any:
        indices = _unravelled(row, tile.type.shape[:-1])
        addresses = (element_address(tile, [*indices, column + at], Access.READ) for at in range(count))
        return contextlib.nullcontext([tile.code.shared(address, tile.type.dtype)[0] for address in addresses])

    return window


printing.accept(Tile, lambda code, kind: code.constant(True, types.boolean), _printing_window)


@operation(len, Shaped)
def _length(tile: Value) -> Steps:
    """Returns the length of the first axis."""
    kind = types.literal(tile.type.shape[0])
    code = yield kind
    return code.constant(tile.type.shape[0], kind)


@attribute(Tile)
def _address(tile: Value) -> Steps:
    """The 32-bit shared address of the tile."""
    yield types.uint32
    proxies.note_access(tile, Access.ADDRESS)
    return tile.member("address")


@method(Tile)
def _address_of(tile: Value, *indices: Value) -> Steps:
    """Returns the 32-bit shared address of an element, with the swizzle applied."""
    _expect_indices(tile, indices)
    yield types.uint32
    return element_address(tile, indices, Access.ADDRESS)


def matrix_layout(tile: Value, role: str = "the tile") -> Layout:
    stored = tile.expect(Tile, role).type.layout
    if len(stored.shape) != 2:
        raise CompileError(f"{tile.code.name} takes a 2-D tile as {role}, not a {stored}. Index its first axes.")
    return stored


def transposed(tile: Value) -> Value:
    return tile_at(tile.type.layout.T, tile.member("address"), tile)


@attribute(Tile, name="T")
def _transposed(tile: Value) -> Steps:
    """A view of the same memory, with rows and columns swapped."""
    yield Tile(matrix_layout(tile).T)
    return transposed(tile)


def part(tile: Value, axis: int, start: Value, count: int) -> Steps:
    stored, noun = matrix_layout(tile), ("rows", "columns")[axis]
    start.expect(types.Integer, "the start")
    extent, axis = tile.type.shape[axis], axis ^ stored.transposed
    if not 0 < count <= extent:
        raise CompileError(f"A {stored} has {extent} {noun}, so {count} cannot be taken from it.")
    view, step = stored.part(axis, count)
    code = yield Tile(view)
    rule = f"{count} {noun} of a {stored} start at a multiple of {step} from 0 to {extent - count}"
    if start.constant is not None and (start.constant % step or not 0 <= start.constant <= extent - count):
        raise CompileError(f"{rule}, not at {start.constant}.")
    first = start.to(types.uint32)
    check(code, (first % step).eq(0) & (first <= extent - count), rule + ", not at {}", start)
    offset = _column_offset(stored, first) if axis else first * stored.pitch
    return tile_at(view, tile.member("address") + offset, tile)


@method(Tile)
def _rows(tile: Value, start: Operand, count: Constant[int]) -> Steps:
    """Returns a view of `count` rows, from row `start` on."""
    return part(tile, 0, start, count)


@method(Tile)
def _columns(tile: Value, start: Operand, count: Constant[int]) -> Steps:
    """Returns a view of `count` columns, from column `start` on."""
    return part(tile, 1, start, count)


@method(Tile)
def _reinterpret(tile: Value, source: Value) -> Steps:
    """Returns the tile's memory as another tile, which is described as for `tiles.like`."""
    stored, wanted = tile.type.layout, layout_of(source)
    if not stored.is_dense or stored.nbytes < wanted.nbytes or stored.alignment < wanted.alignment:
        raise CompileError(
            f"A {wanted} needs {wanted.nbytes} B in one piece, aligned to {wanted.alignment} B, but this {stored} has "
            f"{stored.nbytes} B{'' if stored.is_dense else ' in several pieces'}, aligned to {stored.alignment} B."
        )
    code = yield Tile(wanted)
    proxies.note_alias(code, stored, wanted)
    return tile_at(wanted, tile.member("address"), tile)
