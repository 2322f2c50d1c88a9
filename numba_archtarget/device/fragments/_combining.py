"""Combines the elements along one axis of a fragment: a digit of their index at a time, the lowest first."""

import functools
from collections.abc import Callable

from .._core.code import Value
from .._core.threads import Scratch, shuffled, size_of, synchronize
from ._layout import LANE_BITS, Digit
from ._types import Distributed

Combine = Callable[[Value, Value], Value]
Lines = list[list[Value]]  # for each of a thread's cells along the other axis, its cells along this one


def reduced(kind: Distributed, axis: int, lines: Lines, combine: Combine, commutes: bool) -> list[Value]:
    """The total of each line, which all threads that hold some of it get."""
    digits = kind.axes[axis].digits
    if commutes:  # then only one value of each line crosses threads
        lines, digits = [[in_registers(line, combine)] for line in lines], [each for each in digits if each.mask]
    return [total for (total,) in _Walk(kind, axis, lines, combine, commutes, scans=False).through(digits).totals]


def scanned(kind: Distributed, axis: int, lines: Lines, combine: Combine, commutes: bool) -> Lines:
    """Each cell combined with all that come before it in its line."""
    return _Walk(kind, axis, lines, combine, commutes, scans=True).through(kind.axes[axis].digits).cells


def in_registers(line: list[Value], combine: Combine) -> Value:
    """Two chains hide the latency of one another."""
    return functools.reduce(combine, [functools.reduce(combine, line[first::2]) for first in range(len(line[:2]))])


class _Walk:
    """`totals` has one value for each run of elements that the digits so far count through."""

    def __init__(
        self, kind: Distributed, axis: int, lines: Lines, combine: Combine, commutes: bool, scans: bool
    ) -> None:
        self.kind, self.axis, self.combine, self.commutes = kind, axis, combine, commutes
        self.code = lines[0][0].code
        self.totals, self.cells = [[*line] for line in lines], [[*line] * scans for line in lines]
        self.thread = self.code.thread_rank()

    def through(self, digits: "tuple[Digit, ...] | list[Digit]") -> "_Walk":
        for digit in digits:
            if digit.bit is None:
                self._registers(digit.size)
            elif digit.bit < LANE_BITS:
                for bit in range(digit.bit, digit.bit + digit.size.bit_length() - 1):
                    self._lanes(1 << bit)
            else:
                self._warps(digit)
        return self

    def _runs(self) -> list[tuple[int, int]]:
        return [(line, run) for line, totals in enumerate(self.totals) for run in range(len(totals))]

    def _precede(self, line: int, run: int, before: Value, when: Value | None = None) -> None:
        """In a scan, puts what comes before a run into each of its cells."""
        cells, each = self.cells[line], len(self.cells[line]) // len(self.totals[line])
        for at in range(run * each, (run + 1) * each):
            combined = self.combine(before, cells[at])
            cells[at] = combined if when is None else self.code.select(when, combined, cells[at])

    def _registers(self, size: int) -> None:
        for line, totals in enumerate(self.totals):
            for run in range(len(totals)):
                if run % size:
                    self._precede(line, run, totals[run - 1])
                    totals[run] = self.combine(totals[run - 1], totals[run])
            self.totals[line] = totals[size - 1 :: size]

    def _lanes(self, distance: int) -> None:
        is_later, select = (self.thread & distance).ne(0), self.code.select
        for line, run in self._runs():
            mine = self.totals[line][run]
            other = shuffled(mine, "bfly", distance)
            self._precede(line, run, other, is_later)
            if not self.commutes:
                mine, other = select(is_later, other, mine), select(is_later, mine, other)
            self.totals[line][run] = self.combine(mine, other)

    def _warps(self, digit: Digit) -> None:
        """The lanes of a warp now differ only where they hold different lines."""
        code, runs, threads = self.code, self._runs(), self.kind.layout.threads
        lanes = next((each for each, _ in self.kind.axes[1 - self.axis].spread if each.bit < LANE_BITS), Digit(1, 0))
        kind = self.totals[0][0].type
        per_round = max(1, Scratch.MAX_BYTES // (size_of(code, kind) * lanes.size))
        scratch = Scratch(code, kind, min(per_round, len(runs)) * lanes.size)
        warps = [(self.thread & ~digit.mask | each << digit.bit) >> LANE_BITS for each in range(digit.size)]  # type: ignore[operator]
        slot, place = lanes.of(self.thread), digit.of(self.thread)
        for start in range(0, len(runs), per_round):
            batch = list(enumerate(runs[start : start + per_round]))
            with code.when((self.thread & (1 << LANE_BITS) - 1 & ~lanes.mask).eq(0)):
                for number, (line, run) in batch:
                    scratch.of(scratch.warp)[slot + number * lanes.size] = self.totals[line][run]
            synchronize(code, threads)
            for number, (line, run) in batch:
                total, *others = (scratch.of(warp)[slot + number * lanes.size] for warp in warps)
                before = total
                for position, other in enumerate(others, 1):
                    before = code.select(place.eq(position), total, before) if self.cells[line] else before
                    total = self.combine(total, other)
                self._precede(line, run, before, place.ne(0))
                self.totals[line][run] = total
            synchronize(code, threads)
