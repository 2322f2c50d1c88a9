"""Thread block clusters, whose blocks (CTAs) run together and share distributed shared memory (DSMEM)."""

import functools
import operator

from numba.cuda import types

from ..errors import CompileError
from ._core import atomics
from ._core.addresses import Address, check_space
from ._core.checks import check
from ._core.code import Code, Operand, Slots, Value
from ._core.definition import Constant, Steps, appended, instruction, operation
from ._core.proxies import Access
from ._core.ptx import emit, vector
from .tiles import Shaped, Tile, expect_storable, has_no_fragment, is_element, subscripted

__all__ = ["arrive", "block", "count", "index", "map", "rank", "shape", "size", "store_async", "sync", "wait"]

MAX_BLOCKS = 16
_XYZ = types.UniTuple(types.int32, 3)


def special(code: Code, register: str) -> Value:
    code.require("barrier.cluster")
    return emit(code, f"mov.u32 %0, %{register};", results=[types.int32], pure=True)[0]


def _triple(register: str) -> Steps:
    code = yield _XYZ
    return code.pack([special(code, f"{register}.{axis}") for axis in "xyz"])


@instruction()
def rank() -> Steps:
    """Returns the block's position in its cluster, from 0."""
    code = yield types.int32
    return special(code, "cluster_ctarank")


@instruction()
def size() -> Steps:
    """Returns the number of blocks in a cluster."""
    code = yield types.int32
    return special(code, "cluster_nctarank")


@instruction()
def block() -> Steps:
    """Returns the block's position in its cluster, as (x, y, z)."""
    return _triple("cluster_ctaid")


@instruction()
def shape() -> Steps:
    """Returns the number of blocks in a cluster along (x, y, z)."""
    return _triple("cluster_nctaid")


@instruction()
def index() -> Steps:
    """Returns the cluster's position in the grid, as (x, y, z)."""
    return _triple("clusterid")


@instruction()
def count() -> Steps:
    """Returns the number of clusters in the grid along (x, y, z)."""
    return _triple("nclusterid")


@instruction()
def arrive(relaxed: Constant[bool] = False) -> Steps:
    """Arrives at the cluster's barrier without waiting, which is the first half of `sync`.

    Unless it is `relaxed`, it publishes this thread's writes to the threads that then call `wait`.
    """
    code = yield None
    emit(code, f"barrier.cluster.arrive.{'relaxed' if relaxed else 'release'};")


@instruction()
def wait() -> Steps:
    """Waits until every thread of the cluster has arrived, which is the second half of `sync`."""
    code = yield None
    emit(code, "barrier.cluster.wait.acquire;")


@instruction()
def sync() -> Steps:
    """Waits for every thread of the cluster, and sees what they wrote."""
    code = yield None
    emit(code, "barrier.cluster.arrive.release; barrier.cluster.wait.acquire;")


@instruction()
def map(array: Operand, rank: Operand) -> Steps:
    """Returns the same tile, shared array or uint32 shared address in the block `rank` of the cluster (DSMEM).

    That block must have started, and must not end while others use its memory: `sync` before and after.
    """
    if not (isinstance(array.type, types.Array | Tile) or array.type == types.uint32):
        raise CompileError(f"cluster.map takes a tile, a shared array or a uint32 shared address, not {array.type}.")
    rank.expect(types.Integer, "the rank")
    if isinstance(array.type, Tile):
        code = yield RemoteTile(array.type)
        return code.make(RemoteTile(array.type), tile=array, rank=checked_rank(code, rank))
    code = yield array.type
    if array.type == types.uint32:
        return mapped(code, array, checked_rank(code, rank))
    view = code.context.make_array(array.type)(code.context, code.builder, array.ir)
    check_space(code, view.data, "shared")
    pointer = Value(code, types.CPointer(array.type.dtype), view.data)
    view.data = mapped_pointer(pointer, checked_rank(code, rank)).ir
    return Value(code, array.type, view._getvalue())


