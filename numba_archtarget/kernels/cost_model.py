"""The cost model of Hopper's GEMM. Of the tilings that suit a problem, it chooses the one with the lowest estimate.

`benchmarks/fit_cost_model.py` fits its costs to timings.
"""

import functools
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from . import split_k
from .candidates import Candidate, Kind, candidates
from .capacity import Capacity
from .tiling import ROW_BYTES, Config

_SECTOR_BYTES = 32
_SHARPNESS = 8  # how nearly the slowest unit of an SM alone sets its pace
# Not fitted: the cycles of an epilogue for each element, and of a step's promotion of fp8 sums.
_EPILOGUE, _PROMOTION = 0.15, 19


class Problem(NamedTuple):
    """What the choice of a tiling depends on. The last three are each array's `skew`."""

    kind: Kind
    batch: int
    m: int
    n: int
    k: int
    a_skew: float = 0
    b_skew: float = 0
    c_skew: float = 0


class Costs(NamedTuple):
    """In cycles of an SM, or as factors. A row is 128 B of a tile."""

    launch: float = 2350
    first_row: float = 6.28  # of the first stage
    cluster: float = 230
    # A step along K takes as long as the slowest of the tensor cores, the pipeline, TMA and L2.
    product: float = 0.0277  # an element of the tile
    row_moved: float = 0.187  # the power that a row takes on its way to the tensor cores
    power: float = 0.213  # the share by which a GPU full of products slows its clock
    step: float = 124
    latency: float = 1510  # of a stage, which the other stages hide
    sharer_latency: float = 191  # more for each block that must release it
    row_asked: float = 1.48  # by this block
    row_sent: float = 0.87  # more for one that it multicasts
    row_at_edge: float = 0.544  # more for one that TMA fills with zeros
    skewed: float = 0.653  # more for a skewed one
    crowded: float = 0.675  # the share that is added once both SMs of a TPC load
    row_skewed: float = 0.0337  # these two are paid for the rows of all blocks
    row_outside: float = 0.0404
    # A tile's end.
    tile: float = 566
    box: float = 88.6  # of 64 rows of the result
    skewed_store: float = 0.000198  # these two are paid for the elements of all blocks
    narrow_store: float = 1.12e-05
    overlapped: float = 0.287  # the share of waiting that is left when two blocks or consumers take turns
    split: float = 226
    gathered: float = 0.123  # an element that another block of the cluster has added up
    # The whole GPU.
    idle_gain: float = 0.277  # the share of idle SMs' time in the last wave that the others win back
    byte: float = 0.000552  # from or to DRAM
    memory_sharpness: float = 2.44
    sum_start: float = 1580  # the kernel that adds up parts of K
    sum_byte: float = 0.000852


COSTS = Costs()


def skew(pitch: int) -> float:
    """0 for rows that start on L2's lines, 1 for those that do not even start on its sectors, and else a half."""
    return (pitch % ROW_BYTES > 0) / 2 + (pitch % _SECTOR_BYTES > 0) / 2


def choose(problem: Problem, capacity: Capacity) -> tuple[Config, int]:
    """The tiling, and the number of parts of K."""
    listed, table = _table(problem.kind, capacity)
    estimates, parts = cycles(table, problem, COSTS)
    best = estimates.argmin()
    return listed[best].config, int(parts[best])


@functools.cache
def _table(kind: Kind, capacity: Capacity) -> tuple[list[Candidate], SimpleNamespace]:
    listed = list(candidates(kind, capacity.shared_bytes))
    return listed, tabulate(listed, kind, capacity, COSTS)


def tabulate(listed: Sequence[Candidate], kind: Kind, capacity: Capacity, costs: Costs) -> SimpleNamespace:
    """What the estimate needs of the candidates as arrays, since a loop over them would take too long."""
    terms = [_terms(candidate, kind, capacity, costs) for candidate in listed]
    arrays = {name: np.array([each[name] for each in terms], float).T.copy() for name in terms[0]}
    return SimpleNamespace(**arrays, sm_count=capacity.sm_count)


