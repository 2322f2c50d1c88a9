"""Gives each array of a GEMM that its kernel cannot read or write a stand-in in the workspace, and plans the copies."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numba_archtarget as nat

from . import operands
from .gemm_layout import flipped, merge_batches
from .operands import rounded_up
from .planning import Planning, Run, at, within
from .strided_copy import THREADS, copy
from .tiling import ROW_BYTES

_LONG_ROW_BYTES = 1024  # from here on, rows are padded to L2's lines, which costs under an eighth
_WIDEST_UNIT = 8  # bytes that the copy moves at once


class Staged(NamedTuple):
    """An array's stand-in."""

    view: nat.ArrayView  # its `address` is an offset in the workspace
    copy: Callable[[nat.ArrayView, int, Any], None]  # of the workspace, the address of the array, and the stream


def stage_input(
    array: nat.ArrayView,
    by_rows: bool | None,
    planning: Planning,
    alignment: int = operands.ALIGNMENT,
    wanted: nat.ArrayView | None = None,
) -> Staged | None:
    """None if a kernel that needs this alignment reads the array in place. `by_rows` asks for one orientation.

    With flags in the workspace as `wanted`, the copy is made only if one of them is set.
    """
    if 0 in array.shape or (by_rows is not False and operands.has_rows(array, alignment)):
        return None
    if by_rows is not True and operands.has_rows(flipped(array), alignment):
        return None
    batch = (length if stride else 1 for length, stride in zip(array.shape[:-2], array.strides, strict=False))
    distinct = array.with_layout((*batch, *array.shape[-2:]), array.strides)
    view = _stand_in(distinct, _is_by_rows(array) if by_rows is None else by_rows, planning)
    return Staged(view, _plan_copy(distinct, view, planning, inwards=True, wanted=wanted))


def stage_output(array: nat.ArrayView, alignment: int, may_overrun: bool, planning: Planning) -> Staged | None:
    """None if a kernel that needs this alignment writes the array in place.

    With `may_overrun`, its rows need not end where a store does.
    """
    stored = array if operands.has_rows(array, alignment) else flipped(array)
    if operands.has_rows(stored, alignment) and (may_overrun or stored.shape[-1] * array.itemsize % alignment == 0):
        return None
    view = _stand_in(array, _is_by_rows(array), planning)
    return Staged(view, _plan_copy(view, array, planning, inwards=False))


def around(run: Run, a: Staged | None, b: Staged | None, c: Staged | None) -> Run:
    """`run` between its copies."""

    def staged_run(workspace: nat.ArrayView, left: int, right: int, out: int, stream: Any, *finishing: Any) -> None:
        if a:
            a.copy(workspace, left, stream)
            left = workspace.address + a.view.address
        if b:
            b.copy(workspace, right, stream)
            right = workspace.address + b.view.address
        run(workspace, left, right, workspace.address + c.view.address if c else out, stream, *finishing)
        if c:
            c.copy(workspace, out, stream)

    return staged_run if a or b or c else run


def _is_by_rows(array: nat.ArrayView) -> bool:
    """Whether the elements of a row lie closer together than those of a column."""
    down, across = ((n == 1, not step, abs(step)) for n, step in zip(array.shape[-2:], array.strides[-2:], strict=True))
    return across <= down


def _stand_in(array: nat.ArrayView, by_rows: bool, planning: Planning) -> nat.ArrayView:
    shape = (array if by_rows else flipped(array)).shape
    row_bytes = shape[-1] * array.itemsize
    pitch = rounded_up(row_bytes, ROW_BYTES if row_bytes >= _LONG_ROW_BYTES else operands.ALIGNMENT)
    view = planning.reserve(shape, array.element, pitch, stream_of=array)
    return view if by_rows else flipped(view)


def _plan_copy(
    source: nat.ArrayView, target: nat.ArrayView, planning: Planning, inwards: bool, wanted: nat.ArrayView | None = None
) -> Callable[[nat.ArrayView, int, Any], None]:
    """`inwards` if the target is the one in the workspace."""
    if not _is_by_rows(target):
        source, target = flipped(source), flipped(target)
    # Elements that lie off their own alignment move in smaller parts.
    steps = (step for view in (source, target) for n, step in zip(view.shape, view.strides, strict=True) if n > 1)
    unit = math.gcd(_WIDEST_UNIT, source.itemsize, source.address, target.address, *steps)
    layouts, offsets = merge_batches([source, target])
    parts = [(read + part, written + part) for read, written in offsets for part in range(0, source.itemsize, unit)]
    turns, (batch, m, n) = not _is_by_rows(source), layouts[0].shape
    rows, columns = shape = (64, 64) if turns or n < 2048 else (8, 512)  # fewer sectors are split between blocks
    blocks = batch * -(-m // rows) * -(-n // columns)
    if wanted:  # few blocks, which end sooner when no flag is set
        blocks, wanted = min(blocks, 4 * planning.device.sm_count), wanted.with_layout((math.prod(wanted.shape),), (1,))
    launcher = planning.launcher(copy, blocks, THREADS, dependent=wanted is not None)
    outside, inside = (_as_bits(view, unit) for view in layouts[:: 1 if inwards else -1])

    def launch(workspace: nat.ArrayView, address: int, stream: Any) -> None:
        start, views = launcher(stream), (at(outside, address), within(workspace, inside))
        reading, writing = views if inwards else views[::-1]
        rest = wanted and within(workspace, wanted), shape, turns
        for read, written in parts:
            start(at(reading, reading.address + read), at(writing, writing.address + written), *rest)

    return launch


def _as_bits(view: nat.ArrayView, unit: int) -> nat.ArrayView:
    """The layout as one of unsigned integers of `unit` bytes. It keeps no array alive."""
    strides = tuple(step if n > 1 else 0 for n, step in zip(view.shape, view.strides, strict=True))
    return dataclasses.replace(view, strides=strides, element=operands.element_of(f"uint{8 * unit}"), owner=None)
