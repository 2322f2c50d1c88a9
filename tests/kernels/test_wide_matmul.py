"""`matmul` of float32, float64 and complex arrays."""

import functools
import itertools
import random
import re

import numpy as np
import pytest
from kernel_support import Framed, assert_overlaps_only_the_previous_kernel, described, download, hopper, written
from numba import cuda
from support import real_gpu, sized, thinned
from wide_support import assert_close, builds_of, drawn, exact, shifted

import numba_archtarget as nat
from numba_archtarget.kernels import (
    OperandError,
    dmma_plan,
    dmma_tilings,
    gemm_layout,
    gemm_plan,
    halves_plan,
    matmul,
    matmul_workspace_bytes,
    prebuild,
)
from numba_archtarget.kernels.operands import reals_of
from numba_archtarget.kernels.reduction import Reduction

BY_COLUMNS = (1, 0)
ORDERS = [*itertools.product([None, BY_COLUMNS], repeat=2)]
DTYPES = ["float64", "complex128", "float32", "complex64"]
TILINGS = [(dtype, config) for dtype in DTYPES for config in dmma_tilings.CONFIGS[reals_of(dtype)]]
ALONE, PAIRED = halves_plan.CONFIGS


def product(a, b, orders=(None, None, None), **options):
    run = functools.partial(matmul, Framed(a, orders[0]).view, Framed(b, orders[1]).view, **options)
    return written(run, np.shape(a[..., :0] @ b[..., :0, :]), a.dtype, orders[2], takes_any_rows=True)


@hopper
@pytest.mark.parametrize(("tiling", "orders"), thinned(TILINGS, ORDERS, every=13), ids=str)
def test_each_tiling_that_sums_in_float64(tiling, orders):
    dtype, config = tiling
    m, n, k = sized(real=(301, 283, 203), simulated=(config.rows + 3, 21, 83))
    a, b = drawn((m, k), dtype), drawn((k, n), dtype)
    assert_close(product(a, b, (*orders, BY_COLUMNS if orders[0] else None), config=config), a, b)


@hopper
@pytest.mark.parametrize("dtype", ["complex128", "float64", pytest.param("float32", marks=real_gpu)])
def test_any_shape(dtype):
    shapes = [((9, 0), (0, 5)), ((3, 9, 7), (7, 5)), ((2, 1, 9, 7), (3, 7, 5)), ((2, 9, 900), (2, 900, 5))]
    for a_shape, b_shape in shapes + sized(
        real=[((1, 3001), (3001, 2001)), ((65, 99_001), (99_001, 70))], simulated=[]
    ):
        a, b = drawn(a_shape, dtype), drawn(b_shape, dtype)
        result = matmul(*(cuda.to_device(x) if x.size else described(x.shape, dtype) for x in (a, b)))
        assert result.is_c_contiguous()
        assert_close(result.copy_to_host(), a, b)


@hopper
@pytest.mark.parametrize(("dtype", "orders"), thinned(["float64", "complex128"], ORDERS[::-1], every=8), ids=str)
def test_two_launches_share_the_rows(dtype, orders, monkeypatch):
    largest, _, _, smaller, *_ = dmma_tilings.CONFIGS[reals_of(dtype)]
    cut = 128, *(dmma_tilings.Choice(0, config, 1) for config in (largest, smaller))
    monkeypatch.setattr(dmma_tilings, "whole_waves", lambda *arguments: cut)  # a real case is too large to simulate
    m, n, k = sized(real=(333, 501, 9999), simulated=(133, 11, 37))
    a, b = drawn((m, k), dtype), drawn((k, n), dtype)
    assert_close(product(a, b, (*orders, None)), a, b)


@pytest.mark.parametrize(
    ("side", "options", "launches"), [(1536, {}, 2), (2048, {}, 1), (1536, {"scales_columns": True}, 1)]
)
def test_the_rows_beyond_the_last_full_wave_get_their_own_launch(side, options, launches):
    builds = builds_of((side,) * 3, "float64", "nn", **options)
    assert sum(kernel.py_func is dmma_plan.gemm for kernel, _ in builds) == launches


