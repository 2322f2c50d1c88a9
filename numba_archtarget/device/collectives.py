"""Reductions and scans over the threads of a warp, a warpgroup, a block or a cluster.

Each thread of the `scope` calls them with one value, which is a number, or a tuple or struct of numbers. `op` is "sum",
"prod", "max", "min", "and", "or", "xor", or an associative function of two values. Values are combined in the order of
their threads, so results are the same from run to run. The scope "blocks" takes one value from each block of the
cluster, that of its first thread.
"""

from collections.abc import Callable
from typing import NamedTuple

from numba.cuda import types

from .._frontend import block, kernel_state
from .._numba.compiler.overrides import parts
from ..errors import CompileError, listing
from . import cluster, mbarrier
from ._core import scalars
from ._core.code import Operand, Slots, Value
from ._core.definition import Constant, Steps, instruction
from ._core.ptx import emit
from ._core.threads import GROUPS, WARP, Scratch, place_in, shuffled, size_of, synchronize

__all__ = ["exclusive_scan", "inclusive_scan", "reduce"]

_SCOPES = (*GROUPS, "cluster", "blocks")
_SENT_BYTES = 8  # in one store to another block, and in a barrier
_Combine = Callable[[Value, Value], Value]


class _Progress(NamedTuple):
    """What a thread knows of its group. The compiler drops what a call does not return."""

    total: Value
    before: Value  # of the threads before this one, if it `is_later`
    is_later: Value

    def within(self, outer: "_Progress", combine: _Combine) -> "_Progress":
        """The same for the larger group, in which `outer` is the progress of this one."""
        select = self.total.code.select
        joined = select(self.is_later, combine(outer.before, self.before), outer.before)
        return _Progress(outer.total, select(outer.is_later, joined, self.before), self.is_later | outer.is_later)


def _over_lanes(value: Value, combine: _Combine) -> _Progress:
    """Each lane reads only those below it, so a block's last warp may be short."""
    code = value.code
    lane, lanes = place_in(code, WARP)
    for distance in (1, 2, 4, 8, 16):
        value = code.select(lane >= distance, combine(shuffled(value, "up", distance), value), value)
    return _Progress(shuffled(value, "idx", lanes - 1), shuffled(value, "up", 1), lane.ne(0))


def _over_members(read: Callable[[Value], Value], count: Value, mine: Value, combine: _Combine) -> _Progress:
    code, first = count.code, read(count.code.constant(0))
    total, before = (code.variable(first.type) for _ in range(2))
    total[0] = before[0] = first
    with code.loop(1, count) as member:
        before[0] = code.select(member.eq(mine), total[0], before[0])
        total[0] = combine(total[0], read(member))
    return _Progress(total[0], before[0], mine.ne(0))


