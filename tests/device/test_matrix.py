"""`cp.async`, `ldmatrix`, `stmatrix` and `mma.sync`."""

import re

import numpy as np
import pytest
from language_support import DIALECTS, refused_line
from numba import cuda
from numba.cuda import types

import numba_archtarget as nat
from numba_archtarget.device import cp_async, matrix, mbarrier, memory, mma, tiles

BYTES, HALVES, WORDS = types.uint8[:, ::1], types.uint16[:, ::1], types.uint32[:, ::1]


@nat.jit
def copy(source, out, nbytes: nat.Constant):
    staged = cuda.shared.array((32, 48), np.uint8, alignment=16)
    lane = cuda.threadIdx.x
    staged[lane] = 255
    cp_async.copy(staged, (lane, 0), source, (lane, 0), nbytes)
    cp_async.commit()
    cp_async.copy(staged, (lane, 16), source, (lane, 0), nbytes, valid=lane % 2 == 0)
    cp_async.commit()
    cp_async.wait(1)
    out[lane, 0] = staged[lane, 0]
    landed = mbarrier.allocate(32)
    cp_async.copy(staged, (lane, 32), source, (lane, 0), nbytes, valid=lane % (nbytes + 1))
    cp_async.arrive(landed.address)
    mbarrier.wait(landed, 0)
    for i in range(1, 48):
        out[lane, i] = staged[lane, i]


@pytest.mark.parametrize(
    ("nbytes", "name", "target"), [(8, "LDGSTS.E.64", "sm_80"), (16, "LDGSTS.E.BYPASS.128", "sm_100f")]
)
def test_cp_async_is_in_the_sass(nbytes, name, target):
    sass = nat.compile(copy, (BYTES, BYTES, nat.Constant(nbytes)), target).sass
    assert sass.count(name) == 3
    assert all(each in sass for each in ("LDGDEPBAR", "DEPBAR.LE SB0, 0x1", "ARRIVES.LDGSTSBAR"))


def test_a_static_loop_drains_the_groups_one_by_one():
    def kernel():
        for done in nat.static_range(3):
            cp_async.wait(2 - done)

    assert re.findall(r"wait_group (\d);", nat.compile(kernel, (), "sm_80").ptx) == ["2", "1", "0"]


@pytest.mark.gpu(target="sm_80")
@pytest.mark.parametrize("nbytes", [4, 8, 16])
def test_cp_async_copies_and_fills_with_zeros(nbytes):
    source = np.random.default_rng(0).integers(1, 255, (32, 16), np.uint8)
    out, expected = np.zeros((32, 48), np.uint8), np.full((32, 3, 16), 255)
    copy[1, 32](source, out, nbytes)
    for lane in range(32):
        for part, valid in enumerate([nbytes, nbytes * (lane % 2 == 0), lane % (nbytes + 1)]):
            expected[lane, part, :nbytes] = source[lane, :nbytes] * (np.arange(nbytes) < valid)
    np.testing.assert_array_equal(out, expected.reshape(32, 48))


@nat.jit
def through_registers(source, held, out, count: nat.Constant, transpose: nat.Constant):
    first, second = cuda.shared.array((32, 8), np.uint16, alignment=16), tiles.allocate((32, 64), np.uint16, 128)
    lane = cuda.threadIdx.x
    memory.store(first, (lane, 0), memory.load(source, (lane, 0)))
    cuda.syncwarp()
    values = matrix.ldmatrix(first, (lane, 0), count, transpose)
    memory.store(held, (lane, 0), values)
    matrix.stmatrix(second, (lane, 24), values, transpose=transpose)
    cuda.syncwarp()
    for column in range(8 if lane < 8 * count else 0):
        out[lane, column] = second[lane, 24 + column]


@pytest.mark.parametrize("target", DIALECTS)
@pytest.mark.parametrize(
    ("count", "transpose", "suffix"), [(1, False, "M88 "), (2, True, "MT88.2"), (4, False, "M88.4")]
)
def test_matrix_moves_are_in_the_sass(count, transpose, suffix, target):
    argtypes = HALVES, WORDS, HALVES, nat.Constant(count), nat.Constant(transpose)
    sass = nat.compile(through_registers, argtypes, target).sass
    assert f"LDSM.16.{suffix}" in sass
    assert f"STSM.16.{suffix}" in sass


@pytest.mark.gpu(target="sm_90")
@pytest.mark.parametrize("transpose", [False, True])
@pytest.mark.parametrize("count", [1, 2, 4])
def test_matrices_are_spread_over_the_lanes_and_gathered_again(count, transpose):
    source = np.arange(256, dtype=np.uint16).reshape(32, 8)
    held, out = np.zeros((32, 4), np.uint32), np.zeros_like(source)
    through_registers[1, 32](source, held, out, count, transpose)
    for number, square in enumerate(source.reshape(4, 8, 8)[:count]):
        pairs = held.view(np.uint16)[:, 2 * number : 2 * number + 2]
        np.testing.assert_array_equal(pairs.reshape(8, 8), square.T if transpose else square)
    np.testing.assert_array_equal(out[: 8 * count], source[: 8 * count])


