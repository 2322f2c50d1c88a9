"""Compiling launches side by side, and timing them on the GPU without changing the arrays that they write."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from ..errors import Error, LaunchError
from ..parallel import run_all
from ..runtime import arguments, device, driver, streams
from ..runtime.arrays import ArrayView, library_of
from ..runtime.launch import Launch
from ..runtime.tensor_map import TensorMap, TensorMapArray

# Filling this many times the size of L2 empties it, and keeps the GPU busy while the host queues the launch.
_FLUSH_FACTOR = 4


class Trial(NamedTuple):
    """One launch to be timed."""

    launch: Launch
    arguments: tuple[Any, ...]

    @property
    def kernel(self) -> tuple[Any, tuple]:
        """The dispatcher and the argument types: trials that agree in these share their code."""
        dispatcher = self.launch.dispatcher
        return dispatcher, tuple(map(dispatcher.typeof_pyval, dispatcher._typed(self.arguments)))

    def prepare(self) -> int:
        """Compile it, and return the stream that it runs on."""
        return self.launch._resolve(self.arguments)[2]


def measure(trials: Sequence[Trial], given: Iterable[Any], rounds: int, restore: bool) -> list[float | str]:
    """The median seconds of each trial, or why it does not compile or launch. `given` may hold more of their arrays."""
    if any(arguments.is_on_host(trial.arguments) for trial in trials):
        raise LaunchError("A host array is copied at every launch, so it cannot be tuned for. Move it to the GPU.")
    refusals = _compile(trials)
    running = {index: trial for index, trial in enumerate(trials) if index not in refusals}
    on_stream = {index: trial.prepare() for index, trial in running.items()}
    if any(map(streams.is_capturing, on_stream.values())):
        raise LaunchError("Candidates cannot be timed while a CUDA graph is captured. Call the function once before.")
    times: dict[int, list[float]] = {index: [] for index in running}
    every_argument = (*given, *(trial.arguments for trial in trials))
    with contextlib.ExitStack() as resources:
        driver.call(cu.cuCtxSynchronize)
        put_back = resources.enter_context(_snapshot(set(_spans(every_argument)) if restore else set()))
        time = resources.enter_context(_stopwatch())
        for _ in range(1 + rounds):
            for index in [index for index in running if index not in refusals]:
                outcome = time(running[index], on_stream[index])
                put_back()
                if isinstance(outcome, str):
                    refusals[index] = outcome
                else:
                    times[index].append(outcome)
    # The first round also loads each kernel.
    return [
        refusals[index] if index in refusals else statistics.median(times[index][1:]) for index in range(len(trials))
    ]


def _compile(trials: Sequence[Trial]) -> dict[int, str]:
    """Why each of those trials that do not compile does not."""
    driver.current_context()
    context = driver.call(cu.cuCtxGetCurrent)

    def compile_one(trial: Trial) -> str | None:
        driver.call(cu.cuCtxSetCurrent, context)  # its device chooses the target
        try:
            trial.prepare()
        except Error as refusal:
            return str(refusal)
        return None

    distinct = {trial.kernel: functools.partial(compile_one, trial) for trial in trials}
    outcomes = dict(zip(distinct, run_all(list(distinct.values()), workers=None, title=None), strict=True))
    return {index: refusal for index, trial in enumerate(trials) if (refusal := outcomes[trial.kernel])}


@contextlib.contextmanager
def _stopwatch() -> Iterator[Callable[[Trial, int], float | str]]:
    flush_bytes = _FLUSH_FACTOR * device.current_device().l2_bytes
    with contextlib.ExitStack() as resources:
        flush = resources.enter_context(_memory(flush_bytes))
        start, end = (driver.call(cu.cuEventCreate, 0) for _ in range(2))
        for event in (start, end):
            resources.callback(cu.cuEventDestroy, event)

        def time(trial: Trial, stream: int) -> float | str:
            try:
                launch = trial.launch.bind(*trial.arguments)
            except LaunchError as refusal:  # such as too much shared memory; a fault comes later, and ends the tuning
                return str(refusal)
            driver.call(cu.cuMemsetD8Async, flush, 0, flush_bytes, stream)
            driver.call(cu.cuEventRecord, start, stream)
            launch()
            driver.call(cu.cuEventRecord, end, stream)
            driver.call(cu.cuEventSynchronize, end)
            return driver.call(cu.cuEventElapsedTime, start, end) / 1000

        yield time


@contextlib.contextmanager
def _snapshot(spans: set[tuple[int, int]]) -> Iterator[Callable[[], None]]:
    """Copy these ranges of memory, and give a function that puts them back. So does leaving, however it happens."""
    with contextlib.ExitStack() as resources:
        copies = [(address, resources.enter_context(_memory(size)), size) for address, size in spans]

        def copy(moves: Iterable[tuple[Any, Any, int]]) -> None:
            driver.call(cu.cuCtxSynchronize)
            for move in moves:
                driver.call(cu.cuMemcpy, *move)
            driver.call(cu.cuCtxSynchronize)

        copy((saved, address, size) for address, saved, size in copies)
        resources.callback(copy, copies)
        yield functools.partial(copy, copies)


@contextlib.contextmanager
def _memory(size: int) -> Iterator[Any]:
    status, pointer = cu.cuMemAlloc(size)
    if status:
        raise LaunchError(
            f"Tuning needs {size:,} more bytes on the GPU: {driver.explain(status)}. "
            "If the kernel can be run again on its own output, restore=False saves the copies of its arrays."
        )
    try:
        yield pointer
    finally:
        cu.cuMemFree(pointer)


def _spans(values: Iterable[Any]) -> Iterator[tuple[int, int]]:
    """The address and size of the device memory that a kernel could write through each value."""
    for value in values:
        if isinstance(value, tuple | list):
            yield from _spans(value)
        elif isinstance(value, TensorMapArray):
            yield from _spans([value.memory])
        elif isinstance(value, TensorMap):
            geometry = value._encoder.geometry
            yield from _spans([ArrayView(value.address, geometry.shape, geometry.strides, geometry.element)])
        elif library_of(value) or hasattr(value, "__cuda_array_interface__"):
            view = ArrayView.of(value)
            if not (view.on_host or view.readonly or 0 in view.shape):
                reaches = [(length - 1) * stride for length, stride in zip(view.shape, view.strides, strict=True)]
                yield view.address + sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + view.itemsize
