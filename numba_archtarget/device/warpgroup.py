"""Warps and warpgroups (four consecutive warps): thread indices, register counts and named barriers."""

import contextlib
from typing import Any

from numba.cuda import types

from .._frontend import block, kernel_state
from ..errors import CompileError
from ._core.checks import check
from ._core.code import Code, Operand, Slots, Value
from ._core.definition import Constant, DeviceType, Steps, attribute, expose, instruction
from ._core.ptx import emit
from ._core.threads import BARRIERS, MAX_THREADS, WARP, synchronize
from ._core.threads import WARPGROUP as THREADS

__all__ = [
    "arrive",
    "barrier",
    "elect",
    "elect_in_warp",
    "index",
    "lane",
    "set_registers",
    "specialize",
    "sync",
    "thread",
    "warp",
]


def uniform(code: Code, value: Value) -> Value:
    """Lane 0's value. The assembler then knows that the warp agrees, and keeps it in a uniform register."""
    shuffle = "shfl.sync.idx.b32 %0, %1, 0, 31, 0xffffffff;"
    return emit(code, shuffle, value, results=[value.type], memory=False)[0]


def _uniform_anywhere(code: Code, value: Value) -> Value:
    """As `uniform`, for a value that all lanes have. It involves only the lanes that are here, so it cannot hang."""
    shuffle = "{ .reg .b32 here, n; activemask.b32 here; bfind.u32 n, here; shfl.sync.idx.b32 %0, %1, n, 31, here; }"
    return emit(code, shuffle, value, results=[value.type], memory=False)[0]


def _elected_anywhere(code: Code) -> Value:
    """Of the parts into which a warp has diverged, only the one with lane 0 elects a thread."""
    text = "{ .reg .b32 here; activemask.b32 here; elect.sync _|%0, here; mov.b32 %1, here; }"
    chosen, lanes = emit(code, text, results=[types.boolean, types.uint32], memory=False)
    return chosen & (lanes & 1).ne(0)


def elected(code: Code) -> Value:
    return emit(code, "elect.sync _|%0, 0xffffffff;", results=[types.boolean], memory=False)[0]


