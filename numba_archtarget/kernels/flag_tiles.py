"""Finds the tiles of a product that a GEMM of split operands must leave to the safe kernel, `dmma_matmul.py`.

A row's gap is how many of its elements fall short of being large. So a row and a column share at least K less both
gaps of large terms, and those must outweigh what the split loses.
"""

from typing import Any

from numba import cuda

import numba_archtarget as nat
from numba_archtarget.device import fragments, griddepcontrol, schedules

THREADS, TILE = 32, 128


@nat.jit(threads=THREADS, default_bits=32, cache=True)
def flag(a_gaps: Any, b_gaps: Any, flags: Any, widest_gaps: int, group: nat.Constant) -> None:
    """The gaps are (batch or 1, rows), and `flags` is (batch, tiles down, tiles across).

    All tiles of a `group` get the same flag.
    """
    batch, row, column = schedules.Banded(flags.shape[1], flags.shape[2], group, band=1).origin
    layout = fragments.striped_layout(THREADS, 1)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    down = fragments.load(a_gaps[min(batch, len(a_gaps) - 1)], (group[0] * TILE,), (row * TILE,), layout=layout).max()
    across = fragments.load(
        b_gaps[min(batch, len(b_gaps) - 1)], (group[1] * TILE,), (column * TILE,), layout=layout
    ).max()
    below, beside = divmod(cuda.threadIdx.x, group[1])
    if below < group[0] and row + below < flags.shape[1] and column + beside < flags.shape[2]:
        flags[batch, row + below, column + beside] = down + across > widest_gaps
