"""A user's kernel as an operation of PyTorch and of JAX."""

import numpy as np
import pytest
from numba import cuda

import numba_archtarget as nat

pytestmark = pytest.mark.gpu(simulated=False)


@nat.jit
def powers(x, factor, squares, cubes):
    for i in range(cuda.grid(1), len(x), cuda.gridsize(1)):
        squares[i], cubes[i] = factor * x[i] ** 2, x[i] ** 3


@nat.jit
def reverse(x, out):
    for i in range(cuda.grid(1), x.size, cuda.gridsize(1)):
        row, column = divmod(i, x.shape[1])
        out[row, column] = x[row, x.shape[1] - 1 - column]


def test_an_operator_with_a_number_two_results_and_a_gradient():
    torch = pytest.importorskip("torch")

    def results(x, factor: int) -> tuple[torch.Tensor, torch.Tensor]:
        return torch.empty_like(x), torch.empty_like(x)

    def backward(d_squares, d_cubes, x, factor, squares, cubes):
        return 2 * factor * x * d_squares + 3 * x * x * d_cubes, None

    operator = nat.torch_operator("tests::powers", powers[256, 32], results, backward)
    x = torch.randn(50, dtype=torch.float64, device="cuda", requires_grad=True)
    torch.library.opcheck(operator, (x, 3))
    assert torch.autograd.gradcheck(operator, (x, 3))
    compiled = torch.compile(lambda x: sum(operator(x + 1, 3)), fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(x), 3 * (x + 1) ** 2 + (x + 1) ** 3)


def test_an_operator_says_what_it_lacks():
    torch = pytest.importorskip("torch")
    x = torch.randn(3, 5, device="cuda", requires_grad=True)
    result = nat.torch_operator("tests::reverse", reverse[256, 32], lambda x: torch.empty_like(x))(x)
    assert torch.equal(result, x.flip(1))
    with pytest.raises(RuntimeError, match="no autograd formula"):
        result.sum().backward()
    with pytest.raises(nat.Error, match="return a tuple and annotate it"):
        nat.torch_operator("tests::unannotated", reverse[256, 32], lambda x: (x.clone(), x.clone()))(x)


@pytest.fixture
def jax(monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return pytest.importorskip("jax")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_kernel_runs_in_order_inside_jit_and_under_vmap(jax, dtype):
    reversed_rows = nat.jax_function(reverse[256, 256], lambda x: x)
    x = jax.random.randint(jax.random.key(0), (2, 2048, 2048), -1, 2).astype(dtype)
    chain = jax.jit(lambda x: reversed_rows(reversed_rows(x @ x) + x) @ x)
    np.testing.assert_array_equal(chain(x[0]), jax.jit(lambda x: (x @ x + x[:, ::-1]) @ x)(x[0]))
    np.testing.assert_array_equal(jax.vmap(reversed_rows)(x), x[..., ::-1])


@pytest.mark.gpu(target="sm_90a", simulated=False)
def test_a_ready_made_kernel_and_several_results(jax):
    def launch(x, square, total):
        nat.kernels.matmul(x, x, square)
        nat.kernels.matmul(x, x, total, reduce="sum")

    function = nat.jax_function(launch, lambda x: (x, jax.ShapeDtypeStruct(x.shape[:1], "float32")))
    x = np.random.default_rng(0).integers(-2, 3, (96, 96)).astype(np.float16)
    square, total = jax.jit(function)(x)
    np.testing.assert_array_equal(square, x @ x)
    np.testing.assert_array_equal(total, (x @ x).sum(1, np.float32))
