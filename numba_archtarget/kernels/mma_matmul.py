"""The GEMM for GPUs without `wgmma`: `cp.async` into a ring of tiles, `ldmatrix`, and `mma.sync`.

Each warp computes 64 x 64 of the result. While it multiplies one slice of 16 along K, the next is on its way into
registers, and the tiles of later steps are on their way into shared memory.
"""

from typing import Any, NamedTuple

from numba import cuda, int32, int64, uint64

import numba_archtarget as nat
from numba_archtarget import static_range
from numba_archtarget.device import cp_async, epilogue, fragments, loops, memory, mma, schedules, tiles, warpgroup

DEPTH = 64  # of a tile along K
WARP_TILE = 64
PITCH = 128  # bytes from one row of a swizzled tile to the next


class Config(NamedTuple):
    """One block's tile of `rows` x `columns`, each a multiple of 64, and the `stages` of its `cp.async` pipeline."""

    rows: int
    columns: int
    stages: int

    @property
    def threads(self) -> int:
        """The threads of a block."""
        return 32 * (self.rows // WARP_TILE) * (self.columns // WARP_TILE)

    @property
    def shared_bytes(self) -> int:
        """The shared memory of a block, in bytes."""
        return self.stages * (self.rows + self.columns) * DEPTH * 2


class Form(NamedTuple):
    a_k_major: bool
    b_k_major: bool
    swapped: bool = False  # the kernel computes the transpose of what the epilogue was written for


@nat.jit(device=True, forceinline=True, default_bits=32)
def fetch(ring: Any, stage: int, source: Any, start: int, step: int, k_major: bool, threads: int) -> None:
    """Starts the copy of one tile, with zeros past the edges. K is the last axis of `source` if `k_major`."""
    _, rows, columns = ring.shape
    top, left = (start, step * DEPTH) if k_major else (step * DEPTH, start)
    row, column = cuda.threadIdx.x // (columns // 8), cuda.threadIdx.x % (columns // 8) * 8
    address = memory.address(source, (0, 0)) + uint64((top + row) * source.strides[0] + 2 * int64(left + column))
    # In 32 bits, each copy costs one comparison.
    valid, rows_left = 2 * min(max(int32(source.shape[1]) - left - column, 0), 8), int32(source.shape[0]) - top - row
    for below in static_range(0, rows, threads // (columns // 8)):
        # Eight rows down the swizzle is the same, so those go into the offset and cost no register.
        to = memory.shared_address(ring, (0, row + below % 8, column))
        offset = (stage * rows * columns * 2) + below // 8 * 8 * PITCH
        cp_async.copy(to, offset, address, 0, valid=valid if below < rows_left else 0)
        address += uint64(source.strides[0] * (threads // (columns // 8)))


@nat.jit(device=True, forceinline=True, default_bits=32)
def load(a_stage: Any, b_stage: Any, top: int, left: int, k: int, a_k_major: bool, b_k_major: bool) -> Any:
    """Returns a warp's rows of A and columns of B, for the `k`-th 16 along K."""
    a, b, layout = a_stage if a_k_major else a_stage.T, b_stage.T if b_k_major else b_stage, fragments.mma_layout()
    a_part = fragments.load(a.rows(top, WARP_TILE).columns(16 * k, 16), layout=layout)
    return a_part, fragments.load(b.columns(left, WARP_TILE).rows(16 * k, 16), layout=layout.T)


@nat.jit(default_bits=32, cache=True)
def multiply(
    a: Any,
    b: Any,
    out: Any,
    alpha: Any,
    a_scale: Any,
    b_scale: Any,
    extras: Any,
    function: nat.Constant,
    form: nat.Constant,
    config: nat.Constant,
) -> None:
    """The arrays are (batch, ., .) with a contiguous last axis, which for `a` and `b` is K where they are `k_major`."""
    (rows, columns, stages), (a_k_major, b_k_major, swapped) = config, form
    a_ring = tiles.allocate((stages, rows, DEPTH) if a_k_major else (stages, DEPTH, rows), a.dtype, PITCH)
    b_ring = tiles.allocate((stages, columns, DEPTH) if b_k_major else (stages, DEPTH, columns), b.dtype, PITCH)
    steps = int32((a.shape[2 if a_k_major else 1] + DEPTH - 1) // DEPTH)
    batch, top, left = schedules.Banded(out.shape[1], out.shape[2], (rows, columns)).origin
    warp = warpgroup.warp()
    warp_top, warp_left = warp % (rows // WARP_TILE) * WARP_TILE, warp // (rows // WARP_TILE) * WARP_TILE
    a_matrix, b_matrix = a[batch], b[batch]

    for ahead in range(stages - 1):
        fetch(a_ring, ahead, a_matrix, top, ahead, a_k_major, config.threads)
        fetch(b_ring, ahead, b_matrix, left, ahead, b_k_major, config.threads)
        cp_async.commit()
    acc, reading, writing = mma.accumulator(WARP_TILE, WARP_TILE), 0, stages - 1
    cp_async.wait(stages - 2)
    cuda.syncthreads()
    coming = load(a_ring[0], b_ring[0], warp_top, warp_left, 0, a_k_major, b_k_major)

    for step in loops.dynamic_range(steps):
        for k in static_range(DEPTH // 16):
            if k == DEPTH // 16 - 1:
                # Past this barrier the next stage is whole, and no warp still reads the one to be written next.
                cp_async.wait(stages - 2)
                cuda.syncthreads()
                reading, writing = 0 if reading == stages - 1 else reading + 1, reading
            (a_part, b_part), following = coming, (k + 1) % (DEPTH // 16)
            coming = load(a_ring[reading], b_ring[reading], warp_top, warp_left, following, a_k_major, b_k_major)
            if k == 0:
                fetch(a_ring, writing, a_matrix, top, step + stages - 1, a_k_major, config.threads)
            if k == 1:
                fetch(b_ring, writing, b_matrix, left, step + stages - 1, b_k_major, config.threads)
                cp_async.commit()
            mma.multiply(acc, a_part, b_part)
    cp_async.wait()

    finish = epilogue.prepare(function, extras, alpha, a_scale, b_scale, out.shape[1:], swapped)
    origin = top + warp_top, left + warp_left
    finish.apply(acc, origin).store(out[batch], origin)
