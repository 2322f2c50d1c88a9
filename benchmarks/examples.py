"""The memory-bound examples beside plain Numba kernels or a copy: `python benchmarks/examples.py`."""

import functools
import itertools
import runpy
from pathlib import Path

import timing
import torch
import transpose
from numba import cuda, float32

import numba_archtarget as nat

GRIDS = [(512, 512, 512), (300, 700, 1000)]
PLAIN_BLOCKS = [(32, 4, 2), (32, 8, 1), (64, 4, 1), (128, 2, 2), (128, 1, 1), (256, 1, 1)]
ROW_LENGTHS = [4096, 8192, 16384, 32768, 50_000, 65536, 131_072, 262_144]
MATRIX_BYTES = 1 << 29


@functools.cache
def example(name):
    return runpy.run_path(str(next(Path(__file__).parent.parent.glob(f"examples/*_{name}.py"))))


@nat.jit
def plain_stencil(u, out):
    """The same result as the example's, with zeros outside."""
    x, y, z = cuda.grid(3)
    depth, height, width = u.shape
    if 0 < z < depth - 1 and 0 < y < height - 1 and 0 < x < width - 1:
        around = u[z - 1, y, x] + u[z + 1, y, x] + u[z, y - 1, x] + u[z, y + 1, x] + u[z, y, x - 1] + u[z, y, x + 1]
    elif z < depth and y < height and x < width:
        around = float32(0)
        for k, j, i in ((z - 1, y, x), (z + 1, y, x), (z, y - 1, x), (z, y + 1, x), (z, y, x - 1), (z, y, x + 1)):
            if 0 <= k < depth and 0 <= j < height and 0 <= i < width:
                around += u[k, j, i]
    else:
        return
    out[z, y, x] = float32(0.4) * u[z, y, x] + float32(0.1) * around


@nat.jit
def inner_stencil(u, out):
    """It leaves out the boundary, which makes it as fast as a plain kernel gets."""
    x, y, z = cuda.grid(3)
    if 0 < z < u.shape[0] - 1 and 0 < y < u.shape[1] - 1 and 0 < x < u.shape[2] - 1:
        around = u[z - 1, y, x] + u[z + 1, y, x] + u[z, y - 1, x] + u[z, y + 1, x] + u[z, y, x - 1] + u[z, y, x + 1]
        out[z, y, x] = float32(0.4) * u[z, y, x] + float32(0.1) * around


def stencil_rows(shape):
    def launch(kernel, block, u, out):
        kernel[tuple(-(-n // each) for n, each in zip(shape[::-1], block, strict=True)), block](u, out)

    sets = timing.rotation(lambda: [torch.rand(shape, device="cuda") for _ in range(2)])
    u, out = sets[0]
    padded = torch.nn.functional.pad(u.double(), [1] * 6)
    exact = 0.4 * u + 0.1 * sum(padded.roll(by, axis) for axis in range(3) for by in (-1, 1))[1:-1, 1:-1, 1:-1]
    for work, kernel, edge in [("stencil", plain_stencil, 0), ("stencil, beside no boundary", inner_stencil, 1)]:
        contenders = {
            f"plain kernel in blocks of {each}": functools.partial(launch, kernel, each) for each in PLAIN_BLOCKS
        }
        contenders["ours"], checked = example("stencil")["step"], (slice(edge, -edge or None),) * 3
        for contender in contenders.values():
            contender(u, out.fill_(torch.nan))
            timing.check(out[checked], exact[checked], 1e-6)
        yield row(work, " x ".join(map(str, shape)), timing.seconds(contenders, sets), 2 * u.nbytes)


@nat.jit
def plain_histogram(values, histogram):
    for i in range(cuda.grid(1), len(values), cuda.gridsize(1)):
        if float32(0) <= values[i] < float32(1):
            cuda.atomic.add(histogram, int(values[i] * float32(len(histogram))), 1)


def histogram_row(spread, size=1 << 27):
    bins = example("histogram")["BINS"]
    contenders = {
        "ours": lambda values, counts: example("histogram")["add_to"](counts, values),
        "plain kernel": plain_histogram[4096, 256],
    }
    sets = timing.rotation(
        lambda: [
            torch.normal(0.5, spread, (size,), device="cuda"),
            torch.zeros(bins, dtype=torch.uint32, device="cuda"),
        ]
    )
    values, counts = sets[0]
    exact = torch.bincount((values[(values >= 0) & (values < 1)] * bins).long(), minlength=bins)
    for contender in contenders.values():
        contender(values, counts.zero_())
        timing.check(counts, exact.double(), 0)
    return row("histogram", f"{bins} bins, deviation {spread}", timing.seconds(contenders, sets, 4), values.nbytes)


def rowwise_row(name, dtype, columns):
    shape = MATRIX_BYTES // dtype.itemsize // columns, columns
    sets = timing.rotation(lambda: [torch.randn(shape, dtype=dtype, device="cuda") for _ in range(2)])
    weight, (x, out) = torch.randn(columns, dtype=dtype, device="cuda"), sets[0]
    if name == "softmax":
        ours, exact = example(name)[name], x[-64:].double().softmax(1)
    else:
        ours = lambda x, out: example(name)[name](x, weight, out)  # noqa: E731
        exact = torch.nn.functional.rms_norm(x[-64:].double(), [columns], weight.double(), example(name)["EPSILON"])
    ours(x, out.fill_(torch.nan))
    timing.check(out[-64:] + 0 * out.sum(dtype=torch.float32), exact, 1e-6 if dtype == torch.float32 else 3e-3)
    contenders = {"ours": ours, "memcpy": transpose.memcpy, "elementwise copy": transpose.elementwise}
    work = f"{name}, {str(dtype).removeprefix('torch.')}"
    return row(work, f"{shape[0]} x {columns}", timing.seconds(contenders, sets, 8), 2 * x.nbytes)


def row(work, shape, times, nbytes):
    ours, peer = times.pop("ours"), min(times, key=times.get)
    return timing.Row(work, shape, peer, nbytes / ours / 1e12, nbytes / times[peer] / 1e12, "TB/s")


def rows():
    for shape in GRIDS:
        yield from stencil_rows(shape)
    yield from map(histogram_row, (0.2, 0.01))
    cases = itertools.product(("softmax", "rms_norm"), (torch.float32, torch.bfloat16), ROW_LENGTHS)
    yield from itertools.starmap(rowwise_row, cases)


if __name__ == "__main__":
    timing.show(rows())
