"""Splits a float32 or complex64 operand into two float16 matrices, for `halves_matmul.py`.

Each row is scaled by a power of four into float16's range. Its high half then holds the first 11 bits of each element,
and its low half the next 11 or more. A row's gap says how far it is from being evenly filled with large elements.

An operand is (batch, rows, K) with any strides, and holds the bits of its elements as uint32 or uint64. A block takes
`ROWS` rows and one of at most `CHUNKS` spans of K.
"""

import math
from typing import Any

import numpy as np
from numba import cuda, float32, int32, uint32
from numba.cuda.types import float16

import numba_archtarget as nat
from numba_archtarget import static_range
from numba_archtarget.device import formats, fragments, griddepcontrol
from numba_archtarget.device.loops import dynamic_range

THREADS, ROWS, SLAB, CHUNKS = 256, 64, 64, 32  # a span is a multiple of SLAB
HIGHEST_ROOT = 7  # scaled elements stay below 2 * 4**7
FULL = 1 / 8  # of its row's largest element, from which an element leaves no gap


@nat.jit(device=True, forceinline=True, default_bits=32)
def real_part(bits: Any, imaginary: int) -> Any:
    return formats.bitcast(uint32(bits // 2**32 if imaginary else bits), float32)


@nat.jit(device=True, forceinline=True, default_bits=32)
def magnitude(x: Any) -> Any:
    """As an integer, in which infinity and NaN are the largest."""
    return formats.bitcast(x, int32) & 0x7FFFFFFF


@nat.jit(device=True, forceinline=True, default_bits=32)
def as_float(bits: Any) -> Any:
    return formats.bitcast(bits, float32)


@nat.jit(device=True, forceinline=True, default_bits=32)
def exponent_of(x: Any) -> Any:
    return int32(math.frexp(x)[1])


@nat.jit(device=True, forceinline=True, default_bits=32)
def power_of_two(exponent: Any) -> Any:
    return as_float((exponent + 127) * 2**23)


@nat.jit(device=True, forceinline=True, default_bits=32)
def locate(source: Any, block: int, chunks: int, span: int) -> tuple[Any, ...]:
    """A block's batch, first row and chunk, and its range of K."""
    group, chunk = divmod(block, chunks)
    batch, group = divmod(group, int32((source.shape[1] + ROWS - 1) // ROWS))
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    return batch, group * ROWS, chunk, chunk * span, min((chunk + 1) * span, int32(source.shape[2]))


@nat.jit(device=True, forceinline=True, default_bits=32)
def largest(matrix: Any, top: int, start: int, stop: int) -> Any:
    """The largest magnitude of each of a block's rows, within a range of K."""
    layout = fragments.striped_layout(THREADS, 8, across=4)  # whole sectors, whichever way the operand is stored
    peak = fragments.full((ROWS, 1), 0, int32, layout=layout)
    for left in dynamic_range(start, stop, SLAB):
        bits = fragments.load(matrix, (ROWS, SLAB), (top, left), layout=layout)
        for part in static_range(matrix.dtype.bitwidth // 32):
            sizes = fragments.apply(magnitude, fragments.apply(real_part, bits, part))
            peak = np.maximum(peak, sizes.max(axis=1, keepdims=True))
    return peak


@nat.jit(threads=THREADS, default_bits=32, cache=True)
def measure(source: Any, peaks: Any, gaps: Any, span: int) -> None:
    """Finds each row's largest magnitude in each chunk, and clears its gap. `peaks` is (batch, rows, chunks)."""
    batch, top, chunk, start, stop = locate(source, cuda.blockIdx.x, int32(peaks.shape[2]), span)
    peak = largest(source[batch], top, start, stop)
    peak.store(peaks[batch], (top, chunk))
    if chunk == 0:
        for copy in range(gaps.shape[2]):
            np.zeros_like(peak).store(gaps[batch], (top, copy))


@nat.jit(threads=THREADS, default_bits=32, cache=True)
def split(source: Any, peaks: Any, gaps: Any, roots: Any, halves: Any, span: int, copies: nat.Constant) -> None:
    """`gaps` and `roots` are (batch, rows, copies), and `halves` is (batch, 2, rows, copies, reals, padded K).

    A row is divided by the square of its root. With one chunk, `measure` need not run first.

    A complex row becomes [real, imaginary]. With two `copies`, as for B.T, it becomes [real, -imaginary] and
    [imaginary, real]. The product of these real matrices is the complex product, as it lies in memory.
    """
    # Backwards, since L2 still holds what `measure` read last.
    block, chunks = cuda.gridDim.x - 1 - cuda.blockIdx.x, int32(peaks.shape[2])
    batch, top, chunk, start, stop = locate(source, block, chunks, span)
    layout = fragments.striped_layout(THREADS, 8, across=4)
    if chunks == 1:
        peak = largest(source[batch], top, start, stop)
    else:
        peak = fragments.load(peaks[batch], (ROWS, CHUNKS), (top, 0), layout=layout).max(axis=1, keepdims=True)
    peak = fragments.apply(as_float, peak)
    exponent = fragments.apply(exponent_of, peak) // 2 - HIGHEST_ROOT
    factor = fragments.apply(power_of_two, -exponent)  # no one float32 scales the smallest rows far enough
    weight, gap = 1 / (peak * factor * factor * FULL), np.zeros_like(peak)
    for left in dynamic_range(start, stop, SLAB):
        bits = fragments.load(source[batch], (ROWS, SLAB), (top, left), layout=layout)
        for part in static_range(source.dtype.bitwidth // 32):
            scaled = fragments.apply(real_part, bits, part) * factor * factor
            # A row of zeros, whose products are exact, gives NaN here and so has no gap.
            gap = gap + np.fmax(1 - abs(scaled) * weight, 0).sum(axis=1, keepdims=True)
            for copy in static_range(copies):
                signed = -scaled if copies == 2 and part > copy else scaled
                high = signed.astype(float16)
                high.store(halves[batch, 0, :, copy, part ^ copy], (top, left))
                (signed - high).store(halves[batch, 1, :, copy, part ^ copy], (top, left))
    # Integers, because their sum does not depend on the order of the blocks.
    gap = np.where(np.isfinite(peak), np.ceil(gap).astype(int32), 2 * (stop - start + SLAB))
    for copy in static_range(copies):
        if chunks == 1:
            gap.store(gaps[batch], (top, copy))
        else:
            fragments.atomic_add(gaps[batch, :, copy], fragments.row_indices(ROWS, top, layout=layout), gap)
        if chunk == 0:
            fragments.apply(power_of_two, exponent).store(roots[batch], (top, copy))
