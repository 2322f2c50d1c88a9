"""Finds the tiles of attention that a `mask_mod` does not hide, and lists them for each tile of rows.

`listed` is (batch, head, tile of rows, 1 + tiles of columns), and `rules` are those of `attention_rules.py`.
"""

from typing import Any

from numba import cuda, int32

import numba_archtarget as nat
from numba_archtarget.device import collectives, warpgroup
from numba_archtarget.device.loops import dynamic_range

WARPS, HIDDEN = 4, -1


@nat.jit(threads=32 * WARPS, default_bits=32, cache=True)
def classify(listed: Any, rules: Any, first_top: int, tile: nat.Constant, functions: nat.Constant) -> None:
    """A block takes one tile, and writes its entry after the count, with the last columns first."""
    (height, width), (_, heads, down, across) = tile, listed.shape
    rest, index = divmod(cuda.blockIdx.x, int32(across - 1))
    rest, tile_row = divmod(rest, int32(down))
    batch, head = divmod(rest, int32(heads))
    top, left = first_top + tile_row * height, (int32(across) - 2 - index) * width
    shown = asked = 0
    for row in range(top + cuda.threadIdx.x, min(top + height, rules.rows), 32 * WARPS):
        sequence = rules.batch_of(batch, max(row, 0))
        row_start, _, column_start, _ = rules.sequence(sequence)
        first, stop = max(rules.bound(sequence, row, False), left), min(rules.bound(sequence, row, True), left + width)
        own = (int32(row) - row_start) & 0x7FFFFFFF
        for other in dynamic_range(first - column_start, (stop if row >= 0 else first) - column_start, unroll=16):
            query, key = (other & 0x7FFFFFFF, own) if functions.rows_are_keys else (own, other & 0x7FFFFFFF)
            if functions.mask_mod(sequence, head, query, key, *rules.mask_args):
                shown += 1
        asked += max(stop - first, 0) if row >= 0 else 0
    any_shown, any_hidden = cuda.syncthreads_or(int32(shown)), cuda.syncthreads_or(int32(asked - shown))
    if cuda.threadIdx.x == 0:
        listed[batch, head, tile_row, 1 + index] = left + (any_hidden > 0) if any_shown else HIDDEN


@nat.jit(threads=32, default_bits=32, cache=True)
def compact(listed: Any) -> None:
    """A warp removes the hidden tiles of one list, of which `listed` is a matrix. An empty one gets one masked step."""
    entries, count = listed[cuda.blockIdx.x], 0
    for first in dynamic_range(1, len(entries), 32):
        index = first + warpgroup.lane()
        entry = entries[index] if index < len(entries) else HIDDEN
        place = collectives.exclusive_scan(int32(entry != HIDDEN), scope="warp")
        cuda.syncwarp()
        if entry != HIDDEN:
            entries[1 + count + place] = entry
        count += collectives.reduce(int32(entry != HIDDEN), scope="warp")
    if cuda.threadIdx.x == 0:
        entries[0] = max(count, 1)
        if count == 0:
            entries[1] = 1
