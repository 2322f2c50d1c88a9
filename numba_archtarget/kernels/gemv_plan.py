"""Chooses the tiling of a wide product that has one row or one column, and plans its launch."""

import functools
import math
from typing import Any

import numpy as np

import numba_archtarget as nat

from . import split_k
from .dmma_tilings import Choice
from .gemm_layout import GemmLayout, as_reals, float64_like, reals_in, transposed
from .gemv import Config, gemv
from .operands import ALIGNMENT, has_rows
from .planning import Planning, Run, at, with_operands_swapped

_RESIDENT_THREADS = 1024  # of an SM
_BY_ROWS = Config(128, 2, 128, 4, True), Config(128, 16, 32, 2, True)
_SHORT_ROWS, _SHORT = Config(128, 64, 8, 2, True), 64
# In cycles: a step, and a block's start and end. Then the bytes in an SM's cycle. They were fitted on an H200.
_STEP, _BLOCK, _DRAM_BYTES = 1000, 2400, 19


def configs(layout: GemmLayout) -> tuple[Config, ...]:
    """The tilings that suit a product. There are none unless one operand is a vector whose elements are adjacent."""
    if 1 not in layout.c.shape[1:] or not layout.k or layout.reduction:
        return ()
    layout = _with_one_column(layout)
    if not layout.b_k_major:
        return ()
    if layout.a_k_major:
        return (*_BY_ROWS, _SHORT_ROWS) if layout.k < _SHORT else _BY_ROWS
    width = ALIGNMENT // layout.a.itemsize
    if has_rows(layout.a) and layout.c.shape[1] % width == 0:
        return Config(128, 32 * width, 4, 8, False, width), Config(256, 16 * width, 16, 4, False, width)
    return Config(128, 32, 4, 8, False), Config(256, 32, 8, 8, False)


def choose(layout: GemmLayout, device: Any) -> Choice | None:
    (batch, m, n), choices = layout.c.shape, []
    moving = batch * m * n * layout.k * layout.a.itemsize / (_DRAM_BYTES * device.sm_count)
    for config in configs(layout):
        count, steps = batch * -(-m * n // config.rows), -(-layout.k // config.depth)
        room = device.sm_count * _RESIDENT_THREADS // config.threads
        for wanted in {1, max(1, room // (2 * count)), max(1, room // count)}:
            own_steps = -(-steps // wanted)
            parts = -(-steps // own_steps)
            waiting = -(-count * parts // room) * (own_steps * _STEP + _BLOCK)
            summing = split_k.cycles(parts, 8 * batch * m * n * reals_in(layout))
            choices.append(Choice(math.hypot(waiting, moving) + summing, config, parts))
    return min(choices, default=None)


def plan(layout: GemmLayout, planning: Planning, config: Config, parts: int) -> Run:
    return split_k.plan(_plan_kernel, layout, planning, config, parts, float64_like(layout))


@functools.cache
def kernel_for(config: Config) -> Any:
    bounds = config.threads, _RESIDENT_THREADS // config.threads
    return nat.jit(threads=config.threads, launch_bounds=bounds, default_bits=32, lto=False, cache=True)(gemv)


def _with_one_column(layout: GemmLayout) -> GemmLayout:
    return layout if layout.c.shape[2] == 1 else transposed(layout)


def _plan_kernel(given: GemmLayout, planning: Planning, config: Config, parts: int) -> Run:
    layout = _with_one_column(given)
    matrix, vector, out = map(as_reals, layout[:3])
    sizes = np.int32(-(-layout.k // (config.depth * parts))), np.int32(parts)
    constants = layout.swaps_epilogue, reals_in(layout), config
    launcher = planning.launcher(kernel_for(config), out.shape[0] * -(-out.shape[1] // config.rows), config.threads)

    def launch(workspace: Any, a: int, b: int, c: int, stream: Any, *finishing: Any) -> None:
        launcher(stream)(at(matrix, a), at(vector, b), at(out, c), *sizes, *finishing, *constants)

    return launch if layout is given else with_operands_swapped(launch)
