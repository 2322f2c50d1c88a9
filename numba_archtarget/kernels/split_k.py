"""Split-K through the workspace: blocks take parts of K, and `sum_parts.py` adds up their results and finishes them."""

from typing import Any

import numpy as np
from numba import float32, float64

import numba_archtarget as nat

from .gemm_layout import GemmLayout, as_reals
from .operands import ALIGNMENT, element_of
from .planning import UNFINISHED, Planning, Run, at, rounded_up, within
from .sum_parts import THREADS, TILE, add_up

_FEWEST_STEPS = 8  # along K, of one part
# Estimates of the second kernel, in cycles of an SM.
_START, _PART, _BYTE = 4500, 50, 0.001


def parts(steps: Any, room: Any) -> Any:
    """How many parts `steps` along K make, where the GPU has `room` for each tile that many times. It takes arrays."""
    return np.maximum(1, np.floor(np.minimum(room, steps / _FEWEST_STEPS)))


def cycles(parts: Any, result_bytes: int) -> Any:
    return (parts > 1) * (_START + parts * (_PART + _BYTE * result_bytes))


def partial_layout(layout: GemmLayout, planning: Planning, parts: int, dtype: str) -> GemmLayout:
    """The layout whose result is the workspace's matrices of `dtype`, one for each part of each batch."""
    (batch, m, n), element = layout.c.shape, element_of(dtype)
    pitch = rounded_up(n * element.itemsize, ALIGNMENT)
    return layout._replace(c=planning.reserve((batch * parts, m, n), element, pitch, stream_of=layout.c))


def around(run: Run, layout: GemmLayout, partial: GemmLayout, planning: Planning) -> Run:
    """`run`, which was planned for the `partial` layout, and then the sum."""
    out, matrices = as_reals(layout.c), as_reals(partial.c)
    (batch, m, n), parts = out.shape, matrices.shape[0] // out.shape[0]
    by_part = matrices.with_layout((batch, parts, m, n), (parts * matrices.strides[0], *matrices.strides))
    launcher = planning.launcher(add_up, batch * -(-m // TILE[0]) * -(-n // TILE[1]), THREADS)
    seen_as = float64 if out.dtype == "float64" else float32

    def launch(workspace: nat.ArrayView, a: int, b: int, c: int, stream: Any, *finishing: Any) -> None:
        sums = within(workspace, by_part)
        run(workspace, a, b, sums.address, stream, *UNFINISHED)
        launcher(stream)(sums, at(out, c), *finishing, seen_as, layout.swapped and finishing[-1] is not None)

    return launch
