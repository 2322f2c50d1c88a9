"""Takes a part of a fragment, in any layout. What threads do not already hold reaches them through scratch memory."""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence

from numba.cuda import types

from ...errors import CompileError
from .._core.code import Code, Operand, Slots, Value
from .._core.printing import Window
from .._core.subscripts import Pick
from .._core.threads import WARP, Scratch, synchronize
from ._layout import Layout
from ._types import Distributed, Fragment, built, cells_of, first_cell, fragment_of, is_original, registers_of

_WINDOW_COLUMNS = 64


def whole(kind: Distributed) -> list[Pick]:
    return [Pick(0, extent) for extent in kind.extents]


def _own_cells(source: Distributed, result: Distributed, axis: int, pick: Pick) -> list[int] | None:
    """For each of a thread's cells of the result along an axis, the cell of the source that it is, if it has that."""
    if not isinstance(pick.start, int) or (pick.step != 1 and pick.length > 1):
        return None
    cells = {step: cell for cell, step in enumerate(source.steps[axis])}
    wanted = [pick.start + step for step in result.steps[axis]]
    is_held = source.axes[axis].spread == result.axes[axis].spread and cells.keys() >= {*wanted}
    return [cells[step] for step in wanted] if is_held else None


def is_free(source: Distributed, result: Distributed, picks: Sequence[Pick]) -> bool:
    return all(_own_cells(source, result, axis, pick) is not None for axis, pick in enumerate(picks))


def check_movable(name: str, source: Distributed, result: Distributed) -> None:
    if source.layout.threads != result.layout.threads and not is_free(source, result, whole(source)):
        raise CompileError(
            f"{name} cannot hand {source}, which {source.layout.threads} threads hold, to a group of "
            f"{result.layout.threads}. Make both with the same `layout=`, or store one to a tile and load it."
        )


def in_layout(matrix: Value, layout: Layout) -> Value:
    """The same elements where `layout` puts them. It is the matrix itself if it has that layout."""
    source, result = matrix.type, Fragment(matrix.type.shape, matrix.type.dtype, layout)
    check_movable(matrix.code.name, source, result)
    return matrix if result.layout == source.layout else part(matrix, result, whole(source))


def part(matrix: Value, result: Fragment, picks: Sequence[Pick]) -> Value:
    code, source = matrix.code, matrix.type
    rows, columns = (_own_cells(source, result, axis, pick) for axis, pick in enumerate(picks))
    if rows is None or columns is None:
        return _selected(matrix, result, picks) or _exchanged(matrix, result, picks)
    positions = {cell: position for position, cell in enumerate(source.order)}

    def origin(row: int, column: int) -> tuple[int, int]:
        return rows[row], columns[column]

    def is_register(cell: tuple[int, int]) -> bool:
        same_pair = not source.paired or source.partner(*origin(*cell)) == origin(*result.partner(*cell))
        return origin(*cell) in positions and same_pair

    if all(map(is_register, result.order)):
        return fragment_of(code, result, registers_of(matrix, [positions[origin(*cell)] for cell in result.order]))
    cells = cells_of(matrix)
    return built(code, result, lambda row, column: cells[rows[row]][columns[column]])


def _selected(matrix: Value, result: Fragment, picks: Sequence[Pick]) -> Value | None:
    """A part that is free wherever its run-time start may be. In a `static_range`, even the choice folds away."""
    code, source = matrix.code, matrix.type
    starts = [
        [pick.start] if isinstance(pick.start, int) else range(0, extent - pick.length + 1, pick.multiple or extent)
        for pick, extent in zip(picks, source.extents, strict=True)
    ]
    choices = [
        [pick._replace(start=at) for pick, at in zip(picks, each, strict=True)] for each in itertools.product(*starts)
    ]
    if not all(is_free(source, result, choice) for choice in choices):
        return None
    matrix = fragment_of(code, source, registers_of(matrix))
    registers = registers_of(part(matrix, result, choices[0]))
    for choice in choices[1:]:
        here = [code.value(pick.start, types.int32).eq(each.start) for pick, each in zip(picks, choice, strict=True)]
        registers = list(
            map(
                functools.partial(code.select, here[0] & here[1]), registers_of(part(matrix, result, choice)), registers
            )
        )
    return fragment_of(code, result, registers)


