"""The products of the byte matrices that `split_residues.py` makes, each modulo its own number. It needs Hopper."""

from typing import Any

from numba import int32, uint8, uint32

import numba_archtarget as nat
from numba_archtarget.device import epilogue, fragments, griddepcontrol, pipeline, schedules, tiles, warpgroup, wgmma
from numba_archtarget.device.loops import dynamic_range

ROWS, COLUMNS, DEPTH, SHARERS, THREADS = 128, 256, 128, 2, 384
FLAGGED = 128  # the side of the tiles that have a flag


@nat.jit(device=True, forceinline=True, default_bits=32)
def reduced(total: Any, modulus: Any, inverse: Any) -> Any:
    """The quotient is right or one too small. The sum may have wrapped into the sign bit."""
    rest = uint32(total) - high_product(uint32(total), inverse) * modulus
    return min(rest, rest - modulus)


high_product = nat.asm("mul.hi.u32 %0, %1, %2;", "uint32(uint32, uint32)", pure=True)


@nat.jit(target="sm_90a", threads=THREADS, cluster=SHARERS, default_bits=32, lto=False, cache=True)
def gemm(a: Any, b: Any, c: Any, left_out: Any, steps: int, batched: tuple[int, int], moduli: nat.Constant) -> None:
    """The maps are (batch * moduli, rows, columns). `batched` is 0 for an operand that all batches share, else 1.

    `left_out` has a flag for each tile, which all tiles of a cluster's blocks must share.
    """
    count, (batches, down, across) = len(moduli), left_out.shape
    a_tile, b_tile = tiles.layout((ROWS, DEPTH), uint8, 128), tiles.layout((DEPTH, COLUMNS), uint8, 128, "F")
    ring = pipeline.ring(4, a_tile, b_tile, consumers=2, cluster=SHARERS)
    staging = tiles.allocate((2, 64, COLUMNS), uint8, 128)
    work = schedules.Banded(
        FLAGGED * down, FLAGGED * across, (ROWS, COLUMNS), int32(batches) * count, 8, (SHARERS, 1, 1), True
    )
    role = warpgroup.specialize(2)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()

    if role.producer:
        if warpgroup.elect():
            for tile in work:
                index, top, left = tile.origin
                batch, which = divmod(index, count)
                if not left_out[batch, min(top // FLAGGED, down - 1), left // FLAGGED]:
                    i, j = batch * batched[0] * count + which, batch * batched[1] * count + which
                    for step in dynamic_range(steps):
                        ring.load((a, (i, top, step * DEPTH)), (b, (j, step * DEPTH, left)), multicast=(False, True))
            ring.drain()  # the other block still signals this one's barriers
        return

    total, below = wgmma.accumulator(64, COLUMNS, int32), 64 * role.index
    output = epilogue.output(c, total, staging[role.index], deferred=True)
    for tile in work:
        index, top, left = tile.origin
        batch, which = divmod(index, count)
        if left_out[batch, min(top // FLAGGED, down - 1), left // FLAGGED]:
            continue
        for step in output.steps(steps):
            a_part, b_part = ring.wait().tiles
            wgmma.mma(total, a_part.rows(below, 64), b_part, accumulate=step > 0)
            ring.release_behind(1)
        modulus = uint32(moduli[which])
        inverse = uint32(2**32 - 1) // modulus
        ring.release_behind(0)
        output.put((index, top + below, left), fragments.apply(reduced, total, modulus, inverse))
    output.finish()
