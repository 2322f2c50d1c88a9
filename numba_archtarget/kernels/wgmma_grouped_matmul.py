"""A grouped GEMM: each group of rows is multiplied by a matrix of its own, as in a mixture of experts.

The groups' sizes are on the GPU, and the host never sees them. Every block walks through them to find its tiles. A
tile may read rows of the next group, which does no harm, but it must not write them. So the warpgroup that holds the
last rows of a group stores them through its own copy of the tensor map, edited to end where the group does.
"""

from typing import Any, NamedTuple

from numba import cuda, uint8

import numba_archtarget as nat
from numba_archtarget.device import cluster, epilogue, griddepcontrol, pipeline, schedules, tiles, tma, warpgroup, wgmma
from numba_archtarget.device.loops import dynamic_range

STRIP = 64  # the rows of one consumer
CONSUMERS = 2
ROWS = CONSUMERS * STRIP
DEPTH = 64  # of a stage along K
THREADS = 128 * (CONSUMERS + 1)
MAP_BYTES = 128


class Config(NamedTuple):
    columns: int
    stages: int
    cluster: int  # blocks side by side, which share their rows of `a`


@nat.jit(device=True, forceinline=True)
def end_at(own: Any, out: Any, end: int, room: Any) -> None:
    """Makes `own` a copy of the map `out` with `end` rows. The warp that sends the stores calls it."""
    tma.wait(read=True)  # the last store through `own` has read it
    draft = tma.draft_map(out, room)
    if warpgroup.elect_in_warp():
        tma.replace(draft, shape=(end, None))
    tma.publish_map(own, draft)
    tma.acquire_map(own)


@nat.jit(target="sm_90a", threads=THREADS, default_bits=32, lto=False, cache=True)
def multiply(
    a: Any, b: Any, out: Any, maps: Any, offsets: Any, sizes: Any, k_major: nat.Constant, config: nat.Constant
) -> None:
    """`a` is (M, K), and `b` is (groups, N, K) if it is `k_major`, else (groups, K, N). `maps` is the workspace."""
    (m, n, k), (columns, stages, blocks) = sizes, config
    b_tile = tiles.layout((DEPTH, columns), b.dtype, 128, "F" if k_major else "C")
    ring = pipeline.ring(stages, tiles.layout((ROWS, DEPTH), a.dtype, 128), b_tile, consumers=CONSUMERS, cluster=blocks)
    staging, drafts = (
        tiles.allocate((CONSUMERS, STRIP, 128), out.dtype, 128),
        tiles.allocate((CONSUMERS, MAP_BYTES), uint8),
    )
    work, depth = schedules.Grouped(offsets, m, n, (ROWS, columns), cluster=blocks), (k + DEPTH - 1) // DEPTH
    role = warpgroup.specialize(CONSUMERS)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()  # only now, or the next kernel could overlap the previous one

    if role.producer:
        if warpgroup.elect():
            for tile in work:
                top, left = tile.origin
                if blocks > 1 and top + STRIP * cluster.rank() >= tile.end:
                    top = m  # this block's share of `a` is not needed, and zeros take less power to multiply
                # The rows past the last group take one step beyond K, where TMA reads zeros.
                first, stop = (0, depth) if tile.group < len(offsets) else (depth, depth + 1)
                for at in dynamic_range(first * DEPTH, stop * DEPTH, DEPTH):
                    ring.load((a, (top, at)), (b, (tile.group, at, left)), multicast=(True, False))
            ring.drain()  # the other block's consumers still signal this one
        return

    own, acc = maps[CONSUMERS * cuda.blockIdx.x + role.index], wgmma.accumulator(STRIP, columns)
    output = epilogue.output(out, acc, staging[role.index], deferred=True)
    for tile in work:
        # A strip past the end is multiplied all the same: blocks that get out of step stop sharing L2.
        for step in output.steps(depth if tile.group < len(offsets) else 1):
            a_part, b_part = ring.wait().tiles
            wgmma.mma(acc, a_part.rows(STRIP * role.index, STRIP), b_part, accumulate=step > 0)
            ring.release_behind(1)
        top, left = tile.origin
        top += STRIP * role.index
        is_cut = top < tile.end < top + STRIP
        if is_cut and warpgroup.warp() % 4 == 0:
            end_at(own, out, tile.end, drafts[role.index])
        ring.release_behind(0)
        if top < tile.end:
            output.put((top, left), acc, own if is_cut else out)
    output.finish()
