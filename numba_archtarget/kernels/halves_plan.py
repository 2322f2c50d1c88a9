"""Plans a float32 or complex64 GEMM by float16 halves: the splits, the product, and the safe kernel after it."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import numba_archtarget as nat

from . import dmma_plan, split_halves, split_k
from .dmma_plan import Choice
from .gemm_layout import GemmLayout, as_reals, distinct, flipped
from .halves_matmul import DEPTH, THREADS, TILE, Problem, Rows, gemm
from .operands import element_of, rounded_up
from .planning import Planning, Run, at, within
from .split_halves import CHUNKS, ROWS, SLAB, measure, split

# Of K in reals. Below the first, even normal data has too few large terms. The gaps of the last still fit an int32.
_DEPTHS = range(768, 2**28)
_BAND = 12
# Estimates in cycles of an SM: a step, a tile's start and end, a byte of an operand, and the five other launches.
_STEP, _TILE, _OPERAND_BYTE, _LAUNCHES = 1800, 8000, 0.0022, 30_000


class Config(NamedTuple):
    sharers: int  # the blocks of a cluster


CONFIGS = (Config(1), Config(2))


def _least_overlap(depth: int) -> int:
    """How many full terms a row and a column must share. Each is 1/64 of the largest term that they could have.

    With 256, float32's own roundings of those terms outweigh half the error of the largest. The share of a long K
    keeps what float16's underflow loses of all terms below 2**-26 of their sum.
    """
    return max(256, depth // 64)


def choose(layout: GemmLayout, device: Any) -> Choice | None:
    (batch, m, n), reals = layout.c.shape, dmma_plan.reals_in(layout)
    if reals * layout.k not in _DEPTHS:
        return None
    down, across, steps = -(-m // TILE), -(-reals * n // TILE), reals * -(-layout.k // DEPTH)
    count = batch * down * across
    parts = int(split_k.parts(steps, device.sm_count / count))
    waves = math.ceil(count * parts / device.sm_count)
    is_paired = down % 2 == 0 and parts == 1
    operand_bytes = sum(math.prod(distinct(view).shape) * view.itemsize for view in layout[:2])
    multiplying = waves * (_TILE + -(-steps // parts) * _STEP) + split_k.cycles(parts, 4 * batch * m * n * reals)
    return Choice(multiplying + _OPERAND_BYTE * operand_bytes + _LAUNCHES, CONFIGS[is_paired], parts)


def plan(layout: GemmLayout, planning: Planning, config: Config, parts: int) -> Run:
    return split_k.plan(_plan_kernels, layout, planning, config, parts, layout.a.dtype)


@functools.cache
def kernel_for(config: Config) -> Any:
    blocks = config.sharers if config.sharers > 1 else None
    return nat.jit(target="sm_90a", threads=THREADS, cluster=blocks, default_bits=32, lto=False, cache=True)(gemm)


def _plan_kernels(layout: GemmLayout, planning: Planning, config: Config, parts: int) -> Run:
    (a, b, c), reals, sharers = layout[:3], dmma_plan.reals_in(layout), config.sharers
    split_a, a_map = _plan_split(a if layout.a_k_major else flipped(a), 1, TILE, planning)
    split_b, b_map = _plan_split(b if layout.b_k_major else flipped(b), reals, TILE // sharers, planning)
    out, depth = as_reals(c), reals * rounded_up(layout.k, SLAB)
    batch, down, across = out.shape[0], -(-out.shape[1] // TILE), -(-out.shape[2] // TILE)
    flags = planning.reserve((batch, down, across), element_of("bool"))
    steps, widest_gaps = -(-depth // (DEPTH * parts)), depth - _least_overlap(depth)
    sizes = Problem(*map(np.int32, (_BAND, steps, parts, widest_gaps, a.strides[0] > 0, b.strides[0] > 0)))
    clusters = min(batch * -(-down // sharers) * across, max(1, planning.device.sm_count // sharers))
    launcher = planning.launcher(kernel_for(config), clusters * sharers, THREADS)
    # All parts of a tile have one flag, so the two kernels need not cut K alike.
    safely = dmma_plan.plan_kernel(layout, planning, dmma_plan.LARGEST, parts)

    def launch(workspace: nat.ArrayView, a: int, b: int, c: int, stream: Any, *finishing: Any) -> None:
        (a_halves, a_rows), (b_halves, b_rows) = split_a(workspace, a, stream), split_b(workspace, b, stream)
        left_out, swapped = within(workspace, flags), layout.swaps_epilogue
        maps = a_map.at(a_halves), b_map.at(b_halves)
        launcher(stream)(*maps, at(out, c), a_rows, b_rows, sizes, left_out, *finishing, swapped, sharers)
        safely(workspace, a, b, c, stream, *finishing, wanted=left_out)

    return launch


def _plan_split(
    operand: nat.ArrayView, copies: int, box_rows: int, planning: Planning
) -> tuple[Callable[..., tuple[int, Rows]], nat.TensorMap]:
    """For (batch, rows, K): the launches, which give the address of the halves and their rows' facts, and their map."""
    source = distinct(operand).view(f"uint{8 * operand.itemsize}")
    (batch, rows, k), reals, integer = source.shape, source.itemsize // 4, element_of("int32")
    span = rounded_up(-(-k // CHUNKS), SLAB)
    chunks, padded = -(-k // span), rounded_up(k, SLAB)
    halves = planning.reserve((batch, 2, rows, copies, reals, padded), element_of("float16"), stream_of=operand)
    facts = [planning.reserve((batch, rows, width), integer) for width in (chunks, copies, copies)]
    by_row = [each.with_layout((batch, rows * copies), (each.strides[0], each.itemsize)) for each in facts[1:]]
    planes = halves.with_layout((2 * batch, rows * copies, reals * padded), (*halves.strides[1:4:2], halves.itemsize))
    blocks = batch * -(-rows // ROWS) * chunks
    measuring, splitting = (planning.launcher(kernel, blocks, split_halves.THREADS) for kernel in (measure, split))
    steps = np.int32(span)

    def launch(workspace: nat.ArrayView, address: int, stream: Any) -> tuple[int, Rows]:
        bits, (peaks, gaps, exponents) = at(source, address), (within(workspace, each) for each in facts)
        target = within(workspace, halves)
        measuring(stream)(bits, peaks, gaps, steps)
        splitting(stream)(bits, peaks, gaps, exponents, target, steps, copies)
        return target.address, Rows(*(within(workspace, each) for each in by_row))

    return launch, nat.TensorMap(planes, (1, box_rows, DEPTH))
