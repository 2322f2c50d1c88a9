"""Slices of tiles and fragments. Numba's type for a slice holds no bounds, so the folding pass spells them out.

`tile[top : top + 64]` has a run-time start, but its length is a constant, and `64 * i` is known to be aligned.
"""

import math
import operator
from collections import Counter
from collections.abc import Callable
from typing import Any

from numba.cuda.core import ir

from .constant_types import UNKNOWN, DeviceAPI
from .evaluation import is_literal

# A slice becomes the tuple (TAG, start, stop, step, stop - start or None, what the start is a multiple of).
TAG = "slice"
_ONE = ""  # the term of a sum that has no variable

Sum = dict[str, int]  # the factor of each variable


def as_sum(variable: Any, definition: Callable[[Any], Any], value: Callable[[Any], Any]) -> Sum:
    """An integer variable as a sum of multiples of other variables and of 1."""

    def expanded(variable: Any, depth: int) -> Sum:
        if type(known := value(variable)) is int:
            return {_ONE: known}
        source = definition(variable)
        if isinstance(source, ir.var_types):
            return expanded(source, depth)
        if depth and getattr(source, "op", None) in ("binop", "inplace_binop"):
            function = source.fn if source.op == "binop" else source.immutable_fn
            left, right = expanded(source.lhs, depth - 1), expanded(source.rhs, depth - 1)
            if function in (operator.add, operator.sub):
                return _combined(left, right, 1 if function is operator.add else -1)
            for factor, other in ((left, right), (right, left)):
                if function is operator.mul and factor.keys() == {_ONE}:
                    return _combined({}, other, factor[_ONE])
        return {spelled(variable, depth): 1}

    def spelled(variable: Any, depth: int) -> str:
        """The same for two copies of an expression such as `role.index` or `cluster.rank()` on one line."""
        known, source = value(variable), definition(variable)
        if known is not UNKNOWN:
            return repr(known) if is_literal(known) else f"<{id(known)}>"
        op = getattr(source, "op", None)
        is_question = op == "call" and isinstance(value(source.func), DeviceAPI) and not source.list_vars()[1:]
        if not depth or not (is_question or op in ("getattr", "binop")):
            return variable.name
        operands = [source.lhs, source.rhs] if op == "binop" else source.list_vars()
        what = source.attr if op == "getattr" else source.fn if op == "binop" else op
        return f"{source.loc.line}:{what}{[spelled(each, depth - 1) for each in operands]}"

    return expanded(variable, 6)  # which bounds the work for chains such as `x = x + x`


def _combined(left: Sum, right: Sum, factor: int) -> Sum:
    total = Counter(left)
    total.update({name: factor * each for name, each in right.items()})
    return dict(total)


def length(start: Sum, stop: Sum) -> int | None:
    difference = _combined(stop, start, -1)
    constant = difference.pop(_ONE, 0)
    return None if any(difference.values()) else constant


def multiple(start: Sum) -> int:
    return math.gcd(*start.values())
