"""Finds the cells of attention that a `mask_mod` shows, and lists the tiles that hold them for each tile of rows.

`cells` is (batch or 1, head or 1, queries, keys), with a byte for each `CELL` of both. `rules` are those of
`attention_rules.py`.
"""

from typing import Any

from numba import cuda, int32, uint8, uint32

import numba_archtarget as nat
from numba_archtarget import static_range
from numba_archtarget.device import collectives, griddepcontrol, warpgroup
from numba_archtarget.device.loops import dynamic_range

CELL, WARPS = 64, 4
SHOWS, HIDES = 1, 2  # the bits of a cell: the mask does that to some of its pairs
UNLISTED = -1
_UNROLLED = 16
_ALL_LANES, _NOT_NEGATIVE = 0xFFFFFFFF, 0x7FFFFFFF


@nat.jit(device=True, forceinline=True, default_bits=32)
def count_in_whole(rules: Any, batch: int, head: int, top: int, left: int, mask_mod: nat.Constant) -> tuple[int, int]:
    """How many of a lane's pairs of a cell the mask shows, and how many there are. Its two queries share each key."""
    shown, query = 0, (top + warpgroup.lane()) & _NOT_NEGATIVE
    for first in dynamic_range(left, left + CELL, _UNROLLED):
        for step in static_range(_UNROLLED):
            key = (first & _NOT_NEGATIVE & -_UNROLLED) + step
            for down in static_range(0, CELL, 32):
                if mask_mod(batch, head, (query + down) & _NOT_NEGATIVE, key, *rules.mask_args):
                    shown += 1
    return shown, CELL * CELL // 32


@nat.jit(device=True, forceinline=True, default_bits=32)
def count_in_part(rules: Any, batch: int, head: int, top: int, left: int, mask_mod: nat.Constant) -> tuple[int, int]:
    """The same for any cell, of whose pairs the rules may leave only some."""
    shown = asked = 0
    for row in dynamic_range(top + warpgroup.lane(), min(top + CELL, rules.rows), 32):
        sequence = rules.batch_of(batch, row)
        row_start, _, column_start, _ = rules.sequence(sequence)
        first, stop = max(rules.bound(sequence, row, False), left), min(rules.bound(sequence, row, True), left + CELL)
        query = (row - row_start) & _NOT_NEGATIVE
        for key in dynamic_range(first - column_start, stop - column_start, unroll=4):
            if mask_mod(sequence, head, query, key & _NOT_NEGATIVE, *rules.mask_args):
                shown += 1
        asked += max(stop - first, 0)
    return shown, asked


@nat.jit(threads=32 * WARPS, default_bits=32, cache=True)
def classify(cells: Any, rules: Any, mask_mod: nat.Constant) -> None:
    """A warp takes one cell, and evaluates the mask on those of its pairs that the rules leave."""
    _, heads, down, across = cells.shape
    rest, group = divmod(cuda.blockIdx.x, int32((across + WARPS - 1) // WARPS))
    rest, cell_row = divmod(rest, int32(down))
    batch, head = divmod(rest, int32(heads))
    top, left = cell_row * CELL, (group * WARPS + warpgroup.warp()) * CELL
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    span = rules.span(batch, head, top, CELL, CELL)
    if rules.row_offsets is None and top + CELL <= rules.rows and span.all_first <= left <= span.all_stop - CELL:
        shown, asked = count_in_whole(rules, batch, head, top, left, mask_mod)
    else:
        shown, asked = count_in_part(rules, batch, head, top, left, mask_mod)
    shows, hides = cuda.any_sync(_ALL_LANES, shown > 0), cuda.any_sync(_ALL_LANES, shown < asked)
    if warpgroup.lane() == 0 and left < rules.columns:
        cells[batch, head, cell_row, left // CELL] = SHOWS * shows + HIDES * hides


@nat.jit(device=True, forceinline=True, default_bits=32)
def entry_of(cells: Any, rules: Any, top: int, left: int, tile: nat.Constant) -> Any:
    """The entry of `Span.listed` for a tile, or UNLISTED. `cells` is a matrix of the rules' rows and columns."""
    (height, width), state = tile, uint8(0)
    for down in static_range(height // CELL):
        for across in static_range(-(-width // CELL)):
            row, column = top // CELL + down, left // CELL + across
            if 0 <= row < cells.shape[0] and 0 <= column < cells.shape[1]:
                state |= cells[row & _NOT_NEGATIVE, column & _NOT_NEGATIVE]
    span = rules.span(0, 0, top, height, width)
    is_shown = state & SHOWS > 0 and span.first - width < left < span.stop
    return int32(left + (state & HIDES > 0)) if is_shown else UNLISTED


@nat.jit(threads=32, default_bits=32, cache=True)
def make_lists(
    cells: Any, listed: Any, previous: Any, counter: Any, rules: Any, first_top: int, tile: nat.Constant
) -> None:
    """A warp fills one row of `listed`, which is (batch, head, tile of rows, 1 + tiles of columns).

    The last two axes of `cells` are the rules' rows and columns. `counter` is None, or is cleared. `previous` is None,
    or (batch, head, tile of rows, tile of columns), and then a further warp fills each of its columns. A listed tile
    gets the number of the listed one above it, counted from 1, or else 0.
    """
    (height, width), heads, down, across = (
        tile,
        int32(listed.shape[1]),
        int32(listed.shape[2]),
        int32(listed.shape[3]) - 1,
    )
    rest, line = divmod(cuda.blockIdx.x, down if previous is None else down + across)
    (batch, head), lane = divmod(rest, heads), warpgroup.lane()
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    if counter is not None and cuda.blockIdx.x == 0:
        counter[0] = 0
    if line < down:
        entries, count = listed[batch, head, line], 0
        for last in dynamic_range(across - 1, -1, -32):
            entry = entry_of(cells[batch, head], rules, first_top + line * height, (last - lane) * width, tile)
            place = collectives.exclusive_scan(int32(entry != UNLISTED), scope="warp")
            if entry != UNLISTED:
                entries[1 + count + place] = entry
            count += collectives.reduce(int32(entry != UNLISTED), scope="warp")
        if lane == 0:
            entries[0] = max(count, 1)
            if count == 0:  # one step, which the mask hides
                entries[1] = 1
    elif previous is not None:
        column, latest = line - down, 0
        for first in dynamic_range(0, down, 32):
            row = first + lane
            is_listed = entry_of(cells[batch, head], rules, first_top + row * height, column * width, tile) != UNLISTED
            lanes = uint32(cuda.ballot_sync(_ALL_LANES, is_listed))
            lower = uint32(lanes & cuda.lanemask_lt())
            if row < down:
                above = first + 32 - int32(cuda.clz(lower)) if lower else latest
                previous[batch, head, row, column] = above if is_listed else UNLISTED
            latest = first + 32 - int32(cuda.clz(lanes)) if lanes else latest
