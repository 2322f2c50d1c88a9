"""`matmul` on arrays that TMA cannot read or write in place, against `numpy.matmul` on the same views."""

import dataclasses

import numpy as np
import pytest
from kernel_support import described, download, hopper
from numba import cuda, float32
from support import real_gpu, sized

import numba_archtarget as nat
from numba_archtarget.kernels import OperandError, matmul, staging
from numba_archtarget.kernels.prebuild import Recording
from numba_archtarget.kernels.tiling import Config

ONE_TILING = Config(64, 64, 1)  # which saves compiles


class Arena:
    """Random bytes on the host and on the GPU, and arrays that lie in them in any way."""

    def __init__(self, seed):
        self.random, self.used = np.random.default_rng(seed), 0
        self.host = self.random.integers(0, 256, sized(real=1 << 26, simulated=1 << 22), np.uint8)

    def array(self, shape, order=None, steps=1, offset=0):
        """Small integers, whose sums float16 holds. `steps` are as in a slice, and `offset` is in bytes."""
        order = range(len(shape)) if order is None else order
        steps = np.broadcast_to(steps, len(shape))
        stored = [shape[axis] * abs(steps[axis]) for axis in order]
        whole = np.ndarray(stored, np.float16, self.host, self.used + offset)
        self.used += (whole.nbytes + offset) // 256 * 256 + 256
        array = whole.transpose(np.argsort(order).astype(int))[(*(slice(None, None, step) for step in steps), ...)]
        array[...] = self.random.integers(-2, 3, shape)
        return array

    def scattered(self, shape):
        draw = self.random
        steps = draw.choice([1, 1, 1, -1, 2, -3], len(shape))
        return self.array(shape, draw.permutation(len(shape)), steps, draw.choice([0, 2, 6, 16]))

    def upload(self, *arrays):
        self.device = cuda.to_device(self.host)
        base = nat.ArrayView.of(self.device)
        return [
            dataclasses.replace(
                base.with_layout(array.shape, array.strides),
                address=base.address + array.ctypes.data - self.host.ctypes.data,
                element=nat.ArrayView.of(array).element,
            )
            for array in arrays
        ]

    def assert_as_numpy(self, a, b, out, finish=lambda product: product, **options):
        """The result is exact, and no other byte changes."""
        matmul(*self.upload(a, b, out), **options)
        out[...] = finish(a.astype(np.float32) @ b.astype(np.float32)) + 0
        np.testing.assert_array_equal(self.device.copy_to_host(), self.host)


SHAPES = [
    ((67, 35), (35, 71)),
    ((35,), (35, 71)),
    ((67, 35), (35,)),
    ((35,), (35,)),
    ((35,), (3, 35, 5)),
    ((2, 3, 7, 35), (35,)),
    ((2, 1, 9, 1), (3, 1, 5)),
    ((5, 0), (0, 3)),
    ((0,), (0,)),
    ((0, 5), (5,)),
]


@hopper
@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=real_gpu) for seed in range(1, 6))])
def test_any_shape_stride_and_alignment(seed):
    for a, b in SHAPES:
        arena, out = Arena((seed, *a, *b)), np.shape(np.zeros(a) @ np.zeros(b))
        arena.assert_as_numpy(*map(arena.scattered, (a, b, out)), config=ONE_TILING)


@hopper
@pytest.mark.parametrize("odd", ["a", "b", "out"])
def test_one_array_at_an_odd_address(odd):
    """The call before it has the same layouts at aligned addresses, and its plan does not serve."""
    for offset in (0, 1):
        arena = Arena(0)
        arrays = [arena.array((64, 64), offset=offset * (name == odd)) for name in ("a", "b", "out")]
        arena.assert_as_numpy(*arrays, config=ONE_TILING)


