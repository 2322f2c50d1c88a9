"""Tile schedules for persistent kernels: which block works on which tile, and in what order.

A schedule is a struct. A kernel makes it once, and its producer and its consumers each loop over it with
`for tile in work`. They are written in the language of kernels, so you can copy one and change it.
"""

from typing import Any, NamedTuple

from numba import cuda, int32, int64, uint32

from .._api.jit import jit
from .._numba.types import Constant
from . import mbarrier, tiles, warpgroup

__all__ = ["Banded", "Causal", "Grouped", "Queue", "StreamK", "queued"]

_DRAWN_AHEAD = 2

_in_32_bits: Any = jit(device=True, forceinline=True, default_bits=32)  # whatever the kernel has


@_in_32_bits
def _in_bands(number: int, along: int, sideways: int, band: int) -> tuple[Any, Any]:
    """How far along and how far sideways a tile lies. Tiles run back and forth along bands of `band` tiles' width."""
    which, within = divmod(uint32(number), uint32(band * along))
    step, lane = divmod(within, uint32(min(sideways - int32(which) * band, band)))
    return along - 1 - int32(step) if which & 1 else int32(step), int32(which) * band + int32(lane)


class Banded(NamedTuple):
    """The tiles of `batches` matrices of `m` x `n`, in a swizzled order, so that the tiles in progress share L2.

    Each tile of a loop has `origin`. The schedule itself has that of the block's first tile, for a kernel that has a
    block for each.

    Attributes:
        tile: The rows and columns of one block's tile.
        band: The height of a band, in tiles, or its width if `by_rows`.
        cluster: The blocks of a cluster that lie above each other, that lie side by side, and that share one tile, as
            in split-K. Blocks that share a tile do nothing else.
        by_rows: Whether neighbouring clusters lie side by side, and so share rows.
        turn: The first of the block's tiles that this loop takes.
        turns: It takes every `turns`-th of them. Ping-pong consumers each set these two with `_replace`.
    """

    m: int
    n: int
    tile: Constant
    batches: int = 1
    band: int = 8
    cluster: Constant = (1, 1, 1)
    by_rows: Constant = False
    turn: int = 0
    turns: int = 1

    @property
    @_in_32_bits
    def _position(self) -> tuple[Any, Any, Any]:
        """The number of the cluster's tile, and the tiles down and across a matrix."""
        blocks = self.cluster[0] * self.cluster[1] * self.cluster[2]
        height, width = self.tile[0] * self.cluster[0], self.tile[1] * self.cluster[1]
        number = int32(uint32(cuda.blockIdx.x) // blocks) + self.turn * int32(uint32(cuda.gridDim.x) // blocks)
        return number, int32((uint32(self.m) + (height - 1)) // height), int32((uint32(self.n) + (width - 1)) // width)

    @_in_32_bits
    def __next__(self) -> tuple[Any, Any, Any]:
        number, down, across = self._position
        return number < self.batches * down * across, self, self._replace(turn=self.turn + self.turns)

    @property
    @_in_32_bits
    def origin(self) -> tuple[Any, Any, Any]:
        """The batch, the first row and the first column of this block's tile. It costs three divisions."""
        number, down, across = self._position
        batch, within = divmod(uint32(number), uint32(down * across))
        if self.by_rows:
            row, column = _in_bands(within, down, across, self.band)
        else:
            column, row = _in_bands(within, across, down, self.band)
        above, beside = self.cluster[0], self.cluster[1]
        rank = uint32(cuda.blockIdx.x)
        top, left = row * above + int32(rank % above), column * beside + int32(rank // above % beside)
        return int32(batch), top * self.tile[0], left * self.tile[1]


class Grouped(NamedTuple):
    """The tiles of a matrix of `m` x `n` whose rows fall into groups, where no tile spans two groups.

    Each tile of a loop has `origin`, its `group`, and the row at which that group has its `end`. Rows past the last
    offset form one more group, whose number is `len(offsets)`.

    Attributes:
        offsets: An array with the end of each group. One counts as no less than the one before it, and at most `m`.
        tile: The rows and columns of one block's tile.
        band: The height of a band of the swizzled order, in tiles.
        cluster: The blocks of a cluster, which lie side by side.
    """

    offsets: Any
    m: int
    n: int
    tile: Constant
    band: int = 16
    cluster: Constant = 1
    group: int = -1
    start: int = 0
    end: int = 0
    passed: int = 0  # the tiles of earlier groups, less those of earlier waves

    @property
    @_in_32_bits
    def _position(self) -> tuple[Any, Any, Any]:
        """The number of the cluster's tile within its group, and the tiles down and across that group."""
        height, width = self.tile[0], self.tile[1] * self.cluster
        down, across = (uint32(self.end - self.start) + (height - 1)) // height, (uint32(self.n) + (width - 1)) // width
        return int32(uint32(cuda.blockIdx.x) // self.cluster) - self.passed, int32(down), int32(across)

    @_in_32_bits
    def __next__(self) -> tuple[Any, Any, Any]:
        tile, groups = self, int32(len(self.offsets))
        number, down, across = tile._position
        while number >= down * across and tile.group < groups:
            group = tile.group + 1
            end = int32(min(max(self.offsets[uint32(group)], tile.end), self.m) if group < groups else self.m)
            tile = tile._replace(group=group, start=tile.end, end=end, passed=tile.passed + down * across)
            number, down, across = tile._position
        following = tile._replace(passed=tile.passed - int32(uint32(cuda.gridDim.x) // self.cluster))
        return number < down * across, tile, following

    @property
    @_in_32_bits
    def origin(self) -> tuple[Any, Any]:
        """The first row and the first column of this block's tile."""
        number, down, across = self._position
        column, row = _in_bands(number, across, down, self.band)
        return self.start + row * self.tile[0], (column * self.cluster + cuda.blockIdx.x % self.cluster) * self.tile[1]


class Causal(NamedTuple):
    """The tiles of `rows` queries in each head of attention, ordered so that blocks get equal work under a causal mask.

    Each tile of a loop has `origin`. Tiles are counted from the end of the queries, rounded up to a multiple of 64.
    So the one that is not full starts before row 0, where a causal tile costs least.

    Attributes:
        heads: The heads of one batch.
        section: The heads whose tiles run together, so that their keys stay in L2.
        balanced: False leaves every section in one order, which suits attention with no mask.
    """

    batches: int
    heads: int
    queries: int
    rows: Constant
    section: int = 1
    balanced: Constant = True
    wave: int = 0

    @property
    @_in_32_bits
    def _number(self) -> Any:
        """That of this block's tile. Waves sweep over the blocks back and forth."""
        block = cuda.gridDim.x - 1 - cuda.blockIdx.x if self.wave & 1 else cuda.blockIdx.x
        return uint32(self.wave * cuda.gridDim.x + block)

    @property
    @_in_32_bits
    def _tiles_per_head(self) -> Any:
        return (uint32(self.queries) + (self.rows - 1)) // self.rows

    @property
    @_in_32_bits
    def tile_count(self) -> int:
        """The tiles of all blocks."""
        return uint32(self.batches * self.heads) * self._tiles_per_head

    @_in_32_bits
    def __next__(self) -> tuple[Any, Any, Any]:
        return self._number < self.tile_count, self, self._replace(wave=self.wave + 1)

    @property
    @_in_32_bits
    def origin(self) -> tuple[Any, Any, Any]:
        """The batch, the head and the first row of this block's tile."""
        return self.origin_of(self._number)

    @_in_32_bits
    def origin_of(self, number: int) -> tuple[Any, Any, Any]:
        """The same for any tile of the order, for a kernel whose blocks draw their numbers from a counter."""
        per_head, size = self._tiles_per_head, uint32(self.section)
        section, within = divmod(uint32(number), size * per_head)
        heads_left = uint32(self.batches * self.heads) - section * size
        rank, head = divmod(within, min(size, heads_left))
        # The last section goes from long tiles to short ones, the one before it from short to long, and so on.
        if self.balanced and ((heads_left - 1) // size) & 1:
            rank = per_head - 1 - rank
        batch, head = divmod(section * size + head, uint32(self.heads))
        return int32(batch), int32(head), ((self.queries + 63) & -64) - int32(rank + 1) * self.rows


class Queue(NamedTuple):
    """The tiles of a `Causal` order, where each block draws its next one from a counter. `queued` makes it.

    It balances tiles whose lengths are not known beforehand. A block may also wait for work on earlier tiles, since
    the blocks that drew those are running. Each tile of a loop has `origin`, its `number`, and the `wave` that counts
    the block's tiles.

    Attributes:
        draws: One thread of each block sets it with `_replace`. Its loop hands each number on to those of the others.
    """

    order: Any
    counter: Any
    numbers: Any
    filled: Any
    read: Any
    draws: Any = False
    number: int = 0
    wave: int = 0

    @_in_32_bits
    def __next__(self) -> tuple[Any, Any, Any]:
        lap, slot = divmod(uint32(self.wave), _DRAWN_AHEAD)
        if self.draws:
            number = int32(cuda.atomic.add(self.counter, 0, 1))
            mbarrier.wait(self.read[slot], (lap + 1) & 1)
            self.numbers[slot] = number
            mbarrier.arrive(self.filled[slot])
        else:
            mbarrier.wait(self.filled[slot], lap & 1)
            number = self.numbers[slot]
            cuda.syncwarp()
            if warpgroup.lane() == 0:
                mbarrier.arrive(self.read[slot])
        return number < self.order.tile_count, self._replace(number=number), self._replace(wave=self.wave + 1)

    @property
    @_in_32_bits
    def origin(self) -> tuple[Any, Any, Any]:
        """The batch, the head and the first row of this block's tile."""
        return self.order.origin_of(self.number)


@_in_32_bits
def queued(order: Causal, counter: Any, warps: Constant) -> Any:
    """Returns a `Queue` for one thread that draws and `warps` whole warps. Every thread of the block calls it.

    `counter` is an array of int32, whose first element is 0 when the kernel starts. With None, it returns `order`.
    """
    if counter is None:
        return order
    numbers, filled = (
        tiles.allocate((_DRAWN_AHEAD,), int32, fences=False),
        mbarrier.allocate(1, _DRAWN_AHEAD, sync=False),
    )
    return Queue(order, counter, numbers, filled, mbarrier.allocate(warps, _DRAWN_AHEAD))


class StreamK(NamedTuple):
    """The tiles of a matrix of `m` x `n`, each of `steps` along K, of which every block gets an equal run of steps.

    Each part of a loop has `origin`, and the steps from `first` up to `stop` of that tile. A tile whose steps fall to
    several blocks is the sum of their parts, which the kernel adds up, for example with `tma.reduce`.

    Attributes:
        tile: The rows and columns of one block's tile.
        band: The height of a band of the swizzled order, in tiles.
    """

    m: int
    n: int
    steps: int
    tile: Constant
    band: int = 8
    number: int = -1  # of the tile, or -1 before the first
    first: int = 0
    stop: int = 0

    @property
    @_in_32_bits
    def _tiles(self) -> tuple[Any, Any]:
        return int32((self.m + self.tile[0] - 1) // self.tile[0]), int32((self.n + self.tile[1] - 1) // self.tile[1])

    @_in_32_bits
    def __next__(self) -> tuple[Any, Any, Any]:
        down, across = self._tiles
        steps = int64(self.steps)
        share, extra = divmod(steps * down * across, cuda.gridDim.x)
        start = share * cuda.blockIdx.x + min(cuda.blockIdx.x, extra)
        end = start + share + (cuda.blockIdx.x < extra)
        number = int32(start // max(steps, 1)) if self.number < 0 else self.number + 1
        first, stop = max(start - number * steps, 0), min(end - number * steps, steps)
        part = self._replace(number=number, first=int32(first), stop=int32(stop))
        return first < stop, part, part

    @property
    @_in_32_bits
    def origin(self) -> tuple[Any, Any]:
        """The first row and the first column of the tile."""
        down, across = self._tiles
        column, row = _in_bands(self.number, across, down, self.band)
        return row * self.tile[0], column * self.tile[1]

    @property
    @_in_32_bits
    def is_whole(self) -> bool:
        """Whether this block has all the steps of the tile."""
        return self.stop - self.first == self.steps