@nat.jit
def multiply(a, b, total, dtype: nat.Constant):
    """`a` is 16 rows of 32 bytes, and `b` 8."""
    staged = cuda.shared.array((24, 8), np.uint32, alignment=16)
    lane = cuda.threadIdx.x
    if lane < 24:
        for word in range(8):
            staged[lane, word] = a[lane, word] if lane < 16 else b[lane - 16, word]
    cuda.syncwarp()
    left = matrix.ldmatrix(staged, (lane % 16, lane // 16 * 4))
    right = matrix.ldmatrix(staged, (16 + lane % 8, lane // 8 % 2 * 4), 2)
    row, column = lane // 4, lane % 4 * 2
    before = memory.load(total, (row, column), 2) + memory.load(total, (row + 8, column), 2)
    after = mma.sync(left, right, before, dtype)
    memory.store(total, (row, column), after[:2])
    memory.store(total, (row + 8, column), after[2:])


PRODUCTS = [
    (nat.bfloat16, "bfloat16", "HMMA.16816.F32.BF16"),
    (types.float16, "float16", "HMMA.16816.F32 "),
    (types.float32, "float32", "HMMA.1688.F32.TF32"),
    (nat.float8_e4m3, "float8_e4m3fn", "QMMA.16832.F32.E4M3.E4M3"),
    (nat.float8_e5m2, "float8_e5m2", "QMMA.16832.F32.E5M2.E5M2"),
    (types.int8, "int8", "IMMA.16832.S8.S8"),
    (types.uint8, "uint8", "IMMA.16832.U8.U8"),
]


@pytest.mark.parametrize(("dtype", "name", "opcode"), PRODUCTS, ids=[each[1] for each in PRODUCTS])
def test_mma_is_in_the_sass(dtype, name, opcode):
    total = (types.int32 if "int" in name else types.float32)[:, ::1]
    target = "sm_120" if "e5m2" in name else "sm_89" if "float8" in name else "sm_80"
    assert opcode in nat.compile(multiply, (WORDS, WORDS, total, nat.Constant(dtype)), target).sass


@pytest.mark.gpu(target="sm_89")
@pytest.mark.parametrize(("dtype", "name"), [each[:2] for each in PRODUCTS], ids=[each[1] for each in PRODUCTS])
def test_mma_adds_the_product(dtype, name):
    pytest.importorskip("ml_dtypes")
    random, depth = np.random.default_rng(2), 256 // dtype.bitwidth
    a, b = (random.integers(0 if name == "uint8" else -4, 5, (rows, depth)) for rows in (16, 8))
    total = random.integers(-9, 9, (16, 8)).astype(np.int32 if "int" in name else np.float32)
    expected = total + a @ b.T
    multiply[1, 32](*(each.astype(np.float32).astype(name).view(np.uint32) for each in (a, b)), total, dtype)
    np.testing.assert_array_equal(total, expected)


@pytest.mark.parametrize(
    ("statement", "words"),
    [
        ("matrix.ldmatrix(a, (0, 0), 3)", "1, 2 or 4 matrices"),
        ("matrix.ldmatrix(a, (0, 4))", "multiple of 16 B"),
        ("matrix.ldmatrix(b, (0, 0), transpose=True)", "transposes 16-bit"),
        ("matrix.ldmatrix(tiles.allocate((8, 8), uint16).T, (0, 0))", "transposed tile"),
        ("matrix.stmatrix(a, (0, 0), (1.5, 2.5))", "tuple of uint32"),
        ("cp_async.copy(a, (0, 0), a, (0, 0), 12)", "4, 8 or 16 bytes"),
        ("cp_async.copy(a, (0, 0), b, (0, 0))", "does not convert"),
        ("cp_async.copy(a, (0, 0), a, (0, 0), valid=17)", "0 to 16 bytes"),
        ("cp_async.copy(a, (0, 0), uint32(0), 0)", "needs global memory"),
        ("cp_async.wait(a[0, 0])", "at compile time"),
        ("cp_async.wait(-1)", "0 to 63"),
        ("cp_async.arrive(a)", "uint32 address"),
        ("w = b[0, 0]; mma.sync((w, w), (w, w), (w, w, w, w), float16)", "tuple of 4 uint32 as `a`"),
        ("w = b[0, 0]; mma.sync((w, w, w, w), (w, w), (w, w, w, w), float16)", "4 float32 as `total`"),
        ("mma.sync(a, a, a, int32)", "not int32"),
    ],
)
def test_wrong_shapes_types_and_alignments_are_refused(statement, words):
    assert words in refused_line(statement, HALVES, WORDS)
