"""Attention, forward: `softmax(q @ k.T * scale) @ v`, one block of keys at a time.

The kernel is persistent: one block per SM works through tiles of queries. A producer thread keeps three rings full,
and each consumer warpgroup owns 64 rows of the tile. In one step a consumer starts the scores of a block of keys and
the weighted values of the block before, and takes the softmax while the tensor cores serve the others. The steps run
on from one tile into the next, so the tensor cores never drain between them.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, float32
from numba.cuda import types

import numba_archtarget as nat
from numba_archtarget.device import (
    approx,
    fragments,
    griddepcontrol,
    pipeline,
    registers,
    schedules,
    tiles,
    tma,
    warpgroup,
    wgmma,
)
from numba_archtarget.device.loops import dynamic_range

STRIP = 64  # the rows of one consumer
LOWEST = -3.4028234e38  # finite, so that a row whose keys are all masked so far gets weights of 0, not NaN
HEADROOM = 7.9  # weights may grow by 2 ** HEADROOM before a row is rescaled
BOOST = 8  # float16 weights are 2 ** BOOST times larger, so that small ones survive. With HEADROOM they stay finite.
FAR = 4096  # up to here, float32 holds an exponent more precisely than float16 holds a weight
CHUNK = 32  # the steps that one accumulator sums, in a long sequence
LN_2 = math.log(2)


class Config(NamedTuple):
    head_size: int  # 64, 128 or 256. TMA fills smaller heads up with zeros.
    consumers: int
    stages: int
    ping_pong: bool  # the consumers alternate at the tensor cores, so that their softmaxes do not coincide
    long: bool = False  # the keys are summed in chunks
    negate: bool = False  # the scale is negative

    @property
    def rows(self) -> int:
        return STRIP * self.consumers

    @property
    def keys(self) -> int:
        """Those of one step."""
        return 128 if self.head_size <= 128 else 64

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)


class Problem(NamedTuple):
    """The sizes of one launch, each an int32."""

    batches: Any
    heads: Any  # of `q`, in one batch
    group: Any  # heads of `q` for each of `k`
    section: Any  # heads whose tiles run together, so that their keys stay in L2


class Softmax(NamedTuple):
    """The online softmax of a consumer's rows, each field a fragment with one row for each of them.

    A weight is `2 ** (score * scale - shift)`. The shift stays as it is until some score passes the limit, so most
    steps rescale nothing.
    """

    peak: Any  # the largest score when the shift last changed
    shift: Any
    limit: Any
    sums: Any  # of the weights so far, in four parts, which spares each step the shuffles

    def raised(self, scores: Any, highest: Any, scale: float, boost: int) -> Any:
        """The softmax whose weights are `2 ** boost` at the new peak, and the factor that earlier weights now lack.

        A shift beyond FAR would be rounded too coarsely. Such a row has the peak subtracted from its scores instead,
        and no limit, which brings it here in every step.
        """
        peak = np.fmax(highest, self.peak)
        far = abs(peak * scale) > FAR
        if far.any_in_warp():
            scores -= np.where(far, peak, 0)
        shift = np.where(far, 0, peak) * scale - boost
        limit = np.where(far, -math.inf, peak + HEADROOM * approx.reciprocal(scale))
        return Softmax(peak, shift, limit, self.sums), fragments.apply(approx.exp2, (self.peak - peak) * scale)

    def chunk_ended(self, memory: Any, acc: Any, scale: float, is_first: bool, is_last: bool) -> Any:
        """Moves `acc` and the sums into the totals in `memory`, or after the last chunk the totals back.

        The tensor cores drop a product that is under 2 ** -25 of the accumulator, and very many of those add up.
        """
        sums = self.sums
        if not is_first:
            factor = fragments.apply(approx.exp2, (restore(memory, self.peak) - self.peak) * scale)
            sums = sums + restore(memory[2:], sums) * factor
            acc += restore(memory[4:], acc) * factor
        if is_last:
            return self._replace(sums=sums)
        save(memory, self.peak)
        save(memory[2:], sums)
        save(memory[4:], acc)
        acc.assign(0)
        return self._replace(sums=np.zeros_like(sums))


@nat.jit(device=True, forceinline=True)
def save(memory: Any, matrix: Any) -> None:
    for i in nat.static_range(len(matrix.registers)):
        memory[i] = matrix.registers[i]


@nat.jit(device=True, forceinline=True)
def restore(memory: Any, like: Any) -> Any:
    held = registers.array((1, len(like.registers)), float32)
    for i in nat.static_range(held.size):
        held[0, i] = memory[i]
    return fragments.from_registers(held[0], like.shape)


def forward(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    counter: Any,
    problem: Problem,
    scale: Any,
    rules: Any,
    functions: nat.Constant,
    balanced: nat.Constant,
    config: nat.Constant,
) -> None:
    """The maps are (batch, heads, sequence, head size), and `lse` is None or an array of (batch, heads, queries).

    `scale` takes a score to base 2, and is positive. `rules` are those of `attention_rules.py`, and `counter` is that
    of `schedules.queued`.
    """
    (head_size, consumers, stages, ping_pong, long, negate), keys = config, config.keys
    q_tile, kv_tile = (
        tiles.layout((config.rows, head_size), q.dtype, 128),
        tiles.layout((keys, head_size), k.dtype, 128),
    )
    q_ring = pipeline.ring(2 if head_size <= 128 else 1, q_tile, consumers=consumers, sync=False)
    k_ring = pipeline.ring(stages, kv_tile, consumers=consumers, sync=False)
    v_ring = pipeline.ring(stages, kv_tile, consumers=consumers)
    staging = tiles.allocate((consumers, STRIP, min(head_size, 128)), out.dtype, 128)
    work = schedules.Causal(problem.batches, problem.heads, rules.rows, config.rows, problem.section, balanced)
    work = schedules.queued(work, counter, 4 * consumers)
    role = warpgroup.specialize(consumers, producer_registers=24 if consumers == 2 else 32)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()  # only now, or the next kernel could overlap the previous one

    # The first step has no block before it. Its values come from outside `v`, and its result goes outside `out`.
    if role.producer:
        if warpgroup.elect():
            before = 0, 0, -keys, 0
            for tile in work if counter is None else work._replace(draws=True):
                batch, head, top = tile.origin
                q_ring.load((q, (batch, head, top, 0)))
                key_head, span = head // problem.group, rules.span(batch, head, top, config.rows, keys)
                for index in dynamic_range(span.count):
                    origin = batch, key_head, span.step(index, keys)[0], 0
                    k_ring.load((k, origin))
                    v_ring.load((v, before))
                    before = origin
            v_ring.load((v, before))
        return

    order, destination = pipeline.ping_pong(role, ping_pong), (0, 0, rules.rows, 0)
    scores, acc = wgmma.accumulator(STRIP, keys), wgmma.accumulator(STRIP, head_size)
    weights, zero = fragments.full((STRIP, keys), 0, v.dtype), fragments.full((STRIP, 1), 0)
    normalizer, boost = zero, BOOST if v.dtype == types.float16 else 0
    if long:  # the first index is a run-time value, which keeps the array out of the registers
        totals = cuda.local.array((2, 4 + head_size // 2), float32)
    for tile in work:
        batch, head, top = tile.origin
        span, top = rules.span(batch, head, top, config.rows, keys), top + STRIP * role.index
        place = rules.place(batch, head, fragments.row_indices(STRIP, top))
        softmax = Softmax(zero + LOWEST, zero, zero - math.inf, fragments.full((STRIP, 4), 0))
        query = q_ring.wait().tiles[0].rows(STRIP * role.index, STRIP)
        for index in dynamic_range(span.count):
            step, k_tile, remaining = span.step(index, keys), k_ring.wait().tiles[0], span.count - 1 - index
            order.wait()
            wgmma.mma(scores, query, k_tile.T, accumulate=False, negate=negate)
            wgmma.mma(acc, weights, v_ring.wait().tiles[0])  # of the step before
            order.pass_on()
            wgmma.wait(1)
            k_ring.release()
            if q_ring.stages == 1 and remaining == 0:  # the next queries cannot load before this
                q_ring.release()
            if functions.changes_scores:
                scores.assign(rules.scored(scores, place, step[0], functions)[0])
            rules.hide(scores, place, span, step, functions)
            highest, factor = scores.row_max(), zero + 1
            rescales = (highest > softmax.limit).any_in_warp()  # rare after a tile's first step
            if rescales:
                softmax, factor = softmax.raised(scores, highest, scale, boost)
            exact = fragments.apply(approx.exp2, scores * scale - softmax.shift)
            softmax = softmax._replace(sums=softmax.sums * factor + exact.row_sum(partial=True))
            wgmma.wait()
            v_ring.release()
            weights = exact.astype(v.dtype)
            if index == 0:  # `acc` is the whole of the tile before
                tma.store(out, destination, acc * normalizer, via=staging[role.index])
                acc.assign(0)
            else:
                if rescales:
                    acc *= factor
                if long and remaining % CHUNK == 0:
                    softmax = softmax.chunk_ended(totals[tile.wave & 1], acc, scale, index <= CHUNK, remaining == 0)
        if q_ring.stages > 1:
            q_ring.release()
        total = softmax.sums.row_sum()
        normalizer = np.where(total == 0, 0, fragments.apply(approx.reciprocal, total))  # a row may see no key
        if lse is not None:
            level = (fragments.apply(approx.log2, total) - boost + softmax.peak * scale) * LN_2
            fragments.where(total == 0, -math.inf, level).store(lse[batch, head], (top,))
        destination = batch, head, top if top >= 0 else rules.rows, 0  # TMA stores take no negative origin

    wgmma.mma(acc, weights, v_ring.wait().tiles[0])
    wgmma.wait()
    tma.store(out, destination, acc * normalizer, via=staging[role.index])
    tma.wait(read=True)


@functools.cache
def kernel_for(threads: int) -> Any:
    return nat.jit(forward, target="sm_90a", threads=threads, default_bits=32, lto=False, cache=True)
