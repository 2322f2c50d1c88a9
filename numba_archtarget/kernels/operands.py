"""What the functions of this package check of their arrays, and how they allocate a result."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

import numba_archtarget as nat

ALIGNMENT = 16  # TMA's, in bytes, of an address and of each stride but the last
MAX_LENGTH = 2**31 - 1024  # of an axis: TMA's coordinates are int32, and a tile may reach past the end
HALVES = ("bfloat16", "float16")


class OperandError(nat.LaunchError, ValueError):
    """A function of `kernels` does not take these arrays. The message names the argument and the rule it breaks."""


def view(
    name: str, array: Any, dtypes: Collection[str] | None, ranks: Collection[int], stream: Any = None
) -> nat.ArrayView:
    """The view of an array on the GPU that has one of these element types (None: any) and numbers of axes."""
    try:
        seen = nat.ArrayView.of(array, stream)
    except TypeError as error:
        raise OperandError(f"`{name}` is a {type(array).__name__}, not an array that a kernel reads. {error}") from None
    if seen.on_host:
        raise OperandError(f"`{name}` is in host memory. Copy it to the GPU first.")
    if dtypes is not None and seen.dtype not in dtypes:
        raise OperandError(f"`{name}` holds {seen.dtype}, but must hold {' or '.join(dtypes)}.")
    if seen.ndim not in ranks:
        counts = f"{min(ranks)} to {max(ranks)}" if len(ranks) > 3 else " or ".join(map(str, ranks))
        raise OperandError(f"`{name}` has the shape {seen.shape}, but must have {counts} axes.")
    if max(seen.shape, default=0) > MAX_LENGTH:
        raise OperandError(f"`{name}` has the shape {seen.shape}, but an axis holds at most {MAX_LENGTH} elements.")
    return seen


def view_of_shape(name: str, array: Any, dtype: str, shape: tuple[int, ...], stream: Any) -> nat.ArrayView:
    seen = view(name, array, [dtype], [len(shape)], stream)
    if seen.shape != shape:
        raise OperandError(f"`{name}` has the shape {seen.shape}, but must have the shape {shape}.")
    return seen


def scratch(shape: tuple[int, ...], dtype: str, like: Any, stream: Any) -> nat.ArrayView:
    """A contiguous array in a workspace, for launches with `like` on this stream."""
    element = element_of(dtype)
    strides = tuple(element.itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    memory = nat.workspace(shape[0] * strides[0], like, stream=stream)
    return dataclasses.replace(memory, shape=shape, strides=strides, element=element)


@functools.cache
def element_of(dtype: str) -> Any:
    """The `element` of a view that holds the type of this name."""
    return nat.ArrayView.of(np.empty(0, f"V{_itemsize(dtype)}")).view(dtype).element


def reals_of(dtype: str) -> int:
    return 2 if dtype.startswith("complex") else 1


def rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


def _itemsize(dtype: str) -> int:
    return 1 if dtype.startswith("float8") else 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize


def has_rows(array: nat.ArrayView, alignment: int = ALIGNMENT) -> bool:
    """Whether TMA, or what needs only this `alignment`, can read the array with its axes in this order."""
    shape, strides = array.shape, array.strides
    for axis in range(len(shape) - 1):
        if shape[axis] != 1 and (strides[axis] < 0 or strides[axis] % alignment):
            return False
    return (shape[-1] == 1 or strides[-1] == array.element.itemsize) and array.address % alignment == 0


def require_rows(**arrays: nat.ArrayView) -> None:
    """Refuses, by its keyword, an array that TMA cannot read."""
    for name, array in arrays.items():
        if 0 not in array.shape and not has_rows(array):
            raise OperandError(
                f"`{name}` has the shape {array.shape}, strides of {array.strides} B and the address "
                f"{array.address:#x}. TMA needs adjacent elements in each row, and an address and other strides that "
                f"are multiples of {ALIGNMENT} B and not negative. Copy it into an array whose rows are padded to a "
                f"multiple of {ALIGNMENT // array.itemsize} elements."
            )


def _require_whole_rows(out: nat.ArrayView, name: str) -> None:
    """Refuses a caller's `out` whose neighbours TMA would overwrite. Those of a new array are its own padding."""
    width = out.shape[-2] if out.strides[-2] == out.itemsize and not has_rows(out) else out.shape[-1]
    if 0 not in out.shape and width * out.itemsize % ALIGNMENT:
        raise OperandError(
            f"`{name}` has {width} adjacent elements of {out.itemsize} B, but TMA writes {ALIGNMENT} B at a time, and "
            f"so would overwrite what follows them. Leave it out, or pad to a multiple of {ALIGNMENT // out.itemsize}."
        )


