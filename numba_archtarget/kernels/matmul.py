"""`matmul`, which plans its launches once for each layout of its arguments."""

import os
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numba_archtarget as nat

from . import gemm_arguments, gemm_plan, operands, reduction_plan
from .dispatch import is_for_pytorch
from .operands import ALIGNMENT
from .planning import Planning, Run, at, remember
from .reduction import Reduction

_NO_SCALES: tuple[Any, ...] = None, None, None
_MEASURE = object()  # as the workspace: return its size, and launch nothing
_peek = nat.ArrayView.peek  # much quicker than a whole view of a PyTorch tensor


class _Plan(NamedTuple):
    """How to multiply any arrays of three layouts. It keeps none of them alive."""

    device: Any
    spans: tuple[int, ...]  # of each array, the bytes before its address and those from there on
    workspace_bytes: int
    run: Run


_plans: dict[Hashable, _Plan] = {}
_results: dict[Hashable, tuple[tuple[int, ...], str, bool]] = {}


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
    precision: str | None = None,
    workspace: Any = None,
    reduce: Any = None,
    axis: int = -1,
    identity: float | None = None,
) -> Any:
    """Returns `a @ b` for any shapes and strides that `numpy.matmul` takes.

    The operands are floats of 8 to 64 bits, complex numbers or 8-bit integers. float32 and complex64 keep float32's
    accuracy. `precision="float16x3"` and `"tf32"` trade it for speed, and `"float64"` sums exact products in float64.
    With `precision="int8"`, large float64 products are made of int8 products, with float64's accuracy.

    `scale_a` and `scale_b` are numbers, or float32 arrays with one element, or with one for each row of `a` or column
    of `b`. fp8 partial sums are promoted to a float32 accumulator after every 128 terms, unless `fast_accumulation`
    leaves them in the tensor cores. `config` replaces the tiling that would be chosen.

    The device function `epilogue(x, row, column, *epilogue_args)` maps each scaled sum to what is stored.

    With `reduce`, that matrix is never stored, and the result is its reduction along `axis`, which is -1 or -2. It is
    "sum", "max", "min", "logsumexp", "argmax" or "argmin", or an associative device function with its `identity`.

    A call that needs a workspace allocates it from `a`'s library, unless `workspace` is an array of at least
    `matmul_workspace_bytes` that nothing else uses until the call's work has ended.
    """
    is_scaled = scale_a is not None or scale_b is not None
    is_finished, is_padded = is_scaled or epilogue is not None, False
    finishers = is_finished and (scale_a, scale_b, *(epilogue_args if isinstance(epilogue_args, (tuple, list)) else ()))
    if is_for_pytorch(a, b, finishers) and workspace is not _MEASURE:
        from . import pytorch_calls

        finishing = {"scale_a": scale_a, "scale_b": scale_b, "epilogue": epilogue, "out_dtype": out_dtype}
        running = {"stream": stream, "config": config, "precision": precision, "workspace": workspace}
        reducing = {"reduce": reduce, "identity": identity, "axis": None if axis == -1 else axis}
        others = {
            "fast_accumulation": fast_accumulation or None,
            "epilogue_args": None if epilogue_args == () else epilogue_args,
        }
        given = {name: x for name, x in {**finishing, **running, **reducing, **others}.items() if x is not None}
        return pytorch_calls.matmul(a, b, out, given)
    (a, a_address, a_layout), (b, b_address, b_layout) = _peek(a, stream), _peek(b, stream)
    reduction = None if reduce is None and axis == -1 and identity is None else Reduction.of(reduce, axis, identity)
    if out is None:
        key = a_layout, b_layout, out_dtype, is_finished, precision, reduction
        shape, dtype, is_padded = _results.get(key) or remember(_results, key, _result(a, b, *key[2:]))
        out = operands.empty(a, shape, dtype, stream, is_padded)
    c, c_address, c_layout = _peek(out, stream)
    scales, scales_rows, scales_columns = _NO_SCALES, False, False
    if is_scaled:
        scales = gemm_arguments.scales(scale_a, scale_b, a, b, stream)
        scales_rows, scales_columns = (each is not None and each.ndim > 0 for each in scales[1:])
    if epilogue is not None or epilogue_args:
        gemm_arguments.check_epilogue(epilogue, epilogue_args)
    places = epilogue is not None, scales_rows, scales_columns
    options = out_dtype, is_finished, precision, fast_accumulation, *places, is_padded, config, reduction
    misalignments = a_address % ALIGNMENT, b_address % ALIGNMENT, c_address % ALIGNMENT
    plan_key = a_layout, b_layout, c_layout, misalignments, options, os.environ.get("NUMBA_CUDA_FORCE_CC")
    plan = _plans.get(plan_key)
    if plan is None or plan.device is not nat.current_device():
        plan = remember(
            _plans, plan_key, _plan(nat.ArrayView.of(a), nat.ArrayView.of(b), nat.ArrayView.of(c), *options)
        )
    if workspace is _MEASURE:
        return plan.workspace_bytes
    a_before, a_after, b_before, b_after, c_before, c_after = plan.spans
    c_start, c_end = c_address - c_before, c_address + c_after
    if (c_start < a_address + a_after and a_address - a_before < c_end) or (
        c_start < b_address + b_after and b_address - b_before < c_end
    ):
        result = nat.ArrayView.of(c)  # the ranges meet, so see whether elements do
        operands.require_writable(result, result.shape, a=nat.ArrayView.of(a), b=nat.ArrayView.of(b))
    if plan.workspace_bytes:
        workspace = _workspace(plan.workspace_bytes, workspace, a, b, c, stream)
    plan.run(workspace, a_address, b_address, c_address, stream, *scales, tuple(epilogue_args), epilogue)
    return out