@hopper
@pytest.mark.parametrize("side", ["m", "n", "k"])
def test_a_vocabulary(side):
    arena, lengths = Arena(0), sized(real=(96, 50_257), simulated=(8, 2051))
    m, n, k = (lengths[side == name] for name in "mnk")
    a, b, out = arena.array((m, k), (1, 0) if side == "m" else None), arena.array((k, n)), arena.array((m, n))
    arena.assert_as_numpy(a, b, out, config=sized(real=None, simulated=ONE_TILING))


@nat.jit(device=True)
def placed(x, row, column):
    return x + float32(row - 2 * column)


@hopper
def test_scales_and_the_epilogue_count_a_vector_as_one_row_or_column():
    arena, scale = Arena(0), np.arange(1, 10, dtype=np.float32)
    options = {"epilogue": placed, "config": ONE_TILING}
    matrix, vector, out = arena.array((9, 9)), arena.array((9,)), arena.array((9,))
    by_row, by_column = (lambda x: x * scale + (scale - 1)), (lambda x: x * scale - 2 * (scale - 1))
    arena.assert_as_numpy(matrix, vector, out, by_row, scale_a=cuda.to_device(scale), **options)
    arena.assert_as_numpy(vector, matrix, out, by_column, scale_b=cuda.to_device(scale), **options)


@hopper
def test_new_results_have_numpys_shapes():
    for shapes in SHAPES[1:5]:
        a, b = (np.random.default_rng(0).integers(-2, 3, shape).astype(np.float16) for shape in shapes)
        result = nat.ArrayView.of(matmul(cuda.to_device(a), cuda.to_device(b), config=ONE_TILING))
        assert result.shape == np.shape(a @ b)
        np.testing.assert_array_equal(download(result, np.float16), a @ b)


@pytest.mark.gpu(target="sm_80")
def test_without_wgmma(monkeypatch):
    monkeypatch.setenv("NUMBA_CUDA_FORCE_CC", "8.0")
    arena = Arena(0)
    arena.assert_as_numpy(arena.array((67, 35)), arena.array((35, 71), steps=-1), arena.array((67, 71)))


@hopper
def test_an_overlap_before_the_first_element_is_seen_at_every_call():
    arena = Arena(0)
    rows, b = arena.array((128, 64)), arena.array((64, 64))
    backwards, apart, overlapping, b = arena.upload(rows[:63:-1], rows[:64], rows[1:65], b)
    matmul(backwards, b, apart, config=ONE_TILING)
    with pytest.raises(OperandError, match="`out` overlaps `a`"):
        matmul(backwards, b, overlapping, config=ONE_TILING)


@pytest.mark.parametrize(
    ("shape", "strides", "nbytes"),
    [
        ((32, 64), None, None),
        ((64, 32), (2, 128), None),
        ((32, 63), None, 32 * 128),
        ((32, 50_257), None, 32 * 100_608),
        ((1000, 32, 63), (0, 126, 2), 32 * 128),
        ((1000, 1), (6, 2), 2048),
    ],
)
def test_the_workspace_holds_each_element_once(shape, strides, nbytes):
    array = nat.ArrayView.of(described(shape, strides=strides))
    planning = Recording()
    staged = staging.stage_input(array, None, planning)
    assert (staged and planning.workspace_bytes) == nbytes


@hopper
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_copies_follow_the_librarys_stream_and_are_captured(library):
    torch, module = pytest.importorskip("torch"), pytest.importorskip(library)
    a, b = (torch.randint(-2, 3, shape, device="cuda").half() for shape in [(301, 203), (203, 99)])
    expected, out, late = a @ b, torch.zeros(301, 99, dtype=a.dtype, device="cuda"), torch.zeros_like(a)
    right = module.asarray(b)
    matmul(late, right, out)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        late += a
        assert torch.equal(matmul(late, right, out), expected)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        matmul(late, b, out)
    late.neg_()
    graph.replay()
    assert torch.equal(out, -expected)
    assert float(matmul(right[:, 0], right[:, 1])) == float(b[:, 0] @ b[:, 1])
