"""Attention, backward, in one run of 5 products. It is for heads of 128.

A block owns a tile of keys, with their gradient and the values' in registers, and streams the queries past it. Its
two consumers take turns at a step's part of the queries' gradient, one step late, so that neither waits for the other.
Two spare warps add those parts up in memory. A flag for each tile of queries can keep them in the order of the keys,
so that the sums are the same from run to run. A block then waits only for tiles that were drawn before its own.
"""

import math
from typing import Any

from numba import cuda, float32, int32, uint32, uint64, void

import numba_archtarget as nat
from numba_archtarget import static_range
from numba_archtarget.device import (
    approx,
    fence,
    fragments,
    griddepcontrol,
    memory,
    pipeline,
    schedules,
    tiles,
    tma,
    warpgroup,
    wgmma,
)
from numba_archtarget.device.loops import dynamic_range

STRIP, ROWS, THREADS = 64, 128, 384  # the keys of a consumer and of a block
HEAD_SIZE, WIDTH, STAGES = 128, 64, 3
SUMS = WIDTH * HEAD_SIZE  # of a tile of queries. They lie in runs of 4 registers of each thread in turn.
FILLED, EMPTIED, MEETING = 3, 5, 128 + 32  # two pairs of named barriers, each for a consumer and an adding warp
LOG2_E = math.log2(math.e)

acquire = nat.asm("ld.acquire.gpu.s32 %0, [%1];", int32(uint64))
raise_to = nat.asm("red.release.gpu.max.s32 [%0], %1;", void(uint64, int32))


