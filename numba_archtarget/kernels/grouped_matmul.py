"""`grouped_matmul`: checks its arguments, chooses a tiling and launches the kernel in `wgmma_grouped_matmul.py`."""

from typing import Any

import numpy as np

import numba_archtarget as nat

from . import operands, wgmma_grouped_outer
from .dispatch import is_for_pytorch
from .wgmma_grouped_matmul import CONSUMERS, DEPTH, MAP_BYTES, ROWS, STRIP, THREADS, Config, multiply

PAIRED, WIDE, NARROW_PAIRED, NARROW = Config(256, 4, 2), Config(256, 4, 1), Config(128, 6, 2), Config(128, 6, 1)
# The time for a column of a tile. Those that load more for each MMA wait for L2.
COSTS = {PAIRED: 1.0, WIDE: 1.02, NARROW_PAIRED: 1.08, NARROW: 1.4}


def choose(groups: int, m: int, n: int, sm_count: int) -> Config:
    """The configuration that should finish first, where groups of unknown sizes each leave half a tile empty."""
    down = min(m, m / ROWS + groups / 2)

    def time(config: Config) -> float:
        tiles_each = down * -(-n // (config.columns * config.cluster)) / (sm_count // config.cluster)
        return max(1, tiles_each + 0.5) * config.columns * COSTS[config]

    return min(COSTS, key=time)


def launch(
    a: nat.ArrayView,
    b: nat.ArrayView,
    offsets: nat.ArrayView,
    out: nat.ArrayView,
    stream: Any = None,
    config: Config | None = None,
) -> None:
    """Starts the kernel on arrays that have been checked, none of them empty."""
    (m, k), (groups, _, n) = a.shape, b.shape
    sm_count = nat.current_device().sm_count
    config = config or choose(groups, m, n, sm_count)
    k_major = not operands.has_rows(b)
    grid = sm_count // config.cluster * config.cluster
    out_map = nat.TensorMap(out, (STRIP, 64), padded=True)
    workspace = nat.workspace(grid * CONSUMERS * MAP_BYTES, a, b, out, offsets, stream=stream)
    multiply.configure(grid, THREADS, stream, cluster=config.cluster, dependent=True)(
        nat.TensorMap(a, (ROWS // config.cluster, DEPTH)),
        nat.TensorMap(b.transpose(0, 2, 1), (1, config.columns, DEPTH))
        if k_major
        else nat.TensorMap(b, (1, DEPTH, 64)),
        out_map,
        out_map.stored_in(workspace),
        offsets,
        tuple(map(np.int32, (m, n, k))),
        k_major,
        config,
    )


def launch_outer(a: nat.ArrayView, b: nat.ArrayView, offsets: nat.ArrayView, out: nat.ArrayView) -> None:
    """Starts `out[g] = a[start:end].T @ b[start:end]` on arrays that TMA can use, none of them empty."""
    kernel, (groups, m, n) = wgmma_grouped_outer, out.shape
    grid = min(nat.current_device().sm_count, groups * -(-m // kernel.ROWS) * -(-n // kernel.COLUMNS))
    maps = *(nat.TensorMap(each, (kernel.DEPTH, 64)) for each in (a, b)), nat.TensorMap(out, (1, 64, 64), padded=True)
    kernel.outer.configure(grid, kernel.THREADS, dependent=True)(
        *maps, offsets, tuple(map(np.int32, (a.shape[0], m, n)))
    )


def grouped_matmul(a: Any, b: Any, offsets: Any, out: Any = None, *, stream: Any = None) -> Any:
    """Computes the grouped GEMM `out[start:end] = a[start:end] @ b[g]` for each group g, and returns `out`.

    Group g runs from the end of the previous group to `offsets[g]`.

    `a` is (M, K) and `b` is (groups, K, N), stored by rows or by columns, both bfloat16 or both float16. `offsets`
    holds int32 or int64 on the GPU, as `offs` of PyTorch's `grouped_mm` does. A group may have any size, also 0.
    Rows past the last group become zeros. An offset counts as no less than the one before it, and no more than M.

    Each call takes a workspace of 256 B for each SM from the allocator of `a`'s library. In a captured graph, the
    workspace belongs to the graph.
    """
    if is_for_pytorch(a, b):
        from . import pytorch_calls

        return pytorch_calls.grouped_matmul(a, b, offsets, out, stream)
    a_view = operands.view("a", a, operands.HALVES, [2], stream)
    b_view = operands.view("b", b, [a_view.dtype], [3], stream)
    ends = operands.view("offsets", offsets, ["int32", "int64"], [1], stream)
    (m, k), (groups, depth, n) = a_view.shape, b_view.shape
    if depth != k or ends.shape != (groups,):
        raise operands.OperandError(
            "grouped_matmul takes the shapes (M, K), (groups, K, N) and (groups,), "
            f"not {a_view.shape}, {b_view.shape} and {ends.shape}."
        )
    if m and n and not (k and groups):
        raise operands.OperandError(f"`b` has the shape {b_view.shape}, so there is nothing to multiply `a` by.")
    out, out_view = operands.output(out, (m, n), a_view.dtype, stream, a=a_view, b=b_view, offsets=ends)
    if m and n:
        by_columns = b_view.transpose(0, 2, 1)
        operands.require_rows(a=a_view, b=by_columns if operands.has_rows(by_columns) else b_view, out=out_view)
        operands.require_hopper("grouped_matmul", a=a_view, b=b_view, offsets=ends, out=out_view)
        launch(a_view, b_view, ends, out_view, stream)
    return out
