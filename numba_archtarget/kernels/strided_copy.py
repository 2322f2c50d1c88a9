"""A copy between batches of matrices with any strides, for what TMA cannot read or write.

A tile passes through shared memory, so that neighbouring threads read neighbours in the source and write neighbours in
the target, even where the two are stored along different axes.
"""

from typing import Any

from numba import cuda, int32

import numba_archtarget as nat
from numba_archtarget import static_range
from numba_archtarget.device import griddepcontrol, schedules

THREADS = 256


@nat.jit(device=True, forceinline=True, default_bits=32)
def copy_tile(source: Any, target: Any, origin: tuple[int, int, int], shape: nat.Constant, turns: bool) -> None:
    (rows, columns), (batch, top, left) = shape, origin
    tile = cuda.shared.array((rows, columns + 1), source.dtype)  # the odd pitch spreads a column over the banks
    reading, writing = source[batch, top:, left:], target[batch, top:, left:]
    height, width = min(reading.shape[0], rows), min(reading.shape[1], columns)

    for first in static_range(0, rows * columns, THREADS):
        index = first + cuda.threadIdx.x
        row, column = (index % rows, index // rows) if turns else divmod(index, columns)
        if row < height and column < width:
            tile[row, column] = reading[row, column]
    cuda.syncthreads()
    for first in static_range(0, rows * columns, THREADS):
        row, column = divmod(first + cuda.threadIdx.x, columns)
        if row < height and column < width:
            writing[row, column] = tile[row, column]


@nat.jit(threads=THREADS, default_bits=32, cache=True)
def copy(source: Any, target: Any, wanted: Any, shape: nat.Constant, turns: nat.Constant) -> None:
    """The arrays are (batch, ., .). The target is stored by rows, and so is the source unless the copy `turns`.

    If `wanted` is None, there is a block for each tile. Else it is a vector of flags, one of which must be set.
    """
    work = schedules.Banded(source.shape[1], source.shape[2], shape, source.shape[0], band=1)
    if wanted is None:
        copy_tile(source, target, work.origin, shape, turns)
        return
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    is_wanted = False
    for index in range(cuda.threadIdx.x, len(wanted), THREADS):
        is_wanted |= wanted[index]
    if cuda.syncthreads_or(int32(is_wanted)):
        for tile in work:
            copy_tile(source, target, tile.origin, shape, turns)
            cuda.syncthreads()
