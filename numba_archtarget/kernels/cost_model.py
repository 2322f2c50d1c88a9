"""The cost model of Hopper's GEMM. Of all tilings that suit a problem, it chooses the one with the lowest estimate."""

import functools
import itertools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from . import split_k
from .tiling import MIN_STAGES, Config

# The rows of a tile, its consumers, and its widths. Each width that is used costs a compile.
_TILES = (
    (128, 2, (32, 64, 80, 96, 112, 128, 144, 160, 176, 192, 208, 224, 256)),
    (64, 1, (32, 64, 96, 128, 192)),
    (256, 2, (128, 144, 160, 176)),
    (192, 3, (64, 96, 128, 160, 192)),
)
_CLUSTERS = ((1, 1, 1), (2, 1, 1), (1, 2, 1), *((1, 1, splits) for splits in (2, 3, 4, 6, 8)))
_PARTED = (Config(64, 64, 1), Config(128, 128), Config(128, 256))  # the tilings for split-K through a workspace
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
    """In cycles of an SM, fitted to timings on an H100. A row is 128 B of a tile."""

    step: float = 290  # the least that a step along K takes
    row_shared: float = 0.75  # a row's way into or out of shared memory
    row_issued: float = 1  # one that this block asks for
    row_filled: float = 3.1  # one beyond the edge, which TMA fills with zeros
    # These three take from what all SMs share.
    row_from_l2: float = 0.02
    row_outside: float = 0.042
    byte_from_memory: float = 0.00054
    asked_again: float = 0.66  # the share of its cost that a row keeps when neighbours ask for it together
    off_line: float = 1.8  # the factor for rows that straddle two lines
    stored: float = 0.1  # an element of a consumer's result
    box: float = 210  # more for each box of it
    epilogue: float = 0.15  # an element
    gathered: float = 0.21  # an element that another block has added up
    split: float = 800
    cluster: float = 1100
    first_row: float = 3  # of the first stage
    promotion: float = 19  # a step's sums, with two consumers
    sharpness: float = 4.3  # how nearly the slowest unit alone sets the pace
    memory_sharpness: float = 3.1
    idle_gain: float = 0.077  # the share of idle SMs' time that a higher clock wins back


COSTS = Costs()


class Candidate(NamedTuple):
    """A tiling, and when it may be chosen."""

    config: Config
    for_one_wave: bool
    for_several: bool
    is_parted: bool = False  # its blocks take parts of K, and a second kernel adds up their results


def choose(problem: Problem, sm_count: int, shared_bytes: int) -> tuple[Config, int]:
    """The tiling, and the number of parts of K."""
    listed, table = _table(Problem(0, 0, 0, 0, *problem[4:]), sm_count, shared_bytes)
    estimates, parts = cycles(table, problem)
    best = estimates.argmin()
    return listed[best].config, int(parts[best])


def candidates(problem: Problem, shared_bytes: int) -> Iterator[Candidate]:
    """All that suit the problem's types and layouts, whatever its sizes."""

    def spare(config: Config) -> int:
        return _FREE_REGISTERS[config.consumers] - config.consumer_rows * config.columns // 128 * (1 + problem.promote)

    for (rows, consumers, widths), cluster, turns in itertools.product(_TILES, _CLUSTERS, (False, True)):
        for columns in widths:
            config = Config(rows, columns, consumers, turns, *cluster)
            config = config.fitted(problem.itemsize, problem.out_itemsize, shared_bytes)
            if (
                spare(config) < 0
                or (columns % 64 and not problem.b_k_major)
                or (turns and not (problem.has_epilogue and spare(config) > 0))
                or config.stages < MIN_STAGES
                or config.faults()
            ):
                continue
            has_room = config.consumer_rows * columns // 128 * problem.out_itemsize <= 4 * spare(config)
            defers = has_room and columns > 64 and not (turns or problem.promote or config.splits > 1)
            yield Candidate(config, not turns, config.splits == 1 and not defers)
            if defers:
                yield Candidate(config._replace(defers=True), False, True)
    for config in _PARTED:
        if spare(config) >= 0:
            yield Candidate(config.fitted(problem.itemsize, 4, shared_bytes), True, False, True)


@functools.cache
def _table(problem: Problem, sm_count: int, shared_bytes: int) -> tuple[list[Candidate], SimpleNamespace]:
    """The candidates, and what the estimate needs of them as arrays, since a loop over them takes milliseconds."""
    listed = list(candidates(problem, shared_bytes))
    terms = [_terms(candidate, problem, sm_count) for candidate in listed]
    return listed, SimpleNamespace(**{name: np.array([each[name] for each in terms]) for name in terms[0]})


