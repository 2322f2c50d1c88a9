"""`matmul` of a wide matrix and a vector."""

import functools

import numpy as np
import pytest
from kernel_support import Framed, assert_overlaps_only_the_previous_kernel, hopper, written
from numba import cuda
from support import thinned
from wide_support import assert_close, builds_of, drawn, exact, shifted

import numba_archtarget as nat
from numba_archtarget.kernels import gemv, gemv_plan, matmul, matmul_workspace_bytes
from numba_archtarget.kernels.gemm_layout import canonicalize

DTYPES = ["float32", "complex128", "float64", "complex64"]
BY_COLUMNS = (1, 0)
# The matrix's rows and K, and how it is stored. K is whole in some, and in parts in others.
CASES = [(5, 700, None), (3, 20_001, None), (70, 21, None), (37, 150, BY_COLUMNS), (68, 150, BY_COLUMNS)]
CASES += [(12, 2001, BY_COLUMNS), (1, 300, None)]


@hopper
@pytest.mark.parametrize(("dtype", "is_left", "case"), thinned(DTYPES, [False, True], CASES, every=5), ids=str)
def test_a_vector_on_either_side(dtype, is_left, case):
    rows, k, order = case
    matrix, vector = drawn((rows, k), dtype), drawn((k,), dtype)
    views = Framed(matrix, order).view, Framed(vector).view
    run = functools.partial(matmul, *((views[1], views[0].transpose(1, 0)) if is_left else views))
    assert_close(written(run, (rows,), matrix.dtype, takes_any_rows=True), matrix, vector)


@hopper
@pytest.mark.parametrize(
    ("dtype", "shape", "order"), thinned(DTYPES, [(133, 61), (132, 61)], [None, BY_COLUMNS], every=3)
)
def test_each_tiling(dtype, shape, order):
    matrix, vector = drawn(shape, dtype), drawn((shape[1], 1), dtype)
    a, b = Framed(matrix, order).view, Framed(vector, BY_COLUMNS).view
    out = nat.ArrayView.of(cuda.device_array((shape[0], 1), dtype))
    configs = gemv_plan.configs(canonicalize(a, b, out, False, a.itemsize))
    assert len(configs) == (2 if order else 3)
    for config in configs:
        run = functools.partial(matmul, a, b, config=config)
        assert_close(written(run, out.shape, matrix.dtype, takes_any_rows=True), matrix, vector)


@hopper
def test_batches_and_a_matrix_that_they_share():
    for a_shape, b_shape in [((3, 7, 90), (3, 90, 1)), ((7, 90), (2, 90, 1)), ((2, 1, 3001), (2, 3001, 5))]:
        a, b = drawn(a_shape, "float32"), drawn(b_shape, "float32")
        assert_close(matmul(cuda.to_device(a), cuda.to_device(b)).copy_to_host(), a, b)


@hopper
def test_an_infinity_at_the_end_of_k_stays_one():
    matrix, vector = np.ones((2, 70), np.float32), np.ones(70, np.float32)
    matrix[0, -1] = np.inf
    np.testing.assert_array_equal(matmul(cuda.to_device(matrix), cuda.to_device(vector)).copy_to_host(), [np.inf, 70])
    vector[-1] = np.inf
    np.testing.assert_array_equal(matmul(cuda.to_device(matrix), cuda.to_device(vector)).copy_to_host(), [np.inf] * 2)


@hopper
@pytest.mark.parametrize(("shape", "k"), [((1, 12), 40), ((12, 1), 40), ((1, 12), 9000), ((12, 1), 9000)], ids=str)
def test_scales_and_the_epilogue_see_the_callers_rows_and_columns(shape, k):
    m, n = shape
    a, b, by_row, by_column = (drawn(each, "float64") for each in [(m, k), (k, n), (m, 1), (n,)])
    options = {"epilogue": shifted, "epilogue_args": [cuda.to_device(by_column)], "scale_b": 0.1}
    result = matmul(cuda.to_device(a), cuda.to_device(b), scale_a=cuda.to_device(by_row), **options).copy_to_host()
    np.testing.assert_allclose(result, 0.1 * exact(a, b) * by_row + by_column - np.arange(m)[:, None], 0, 1e-12)


@hopper
def test_rows_of_any_pitch_are_read_in_place():
    matrix, vector = cuda.device_array((2001, 301), np.float32), cuda.device_array(301, np.float32)
    assert matmul_workspace_bytes(matrix, vector) == 0


def test_few_rows_with_a_long_k_are_split():
    assert [kernel.py_func.__name__ for kernel, _ in builds_of((1, 8192, 8192), "float64", "nt")] == ["gemv"]
    assert [kernel.py_func.__name__ for kernel, _ in builds_of((1, 8, 10**6), "float64", "nt")] == ["gemv", "add_up"]


def test_an_aligned_matrix_stored_by_columns_is_read_in_vectors():
    (kernel, argtypes), *_ = builds_of((1, 8192, 8192), "float32", "nn")
    compiled = nat.compile(kernel, argtypes, "sm_90a")
    assert kernel.py_func is gemv.gemv and "LDG.E.128" in compiled.sass
    assert compiled.resources.local_bytes == 0
    assert_overlaps_only_the_previous_kernel(compiled)
