"""Attention, backward.

A block owns a tile of rows and streams the columns past it. The kernel runs once with the queries as rows, for their
gradient, and once with the keys as rows, for theirs and the values'. No two blocks add to one gradient, so the results
are the same from run to run. Both runs compute the scores, and so take 7 products, where
`wgmma_fused_backward.py` takes 5.
"""

import math
from typing import Any, NamedTuple

from numba import float32

import numba_archtarget as nat
from numba_archtarget.device import (
    approx,
    fragments,
    griddepcontrol,
    pipeline,
    schedules,
    tiles,
    tma,
    warpgroup,
    wgmma,
)
from numba_archtarget.device.loops import dynamic_range

STRIP, ROWS, THREADS = 64, 128, 384  # the rows of a consumer and of a block
LOG2_E = math.log2(math.e)


class Config(NamedTuple):
    head_size: int
    width: int  # the columns of one step
    stages: int
    own_stages: int
    staged_columns: int
    gives_first: bool = True  # the gradient of the rows' queries or keys
    gives_second: bool = False  # that of the rows' values
    late: bool = False  # both products wait for the scores' gradients, which takes fewer registers


class Problem(NamedTuple):
    """The sizes of one launch, each an int32."""

    batches: Any
    heads: Any  # of the gradients, in one batch
    group: Any  # heads of `q` for each of `k`, or with keys as rows, for each of their gradients
    shares: Any  # heads of the keys' gradients for each of `k`, which `add_heads` then adds up
    section: Any  # heads whose tiles run together, so that their columns stay in L2


@nat.jit(target="sm_90a", threads=THREADS, default_bits=32, lto=False, cache=True)
def backward(
    own: tuple[Any, Any],
    other: tuple[Any, Any],
    facts: Any,
    gradients: tuple[Any, Any],
    problem: Problem,
    rules: Any,
    functions: nat.Constant,
    config: nat.Constant,
) -> None:
    """The maps are (batch, heads, sequence, head size): the pair of `q` and `d_out`, and the pair of `k` and `v`.

    `facts` is an array if the rows are queries, and a map if they are keys. `rules` are those of `attention_rules.py`.
    """
    head_size, width, stages, own_stages, staged_columns, gives_first, gives_second, late = config
    by_keys, dtype = functions.rows_are_keys, own[0].dtype
    own_tile, other_tile = tiles.layout((ROWS, head_size), dtype, 128), tiles.layout((width, head_size), dtype, 128)
    own_ring = pipeline.ring(own_stages, own_tile, own_tile, consumers=2, sync=False)
    ring = pipeline.ring(stages, other_tile, other_tile, consumers=2)
    if by_keys:  # beside the ring, in which each would be padded to 1 KiB
        staged_facts = tiles.allocate((stages, 2, width), float32)
    staging = tiles.allocate((2, STRIP, staged_columns), dtype, 128)
    work = schedules.Causal(problem.batches, problem.heads, rules.rows, ROWS, problem.section)
    mirror = ((rules.rows + 63) & -64) - ROWS  # under a causal mask, the first keys have the most work
    members = problem.group if by_keys else 1
    role = warpgroup.specialize(2, producer_registers=24)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()

    if role.producer:
        if warpgroup.elect():
            for tile in work:
                batch, head, top = tile.origin
                top = mirror - top if by_keys else top
                corner = batch, head // problem.shares, top, 0
                own_ring.load((own[0], corner), (own[1], corner))
                for query_head in dynamic_range(head * members, (head + 1) * members):
                    span = rules.span(batch, query_head, top, ROWS, width)
                    for index in dynamic_range(span.count):
                        column = span.step(index, width)[0]
                        origin = batch, query_head if by_keys else head // problem.group, column, 0
                        stage = ring.acquire(ring.nbytes + (staged_facts[0].nbytes if by_keys else 0))
                        tma.load(stage.tiles[0], other[0], origin, stage.full)
                        tma.load(stage.tiles[1], other[1], origin, stage.full)
                        if by_keys:
                            tma.load(staged_facts[stage.index], facts, (batch, query_head, 0, column), stage.full)
        return

    first, second = wgmma.accumulator(STRIP, head_size), wgmma.accumulator(STRIP, head_size)
    for tile in work:
        batch, head, top = tile.origin
        top = mirror - top if by_keys else top
        strip = top + STRIP * role.index
        if not by_keys:
            level = fragments.load(facts[batch, head, 0], (STRIP, 1), (strip,))
            mean = fragments.load(facts[batch, head, 1], (STRIP, 1), (strip,))
        whole = own_ring.wait().tiles
        own_first, own_second = whole[0].rows(STRIP * role.index, STRIP), whole[1].rows(STRIP * role.index, STRIP)
        is_begun = False
        for query_head in dynamic_range(head * members, (head + 1) * members):
            span = rules.span(batch, query_head, top, ROWS, width)
            place = rules.place(batch, query_head, fragments.row_indices(STRIP, strip))
            for index in dynamic_range(span.count):
                step, stage = span.step(index, width), ring.wait()
                other_first, other_second = stage.tiles
                scores, d_weights = wgmma.accumulator(STRIP, width), wgmma.accumulator(STRIP, width)
                wgmma.mma(scores, own_first, other_first.T, accumulate=False)
                wgmma.wait(1)  # the step before, whose operands must leave their registers first
                if gives_first:
                    wgmma.mma(d_weights, own_second, other_second.T, accumulate=False)
                if is_begun:
                    ring.release()
                wgmma.wait(1 if gives_first and not functions.has_slopes else 0)
                if by_keys:
                    level = fragments.load(staged_facts[stage.index][0:1])
                if functions.changes_scores:
                    changed, slopes = rules.scored(scores, place, step[0], functions)
                    if gives_first and functions.has_slopes:  # at once, since no registers are left to keep them in
                        mean = fragments.load(staged_facts[stage.index][1:2]) if by_keys else mean
                        d_weights.assign((d_weights - mean) * slopes)
                    scores.assign(changed * LOG2_E - level)
                else:
                    scores.assign(scores * (rules.scale * LOG2_E) - level)
                rules.hide(scores, place, span, step, functions)
                weights = fragments.apply(approx.exp2, scores)
                if gives_second and not late:
                    wgmma.mma(second, weights.astype(dtype), other_second, accumulate=is_begun)
                if gives_first:
                    wgmma.wait(1 if gives_second and not late else 0)
                    if not functions.has_slopes:
                        mean = fragments.load(staged_facts[stage.index][1:2]) if by_keys else mean
                    d_scores = (weights * (d_weights if functions.has_slopes else d_weights - mean)).astype(dtype)
                    if late:
                        wgmma.mma(second, weights.astype(dtype), other_second, accumulate=is_begun)
                    wgmma.mma(first, d_scores, other_first, accumulate=is_begun)
                is_begun = True
        own_ring.release()
        wgmma.wait()
        ring.release()
        destination = batch, head, strip if strip >= 0 else rules.rows, 0  # TMA stores take no negative origin
        if gives_second:
            tma.store(gradients[1], destination, second, via=staging[role.index])
        if gives_first:
            tma.store(gradients[0], destination, first * rules.scale, via=staging[role.index])
    tma.wait(read=True)
