"""Allocation, loads and stores, against the same operations from <cuda/ptx>."""

import functools

import numpy as np
import pytest
from numba import cuda
from numba.cuda import types
from numba.cuda.types import float16, float32, int32, uint8, uint32
from ptx_trace import assert_refused, only, trace
from tcgen05_reference import assert_as_in_c

import numba_archtarget as nat
from numba_archtarget import bfloat16, float8_e4m3
from numba_archtarget.device import fragments, tcgen05, tiles, tma, wgmma

OUT = types.CPointer(uint32)


@functools.cache
def moves():
    def kernel(out):
        memory = tcgen05.allocate(
            tcgen05.accumulator(128, 24),
            tcgen05.accumulator(64, 16, float16),
            tcgen05.operand(128, 16, bfloat16),
            tcgen05.operand(128, 32, uint8),
        )
        wide, narrow, halves, quarters = memory.matrices
        tcgen05.store(wide, tcgen05.load(wide))
        tcgen05.store(narrow, tcgen05.load(narrow, wait=False), wait=False)
        tcgen05.wait_loads()
        tcgen05.wait_stores()
        tcgen05.store(halves, tcgen05.load(halves))
        tcgen05.store_row(quarters, tcgen05.load_row(quarters))
        tcgen05.free(memory)

    return nat.compile(kernel, (OUT,), target="sm_100f")


@pytest.mark.parametrize("thread", [0, 224])
def test_loads_and_stores(thread):
    body = """
    u32 wide = memory + (threadIdx.x / 32 % 4 * 32 << 16), narrow = wide + 24, halves = wide + 40, quarters = wide + 48;
    u32 lower = 16 << 16, a[8], b[4], c[8], d[4];
    after();
    tcgen05_ld_16x256b(a, wide); tcgen05_ld_16x256b(b, wide + 16);
    tcgen05_ld_16x256b(c, wide + lower); tcgen05_ld_16x256b(d, wide + lower + 16);
    tcgen05_wait_ld(); before(); after();
    tcgen05_st_16x256b(wide, a); tcgen05_st_16x256b(wide + 16, b);
    tcgen05_st_16x256b(wide + lower, c); tcgen05_st_16x256b(wide + lower + 16, d);
    tcgen05_wait_st(); before();
    after(); tcgen05_ld_16x128b_pack_16b(b, narrow);
    after(); tcgen05_st_16x128b_unpack_16b(narrow, b);
    tcgen05_wait_ld(); before(); tcgen05_wait_st(); before();
    after(); tcgen05_ld_16x128b(b, halves); tcgen05_ld_16x128b(d, halves + lower); tcgen05_wait_ld(); before();
    after(); tcgen05_st_16x128b(halves, b); tcgen05_st_16x128b(halves + lower, d); tcgen05_wait_st(); before();
    after(); tcgen05_ld_32x32b(a, quarters); tcgen05_wait_ld(); before();
    after(); tcgen05_st_32x32b(quarters, a); tcgen05_wait_st(); before();
    """
    assert_as_in_c(moves(), body, columns=64, thread=thread)


def test_a_row_comes_with_its_maximum():
    def kernel(out):
        memory = tcgen05.allocate(tcgen05.accumulator(128, 8))
        row, largest = tcgen05.load_row_reduced(memory.matrices[0])
        tcgen05.store_row(memory.matrices[0], (largest, row[1], row[2], row[3], row[4], row[5], row[6], row[7]))
        tcgen05.free(memory)

    body = r"""
    [[maybe_unused]] u32 a[8], first;
    after();
    asm volatile("tcgen05.ld.red.sync.aligned.32x32b.x8.max.f32 {%0, %1, %2, %3, %4, %5, %6, %7}, %8, [%9];"
                 : "=r"(first), "=r"(a[1]), "=r"(a[2]), "=r"(a[3]), "=r"(a[4]), "=r"(a[5]), "=r"(a[6]), "=r"(a[7]),
                   "=r"(a[0]) : "r"(memory));
    tcgen05_wait_ld(); before();
    after(); tcgen05_st_32x32b(memory, a); tcgen05_wait_st(); before();
    """
    assert_as_in_c(nat.compile(kernel, (OUT,), target="sm_103f"), body, columns=32)
    assert_refused("load_row_reduced needs sm_103f", kernel, OUT, error=nat.TargetError)


