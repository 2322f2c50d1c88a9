"""Numba's types for the arguments that numba-cuda lacks, and the layout of every argument type."""

import inspect
import operator
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from llvmlite import ir
from numba.cuda import types
from numba.cuda.extending import core_models as models
from numba.cuda.extending import intrinsic, overload, register_model
from numba.cuda.np import numpy_support
from numba.cuda.typeconv import Conversion

from .._model import dtypes
from .._model.dtypes import Element
from .._model.parameters import SWIZZLES, TENSOR_MAP_BYTES, Parameter, constant_text, default_swizzle

__all__ = ["Constant", "bfloat16", "float8_e4m3", "float8_e5m2", "tensor_map_type"]

TENSOR_MAP_POINTER = ir.ArrayType(ir.IntType(8), TENSOR_MAP_BYTES).as_pointer()


class Float8(types.Number):
    """The Numba type of an 8-bit floating-point number: `float8_e4m3` or `float8_e5m2`.

    Use it as the element type of arrays, tiles and tensor maps, and call it in a kernel to convert a number. The
    conversion rounds to nearest, ties to even, and saturates at the largest finite value. These are storage formats,
    so convert to a wider type for arithmetic.
    """

    bitwidth = 8

    def can_convert_to(self, typingctx: Any, other: types.Type) -> Conversion | None:
        if isinstance(other, types.Float) and other.bitwidth >= 32:
            return Conversion.safe
        return Conversion.unsafe if isinstance(other, Float8) else self.can_convert_from(typingctx, other)

    def can_convert_from(self, typingctx: Any, other: types.Type) -> Conversion | None:
        return Conversion.unsafe if isinstance(other, types.Float | types.Integer) or other == bfloat16 else None

    def unify(self, typingctx: Any, other: types.Type) -> None:
        """Numba would ask NumPy, which has no such type."""


@register_model(Float8)
class _Float8Model(models.PrimitiveModel):
    def __init__(self, dmm: Any, fe_type: Float8) -> None:
        super().__init__(dmm, fe_type, ir.IntType(8))


bfloat16 = types.bfloat16
"""The Numba type of a 16-bit float with 8 exponent bits and 7 mantissa bits, so with the range of float32.

It is the same object as `numba.cuda.types.bfloat16`. Use it in signatures and as the element type of arrays, tiles
and tensor maps. In a kernel, `bfloat16(x)` converts a number, rounding to nearest, ties to even.
"""

float8_e4m3 = Float8("float8_e4m3")
"""The Numba type of an 8-bit float (FP8) with 4 exponent bits and 3 mantissa bits.

Its largest finite value is 448, and it has no infinity. Use it in signatures and as the element type of arrays, tiles
and tensor maps. In a kernel, `float8_e4m3(x)` converts a number, rounding to nearest, ties to even, and saturating.
Convert to a wider type for arithmetic.
"""

float8_e5m2 = Float8("float8_e5m2")
"""The Numba type of an 8-bit float (FP8) with 5 exponent bits and 2 mantissa bits.

Its largest finite value is 57344. Use it in signatures and as the element type of arrays, tiles and tensor maps. In a
kernel, `float8_e5m2(x)` converts a number, rounding to nearest, ties to even, and saturating. Convert to a wider type
for arithmetic.
"""

_FLOAT8 = {dtype.name: dtype for dtype in (float8_e4m3, float8_e5m2)}


def numba_type(dtype: Any) -> types.Type:
    """Numba's type for anything that `dtypes.of` takes."""
    name = dtypes.of(dtype).name
    if name not in dtypes.ELEMENTS:
        return numpy_support.from_dtype(np.dtype(dtype))
    return _FLOAT8.get(name) or getattr(types, "boolean" if name == "bool" else name)


def element_of(dtype: types.Type) -> Element:
    """The element of one of Numba's types."""
    if isinstance(dtype, types.Number | types.Boolean):
        return dtypes.of(types.unliteral(dtype))
    return dtypes.of(numpy_support.as_dtype(dtype))


