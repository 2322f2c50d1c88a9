"""`matmul` of float64 with `precision="int8"`."""

import functools
from fractions import Fraction

import numpy as np
import pytest
from kernel_support import Framed, described, hopper, written
from support import real_gpu, sized

from numba_archtarget.kernels import matmul, matmul_workspace_bytes, residue_plan
from numba_archtarget.kernels.split_residues import MODULI, TURNS, UNITS, WHOLE

BY_RESIDUES = {"precision": "int8", "config": residue_plan.Config()}


def product(a, b, orders=(None, None, None), **options):
    run = functools.partial(matmul, Framed(a, orders[0]).view, Framed(b, orders[1]).view, **BY_RESIDUES | options)
    return written(run, np.shape(a[..., :0] @ b[..., :0, :]), a.dtype, orders[2], takes_any_rows=True)


def exact_dot(row, column):
    return float(sum(Fraction(x) * Fraction(y) for x, y in zip(row, column, strict=True)))


def test_the_sums_that_combine_residues_are_exact():
    largest = np.subtract(MODULI, 1) @ np.abs(UNITS)
    assert (largest + largest[0] * TURNS * np.abs(WHOLE) < 2**53).all()


@hopper
def test_ordinary_rows_of_any_scale_are_nearly_exact_and_others_go_to_the_safe_kernel():
    m, n, k = sized(real=(700, 517, 3001), simulated=(260, 9, 70))
    a, b = (np.random.default_rng(shape).standard_normal(shape) for shape in [(m, k), (k, n)])
    a *= np.exp2(np.linspace(-300, 300, m))[:, None]
    a[1], a[2], b[:, 0] = 0, np.arange(k) % 7 - 5, np.arange(k) % 5 - 9
    a[256] = np.eye(k)[3] + 2.0**-70
    a[257, 5], a[258] = np.inf, 2.0**-1060
    b[3, 1] = 0
    result, safe = product(a, b, (None, None, (1, 0))), product(a, b, config=None, precision=None)
    assert result[2, 0] == a[2] @ b[:, 0]
    for row, column in zip(range(0, 256, 17), np.resize(range(n), 16), strict=True):
        expected = exact_dot(a[row], b[:, column])
        assert abs(result[row, column] - expected) <= 2**-52 * abs(expected) + 2**-57 * abs(a[row]) @ abs(b[:, column])
    np.testing.assert_allclose(result[:256], a[:256] @ b, 1e-7)
    np.testing.assert_allclose(result[256:], safe[256:], 1e-7)
    assert result[256, 1] != 0


@real_gpu
@hopper
@pytest.mark.parametrize("shapes", [((3, 300, 500), (500, 200)), ((2, 130, 65536), (2, 65536, 70))], ids=str)
def test_batches_and_the_longest_k(shapes):
    a, b = (np.random.default_rng(shape).choice([-1.0, -1, -1, 1], shape) for shape in shapes)
    np.testing.assert_array_equal(product(a, b, ((0, 2, 1), None, None), scale_a=0.5), a @ b / 2)


@pytest.mark.gpu(target="sm_90a", simulated=False)
def test_it_is_as_accurate_as_cublas():
    torch = pytest.importorskip("torch")
    x, y = torch.randn(2, 2048, 2048, dtype=torch.float64, device="cuda")
    spread = torch.logspace(-40, 40, 2048, 2, dtype=torch.float64, device="cuda")
    ordinary = [(x, y), (x.abs(), y.abs()), (x * spread[:, None], y * spread)]
    others = [(x * spread, y * spread.flip(0)[:, None]), (x * 2.0**-1030, y), (x.tril(), y), (x * (2 * y).exp(), y)]
    for number, (a, b) in enumerate(ordinary + others):
        left, right = (each.cpu().numpy().astype(np.longdouble) for each in (a[::64], b[:, ::32]))
        results = (c[::64, ::32].cpu().numpy() for c in (matmul(a, b, **BY_RESIDUES), a @ b))
        ours, theirs = (np.max(abs(c - left @ right) / (abs(left) @ abs(right))) for c in results)
        assert ours <= theirs * (1 if number < len(ordinary) else 2), number


@pytest.mark.gpu(target="sm_90a", simulated_sms=132)
@pytest.mark.parametrize(("side", "k", "is_used"), [(8192, 8192, True), (512, 512, False), (8192, 65537, False)])
def test_it_is_used_only_where_it_gains(side, k, is_used):
    arrays = (
        described((side, k), "float64"),
        described((k, side), "float64"),
        described((side, side), "float64", 1 << 42),
    )
    assert (matmul_workspace_bytes(*arrays, precision="int8") > 16 * side * (2 * k + side)) == is_used
