"""Turns a float64 operand into 16 matrices of bytes, for `residue_matmul.py`, and their products back into float64.

This is the second Ozaki scheme. Each row is scaled by a power of two and rounded to integers, whose product is then
exact. It is computed modulo 16 numbers that share no factor, and the Chinese remainder theorem gives it back.

An operand is (batch, rows, K) with any strides. A block takes `ROWS` rows and one of at most `CHUNKS` spans of K.
"""

import math
from typing import Any

import numpy as np
from numba import cuda, float64, int32, int64, uint8, uint32

import numba_archtarget as nat
from numba_archtarget import static_range
from numba_archtarget.device import epilogue, fragments, griddepcontrol, schedules
from numba_archtarget.device.loops import dynamic_range

MODULI = (256, 255, 253, 251, 247, 241, 239, 233, 229, 227, 223, 217, 211, 199, 197, 193)
THREADS, ROWS, SLAB, CHUNKS = 256, 64, 64, 32  # a span is a multiple of SLAB
TILE, FLAGGED = (8, 256), 128  # of `combine`, and the side of the tiles that have a flag
NORM_BITS = 62  # a scaled row's length is below 2**62, so no product reaches half the product of the moduli
FULL = 0.75  # of its row's root mean square, from which an element leaves no gap
_RANGE = 2.0**-800, 2.0**800  # of a row's sum of squares

_PRODUCT, _LIMB = math.prod(MODULI), 2**42


