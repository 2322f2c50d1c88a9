"""Turns the layouts of three arrays into the tensor maps, the tiling and the launch of Hopper's GEMM."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import numba_archtarget as nat

from . import cost_model
from .gemm_arguments import BYTES
from .gemm_layout import GemmLayout
from .operands import OperandError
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


def _map(view: nat.ArrayView, box: tuple[int, ...]) -> nat.TensorMap:
    """A batch that repeats one matrix has one. A map cannot be empty, so with K = 0 it has one element."""
    shape = (view.shape[0] if view.strides[0] else 1, *view.shape[1:]) if all(view.shape) else (1, 1, 1)
    # Only the result is stored to, and `matmul` has seen that its rows are whole or padded.
    return nat.TensorMap(view.with_layout(shape, view.strides), box, padded=True)


def _checked(config: Any, problem: cost_model.Problem, shared_bytes: int) -> Config:
    if not isinstance(config, Config):
        raise OperandError(f"On Hopper, `config` is a kernels.tiling.Config, not {config!r}.")
    if faults := config.faults():
        raise OperandError(f"{config} breaks the rules that {', and that '.join(faults)}.")
    config = config.fitted(problem.itemsize, problem.out_itemsize, shared_bytes)
    if config.stages < 2 or config.slots < 1:
        raise OperandError(f"Shared memory does not hold two stages of {config} and a box of the result.")
    return config


def plan(
    layout: GemmLayout, device: Any, config: Config | None, promote: bool, has_epilogue: bool
) -> Callable[..., None]:
    """A function that launches on three addresses."""
    a, b, c, k, a_k_major, b_k_major, swapped, _ = layout
    batch, m, n = c.shape
    on_lines = not (a.strides[1] | b.strides[1]) % ROW_BYTES
    problem = cost_model.Problem(batch, m, n, k, a.itemsize, c.itemsize, b_k_major, on_lines, promote, has_epilogue)
    if config is None:
        config = cost_model.choose(problem, device.sm_count, device.max_shared_bytes)
    else:
        config = _checked(config, problem, device.max_shared_bytes)
    down, across = config.tiles(m, n)
    ragged = bool(m % (config.rows * config.cluster_rows) or n % (config.columns * config.cluster_columns))
    form = Form(a_k_major, b_k_major, promote, ragged and has_epilogue, swapped and has_epilogue, a.dtype in BYTES)
    a_map, b_map, c_map = map(_map, (a, b, c), boxes(config, form))
    count, steps = batch * down * across, max(1, -(-k // (config.depth * config.splits)))
    band = config.band(device.sm_count)
    sizes = Problem(*map(np.int32, (batch, m, n, band, k == 0, steps, a.strides[0] > 0, b.strides[0] > 0)))
    clusters = count if config.splits > 1 else min(count, config.clusters_at_once(device.sm_count))
    configure = functools.partial(
        kernel_for(config).configure, clusters * config.blocks, config.threads, dependent=True
    )
    on_current_stream = configure()

    def launch(a: int, b: int, c: int, stream: Any, *finishing: Any) -> None:
        start = on_current_stream if stream is None else configure(stream)
        start(a_map.at(a), b_map.at(b), c_map.at(c), sizes, *finishing, form, config)

    return launch
