"""The demo's kernels. They are plain numba-cuda, and import only under `install()`."""

from pathlib import Path
from typing import Any

import cffi
import numpy as np
from numba import cuda
from numba.cuda.types import CPointer, float32, int32, uint8, uint16, void

BOX_ROWS, BOX_COLUMNS = 16, 32
M, N, K = 64, 32, 64

ffi = cffi.FFI()


def _declare(name: str, *argtypes: Any) -> Any:
    return cuda.declare_device(name, void(*argtypes), link=str(Path(__file__).with_name("demo.cu")), abi="c")


retarget = _declare("retarget", CPointer(uint8), CPointer(uint8), CPointer(float32), int32)
load_box = _declare("load_box", CPointer(float32), CPointer(uint8), int32)
multiply_tiles = _declare("multiply_tiles", CPointer(float32), CPointer(uint16), CPointer(uint16))


@cuda.jit
def replace_and_load(tensor_map: Any, array: Any, rows: Any, out: Any) -> None:
    """Turn the map to the first rows of another array, and load a box through it. One warp runs it."""
    draft = cuda.shared.array(128, np.uint8, alignment=128)
    tile = cuda.shared.array((BOX_ROWS, BOX_COLUMNS), np.float32, alignment=128)
    lane = cuda.threadIdx.x
    for byte in range(lane, 128, 32):
        draft[byte] = tensor_map[byte]
    cuda.syncwarp()
    retarget(ffi.from_buffer(tensor_map), ffi.from_buffer(draft), ffi.from_buffer(array), rows)
    load_box(ffi.from_buffer(tile), ffi.from_buffer(tensor_map), 4 * BOX_ROWS * BOX_COLUMNS)
    for row in range(BOX_ROWS):
        out[row, lane] = tile[row, lane]


@cuda.jit(device=True)
def fill_swizzled(tile: Any, source: Any) -> None:
    for index in range(cuda.threadIdx.x, source.size, 128):
        row, column = index // K, index % K
        tile[row, column ^ (row % 8 * 8)] = source[row, column]


@cuda.jit
def tile_product(a: Any, b: Any, out: Any) -> None:
    """`out = a @ b.T`, with the bits of bf16 values in `a` and `b`. One warpgroup runs it."""
    a_tile = cuda.shared.array((M, K), np.uint16, alignment=1024)
    b_tile = cuda.shared.array((N, K), np.uint16, alignment=1024)
    sums = cuda.local.array(16, np.float32)
    fill_swizzled(a_tile, a)
    fill_swizzled(b_tile, b)
    multiply_tiles(ffi.from_buffer(sums), ffi.from_buffer(a_tile), ffi.from_buffer(b_tile))
    warp, lane = cuda.threadIdx.x // 32, cuda.threadIdx.x % 32
    for i in range(16):
        out[16 * warp + lane // 4 + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * (lane % 4) + i % 2] = sums[i]
