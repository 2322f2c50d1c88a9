"""How the threads of a group hand values to each other: by shuffles within a warp, and by scratch memory beyond."""

from typing import Any

from llvmlite import ir
from numba.cuda import types

from ..._frontend import block
from .code import Code, Operand, Slots, Value
from .ptx import emit

WARP, WARPGROUP, MAX_THREADS = 32, 128, 1024
BARRIERS = 16
GROUPS = {"warp": WARP, "warpgroup": WARPGROUP, "block": None}  # their threads, by the names that users give
_WORD = ir.IntType(32)


def shuffled(value: Value, mode: str, lane: Value | int, width: int = WARP) -> Value:
    """The value that another lane holds, among each `width` lanes. It is any number, or a tuple of them."""
    code, builder = value.code, value.code.builder
    text = f"shfl.sync.{mode}.b32 %0, %1, %2, {(WARP - width) << 8 | 31 * (mode != 'up'):#x}, -1;"

    def moved(part: Any) -> Any:
        kind = part.type
        if isinstance(kind, ir.Aggregate):
            for position in range(len(kind.elements)):
                part = builder.insert_value(part, moved(builder.extract_value(part, position)), position)
            return part
        if not isinstance(kind, ir.IntType):
            bits = ir.IntType(8 * code.context.get_abi_sizeof(kind))
            return builder.bitcast(moved(builder.bitcast(part, bits)), kind)
        if kind.width > 32:
            low, high = (moved(builder.trunc(half, _WORD)) for half in (part, builder.lshr(part, kind(32))))
            return builder.or_(builder.zext(low, kind), builder.shl(builder.zext(high, kind), kind(32)))
        word = Value(code, types.uint32, builder.zext(part, _WORD))
        return builder.trunc(emit(code, text, word, lane, results=[types.uint32], memory=False)[0].ir, kind)

    return Value(code, types.unliteral(value.type), moved(value.ir))


def warpgroup_barrier(code: Code) -> Value:
    """Each warpgroup has one barrier to itself, counted down from the last so that users can count up from 1."""
    return BARRIERS - 1 - code.thread_rank() // WARPGROUP


def place_in(code: Code, threads: int | None) -> tuple[Value, Value]:
    """This thread's position in one of `GROUPS`, and the threads of that group. A block's last one may be short."""
    rank, total = code.thread_rank(), code.block_threads()
    if threads is None:
        return rank, total
    left = total - (rank & -threads)
    return rank & threads - 1, code.select((left < threads) & (total % threads).ne(0), left, threads)


def synchronize(code: Code, threads: int | None, may_be_short: bool = False) -> None:
    """Waits for this warp, this warpgroup, or the block, which then has exactly `threads` if that is not None."""
    if threads == WARP:
        emit(code, "bar.warp.sync -1;")
    elif threads == WARPGROUP:
        # A barrier that is chosen at run time makes a block hold all 16, and an SM then holds fewer blocks.
        is_block = Value(code, types.uint32, block.threads(code.builder)).eq(WARPGROUP)
        count = place_in(code, threads)[1] + (WARP - 1) & -WARP if may_be_short else WARPGROUP
        emit(code, "bar.sync %0, %1;", code.select(is_block, code.constant(0), warpgroup_barrier(code)), count)
    else:
        if threads:
            block.require_threads(code.builder, threads, code.name)
        emit(code, "bar.sync 0;")


def size_of(code: Code, kind: types.Type) -> int:
    return code.context.get_abi_sizeof(code.context.get_data_type(kind))


class Scratch:
    """Room for `count` values in shared memory for each warp. Its last reader must be followed by a barrier."""

    MAX_BYTES = 1024  # for each warp. Instructions that move more take several rounds.

    def __init__(self, code: Code, kind: types.Type, count: int) -> None:
        self.code, self.kind, self.warp = code, kind, code.thread_rank() // WARP
        self._start, self._stride = (
            Value(code, types.uint32, each) for each in block.scratch(code.builder, count * size_of(code, kind))
        )

    def address(self, warp: Operand) -> Value:
        return self._start + self._stride * warp

    def of(self, warp: Operand) -> Slots:
        """That warp's values, which those of the following warps continue."""
        return self.code.shared(self.address(warp), self.kind)
