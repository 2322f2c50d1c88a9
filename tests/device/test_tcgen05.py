"""Products, copies and commits, against the same operations from <cuda/ptx>."""

import functools
import itertools

import numpy as np
import pytest
from numba import cuda
from numba.cuda import types
from numba.cuda.types import float16, float32, int8, int32, uint8, uint32, uint64
from ptx_trace import SHARED, assert_refused, only, trace
from tcgen05_reference import assert_as_in_c
from tile_support import fill

import numba_archtarget as nat
from numba_archtarget import bfloat16, float8_e4m3, float8_e5m2
from numba_archtarget.device import mbarrier, tcgen05, tiles, warpgroup

OUT = types.CPointer(uint32)


def build(kernel, target="sm_100f", **options):
    return nat.compile(kernel, (OUT,), target=target, **options)


def test_every_unscaled_kind():
    def kernel(out):
        memory = tcgen05.allocate(tcgen05.accumulator(128, 256), tcgen05.accumulator(64, 24, float16))
        wide, small = memory.matrices
        a, b = tiles.allocate((128, 64), uint8, 64), tiles.allocate((256, 64), uint8, 64)
        done = mbarrier.allocate(sync=False)
        left = a.reinterpret(tiles.layout((128, 32), bfloat16, 64))
        tcgen05.mma(wide, left, b.reinterpret(tiles.layout((256, 32), bfloat16, 64)).T, accumulate=False)
        left = a.reinterpret(tiles.layout((64, 16), float16, 32))
        tcgen05.mma(small, left, b.reinterpret(tiles.layout((24, 16), float16, 32)).T, negate=True)
        left = a.reinterpret(tiles.layout((128, 8), float32, 16))
        tcgen05.mma(wide, left, b.reinterpret(tiles.layout((256, 8), float32, 16)).T, accumulate=out[0] > 7)
        left = a.reinterpret(tiles.layout((32, 128), float8_e4m3, 64))
        tcgen05.mma(wide, left.T, b.reinterpret(tiles.layout((32, 256), float8_e5m2, 64)))
        tcgen05.mma(wide, a.columns(32, 32), b.columns(0, 32).T, formats=("e2m3", "e2m1"))
        tcgen05.mma(small, a.rows(64, 64).columns(0, 32), b.rows(8, 24).columns(0, 32).T, formats=("e3m2", "e4m3"))
        signed = b.reinterpret(tiles.layout((48, 32), int8, 32))
        tcgen05.mma(wide.reinterpret(tcgen05.accumulator(128, 48, int32)), a.columns(0, 32), signed.T, saturate=True)
        tcgen05.commit(memory, done)
        tcgen05.commit(wide, done, multicast=0b101)
        tcgen05.free(memory)

    body = """
    auto a = [](int offset) { return tile(offset, 16, 512, SWIZZLE_64); };
    auto b = [](int offset) { return tile(8192 + offset, 16, 512, SWIZZLE_64); };
    u32 small = memory + 256;
    after();
    mma(kind_f16, group, memory, a(0), b(0), plain(128, 256, D_F32, BF16, BF16), false);
    mma(kind_f16, group, memory, a(32), b(32), plain(128, 256, D_F32, BF16, BF16), true);
    after();
    mma(kind_f16, group, small, tile(0, 16, 256, SWIZZLE_32), tile(8192, 16, 256, SWIZZLE_32),
        plain(64, 24, D_F16, F16, F16, 0, 0, 1), true);
    after();
    mma(kind_tf32, group, memory, tile(0, 2048, 128, UNSWIZZLED), tile(8192, 4096, 128, UNSWIZZLED),
        plain(128, 256, D_F32, TF32, TF32), out[0] > 7);
    after();
    mma(kind_f8f6f4, group, memory, tile(0, 2048, 512, SWIZZLE_64), tile(8192, 2048, 512, SWIZZLE_64),
        plain(128, 256, D_F32, E4M3, E5M2, 1, 1), true);
    after();
    mma(kind_f8f6f4, group, memory, a(32), b(0), plain(128, 256, D_F32, E2M3, E2M1), true);
    after();
    mma(kind_f8f6f4, group, small, a(4096), b(512), plain(64, 24, D_F16, E3M2, E4M3), true);
    after();
    mma(kind_i8, group, memory, a(0), tile(8192, 16, 256, SWIZZLE_32),
        plain(128, 48, D_S32, U8, S8, 0, 0, 0, 1), true);
    tcgen05_commit(group, at<u64>(24592));
    tcgen05_commit_multicast(group, at<u64>(24592), u16(0b101));
    """
    assert_as_in_c(build(kernel, "sm_100a"), body, columns=512, slot=24576)


