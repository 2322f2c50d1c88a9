"""Plans a float64 GEMM by int8 products: the splits, the products, their combination, and the safe kernel after it."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import numba_archtarget as nat

from . import fallback, split_residues
from .dmma_tilings import Choice
from .gemm_layout import GemmLayout, distinct, flipped
from .operands import element_of, rounded_up
from .planning import Planning, Run, at, within
from .residue_matmul import COLUMNS, DEPTH, FLAGGED, ROWS, SHARERS, THREADS, gemm
from .split_residues import CHUNKS, FULL, MODULI, NORM_BITS, SLAB, TILE, combine, measure, split
from .tiling import ROW_BYTES

_DEPTHS = range(1, 2**16 + 1)  # with more, a sum of bytes' products could pass 2**32
_ERROR = 2.0**-51  # relative to |a| @ |b|, the most that the rounding of the operands may cost
# Estimates in cycles of an SM: a step, a tile's end, an element of an operand and of the result, and the launches.
_STEP, _TILE, _OPERAND_ELEMENT, _RESULT_ELEMENT, _LAUNCHES = 1200, 2000, 0.025, 0.018, 40_000


class Config(NamedTuple):
    """This GEMM has one tiling."""

    rows: int = ROWS
    columns: int = COLUMNS


def _least_overlap(k: int) -> int:
    """How many full terms a row and a column must share.

    An element is off by half a unit at most, so a sum is off by at most K times the rows' root mean square, which is
    at least 2**61 / sqrt(K) units. A full term is `FULL**2` of its square.
    """
    return math.ceil(k**1.5 / (2 ** (NORM_BITS - 1) * FULL**2 * _ERROR))


def _clusters(batch: int, m: int, n: int) -> int:
    return batch * len(MODULI) * -(-m // (ROWS * SHARERS)) * -(-n // COLUMNS)


def choose(layout: GemmLayout, device: Any) -> Choice | None:
    if layout.k not in _DEPTHS or layout.reduction:
        return None
    waves = math.ceil(_clusters(*layout.c.shape) * SHARERS / device.sm_count)
    splitting = _OPERAND_ELEMENT * sum(math.prod(distinct(view).shape) for view in layout[:2])
    around = splitting + _RESULT_ELEMENT * math.prod(layout.c.shape) + _LAUNCHES
    return Choice(waves * (_TILE + -(-layout.k // DEPTH) * _STEP) + around, Config(), 1)


def plan(layout: GemmLayout, planning: Planning) -> Run:
    (a, b, c), (batch, m, n), k = layout[:3], layout.c.shape, layout.k
    split_a, a_map = _plan_split(a if layout.a_k_major else flipped(a), ROWS, planning)
    split_b, b_map = _plan_split(b if layout.b_k_major else flipped(b), COLUMNS // SHARERS, planning)
    products = planning.reserve((batch, len(MODULI), m, rounded_up(n, ROW_BYTES)), element_of("uint8"), stream_of=c)
    c_map = nat.TensorMap(_planes(products), (1, 64, ROW_BYTES))
    group = ROWS * SHARERS // FLAGGED, COLUMNS // FLAGGED
    padding = -k % SLAB  # which is part of both gaps
    safe = fallback.plan(layout, planning, 1, k + 2 * padding - _least_overlap(k), group)
    clusters = min(_clusters(batch, m, n), max(1, planning.device.sm_count // SHARERS))
    multiplying = planning.launcher(gemm, clusters * SHARERS, THREADS)
    combining = planning.launcher(combine, batch * -(-m // TILE[0]) * -(-n // TILE[1]), split_residues.THREADS)
    steps, batched = np.int32(-(-k // DEPTH)), (np.int32(a.strides[0] > 0), np.int32(b.strides[0] > 0))

    def launch(workspace: nat.ArrayView, a: int, b: int, out: int, stream: Any, *finishing: Any) -> None:
        residues, gaps, units = zip(split_a(workspace, a, stream), split_b(workspace, b, stream), strict=True)
        left_out, results = safe.flag(workspace, *gaps, stream), within(workspace, products)
        maps = a_map.at(residues[0]), b_map.at(residues[1]), c_map.at(results.address)
        multiplying(stream)(*maps, left_out, steps, batched, MODULI)
        combining(stream)(results, at(c, out), units, left_out, *finishing, layout.swaps_epilogue)
        safe.run(workspace, a, b, out, stream, *finishing)

    return launch


def _planes(residues: nat.ArrayView) -> nat.ArrayView:
    return residues.with_layout((math.prod(residues.shape[:2]), *residues.shape[2:]), residues.strides[1:])


def _plan_split(
    operand: nat.ArrayView, box_rows: int, planning: Planning
) -> tuple[Callable[..., tuple[Any, ...]], nat.TensorMap]:
    """For (batch, rows, K): the launches, which give the residues' address, the gaps and the units, and their map."""
    source = distinct(operand)
    batch, rows, k = source.shape
    span = rounded_up(-(-k // CHUNKS), SLAB)
    chunks, padded = -(-k // span), rounded_up(k, SLAB)
    pitch = rounded_up(k, ROW_BYTES)
    residues = planning.reserve((batch, len(MODULI), rows, padded), element_of("uint8"), pitch, stream_of=operand)
    squares = planning.reserve((batch, rows, chunks), source.element)
    facts = [planning.reserve((batch, rows), element) for element in (element_of("int32"), source.element)]
    blocks, steps = batch * -(-rows // split_residues.ROWS) * chunks, np.int32(span)
    measuring, splitting = (planning.launcher(kernel, blocks, split_residues.THREADS) for kernel in (measure, split))

    def launch(workspace: nat.ArrayView, address: int, stream: Any) -> tuple[Any, ...]:
        sums, gaps, units, target = (within(workspace, each) for each in (squares, *facts, residues))
        measuring(stream)(at(source, address), sums, gaps, steps)
        splitting(stream)(at(source, address), sums, gaps, units, target, steps)
        return target.address, gaps, units

    return launch, nat.TensorMap(_planes(residues), (1, box_rows, DEPTH))
