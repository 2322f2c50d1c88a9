"""Narrow floats, vector loads and stores, and the approximate functions."""

import numpy as np
import pytest
from language_support import DIALECTS, FLOATS, WORDS, refused_line
from numba import cuda
from numba.cuda import types

import numba_archtarget as nat
from numba_archtarget.device import approx, formats, memory

# The name in ml_dtypes, and in SASS.
FORMATS = {
    nat.bfloat16: ("bfloat16", "BF16"),
    types.float16: ("float16", "F16"),
    nat.float8_e4m3: ("float8_e4m3fn", "E4M3"),
    nat.float8_e5m2: ("float8_e5m2", "E5M2"),
}
every_format = pytest.mark.parametrize("dtype", FORMATS, ids=str)


def numpy_type(dtype):
    pytest.importorskip("ml_dtypes")
    return np.dtype(FORMATS[dtype][0])


def nearest(values, dtype):
    """The closest finite values of the format, ties to even, found by search and so rounded only once."""
    kind = numpy_type(dtype)
    grid = np.arange(1 << (8 * kind.itemsize - 1), dtype=f"u{kind.itemsize}").view(kind).astype(np.float32)
    grid = grid[np.isfinite(grid)].astype(np.float64)
    size = np.abs(values.astype(np.float64))
    above = np.searchsorted(grid, size).clip(1, len(grid) - 1)
    excess = (size - grid[above - 1]) - (grid[above] - size)
    return np.copysign(grid[np.where((excess > 0) | ((excess == 0) & (above % 2 == 0)), above, above - 1)], values)


def samples(dtype, source):
    """Random values, ties between neighbours of the format, and values a hair away from those ties."""
    random = np.random.default_rng(0).uniform(-400, 400, 512) / np.tile([1, 1000], 256)
    ties = np.add.outer(1 + 2.0 ** -np.array([3, 4, 8, 11]), [0, 2.0**-40, -(2.0**-40), 0.25]).ravel()
    return np.concatenate([random, ties, -ties, [0, 1, 6e4, -6e4]]).astype(source)


@nat.jit
def cast(source, narrow, back, whole):
    staged = cuda.shared.array(1, narrow.dtype)
    for i in range(source.size):
        staged[0] = source[i]
        narrow[i] = staged[0]
        back[i] = narrow[i] * types.float32(2)
        whole[i] = narrow[i]


