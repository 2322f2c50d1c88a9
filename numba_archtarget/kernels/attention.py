"""Attention, forward: `softmax(q @ k.T * scale) @ v`, one block of keys at a time.

One block stays on each multiprocessor and works through tiles of queries. A producer thread keeps three rings full,
and each consumer warpgroup owns 64 rows of the tile. In one step a consumer starts the scores of a block of keys and
the weighted values of the block before, and takes the softmax while the tensor cores serve the others. The steps run
on from one tile into the next, so the tensor cores never drain between them.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np
from numba import cuda, int32, uint32

import numba_archtarget as nat
from numba_archtarget.device import approx, fragments, griddepcontrol, pipeline, tiles, tma, warpgroup, wgmma
from numba_archtarget.device.loops import dynamic_range

from . import operands

STRIP = 64  # the rows of one consumer
KEYS = 128  # in one step
MAX_HEAD_SIZE = 128
LOWEST = -3e38  # finite, so that a row whose keys are all masked so far gets weights of 0, not NaN
HEADROOM = 8  # weights may reach 2 ** 8 before a row is rescaled, which float16 still holds


class Config(NamedTuple):
    head_size: int  # 64 or 128. TMA fills smaller heads up with zeros.
    consumers: int
    stages: int
    take_turns: bool  # at the tensor cores, so that the consumers' softmaxes do not coincide

    @property
    def rows(self) -> int:
        return STRIP * self.consumers

    @property
    def threads(self) -> int:
        return 128 * (self.consumers + 1)


class Problem(NamedTuple):
    heads: int  # of `q`, in one batch
    all_heads: int
    group: int  # heads of `q` for each of `k`
    queries: int
    keys: int
    tiles: int  # in one head
    section: int  # heads whose tiles run together, so that their keys stay in L2


@nat.jit(device=True, forceinline=True)
def tile_number(wave: int) -> Any:
    """Waves sweep over the blocks back and forth, so a block's long causal tile is followed by a short one."""
    block = cuda.gridDim.x - 1 - cuda.blockIdx.x if wave & 1 else cuda.blockIdx.x
    return uint32(wave * cuda.gridDim.x + block)


