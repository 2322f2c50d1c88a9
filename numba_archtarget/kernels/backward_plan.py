"""Launches the kernels in `wgmma_attention_backward.py`."""

from collections.abc import Sequence

import numpy as np

import numba_archtarget as nat

from . import mask_plan
from .attention_arguments import Call
from .attention_plan import section_for
from .operands import rounded_up, scratch
from .wgmma_attention_backward import (
    FACT_ROWS,
    FACT_THREADS,
    ROWS,
    STRIP,
    THREADS,
    Config,
    Problem,
    kernel,
    round_sums,
    row_facts,
)

# By the head size. With the largest, the registers hold the gradient of either the keys or the values.
FOR_QUERIES = {64: [Config(64, 128, 4, 2, 64)], 128: [Config(128, 128, 2, 1, 128)], 256: [Config(256, 32, 2, 1, 128)]}
FOR_KEYS = {
    64: [Config(64, 128, 3, 2, 64, True, True, True)],
    128: [Config(128, 64, 3, 1, 128, True, True)],
    256: [Config(256, 32, 2, 1, 128, True, False), Config(256, 32, 2, 1, 128, False, True)],
}

IN_ANY_ORDER = {128: Config(128, 64, 3, 1, 128, True, True, adds_queries=True)}  # where one run is faster than two


def launch(
    call: Call,
    results: tuple[nat.ArrayView, nat.ArrayView],
    d_results: tuple[nat.ArrayView, nat.ArrayView | None],
    gradients: Sequence[nat.ArrayView],
    deterministic: bool,
) -> None:
    """`results` are the output and the log-sum-exp. The arrays have been checked, and none of them is empty."""
    (q, k, v), (out, lse), (d_out, d_lse), (d_q, d_k, d_v) = call[:3], results, d_results, gradients
    batch, heads, queries, _ = q.shape
    padded = scratch((batch, heads, 2, rounded_up(queries, 4)), "float32", q, call.stream)
    facts = padded.with_layout((batch, heads, 2, queries), padded.strides)
    fused = None if deterministic else IN_ANY_ORDER.get(call.head_size)
    sums = fused and scratch((batch, heads, queries, call.head_size), "float32", q, call.stream)
    by_rows = batch * heads * -(-queries // FACT_ROWS), FACT_THREADS, call.stream
    row_facts.configure(*by_rows, dependent=True)(out, d_out, lse, d_lse, facts, sums, call.head_size)
    if fused:
        _launch(call, fused, (k, v), (q, d_out), facts, (d_k, d_v), True, nat.TensorMap(sums, (1, 1, fused.width, 32)))
        round_sums.configure(*by_rows, dependent=True)(sums, d_q, call.rules.scale, call.head_size)
        return
    for config in FOR_QUERIES[call.head_size]:
        _launch(call, config, (q, d_out), (k, v), facts, (d_q, d_q), rows_are_keys=False)
    for config in FOR_KEYS[call.head_size]:
        _launch(call, config, (k, v), (q, d_out), facts, (d_k, d_v), rows_are_keys=True)


def _launch(
    call: Call,
    config: Config,
    own: Sequence[nat.ArrayView],
    other: Sequence[nat.ArrayView],
    facts: nat.ArrayView,
    gradients: Sequence[nat.ArrayView],
    rows_are_keys: bool,
    sums: nat.TensorMap | None = None,
) -> None:
    (batch, heads, rows, _), device = own[0].shape, nat.current_device()
    rules, functions = mask_plan.for_tiles(call, ROWS, config.width, rows_are_keys)
    bytes_per_head = sum(np.prod(each.shape[1:]) * each.itemsize for each in other) / heads
    section = section_for(call, batch * heads, -(-rows // ROWS), bytes_per_head, device)
    problem = Problem(*map(np.int32, (batch, heads, call.q.shape[1] // call.k.shape[1], section)))

    def maps(arrays: Sequence[nat.ArrayView], height: int) -> tuple[nat.TensorMap, ...]:
        return tuple(nat.TensorMap(each, (1, 1, height, 64), padded=arrays is gradients) for each in arrays)

    by_column = nat.TensorMap(facts, (1, 1, 2, config.width), swizzle=0) if rows_are_keys else facts
    start = kernel.configure(
        min(device.sm_count, batch * heads * -(-rows // ROWS)), THREADS, call.stream, dependent=True
    )
    start(
        maps(own, ROWS),
        maps(other, config.width),
        by_column,
        maps(gradients, STRIP),
        sums,
        problem,
        rules,
        functions,
        config,
    )
