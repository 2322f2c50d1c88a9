"""How compile-time constants look in Numba's types, and what the folding pass must know of the device API."""

from collections.abc import Callable
from typing import Any

from numba.cuda import types
from numba.cuda.extending import core_models, lower_cast, register_model
from numba.cuda.typing.typeof import Purpose, typeof

UNKNOWN: Any = object()

# For the name of an attribute, the classes of types on whose values it is a constant.
EXPOSED: dict[str, tuple[type, ...]] = {"dtype": (types.Array,), "ndim": (types.Array,)}
CONSTANT_FIELDS: set[str] = set()  # the names of the `Constant` fields of all structs that kernels have made


class DeviceAPI:
    """Marks an instruction or a type of the device API. A function that uses one is not plain numba-cuda code."""


class Refusing:
    """A type that explains, in place of Numba's typing error, what its values cannot do."""

    refuse_attribute: Callable[[str], str]
    refuse_call: Callable[[str, list[types.Type]], str]  # the name of the function or operator, and its arguments
    refuse_mixing: Callable[[types.Type], str]  # the other type that one variable is to hold
    is_changed_in_place: bool  # its values point to variables of the function that made them


class Sliceable:
    """A type with a constant `shape`, whose values take slices in the form that `slices.py` describes."""

    shape: tuple[int, ...]


class Query(DeviceAPI):
    """A function whose answer is known while a kernel is compiled. Calls with constant arguments become that answer."""

    __call__: Callable[..., Any]


class Unrolled(types.Integer):
    """An integer computed from constants and the indices of `static_range`, so a constant once LLVM has unrolled."""

    literal_type = types.int64  # what `unliteral` makes of it, and so what numba-cuda's functions see

    def __init__(self) -> None:
        super().__init__("static_int64", 64, signed=True)

    def can_convert_to(self, typingctx: Any, other: types.Type) -> Any:
        return types.IntegerLiteral(0).can_convert_to(typingctx, other)

    def unify(self, typingctx: Any, other: types.Type) -> types.Type | None:
        return typingctx.unify_pairs(types.int64, other)


unrolled = Unrolled()
register_model(Unrolled)(core_models.IntegerModel)


def _cast_unrolled(context: Any, builder: Any, source: Unrolled, destination: types.Type, value: Any) -> Any:
    return context.cast(builder, value, types.int64, destination)


for _destination in (types.Integer, types.Float, types.Complex, types.Boolean):
    lower_cast(Unrolled, _destination)(_cast_unrolled)


def expose(owner: type, name: str) -> None:
    EXPOSED[name] = (*EXPOSED.get(name, ()), owner)


def is_unrolled(kind: types.Type) -> bool:
    if isinstance(kind, types.BaseTuple):
        return all(map(is_unrolled, kind))
    return isinstance(kind, Unrolled | types.IntegerLiteral | types.BooleanLiteral)


def constant_of(kind: types.Type) -> Any:
    """The one value that a type has, or UNKNOWN."""
    if isinstance(kind, types.Literal) and isinstance(kind, types.Number | types.Boolean | types.StringLiteral):
        return kind.literal_value
    if isinstance(kind, types.Omitted):
        return kind.value
    if isinstance(kind, types.NumberClass | types.TypeRef):
        return kind.instance_type
    if isinstance(kind, types.NamedTupleClass):
        return kind.instance_class
    if isinstance(kind, types.DType):
        return kind.dtype
    if isinstance(kind, types.BaseAnonymousTuple):
        items = tuple(map(constant_of, kind))
        return UNKNOWN if any(item is UNKNOWN for item in items) else items
    return None if kind == types.none else UNKNOWN


def type_of_constant(value: Any) -> types.Type:
    """The type that keeps most of a value."""
    if type(value) is tuple:
        return types.Tuple([type_of_constant(item) for item in value])
    return types.maybe_literal(value) or typeof(value, Purpose.constant)
