"""The second peer: a persistent Triton matmul through TMA."""

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

# Rows, columns, warps and stages.
CONFIGS = [(128, 256, 8, 3), (128, 128, 4, 5), (128, 64, 4, 6)]
DEPTH = 64


@triton.jit
def _multiply(a, b, c, down, across, steps, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    for tile in tl.range(tl.program_id(0), down * across, tl.num_programs(0), flatten=True):
        row, column = tl.swizzle2d(tile // across, tile % across, down, across, 16)
        total = tl.zeros((ROWS, COLUMNS), tl.float32)
        for step in range(steps):
            left, right = a.load([row * ROWS, step * DEPTH]), b.load([column * COLUMNS, step * DEPTH])
            total = tl.dot(left, right.T, total)
        c.store([row * ROWS, column * COLUMNS], total.to(c.dtype))


def matmul(a, b, out, config=CONFIGS[0]):
    """`out = a @ b`, where `b` is the transpose of a contiguous matrix."""
    rows, columns, warps, stages = config
    boxes = [rows, DEPTH], [columns, DEPTH], [rows, columns]
    down, across, steps = map(triton.cdiv, (*out.shape, a.shape[1]), (rows, columns, DEPTH))
    blocks = min(down * across, torch.cuda.get_device_properties().multi_processor_count)
    maps = map(TensorDescriptor.from_tensor, (a, b.T, out), boxes)
    _multiply[(blocks,)](*maps, down, across, steps, rows, columns, DEPTH, num_warps=warps, num_stages=stages)
    return out
