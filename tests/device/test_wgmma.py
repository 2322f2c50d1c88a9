import re

import numpy as np
import pytest
from numba import cuda
from numba.cuda import types
from support import real_gpu, thinned
from tile_support import fill, launch

import numba_archtarget as nat
from numba_archtarget.device import fragments, tiles, wgmma

bf16, e4m3, e5m2 = nat.bfloat16, nat.float8_e4m3, nat.float8_e5m2
f16, f32, s8, u8, s32 = types.float16, types.float32, types.int8, types.uint8, types.int32
MATRIX = f32[:, ::1]
hopper = pytest.mark.gpu(target="sm_90a")

# A's type, B's, the accumulator's, and the machine instruction.
TYPES = [
    (bf16, bf16, f32, r"HGMMA.64x\d+x16.F32.BF16"),
    (f16, f16, f32, r"HGMMA.64x\d+x16.F32 "),
    (f16, f16, f16, r"HGMMA.64x\d+x16.F16 "),
    (f32, f32, f32, r"HGMMA.64x\d+x8.F32.TF32"),
    (e4m3, e4m3, f32, r"QGMMA.64x\d+x32.F32.E4M3.E4M3"),
    (e4m3, e5m2, f32, r"QGMMA.64x\d+x32.F32.E4M3.E5M2"),
    (e5m2, e4m3, f16, r"QGMMA.64x\d+x32.F16.E5M2.E4M3"),
    (e5m2, e5m2, f32, r"QGMMA.64x\d+x32.F32.E5M2.E5M2"),
    (s8, s8, s32, r"IGMMA.64x\d+x32.S8.S8"),
    (u8, s8, s32, r"IGMMA.64x\d+x32.U8.S8"),
    (s8, u8, s32, r"IGMMA.64x\d+x32.S8.U8"),
    (u8, u8, s32, r"IGMMA.64x\d+x32.U8.U8"),
]
EACH_TYPE_AND_SWIZZLE = [
    pytest.param(swizzle, row[:3], marks=[real_gpu] * bool((i - j) % 4))  # simulated, each type has one swizzle
    for i, row in enumerate(TYPES)
    for j, swizzle in enumerate([16, 32, 64, 128])
]
each_type = pytest.mark.parametrize("row", TYPES, ids=lambda row: "-".join(map(str, row[:3])))


def product_kernel(a_type, b_type, total_type, m, n, k, swizzle, a_major="k", b_major="k"):
    a_by_k, b_by_k = a_major == "k", b_major == "k"

    def product(a, b, from_tile, from_registers):
        left = tiles.allocate((m, k), a_type, swizzle) if a_by_k else tiles.allocate((k, m), a_type, swizzle).T
        right = tiles.allocate((n, k), b_type, swizzle).T if b_by_k else tiles.allocate((k, n), b_type, swizzle)
        fill(left, a)
        fill(right, b)
        total = wgmma.accumulator(m, n, total_type)
        wgmma.mma(total, left, right)
        wgmma.wait()
        total.store(from_tile)
        wgmma.mma(total, fragments.load(left), right, accumulate=False)
        wgmma.wait()
        total.store(from_registers)

    return product


def small_integers(dtype, shape, seed):
    """Every type holds them exactly, and so it does the sums of their products."""
    return np.random.default_rng(seed).integers(0 if dtype == u8 else -3, 4, shape).astype(np.float32)


def check_product(a_type, b_type, total_type, m, n, k, *layout):
    a, b = small_integers(a_type, (m, k), 1), small_integers(b_type, (k, n), 2)
    poison = np.full((m, n), np.nan, np.float32)
    *_, from_tile, from_registers = launch(
        product_kernel(a_type, b_type, total_type, m, n, k, *layout), a, b, poison, poison
    )
    np.testing.assert_array_equal(from_tile, a @ b)
    np.testing.assert_array_equal(from_registers, a @ b)


@each_type
def test_each_type_assembles_from_tiles_and_from_registers(row):
    *dtypes, instruction = row
    depth = 256 // dtypes[0].bitwidth
    compiled = nat.compile(product_kernel(*dtypes, 64, 8, depth, 32), (MATRIX,) * 4, target="sm_90a")
    found = re.findall(instruction + r".*", compiled.sass)
    assert [bool(re.search(r"R\d+, R\d+, gdesc", line)) for line in found] == [False, True]


