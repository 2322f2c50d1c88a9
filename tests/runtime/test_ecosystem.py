import numpy as np
import pytest
from numba import cuda

import numba_archtarget as nat

pytestmark = pytest.mark.gpu

BUSY_CYCLES = 400_000_000


@nat.jit
def scale(x, factor, out):
    for i in range(cuda.grid(1), len(out), cuda.gridsize(1)):
        out[i] = np.float32(x[i]) * factor


@nat.jit
def copy_matrix(x, out):
    for row in range(out.shape[0]):
        for column in range(out.shape[1]):
            out[row, column] = x[row, column]


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs PyTorch built for CUDA")
    return torch


@pytest.mark.parametrize("name", ["float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int16", "bool"])
def test_pytorchs_types_directly_and_through_dlpack(torch, name):
    x = (4 * torch.randn(300, device="cuda")).to(getattr(torch, name))
    for argument in (x, x, OnlyDLPack(x)):
        out = torch.zeros(300, device="cuda")
        scale[2, 64](argument, 2.0, out)
        assert torch.equal(out, 2 * x.float())


def test_pytorchs_layouts_in_turn(torch):
    whole = torch.randn(8, 8, device="cuda")
    views = [whole, whole.T, whole[::2, 1:], whole[:1], whole[:, :1], whole[0].expand(3, 8), whole[:0], whole.double()]
    for view in [*views, torch.nn.Parameter(whole)] * 2:
        out = torch.zeros(view.shape, device="cuda")
        copy_matrix[1, 1](view, out)
        assert torch.equal(out, view.float())


def test_a_tensor_on_the_host_is_refused_also_after_one_on_the_gpu(torch):
    out = torch.zeros(4, device="cuda")
    scale[1, 4](out, 1.0, out)
    with pytest.raises(nat.LaunchError, match=r"Argument 1 of scale: .* host memory"):
        scale[1, 4](torch.ones(4), 1.0, out)
    scale[1, 4](pinned := torch.ones(4).pin_memory(), 1.0, out)
    assert torch.equal(out.cpu(), pinned)


@pytest.mark.parametrize("way", ["current", "named", "bound", "dlpack"])
def test_a_launch_follows_pytorchs_stream_and_does_not_wait(torch, way):
    x, out, side = torch.zeros(64, device="cuda"), torch.zeros(64, device="cuda"), torch.cuda.Stream()
    other = torch.cuda.Stream()
    launch = {
        "current": lambda: scale[1, 64](x, 2.0, out),
        "named": lambda: scale[1, 64, side](x, 2.0, out),
        "bound": scale[1, 64].bind(x, 2.0, out),
        "dlpack": lambda: scale[1, 64, other](OnlyDLPack(x), 2.0, out),
    }[way]
    launch()
    x.fill_(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        torch.cuda._sleep(BUSY_CYCLES)
        x.fill_(3)
        launch()
    assert not side.query()
    torch.cuda.synchronize()
    assert (out == 6).all()


def test_cuda_graphs_replay_plain_and_bound_launches(torch):
    x, out = torch.ones(64, device="cuda"), torch.zeros(64, device="cuda")
    bound = scale[1, 64].bind(out, 5.0, out)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for factor in (np.float32(2), np.float32(3)):  # the first is compiled and loaded during the capture
            scale[1, 64](x, factor, x)
        scale[1, 64](x, 1.0, out)
        bound()
    assert not out.any()
    graph.replay()
    graph.replay()
    assert (out == 180).all()


def test_a_custom_op_under_torch_compile_with_cuda_graphs(torch):
    @torch.library.custom_op("numba_archtarget_test::scale", mutates_args=())
    def scaled(x: torch.Tensor, factor: float) -> torch.Tensor:
        out = torch.empty_like(x)
        scale[4, 128](x, factor, out)
        return out

    scaled.register_fake(lambda x, factor: torch.empty_like(x))
    model = torch.compile(lambda x: scaled(x + 1, 3.0).relu(), mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = torch.randn(1000, device="cuda")
        torch.testing.assert_close(model(x), (3 * (x + 1)).relu())


def test_cupys_arrays_and_its_stream_in_a_graph():
    cupy = pytest.importorskip("cupy")
    whole = cupy.asarray(np.arange(64, dtype=np.float32).reshape(8, 8))
    for view in [whole, whole.T, whole[::2, ::-1]] * 2:
        out = cupy.zeros(view.shape, np.float32)
        copy_matrix[1, 1](view, out)
        np.testing.assert_array_equal(out.get(), view.get())
    x = whole[0]
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        scale[1, 8](x, 2.0, x)
        scale[1, 8, stream](x, 2.0, x)
        graph = stream.end_capture()
        for _ in range(2):
            graph.launch()
        np.testing.assert_array_equal(x.get(), 16 * np.arange(8))


def test_two_libraries_on_two_streams(torch):
    cupy = pytest.importorskip("cupy")
    x, out = cupy.asarray(np.ones(8, np.float32)), torch.zeros(8, device="cuda")
    scale[1, 8](x, 1.0, out)
    out.fill_(2)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), cupy.cuda.Stream(non_blocking=True):
        torch.cuda._sleep(BUSY_CYCLES)
        out.fill_(7)
        scale[1, 8](x, 5.0, out)  # on CuPy's stream, since its array comes first
    torch.cuda.synchronize()
    assert (out == 5).all()


def test_jaxs_arrays(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX built for CUDA")
    for dtype, stream in ((jax.numpy.float32, 0), (jax.numpy.bfloat16, cuda.stream())):
        out = cuda.device_array(16, np.float32)
        scale[1, 16, stream](x := jax.numpy.arange(16, dtype=dtype), 2.0, out)
        np.testing.assert_array_equal(out.copy_to_host(), 2 * np.asarray(x, np.float32))
