from types import SimpleNamespace

import numpy as np
import pytest
from kernel_support import (
    Framed,
    assert_overlaps_only_the_previous_kernel,
    assert_runs_unhindered,
    described,
    download,
    hopper,
    numpy_type,
    written,
)
from numba import cuda, typeof
from numba.cuda import types
from support import real_gpu, sized, thinned

import numba_archtarget as nat
from numba_archtarget.kernels import OperandError, attention
from numba_archtarget.kernels.attention_arguments import Options, checked
from numba_archtarget.kernels.attention_plan import (
    LONG,
    NARROW,
    NARROW_TALL,
    WIDE,
    WIDEST,
    as_rows,
    busiest,
    causal_section,
    choose,
    exponent_scale,
    section_for,
)
from numba_archtarget.kernels.wgmma_attention import CHUNK, STRIP, Problem, kernel_for

SEQUENCE_FIRST = (0, 2, 1, 3)


@pytest.mark.filterwarnings("error::numba_archtarget.PerformanceWarning")
@pytest.mark.parametrize(
    ("config", "causal", "dtype"),
    [(WIDE, True, "bfloat16"), (NARROW, False, "float16"), (NARROW_TALL, True, "bfloat16"), (WIDEST, True, "float16")],
)
def test_nothing_spills_or_is_serialised(config, causal, dtype):
    compiled = build(config, causal, dtype)
    assert_runs_unhindered(compiled)
    assert_overlaps_only_the_previous_kernel(compiled)
    assert compiled.needs.tile_bytes <= 227 * 1024


@pytest.mark.filterwarnings("error::numba_archtarget.PerformanceWarning")
def test_long_sequences_keep_their_totals_in_local_memory():
    compiled = build(WIDE._replace(long=True, negate=True), False, "float16")
    assert (compiled.resources.spill_bytes, compiled.resources.local_bytes) == (0, 2 * 4 * (4 + 64))
    assert 4 * compiled.sass.count(", gsb0 ;") <= compiled.sass.count("HGMMA")


@pytest.mark.parametrize("scale", [0.0, 1e-60, -2.0, 1e39])
def test_the_kernels_scale_is_positive_and_finite(scale):
    assert 0 < exponent_scale(call_with(scale=scale)) < np.inf


def call_with(**options):
    return checked(*[described((1, 1, 8, 64))] * 3, Options(**options), None)


def build(config, causal, dtype):
    maps = [nat.tensor_map_type(dtype, (1, 1, rows, 64)) for rows in (config.rows, config.keys, config.keys, STRIP)]
    problem = types.NamedUniTuple(types.int32, len(Problem._fields), Problem)
    call = call_with(causal=causal)
    signature = (
        *maps,
        types.none,
        types.none,
        problem,
        types.float32,
        typeof(call.rules),
        *map(nat.Constant, (call.functions, causal, config)),
    )
    return nat.compile(kernel_for(config.threads), signature)


def test_a_third_consumer_is_used_where_its_rows_are_filled():
    assert choose(64, all_heads=512, queries=1024, sm_count=132) == NARROW_TALL
    assert choose(64, all_heads=512, queries=256, sm_count=132) == NARROW
    assert choose(64, all_heads=4, queries=1536, sm_count=132) == NARROW
    assert choose(72, all_heads=512, queries=1024, sm_count=132) == WIDE


def test_causal_sections_fit_l2_and_come_in_pairs():
    assert [causal_section(heads, 1, l2_bytes=30) for heads in (10, 11, 30, 400)] == [10, 6, 8, 10]
    assert causal_section(5, 1000, l2_bytes=30) == 1


@pytest.mark.parametrize(("heads", "tiles", "megabytes"), [(8, 128, 16), (128, 8, 1), (16, 128, 8), (63, 14, 0.9)])
def test_causal_work_is_spread_evenly(heads, tiles, megabytes):
    device = SimpleNamespace(sm_count=132, l2_bytes=50 << 20)
    section = section_for(call_with(causal=True), heads, tiles, megabytes * 2**20, device)
    assert busiest(section, heads, tiles, 132) < 1.12 * heads * tiles * (tiles + 3) / 2 / 132


@hopper
def test_a_kept_plan_follows_the_arrays_and_the_options():
    for seed, causal, scale in [
        (1, True, None),
        (2, True, None),
        (2, True, 0.5),
        *sized(real=[(2, False, 0.5)], simulated=[]),
    ]:
        q, k, v = (seed * each for each in drawn("float16", 1, 1, 1, 9, 20, 64))
        out = attention(*map(cuda.to_device, (q, k, v)), causal, scale=scale).copy_to_host()
        np.testing.assert_allclose(out, exact(q, k, v, causal, scale), atol=5e-3)


