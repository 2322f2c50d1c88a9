"""The float32 GEMM of Hopper, as three float16 products of the halves that `split_halves.py` makes.

A term is off by up to 2**-21, which is more than float32's rounding. That is harmless among many terms of similar
size, and not where a few dominate. The gaps of a row and a column bound how many large terms they must share. A tile
for which that bound is too low is left out, and flagged for `dmma_matmul.py`.
"""

import math
from typing import Any, NamedTuple

from numba import cuda

import numba_archtarget as nat
from numba_archtarget.device import epilogue, fragments, griddepcontrol, pipeline, schedules, tiles, warpgroup, wgmma
from numba_archtarget.device.loops import dynamic_range

TILE, DEPTH, THREADS = 128, 64, 384


class Problem(NamedTuple):
    """The sizes of one launch, each an int32."""

    band: Any  # of the swizzled tile order
    steps: Any  # of each block
    parts: Any  # of K. Each gives a matrix of its own, next to the other parts of its batch.
    widest_gaps: Any  # that a row and a column may have together
    a_batched: Any  # 0 if all batches share one matrix, else 1
    b_batched: Any


class Rows(NamedTuple):
    """What `split_halves.py` found of each row of A or of B.T, as (batch, rows)."""

    gaps: Any
    exponents: Any


@nat.jit(device=True, forceinline=True, default_bits=32)
def widest(gaps: Any, start: int, count: int) -> Any:
    """The widest of the `count` gaps among which `start` lies. A whole warp calls it."""
    return fragments.load(gaps, (count,), (start // count * count,), layout=fragments.striped_layout(32, 1)).max()


@nat.jit(device=True, forceinline=True, default_bits=32)
def scaled(x: Any, row_exponent: int, column_exponent: int) -> Any:
    return math.ldexp(x, row_exponent + column_exponent)


def gemm(
    a: Any,
    b: Any,
    out: Any,
    a_rows: Rows,
    b_rows: Rows,
    problem: Problem,
    left_out: Any,
    alpha: Any,
    a_scale: Any,
    b_scale: Any,
    extras: tuple[Any, ...],
    function: nat.Constant,
    swapped: nat.Constant,
    sharers: nat.Constant,
) -> None:
    """The maps are (2 * batch, rows, K), with each high half before its low one. `left_out` gets each tile's flag.

    The `sharers` blocks of a cluster lie above each other and share B.
    """
    band, steps, parts, widest_gaps, a_batched, b_batched = problem
    a_tile, b_tile = tiles.layout((TILE, DEPTH), a.dtype, 128), tiles.layout((DEPTH, TILE), b.dtype, 128, "F")
    ring = pipeline.ring(3, a_tile, a_tile, b_tile, b_tile, consumers=2, cluster=sharers)
    work = schedules.Banded(out.shape[1], out.shape[2], (TILE, TILE), out.shape[0], band, (sharers, 1, 1), sharers > 1)
    role = warpgroup.specialize(2, 40)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()

    if role.producer:
        if warpgroup.warp() == 8:
            for tile in work:
                index, top, left = tile.origin
                i, j = index // parts * a_batched, index // parts * b_batched
                is_left_out = (
                    widest(a_rows.gaps[i], top, sharers * TILE) + widest(b_rows.gaps[j], left, TILE) > widest_gaps
                )
                if warpgroup.elect_in_warp():
                    if top < out.shape[1]:
                        left_out[index, top // TILE, left // TILE] = is_left_out
                    for step in dynamic_range(0 if is_left_out else steps):
                        k = (index % parts * steps + step) * DEPTH
                        ring.load(
                            (a, (2 * i, top, k)),
                            (a, (2 * i + 1, top, k)),
                            (b, (2 * j, k, left)),
                            (b, (2 * j + 1, k, left)),
                            multicast=(False, False, sharers > 1, sharers > 1),
                        )
                cuda.syncwarp()
            if sharers > 1 and warpgroup.elect_in_warp():
                ring.drain()  # the other blocks still signal this one's barriers
        return

    total, part, below = wgmma.accumulator(64, TILE), wgmma.accumulator(64, TILE), 64 * role.index
    finish = epilogue.prepare(function, extras, alpha, a_scale, b_scale, out.shape[1:], swapped)
    for tile in work:
        index, top, left = tile.origin
        i, j = index // parts * a_batched, index // parts * b_batched
        if widest(a_rows.gaps[i], top, sharers * TILE) + widest(b_rows.gaps[j], left, TILE) > widest_gaps:
            continue
        total.assign(0)
        for _ in dynamic_range(steps):
            a_high, a_low, b_high, b_low = ring.wait().tiles
            # The tensor cores truncate as they add. So the small terms come first, and steps are added outside them.
            wgmma.mma(part, a_low.rows(below, 64), b_high, accumulate=False, commit=False)
            wgmma.mma(part, a_high.rows(below, 64), b_low, commit=False)
            wgmma.mma(part, a_high.rows(below, 64), b_high)
            ring.release_behind(0)
            total += part
        down = fragments.load(a_rows.exponents[i], (64, 1), (top + below,))
        across = fragments.load(b_rows.exponents[j], (1, TILE), (left,))
        origin = top + below, left
        finish.apply(fragments.apply(scaled, total, down, across), origin).store(out[index], origin)
