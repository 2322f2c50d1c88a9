"""Helpers for the tests of tiles and of the instructions that work on them."""

import pytest
from numba import cuda

import numba_archtarget as nat
from numba_archtarget.device import fence
from numba_archtarget.device.loops import dynamic_range


@cuda.jit(device=True)
def fill(tile, array):
    for row in dynamic_range(cuda.threadIdx.x, tile.shape[0], cuda.blockDim.x):
        for column in dynamic_range(tile.shape[1]):
            tile[row, column] = array[row, column]
    fence.proxy_async()
    cuda.syncthreads()


@cuda.jit(device=True)
def empty(tile, array):
    for row in dynamic_range(cuda.threadIdx.x, tile.shape[0], cuda.blockDim.x):
        for column in dynamic_range(tile.shape[1]):
            array[row, column] = tile[row, column]


def launch(kernel, *arrays):
    """Runs one warpgroup on copies of the arrays, and returns them."""
    on_device = [cuda.to_device(array) for array in arrays]
    nat.jit(target="sm_90a")(kernel)[1, 128](*on_device)
    return [array.copy_to_host() for array in on_device]


def assert_refused(words, kernel, *signature):
    with pytest.raises(nat.CompileError, match=words) as caught:
        nat.compile(kernel, signature, target="sm_90a")
    assert f'File "{kernel.__code__.co_filename}"' in str(caught.value)


def assert_in_sass(kernel, signature, *instructions, target="sm_90a", **options):
    sass = nat.compile(kernel, signature, target=target, **options).sass
    assert [instruction for instruction in instructions if instruction not in sass] == []
