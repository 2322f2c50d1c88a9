"""The GEMM of float64 and complex128, by the tensor cores' float64 `mma.sync` (DMMA). It needs sm_90 or later.

It also takes float32 and complex64, whose products are then exact, and whose sums are rounded only at the end.
Each block has a producer warp of its own, without which the loads hold up all the other warps.
"""

from typing import Any, NamedTuple

from numba import float32, float64, int32, uint64

import numba_archtarget as nat
from numba_archtarget import static_range
from numba_archtarget.device import (
    epilogue,
    fragments,
    griddepcontrol,
    memory,
    mma,
    pipeline,
    reductions,
    schedules,
    tiles,
    warpgroup,
)
from numba_archtarget.device.loops import dynamic_range

RUN = 16  # reals along K, which the lanes of a warp share out in an order of their own


class Config(NamedTuple):
    """One block's tile of `rows` x `columns`, that of each of its warps, and the `stages` of its pipeline.

    A complex element counts as two columns.
    """

    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    stages: int
    depth: int = 16  # of a tile along K. Its reals are a multiple of `RUN`.
    transposed: bool = False  # the tiles are those of `b.T @ a.T`
    resident: int = 1  # blocks that share an SM

    @property
    def threads(self) -> int:
        """The threads of a block. Eight warps need the registers that a producer warpgroup gives up."""
        return 384 if self.warps == 8 else 32 * (self.warps + 1)

    @property
    def warps(self) -> int:
        """The warps of a block."""
        return (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    def stage_bytes(self, itemsize: int, reals: int) -> int:
        """Returns the shared memory of one stage, for elements of `itemsize` bytes that have this many `reals`."""
        return (self.rows + self.columns // reals) * self.depth * itemsize


class Problem(NamedTuple):
    """The sizes of one launch, each an int32."""

    first_step: Any  # along K. With K = 0 the only step lies beyond the maps, and adds zeros.
    steps: Any  # of each block
    parts: Any  # of K. Each gives a matrix of its own, next to the other parts of its batch.
    a_batched: Any  # 0 if all batches share one matrix, else 1
    b_batched: Any


class Form(NamedTuple):
    """What is fixed about the operands when the kernel is compiled."""

    a_k_major: bool
    b_k_major: bool
    reals: int = 1  # in an element: 2 if it is complex, and then the last axis of each map counts reals
    swapped: bool = False  # the kernel computes the transpose of what the epilogue was written for
    reduce: Any = None  # the `op` of `reductions.put`, and then `out` is its `Partials`


@nat.jit(device=True, forceinline=True, default_bits=32)
def element(top: int, left: int, row: int, column: int, tile: Any, whole: Any) -> Any:
    """Reads `tile[top + row, left + column]`, where `top` and `left` are constants.

    The swizzle repeats with every 8 rows and every panel, so reads share a few addresses and differ in their offsets.
    """
    width = tile.swizzle * 8 // tile.dtype.bitwidth
    beyond = (top + left // width * len(whole)) * tile.swizzle
    return float64(memory.load(tile.address_of(row, left % width + column), beyond, 1, tile.dtype)[0])


@nat.jit(device=True, forceinline=True, default_bits=32)
def load(tile: Any, start: int, count: int, first: int, span: int, k_major: bool, reals: int, part: int) -> Any:
    """Returns `count` rows of A, or of B.T, for a `span` of K.

    Of complex elements, even lanes get the `part` (1 is imaginary) and odd lanes the other, or banks would lie idle.
    """
    layout, run = fragments.mma_layout(), RUN // reals
    row, place = fragments.row_indices(count, layout=layout), fragments.column_indices(span, layout=layout)
    # Any order of K gives the same sum. In this one no lanes share a bank, whichever way the tile is stored.
    lane, turn = place % 8 // 2, (first % run + place) // 8 * 2 + place % 2
    before, k = first // run * run, (lane & 1) + 2 * (lane ^ turn) + 4 * (lane & 2) % run
    which = (part ^ lane) % reals
    if k_major:
        rows = tile.rows(start, count)
        return fragments.apply(element, row & -8, reals * before, row & 7, reals * k + which, args=(rows, tile))
    columns = tile.columns(reals * start, reals * count)
    return fragments.apply(element, before, reals * (row & -8), k, reals * (row & 7) + which, args=(columns, tile))


@nat.jit(device=True, forceinline=True, default_bits=32)
def negated_in_odd_lanes(number: Any) -> Any:
    return uint64(float64(number).view(uint64) ^ uint64(warpgroup.lane()) << 63).view(float64)


@nat.jit(device=True, forceinline=True, default_bits=32)
def store_complex(real: Any, imaginary: Any, row: int, column: int, matrix: Any) -> bool:
    is_inside = row < matrix.shape[0] and column < matrix.shape[1]
    if is_inside:
        dtype = float64 if matrix.dtype.bitwidth == 128 else float32
        memory.store(memory.address(matrix, (row, column)), 0, (real, imaginary), dtype)
    return is_inside


def gemm(
    a: Any,
    b: Any,
    out: Any,
    problem: Problem,
    wanted: Any,
    alpha: Any,
    a_scale: Any,
    b_scale: Any,
    extras: tuple[Any, ...],
    function: nat.Constant,
    form: nat.Constant,
    config: nat.Constant,
) -> None:
    """The maps are (batch, ., .), and so is `out`.

    `wanted` is None, or has a flag for each tile of the result. Only the tiles with a flag are then computed.
    """
    (rows, _, warp_rows, _, stages, depth, _, _), (a_k_major, b_k_major, reals, swapped, reduce) = config, form
    first_step, steps, parts, a_batched, b_batched = problem
    columns, warp_columns = config.columns // reals, config.warp_columns // reals  # now in elements
    # The span of one MMA along K. The longer needs more registers.
    span = 16 if config.warps == 8 and warp_rows > 16 and reals == 1 else 8
    work = schedules.Banded(int32(out.shape[1]), int32(out.shape[2]), (rows, columns), int32(out.shape[0]))
    a_tile = tiles.layout((rows, reals * depth) if a_k_major else (depth, reals * rows), a.dtype, a.swizzle)
    b_tile = tiles.layout((columns, reals * depth) if b_k_major else (depth, reals * columns), b.dtype, b.swizzle)
    ring = pipeline.ring(stages, a_tile, b_tile, consumer_warps=config.warps)
    warp = warpgroup.warp()
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    if config.warps == 8:
        role = warpgroup.specialize(2)
    if role.producer if config.warps == 8 else warp == config.warps:
        if warp == config.warps and warpgroup.elect_in_warp():
            for tile in work:
                index, top, left = tile.origin
                batch, part = divmod(index, parts)
                i, j = batch * a_batched, batch * b_batched
                for step in dynamic_range(
                    steps if wanted is None or wanted[batch, top // rows, left // columns] else 0
                ):
                    k = (first_step + part * steps + step) * depth
                    a_origin = (i, top, reals * k) if a_k_major else (i, k, reals * top)
                    b_origin = (j, left, reals * k) if b_k_major else (j, k, reals * left)
                    ring.load((a, a_origin), (b, b_origin))
        return

    across, down = divmod(warp, rows // warp_rows)
    below, beside = down * warp_rows, across * warp_columns
    for tile in work:
        index, top, left = tile.origin
        if wanted is not None and not wanted[index // parts, top // rows, left // columns]:
            continue
        real, imaginary = (
            mma.accumulator(warp_rows, warp_columns, float64),
            mma.accumulator(warp_rows, warp_columns, float64),
        )
        for _ in dynamic_range(steps):
            a_part, b_part = ring.wait().tiles
            for first in static_range(0, depth, span):
                x = load(a_part, below, warp_rows, first, span, a_k_major, reals, 0)
                y = load(b_part, beside, warp_columns, first, span, b_k_major, reals, 0).T
                if reals == 1:
                    mma.multiply(real, x, y)
                else:  # odd lanes hold i * a and -i * b, whose product is the same
                    x_imaginary = load(a_part, below, warp_rows, first, span, a_k_major, reals, 1)
                    y_imaginary = load(b_part, beside, warp_columns, first, span, b_k_major, reals, 1).T
                    x, y_imaginary = (
                        fragments.apply(negated_in_odd_lanes, x),
                        fragments.apply(negated_in_odd_lanes, y_imaginary),
                    )
                    mma.multiply(imaginary, x_imaginary, y)
                    mma.multiply(real, x, y)
                    mma.multiply(imaginary, x, y_imaginary)
                    mma.multiply(real, x_imaginary, -y_imaginary)
            ring.release()

        origin = top + below, left + beside
        if reals == 2:
            row = fragments.row_indices(warp_rows, origin[0], layout=real.layout)
            column = fragments.column_indices(warp_columns, origin[1], layout=real.layout)
            fragments.apply(store_complex, real, imaginary, row, column, args=(out[index],))
        else:  # an epilogue gets float32 of float32 operands, whichever kernel multiplies them
            finish = epilogue.prepare(function, extras, alpha, a_scale, b_scale, out.shape[1:], swapped)
            result = finish.apply(real if function is None else real.astype(a.dtype), origin)
            if reduce is None:
                result.store(out[index], origin)
            else:
                reductions.put(out, (index, *origin), result, reduce)