@hopper
@pytest.mark.parametrize(("swizzle", "row"), EACH_TYPE_AND_SWIZZLE, ids=str)
def test_values_of_each_type_and_swizzle(row, swizzle):
    check_product(*row, 128, 24, 2048 // row[0].bitwidth, swizzle)  # two panels at the widest swizzle


@hopper
@pytest.mark.parametrize(
    ("dtype", "majors", "swizzle"),
    thinned([bf16, f16], [("mn", "k"), ("k", "mn"), ("mn", "mn")], [16, 32, 64, 128], every=7),
    ids=str,
)
def test_values_of_each_major(dtype, majors, swizzle):
    check_product(dtype, dtype, f32, 128, 128, 64, swizzle, *majors)


def every_n_kernel(dtype, total_type, widths):
    lines = [
        "def every_n(a, b, out):",
        "    left, right = tiles.allocate((64, depth), dtype, 32), tiles.allocate((256, depth), dtype, 32).T",
        "    fill(left, a)",
        "    fill(right, b)",
    ]
    for n in widths:
        lines += [
            f"    total{n} = wgmma.accumulator(64, {n}, total_type)",
            f"    wgmma.mma(total{n}, left, right.columns(0, {n}), accumulate=False)",
            "    wgmma.wait()",
            f"    total{n}.columns({n - 8}, 8).store(out, (0, {n - 8}))",
        ]
    names = {**globals(), "dtype": dtype, "total_type": total_type, "depth": 256 // dtype.bitwidth}
    exec("\n".join(lines), names)
    return names["every_n"]


def widths_of(dtype):
    return [n for n in range(8, 257, 8) if dtype != s8 or n <= 32 or n % 16 == 0]


FAMILIES = [(bf16, f32), (f16, f16), (f32, f32), (e4m3, f32), (s8, s32)]


@pytest.mark.parametrize(("dtype", "total_type"), FAMILIES, ids=str)
def test_every_n_assembles(dtype, total_type):
    compiled = nat.compile(every_n_kernel(dtype, total_type, widths_of(dtype)), (MATRIX,) * 3, target="sm_90a")
    assert [int(n) for n in re.findall(r"GMMA.64x(\d+)x", compiled.sass)] == widths_of(dtype)


@hopper
@pytest.mark.parametrize("family", thinned(FAMILIES, every=4), ids=str)
def test_values_of_every_n(family):
    dtype, total_type = family
    depth, widths = 256 // dtype.bitwidth, widths_of(dtype)
    a, b = small_integers(dtype, (64, depth), 3), small_integers(dtype, (depth, 256), 4)
    out = launch(every_n_kernel(dtype, total_type, widths), a, b, np.full((64, 256), np.nan, np.float32))[-1]
    last_columns = [column for n in widths for column in range(n - 8, n)]
    np.testing.assert_array_equal(out[:, last_columns], (a @ b)[:, last_columns])


def in_steps(a, b, out):
    left, right = tiles.allocate((128, 128), bf16, 128), tiles.allocate((32, 128), bf16, 128).T
    fill(left, a)
    fill(right, b)
    lower = left.rows(64 * cuda.gridDim.x, 64)
    total, other = wgmma.accumulator(64, 32), wgmma.accumulator(64, 32)
    total.assign(7)
    for step in range(4):
        wgmma.mma(total, lower.columns(32 * step, 32), right.rows(32 * step, 32), accumulate=step > 0, commit=False)
        wgmma.commit()
    wgmma.wait()
    total *= 2
    wgmma.mma(total, left.rows(0, 64), right, negate=True)
    wgmma.mma(other, lower, right)
    wgmma.wait(1)
    total.store(out, (0, 0))
    wgmma.wait(0)
    other.store(out, (64, 0))


def test_groups_stay_in_flight_without_serialisation():
    compiled = nat.compile(in_steps, (MATRIX,) * 3, target="sm_90a")
    assert not compiled.advisories
    assert "WARPGROUP.DEPBAR.LE gsb0, 0x1" in compiled.sass
    assert "WARPGROUP.ARRIVE" in compiled.sass


@hopper
def test_views_flags_and_groups_in_flight():
    a, b = small_integers(bf16, (128, 128), 5), small_integers(bf16, (128, 32), 6)
    out = launch(in_steps, a, b, np.full((128, 32), np.nan, np.float32))[-1]
    np.testing.assert_array_equal(out, np.vstack([2 * a[64:] @ b - a[:64] @ b, a[64:] @ b]))


def saturating(a, b, out):
    left, right = tiles.allocate((64, 32), s8, 32), tiles.allocate((8, 32), s8, 32).T
    fill(left, a)
    fill(right, b)
    total = wgmma.accumulator(64, 8, s32)
    total.assign(2**31 - 5)
    wgmma.mma(total, left, right, saturate=True)
    wgmma.wait()
    total.store(out)


@hopper
def test_integers_saturate_on_request():
    a, b = small_integers(s8, (64, 32), 7), small_integers(s8, (32, 8), 8)
    out = launch(saturating, a, b, np.zeros((64, 8), np.int32))[-1]
    np.testing.assert_array_equal(out, np.minimum((a @ b).astype(np.int64) + 2**31 - 5, 2**31 - 1))


raw_product = nat.asm(
    "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16 {%0, %1, %2, %3}, %4, %5, 0, 1, 1, 0, 0;"
    "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;",
    types.UniTuple(f32, 4)(types.uint64, types.uint64),
)


def by_hand(a, b, out):
    left, right = tiles.allocate((64, 16), bf16, 32), tiles.allocate((8, 16), bf16, 32).T
    fill(left, a)
    fill(right, b)
    wgmma.fence()
    registers = raw_product(wgmma.descriptor(left, "a"), wgmma.descriptor(right, "b"))
    fragments.from_registers(registers, (64, 8)).store(out)


def test_descriptors_feed_a_product_written_in_asm():
    assert "HGMMA.64x8x16.F32.BF16" in nat.compile(by_hand, (MATRIX,) * 3, target="sm_90a").sass


@hopper
def test_values_of_a_product_written_in_asm():
    a, b = small_integers(bf16, (64, 16), 9), small_integers(bf16, (16, 8), 10)
    np.testing.assert_array_equal(launch(by_hand, a, b, np.zeros((64, 8), np.float32))[-1], a @ b)


@pytest.mark.parametrize(
    "arguments, words",
    [
        ((bf16, f16, f32, 64, 8, 16, 32), "cannot multiply bfloat16 by float16"),
        ((bf16, bf16, f16, 64, 8, 16, 32), "bfloat16 into float16"),
        ((bf16, bf16, f32, 32, 8, 16, 32), "multiple of 64 rows"),
        ((bf16, bf16, f32, 64, 264, 16, 32), "columns up to 256"),
        ((bf16, bf16, f32, 256, 256, 16, 32), "more than the 255 registers"),
        ((bf16, bf16, f32, 64, 8, 8, 16), "multiple of 16 for bfloat16, not 8"),
        ((bf16, bf16, f32, 64, 8, 16, 0), "with a swizzle of 16, 32, 64 or 128 B"),
        ((s8, s8, s32, 64, 40, 32, 32), "multiple of 16, not 40"),
        ((e4m3, e4m3, f32, 64, 32, 32, 32, "k", "mn"), "transposes only 16-bit operands"),
    ],
)
def test_wrong_products_are_refused_at_the_users_line(arguments, words):
    with pytest.raises(nat.CompileError, match=words) as caught:
        nat.compile(product_kernel(*arguments), (MATRIX,) * 4, target="sm_90a")
    assert f'File "{__file__}"' in str(caught.value)


def test_a_missing_transpose_is_named():
    def kernel():
        wgmma.mma(wgmma.accumulator(64, 32), tiles.allocate((64, 64), bf16, 128), tiles.allocate((32, 64), bf16, 128))

    with pytest.raises(nat.CompileError, match=r"Pass b\.T"):
        nat.compile(kernel, (), target="sm_90a")


@pytest.mark.parametrize("target", ["sm_90", "sm_100a"])
def test_other_targets_are_told_to_use_sm_90a(target):
    with pytest.raises(nat.TargetError, match=f"wgmma.accumulator needs sm_90a, but .* {target}"):
        nat.compile(saturating, (MATRIX,) * 3, target=target)