@pytest.mark.parametrize("rows", [1, 5])
def test_heads_become_rows_only_where_they_follow_one_another(rows):
    values = np.zeros((2, 6, rows, 8), np.float16)
    long = as_rows(nat.ArrayView.of(values), 3)
    assert (long.shape, long.strides) == ((2, 2, 3 * rows, 8), values.reshape(long.shape).strides)
    assert as_rows(nat.ArrayView.of(np.zeros((2, 6, 9, 8), np.float16)[:, :, : rows + 1]), 3) is None


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"q": described((2, 4, 16, 64), "float32")}, "`q` holds float32, but must hold bfloat16 or float16"),
        ({"q": described((4, 16, 64))}, "must have 4 axes"),
        ({"v": np.zeros((2, 2, 32, 64), np.float16)}, "`v` is in host memory"),
        ({"q": described((3, 4, 16, 64))}, "the same batch"),
        ({"q": described((2, 3, 16, 64))}, "a multiple of those of `k`"),
        ({"q": described((2, 4, 16, 128))}, "the same head size"),
        ({"v": described((2, 2, 31, 64))}, "the same heads and sequence"),
        ({"v": described((2, 2, 32, 264))}, "a head size is 1 to 256"),
        ({"k": described((2, 2, 0, 64)), "v": described((2, 2, 0, 64))}, "at least one key"),
        ({"k": described((2, 2, 32, 64), strides=(8192, 4096, 2, 64))}, "`k` .* adjacent elements"),
        ({"v": described((2, 2, 32, 60))}, "`v` .* multiple of 8 elements"),
        ({"out": described((2, 4, 16, 64))}, "`out` overlaps `q`"),
        ({"causal": np.ones((16, 32), bool)}, "`causal` is True or False"),
        ({"scale": np.inf}, "`scale` must be a finite number"),
        ({"scale": np.nan}, "`scale` must be a finite number"),
    ],
)
def test_refusals(changes, words):
    arguments = {"q": described((2, 4, 16, 64)), "k": described((2, 2, 32, 64)), "v": described((2, 2, 32, 64))}
    with pytest.raises(OperandError, match=words):
        attention(**arguments | changes)


def exact(q, k, v, causal, scale=None):
    group = q.shape[1] // k.shape[1]
    q, k, v = q.astype(np.float64), *(each.astype(np.float64).repeat(group, 1) for each in (k, v))
    scores = q @ k.swapaxes(2, 3) * (q.shape[3] ** -0.5 if scale is None else scale)
    if causal:
        scores += np.triu(np.full(scores.shape[2:], -np.inf), 1)
    weights = np.exp(scores - scores.max(3, keepdims=True))
    return weights @ v / weights.sum(3, keepdims=True)


def assert_right(q, k, v, causal, order=None, scale=None):
    expected = exact(q, k, v, causal, scale)
    inputs = [Framed(each, order).view for each in (q, k, v)]
    result = written(lambda out: attention(*inputs, causal, out, scale=scale), expected.shape, q.dtype, order)
    # Each row by itself, so that one wrong key in one row shows.
    errors = np.linalg.norm(result.astype(np.float64) - expected, axis=3) / np.linalg.norm(expected, axis=3)
    assert errors.max() < (1e-3 if q.dtype == np.float16 else 8e-3)


def drawn(dtype, batch, heads, key_heads, queries, keys, size, v_size=None):
    shapes = (heads, queries, size), (key_heads, keys, size), (key_heads, keys, v_size or size)
    random = np.random.default_rng(queries + keys)
    return [random.standard_normal((batch, *shape), np.float32).astype(numpy_type(dtype)) for shape in shapes]


@hopper
@pytest.mark.parametrize(
    ("dtype", "size", "causal"), thinned(["bfloat16", "float16"], [128, 64], [True, False], every=7)
)
def test_ragged_lengths_and_grouped_heads(dtype, size, causal):
    batch, long = sized(real=(2, [(1, 700), (700, 1), (128, 128), (520, 200), (640, 640)]), simulated=(1, []))
    for queries, keys in [(1, 1), (129, 127), (65, 385), *long]:
        assert_right(*drawn(dtype, batch, 4, 2, queries, keys, size), causal)
    assert_right(*drawn(dtype, 2, sized(real=6, simulated=2), 1, 100, 300, size), causal, SEQUENCE_FIRST)


@hopper
@pytest.mark.parametrize(
    ("case", "causal"), thinned([(128, 300, WIDE), (64, 250, NARROW), (64, 530, NARROW_TALL)], [True, False], every=2)
)
def test_blocks_take_several_tiles(case, causal):
    (size, queries, config), (batch, heads) = case, sized(real=(13, 10), simulated=(2, 2))
    assert choose(size, batch * heads, queries, nat.current_device().sm_count) == config
    assert_right(*drawn("bfloat16", batch, heads, heads, queries, 290, size), causal)


@hopper
@pytest.mark.parametrize("sizes", thinned([(128, 64), (16, 16), (96, 96), (37, 37), (32, 120)], every=4), ids=str)
def test_other_head_sizes(sizes):
    assert_right(*drawn("bfloat16", 1, 2, 2, 200, 300, *sizes), causal=True)


