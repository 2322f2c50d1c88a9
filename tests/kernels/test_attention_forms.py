"""`attention` with windows, functions and packed sequences, and `attention_backward`."""

import math

import numpy as np
import pytest
from attention_reference import assert_near, band, dense
from kernel_support import Framed, described, download, hopper, numpy_type
from numba import cuda
from support import real_gpu, sized, thinned

import numba_archtarget as nat
from numba_archtarget.kernels import OperandError, attention, attention_backward, block_mask
from numba_archtarget.kernels.attention_arguments import BlockMask
from numba_archtarget.kernels.user_functions import may_read_argument, only_adds_to_its_first_argument

pytestmark = pytest.mark.filterwarnings("error::numba_archtarget.PerformanceWarning")


def drawn(dtype, batch, heads, key_heads, queries, keys, size, v_size=None):
    """`q`, `k`, `v` and the result's gradient."""
    v_size, random = v_size or size, np.random.default_rng(queries + keys)
    shapes = (heads, queries, size), (key_heads, keys, size), (key_heads, keys, v_size), (heads, queries, v_size)
    return [random.standard_normal((batch, *shape), np.float32).astype(numpy_type(dtype)) for shape in shapes]


def both_ways(q, k, v, d_out, d_lse=None, **options):
    """The result, the log-sum-exp and the gradients, which a real GPU must give twice alike."""
    *inputs, d_out = (Framed(each).view for each in (q, k, v, d_out))
    out, lse = attention(*inputs, return_lse=True, **options)
    runs = [
        [download(each, q.dtype) for each in attention_backward(*inputs, out, lse, d_out, d_lse, **options)]
        for _ in range(sized(real=2, simulated=1))
    ]
    first = 0 if options.get("deterministic", True) else 1
    assert [each.tobytes() for each in runs[0][first:]] == [each.tobytes() for each in runs[-1][first:]]
    return download(out, q.dtype), lse.copy_to_host(), *runs[0]


def assert_all_near(results, expected):
    assert_near(results[0], expected[0])
    np.testing.assert_allclose(results[1], expected[1], atol=1e-4)
    for gradient, exact in zip(results[2:], expected[2:], strict=True):
        assert_near(gradient, exact, roundings=8)


BANDS = [
    {"causal": True, "align": "end", "window": (150, None)},
    {},
    {"causal": True},
    {"window": (70, 30)},
    {"window": (-1, 5), "align": "end"},
]


@hopper
@pytest.mark.parametrize(
    ("case", "options"),
    thinned([("bfloat16", 128, 128), ("float16", 64, 40), ("float16", 192, 256)], BANDS, every=14),
    ids=str,
)
def test_bands_forward_and_backward(case, options):
    dtype, *sizes = case
    for shape in sized(
        real=[(2, 6, 2, 1100, 777), (3, 50, 50, 130, 300), (1, 2, 1, 1, 3)],
        simulated=[(1, 2, 1, 170, 135) if sizes[0] == 128 else (1, 1, 1, 40, 70)],
    ):
        q, k, v, d_out = drawn(dtype, *shape, *sizes)
        d_lse = np.random.default_rng(0).standard_normal(q.shape[:3], np.float32)
        expected = dense(q, k, v, band(*shape[3:], **options), -0.1, d_out=d_out, d_lse=d_lse)
        assert_all_near(both_ways(q, k, v, d_out, cuda.to_device(d_lse), scale=-0.1, **options), expected)


@hopper
@pytest.mark.parametrize("options", [BANDS[1], pytest.param(BANDS[0], marks=real_gpu)], ids=str)
def test_the_gradient_of_the_queries_may_be_summed_in_any_order(options):
    shape = sized(real=(1, 4, 2, 2100, 2777), simulated=(2, 1, 1, 130, 135))
    q, k, v, d_out = drawn("float16", *shape, 120)
    expected = dense(q, k, v, band(*shape[3:], **options), d_out=d_out)
    assert_all_near(both_ways(q, k, v, d_out, deterministic=False, **options), expected)


@hopper
@real_gpu
@pytest.mark.parametrize("options", BANDS, ids=str)
def test_ordered_sums_of_many_waves_of_tiles(options):
    q, k, v, d_out = drawn("bfloat16", 3, 14, 14, 1000, 1100, 128)
    assert_all_near(both_ways(q, k, v, d_out, **options), dense(q, k, v, band(1000, 1100, **options), d_out=d_out))


@nat.jit(device=True, default_bits=32)
def alibi(score, batch, head, query, key, slopes):
    return score - slopes[batch, head] * abs(key - query)


@nat.jit(device=True, default_bits=32)
def squashed(score, batch, head, query, key, by_key):
    return math.sin(score) * by_key[key]


