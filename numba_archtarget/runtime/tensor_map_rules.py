"""The rules of `cuTensorMapEncodeTiled`, in words. Nothing here needs a GPU."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from .._model.dtypes import Element
from .._model.parameters import SWIZZLES
from ..errors import LaunchError

L2_PROMOTIONS = (0, 64, 128, 256)
ALIGNMENT = 16
_MAX_DIMENSIONS = 5
_MAX_LENGTH = 2**31  # CUDA 13.0's driver encodes up to 2**32, which the GPU takes for an illegal instruction
_MAX_STRIDE = 2**40
_MAX_BOX_LENGTH = 256
_MAX_BOX_BYTES = 228 * 1024
_MAX_STEP = 8
_ADDRESS_BITS = 57
_LARGE_BYTES = 128 * 1024


class TensorMapError(LaunchError, ValueError):
    """TMA cannot describe this array with this box."""


class Geometry(NamedTuple):
    """All of a tensor map but its address. Tuples are in the array's order, and strides in bytes."""

    element: Element
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    steps: tuple[int, ...]
    swizzle: int
    l2_promotion: int
    fill_nan: bool

    @property
    def is_large_and_dense(self) -> bool:
        """Whether the array fills at least 128 KiB, with no gaps and no overlap."""
        covered = self.element.itemsize
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length > 1 and stride != covered:
                return False
            covered *= length
        return covered >= _LARGE_BYTES


def check(geometry: Geometry) -> None:
    """Raise an error that lists every rule that is broken."""
    if faults := list(_structure_faults(geometry)) or [
        *_array_faults(geometry),
        *_known_box_faults(geometry.element, geometry.box, geometry.steps, geometry.swizzle),
    ]:
        raise TensorMapError(
            f"No tensor map describes a {geometry.element} array of shape {geometry.shape} with the box "
            f"{geometry.box}:" + "".join(f"\n  - {fault}" for fault in faults)
        )


def overrun(geometry: Geometry) -> str | None:
    """Why a store through this map would write outside its array, if it would, in words that follow "a tensor map"."""
    itemsize, width = geometry.element.itemsize, geometry.shape[-1]
    if not (extra := -width * itemsize % ALIGNMENT):
        return None
    return (
        f"whose rows hold {width} elements of {itemsize} B. TMA stores {ALIGNMENT} B at a time, so it would overwrite "
        f"the {extra} B after each row. Make the rows a multiple of {ALIGNMENT // itemsize} elements, or pass "
        "padded=True to TensorMap if those bytes are padding."
    )


def check_address(address: int) -> None:
    if address % ALIGNMENT:
        raise TensorMapError(
            f"The array's address {address:#x} is not a multiple of {ALIGNMENT}, as a tensor map's must be. "
            f"Start a slice at a multiple of {ALIGNMENT} B."
        )
    if address >> _ADDRESS_BITS:
        raise TensorMapError(f"{address:#x} is not an address on a GPU: those have at most {_ADDRESS_BITS} bits.")


def _structure_faults(geometry: Geometry) -> Iterator[str]:
    ndim = len(geometry.shape)
    if not 1 <= ndim <= _MAX_DIMENSIONS:
        yield f"the array has {ndim} dimensions, and TMA takes 1 to {_MAX_DIMENSIONS}"
    for name, values in (("box", geometry.box), ("steps", geometry.steps)):
        if len(values) != ndim:
            yield f"the {name} {values} must have one entry for each of the array's {ndim} dimensions"
            break
    if geometry.element.tensor_map_code is None:
        yield f"TMA has no element type {geometry.element}; view the array as integers or floats"


def _array_faults(geometry: Geometry) -> Iterator[str]:
    element, shape, strides = geometry.element, geometry.shape, geometry.strides
    for axis, length in enumerate(shape):
        most = _MAX_LENGTH // (element.tensor_map_parts if axis == len(shape) - 1 else 1)
        if not 1 <= length <= most:
            yield f"axis {axis} has length {length}, outside 1 to 2**{most.bit_length() - 1}"
    if strides[-1] != element.itemsize and shape[-1] != 1:
        yield (
            f"the last axis has stride {strides[-1]} B, but its {element.itemsize} B elements must be adjacent; "
            "describe the transposed array, or make a contiguous copy"
        )
    for axis, stride in enumerate(strides[:-1]):
        if shape[axis] == 1:
            continue  # never stepped over, so the encoder is given a stride that it likes
        name = "row stride" if axis == len(shape) - 2 else f"axis {axis}'s stride"
        if not 0 <= stride < _MAX_STRIDE:
            yield f"{name} {stride} B is outside 0 to 2**40 - 1"
        elif stride % ALIGNMENT:
            padded = -(-stride // ALIGNMENT) * ALIGNMENT
            yield f"{name} {stride} B is not a multiple of {ALIGNMENT}; pad it to {padded} B"
    if geometry.fill_nan and not (element.is_float and element.itemsize > 1):
        yield f"fill_nan needs floats of 16 bits or more, not {element}"
    if geometry.l2_promotion not in L2_PROMOTIONS:
        yield f"l2_promotion is 64, 128 or 256 B, or 0 for none, not {geometry.l2_promotion!r}"


@functools.lru_cache(maxsize=256)  # arrays of ever new shapes meet the same few boxes
def _known_box_faults(*box_facts: Any) -> tuple[str, ...]:
    return tuple(_box_faults(*box_facts))


def _box_faults(element: Element, box: tuple[int, ...], steps: tuple[int, ...], swizzle: int) -> Iterator[str]:
    for axis, (length, step) in enumerate(zip(box, steps, strict=True)):
        most = _MAX_BOX_LENGTH // (element.tensor_map_parts if axis == len(box) - 1 else 1)
        if not 1 <= step <= _MAX_STEP:
            yield f"axis {axis} has step {step}, outside 1 to {_MAX_STEP}"
        elif not 1 <= length * step <= most:
            yield f"the box spans {length * step} elements of axis {axis}, outside 1 to {most}"
    if steps[-1] != 1:
        yield f"the last axis has step {steps[-1]}, but TMA cannot skip elements within a row"
    row_bytes = box[-1] * element.itemsize
    if row_bytes % ALIGNMENT:
        yield f"a row of the box takes {row_bytes} B, which is not a multiple of {ALIGNMENT}"
    if swizzle not in SWIZZLES:
        yield f"the swizzle is 32, 64 or 128 B, or 0 for none, not {swizzle!r}"
    elif 0 < swizzle < row_bytes:
        yield f"a row of the box takes {row_bytes} B, more than the {swizzle} B swizzle spans; narrow the box"
    if (box_bytes := math.prod(box) * element.itemsize) > _MAX_BOX_BYTES:
        yield f"the box takes {box_bytes} B, more than the {_MAX_BOX_BYTES} B of an SM's shared memory"
