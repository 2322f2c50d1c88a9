"""Plans a float32 or complex64 GEMM by float16 halves: the splits, the product, and the safe kernel after it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import numba_archtarget as nat

from . import fallback, split_halves, split_k
from .dmma_tilings import Choice
from .gemm_layout import GemmLayout, as_reals, distinct, flipped, reals_in, result_at
from .halves_matmul import DEPTH, THREADS, TILE, Form, Problem, gemm
from .operands import element_of, rounded_up
from .planning import Planning, Run, at, within
from .split_halves import CHUNKS, ROWS, SLAB, measure, split

# Of K in reals. Below the first, even normal data has too few large terms. The gaps of the last still fit an int32.
_DEPTHS = range(768, 2**28)
_BAND = 12
_SHORT_SPAN = 256  # of K, which a block can read twice before it leaves the cache
# Estimates in cycles of an SM: a step, a tile's start and end, a byte of an operand, and the five other launches.
_STEP, _TILE, _OPERAND_BYTE, _LAUNCHES = 1800, 4000, 0.002, 30_000


class Config(NamedTuple):
    sharers: int  # the blocks of a cluster


CONFIGS = (Config(1), Config(2))


def _least_overlap(depth: int) -> int:
    """How many full terms a row and a column must share. Each is 1/64 of the largest term that they could have.

    With 256, float32's own roundings of those terms outweigh half the error of the largest. The share of a long K
    keeps what float16's underflow loses of all terms below 2**-25 of their sum.
    """
    return max(256, depth // 64)


def choose(layout: GemmLayout, device: Any, is_guarded: bool) -> Choice | None:
    (batch, m, n), reals = layout.c.shape, reals_in(layout)
    if reals * layout.k not in range(_DEPTHS.start if is_guarded else 1, _DEPTHS.stop):
        return None
    down, across, steps = -(-m // TILE), -(-reals * n // TILE), reals * -(-layout.k // DEPTH)
    count = batch * down * across
    parts = 1 if layout.reduction else split_k.whole_parts(steps, device.sm_count / count)
    waves = math.ceil(count * parts / device.sm_count)
    is_paired = (down % 2 == 0 or down > 32) and parts == 1
    operand_bytes = sum(math.prod(distinct(view).shape) * view.itemsize for view in layout[:2])
    multiplying = waves * (_TILE + -(-steps // parts) * _STEP) + split_k.cycles(parts, 4 * batch * m * n * reals)
    return Choice(multiplying + _OPERAND_BYTE * operand_bytes + _LAUNCHES, CONFIGS[is_paired], parts)


def plan(layout: GemmLayout, planning: Planning, config: Config, parts: int, is_guarded: bool) -> Run:
    """If it `is_guarded`, the safe kernel takes the tiles whose accuracy the halves cannot promise."""
    return split_k.plan(
        functools.partial(_plan_kernels, is_guarded=is_guarded), layout, planning, config, parts, layout.a.dtype
    )


@functools.cache
def kernel_for(config: Config) -> Any:
    blocks = config.sharers if config.sharers > 1 else None
    return nat.jit(target="sm_90a", threads=THREADS, cluster=blocks, default_bits=32, lto=False, cache=True)(gemm)


def _plan_kernels(layout: GemmLayout, planning: Planning, config: Config, parts: int, is_guarded: bool) -> Run:
    (a, b, c), reals, sharers = layout[:3], reals_in(layout), config.sharers
    (batch, m, n), depth = as_reals(c).shape, reals * rounded_up(layout.k, SLAB)
    split_a, a_map = _plan_split(a if layout.a_k_major else flipped(a), 1, TILE, planning)
    split_b, b_map = _plan_split(b if layout.b_k_major else flipped(b), reals, TILE // sharers, planning)
    steps, widest_gaps = -(-depth // (DEPTH * parts)), depth - _least_overlap(depth)
    safe = fallback.plan(layout, planning, parts, widest_gaps, (sharers, 1)) if is_guarded else None
    sizes = Problem(*map(np.int32, (_BAND, steps, parts, a.strides[0] > 0, b.strides[0] > 0)))
    clusters = min(batch * -(-m // (TILE * sharers)) * -(-n // TILE), max(1, planning.device.sm_count // sharers))
    launcher = planning.launcher(kernel_for(config), clusters * sharers, THREADS)
    ragged = not layout.reduction or bool(
        m % (TILE * sharers) or n % TILE
    )  # only a reduction gains from knowing better
    form, out_at = (
        Form(sharers, ragged, layout.swaps_epilogue, layout.reduce),
        result_at(layout._replace(c=as_reals(c))),
    )

    def launch(workspace: nat.ArrayView, a: int, b: int, c: int, stream: Any, *finishing: Any) -> None:
        halves, gaps, roots = zip(split_a(workspace, a, stream), split_b(workspace, b, stream), strict=True)
        left_out = safe and safe.flag(workspace, *gaps, stream)
        launcher(stream)(a_map.at(halves[0]), b_map.at(halves[1]), out_at(c), roots, sizes, left_out, *finishing, form)
        if safe:
            safe.run(workspace, a, b, c, stream, *finishing)

    return launch


def _plan_split(
    operand: nat.ArrayView, copies: int, box_rows: int, planning: Planning
) -> tuple[Callable[..., tuple[Any, ...]], nat.TensorMap]:
    """For (batch, rows, K): the launches, which give the halves' address, the gaps and the roots, and their map."""
    source = distinct(operand).view(element_of(f"uint{8 * operand.itemsize}"))
    (batch, rows, k), reals, integer = source.shape, source.itemsize // 4, element_of("int32")
    span = rounded_up(k if k <= _SHORT_SPAN else -(-k // CHUNKS), SLAB)
    chunks, padded = -(-k // span), rounded_up(k, SLAB)
    halves = planning.reserve((batch, 2, rows, copies, reals, padded), element_of("float16"), stream_of=operand)
    peaks = planning.reserve((batch, rows, chunks), integer)
    facts = [planning.reserve((batch, rows, copies), element) for element in (integer, element_of("float32"))]
    by_row = [each.with_layout((batch, rows * copies), each.strides[::2]) for each in facts]
    planes = halves.with_layout((2 * batch, rows * copies, reals * padded), (*halves.strides[1:4:2], halves.itemsize))
    blocks, steps = batch * -(-rows // ROWS) * chunks, np.int32(span)
    measuring, splitting = [planning.launcher(kernel, blocks, split_halves.THREADS) for kernel in (measure, split)]

    def launch(workspace: nat.ArrayView, address: int, stream: Any) -> tuple[Any, ...]:
        largest, gaps, roots, target = (within(workspace, each) for each in (peaks, *facts, halves))
        if chunks > 1:
            measuring(stream)(at(source, address), largest, gaps, steps)
        splitting(stream)(at(source, address), largest, gaps, roots, target, steps, copies)
        return target.address, *(within(workspace, each) for each in by_row)

    return launch, nat.TensorMap(planes, (1, box_rows, DEPTH))
