"""How the kernels and their peers are timed: replays of CUDA graphs, taken in turns, on more buffers than L2 holds."""

import functools
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

CALLS = 16  # in one graph
ROUNDS = 9
_HOST_CYCLES = 100_000  # of the GPU, in which the host queues one timed replay


class Row(NamedTuple):
    """One line of a table. `ours` and `theirs` are rates or times in `unit`."""

    work: str
    shape: str
    peer: str
    ours: float
    theirs: float
    unit: str

    @property
    def ratio(self) -> float:
        return self.ours / self.theirs

    @property
    def is_time(self) -> bool:
        return not self.unit.endswith("/s")


def rotation(make: Callable[[], Sequence[torch.Tensor]]) -> list[Sequence[torch.Tensor]]:
    """Two or more sets of tensors from `make`, enough of them that a set has left L2 before its next turn."""
    first = make()
    l2_bytes = torch.cuda.get_device_properties().L2_cache_size
    count = min(CALLS, 2 + 2 * l2_bytes // sum(tensor.nbytes for tensor in first))
    return [first, *(make() for _ in range(count - 1))]


def gemm_operands(shape: Sequence[int], dtype: torch.dtype, layout: str = "nt") -> tuple[torch.Tensor, ...]:
    """`shape` is M, N and K, after any batch. `layout` has a "t" for each operand that is stored by columns."""
    *batch, m, n, k = shape

    def drawn(rows: int, columns: int, letter: str) -> torch.Tensor:
        stored = (*batch, columns, rows) if letter == "t" else (*batch, rows, columns)
        if dtype == torch.int8:
            matrix = torch.randint(-128, 128, stored, dtype=dtype, device="cuda")
        else:
            matrix = torch.randn(stored, dtype=dtype if dtype.itemsize > 1 else None, device="cuda").to(dtype)
        return matrix.mT if letter == "t" else matrix

    result = torch.int32 if dtype == torch.int8 else dtype if dtype.itemsize > 1 else torch.bfloat16
    return drawn(m, k, layout[0]), drawn(k, n, layout[1]), torch.empty(*batch, m, n, dtype=result, device="cuda")


def seconds(
    contenders: Mapping[str, Callable[..., object]], sets: Sequence[Sequence], calls: int = CALLS, rounds: int = ROUNDS
) -> dict[str, float]:
    """The median time of one call of each contender, which takes the members of a set as its arguments."""
    graphs = {name: _captured(function, sets, calls) for name, function in contenders.items()}
    names, spans = list(graphs), []
    torch.cuda._sleep(_HOST_CYCLES * len(names) * (rounds + 1))  # so that short replays do not wait for the host
    for turn in range(-1, rounds):  # the first round warms up
        first = turn % len(names)  # the clock follows the power drawn just before, so the order changes
        for name in names[first:] + names[:first]:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            start.record()
            graphs[name].replay()
            end.record()
            spans.append((name, start, end))
    torch.cuda.synchronize()
    timed = [(name, start.elapsed_time(end) / 1e3 / calls) for name, start, end in spans[len(names) :]]
    return {name: statistics.median(time for whose, time in timed if whose == name) for name in names}


def _captured(function: Callable[..., object], sets: Sequence[Sequence], calls: int) -> torch.cuda.CUDAGraph:
    function(*sets[0])  # compiles
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.stream(_capturing_stream()):  # `torch.cuda.graph` would empty the allocator's cache each time
        graph.capture_begin()
        for call in range(calls):
            function(*sets[call % len(sets)])
        graph.capture_end()
    return graph


@functools.cache
def _capturing_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def check(result: torch.Tensor, exact: torch.Tensor, tolerance: float) -> None:
    """Stops the benchmark unless the norm of the error is within `tolerance` of the norm of the float64 result."""
    error = float((result.double() - exact).norm() / exact.norm())
    if not error <= tolerance:
        raise SystemExit(f"The result is wrong: its relative error is {error:.2e}, over {tolerance:.0e}.")


def show(rows: Iterable[Row]) -> list[Row]:
    """Prints the rows as a Markdown table, each as soon as it is measured, and returns them."""
    print("| work | shape | ours | peer | ratio |\n| --- | --- | --- | --- | --- |")
    shown = []
    for row in rows:
        figures = f"{row.ours:.4g} {row.unit} | {row.theirs:.4g} ({row.peer})"
        print(f"| {row.work} | {row.shape} | {figures} | {row.ratio:.3f} |", flush=True)
        shown.append(row)
    return shown
