"""Hopper's asynchronous matrix multiply-accumulate (MMA), issued by the 128 threads of a warpgroup together."""

from typing import NamedTuple

from numba.cuda import types

from .._numba.compiler import loop_hints
from ..errors import CompileError
from . import fragments as _  # noqa: F401  (gives accumulators their methods)
from ._core import proxies
from ._core.code import Code, Operand, Value
from ._core.definition import Constant, Steps, instruction
from ._core.ptx import emit, vector
from ._core.threads import shuffled
from ._core.tile_layout import CHUNK_BYTES, MatrixLayout
from .fragments._exchange import in_layout
from .fragments._layout import QUAD, WGMMA
from .fragments._types import Accumulator, Fragment, new_accumulator, overwrite, stored_registers
from .tiles import Tile

__all__ = ["accumulator", "commit", "descriptor", "fence", "mma", "wait"]

BLOCK_ROWS = WGMMA.period(0)
_K_BYTES = 32  # the depth of one instruction
_MAX_COLUMNS = 256
_SWIZZLE_CODES = {128: 1, 64: 2, 32: 3, 16: 0, 0: 0}
_FENCE, _COMMIT = "wgmma.fence.sync.aligned;", "wgmma.commit_group.sync.aligned;"


class _Family(NamedTuple):
    """Operand types that may meet in one MMA, and the accumulators that it may have."""

    operands: tuple[str, ...]
    accumulators: tuple[str, ...]


_FAMILIES = (
    _Family(("bfloat16",), ("float32",)),
    _Family(("float16",), ("float32", "float16")),
    _Family(("float32",), ("float32",)),
    _Family(("float8_e4m3", "float8_e5m2"), ("float32", "float16")),
    _Family(("int8", "uint8"), ("int32",)),
)


