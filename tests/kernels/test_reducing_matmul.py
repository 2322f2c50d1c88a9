"""`matmul` with `reduce`."""

import functools

import numpy as np
import pytest
from kernel_support import Framed, described, download, hopper, numpy_type
from numba import cuda
from support import real_gpu, sized

import numba_archtarget as nat
from numba_archtarget.kernels import OperandError, halves_plan, matmul, matmul_workspace_bytes

REFERENCES = {
    "sum": np.sum,
    "max": np.max,
    "min": np.min,
    "argmax": np.argmax,
    "argmin": np.argmin,
    "logsumexp": np.logaddexp.reduce,
}
HALVES = {"precision": "float16x3", "config": halves_plan.CONFIGS[1]}


def small_integers(shape, dtype):
    """Their sums are exact in every kernel, and many of them tie."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(numpy_type(dtype))


def reduced(a, b, **options):
    return matmul(Framed(a).view, Framed(b).view, **options).copy_to_host()


@nat.jit(device=True)
def tilted(x, row, column, by_column):
    return x + by_column[column] - row % 3


@nat.jit(device=True)
def last_positive(left, right):
    return right if right > 0 else left


KINDS = [("float16", {}), ("float32", HALVES), ("float64", {}), ("float32", {}), ("int8", {}), ("float8_e4m3", {})]


@hopper
@pytest.mark.parametrize(
    ("dtype", "options", "op", "axis"),
    [
        pytest.param(
            dtype, options, op, -1 - (i + j) % 2, marks=[real_gpu] * ((i, j) not in [(0, 0), (0, 3), (1, 4), (2, 5)])
        )
        for i, (dtype, options) in enumerate(KINDS)
        for j, op in enumerate(REFERENCES)
    ],
)
def test_each_reduction_of_each_kernel(dtype, options, op, axis):
    m, n, k = sized(real=(2301, 4203, 1000), simulated=(131, 140, 20))
    a, b = small_integers((m, k), dtype), small_integers((k, n), dtype)
    by_column = small_integers((n,), "float32")
    expected = REFERENCES[op](a.astype(float) @ b.astype(float) / 2 + by_column - np.arange(m)[:, None] % 3, axis)
    finishing = {"scale_a": 0.5, "epilogue": tilted, "epilogue_args": [cuda.to_device(by_column)]}
    result = reduced(a, b, reduce=op, axis=axis, **finishing, **options)
    assert result.dtype == ("int64" if "arg" in op else "float64" if dtype == "float64" else "float32")
    np.testing.assert_allclose(result, expected, 1e-6 * (op == "logsumexp"))


@hopper
def test_a_function_combines_in_the_order_of_the_columns_across_batches_and_folds():
    a, b = small_integers((2, 1, 3, 8), "float16"), small_integers((3, 8, 2100), "float16")
    product = a.astype(float) @ b
    expected = functools.reduce(lambda x, y: np.where(y > 0, y, x), np.moveaxis(product, -1, 0))
    out = Framed(np.zeros((2, 3, 3), np.float16), (2, 0, 1))
    matmul(Framed(a).view, Framed(b).view, out.view, reduce=last_positive, axis=3, identity=0)
    np.testing.assert_array_equal(out.read(), expected)


@hopper
@pytest.mark.parametrize("op", ["argmin", pytest.param("logsumexp", marks=real_gpu)])
def test_infinities_and_nan_count_as_in_numpy(op):
    a, b = np.array([[1.0], [-1], [0], [np.inf], [-np.inf]]), np.ones((1, 2200))
    for where, value in [(0, 1), (2150, np.inf), (130, np.nan)]:
        b[0, where] = value
        with np.errstate(invalid="ignore"):
            np.testing.assert_allclose(reduced(a, b, reduce=op), REFERENCES[op](a * b, 1))


@pytest.mark.gpu(target="sm_90a", simulated=False)
def test_tiles_of_the_halves_and_of_the_safe_kernel_combine():
    a, b = np.random.default_rng(0).standard_normal((2, 2048, 2048), np.float32)
    b[1:, 300] = 0
    b[0, 300] = 500
    expected = (a.astype(float) @ b).max(axis=1)
    assert matmul_workspace_bytes(Framed(a).view, Framed(b).view, reduce="max") > a.nbytes + b.nbytes
    np.testing.assert_allclose(reduced(a, b, reduce="max"), expected, 1e-6)


@hopper
def test_an_empty_axis_gives_the_identity():
    result = matmul(described((3, 8), "float64"), described((8, 0), "float64"), reduce=" LogSumExp")
    assert download(result, np.float64).tolist() == [-np.inf] * 3


@hopper
def test_the_product_is_not_in_memory():
    a, b, out = described((2**20, 64)), described((64, 1024)), described((2**20,), "int64", 1 << 42)
    assert matmul_workspace_bytes(a, b, out, reduce="argmin") == 2**20 * 1024 // 16


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"reduce": "mean"}, "`reduce` is 'sum', "),
        ({"reduce": None, "axis": 0}, "`reduce` is 'sum', "),
        ({"reduce": last_positive}, "`identity` is the number"),
        ({"identity": 0}, "has its own identity"),
        ({"axis": None}, "`axis` is -1"),
        ({"axis": 0, "a": described((2, 8, 8))}, "one of the last two axes"),
        ({"a": described((8,))}, "must have 2 to 32 axes"),
        ({"b": described((8, 0))}, "is empty, so it has no argmin"),
        ({"out_dtype": "float32"}, "`out_dtype` is int32 or int64"),
        ({"out": described((8, 8), "int64", 1 << 41)}, r"the result has the shape \(8,\)"),
        (dict.fromkeys("ab", described((8, 8), "complex64")), "are for real sums"),
    ],
)
def test_refusals(changes, words):
    with pytest.raises(OperandError, match=words):
        matmul(**{"a": described((8, 8)), "b": described((8, 8)), "reduce": "argmin"} | changes)
