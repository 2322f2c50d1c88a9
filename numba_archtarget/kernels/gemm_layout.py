"""Brings the arrays of a GEMM, in whatever layout, into the canonical batched layout that the kernels take."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numba_archtarget as nat

from .operands import ALIGNMENT, MAX_LENGTH, element_of, has_rows, reals_of
from .planning import at
from .reduction import WIDTH, Reduction, partials_at


class GemmLayout(NamedTuple):
    """`c = a @ b` on layouts of three axes, the batch first and the contiguous one last.

    Their addresses say only how they are aligned.
    """

    a: nat.ArrayView
    b: nat.ArrayView
    c: nat.ArrayView
    k: int
    a_k_major: bool  # whether K is the last axis
    b_k_major: bool
    swapped: bool  # the result is stored by columns, so these are the caller's b.T, a.T and out.T
    offsets: list[tuple[int, ...]]  # in bytes, into the caller's three arrays, for each launch
    has_epilogue: bool = False  # the user's function finishes `c`
    reduction: Reduction | None = None  # of each row, and then `c` has only the shape and the batches' stride

    @property
    def reduce(self) -> Any:
        return self.reduction and self.reduction.op

    @property
    def swaps_epilogue(self) -> bool:
        """Only an epilogue sees a swap, so without one a kernel serves both."""
        return self.swapped and self.has_epilogue


def canonicalize(
    a: nat.ArrayView,
    b: nat.ArrayView,
    out: nat.ArrayView,
    keep_rows: bool,
    alignment: int = ALIGNMENT,
    reduction: Reduction | None = None,
) -> GemmLayout:
    """A kernel that needs this `alignment` can use each of the arrays by rows or by columns.

    Unless `keep_rows`, a batch of matrices that meet one `b` may become one tall matrix.
    """
    (a, b, c), offsets = merge_batches([a, b, out])
    (batch, m, _), k = c.shape, a.shape[2]
    if (
        batch > 1
        and not keep_rows
        and batch * m * reals_of(a.dtype) <= MAX_LENGTH
        and not b.strides[0]
        and all(m == 1 or x.strides[0] == m * x.strides[1] for x in (a, c))
    ):
        tall = [x.with_layout((1, batch * m, x.shape[2]), (0, x.strides[m > 1], x.strides[2])) for x in (a, c)]
        if all(has_rows(each, alignment) for each in tall):
            (a, c), b = tall, b.with_layout((1, *b.shape[1:]), b.strides)
    swapped = reduction.axis == -2 if reduction else not has_rows(c, alignment)
    if swapped:
        a, b, c = flipped(b), flipped(a), flipped(c)
    a_k_major, b_k_major = not k or has_rows(a, alignment), not k or has_rows(flipped(b), alignment)
    stored = a if a_k_major else flipped(a), flipped(b) if b_k_major else b, c
    moves = [*zip(*offsets, strict=True)]
    a, b, c = map(tidied, stored, (moves[swapped], moves[not swapped], moves[2]))
    return GemmLayout(a, b, c, k, a_k_major, b_k_major, swapped, offsets, False, reduction)


def transposed(layout: GemmLayout) -> GemmLayout:
    """The layout of `b.T @ a.T`, for a kernel that can store its result by columns. See `with_operands_swapped`."""
    a, b, c, _, a_k_major, b_k_major, swapped = layout[:7]
    return layout._replace(a=b, b=a, c=flipped(c), a_k_major=b_k_major, b_k_major=a_k_major, swapped=not swapped)


def by_rows(layout: GemmLayout, rows: int) -> tuple[GemmLayout, GemmLayout]:
    """The layouts of the product's first `rows` and of its other rows."""

    def with_rows(count: int) -> GemmLayout:
        (batch, _, n), k = layout.c.shape, layout.k
        a = layout.a.with_layout((batch, count, k) if layout.a_k_major else (batch, k, count), layout.a.strides)
        return layout._replace(a=a, c=layout.c.with_layout((batch, count, n), layout.c.strides))

    return with_rows(rows), with_rows(layout.c.shape[1] - rows)


def reals_in(layout: GemmLayout) -> int:
    return reals_of(layout.a.dtype)


def float64_like(layout: GemmLayout) -> str:
    """The type of float64's precision that is complex if the operands are."""
    return "complex128" if reals_in(layout) == 2 else "float64"


def result_at(layout: GemmLayout) -> Callable[[int], Any]:
    """A function of its address that gives the result as a kernel takes it: an array, or partial results."""
    if layout.reduction is None:
        return functools.partial(at, layout.c)
    return partials_at(layout.c, -(-layout.c.shape[2] // WIDTH), layout.reduction)


def flipped(view: nat.ArrayView) -> nat.ArrayView:
    shape, strides = view.shape, view.strides
    return view.with_layout((*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2]))


def as_reals(view: nat.ArrayView) -> nat.ArrayView:
    """A complex array whose last axis is contiguous, as one of twice as many real numbers. Any other as it is."""
    if not view.dtype.startswith("complex"):
        return view
    size = view.itemsize // 2
    shape, strides = (*view.shape[:-1], 2 * view.shape[-1]), (*view.strides[:-1], size)
    return dataclasses.replace(view, shape=shape, strides=strides, element=element_of(f"float{8 * size}"))


def distinct(view: nat.ArrayView) -> nat.ArrayView:
    """A batch that repeats one matrix, as a batch of one."""
    return view if view.strides[0] or view.shape[0] == 1 else view.with_layout((1, *view.shape[1:]), view.strides)


def tensor_map(view: nat.ArrayView, box: tuple[int, ...]) -> nat.TensorMap:
    """A map cannot be empty, so with K = 0 it has one element."""
    view = distinct(view) if all(view.shape) else view.with_layout((1, 1, 1), view.strides)
    # Only the result is stored to, and `matmul` has seen that its rows are whole or padded.
    return nat.TensorMap(view, box, padded=True)


def tidied(view: nat.ArrayView, offsets: Sequence[int] = ()) -> nat.ArrayView:
    """An axis of one element, and an empty array, may have had any stride, but the kernels step past the edges."""
    (batch, rows, columns), strides = view.shape, view.strides
    address, outer = 0, (0, 0)
    if batch and rows and columns:
        address = math.gcd(view.address, *offsets, ALIGNMENT) % ALIGNMENT
        outer = strides[0] * (batch > 1), strides[1] * (rows > 1)
    return nat.ArrayView(address, view.shape, (*outer, view.itemsize), view.element, None, view.current_stream)


def merge_batches(views: Sequence[nat.ArrayView]) -> tuple[list[nat.ArrayView], list[tuple[int, ...]]]:
    """Merges the leading axes wherever all arrays allow it. The longest that is left is the batch."""
    zeros = (0,) * len(views)
    if all(len(view.shape) == 2 for view in views):  # the usual case, which planning must be quick for
        return [view.with_layout((1, *view.shape), (0, *view.strides)) for view in views], [zeros]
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