def _over_warps(total: Value, threads: int | None, combine: _Combine) -> _Progress:
    code, scratch = total.code, Scratch(total.code, total.type, 1)
    rank, count = place_in(code, threads)
    with code.when((rank % WARP).eq(0)):
        scratch.of(scratch.warp)[0] = total
    synchronize(code, threads, may_be_short=True)
    first, warps = scratch.warp - rank // WARP, (count + WARP - 1) // WARP
    progress = _over_members(lambda warp: scratch.of(first + warp)[0], warps, rank // WARP, combine)
    synchronize(code, threads, may_be_short=True)
    return progress


def _over_blocks(total: Value, combine: _Combine) -> _Progress:
    code = total.code
    named = Value(code, types.uint32, block.cluster_blocks(code.builder))
    blocks = code.select(named.ne(0), named, cluster.special(code, "cluster_nctarank"))
    mine, thread = cluster.special(code, "cluster_ctarank").to(types.uint32), code.thread_rank()
    # Each block has a barrier and a place for the total of each, in its own memory.
    stride = -(-size_of(code, total.type) // _SENT_BYTES) * _SENT_BYTES
    memory = kernel_state.reserve_shared(code.builder, _SENT_BYTES + cluster.MAX_BLOCKS * stride, _SENT_BYTES)
    barrier = Value(code, types.uint32, memory)

    def place(rank: Value) -> Value:
        return barrier + _SENT_BYTES + rank * stride

    with code.builder.if_else(blocks.eq(1).ir) as (alone, together):
        with alone:
            with code.when(thread.eq(0)):
                code.shared(place(mine), total.type)[0] = total
            synchronize(code, None)
        with together:
            _exchange(total, barrier, place(mine), stride, blocks)
    progress = _over_members(lambda rank: code.shared(place(rank), total.type)[0], blocks, mine, combine)
    synchronize(code, None)
    with code.when(thread.eq(0) & blocks.ne(1)):
        emit(code, "mbarrier.inval.shared.b64 [%0];", barrier)
    return progress


def _exchange(total: Value, barrier: Value, place: Value, nbytes: int, blocks: Value) -> None:
    """Sends the first thread's `total` to that place in every block, and waits for those of the others.

    A cluster barrier that released the totals would also wait for all of the block's stores to global memory.
    """
    code, is_first = total.code, total.code.thread_rank().eq(0)
    with code.when(is_first):
        emit(code, "mbarrier.init.shared.b64 [%0], 1; fence.mbarrier_init.release.cluster;", barrier)
        mbarrier.signal(barrier, "arrive.expect_tx", blocks * nbytes)
    emit(code, "barrier.cluster.arrive.relaxed; barrier.cluster.wait;")
    with code.when(is_first):
        words = code.variable(types.uint64, nbytes // _SENT_BYTES)
        words[nbytes // _SENT_BYTES - 1] = 0
        Slots(words.pointer.bitcast(types.CPointer(total.type)))[0] = total
        with code.loop(0, blocks) as rank:
            there, signalled = (cluster.mapped(code, address, rank) for address in (place, barrier))
            for word in range(nbytes // _SENT_BYTES):
                text = "st.async.shared::cluster.mbarrier::complete_tx::bytes.b64 [%0], %1, [%2];"
                emit(code, text, there + word * _SENT_BYTES, words[word], signalled, convergent=False)
    mbarrier.block_on(barrier, code.constant(0), "the other blocks of the cluster")


def _collective(value: Value, op: Value, scope: str, result: Callable[[Value, _Progress, _Combine], Value]) -> Steps:
    name, kind = value.code.name, types.unliteral(value.type)
    if not all(isinstance(part, types.Number | types.Boolean | types.BaseTuple) for part in parts(kind)):
        hint = " Reduce a fragment first, as in `x.sum()`." * hasattr(kind, "axes")
        raise CompileError(f"{name} takes a number, or a tuple or struct of numbers, not {kind}.{hint}")
    if scope not in _SCOPES:
        raise CompileError(f"{name} takes {listing(map(repr, _SCOPES), 'or')} as `scope`, not {scope!r}.")
    if isinstance(kind, types.Number) and kind.bitwidth < 32:
        kind = types.int32 if isinstance(kind, types.Integer) else types.float32
    elif kind == types.boolean and op.constant == "sum":
        kind = types.int32  # it counts
    combine = scalars.combining(op, kind)
    yield kind
    value = value.to(kind)
    if scope == "blocks":
        return result(value, _over_blocks(value, combine), combine)
    progress = _over_lanes(value, combine)
    if scope != "warp":
        progress = progress.within(_over_warps(progress.total, GROUPS.get(scope), combine), combine)
    if scope == "cluster":
        progress = progress.within(_over_blocks(progress.total, combine), combine)
    return result(value, progress, combine)


@instruction()
def reduce(value: Operand, op: Operand = "sum", scope: Constant[str] = "block") -> Steps:
    """Returns all the values combined, in every thread."""
    return _collective(value, op, scope, lambda value, progress, combine: progress.total)


@instruction()
def inclusive_scan(value: Operand, op: Operand = "sum", scope: Constant[str] = "block") -> Steps:
    """Returns the values of the threads up to this one combined."""

    def result(value: Value, progress: _Progress, combine: _Combine) -> Value:
        return value.code.select(progress.is_later, combine(progress.before, value), value)

    return _collective(value, op, scope, result)


@instruction()
def exclusive_scan(
    value: Operand, op: Operand = "sum", scope: Constant[str] = "block", initial: Operand = None
) -> Steps:
    """Returns `initial` and the values of the threads before this one combined. "sum" needs no `initial`."""
    if initial is None and (op.constant != "sum" or isinstance(value.type, types.BaseTuple)):
        raise CompileError("collectives.exclusive_scan needs `initial`, which is what the first thread gets.")

    def result(value: Value, progress: _Progress, combine: _Combine) -> Value:
        start = value.code.value(0 if initial is None else initial, value.type)
        return value.code.select(progress.is_later, combine(start, progress.before), start)

    return _collective(value, op, scope, result)
