"""A histogram with more bins than one block's shared memory holds. The blocks of a cluster each keep a part of them."""

import numpy as np
from numba import cuda, uint32

import numba_archtarget as nat
from numba_archtarget.device import cluster, tiles

BLOCKS, THREADS = 2, 1024
EACH = 32768  # bins in one block
BINS = BLOCKS * EACH


@nat.jit(target="sm_90a", threads=THREADS, cluster=BLOCKS, default_bits=32)
def count(values, histogram):
    bins = tiles.allocate(EACH, uint32)
    bins.fill(0, "block")
    cluster.sync()  # every block has started, and cleared its bins
    for i in range(cuda.grid(1), len(values), cuda.gridsize(1)):
        if 0.0 <= values[i] < 1.0:
            owner, place = divmod(int(values[i] * BINS), EACH)
            cuda.atomic.add(cluster.map(bins, owner), place, 1)
    cluster.sync()  # every count has arrived, so a block may now end
    for place in range(cuda.threadIdx.x, EACH, THREADS):
        cuda.atomic.add(histogram, cluster.rank() * EACH + place, bins[place])


def add_to(histogram, values):
    """Counts the float32 `values` from 0 up to 1 into the `BINS` uint32 of `histogram`."""
    clusters = min(nat.current_device().sm_count // BLOCKS, -(-len(values) // BINS))
    count[max(clusters, 1) * BLOCKS, THREADS](values, histogram)


def main(size=100_000):
    values = np.random.default_rng().normal(0.5, 0.2, size).astype(np.float32)
    histogram = cuda.to_device(np.zeros(BINS, np.uint32))
    add_to(histogram, cuda.to_device(values))
    np.testing.assert_array_equal(histogram.copy_to_host(), np.histogram(values[values < 1], BINS, (0, 1))[0])
    print("The histogram is right.")


if __name__ == "__main__":
    main()
