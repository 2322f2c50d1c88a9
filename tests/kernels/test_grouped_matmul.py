import functools
import itertools

import numpy as np
import pytest
from kernel_support import (
    Framed,
    assert_overlaps_only_the_previous_kernel,
    assert_runs_unhindered,
    described,
    hopper,
    numpy_type,
    written,
)
from numba import cuda
from numba.cuda import types
from support import sized, thinned

import numba_archtarget as nat
from numba_archtarget.kernels import OperandError, grouped_matmul
from numba_archtarget.kernels.grouped_matmul import COSTS, NARROW, PAIRED, WIDE, choose, launch, launch_outer
from numba_archtarget.kernels.wgmma_grouped_matmul import DEPTH, ROWS, STRIP, multiply

BY_COLUMNS = (0, 2, 1)


@pytest.mark.filterwarnings("error::numba_archtarget.PerformanceWarning")
@pytest.mark.parametrize(("config", "k_major"), [(PAIRED, True), (NARROW, False)])
def test_maps_are_edited_and_nothing_spills_or_is_serialised(config, k_major):
    boxes = (ROWS // config.cluster, DEPTH), (1, config.columns if k_major else DEPTH, 64), (STRIP, 64)
    a, b, out = (nat.tensor_map_type("bfloat16", box) for box in boxes)
    constants = nat.Constant(k_major), nat.Constant(config)
    compiled = nat.compile(multiply, (a, b, out, out[:], types.int32[::1], types.UniTuple(types.int32, 3), *constants))
    assert_runs_unhindered(compiled)
    assert_overlaps_only_the_previous_kernel(compiled)
    assert "tensormap.replace" in compiled.ptx
    assert ("MULTICAST" in compiled.sass) == (config.cluster > 1)


def test_tiles_are_narrower_where_wide_ones_would_be_wasted():
    assert [choose(8, 8192, n, 132) for n in (4096, 2816, 100)] == [PAIRED, WIDE, NARROW]
    assert choose(2, 100, 4096, 132).columns == 128


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"b": described((3, 64, 32), "float32")}, "`b` holds float32, but must hold float16"),
        ({"b": described((3, 72, 32))}, r"not \(100, 64\), \(3, 72, 32\) and \(3,\)"),
        ({"offsets": described((4,), "int32")}, r"and \(groups,\)"),
        ({"offsets": np.array([1, 2, 100], np.int32)}, "`offsets` is in host memory"),
        ({"offsets": described((3,), "float32")}, "must hold int32 or int64"),
        ({"a": described((100, 64), strides=(2, 208))}, "`a` .* adjacent elements"),
        ({"a": described((100, 0)), "b": described((3, 0, 32))}, "nothing to multiply"),
        ({"out": described((100, 64), address=1 << 41)}, r"the result has the shape \(100, 32\)"),
    ],
)
def test_refusals(changes, words):
    arguments = {"a": described((100, 64)), "b": described((3, 64, 32)), "offsets": described((3,), "int32")}
    with pytest.raises(OperandError, match=words):
        grouped_matmul(**arguments | {"out": described((100, 32), address=1 << 41)} | changes)


def assert_right(run, ends, m, n, k, dtype="float16", order=None, offsets=None):
    random = np.random.default_rng(m)
    a, b = (random.standard_normal(shape).astype(numpy_type(dtype)) for shape in [(m, k), (len(ends), k, n)])
    expected = np.zeros((m, n))
    for (start, end), matrix in zip(itertools.pairwise([0, *ends]), b, strict=True):
        expected[start:end] = a[start:end].astype(np.float64) @ matrix.astype(np.float64)
    offsets = nat.ArrayView.of(cuda.to_device(np.array(ends, np.int32) if offsets is None else offsets))
    result = written(functools.partial(run, Framed(a).view, Framed(b, order).view, offsets), (m, n), a.dtype)
    np.testing.assert_allclose(result.astype(np.float64), expected, rtol=2**-8, atol=1e-3)


@hopper
@pytest.mark.parametrize(("config", "kind"), thinned(COSTS, [("bfloat16", BY_COLUMNS), ("float16", None)], every=3))
def test_ragged_and_empty_groups(config, kind):
    def run(*views):
        launch(*views, config=config)
        return views[-1]

    longest, n, k, groups = sized(real=(2300, 1032, 333, 700), simulated=(0, 264, 133, 40))
    ends = np.cumsum([0, 1, 63, 64, 0, 0, 65, 128, 129, longest, 7, 0])
    assert_right(run, ends, ends[-1], n, k, *kind)
    assert_right(run, [1], 1, 8, 1, *kind)
    # Every block edits its maps many times over.
    ends = np.random.default_rng(0).integers(0, 100, groups).cumsum()
    assert_right(run, ends, ends[-1], 72, 24, *kind)


@hopper
def test_rows_past_the_last_group_are_zeros():
    assert_right(grouped_matmul, [10, 77], 400, 200, 64)
    assert_right(grouped_matmul, [0, 0], 5, 7, 8)


@hopper
def test_offsets_out_of_order_or_range_stay_inside_the_arrays():
    assert_right(grouped_matmul, [0, 90, 90, 200, 200], 200, 64, 64, offsets=np.array([-5, 90, 30, 2**40, 7]))


@hopper
def test_a_graph_follows_offsets_that_change_on_the_device():
    torch = pytest.importorskip("torch")
    a, weights = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in [(900, 256), (3, 512, 256)])
    offsets = torch.tensor([300, 600, 900], dtype=torch.int32, device="cuda")
    grouped_matmul(a, weights.mT, offsets)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = grouped_matmul(a, weights.mT, offsets)
    for sizes in ([5, 800, 95], [900, 0, 0]):
        offsets.copy_(torch.tensor(sizes).cumsum(0))
        graph.replay()
        expected = [part.double() @ matrix.double().T for part, matrix in zip(a.split(sizes), weights, strict=True)]
        torch.testing.assert_close(out.double(), torch.cat(expected), rtol=2**-8, atol=1e-3)


@hopper
def test_the_gradient_of_the_matrices_sums_only_each_groups_rows():
    a, b = (np.random.default_rng(width).integers(-2, 3, (200, width)).astype(np.float16) for width in (136, 72))
    a[150:], b[150:] = np.nan, np.inf
    out, ends = Framed(np.ones((4, 136, 72), np.float16)), np.array([70, -3, 134, 150])
    launch_outer(Framed(a).view, Framed(b).view, nat.ArrayView.of(cuda.to_device(ends)), out.view)
    expected = [a[start:end].T @ b[start:end] for start, end in [(0, 70), (70, 70), (70, 134), (134, 150)]]
    np.testing.assert_array_equal(out.read(), expected)
