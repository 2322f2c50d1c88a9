"""The transpose of a matrix, or of each one in a batch.

A block brings one tile in with TMA, turns it over into another through its registers, and sends that off. Several
blocks share an SM, so that some are always waiting for memory.
"""

from typing import Any

from numba import cuda

import numba_archtarget as nat
from numba_archtarget.device import fence, fragments, griddepcontrol, mbarrier, tiles, tma, warpgroup
from numba_archtarget.device.loops import dynamic_range

SWIZZLE = 128  # bytes in a row of a box
STRIP = 64  # the rows that pass through the registers at once


@nat.jit(threads=128, cache=True)
def turn(source: Any, target: Any, down: int, across: int, shape: nat.Constant, turns: nat.Constant) -> None:
    """The maps are (batch, ., .), and a source matrix has `down` x `across` tiles. Unless it `turns`, it copies."""
    rows, columns = shape
    tile, arrived = tiles.allocate((rows, columns), source.dtype, SWIZZLE, fences=False), mbarrier.allocate()
    result = tiles.allocate((columns, rows), source.dtype, SWIZZLE, fences=False) if turns else tile
    batch, index = divmod(cuda.blockIdx.x, down * across)
    column, row = divmod(index, down)  # so that blocks which run together write whole rows
    top, left = row * rows, column * columns

    griddepcontrol.wait()
    griddepcontrol.launch_dependents()  # only now, or the next kernel could overlap the previous one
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