class TensorMapType(types.Type):
    """A tensor map: the address of its 128 bytes. The box is in the array's order, the swizzle in bytes (0: none)."""

    def __init__(self, dtype: types.Type, box: tuple[int, ...], swizzle: int) -> None:
        self.dtype, self.box, self.swizzle = dtype, box, swizzle
        self.ndim = len(box)
        self.element = element_of(dtype)
        super().__init__(f"TensorMap({self.element}, {box}, swizzle={swizzle})")

    @property
    def mangling_args(self) -> tuple[str, tuple[object, ...]]:
        return "TensorMap", (self.element.name, *self.box, self.swizzle)

    def __getitem__(self, index: slice) -> "TensorMapArrayType":
        """`tensor_map_type(...)[:]` is the type of tensor maps in device memory."""
        return TensorMapArrayType(self)


class TensorMapArrayType(types.Type):
    """Tensor maps of one type in device memory, where a kernel may edit them. `maps[i]` is a tensor map."""

    def __init__(self, item: TensorMapType) -> None:
        self.item = item
        super().__init__(f"{item}[:]")

    @property
    def mangling_args(self) -> tuple[str, tuple[object, ...]]:
        return "TensorMapArray", self.item.mangling_args[1]


@register_model(TensorMapType)
class _TensorMapModel(models.PrimitiveModel):
    def __init__(self, dmm: Any, fe_type: TensorMapType) -> None:
        super().__init__(dmm, fe_type, TENSOR_MAP_POINTER)


register_model(TensorMapArrayType)(models.OpaqueModel)


@intrinsic
def _tensor_map_at(typingctx: Any, maps: TensorMapArrayType, index: types.Integer) -> Any:
    def codegen(context: Any, builder: ir.IRBuilder, signature: Any, args: Sequence[ir.Value]) -> ir.Value:
        return builder.gep(builder.bitcast(args[0], TENSOR_MAP_POINTER), [args[1]])

    return maps.item(maps, types.intp), codegen


@overload(operator.getitem, inline="always")
def _index_tensor_maps(maps, index):  # type: ignore[no-untyped-def]
    if isinstance(maps, TensorMapArrayType) and isinstance(index, types.Integer):
        return lambda maps, index: _tensor_map_at(maps, index)


def tensor_map_type(dtype: Any, box: Sequence[int], swizzle: int | None = None) -> TensorMapType:
    """Return the Numba type of a `TensorMap` argument, so that a kernel that takes one compiles with no GPU.

    Index the result with `[:]` for the type of an array of tensor maps in device memory.

    Args:
        dtype: The element type of the array that the map describes, as a NumPy, PyTorch or Numba type.
        box: The shape of the tile that one TMA copy moves, with 1 to 5 dimensions in the array's order.
        swizzle: The width of the shared-memory swizzle in bytes: 32, 64 or 128, or 0 for none. As for `TensorMap`,
            the default is the size of one row of the box if that is one of these widths, and otherwise none.

    Raises:
        ValueError: The box has too few or too many dimensions, or the swizzle is none of these widths.
    """
    box = tuple(map(operator.index, box))
    if not 1 <= len(box) <= 5:
        raise ValueError(f"A tensor map has 1 to 5 dimensions, but the box {box} has {len(box)}.")
    if swizzle is None:
        swizzle = default_swizzle(dtypes.of(dtype), box)
    if swizzle not in SWIZZLES:
        raise ValueError(f"The swizzle is 32, 64 or 128 bytes, or 0 for none, not {swizzle!r}.")
    return TensorMapType(numba_type(dtype), box, swizzle)


if TYPE_CHECKING:
    Constant: Any  # the annotated parameter holds a plain value, and never an instance of the class
else:

    class Constant:
        """Marks a parameter as a compile-time constant, so that the kernel is compiled once for each value of it.

        Annotate the parameter, as in `stages: Constant` or `stages: Constant[int]`, and pass a plain value at launch.
        The value can size tiles and select branches, and it takes no space among the kernel's arguments. In a
        signature, `Constant(4)` is the type of the parameter for the value 4.

        Args:
            value: The value that the kernel is compiled for, which is a number, a boolean, a string, None, an enum
                member, an element type, a device function or a tuple of these.
        """

        def __new__(cls, value: Any) -> "ConstantType":
            return ConstantType(value)

        def __class_getitem__(cls, value_type: Any) -> Any:
            return Annotated[value_type, cls]


