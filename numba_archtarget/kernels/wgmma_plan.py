"""Turns the layouts of three arrays into the tensor maps, the tiling and the launch of Hopper's GEMM."""

import functools
from typing import Any

import numpy as np

import numba_archtarget as nat

from . import cost_model, split_k
from .gemm_arguments import BYTES
from .gemm_layout import GemmLayout, tensor_map
from .operands import OperandError
from .planning import Planning, Run
from .tiling import ROW_BYTES, Config
from .wgmma_matmul import Form, Problem, gemm


@functools.cache
def kernel_for(config: Config) -> Any:
    # It links nothing, and without LTO the cache gets its PTX from the first link.
    blocks = config.blocks if config.blocks > 1 else None
    return nat.jit(target="sm_90a", threads=config.threads, cluster=blocks, default_bits=32, lto=False, cache=True)(
        gemm
    )


def boxes(config: Config, form: Form) -> tuple[tuple[int, int, int], ...]:
    """The boxes of the three maps."""

    def box(length: int, k_major: bool, sharers: int) -> tuple[int, int, int]:
        return (1, length // sharers, config.depth) if k_major else (1, config.depth // sharers, 64)

    a = box(config.rows, form.a_k_major, config.cluster_columns)
    b = box(config.columns, form.b_k_major, config.cluster_rows)
    return a, b, (1, 64, config.store_columns)


def _checked(config: Any, problem: cost_model.Problem, shared_bytes: int) -> Config:
    if not isinstance(config, Config):
        raise OperandError(f"On Hopper, `config` is a kernels.tiling.Config, not {config!r}.")
    if faults := config.faults():
        raise OperandError(f"{config} breaks the rules that {', and that '.join(faults)}.")
    config = config.fitted(problem.itemsize, problem.out_itemsize, shared_bytes)
    if config.stages < 2 or config.slots < 1:
        raise OperandError(f"Shared memory does not hold two stages of {config} and a box of the result.")
    return config


def _problem_of(layout: GemmLayout, promote: bool) -> cost_model.Problem:
    a, b, c = layout[:3]
    on_lines = not (a.strides[1] | b.strides[1]) % ROW_BYTES
    batch, m, n = c.shape
    return cost_model.Problem(
        batch, m, n, layout.k, a.itemsize, c.itemsize, layout.b_k_major, on_lines, promote, layout.has_epilogue
    )


def plan(layout: GemmLayout, planning: Planning, config: Config | None, parts: int, promote: bool) -> Run:
    """Without a `config`, the cost model chooses it and the `parts` of K."""
    device, problem = planning.device, _problem_of(layout, promote)
    if config is None:
        config, parts = cost_model.choose(problem, device.sm_count, device.max_shared_bytes)
    else:
        config = _checked(config, problem._replace(out_itemsize=4) if parts > 1 else problem, device.max_shared_bytes)
    sum_type = "int32" if layout.a.dtype in BYTES else "float32"
    return split_k.plan(functools.partial(_plan_kernel, promote=promote), layout, planning, config, parts, sum_type)


def _plan_kernel(layout: GemmLayout, planning: Planning, config: Config, parts: int, promote: bool) -> Run:
    a, b, c, k, a_k_major, b_k_major = layout[:6]
    (batch, m, n), sm_count = c.shape, planning.device.sm_count
    down, across = config.tiles(m, n)
    ragged = bool(m % (config.rows * config.cluster_rows) or n % (config.columns * config.cluster_columns))
    finishing = ragged and layout.has_epilogue, layout.swaps_epilogue
    form = Form(a_k_major, b_k_major, promote, *finishing, a.dtype in BYTES, parts > 1)
    a_map, b_map, c_map = map(tensor_map, (a, b, c), boxes(config, form))
    count, steps = batch * down * across, max(1, -(-k // (config.depth * config.splits * parts)))
    band = config.band(sm_count)
    sizes = Problem(*map(np.int32, (batch, m, n, band, k == 0, steps, parts, a.strides[0] > 0, b.strides[0] > 0)))
    clusters = count if config.splits > 1 else min(count, config.clusters_at_once(sm_count))
    launcher = planning.launcher(kernel_for(config), clusters * config.blocks, config.threads)

    def launch(workspace: Any, a: int, b: int, c: int, stream: Any, *finishing: Any) -> None:
        launcher(stream)(a_map.at(a), b_map.at(b), c_map.at(c), sizes, *finishing, form, config)

    return launch
