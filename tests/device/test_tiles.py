import numpy as np
import pytest
from numba import cuda
from numba.cuda import types
from support import run_python
from tile_support import assert_in_sass, assert_refused, empty, fill, launch

import numba_archtarget as nat
from numba_archtarget.device import cluster, tiles

f32 = types.float32
MATRIX = f32[:, ::1]
hopper = pytest.mark.gpu(target="sm_90a")


def views(source, part, raw):
    both = tiles.allocate((2, 16, 64), f32, 64)
    tile = both[cuda.gridDim.x]
    fill(tile, source)
    empty(tile.T.rows(24, 8).columns(8 * cuda.gridDim.x, 8), part)
    empty(tile.reinterpret(tiles.layout((64, 16), f32)), raw)


def test_elements_are_plain_shared_loads_and_stores():
    assert_in_sass(views, (MATRIX,) * 3, "STS", "LDS")


@hopper
def test_views_and_the_order_in_memory():
    source = np.arange(16 * 64, dtype=np.float32).reshape(16, 64)
    _, part, raw = launch(views, source, np.zeros((8, 8), np.float32), np.zeros((64, 16), np.float32))
    np.testing.assert_array_equal(part, source.T[24:32, 8:16])
    chunks = source.reshape(16, 4, 4, 4).transpose(1, 0, 2, 3)  # panel, row, chunk, element
    swizzled = [[chunks[panel, row, np.arange(4) ^ (row // 2 % 4)] for row in range(16)] for panel in range(4)]
    np.testing.assert_array_equal(raw, np.reshape(swizzled, (64, 16)))


def placing(out):
    small, swizzled = tiles.allocate(3, types.uint8), tiles.allocate((64, 1664), nat.bfloat16, 128)
    if cuda.threadIdx.x:
        return
    small[-1] = 5
    swizzled[63, 1663] = 7
    out[0], out[1], out[2], out[3] = small.address % 128, swizzled.address % 1024, small[2], swizzled[-1, -1]
    out[4], out[5] = swizzled.nbytes, swizzled.address_of(1, 8) - swizzled.address


def test_the_launch_is_told_the_bytes():
    assert nat.compile(placing, (f32[::1],), target="sm_80").needs.tile_bytes == 64 * 1664 * 2 + 3


@hopper
def test_tiles_are_aligned_and_may_fill_the_shared_memory():
    np.testing.assert_array_equal(launch(placing, np.ones(6, np.float32))[0], [0, 0, 5, 7, 64 * 1664 * 2, 128])


@pytest.mark.parametrize(
    "words, kernel",
    [
        ("not a multiple of its swizzle", lambda: print(tiles.allocate((8, 24), f32, 128).address)),
        ("not 48", lambda: print(tiles.allocate((8, 24), f32, 48).address)),
        ("1 to 5 axes", lambda: print(tiles.allocate((8, 0), f32).address)),
        ("at compile time", lambda: print(tiles.allocate((8, cuda.blockDim.x), f32).address)),
        ("out of range", lambda: print(tiles.allocate((8, 32), f32)[8, 0])),
        ("has 2 indices, not 3", lambda: print(tiles.allocate((8, 32), f32)[0, 0, 0])),
        ("keeps neighbours", lambda: print(tiles.allocate((8, 32), f32)[:, 0].address)),
        ("lie within one panel", lambda: print(tiles.allocate((8, 64), f32, 128)[:, 30:34].address)),
        ("takes 0 of the 8", lambda: print(tiles.allocate((8, 32), f32)[9:].address)),
        ("multiple of 8 from 0 to 8, not at 4", lambda: print(tiles.allocate((16, 32), f32, 128).rows(4, 8).address)),
        ("has 32 columns", lambda: print(tiles.allocate((16, 32), f32).columns(0, 64).address)),
        ("needs 4096 B", lambda: print(tiles.allocate(64, f32).reinterpret(tiles.layout(1024, f32)).address)),
    ],
)
def test_wrong_tiles_are_refused_at_the_users_line(words, kernel):
    assert_refused(words, kernel)


def test_a_module_that_a_kernel_is_the_first_to_name_has_its_overloads(tmp_path):
    script = """
        import numba_archtarget as nat
        from numba import cuda, float32

        def kernel(out):
            tile = nat.device.tiles.allocate((8, 32), float32)
            tile[1, cuda.threadIdx.x] = out[0]
            cuda.syncthreads()
            out[1] = tile[1, 0]

        print(nat.compile(kernel, "void(float32[::1])", "sm_90a").ptx)
    """
    assert "st.shared" in run_python(script, tmp_path)


@hopper
@pytest.mark.parametrize("swizzle", [0, 64])
def test_slices_and_fill_mean_what_they_do_for_arrays(swizzle):
    def change(tile, at):
        tile[:] = 1
        tile[1, 3:-2] = 2
        tile[0, at // 1 : at // 1 + 3, 17:20].fill(3)
        tile[at - 1].T[16 * at : 16 * at + 16][2:5, -1:] = len(tile[0, 2:])
        tile[1, 9][4] = tile[..., 1:, :].size

    def kernel(out):
        tile = tiles.allocate((2, 16, 64), f32, swizzle)
        if cuda.threadIdx.x == 0:
            on_tile(tile, cuda.gridDim.x + 1)
        cuda.syncthreads()
        for plane in range(len(tile)):
            empty(tile[plane], out[plane])

    on_tile, expected = nat.jit(change, device=True), np.zeros((2, 16, 64), np.float32)
    (out,) = launch(kernel, expected)
    change(expected, 2)
    np.testing.assert_array_equal(out, expected)


@hopper
def test_another_blocks_tile_has_elements_views_and_atomics():
    @nat.jit(cluster=2, threads=32)
    def kernel(out):
        numbers, counts = tiles.allocate((2, 32), types.complex64), tiles.allocate(4, types.int32)
        counts.fill(0, "warp")
        cluster.sync()
        me, other = cluster.rank(), 1 - cluster.rank()
        cluster.map(numbers, other)[1][cuda.laneid] = complex(me, cuda.laneid)
        cuda.atomic.add(cluster.map(counts, 0), me + 1, 1 + me)
        cluster.sync()
        out[me, cuda.laneid] = numbers[1, cuda.laneid] + 10 * cluster.map(counts, 0)[1:][other]
        cluster.sync()

    out = np.zeros((2, 32), np.complex64)
    kernel[2, 32](out)
    np.testing.assert_array_equal(out, [[641], [320]] + 1j * np.arange(32))
