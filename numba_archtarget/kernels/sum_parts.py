"""The second kernel of a GEMM whose K is split among blocks. It adds up their results, always in one order."""

from typing import Any

from numba import int32

import numba_archtarget as nat
from numba_archtarget import static_range
from numba_archtarget.device import epilogue, fragments, griddepcontrol, memory, registers, schedules, warpgroup
from numba_archtarget.device.loops import dynamic_range

WARPS = 4
IN_FLIGHT = 12  # loads of one thread, which all start before the first is added


@nat.jit(threads=32 * WARPS, default_bits=32, cache=True)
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
    spread: nat.Constant,
    vector: nat.Constant,
) -> None:
    """`parts` is (batch, part, M, N) with rows of whole `vector`s of elements, and `out` is (batch, M, N).

    Each warp takes a row, or with `spread`, some parts of the block's one row. `function` gets the type `seen_as`.
    """
    count, warp = int32(parts.shape[1]), warpgroup.warp()
    shape, stride = (1 if spread else WARPS, 32 * vector), WARPS if spread else 1
    batch, top, left = schedules.Banded(out.shape[1], out.shape[2], shape, band=1).origin
    row, column = top if spread else top + warp, left + vector * warpgroup.lane()
    sums, loaded = registers.array((1, vector), parts.dtype), registers.array((IN_FLIGHT, vector), parts.dtype)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    if row < out.shape[1] and column < out.shape[2]:
        for first in dynamic_range(warp if spread else 0, count, IN_FLIGHT * stride):
            loaded.fill(0)
            for i in static_range(IN_FLIGHT):
                if first + i * stride < count:
                    loaded[i] = memory.load(parts, (batch, first + i * stride, row, column), vector)
            for i in static_range(IN_FLIGHT):
                for j in static_range(vector):
                    sums[0, j] += loaded[i, j]
    layout = fragments.striped_layout(32 * WARPS, vector, across=32)
    by_warp = fragments.from_registers(sums[0], (WARPS, 32 * vector), parts.dtype, layout=layout)
    total = by_warp.sum(axis=0, keepdims=True) if spread else by_warp
    finish = epilogue.prepare(function, extras, alpha, a_scale, b_scale, out.shape[1:], swapped)
    finish.apply(total if function is None else total.astype(seen_as), (top, left)).store(out[batch], (top, left))
