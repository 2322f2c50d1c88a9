"""The transpose of a matrix, or of each one in a batch.

A block brings one tile in with TMA, turns it over into another through its registers, and sends that off. Several
blocks share a multiprocessor, so that some are always waiting for memory.
"""

from typing import Any

from numba import cuda

import numba_archtarget as nat
from numba_archtarget.device import fence, fragments, griddepcontrol, mbarrier, tiles, tma, warpgroup
from numba_archtarget.device.loops import dynamic_range

from . import operands

SWIZZLE = 128  # bytes in a row of a box
STRIP = 64  # the rows that pass through the registers at once
TILES = {1: (128, 128), 2: (64, 128), 4: (64, 64), 8: (64, 32)}  # 16 KB, by the size of an element


@nat.jit(threads=128, cache=True)
def turn(source: Any, target: Any, down: int, across: int, shape: nat.Constant, turns: nat.Constant) -> None:
    """The maps are (batch, ., .), and a source matrix has `down` x `across` tiles. Unless it `turns`, it copies."""
    rows, columns = shape
    tile, arrived = tiles.allocate((rows, columns), source.dtype, SWIZZLE), mbarrier.allocate()
    result = tiles.allocate((columns, rows), source.dtype, SWIZZLE) if turns else tile
    batch, index = divmod(cuda.blockIdx.x, down * across)
    column, row = divmod(index, down)  # so that blocks which run together write whole rows
    top, left = row * rows, column * columns

    griddepcontrol.launch_dependents()
    griddepcontrol.wait()
    if warpgroup.elect():
        mbarrier.arrive_expect_tx(arrived, tile.nbytes)
        tma.load(tile, source, (batch, top, left), arrived)
    mbarrier.wait(arrived, 0)
    if turns:
        for first in dynamic_range(0, rows, STRIP):
            fragments.load(tile.rows(first, STRIP)).store(result.T.rows(first, STRIP))
        fence.proxy_async()
        cuda.syncthreads()
    if warpgroup.elect():
        tma.store(target, (batch, left, top) if turns else (batch, top, left), result)
        tma.wait(read=True)


def launch(source: nat.ArrayView, target: nat.ArrayView, turns: bool, stream: Any = None) -> None:
    rows, columns = shape = TILES[source.itemsize]
    down, across, width = -(-source.shape[1] // rows), -(-source.shape[2] // columns), SWIZZLE // source.itemsize
    source_map = nat.TensorMap(source, (1, rows, width), l2_promotion=256)
    target_map = nat.TensorMap(target, (1, columns if turns else rows, width))
    start = turn.configure(source.shape[0] * down * across, 128, stream, dependent=True)
    start(source_map, target_map, down, across, shape, turns)


def as_stored(name: str, array: nat.ArrayView) -> tuple[nat.ArrayView, bool]:
    """The array as a batch of matrices of bits, with the contiguous axis last, and whether it was last already."""
    batch = array.view(f"uint{8 * array.itemsize}").with_layout((1, *array.shape)[-3:], (0, *array.strides)[-3:])
    if not operands.has_rows(batch) and operands.has_rows(by_columns := batch.transpose(0, 2, 1)):
        return by_columns, False
    operands.require_rows(**{name: array})
    return batch, True


def transpose(array: Any, out: Any = None, *, stream: Any = None) -> Any:
    """A copy of a matrix, or of a batch of them, with the last two axes swapped. Elements take 1 to 8 bytes."""
    source = operands.view("array", array, None, [2, 3], stream)
    if source.itemsize not in TILES:
        raise operands.OperandError(f"`array` holds {source.dtype}, but TMA moves elements of 1, 2, 4 or 8 bytes.")
    *batch, rows, columns = source.shape
    out, target = operands.output(out, (*batch, columns, rows), source.dtype, stream, array=source)
    if 0 in source.shape:
        return out
    (source, source_by_rows), (target, target_by_rows) = as_stored("array", source), as_stored("out", target)
    operands.require_on(nat.current_device(), array=source, out=target)
    launch(source, target, source_by_rows == target_by_rows, stream)
    return out
