"""Moves fragments between registers and tiles."""

from collections.abc import Callable, Iterator, Sequence

from numba.cuda import types

from ..._frontend import kernel_state
from .._core.code import Value
from .._core.proxies import Access
from .._core.ptx import emit, vector
from .._core.threads import WARP
from .._core.tile_layout import ATOM_ROWS, CHUNK_BYTES
from ..formats import split
from ..tiles import locator, transposed
from ._conversion import converted
from ._indexing import reshaped, transposed_type
from ._layout import QUAD, WGMMA
from ._types import Distributed, Fragment, built, cells_of, first_cell, fragment_of, registers_of


def as_words(halves: Sequence[Value]) -> list[Value]:
    """Each two uint16 as one uint32."""
    wide = [half.to(types.uint32) for half in halves]
    return [low | high << 16 for low, high in zip(wide[::2], wide[1::2], strict=True)]


class Vectors:
    """A thread's registers in runs of `length` neighbours of a row, each of which one instruction moves."""

    def __init__(self, kind: Distributed, alignment: int) -> None:
        size, run = kind.element.itemsize, kind.axes[1].run
        self.kind, self.length = kind, min(run & -run, min(alignment, CHUNK_BYTES) // size)
        if kind.dtype == types.boolean:
            self.length = 1
        self.nbytes = self.length * size
        self.word = types.Integer.from_bitwidth(8 * max(size, min(self.nbytes, 4)), signed=False)
        self.count = 8 * self.nbytes // self.word.bitwidth
        self.suffix = f"{f'.v{self.count}' * (self.count > 1)}.b{self.word.bitwidth}"

    def __iter__(self) -> Iterator[tuple[tuple[int, int], list[int]]]:
        """The first cell of each run, and the positions of its registers."""
        kind, positions = self.kind, {cell: position for position, cell in enumerate(self.kind.order)}
        for row, column in kind.order:
            if column % self.length == 0:
                yield (row, column), [positions[row, at] for at in range(column, column + self.length, 1 + kind.paired)]

    def operands(self, first: int) -> str:
        return vector(first, self.count) if self.count > 1 else f"%{first}"

    def words(self, registers: Sequence[Value]) -> list[Value]:
        if len(registers) == self.count:
            return [register.bitcast(self.word) for register in registers]
        return as_words(registers)

    def assembled(self, read: Callable[[int, int], Sequence[Value]]) -> list[Value]:
        """All the registers, given the words of each run."""
        registers: dict[int, Value] = {}
        for cell, positions in self:
            parts = (part for word in read(*cell) for part in split(word, self.kind.register))
            registers.update(zip(positions, parts, strict=True))
        return [registers[position] for position in range(len(registers))]


def _has_quads(kind: Distributed) -> bool:
    """Whether the layout is one of the tensor cores, whose cells lie whole atoms of a swizzle apart."""
    return kind.layout.patterns[1] == WGMMA.columns and not any(step % ATOM_ROWS for step in kind.steps[0])


def _moves_as_matrices(tile: Value, kind: Distributed, instruction: str) -> bool:
    stored = tile.type.layout
    is_chunked = stored.pitch % CHUNK_BYTES == 0 and stored.alignment >= CHUNK_BYTES
    is_whole = _has_quads(kind) and kind.height % 2 == 0 and kind.extents[1] > QUAD.size
    return kind.element.itemsize == 2 and is_chunked and is_whole and kernel_state.active_target().provides(instruction)


def _matrix_moves(
    tile: Value, kind: Distributed, access: Access, is_b: bool = False
) -> Iterator[tuple[str, Value, list[int]]]:
    """For each ldmatrix or stmatrix: the end of its opcode, this lane's address, and the registers that it moves.

    It fills neighbouring registers. `mma.sync` wants those of A to run down first, and those of B across.
    """
    is_b &= kind.width % 4 == 0
    thread, is_turned = tile.code.thread_rank(), tile.type.layout.transposed
    lane = thread & WARP - 1
    # A lane points at one row of one of four 8 x 8 matrices: upper left, lower left, upper right, lower right.
    top, left = (lane & 8, lane >> 4 << 3)[:: -1 if is_b else 1]
    top += kind.axes[0].first(thread & -WARP)
    locate = locator(tile, access, *((left + (lane & 7), top) if is_turned else (top + (lane & 7), left)))
    per_block = kind.width
    for first in range(0, len(kind.order), per_block):
        for position in range(first, first + per_block, 4):
            count = min(4, first + per_block - position)
            row, column = kind.order[position]
            moved = [position + each for each in ((0, 2, 1, 3) if is_b else range(count))]
            steps = kind.steps[0][row], kind.steps[1][column]
            opcode = f"sync.aligned.m8n8.x{count}{'.trans' * is_turned}.shared.b16"
            yield opcode, locate(*(steps[::-1] if is_turned else steps)), moved


def _cell_addresses(tile: Value, kind: Distributed, access: Access) -> Callable[[int, int], Value]:
    (top, left), (down, across), stored = first_cell(tile.code, kind), kind.steps, tile.type.layout
    if len(stored.shape) == 1:
        return lambda row, column: locator(tile, access, top + left + (down[row] + across[column]))(0, 0)
    if not _has_quads(kind):
        flip = -1 if stored.transposed else 1
        return lambda row, column: locator(tile, access, *(top + down[row], left + across[column])[::flip])(0, 0)
    if not stored.transposed:
        locate = locator(tile, access, top, left)
        return lambda row, column: locate(down[row], across[column])
    by_parity = [locator(tile, access, left + odd, top) for odd in range(min(kind.width, 2))]
    return lambda row, column: by_parity[column % 2](across[column & ~1], down[row])


def tile_vectors(tile: Value, kind: Distributed) -> Vectors:
    stored = tile.type.layout
    is_contiguous = not (stored.transposed or kind.layout.transposed)
    aligned_to = min(stored.alignment, stored.pitch & -stored.pitch)
    return Vectors(kind, max(aligned_to * is_contiguous, kind.element.itemsize))


def send_to_tile(matrix: Value, tile: Value, barrier: Value) -> None:
    """Writes 32-bit elements to a tile at an address of the cluster, and counts them on a barrier there."""
    matrix = converted(matrix, tile.type.dtype)
    kind, registers = matrix.type, registers_of(matrix)
    address_of, vectors = _cell_addresses(tile, kind, Access.WRITE), tile_vectors(tile, kind)
    text = f"st.async.shared::cluster.mbarrier::complete_tx::bytes{vectors.suffix} [%0], {vectors.operands(2)}, [%1];"
    for cell, positions in vectors:
        emit(matrix.code, text, address_of(*cell), barrier, *(registers[at] for at in positions), convergent=False)


def write_tile(matrix: Value, tile: Value) -> None:
    code, matrix = matrix.code, converted(matrix, tile.type.dtype)
    if matrix.type.layout.transposed and tile.type.ndim == 2:
        matrix, tile = reshaped(matrix, transposed_type(matrix.type)), transposed(tile)
    kind, registers = matrix.type, registers_of(matrix)
    if _moves_as_matrices(tile, kind, "stmatrix"):
        for opcode, address, moved in _matrix_moves(tile, kind, Access.WRITE):
            emit(code, f"stmatrix.{opcode} [%0], {vector(1, len(moved))};", address, *(registers[i] for i in moved))
        return
    address_of, vectors = _cell_addresses(tile, kind, Access.WRITE), tile_vectors(tile, kind)
    if vectors.length == 1:
        for row, cells in enumerate(cells_of(matrix)):
            for column, value in enumerate(cells):
                code.shared(address_of(row, column), kind.dtype)[0] = value
        return
    for cell, positions in vectors:
        words = vectors.words([registers[at] for at in positions])
        emit(
            code, f"st.shared{vectors.suffix} [%0], {vectors.operands(1)};", address_of(*cell), *words, convergent=False
        )


def read_tile(tile: Value, kind: Fragment, is_b: bool = False) -> Value:
    code = tile.code
    if kind.layout.transposed and tile.type.ndim == 2:
        return reshaped(read_tile(transposed(tile), transposed_type(kind), is_b=True), kind)
    if _moves_as_matrices(tile, kind, "ldmatrix"):
        registers: dict[int, Value] = {}
        for opcode, address, moved in _matrix_moves(tile, kind, Access.READ, is_b):
            text = f"ldmatrix.{opcode} {vector(0, len(moved))}, [%{len(moved)}];"
            registers.update(zip(moved, emit(code, text, address, results=[types.uint32] * len(moved)), strict=True))
        return fragment_of(code, kind, [registers[position] for position in range(len(registers))])
    address_of, vectors = _cell_addresses(tile, kind, Access.READ), tile_vectors(tile, kind)
    if vectors.length == 1:
        return built(code, kind, lambda row, column: code.shared(address_of(row, column), kind.dtype)[0])
    text, words = (
        f"ld.shared{vectors.suffix} {vectors.operands(0)}, [%{vectors.count}];",
        [vectors.word] * vectors.count,
    )
    return fragment_of(
        code,
        kind,
        vectors.assembled(lambda *cell: emit(code, text, address_of(*cell), results=words, convergent=False)),
    )
