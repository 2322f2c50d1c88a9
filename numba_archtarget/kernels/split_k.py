"""Split-K through the workspace: blocks take parts of K, and `sum_parts.py` adds up their results and finishes them."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numba import float32, float64

import numba_archtarget as nat

from .gemm_layout import GemmLayout, as_reals
from .operands import ALIGNMENT, element_of, rounded_up
from .planning import UNFINISHED, Planning, Run, at, within
from .sum_parts import IN_FLIGHT, WARPS, add_up

_FEWEST_STEPS = 8.0  # along K, of one part
# Costs of the second kernel, in cycles of an SM.
_START, _PART, _BYTE = 3000, 10, 0.00075


def parts(steps: Any, room: Any) -> Any:
    """How many parts `steps` along K make, where the GPU has `room` for each tile that many times. It takes arrays."""
    return np.maximum(1.0, np.floor(np.minimum(room, steps / _FEWEST_STEPS)))


def whole_parts(steps: int, room: float) -> int:
    """The same for numbers."""
    return max(1, int(min(room, steps / _FEWEST_STEPS)))


def cycles(parts: Any, result_bytes: float) -> Any:
    """What adding up the parts takes. It takes arrays."""
    return (parts > 1) * (_START + parts * (_PART + _BYTE * result_bytes))


def plan(
    plan_kernel: Callable[..., Run], layout: GemmLayout, planning: Planning, config: Any, parts: int, sum_type: str
) -> Run:
    """`plan_kernel(layout, planning, config, parts)`, and with several parts, the sum of their results.

    Those are matrices of `sum_type` in the workspace, one for each part of each batch.
    """
    if parts == 1:
        return plan_kernel(layout, planning, config, parts)
    (batch, m, n), element = layout.c.shape, element_of(sum_type)
    pitch = rounded_up(n * element.itemsize, ALIGNMENT)
    partial = planning.reserve((batch * parts, m, n), element, pitch, stream_of=layout.c)
    run = plan_kernel(layout._replace(c=partial, has_epilogue=False), planning, config, parts)
    return _with_sum(run, layout, partial, planning)


def _with_sum(run: Run, layout: GemmLayout, partial: nat.ArrayView, planning: Planning) -> Run:
    out, matrices = as_reals(layout.c), as_reals(partial)
    (batch, m, n), parts = out.shape, matrices.shape[0] // out.shape[0]
    by_part = matrices.with_layout((batch, parts, m, n), (parts * matrices.strides[0], *matrices.strides))
    spread, vector = parts > IN_FLIGHT, ALIGNMENT // matrices.itemsize
    if n % vector:  # the last one would reach into padding that nothing has written
        vector = 1
    down, across = m if spread else -(-m // WARPS), -(-n // (32 * vector))
    launcher = planning.launcher(add_up, batch * down * across, 32 * WARPS)
    seen_as = float64 if out.dtype == "float64" else float32

    def launch(workspace: nat.ArrayView, a: int, b: int, c: int, stream: Any, *finishing: Any) -> None:
        sums = within(workspace, by_part)
        run(workspace, a, b, sums.address, stream, *UNFINISHED)
        launcher(stream)(sums, at(out, c), *finishing, seen_as, layout.swaps_epilogue, spread, vector)

    return launch
