"""Lets the functions of `cuda.atomic` take a tile in place of an array."""

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import cuda
from numba.cuda import types
from numba.cuda.extending import lower_builtin

from .code import Code, Value

_INDEXED = ("add", "sub", "max", "min", "nanmax", "nanmin", "and_", "or_", "xor", "inc", "dec", "exch", "cas")

Locate = Callable[[Value, Value], ir.Value]  # the generic pointer to the element of a tile at an index


def accept(tile_class: type, locate: Locate) -> None:
    """numba-cuda types these calls from a tile's `dtype` and `ndim`, but lowers them only for arrays."""
    for name in (*_INDEXED, "compare_and_swap"):
        _define(name, tile_class, locate)


def _element_as_array(tile: Value, index: Value, locate: Locate) -> Value:
    """A 1-D array that starts at the element. Negative indices count from the end, as in atomics on arrays."""
    code, kind = tile.code, types.Array(tile.type.dtype, 1, "C")
    indices = index.items
    if all(isinstance(item.type, types.Integer) for item in indices) and len(indices) == tile.type.ndim:
        signed = [item.to(types.intp) for item in indices]
        indices = [code.select(i < 0, i + extent, i) for i, extent in zip(signed, tile.type.shape, strict=True)]
    array = code.context.make_array(kind)(code.context, code.builder)
    array.data = code.builder.bitcast(locate(tile, code.pack(indices)), array.data.type)
    return Value(code, kind, array._getvalue())


def _define(name: str, tile_class: type, locate: Locate) -> None:
    function = getattr(cuda.atomic, name)

    @lower_builtin(function, tile_class, types.VarArg(types.Any))
    def lower(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> ir.Value:
        code = Code(f"cuda.atomic.{name}", context, builder)
        tile, *values = (Value(code, *each) for each in zip(signature.args, args, strict=True))
        zero = code.constant(0, types.intp)
        if name in _INDEXED:
            operands = [_element_as_array(tile, values[0], locate), zero, *values[1:]]
        else:
            operands = [_element_as_array(tile, zero, locate), *values]
        on_array = signature.return_type(*(each.type for each in operands))
        return context.get_function(function, on_array)(builder, [each.ir for each in operands])
