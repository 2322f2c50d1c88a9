"""What `matmul`'s arguments `reduce`, `axis` and `identity` mean, and the partial results that stand in for `out`."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import numba_archtarget as nat
from numba_archtarget.device.reductions import Partials

from .operands import OperandError, element_of
from .planning import at

WIDTH = 128  # of the tiles that leave a result for each of their rows
_IDENTITIES = {
    "sum": 0.0,
    "max": -math.inf,
    "min": math.inf,
    "logsumexp": -math.inf,
    "argmax": -math.inf,
    "argmin": math.inf,
}


class Reduction(NamedTuple):
    op: Any  # a name, or the user's device function
    axis: int
    identity: float

    @classmethod
    def of(cls, op: Any, axis: Any, identity: Any) -> "Reduction":
        if not isinstance(axis, numbers.Integral):
            raise OperandError(f"`axis` is -1 to reduce each row of the product, or -2 for each column, not {axis!r}.")
        if hasattr(op, "py_func"):
            if not isinstance(identity, numbers.Real):
                raise OperandError(
                    "With a function as `reduce`, `identity` is the number that changes no result, such as 1 for a "
                    f"product, not {identity!r}."
                )
            return cls(op, int(axis), float(identity))
        if (name := str(op).strip().lower()) not in _IDENTITIES:
            raise OperandError(
                f"`reduce` is {', '.join(map(repr, _IDENTITIES))}, or a function of two numbers that is decorated with "
                f"nat.jit(device=True), not {op!r}."
            )
        if identity is not None:
            raise OperandError(f"reduce={name!r} has its own identity. Leave `identity` out.")
        return cls(name, int(axis), _IDENTITIES[name])

    @property
    def gives_indices(self) -> bool:
        return self.op in ("argmax", "argmin")

    def of_columns(self, ndim: int) -> bool:
        return self.axis in (-2, ndim - 2)

    def result_shape(self, product: tuple[int, ...]) -> tuple[int, ...]:
        ndim = len(product)
        if self.axis not in (-1, -2, ndim - 1, ndim - 2):
            raise OperandError(f"`axis` is one of the last two axes of the product's shape {product}, not {self.axis}.")
        if not product[self.axis] and self.op in ("max", "min", "argmax", "argmin"):
            raise OperandError(f"Axis {self.axis} of the product's shape {product} is empty, so it has no {self.op}.")
        return *product[:-2], product[-1 if self.of_columns(ndim) else -2]


def partials_at(product: nat.ArrayView, count: int, reduction: Reduction) -> Callable[[int], Partials]:
    """A function of their address that gives `count` partial results for each row of a batch of products.

    Each batch holds its values, by columns, and then as many bytes for their indices.
    """
    (batch, rows, _), size = product.shape, product.itemsize
    values = product.with_layout((batch, rows, count), (product.strides[0], size, size * rows))
    columns = dataclasses.replace(values, element=element_of("int32"))
    facts = tuple(map(np.int32, product.shape)), np.dtype(product.dtype).type(reduction.identity)
    return lambda address: Partials(at(values, address), at(columns, address + size * rows * count), *facts)
