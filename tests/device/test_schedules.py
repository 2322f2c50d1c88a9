"""Each schedule hands out every tile exactly once."""

import numpy as np
import pytest
from numba import cuda

import numba_archtarget as nat
from numba_archtarget.device import schedules

hopper = pytest.mark.gpu(target="sm_90a")
DRAW = np.random.default_rng(0).integers


@hopper
@pytest.mark.parametrize(
    ("cluster", "by_rows"), [((1, 1, 1), True), ((2, 1, 1), False), ((1, 2, 1), True), ((1, 1, 3), False)]
)
def test_banded(cluster, by_rows):
    @nat.jit
    def kernel(seen, m, n, band):
        work = schedules.Banded(m, n, (4, 8), len(seen), band, cluster, by_rows)
        for tile in work._replace(turn=cuda.threadIdx.x, turns=cuda.blockDim.x):
            batch, top, left = tile.origin
            if top < m and left < n:
                cuda.atomic.add(seen, (batch, top // 4, left // 8), 1)

    for m, n, band, clusters in DRAW(1, (60, 90, 6, 9), (6, 4)).tolist():
        seen = np.zeros((2, -(-m // 4), -(-n // 8)), np.int32)
        kernel[clusters * max(cluster), 2](seen, m, n, band)
        assert (seen == cluster[2]).all()


@hopper
def test_grouped():
    @nat.jit
    def kernel(seen, offsets):
        for tile in schedules.Grouped(offsets, len(seen), 8 * seen.shape[1], (4, 8), 3, 2):
            top, left = tile.origin
            for row in range(top, min(top + 4, tile.end) if left < 8 * seen.shape[1] else top):
                cuda.atomic.add(seen, (row, left // 8), 1 + tile.group)

    for m, across, clusters in DRAW(1, (70, 6, 9), (6, 3)).tolist():
        offsets, seen = DRAW(-5, m + 5, 4), np.zeros((m, across), np.int32)
        kernel[2 * clusters, 1](seen, offsets)
        groups = np.searchsorted(np.maximum.accumulate(offsets), np.arange(m), "right")
        assert (seen == 1 + groups[:, None]).all()


@hopper
def test_causal():
    @nat.jit
    def kernel(seen, load, queries, section):
        for tile in schedules.Causal(seen.shape[0], seen.shape[1], queries, 128, section):
            batch, head, top = tile.origin
            load[cuda.blockIdx.x] += top + 128
            for row in range(max(top, 0), top + 128, 64):
                cuda.atomic.add(seen, (batch, head, row // 64), 1)

    for heads, queries, section, blocks in [*DRAW(1, (9, 900, 5, 12), (5, 4)).tolist(), (8, 1024, 16, 4)]:
        seen, load = np.zeros((2, heads, -(-queries // 64)), np.int32), np.zeros(blocks, np.int64)
        kernel[blocks, 1](seen, load, queries, section)
        assert (seen == 1).all()
    assert load.min() == load.max()


@hopper
def test_queued():
    @nat.jit
    def kernel(seen, counter, queries):
        work = schedules.queued(schedules.Causal(*seen.shape[:2], queries, 64, 3), counter, 2)
        if cuda.threadIdx.x >= 32:
            for tile in work:
                batch, head, top = tile.origin
                cuda.atomic.add(seen, (batch, head, top // 64), 1)
        elif cuda.threadIdx.x == 0:
            for _ in work._replace(draws=True):
                pass

    for heads, queries, blocks in DRAW(1, (5, 400, 5), (3, 3)).tolist():
        seen = np.zeros((2, heads, -(-queries // 64)), np.int32)
        kernel[blocks, 96](seen, np.zeros(1, np.int32), queries)
        assert (seen == 64).all()


@hopper
def test_stream_k():
    @nat.jit
    def kernel(seen, load, whole):
        down, across, steps = seen.shape
        for part in schedules.StreamK(4 * down, 8 * across - 1, steps, (4, 8), band=2):
            top, left = part.origin
            cuda.atomic.add(whole, (top // 4, left // 8), part.is_whole)
            for step in range(part.first, part.stop):
                load[cuda.blockIdx.x] += 1
                cuda.atomic.add(seen, (top // 4, left // 8, step), 1 + cuda.blockIdx.x)

    for *shape, blocks in [*DRAW(1, (6, 6, 9, 12), (6, 4)).tolist(), (1, 1, 2, 5)]:
        seen, load, whole = np.zeros(shape, np.int32), np.zeros(blocks, np.int32), np.zeros(shape[:2], np.int32)
        kernel[blocks, 1](seen, load, whole)
        assert np.bincount(seen.ravel(), minlength=blocks + 1).tolist() == [0, *load]
        assert load.max() - load.min() <= 1
        np.testing.assert_array_equal(whole, np.ptp(seen, axis=2) == 0)
