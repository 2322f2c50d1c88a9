"""Chooses how to split the keys among blocks, and launches the kernels in `wgmma_decode.py`."""

import math

import numpy as np

import numba_archtarget as nat

from .attention_arguments import Call
from .attention_plan import LONG, exponent_scale
from .operands import scratch
from .wgmma_decode import COMBINE_THREADS, COMBINED_COLUMNS, KEYS, MOST_PARTS, ROWS, THREADS, combine, decode

_STAGES = {64: 6, 128: 3, 256: 3}  # two blocks share an SM, except with the largest heads
_FEWEST_KEYS = 128  # of a part
_WORTH_SPLITTING = 1024  # keys


def suits(call: Call) -> bool:
    """Whether this kernel is the faster one. Only it reads a cache."""
    if call.key_lengths:
        return True
    (_, heads, queries, _), (key_heads, keys) = call.q.shape, call.k.shape[1:3]
    is_few = queries * heads // key_heads <= ROWS
    return is_few and keys >= _WORTH_SPLITTING and not call.is_packed and call.functions.mask_mod is None


def parts_of(tiles: int, keys: int, resident_blocks: int, dtype: str) -> int:
    """As many as run at once, and enough that no accumulator sums too many keys."""
    parts = max(min(resident_blocks // tiles, keys // _FEWEST_KEYS), -(-keys // LONG[dtype]), 1)
    return min(parts, MOST_PARTS)


def launch(call: Call, out: nat.ArrayView, lse: nat.ArrayView | None) -> None:
    q, k, v, rules, functions, stream, lengths, table = call
    (batch, heads, queries, _), (key_heads, page_size), head_size = q.shape, k.shape[1:3], call.head_size
    group = heads // key_heads
    tiles = batch * key_heads * -(-queries * group // ROWS)
    keys = min(int(rules.columns), int(rules.before) + int(rules.after) + queries)
    parts = parts_of(tiles, keys, nat.current_device().sm_count * (1 + (head_size <= 128)), q.dtype)
    results, shares = out.with_layout((1, *out.shape), (0, *out.strides)), None
    if parts > 1:
        results, shares = (
            scratch(shape, "float32", q, stream) for shape in [(parts, *out.shape), (2, parts, *out.shape[:3])]
        )
    maps = (nat.TensorMap(each, (1, 1, math.gcd(page_size, KEYS) if table else KEYS, 64)) for each in (k, v))
    functions = functions._replace(ragged=True)
    start = decode.configure(tiles * parts, THREADS, stream, dependent=True)
    sizes = np.int32(group), np.int32(page_size)
    written, scale = (results, None if shares else lse, shares), exponent_scale(call)
    start(q, *maps, *written, lengths, table, sizes, scale, rules, functions, head_size, _STAGES[head_size])
    if parts > 1:
        blocks = batch * heads * queries * -(-out.shape[3] // COMBINED_COLUMNS)
        combine.configure(blocks, COMBINE_THREADS, stream, dependent=True)(results, shares, out, lse, scale)
