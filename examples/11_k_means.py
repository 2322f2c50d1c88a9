"""k-means, whose nearest centres come from a GEMM that reduces each row of distances as it computes them.

The matrix of distances is never in memory. For a million points and 1,024 centres it would take 4 GiB.
"""

import numpy as np
from numba import cuda

import numba_archtarget as nat
from numba_archtarget import kernels


@nat.jit(device=True, default_bits=32)
def distance(product, point, centre, half_squares):
    """Half of |x - c|², less the half of |x|² that all centres share."""
    return half_squares[centre] - product


def nearest(points, centres_by_columns, half_squares, labels=None):
    return kernels.matmul(
        points,
        centres_by_columns,
        labels,
        epilogue=distance,
        epilogue_args=(half_squares,),
        reduce="argmin",
        precision="float16x3",
    )


@nat.jit
def add_to_centres(points, labels, sums, counts):
    point, axis = divmod(cuda.grid(1), points.shape[1])
    if point < len(points):
        cuda.atomic.add(sums, (labels[point], axis), points[point, axis])
        if axis == 0:
            cuda.atomic.add(counts, labels[point], 1)


def k_means(points, centres, iterations):
    """Lloyd's algorithm. `points` is on the GPU, and `centres` on the host."""
    for _ in range(iterations):
        labels = nearest(points, cuda.to_device(centres.T), cuda.to_device((centres**2).sum(axis=1) / 2))
        sums, counts = cuda.to_device(np.zeros(centres.shape)), cuda.to_device(np.zeros(len(centres), np.int32))
        add_to_centres[-(-points.size // 256), 256](points, labels, sums, counts)
        members = counts.copy_to_host()[:, None]
        centres = np.where(members > 0, sums.copy_to_host() / np.maximum(members, 1), centres).astype(np.float32)
    return centres, labels.copy_to_host()


def main(count=300, clusters=5, dimensions=8):
    random = np.random.default_rng(0)
    true_centres, true_labels = 10 * random.standard_normal((clusters, dimensions)), np.arange(count) % clusters
    points = (true_centres[true_labels] + random.standard_normal((count, dimensions))).astype(np.float32)
    centres, labels = k_means(cuda.to_device(points), points[:clusters], iterations=2)
    np.testing.assert_array_equal(labels, true_labels)
    np.testing.assert_allclose(centres, [points[labels == each].mean(axis=0) for each in range(clusters)], atol=1e-4)
    print("k-means is right.")


if __name__ == "__main__":
    main()
