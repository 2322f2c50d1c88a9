"""The transpose of a matrix, or of each one in a batch.

A block brings one tile in with TMA, turns it over in place through its registers, and sends it off again. Several
blocks share a multiprocessor, so that some are always waiting for memory.
"""

from typing import Any, NamedTuple

from numba import cuda

import numba_archtarget as nat
from numba_archtarget.device import fence, fragments, griddepcontrol, mbarrier, tiles, tma, warpgroup

from . import operands

SWIZZLE = 128  # bytes in a row of a box


class Config(NamedTuple):
    rows: int
    columns: int
    band: int
    hint: Any = None
    promotion: int = 128


@nat.jit(threads=128, cache=True)
def turn(source: Any, target: Any, down: int, across: int, config: nat.Constant) -> None:
    """The maps are (batch, rows, columns) and (batch, columns, rows). A matrix has `down` x `across` tiles."""
    rows, columns = config.rows, config.columns
    tile = tiles.allocate((rows, columns), source.dtype, SWIZZLE)
    turned = tile.reinterpret(tiles.layout((columns, rows), source.dtype, SWIZZLE))
    arrived = mbarrier.allocate()
    batch, index = divmod(cuda.blockIdx.x, down * across)
    band, within = divmod(index, config.band * across)
    column, row = divmod(within, min(config.band, down - band * config.band))
    top, left = (band * config.band + row) * rows, column * columns

    griddepcontrol.launch_dependents()
    griddepcontrol.wait()
    if warpgroup.elect():
        mbarrier.arrive_expect_tx(arrived, tile.nbytes)
        tma.load(tile, source, (batch, top, left), arrived, cache=config.hint)
    mbarrier.wait(arrived, 0)
    held = fragments.load(tile)
    cuda.syncthreads()
    held.store(turned.T)
    fence.proxy_async()
    cuda.syncthreads()
    if warpgroup.elect():
        tma.store(target, (batch, left, top), turned)
        tma.wait(read=True)


def launch(source: nat.ArrayView, target: nat.ArrayView, config: Config, stream: Any = None) -> None:
    batch, rows, columns = source.shape
    down, across, width = -(-rows // config.rows), -(-columns // config.columns), SWIZZLE // source.itemsize
    maps = nat.TensorMap(source, (1, config.rows, width), l2_promotion=config.promotion), nat.TensorMap(target, (1, config.columns, width))
    turn.configure(batch * down * across, 128, stream, dependent=True)(*maps, down, across, config)


def transpose(array: Any, out: Any = None, *, stream: Any = None) -> Any:
    """A copy of a matrix, or of a batch of them, with the last two axes swapped. Elements take 1 to 8 bytes."""
    source = operands.view("array", array, None, [2, 3], stream)
    if source.itemsize not in CONFIGS:
        raise operands.OperandError(f"`array` holds {source.dtype}, but TMA moves elements of 1, 2, 4 or 8 bytes.")
    *batch, rows, columns = source.shape
    out, target = operands.output(out, (*batch, columns, rows), source.dtype, stream, array=source)
    if 0 in source.shape:
        return out
    source, target = map(as_batch_of_bits, (source, target))
    if not operands.has_rows(source) and all(operands.has_rows(each.transpose(0, 2, 1)) for each in (source, target)):
        source, target = source.transpose(0, 2, 1), target.transpose(0, 2, 1)
    operands.require_rows(array=source, out=target)
    launch(source, target, CONFIGS[source.itemsize], stream)
    return out