def _terms(candidate: Candidate, problem: Problem, sm_count: int) -> dict[str, float]:
    """The parts of a candidate's estimate that do not depend on the sizes."""
    config, *conditions = candidate
    rows, columns, own = config.rows, config.columns, config.consumer_rows * config.columns
    multiplying = rows * columns / 32 + COSTS.promotion * (problem.promote and config.consumers < 3)
    in_shared = COSTS.row_shared * (2 * rows + columns * (1 + rows // 64))
    storing = COSTS.stored * own + COSTS.box * own / (64 * config.store_columns)
    ending = storing + COSTS.epilogue * rows * columns * (problem.has_epilogue and not candidate.is_parted)
    starting = COSTS.first_row * (rows + columns) + COSTS.cluster * (config.blocks > 1)
    gathering = (COSTS.split + COSTS.gathered * (config.splits - 1) * own) * (config.splits > 1)
    sizes = {
        "rows": rows,
        "columns": columns,
        "height": rows * config.cluster_rows,
        "width": columns * config.cluster_columns,
        "depth": config.depth * config.splits,
        "of_a": rows / config.cluster_columns,  # the rows that one block asks for
        "of_b": columns / config.cluster_rows,
        "blocks": config.blocks,
        "at_once": config.clusters_at_once(sm_count),
        "band": config.band(sm_count),
        "least_step": _slowest(COSTS.sharpness, multiplying, COSTS.step, in_shared),
        "ending": ending,
        "hidden": ending if config.turns else storing * config.defers,
        "once": starting + gathering + ending,
    }
    flags = dict(zip(Candidate._fields[1:], conditions, strict=True), by_rows=config.by_rows)
    return {name: float(size) for name, size in sizes.items()} | flags


def cycles(table: SimpleNamespace, problem: Problem) -> tuple[Any, Any]:
    """Each candidate's estimate, which is infinite where it does not suit the sizes, and its parts of K."""
    batch, m, n, k = problem[:4]
    down, across, steps = np.ceil(m / table.height), np.ceil(n / table.width), np.ceil(max(k, 1) / table.depth)
    count = batch * down * across
    parts = np.where(table.is_parted, split_k.parts(steps, table.at_once / count), 1)
    count, steps = count * parts, np.ceil(steps / parts)
    waves = np.ceil(count / table.at_once)
    busy = np.minimum(count, table.at_once) * table.blocks
    mainloop = steps * _step_cycles(table, problem, down, across, waves, busy)
    later_tiles = (waves - 1 - COSTS.idle_gain * (waves - count / table.at_once)) * (waves > 1)
    working = mainloop + later_tiles * (np.maximum(mainloop, table.hidden) + table.ending - table.hidden)
    moved = batch * ((m + n) * k * problem.itemsize + m * n * problem.out_itemsize)
    estimates = table.once + _slowest(COSTS.memory_sharpness, working, COSTS.byte_from_memory * moved)
    suits = np.where(waves > 1, table.for_several, table.for_one_wave)
    return np.where(
        suits & (table.is_parted == (parts > 1)), estimates + split_k.cycles(parts, 4 * batch * m * n), np.inf
    ), parts


def _step_cycles(table: SimpleNamespace, problem: Problem, down: Any, across: Any, waves: Any, busy: Any) -> Any:
    spanned_m, spanned_n = down * table.height, across * table.width
    inside_a, inside_b = table.of_a * problem.m / spanned_m, table.of_b * problem.n / spanned_n
    inside, asked = inside_a + inside_b, table.of_a + table.of_b
    neighbours = np.where(table.by_rows, across, down)
    is_alone = neighbours == 1  # then the next tiles lie in the other direction
    common = np.where(table.by_rows ^ is_alone, inside_a, inside_b)
    sharers = np.minimum(np.where(is_alone, down * across, neighbours), table.band)
    straddling = 1 if problem.on_lines else COSTS.off_line
    spared = common * (1 - COSTS.asked_again) * (1 - 1 / sharers)
    fetching = busy * (COSTS.row_from_l2 * straddling) * (inside - spared)
    filling = busy * COSTS.row_outside * np.maximum(asked - inside, 0)
    # One wave waits for the block at the edge. Over several, the edges spread out.
    at_edge = np.maximum(
        np.minimum(1, (spanned_m - problem.m) / table.rows) * table.of_a / np.minimum(waves, down),
        np.minimum(1, (spanned_n - problem.n) / table.columns) * table.of_b / np.minimum(waves, across),
    )
    issuing = COSTS.row_issued * straddling * asked + COSTS.row_filled * at_edge
    return _slowest(COSTS.sharpness, table.least_step, issuing, fetching, filling)


def _slowest(sharpness: float, *times: Any) -> Any:
    """A maximum that the runners-up raise a little, since units which work side by side hold each other up."""
    return sum(time**sharpness for time in times) ** (1 / sharpness)
