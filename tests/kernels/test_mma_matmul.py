import dataclasses

import numpy as np
import pytest
from numba import cuda
from numba.cuda import types
from support import real_gpu, sized

import numba_archtarget as nat
from numba_archtarget.kernels import mma_matmul, mma_plan


@nat.jit(device=True)
def add_bias(x, row, column, bias):
    return x + bias[column] + row


@pytest.mark.parametrize(("target", "plain", "config"), [("sm_80", True, 0), ("sm_120", False, 1)])
def test_the_main_loop_is_unrolled_and_stays_in_registers(target, plain, config):
    vector = types.float32[:]
    scales = [types.none] * 3 if plain else [types.float64, vector, vector]
    extras = types.Tuple([] if plain else [vector])
    constants = None if plain else add_bias, mma_matmul.Form(plain, plain), mma_plan.CONFIGS[config]
    argtypes = *[types.Array(nat.bfloat16, 3, "A")] * 3, *scales, extras, *map(nat.Constant, constants)
    compiled = nat.compile(mma_matmul.multiply, argtypes, target)
    assert compiled.sass.count("HMMA.16816.F32.BF16") == 128
    assert compiled.resources.local_bytes <= compiled.resources.spill_bytes <= 16
    assert compiled.needs.tile_bytes == mma_plan.CONFIGS[config].shared_bytes


def stored(values, transposed):
    """A view of `values` in the middle of NaNs, stored by rows or by columns, and the whole array."""
    values = values.transpose(0, 2, 1) if transposed else values
    batch, rows, columns = values.shape
    padded = np.full((batch, rows + 1, columns // 8 * 8 + 8), np.nan, values.dtype)
    padded[:, :rows, :columns] = values
    whole = cuda.to_device(padded.view(np.uint8))  # numba-cuda cannot copy bfloat16
    view = dataclasses.replace(nat.ArrayView.of(whole), element=nat.ArrayView.of(padded).element)
    view = view.with_layout(values.shape, padded.strides)
    return view.transpose(0, 2, 1) if transposed else view, whole


@pytest.mark.gpu(target="sm_80")
@pytest.mark.parametrize(
    ("dtype", "out_dtype", "transposed", "config"),
    [
        ("bfloat16", "bfloat16", (False, True, False), 0),
        pytest.param("float16", "float32", (True, False, False), 0, marks=real_gpu),
        ("float16", "float16", (False, False, True), 1),
        ("bfloat16", "float32", (True, True, False), 2),
        pytest.param("float16", "float32", (False, False, False), 2, marks=real_gpu),
    ],
)
def test_ragged_batches_in_every_layout(dtype, out_dtype, transposed, config, monkeypatch):
    pytest.importorskip("ml_dtypes")
    monkeypatch.setenv("NUMBA_CUDA_FORCE_CC", "8.0")
    config = None if config is None else mma_plan.CONFIGS[config]
    if config and config.shared_bytes > nat.current_device().max_shared_bytes:
        pytest.skip("this GPU has too little shared memory")
    random = np.random.default_rng(0)
    edges = [(1, 1, 1, 1), (3, 128, 256, 64), (1, 5, 1, 200), (1, 1, 9, 7), (1, 3, 3, 0)]
    # Arrays with one row or one column have other layouts, and each costs a compile.
    for batch, m, n, k in sized(real=[(2, 1203, 517, 333), *edges], simulated=[(2, 131, 141, 333), (3, 128, 256, 64)]):
        a, b = (random.standard_normal(shape).astype(dtype) for shape in ((batch, m, k), (batch, k, n)))
        views, wholes = zip(*map(stored, (a, b, np.full((batch, m, n), np.nan, out_dtype)), transposed), strict=True)
        nat.kernels.matmul(*views, config=config)
        out = wholes[2].copy_to_host().view(out_dtype).astype(np.float64)
        out = out.transpose(0, 2, 1) if transposed[2] else out
        np.testing.assert_allclose(out[:, :m, :n], a.astype(np.float64) @ b.astype(np.float64), rtol=2**-8, atol=1e-3)
        assert np.isfinite(out).sum() == batch * m * n


@pytest.mark.gpu(target="sm_80")
@pytest.mark.parametrize("transposed", [False, True])
def test_matmul_scales_and_applies_its_epilogue_without_wgmma(transposed, monkeypatch):
    monkeypatch.setenv("NUMBA_CUDA_FORCE_CC", "8.0")
    random, (m, n, k) = np.random.default_rng(1), (203, 77, 136)
    a, b = (random.standard_normal(shape).astype(np.float16) for shape in ((1, m, k), (1, k, n)))
    by_row, bias = (random.uniform(1, 2, length).astype(np.float32) for length in (m, n))
    out, whole = stored(np.zeros((1, m, n), np.float32), transposed)
    (left, _), (right, _) = stored(a, False), stored(b, False)
    finishing = {"scale_a": cuda.to_device(by_row), "scale_b": 0.5, "epilogue_args": [cuda.to_device(bias)]}
    nat.kernels.matmul(left, right, out, epilogue=add_bias, **finishing)
    result = whole.copy_to_host().view(np.float32)[0]
    expected = a[0].astype(np.float64) @ b[0].astype(np.float64) * by_row[:, None] / 2 + bias + np.arange(m)[:, None]
    np.testing.assert_allclose((result.T if transposed else result)[:m, :n], expected, rtol=1e-5, atol=1e-4)
    assert any(kernel.compiled.target == (8, 0, "") for kernel in mma_matmul.multiply.overloads.values())
