"""Attention, backward.

A block owns a tile of rows and streams the columns past it. The kernel runs once with the queries as rows, for their
gradient, and once with the keys as rows, for theirs and the values'. No two blocks add to one gradient, so the results
are the same from run to run. Both runs compute the scores, and so take 7 products. With `adds_queries`, the second run
does all in 5, and adds to the queries' gradient in no fixed order.
"""

import math
from typing import Any, NamedTuple

from numba import float32, int32

import numba_archtarget as nat
from numba_archtarget.device import (
    approx,
    fence,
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
FACT_ROWS, FACT_THREADS = 32, 256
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
    adds_queries: bool = False  # with keys as rows, the queries' gradient is also added up in memory, in no fixed order


class Problem(NamedTuple):
    """The sizes of one launch, each an int32."""

    batches: Any
    heads: Any  # of the rows, in one batch
    group: Any  # heads of `q` for each of `k`
    section: Any  # heads whose tiles run together, so that their columns stay in L2


@nat.jit(threads=FACT_THREADS, default_bits=32, cache=True)
def row_facts(out: Any, d_out: Any, lse: Any, d_lse: Any, facts: Any, sums: Any, head_size: nat.Constant) -> None:
    """`facts` is (batch, head, 2, query). It gets the log-sum-exp to base 2, and the mean gradient of the weights.

    `sums` is None, or an array for the queries' gradient, which is cleared.
    """
    index, top, _ = schedules.Banded(out.shape[2], 1, (FACT_ROWS, 1), band=1).origin
    (batch, head), layout = divmod(index, int32(out.shape[1])), fragments.striped_layout(FACT_THREADS, 8, across=8)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    x = fragments.load(out[batch, head], (FACT_ROWS, head_size), (top, 0), layout=layout)
    y = fragments.load(d_out[batch, head], (FACT_ROWS, head_size), (top, 0), layout=layout)
    mean = (x * y).sum(axis=1, keepdims=True)
    if d_lse is not None:
        mean = mean - fragments.load(d_lse[batch, head], (FACT_ROWS, 1), (top,), layout=layout)
    level = fragments.load(lse[batch, head], (FACT_ROWS, 1), (top,), layout=layout)
    fragments.where(level == -math.inf, math.inf, level * LOG2_E).store(
        facts[batch, head, 0], (top,)
    )  # no key, no weights
    mean.store(facts[batch, head, 1], (top,))
    if sums is not None:
        fragments.full((FACT_ROWS, head_size), 0, layout=layout).store(sums[batch, head], (top, 0))


@nat.jit(threads=FACT_THREADS, default_bits=32, cache=True)
def round_sums(sums: Any, d_q: Any, scale: Any, head_size: nat.Constant) -> None:
    index, top, _ = schedules.Banded(d_q.shape[2], 1, (FACT_ROWS, 1), band=1).origin
    (batch, head), layout = divmod(index, int32(d_q.shape[1])), fragments.striped_layout(FACT_THREADS, 8, across=8)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    total = fragments.load(sums[batch, head], (FACT_ROWS, head_size), (top, 0), layout=layout)
    (total * scale).store(d_q[batch, head], (top, 0))


def backward(
    own: tuple[Any, Any],
    other: tuple[Any, Any],
    facts: Any,
    gradients: tuple[Any, Any],
    sums: Any,
    problem: Problem,
    rules: Any,
    functions: nat.Constant,
    config: nat.Constant,
) -> None:
    """The maps are (batch, heads, sequence, head size): the pair of `q` and `d_out`, and the pair of `k` and `v`.

    `facts` is an array if the rows are queries, and a map if they are keys. `rules` are those of `attention_rules.py`.
    """
    head_size, width, stages, own_stages, staged_columns, gives_first, gives_second, late, adds_queries = config
    by_keys, dtype = functions.rows_are_keys, own[0].dtype
    own_tile, other_tile = tiles.layout((ROWS, head_size), dtype, 128), tiles.layout((width, head_size), dtype, 128)
    own_ring = pipeline.ring(own_stages, own_tile, own_tile, consumers=2, sync=False)
    ring = pipeline.ring(stages, other_tile, other_tile, consumers=2)
    if by_keys:  # beside the ring, in which each would be padded to 1 KiB
        staged_facts = tiles.allocate((stages, 2, width), float32)
    staging = tiles.allocate((2, STRIP, staged_columns), dtype, 128)
    if adds_queries:
        # With the swizzle of the ring's tiles, each of their MMAs would get a proxy fence.
        exchange = tiles.allocate((2, ROWS, width), dtype, 64, fences=False)
        staged_sums = staging.reinterpret(tiles.layout((width, head_size), float32, 128))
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
                own_ring.load((own[0], (batch, head, top, 0)), (own[1], (batch, head, top, 0)))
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
    turn = 0  # the consumer that computes the next step's gradient of the queries, while the other goes on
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
                if adds_queries:
                    d_scores.store(exchange[turn].rows(STRIP * role.index, STRIP))
                    fence.proxy_async()
                    wgmma.wait(1)  # frees the weights' registers, which ptxas does not see inside the branch
                    tma.wait(read=True)  # so the barrier also says that the staging tiles are free
                    if turn == role.index:
                        warpgroup.barrier(1 + turn, 256)
                        d_queries = wgmma.accumulator(width, head_size)
                        wgmma.mma(d_queries, exchange[turn].T, whole[0], accumulate=False)
                        wgmma.wait()
                        d_queries.store(staged_sums)
                        fence.proxy_async()
                        warpgroup.sync()
                        if warpgroup.elect():
                            tma.reduce(sums, (batch, query_head, step[0], 0), staged_sums)
                    else:
                        warpgroup.arrive(1 + turn, 256)
                    turn = 1 - turn
                is_begun = True
        own_ring.release()
        wgmma.wait()
        ring.release()
        if adds_queries:
            tma.wait(read=True)
            warpgroup.barrier(3, 256)
        destination = batch, head, strip if strip >= 0 else rules.rows, 0  # TMA stores take no negative origin
        if gives_second:
            tma.store(gradients[1], destination, second, via=staging[role.index])
        if gives_first:
            tma.store(gradients[0], destination, first * rules.scale, via=staging[role.index])
    tma.wait(read=True)


kernel = nat.jit(backward, target="sm_90a", threads=THREADS, default_bits=32, lto=False, cache=True)
