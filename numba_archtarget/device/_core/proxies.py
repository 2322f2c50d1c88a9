"""Orders ordinary accesses to tiles before those of the async proxy (TMA, wgmma and tcgen05).

A barrier does not do that: it takes a proxy fence somewhere between the two. Only kernels that need one get one.

For a ring, each thread has a flag, to which the ring's tiles, their views and its barriers all point in their member
`accessed`. An ordinary access sets the flag, and an arrival fences if it is set. LLVM folds the flag away.

Other tiles hold a null pointer, and may change hands at any barrier. For them the asynchronous instruction itself
fences, if anywhere in the kernel a thread accesses such a tile. Types do not tell allocations apart, so "such a tile"
is any with the same element type and swizzle, or one that is reinterpreted as that.
"""

import enum
from collections.abc import Callable, Iterator, Set
from contextlib import contextmanager
from typing import Any

from numba.cuda import cgutils, types

from ..._frontend import kernel_state
from .code import Code, Slots, Value
from .ptx import emit
from .tile_layout import Layout

FLAG = types.CPointer(types.uint32)
FENCE = "fence.proxy.async.shared::cta;"
_PENDING, _ESCAPED = 1, 2  # the flag's bits. An address may be used again after any fence.


class Access(enum.Flag):
    """What a thread does with a tile. With its address, it may do anything at any time."""

    READ = enum.auto()
    WRITE = enum.auto()
    UPDATE = READ | WRITE
    ADDRESS = 4 | UPDATE


class _Fact(enum.Enum):
    READ = enum.auto()
    WRITTEN = enum.auto()
    FILLED = enum.auto()  # by TMA
    ALIASED = enum.auto()
    COPIES_ARRIVE = enum.auto()


def new_flag(code: Code) -> Value:
    flag = code.variable(types.uint32)
    flag[0] = 0
    return flag.pointer


def no_flag(code: Code) -> Value:
    return Value(code, FLAG, code.context.get_constant_null(FLAG))


def note_access(tile: Value, access: Access) -> None:
    """Records that this thread reads or writes the tile itself."""
    if not _has_async_proxy() or not tile.type.is_tracked:
        return
    for part, fact in ((Access.READ, _Fact.READ), (Access.WRITE, _Fact.WRITTEN)):
        if part in access:
            kernel_state.note(tile.code.builder, (fact, _family(tile.type.layout)))
    with _flag_of(tile) as flag:
        flag[0] |= _ESCAPED if access == Access.ADDRESS else _PENDING


def note_alias(code: Code, one: Layout, other: Layout) -> None:
    kernel_state.note(code.builder, (_Fact.ALIASED, frozenset(map(_family, (one, other)))))


def note_arrival_of_copies(code: Code) -> None:
    """`cp.async` arrives when its writes have landed, which leaves the writer no place for a fence."""
    kernel_state.note(code.builder, (_Fact.COPIES_ARRIVE, None))


def before_release(owner: Value) -> None:
    """`owner` is a ring or a barrier, through which this thread is about to hand a stage on."""
    if _has_async_proxy():
        with _flag_of(owner) as flag:
            _fence_if(flag[0].ne(0))
            flag[0] &= _ESCAPED


def before_arrival(barrier: Value) -> None:
    """TMA can overwrite a tile while loads from before an arrival are in flight, so the reader must fence."""

    def refills(facts: Set[Any]) -> bool:
        return any(_holds(facts, family, _Fact.READ) for fact, family in facts if fact is _Fact.FILLED)

    before_release(barrier)
    if _has_async_proxy():
        _fence_if(~_in_ring(barrier) & _asked(barrier.code, "refills", refills))


def note_fill(tile: Value) -> None:
    kernel_state.note(tile.code.builder, (_Fact.FILLED, _family(tile.type.layout)))


def before_fill(tile: Value) -> None:
    """TMA is about to write the tile. A ring's stage has been released, and so fenced."""
    note_fill(tile)
    _fence_if(~_in_ring(tile) & _anywhere(tile, _Fact.READ, _Fact.WRITTEN))


def before_copy(tile: Value) -> None:
    """TMA is about to read the tile."""
    _fence_if(_anywhere(tile, _Fact.WRITTEN))


def before_mma(*operands: Value) -> None:
    """The tensor cores are about to read these tiles. Whoever filled a ring's stage has fenced on arriving."""
    code = operands[0].code
    copies_arrive = _asked(code, "copies_arrive", lambda facts: (_Fact.COPIES_ARRIVE, None) in facts)
    needed = code.variable(types.boolean)
    needed[0] = False
    for tile in operands:
        with code.when(_anywhere(tile, _Fact.WRITTEN)):
            needed[0] |= ~_in_ring(tile) | copies_arrive
            with _flag_of(tile) as flag:
                needed[0] |= flag[0].ne(0)
    _fence_if(needed[0])


def _family(layout: Layout) -> str:
    return f"{layout.element}_{layout.swizzle}"


def _holds(facts: Set[Any], family: str, *wanted: _Fact) -> bool:
    pairs, families = [pair for fact, pair in facts if fact is _Fact.ALIASED], {family}
    for _ in pairs:
        families.update(*(pair for pair in pairs if pair & families))
    return any((fact, each) in facts for fact in wanted for each in families)


def _anywhere(tile: Value, *wanted: _Fact) -> Value:
    family = _family(tile.type.layout)
    name = "_".join([family, *(fact.name.lower() for fact in wanted)])
    return tile.member("fences") & _asked(tile.code, name, lambda facts: _holds(facts, family, *wanted))


def _asked(code: Code, name: str, answer: Callable[[Set[Any]], bool]) -> Value:
    def from_own(facts: Set[Any]) -> bool:
        return answer({fact for fact in facts if isinstance(fact[0], _Fact)})

    return Value(code, types.uint32, kernel_state.ask(code.builder, name, from_own)).ne(0)


def _fence_if(condition: Value) -> None:
    with condition.code.when(condition):
        emit(condition.code, FENCE, convergent=False)


def _has_async_proxy() -> bool:
    return kernel_state.active_target().provides("fence.proxy.async")


def _in_ring(owner: Value) -> Value:
    return Value(owner.code, types.boolean, cgutils.is_not_null(owner.code.builder, owner.member("accessed").ir))


@contextmanager
def _flag_of(owner: Value) -> Iterator[Slots]:
    with owner.code.when(_in_ring(owner)):
        yield Slots(owner.member("accessed"))
