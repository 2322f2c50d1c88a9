"""Plans a GEMM whose epilogue reduces: the product into partial results, and the kernels that combine those."""

from collections.abc import Callable
from typing import Any, cast

import numba_archtarget as nat

from . import gemm_plan
from .fold_partials import RUN, THREADS, fold
from .gemm_layout import flipped, merge_batches
from .operands import element_of
from .planning import Planning, Run, at
from .reduction import WIDTH, Reduction, partials_at

_Fold = Callable[[int, int, Any], None]  # of the addresses of the workspace and of `out`, and the stream


def plan(a: nat.ArrayView, b: nat.ArrayView, out: nat.ArrayView, options: gemm_plan.Options, planning: Planning) -> Run:
    """The arrays have passed `gemm_arguments.check`, and `out` is not empty."""
    reduction, (*batch, rows) = cast(Reduction, options.reduction), out.shape
    of_columns = reduction.of_columns(out.ndim + 1)
    length = a.shape[-2] if of_columns else b.shape[-1]
    count, element = -(-length // WIDTH), element_of("float64" if a.dtype == "float64" else "float32")
    held = planning.reserve((*batch, 2, max(count, 1), rows), element, stream_of=out)
    # The product as the GEMM's planners see it. They use only its shape and the steps between its batches.
    product = held.with_layout((*batch, rows, length), (*held.strides[:-3], 0, held.itemsize))
    options = options._replace(reduction=reduction._replace(axis=-1 - of_columns))
    multiply = length and gemm_plan.plan(a, b, flipped(product) if of_columns else product, options, planning)
    folds = _plan_folds(held, count, out, reduction, planning)

    def run(workspace: nat.ArrayView, a: int, b: int, c: int, stream: Any, *finishing: Any) -> None:
        if multiply:
            multiply(workspace, a, b, workspace.address + held.address, stream, *finishing)
        for each in folds:
            each(workspace.address, c, stream)

    return run


def _plan_folds(
    held: nat.ArrayView, count: int, out: nat.ArrayView, reduction: Reduction, planning: Planning
) -> list[_Fold]:
    """Each launch makes the `count` partial results of a row `RUN` times fewer, and the last ones write `out`."""
    *batch, _, _, rows = held.shape
    runs = max(1, -(-count // RUN))
    is_last = runs == 1
    target = out if is_last else planning.reserve((*batch, 2, runs, rows), held.element, stream_of=out)
    by_batch = [
        each.with_layout((*batch, rows, 1), (*each.strides[: len(batch)], each.strides[-1], 0))
        for each in (held, target)
    ]
    (source, result), offsets = merge_batches(by_batch)
    batches = source.shape[0]
    reading = partials_at(source.with_layout((batches, rows, max(count, 1)), source.strides), count, reduction)
    writing = None if is_last else partials_at(result, runs, reduction)
    launcher = planning.launcher(fold, batches * -(-rows // THREADS) * runs, THREADS)

    def launch(workspace: int, address: int, stream: Any) -> None:
        for read, written in offsets:
            if writing is None:
                whole = at(result, address + written)
                values, columns = (None, whole) if reduction.gives_indices else (whole, None)
            else:
                values, columns, *_ = writing(workspace + target.address + written)
            partials = reading(workspace + held.address + read)
            launcher(stream)(partials, values, columns if reduction.gives_indices else None, reduction.op)

    return [launch] if is_last else [launch, *_plan_folds(target, runs, out, reduction, planning)]
