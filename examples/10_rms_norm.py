"""RMSNorm of each row of a matrix. A row is read once, and stays in the shared memory of a cluster of blocks."""

import functools
import math

import numpy as np
from numba import cuda

import numba_archtarget as nat
from numba_archtarget.device import cluster, collectives, fragments, loops, tiles

EPSILON = 1e-6


def normalize_rows(x, weight, out, threads: nat.Constant, width: nat.Constant):
    row, start, held = cluster.index()[0], cluster.rank() * width, tiles.allocate(width, x.dtype)
    layout = fragments.striped_layout(threads, 128 // x.dtype.bitwidth)  # 16 B at a time
    values = fragments.load(x[row], width, start, layout=layout)
    held[:] = values  # which frees the registers. Each thread reads back only its own elements, so it takes no barrier.
    total = collectives.reduce((values**2).sum(), "sum", scope="blocks")
    scale = 1 / math.sqrt(total / x.shape[1] + EPSILON)
    for half in loops.dynamic_range(2):
        at = half * (width // 2)
        factors = fragments.load(weight, width // 2, start + at, layout=layout)
        (fragments.load(held[at : at + width // 2], layout=layout) * scale * factors).store(out[row], start + at)


@functools.cache
def kernel_for(threads, blocks):
    return nat.jit(normalize_rows, target="sm_90a", threads=threads, cluster=blocks, default_bits=32, fastmath=True)


def rms_norm(x, weight, out):
    """Rows have up to 262,144 elements, which 16 blocks hold."""
    rows, columns = x.shape
    width = 4096 if columns <= 4096 else 8192 if columns <= 16 * 8192 else 16384  # of one block's part
    blocks, threads = -(-columns // width), width * x.dtype.itemsize // 128
    kernel_for(threads, blocks)[rows * blocks, threads](x, weight, out, threads, width)


def main(shapes=((3, 1001), (2, 20_000))):
    for shape in shapes:
        x, weight = (np.random.default_rng().standard_normal(each, np.float32) for each in (shape, shape[1]))
        out = cuda.device_array_like(x)
        rms_norm(cuda.to_device(x), cuda.to_device(weight), out)
        expected = x / np.sqrt((x.astype(float) ** 2).mean(axis=1, keepdims=True) + EPSILON) * weight
        np.testing.assert_allclose(out.copy_to_host(), expected, rtol=1e-5)
    print("RMSNorm is right.")


if __name__ == "__main__":
    main()
