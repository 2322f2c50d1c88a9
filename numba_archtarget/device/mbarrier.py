"""Barriers in shared memory that count the arrivals of threads and the bytes of asynchronous copies."""

import operator
from collections.abc import Sequence

from numba.cuda import types

from .._frontend import kernel_state
from .._numba.compiler import loop_hints
from ..errors import CompileError
from ._core import proxies
from ._core.checks import check, clock, fail
from ._core.code import Code, Operand, Value
from ._core.definition import Constant, DeviceType, Steps, attribute, instruction, operation
from ._core.ptx import emit
from .cluster import checked_rank, mapped

__all__ = ["allocate", "arrive", "arrive_expect_tx", "expect_tx", "init", "inval", "test_wait", "try_wait", "wait"]

BARRIER_BYTES = 8
MAX_COUNT = (1 << 20) - 1  # of arrivals, and of bytes
WAIT_LIMIT_SECONDS = 2
# Gives the arrivals and the bytes that a barrier lacks. PTX calls the object opaque: the H100 has both counts negated,
# in bits 43 to 62 and 21 to 41, and writes them back when the barrier is invalidated. Wrong bytes also stall the waits
# further on, so a thread whose barrier lacks none sleeps for a while and lets the cause be reported first.
_LACKING = """{
    .reg .b64 state, field; .reg .b32 naps; .reg .pred p;
    mbarrier.inval.shared.b64 [%2]; ld.volatile.shared.b64 state, [%2];
    bfe.u64 field, state, 43, 20; cvt.u32.u64 %0, field; neg.s32 %0, %0; and.b32 %0, %0, 0xfffff;
    bfe.s64 field, state, 21, 21; cvt.s32.s64 %1, field; neg.s32 %1, %1;
    setp.ne.s32 p, %1, 0; @p bra DONE%=; mov.u32 naps, 0;
    NAP%=: .pragma "nounroll"; nanosleep.u32 1000000; add.u32 naps, naps, 1;
    setp.lt.u32 p, naps, 200; @p bra NAP%=;
    DONE%=:
}"""


class Barrier(DeviceType):
    """An mbarrier in shared memory, as `mbarrier.allocate` returns it."""

    def __init__(self) -> None:
        super().__init__("Barrier", address=types.uint32, accessed=proxies.FLAG)


class Barriers(DeviceType):
    """An array of mbarriers, as `mbarrier.allocate` returns it when given a `count`."""

    def __init__(self, count: int) -> None:
        self.count = count
        super().__init__(f"Barriers({count})", address=types.uint32)


def barrier_at(address: Value, ring: Value | None = None) -> Value:
    flag = proxies.no_flag(address.code) if ring is None else ring.member("accessed")
    return address.code.make(Barrier(), address=address, accessed=flag)


def expect_barrier(barrier: Value, *integers: Value | None) -> None:
    barrier.expect(Barrier, "the barrier")
    for value in integers:
        if value is not None and not isinstance(value.type, types.Integer | types.Boolean):
            raise CompileError(f"{barrier.code.name} takes integers after the barrier, not {value.type}.")


def counted(count: Value, noun: str, least: int) -> Value:
    """A count of arrivals or bytes, which the barrier keeps in 20 bits."""
    rule = f"a barrier counts {least} to {MAX_COUNT} {noun}"
    if count.constant is not None and not least <= count.constant <= MAX_COUNT:
        raise CompileError(f"{count.code.name}: {rule}, not {count.constant}.")
    narrow = count.to(types.uint32)
    check(count.code, (narrow >= least) & (narrow <= MAX_COUNT), rule + ", not {}", count)
    return narrow


def reserve(code: Code, arrivals: Sequence[int], cluster: bool, sync: bool) -> Value:
    """The address of new barriers, one for each count of arrivals."""
    for count in set(arrivals):
        if not 1 <= count <= MAX_COUNT:
            raise CompileError(f"{code.name}: a barrier counts 1 to {MAX_COUNT} arrivals, not {count}.")
    first = Value(code, types.uint32, kernel_state.reserve_shared(code.builder, BARRIER_BYTES * len(arrivals), 16))
    with code.when(code.thread_rank().eq(0)):
        each = (f"mbarrier.init.shared.b64 [%0+{BARRIER_BYTES * i}], {count};" for i, count in enumerate(arrivals))
        emit(code, " ".join(each), first)
        if kernel_state.active_target().provides("barrier.cluster"):
            emit(code, "fence.mbarrier_init.release.cluster;")
    if sync and cluster:
        # The fence has released the barriers, which is cheaper than an arrival that releases everything.
        emit(code, "barrier.cluster.arrive.relaxed; barrier.cluster.wait;")
    elif sync:
        emit(code, "bar.sync 0;")
    return first