@nat.jit
def pack_and_unpack(source, bits, back, dtype: nat.Constant):
    for i in range(bits.size):
        if dtype.bitwidth == 16:
            bits[i] = formats.pack(dtype, source[2 * i], source[2 * i + 1])
        else:
            bits[i] = formats.pack(dtype, *memory.load(source, 4 * i))
        memory.store(back, 32 // dtype.bitwidth * i, formats.unpack(dtype, bits[i]))


@every_format
@pytest.mark.parametrize("target", DIALECTS)
def test_conversions_are_instructions_and_compile_no_c(dtype, target, monkeypatch):
    monkeypatch.delattr(nat.nvrtc, "compile")
    assert FORMATS[dtype][1] in nat.compile(cast, (types.float64[::1], dtype[::1], FLOATS, WORDS), target).sass
    sass = nat.compile(pack_and_unpack, (FLOATS, WORDS, FLOATS, nat.Constant(dtype)), target).sass
    assert f"{FORMATS[dtype][1]}.F32.PACK_AB" in sass


@pytest.mark.gpu(target="sm_89")
@every_format
@pytest.mark.parametrize("source", [np.float32, np.float64, np.int32])
def test_casts_round_once_to_the_nearest(dtype, source):
    values = samples(dtype, source)
    narrow, back, whole = (np.zeros(len(values), kind) for kind in (numpy_type(dtype), np.float32, np.int32))
    cast[1, 1](values, narrow, back, whole)
    expected = nearest(values, dtype)
    np.testing.assert_array_equal(narrow.astype(np.float64), expected)
    np.testing.assert_array_equal(back, 2 * expected)
    assert np.abs(whole - expected).max() < 1


@pytest.mark.gpu(target="sm_89")
@every_format
def test_packed_values_lie_first_in_the_low_bits(dtype):
    values = samples(dtype, np.float32)
    bits, back = np.zeros(len(values) * dtype.bitwidth // 32, np.uint32), np.zeros_like(values)
    pack_and_unpack[1, 1](values, bits, back, dtype)
    np.testing.assert_array_equal(bits.view(numpy_type(dtype)).astype(np.float64), nearest(values, dtype))
    np.testing.assert_array_equal(back, nearest(values, dtype))


@nat.jit
def literals(out):
    out[0] = formats.bitcast(nat.bfloat16(1), types.uint16)
    out[1] = formats.bitcast(nat.float8_e4m3(-2), types.uint8)
    out[2] = formats.bitcast(types.float32(0.5), types.uint32)


@pytest.mark.gpu(target="sm_89")
def test_literals_convert_by_value():
    out = np.zeros(3, np.uint32)
    literals[1, 1](out)
    assert out.tolist() == [0x3F80, 0xC0, 0x3F000000]


@pytest.mark.parametrize("dtype", [nat.bfloat16, nat.float8_e4m3], ids=str)
def test_they_mix_with_other_numbers(dtype):
    def kernel(x, out):
        padded = x[1] if out[0] > 0 else types.float32(0)
        out[0] = max(padded, x[2]) + (x[3] > padded)

    def widening(x, out):
        out[0] = float(x[0]) / 0.3

    assert "f64" not in nat.compile(kernel, (dtype[::1], FLOATS), "sm_90").ptx
    assert "f64" in nat.compile(widening, (dtype[::1], FLOATS), "sm_90").ptx


def test_8_bit_floats_need_their_conversions():
    assert nat.compile(literals, (WORDS,), "sm_89").cubin
    message = refused_line("a[0] = 1.5", nat.float8_e5m2[::1], target="sm_80", error=nat.TargetError)
    assert "needs sm_89 or later" in message


def test_bfloat16_still_converts_where_no_instruction_does():
    def kernel(out, x):
        out[0] = x[0]

    assert nat.compile(kernel, (nat.bfloat16[::1], FLOATS), "sm_75").cubin


@nat.jit
def copy_vectors(source, out):
    staged = cuda.shared.array((32, 16 // (out.dtype.bitwidth // 8)), out.dtype, alignment=16)
    row = cuda.threadIdx.x
    memory.store(staged, (row, 0), memory.load(source, (row, 0)))
    cuda.syncthreads()
    words = memory.load(memory.shared_address(staged, (31, 0)), -16 * row, dtype=types.uint32)
    memory.store(memory.address(out, (row, 0)), 0, words, dtype=types.uint32)


@pytest.mark.parametrize("target", DIALECTS)
@pytest.mark.parametrize("dtype", [types.int8, nat.bfloat16, types.float32, types.float64], ids=str)
def test_sixteen_bytes_move_in_one_instruction(dtype, target):
    sass = nat.compile(copy_vectors, (dtype[:, ::1], dtype[:, ::1]), target).sass
    assert [sass.count(each) for each in ("LDG.E.128", "STS.128", "LDS.128", ".E.128")] == [1, 1, 1, 2]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.float32, np.float64])
def test_vectors_keep_their_elements(dtype):
    source = np.random.default_rng(1).uniform(-100, 100, (32, 16 // np.dtype(dtype).itemsize)).astype(dtype)
    out = np.zeros_like(source)
    copy_vectors[1, 32](source, out)
    np.testing.assert_array_equal(out, source[::-1])


@nat.jit
def approximate(x, out):
    i = cuda.threadIdx.x
    out[i, 0], out[i, 1], out[i, 2] = approx.exp2(x[i]), approx.log2(x[i]), approx.reciprocal(x[i])
    out[i, 3], out[i, 4] = approx.rsqrt(x[i]), approx.tanh(x[i])


@pytest.mark.parametrize("target", DIALECTS)
def test_approximations_are_one_instruction_each(target):
    sass = nat.compile(approximate, (FLOATS, types.float32[:, ::1]), target).sass
    assert all(f"MUFU.{name}" in sass for name in ("EX2", "LG2", "RCP", "RSQ", "TANH"))
    assert "FMUL" not in sass


@pytest.mark.gpu
def test_approximations_are_close():
    x, out = np.linspace(0.1, 20, 64, dtype=np.float32), np.zeros((64, 5), np.float32)
    approximate[1, 64](x, out)
    np.testing.assert_allclose(out[:, :4].T, [np.exp2(x), np.log2(x), 1 / x, x**-0.5], rtol=1e-6, atol=3e-7)
    np.testing.assert_allclose(out[:, 4], np.tanh(x), rtol=2**-10)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("memory.load(a, 2)", "multiple of 16 B, but index 2 of float32 is 8 B in"),
        ("memory.load(a, 0, 3)", "not 3 of float32"),
        ("memory.load(a, (0, 0))", "needs 1 indices"),
        ("memory.load(a, a[0])", "takes an integer as an index"),
        ("memory.load(b, (0, 0))", "not contiguous"),
        ("memory.load(memory.address(a, 0), 0)", "dtype="),
        ("memory.load(a[0], 0)", "takes an array"),
        ("memory.load(None, 0)", "None"),
        ("memory.store(a, 0, (1, 2, 3, 4, 5))", "not 5 of float32"),
        ("memory.store(c, 0, (1, 2))", "cannot write"),
        ("formats.pack(float32, 1, 2)", "as its format"),
        ("formats.pack(float16, 1, 2, 3, 4)", "takes 2 values"),
        ("formats.unpack(float16, a[0])", "uint16 or a uint32"),
        ("formats.bitcast(a[0], uint16)", "of one size"),
        ("approx.exp2(a)", "takes a number"),
    ],
)
def test_wrong_types_sizes_and_alignments_are_refused(statement, words):
    assert words in refused_line(statement, FLOATS, types.float32[::1, :], FLOATS.copy(readonly=True))
