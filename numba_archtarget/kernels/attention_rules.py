"""Which keys a query sees, and how its scores are changed. Each kernel of attention takes these rules as an argument.

They speak of a kernel's rows and columns. The rows are queries, except in the kernel for the keys' gradients.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from numba import int32

import numba_archtarget as nat
from numba_archtarget.device import approx, fragments

_NOT_NEGATIVE = 0x7FFFFFFF  # as a mask, it spares the user's function Numba's handling of negative indices
_TWICE_LOG2_E = 2 * math.log2(math.e)


class Functions(NamedTuple):
    """The user's device functions, and what else is fixed when a kernel is compiled. It is a constant."""

    score_mod: Any = None
    score_grad: Any = None  # None if `score_mod` only adds a bias
    mask_mod: Any = None
    has_softcap: bool = False
    hides_earlier: bool = False  # some rows do not see the first columns
    rows_are_keys: bool = False
    ragged: bool = False  # some tiles reach past the edges, where the functions' indices need clamping

    @property
    def changes_scores(self) -> bool:
        return self.has_softcap or self.score_mod is not None

    @property
    def has_slopes(self) -> bool:
        return self.has_softcap or self.score_grad is not None


class Span(NamedTuple):
    """The steps of a tile of rows. There is at least one, and they run from the last columns to the first."""

    count: Any
    last: Any  # the first column of the first step
    first: Any  # some row sees each of the columns from here
    stop: Any
    all_first: Any  # every row sees those from here
    all_stop: Any
    listed: Any  # None, or the count and then each step's first column, plus 1 if `mask_mod` hides a part of it

    def step(self, index: int, width: int) -> tuple[Any, Any]:
        """The first column of a step, and whether it needs `mask_mod`."""
        if self.listed is None:
            return self.last - index * width, True
        entry = self.listed[(index + 1) & _NOT_NEGATIVE]
        return entry & -width, entry & 1 > 0


class Place(NamedTuple):
    """Where a consumer's rows lie. Each field is a number, or a column with one for each row."""

    batch: Any  # or the packed sequence
    head: Any
    row: Any


