from types import SimpleNamespace

import numpy as np
import pytest
from numba.cuda import types

import numba_archtarget as nat
from numba_archtarget.runtime import dlpack
from numba_archtarget.runtime.arrays import layout_of

BASE = np.zeros((4, 1, 6, 2), np.float32)


@pytest.mark.parametrize(
    "array", [BASE, BASE.T, BASE[::2], BASE[:0, :, ::2], BASE[0, 0, :, :1], BASE[:, :, None], BASE[..., 0, 0]]
)
def test_layouts_agree_with_numpy(array):
    expected = "C" if array.flags.c_contiguous else "F" if array.flags.f_contiguous else "A"
    assert layout_of(array.shape, array.strides, array.itemsize) == expected


def test_dlpack_is_read_as_numpy_wrote_it():
    array = np.arange(60, dtype=np.int16).reshape(5, 12)[1:, ::3]
    tensor, _ = dlpack.read(array, stream=1)
    assert tensor[:3] == (array.ctypes.data, (4, 4), (24, 6))
    assert (tensor.element.name, tensor.on_host) == ("int16", True)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
def test_pytorchs_narrow_floats_directly_and_through_dlpack(name):
    torch = pytest.importorskip("torch")
    tensor = torch.zeros(4, 32, dtype=getattr(torch, name)).T
    view, (exported, _) = nat.ArrayView.of(tensor), dlpack.read(tensor, stream=1)
    assert view.dtype == exported.element.name == name.removesuffix("fn")
    assert (view.address, view.shape, view.strides) == exported[:3]
    assert view._numba_type_ == types.Array(getattr(nat, view.dtype), 2, "F")


def test_a_lazy_conjugate_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(nat.LaunchError, match="resolve_conj"):
        nat.ArrayView.of(torch.zeros(2, dtype=torch.complex64).conj())


def test_the_cuda_array_interface_and_views_of_views():
    interface = {"shape": (3, 8), "typestr": "<f2", "data": (4096, True), "version": 3, "stream": 7}
    view = nat.ArrayView.of(SimpleNamespace(__cuda_array_interface__=interface))
    assert (view.address, view.strides, view.dtype, view.readonly) == (4096, (16, 2), "float16", True)
    assert (view.transpose().shape, view.transpose().strides) == ((8, 3), (2, 16))
    assert view.with_layout((24,), (2,)).current_stream() == 7
    assert view.view("uint16").dtype == "uint16"
    with pytest.raises(ValueError, match="int8 takes 1 B"):
        view.view(np.int8)
    with pytest.raises(ValueError, match="not an order"):
        view.transpose(0, 0)


def test_what_is_no_array():
    with pytest.raises(TypeError, match="A list has neither DLPack nor"):
        nat.ArrayView.of([1, 2])