@instruction(needs="wgmma")
def accumulator(rows: Constant[int], columns: Constant[int], dtype: Constant = types.float32) -> Steps:
    """Returns an accumulator of zeros in the registers of this warpgroup. `dtype` is float32, float16 or int32."""
    if rows < 1 or rows % BLOCK_ROWS or columns % 8 or not 8 <= columns <= _MAX_COLUMNS:
        raise CompileError(
            f"An accumulator has a multiple of {BLOCK_ROWS} rows, and a multiple of 8 columns up to {_MAX_COLUMNS}, "
            f"not the shape {rows, columns}."
        )
    if dtype not in (types.float32, types.float16, types.int32):
        raise CompileError(f"An accumulator holds float32, float16 or int32, not {dtype}.")
    kind = Accumulator((rows, columns), dtype)
    code = yield kind
    # Zeros that a compiler knows of end up between the MMAs, which ptxas then serialises. So LLVM sees none,
    # and in each block of rows one is computed: ptxas treats only a whole block of zeros specially.
    count = len(kind.order)
    sources = ("0" if position % (count * BLOCK_ROWS // rows) else "zero" for position in range(count))
    moves = " ".join(f"mov.b32 %{position}, {source};" for position, source in enumerate(sources))
    text = f"{{ .reg .b32 zero; mov.u32 zero, %tid.x; shr.u32 zero, zero, 12; {moves} }}"
    return new_accumulator(
        code, kind, emit(code, text, results=[kind.register] * count, memory=False, convergent=False)
    )


def _descriptor_words(tile: Value, matrix: MatrixLayout) -> tuple[Value, int]:
    """Only the low word holds the address, so stepping through a tile is 32-bit arithmetic."""
    low = (tile.member("address") & 0x3FFFF) >> 4 | matrix.leading_offset >> 4 << 16
    return low, matrix.stride_offset >> 4 | _SWIZZLE_CODES[matrix.layout.swizzle] << 30


@instruction(needs="wgmma")
def descriptor(tile: Operand, operand: Constant[str]) -> Steps:
    """Returns the 64-bit shared memory descriptor of a tile, for use with `asm`.

    `operand` is "a" for a tile shaped (M, K), or "b" for one shaped (K, N).
    """
    if operand not in ("a", "b"):
        raise CompileError(f'wgmma.descriptor takes "a" or "b" as the operand, not {operand!r}.')
    matrix = MatrixLayout.of(tile.expect(Tile, "the tile").type.layout, operand, "wgmma.descriptor")
    yield types.uint64
    low, high = _descriptor_words(tile, matrix)
    return low.to(types.uint64) | high << 32


def _matrix(tile: Value, operand: str) -> MatrixLayout:
    matrix = MatrixLayout.of(tile.expect(Tile, f"`{operand}`").type.layout, operand, "wgmma.mma")
    if not matrix.k_major and matrix.layout.element.itemsize != 2:
        wanted = "(M, K)" if operand == "a" else "(N, K) and pass its .T"
        raise CompileError(
            f"wgmma.mma transposes only 16-bit operands, but `{operand}` is a {matrix.layout}. Store it as {wanted}."
        )
    return matrix


def _check_operands(total: Accumulator, a: Tile | Fragment, b: Tile, saturate: bool) -> None:
    if total.layout != WGMMA or a.ndim != 2:
        raise CompileError(f"wgmma.mma takes a wgmma.accumulator and matrices, not {total} and {a}.")
    left, right = (a.element if isinstance(a, Fragment) else a.layout.element), b.layout.element
    if not any({left.name, right.name} <= set(f.operands) and total.element.name in f.accumulators for f in _FAMILIES):
        offered = "; ".join(f"{' and '.join(f.operands)} into {' or '.join(f.accumulators)}" for f in _FAMILIES)
        raise CompileError(f"wgmma.mma cannot multiply {left} by {right} into {total.element}. It takes {offered}.")
    (rows, depth), columns = a.shape, b.shape[1]
    if depth != b.shape[0] or total.shape != (rows, columns):
        raise CompileError(
            f"wgmma.mma adds (M, K) @ (K, N) to (M, N), but the shapes are {a.shape} @ {b.shape} and {total.shape}."
            + " Pass b.T for a tile stored as (N, K)." * (depth == b.shape[1] and total.shape == (rows, b.shape[0]))
        )
    if depth * left.itemsize % _K_BYTES:
        raise CompileError(
            f"wgmma.mma needs a K that is a multiple of {_K_BYTES // left.itemsize} for {left}, not {depth}."
        )
    if not left.is_float and columns > 32 and columns % 16:
        raise CompileError(f"wgmma.mma on {left} needs an N of 8, 16, 24 or a multiple of 16, not {columns}.")
    if saturate and left.is_float:
        raise CompileError(f"wgmma.mma saturates only integers, not {left}.")


def a_registers(code: Code, a: Value) -> list[Value]:
    """A's registers, four for each instruction. 16-bit types lie as an accumulator does; the others are shuffled."""
    kind, registers = a.type, stored_registers(a)
    if kind.element.itemsize == 2:
        return registers
    lane, arranged = QUAD.of(code.thread_rank()), []
    if kind.element.itemsize == 4:  # a lane needs columns l and l + 4 of each 8
        words = [register.bitcast(types.uint32) for register in registers]
        for first in range(0, len(registers), 4):
            for source in (lane >> 1, (lane >> 1) + 2):
                for pair in (first, first + 2):
                    even, odd = (shuffled(word, "idx", source, QUAD.size) for word in words[pair : pair + 2])
                    arranged.append(code.select((lane & 1).eq(0), even, odd))
        return arranged
    halves = code.select(lane < 2, code.constant(0x5410), 0x7632)
    for first in range(0, len(registers), 4):  # a lane needs columns 4l to 4l + 3 of each 16
        for row in (first, first + 1):
            both = registers[row].to(types.uint32) | registers[row + 2].to(types.uint32) << 16
            low, high = (shuffled(both, "idx", (lane & 1) * 2 + step, QUAD.size) for step in (0, 1))
            arranged += emit(code, "prmt.b32 %0, %1, %2, %3;", low, high, halves, results=[types.uint32], pure=True)
    return arranged


@instruction(needs="wgmma")
def mma(
    total: Operand,
    a: Operand,
    b: Operand,
    accumulate: Operand = True,
    commit: Constant[bool] = True,
    negate: Constant[bool] = False,
    saturate: Constant[bool] = False,
) -> Steps:
    """Starts `total += a @ b`, or `total = a @ b` where `accumulate` is false, as one group for `wait`.

    `a` is a tile or a fragment, and `b` a tile. `commit=False` leaves the group open for the next call.
    """
    kind = total.expect(Accumulator, "`total`").type
    if not isinstance(a.type, Tile | Fragment):
        raise CompileError(f"wgmma.mma takes a tile or a fragment as `a`, not {a.type}. Convert it with .astype.")
    if not isinstance(accumulate.type, types.Boolean | types.Integer):
        raise CompileError(f"wgmma.mma takes a boolean as `accumulate`, not {accumulate.type}.")
    left, right = _matrix(a, "a") if isinstance(a.type, Tile) else None, _matrix(b, "b")
    _check_operands(kind, a.type, b.type, saturate)
    element = a.type.element if left is None else left.layout.element
    if negate and not element.is_float:
        raise CompileError(f"wgmma.mma negates only floats, not {element}.")
    code = yield None
    loop_hints.keep_rolled(code.builder)
    proxies.before_mma(*(each for each in (a, b) if isinstance(each.type, Tile)))

    k = _K_BYTES // element.itemsize
    blocks, steps, count = kind.shape[0] // BLOCK_ROWS, a.type.shape[1] // k, len(kind.order)
    formats = ".".join("tf32" if each.itemsize == 4 else str(each.ptx) for each in (element, right.layout.element))
    opcode = (
        f"wgmma.mma_async.sync.aligned.m64n{kind.shape[1]}k{k}{'.satfinite' * saturate}.{kind.element.ptx}.{formats}"
    )
    options = [-1 if negate else 1, 1] if element.is_float else []
    if element.itemsize == 2:
        options += [int(not matrix.k_major) for matrix in (left, right) if matrix is not None]

    # After the accumulator come the flag, B's descriptor, and A's descriptor or registers.
    b_low, b_high = _descriptor_words(b, right)
    a_low, a_high = (None, 0) if left is None else _descriptor_words(a, left)
    inputs = [
        accumulate.to(types.boolean),
        b_low,
        *(a_registers(code, in_layout(a, WGMMA)) if a_low is None else [a_low]),
    ]

    def describe(name: str, operand: int, offset: int, high: int) -> str:
        return f"add.u32 low, %{operand}, {offset // CHUNK_BYTES}; mov.b64 {name}, {{low, {high:#x}}};"

    lines = [".reg .b32 low; .reg .b64 a, b;", _FENCE]
    for step in range(steps):
        lines.append(describe("b", count + 1, right.offset(0, step * k), b_high))
        for block in range(blocks):
            if left is not None:
                lines.append(describe("a", count + 2, left.offset(block * BLOCK_ROWS, step * k), a_high))
            source = "a" if left is not None else vector(count + 2 + 4 * (block * steps + step), 4)
            operands = [vector(block * count // blocks, count // blocks), source, "b", 1 if step else f"%{count}"]
            lines.append(f"{opcode} {', '.join(map(str, operands + options))};")
    # One piece of PTX: ptxas serialises the MMAs if anything that touches their registers gets between them.
    text = "{\n" + "\n".join(lines + [_COMMIT] * commit) + "\n}"
    with code.timed():  # issuing blocks while the tensor cores' queue is full
        if accumulate.constant in (False, 0):
            overwrite(total, emit(code, text, *inputs, results=[kind.register] * count))
        else:
            overwrite(total, emit(code, text, *inputs, tied=stored_registers(total)))
    return None


@instruction(needs="wgmma")
def wait(pending: Constant[int] = 0) -> Steps:
    """Waits until at most the latest `pending` groups are unfinished.

    The accumulators and tiles of all earlier groups may then be used again.
    """
    return waited(pending)


def waited(pending: int) -> Steps:
    if pending < 0:
        raise CompileError(f"wgmma.wait leaves 0 or more groups pending, not {pending}.")
    code = yield None
    with code.timed("wgmma.wait"):
        emit(code, f"wgmma.wait_group.sync.aligned {pending};")
    return None


@instruction(needs="wgmma")
def commit() -> Steps:
    """Closes a group that `mma(..., commit=False)` left open."""
    code = yield None
    emit(code, _COMMIT)
    return None


@instruction(needs="wgmma")
def fence() -> Steps:
    """Orders accesses to registers before an MMA that is written with `asm`. `mma` has its own."""
    code = yield None
    emit(code, _FENCE)
    return None
