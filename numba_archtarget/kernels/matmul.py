"""`matmul`: checks its arguments, and plans the launches once for each layout of them."""

import numbers
import os
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

import numba_archtarget as nat

from . import mma_plan, operands, wgmma_plan
from .gemm_layout import canonicalize
from .operands import HALVES, OperandError

FP8 = ("float8_e4m3", "float8_e5m2")
_RESULTS = (*HALVES, "float32")
_RANKS = range(2, 9)
_LAYOUTS_KEPT = 1024
_NO_SCALES: tuple[Any, ...] = None, None, None
_peek = nat.ArrayView.peek  # much quicker than a whole view of a PyTorch tensor


class _Plan(NamedTuple):
    """How to multiply any arrays of three layouts. It keeps none of them alive."""

    device: Any
    spans: tuple[int, ...]  # the bytes from each array's address to its end
    run: Callable[..., None]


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
    """Returns `a @ b` for (..., M, K) and (..., K, N) in bf16, fp16 or fp8, with leading axes broadcast as in NumPy.

    `scale_a` and `scale_b` are numbers, or float32 arrays with one element, or with one for each row of `a` or column
    of `b`. fp8 partial sums are promoted to a float32 accumulator after every 128 terms, unless `fast_accumulation`
    leaves them in the tensor cores. `config` replaces the tiling that would be chosen.

    The device function `epilogue(x, row, column, *epilogue_args)` maps each scaled float32 sum to what is stored.
    """
    (a, a_address, a_layout), (b, b_address, b_layout) = _peek(a, stream), _peek(b, stream)
    is_new = out is None
    if is_new:
        key = a_layout, b_layout, out_dtype
        shape, dtype = _results.get(key) or _remember(_results, key, _result(a, b, out_dtype))
        out = operands.empty(a, shape, dtype, stream)
    c, c_address, c_layout = _peek(out, stream)
    scales, scales_rows = _NO_SCALES, False
    if scale_a is not None or scale_b is not None:
        scales = _scales(scale_a, scale_b, c.shape, stream)
        scales_rows = scales[1] is not None and scales[1].ndim > 0
    if epilogue is not None or epilogue_args:
        _check_epilogue(epilogue, epilogue_args)
    options = out_dtype, fast_accumulation, epilogue is not None, scales_rows, is_new, config
    misalignment = (a_address | b_address | c_address) % operands.ALIGNMENT
    plan_key = a_layout, b_layout, c_layout, misalignment, options, os.environ.get("NUMBA_CUDA_FORCE_CC")
    plan = _plans.get(plan_key)
    if plan is None or plan.device is not nat.current_device():
        plan = _remember(
            _plans, plan_key, _plan(nat.ArrayView.of(a), nat.ArrayView.of(b), nat.ArrayView.of(c), *options)
        )
    a_bytes, b_bytes, c_bytes = plan.spans
    if -c_bytes < c_address - a_address < a_bytes or -c_bytes < c_address - b_address < b_bytes:
        result = nat.ArrayView.of(c)  # the ranges meet, so see whether elements do
        operands.require_writable(result, result.shape, a=nat.ArrayView.of(a), b=nat.ArrayView.of(b))
    plan.run(a_address, b_address, c_address, stream, *scales, tuple(epilogue_args), epilogue)
    return out


def _remember(cache: dict[Hashable, Any], key: Hashable, value: Any) -> Any:
    if len(cache) >= _LAYOUTS_KEPT:
        cache.clear()
    cache[key] = value
    return value


def _result(a: Any, b: Any, out_dtype: Any) -> tuple[tuple[int, ...], str]:
    """The shape and the type of `a @ b`, once both are checked."""
    a = operands.view("a", a, (*HALVES, *FP8), _RANKS)
    b = operands.view("b", b, FP8 if a.dtype in FP8 else [a.dtype], _RANKS)
    return _result_shape(a, b), _result_type(a, out_dtype)