@instruction(needs="mbarrier")
def allocate(
    arrivals: Constant[int] = 1, count: Constant = None, cluster: Constant[bool] = False, sync: Constant[bool] = True
) -> Steps:
    """Allocates a barrier, or an array of `count` barriers, whose phases each end after `arrivals` arrivals.

    Every thread of the block calls it.

    It ends by synchronising the block, or with `cluster` the cluster. `sync=False` leaves that to a later call.
    """
    if count is not None and (type(count) is not int or not 1 <= count <= 1024):
        raise CompileError(f"mbarrier.allocate makes 1 to 1024 barriers, not {count!r}.")
    kind = Barrier() if count is None else Barriers(count)
    code = yield kind
    address = reserve(code, [arrivals] * (count or 1), cluster, sync)
    return barrier_at(address) if count is None else code.make(kind, address=address)


@operation(operator.getitem, Barriers)
def _getitem(barriers: Value, index: Value) -> Steps:
    """Returns the barrier at an index."""
    index.expect(types.Integer, "the index")
    code = yield Barrier()
    count, position = barriers.type.count, index.to(types.uint32)
    if index.constant is not None and not 0 <= index.constant < count:
        raise CompileError(f"The index {index.constant} is out of range for {count} barriers.")
    check(code, position < count, f"the index {{}} is out of range for {count} barriers", index)
    return barrier_at(barriers.member("address") + position * BARRIER_BYTES)


@attribute(Barrier)
def _address(barrier: Value) -> Steps:
    """The 32-bit shared address of the barrier."""
    yield types.uint32
    return barrier.member("address")


@instruction(needs="mbarrier")
def init(barrier: Operand, arrivals: Operand) -> Steps:
    """Initialises an invalidated barrier again.

    One thread calls it, and the others synchronise before they use the barrier.
    """
    expect_barrier(barrier, arrivals)
    code = yield None
    emit(code, "mbarrier.init.shared.b64 [%0], %1;", barrier.member("address"), counted(arrivals, "arrivals", 1))
    return None


@instruction(needs="mbarrier")
def inval(barrier: Operand) -> Steps:
    """Invalidates a barrier, which must not be used again before `init`."""
    expect_barrier(barrier)
    code = yield None
    emit(code, "mbarrier.inval.shared.b64 [%0];", barrier.member("address"))
    return None


def in_block(address: Value, rank: Value) -> Value:
    return mapped(address.code, address, checked_rank(address.code, rank))


def signal(
    address: Value, operation: str, *counts: Value, rank: Value | None = None, when: Value | None = None
) -> None:
    """Emits an operation, such as "arrive.expect_tx", on a barrier of this block or of the block `rank`."""
    space = "shared" if rank is None else "shared::cluster"
    operands = [address if rank is None else in_block(address, rank), *counts]
    guard = "" if when is None else f"@%{len(operands)} "
    sink = "_, " if operation.startswith("arrive") else ""
    text = f"{guard}mbarrier.{operation}.{space}.b64 {sink}[%0]{', %1' * len(counts)};"
    emit(address.code, text, *operands, *([] if when is None else [when]))


@instruction(needs="mbarrier")
def arrive(barrier: Operand, count: Operand = None, rank: Operand = None) -> Steps:
    """Arrives once, or `count` times, on the barrier.

    With `rank`, it arrives on the same barrier in that block of the cluster.
    """
    expect_barrier(barrier, count, rank)
    code = yield None
    if count is not None:
        code.require("mbarrier.expect_tx")  # a count came with the same generation
    proxies.before_arrival(barrier)
    signal(barrier.member("address"), "arrive", *([] if count is None else [counted(count, "arrivals", 1)]), rank=rank)
    return None


