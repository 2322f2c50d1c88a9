"""The kernels before and after attention's backward kernels. Memory sets their pace."""

import math
from typing import Any

from numba import cuda, float32, int32, uint32

import numba_archtarget as nat
from numba_archtarget import static_range
from numba_archtarget.device import fragments, griddepcontrol, memory, registers, schedules, tiles, tma
from numba_archtarget.device.loops import dynamic_range

ROWS, THREADS = 32, 256  # of `row_facts` and `add_heads`
LOG2_E = math.log2(math.e)


@nat.jit(threads=THREADS, default_bits=32, cache=True)
def row_facts(out: Any, d_out: Any, lse: Any, d_lse: Any, facts: Any, cleared: Any, head_size: nat.Constant) -> None:
    """`facts` is (batch, head, 2, query). It gets the log-sum-exp to base 2, and the mean gradient of the weights.

    `cleared` is None, or a matrix with a row for each block, which it fills with zeros.
    """
    index, top, _ = schedules.Banded(out.shape[2], 1, (ROWS, 1), band=1).origin
    (batch, head), layout = divmod(index, int32(out.shape[1])), fragments.striped_layout(THREADS, 8, across=8)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    x = fragments.load(out[batch, head], (ROWS, head_size), (top, 0), layout=layout)
    y = fragments.load(d_out[batch, head], (ROWS, head_size), (top, 0), layout=layout)
    mean = (x * y).sum(axis=1, keepdims=True)
    if d_lse is not None:
        mean = mean - fragments.load(d_lse[batch, head], (ROWS, 1), (top,), layout=layout)
    level = fragments.load(lse[batch, head], (ROWS, 1), (top,), layout=layout)
    level = fragments.where(level == -math.inf, math.inf, level * LOG2_E)  # no key, no weights
    level.store(facts[batch, head, 0], (top,))
    mean.store(facts[batch, head, 1], (top,))
    if cleared is not None:
        for i in dynamic_range(4 * cuda.threadIdx.x, cleared.shape[1], 4 * THREADS):
            memory.store(cleared, (cuda.blockIdx.x, i), (0, 0, 0, 0))


@nat.jit(threads=THREADS, default_bits=32, cache=True)
def add_heads(shares: Any, total: Any, head_size: nat.Constant) -> None:
    """Both are (batch, head, key, head size). Each head of `total` gets the sum of a run of heads of `shares`."""
    index, top, _ = schedules.Banded(total.shape[2], 1, (ROWS, 1), band=1).origin
    (batch, head), layout = divmod(index, int32(total.shape[1])), fragments.striped_layout(THREADS, 8, across=8)
    count, sums = int32(shares.shape[1]) // int32(total.shape[1]), fragments.full((ROWS, head_size), 0, layout=layout)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    for share in dynamic_range(head * count, (head + 1) * count):
        sums = sums + fragments.load(shares[batch, share], (ROWS, head_size), (top, 0), layout=layout)
    sums.store(total[batch, head], (top, 0))


@nat.jit(target="sm_90a", threads=128, default_bits=32, lto=False, cache=True)
def round_sums(sums: Any, flags: Any, d_q: Any, sizes: tuple[int, int], scale: Any, shape: nat.Constant) -> None:
    """Turns the sums of `wgmma_fused_backward.py`, which are tiles of this `shape`, into the gradient of `q`.

    `flags` is None, or 0 for a tile that nothing was added to. `sizes` are the heads, and the tiles of each. The last
    tiles come first, since L2 still holds them.
    """
    at, staging = uint32(cuda.gridDim.x - 1 - cuda.blockIdx.x), tiles.allocate(shape, d_q.dtype, 128)
    rest, tile = divmod(int32(at), sizes[1])
    total = registers.array((1, shape[0] * shape[1] // 128), float32)
    griddepcontrol.wait()
    griddepcontrol.launch_dependents()
    if flags is None or flags[at]:
        for first in static_range(0, total.size, 4):
            run = memory.load(sums, (at, 128 * first + 4 * cuda.threadIdx.x))
            for i in static_range(4):
                total[0, first + i] = run[i]
    origin = rest // sizes[0], rest % sizes[0], tile * shape[0], 0
    tma.store(d_q, origin, fragments.from_registers(total[0], shape) * scale, via=staging)
    tma.wait(read=True)
