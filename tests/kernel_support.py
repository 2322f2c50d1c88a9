"""Arrays for the tests of `kernels`."""

import re
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.bindings import driver as cu
from numba import cuda
from support import sized

import numba_archtarget as nat

hopper = pytest.mark.gpu(target="sm_90a", simulated_sms=4)  # so that blocks take several tiles of a small input


def described(shape, dtype="float16", address=1 << 40, strides=None, readonly=False):
    """What a library says of an array on the GPU. Refusals come before anything reads it."""
    interface = {"shape": shape, "typestr": np.dtype(dtype).str, "data": (address, readonly), "strides": strides}
    return SimpleNamespace(__cuda_array_interface__=interface)


def numpy_type(name):
    library = pytest.importorskip("ml_dtypes") if name.startswith(("bfloat", "float8")) else np
    return np.dtype(getattr(library, "float8_e4m3fn" if name == "float8_e4m3" else name))


def download(array, dtype):
    """numba-cuda copies neither narrow floats nor padded rows."""
    view = nat.ArrayView.of(array)
    span = np.empty(view.itemsize + int(np.dot(np.subtract(view.shape, 1), view.strides)), np.uint8)
    assert not cu.cuMemcpyDtoH(span.ctypes.data, view.address, span.size)[0]
    return np.ndarray(view.shape, dtype, span, strides=view.strides)


def written(run, shape, dtype, order=None, takes_any_rows=False):
    """What `run(out)` gives, the same twice over, and among poison. Rows that TMA would overrun get a new array."""
    results = []
    for _ in range(sized(real=2, simulated=1)):
        out = Framed(np.full(shape, poison_of(dtype)), order)
        if not takes_any_rows and shape[order[-1] if order else -1] * dtype.itemsize % 16:
            with pytest.raises(nat.kernels.OperandError, match="would overwrite what follows"):
                run(out.view)
            results.append(download(run(None), dtype))
        else:
            assert run(out.view) is out.view
            results.append(out.read())
    assert results[0].tobytes() == results[-1].tobytes()
    return results[0]


def poison_of(dtype):
    """All bits set, which is a NaN in each kind of float."""
    return np.full(dtype.itemsize, 255, np.uint8).view(dtype)[0]


class Framed:
    """`values` on the GPU, stored with their axes in `order`, and with poison after the end of every axis."""

    def __init__(self, values, order=None):
        order = order or range(values.ndim)
        stored, self._back = values.transpose(order), np.argsort(order)
        *outer, width = stored.shape
        self._before = np.full((*(length + 1 for length in outer), width // 16 * 16 + 16), poison_of(values.dtype))
        self._inside = tuple(map(slice, stored.shape))
        self._before[self._inside] = stored
        self._memory = cuda.to_device(self._before.view(f"u{values.itemsize}" if values.itemsize < 8 else values.dtype))
        whole = nat.ArrayView.of(self._memory).view(values.dtype)
        self.view = whole.with_layout(stored.shape, self._before.strides).transpose(*self._back)

    def read(self):
        """The values now. Nothing around them may have changed."""
        now, expected = self._memory.copy_to_host().view(self._before.dtype), self._before.copy()
        expected[self._inside] = now[self._inside]
        assert now.tobytes() == expected.tobytes()
        return now[self._inside].transpose(self._back)


def assert_runs_unhindered(compiled):
    assert compiled.resources.local_bytes == 0
    assert compiled.sass.count("USETMAXREG") == 2
    # A serialised kernel waits for each MMA, so every one of them would close a group.
    assert 4 * compiled.sass.count(", gsb0 ;") <= compiled.sass.count("HGMMA") > 0


def assert_overlaps_only_the_previous_kernel(compiled):
    """The next kernel may start only once the previous one has ended, or it would overlap both."""
    before, trigger, after = compiled.ptx.partition("griddepcontrol.launch_dependents")
    assert trigger and trigger not in after
    _, wait, between = before.rpartition("griddepcontrol.wait")
    assert wait and not re.search(r"\bbra\b|^\$L", between, re.MULTILINE)
    assert compiled.sass.index("ACQBULK ;") < compiled.sass.index("PREEXIT ;")