@instruction(needs="mbarrier.expect_tx")
def expect_tx(barrier: Operand, nbytes: Operand, rank: Operand = None) -> Steps:
    """Makes the current phase wait for `nbytes` more from asynchronous copies."""
    expect_barrier(barrier, nbytes, rank)
    yield None
    signal(barrier.member("address"), "expect_tx", counted(nbytes, "bytes", 0), rank=rank)
    return None


@instruction(needs="mbarrier.expect_tx")
def arrive_expect_tx(barrier: Operand, nbytes: Operand, rank: Operand = None) -> Steps:
    """Makes the current phase wait for `nbytes` more, as `expect_tx` does, and then arrives."""
    expect_barrier(barrier, nbytes, rank)
    yield None
    proxies.before_release(barrier)
    signal(barrier.member("address"), "arrive.expect_tx", counted(nbytes, "bytes", 0), rank=rank)
    return None


def _query(operation: str, cluster: bool) -> str:
    return f"mbarrier.{operation}.parity{'.acquire.cluster' * cluster}.shared.b64"


def _has_ended(address: Value, parity: Value, query: str) -> Value:
    return emit(address.code, query + " %0, [%1], %2;", address, parity, results=[types.boolean])[0]


def _asked(operation: str, barrier: Value, phase: Value, cluster: bool) -> Steps:
    expect_barrier(barrier, phase)
    code = yield types.boolean
    if cluster:
        code.require("barrier.cluster")
    return _has_ended(barrier.member("address"), phase.to(types.uint32) & 1, _query(operation, cluster))


@instruction(needs="mbarrier")
def test_wait(barrier: Operand, phase: Operand, cluster: Constant[bool] = False) -> Steps:
    """Returns whether the phase has ended, without blocking."""
    return _asked("test_wait", barrier, phase, cluster)


@instruction(needs="mbarrier.try_wait")
def try_wait(barrier: Operand, phase: Operand, cluster: Constant[bool] = False) -> Steps:
    """Returns whether the phase has ended, and may first sleep for a short while if it has not."""
    return _asked("try_wait", barrier, phase, cluster)


def block_on(address: Value, parity: Value, hang: str, *details: Value, cluster: bool = False) -> None:
    """Waits for the phase of this parity. `hang` and `details` say what was waited for, should it never end."""
    with address.code.timed():
        _spin(address, parity, hang, details, cluster)


def _spin(address: Value, parity: Value, hang: str, details: Sequence[Value], cluster: bool) -> None:
    code = address.code
    loop_hints.keep_rolled(code.builder)
    query = _query("try_wait" if kernel_state.active_target().provides("mbarrier.try_wait") else "test_wait", cluster)
    if not kernel_state.checks_enabled():
        emit(code, f"{{ .reg .pred ended; again: {query} ended, [%0], %1; @!ended bra again; }}", address, parity)
        return
    builder, deadline = code.builder, clock(code) + WAIT_LIMIT_SECONDS * 10**9
    again, done = builder.append_basic_block("wait"), builder.append_basic_block("wait.done")
    builder.branch(again)
    builder.position_at_end(again)
    ended = _has_ended(address, parity, query)
    with code.when(~ended & (clock(code) > deadline), likely=False):
        message = f"{code.name} waited {WAIT_LIMIT_SECONDS} s for {hang}"
        if kernel_state.active_target().provides("mbarrier.expect_tx"):
            lacking = emit(code, _LACKING, address, results=[types.int32] * 2, convergent=False)
            fail(code, message + "{barrier}", *(*details, 0)[:2], *lacking)
        else:
            fail(code, message, *details)
    builder.cbranch(ended.ir, done, again)
    builder.position_at_end(done)


@instruction(needs="mbarrier")
def wait(barrier: Operand, phase: Operand, cluster: Constant[bool] = False) -> Steps:
    """Waits until a phase has ended. Phases count from 0, and only their parity matters.

    `cluster` also makes visible what other blocks wrote before they released it and arrived.
    """
    expect_barrier(barrier, phase)
    code = yield None
    if cluster:
        code.require("barrier.cluster")
    block_on(barrier.member("address"), phase.to(types.uint32) & 1, "phase {} of a barrier", phase, cluster=cluster)
    return None