@instruction()
def index() -> Steps:
    """Returns the index of this warpgroup in its block."""
    code = yield types.int32
    return _uniform_anywhere(code, code.thread_rank() // THREADS)


@instruction()
def warp() -> Steps:
    """Returns the index of this warp in its block."""
    code = yield types.int32
    return _uniform_anywhere(code, code.thread_rank() // WARP)


@instruction()
def thread() -> Steps:
    """Returns the thread's position in its warpgroup, 0 to 127."""
    code = yield types.int32
    return code.thread_rank() % THREADS


@instruction()
def lane() -> Steps:
    """Returns the thread's position in its warp, 0 to 31."""
    code = yield types.int32
    return code.special("laneid")


@instruction()
def elect() -> Steps:
    """Returns True in one thread of the warpgroup, always the same."""
    code = yield types.boolean
    return _uniform_anywhere(code, code.thread_rank() % THREADS // WARP).eq(0) & _elected_anywhere(code)


@instruction()
def elect_in_warp() -> Steps:
    """Returns True in one thread of each warp, always the same."""
    code = yield types.boolean
    return _elected_anywhere(code)


@instruction()
def set_registers(count: Constant[int], increase: Constant[Any] = None) -> Steps:
    """Gives each thread of the warpgroup `count` registers, waiting until others have released enough.

    The hardware must be told whether that is an `increase`. By default it is compared with the kernel's start.
    """
    if not 24 <= count <= 256 or count % 8:
        raise CompileError(f"warpgroup.set_registers takes a multiple of 8 from 24 to 256, not {count}.")
    code = yield None
    code.require("setmaxnreg")
    if increase is None:
        increasing = Value(code, types.uint32, kernel_state.entry_registers(code.builder)) < count
    else:
        increasing = code.constant(bool(increase), types.boolean)
    for verb, condition in (("inc", increasing), ("dec", ~increasing)):
        with code.when(condition):
            emit(code, f"setmaxnreg.{verb}.sync.aligned.u32 %0;", count)


@instruction()
def sync() -> Steps:
    """Waits for the 128 threads of this warpgroup. Warpgroup `i` uses barrier `15 - i`, a whole block 0."""
    code = yield None
    synchronize(code, THREADS)


@instruction()
def barrier(number: Operand, threads: Operand) -> Steps:
    """Waits until `threads` threads have reached, or arrived at, the named barrier `number` (0 is syncthreads')."""
    yield from named_barrier("sync", number, threads)


@instruction()
def arrive(number: Operand, threads: Operand) -> Steps:
    """Counts this warp towards the `threads` of a named barrier, without waiting."""
    yield from named_barrier("arrive", number, threads)


def named_barrier(verb: str, number: Value, threads: Value) -> Steps:
    number.expect(types.Integer, "the barrier's number")
    threads.expect(types.Integer, "the count of threads")
    code = yield None
    if number.constant is not None and not 0 <= number.constant < BARRIERS:
        raise CompileError(f"A block has the named barriers 0 to {BARRIERS - 1}, not {number.constant}.")
    if threads.constant is not None and (threads.constant % WARP or not 0 < threads.constant <= 1024):
        raise CompileError(f"A barrier counts whole warps, 32 to 1024 threads, not {threads.constant}.")
    number, threads = number.to(types.uint32), threads.to(types.uint32)
    valid = (number < BARRIERS) & (threads % WARP).eq(0) & (threads - 1 < 1024)
    check(code, valid, "there is no named barrier {} for {} threads", number, threads)
    with code.timed() if verb == "sync" else contextlib.nullcontext():
        emit(code, f"bar.{verb} %0, %1;", number, threads)


class Role(DeviceType):
    """What a warpgroup does in a warp-specialised kernel, as `warpgroup.specialize` returns it."""

    is_changed_in_place = True

    def __init__(self, consumers: int, registers: tuple[int, ...]) -> None:
        self.consumers, self.registers = consumers, registers
        super().__init__(
            f"Role({consumers}, {registers})", index=types.int32, has_registers=types.CPointer(types.boolean)
        )


expose(Role, consumers="The number of consumer warpgroups.")


@instruction()
def specialize(consumers: Constant[int], producer_registers: Constant = None) -> Steps:
    """Returns this warpgroup's role in a block of `consumers` consumers and, after them, one producer.

    The kernel has `threads=128 * (consumers + 1)`. With several consumers the producer keeps `producer_registers`, by
    default 40 beside two and 32 beside more, and the consumers share the rest of the SM's.
    """
    if not 1 <= consumers < MAX_THREADS // THREADS:
        raise CompileError(f"warpgroup.specialize takes 1 to {MAX_THREADS // THREADS - 1} consumers, not {consumers}.")
    each = block.entry_registers(THREADS * (consumers + 1))
    kept = producer_registers or (40 if consumers == 2 else 32)
    if kept not in range(24, each + 1, 8):
        raise CompileError(f"A producer keeps a multiple of 8 from 24 to {each} registers, not {kept}.")
    share = (each * (consumers + 1) - kept) // consumers // 8 * 8
    kind = Role(consumers, (kept, share) if consumers > 1 and share > each else ())
    code = yield kind
    block.require_threads(code.builder, THREADS * (consumers + 1), f"warpgroup.specialize({consumers})")
    has_registers = code.variable(types.boolean)
    has_registers[0] = False
    return code.make(kind, index=uniform(code, code.thread_rank() // THREADS), has_registers=has_registers.pointer)


@attribute(Role, name="index")
def _role_index(role: Value) -> Steps:
    """The index of the warpgroup, which counts the consumers from 0."""
    yield types.int32
    return role.member("index")


@attribute(Role)
def _producer(role: Value) -> Steps:
    """Whether this is the producer. Branch on it in all threads: the registers move where it is first read."""
    code = yield types.boolean
    is_producer = role.member("index").eq(role.type.consumers)
    if not role.type.registers or not kernel_state.active_target().provides("setmaxnreg"):
        return is_producer
    # ptxas needs each count inside its role's branch. LLVM joins this branch with the one that tests its constant.
    answer, has_registers = code.variable(types.boolean), Slots(role.member("has_registers"))
    with code.builder.if_else(is_producer.ir) as branches:
        for branch, verb, count in zip(branches, ("dec", "inc"), role.type.registers, strict=True):
            with branch:
                with code.when(~has_registers[0]):
                    emit(code, f"setmaxnreg.{verb}.sync.aligned.u32 %0;", count)
                answer[0] = verb == "dec"
    has_registers[0] = True
    return answer[0]