@hopper
@pytest.mark.parametrize("trend", [-1, 1])
@pytest.mark.parametrize("size", [64, pytest.param(128, marks=real_gpu)])
def test_scores_that_keep_rising_or_falling(size, trend):
    queries, keys = sized(real=(200, 1500), simulated=(50, 600))
    q, k, v = drawn("float16", 1, 2, 2, queries, keys, size)
    q[..., 0], k[..., 0] = np.linspace(0, 40, queries), trend * np.linspace(-60, 60, keys)
    assert_right(q, k, v, causal=False, scale=0.3)


@hopper
@pytest.mark.parametrize(("case", "causal"), thinned([("float16", 64), ("bfloat16", 128)], [False, True], every=4))
def test_huge_scores_and_any_finite_scale(case, causal):
    dtype, size = case
    q, k, v = drawn(dtype, 1, *sized(real=(2, 2, 200, 700), simulated=(1, 1, 20, 200)), size)
    # With small integers the scores are exact, so that near ties do not depend on rounding.
    q, k = (np.round(2 * each.astype(np.float32)) for each in (q, k))
    for scale in (1e9, -1e9, 1e38, 30.0, -0.02, 0.0):
        assert_right(q.astype(v.dtype), k.astype(v.dtype), v, causal, scale=scale)
    large = 2.0**16 if dtype == "bfloat16" else 2.0**12
    assert_right((q * large).astype(v.dtype), (k * large).astype(v.dtype), v, causal)
    assert_right((abs(q) * large).astype(v.dtype), (-abs(k) * large).astype(v.dtype), v, causal)
    q[..., 0], k[..., 0] = 256, 512  # far from zero, but close to one another
    assert_right(q.astype(v.dtype), k.astype(v.dtype), v, causal, scale=0.0625)


@hopper
@real_gpu
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("position", [0, 250_000, 500_000])
def test_very_many_small_weights_count(dtype, position):
    q, k, v = (np.zeros((1, 1, rows, 8), numpy_type(dtype)) for rows in (1, 500_001, 500_001))
    q[..., 0], k[0, 0, position, 0] = 1, 17.5
    v[..., :2], v[0, 0, position, 1] = 1, 0
    out = download(attention(*(Framed(each).view for each in (q, k, v)), scale=1.0), q.dtype)[0, 0, 0]
    assert out[0] == 1
    np.testing.assert_allclose(float(out[1]), exact(q, k, v, False, 1.0)[0, 0, 0, 1], rtol=0.02)


@hopper
@pytest.mark.parametrize("causal", [False, True])
def test_long_sequences_of_several_tiles(causal):
    torch = pytest.importorskip("torch")
    q, k, v = torch.randn(3, 1, 2, 16_500, 64, dtype=torch.float16, device="cuda")
    k *= torch.linspace(3, 0.5, 16_500, device="cuda").half()[:, None]  # the peak rises from chunk to chunk
    expected = torch.nn.functional.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
    assert ((attention(q, k, v, causal) - expected).norm(dim=3) / expected.norm(dim=3)).max() < 2e-3


@hopper
def test_keys_that_are_summed_in_chunks(monkeypatch):
    monkeypatch.setitem(LONG, "float16", CHUNK * NARROW.keys)
    q, k, v = drawn("float16", 1, 1, 1, 65, CHUNK * NARROW.keys + 200, 64)
    k *= np.linspace(0.5, 2, k.shape[2], dtype=k.dtype)[:, None]  # the peak rises from chunk to chunk
    assert_right(q, k, v, causal=False)


@hopper
def test_a_nan_stays_in_its_own_head():
    heads = sized(real=400, simulated=9)
    q, k, v = drawn("float16", 1, heads, heads, 8, 8, 64)
    v[0, 0] = k[0, 1] = q[0, 2] = np.nan
    out = attention(*(Framed(each).view for each in (q, k, v))).copy_to_host()
    np.testing.assert_allclose(out, exact(q, k, v, causal=False), atol=4e-3)


@hopper
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("size", [64, 128])
def test_long_sequences_agree_with_pytorch_and_repeat(size, causal):
    torch = pytest.importorskip("torch")
    packed = torch.randn(3, 1700, 3, 21, size, dtype=torch.bfloat16, device="cuda")
    q, k, v = packed.permute(2, 0, 3, 1, 4)  # as a fused projection leaves them; several sections of L2
    out = attention(q, k, v, causal)
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), is_causal=causal)
    assert ((out - expected).norm(dim=3) / expected.norm(dim=3)).max() < 8e-3
    assert all(torch.equal(attention(q, k, v, causal), out) for _ in range(50))


@hopper
@pytest.mark.parametrize("queries", [0, 1, 50])
def test_broadcast_keys_and_few_queries(queries):
    torch = pytest.importorskip("torch")
    q = torch.randn(3, 8, queries, 128, dtype=torch.bfloat16, device="cuda")
    k, v = torch.randn(2, 1, 2, 500, 128, dtype=torch.bfloat16, device="cuda").expand(2, 3, 2, 500, 128)
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), k.double(), v.double(), enable_gqa=True)
    torch.testing.assert_close(attention(q, k, v).double(), expected, atol=4e-3, rtol=8e-3)
