"""Which thread holds which element of a fragment. All code that depends on that reads it from here.

An index along an axis is a number in a mixed radix. Each of its digits either counts through a thread's registers, or
is a field of bits of the thread's position in its group. Threads that differ only in bits that no digit uses hold
copies.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from .._core.code import Value
from .._core.threads import WARP, WARPGROUP

LANE_BITS = 5


class Digit(NamedTuple):
    size: int
    bit: int | None = None  # the lowest bit of its field, or None if it counts registers

    def of(self, thread: Value) -> Value:
        return thread >> self.bit & self.size - 1

    @property
    def mask(self) -> int:
        return 0 if self.bit is None else self.size - 1 << self.bit


Pattern = tuple[Digit, ...]  # the lowest digit first. What an extent has beyond them counts registers.


@dataclass(frozen=True)
class Axis:
    """A pattern for one extent. A thread's cells along it are numbered by the register digits, the lowest first."""

    digits: Pattern

    @classmethod
    def of(cls, pattern: Pattern, extent: int) -> "Axis | None":
        """None if the threads cannot share that extent evenly."""
        if pattern == _PAIRS and extent == QUAD.size:  # one for each lane, as partial sums are
            return cls((QUAD,))
        digits: list[Digit] = []
        for digit in (*pattern, None):
            digit = digit or Digit(extent)
            if max(extent, digit.size) % (size := min(extent, digit.size)):
                return None
            extent //= size
            if digits and digits[-1].bit is digit.bit is None:
                size *= digits.pop().size
            digits += [digit._replace(size=size)] * (size > 1)
        return cls(tuple(digits))

    def _strided(self) -> list[tuple[Digit, int]]:
        return [(digit, math.prod(each.size for each in self.digits[:at])) for at, digit in enumerate(self.digits)]

    @property
    def steps(self) -> list[int]:
        """How far each of a thread's cells is from its first."""
        steps = [0]
        for digit, stride in self._strided():
            if digit.bit is None:
                steps = [step + stride * value for value in range(digit.size) for step in steps]
        return steps

    @property
    def spread(self) -> list[tuple[Digit, int]]:
        """The digits that lie across threads, each with its place value."""
        return [(digit, stride) for digit, stride in self._strided() if digit.bit is not None]

    @property
    def mask(self) -> int:
        return sum(digit.mask for digit in self.digits)

    @property
    def reach(self) -> int:
        """The largest that `first` can be."""
        return sum((digit.size - 1) * stride for digit, stride in self.spread)

    @property
    def run(self) -> int:
        """How many of a thread's cells are consecutive elements."""
        return self.digits[0].size if self.digits and self.digits[0].bit is None else 1

    def first(self, thread: Value) -> Value:
        """The index of a thread's first cell."""
        return sum((digit.of(thread) * stride for digit, stride in self.spread), thread.code.constant(0))


@dataclass(frozen=True)
class Layout:
    """How `threads` threads share a matrix of any shape that its patterns allow."""

    name: str
    threads: int
    rows: Pattern
    columns: Pattern
    transposed: bool = False  # the patterns are those of the matrix before it was transposed

    @property
    def T(self) -> "Layout":
        return replace(self, transposed=not self.transposed)

    @property
    def patterns(self) -> tuple[Pattern, Pattern]:
        return (self.columns, self.rows) if self.transposed else (self.rows, self.columns)

    def period(self, axis: int) -> int:
        """An extent along this axis is a multiple of this, or a power of two below it."""
        return math.prod(digit.size for digit in self.patterns[axis])

    def holds(self, extents: tuple[int, ...]) -> bool:
        return all(map(Axis.of, self.patterns, extents))

    def __str__(self) -> str:
        return f"{self.name}{'.T' * self.transposed}"


QUAD = Digit(4, 0)  # the lanes that share a row in the layouts of the tensor cores
_PAIRS = (Digit(2), QUAD)
_QUADS, _WARPS = Digit(8, 2), Digit(4, LANE_BITS)

MMA = Layout("mma.sync", WARP, (_QUADS,), _PAIRS)
WGMMA = Layout("wgmma", WARPGROUP, (_QUADS, Digit(2), _WARPS), _PAIRS)
TENSOR_MEMORY = Layout("warp_rows=32", WARPGROUP, (_QUADS, Digit(4), _WARPS), _PAIRS)
BY_WARP_ROWS = {16: WGMMA, 32: TENSOR_MEMORY}


def striped(threads: int, vector: int, across: int) -> Layout:
    """Each of `across` threads has `vector` neighbours of a row, and further threads have further rows."""

    def field(low: int, high: int) -> Pattern:
        cuts = ((low, min(high, LANE_BITS)), (max(low, LANE_BITS), high))  # lanes and warps exchange differently
        return tuple(Digit(1 << stop - start, start) for start, stop in cuts if start < stop)

    middle, top = across.bit_length() - 1, threads.bit_length() - 1
    return Layout(
        f"striped({threads}, {vector}, {across})", threads, field(middle, top), (Digit(vector), *field(0, middle))
    )
