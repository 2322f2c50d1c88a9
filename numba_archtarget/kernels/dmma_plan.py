"""Chooses the tiling of the GEMM that sums in float64, and plans its launch."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

import numba_archtarget as nat

from . import split_k
from .dmma_matmul import Config, Form, Problem, gemm
from .gemm_layout import GemmLayout, as_reals, tensor_map
from .planning import Planning, Run, at
from .tiling import ROW_BYTES

LARGEST = Config(128, 128, 64, 32, 4)
# Each tiling, and the share of the tensor cores' rate that it reaches on an H100. The last two are estimates.
CONFIGS = {
    LARGEST: 0.95,
    Config(128, 64, 32, 32, 6): 0.88,
    Config(64, 32, 32, 16, 4, 32): 0.78,
    Config(32, 32, 16, 16, 4, 32): 0.6,
    Config(16, 128, 16, 32, 4): 0.7,
    Config(128, 16, 32, 16, 4): 0.7,
}
_BARRIER_ROOM = 1024 + 256  # with what the driver keeps for each block
_MOST_RESIDENT = 4
# In an SM's cycle, and in cycles.
_PRODUCTS, _LOADED_BYTES, _STORED_BYTES = 128, 32, 12
_STEP_LATENCY, _START = 400, 2500


class Choice(NamedTuple):
    cycles: float
    config: Any
    parts: int


def reals_in(layout: GemmLayout) -> int:
    return 2 if layout.a.dtype.startswith("complex") else 1


def choose(layout: GemmLayout, device: Any) -> Choice:
    return min(_choices(layout, device))


def _choices(layout: GemmLayout, device: Any) -> Iterator[Choice]:
    (batch, m, n), reals = layout.c.shape, reals_in(layout)
    for config, efficiency in CONFIGS.items():
        count, area = _blocks(config, batch, m, reals * n), config.rows * config.columns
        stage_bytes, steps = _stage_bytes(config, layout), max(1, -(-layout.k // config.depth))
        resident = max(1, min(_MOST_RESIDENT, device.max_shared_bytes // (config.stages * stage_bytes)))
        resident = 1 if config.warps == 8 else resident  # they take all the registers
        step = max(area * config.depth * reals / (_PRODUCTS * efficiency), stage_bytes / _LOADED_BYTES)
        rooms = (device.sm_count * blocks / count for blocks in (1, resident))
        for parts in {1, *(int(split_k.parts(steps, room)) for room in rooms if room >= 2)}:
            each, own_steps = math.ceil(count * parts / device.sm_count), -(-steps // parts)
            waiting = math.ceil(each / resident) * (_START + own_steps * _STEP_LATENCY)
            working = _START + each * (own_steps * step + area * 8 / _STORED_BYTES)
            yield Choice(max(waiting, working) + split_k.cycles(parts, 8 * batch * m * n * reals), config, parts)


def plan(layout: GemmLayout, planning: Planning, config: Config, parts: int) -> Run:
    sum_type = "complex128" if reals_in(layout) == 2 else "float64"
    return split_k.plan(plan_kernel, layout, planning, config, parts, sum_type)


@functools.cache
def kernel_for(config: Config) -> Any:
    return nat.jit(threads=config.threads, default_bits=32, lto=False, cache=True)(gemm)


def plan_kernel(layout: GemmLayout, planning: Planning, config: Config, parts: int) -> Run:
    """The launch takes the keyword `wanted`, as the kernel does."""
    (a, b, c), reals = map(as_reals, layout[:3]), reals_in(layout)
    fitting = (planning.device.max_shared_bytes - _BARRIER_ROOM) // _stage_bytes(config, layout)
    config = config._replace(stages=min(config.stages, fitting))

    def box(length: int, k_major: bool) -> tuple[int, int, int]:
        rows, columns = (length, config.depth) if k_major else (config.depth, length)
        return 1, rows, min(reals * columns, ROW_BYTES // a.itemsize)

    a_map = tensor_map(a, box(config.rows, layout.a_k_major))
    b_map = tensor_map(b, box(config.columns // reals, layout.b_k_major))
    steps = max(1, -(-layout.k // (config.depth * parts)))
    sizes = Problem(*map(np.int32, (layout.k == 0, steps, parts, a.strides[0] > 0, b.strides[0] > 0)))
    form = Form(layout.a_k_major, layout.b_k_major, reals, layout.swaps_epilogue)
    launcher, out = planning.launcher(kernel_for(config), _blocks(config, *c.shape), config.threads), c

    def launch(workspace: Any, a: int, b: int, c: int, stream: Any, *finishing: Any, wanted: Any = None) -> None:
        launcher(stream)(a_map.at(a), b_map.at(b), at(out, c), sizes, wanted, *finishing, form, config)

    return launch


def _stage_bytes(config: Config, layout: GemmLayout) -> int:
    return (config.rows + config.columns // reals_in(layout)) * config.depth * layout.a.itemsize


def _blocks(config: Config, batch: int, m: int, real_columns: int) -> int:
    return batch * -(-m // config.rows) * -(-real_columns // config.columns)