def _result_shape(a: nat.ArrayView, b: nat.ArrayView) -> tuple[int, ...]:
    if a.shape[-1] != b.shape[-2]:
        hint = " For `a @ b.T`, pass b.T." * (a.shape[-1] == b.shape[-1])
        raise OperandError(
            f"matmul takes (..., M, K) and (..., K, N), but the shapes are {a.shape} and {b.shape}.{hint}"
        )
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise OperandError(f"The leading axes of the shapes {a.shape} and {b.shape} do not broadcast.") from None
    return *batch, a.shape[-2], b.shape[-1]


def _result_type(a: nat.ArrayView, out_dtype: Any) -> str:
    if out_dtype is None:
        return a.dtype if a.dtype in HALVES else "bfloat16"
    name = np.dtype(out_dtype).name if isinstance(out_dtype, type) else str(out_dtype).strip().lower()
    name = name.removeprefix("torch.").removeprefix("__nv_")
    if name not in _RESULTS:
        raise OperandError(f"`out_dtype` is {' or '.join(_RESULTS)}, not {out_dtype}.")
    return name


def _check_epilogue(epilogue: Any, arguments: Any) -> None:
    if not hasattr(epilogue, "py_func"):
        raise OperandError(
            f"`epilogue` is a device function of (x, row, column, *epilogue_args), not {epilogue!r}. "
            "Decorate it with nat.jit(device=True)."
        )
    if not isinstance(arguments, tuple | list):
        raise OperandError(f"`epilogue_args` is a tuple, not a {type(arguments).__name__}. Write (bias,).")


def _scales(scale_a: Any, scale_b: Any, shape: Sequence[int], stream: Any) -> tuple[Any, ...]:
    """The product of the scales that are numbers, then each array, of 0 or 1 axes, or None."""
    alpha = 1.0
    arrays: list[nat.ArrayView | None] = [None, None]
    for axis, (name, scale) in enumerate({"scale_a": scale_a, "scale_b": scale_b}.items()):
        if isinstance(scale, numbers.Real):
            alpha *= float(scale)
        elif scale is not None:
            view, length = operands.view(name, scale, ["float32"], [0, 1, 2], stream), (1, 1, *shape)[axis - 2]
            wanted = (1, length) if axis else (length, 1)
            if set(view.shape) <= {1}:
                arrays[axis] = view.with_layout((), ())
            elif view.shape in (wanted, (length,)):
                arrays[axis] = view.with_layout((length,), (view.strides[-axis],))
            else:
                raise OperandError(
                    f"`{name}` has the shape {view.shape}, but must have one element or the shape {wanted}."
                )
    return alpha, *arrays


def _plan(
    a: nat.ArrayView,
    b: nat.ArrayView,
    out: nat.ArrayView,
    out_dtype: Any,
    fast_accumulation: bool,
    has_epilogue: bool,
    scales_rows: bool,
    is_new: bool,
    config: Any,
) -> _Plan:
    shape, dtype = _result(a, b, out_dtype)
    operands.view("out", out, _RESULTS if out_dtype is None else [dtype], _RANKS)
    operands.require_writable(out, shape, a=a, b=b)
    if 0 in shape:
        return _Plan(None, (0, 0, 0), lambda *arguments: None)
    layout = canonicalize(a, b, out, has_epilogue or scales_rows)
    device = nat.current_device()
    operands.require_on(device, a=a, b=b, out=out)
    if nat.has("wgmma"):
        if not is_new:
            operands.require_whole_rows(out)
        launch = wgmma_plan.plan(layout, device, config, a.dtype in FP8 and not fast_accumulation, has_epilogue)
    else:
        launch = mma_plan.plan(layout, device, config)

    def run(a: int, b: int, c: int, stream: Any, alpha: Any, a_scale: Any, b_scale: Any, *epilogue: Any) -> None:
        for a_offset, b_offset, c_offset in layout.offsets:
            left, right = (a + a_offset, b + b_offset) if layout.k else (c, c)  # empty arrays may have no address
            if layout.swapped:
                launch(right, left, c + c_offset, stream, alpha, b_scale, a_scale, *epilogue)
            else:
                launch(left, right, c + c_offset, stream, alpha, a_scale, b_scale, *epilogue)

    spans = tuple(operands.reach(array, 1) for array in (a, b, out))
    is_plain = len(layout.offsets) == 1 and layout.k and not layout.swapped
    return _Plan(device, spans, launch if is_plain else run)
