"""An end for a GEMM's epilogue that reduces each row of a tile, in place of storing the tile.

It is written in the language of kernels, so you can copy it and change it.
"""

from typing import Any, NamedTuple

import numpy as np

from .._api.jit import jit
from .._numba.types import Constant
from . import fragments

__all__ = ["Partials", "of_rows", "put"]

_in_32_bits: Any = jit(device=True, forceinline=True, default_bits=32)


class Partials(NamedTuple):
    """Where each row of each tile leaves its result. A later kernel combines those of one row.

    Attributes:
        values: An array of (batch, rows, tiles across).
        columns: The same of int32, for the column of each value. Only "argmin" and "argmax" use it.
        shape: The batches, rows and columns of the whole product.
        identity: What stands in for elements beyond the last column. It must leave any result as it is.
    """

    values: Any
    columns: Any
    shape: Any
    identity: Any


@_in_32_bits
def of_rows(matrix: Any, op: Constant) -> tuple[Any, Any]:
    """Returns a column with the result of each row, and one with its position there, or None.

    `op` is "sum", "max", "min", "logsumexp", "argmax", "argmin", or an associative function of two numbers. As in
    NumPy, the position is that of the first extreme, and a NaN wins.
    """
    if op == "sum":
        return matrix.sum(axis=1, keepdims=True), None
    if op == "logsumexp":
        peak = matrix.max(axis=1, keepdims=True)
        shift = np.where(np.isfinite(peak), peak, 0)
        return np.log(np.exp(matrix - shift).sum(axis=1, keepdims=True)) + shift, None
    if op not in ("max", "min", "argmax", "argmin"):
        return matrix.reduce(op, 1, keepdims=True), None
    extreme = matrix.max(axis=1, keepdims=True) if op in ("max", "argmax") else matrix.min(axis=1, keepdims=True)
    if op in ("max", "min"):
        return extreme, None
    # This takes fewer instructions than `argmin`, which carries a position through each comparison.
    places = fragments.column_indices(matrix.shape[1], layout=matrix.layout)
    first = np.where(matrix == extreme, places, matrix.shape[1]).min(axis=1, keepdims=True)
    if np.isnan(extreme).any_in_warp():
        first = np.minimum(first, np.where(np.isnan(matrix), places, matrix.shape[1]).min(axis=1, keepdims=True))
    return extreme, first


@_in_32_bits
def put(partials: Partials, origin: tuple[int, int, int], matrix: Any, op: Constant) -> None:
    """Reduces the rows of a tile by `op`, as `of_rows` does. Its `origin` is its batch, first row and first column."""
    batch, top, left = origin
    rest, kept = np.int32(partials.shape[2] - left), matrix.astype(partials.values.dtype)
    # Reduced in each branch, since the compiler would otherwise mask every tile.
    values, places = of_rows(kept, op) if rest >= matrix.shape[1] else of_rows(kept.mask(rest, partials.identity), op)
    values.store(partials.values[batch], (top, left // matrix.shape[1]))
    if op in ("argmax", "argmin"):
        (places + left).store(partials.columns[batch], (top, left // matrix.shape[1]))