def _group_memory(code: Code, kind: Distributed, count: int) -> Slots:
    """Room for `count` elements, which all the threads that hold the fragment share."""
    warps = kind.layout.threads // WARP
    scratch = Scratch(code, kind.dtype, -(-count // warps))
    return scratch.of(scratch.warp & -warps)


def _places(
    code: Code, kind: Distributed, axis: int, start: Operand, step: int, extent: int
) -> Iterator[tuple[int, Value, Value]]:
    """The cells whose index, times `step` and plus `start`, may be below `extent`: that number, and whether it is."""
    first = first_cell(code, kind)[axis].to(types.int32) * step + start
    for cell, offset in enumerate(kind.steps[axis]):
        if isinstance(start, int):
            low, high = sorted(start + step * (offset + each) for each in (0, kind.axes[axis].reach))
            if high < 0 or low >= extent:
                continue
        place = (first + step * offset).to(types.uint32)
        yield cell, place, place < extent


def _within(
    code: Code, kind: Distributed, starts: Sequence[Operand], steps: Sequence[int], window: Sequence[int]
) -> Iterator[tuple[int, int, Value, Value]]:
    """The cells that may lie in a window: their row and column, their position in it, and whether they do."""
    rows, columns = (list(_places(code, kind, axis, starts[axis], steps[axis], window[axis])) for axis in (0, 1))
    for (row, down, row_is_in), (column, across, column_is_in) in itertools.product(rows, columns):
        yield row, column, down * window[1] + across, row_is_in & column_is_in


def _stash(
    kind: Distributed, cells: list[list[Value]], memory: Slots, origin: Sequence[Operand], window: Sequence[int]
) -> None:
    """Writes the elements in a window of the matrix to memory, for the whole group to read."""
    code = memory.code
    synchronize(code, kind.layout.threads)
    writes = is_original(code, kind)
    for row, column, position, is_in in _within(code, kind, [0 - each for each in origin], (1, 1), window):
        with code.when(is_in & writes):
            memory[position] = cells[row][column]
    synchronize(code, kind.layout.threads)


def _exchanged(matrix: Value, result: Fragment, picks: Sequence[Pick]) -> Value:
    code, source, cells = matrix.code, matrix.type, cells_of(matrix)
    # The box that the picks span, as its extents and as the place of the first pick in it.
    spans = [abs(pick.step) * (pick.length - 1) + 1 for pick in picks]
    leads = [span - 1 if pick.step < 0 else 0 for pick, span in zip(picks, spans, strict=True)]
    starts = [pick.start if isinstance(pick.start, int) else pick.start.to(types.int32) for pick in picks]
    room = Scratch.MAX_BYTES // source.element.itemsize * source.layout.threads // WARP
    columns = min(spans[1], max(_WINDOW_COLUMNS, room // spans[0]))
    window = min(spans[0], room // columns), columns
    memory, gathered = _group_memory(code, source, window[0] * window[1]), {}
    for corner in itertools.product(*map(range, (0, 0), spans, window)):
        _stash(
            source, cells, memory, [sum(each) for each in zip(starts, corner, (-n for n in leads), strict=True)], window
        )
        firsts = [lead - at for lead, at in zip(leads, corner, strict=True)]
        for row, column, position, is_in in _within(code, result, firsts, [pick.step for pick in picks], window):
            if (row, column) not in gathered:
                gathered[row, column] = code.variable(source.dtype)
            with code.when(is_in):
                gathered[row, column][0] = memory[position]
    synchronize(code, source.layout.threads)
    return built(code, result, lambda row, column: gathered[row, column][0])


def is_first_thread(code: Code, kind: Distributed) -> Value:
    return (code.thread_rank() & kind.layout.threads - 1).eq(0)


def printing_window(matrix: Value) -> Window:
    code, kind, cells = matrix.code, matrix.type, cells_of(matrix)

    @contextlib.contextmanager
    def window(row: Value, column: Value, count: int) -> Iterator[list[Value]]:
        memory = _group_memory(code, kind, count)
        _stash(kind, cells, memory, [row.to(types.int32), column.to(types.int32)], (1, count))
        with code.when(is_first_thread(code, kind)):
            yield [memory[position] for position in range(count)]
        synchronize(code, kind.layout.threads)

    return window
