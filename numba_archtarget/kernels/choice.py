"""The rule that chooses a tiling: of all that suit a product, the one with the lowest estimate of its time."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from .tiling import ROW_BYTES, Config

_MIN_STAGES = 4
# The rows of a tile, its consumers, and its widths. Each width that is used costs a compile.
_TILES = (
    (128, 2, (32, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)),
    (64, 1, (32, 64, 96, 128, 192)),
    (256, 2, (128, 144, 160)),
    (192, 3, (128,)),
)
_SHARINGS = ({}, {"cluster_rows": 2}, {"cluster_columns": 2}, *({"splits": count} for count in (2, 3, 4, 6, 8)))
_FREE_REGISTERS = {1: 192, 2: 192, 3: 128}  # of a consumer's thread, for results, by the number of consumers


class Problem(NamedTuple):
    """What the choice of a tiling depends on."""

    batch: int
    m: int
    n: int
    k: int
    itemsize: int = 2
    out_itemsize: int = 2
    b_k_major: bool = True
    on_lines: bool = True  # the rows of both operands start on L2's lines of 128 B
    promote: bool = False
    has_epilogue: bool = False


class Costs(NamedTuple):
    """In cycles of a multiprocessor, fitted to timings on an H100. A row is 128 B of a tile."""

    step: float = 250  # the least that a step along K takes
    row_in: float = 1.8  # a row's arrival in shared memory
    row_outside: float = 5  # more for one that TMA fills with zeros
    row_from_l2: float = 0.018  # of the bandwidth that all share
    off_line: float = 1.8  # the factor on that for rows which straddle two lines
    byte_from_memory: float = 5e-4
    stored: float = 0.04  # an element of the result
    narrow_box: float = 60  # more for each box of it
    epilogue: float = 0.05
    gathered: float = 0.1  # an element that another block has added up
    split: float = 500
    promotion: float = 60  # a step's sums, with two consumers
    sharpness: float = 6  # how nearly the slowest unit alone sets the pace
    idle_gain: float = 0.2  # the share of idle multiprocessors' time that a higher clock wins back


COSTS = Costs()


@functools.lru_cache(maxsize=1024)
def choose(problem: Problem, sm_count: int, shared_bytes: int) -> Config:
    return min(candidates(problem, sm_count, shared_bytes), key=lambda config: cycles(config, problem, sm_count))


def candidates(problem: Problem, sm_count: int, shared_bytes: int) -> Iterator[Config]:
    for (rows, consumers, widths), sharing, turns in itertools.product(_TILES, _SHARINGS, (False, True)):
        for columns in widths:
            config = Config(rows, columns, consumers, turns, **sharing)
            several = problem.batch * math.prod(config.tiles(problem.m, problem.n)) > config.clusters_at_once(sm_count)
            sums = config.consumer_rows * columns // 128
            spare = _FREE_REGISTERS[consumers] - sums * (1 + problem.promote)
            if (
                spare < 0
                or (consumers == 3 and not problem.promote)
                or (columns % 64 and not problem.b_k_major)
                or (turns and not (several and problem.has_epilogue and consumers == 2))
                or (config.splits > 1 and (several or config.splits < consumers))
            ):
                continue
            defers = (
                several and columns > 64 and not (turns or problem.promote) and sums * problem.out_itemsize <= 4 * spare
            )
            config = config._replace(defers=defers).fitted(problem.itemsize, problem.out_itemsize, shared_bytes)
            if config.stages >= _MIN_STAGES:
                yield config


def cycles(config: Config, problem: Problem, sm_count: int, costs: Costs = COSTS) -> float:
    def slowest(*times: float) -> float:
        return sum(time**costs.sharpness for time in times) ** (1 / costs.sharpness)

    batch, m, n, k = problem[:4]
    rows, columns = config.rows, config.columns
    (down, across), at_once = config.tiles(m, n), config.clusters_at_once(sm_count)
    count = batch * down * across
    waves, busy = -(-count // at_once), min(count, at_once) * config.blocks

    rows_outside = min(rows, -m % (rows * config.cluster_rows)) / min(waves, down)
    columns_outside = min(columns, -n % (columns * config.cluster_columns)) / min(waves, across)
    arriving = costs.row_in * (rows + columns) + costs.row_outside * max(rows_outside, columns_outside)
    fetched = busy * (rows / config.cluster_columns + columns / config.cluster_rows)
    multiplying = rows * columns * ROW_BYTES / 4096 + costs.promotion * (problem.promote and config.consumers < 3)
    step = slowest(
        multiplying, costs.step, arriving, costs.row_from_l2 * fetched * (problem.on_lines or costs.off_line)
    )

    storing = costs.stored * rows * columns + costs.narrow_box * columns / config.store_columns
    finishing = costs.epilogue * rows * columns * problem.has_epilogue
    products = max(1, -(-k // (config.depth * config.splits))) * step
    if config.turns:
        each_tile = max(products, storing + finishing)
    else:
        each_tile = finishing + (max(products, storing) if config.defers else products + storing)
    total = each_tile * (waves - costs.idle_gain * (waves - count / at_once) * (waves > 1))
    total += storing * (config.turns or config.defers) + finishing * config.turns
    if config.splits > 1:
        total += costs.split + costs.gathered * (config.splits - 1) * config.consumer_rows * columns
    moved = batch * ((m + n) * k * problem.itemsize + m * n * problem.out_itemsize)
    return slowest(total, costs.byte_from_memory * moved)
