"""`matmul`: checks its arguments, and plans the launches once for each layout of them."""

import numbers
import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import numba_archtarget as nat

from . import mma_plan, operands, wgmma_plan
from .arrangement import arrange
from .operands import HALVES, OperandError

FP8 = ("float8_e4m3", "float8_e5m2")
_RESULTS = (*HALVES, "float32")
_RANKS = range(2, 9)
_PLANS_KEPT = 1024
_NO_SCALES = (), (), ()

_plans: dict[tuple[Any, ...], tuple[Any, Callable[..., None]]] = {}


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
    """`a @ b` for (..., M, K) and (..., K, N) in bf16, fp16 or fp8, with leading axes broadcast as in NumPy.

    A scale is a number, or a float32 array of one element, of one for each row of `a` or for each column of `b`.
    fp8 sums are added up in float32 after every 128 terms, unless `fast_accumulation` leaves them in the tensor cores.
    The device function `epilogue(x, row, column, *epilogue_args)` maps each scaled float32 sum to what is stored.
    """
    left, right = nat.ArrayView.of(a, stream), nat.ArrayView.of(b, stream)
    if out is None:
        out = operands.empty(left, _result_shape(left, right), _result_type(left, out_dtype), stream)
    result = nat.ArrayView.of(out, stream)
    scales = _NO_SCALES if scale_a is None and scale_b is None else _scales(scale_a, scale_b, result, stream)
    if epilogue is not None or epilogue_args:
        _check_epilogue(epilogue, epilogue_args)
    options = out_dtype, fast_accumulation, epilogue is not None, any(view.ndim for view in scales[1]), config
    key = _layout(left), _layout(right), _layout(result), options, os.environ.get("NUMBA_CUDA_FORCE_CC")
    device, run = _plans.get(key, (None, None))
    if run is None or device != nat.current_device():
        if len(_plans) >= _PLANS_KEPT:
            _plans.clear()
        run = _plan(left, right, result, *options)
        _plans[key] = nat.current_device(), run
    run(left, right, result, stream, *scales, tuple(epilogue_args), epilogue)
    return out


def _layout(view: nat.ArrayView) -> tuple[Any, ...]:
    """All that a plan depends on."""
    place = view.address % operands.ALIGNMENT, view.device, view.on_host, view.readonly, view.current_stream
    return view.shape, view.strides, view.dtype, place


def _result_shape(a: nat.ArrayView, b: nat.ArrayView) -> tuple[int, ...]:
    if a.on_host or b.on_host or min(a.ndim, b.ndim) < 2:
        _check_inputs(a, b)
    if a.shape[-1] != b.shape[-2]:
        hint = " For `a @ b.T`, pass b.T." * (a.shape[-1] == b.shape[-1])
        raise OperandError(
            f"matmul takes (..., M, K) and (..., K, N), but the shapes are {a.shape} and {b.shape}.{hint}"
        )
    try:
        batch = a.shape[:-2] if b.ndim == 2 else np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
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


def _check_inputs(a: nat.ArrayView, b: nat.ArrayView) -> None:
    operands.view("a", a, (*HALVES, *FP8), _RANKS)
    operands.view("b", b, FP8 if a.dtype in FP8 else [a.dtype], _RANKS)


def _check_epilogue(epilogue: Any, arguments: Any) -> None:
    if not hasattr(epilogue, "py_func"):
        raise OperandError(
            f"`epilogue` is a device function of (x, row, column, *epilogue_args), not {epilogue!r}. "
            "Decorate it with nat.jit(device=True)."
        )
    if not isinstance(arguments, tuple | list):
        raise OperandError(f"`epilogue_args` is a tuple, not a {type(arguments).__name__}. Write (bias,).")


def _scales(scale_a: Any, scale_b: Any, out: nat.ArrayView, stream: Any) -> tuple[tuple[Any, ...], ...]:
    """The product of the scales that are numbers, and the two arrays, of 0 or 1 axes. Each is alone in a tuple, or absent."""
    alpha, arrays = 1.0, [(), ()]
    for axis, (name, scale) in enumerate({"scale_a": scale_a, "scale_b": scale_b}.items()):
        if isinstance(scale, numbers.Real):
            alpha *= float(scale)
        elif scale is not None:
            view, length = operands.view(name, scale, ["float32"], [0, 1, 2], stream), out.shape[axis - 2 :][0]
            wanted = (1, length) if axis else (length, 1)
            if set(view.shape) <= {1}:
                arrays[axis] = (view.with_layout((), ()),)
            elif view.shape in (wanted, (length,)):
                arrays[axis] = (view.with_layout((length,), (view.strides[-axis],)),)
            else:
                raise OperandError(
                    f"`{name}` has the shape {view.shape}, but must have one element or the shape {wanted}."
                )
    return (alpha,), *arrays


def _plan(
    a: nat.ArrayView,
    b: nat.ArrayView,
    out: nat.ArrayView,
    out_dtype: Any,
    fast_accumulation: bool,
    has_epilogue: bool,
    scales_rows: bool,
    config: Any,
) -> Callable[..., None]:
    """A function that launches the product of any arrays of these layouts. It keeps none of them alive."""
    _check_inputs(a, b)
    operands.view("out", out, _RESULTS if out_dtype is None else [_result_type(a, out_dtype)], _RANKS)
    operands.output(out, _result_shape(a, b), out.dtype, a=a, b=b)
    if 0 in out.shape:
        return lambda *arguments: None
    arranged = arrange(a, b, out, has_epilogue or scales_rows)
    device = nat.current_device()
    operands.require_on(device, a=a, b=b, out=out)
    if nat.has("wgmma"):
        launch = wgmma_plan.plan(arranged, device, config, a.dtype in FP8 and not fast_accumulation, has_epilogue)
    else:
        launch = mma_plan.plan(arranged, device, config)
    a_bytes, b_bytes, out_bytes = (x.itemsize + int(np.dot(np.subtract(x.shape, 1), x.strides)) for x in (a, b, out))

    def run(a: Any, b: Any, out: Any, stream: Any, alpha: Any, a_scale: Any, b_scale: Any, *epilogue: Any) -> None:
        if -out_bytes < out.address - a.address < a_bytes or -out_bytes < out.address - b.address < b_bytes:
            operands.output(out, out.shape, out.dtype, a=a, b=b)  # refuses them if elements overlap
        for a_offset, b_offset, out_offset in arranged.offsets:
            c = out.address + out_offset
            left, right = (a.address + a_offset, b.address + b_offset) if arranged.k else (c, c)
            if arranged.swapped:
                launch(right, left, c, stream, alpha, b_scale, a_scale, *epilogue)
            else:
                launch(left, right, c, stream, alpha, a_scale, b_scale, *epilogue)

    return run
