"""`kernels.grouped_matmul` beside the faster of PyTorch's and a cuBLAS loop: `python benchmarks/grouped_matmul.py`."""

import itertools

import numpy as np
import timing
import torch

from numba_archtarget import kernels

# Groups, rows in all, N and K: layers of mixtures of experts, from a few large experts to many small ones.
CASES = [
    (8, 8192, 14336, 4096),
    (8, 16384, 4096, 4096),
    (32, 16384, 4096, 7168),
    (64, 32768, 2816, 2048),
    (128, 32768, 2048, 768),
    (64, 1024, 4096, 2048),
]


def ragged(groups, m):
    """Where the groups end, when each row goes to an expert and some experts are more popular than others."""
    random = np.random.default_rng(groups)
    return random.multinomial(m, random.dirichlet([4] * groups)).cumsum().tolist()


def measure(groups, m, n, k):
    ends = ragged(groups, m)
    parts = list(map(slice, [0, *ends], ends))
    offsets = torch.tensor(ends, dtype=torch.int32, device="cuda")

    def make():
        a, weights, out = (
            torch.randn(s, dtype=torch.bfloat16, device="cuda") for s in [(m, k), (groups, n, k), (m, n)]
        )
        return a, weights.mT, out

    def loop(a, b, out):
        """It is given the sizes on the host, which the others are not."""
        for part, matrix in zip(parts, b, strict=True):
            torch.mm(a[part], matrix, out=out[part])

    sets = timing.rotation(make)
    a, b, out = sets[0]
    exact = torch.cat([a[part].double() @ matrix.double() for part, matrix in zip(parts, b, strict=True)])
    timing.check(kernels.grouped_matmul(a, b, offsets, out.fill_(torch.nan)), exact, 3e-3)
    contenders = {
        "ours": lambda a, b, out: kernels.grouped_matmul(a, b, offsets, out),
        "torch._grouped_mm": lambda a, b, out: torch._grouped_mm(a, b, offsets),
        "cuBLAS loop": loop,
    }
    times, work = timing.seconds(contenders, sets), 2 * m * n * k / 1e12
    ours, peer = times.pop("ours"), min(times, key=times.get)
    name = f"{groups} groups, {m} x {n} x {k}"
    return timing.Row("grouped_matmul", name, peer, work / ours, work / times[peer], "TFLOP/s")


def rows():
    return itertools.starmap(measure, CASES)


if __name__ == "__main__":
    timing.show(rows())
