"""The second kernel of a GEMM whose K is split among blocks. It adds up their results, always in one order."""

from typing import Any

import numba_archtarget as nat
from numba_archtarget.device import epilogue, fragments, griddepcontrol, schedules
from numba_archtarget.device.loops import dynamic_range

THREADS, TILE = 128, (4, 32)


@nat.jit(threads=THREADS, default_bits=32, cache=True)
def add_up(
    parts: Any,
    out: Any,
    alpha: Any,
    a_scale: Any,
    b_scale: Any,
    extras: tuple[Any, ...],
    function: nat.Constant,
    seen_as: nat.Constant,
    swapped: nat.Constant,
) -> None:
    """`parts` is (batch, part, M, N), and `out` is (batch, M, N). `function` gets the sums as the type `seen_as`."""
    batch, top, left = schedules.Banded(out.shape[1], out.shape[2], TILE, band=1).origin
    layout = fragments.striped_layout(THREADS, 1, across=TILE[1])
    total = fragments.full(TILE, 0, parts.dtype, layout=layout)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    for part in dynamic_range(parts.shape[1], unroll=16):
        total = total + fragments.load(parts[batch, part], TILE, (top, left), layout=layout)
    finish = epilogue.prepare(function, extras, alpha, a_scale, b_scale, out.shape[1:], swapped)
    finish.apply(total if function is None else total.astype(seen_as), (top, left)).store(out[batch], (top, left))
