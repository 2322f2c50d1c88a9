"""How a matrix product is cut up on Hopper, and the rule that chooses."""

import math
from typing import NamedTuple

ROW_BYTES = 128  # of a tile along K: the widest swizzle
_BARRIER_ROOM = 256
_MAX_STAGES = 12


class Config(NamedTuple):
    """One block's tile, and how its warpgroups and its cluster share the work."""

    rows: int
    columns: int
    consumers: int = 2
    turns: bool = False  # consumers take whole tiles in turn, instead of some rows of each
    cluster_rows: int = 1  # blocks above each other, which share B
    cluster_columns: int = 1  # or beside each other, which share A
    splits: int = 1  # or on one tile, each with a part of K
    hint: str | None = None
    # `fitted` sets the rest.
    depth: int = 0
    stages: int = 0
    store_columns: int = 0
    slots: int = 0  # boxes of the result that each consumer has room for

    @property
    def threads(self) -> int:
        return 128 * (1 + self.consumers)

    @property
    def team(self) -> int:
        """The consumers that work on one tile."""
        return 1 if self.turns else self.consumers

    @property
    def consumer_rows(self) -> int:
        return self.rows // self.team

    @property
    def sharers(self) -> int:
        return self.cluster_rows * self.cluster_columns

    @property
    def blocks(self) -> int:
        return self.sharers * self.splits

    @property
    def producer_registers(self) -> int:
        return 40 if self.consumers == 2 else 32

    @property
    def consumer_registers(self) -> int:
        return 232 if self.consumers == 2 else 160

    def tiles(self, m: int, n: int) -> tuple[int, int]:
        """The clusters' tiles down and across one matrix."""
        return -(-m // (self.rows * self.cluster_rows)), -(-n // (self.columns * self.cluster_columns))

    def fitted(self, itemsize: int, out_itemsize: int, shared_bytes: int) -> "Config":
        """With as many stages as shared memory holds, and the rest of it for the result."""
        store_columns = math.gcd(self.columns, ROW_BYTES // out_itemsize)
        slot_bytes = self.consumers * 64 * store_columns * out_itemsize
        stage_bytes = (self.rows + self.columns) * ROW_BYTES
        room = shared_bytes - _BARRIER_ROOM - (self.splits - 1) * self.consumer_rows * self.columns * 4
        boxes = self.consumer_rows // 64 * self.columns // store_columns
        stages = self.stages or min((room - min(2, boxes) * slot_bytes) // stage_bytes, _MAX_STAGES)
        slots = min((room - stages * stage_bytes) // slot_bytes, boxes)
        return self._replace(depth=ROW_BYTES // itemsize, stages=stages, store_columns=store_columns, slots=slots)


class Problem(NamedTuple):
    """What the choice of a tiling depends on."""

    batch: int
    m: int
    n: int
    k: int
    itemsize: int = 2
    out_itemsize: int = 2
    a_k_major: bool = True
    b_k_major: bool = True
    promote: bool = False
    has_epilogue: bool = False


def clusters_at_once(sm_count: int, blocks: int) -> int:
    return sm_count // blocks


def choose(problem: Problem, sm_count: int) -> Config:
    return Config(128, 128 if problem.promote else 256, cluster_rows=2)
