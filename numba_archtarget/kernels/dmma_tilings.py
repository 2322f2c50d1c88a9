"""The tilings of the GEMM that sums in float64, and the estimate that chooses one and the parts of K."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from . import split_k
from .dmma_matmul import Config
from .gemm_layout import GemmLayout, by_rows, reals_in
from .reduction import WIDTH


class Speed(NamedTuple):
    """Fitted to timings of about 270 shapes of each type on an H200, whose SMs are those of an H100."""

    products: float  # in a cycle of a full SM
    stalls: float = 0  # the share that waiting adds to a block that is alone on its SM. Further blocks hide it.


# These three are by the reals in an element. The largest tiles have 128 x 128 reals, as those of `flag_tiles.py` do.
LARGEST = {1: Config(128, 128, 64, 32, 4, 32), 2: Config(128, 128, 32, 64, 4, 32)}
_THIN = {1: Config(64, 16, 16, 16, 4, 32, resident=2), 2: Config(64, 16, 16, 16, 4, 16, resident=2)}
# The first speed is with reals of 32 bits, and the second with those of 64.
CONFIGS = {
    1: {
        LARGEST[1]: (Speed(132), Speed(128)),
        Config(128, 64, 32, 32, 4, 32): (Speed(131), Speed(126)),
        Config(64, 64, 32, 16, 4, 32): (Speed(116), Speed(121)),
        Config(64, 64, 32, 32, 4, 16, resident=3): (Speed(131, 0.37), Speed(123, 0.26)),
        Config(32, 64, 16, 32, 3, 32, resident=3): (Speed(126, 0.44), Speed(115, 0.26)),
        Config(64, 32, 32, 16, 3, 32, resident=3): (Speed(124, 0.31), Speed(113, 0.17)),
        Config(32, 32, 16, 16, 4, 32, resident=3): (Speed(104, 0.33), Speed(89, 0.1)),
        **dict.fromkeys([_THIN[1], _THIN[1]._replace(transposed=True)], (Speed(105, 0.55), Speed(73))),
    },
    2: {
        LARGEST[2]: (Speed(131), Speed(122)),
        Config(64, 128, 32, 32, 4, 32): (Speed(130), Speed(124)),
        Config(64, 64, 16, 32, 4, 32): (Speed(127), Speed(122)),
        Config(64, 64, 32, 32, 4, 8, resident=3): (Speed(132, 0.7), Speed(124, 0.36)),
        Config(32, 64, 16, 32, 3, 16, resident=4): (Speed(131, 0.38), Speed(122, 0.35)),
        Config(16, 64, 16, 16, 4, 16, resident=4): (Speed(103, 0.54), Speed(115, 0.49)),
        Config(32, 32, 16, 16, 4, 16, resident=4): (Speed(101, 0.43), Speed(115, 0.49)),
        **dict.fromkeys([_THIN[2], _THIN[2]._replace(transposed=True)], (Speed(128, 0.91), Speed(89, 0.22))),
    },
}
REDUCING = Config(128, WIDTH, 16, WIDTH, 4)  # a warp has whole rows of the tile

_BLOCKS_OF_AN_SM = np.arange(13.0)  # that the parts of K are to make. With 0, K stays whole.
_FEWEST_STEPS = 3.0  # of a part
_PARTIAL_BYTES = 256 * 1024  # of workspace for each SM
_FULL_ENOUGH = 0.85  # of a last wave
# In an SM's cycle, and in cycles.
_MOST_PRODUCTS, _STORED_REALS, _REDUCED_REALS, _L2_BYTES, _DRAM_BYTES = 132, 11, 4, 38, 20
_START = 4350


class Choice(NamedTuple):
    cycles: float
    config: Any
    parts: int


class _Estimates(NamedTuple):
    """Each tiling has a row. In the first column K is whole."""

    configs: list[Config]
    cycles: Any
    parts: Any

    def choice(self, row: int, column: int) -> Choice:
        return Choice(float(self.cycles[row, column]), self.configs[row], int(self.parts[row, column]))

    def fastest(self) -> Choice:
        return self.choice(*divmod(int(self.cycles.argmin()), len(_BLOCKS_OF_AN_SM)))


def choose(layout: GemmLayout, device: Any) -> Choice:
    estimates = _estimates(layout, device)
    return estimates.choice(0, 0)._replace(config=REDUCING) if layout.reduction else estimates.fastest()


def least_cycles(layout: GemmLayout, device: Any) -> float:
    """No tiling takes less than the tensor cores do."""
    return math.prod(layout.c.shape) * layout.k * reals_in(layout) ** 2 / (_MOST_PRODUCTS * device.sm_count)


def whole_waves(layout: GemmLayout, device: Any, cycles: float) -> tuple[int, Choice, Choice] | None:
    """The rows that the largest tiles cover in full waves, their choice and that for the rest, if they beat `cycles`.

    A last wave that is partly empty takes as long as a full one, and smaller tiles fill it better.
    """
    (batch, m, n), sm_count, largest = layout.c.shape, device.sm_count, _table_for(layout, device)[0][0]
    across = -(-reals_in(layout) * n // largest.columns)
    waves, rest = divmod(-(-m // largest.rows) * across, sm_count)
    rows = waves * sm_count // across * largest.rows
    if batch > 1 or not layout.k or not rows or not 0 < rest < _FULL_ENOUGH * sm_count:
        return None
    top, bottom = by_rows(layout, rows)
    first, second = _estimates(top, device).choice(0, 0), choose(bottom, device)
    return (rows, first, second) if first.cycles + second.cycles < cycles else None


def _table_for(layout: GemmLayout, device: Any) -> tuple[list[Config], tuple[Any, ...]]:
    return _table(layout.a.itemsize, reals_in(layout), device.max_shared_bytes)


@functools.cache
def _table(itemsize: int, reals: int, shared_bytes: int) -> tuple[list[Config], tuple[Any, ...]]:
    """The tilings of which two stages fit, and columns of what their estimates need."""
    configs, rows = [], []
    for config, speeds in CONFIGS[reals].items():
        products, stalls = speeds[itemsize == 8 * reals]
        if 2 * config.stage_bytes(itemsize, reals) <= shared_bytes:
            span, area = (config.rows, config.columns // reals), config.rows * config.columns
            step, fetch = area * config.depth * reals / products, config.stage_bytes(itemsize, reals) / _L2_BYTES
            configs.append(config)
            rows.append(
                (*span[:: -1 if config.transposed else 1], config.depth, config.resident, step, stalls, fetch, area)
            )
    return configs, tuple(np.array(rows, float).T[:, :, None])


def _estimates(layout: GemmLayout, device: Any) -> _Estimates:
    (batch, m, n), k, sm_count = layout.c.shape, layout.k or 1, device.sm_count
    configs, (height, width, depth, resident, step, stalls, fetch, area) = _table_for(layout, device)
    result_bytes = 8.0 * batch * m * n * reals_in(layout)
    count, steps = np.ceil(m / height) * np.ceil(n / width) * float(batch), np.ceil(k / depth)
    most_parts = np.minimum(steps / _FEWEST_STEPS, _PARTIAL_BYTES * sm_count / result_bytes)
    parts = np.maximum(np.floor(np.minimum(_BLOCKS_OF_AN_SM * sm_count / count, most_parts)), 1.0)
    each = np.ceil(count * parts / sm_count)
    together, ending = np.minimum(each, resident), area / (_REDUCED_REALS if layout.reduction else _STORED_REALS)
    working = each * (np.ceil(steps / parts) * step * (1.0 + stalls / (together * together)) + ending / together)
    working = np.maximum(working, count * steps * fetch / sm_count)
    moving = batch * ((m + n) * k + m * n) * layout.a.itemsize / (_DRAM_BYTES * sm_count)
    cycles = (working**4 + moving**4) ** 0.25 + (_START + split_k.cycles(parts, result_bytes))
    return _Estimates(configs, cycles, parts)