def require_hopper(what: str, **arrays: nat.ArrayView) -> None:
    """Refuses a current device that is not a Hopper GPU, or does not hold the arrays."""
    device = nat.current_device()
    if device.capability != (9, 0):
        major, minor = device.capability
        raise nat.LaunchError(
            f"{what} is written for sm_90a, but the {device.name} has compute capability {major}.{minor}."
        )
    require_on(device, **arrays)


def require_on(device: Any, **arrays: nat.ArrayView) -> None:
    for name, array in arrays.items():
        if array.device not in (None, device.index):
            raise OperandError(
                f"`{name}` is on GPU {array.device}, but the current one is GPU {device.index}. "
                "Move the array, or make its GPU current."
            )


def output(
    out: Any, shape: tuple[int, ...], dtype: str, stream: Any = None, name: str = "out", /, **inputs: nat.ArrayView
) -> tuple[Any, nat.ArrayView]:
    """A result for TMA to write, and its view: `out` once it is checked, or else a new array like the first input."""
    if out is None:
        out = empty(next(iter(inputs.values())), shape, dtype, stream)
        return out, nat.ArrayView.of(out)
    seen = view(name, out, [dtype], [len(shape)], stream)
    require_writable(seen, shape, name, **inputs)
    _require_whole_rows(seen, name)
    return out, seen


def require_writable(out: nat.ArrayView, shape: tuple[int, ...], name: str = "out", /, **inputs: nat.ArrayView) -> None:
    if out.shape != shape:
        raise OperandError(f"`{name}` has the shape {out.shape}, but the result has the shape {shape}.")
    if out.readonly:
        raise OperandError(f"`{name}` is read-only.")
    if 0 not in shape and not _is_distinct(out.shape, out.strides, out.itemsize):
        raise OperandError(
            f"Elements of `{name}` share memory: it has the shape {shape} and strides of {out.strides} B."
        )
    for other, array in inputs.items():
        if overlap(out, array):
            raise OperandError(
                f"`{name}` overlaps `{other}`, which is still read while it is written. Use another array."
            )


def empty(like: Any, shape: Sequence[int], dtype: str, stream: Any = None, for_tma: bool = True) -> Any:
    """A new array of PyTorch or CuPy if `like` is or views one, else of Numba. `for_tma` pads its rows."""
    step = ALIGNMENT // _itemsize(dtype) if for_tma else 1
    padded = (*shape[:-1], *(rounded_up(width, step) for width in shape[-1:]))
    try:
        array = nat.ArrayView.empty_like(like, padded, dtype, stream)
    except nat.LaunchError as error:
        if not isinstance(error, ValueError):  # as the refusal of an element type is
            raise
        raise OperandError(str(error)) from None
    return array if padded == tuple(shape) else array[(slice(None),) * (len(shape) - 1) + (slice(shape[-1]),)]


@functools.lru_cache(maxsize=256)
def _is_distinct(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    """Whether each axis steps over all that the axes with smaller strides reach."""
    covered = itemsize
    for stride, length in sorted((abs(stride), n) for n, stride in zip(shape, strides, strict=True) if n > 1):
        if stride < covered:
            return False
        covered += (length - 1) * stride
    return True


def overlap(first: nat.ArrayView, second: nat.ArrayView) -> bool:
    """Whether two arrays share an element. Different columns of one matrix do not."""
    low, high = (first, second) if first.address <= second.address else (second, first)
    if 0 in low.shape + high.shape or high.address - low.address >= reach(low)[1] + reach(high)[0]:
        return False
    return np.shares_memory(_stand_in(first), _stand_in(second))


def reach(array: nat.ArrayView) -> tuple[int, int]:
    """How many bytes of the array lie before its address, and how many from there on."""
    before, after = 0, array.itemsize
    for length, stride in zip(array.shape, array.strides, strict=True):
        if (step := (length - 1) * stride) < 0:
            before -= step
        else:
            after += step
    return before, after


def _stand_in(array: nat.ArrayView) -> np.ndarray:
    """A NumPy array with the same addresses, which is never read."""
    layout = {"shape": array.shape, "strides": array.strides, "typestr": f"|V{array.itemsize}", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__={**layout, "data": (array.address, True)}))
