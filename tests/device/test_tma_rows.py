"""Blackwell's forms of TMA, against the same operations from <cuda/ptx>."""

import numpy as np
import pytest
from numba import cuda
from numba.cuda import types
from ptx_trace import assert_refused, assert_same, only, trace

import numba_archtarget as nat
from numba_archtarget.device import mbarrier, tiles, tma

ROW = nat.tensor_map_type(types.float16, (1, 64))
BOX = nat.tensor_map_type(types.float16, (8, 64))
KERNEL = """
struct alignas(64) Map {{ char bytes[128]; }};
extern "C" __global__ void kernel(const __grid_constant__ Map map{parameters}) {{ {body} }}
"""


def test_gather_and_scatter_cut_a_tile_into_four_rows_of_a_box():
    def kernel(rows, i):
        tile, landed = tiles.allocate((8, 128), types.float16, 128), mbarrier.allocate(sync=False)
        tma.gather(tile, rows, (7, 6, 5, 4, i, 2, 1, 0), 8, landed)
        tma.scatter(rows, (7, 6, 5, 4, i, 2, 1, 0), 8, tile)

    body = """
    int starts[4][5] = {{8, 7, 6, 5, 4}, {72, 7, 6, 5, 4}, {8, i, 2, 1, 0}, {72, i, 2, 1, 0}};
    int offsets[4] = {0, 1024, 512, 1536};
    _Pragma("unroll") for (int n = 0; n < 4; n++)
        cp_async_bulk_tensor_tile_gather4(space_shared, space_global, at(offsets[n]), &map, starts[n], at<u64>(2048));
    _Pragma("unroll") for (int n = 0; n < 4; n++)
        cp_async_bulk_tensor_tile_scatter4(space_global, space_shared, &map, starts[n], at(offsets[n]));
    cp_async_bulk_commit_group();
    """
    compiled = nat.compile(kernel, (ROW, types.int32), target="sm_100f")
    assert_same(compiled, KERNEL.format(parameters=", int i", body=body), "bulk", "UTMA")


def test_a_pair_signals_the_barrier_of_its_even_block():
    def kernel(box):
        tile, landed = tiles.like(box), mbarrier.allocate(sync=False)
        tma.load(tile, box, (16, 64), landed, pair=True)
        tma.load(tile, box, (16, 64), landed, multicast=0b1010, pair=True)

    body = """
    u32 even;
    asm("mapa.shared::cluster.u32 %0, %1, 2;" : "=r"(even) : "r"(shared(1024)));
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.cta_group::2"
                 " [%0], [%1, {64, 16}], [%2];" :: "r"(shared(0)), "l"(&map), "r"(even));
    u64* landed = (u64*)__cvta_shared_to_generic(even);
    cp_async_bulk_tensor(space_cluster, space_global, cta_group_2, at(0), &map, {64, 16}, landed, u16(0b1010));
    """
    source = KERNEL.format(parameters="", body=body)
    assert_same(nat.compile(kernel, (BOX,), target="sm_100f"), source, "bulk mapa", "UTMA", rank=3)


@pytest.mark.gpu(target="sm_100f")
def test_rows_arrive_where_their_indices_say():
    @nat.jit(target="sm_100f")
    def kernel(source, destination, taken, given):
        tile, landed = tiles.allocate((16, 128), types.float16, 128), mbarrier.allocate()
        mbarrier.arrive_expect_tx(landed, tile.nbytes)
        tma.gather(tile, source, taken, 0, landed)
        mbarrier.wait(landed, 0)
        tma.scatter(destination, given, 0, tile)
        tma.wait()

    random = np.random.default_rng(0)
    source, taken, given = random.random((99, 128)).astype(np.float16), random.choice(99, 16), random.permutation(16)
    arrays = cuda.to_device(source), cuda.device_array((16, 128), np.float16)
    kernel[1, 1](*(nat.TensorMap(array, ROW.box) for array in arrays), cuda.to_device(taken), cuda.to_device(given))
    np.testing.assert_array_equal(arrays[1].copy_to_host()[given], source[taken])


def gathering(rows, indices):
    tile, landed = tiles.allocate((16, 64), types.float16, 128), mbarrier.allocate()
    tma.gather(tile, rows, indices, 0, landed)


def test_rows_may_come_from_an_array():
    compiled = nat.compile(gathering, (ROW, types.uint16[:]), target="sm_120")
    rows = [row for _, inputs in only(trace(compiled.ptx), "tile::gather4") for row in inputs[3:7]]
    assert (len(set(rows)), compiled.sass.count("UTMALDG.2D.GATHER4")) == (16, 4)


@pytest.mark.parametrize(
    ("words", "rows", "indices"),
    [
        ("with a box of one row", BOX, types.int32[:]),
        ("cannot cut", nat.tensor_map_type(types.float16, (1, 32)), types.int32[:]),
        ("takes 16 integers as `rows`", ROW, types.UniTuple(types.int32, 4)),
        ("takes 16 integers as `rows`", ROW, types.float32[:]),
    ],
)
def test_wrong_maps_and_rows_are_refused(words, rows, indices):
    assert_refused(words, gathering, rows, indices)


def test_wrong_targets_are_refused():
    def scattering(rows):
        tma.scatter(rows, (0, 1, 2, 3), 0, tiles.allocate((4, 64), types.float16, 128))

    def spreading(rows):
        tma.gather(tiles.allocate((4, 64), types.float16, 128), rows, (0, 1, 2, 3), 0, mbarrier.allocate(), multicast=3)

    def paired(box):
        tma.load(tiles.like(box), box, (0, 0), mbarrier.allocate(), pair=True)

    assert_refused("gather needs sm_100 or", gathering, ROW, types.int32[:], target="sm_90a", error=nat.TargetError)
    assert_refused("scatter needs sm_100f", scattering, ROW, target="sm_120a", error=nat.TargetError)
    assert_refused("gather needs sm_100f", spreading, ROW, target="sm_100", error=nat.TargetError)
    assert_refused("load needs sm_100f", paired, BOX, target="sm_90a", error=nat.TargetError)
