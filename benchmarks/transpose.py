"""`kernels.transpose` beside a plain copy of the same bytes: `python benchmarks/transpose.py`."""

import itertools

import timing
import torch

from numba_archtarget import kernels

CASES = [
    ((16384, 16384), torch.float32),
    ((16384, 16384), torch.bfloat16),
    ((16384, 16384), torch.uint8),
    ((8192, 8192), torch.float64),
    ((10000, 7000), torch.float32),
    ((32, 2048, 1024), torch.bfloat16),
]


def measure(shape, dtype):
    def make():
        source = (torch.rand(shape, device="cuda") * 255).to(dtype)
        return source, source.new_zeros(source.mT.shape)

    sets = timing.rotation(make)
    source, target = sets[0]
    if not torch.equal(kernels.transpose(source, target), source.mT):
        raise SystemExit(f"The transpose of {shape} is wrong.")
    contenders = {"ours": kernels.transpose, "copy": lambda source, target: target.view(shape).copy_(source)}
    times, work = timing.seconds(contenders, sets), 2 * source.nbytes / 1e12
    name = f"{' x '.join(map(str, shape))}, {str(dtype).removeprefix('torch.')}"
    return timing.Row("transpose", name, "copy", work / times["ours"], work / times["copy"], "TB/s")


def rows():
    return itertools.starmap(measure, CASES)


if __name__ == "__main__":
    timing.show(rows())
