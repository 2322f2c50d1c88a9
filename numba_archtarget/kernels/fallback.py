"""Plans what the GEMMs of split operands share: the flags of the tiles that they leave out, and the safe kernel."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import numba_archtarget as nat

from . import dmma_plan, dmma_tilings
from .flag_tiles import THREADS, TILE, flag
from .gemm_layout import GemmLayout, reals_in
from .operands import element_of
from .planning import Planning, Run, within


class Fallback(NamedTuple):
    flag: Callable[..., Any]  # of the workspace, the gaps of A and of B.T, and the stream. It gives the flags.
    run: Run  # computes the flagged tiles


def plan(layout: GemmLayout, planning: Planning, parts: int, widest_gaps: int, group: tuple[int, int]) -> Fallback:
    """All parts of a tile have one flag, so the two GEMMs need not cut K alike."""
    batch, m, n = layout.c.shape
    batch, down, across = shape = batch // parts, -(-m // TILE), -(-reals_in(layout) * n // TILE)
    reserved, limit = planning.reserve(shape, element_of("bool")), np.int32(widest_gaps)
    launcher = planning.launcher(flag, batch * -(-down // group[0]) * -(-across // group[1]), THREADS)

    def flag_tiles(workspace: nat.ArrayView, a_gaps: nat.ArrayView, b_gaps: nat.ArrayView, stream: Any) -> Any:
        flags = within(workspace, reserved)
        launcher(stream)(a_gaps, b_gaps, flags, limit, group)
        return flags

    config = dmma_tilings.REDUCING if layout.reduction else dmma_tilings.LARGEST[reals_in(layout)]
    return Fallback(flag_tiles, dmma_plan.plan_kernel(layout, planning, config, parts, wanted=reserved))
