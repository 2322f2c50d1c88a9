"""The float32 GEMM of Hopper, as three float16 products of the halves that `split_halves.py` makes.

A term is off by up to 2**-21, which is more than float32's rounding. That is harmless among many terms of similar
size, and not where a few dominate. `flag_tiles.py` finds the tiles where they might, and this kernel leaves them out.
"""

from typing import Any, NamedTuple

from numba import float32, int32, uint32

import numba_archtarget as nat
from numba_archtarget.device import (
    epilogue,
    fragments,
    griddepcontrol,
    memory,
    pipeline,
    reductions,
    schedules,
    tiles,
    warpgroup,
    wgmma,
)
from numba_archtarget.device.loops import dynamic_range

TILE, DEPTH, THREADS = 128, 64, 384


class Problem(NamedTuple):
    """The sizes of one launch, each an int32."""

    band: Any  # of the swizzled tile order
    steps: Any  # of each block
    parts: Any  # of K. Each gives a matrix of its own, next to the other parts of its batch.
    a_batched: Any  # 0 if all batches share one matrix, else 1
    b_batched: Any


class Form(NamedTuple):
    """What is fixed when the kernel is compiled."""

    sharers: int  # the blocks of a cluster, which lie above each other and share B
    ragged: bool = True  # some tiles reach past the edges
    swapped: bool = False  # the kernel computes the transpose of what the epilogue was written for
    reduce: Any = None  # the `op` of `reductions.put`, and then `out` is its `Partials`


@nat.jit(device=True, forceinline=True, default_bits=32)
def is_flagged(flags: Any, tile: Any, parts: int) -> bool:
    if flags is None:
        return False
    index, top, left = tile.origin
    return flags[index // parts, min(top // TILE, flags.shape[1] - 1), left // TILE] != 0


@nat.jit(device=True, forceinline=True, default_bits=32)
def root_of(place: int, first: int, roots: Any, ragged: bool) -> Any:
    if ragged:
        return roots[min(first + place, int32(len(roots)) - 1) & 0x7FFFFFFF]
    # In this form, the loads share one address.
    return memory.load(memory.address(roots, uint32(first + (place & 7))), 4 * (place & -8), 1, float32)[0]


@nat.jit(device=True, forceinline=True, default_bits=32)
def multiply(acc: Any, stage: Any, below: int) -> None:
    """The tensor cores truncate as they add. So the small terms come first, and steps are added outside them."""
    a_high, a_low, b_high, b_low = stage.tiles
    wgmma.mma(acc, a_low.rows(below, 64), b_high, accumulate=False, commit=False)
    wgmma.mma(acc, a_high.rows(below, 64), b_low, commit=False)
    wgmma.mma(acc, a_high.rows(below, 64), b_high)


def gemm(
    a: Any,
    b: Any,
    out: Any,
    roots: tuple[Any, Any],
    problem: Problem,
    left_out: Any,
    alpha: Any,
    a_scale: Any,
    b_scale: Any,
    extras: tuple[Any, ...],
    function: nat.Constant,
    form: nat.Constant,
) -> None:
    """The maps are (2 * batch, rows, K), with each high half before its low one.

    `roots` has, as (batch, rows), the square root of what each row of A and of B.T was divided by. `left_out` is None,
    or has a flag for each tile, which the tiles of a cluster must share.
    """
    (band, steps, parts, a_batched, b_batched), sharers = problem, form.sharers
    a_tile, b_tile = tiles.layout((TILE, DEPTH), a.dtype, 128), tiles.layout((DEPTH, TILE), b.dtype, 128, "F")
    ring = pipeline.ring(3, a_tile, a_tile, b_tile, b_tile, consumers=2, cluster=sharers)
    work = schedules.Banded(out.shape[1], out.shape[2], (TILE, TILE), out.shape[0], band, (sharers, 1, 1), True)
    role = warpgroup.specialize(2, 40)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()

    if role.producer:
        if warpgroup.elect():
            for tile in work:
                index, top, left = tile.origin
                batch, part = divmod(index, parts)
                i, j = 2 * batch * a_batched, 2 * batch * b_batched
                for step in dynamic_range(0 if is_flagged(left_out, tile, parts) else steps):
                    k = (part * steps + step) * DEPTH
                    ring.load(
                        (a, (i, top, k)),
                        (a, (i + 1, top, k)),
                        (b, (j, k, left)),
                        (b, (j + 1, k, left)),
                        multicast=(False, False, True, True),
                    )
            if sharers > 1:
                ring.drain()  # the other blocks still signal this one's barriers
        return

    total, below = wgmma.accumulator(64, TILE), 64 * role.index
    finish = epilogue.prepare(
        function, extras, alpha, a_scale, b_scale, out.shape[1:] if form.ragged else None, form.swapped
    )
    # With a short K, one consumer gets two steps ahead, so that it reduces while the other multiplies.
    order, lead = pipeline.ping_pong(role, form.reduce is not None), min(steps, 2) if steps <= 4 else 1
    for tile in work:
        if is_flagged(left_out, tile, parts):
            continue
        order.wait()
        multiply(total, ring.wait(), below)
        if lead == 1:
            order.pass_on()
        index, top, left = tile.origin  # its divisions and the roots' loads hide behind the first MMAs
        batch, origin = uint32(index) // uint32(parts), (top + below, left)
        rows, columns = fragments.row_indices(64), fragments.column_indices(TILE)
        down = fragments.apply(root_of, rows, args=(origin[0], roots[0][batch * uint32(a_batched)], form.ragged))
        across = fragments.apply(root_of, columns, args=(left, roots[1][batch * uint32(b_batched)], form.ragged))
        ring.release_behind(0)
        for step in dynamic_range(1, steps):
            part = wgmma.accumulator(64, TILE)
            multiply(part, ring.wait(), below)
            if step == lead - 1:
                order.pass_on()
            ring.release_behind(0)
            total += part
        root = down * across  # its square might leave float32's range where the result does not
        result = finish.apply(total * root * root, origin)
        if form.reduce is None:
            result.store(out[index], origin)
        else:
            reductions.put(out, (index, *origin), result, form.reduce)
