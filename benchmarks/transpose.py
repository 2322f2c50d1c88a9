"""`kernels.transpose` beside the faster of two copies of the same bytes: `python benchmarks/transpose.py`."""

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


def memcpy(source, target):
    target.view(-1).copy_(source.view(-1))


def elementwise(source, target):
    """In a graph, a kernel that moves the same bytes is often faster than a memcpy."""
    torch.bitwise_not(source.view(-1).view(torch.int32), out=target.view(-1).view(torch.int32))


def measure(shape, dtype):
    def make():
        source = (torch.rand(shape, device="cuda") * 255).to(dtype)
        return source, source.new_zeros(source.mT.shape)

    sets = timing.rotation(make)
    source, target = sets[0]
    if not torch.equal(kernels.transpose(source, target), source.mT):
        raise SystemExit(f"The transpose of {shape} is wrong.")
    contenders = {"ours": kernels.transpose, "memcpy": memcpy, "elementwise copy": elementwise}
    times, work = timing.seconds(contenders, sets), 2 * source.nbytes / 1e12
    name = f"{' x '.join(map(str, shape))}, {str(dtype).removeprefix('torch.')}"
    ours, peer = times.pop("ours"), min(times, key=times.get)
    return timing.Row("transpose", name, peer, work / ours, work / times[peer], "TB/s")


def rows():
    return itertools.starmap(measure, CASES)


if __name__ == "__main__":
    timing.show(rows())