def _terms(candidate: Candidate, kind: Kind, capacity: Capacity, costs: Costs) -> dict[str, Any]:
    """The parts of a candidate's estimate that do not depend on the sizes. A pair is for the problem's M and N."""
    (config, is_parted), sm_count = candidate, capacity.sm_count
    rows, columns, own = config.rows, config.columns, config.consumer_rows * config.columns
    loaded = config.loaded_columns(kind.is_k_major(config))
    asked = rows / config.cluster_columns, loaded / config.cluster_rows
    sent = asked[0] * (config.cluster_columns > 1) + asked[1] * (config.cluster_rows > 1)
    sides = {
        "tile": (rows, columns),
        "span": (rows * config.cluster_rows, columns * config.cluster_columns),
        "asked": asked,
        "least_skew": (0, (loaded > columns) / 2),  # such tiles start between lines
    }
    row_bytes = ROW_BYTES if config.transposed else config.store_columns * (4 if is_parted else kind.out_itemsize)
    epilogue = _EPILOGUE * rows * columns * (kind.has_epilogue and not is_parted)
    starting = costs.launch + costs.first_row * (rows + loaded) + costs.cluster * math.log2(config.blocks)
    gathering = (costs.split + costs.gathered * (config.splits - 1) * own) * (config.splits > 1)
    takes_turns = config.turns or config.resident > 1
    return {
        **{name: pair[::-1] if config.transposed else pair for name, pair in sides.items()},
        "depth": config.depth * config.splits,
        "blocks": config.blocks,
        "at_once": capacity.clusters[config.blocks - 1],
        "most_waves": 1 if config.splits > 1 or is_parted else math.inf,
        "is_parted": is_parted,
        "multiplying": costs.product * rows * columns
        + costs.row_moved * (rows + sum(asked))
        + _PROMOTION * kind.promote,
        "waiting": max(costs.step, (costs.latency + costs.sharer_latency * (config.sharers - 1)) / config.stages),
        "issuing": costs.row_asked * sum(asked) + costs.row_sent * sent,
        "stored": rows * columns / config.splits,
        "narrowness": costs.narrow_store * (ROW_BYTES / row_bytes - 1),
        "ending": costs.box * own / (64 * config.store_columns) + epilogue * (not config.turns),
        "hidden": epilogue * config.turns,
        "uncrowded": sm_count // 2 if config.blocks == 1 else sm_count * 5 // 11,  # clusters are spread less evenly
        "overlap": 1 - (costs.overlapped if takes_turns else 1),
        "once": starting + gathering + epilogue * config.turns,
    }


def cycles(table: SimpleNamespace, problem: Problem, costs: Costs) -> tuple[Any, Any]:
    """Each candidate's estimate, which is infinite where it does not suit the sizes, and its parts of K."""
    kind, batch, m, n, k, a_skew, b_skew, c_skew = problem
    lengths, skews = (np.array(pair, float)[..., None] for pair in ((m, n), (a_skew, b_skew)))
    tiles, steps = np.ceil(lengths / table.span), np.ceil(k / table.depth)
    count = tiles[0] * tiles[1] * batch
    parts = split_k.parts(steps, table.is_parted * table.at_once / count)
    count, steps, is_parted = count * parts, np.ceil(steps / parts), parts > 1
    exact_waves = count / table.at_once
    waves = np.ceil(exact_waves)
    busy, later = np.minimum(count, table.at_once) * table.blocks, waves > 1

    spanned, skews = tiles * table.span, np.maximum(skews, table.least_skew)
    inside = lengths / spanned
    # One wave waits for the block at the edge. Over several, the edges spread out.
    at_edge = np.minimum(1, (spanned - lengths) / table.tile) / np.minimum(waves, tiles)
    by_row = np.array([costs.skewed * skews + costs.row_at_edge * at_edge, inside * skews, 1 - inside]) * table.asked
    slowed, fetching, filling = by_row[:, 0] + by_row[:, 1]
    working_sms, waiting = busy * inside[0] * inside[1], 1 - table.overlap * later
    step = _slowest(
        _SHARPNESS,
        table.multiplying * (1 + costs.power / table.sm_count * working_sms),
        table.waiting * waiting,
        (table.issuing + slowed) * (1 + costs.crowded * (busy > table.uncrowded)),
        busy * costs.row_skewed * fetching,
        busy * costs.row_outside * filling,
    )

    mainloop = steps * step
    ending = table.ending + working_sms * table.stored * (table.narrowness + costs.skewed_store * (c_skew == 1))
    later_tiles = (waves - 1 - costs.idle_gain * (waves - exact_waves)) * later
    working = mainloop + later_tiles * (np.maximum(mainloop, table.hidden) + (ending + costs.tile) * waiting)
    moved = batch * ((m + n) * k * kind.itemsize + m * n * kind.out_itemsize)
    summing = is_parted * (costs.sum_start + costs.sum_byte * 4 * batch * m * n * parts)
    estimates = table.once + ending + summing + _slowest(costs.memory_sharpness, working, costs.byte * moved)
    return np.where((waves <= table.most_waves) & (is_parted == table.is_parted), estimates, np.inf), parts


def _slowest(sharpness: float, first: Any, *others: Any) -> Any:
    """A maximum that the runners-up raise a little, since units which work side by side hold each other up."""
    return sum((time**sharpness for time in others), first**sharpness) ** (1 / sharpness)