def stored_by(ptx, thread, base):
    """The lane and the column of each word that a thread stores, by the PTX ISA's fragments of tcgen05.st."""
    for parts, (address, *words) in only(only(trace(ptx, thread), "st"), "tcgen05"):
        each = 2 if "16x256b" in parts else 1
        for position, word in enumerate(words):
            repeat, lower, column = np.unravel_index(position, (len(words), 2, each))
            top, left = divmod((address - base) % 2**32, 2**16)
            yield top + thread % 32 // 4 + 8 * lower, left + (4 * repeat + thread % 4) * each + column, word


@pytest.mark.parametrize("rows", [64, 128])
def test_each_element_of_a_fragment_goes_to_its_lane_and_column(rows):
    def kernel():
        memory = tcgen05.allocate(tcgen05.accumulator(rows, 24, int32))
        (total,) = memory.matrices
        tcgen05.store(total, fragments.row_indices(rows, warp_rows=rows // 4) * 1000 + fragments.column_indices(24))
        tcgen05.free(memory)

    ptx = nat.compile(kernel, (), target="sm_100f").ptx
    ((_, (base, _)),) = only(trace(ptx), "dealloc")
    found = {(lane, column): word for t in range(128) for lane, column, word in stored_by(ptx, t, base)}
    lanes = [row // (rows // 4) * 32 + row % (rows // 4) for row in range(rows)]
    assert found == {(lane, column): 1000 * row + column for row, lane in enumerate(lanes) for column in range(24)}


def test_a_softmax_goes_from_an_accumulator_to_an_operand_in_its_place():
    def kernel(index):
        memory = tcgen05.allocate(tcgen05.accumulator(128, 64, count=3), last=False)
        scores = memory.matrices[0][index]
        x = tcgen05.load(scores)
        x = x - fragments.maximum(x.row_max(), fragments.full((128, 1), 0, warp_rows=x.warp_rows))
        tcgen05.store(scores.reinterpret(tcgen05.operand(128, 64, float8_e4m3)), x)
        tcgen05.store(scores.columns(32, 32).reinterpret(tcgen05.operand(128, 64, bfloat16)), x)
        tcgen05.free(memory)

    compiled = nat.compile(kernel, (int32,), target="sm_100f", checks=True)
    assert compiled.sass.count("STTM.16dp128bit") == 4
    assert "relinquish" not in compiled.ptx


@pytest.mark.gpu(target="sm_90")
def test_fragments_with_the_rows_of_tensor_memory():
    @nat.jit
    def kernel(source, through_tma, transposed, first_rows):
        x = fragments.load(source, (128, 64), warp_rows=32)
        x = (x - x.row_max()).mask(fragments.row_indices(128, warp_rows=32), 1)
        first_rows[cuda.threadIdx.x] = fragments.row_indices(128, warp_rows=32).registers[2]
        tile = tiles.allocate((64, 128), float16, 128)
        x.store(tile.T)
        cuda.syncthreads()
        fragments.load(tile.T, warp_rows=32).store(transposed)
        tma.store(through_tma, (0, 0), x, via=tiles.like(through_tma))
        tma.wait()

    source = np.random.default_rng(0).integers(0, 999, (128, 64)).astype(np.float32)
    outputs = [cuda.device_array((128, 64), np.float16) for _ in range(2)]
    first_rows, thread = cuda.device_array(128, np.int32), np.arange(128)
    kernel[1, 128](cuda.to_device(source), nat.TensorMap(outputs[0], (128, 32)), outputs[1], first_rows)
    expected = np.where(np.arange(64) < thread[:, None], source - source.max(1, keepdims=True), 1)
    for output in outputs:
        np.testing.assert_array_equal(output.copy_to_host(), expected)
    np.testing.assert_array_equal(first_rows.copy_to_host(), thread // 32 * 32 + thread % 32 // 4 + 16)


def matrix_of(rows, columns, dtype=float32, pair=False):
    return cuda.jit(device=True)(
        lambda: tcgen05.allocate(tcgen05.accumulator(rows, columns, dtype), pair=pair).matrices[0]
    )


full, half, folded = matrix_of(128, 256), matrix_of(64, 64), matrix_of(64, 64, pair=True)

# fmt: off
WRONG = {
    "has 64 or 128 rows in each block, not 256": lambda: tcgen05.accumulator(256, 64),
    "multiple of 8 columns here, not 12": lambda: tcgen05.accumulator(128, 12),
    "multiple of 16 columns here, not 8": lambda: tcgen05.operand(128, 8, float16),
    "holds float32, float16 or int32": lambda: tcgen05.accumulator(128, 64, bfloat16),
    "positive integer as `count`": lambda: tcgen05.accumulator(128, 64, count=0),
    "as the format of scales, not 'e8m0'": lambda: tcgen05.scales(128, 4, "e8m0"),
    "takes 768 columns, but tensor memory has 512": lambda: tcgen05.allocate(tcgen05.accumulator(128, 256, count=3)),
    "takes tcgen05.accumulator, .operand and .scales, not int64": lambda: tcgen05.allocate(512),
    "only with 128 rows in each": lambda: tcgen05.allocate(tcgen05.operand(64, 16, float16), pair=True),
    "takes what tcgen05.allocate returned": lambda: tcgen05.free(full()),
    "not 8 from 4": lambda: tcgen05.store_row(full().columns(4, 8), (0, 0, 0, 0, 0, 0, 0, 0)),
    "takes 128 columns, but this .* has 64": lambda: half().reinterpret(tcgen05.accumulator(64, 128)),
    r"reinterpret\(tcgen05.accumulator\(128, 32\)\)": lambda: tcgen05.load(folded()),
    "takes 256 registers": lambda: tcgen05.load_row(full()),
    "a row for each of 128 threads": lambda: tcgen05.load_row(half()),
    "has 8 values, not 2": lambda: tcgen05.store_row(full().columns(0, 8), (1, 2)),
    r"takes a .128, 8. fragment": lambda: tcgen05.store(full().columns(0, 8), fragments.full((128, 16), 0)),
    "taken in multiples of 128": lambda: tcgen05.load(full().columns(0, 8)).rows(0, 64),
    "matrix in tensor memory as `total`": lambda: tcgen05.mma(wgmma.accumulator(64, 64), half(), half()),
    "takes a tcgen05.operand as `a`": lambda: tcgen05.mma(half(), half(), half()),
}
# fmt: on


@pytest.mark.parametrize("words", WRONG)
def test_wrong_uses_are_refused(words):
    assert_refused(words, WRONG[words])


def test_pairs_need_an_even_number_of_blocks_along_x():
    def kernel():
        tcgen05.free(tcgen05.allocate(tcgen05.accumulator(128, 32), pair=True))

    for cluster in (1, (1, 2, 1), (3, 2, 1)):
        with pytest.raises(nat.CompileError, match=r"(?s)neighbours along x.*pair=True.*such as cluster=2"):
            nat.compile(kernel, (), target="sm_100f", cluster=cluster)
    assert "2CTA" in nat.compile(kernel, (), target="sm_100f", cluster=(2, 3, 1)).sass
    assert "%cluster_nctaid.x" in nat.compile(kernel, (), target="sm_100f", checks=True).ptx
