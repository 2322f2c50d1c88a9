"""Every kernel and the launch beside their peers, as two tables and a plot: `python benchmarks/report.py [PLOT.png]`.

It needs a Hopper GPU, PyTorch, Triton, CuPy and Matplotlib.
"""

import itertools
import statistics
import sys

import attention
import grouped_matmul
import launch
import matmul
import matplotlib.pyplot as plt
import mma_matmul
import timing
import transpose

import examples
import numba_archtarget as nat


def by_work(rows):
    groups = {}
    for row in rows:
        groups.setdefault(row.work, []).append(row)
    return groups


def summarise(groups):
    print("\n| work | peer | ratio | range |\n| --- | --- | --- | --- |")
    for work, rows in groups.items():
        ratios = [row.ratio for row in rows]
        peers = " or ".join(dict.fromkeys("Triton" if "Triton" in row.peer else row.peer for row in rows))
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}" if len(rows) > 1 else ""
        print(f"| {work} | {peers} | {statistics.geometric_mean(ratios):.2f} | {spread} |")


def draw(groups, gpu, path):
    figure, axes = plt.subplots(figsize=(8, 7), layout="constrained")
    for line, rows in enumerate(groups.values()):
        speeds = [1 / row.ratio if row.is_time else row.ratio for row in rows]
        mean = statistics.geometric_mean(speeds)
        axes.barh(line, mean, 0.65, color="#9ecae1")
        axes.plot(speeds, [line] * len(speeds), ".", color="#08519c", markersize=4)
        axes.annotate(f"{mean:.2f}", (0.02, line), va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(groups)), list(groups))
    axes.set(title=gpu, xlabel="speed over the peer's: geometric mean, and each shape", ylim=(len(groups) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main(path="performance.png"):
    benchmarks = matmul, grouped_matmul, attention, transpose, mma_matmul, examples, launch
    groups = by_work(timing.show(itertools.chain.from_iterable(each.rows() for each in benchmarks)))
    summarise(groups)
    draw(groups, nat.current_device().name, path)


if __name__ == "__main__":
    main(*sys.argv[1:])