def test_parts_of_k_fill_the_waves_within_the_stated_workspace():
    def planned(sizes, dtype):
        recording = prebuild.Recording()
        arrays = recording.arrays((1, *sizes), dtype, "nn", None, False)
        before = recording.workspace_bytes
        recording.record(*arrays, gemm_plan.Options())
        return recording.workspace_bytes - before

    assert planned((440, 2744, 6872), "float64") > 0  # whole tiles would leave the last wave mostly empty
    assert planned((2048, 2048, 2048), "float64") == 0
    draw = random.Random(0)
    for dtype in ["float64", "complex128"] * 100:
        sizes = [2 * round(2 ** draw.uniform(0, bits)) for bits in (11, 11, 20)]
        assert planned(sizes, dtype) <= 132 * 256 * 1024


@hopper
@real_gpu
def test_operands_that_tma_cannot_read_are_copied_for_the_safe_kernel():
    a, b = drawn((9, 831), "float32"), drawn((831, 7), "float32")
    a[3, 1:] = 0
    result = matmul(cuda.to_device(a), cuda.to_device(b), config=ALONE).copy_to_host()
    np.testing.assert_array_equal(result, exact(a, b).astype(np.float32))


@hopper
def test_float16x3_takes_a_short_k_and_any_data():
    a, b = drawn((20, 40), "float32"), drawn((40, 9), "float32")
    a[3, 1:], a[4] = 0, a[4] * 2.0**100
    result = product(a, b, precision="float16x3", config=ALONE)
    assert 2**-24 < np.max(abs(result - exact(a, b)) / exact(abs(a), abs(b))) < 2**-21


@hopper
@pytest.mark.parametrize(
    ("dtype", "k", "config"),
    [
        ("float64", 40, None),
        *(pytest.param(*case, marks=real_gpu) for case in [("float64", 9000, None), ("float32", 1024, ALONE)]),
    ],
)
def test_scales_and_the_epilogue_keep_the_precision(dtype, k, config):
    a, b, by_row, by_column = (drawn(shape, dtype) for shape in [(20, k), (k, 12), (20, 1), (12,)])
    options = {"epilogue": shifted, "epilogue_args": [cuda.to_device(by_column)], "config": config}
    result = product(a, b, (None, None, BY_COLUMNS), scale_a=cuda.to_device(by_row), scale_b=0.1, **options)
    expected = 0.1 * exact(a, b) * by_row + by_column - np.arange(20)[:, None]
    np.testing.assert_allclose(result, expected, 0, 1000 * np.finfo(dtype).eps)


@hopper
@pytest.mark.parametrize(
    ("dtype", "config", "orders"), thinned(["complex64", "float32"], [PAIRED, ALONE], ORDERS, every=16), ids=str
)
def test_halves_multiply_ordinary_data_of_any_scale(dtype, config, orders):
    m, n, k = sized(real=(1301, 1203, 1501), simulated=(20, 9, 501))
    sizes = np.exp2(np.linspace(-50, 50, m + n, dtype=np.float32))
    a, b = drawn((m, k), dtype) * np.resize(sizes[::2], (m, 1)), drawn((k, n), dtype) * sizes[-n:]
    a[1] = 0
    result = product(a, b, (*orders, None), config=config)
    assert_close(result, a, b)
    assert np.mean(result == exact(a, b).astype(dtype)) < 0.9  # as it would be, had the safe kernel taken over


@hopper
def test_the_safe_kernel_takes_the_tiles_that_halves_cannot_promise():
    (m, k), block = (5 * 128, 832), 128
    a, b = drawn((m, k), "float32"), drawn((k, 8), "float32")
    a[0] = np.eye(k)[5]
    a[block, 7], a[block + 1, 9], a[block + 2, :2] = np.inf, np.nan, (np.inf, -np.inf)
    a[2 * block] *= np.exp2(np.linspace(-40, 40, k, dtype=np.float32))
    a[3 * block] *= 2.0**-135  # subnormal, and yet evenly filled
    b *= 2.0**20
    result = product(a, b, config=ALONE)
    with np.errstate(invalid="ignore"):
        rounded = exact(a, b).astype(np.float32)
    np.testing.assert_array_equal(result[: 3 * block], rounded[: 3 * block])
    assert_close(result[3 * block :], a[3 * block :], b)
    assert all(np.mean(result[top : top + block] == rounded[top : top + block]) < 0.9 for top in (3 * block, 4 * block))


