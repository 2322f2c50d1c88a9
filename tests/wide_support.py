"""What is shared by the tests of `matmul`'s wide types."""

import numpy as np

import numba_archtarget as nat
from numba_archtarget.kernels import gemm_plan, prebuild


@nat.jit(device=True)
def shifted(x, row, column, by_column):
    return x + by_column[column] - row


def builds_of(sizes, dtype, layout, **options):
    """The kernels that a product launches on Hopper, each with its argument types."""
    recording = prebuild.Recording()
    recording.record(*recording.arrays((1, *sizes), dtype, layout, None, False), gemm_plan.Options(**options))
    return list(recording.builds)


def drawn(shape, dtype, seed=0):
    real, imaginary = np.random.default_rng((seed, *shape)).standard_normal((2, *shape))
    return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)


def exact(a, b):
    return a.astype(np.promote_types(a.dtype, np.float64)) @ b


def assert_close(result, a, b):
    """Within four roundings of float32, or sixteen of float64, whose reference is rounded too."""
    roundings = 4 * 2.0**-24 if result.real.itemsize == 4 else 16 * 2.0**-53
    assert (abs(result - exact(a, b)) <= roundings * exact(abs(a), abs(b))).all()
