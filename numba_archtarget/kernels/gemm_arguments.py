"""What `matmul` checks of its arguments, and the shape and type of its result."""

import numbers
from typing import Any

import numpy as np

import numba_archtarget as nat

from . import operands
from .operands import HALVES, OperandError

FP8 = ("float8_e4m3", "float8_e5m2")
BYTES = ("int8", "uint8")
_FLOAT_RESULTS = (*HALVES, "float32")
_RANKS = range(1, 33)


def result(a: Any, b: Any, out_dtype: Any, is_finished: bool) -> tuple[tuple[int, ...], str]:
    """The shape and the type of `a @ b`, once both are checked. `is_finished` if there are scales or an epilogue."""
    a = operands.view("a", a, (*HALVES, *FP8, *BYTES), _RANKS)
    b = operands.view("b", b, next((kind for kind in (FP8, BYTES) if a.dtype in kind), [a.dtype]), _RANKS)
    return _result_shape(a, b), _result_type(a, out_dtype, is_finished)


def check(a: nat.ArrayView, b: nat.ArrayView, out: nat.ArrayView, out_dtype: Any, is_finished: bool) -> None:
    shape, dtype = result(a, b, out_dtype, is_finished)
    operands.view("out", out, _result_types(a, is_finished) if out_dtype is None else [dtype], range(_RANKS.stop))
    operands.require_writable(out, shape, a=a, b=b)


def as_matrices(a: nat.ArrayView, b: nat.ArrayView, out: nat.ArrayView) -> list[nat.ArrayView]:
    """As in NumPy, a vector `a` is one row and a vector `b` one column. The result regains the axes that it lost."""
    if b.ndim == 1:
        b, out = (view.with_layout((*view.shape, 1), (*view.strides, 0)) for view in (b, out))
    if a.ndim == 1:
        a, out = (
            view.with_layout((*view.shape[:-1], 1, view.shape[-1]), (*view.strides[:-1], 0, view.strides[-1]))
            for view in (a, out)
        )
    return [a, b, out]


def _result_shape(a: nat.ArrayView, b: nat.ArrayView) -> tuple[int, ...]:
    if a.shape[-1] != b.shape[-2:][0]:
        hint = " For `a @ b.T`, pass b.T." * (a.shape[-1] == b.shape[-1])
        raise OperandError(
            f"matmul takes (..., M, K) and (..., K, N), but the shapes are {a.shape} and {b.shape}.{hint}"
        )
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise OperandError(f"The leading axes of the shapes {a.shape} and {b.shape} do not broadcast.") from None
    return *batch, *a.shape[-2:-1], *b.shape[1:][-1:]


def _result_types(a: nat.ArrayView, is_finished: bool) -> tuple[str, ...]:
    """The default comes first. Scales and epilogues give floats, which int32 would cut short in silence."""
    if a.dtype in BYTES:
        return ("int32",) * (not is_finished) + _FLOAT_RESULTS[::-1]
    return tuple(sorted(_FLOAT_RESULTS, key=lambda name: name != a.dtype))


def _result_type(a: nat.ArrayView, out_dtype: Any, is_finished: bool) -> str:
    names = _result_types(a, is_finished)
    if out_dtype is None:
        return names[0]
    name = np.dtype(out_dtype).name if isinstance(out_dtype, type) else str(out_dtype).strip().lower()
    name = name.removeprefix("torch.").removeprefix("__nv_")
    if name not in names:
        reason = " With scales or an epilogue, the sums are floats." * (name == "int32" and a.dtype in BYTES)
        raise OperandError(f"`out_dtype` is {' or '.join(sorted(names))}, not {out_dtype}.{reason}")
    return name


def check_epilogue(epilogue: Any, arguments: Any) -> None:
    if not hasattr(epilogue, "py_func"):
        raise OperandError(
            f"`epilogue` is a device function of (x, row, column, *epilogue_args), not {epilogue!r}. "
            "Decorate it with nat.jit(device=True)."
        )
    if not isinstance(arguments, tuple | list):
        raise OperandError(f"`epilogue_args` is a tuple, not a {type(arguments).__name__}. Write (bias,).")


def scales(scale_a: Any, scale_b: Any, a: Any, b: Any, stream: Any) -> tuple[Any, ...]:
    """The product of the scales that are numbers, then each array, of 0 or 1 axes, or None."""
    alpha, lengths = 1.0, (a.shape[-2] if len(a.shape) > 1 else 1, b.shape[-1] if len(b.shape) > 1 else 1)
    arrays: list[nat.ArrayView | None] = [None, None]
    for axis, (name, scale) in enumerate({"scale_a": scale_a, "scale_b": scale_b}.items()):
        if isinstance(scale, numbers.Real):
            alpha *= float(scale)
        elif scale is not None:
            view, length = operands.view(name, scale, ["float32"], [0, 1, 2], stream), lengths[axis]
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
