import math

import numpy as np
import pytest
from numba import cuda
from numba.cuda import types
from tile_support import assert_in_sass, assert_refused, empty, fill, launch

import numba_archtarget as nat
from numba_archtarget.device import approx, fragments, tiles, wgmma

f32 = types.float32
MATRIX, VECTOR = f32[:, ::1], f32[::1]
hopper = pytest.mark.gpu(target="sm_90a")


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def poison(*shape):
    return np.full(shape, np.nan, np.float32)


def causal_softmax(scores, out, smallest):
    x = fragments.load(scores, (128, 24))
    x.row_min().store(smallest)
    x = x.mask(fragments.row_indices(128, 1), -math.inf)
    top = fragments.maximum(x.row_max(), fragments.full((128, 1), -1e30))
    weights = fragments.apply(approx.exp2, x * 0.5 - top * 0.5)
    (weights / weights.row_sum(partial=True).row_sum()).store(out)


def test_softmax_stays_in_float32_registers():
    compiled = nat.compile(causal_softmax, (MATRIX, MATRIX, VECTOR), target="sm_90a")
    assert compiled.sass.count("SHFL.BFLY") == 3 * 4 * 2  # reductions, rows of a thread, steps
    assert compiled.sass.count("MUFU.EX2") == 128 * 24 // 128
    assert "DMUL" not in compiled.sass
    assert compiled.resources.local_bytes == 0


@hopper
def test_masks_reductions_and_broadcasting():
    scores = normal(128, 24)
    _, out, smallest = launch(causal_softmax, scores, poison(128, 24), poison(128))
    weights = np.tril(np.exp2(scores / 2))
    np.testing.assert_allclose(out, weights / weights.sum(axis=1, keepdims=True), rtol=1e-5)
    np.testing.assert_array_equal(smallest, scores.min(axis=1))


@cuda.jit(device=True)
def shifted(x, row, column, bias):
    return x + bias[column] * types.float32(row)


def arithmetic(source, bias, out):
    x = fragments.load(source, (64, 16), (-3, 2))
    rows, columns = fragments.row_indices(64), fragments.column_indices(16)
    total = wgmma.accumulator(64, 16)
    total += 1 - abs(x)
    total *= fragments.load(bias, (1, 16))
    before = total + 0
    total -= fragments.where((rows % 3 == 0) & ~(columns > rows // 2), -x, 2)
    total /= 4
    for _ in range(cuda.gridDim.x + 1):
        before = fragments.minimum(before * 2, 3)
    fragments.apply(shifted, total + before, rows, columns, bias).store(out, (1, -2))
    fragments.apply(math.fabs, before.rows(0, 64).columns(8, 8)).store(out, (0, 14))


def test_arithmetic_compiles_for_both_dialects_of_nvvm():
    def kernel(source, bias, out):
        x, columns = fragments.load(source, (64, 8)), fragments.column_indices(8)
        fragments.apply(shifted, fragments.where(x > 0, x, 0), 2, columns, bias).store(out)

    assert_in_sass(arithmetic, (MATRIX, VECTOR, MATRIX), "FMNMX", "FSEL")
    assert_in_sass(kernel, (MATRIX, VECTOR, MATRIX), "FFMA", target="sm_100f")


@hopper
def test_arithmetic_and_the_edges_of_arrays():
    source, bias = normal(50, 13), normal(16)
    out = launch(arithmetic, source, bias, poison(60, 20))[-1]
    x, (rows, columns) = np.pad(source[:, 2:], ((3, 11), (0, 5))), np.indices((64, 16))
    before = (1 - abs(x)) * bias
    total = (before - np.where((rows % 3 == 0) & ~(columns > rows // 2), -x, 2)) / 4
    before = np.minimum(np.minimum(before * 2, 3) * 2, 3)
    expected = poison(60, 20)
    expected[1:, :14] = (total + before + bias * rows)[:59, 2:]
    expected[:, 14:] = abs(before[:60, 8:14])
    np.testing.assert_allclose(out, expected, rtol=1e-5, atol=1e-5)


def through_tile(dtype, swizzle, transposed, rows=128, columns=128):
    def kernel(source, stored, loaded):
        if transposed:
            tile = tiles.allocate((columns, rows), dtype, swizzle).T
        else:
            tile = tiles.allocate((rows, columns), dtype, swizzle)
        fragments.load(source, (rows, columns)).store(tile)
        cuda.syncthreads()
        empty(tile, stored)
        cuda.syncthreads()
        fill(tile, source)
        fragments.load(tile).astype(f32).store(loaded)

    return kernel


@pytest.mark.parametrize("transposed, suffix", [(False, "M88.4"), (True, "MT88.4")])
def test_halves_move_as_matrices(transposed, suffix):
    kernel = through_tile(nat.bfloat16, 32, transposed, 64, 16)
    assert_in_sass(kernel, (MATRIX,) * 3, f"STSM.16.{suffix}", f"LDSM.16.{suffix}", "F2FP.BF16.F32.PACK_AB")


@hopper
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(
    "dtype, swizzle, rows, columns",
    [
        (nat.bfloat16, 128, 128, 128),
        (nat.bfloat16, 16, 64, 24),
        (types.float16, 64, 64, 64),
        (types.float16, 0, 128, 8),
        (f32, 128, 64, 64),
        (f32, 16, 64, 8),
        (nat.float8_e4m3, 32, 64, 64),
        (types.int8, 0, 64, 8),
    ],
    ids=str,
)
def test_fragments_and_tiles_agree(dtype, swizzle, rows, columns, transposed):
    source = np.random.default_rng(0).integers(-15, 16, (rows, columns)).astype(np.float32)
    kernel = through_tile(dtype, swizzle, transposed, rows, columns)
    _, stored, loaded = launch(kernel, source, poison(rows, columns), poison(rows, columns))
    np.testing.assert_array_equal(stored, source)
    np.testing.assert_array_equal(loaded, source)


def scaled_integers(out):
    total = wgmma.accumulator(64, 8, types.int32)
    total *= 0.5


@pytest.mark.parametrize(
    "words, kernel",
    [
        ("do not broadcast", lambda out: (fragments.full((64, 8), 1) + fragments.full((64, 16), 1)).store(out)),
        ("a multiple of 64 rows", lambda out: fragments.full((48, 8), 1).store(out)),
        ("multiples of 8", lambda out: fragments.full((64, 16), 1).columns(4, 8).store(out)),
        ("a tile of the same shape", lambda out: fragments.full((64, 8), 1).store(tiles.allocate((64, 16), f32))),
        ("takes a 2-D array", lambda out: fragments.full((64, 8), 1).store(out[0])),
        ("does not fit into", lambda out: wgmma.accumulator(64, 8).assign(fragments.full((128, 8), 1))),
        ("integers or booleans", lambda out: (fragments.full((64, 8), 1) & 1).store(out)),
        ("cannot be updated in place", scaled_integers),
    ],
)
def test_wrong_fragments_are_refused_at_the_users_line(words, kernel):
    assert_refused(words, kernel, MATRIX)