@instruction()
def store_async(array: Operand, index: Operand, values: Operand, barrier: Operand, rank: Operand) -> Steps:
    """Writes 4, 8 or 16 bytes to the shared memory of block `rank`, and counts them on its mbarrier.

    The address and the barrier's uint32 address are given as they are in this block.
    """
    location, items = (
        Address(array, index, Access.WRITE),
        [item.expect(types.Number, "a value") for item in values.items],
    )
    dtype = location.dtype or types.unliteral(items[0].type)
    bits = getattr(dtype, "bitwidth", 0)
    if bits not in (32, 64) or isinstance(dtype, types.Complex) or len(items) * bits not in (32, 64, 128):
        raise CompileError(
            f"cluster.store_async writes 4, 8 or 16 bytes of 32- or 64-bit numbers, not {len(items)} of {dtype}."
        )
    if barrier.type != types.uint32:
        raise CompileError(f"cluster.store_async takes a barrier's uint32 address, not {barrier.type}.")
    rank.expect(types.Integer, "the rank")
    code = yield None
    rank = checked_rank(code, rank)
    addresses = (mapped(code, each, rank) for each in (location.shared(code, len(items) * bits // 8), barrier))
    width, operands = (f".v{len(items)}", vector(2, len(items))) if len(items) > 1 else ("", "%2")
    template = f"st.async.shared::cluster.mbarrier::complete_tx::bytes{width}.b{bits} [%0], {operands}, [%1];"
    emit(code, template, *addresses, *(item.to(dtype) for item in items), convergent=False)


def mapped(code: Code, address: Value, rank: Value) -> Value:
    template = "mapa.shared::cluster.u32 %0, %1, %2;"
    return emit(code, template, address, rank.to(types.uint32), results=[types.uint32], pure=True)[0]


def mapped_pointer(pointer: Value, rank: Value) -> Value:
    return emit(pointer.code, "mapa.u64 %0, %1, %2;", pointer, rank, results=[pointer.type], pure=True)[0]


class RemoteTile(Shaped):
    """A tile of any block of the cluster, as `cluster.map` returns it. It has elements, views and `cuda.atomic`."""

    instead = {"": "Use its elements, or send a whole tile with `tma.send`."}  # noqa: RUF012

    def __init__(self, tile: Tile) -> None:
        super().__init__(tile.layout, tile=tile, rank=types.uint32)


def _remote_element(remote: Value, index: Value, access: Access) -> Slots:
    code, kind = remote.code, types.CPointer(remote.type.dtype)
    pointer = Address(remote.member("tile"), index, access).generic(code)
    return Slots(mapped_pointer(Value(code, types.voidptr, pointer).bitcast(kind), remote.member("rank")))


atomics.accept(RemoteTile, lambda remote, index: _remote_element(remote, index, Access.UPDATE).pointer.ir)


@operation(operator.getitem, RemoteTile, functools.partial(has_no_fragment, RemoteTile))
def _getitem(remote: Value, index: Value) -> Steps:
    """Returns an element, or a view as a tile's subscript does."""
    result = next(subscripted(Value(remote.code, remote.type.members["tile"]), index))
    code = yield RemoteTile(result) if isinstance(result, Tile) else result
    if not isinstance(result, Tile):
        return _remote_element(remote, index, Access.READ)[0]
    view = appended(subscripted(remote.member("tile"), index), code)
    return code.make(RemoteTile(result), tile=view, rank=remote.member("rank"))


@operation(operator.setitem, RemoteTile, functools.partial(has_no_fragment, RemoteTile))
def _setitem(remote: Value, index: Value, value: Value) -> Steps:
    """Writes one element."""
    expect_storable(remote, value)
    if not is_element(remote, index):
        raise CompileError(f"Another block's tile is written an element at a time, by {remote.type.ndim} integers.")
    yield None
    _remote_element(remote, index, Access.WRITE)[0] = value
    return None


def checked_rank(code: Code, rank: Value) -> Value:
    if rank.constant is not None and not 0 <= rank.constant < MAX_BLOCKS:
        raise CompileError(f"A cluster has at most {MAX_BLOCKS} blocks, so none has the rank {rank.constant}.")
    unsigned = rank.to(types.uint32)
    check(code, lambda: unsigned < special(code, "cluster_nctarank"), "the cluster has no block of rank {}", rank)
    return unsigned
