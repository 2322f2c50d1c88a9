"""Warps and warpgroups (four consecutive warps): thread indices, register counts and named barriers."""

from typing import Any

from numba.cuda import types

from .._frontend import kernel_state
from ..errors import CompileError
from ._core.checks import check
from ._core.code import Code, Operand, Value
from ._core.definition import Constant, Steps, instruction
from ._core.ptx import emit
from ._core.threads import BARRIERS, WARP, synchronize
from ._core.threads import WARPGROUP as THREADS

__all__ = ["arrive", "barrier", "elect", "elect_in_warp", "index", "lane", "set_registers", "sync", "thread", "warp"]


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
    yield from _named_barrier("sync", number, threads)


@instruction()
def arrive(number: Operand, threads: Operand) -> Steps:
    """Counts this warp towards the `threads` of a named barrier, without waiting."""
    yield from _named_barrier("arrive", number, threads)


def _named_barrier(verb: str, number: Value, threads: Value) -> Steps:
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
    emit(code, f"bar.{verb} %0, %1;", number, threads)
