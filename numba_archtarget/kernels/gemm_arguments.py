"""What `matmul` checks of its arguments, and the shape and type of its result."""

import functools
import numbers
from typing import Any

import numpy as np

import numba_archtarget as nat

from . import operands
from .operands import HALVES, OperandError
from .planning import WORKSPACE_ALIGNMENT
from .reduction import Reduction

FP8 = ("float8_e4m3", "float8_e5m2")
BYTES = ("int8", "uint8")
SINGLES, DOUBLES = ("float32", "complex64"), ("float64", "complex128")
WIDE = (*SINGLES, *DOUBLES)
OPERAND_TYPES = (*HALVES, *FP8, *BYTES, *WIDE)
_PRECISIONS = {
    "tf32": ("float32",),
    "float16x3": SINGLES,
    "float64": WIDE,
    "int8": ("float64",),
}  # and the operands that each is for
_MIXABLE = {dtype: kind for kind in (FP8, BYTES) for dtype in kind}  # the types that `b` may have beside `a`'s
_FLOAT_RESULTS = (*HALVES, "float32")
_RANKS = range(1, 33)


def result(
    a: Any, b: Any, out_dtype: Any, is_finished: bool, reduction: Reduction | None = None
) -> tuple[tuple[int, ...], str]:
    """Checks the operands, and gives the result's shape and type. `is_finished` if there are scales or an epilogue."""
    ranks = _RANKS[1:] if reduction else _RANKS
    a = operands.view("a", a, OPERAND_TYPES, ranks)
    b = operands.view("b", b, _MIXABLE.get(a.dtype) or [a.dtype], ranks)
    if (is_finished or reduction) and a.dtype.startswith("complex"):
        raise OperandError(
            f"Scales, epilogues and `reduce` are for real sums, but `a` holds {a.dtype}. Apply them to the result."
        )
    if max(*a.shape, *b.shape) > (most := operands.MAX_LENGTH // operands.reals_of(a.dtype)):
        raise OperandError(f"The shapes are {a.shape} and {b.shape}, but a complex axis holds at most {most} elements.")
    shape, dtype = _result_shape(a, b), _result_type(a, out_dtype, _result_types(a.dtype, is_finished, reduction))
    return reduction.result_shape(shape) if reduction else shape, dtype


def check(
    a: nat.ArrayView,
    b: nat.ArrayView,
    out: nat.ArrayView,
    out_dtype: Any,
    is_finished: bool,
    reduction: Reduction | None,
) -> None:
    shape, dtype = result(a, b, out_dtype, is_finished, reduction)
    operands.view(
        "out", out, _result_types(a.dtype, is_finished, reduction) if out_dtype is None else [dtype], range(_RANKS.stop)
    )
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
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.ndim > 2 else a.shape[:-2]
    except ValueError:
        raise OperandError(f"The leading axes of the shapes {a.shape} and {b.shape} do not broadcast.") from None
    return *batch, *a.shape[-2:-1], *b.shape[1:][-1:]


@functools.lru_cache(maxsize=256)
def _result_types(dtype: str, is_finished: bool, reduction: Reduction | None) -> tuple[str, ...]:
    """The default comes first. Scales and epilogues give floats, which int32 would cut short in silence."""
    if reduction and reduction.gives_indices:
        return "int64", "int32"
    if reduction and dtype != "float64":
        return _FLOAT_RESULTS[::-1]
    if dtype in WIDE:
        return (dtype, *HALVES) if dtype == "float32" else (dtype,)
    if dtype in BYTES:
        return ("int32",) * (not is_finished) + _FLOAT_RESULTS[::-1]
    return tuple(sorted(_FLOAT_RESULTS, key=lambda name: name != dtype))


def type_name(dtype: Any) -> str:
    """The name of a type of NumPy, PyTorch or Numba, or of one that is given as text."""
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).strip().lower()
    return name.removeprefix("torch.").removeprefix("__nv_").replace("e4m3fn", "e4m3")


def _result_type(a: nat.ArrayView, out_dtype: Any, names: tuple[str, ...]) -> str:
    if out_dtype is None:
        return names[0]
    name = type_name(out_dtype)
    if name not in names:
        reason = " With scales, an epilogue or `reduce`, the sums are floats." * (name == "int32" and a.dtype in BYTES)
        raise OperandError(f"`out_dtype` is {' or '.join(sorted(names))}, not {out_dtype}.{reason}")
    return name


def precision(given: Any, dtype: str) -> str | None:
    name = None if given is None else str(given).strip().lower()
    if name is not None and name not in _PRECISIONS:
        raise OperandError(f"`precision` is None or one of {', '.join(map(repr, _PRECISIONS))}, not {given!r}.")
    if name and dtype not in _PRECISIONS[name]:
        raise OperandError(f"precision={name!r} is for {' or '.join(_PRECISIONS[name])}, but `a` holds {dtype}.")
    return name


def is_wide(dtype: str, precision: str | None) -> bool:
    """Whether the GEMM is one of those for types wider than tf32, whose stores need no TMA."""
    return dtype in WIDE and precision != "tf32"


def may_split(dtype: str, precision: str | None) -> bool:
    """Whether the operands may be multiplied as float16 halves."""
    return dtype in SINGLES and precision in (None, "float16x3")


def workspace_address(given: Any, nbytes: int, stream: Any, **arrays: nat.ArrayView) -> int:
    """Where `nbytes` start in the caller's workspace."""
    view = operands.view("workspace", given, None, [1], stream)
    held = view.shape[0] * view.itemsize
    if view.readonly or view.strides[0] != view.itemsize or view.address % WORKSPACE_ALIGNMENT:
        raise OperandError(
            f"`workspace` must be writable and contiguous, at an address that is a multiple of {WORKSPACE_ALIGNMENT}. "
            "Pass a whole new array."
        )
    if held < nbytes:
        raise OperandError(
            f"`workspace` has {held:,} B, but this call needs {nbytes:,} B, as matmul_workspace_bytes says."
        )
    operands.require_on(nat.current_device(), workspace=view)
    for name, array in arrays.items():
        if operands.overlap(view, array):
            raise OperandError(f"`workspace` overlaps `{name}`. Use another array.")
    return view.address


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
            dtypes = ["float32", *["float64"] * (type_name(a.dtype) == "float64")]
            view, length = operands.view(name, scale, dtypes, [0, 1, 2], stream), lengths[axis]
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
