"""Moves matrices between tensor memory and the registers of a warpgroup, whose warp w reaches lanes 32w to 32w + 31."""

from collections.abc import Iterator, Sequence

from numba.cuda import types

from ..._numba.types import element_of
from ...errors import CompileError
from .. import warpgroup
from .._core.code import Code, Operand, Value
from .._core.definition import Constant, Steps, instruction
from .._core.ptx import emit, vector
from ..formats import packed, split
from ..fragments._conversion import converted
from ..fragments._exchange import in_layout
from ..fragments._layout import BY_WARP_ROWS
from ..fragments._types import Distributed, Fragment, fragment_of, registers_of
from ..wgmma import a_registers
from ._tensor_memory import AFTER_SYNC, BEFORE_SYNC, LANES, Placement, placement_of, require_unfolded

_MOST_REGISTERS = 128  # in one instruction
_MAX_ROW_REGISTERS = 248
# The registers of each thread, and the columns, that one repeat of a shape moves.
_SHAPES = {"32x32b": (1, 1), "16x128b": (2, 4), "16x256b": (4, 8)}


def _readable(matrix: Value) -> Placement:
    placement = placement_of(matrix, "the matrix", "accumulator", "operand")
    require_unfolded(matrix.code.name, placement)
    return placement


def _is_sparse(placement: Placement) -> bool:
    """Whether 16-bit elements have a column each, so that a register is packed from two columns."""
    return placement.per_word * placement.dtype.bitwidth < 32