def matmul_workspace_bytes(a: Any, b: Any, out: Any = None, **options: Any) -> int:
    """Returns the bytes of workspace that `matmul` needs with these arguments. It launches nothing."""
    return matmul(a, b, out, workspace=_MEASURE, **options)


def _workspace(nbytes: int, given: Any, a: Any, b: Any, out: Any, stream: Any) -> nat.ArrayView:
    if given is None:
        try:
            return nat.workspace(nbytes, a, b, out, stream=stream)
        except Exception as error:  # each library has its own for a lack of memory, and its users catch that one
            error.add_note(
                f"matmul could not get its workspace of {nbytes:,} B, and has written nothing. Free some memory, or "
                'multiply fewer rows at a time. For float32, precision="float64" needs less.'
            )
            raise
    a, b, out = map(nat.ArrayView.of, (a, b, out))
    address = gemm_arguments.workspace_address(given, nbytes, stream, a=a, b=b, out=out)
    return at(nat.workspace(0, a, b, out, stream=stream), address)  # which follows the arrays' stream


def _result(
    a: Any, b: Any, out_dtype: Any, is_finished: bool, precision: Any, reduction: Reduction | None
) -> tuple[tuple[int, ...], str, bool]:
    """The shape and the type of a new result, and whether its rows are padded, which only TMA's stores need."""
    shape, dtype = gemm_arguments.result(a, b, out_dtype, is_finished, reduction)
    held = nat.ArrayView.of(a).dtype
    is_wide = gemm_arguments.is_wide(held, gemm_arguments.precision(precision, held))
    return shape, dtype, shape != () and not is_wide and not reduction


def _plan(
    a: nat.ArrayView,
    b: nat.ArrayView,
    out: nat.ArrayView,
    out_dtype: Any,
    is_finished: bool,
    precision: Any,
    *rest: Any,
) -> _Plan:
    gemm_arguments.check(a, b, out, out_dtype, is_finished, reduction=rest[-1])
    options = gemm_plan.Options(gemm_arguments.precision(precision, a.dtype), *rest)
    if 0 in out.shape:
        return _Plan(None, (0,) * 6, 0, lambda *arguments: None)
    planning = Planning(nat.current_device())
    operands.require_on(planning.device, a=a, b=b, out=out)
    spans = *operands.reach(a), *operands.reach(b), *operands.reach(out)
    run = (reduction_plan if options.reduction else gemm_plan).plan(a, b, out, options, planning)
    return _Plan(planning.device, spans, planning.workspace_bytes, run)
