from typing import NamedTuple

import numpy as np
import pytest
from language_support import INTS, refusal
from numba import cuda, float32

import numba_archtarget as nat
from numba_archtarget.device import tiles

SCALE = 2


class Point(NamedTuple):
    x: float
    y: float

    @property
    def squared(self):
        return self.x**2 + self.y**2

    def moved(self, by, scale=1):
        return Point(self.x + by.x * scale, self.y + by.y * scale)

    @classmethod
    def diagonal(cls, length):
        return cls(length, length)

    @staticmethod
    def doubled(number):
        return 2 * number

    def __add__(self, other):
        return self.moved(other)

    def __rmul__(self, factor):
        return Point(factor * self.x, factor * self.y)

    def __lt__(self, other):
        return self.squared < other.squared

    def scaled(self):
        return self.x * SCALE


class Countdown(NamedTuple):
    left: int
    step: int = 3

    def __next__(self):
        return self.left > 0, Point(self.left, 0), self._replace(left=self.left - self.step / 2)


class Window(NamedTuple):
    tile: object
    width: nat.Constant
    dtype: nat.Constant = float32

    def total(self, weights: nat.Constant):
        part, held = self.tile[: self.width], cuda.local.array(self.width, self.dtype)
        held[0] = part[self.width - 1] * weights[0] + len(part) * weights[1]
        return held[0]


@pytest.mark.gpu
def test_methods_and_properties_mean_what_they_do_in_python():
    def walk(start, out):
        here = Point(0, 0)  # its integers become floats in the loop
        for _ in range(3):
            here = here.moved(start, scale=2).moved(Point(1, 0))
        out[0], out[1] = here.squared, here._replace(y=1).squared
        here += 2 * Point.diagonal(here.doubled(1))
        out[2], out[3] = here.y, Point(0, 3) < Point(1, 0)

    results = np.zeros((2, 4))
    nat.jit(walk)[1, 1](Point(0.5, 2.0), results[0])
    walk(Point(0.5, 2.0), results[1])
    assert results.tolist() == [[180, 37, 16, 0]] * 2


@pytest.mark.gpu
def test_a_struct_with_next_is_iterable_and_may_hold_tiles_and_constants():
    @nat.jit
    def kernel(out):
        for position, point in enumerate(Countdown(4)):
            out[position] = point.x
        window = Window(tiles.allocate(8, float32), 4)
        window.tile.fill(2.5)
        out[3] = window.total((2, 100))

    out = np.zeros(4)
    kernel[1, 1](out)
    assert out.tolist() == [4, 2.5, 1, 405]


@pytest.mark.gpu
def test_starred_arguments_leave_room_for_defaults_and_constants():
    @nat.jit
    def kernel(out):
        window = Window(*(out, out)[:1], 2)
        out[2], out[3] = Countdown(*out.shape).step, window.total((2, 100))

    out = np.array([0, 2.5, 0, 0])
    kernel[1, 1](out)
    assert out.tolist() == [0, 2.5, 3, 205]


def test_the_cache_sees_what_a_method_reads(monkeypatch):
    def kernel(out):
        out[0] = Point(out[1], 0).scaled()

    def cubin():
        return nat.compile(kernel, (INTS,), "sm_90", cache=True).cubin

    before = cubin()
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert cubin() != before


def test_changing_a_field_is_refused():
    def kernel(out):
        point = Point(out[0], 1)
        point.x = 2  # refused

    assert "_replace(x=...)" in refusal(kernel, INTS)


def test_a_wrong_next_is_refused():
    class Wrong(NamedTuple):
        left: int

        def __next__(self):
            return self.left

    def kernel(out):
        for each in Wrong(out[0]):  # refused
            out[1] = each

    assert "returns whether there is an item" in refusal(kernel, INTS)


class Shifted(NamedTuple):
    by: object

    def of(self, index):
        if self.by is None:
            return index
        return index + self.by[0] if self.by is not None else -1


@pytest.mark.gpu
def test_a_test_of_a_field_for_none_removes_the_other_branch():
    @nat.jit
    def kernel(out, plain, shifted):
        out[0], out[1] = plain.of(3), shifted.of(3)

    out = np.zeros(2, np.int64)
    kernel[1, 1](out, Shifted(None), Shifted(cuda.to_device(np.array([4]))))
    assert out.tolist() == [3, 7]