@pytest.mark.parametrize(("rank", "mask"), [(0, 0b11), (3, 0b1100)])
def test_a_pair_multiplies_twice_the_rows_and_commits_to_both_blocks(rank, mask):
    body = f"""
    u32 a = memory + 128, folded = memory + 144;
    after();
    for (int k = 0; k < 2; k++) tcgen05_cp_128x256b(group, a + 8 * k, tile(32 * k, 16, 1024, SWIZZLE_128));
    after();
    for (int k = 0; k < 2; k++)
        mma_held(kind_f16, group, memory + 64, a + 8 * k, tile(16384 + 32 * k, 16, 1024, SWIZZLE_128),
                 plain(256, 64, D_F32, F16, F16), true);
    after();
    mma(kind_f16, group, folded, tile(0, 16, 1024, SWIZZLE_128), tile(16384, 16, 1024, SWIZZLE_128),
        plain(128, 64, D_F32, F16, F16), true);
    tcgen05_commit_multicast(group, at<u64>(20496), u16({mask}));
    """
    assert_as_in_c(paired(), body, columns=256, blocks=2, slot=20480, rank=rank)


@functools.cache
def paired():
    def kernel(out):
        described = tcgen05.accumulator(128, 64, count=2), tcgen05.operand(128, 32, float16)
        memory = tcgen05.allocate(described[0], described[1], tcgen05.accumulator(64, 64), pair=True)
        totals, held, folded = memory.matrices
        a, b = tiles.allocate((128, 64), float16, 128), tiles.allocate((32, 64), float16, 128)
        done = mbarrier.allocate(sync=False)
        tcgen05.copy(held, a.columns(0, 32))
        tcgen05.mma(totals[1], held, b.columns(0, 32).T)
        tcgen05.mma(folded, a.rows(0, 64).columns(0, 16), b.columns(0, 16).T)
        tcgen05.commit(memory, done)
        tcgen05.free(memory)

    return build(kernel, cluster=4)


def test_a_pair_meets_before_it_allocates_and_before_it_frees():
    steps = ("alloc", "arrive", "wait", "dealloc")
    order = [name for parts, _ in only(trace(paired().ptx), "barrier", "alloc", "dealloc") for name in parts & {*steps}]
    assert order == ["arrive", "wait", "alloc", "arrive", "wait", "arrive", "wait", "dealloc"]


