"""Reads a subscript of a tile or a fragment as NumPy does."""

from typing import NamedTuple

from numba.cuda import types

from ..._numba.constants import slices
from ...errors import CompileError
from .code import Value


class Pick(NamedTuple):
    """What a subscript takes of one axis."""

    start: Value | int
    length: int
    step: int = 1
    multiple: int = 1  # what the start is known to be a multiple of. For 0 it is 0.
    is_kept: bool = True  # False for an integer, which removes the axis


def _is_slice(item: Value) -> bool:
    return isinstance(item.type, types.BaseTuple) and len(item.type) > 0 and item.items[0].constant == slices.TAG


def picks(index: Value, shape: tuple[int, ...], what: object) -> list[Pick | None]:
    """A pick for each axis, in order, and None for each new axis."""
    items = index.items
    named = [item for item in items if item.type not in (types.none, types.ellipsis)]
    if len(named) > len(shape):
        raise CompileError(f"An element of {what} has {len(shape)} indices, not {len(named)}.")
    found: list[Pick | None] = []
    extents, unnamed = iter(shape), len(shape) - len(named)
    for item in items:
        if item.type == types.ellipsis:
            found += [Pick(0, next(extents), multiple=0) for _ in range(unnamed)]
            unnamed = 0
        else:
            found.append(None if item.type == types.none else _pick(item, next(extents), what))
    return [*found, *(Pick(0, extent, multiple=0) for extent in extents)]


def _pick(item: Value, extent: int, what: object) -> Pick:
    if isinstance(item.type, types.Integer):
        if item.constant is None:
            return Pick(item, 1, is_kept=False)
        if not -extent <= item.constant < extent:
            raise CompileError(f"The index {item.constant} is out of range for {what}.")
        return Pick(item.constant % extent, 1, 1, item.constant % extent, False)
    if not _is_slice(item):
        raise CompileError(f"{what} is indexed by integers and by slices that are written in place, not {item.type}.")
    _, *bounds, length, multiple = item.items
    if not all(bound.type == types.none or isinstance(bound.type, types.Integer) for bound in bounds):
        raise CompileError(f"The bounds of a slice of {what} are integers.")
    is_known = [bound.type == types.none or bound.constant is not None for bound in bounds]
    if all(is_known) and bounds[2].constant != 0:
        taken = range(extent)[slice(*(bound.constant for bound in bounds))]
        pick = Pick(taken.start, len(taken), taken.step, taken.start)
    elif length.constant is not None and is_known[2] and (step := bounds[2].constant) in (None, *range(1, extent)):
        pick = Pick(bounds[0], -(-length.constant // (step or 1)), step or 1, multiple.constant)
    else:
        raise CompileError(
            f"The length of a slice of {what} must be known at compile time. Use constant bounds, or write it as "
            "`start : start + 64` with a constant step above 0."
        )
    if not 0 < pick.length <= extent:
        raise CompileError(f"This slice takes {max(pick.length, 0)} of the {extent} along an axis of {what}.")
    return pick
