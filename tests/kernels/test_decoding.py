"""`attention` with few queries, a cache and pages."""

import numpy as np
import pytest
from attention_reference import assert_near, band, dense
from kernel_support import Framed, described, download, hopper, numpy_type
from numba import cuda
from support import real_gpu, sized, thinned

import numba_archtarget as nat
from numba_archtarget.kernels import OperandError, attention
from numba_archtarget.kernels.decode_plan import parts_of

pytestmark = pytest.mark.filterwarnings("error::numba_archtarget.PerformanceWarning")


def drawn(dtype, *shapes):
    return [
        np.random.default_rng(shape).standard_normal(shape, np.float32).astype(numpy_type(dtype)) for shape in shapes
    ]


@nat.jit(device=True, default_bits=32)
def by_head_and_key(score, batch, head, query, key, slopes):
    return score + slopes[head] * (key % 5 - query)


@hopper
@pytest.mark.parametrize(("dtype", "size"), thinned(["bfloat16", "float16"], [128, 64, 256], every=6))
def test_the_keys_of_one_sequence_are_split_among_blocks(dtype, size):
    keys = sized(real=40_001, simulated=1030)
    q, k, v = drawn(dtype, (1, 6, 1, size), (1, 2, keys, size), (1, 2, keys, size - 8))
    out, lse = attention(*(Framed(each).view for each in (q, k, v)), return_lse=True)
    expected = dense(q, k, v)
    assert_near(download(out, q.dtype), expected[0])
    np.testing.assert_allclose(lse.copy_to_host(), expected[1], atol=1e-4)


@hopper
@pytest.mark.parametrize(("page_size", "queries"), thinned([16, None, 8, 48, 256], [3, 1, 50], every=15))
def test_a_cache_with_pages_and_lengths_ignores_all_that_lies_beyond(page_size, queries):
    lengths = np.array(sized(real=[5000, 0, 1, 2304, 777], simulated=[150, 0, 2]), np.int32)
    batch, room = len(lengths), -(-lengths.max() // (page_size or 1)) * (page_size or 1)
    q, k, v = drawn("float16", (batch, 6, queries, 64), (batch, 2, room, 64), (batch, 2, room, 72))
    options, slopes = (
        {"causal": True, "align": "end", "window": (sized(real=4000, simulated=100), 0)},
        np.arange(6, dtype="f4") / 9,
    )
    visible = np.array([np.pad(band(queries, n, **options), [(0, 0), (0, room - n)]) for n in lengths])[:, None]
    bias = slopes[:, None, None] * (np.arange(room) % 5 - np.arange(queries)[:, None])
    expected = dense(q, k, v, visible, None, lambda scores: (scores + bias, 1))
    k, v = (np.where(visible.any(axis=2)[..., None], each, np.float16(np.nan)) for each in (k, v))
    if page_size:
        table = np.random.default_rng(0).permutation(batch * room // page_size)
        by_page = (each.swapaxes(1, 2).reshape(-1, page_size, 2, each.shape[3]) for each in (k, v))
        k, v = (each[np.argsort(table)].swapaxes(1, 2) for each in by_page)
        is_used = np.arange(room // page_size) * page_size < lengths[:, None]
        options["page_table"] = cuda.to_device(np.where(is_used, table.reshape(batch, -1), 2**40))
    arrays = (Framed(each, (0, 2, 1, 3)).view for each in (q, k, v))
    options |= {"score_mod": by_head_and_key, "score_args": [cuda.to_device(slopes)]}
    out, lse = attention(*arrays, key_lengths=cuda.to_device(lengths), return_lse=True, **options)
    assert_near(download(out, q.dtype), expected[0])
    np.testing.assert_allclose(lse.copy_to_host(), expected[1], atol=1e-4)


@hopper
def test_wrong_lengths_and_pages_stay_within_the_arrays():
    q, k, v = (Framed(each).view for each in drawn("float16", (3, 2, 1, 64), (4, 1, 32, 64), (4, 1, 32, 64)))
    lengths, table = np.array([2**40, -5, 64]), np.array([[0, 1], [2, 3], [-(2**33), 2**32]])
    out = download(
        attention(q, k, v, key_lengths=cuda.to_device(lengths), page_table=cuda.to_device(table)), np.float16
    )
    assert np.isfinite(out[0]).all() and out[0].any() and not out[1:].any()


@hopper
@real_gpu
@pytest.mark.parametrize("scale", [1e9, -30.0, 0.0, 1e38])
def test_any_finite_scale(scale):
    q, k, v = drawn("float16", (1, 2, 1, 64), (1, 1, 3000, 64), (1, 1, 3000, 64))
    q, k = np.round(2 * q), np.round(2 * k)
    scores = q.astype(float) @ k.swapaxes(2, 3) * scale
    expected = dense(q, k, v, True, scale, lambda x: (x - scores.max(3, keepdims=True), 1))[0]
    assert_near(download(attention(*(Framed(each).view for each in (q, k, v)), scale=scale), np.float16), expected)


def test_parts_fill_the_gpu_and_bound_each_sum():
    assert [parts_of(8, keys, 264, "bfloat16") for keys in (100, 2048, 131_072)] == [1, 16, 33]
    assert [parts_of(512, 131_072, 264, dtype) for dtype in ("bfloat16", "float16")] == [1, 8]
    assert parts_of(192, 16384, 264, "bfloat16") == 4


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"key_lengths": None}, "`page_table` needs `key_lengths`"),
        ({"key_lengths": described((3,), "int32")}, r"For a batch of 2, .* not \(3,\) and \(2, 4\)"),
        ({"page_table": described((2, 4), "float32")}, "`page_table` holds float32"),
        (dict.fromkeys("kv", described((9, 2, 12, 64))), "a page holds a multiple of 8 keys"),
        ({"v": described((8, 2, 16, 64))}, "need the same pages"),
    ],
)
def test_refusals(changes, words):
    arguments = {"q": described((2, 4, 1, 64)), **dict.fromkeys("kv", described((9, 2, 16, 64)))}
    cache = {"key_lengths": described((2,), "int32"), "page_table": described((2, 4), "int32")}
    with pytest.raises(OperandError, match=words):
        attention(**arguments | cache | changes)
