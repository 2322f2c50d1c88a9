"""The softmax of each row of a matrix. A row is read once, and stays in the registers of a cluster of blocks."""

import functools
import math

import numpy as np
from numba import cuda

import numba_archtarget as nat
from numba_archtarget.device import cluster, collectives, fragments

THREADS = 128


@nat.jit(device=True, default_bits=32, fastmath=True)
def merged(one, other):
    """Joins two pairs of a largest element and the sum of the exponentials measured from it."""
    peak = max(one[0], other[0])
    return peak, one[1] * math.exp(one[0] - peak) + other[1] * math.exp(other[0] - peak)


def softmax_rows(x, out, width: nat.Constant):
    row, start = cluster.index()[0], cluster.rank() * width
    layout = fragments.striped_layout(THREADS, 128 // x.dtype.bitwidth)  # 16 B at a time
    values = fragments.load(x[row], width, start, layout=layout, fill=-math.inf)
    peak = max(values.max(), -3e38)  # finite, also in a block that has only -inf
    weights = np.exp(values - peak)
    row_peak, total = collectives.reduce((peak, weights.sum()), merged, scope="blocks")
    (weights * (math.exp(peak - row_peak) / total)).store(out[row], start)


@functools.cache
def kernel_for(blocks):
    return nat.jit(softmax_rows, target="sm_90a", threads=THREADS, cluster=blocks, default_bits=32, fastmath=True)


def softmax(x, out):
    """Rows have up to 262,144 elements, which 16 blocks hold."""
    rows, columns = x.shape
    width = 4096 if columns <= 4096 else 8192 if columns <= 16 * 8192 else 16384  # of one block's part
    blocks = -(-columns // width)
    kernel_for(blocks)[rows * blocks, THREADS](x, out, width)


def main(shapes=((3, 1001), (2, 20_000))):
    for shape in shapes:
        x = np.random.default_rng().normal(0, 3, shape).astype(np.float32)
        out = cuda.device_array_like(x)
        softmax(cuda.to_device(x), out)
        weights = np.exp(x.astype(float))
        np.testing.assert_allclose(out.copy_to_host(), weights / weights.sum(axis=1, keepdims=True), rtol=1e-5)
    print("The softmax is right.")


if __name__ == "__main__":
    main()
