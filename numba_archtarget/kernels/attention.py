"""`attention`: checks its arguments, chooses a configuration and launches the kernel in `wgmma_attention.py`."""

import math
from typing import Any

import numpy as np

import numba_archtarget as nat

from . import operands
from .wgmma_attention import KEYS, STRIP, Config, Problem, kernel_for

MAX_HEAD_SIZE = 128
# Up to this many keys, what the tensor cores drop from one sum is at most about the result's last place.
LONG = {"float16": 1 << 14, "bfloat16": 1 << 17}
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-149, float(np.finfo(np.float32).max)


WIDE = Config(head_size=128, consumers=2, stages=2, ping_pong=False)
NARROW = Config(head_size=64, consumers=2, stages=4, ping_pong=False)
NARROW_TALL = Config(head_size=64, consumers=3, stages=4, ping_pong=True)
TALL_SPEEDUP = 1.2  # per row: a third consumer fills the gaps that narrow heads leave in the tensor cores' work


def choose(head_size: int, all_heads: int, queries: int, sm_count: int) -> Config:
    """The configuration whose busiest SM should finish first."""

    def rows_per_sm(config: Config) -> int:
        return config.rows * math.ceil(all_heads * math.ceil(queries / config.rows) / sm_count)

    if head_size > NARROW.head_size:
        return WIDE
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


def exponent_scale(scale: float) -> np.float32:
    """The kernel's scale. It is never 0 or infinite, which would turn a masked score or the peak into NaN."""
    return np.float32(min(max(abs(scale) * math.log2(math.e), _LEAST_SCALE), _GREATEST_SCALE))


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
    config = config._replace(long=keys > LONG[q.dtype], negate=bool(scale < 0))
    bytes_per_head = keys * (q_size + v_size) * k.itemsize / group
    section = causal_section(all_heads, bytes_per_head, device.l2_bytes) if causal else 1
    problem = Problem(*map(np.int32, (batch, heads, group, queries, keys, section)))
    heights = config.rows, KEYS, KEYS, STRIP
    maps = [
        nat.TensorMap(array, (1, 1, rows, 64), padded=array is out)
        for array, rows in zip((q, k, v, out), heights, strict=True)
    ]
    grid = min(device.sm_count, all_heads * math.ceil(queries / config.rows))
    start = kernel_for(config.threads).configure(grid, config.threads, stream, dependent=True)
    start(*maps, problem, exponent_scale(scale), causal, config)


def attention(
    q: Any, k: Any, v: Any, causal: bool = False, out: Any = None, *, scale: float | None = None, stream: Any = None
) -> Any:
    """Returns `softmax(q @ k.T * scale) @ v` for each head, as PyTorch's `scaled_dot_product_attention` does.

    The arrays are (batch, heads, sequence, head size), all bfloat16 or all float16, with a head size of up to 128.
    `k` and `v` may have a divisor of `q`'s heads. With `causal`, query i sees the keys 0 to i. `scale` is
    1 / sqrt(head size) by default. It allocates no memory other than the result.
    """
    q_view = operands.view("q", q, operands.HALVES, [4], stream)
    k_view, v_view = (operands.view(name, each, [q_view.dtype], [4], stream) for name, each in (("k", k), ("v", v)))
    _check_shapes(q_view.shape, k_view.shape, v_view.shape)
    if not isinstance(causal, bool | np.bool_):
        raise operands.OperandError(
            f"`causal` is True or False, not a {type(causal).__name__}. No other mask is taken."
        )
    scale = q_view.shape[3] ** -0.5 if scale is None else scale
    if not math.isfinite(scale):
        raise operands.OperandError(f"`scale` must be a finite number, not {scale}.")
    inputs, shape = {"q": q_view, "k": k_view, "v": v_view}, (*q_view.shape[:3], v_view.shape[3])
    operands.require_rows(**inputs)
    out, out_view = operands.output(out, shape, q_view.dtype, stream, **inputs)
    operands.require_rows(out=out_view)
    if 0 not in shape:
        operands.require_hopper("attention", **inputs, out=out_view)
        launch(q_view, k_view, v_view, out_view, bool(causal), float(scale), stream)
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
