"""Gives each array of a GEMM that TMA cannot read or write a stand-in in the workspace, and plans the copies."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import numba_archtarget as nat

from . import operands
from .gemm_layout import flipped, merge_batches
from .strided_copy import THREADS, copy
from .tiling import ROW_BYTES

_LONG_ROW_BYTES = 1024  # from here on, rows are padded to L2's lines, which costs under an eighth
_WORKSPACE_ALIGNMENT = 256


class Staged(NamedTuple):
    """An array's stand-in."""

    view: nat.ArrayView  # a layout for planning, whose address is only aligned as the real one will be
    nbytes: int
    copy: Callable[[int, int, Any], None]  # of the source's address, the target's, and the stream


def stage_input(array: nat.ArrayView, by_rows: bool | None, like: nat.ArrayView) -> Staged | None:
    """None if TMA reads the array in place. `by_rows` asks for one orientation. `like` lends the workspace."""
    fits = {True: operands.has_rows(array), False: operands.has_rows(flipped(array))}
    if 0 in array.shape or (any(fits.values()) if by_rows is None else fits[by_rows]):
        return None
    batch = (length if stride else 1 for length, stride in zip(array.shape[:-2], array.strides, strict=False))
    distinct = array.with_layout((*batch, *array.shape[-2:]), array.strides)
    view, nbytes = _stand_in(distinct, _is_by_rows(array) if by_rows is None else by_rows, like)
    return Staged(view, nbytes, _plan_copy(distinct, view))


def stage_output(array: nat.ArrayView, may_overrun: bool, like: nat.ArrayView) -> Staged | None:
    """None if the kernel writes the array in place. With `may_overrun`, its rows need not end where a store does."""
    stored = array if operands.has_rows(array) else flipped(array)
    if operands.has_rows(stored) and (may_overrun or stored.shape[-1] * array.itemsize % operands.ALIGNMENT == 0):
        return None
    view, nbytes = _stand_in(array, _is_by_rows(array), like)
    return Staged(view, nbytes, _plan_copy(view, array))


def around(run: Callable[..., None], a: Staged | None, b: Staged | None, c: Staged | None) -> Callable[..., None]:
    """`run` between its copies. The new function takes the address of the workspace before those of the arrays."""
    b_start = a.nbytes if a else 0
    c_start = b_start + (b.nbytes if b else 0)

    def staged_run(workspace: int, left: int, right: int, out: int, stream: Any, *finishing: Any) -> None:
        if a:
            a.copy(left, workspace, stream)
            left = workspace
        if b:
            b.copy(right, workspace + b_start, stream)
            right = workspace + b_start
        run(left, right, workspace + c_start if c else out, stream, *finishing)
        if c:
            c.copy(workspace + c_start, out, stream)

    return staged_run


def _is_by_rows(array: nat.ArrayView) -> bool:
    """Whether the elements of a row lie closer together than those of a column."""
    down, across = ((n == 1, not step, abs(step)) for n, step in zip(array.shape[-2:], array.strides[-2:], strict=True))
    return across <= down


def _stand_in(array: nat.ArrayView, by_rows: bool, like: nat.ArrayView) -> tuple[nat.ArrayView, int]:
    shape = (array if by_rows else flipped(array)).shape
    row_bytes = shape[-1] * array.itemsize
    pitch = _rounded_up(row_bytes, ROW_BYTES if row_bytes >= _LONG_ROW_BYTES else operands.ALIGNMENT)
    strides = *(pitch * math.prod(shape[axis:-1]) for axis in range(1, len(shape))), array.itemsize
    address = array.address - array.address % _WORKSPACE_ALIGNMENT
    view = nat.ArrayView(address, shape, strides, array.element, None, like.current_stream, array.device)
    return view if by_rows else flipped(view), _rounded_up(pitch * math.prod(shape[:-1]), _WORKSPACE_ALIGNMENT)


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _plan_copy(source: nat.ArrayView, target: nat.ArrayView) -> Callable[[int, int, Any], None]:
    if not _is_by_rows(target):
        source, target = flipped(source), flipped(target)
    # Elements that lie off their own alignment move in smaller parts.
    steps = (step for view in (source, target) for n, step in zip(view.shape, view.strides, strict=True) if n > 1)
    unit = math.gcd(source.itemsize, source.address, target.address, *steps)
    layouts, offsets = merge_batches([source, target])
    parts = [(read + part, written + part) for read, written in offsets for part in range(0, source.itemsize, unit)]
    turns, (batch, m, n) = not _is_by_rows(source), layouts[0].shape
    rows, columns = shape = (64, 64) if turns or n < 2048 else (8, 512)  # fewer sectors are split between blocks
    blocks = batch * -(-m // rows) * -(-n // columns)
    source_at, target_at = (_placing(view, unit) for view in layouts)

    def launch(source: int, target: int, stream: Any) -> None:
        start = copy.configure(blocks, THREADS, stream)
        for read, written in parts:
            start(source_at(source + read), target_at(target + written), shape, turns)

    return launch


def _placing(view: nat.ArrayView, unit: int) -> Callable[[int], nat.ArrayView]:
    """A function that gives the layout an address, as unsigned integers of `unit` bytes. It keeps no array alive."""
    bits = nat.ArrayView.of(np.empty(0, f"u{unit}")).element
    shape, current_stream = view.shape, view.current_stream
    strides = tuple(step if n > 1 else 0 for n, step in zip(shape, view.strides, strict=True))
    return lambda address: nat.ArrayView(address, shape, strides, bits, None, current_stream)
