"""The kernel that follows a GEMM whose epilogue reduces. It combines the results that the tiles left for each row."""

from typing import Any

import numba_archtarget as nat
from numba_archtarget.device import fragments, griddepcontrol, reductions, schedules

THREADS, RUN = 128, 16  # a thread combines a run of one row's results


@nat.jit(threads=THREADS, default_bits=32, cache=True)
def fold(partials: reductions.Partials, values: Any, columns: Any, op: nat.Constant) -> None:
    """`values` and `columns` are (batch, rows, runs). Either may be None."""
    batch, top, left = schedules.Banded(partials.shape[1], partials.shape[2], (THREADS, RUN), band=1).origin
    layout = fragments.striped_layout(THREADS, 1, across=1)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    run = fragments.load(partials.values[batch], (THREADS, RUN), (top, left), fill=partials.identity, layout=layout)
    results, places = reductions.of_rows(run, op)
    if values is not None:
        results.store(values[batch], (top, left // RUN))
    if columns is not None:
        rows = fragments.row_indices(THREADS, top, layout=layout)
        partials.columns[batch][rows, places + left].store(columns[batch], (top, left // RUN))