@nat.jit(device=True, default_bits=32)
def squashed_slope(score, batch, head, query, key, by_key):
    return math.cos(score) * by_key[key]


@nat.jit(device=True)
def same_document(batch, head, query, key, documents):
    return documents[query] == documents[key] and query != 7


@nat.jit(device=True)
def striped(batch, head, query, key):
    return (key // 200 + batch + head) % 2 == 0


@hopper
@pytest.mark.parametrize("size", [64, *(pytest.param(each, marks=real_gpu) for each in (128, 256))])
def test_a_bias_a_soft_cap_and_a_mask_that_read_arrays(size):
    batch, length = sized(real=(3, 1501), simulated=(1, 140))
    q, k, v, d_out = drawn("float16", batch, 2, 1, length, length, size)
    slopes, documents = (
        np.linspace(0.01, 0.1, 2 * batch, dtype=np.float32).reshape(-1, 2),
        np.arange(length) // sized(real=270, simulated=128),
    )
    query, key = np.ogrid[:length, :length]

    def change(scores):
        return 2 * np.tanh(scores / 2) - slopes[..., None, None] * abs(key - query), np.cosh(scores / 2) ** -2

    expected = dense(q, k, v, (documents[query] == documents[key]) & (query != 7), None, change, d_out)
    options = {"score_args": [cuda.to_device(slopes)], "mask_args": [cuda.to_device(documents)]}
    assert_all_near(both_ways(q, k, v, d_out, softcap=2, score_mod=alibi, mask_mod=same_document, **options), expected)


@hopper
@real_gpu
@pytest.mark.parametrize("size", [64, 128])
def test_a_function_with_its_derivative_and_a_mask_for_each_head(size):
    q, k, v, d_out = drawn("bfloat16", 2, 4, 2, 700, 901, size)
    by_key, (batch, head, _, key) = np.linspace(1, 2, 901, dtype=np.float32), np.ogrid[:2, :4, :1, :901]
    visible = ((key // 200 + batch + head) % 2 == 0) & band(700, 901, causal=True)
    expected = dense(q, k, v, visible, None, lambda x: (np.sin(x) * by_key, np.cos(x) * by_key), d_out)
    options = {"score_mod": squashed, "score_grad": squashed_slope, "score_args": [cuda.to_device(by_key)]}
    assert_all_near(both_ways(q, k, v, d_out, causal=True, mask_mod=striped, **options), expected)


@hopper
def test_a_block_mask_serves_calls_with_any_band():
    shape = sized(real=(2, 18, 9, 700, 901), simulated=(1, 2, 1, 140, 260))
    q, k, v, d_out = drawn("float16", *shape, 128)
    made = block_mask(striped, cuda.to_device(q), cuda.to_device(k))
    batch, head, _, key = np.ogrid[: shape[0], : shape[1], :1, : shape[4]]
    for options in sized(real=BANDS, simulated=BANDS[:1]):
        visible = ((key // 200 + batch + head) % 2 == 0) & band(*shape[3:], **options)
        assert_all_near(both_ways(q, k, v, d_out, block_mask=made, **options), dense(q, k, v, visible, d_out=d_out))


@hopper
@pytest.mark.parametrize("options", [BANDS[0], *(pytest.param(each, marks=real_gpu) for each in BANDS[1:4])], ids=str)
@pytest.mark.parametrize("has_functions", [False, pytest.param(True, marks=real_gpu)])
@pytest.mark.parametrize("size", [128, pytest.param(64, marks=real_gpu)])
def test_packed_sequences_are_computed_as_if_alone(options, has_functions, size):
    factor = sized(real=9, simulated=1)
    rows, columns = (factor * np.cumsum([0, *lengths]) for lengths in ([50, 0, 3, 90, 20], [70, 5, 0, 60, 20]))
    q, k, v, d_out = drawn("float16", 1, 2, 1, rows[-1] + 5, columns[-1] + 9, size)
    visible, bias = np.zeros((2, q.shape[2], k.shape[2]), bool), np.zeros((2, q.shape[2], k.shape[2]))
    slopes = np.linspace(0.01, 0.1, 10, dtype=np.float32).reshape(5, 2)
    for batch, (top, bottom, left, right) in enumerate(zip(rows, rows[1:], columns, columns[1:], strict=False)):
        head, query, key = np.ogrid[:2, : bottom - top, : right - left]
        is_striped = ((key // 200 + batch + head) % 2 == 0) | (not has_functions)
        visible[:, top:bottom, left:right] = band(bottom - top, right - left, **options) & is_striped
        bias[:, top:bottom, left:right] = has_functions * slopes[batch, head] * abs(key - query)
    expected = dense(q, k, v, visible, None, lambda scores: (scores - bias, 1), d_out)
    functions = (
        {"score_mod": alibi, "score_args": [cuda.to_device(slopes)], "mask_mod": striped} if has_functions else {}
    )
    offsets = {"query_offsets": cuda.to_device(rows), "key_offsets": cuda.to_device(columns.astype(np.int32))}
    results = both_ways(*(each[0].swapaxes(0, 1) for each in (q, k, v, d_out)), **offsets, **functions, **options)
    assert_all_near([each[None] if each.ndim == 2 else each.swapaxes(0, 1)[None] for each in results], expected)


@hopper
@pytest.mark.parametrize("size", [64, pytest.param(128, marks=real_gpu)])
def test_wrong_offsets_stay_within_the_arrays(size):
    scale = sized(real=10, simulated=1)
    q, k, v, d_out = (each[0].swapaxes(0, 1) for each in drawn("float16", 1, 1, 1, 70 * scale, 70 * scale, size))
    rows = np.array([9, -(2**40), 50, 20, 2**40]) * scale
    columns = np.array([2**31 - 1, 3, -7, 99 * scale, 0], np.int32)
    out, *_ = both_ways(
        q, k, v, d_out, query_offsets=cuda.to_device(rows), key_offsets=cuda.to_device(columns), **BANDS[0]
    )
    assert np.isfinite(out).all()


def test_what_is_seen_of_a_function():
    @nat.jit(device=True)
    def in_steps(score, batch, head, query, key):
        score -= head
        if key > query:
            return 1 + score
        return score + batch - 2

    @nat.jit(device=True)
    def doubled(score, batch, head, query, key):
        return score + score

    @nat.jit(device=True)
    def negated(score, batch, head, query, key):
        return key - score

    @nat.jit(device=True)
    def sometimes_constant(score, batch, head, query, key):
        if key > query:
            return 0.0
        return score

    functions = alibi, in_steps, squashed, doubled, negated, sometimes_constant
    assert [*map(only_adds_to_its_first_argument, functions)] == [True] * 2 + [False] * 4
    assert [may_read_argument(each, 1) for each in (same_document, striped)] == [False, True]


PACKED = {name: described((32, 2, 64)) for name in "qkv"} | {"query_offsets": described((3,), "int32")}
MADE = BlockMask(striped, (), described((2, 2, 1, 1), "uint8"), (32, 32))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"window": 5}, r"`window` is \(left, right\)"),
        ({"window": (-2, 0)}, r"`window` is \(left, right\)"),
        ({"align": "middle"}, "`align` is 'start' or 'end'"),
        ({"softcap": 0}, "`softcap` is None or a positive"),
        ({"score_mod": abs}, "`score_mod` is a device function"),
        ({"mask_args": (1,)}, "`mask_mod` is a device function"),
        ({"mask_mod": same_document, "mask_args": described((32,))}, r"Write \(array,\)"),
        ({"block_mask": striped}, "what kernels.block_mask returns"),
        ({"block_mask": MADE, "mask_mod": striped}, "brings its own"),
        ({"block_mask": MADE._replace(lengths=(32, 31))}, "made for 32 queries and 31 keys, not for 32 and 32"),
        ({"block_mask": MADE._replace(cells=described((1, 2, 1, 1), "uint8"))}, r"the shape \(2, 2, 1, 1\)"),
        (PACKED | {"block_mask": MADE}, "neither packed sequences nor a cache"),
        ({"query_offsets": described((3,), "int32")}, "`q` .* must have 3 axes"),
        ({"key_offsets": described((3,), "int32")}, "also need `query_offsets`"),
        (PACKED | {"q": described((16, 2, 64))}, "needs its own `key_offsets`"),
        (PACKED | {"key_offsets": described((4,), "int32")}, r"their shapes are \(3,\) and \(4,\)"),
        (PACKED | {"v": described((31, 2, 64))}, r"read as \(tokens, heads, head size\)"),
    ],
)
def test_refusals(changes, words):
    with pytest.raises(OperandError, match=words):
        attention(**{name: described((2, 2, 32, 64)) for name in "qkv"} | changes)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"score_mod": squashed}, "`score_mod` needs `score_grad`"),
        ({"key_lengths": None}, "takes no `key_lengths`"),
        ({"lse": described((2, 2, 31), "float32")}, r"`lse` .* must have the shape \(2, 2, 32\)"),
        ({"d_out": described((2, 2, 32, 64), "float32")}, "`d_out` holds float32"),
        ({"gradients": [described((2, 2, 32, 64))] * 3}, "`d_q` overlaps `q`"),
    ],
)
def test_refusals_of_backward(changes, words):
    arrays = {name: described((2, 2, 32, 64)) for name in ("q", "k", "v", "out", "d_out")}
    with pytest.raises(OperandError, match=words):
        attention_backward(**arrays | {"lse": described((2, 2, 32), "float32")} | changes)
