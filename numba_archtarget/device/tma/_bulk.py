"""Bulk copies of contiguous bytes, which need no tensor map."""

from numba.cuda import types

from ..._numba.types import element_of
from ...errors import CompileError
from .._core import proxies
from .._core.checks import check
from .._core.code import Operand, Value
from .._core.definition import Constant, Steps, instruction
from .._core.ptx import emit
from .._core.tile_layout import CHUNK_BYTES
from ..fragments._memory import send_to_tile, tile_vectors
from ..fragments._types import Distributed
from ..mbarrier import expect_barrier, in_block
from ..tiles import Tile, inner_tile
from ._boxes import COMMIT, check_policy, check_reduction, copy

_RULE = "a bulk copy moves a multiple of 16 B between addresses that are multiples of 16"


def _check_array(array: Value) -> None:
    if array.expect(types.Array, "the array").type.layout not in "CF":
        raise CompileError(f"{array.code.name} takes a contiguous array, not {array.type}. Use a tensor map.")


def _check_sides(tile: Value, other: Value, nbytes: Value | None) -> None:
    name, stored = tile.code.name, tile.expect(Tile, "the tile").type.layout
    if not stored.is_dense or stored.alignment < CHUNK_BYTES or (nbytes is None and stored.nbytes % CHUNK_BYTES):
        raise CompileError(f"{name}: {_RULE}, in one piece, which this {stored} does not allow.")
    if other.type.dtype != tile.type.dtype:
        raise CompileError(f"{name} does not convert between a {stored} and {other.type}.")
    if nbytes is not None:
        nbytes.expect(types.Integer, "`nbytes`")


def _size(nbytes: Value, room: int) -> Value:
    if nbytes.constant is not None and (nbytes.constant % CHUNK_BYTES or not 0 <= nbytes.constant <= room):
        raise CompileError(f"{nbytes.code.name}: {_RULE}, here at most {room} B, not {nbytes.constant} B.")
    size = nbytes.to(types.uint32)
    check(size.code, (size % CHUNK_BYTES).eq(0) & (size <= room), f"{_RULE}, here at most {room} B, not {{}} B", nbytes)
    return size


def _tile_size(tile: Value, nbytes: Value | None) -> Value:
    return tile.code.constant(tile.type.nbytes) if nbytes is None else _size(nbytes, tile.type.nbytes)


def _start(array: Value, size: Value) -> Value:
    """The array's address in the global state space."""
    code = array.code
    fields = code.context.make_array(array.type)(code.context, code.builder, array.ir)
    address = Value(code, types.uint64, code.builder.ptrtoint(fields.data, fields.nitems.type))
    room = Value(code, types.int64, fields.nitems) * element_of(array.type.dtype).itemsize
    check(code, (address % CHUNK_BYTES).eq(0), _RULE + ", but the array starts {} B past one", address % CHUNK_BYTES)
    check(code, room >= size, "a bulk copy of {} B does not fit an array of {} B", size, room)
    return emit(code, "cvta.to.global.u64 %0, %1;", address, results=[types.uint64], pure=True)[0]


@instruction(needs="cp.async.bulk")
def load_bulk(
    tile: Operand,
    array: Operand,
    barrier: Operand,
    nbytes: Operand = None,
    multicast: Operand = None,
    cache: Constant = None,
) -> Steps:
    """Starts to fill the tile, or its first `nbytes`, from the start of a contiguous array. Bytes keep their order."""
    _check_array(array)
    _check_sides(tile, array, nbytes)
    expect_barrier(barrier, multicast)
    check_policy("tma.load_bulk", cache)
    code = yield None
    size = _tile_size(tile, nbytes)
    proxies.before_fill(tile)
    opcode = f"cp.async.bulk.shared::{'cta' if multicast is None else 'cluster'}.global.mbarrier::complete_tx::bytes"
    values = [tile.member("address"), _start(array, size), size, barrier.member("address")]
    copy(code, opcode, "[%0], [%1], %2, [%3]", values, cache, multicast)
    return None


