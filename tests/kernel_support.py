"""Arrays for the tests of `kernels`."""

from types import SimpleNamespace

import numpy as np
import pytest
from numba import cuda

import numba_archtarget as nat

hopper = pytest.mark.gpu(target="sm_90a")


def described(shape, dtype="float16", address=1 << 40, strides=None, readonly=False):
    """What a library says of an array on the GPU. Refusals come before anything reads it."""
    interface = {"shape": shape, "typestr": np.dtype(dtype).str, "data": (address, readonly), "strides": strides}
    return SimpleNamespace(__cuda_array_interface__=interface)


def numpy_type(name):
    return pytest.importorskip("ml_dtypes").bfloat16 if name == "bfloat16" else np.dtype(name)


class Framed:
    """`values` on the GPU, stored with their axes in `order`, and with `poison` after the end of every axis."""

    def __init__(self, values, order=None, poison=np.nan):
        order = order or range(values.ndim)
        stored, self._back = values.transpose(order), np.argsort(order)
        *outer, width = stored.shape
        self._before = np.full((*(length + 1 for length in outer), width // 16 * 16 + 16), poison, values.dtype)
        self._inside = tuple(map(slice, stored.shape))
        self._before[self._inside] = stored
        self._memory = cuda.to_device(self._before)
        self.view = nat.ArrayView.of(self._memory).with_layout(stored.shape, self._before.strides).transpose(*self._back)

    def read(self):
        """The values now. Nothing around them may have changed."""
        now, expected = self._memory.copy_to_host(), self._before.copy()
        expected[self._inside] = now[self._inside]
        assert now.tobytes() == expected.tobytes()
        return now[self._inside].transpose(self._back)


def assert_runs_unhindered(compiled):
    assert compiled.resources.local_bytes == 0
    assert compiled.sass.count("USETMAXREG") == 2
    # A serialised kernel waits for each product, so every one of them would close a group.
    assert 4 * compiled.sass.count(", gsb0 ;") <= compiled.sass.count("HGMMA") > 0
