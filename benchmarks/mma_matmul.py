"""`kernels.matmul` built for sm_80, so with `mma.sync`, beside cuBLAS with all that the GPU has."""

import os
from collections.abc import Iterator
from unittest import mock

import timing
import torch

import numba_archtarget as nat

SIZE = 4096


def rows() -> Iterator[timing.Row]:
    sets = timing.rotation(lambda: [torch.randn(SIZE, SIZE, device="cuda", dtype=torch.bfloat16) for _ in range(3)])
    contenders = {
        "ours": lambda a, b, out: nat.kernels.matmul(a, b.T, out),
        "cuBLAS": lambda a, b, out: torch.matmul(a, b.T, out=out),
    }
    with mock.patch.dict(os.environ, NUMBA_CUDA_FORCE_CC="8.0"):
        a, b, out = sets[0]
        timing.check(contenders["ours"](a, b, out.fill_(torch.nan)), a.double() @ b.double().T, 3e-3)
        seconds = timing.seconds(contenders, sets)
    ours, theirs = (2 * SIZE**3 / seconds[name] / 1e12 for name in contenders)
    yield timing.Row("matmul, bf16, for sm_80", f"{SIZE} x {SIZE} x {SIZE}", "cuBLAS", ours, theirs, "TFLOP/s")


if __name__ == "__main__":
    timing.show(rows())