class Rules(NamedTuple):
    """A row at the position p of its sequence sees the columns from `p - before` to `p + after` of that sequence."""

    rows: Any  # of all packed sequences, or of each batch
    columns: Any
    before: Any
    after: Any
    at_end: Any  # 1 if p counts as the position of the column that is as far from the end, else 0
    scale: Any
    softcap: Any
    row_offsets: Any  # None, or where each packed sequence starts, and then where the last one ends
    column_offsets: Any
    score_args: Any
    mask_args: Any
    listed: Any = None  # (batch or 1, head or 1, tile, `Span.listed`)

    def batch_of(self, batch: int, row: int) -> Any:
        """The packed sequence that a row lies in. Rows past the last one form another, which sees nothing."""
        if self.row_offsets is None:
            return batch
        low, high = int32(0), int32(len(self.row_offsets) - 1)
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.row_offsets[(middle + 1) & _NOT_NEGATIVE] <= row else (low, middle)
        return low

    def sequence(self, batch: int) -> tuple[Any, ...]:
        """The first row and the count of rows, and so for the columns. With any offsets, they lie in the arrays."""
        if self.row_offsets is None:
            return int32(0), self.rows, int32(0), self.columns
        return (*_range_of(self.row_offsets, batch, self.rows), *_range_of(self.column_offsets, batch, self.columns))

    def bound(self, batch: int, row: int, is_stop: bool) -> Any:
        """The first column that a row sees, or that after its last. Neither falls as the row grows."""
        top, rows, left, columns = self.sequence(batch)
        position = int32(row - top) + self.at_end * (columns - rows)
        # In this order, nothing overflows.
        bound = (
            min(position, columns - 1 - self.after) + self.after + 1
            if is_stop
            else max(position, self.before) - self.before
        )
        return left + min(max(bound, 0), columns if row >= top or self.row_offsets is None else 0)

    def span(self, batch: int, head: int, top: int, height: int, width: int) -> Span:
        upper, lower = min(max(top, 0), self.rows - 1), min(top + height, self.rows) - 1
        upper_batch, lower_batch = self.batch_of(batch, upper), self.batch_of(batch, lower)
        first, all_stop = self.bound(upper_batch, upper, False), self.bound(upper_batch, upper, True)
        all_first, stop = self.bound(lower_batch, lower, False), self.bound(lower_batch, lower, True)
        last = max(stop - 1, 0) & -width
        if self.listed is None:
            return Span(max(last - (first & -width), 0) // width + 1, last, first, stop, all_first, all_stop, None)
        batches, heads = self.listed.shape[:2]
        listed = self.listed[min(batch, batches - 1), min(head, heads - 1), (top + height - 1) // height]
        return Span(listed[0], last, first, stop, all_first, all_stop, listed)

    def place(self, batch: int, head: Any, rows: Any) -> Place:
        """`rows` is a column of indices, which may lie past the edges."""
        if self.row_offsets is None:
            return Place(batch, head, rows)
        return Place(fragments.apply(_batch_of, rows, args=(self, batch)), head, rows)

    def positions(self, place: Place, column: int, like: Any, functions: nat.Constant) -> tuple[Any, ...]:
        """The batch, head, query and key of each element of a step, as the user's functions get them."""
        columns = fragments.column_indices(like.shape[1], column & _NOT_NEGATIVE & -like.shape[1])
        if self.row_offsets is None:
            batch, own = place.batch & _NOT_NEGATIVE, np.clip(place.row, 0, self.rows - 1) & _NOT_NEGATIVE
            other = np.minimum(columns, (self.columns - 1) & _NOT_NEGATIVE) if functions.ragged else columns
        else:
            batch = np.minimum(place.batch, int32(len(self.row_offsets)) - 2) & _NOT_NEGATIVE
            own = fragments.apply(_within, place.row, batch, args=(self.row_offsets, self.rows))
            other = fragments.apply(_within, columns, batch, args=(self.column_offsets, self.columns))
        head = place.head & _NOT_NEGATIVE
        return (batch, head, other, own) if functions.rows_are_keys else (batch, head, own, other)

    def scored(self, products: Any, place: Place, column: int, functions: nat.Constant) -> tuple[Any, Any]:
        """The changed scores, and their slopes with respect to the scaled products. Unused slopes cost nothing."""
        scores, slopes = products * self.scale, 1.0
        if functions.has_softcap:
            # `approx.tanh` has only 11 bits.
            growth = fragments.apply(
                approx.exp2, products * (self.scale * _TWICE_LOG2_E * approx.reciprocal(self.softcap))
            )
            tanh = 1 - 2 * fragments.apply(approx.reciprocal, growth + 1)
            scores, slopes = self.softcap * tanh, 1 - tanh * tanh
        if functions.score_mod is None:
            return scores, slopes
        batch, head, query, key = self.positions(place, column, products, functions)
        if functions.score_grad is not None:
            slopes = slopes * fragments.apply(
                functions.score_grad, scores, batch, head, query, key, args=self.score_args
            )
        changed = fragments.apply(functions.score_mod, scores, batch, head, query, key, args=self.score_args)
        return changed.astype(np.float32), slopes

    def hide(self, scores: Any, place: Place, span: Span, step: tuple[int, bool], functions: nat.Constant) -> None:
        """Sets to -inf what the rows do not see of an accumulator. Most steps take none of these branches."""
        (column, is_partial), width = step, scores.shape[1]
        # Both sides at once, or the compiler would predicate the first in every step.
        if functions.hides_earlier and column < span.all_first:
            first = fragments.apply(_bound, place.row, place.batch, args=(self, False))
            stop = fragments.apply(_bound, place.row, place.batch, args=(self, True))
            is_after = fragments.column_indices(width) >= first - column
            scores.assign(fragments.where(is_after, scores, -math.inf).mask(stop - column, -math.inf))
        elif column + width > span.all_stop:
            stop = fragments.apply(_bound, place.row, place.batch, args=(self, True))
            scores.assign(scores.mask(stop - column, -math.inf))
        if functions.mask_mod is not None and is_partial:
            batch, head, query, key = self.positions(place, column, scores, functions)
            is_seen = fragments.apply(functions.mask_mod, batch, head, query, key, args=self.mask_args)
            scores.assign(np.where(is_seen, scores, -math.inf))


@nat.jit(device=True, forceinline=True, default_bits=32)
def _range_of(offsets: Any, index: int, total: int) -> tuple[Any, Any]:
    start = int32(min(max(offsets[index], 0), total))
    return start, int32(min(max(offsets[min(index + 1, len(offsets) - 1)], start), total)) - start


@nat.jit(device=True, forceinline=True, default_bits=32)
def _within(index: int, batch: int, offsets: Any, total: int) -> Any:
    start, count = _range_of(offsets, batch, total)
    return max(min(index - start, count - 1), 0)


@nat.jit(device=True, forceinline=True, default_bits=32)
def _batch_of(row: int, rules: Rules, batch: int) -> Any:
    return rules.batch_of(batch, row)


@nat.jit(device=True, forceinline=True, default_bits=32)
def _bound(row: int, batch: int, rules: Rules, is_stop: bool) -> Any:
    return rules.bound(batch, row, is_stop)