def _moves(matrix: Value, shape: str) -> Iterator[tuple[str, int, Value]]:
    """For each instruction, in the order of the registers: its shape and repeats, its registers, and its address."""
    code, placement, (registers, columns) = matrix.code, matrix.type.placement, _SHAPES[shape]
    columns *= 1 + _is_sparse(placement)
    quarter = warpgroup.uniform(code, code.thread_rank() & (LANES - warpgroup.WARP))
    start = matrix.member("address") + (quarter << 16)
    for lane in range(0, placement.shape[0] // 4, int(shape.partition("x")[0])):
        column = 0
        while left := (placement.columns - column) // columns:
            repeats = min(1 << left.bit_length() - 1, _MOST_REGISTERS // registers)
            yield f"sync.aligned.{shape}.x{repeats}", repeats * registers, start + (lane << 16 | column)
            column += repeats * columns


def _wait_for(code: Code, what: str) -> None:
    emit(code, f"tcgen05.wait::{what}.sync.aligned; {BEFORE_SYNC}")


def _read(matrix: Value, shape: str, register: types.Type, wait: bool) -> list[Value]:
    code, registers = matrix.code, []
    packing = ".pack::16b" * _is_sparse(matrix.type.placement)
    emit(code, AFTER_SYNC)
    for form, count, address in _moves(matrix, shape):
        text = f"tcgen05.ld.{form}{packing}.b32 {vector(0, count)}, [%{count}];"
        registers += emit(code, text, address, results=[register] * count)
    if wait:
        _wait_for(code, "ld")
    return registers


def _write(matrix: Value, shape: str, registers: Sequence[Value], wait: bool) -> None:
    code, first = matrix.code, 0
    packing = ".unpack::16b" * _is_sparse(matrix.type.placement)
    emit(code, AFTER_SYNC)
    for form, count, address in _moves(matrix, shape):
        text = f"tcgen05.st.{form}{packing}.b32 [%0], {vector(1, count)};"
        emit(code, text, address, *registers[first : first + count])
        first += count
    if wait:
        _wait_for(code, "st")


def _as_fragment(placement: Placement) -> tuple[Fragment, str]:
    """The fragment that holds a matrix, and the shape of the instruction that has the same layout."""
    kind = Fragment(placement.shape, placement.dtype, BY_WARP_ROWS[placement.shape[0] // 4])
    return kind, "16x256b" if placement.dtype.bitwidth == 32 else "16x128b"


@instruction(needs="tcgen05")
def load(matrix: Operand, wait: Constant[bool] = True) -> Steps:
    """Loads the matrix as a fragment. The whole warpgroup calls it. Simulated, not run on hardware.

    With `wait=False` the fragment can be used at once, but the matrix is free only after `wait_loads`.
    """
    placement = _readable(matrix)
    if placement.dtype.bitwidth == 8:
        raise CompileError(f"tcgen05.load reads elements of 16 or 32 bits, not a {placement}. Use tcgen05.load_row.")
    kind, shape = _as_fragment(placement)
    code = yield kind
    return fragment_of(code, kind, _read(matrix, shape, kind.register, wait))


@instruction(needs="tcgen05")
def store(matrix: Operand, source: Operand, wait: Constant[bool] = True) -> Steps:
    """Writes a fragment, converted to the matrix's type. The whole warpgroup calls it.

    Simulated, not run on hardware.
    """
    kind, shape = _as_fragment(_readable(matrix))
    if not isinstance(source.type, Distributed) or source.type.shape != kind.shape:
        raise CompileError(
            f"tcgen05.store takes a {kind.shape} fragment for a {matrix.type.placement}, not {source.type}."
        )
    code = yield None
    source = in_layout(converted(source, kind.dtype), kind.layout)
    _write(matrix, shape, a_registers(code, source) if kind.dtype.bitwidth == 8 else registers_of(source), wait)
    return None


def _rows_of(matrix: Value) -> Placement:
    placement, name = _readable(matrix), matrix.code.name
    if placement.shape[0] != LANES:
        raise CompileError(f"{name} needs a row for each of {LANES} threads, not a {placement}.")
    if (needed := placement.shape[1] * placement.dtype.bitwidth // 32) > _MAX_ROW_REGISTERS:
        raise CompileError(f"A row of a {placement} takes {needed} registers, too many. Take a part with .columns.")
    return placement


@instruction(needs="tcgen05")
def load_row(matrix: Operand, wait: Constant[bool] = True) -> Steps:
    """Loads row t of the matrix as a tuple, in thread t of the warpgroup. Whole warps call it.

    Simulated, not run on hardware.
    """
    placement = _rows_of(matrix)
    code = yield types.UniTuple(placement.dtype, placement.shape[1])
    words = _read(matrix, "32x32b", types.uint32, wait)
    return code.pack([value for word in words for value in split(word, placement.dtype)])


@instruction(needs="tcgen05.ld.red")
def load_row_reduced(matrix: Operand, op: Constant[str] = "max", wait: Constant[bool] = True) -> Steps:
    """Loads a row as `load_row` does, and returns it together with its reduction. Simulated, not run on hardware.

    `op` is "max", "min", "max.abs" or "min.abs".
    """
    placement = _rows_of(matrix)
    dtype, count = placement.dtype, placement.shape[1]
    if dtype.bitwidth != 32 or count.bit_count() != 1:
        raise CompileError(f"{matrix.code.name} takes 8, 16, 32, 64 or 128 columns of 32 bits, not a {placement}.")
    offered = ("max", "min", "max.abs", "min.abs")[: 4 if dtype == types.float32 else 2]
    if op not in offered:
        raise CompileError(f"{matrix.code.name} has {', '.join(map(repr, offered))} for {dtype}, not {op!r}.")
    code = yield types.Tuple([types.UniTuple(dtype, count), dtype])
    emit(code, AFTER_SYNC)
    ((form, _, address),) = _moves(matrix, "32x32b")
    text = f"tcgen05.ld.red.{form}.{op}.{element_of(dtype).ptx} {vector(0, count)}, %{count}, [%{count + 1}];"
    *row, reduced = emit(code, text, address, results=[dtype] * (count + 1))
    if wait:
        _wait_for(code, "ld")
    return code.pack([code.pack(row), reduced])


@instruction(needs="tcgen05")
def store_row(matrix: Operand, values: Operand, wait: Constant[bool] = True) -> Steps:
    """Writes a tuple, converted, to row t from thread t of the warpgroup. Whole warps call it.

    Simulated, not run on hardware.
    """
    placement = _rows_of(matrix)
    items, each = [item.expect(types.Number, "a value") for item in values.items], 32 // placement.dtype.bitwidth
    if len(items) != placement.shape[1]:
        raise CompileError(f"A row of a {placement} has {placement.shape[1]} values, not {len(items)}.")
    code = yield None
    words = [packed(code, items[first : first + each], placement.dtype) for first in range(0, len(items), each)]
    _write(matrix, "32x32b", words, wait)
    return None


@instruction(needs="tcgen05")
def wait_loads() -> Steps:
    """Waits for this warp's loads that had `wait=False`. Simulated, not run on hardware."""
    code = yield None
    _wait_for(code, "ld")
    return None


@instruction(needs="tcgen05")
def wait_stores() -> Steps:
    """Waits for this warp's stores that had `wait=False`. Simulated, not run on hardware."""
    code = yield None
    _wait_for(code, "st")
    return None
