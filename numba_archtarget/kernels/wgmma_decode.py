"""Attention for few queries and many keys, as in decoding. DRAM sets its pace, so it is built to keep loads in flight.

A block takes one head of keys, up to 64 queries that share it, and a part of the keys. `combine` then weighs the
parts. The keys may lie in pages, and what lies beyond a sequence's length may be anything.
"""

import math
from typing import Any

import numpy as np
from numba import cuda, int32, uint32

import numba_archtarget as nat
from numba_archtarget import static_range
from numba_archtarget.device import (
    approx,
    fence,
    fragments,
    griddepcontrol,
    pipeline,
    registers,
    tiles,
    tma,
    warpgroup,
    wgmma,
)
from numba_archtarget.device.loops import dynamic_range

ROWS, KEYS, THREADS = 64, 64, 160
MOST_PARTS, COMBINED_COLUMNS, COMBINE_THREADS = 128, 32, 128
LN_2, LOWEST = math.log(2), -3.4028234e38
BOOST = 15  # weights are 2 ** BOOST times larger, so that small ones survive in float16


@nat.jit(device=True, forceinline=True, default_bits=32)
def quotient(number: int, divisor: int) -> Any:
    """A fragment's `//` would call a routine for 64 bits, and any call makes ptxas serialise the MMAs."""
    return int32(uint32(number) // uint32(divisor))


@nat.jit(device=True, forceinline=True, default_bits=32)
def page_of(pages: Any, batch: int, index: int) -> Any:
    """TMA reads zeros for a page that does not exist."""
    return int32(min(max(pages[batch, min(index, pages.shape[1] - 1)], -1), 2**31 - 1))


@nat.jit(device=True, forceinline=True, default_bits=32)
def clear_outside(values: Any, first: int, stop: int) -> None:
    """A weight of zero would not hide a NaN in the values of keys that no row sees."""
    for row in dynamic_range(warpgroup.warp(), KEYS, 4):
        if not first <= row < stop:
            for column in dynamic_range(warpgroup.lane(), values.shape[1], 32):
                values[row, column] = 0
    fence.proxy_async()
    warpgroup.sync()


@nat.jit(device=True, forceinline=True, default_bits=32)
def log_sum_exp(peak: Any, total: Any, scale: Any) -> Any:
    return (approx.log2(total) - BOOST + peak * scale) * LN_2 if total else -math.inf


@nat.jit(threads=THREADS, target="sm_90a", default_bits=32, lto=False, cache=True)
def decode(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    shares: Any,
    lengths: Any,
    pages: Any,
    sizes: tuple[int, int],
    scale: Any,
    rules: Any,
    functions: nat.Constant,
    head_size: nat.Constant,
    stages: nat.Constant,
) -> None:
    """`q` is (batch, head, query, head size), and `out` has an axis for the parts of the keys before those.

    With one part, `lse` may be an array. With several, `shares` is (2, part, batch, head, query), for their largest
    scores and their sums of weights. `scale` takes a score to base 2, and is positive.

    `k` and `v` are maps of (batch, head, key, head size), or with the table `pages`, of (page, head, key, head size).
    `sizes` are the heads of `q` for each of `k`, and the keys of a page. `rules` are those of `attention_rules.py`.
    """
    (group, page_size), (parts, _, heads, queries) = sizes, out.shape[:4]
    tile = tiles.layout((KEYS, head_size), k.dtype, 128)
    ring = pipeline.ring(stages, tile, tile)
    rest, key_head = divmod(cuda.blockIdx.x, int32(heads) // group)
    rest, row_tile = divmod(rest, (int32(queries) * group + ROWS - 1) // ROWS)
    batch, part = divmod(rest, int32(parts))
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    if lengths is not None:
        rules = rules._replace(columns=int32(min(max(lengths[batch], 0), rules.columns)))
    top = row_tile * ROWS // group
    span = rules.span(batch, 0, top, (row_tile * ROWS + ROWS - 1) // group + 1 - top, KEYS)
    share = (span.count + int32(parts) - 1) // int32(parts)
    first_step, last_step = part * share, min((part + 1) * share, span.count)

    if warpgroup.warp() == 4:
        if warpgroup.elect_in_warp():
            for index in dynamic_range(first_step, last_step):
                key, box = span.step(index, KEYS)[0], k.box[2]
                places = registers.array((KEYS // box, 2), int32)
                for i in static_range(KEYS // box):  # before the wait, which hides their latency
                    page, within = (batch, key + i * box) if pages is None else divmod(key + i * box, page_size)
                    places[i] = page if pages is None else page_of(pages, batch, page), within
                stage = ring.acquire()
                for i in static_range(KEYS // box):
                    origin = places[i, 0], key_head, places[i, 1], 0
                    tma.load(stage.tiles[0].rows(i * box, box), k, origin, stage.full)
                    tma.load(stage.tiles[1].rows(i * box, box), v, origin, stage.full)
        return

    # Rows past the last query lie outside the arrays, so they read zeros and write nothing.
    rows, columns = fragments.row_indices(ROWS, row_tile * ROWS), fragments.column_indices(head_size)
    query = fragments.apply(quotient, rows, group)
    head = key_head * group + rows - query * group
    queried, place = q[batch][head, query, columns], rules.place(batch, head, query)
    scores, acc = wgmma.accumulator(ROWS, KEYS), wgmma.accumulator(ROWS, head_size)
    peak, sums = fragments.full((ROWS, 1), LOWEST), fragments.full((ROWS, 4), 0)
    for index in dynamic_range(first_step, last_step):
        step, (keys, values) = span.step(index, KEYS), ring.wait().tiles
        wgmma.mma(scores, queried, keys.T, accumulate=False)
        wgmma.wait()
        if step[0] < span.first or step[0] + KEYS > span.stop:
            clear_outside(values, span.first - step[0], span.stop - step[0])
        if functions.changes_scores:
            scores.assign(rules.scored(scores, place, step[0], functions)[0])
        elif rules.scale < 0:
            scores.assign(-scores)
        rules.hide(scores, place, span, step, functions)
        before, peak = peak, np.fmax(peak, scores.row_max())
        factor = fragments.apply(approx.exp2, (before - peak) * scale)
        weights = fragments.apply(approx.exp2, (scores - peak) * scale + BOOST)
        sums = sums * factor + weights.row_sum(partial=True)
        acc *= factor
        wgmma.mma(acc, weights.astype(v.dtype), values)
        ring.release_behind(0)
    total = sums.row_sum()
    out[part, batch][head, query, columns] = acc * np.where(total == 0, 0, fragments.apply(approx.reciprocal, total))
    if lse is not None:
        lse[batch][head, query] = fragments.apply(log_sum_exp, peak, total, scale)
    if shares is not None:
        shares[0, part, batch][head, query], shares[1, part, batch][head, query] = peak, total


@nat.jit(threads=COMBINE_THREADS, default_bits=32, cache=True)
def combine(parts: Any, shares: Any, out: Any, lse: Any, scale: Any) -> None:
    """`parts` is what `decode` wrote as `out`. A block takes some columns of one query."""
    rest, piece = divmod(cuda.blockIdx.x, int32((out.shape[3] + COMBINED_COLUMNS - 1) // COMBINED_COLUMNS))
    rest, query = divmod(rest, int32(out.shape[2]))
    batch, head = divmod(rest, int32(out.shape[1]))
    layout, left = fragments.striped_layout(COMBINE_THREADS, 4, across=8), piece * COMBINED_COLUMNS
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    values = fragments.load(parts[:, batch, head, query], (MOST_PARTS, COMBINED_COLUMNS), (0, left), layout=layout)
    peaks = fragments.load(shares[0, :, batch, head, query], (MOST_PARTS, 1), (0,), fill=LOWEST, layout=layout)
    totals = fragments.load(shares[1, :, batch, head, query], (MOST_PARTS, 1), (0,), layout=layout)
    peak = peaks.max()
    weights = totals * fragments.apply(approx.exp2, (peaks - peak) * scale)
    total = weights.sum()
    ((weights * values).sum(axis=0) * (1 / total if total else 0)).store(out[batch, head, query], (left,))
    if lse is not None and piece == 0 and cuda.threadIdx.x == 0:
        lse[batch, head, query] = log_sum_exp(peak, total, scale)