class ConstantType(types.Omitted):
    """The type of one constant value.

    Numba treats it as it does a default value: the parameter is a literal or a frozen value, and takes no bytes.
    """

    def __init__(self, value: Any) -> None:
        self.text = constant_text(value)
        super().__init__(_plain(value))
        self.name = f"Constant({self.text})"

    @property
    def key(self) -> Hashable:
        # 0.0 and -0.0 are equal and NaN is not, so the text stands for numbers. Classes and functions can share a name.
        return self.text, _identity(self.value)

    @property
    def mangling_args(self) -> tuple[str, tuple[object, ...]]:
        return "Constant", (self.text,)


@register_model(ConstantType)
class _ConstantModel(models.OmittedArgDataModel):
    """A struct may have a constant as a field, so unlike a default it has a value, which is empty."""

    def from_argument(self, builder: ir.IRBuilder, arguments: tuple) -> ir.Value:
        return ir.Constant(self.get_value_type(), None)

    def as_data(self, builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
        return value

    from_data = as_return = from_return = as_data

    def get_data_type(self) -> ir.Type:
        return self.get_value_type()

    get_return_type = get_data_type


def _plain(value: Any) -> Any:
    """The value in the form that Numba types as a literal or as a class of numbers."""
    if isinstance(value, tuple):
        return getattr(type(value), "_make", tuple)(map(_plain, value))
    if isinstance(value, np.integer | np.bool_):
        return value.item()
    if isinstance(value, np.dtype | type) or type(value).__module__ == "torch":
        return numba_type(value)
    return value


def _identity(value: Any) -> object:
    """What tells apart two constants with the same text."""
    if isinstance(value, tuple):
        return type(value), *map(_identity, value)
    return value if isinstance(value, types.Type) or hasattr(value, "py_func") else type(value)


def constant_positions(function: Any) -> frozenset[int]:
    """Which parameters of a Python function are annotated as `Constant`."""
    code = function.__code__
    annotations = map(function.__annotations__.get, code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    return frozenset(position for position, annotation in enumerate(annotations) if _is_constant(annotation))


def constant_fields(value: Any) -> list[str]:
    """Which fields are annotated as `Constant`, if this is the class of a named tuple."""
    if not (isinstance(value, type) and issubclass(value, tuple)):
        return []
    annotations = {name: each for base in value.__mro__ for name, each in inspect.get_annotations(base).items()}
    return [name for name in getattr(value, "_fields", ()) if _is_constant(annotations.get(name))]


def _is_constant(annotation: Any) -> bool:
    annotation = getattr(annotation, "__forward_arg__", annotation)  # a named tuple wraps a string
    if isinstance(annotation, str):  # `from __future__ import annotations`; the name may be out of scope by now
        return annotation.partition("[")[0].rpartition(".")[2] == "Constant"
    return annotation is Constant or Constant in getattr(annotation, "__metadata__", ())


def describe(argtype: types.Type) -> Parameter:
    """The layout of an argument of this type."""
    if isinstance(argtype, ConstantType):
        return Parameter("constant", text=argtype.text)
    if isinstance(argtype, TensorMapType | TensorMapArrayType):
        kind, item = (
            ("tensor_map", argtype) if isinstance(argtype, TensorMapType) else ("tensor_map_array", argtype.item)
        )
        return Parameter(kind, item.element.name, box=item.box, swizzle=item.swizzle)
    if isinstance(argtype, types.Array):
        return Parameter("array", _element_name(argtype.dtype), argtype.ndim, argtype.layout, not argtype.mutable)
    if argtype == types.none:
        return Parameter("none")
    if isinstance(argtype, types.CPointer):
        return Parameter("pointer")
    if isinstance(argtype, types.NoneType):
        return Parameter("none")
    if isinstance(argtype, types.Record):
        return Parameter("record", _element_name(argtype))
    if isinstance(argtype, types.BaseTuple):
        return Parameter("tuple", members=tuple(map(describe, argtype)))
    if isinstance(argtype, types.EnumMember):
        return Parameter("enum", members=(describe(argtype.dtype),), text=argtype.instance_class.__qualname__)
    name = _element_name(argtype)
    if name in dtypes.ELEMENTS or isinstance(argtype, types.NPDatetime | types.NPTimedelta):
        return Parameter("scalar", name)
    return Parameter("opaque", text=str(argtype))


def _element_name(dtype: types.Type) -> str:
    try:
        return element_of(dtype).name
    except (TypeError, NotImplementedError, numpy_support.errors.NumbaNotImplementedError):
        return str(dtype)  # an extension's type