@pytest.mark.gpu(target="sm_90a", simulated=False)
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
def test_halves_take_batches_and_a_long_k(dtype):
    for a_shape, b_shape in [
        ((3, 1000, 1024), (3, 1024, 900)),
        ((1000, 1024), (3, 1024, 900)),
        ((1000, 9000), (9000, 900)),
    ]:
        a, b = drawn(a_shape, dtype), drawn(b_shape, dtype)
        a[..., 200, 100:] = 0  # for the safe kernel
        assert matmul_workspace_bytes(described(a_shape, dtype), described(b_shape, dtype)) > a.nbytes + b.nbytes
        assert_close(product(a, b), a, b)


def hard_data(torch, kind, n):
    a, b = torch.randn(2, n, n, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
    spread = torch.logspace(-40, 40, n, 2, device="cuda")
    last = torch.where(torch.arange(n, device="cuda") == n - 1, 5.0, 0.0)
    return {
        "normal": lambda: (a, b),
        "positive": lambda: (a.abs(), b.abs()),
        "rows of any size": lambda: (a * spread[:, None], b * spread),
        "columns of any size": lambda: (a * spread, b * spread.flip(0)[:, None]),
        "subnormal": lambda: (a * 2.0**-135, b * 2.0**30),
        "subnormal results": lambda: (a * 2.0**-70, b * 2.0**-70),
        "triangular": lambda: (a.tril(), b),
        "heavy tails": lambda: (a * (2 * b).exp(), b),
        "constant": lambda: (torch.full_like(a, 0.1), torch.full_like(b, 0.7)),
        "one large term at the end": lambda: (
            a.sign() * (0.3 + 0.01 * b) + last,
            b.sign() * (0.3 + 0.01 * a) + last[:, None],
        ),
    }[kind]()


@pytest.mark.gpu(target="sm_90a", simulated=False)
@pytest.mark.parametrize("n", [1024, 3072])
def test_float32_is_as_accurate_as_cublas(n):
    torch = pytest.importorskip("torch")
    ordinary = ["normal", "positive", "rows of any size"]
    others = ["columns of any size", "subnormal", "subnormal results", "triangular", "heavy tails", "constant"]
    for kind in [*ordinary, *others, "one large term at the end"]:
        a, b = hard_data(torch, kind, n)
        expected, scale = a.double() @ b.double(), a.double().abs() @ b.double().abs()
        ours, theirs = (float(((c - expected).abs() / scale).max()) for c in (matmul(a, b, config=ALONE), a @ b))
        assert ours <= theirs * (1 if kind in ordinary else 2), kind


@hopper
def test_tf32_is_given_on_request():
    a, b = drawn((70, 100), "float32"), drawn((100, 45), "float32")
    result = download(matmul(cuda.to_device(a), cuda.to_device(b), precision=" TF32"), np.float32)
    assert 2**-14 < np.max(abs(result - exact(a, b)) / exact(abs(a), abs(b))) < 2**-9


@pytest.mark.gpu(target="sm_120a")
def test_on_a_later_gpu_with_less_shared_memory():
    a, b = drawn((9, 70), "float64"), drawn((70, 5), "float64")
    assert_close(product(a, b, config=dmma_tilings.LARGEST[1]), a, b)
    assert_close(product(a[:1], b), a[:1], b)


@pytest.mark.gpu(target="sm_80")
def test_an_earlier_gpu_is_refused(monkeypatch):
    monkeypatch.setenv("NUMBA_CUDA_FORCE_CC", "8.0")
    with pytest.raises(OperandError, match="float64 needs sm_90"):
        matmul(described((8, 8), "float64"), described((8, 8), "float64"))


@pytest.mark.parametrize(
    ("dtype", "options", "words"),
    [
        ("complex64", {"scale_a": 2}, "are for real sums"),
        ("float64", {"precision": "tf32"}, "is for float32, but `a` holds float64"),
        ("float32", {"precision": "high"}, "`precision` is None or one of 'tf32', "),
        ("float64", {"out_dtype": "float32"}, "`out_dtype` is float64, not"),
    ],
)
def test_refusals(dtype, options, words):
    with pytest.raises(OperandError, match=words):
        matmul(described((8, 8), dtype), described((8, 8), dtype), **options)


def test_the_reals_of_an_axis_fit_an_int32():
    with pytest.raises(OperandError, match="a complex axis holds at most 1073741312 elements"):
        matmul(described((2**30,), "complex64"), described((2**30,), "complex64"))
    a, b, out = (nat.ArrayView.of(described(shape, "float32")) for shape in [(4, 2**29, 4), (4, 4), (4, 2**29, 4)])
    assert gemm_layout.canonicalize(a, b, out, keep_rows=False).c.shape == out.shape  # not one tall matrix


@pytest.mark.parametrize(
    ("sizes", "precision", "by_halves"),
    [
        ((4096, 4096, 4096), None, True),
        ((2048, 2048, 2048), None, True),
        ((4096, 4096, 4096), "float64", False),
        ((4096, 4096, 256), None, False),
        ((16, 8192, 8192), None, False),
    ],
)
def test_halves_are_chosen_for_large_products(sizes, precision, by_halves):
    builds = builds_of(sizes, "float32", "nn", precision=precision)
    assert any(kernel is halves_plan.split for kernel, _ in builds) == by_halves


def test_small_tiles_do_not_starve_a_large_product_of_l2s_bandwidth():
    recording = prebuild.Recording()
    arrays = recording.arrays((1, 1112, 1672, 3496), "complex128", "nn", None, False)
    config = dmma_tilings.choose(gemm_layout.canonicalize(*arrays, keep_rows=False), recording.device).config
    assert config.rows * config.columns > 32 * 32


def test_halves_are_chosen_to_reduce_many_points_of_few_dimensions():
    recording = prebuild.Recording()
    arrays = recording.arrays((1, 2**20, 1024, 32), "float32", "nt", None, False)
    layout = gemm_layout.canonicalize(*arrays, keep_rows=True, reduction=Reduction.of("argmin", -1, None))
    by_halves = halves_plan.choose(layout, recording.device, is_guarded=False)
    assert by_halves.cycles < gemm_plan._WORTH_SPLITS * dmma_tilings.choose(layout, recording.device).cycles


@pytest.mark.filterwarnings("error::numba_archtarget.PerformanceWarning")
def test_nothing_spills_or_is_serialised():
    *_, fast, safe = (nat.compile(*build, "sm_90a") for build in builds_of((4096,) * 3, "float32", "nt")[-2:])
    assert fast.resources.local_bytes == safe.resources.local_bytes == 0
    assert (fast.sass.count("HGMMA"), fast.sass.count("WARPGROUP.DEPBAR")) == (24, 2)
    assert_overlaps_only_the_previous_kernel(fast)
    assert_overlaps_only_the_previous_kernel(safe)


@pytest.mark.parametrize(("dtype", "layout"), [("float64", "nn"), ("complex128", "tt")])
def test_reads_of_a_stage_share_their_addresses(dtype, layout):
    builds = builds_of((256,) * 3, dtype, layout, config=dmma_tilings.LARGEST[reals_of(dtype)])
    sass = nat.compile(*builds[-1], "sm_90a").sass
    loop = sass[sass.index("LDS.64") : sass.rindex("DMMA")]
    assert len(re.findall(r"\b(IADD3|IMAD\.IADD|VIADD)\b", loop)) < loop.count("LDS.64") / 8
