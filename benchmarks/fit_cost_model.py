"""Fits the cost model of Hopper's GEMM to timings, with no GPU: `python benchmarks/fit_cost_model.py [FILE ...]`.

It prints the costs that fit the first file best, to put into `kernels/cost_model.py`. For each file it then prints how
the model's choices compare with cuBLAS and with the fastest tiling. `time_tilings.py` writes such files.
"""

import collections
import csv
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np

from numba_archtarget.kernels import candidates, cost_model, prebuild, wgmma_plan
from numba_archtarget.kernels.capacity import Capacity
from numba_archtarget.kernels.cost_model import COSTS, Costs
from numba_archtarget.kernels.gemm_layout import canonicalize

FILES = [Path(__file__).with_name("tilings") / name for name in ("h100.csv", "h200.csv")]
SIZES = ("batch", "m", "n", "k")
CYCLES_IN_A_MICROSECOND = 1700


def problem_of(sizes, layout):
    arrays = prebuild.Recording().arrays(sizes, "bfloat16", layout, None, is_padded=False)
    return wgmma_plan.problem_of(canonicalize(*arrays, keep_rows=False), promote=False)


class Timings(NamedTuple):
    """Those of one layout, in microseconds. `times` has a row for each shape, with NaN where nothing was timed."""

    problems: list
    capacity: Capacity
    tilings: dict
    times: np.ndarray
    cublas: np.ndarray

    def estimates(self, costs):
        table = cost_model.tabulate([*self.tilings.values()], self.problems[0].kind, self.capacity, costs)
        return np.array([cost_model.cycles(table, each, costs)[0] for each in self.problems]) / CYCLES_IN_A_MICROSECOND

    def errors(self, costs):
        """Logarithms, weighted towards the fast tilings. An error that all tilings of a shape share counts less."""
        errors = np.log(self.estimates(costs) / self.times)
        weights = np.where(np.isfinite(errors), np.nanmin(self.times, axis=1, keepdims=True) / self.times, 0) ** 3
        errors = np.where(weights > 0, errors, 0)
        shared = np.average(errors, 1, weights, keepdims=True)
        return ((errors - 0.7 * shared) * np.sqrt(weights)).ravel()

    def chosen(self, costs):
        """The time of the tiling that has the lowest estimate among those that were timed."""
        choices = np.where(np.isnan(self.times), np.inf, self.estimates(costs)).argmin(axis=1)
        return self.times[np.arange(len(choices)), choices]


def read(path):
    by_layout = collections.defaultdict(list)
    with Path(path).open(newline="", encoding="utf-8") as file:
        reader = csv.DictReader(file)
        for row in reader:
            by_layout[row["layout"]].append(row)
    names = reader.fieldnames[reader.fieldnames.index("cuBLAS") + 1 :]
    for layout, rows in by_layout.items():
        problems = [problem_of([int(row[size]) for size in SIZES], layout) for row in rows]
        capacity = Capacity(tuple(map(int, rows[0]["clusters"].split())))
        tilings = candidates.suited(names, problems[0].kind, capacity.shared_bytes)
        times = np.array([[float(row[name] or "nan") for name in ["cuBLAS", *tilings]] for row in rows])
        yield Timings(problems, capacity, tilings, times[:, 1:], times[:, 0])


def fit(groups, start=COSTS, rounds=25, damping=0.3):
    """Damped Gauss-Newton on the logarithms of the costs, in which large errors weigh less."""

    def errors(logarithms):
        return np.concatenate([each.errors(Costs(*np.exp(logarithms))) for each in groups])

    logarithms = np.log(start)
    for _ in range(rounds):
        now = errors(logarithms)
        slopes = np.array([errors(logarithms + 1e-4 * unit) - now for unit in np.eye(len(COSTS))]) / 1e-4
        weighted = slopes / np.hypot(1, now / 0.05)
        logarithms -= np.linalg.solve(weighted @ slopes.T + damping * np.eye(len(COSTS)), weighted @ now).clip(
            -0.3, 0.3
        )
    return Costs(*(float(f"{cost:.3g}") for cost in np.exp(logarithms)))


def summary(groups, costs):
    chosen = np.concatenate([each.chosen(costs) for each in groups])
    peers = {
        "cuBLAS": np.concatenate([each.cublas for each in groups]),
        "the fastest tiling": np.concatenate([np.nanmin(each.times, axis=1) for each in groups]),
    }
    ratios = {name: times / chosen for name, times in peers.items()}
    return ", ".join(f"{np.exp(np.log(x).mean()):.3f} of {name} (lowest {x.min():.2f})" for name, x in ratios.items())


def main(paths):
    timings = {Path(path).name: list(read(path)) for path in paths}
    fitted = fit(next(iter(timings.values())))
    print(fitted)
    for name, groups in timings.items():
        print(f"{name}, current costs: {summary(groups, COSTS)}\n{name}, fitted costs: {summary(groups, fitted)}")


if __name__ == "__main__":
    main(sys.argv[1:] or FILES)
