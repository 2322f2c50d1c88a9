import numpy as np
import pytest
from numba import cuda
from numba.cuda import types

import numba_archtarget as nat
from numba_archtarget.kernels import mma_matmul


@pytest.mark.parametrize(("target", "k_major", "config"), [("sm_80", True, 0), ("sm_120", False, 1)])
def test_the_main_loop_is_unrolled_and_stays_in_registers(target, k_major, config):
    constants = map(nat.Constant, (k_major, k_major, mma_matmul.CONFIGS[config]))
    compiled = nat.compile(mma_matmul.multiply, (*[types.Array(nat.bfloat16, 3, "C")] * 3, *constants), target)
    assert compiled.sass.count("HMMA.16816.F32.BF16") == 128
    assert compiled.resources.local_bytes <= compiled.resources.spill_bytes <= 16
    assert compiled.needs.tile_bytes == mma_matmul.CONFIGS[config].shared_bytes


def stored(values, transposed):
    """A view of `values` in the middle of NaNs, stored by rows or by columns, and the whole array."""
    values = values.transpose(0, 2, 1) if transposed else values
    batch, rows, columns = values.shape
    padded = np.full((batch, rows + 1, columns // 8 * 8 + 8), np.nan, values.dtype)
    padded[:, :rows, :columns] = values
    whole = cuda.to_device(padded)
    view = nat.ArrayView.of(whole).with_layout(values.shape, padded.strides)
    return view.transpose(0, 2, 1) if transposed else view, whole


@pytest.mark.gpu(target="sm_80")
@pytest.mark.parametrize(
    ("dtype", "out_dtype", "transposed", "config"),
    [
        ("bfloat16", "bfloat16", (False, True, False), 0),
        ("float16", "float32", (True, False, False), 0),
        ("float16", "float16", (False, False, True), 1),
        ("bfloat16", "float32", (True, True, False), 2),
        ("float16", "float16", (False, True, False), None),
    ],
)
def test_ragged_batches_in_every_layout(dtype, out_dtype, transposed, config, monkeypatch):
    pytest.importorskip("ml_dtypes")
    monkeypatch.setenv("NUMBA_CUDA_FORCE_CC", "8.0")
    config = None if config is None else mma_matmul.CONFIGS[config]
    if config and config.shared_bytes > nat.current_device().max_shared_bytes:
        pytest.skip("this GPU has too little shared memory")
    random = np.random.default_rng(0)
    for batch, m, n, k in [(2, 1203, 517, 333), (1, 1, 1, 1), (3, 128, 256, 64), (1, 5, 1, 200), (1, 1, 9, 7)]:
        a, b = (random.standard_normal(shape).astype(dtype) for shape in ((batch, m, k), (batch, k, n)))
        views, wholes = zip(*map(stored, (a, b, np.full((batch, m, n), np.nan, out_dtype)), transposed), strict=True)
        mma_matmul.launch(*views, config=config)
        out = wholes[2].copy_to_host().astype(np.float64)
        out = out.transpose(0, 2, 1) if transposed[2] else out
        np.testing.assert_allclose(out[:, :m, :n], a.astype(np.float64) @ b.astype(np.float64), rtol=2**-8, atol=1e-3)
        assert np.isfinite(out).sum() == batch * m * n