def _limbs(number: int) -> tuple[float, ...]:
    """Three digits of either sign, the highest first. Their sums below are exact in float64."""
    low = (number + _LIMB // 2) % _LIMB - _LIMB // 2
    middle = ((number - low) // _LIMB + _LIMB // 2) % _LIMB - _LIMB // 2
    return float((number - low - middle * _LIMB) // _LIMB**2), float(middle), float(low)


def _weights(modulus: int, first: int) -> int:
    """What four bytes of an integer count modulo `modulus`, packed."""
    return sum(pow(256, first + byte, modulus) << 8 * byte for byte in range(4))


# A number that is 1 modulo one of the moduli and 0 modulo the others, for each of them.
UNITS = tuple(
    _limbs((_PRODUCT // p * pow(_PRODUCT // p, -1, p) + _PRODUCT // 2) % _PRODUCT - _PRODUCT // 2) for p in MODULI
)
WHOLE, TURNS = _limbs(_PRODUCT), _LIMB**2 / _PRODUCT
# For each modulus: itself, the weights of an integer's low and high bytes, what cancels 2**63, and 2**32 over it.
DIVISORS = tuple((p, _weights(p, 0), _weights(p, 4), -(2**63) % p, -(-(2**32) // p)) for p in MODULI)

dot_bytes = nat.asm("dp4a.u32.u32 %0, %1, %2, %3;", "uint32(uint32, uint32, uint32)", pure=True)
high_product = nat.asm("mul.hi.u32 %0, %1, %2;", "uint32(uint32, uint32)", pure=True)


@nat.jit(device=True, forceinline=True, default_bits=32)
def residue(integer: Any, which: int) -> Any:
    modulus, low, high, offset, inverse = DIVISORS[which]
    bytes_sum = dot_bytes(uint32(integer), uint32(low), uint32(offset))
    bytes_sum = dot_bytes(uint32(integer >> 32) ^ uint32(2**31), uint32(high), bytes_sum)
    return bytes_sum - high_product(bytes_sum, uint32(inverse)) * uint32(modulus)  # exact, since the sum is below 2**20


@nat.jit(device=True, forceinline=True, default_bits=32)
def scale_of(squares: Any) -> Any:
    return math.ldexp(float64(1), NORM_BITS - (int32(math.frexp(squares)[1]) + 1) // 2)


@nat.jit(device=True, forceinline=True, default_bits=32)
def locate(source: Any, chunks: int, span: int) -> tuple[Any, ...]:
    """This block's batch, first row and chunk, and its range of K."""
    group, chunk = divmod(cuda.blockIdx.x, chunks)
    batch, group = divmod(group, int32((source.shape[1] + ROWS - 1) // ROWS))
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    return batch, group * ROWS, chunk, chunk * span, min((chunk + 1) * span, int32(source.shape[2]))


@nat.jit(threads=THREADS, default_bits=32, cache=True)
def measure(source: Any, squares: Any, gaps: Any, span: int) -> None:
    """Sums each row's squares in each chunk, and clears its gap. `squares` is (batch, rows, chunks)."""
    batch, top, chunk, start, stop = locate(source, int32(squares.shape[2]), span)
    layout = fragments.striped_layout(THREADS, 2, across=4)
    total = fragments.full((ROWS, 1), 0, float64, layout=layout)
    for left in dynamic_range(start, stop, SLAB):
        x = fragments.load(source[batch], (ROWS, SLAB), (top, left), layout=layout)
        total = total + np.where(x == 0, 0, np.maximum(x * x, 2.0**-1000)).sum(axis=1, keepdims=True)
    total.store(squares[batch], (top, chunk))
    if chunk == 0:
        fragments.full((ROWS, 1), 0, int32, layout=layout).store(gaps[batch], (top,))


@nat.jit(threads=THREADS, default_bits=32, cache=True)
def split(source: Any, squares: Any, gaps: Any, units: Any, residues: Any, span: int) -> None:
    """`gaps` and `units` are (batch, rows), and `residues` is (batch, modulus, rows, padded K).

    A row's unit is what its integers count. Its gap says how far it is from being evenly filled with large elements.
    """
    batch, top, chunk, start, stop = locate(source, int32(squares.shape[2]), span)
    layout = fragments.striped_layout(THREADS, 16, across=4)
    total = fragments.load(squares[batch], (ROWS, CHUNKS), (top, 0), layout=layout).sum(axis=1, keepdims=True)
    is_in_range = (total == 0) | ((total > _RANGE[0]) & (total < _RANGE[1]))
    scale, weight = fragments.apply(scale_of, total), np.sqrt(source.shape[2] / total) / FULL
    gap = np.zeros_like(total)
    for left in dynamic_range(start, stop, SLAB):
        x = fragments.load(source[batch], (ROWS, SLAB), (top, left), layout=layout)
        # A row of zeros, whose products are exact, gives NaN here and so has no gap.
        gap = gap + np.fmax(1 - abs(x) * weight, 0).sum(axis=1, keepdims=True)
        integers = np.rint(x * scale).astype(int64)
        for which in static_range(len(MODULI)):
            fragments.apply(residue, integers, which).astype(uint8).store(residues[batch, which], (top, left))
    # Integers, because their sum does not depend on the order of the blocks.
    gap = np.where(is_in_range, np.ceil(gap).astype(int32), 2 * (stop - start + SLAB))
    fragments.atomic_add(gaps[batch], fragments.row_indices(ROWS, top, layout=layout), gap)
    if chunk == 0:
        (1 / scale).store(units[batch], (top,))


@nat.jit(threads=THREADS, default_bits=64, cache=True)
def combine(
    residues: Any,
    out: Any,
    units: tuple[Any, Any],
    left_out: Any,
    alpha: Any,
    a_scale: Any,
    b_scale: Any,
    extras: tuple[Any, ...],
    function: nat.Constant,
    swapped: nat.Constant,
) -> None:
    """`residues` is (batch, modulus, M, padded N), `out` is (batch, M, N), and `units` are those of A and of B.T."""
    batch, top, left = schedules.Banded(out.shape[1], out.shape[2], TILE, band=1).origin
    layout = fragments.striped_layout(THREADS, 8, across=32)
    high = middle = low = fragments.full(TILE, 0, float64, layout=layout)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    if left_out[batch, top // FLAGGED, left // FLAGGED]:
        return
    for which in static_range(len(MODULI)):
        x = fragments.load(residues[batch, which], TILE, (top, left), layout=layout).astype(float64)
        high, middle, low = high + x * UNITS[which][0], middle + x * UNITS[which][1], low + x * UNITS[which][2]
    turns = np.rint(high * TURNS)
    high, middle, low = high - turns * WHOLE[0], middle - turns * WHOLE[1], low - turns * WHOLE[2]
    carry = np.rint(low * (1 / _LIMB))  # so that a product which float64 holds comes out exactly
    product = (high * _LIMB + (middle + carry)) * _LIMB + (low - carry * _LIMB)
    down = fragments.load(units[0][min(batch, len(units[0]) - 1)], (TILE[0], 1), (top,), layout=layout)
    across = fragments.load(units[1][min(batch, len(units[1]) - 1)], (1, TILE[1]), (left,), layout=layout)
    finish = epilogue.prepare(function, extras, alpha, a_scale, b_scale, out.shape[1:], swapped)
    finish.apply(product * down * across, (top, left)).store(out[batch], (top, left))
