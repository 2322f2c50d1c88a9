"""`void` in the C ABI. Stock gives such a function a pointer for a result, which no C definition matches."""

from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.core.callconv import CUDACABICallConv

_STOCK = dict(vars(CUDACABICallConv))


def get_return_type(self: Any, result: types.Type) -> ir.Type:
    return ir.VoidType() if result == types.void else _STOCK["get_return_type"](self, result)


def return_value(self: Any, builder: ir.IRBuilder, value: ir.Value) -> Any:
    if builder.function.ftype.return_type == ir.VoidType():
        return builder.ret_void()
    return _STOCK["return_value"](self, builder, value)


def call_function(self: Any, builder: ir.IRBuilder, callee: ir.Function, result: types.Type, *arguments: Any) -> tuple:
    status, value = _STOCK["call_function"](self, builder, callee, result, *arguments)
    return status, self.context.get_dummy_value() if result == types.void else value


REPLACEMENTS = [(CUDACABICallConv, each.__name__, each) for each in (get_return_type, return_value, call_function)]
