"""The product of a matrix and a vector of float32, float64 or complex numbers, which sums in float64.

Memory sets its pace, so it needs neither the tensor cores nor TMA, and reads rows of any pitch in place.
"""

from typing import Any, NamedTuple

from numba import cuda, float64, int32, int64

import numba_archtarget as nat
from numba_archtarget import static_range
from numba_archtarget.device import epilogue, fragments, griddepcontrol, memory, registers, schedules
from numba_archtarget.device.loops import dynamic_range


class Config(NamedTuple):
    """A block has `rows` of the matrix. Its threads cover a `span` of K at once, and `unrolled` spans in a step."""

    threads: int
    rows: int
    span: int
    unrolled: int
    k_major: bool  # the matrix is stored by rows
    width: int = 1  # of a load from one that is stored by columns, in elements. It divides the matrix's rows.

    @property
    def depth(self) -> int:
        """The K of one step."""
        return self.span * self.unrolled


@nat.jit(device=True, forceinline=True)
def widened(number: Any, counts: bool) -> float:
    return float64(number) if counts else 0.0


@nat.jit(device=True, forceinline=True)
def add_up(sums: Any, config: nat.Constant) -> Any:
    """Returns the column of the block's results, from each thread's `sums`."""
    threads, rows, span, _, k_major, width = config
    layout = fragments.striped_layout(threads, width, span if k_major else threads // span)
    by_thread = fragments.from_registers(sums, (rows, span) if k_major else (span, rows), float64, layout=layout)
    return (by_thread if k_major else by_thread.T).sum(axis=1, keepdims=True)


def gemv(
    matrix: Any,
    vector: Any,
    out: Any,
    steps: int,
    parts: int,
    alpha: Any,
    a_scale: Any,
    b_scale: Any,
    extras: tuple[Any, ...],
    function: nat.Constant,
    swapped: nat.Constant,
    reals: nat.Constant,
    config: nat.Constant,
) -> None:
    """The arrays are (batch, ., .), and their last axes count reals. `vector` has one row and `out` one column.

    Each of the `parts` of K takes `steps`, and gives a result of its own, next to the other parts of its batch.
    """
    threads, rows, span, _, k_major, width = config
    index, top, _ = schedules.Banded(out.shape[1], 1, (rows, 1), out.shape[0], band=1).origin
    batch, part = divmod(index, parts)
    across, length, thread = threads // span, vector.shape[2] // reals, int32(cuda.threadIdx.x)
    below, k = divmod(thread, span) if k_major else (thread % across * width, thread // across)
    start, stop = int64(part) * steps * config.depth, min(int64(part + 1) * steps * config.depth, length)
    sums, last_row = registers.array((reals, rows // across), float64), int32(out.shape[1]) - width
    sums.fill(0)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    for is_ragged in static_range(2):  # only the last step checks K
        for _ in dynamic_range(int32(start < stop) if is_ragged else (stop - start) // config.depth):
            for first in static_range(0, config.depth, span):
                wanted = start + k + first
                at = min(wanted, length - 1) if is_ragged else wanted  # with no branch, a step's loads start together
                counts, y = at == wanted, memory.load(vector, (batch, 0, reals * at), reals)
                y_real, y_imaginary = widened(y[0], counts), widened(y[-1], counts)
                for i in static_range(0, rows // across, width):
                    row = min(top + below + i * across, last_row)
                    cell = (batch, row, reals * at) if k_major else (batch, at, reals * row)
                    x = memory.load(matrix, cell, reals * width)
                    for j in static_range(width):
                        x_real = widened(x[reals * j], counts)
                        sums[0, i + j] += x_real * y_real
                        if reals == 2:
                            x_imaginary = widened(x[2 * j + 1], counts)
                            sums[0, i + j] -= x_imaginary * y_imaginary
                            sums[1, i + j] += x_real * y_imaginary
                            sums[1, i + j] += x_imaginary * y_real
            start += config.depth

    total = add_up(sums[0], config)
    if reals == 2:
        total.store(out[index], (top, 0))
        add_up(sums[1], config).store(out[index], (top, 1))
    else:  # an epilogue gets float32 of float32 operands, whichever kernel multiplies them
        finish = epilogue.prepare(function, extras, alpha, a_scale, b_scale, out.shape[1:], swapped)
        finish.apply(total if function is None else total.astype(matrix.dtype), (top, 0)).store(out[index], (top, 0))
