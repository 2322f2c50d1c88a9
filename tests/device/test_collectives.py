import itertools
from typing import NamedTuple

import numpy as np
import pytest
from language_support import INTS, refused_line
from numba import cuda

import numba_archtarget as nat
from numba_archtarget.device import collectives

hopper = pytest.mark.gpu(target="sm_90a")
MODULUS = 10007


class Affine(NamedTuple):
    factor: int
    offset: int


@nat.jit(device=True)
def composed(first, second):
    """Associative, but not commutative."""
    return Affine(first.factor * second.factor % MODULUS, (first.offset * second.factor + second.offset) % MODULUS)


@hopper
@pytest.mark.parametrize(
    ("scope", "threads", "cluster"),
    [
        ("warp", 72, 1),
        ("warpgroup", 296, 1),
        ("block", (5, 14), 1),
        ("cluster", 40, 3),
        ("cluster", 64, 1),
        ("blocks", 33, 2),
    ],
)
def test_each_scope_combines_in_the_order_of_its_threads(scope, threads, cluster):
    @nat.jit
    def kernel(values, out):
        block, thread = cuda.blockIdx.x, cuda.threadIdx.y * cuda.blockDim.x + cuda.threadIdx.x
        mine, results = values[block, thread], out[block, thread]
        for turn in range(2):  # the second finds the scratch memory and the barrier as the first left them
            results[turn] = collectives.reduce(mine + turn, "sum", scope)
        results[2] = collectives.inclusive_scan(Affine(mine, 1), composed, scope).offset
        results[3] = collectives.exclusive_scan(np.float32(mine), max, scope, initial=-1)

    count = int(np.prod(threads))
    values = np.random.default_rng(0).integers(1, MODULUS, (2 * cluster, count))
    out = np.zeros((*values.shape, 4), np.int64)
    kernel.configure(len(values), threads, cluster=cluster)(values, out)
    if scope == "blocks":
        values, out = values[:, :1], out[:, :1]
    size = {"warp": 32, "warpgroup": 128}.get(scope, 1024)
    for team, results in zip(values.reshape(2, -1), out.reshape(2, -1, 4), strict=True):
        for start in range(0, len(team), size):
            group, got = team[start : start + size], results[start : start + size].T.tolist()
            assert got[:2] == [[group.sum() + turn * len(group)] * len(group) for turn in range(2)]
            maps = itertools.accumulate((Affine(each, 1) for each in group), composed.py_func)
            assert got[2] == [each.offset for each in maps]
            assert got[3] == [-1, *np.maximum.accumulate(group)[:-1]]


@hopper
def test_names_of_operations_and_kinds_of_values():
    @nat.jit(threads=64)
    def kernel(values, out):
        mine = values[cuda.threadIdx.x]
        out[0], out[1] = collectives.reduce((mine, -mine), "max")
        out[2] = collectives.reduce(mine > 0)
        out[3] = collectives.reduce(np.uint32(abs(mine) * 100), "xor")
        out[4] = collectives.reduce(complex(mine, 1)).imag
        out[5] = collectives.reduce(mine, np.logaddexp)

    values, out = np.random.default_rng(0).standard_normal(64), np.zeros(6)
    kernel[1, 64](values, out)
    bits = np.bitwise_xor.reduce((abs(values) * 100).astype(np.uint32))
    np.testing.assert_allclose(
        out, [values.max(), -values.min(), (values > 0).sum(), bits, 64, np.logaddexp.reduce(values)]
    )


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("collectives.reduce(a[0], 'sum', 'grid')", "'warp', 'warpgroup'"),
        ("collectives.reduce(a)", "takes a number"),
        ("collectives.reduce(fragments.full(8, 1))", "Reduce a fragment first"),
        ("collectives.reduce(float32(1), 'xor')", "cannot combine values of float32"),
        ("collectives.exclusive_scan(a[0], 'max')", "needs `initial`"),
    ],
)
def test_wrong_arguments_are_refused(statement, words):
    assert words in refused_line(statement, INTS)
