"""The workspace of `matmul`: its size, passing it in, and split-K through it."""

import dataclasses

import numpy as np
import pytest
from kernel_support import described, download, hopper
from numba import cuda
from support import real_gpu, sized

import numba_archtarget as nat
from numba_archtarget.kernels import OperandError, matmul, matmul_workspace_bytes
from numba_archtarget.kernels.tiling import Config

ONE_TILING = Config(64, 64, 1)


def integers(shape, dtype=np.float16):
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


@hopper
def test_a_passed_workspace_is_used_up_to_its_stated_size():
    a, b = integers((67, 35)), integers((35, 71))
    arrays = cuda.to_device(a), cuda.to_device(b), cuda.device_array((67, 71), np.float16)
    nbytes = matmul_workspace_bytes(*arrays, config=ONE_TILING)
    workspace = cuda.to_device(np.full(nbytes + 1024, 77, np.uint8))
    matmul(*arrays, workspace=workspace[:nbytes], config=ONE_TILING)
    np.testing.assert_array_equal(arrays[2].copy_to_host(), a @ b)
    changed = np.flatnonzero(workspace.copy_to_host() != 77)
    assert nbytes - 512 < changed.max() < nbytes

    whole = nat.ArrayView.of(workspace)
    refused = {
        f"needs {nbytes:,} B": workspace[: nbytes - 1],
        "multiple of 256": workspace[16:],
        "contiguous": workspace[::2],
        "overlaps `b`": dataclasses.replace(whole, address=nat.ArrayView.of(arrays[1]).address),
    }
    for words, given in refused.items():
        with pytest.raises(OperandError, match=words):
            matmul(*arrays, workspace=given, config=ONE_TILING)


@hopper
def test_a_workspace_that_memory_does_not_hold_is_an_error_that_passes():
    a, b = described((2**20, 2**20 + 1)), described((2**20 + 1, 8), address=1 << 45)
    with pytest.raises(Exception, match=r"(?s)OUT_OF_MEMORY.*could not get its workspace of 2,199,"):
        matmul(a, b, described((2**20, 8), address=1 << 46))
    x = integers((64, 64))
    np.testing.assert_array_equal(matmul(*map(cuda.to_device, (x, x)), config=ONE_TILING).copy_to_host(), x @ x)


@pytest.mark.gpu(target="sm_90a")
@pytest.mark.parametrize("dtype", ["float16", pytest.param("int8", marks=real_gpu)])
def test_few_tiles_share_a_long_k_among_all_sms(dtype):
    (batch, k), out_dtype = (
        sized(real=(2, 2**19 + 16), simulated=(1, 2**14 + 16)),
        "int32" if dtype == "int8" else "float32",
    )
    x = integers((batch, 20, k), dtype)
    view = nat.ArrayView.of(cuda.to_device(x))
    arguments = {"a": view, "b": view.transpose(0, 2, 1), "out_dtype": out_dtype}
    assert matmul_workspace_bytes(**arguments) >= 32 * 20 * 20 * 4
    np.testing.assert_array_equal(download(matmul(**arguments), out_dtype), x.astype(np.float32) @ x.transpose(0, 2, 1))


@pytest.mark.gpu(target="sm_90a", simulated=False)
@pytest.mark.parametrize("first", ["torch", "cupy", "numba"])
def test_a_graph_captures_every_pass_whichever_library_has_the_operands(first):
    torch, cupy = pytest.importorskip("torch"), pytest.importorskip("cupy")
    a, b = (torch.randint(-2, 3, shape, device="cuda").float() for shape in [(2050, 1027), (1027, 2051)])
    out, graph = torch.zeros(2050, 2051, device="cuda"), torch.cuda.CUDAGraph()
    wrap = {"torch": torch.asarray, "cupy": cupy.asarray, "numba": cuda.as_cuda_array}[first]
    left, right = wrap(a), wrap(b)
    matmul(left, right, out)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        matmul(left, right, out)
    a.neg_()
    graph.replay()
    assert torch.equal(out, a @ b)
