"""Plans the launches of the GEMM that sums in float64."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import numba_archtarget as nat

from . import split_k, staging
from .dmma_matmul import Config, Form, Problem, gemm
from .dmma_tilings import Choice
from .gemm_layout import (
    GemmLayout,
    as_reals,
    by_rows,
    float64_like,
    reals_in,
    result_at,
    tensor_map,
    tidied,
    transposed,
)
from .planning import Planning, Run, with_operands_swapped, within
from .tiling import ROW_BYTES

_BARRIER_ROOM = 1024 + 256  # with what the driver keeps for each block


def plan(layout: GemmLayout, planning: Planning, config: Config, parts: int) -> Run:
    return split_k.plan(plan_kernel, layout, planning, config, parts, float64_like(layout))


def plan_in_two(layout: GemmLayout, planning: Planning, rows: int, *choices: Choice) -> Run:
    """One launch for the `rows` of `whole_waves`, and one for the rest. They share the copies of the operands."""

    def plan_staged(layout: GemmLayout) -> Run:
        pieces = zip(by_rows(layout, rows), choices, strict=True)
        first, second = (plan(piece, planning, choice.config, choice.parts) for piece, choice in pieces)
        a_offset, c_offset = rows * layout.a.strides[1 if layout.a_k_major else 2], rows * layout.c.strides[1]

        def run(workspace: Any, a: int, b: int, c: int, *rest: Any) -> None:
            first(workspace, a, b, c, *rest)
            second(workspace, a + a_offset, b, c + c_offset, *rest)

        return run

    return _for_tma(plan_staged, layout, planning, None)


def _for_tma(plan_staged: Callable[[GemmLayout], Run], layout: GemmLayout, planning: Planning, wanted: Any) -> Run:
    """`plan_staged(layout)`, after a copy of each operand that TMA cannot read."""
    a, b = (staging.stage_input(each, True, planning, wanted=wanted) for each in layout[:2])
    if a or b:
        layout = layout._replace(a=tidied(a.view) if a else layout.a, b=tidied(b.view) if b else layout.b)
    return staging.around(plan_staged(layout), a, b, None)


@functools.cache
def kernel_for(config: Config) -> Any:
    bounds = (config.threads, config.resident) if config.resident > 1 else None
    return nat.jit(threads=config.threads, launch_bounds=bounds, default_bits=32, lto=False, cache=True)(gemm)


def plan_kernel(
    layout: GemmLayout, planning: Planning, config: Config, parts: int, wanted: nat.ArrayView | None = None
) -> Run:
    """`wanted` is None, or flags in the workspace. Operands that TMA cannot read are copied only if one is set."""

    def plan_staged(layout: GemmLayout) -> Run:
        run = _plan_launch(transposed(layout) if config.transposed else layout, planning, config, parts, wanted)
        return with_operands_swapped(run) if config.transposed else run

    return _for_tma(plan_staged, layout, planning, wanted)


def _plan_launch(layout: GemmLayout, planning: Planning, config: Config, parts: int, wanted: Any) -> Run:
    (a, b), (batch, m, n), reals = map(as_reals, layout[:2]), layout.c.shape, reals_in(layout)
    fitting = (planning.device.max_shared_bytes - _BARRIER_ROOM) // config.stage_bytes(layout.a.itemsize, reals)
    if fitting < config.stages:
        config = config._replace(stages=fitting)

    def box(length: int, k_major: bool) -> tuple[int, int, int]:
        rows, columns = (length, config.depth) if k_major else (config.depth, length)
        return 1, rows, min(reals * columns, ROW_BYTES // a.itemsize)

    a_map = tensor_map(a, box(config.rows, layout.a_k_major))
    b_map = tensor_map(b, box(config.columns // reals, layout.b_k_major))
    steps = max(1, -(-layout.k // (config.depth * parts)))
    sizes = Problem(*map(np.int32, (layout.k == 0, steps, parts, a.strides[0] > 0, b.strides[0] > 0)))
    form = Form(layout.a_k_major, layout.b_k_major, reals, layout.swaps_epilogue, layout.reduce)
    blocks, sm_count = batch * -(-m // config.rows) * -(-reals * n // config.columns), planning.device.sm_count
    if config.warps == 8:  # an SM holds one block. An odd number of them spreads a row of flagged tiles evenly.
        blocks = min(blocks, sm_count - 1 | 1 if wanted else sm_count)
    # With PDL, blocks that share SMs would crowd onto those that the previous kernel leaves first.
    launcher = planning.launcher(kernel_for(config), blocks, config.threads, dependent=blocks <= sm_count)
    out_at = result_at(layout)

    def launch(workspace: Any, a: int, b: int, c: int, stream: Any, *finishing: Any) -> None:
        flags = wanted and within(workspace, wanted)
        launcher(stream)(a_map.at(a), b_map.at(b), out_at(c), sizes, flags, *finishing, form, config)

    return launch
