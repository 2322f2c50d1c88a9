"""Brings the arrays of a GEMM, in whatever layout, into the canonical batched layout that the kernels take."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numba_archtarget as nat

from .operands import has_rows


class GemmLayout(NamedTuple):
    """`c = a @ b` on layouts of three axes, the batch first and the contiguous one last. They hold no arrays."""

    a: nat.ArrayView
    b: nat.ArrayView
    c: nat.ArrayView
    k: int
    a_k_major: bool  # whether K is the last axis
    b_k_major: bool
    swapped: bool  # the result is stored by columns, so these are the caller's b.T, a.T and out.T
    offsets: list[tuple[int, ...]]  # in bytes, into the caller's three arrays, for each launch


def canonicalize(a: nat.ArrayView, b: nat.ArrayView, out: nat.ArrayView, keep_rows: bool) -> GemmLayout:
    """TMA can read each array, by rows or by columns.

    Unless `keep_rows`, a batch of matrices that meet one `b` may become one tall matrix.
    """
    (a, b, c), offsets = merge_batches([a, b, out])
    (batch, m, _), k = c.shape, a.shape[2]
    if not keep_rows and not b.strides[0] and all(m == 1 or x.strides[0] == m * x.strides[1] for x in (a, c)):
        tall = [x.with_layout((1, batch * m, x.shape[2]), (0, x.strides[m > 1], x.strides[2])) for x in (a, c)]
        if batch > 1 and all(map(has_rows, tall)):
            (a, c), b = tall, b.with_layout((1, *b.shape[1:]), b.strides)
    swapped = not has_rows(c)
    if swapped:
        a, b, c = flipped(b), flipped(a), flipped(c)
    a_k_major, b_k_major = not k or has_rows(a), not k or has_rows(flipped(b))
    stored = a if a_k_major else flipped(a), flipped(b) if b_k_major else b, c
    a, b, c = (_tidied(view, c.address) for view in stored)
    return GemmLayout(a, b, c, k, a_k_major, b_k_major, swapped, offsets)


def flipped(view: nat.ArrayView) -> nat.ArrayView:
    return view.transpose(*range(view.ndim - 2), view.ndim - 1, view.ndim - 2)


def _tidied(view: nat.ArrayView, address: int) -> nat.ArrayView:
    """An axis of one element, and an empty array, may have had any stride, but the kernels step past the edges."""
    outer = (step if n > 1 and all(view.shape) else 0 for n, step in zip(view.shape[:2], view.strides, strict=False))
    return dataclasses.replace(view, address=address, strides=(*outer, view.itemsize), owner=None)


def merge_batches(views: Sequence[nat.ArrayView]) -> tuple[list[nat.ArrayView], list[tuple[int, ...]]]:
    """Merges the leading axes wherever all arrays allow it. The longest that is left is the batch."""
    zeros = (0,) * len(views)
    axes: list[tuple[int, tuple[int, ...]]] = [(1, zeros)]
    for back, length in enumerate(reversed(views[-1].shape[:-2]), 3):
        steps = tuple(view.strides[-back] if view.ndim >= back and view.shape[-back] > 1 else 0 for view in views)
        count, inner = axes[-1]
        if count == 1:
            axes[-1] = length, steps
        elif length == 1 or steps == tuple(count * step for step in inner):
            axes[-1] = count * length, inner
        else:
            axes.append((length, steps))
    (count, inner), *outer = sorted(axes, reverse=True)
    moves = [[tuple(index * step for step in steps) for index in range(length)] for length, steps in outer]
    offsets = [tuple(map(sum, zip(zeros, *each, strict=True))) for each in itertools.product(*moves)]
    layouts = zip(views, inner, strict=True)
    return [view.with_layout((count, *view.shape[-2:]), (step, *view.strides[-2:])) for view, step in layouts], offsets
