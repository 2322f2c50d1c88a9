"""Chooses how to split the keys among blocks, and launches the kernels in `wgmma_decode.py`."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import numba_archtarget as nat

from .attention_arguments import Call
from .attention_plan import LONG, Launch, exponent_scale
from .operands import scratch
from .planning import at
from .wgmma_decode import COMBINED_COLUMNS, KEYS, MOST_PARTS, ROWS, THREADS, combine, decode

_STAGES = {64: 6, 128: 3, 256: 3}  # two blocks share an SM, except with the largest heads
_FEWEST_KEYS = 128  # of a part
_ENDS = 256  # a block's start and end take about as long as this many keys
_WORTH_SPLITTING = 1024  # keys


def suits(call: Call) -> bool:
    """Whether this kernel is the faster one. Only it reads a cache."""
    if call.key_lengths:
        return True
    (_, heads, queries, _), (key_heads, keys) = call.q.shape, call.k.shape[1:3]
    is_few = queries * heads // key_heads <= ROWS
    return is_few and keys >= _WORTH_SPLITTING and not call.is_packed and call.functions.mask_mod is None


def parts_of(tiles: int, keys: int, resident_blocks: int, dtype: str) -> int:
    """As many as fill the waves of blocks best, and enough that no accumulator sums too many keys."""
    fewest = min(max(-(-keys // LONG[dtype]), 1), MOST_PARTS)
    most = min(max(keys // _FEWEST_KEYS, fewest), MOST_PARTS)

    def time(parts: int) -> int:
        return -(-tiles * parts // resident_blocks) * (-(-keys // parts) + _ENDS)

    return min((min(max(waves * resident_blocks // tiles, fewest), most) for waves in range(1, 9)), key=time)


def plan(call: Call, out: nat.ArrayView) -> Launch:
    q, k, v, rules, functions, _, lengths, table, _ = call
    (batch, heads, queries, _), (key_heads, page_size), head_size = q.shape, k.shape[1:3], call.head_size
    group = heads // key_heads
    tiles = batch * key_heads * -(-queries * group // ROWS)
    keys = min(int(rules.columns), int(rules.before) + int(rules.after) + queries)
    resident = nat.current_device().sm_count * (1 + (head_size <= 128))
    parts, box = parts_of(tiles, keys, resident, q.dtype), (1, 1, math.gcd(page_size, KEYS) if table else KEYS, 64)
    k_map, v_map = (nat.TensorMap(at(x, 0), box, l2_promotion=256 if head_size > 64 else 128) for x in (k, v))
    q, out, scale = at(q, 0), at(out, 0), exponent_scale(call)
    sizes, constants = (
        tuple(map(np.int32, (group, page_size, parts, resident))),
        (functions._replace(ragged=True), head_size),
    )
    partial_shape = batch, key_heads, queries * group, parts, head_size + 4
    combined = batch * heads * queries * -(-head_size // COMBINED_COLUMNS)

    def launch(addresses: Sequence[int], lse: nat.ArrayView | None, like: Any, stream: Any) -> None:
        inputs, result = (at(q, addresses[0]), k_map.at(addresses[1]), v_map.at(addresses[2])), at(out, addresses[3])
        partial = scratch(partial_shape, "float32", like, stream) if parts > 1 else None
        start = decode.configure(tiles * parts, THREADS, stream, dependent=True)
        start(*inputs, result, lse, partial, lengths, table, sizes, scale, rules, *constants, _STAGES[head_size])
        if partial:
            combine.configure(combined, 32, stream, dependent=True)(partial, result, lse, scale)

    return launch