def _stored(array: Value, tile: Value, op: str | None, nbytes: Value | None, cache: str | None, commit: bool) -> Steps:
    _check_array(array)
    _check_sides(tile, array, nbytes)
    check_policy(array.code.name, cache)
    element, ending = tile.type.layout.element, ""
    if op is not None:
        check_reduction(array.code.name, op, element)
        kind = f"b{8 * element.itemsize}" if op in ("and", "or", "xor") else element.ptx
        ending = f".{op}{'.noftz' * (op == 'add' and element.itemsize == 2)}.{kind}"
    code = yield None
    size = _tile_size(tile, nbytes)
    proxies.before_copy(tile)
    opcode = f"cp{'.reduce' * bool(op)}.async.bulk.global.shared::cta.bulk_group"
    copy(code, opcode, "[%0], [%1], %2", [_start(array, size), tile.member("address"), size], cache, ending=ending)
    if commit:
        emit(code, COMMIT)
    return None


@instruction(needs="cp.async.bulk")
def store_bulk(
    array: Operand, tile: Operand, nbytes: Operand = None, cache: Constant = None, commit: Constant[bool] = True
) -> Steps:
    """Starts to copy the tile, or its first `nbytes`, to the start of a contiguous array, as one group for `wait`."""
    return _stored(array, tile, None, nbytes, cache, commit)


@instruction(needs="cp.async.bulk")
def reduce_bulk(
    array: Operand,
    tile: Operand,
    op: Constant[str] = "add",
    nbytes: Operand = None,
    cache: Constant = None,
    commit: Constant[bool] = True,
) -> Steps:
    """Works as `store_bulk` does, but combines each element atomically with the one in the array."""
    return _stored(array, tile, op, nbytes, cache, commit)


@instruction(needs="cp.async.bulk")
def prefetch_bulk(array: Operand, nbytes: Operand, cache: Constant = None) -> Steps:
    """Starts to bring the first `nbytes` of a contiguous array into L2."""
    _check_array(array)
    nbytes.expect(types.Integer, "`nbytes`")
    check_policy("tma.prefetch_bulk", cache)
    code = yield None
    size = _size(nbytes, (1 << 32) - CHUNK_BYTES)
    copy(code, "cp.async.bulk.prefetch.L2.global", "[%0], %1", [_start(array, size), size], cache)
    return None


@instruction(needs="cp.async.bulk")
def send(destination: Operand, source: Operand, barrier: Operand, rank: Operand) -> Steps:
    """Starts to copy into `destination` in the block `rank` of the cluster (DSMEM), whose `barrier` counts the bytes.

    The source is a tile, which one thread sends, or a fragment or an accumulator, which its warpgroup does.
    """
    kind = destination.expect(Tile, "the destination").type
    expect_barrier(barrier, rank)
    if isinstance(source.type, Distributed):
        sent = source.type.like(source.type.shape, kind.dtype)
        fits = (
            kind.shape == sent.shape
            and sent.size >= sent.height * sent.width * sent.layout.threads
            and sent.element.itemsize == 4
        )
        if not (fits and tile_vectors(destination, sent).length > 1):
            raise CompileError(
                f"tma.send writes {source.type} to an untransposed tile of the same shape and of 32-bit elements, "
                f"not to a {kind.layout}."
            )
    else:
        _check_sides(source, destination, None)
        _check_sides(destination, source, None)
        if (kind.shape, kind.swizzle) != (source.type.shape, source.type.swizzle):
            raise CompileError(f"tma.send cannot copy a {source.type.layout} to a {kind.layout}.")
    code = yield None
    there, signalled = (in_block(value.member("address"), rank) for value in (destination, barrier))
    if isinstance(source.type, Distributed):
        proxies.note_access(destination, proxies.Access.WRITE)
        send_to_tile(source, inner_tile(kind.layout, there), signalled)
    else:
        proxies.note_fill(destination)
        proxies.before_copy(source)
        opcode = "cp.async.bulk.shared::cluster.shared::cta.mbarrier::complete_tx::bytes"
        values = [there, source.member("address"), _tile_size(source, None), signalled]
        copy(code, opcode, "[%0], [%1], %2, [%3]", values, None)
    return None
