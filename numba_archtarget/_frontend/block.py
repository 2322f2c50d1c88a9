"""What instructions may ask about the size of the kernel's block, and the scratch memory that depends on it."""

from collections.abc import Hashable, Set
from typing import NamedTuple

from llvmlite import ir

from .._model.compiled_kernel import Location
from ..errors import CompileError
from . import kernel_state

_WARP, _WARPGROUP, _MAX_THREADS = 32, 128, 1024
_REGISTER_FILE, _MAX_REGISTERS, _REGISTER_STEP = 65536, 255, 8
_SCRATCH_ALIGNMENT = 16


class _Sizes(NamedTuple):
    threads: int
    cluster_blocks: int


class _Demand(NamedTuple):
    threads: int
    what: str
    place: Location


class _Scratch(NamedTuple):
    nbytes: int  # for each warp
    place: Location


def _sizes(facts: Set[Hashable]) -> _Sizes:
    return next(fact for fact in facts if isinstance(fact, _Sizes))


def threads(builder: ir.IRBuilder) -> ir.Value:
    """The kernel's `threads`, or 0 if it names none, as an i32 that folds to a constant."""
    return kernel_state.ask(builder, "block_threads", lambda facts: _sizes(facts).threads)


def cluster_blocks(builder: ir.IRBuilder) -> ir.Value:
    """The same for the blocks of the kernel's `cluster`."""
    return kernel_state.ask(builder, "cluster_blocks", lambda facts: _sizes(facts).cluster_blocks)


def require_threads(builder: ir.IRBuilder, count: int, what: str) -> None:
    """Record that `what` works only in a block of exactly this many threads."""
    kernel_state.note(builder, _Demand(count, what, kernel_state.location()))


def scratch(builder: ir.IRBuilder, nbytes: int) -> tuple[ir.Value, ir.Value]:
    """The shared address of the first warp's `nbytes`, and the distance to the next warp's.

    All instructions of a kernel share this memory, so each must synchronise its threads after its last read.
    """
    kernel_state.note(builder, _Scratch(nbytes, kernel_state.location()))
    return kernel_state.shared_address(builder, "scratch"), kernel_state.ask(builder, "scratch_stride", _stride)


def _stride(facts: Set[Hashable]) -> int:
    most = max(fact.nbytes for fact in facts if isinstance(fact, _Scratch))
    return -(-most // _SCRATCH_ALIGNMENT) * _SCRATCH_ALIGNMENT


def entry_registers(resident_threads: int) -> int:
    """The registers that each thread starts with, when launch bounds put this many threads on an SM."""
    whole = -(-resident_threads // _WARPGROUP) * _WARPGROUP
    return min(_REGISTER_FILE // whole, _MAX_REGISTERS) // _REGISTER_STEP * _REGISTER_STEP


def warps_at_most(exact: int | None, bound: int | None) -> int:
    return -(-(exact or bound or _MAX_THREADS) // _WARP)


def settle(modules: list[ir.Module], exact: int | None, warps: int, blocks: int | None) -> None:
    """Tell `modules` the sizes that the kernel names, before their questions are answered."""
    facts = kernel_state.facts_of(modules)
    for demand in sorted(fact for fact in facts if isinstance(fact, _Demand) and fact.threads != exact):
        has = f"has threads={exact}" if exact else "does not name its size"
        raise CompileError(
            f"{demand.what} needs a block of {demand.threads} threads, but the kernel {has}.\n"
            f"{kernel_state.quote(demand.place)}\nGive the kernel threads={demand.threads}."
        )
    kernel_state.note_in(modules[0], _Sizes(exact or 0, blocks or 0))
    if users := sorted(fact for fact in facts if isinstance(fact, _Scratch)):
        kernel_state.reserve_in(modules[0], "scratch", _stride(facts) * warps, _SCRATCH_ALIGNMENT, users[-1].place)