@pytest.mark.parametrize(
    ("formats", "scale", "count", "kind", "block", "codes"),
    [
        (("e4m3", "e2m1"), "ue8m0", 4, "mxf8f6f4", 32, "E4M3, E2M1"),
        ("e2m1x2", "ue8m0", 8, "mxf4", 32, "FP4, FP4"),
        ("e2m1x2", "ue8m0", 16, "mxf4nvf4", 16, "FP4, FP4"),
        ("e2m1x2", "ue4m3", 16, "mxf4nvf4", 16, "FP4, FP4"),
    ],
)
def test_block_scaling(formats, scale, count, kind, block, codes):
    def kernel(out):
        of_a, of_b = tcgen05.scales(128, count, scale), tcgen05.scales(192, count, scale)
        memory = tcgen05.allocate(tcgen05.accumulator(128, 192), of_a, of_b)
        total, a_scales, b_scales = memory.matrices
        a, b = tiles.allocate((128, 128), uint8, 128), tiles.allocate((192, 128), uint8, 128)
        tcgen05.copy(b_scales, tiles.allocate(256 * count, uint8))
        tcgen05.mma(total, a, b.T, formats=formats, scales=(a_scales, b_scales))
        tcgen05.free(memory)

    # Only the latest <cuda/ptx> has .block16 and .block32, without which a family target has no scaling.
    body = f"""
    u32 a_scales = memory + 192, b_scales = a_scales + {max(count, 8)};
    after();
    _Pragma("unroll") for (int band = 0; band < 2; band++)
        _Pragma("unroll") for (int word = 0; word < {count // 4}; word++)
            tcgen05_cp_32x128b_warpx4(group, b_scales + 8 * word + 4 * band,
                                      tile(40960 + band * {128 * count} + 512 * word, 0, 128, UNSWIZZLED));
    after();
    _Pragma("unroll") for (int k = 0; k < 4; k++) {{
        u32 first = k * {count // 4};
        asm volatile("{{ .reg .pred p; setp.eq.b32 p, 0, 0; tcgen05.mma.cta_group::1.kind::{kind}"
                     ".block_scale.block{block} [%0], %1, %2, %3, [%4], [%5], p; }}" :: "r"(memory),
                     "l"(tile(32 * k, 16, 1024, SWIZZLE_128)), "l"(tile(16384 + 32 * k, 16, 1024, SWIZZLE_128)),
                     "r"(scaled(128, 192, {codes}, {int(scale == "ue8m0")}, first % 4)),
                     "r"(a_scales + first / 4 * 4), "r"(b_scales + first / 4 * 8));
    }}
    """
    assert_as_in_c(build(kernel), body, columns=256, slot=40960 + 256 * count)


@pytest.mark.gpu(target="sm_100f")
def test_a_scaled_product_is_right():
    @nat.jit(target="sm_100f")
    def kernel(values, pieces, out):
        a, factors = tiles.allocate((256, 128), uint8, 128), tiles.allocate((4, 512), uint8)
        fill(a, values)
        fill(factors, pieces)
        done = mbarrier.allocate(sync=False)
        memory = tcgen05.allocate(tcgen05.accumulator(128, 256), tcgen05.scales(128, 8), tcgen05.scales(256, 8))
        total, of_a, of_b = memory.matrices
        if warpgroup.elect():
            tcgen05.copy(of_a, factors.rows(0, 2))
            tcgen05.copy(of_b, factors)
            tcgen05.mma(total, a.rows(0, 128), a.T, accumulate=False, formats="e2m1x2", scales=(of_a, of_b))
            tcgen05.commit(memory, done)
        mbarrier.wait(done, 0)
        for left in range(0, 256, 32):
            tcgen05.load(total.columns(left, 32)).store(out, (0, left))
        tcgen05.free(memory)

    random = np.random.default_rng(0)
    codes, powers = random.integers(0, 16, (256, 256), np.uint8), random.integers(126, 129, (256, 8), np.uint8)
    pieces = powers.reshape(2, 4, 32, 2, 4).transpose(0, 3, 2, 1, 4).reshape(4, 512)
    out = cuda.device_array((128, 256), np.float32)
    kernel[1, 128](cuda.to_device(codes[:, ::2] | codes[:, 1::2] << 4), cuda.to_device(pieces), out)
    fp4 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
    matrix = fp4[codes] * np.repeat(2.0 ** (powers - 127.0), 32, axis=1)
    np.testing.assert_array_equal(out.copy_to_host(), matrix[:128] @ matrix.T)


def test_copies_widen_fp4_and_fp6_and_the_lower_level_is_in_reach():
    issue = nat.asm(
        "{ .reg .pred p; setp.eq.b32 p, 0, 0; tcgen05.mma.cta_group::1.kind::f8f6f4 [%0], %1, %2, %3, p; }",
        types.void(uint32, uint64, uint64, uint32),
    )

    def kernel(out):
        memory = tcgen05.allocate(tcgen05.operand(128, 64, uint8), tcgen05.accumulator(128, 16))
        held, total = memory.matrices
        a = tiles.allocate((128, 32), uint8, 32)
        tcgen05.copy(held.columns(0, 32), a, "e2m1")
        tcgen05.copy(held.columns(32, 32), a, "e3m2")
        tcgen05.fence_before_sync()
        tcgen05.fence_after_sync()
        b = a.rows(16, 16).T
        shape = tcgen05.instruction_descriptor(total, a, b, formats="e5m2")
        issue(total.address, tcgen05.descriptor(a, "a"), tcgen05.descriptor(b, "b"), shape)
        tcgen05.free(memory)

    body = """
    u64 a = tile(0, 16, 256, SWIZZLE_32);
    after(); tcgen05_cp_128x256b_b8x16_b4x16_p64(group, memory, a);
    after(); tcgen05_cp_128x256b_b8x16_b6x16_p32(group, memory + 8, a);
    before(); after();
    mma(kind_f8f6f4, group, memory + 16, a, tile(512, 16, 256, SWIZZLE_32), plain(128, 16, D_F32, E5M2, E5M2), true);
    """
    assert_as_in_c(build(kernel), body, columns=32, slot=4096)


