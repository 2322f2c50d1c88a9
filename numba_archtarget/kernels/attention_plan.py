"""Chooses a configuration of the kernel in `wgmma_attention.py`, and launches it."""

import math

import numpy as np

import numba_archtarget as nat

from . import mask_plan
from .attention_arguments import Call
from .wgmma_attention import STRIP, Config, Problem, kernel_for

# Up to this many keys, what the tensor cores drop from one sum is at most about the result's last place.
LONG = {"float16": 1 << 14, "bfloat16": 1 << 17}
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-149, float(np.finfo(np.float32).max)


WIDEST = Config(head_size=256, consumers=2, stages=2, ping_pong=False)
WIDE = Config(head_size=128, consumers=2, stages=2, ping_pong=False)
NARROW = Config(head_size=64, consumers=2, stages=4, ping_pong=False)
NARROW_TALL = Config(head_size=64, consumers=3, stages=4, ping_pong=True)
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


def launch(call: Call, out: nat.ArrayView, lse: nat.ArrayView | None) -> None:
    """Starts the kernel on arrays that have been checked, none of them empty."""
    q, k, v = call[:3]
    group, is_plain = q.shape[1] // k.shape[1], call.functions.score_mod is None and call.functions.mask_mod is None
    # Where all queries are alike, heads that share their keys can share a tile, which matters when each has few.
    may_share = group > 1 and is_plain and not call.is_banded and lse is None
    if may_share and (long_q := as_rows(q, group)) and (long_out := as_rows(out, group)):
        q, out, group = long_q, long_out, 1
        call = call._replace(q=q, rules=call.rules._replace(rows=np.int32(q.shape[2])))
    (batch, heads, queries, q_size), (keys, v_size), device = q.shape, v.shape[2:], nat.current_device()
    all_heads, changes_scores = batch * heads, call.functions.changes_scores
    config = choose(call.head_size, all_heads, queries, device.sm_count)
    if config == NARROW_TALL and (changes_scores or not is_plain or call.functions.hides_earlier):
        config = NARROW  # three consumers have too few registers for more than the plain softmax
    config = config._replace(long=keys > LONG[q.dtype], negate=bool(call.rules.scale < 0 and not changes_scores))
    rules, functions = mask_plan.for_tiles(call, config.rows, config.keys)
    bytes_per_head = keys * (q_size + v_size) * k.itemsize / group
    section = causal_section(all_heads, bytes_per_head, device.l2_bytes) if call.is_banded else 1
    problem = Problem(*map(np.int32, (batch, heads, group, section)))
    heights = config.rows, config.keys, config.keys, STRIP
    maps = [
        nat.TensorMap(array, (1, 1, rows, 64), padded=array is out)
        for array, rows in zip((q, k, v, out), heights, strict=True)
    ]
    grid = min(device.sm_count, all_heads * math.ceil(queries / config.rows))
    scale = exponent_scale(call)
    start = kernel_for(config.threads).configure(grid, config.threads, call.stream, dependent=True)
    start(*maps, lse, problem, scale, rules, functions, bool(call.is_banded), config)
