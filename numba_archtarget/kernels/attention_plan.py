"""Chooses a configuration of the kernel in `wgmma_attention.py`, and launches it."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import numba_archtarget as nat

from . import mask_plan
from .attention_arguments import Call
from .planning import at
from .wgmma_attention import STRIP, Config, Problem, kernel_for

# It takes the addresses of q, k, v and out, the log-sum-exp or None, an array whose library allocates, and the stream.
Launch = Callable[[Sequence[int], nat.ArrayView | None, Any, Any], None]
# Up to this many keys, what the tensor cores drop from one sum is at most about the result's last place.
LONG = {"float16": 1 << 14, "bfloat16": 1 << 17}
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-149, float(np.finfo(np.float32).max)


WIDEST = Config(head_size=256, consumers=2, stages=2, ping_pong=False)
WIDE = Config(head_size=128, consumers=2, stages=2, ping_pong=False)
NARROW = Config(head_size=64, consumers=2, stages=4, ping_pong=False)
NARROW_TALL = Config(head_size=64, consumers=3, stages=4, ping_pong=True)
_MANY_WAVES = 256
TALL_SPEEDUP = 1.2  # per row: a third consumer fills the gaps that narrow heads leave in the tensor cores' work


def choose(head_size: int, all_heads: int, queries: int, sm_count: int) -> Config:
    """The configuration whose busiest SM should finish first."""

    def rows_per_sm(config: Config) -> int:
        return config.rows * math.ceil(all_heads * math.ceil(queries / config.rows) / sm_count)

    if head_size > NARROW.head_size:
        return WIDE if head_size <= WIDE.head_size else WIDEST
    return NARROW_TALL if rows_per_sm(NARROW_TALL) < TALL_SPEEDUP * rows_per_sm(NARROW) else NARROW


def causal_section(all_heads: int, bytes_per_head: float, l2_bytes: int) -> int:
    """The heads of a section. Sections take a third of L2 at most, and come in pairs, which balance each other."""
    sections = all_heads * bytes_per_head / (l2_bytes / 3)
    return all_heads if sections <= 1 else math.ceil(all_heads / (2 * math.ceil(sections / 2)))


def section_for(call: Call, all_heads: int, tiles: int, bytes_per_head: float, device: Any) -> int:
    """The heads of a section of `schedules.Causal`, where each head has this many `tiles`."""
    if not call.is_banded:
        return 1
    return _best_balanced(causal_section(all_heads, bytes_per_head, device.l2_bytes), all_heads, tiles, device.sm_count)


@functools.lru_cache(maxsize=256)
def _best_balanced(fitting: int, all_heads: int, tiles: int, blocks: int) -> int:
    """Sections of about one wave would give some blocks all the long tiles, so a few sizes are tried."""
    if all_heads * tiles > _MANY_WAVES * blocks:
        waves = fitting * tiles / blocks
        return fitting * (2 if 0.8 < waves < 1.2 else 1)
    sizes = dict.fromkeys(min(math.ceil(fitting * factor), all_heads) for factor in (1, 0.5, 1.5, 2, 3))
    return min(sizes, key=lambda size: busiest(size, all_heads, tiles, blocks) * (1 + 0.01 * abs(size / fitting - 1)))


def busiest(section: int, all_heads: int, tiles: int, blocks: int) -> float:
    """The most steps that a block takes under a causal mask, in the order of `schedules.Causal`."""
    number = np.arange(all_heads * tiles)
    which, within = np.divmod(number, section * tiles)
    heads_left = all_heads - which * section
    rank = within // np.minimum(section, heads_left)
    steps = np.where((heads_left - 1) // section % 2, rank + 1, tiles - rank) + 1  # a tile's end takes about one
    wave, place = np.divmod(number, blocks)
    return np.bincount(np.where(wave % 2, blocks - 1 - place, place), steps).max()


def as_rows(array: nat.ArrayView, group: int) -> nat.ArrayView | None:
    """The array with the rows of each `group` heads as those of one head, if its strides allow that."""
    (batch, heads, rows, width), (batch_stride, head_stride, row_stride, step) = array.shape, array.strides
    if rows > 1 and head_stride != rows * row_stride:
        return None
    strides = batch_stride, group * head_stride, head_stride // rows, step
    return array.with_layout((batch, heads // group, group * rows, width), strides)


def exponent_scale(call: Call) -> np.float32:
    """The kernel's scale. It is never 0 or infinite, which would turn a masked score or the peak into NaN."""
    scale = 1 if call.functions.changes_scores else float(call.rules.scale)
    return np.float32(min(max(abs(scale) * math.log2(math.e), _LEAST_SCALE), _GREATEST_SCALE))


def plan(call: Call, out: nat.ArrayView, has_lse: bool) -> Launch:
    """The arrays have been checked, and none of them is empty. With a `mask_mod`, the plan is good for one launch."""
    q, k, v = call[:3]
    group, is_plain = q.shape[1] // k.shape[1], call.functions.score_mod is None and call.functions.mask_mod is None
    # Where all queries are alike, heads that share their keys can share a tile, which matters when each has few.
    may_share = group > 1 and is_plain and not call.is_banded and not has_lse
    if may_share and (long_q := as_rows(q, group)) and (long_out := as_rows(out, group)):
        q, out, group = long_q, long_out, 1
        call = call._replace(q=q, rules=call.rules._replace(rows=np.int32(q.shape[2])))
    (batch, heads, queries, q_size), (keys, v_size), device = q.shape, v.shape[2:], nat.current_device()
    all_heads, changes_scores = batch * heads, call.functions.changes_scores
    config = choose(call.head_size, all_heads, queries, device.sm_count)
    if config == NARROW_TALL and (changes_scores or not is_plain or call.functions.hides_earlier):
        config = NARROW  # three consumers have too few registers for more than the plain softmax
    if config == WIDE and call.functions.score_mod is not None:
        config = config._replace(ping_pong=True)  # the softmax then takes about as long as the MMAs
    config = config._replace(long=keys > LONG[q.dtype], negate=bool(call.rules.scale < 0 and not changes_scores))
    rules, functions, _, counter = mask_plan.for_tiles(call, config.rows, config.keys, counter=True)
    bytes_per_head = keys * (q_size + v_size) * k.itemsize / group
    section = section_for(call, all_heads, -(-queries // config.rows), bytes_per_head, device)
    problem = Problem(*map(np.int32, (batch, heads, group, section)))
    heights = config.rows, config.keys, config.keys, STRIP
    arrays = q, k, v, out
    maps = [nat.TensorMap(at(x, 0), (1, 1, n, 64), padded=x is out) for x, n in zip(arrays, heights, strict=True)]
    grid = min(device.sm_count, all_heads * math.ceil(queries / config.rows))
    kernel, rest = (
        kernel_for(config.threads),
        (counter, problem, exponent_scale(call), rules, functions, bool(call.is_banded and not counter), config),
    )

    def launch(addresses: Sequence[int], lse: nat.ArrayView | None, like: Any, stream: Any) -> None:
        kernel.configure(grid, config.threads, stream, dependent=True)(
            *map(nat.TensorMap.at, maps, addresses), lse, *rest
        )

    return launch
