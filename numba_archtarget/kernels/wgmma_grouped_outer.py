"""The gradient of a grouped GEMM's matrices: `out[g] = a[start:end].T @ b[start:end]` for each group of rows.

The rows of a group are this product's K. Its last step may reach into the next group, whose rows are then cleared.
"""

from typing import Any

from numba import cuda, int32

import numba_archtarget as nat
from numba_archtarget.device import (
    collectives,
    fence,
    griddepcontrol,
    pipeline,
    schedules,
    tiles,
    tma,
    warpgroup,
    wgmma,
)
from numba_archtarget.device.loops import dynamic_range

ROWS, COLUMNS, DEPTH, THREADS = 128, 256, 64, 384


@nat.jit(device=True, forceinline=True, default_bits=32)
def rows_of(offsets: Any, group: int, length: int) -> tuple[Any, Any]:
    """An offset counts as no less than any before it, and no more than `length`. A whole warp calls it."""
    start = int32(0)
    for earlier in dynamic_range(warpgroup.lane(), group, 32):
        start = max(start, int32(min(max(offsets[earlier], 0), length)))
    start = cuda.shfl_sync(0xFFFFFFFF, collectives.reduce(start, "max", "warp"), 0)
    return start, int32(min(max(offsets[group], start), length))


@nat.jit(device=True, forceinline=True, default_bits=32)
def clear_from(tile: Any, first: int) -> None:
    """Both consumers share the work."""
    for row in dynamic_range(first + warpgroup.warp(), DEPTH, 8):
        for column in nat.static_range(0, tile.shape[1], 32):
            tile[row, column + warpgroup.lane()] = 0


@nat.jit(target="sm_90a", threads=THREADS, default_bits=32, lto=False, cache=True)
def outer(a: Any, b: Any, out: Any, offsets: Any, sizes: Any) -> None:
    """The maps are (length, M), (length, N) and (groups, M, N), and `sizes` are the length, M and N."""
    length, m, n = sizes
    a_tile, b_tile = tiles.layout((DEPTH, ROWS), a.dtype, 128), tiles.layout((DEPTH, COLUMNS), b.dtype, 128)
    ring, staging = pipeline.ring(4, a_tile, b_tile, consumers=2), tiles.allocate((2, 64, 128), out.dtype, 128)
    work, role = schedules.Banded(m, n, (ROWS, COLUMNS), int32(len(offsets)), 16), warpgroup.specialize(2)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()

    if role.producer:
        if warpgroup.warp() == 8:
            for tile in work:
                group, top, left = tile.origin
                start, end = rows_of(offsets, group, length)
                if warpgroup.elect_in_warp():
                    for row in dynamic_range(start, end, DEPTH):
                        ring.load((a, (row, top)), (b, (row, left)))
                cuda.syncwarp()
        return

    acc = wgmma.accumulator(64, COLUMNS)
    for tile in work:
        group, top, left = tile.origin
        start, end = rows_of(offsets, group, length)
        acc.assign(0)
        for row in dynamic_range(start, end, DEPTH):
            a_part, b_part = ring.wait().tiles
            if end - row < DEPTH:  # both operands, since zero times an infinity is not zero
                clear_from(a_part, end - row)
                clear_from(b_part, end - row)
                fence.proxy_async()
                warpgroup.barrier(1, 256)
            wgmma.mma(acc, a_part.columns(64 * role.index, 64).T, b_part)
            ring.release_behind(1)
        ring.release_behind(0)
        tma.store(out, (group, top + 64 * role.index, left), acc, via=staging[role.index])
    tma.wait(read=True)
