"""Tells LLVM how to unroll a loop. The hint belongs on the back edges, which exist only once Numba has lowered it."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass

from llvmlite import ir


@dataclass(frozen=True)
class _Hint:
    header: ir.Block
    copies: int
    full: bool
    check_copies: Callable[[int], None]


_hints: weakref.WeakKeyDictionary[ir.Module, list[_Hint]] = weakref.WeakKeyDictionary()


def request(builder: ir.IRBuilder, copies: int, full: bool, check_copies: Callable[[int], None]) -> None:
    """Unroll the loop that starts in the current block. `check_copies` is told how often its body is then copied."""
    _hints.setdefault(builder.module, []).append(_Hint(builder.block, copies, full, check_copies))


def apply(module: ir.Module) -> None:
    hints = _hints.pop(module, [])
    predecessors: dict[ir.Block, list[ir.Block]] = {}
    for function in {hint.header.function for hint in hints}:
        for block in function.blocks:
            for successor in _successors(block):
                predecessors.setdefault(successor, []).append(block)
    bodies = []
    for hint in hints:
        before = _reached([hint.header.function.entry_basic_block], _successors, hint.header)
        latches = [block for block in predecessors.get(hint.header, ()) if block not in before]
        bodies.append(_reached(latches, lambda block: predecessors.get(block, []), hint.header) | {hint.header})
        identity = _loop_identity(module, hint)
        for latch in latches:
            latch.terminator.set_metadata("llvm.loop", identity)
    for hint in hints:
        around = (outer.copies for outer, body in zip(hints, bodies, strict=True) if hint.header in body)
        hint.check_copies(math.prod(around))


def _successors(block: ir.Block) -> list[ir.Block]:
    branch = block.terminator
    if isinstance(branch, ir.SwitchInstr):
        return [branch.default, *(case for _, case in branch.cases)]
    return [operand for operand in branch.operands if isinstance(operand, ir.Block)]


def _reached(starts: list[ir.Block], neighbours: Callable[[ir.Block], list[ir.Block]], wall: ir.Block) -> set[ir.Block]:
    seen, pending = set(), list(starts)
    while pending:
        block = pending.pop()
        if block is not wall and block not in seen:
            seen.add(block)
            pending += neighbours(block)
    return seen


class _LoopIdentity(ir.MDValue):
    """A loop's node names itself first, so it cannot be hashed by its contents as other nodes are."""

    __hash__, __eq__ = object.__hash__, object.__eq__


def _loop_identity(module: ir.Module, hint: _Hint) -> ir.MDValue:
    if hint.full:
        words = ["llvm.loop.unroll.full"]
    elif hint.copies == 1:
        words = ["llvm.loop.unroll.disable"]
    else:
        words = ["llvm.loop.unroll.count", ir.IntType(32)(hint.copies)]
    option = module.add_metadata(words)
    identity = _LoopIdentity(module, [], name=str(len(module.metadata)))
    identity.operands = (identity, option)
    return identity
