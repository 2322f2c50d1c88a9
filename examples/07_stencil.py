"""A 7-point stencil in 3-D. TMA brings each block its brick with a halo, and fills what lies outside with zeros."""

import numpy as np
from numba import cuda

import numba_archtarget as nat
from numba_archtarget.device import loops, mbarrier, tiles, tma

DEPTH, HEIGHT, WIDTH = 4, 16, 128  # of the brick that a block computes
MARGIN = 4  # the halo along x, since a box starts at a multiple of 16 B
BOX = DEPTH + 2, HEIGHT + 2, WIDTH + 2 * MARGIN
THREADS = 512


@nat.jit(target="sm_90a", threads=THREADS, default_bits=32)
def diffuse(source, out):
    brick, arrived = tiles.like(source), mbarrier.allocate()
    front, top, left = cuda.blockIdx.z * DEPTH, cuda.blockIdx.y * HEIGHT, cuda.blockIdx.x * WIDTH
    if cuda.threadIdx.x == 0:
        mbarrier.arrive_expect_tx(arrived, brick.nbytes)
        tma.load(brick, source, (front - 1, top - 1, left - MARGIN), arrived)
    mbarrier.wait(arrived, 0)
    for column in loops.dynamic_range(cuda.threadIdx.x, HEIGHT * WIDTH, THREADS):
        y, x = divmod(column, WIDTH)
        u = brick[:, y : y + 3, x + MARGIN - 1 : x + MARGIN + 2]  # a column along z, and those around it
        if top + y < out.shape[1] and left + x < out.shape[2]:
            below, here = u[0, 1, 1], u[1, 1, 1]
            for z in nat.static_range(1, DEPTH + 1):
                above = u[z + 1, 1, 1]
                around = below + above + u[z, 0, 1] + u[z, 2, 1] + u[z, 1, 0] + u[z, 1, 2]
                if front + z <= out.shape[0]:
                    out[front + z - 1, top + y, left + x] = 0.4 * here + 0.1 * around
                below, here = here, above


def step(source, out):
    """`source` is float32, with rows that start at multiples of 16 B."""
    grid = [-(-extent // each) for extent, each in zip(out.shape, (DEPTH, HEIGHT, WIDTH), strict=True)]
    diffuse[tuple(grid[::-1]), THREADS](nat.TensorMap(source, BOX, l2_promotion=256), out)


def main(shape=(7, 19, 140)):
    u = np.random.default_rng().random(shape, np.float32)
    out = cuda.device_array_like(u)
    step(cuda.to_device(u), out)
    around = sum(np.roll(np.pad(u, 1), shift, axis) for axis in range(3) for shift in (-1, 1))[1:-1, 1:-1, 1:-1]
    np.testing.assert_allclose(out.copy_to_host(), 0.4 * u + 0.1 * around, rtol=1e-5)
    print("The stencil is right.")


if __name__ == "__main__":
    main()