@nat.jit(device=True, forceinline=True, default_bits=32)
def previous_tile(previous: Any, above: Any, batch: int, head: int, top: int, column: int) -> Any:
    """The tile of keys that adds to these queries before the one at `top`, as `make_lists` numbers it."""
    if previous is None:
        return top // ROWS if 0 <= above.last - column < above.count * WIDTH else 0
    return previous[min(batch, previous.shape[0] - 1), min(head, previous.shape[1] - 1), top // ROWS, column // WIDTH]


@nat.jit(device=True, forceinline=True, default_bits=32)
def add_part(sums: Any, flags: Any, at: int, staged: Any, previous: int, own: int, parity: int) -> None:
    """An adding warp sends off one part. The first of an ordered sum is stored, so the sums need no clearing."""
    ordered, is_sender = flags is not None, warpgroup.lane() == 0 and previous >= 0
    if ordered and is_sender and previous > 0:
        while acquire(memory.address(flags, at)) < previous:
            pass
        fence.proxy_async("global")
    cuda.syncwarp()
    warpgroup.barrier(FILLED + parity, MEETING)
    if is_sender:
        if ordered and previous == 0:
            tma.store_bulk(sums[at], staged)
        else:
            tma.reduce_bulk(sums[at], staged)
        tma.wait(read=True)
    cuda.syncwarp()
    warpgroup.arrive(EMPTIED + 1 - parity, MEETING)
    if ordered and is_sender:
        tma.wait()
        fence.proxy_async("global")
        raise_to(memory.address(flags, at), own)
    cuda.syncwarp()


@nat.jit(device=True, forceinline=True, default_bits=32)
def queries_part(exchange: Any, keys: Any, staged: Any, order: Any, parity: int) -> None:
    """Ends a consumer's turn. It multiplies the scores' gradients of both consumers by the keys."""
    part = wgmma.accumulator(WIDTH, HEAD_SIZE)
    wgmma.mma(part, exchange[0].columns(WIDTH * parity, WIDTH).T, keys.rows(0, STRIP), accumulate=False, commit=False)
    wgmma.mma(part, exchange[1].columns(WIDTH * parity, WIDTH).T, keys.rows(STRIP, STRIP))
    wgmma.wait()
    order.pass_on()
    warpgroup.barrier(EMPTIED + parity, MEETING)
    held = part.registers
    for i in static_range(0, len(held), 4):
        memory.store(staged, 128 * i + 4 * warpgroup.thread(), (held[i], held[i + 1], held[i + 2], held[i + 3]))
    fence.proxy_async()
    warpgroup.arrive(FILLED + parity, MEETING)


@nat.jit(target="sm_90a", threads=THREADS, default_bits=32, lto=False, cache=True)
def backward(
    own: tuple[Any, Any],
    other: tuple[Any, Any],
    facts: Any,
    gradients: tuple[Any, Any],
    sums: Any,
    flags: Any,
    counter: Any,
    previous: Any,
    problem: Any,
    rules: Any,
    functions: nat.Constant,
) -> None:
    """The maps are those of `wgmma_attention_backward.py` with the keys as rows.

    `sums` has a row for each tile of queries, and `flags` has a 0 for each. With None for the flags, the sums must be
    0, and are made in any order. `counter` is that of `schedules.queued`. `previous` is None, or that of `make_lists`.
    """
    dtype = own[0].dtype
    own_tile, other_tile = tiles.layout((ROWS, HEAD_SIZE), dtype, 128), tiles.layout((WIDTH, HEAD_SIZE), dtype, 128)
    own_ring = pipeline.ring(1, own_tile, own_tile, consumers=2, sync=False)
    ring = pipeline.ring(STAGES, other_tile, other_tile, consumers=2, sync=False)
    # Each consumer's gradients of the scores, of even steps beside odd ones. At a tile's end it stages the results.
    exchange = tiles.allocate((2, STRIP, 2 * WIDTH), dtype, 128, fences=False)
    staged_sums = tiles.allocate((SUMS,), float32, fences=False)
    staged_facts = tiles.allocate((STAGES, 2, WIDTH), float32)  # beside the ring, in which each would take 1 KiB
    in_order = schedules.Causal(problem.batches, problem.heads, rules.rows, ROWS, problem.section, False)
    work = schedules.queued(in_order, counter, 2 * 4 + 2)  # for the consumers and the adding warps
    mirror = ((rules.rows + 63) & -64) - ROWS  # so that the first keys come first
    role = warpgroup.specialize(2, producer_registers=24)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()

    if role.producer:
        warp = warpgroup.warp() % 4
        if warp == 2 and warpgroup.elect_in_warp():
            for tile in work._replace(draws=True):
                batch, head, top = tile.origin
                top, key_head = mirror - top, head // problem.shares
                for left in static_range(0, HEAD_SIZE, 64):
                    tma.prefetch(own[0], (batch, key_head, top, left))
                    tma.prefetch(own[1], (batch, key_head, top, left))
                for query_head in dynamic_range(head * problem.group, (head + 1) * problem.group):
                    span = rules.span(batch, query_head, top, ROWS, WIDTH)
                    for index in dynamic_range(span.count):
                        column, stage = span.step(index, WIDTH)[0], ring.acquire(ring.nbytes + staged_facts[0].nbytes)
                        tma.load(stage.tiles[0], other[0], (batch, query_head, column, 0), stage.full)
                        tma.load(stage.tiles[1], other[1], (batch, query_head, column, 0), stage.full)
                        tma.load(staged_facts[stage.index], facts, (batch, query_head, 0, column), stage.full)
                        if index == 0 and query_head == head * problem.group:  # their room is the last to be free
                            own_ring.load((own[0], (batch, key_head, top, 0)), (own[1], (batch, key_head, top, 0)))
        elif warp < 2:
            parity = 0
            if warp == 1:
                warpgroup.arrive(EMPTIED, MEETING)
            for tile in work:
                batch, head, top = tile.origin
                top = mirror - top
                above = rules.span(batch, 0, max(top - ROWS, 0), ROWS, WIDTH)
                for query_head in dynamic_range(head * problem.group, (head + 1) * problem.group):
                    span = rules.span(batch, query_head, top, ROWS, WIDTH)
                    heads_before = batch * problem.heads * problem.group + query_head
                    for index in dynamic_range(parity ^ warp, span.count, 2):
                        column = span.step(index, WIDTH)[0]
                        before = 0 if flags is None else previous_tile(previous, above, batch, query_head, top, column)
                        at = uint32(heads_before * ((rules.columns + WIDTH - 1) // WIDTH) + column // WIDTH)
                        add_part(sums, flags, at, staged_sums, before, top // ROWS + 1, warp)
                    parity ^= span.count & 1
        return

    d_keys, d_values = wgmma.accumulator(STRIP, HEAD_SIZE), wgmma.accumulator(STRIP, HEAD_SIZE)
    order, parity, mine = pipeline.ping_pong(role), 0, exchange[role.index]
    for tile in work:
        batch, head, top = tile.origin
        top = mirror - top
        strip = top + STRIP * role.index
        keys, values = own_ring.wait().tiles
        is_begun = False
        for query_head in dynamic_range(head * problem.group, (head + 1) * problem.group):
            span = rules.span(batch, query_head, top, ROWS, WIDTH)
            place = rules.place(batch, query_head, fragments.row_indices(STRIP, strip))
            for index in dynamic_range(span.count):
                step, stage = span.step(index, WIDTH), ring.wait()
                queries, d_out = stage.tiles
                scores, d_weights = wgmma.accumulator(STRIP, WIDTH), wgmma.accumulator(STRIP, WIDTH)
                wgmma.mma(scores, keys.rows(STRIP * role.index, STRIP), queries.T, accumulate=False)
                wgmma.wait(1)  # the step before, whose operands must leave their registers first
                wgmma.mma(d_weights, values.rows(STRIP * role.index, STRIP), d_out.T, accumulate=False)
                if is_begun:
                    ring.release()
                level = fragments.load(staged_facts[stage.index][0:1])
                wgmma.wait(0 if functions.has_slopes else 1)
                if functions.changes_scores:
                    changed, slopes = rules.scored(scores, place, step[0], functions)
                    if functions.has_slopes:  # at once, since no registers are left to keep them in
                        d_weights.assign((d_weights - fragments.load(staged_facts[stage.index][1:2])) * slopes)
                    scores.assign(changed * LOG2_E - level)
                else:
                    scores.assign(scores * (rules.scale * LOG2_E) - level)
                rules.hide(scores, place, span, step, functions)
                weights = fragments.apply(approx.exp2, scores)
                wgmma.mma(d_values, weights.astype(dtype), d_out, accumulate=is_begun)
                wgmma.wait(1)
                if functions.has_slopes:
                    d_scores = (weights * d_weights).astype(dtype)
                else:
                    d_scores = (weights * (d_weights - fragments.load(staged_facts[stage.index][1:2]))).astype(dtype)
                wgmma.mma(d_keys, d_scores, queries, accumulate=is_begun)
                if parity == role.index:
                    order.wait()
                d_scores.store(mine.columns(WIDTH * parity, WIDTH))
                fence.proxy_async()
                wgmma.wait(1)  # frees the weights' registers, which ptxas does not see inside the branch
                if parity == role.index:
                    if is_begun:
                        queries_part(exchange, keys, staged_sums, order, 1 - parity)
                    else:
                        order.pass_on()
                parity, is_begun = 1 - parity, True
        wgmma.wait()
        ring.release()
        if parity == role.index:
            order.wait()
            queries_part(exchange, keys, staged_sums, order, 1 - parity)
            own_ring.release()
        else:
            own_ring.release()
            order.wait()
            order.pass_on()
        tma.store(gradients[1], (batch, head, strip, 0), d_values, via=mine)
        tma.store(gradients[0], (batch, head, strip, 0), d_keys * rules.scale, via=mine)
        tma.wait(read=True)
        warpgroup.sync()
