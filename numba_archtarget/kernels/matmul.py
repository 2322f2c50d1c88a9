"""`matmul`, which plans its launches once for each layout of its arguments."""

import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numba_archtarget as nat

from . import gemm_arguments, mma_plan, operands, staging, wgmma_plan
from .gemm_layout import GemmLayout, canonicalize
from .operands import ALIGNMENT

_LAYOUTS_KEPT = 1024
_NO_SCALES: tuple[Any, ...] = None, None, None
_peek = nat.ArrayView.peek  # much quicker than a whole view of a PyTorch tensor


class _Plan(NamedTuple):
    """How to multiply any arrays of three layouts. It keeps none of them alive."""

    device: Any
    spans: tuple[int, ...]  # of each array, the bytes before its address and those from there on
    workspace_bytes: int
    run: Callable[..., None]  # of the addresses of the workspace, if there is one, and of the arrays


_plans: dict[Hashable, _Plan] = {}
_results: dict[Hashable, tuple[tuple[int, ...], str]] = {}


def matmul(
    a: Any,
    b: Any,
    out: Any = None,
    *,
    scale_a: Any = None,
    scale_b: Any = None,
    fast_accumulation: bool = False,
    epilogue: Any = None,
    epilogue_args: Sequence[Any] = (),
    out_dtype: Any = None,
    stream: Any = None,
    config: Any = None,
) -> Any:
    """Returns `a @ b` in bf16, fp16, fp8 or int8, for any shapes and strides that `numpy.matmul` takes.

    An array that TMA cannot read or write in place is copied through a workspace.

    `scale_a` and `scale_b` are numbers, or float32 arrays with one element, or with one for each row of `a` or column
    of `b`. fp8 partial sums are promoted to a float32 accumulator after every 128 terms, unless `fast_accumulation`
    leaves them in the tensor cores. `config` replaces the tiling that would be chosen.

    The device function `epilogue(x, row, column, *epilogue_args)` maps each scaled float32 sum to what is stored.
    """
    (a, a_address, a_layout), (b, b_address, b_layout) = _peek(a, stream), _peek(b, stream)
    is_scaled = scale_a is not None or scale_b is not None
    is_finished, is_padded = is_scaled or epilogue is not None, False
    if out is None:
        key = a_layout, b_layout, out_dtype, is_finished
        shape, dtype = _results.get(key) or _remember(_results, key, gemm_arguments.result(a, b, *key[2:]))
        out, is_padded = operands.empty(a, shape, dtype, stream), shape != ()
    c, c_address, c_layout = _peek(out, stream)
    scales, scales_rows = _NO_SCALES, False
    if is_scaled:
        scales = gemm_arguments.scales(scale_a, scale_b, a, b, stream)
        scales_rows = scales[1] is not None and scales[1].ndim > 0
    if epilogue is not None or epilogue_args:
        gemm_arguments.check_epilogue(epilogue, epilogue_args)
    options = out_dtype, is_finished, fast_accumulation, epilogue is not None, scales_rows, is_padded, config
    misalignments = a_address % ALIGNMENT, b_address % ALIGNMENT, c_address % ALIGNMENT
    plan_key = a_layout, b_layout, c_layout, misalignments, options, os.environ.get("NUMBA_CUDA_FORCE_CC")
    plan = _plans.get(plan_key)
    if plan is None or plan.device is not nat.current_device():
        plan = _remember(
            _plans, plan_key, _plan(nat.ArrayView.of(a), nat.ArrayView.of(b), nat.ArrayView.of(c), *options)
        )
    a_before, a_after, b_before, b_after, c_before, c_after = plan.spans
    c_start, c_end = c_address - c_before, c_address + c_after
    if (c_start < a_address + a_after and a_address - a_before < c_end) or (
        c_start < b_address + b_after and b_address - b_before < c_end
    ):
        result = nat.ArrayView.of(c)  # the ranges meet, so see whether elements do
        operands.require_writable(result, result.shape, a=nat.ArrayView.of(a), b=nat.ArrayView.of(b))
    if plan.workspace_bytes:
        workspace = nat.workspace(plan.workspace_bytes, a, b, c, stream=stream)
        plan.run(workspace.address, a_address, b_address, c_address, stream, *scales, tuple(epilogue_args), epilogue)
    else:
        plan.run(a_address, b_address, c_address, stream, *scales, tuple(epilogue_args), epilogue)
    return out


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> Any:
    if len(cache) >= _LAYOUTS_KEPT:
        cache.clear()
    cache[key] = value
    return value


def _plan(
    a: nat.ArrayView,
    b: nat.ArrayView,
    out: nat.ArrayView,
    out_dtype: Any,
    is_finished: bool,
    fast_accumulation: bool,
    has_epilogue: bool,
    scales_rows: bool,
    is_padded: bool,
    config: Any,
) -> _Plan:
    gemm_arguments.check(a, b, out, out_dtype, is_finished)
    if 0 in out.shape:
        return _Plan(None, (0,) * 6, 0, lambda *arguments: None)
    device, has_wgmma = nat.current_device(), nat.has("wgmma")
    operands.require_on(device, a=a, b=b, out=out)
    spans = tuple(operands.reach(array, side) for array in (a, b, out) for side in (-1, 1))
    a, b, out = gemm_arguments.as_matrices(a, b, out)
    only_k_major = a.itemsize == 1  # wgmma transposes no other elements than those of 16 bits
    staged = (
        staging.stage_input(a, True if only_k_major else None, like=a),
        staging.stage_input(b, False if only_k_major else None, like=a),
        staging.stage_output(out, may_overrun=is_padded or not has_wgmma, like=a),
    )
    a, b, out = (each.view if each else view for each, view in zip(staged, (a, b, out), strict=True))
    layout = canonicalize(a, b, out, has_epilogue or scales_rows)
    if has_wgmma:
        promote = a.dtype in gemm_arguments.FP8 and not fast_accumulation
        launch = wgmma_plan.plan(layout, device, config, promote, has_epilogue)
    else:
        launch = mma_plan.plan(layout, device, config)
    run = _for_callers_arrays(launch, layout)
    workspace_bytes = sum(each.nbytes for each in staged if each)
    return _Plan(device, spans, workspace_bytes, staging.around(run, *staged) if workspace_bytes else run)


def _for_callers_arrays(launch: Callable[..., None], layout: GemmLayout) -> Callable[..., None]:
    """Undoes the canonical layout: the launch is repeated for outer axes, and may take the operands swapped."""

    def run(a: int, b: int, c: int, stream: Any, alpha: Any, a_scale: Any, b_scale: Any, *epilogue: Any) -> None:
        for a_offset, b_offset, c_offset in layout.offsets:
            left, right = (a + a_offset, b + b_offset) if layout.k else (c, c)  # empty arrays may have no address
            if layout.swapped:
                launch(right, left, c + c_offset, stream, alpha, b_scale, a_scale, *epilogue)
            else:
                launch(left, right, c + c_offset, stream, alpha, a_scale, b_scale, *epilogue)

    return launch if len(layout.offsets) == 1 and layout.k and not layout.swapped else run
