"""Attention for few queries and many keys, as in decoding. DRAM sets its pace, so it is built to keep loads in flight.

A block takes one head of keys, up to 64 queries that share it, and a part of the keys. `combine` then weighs the
parts. The keys may lie in pages, and what lies beyond a sequence's length may be anything.
"""

import math
from typing import Any

import numpy as np
from numba import cuda, float32, int32, uint32

import numba_archtarget as nat
from numba_archtarget import static_range
from numba_archtarget.device import (
    approx,
    fence,
    fragments,
    griddepcontrol,
    memory,
    pipeline,
    registers,
    tiles,
    tma,
    warpgroup,
    wgmma,
)
from numba_archtarget.device.loops import dynamic_range

ROWS, KEYS, THREADS = 64, 64, 160
MOST_PARTS, COMBINED_COLUMNS, IN_FLIGHT = 128, 128, 33  # of `combine`, which has one warp
READ_ONCE = "evict_first"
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
def steps_of(rules: Any, batch: int, row_tile: int, group: int, part: int, parts: int) -> tuple[Any, int, int]:
    """The span of a tile's rows, and where one part of its steps starts and stops."""
    top = row_tile * ROWS // group
    span = rules.span(batch, 0, top, (row_tile * ROWS + ROWS - 1) // group + 1 - top, KEYS)
    share = (span.count + parts - 1) // parts
    return span, part * share, min((part + 1) * share, span.count)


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
    partial: Any,
    lengths: Any,
    pages: Any,
    sizes: tuple[int, int, int, int],
    scale: Any,
    rules: Any,
    functions: nat.Constant,
    head_size: nat.Constant,
    stages: nat.Constant,
) -> None:
    """`q` and `out` are (batch, head, query, head size), and `lse` is None or has the first three of those axes.

    With several parts, `partial` gets the results in their place: see `combine`. `scale` takes a score to base 2.

    `k` and `v` are maps of (batch, head, key, head size), or with the table `pages`, of (page, head, key, head size).
    `sizes` are the heads of `q` for each of `k`, the keys of a page, the parts, and the blocks that run at once.
    `rules` are those of `attention_rules.py`.
    """
    (group, page_size, parts, first_wave), heads, queries = sizes, int32(q.shape[1]), int32(q.shape[2])
    tile = tiles.layout((KEYS, head_size), k.dtype, 128)
    # In shared memory, since CUDA 13.0's ptxas may overwrite an MMA's operand that stays in registers across a loop.
    own = tiles.allocate((ROWS, head_size), k.dtype, 128, fences=False)
    ring = pipeline.ring(stages, tile, tile)
    rest, key_head = divmod(cuda.blockIdx.x, heads // group)
    rest, row_tile = divmod(rest, (queries * group + ROWS - 1) // ROWS)
    batch, part = divmod(rest, parts)
    if warpgroup.warp() == 4 and warpgroup.elect_in_warp():
        tma.prefetch_map(k)
        tma.prefetch_map(v)
        if lengths is None and cuda.blockIdx.x < first_wave:  # DRAM would be idle while the previous kernel ends
            span, first_step, _ = steps_of(rules, batch, row_tile, group, part, parts)
            for left in static_range(0, head_size, 64):
                origin = batch, key_head, span.step(first_step, KEYS)[0], left
                tma.prefetch(k, origin, READ_ONCE)
                tma.prefetch(v, origin, READ_ONCE)
    if warpgroup.warp() < 4:
        own.fill(0, "warpgroup")
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    if lengths is not None:
        rules = rules._replace(columns=int32(min(max(lengths[batch], 0), rules.columns)))
    span, first_step, last_step = steps_of(rules, batch, row_tile, group, part, parts)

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
                    tma.load(stage.tiles[0].rows(i * box, box), k, origin, stage.full, cache=READ_ONCE)
                    tma.load(stage.tiles[1].rows(i * box, box), v, origin, stage.full, cache=READ_ONCE)
        return

    # A row of the tile is one query of one head. Only the first few exist, and each warp copies some of those.
    first_row, by_warp = row_tile * ROWS, fragments.striped_layout(32, head_size // 32)
    for row in dynamic_range(warpgroup.warp(), min(queries * group - first_row, ROWS), 4):
        source = q[batch, key_head * group + (first_row + row) % group, (first_row + row) // group]
        own[row : row + 1] = fragments.load(source, (1, head_size), (0,), layout=by_warp)
    fence.proxy_async()
    warpgroup.sync()
    rows = fragments.row_indices(ROWS, first_row)
    query = fragments.apply(quotient, rows, group)
    head = key_head * group + rows - query * group
    place = rules.place(batch, head, query)
    scores, acc = wgmma.accumulator(ROWS, KEYS), wgmma.accumulator(ROWS, head_size)
    peak, sums = fragments.full((ROWS, 1), LOWEST), fragments.full((ROWS, 4), 0)
    for index in dynamic_range(first_step, last_step):
        step, (keys, values) = span.step(index, KEYS), ring.wait().tiles
        wgmma.mma(scores, own, keys.T, accumulate=False)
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
    if partial is not None:
        acc.store(partial[batch, key_head, :, part], (first_row, 0))
        peak.store(partial[batch, key_head, :, part], (first_row, head_size))
        total.store(partial[batch, key_head, :, part], (first_row, head_size + 1))
        return
    if lse is not None:
        lse[batch][head, query] = fragments.apply(log_sum_exp, peak, total, scale)
    warpgroup.sync()
    own[:] = acc * np.where(total == 0, 0, fragments.apply(approx.reciprocal, total))
    warpgroup.sync()
    for row in dynamic_range(warpgroup.warp(), min(queries * group - first_row, ROWS), 4):
        target = out[batch, key_head * group + (first_row + row) % group, (first_row + row) // group]
        fragments.load(own[row : row + 1], layout=by_warp).store(target, (0,))


@nat.jit(threads=32, default_bits=32, cache=True)
def combine(partial: Any, out: Any, lse: Any, scale: Any) -> None:
    """`partial` is (batch, key head, row, part, head size + 4), and ends with the peak and the sum of weights.

    A block takes some columns of one row.
    """
    _, key_heads, rows, parts, width = partial.shape
    head_size, group, lane = int32(width) - 4, int32(out.shape[1]) // int32(key_heads), warpgroup.lane()
    rest, piece = divmod(cuda.blockIdx.x, (head_size + COMBINED_COLUMNS - 1) // COMBINED_COLUMNS)
    rest, row = divmod(rest, int32(rows))
    batch, key_head = divmod(rest, int32(key_heads))
    mine, head, query, last = (
        partial[batch, key_head, row],
        key_head * group + row % group,
        row // group,
        int32(parts) - 1,
    )
    factors, layout = cuda.shared.array(MOST_PARTS, float32), fragments.striped_layout(32, 1)
    sums, loaded = registers.array((1, 4), float32), registers.array((IN_FLIGHT, 4), float32)
    griddepcontrol.launch_dependents()  # the next kernel may overlap `decode`, which writes only `partial`
    griddepcontrol.wait()
    peaks = fragments.load(mine[:, head_size], (MOST_PARTS,), (0,), fill=LOWEST, layout=layout)
    totals = fragments.load(mine[:, head_size + 1], (MOST_PARTS,), (0,), layout=layout)
    column = min(piece * COMBINED_COLUMNS + 4 * lane, head_size - 4)
    for i in static_range(IN_FLIGHT):  # before the peaks are waited for
        loaded[i] = memory.load(mine, (min(i, last), column))
    peak = peaks.max()
    weights = fragments.apply(approx.exp2, (peaks - peak) * scale)
    total = (weights * totals).sum()
    (weights * (1 / total if total else 0)).store(factors, (0,))
    cuda.syncwarp()
    for first in dynamic_range(0, last + 1, IN_FLIGHT):
        if first > 0:
            for i in static_range(IN_FLIGHT):
                loaded[i] = memory.load(mine, (min(first + i, last), column))
        for i in static_range(IN_FLIGHT):
            if first + i <= last:
                for j in static_range(4):
                    sums[0, j] += factors[first + i] * loaded[i, j]
    result = fragments.from_registers(sums[0], (COMBINED_COLUMNS,), layout=fragments.striped_layout(32, 4))
    result.store(out[batch, head, query], (piece * COMBINED_COLUMNS,))
    if lse is not None and piece == 0 and lane == 0:
        lse[batch, head, query] = log_sum_exp(peak, total, scale)