def read_by(descriptor, k_major, itemsize, mn, k):
    """Where the PTX ISA's "Canonical Layouts" put an element of the matrix that a descriptor describes."""
    start, leading, stride = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    width = {0: 16, 2: 128, 4: 64, 6: 32}[descriptor >> 61]
    along, across = (k * itemsize, mn) if k_major else (mn * itemsize, k)
    per_width, per_eight = (stride, leading) if width == 16 and not k_major else (leading, stride)
    address = start + along % width + along // width * per_width + across % 8 * width + across // 8 * per_eight
    return address ^ (address >> 3 & width - 16)


def written_by_tma(start, shape, itemsize, swizzle):
    """Where each element is, in a tile whose boxes are as wide as the swizzle."""
    row, column = np.indices(shape)
    address = start + column * itemsize // swizzle * shape[0] * swizzle + row * swizzle + column * itemsize % swizzle
    return address ^ (address >> 3 & swizzle - 16)


@pytest.mark.parametrize("swizzle", [16, 32, 64, 128])
def test_descriptors_lead_to_the_elements_of_their_tiles(swizzle):
    def kernel(out):
        (total,) = tcgen05.allocate(tcgen05.accumulator(128, 128)).matrices
        halves = tiles.allocate((128, 128), bfloat16, swizzle)
        quarters = halves.reinterpret(tiles.layout((128, 128), float8_e4m3, swizzle))
        tcgen05.mma(total, halves, halves)
        tcgen05.mma(total, halves.T, halves.T)
        tcgen05.mma(total, quarters, quarters)
        tcgen05.mma(total, quarters.T, quarters.T)

    issued = (inputs for _, inputs in only(trace(build(kernel).ptx), "mma"))
    for itemsize, transposed in itertools.product((2, 1), (False, True)):
        stored = written_by_tma(SHARED & 0x3FFFF, (128, 128), itemsize, swizzle)
        matrix, (mn, k) = stored.T if transposed else stored, np.indices((128, 32 // itemsize))
        for first in range(0, 128, 32 // itemsize):
            _, a, b, shape, _ = next(issued)
            np.testing.assert_array_equal(read_by(a, not shape >> 15 & 1, itemsize, mn, k), matrix[mn, first + k])
            np.testing.assert_array_equal(read_by(b, not shape >> 16 & 1, itemsize, mn, k), matrix[first + k, mn])
    assert next(issued, None) is None


def product(total=(128, 64), a=(128, 128), b=(64, 128), dtype=float16, result=float32, pair=False, **more):
    formats, saturate, b_dtype = more.get("formats"), more.get("saturate", False), more.get("b_dtype", dtype)
    swizzle, transposed = more.get("swizzle", 16), more.get("transposed", True)

    def kernel():
        (sums,) = tcgen05.allocate(tcgen05.accumulator(total[0], total[1], result), pair=pair).matrices
        left, right = tiles.allocate(a, dtype, swizzle), tiles.allocate(b, b_dtype, swizzle)
        if transposed:
            tcgen05.mma(sums, left, right.T, formats=formats, saturate=saturate)
        else:
            tcgen05.mma(sums, left, right, formats=formats, saturate=saturate)

    return kernel


@pytest.mark.parametrize(
    ("words", "changes"),
    [
        (r"\(128, 128\) @ \(64, 128\) and \(128, 64\). Pass b.T", {"transposed": False}),
        (r"\(K, N / 2\) to \(M, N\) in each block of a pair", {"pair": True}),
        ("K that is a multiple of 16 for float16, not 8", {"a": (128, 8), "b": (64, 8)}),
        ("multiple of 8 up to 256 here, not 264", {"total": (128, 264), "b": (264, 128)}),
        ("multiple of 16 up to 256 here, not 40", {"total": (128, 40), "b": (40, 128), "dtype": int8, "result": int32}),
        ("cannot multiply f16 by bf16 into float32", {"b_dtype": bfloat16}),
        ("cannot multiply bf16 by bf16 into float16", {"dtype": bfloat16, "result": float16}),
        ("Say what uint8 holds", {"dtype": uint8}),
        ("reads 'e2m1' from uint8, not from float16", {"formats": "e2m1"}),
        ("as a format, not 'fp4'", {"dtype": uint8, "formats": "fp4"}),
        ("'e2m1x2' only with `scales`", {"dtype": uint8, "formats": "e2m1x2"}),
        ("transposes only 8- and 16-bit", {"dtype": float32, "b": (128, 64), "transposed": False}),
        ("holds e2m3", {"dtype": uint8, "formats": "e2m3", "b": (128, 64), "transposed": False}),
        ("saturates only integers", {"saturate": True}),
        ("tiles with a swizzle", {"swizzle": 0}),
    ],
)
def test_wrong_products_are_refused(words, changes):
    assert_refused(words, product(**changes))


@pytest.mark.parametrize(
    ("words", "rows", "formats", "of_a", "of_b"),
    [
        ("accumulator of float32 with 128 rows", 64, "e4m3", (64, 4, "ue8m0"), (64, 4, "ue8m0")),
        (r"shaped \(128, n\) and \(64, n\)", 128, "e4m3", (128, 4, "ue8m0"), (128, 4, "ue8m0")),
        ("scales of one format", 128, "e2m1x2", (128, 16, "ue8m0"), (64, 16, "ue4m3")),
        ("K is 256 and there are 4", 128, "e2m1x2", (128, 4, "ue8m0"), (64, 4, "ue8m0")),
        ("cannot scale e4m3 and e4m3 by a ue8m0 for every 16", 128, "e4m3", (128, 8, "ue8m0"), (64, 8, "ue8m0")),
        ("by a ue4m3 for every 32", 128, "e2m1x2", (128, 8, "ue4m3"), (64, 8, "ue4m3")),
    ],
)
def test_wrong_scales_are_refused(words, rows, formats, of_a, of_b):
    def kernel():
        left, right = tcgen05.scales(of_a[0], of_a[1], of_a[2]), tcgen05.scales(of_b[0], of_b[1], of_b[2])
        total, a_scales, b_scales = tcgen05.allocate(tcgen05.accumulator(rows, 64), left, right).matrices
        a, b = tiles.allocate((rows, 128), uint8, 128), tiles.allocate((64, 128), uint8, 128)
        tcgen05.mma(total, a, b.T, formats=formats, scales=(a_scales, b_scales))

    assert_refused(words, kernel)


def test_wrong_copies_are_refused():
    def too_few_scales():
        tcgen05.copy(tcgen05.allocate(tcgen05.scales(192, 4)).matrices[0], tiles.allocate(768, uint8))

    def half_the_lanes():
        tcgen05.copy(tcgen05.allocate(tcgen05.operand(64, 32, uint8)).matrices[0], tiles.allocate((64, 32), uint8, 32))

    def transposed():
        (held,) = tcgen05.allocate(tcgen05.operand(128, 32, uint8)).matrices
        tcgen05.copy(held, tiles.allocate((32, 128), uint8, 32).T)

    assert_refused("from 1024 bytes in one piece", too_few_scales)
    assert_refused("fills 128 rows", half_the_lanes)
    assert_refused("from a tile just like it", transposed)


@pytest.mark.parametrize("target", ["sm_90a", "sm_100", "sm_120a"])
def test_other_targets_are_refused(target):
    assert_refused("tcgen05.allocate needs sm_100f", product(), target=target, error=nat.TargetError)


def test_integers_need_the_exact_chip():
    kernel = product(dtype=int8, result=int32)
    assert_refused("tcgen05.mma needs sm_100a", kernel, target="sm_100f", error=nat.TargetError)
