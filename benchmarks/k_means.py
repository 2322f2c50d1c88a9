"""The k-means example's search for the nearest centres beside PyTorch in float32: `python benchmarks/k_means.py`."""

import timing
import torch

from examples import example
from numba_archtarget.kernels import halves_plan, matmul

POINTS, CENTRES, CHECKED = 2**20, 1024, 2**16


def by_addmm(points, centres):
    return torch.addmm(centres.square().sum(1), points, centres.T, alpha=-2).argmin(1)


def by_mm(points, centres):
    return (centres.square().sum(1) - 2 * (points @ centres.T)).argmin(1)


PEERS = {
    "addmm and argmin": by_addmm,
    "addmm and argmin, in chunks": lambda points, centres: torch.cat(
        [by_addmm(x, centres) for x in points.split(8192)]
    ),
    "cdist and argmin": lambda points, centres: torch.cdist(points, centres).argmin(1),
    "torch.compile": torch.compile(by_mm, dynamic=False),
}


def ours(points, centres):
    return example("k_means")["nearest"](points, centres.T, centres.square().sum(1) / 2)


def rows(dimensions=(32, 64, 128, 256, 768)):
    for size in dimensions:
        points, centres = (torch.randn(count, size, device="cuda") for count in (POINTS, CENTRES))
        contenders, label = {"ours": ours} | PEERS, f"{size} dimensions"
        exact = torch.cdist(points[:CHECKED].double(), centres.double())
        for contender in contenders.values():
            chosen = exact.gather(1, contender(points, centres)[:CHECKED, None])[:, 0]
            timing.check(chosen, exact.amin(1), 1e-8)
        times = timing.seconds(contenders, [(points, centres)], calls=1, rounds=5)
        peer = min(PEERS, key=times.get)
        yield timing.Row(
            "nearest centres", label, peer, *(1e-6 * POINTS / times[x] for x in ("ours", peer)), "Mpoints/s"
        )
        yield error_row(points[:CHECKED], centres, label)
        torch.cuda.empty_cache()


def error_row(points, centres, label):
    """The worst error of the products that the search compares, relative to |a| @ |b|."""
    exact, scale = points.double() @ centres.double().T, points.double().abs() @ centres.double().abs().T
    products = matmul(points, centres.T, precision="float16x3", config=halves_plan.CONFIGS[1]), points @ centres.T
    errors = (float(((c - exact).abs() / scale).max()) * 2**24 for c in products)
    return timing.Row("worst error of float16x3", label, "cuBLAS", *errors, "x 2⁻²⁴")


if __name__ == "__main__":
    timing.show(rows())
