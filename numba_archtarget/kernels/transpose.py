"""`transpose`: checks its arguments, builds the tensor maps and launches the kernel in `tma_transpose.py`."""

from typing import Any

import numba_archtarget as nat

from . import operands
from .dispatch import is_for_pytorch
from .tma_transpose import SWIZZLE, turn

TILES = {1: (128, 128), 2: (64, 128), 4: (64, 64), 8: (64, 32)}  # 16 KB, by the size of an element


def launch(source: nat.ArrayView, target: nat.ArrayView, turns: bool, stream: Any = None) -> None:
    rows, columns = shape = TILES[source.itemsize]
    down, across, width = -(-source.shape[1] // rows), -(-source.shape[2] // columns), SWIZZLE // source.itemsize
    source_map = nat.TensorMap(source, (1, rows, width), l2_promotion=256)
    target_map = nat.TensorMap(target, (1, columns if turns else rows, width), padded=True)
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
    """Returns a copy of a matrix, or of a batch, with the last two axes swapped. Elements take 1, 2, 4 or 8 bytes."""
    if is_for_pytorch(array):
        from . import pytorch_calls

        return pytorch_calls.transpose(array, out, stream)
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