@nat.jit(device=True, forceinline=True)
def locate(wave: int, problem: Any, causal: bool, rows: int) -> Any:
    """The batch, the head and the first row of this block's tile, and the first key of the last block that it sees."""
    section, within = divmod(tile_number(wave), uint32(problem.section * problem.tiles))
    heads_left = uint32(problem.all_heads - section * problem.section)
    rank, head = divmod(within, min(uint32(problem.section), heads_left))
    # The last section goes from long tiles to short ones, the one before it from short to long, and so on.
    if causal and (uint32(heads_left - 1) // uint32(problem.section)) & 1:
        rank = uint32(problem.tiles - 1 - rank)
    batch, head = divmod(uint32(section * problem.section + head), uint32(problem.heads))
    # Tiles are counted from the end: the one that is not full starts before row 0, where a causal tile costs least.
    end = int32(((problem.queries + STRIP - 1) & -STRIP) - rank * rows)
    seen = min(end, int32(problem.keys)) if causal else int32(problem.keys)
    return int32(batch), int32(head), int32(end - rows), int32((seen - 1) & -KEYS)


@nat.jit(device=True, forceinline=True)
def fetch(ring: Any, source: Any, origin: Any) -> None:
    stage = ring.acquire()
    tma.load(stage.tiles[0], source, origin, stage.full)


@nat.jit(device=True, forceinline=True)
def softmax_step(scores: Any, scale: float, peak: Any, sums: Any) -> Any:
    """The weights of one block, each row's new peak and sum, and the factor that its earlier weights now lack.

    `peak` follows the row's highest score only in jumps of more than HEADROOM, so the factor is nearly always 1.
    """
    highest = scores.row_max() * scale
    new_peak = fragments.where(highest > peak + HEADROOM, highest, peak)
    factor = fragments.apply(approx.exp2, peak - new_peak)
    weights = fragments.apply(approx.exp2, scores * scale - new_peak)
    return weights, new_peak, sums * factor + weights.row_sum(partial=True), factor


def forward(
    q: Any, k: Any, v: Any, out: Any, problem: Any, scale: Any, causal: nat.Constant, config: nat.Constant
) -> None:
    """The maps are (batch, heads, sequence, head size). `scale` includes log2(e)."""
    head_size, consumers, stages, take_turns = config
    q_ring = pipeline.ring(2, tiles.layout((config.rows, head_size), q.dtype, 128), consumers=consumers, sync=False)
    k_ring = pipeline.ring(stages, tiles.layout((KEYS, head_size), k.dtype, 128), consumers=consumers, sync=False)
    v_ring = pipeline.ring(stages, tiles.layout((KEYS, head_size), v.dtype, 128), consumers=consumers)
    staging = tiles.allocate((consumers, STRIP, head_size), out.dtype, 128)
    count = uint32(problem.all_heads * problem.tiles)
    waves = int32(count // uint32(cuda.gridDim.x))
    waves = int32(waves + (tile_number(waves) < count))
    me = warpgroup.index()
    griddepcontrol.launch_dependents()
    griddepcontrol.wait()

    # The first step has no block before it. Its values come from outside `v`, and its result goes outside `out`.
    if me == consumers:
        warpgroup.set_registers(24 if consumers == 2 else 32)
        if warpgroup.elect():
            before = int32(0), int32(0), int32(-KEYS), int32(0)
            for wave in dynamic_range(waves):
                batch, head, top, last = locate(wave, problem, causal, config.rows)
                fetch(q_ring, q, (batch, head, top, 0))
                for key in dynamic_range(last, -1, -KEYS):
                    origin = batch, int32(uint32(head) // uint32(problem.group)), key, int32(0)
                    fetch(k_ring, k, origin)
                    fetch(v_ring, v, before)
                    before = origin
            fetch(v_ring, v, before)
    else:
        warpgroup.set_registers(240 if consumers == 2 else 160)
        my_turn, next_turn = 1 + me, 1 + (me + 1) % consumers  # named barriers, each between two consumers
        if take_turns and me == consumers - 1:
            warpgroup.arrive(next_turn, 256)
        scores, total = wgmma.accumulator(STRIP, KEYS), wgmma.accumulator(STRIP, head_size)
        weights, normalizer = fragments.full((STRIP, KEYS), 0, v.dtype), fragments.full((STRIP, 1), 0)
        outside = int32(problem.queries)
        destination = int32(0), int32(0), outside, int32(0)

        for wave in dynamic_range(waves):
            batch, head, top, last = locate(wave, problem, causal, config.rows)
            top = int32(top + STRIP * me)
            seen_by_all = int32(min(top + 1, problem.keys) if causal else problem.keys)
            peak, sums = fragments.full((STRIP, 1), LOWEST), fragments.full((STRIP, 4), 0)
            query = q_ring.wait().tiles[0].rows(STRIP * me, STRIP)
            for key in dynamic_range(last, -1, -KEYS):
                k_tile = k_ring.wait().tiles[0]
                if take_turns:
                    warpgroup.barrier(my_turn, 256)
                wgmma.mma(scores, query, k_tile.T, accumulate=False)
                wgmma.mma(total, weights, v_ring.wait().tiles[0])
                if take_turns:
                    warpgroup.arrive(next_turn, 256)
                wgmma.wait(1)
                k_ring.release()
                if int32(key + KEYS) > seen_by_all:
                    seen = (
                        fragments.minimum(fragments.row_indices(STRIP, top + 1), problem.keys)
                        if causal
                        else problem.keys
                    )
                    scores.assign(scores.mask(seen - key, -math.inf))
                exact, peak, sums, factor = softmax_step(scores, scale, peak, sums)
                wgmma.wait()
                v_ring.release()
                weights = exact.astype(v.dtype)
                if key == last:  # `total` is the whole of the tile before
                    tma.store(out, destination, total * normalizer, via=staging[me])
                    total.assign(0)
                elif (factor < 1).any_in_warp():
                    total *= factor
            q_ring.release()
            normalizer = fragments.apply(approx.reciprocal, sums.row_sum())
            destination = batch, head, top if top >= 0 else outside, int32(0)

        wgmma.mma(total, weights, v_ring.wait().tiles[0])
        wgmma.wait()
        tma.store(out, destination, total * normalizer, via=staging[me])
        tma.wait(read=True)


@functools.cache
def kernel_for(threads: int) -> Any:
    return nat.jit(forward, target="sm_90a", threads=threads, cache=True)


WIDE = Config(head_size=128, consumers=2, stages=2, take_turns=False)
NARROW = Config(head_size=64, consumers=2, stages=4, take_turns=False)
NARROW_TALL = Config(head_size=64, consumers=3, stages=4, take_turns=True)
TALL_SPEEDUP = 1.2  # per row: a third consumer fills the gaps that narrow heads leave in the tensor cores' work


def choose(head_size: int, all_heads: int, queries: int, multiprocessors: int) -> Config:
    """The configuration whose busiest multiprocessor should finish first."""

    def rows_in_turn(config: Config) -> int:
        return config.rows * math.ceil(all_heads * math.ceil(queries / config.rows) / multiprocessors)

    if head_size > NARROW.head_size:
        return WIDE
    return NARROW_TALL if rows_in_turn(NARROW_TALL) < TALL_SPEEDUP * rows_in_turn(NARROW) else NARROW


def causal_section(all_heads: int, bytes_per_head: float, l2_bytes: int) -> int:
    """The heads of a section. Sections take a third of L2 at most, and come in pairs, which balance each other."""
    sections = all_heads * bytes_per_head / (l2_bytes / 3)
    return all_heads if sections <= 1 else math.ceil(all_heads / (2 * math.ceil(sections / 2)))


def as_rows(array: nat.ArrayView, group: int) -> nat.ArrayView | None:
    """The array with the rows of each `group` heads as those of one head, if its strides allow that."""
    (batch, heads, rows, width), (batch_stride, head_stride, row_stride, step) = array.shape, array.strides
    if rows > 1 and head_stride != rows * row_stride:
        return None
    strides = batch_stride, group * head_stride, head_stride // rows, step
    return array.with_layout((batch, heads // group, group * rows, width), strides)


def launch(
    q: nat.ArrayView,
    k: nat.ArrayView,
    v: nat.ArrayView,
    out: nat.ArrayView,
    causal: bool,
    scale: float,
    stream: Any = None,
) -> None:
    """Starts the kernel on arrays that have been checked, none of them empty."""
    group = q.shape[1] // k.shape[1]
    # Without a mask, heads that share their keys can share a tile, which matters when each has few queries.
    if group > 1 and not causal and (long_q := as_rows(q, group)) and (long_out := as_rows(out, group)):
        q, out, group = long_q, long_out, 1
    (batch, heads, queries, q_size), (keys, v_size), device = q.shape, v.shape[2:], nat.current_device()
    all_heads = batch * heads
    config = choose(max(q_size, v_size), all_heads, queries, device.sm_count)
    bytes_per_head = keys * (q_size + v_size) * k.itemsize / group
    section = causal_section(all_heads, bytes_per_head, device.l2_bytes) if causal else 1
    problem = Problem(heads, all_heads, group, queries, keys, math.ceil(queries / config.rows), section)
    heights = config.rows, KEYS, KEYS, STRIP
    maps = [nat.TensorMap(array, (1, 1, rows, 64)) for array, rows in zip((q, k, v, out), heights, strict=True)]
    grid = min(device.sm_count, all_heads * problem.tiles)
    start = kernel_for(config.threads).configure(grid, config.threads, stream, dependent=True)
    start(*maps, problem, np.float32(scale * math.log2(math.e)), causal, config)


def attention(
    q: Any, k: Any, v: Any, causal: bool = False, out: Any = None, *, scale: float | None = None, stream: Any = None
) -> Any:
    """`softmax(q @ k.T * scale) @ v` for each head, as PyTorch's `scaled_dot_product_attention` computes it.

    The arrays are (batch, heads, sequence, head size), all bfloat16 or all float16, with a head size of up to 128.
    `k` and `v` may have a divisor of `q`'s heads. With `causal`, query i sees the keys 0 to i. `scale` is positive,
    and 1 / sqrt(head size) by default. No memory is taken but the result's.
    """
    q_view = operands.view("q", q, operands.HALVES, [4], stream)
    k_view, v_view = (operands.view(name, each, [q_view.dtype], [4], stream) for name, each in (("k", k), ("v", v)))
    _check_shapes(q_view.shape, k_view.shape, v_view.shape)
    if not isinstance(causal, bool | np.bool_):
        raise operands.OperandError(
            f"`causal` is True or False, not a {type(causal).__name__}. No other mask is taken."
        )
    scale = q_view.shape[3] ** -0.5 if scale is None else scale
    if not 1e-30 < scale < 1e30:
        raise operands.OperandError(f"`scale` must be a positive number from 1e-30 to 1e30, not {scale}.")
    inputs, shape = {"q": q_view, "k": k_view, "v": v_view}, (*q_view.shape[:3], v_view.shape[3])
    operands.require_rows(**inputs)
    out, out_view = operands.output(out, shape, q_view.dtype, stream, **inputs)
    operands.require_rows(out=out_view)
    if 0 not in shape:
        operands.require_hopper("attention", **inputs, out=out_view)
        launch(q_view, k_view, v_view, out_view, bool(causal), scale, stream)
    return out


def _check_shapes(q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...]) -> None:
    rules = {
        "all three need the same batch": q[0] == k[0] == v[0],
        "`k` and `v` need the same heads and sequence": k[1:3] == v[1:3],
        "the heads of `q` must be a multiple of those of `k`": k[1] > 0 and q[1] % k[1] == 0,
        "`q` and `k` need the same head size": q[3] == k[3],
        f"a head size is 1 to {MAX_HEAD_SIZE}": 0 < q[3] <= MAX_HEAD_SIZE and 0 < v[3] <= MAX_HEAD_SIZE,
        "a softmax needs at least one key": k[2] > 0 or 0 in q,
    }
    if broken := [rule for rule, holds in rules.items() if not holds]:
        raise operands.OperandError(
            f"The shapes of `q`, `k` and `v` are {q}, {k} and {v}, read as (batch, heads, sequence, head size), "
            f"but {', and '.join(broken)}."
        )
