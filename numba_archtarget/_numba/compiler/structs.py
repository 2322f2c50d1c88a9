"""Named tuples as structs: their methods, properties and operators, and `_replace`."""

import inspect
import operator
from collections.abc import Sequence
from typing import Any

from numba.cuda import cgutils, types
from numba.cuda.core.base import BaseContext
from numba.cuda.descriptor import cuda_target
from numba.cuda.dispatcher import CUDADispatcher
from numba.cuda.extending import lower_cast, register_model
from numba.cuda.target import CUDATypingContext
from numba.cuda.typing.templates import AbstractTemplate, Signature, infer_global

from ..._model.compile_context import current_compile
from ...errors import CompileError, listing
from ..constants.default_bits import narrowed_function
from ..types import ConstantType
from . import calls, overrides

_numba_attribute_type, _numba_get_attribute = CUDATypingContext.resolve_getattr, BaseContext.get_getattr
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift neg invert lt le gt ge eq ne"


def defined(kind: types.Type, name: str) -> Any:
    """The user's method or property of this name, if the type is a struct, or the class of one, that has it."""
    if not isinstance(kind, types.BaseNamedTuple | types.NamedTupleClass):
        return None
    member = inspect.getattr_static(kind.instance_class, name, None)
    function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    is_users = inspect.isfunction(function) and function.__globals__["__name__"] != "collections"
    is_bound = isinstance(kind, types.BaseNamedTuple) or isinstance(member, classmethod | staticmethod)
    return member if is_bound and (is_users or isinstance(function, CUDADispatcher)) else None


def callee_of(member: Any) -> types.Type:
    """The type of a method, or of a property's getter, as a device function whose first argument is the struct.

    One that is not decorated as such has its caller's `default_bits`.
    """
    function = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
    if not isinstance(function, CUDADispatcher):
        bits = 32 if narrowed_function.get() else None
        made = vars(function).setdefault("_device_functions", {})
        if bits not in made:
            options = {"device": True, "forceinline": True, "opt": True, "debug": False, "default_bits": bits}
            made[bits] = CUDADispatcher(function, targetoptions=options)
        function = made[bits]
    return cuda_target.typing_context.resolve_value_type(function)


class BoundMethod(types.Callable):
    """A method together with its struct, which is all that its values hold."""

    def __init__(self, receiver: Any, callee: Any) -> None:
        self.receiver, self.callee = receiver, callee
        super().__init__(f"method of {receiver}")

    @property
    def key(self) -> Any:
        return self.receiver, self.callee

    def unify(self, context: Any, other: types.Type) -> types.Type | None:
        """The type of a struct may still widen while the function around it is typed."""
        receiver = (
            type(other) is type(self)
            and other.callee == self.callee
            and unified(context, self.receiver, other.receiver)
        )
        return type(self)(receiver, self.callee) if receiver else None

    def get_call_type(self, context: Any, args: Sequence[types.Type], kws: Any) -> Signature | None:
        signature = self.callee.get_call_type(context, (self.receiver, *args), kws)
        return signature and signature.as_method()

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, signature: Signature) -> Any:
        return self.callee.get_impl_key(signature)


class _Replace(BoundMethod):
    def get_call_type(self, context: Any, args: Sequence[types.Type], kws: Any) -> Signature:
        kind, kws = self.receiver, dict(kws)
        variable = [name for name, each in zip(kind.fields, kind, strict=True) if not isinstance(each, ConstantType)]
        if args or not kws.keys() <= {*variable}:
            raise CompileError(
                f"{kind.instance_class.__name__}._replace takes keywords for its run-time fields, "
                f"which are {listing(variable, 'and')}."
            )
        result = _struct(kind, [kws.get(name, each) for name, each in zip(kind.fields, kind, strict=True)])

        def lower(context: Any, builder: Any, argtypes: Sequence[types.Type], values: Sequence[Any]) -> Any:
            fields = dict(
                zip(kind.fields, zip(cgutils.unpack_tuple(builder, values[0]), kind, strict=True), strict=True)
            )
            fields |= zip(kws, zip(values[1:], argtypes[1:], strict=True), strict=True)
            return _made(context, builder, result, [*fields.values()])

        return overrides.inlined(result, (), kws, lower, kind)


for _class in (BoundMethod, _Replace):
    register_model(_class)(lambda manager, kind: manager.lookup(kind.receiver))


def _struct(like: types.BaseNamedTuple, members: Sequence[types.Type]) -> types.BaseNamedTuple:
    return types.BaseTuple.from_types(members, like.instance_class)


def _made(context: Any, builder: Any, kind: types.BaseNamedTuple, fields: Sequence[tuple[Any, types.Type]]) -> Any:
    values = [context.cast(builder, *field, member) for field, member in zip(fields, kind, strict=True)]
    struct = context.make_tuple(builder, kind, values)
    if context.enable_nrt:
        context.nrt.incref(builder, kind, struct)
    return struct


@lower_cast(types.BaseNamedTuple, types.BaseNamedTuple)
def _widened(context: Any, builder: Any, source: Any, destination: Any, value: Any) -> Any:
    fields = zip(cgutils.unpack_tuple(builder, value), source, destination, strict=True)
    return context.make_tuple(builder, destination, [context.cast(builder, *field) for field in fields])


def unified(context: Any, first: types.Type, second: types.Type) -> types.Type | None:
    """A variable may hold structs of one class whose fields differ as the numbers in one variable may."""
    if (
        not isinstance(first, types.BaseNamedTuple)
        or getattr(second, "instance_class", None) is not first.instance_class
    ):
        return None
    members = list(map(context.unify_pairs, first, second))
    return None if None in members else _struct(first, members)


def _attribute_type(context: Any, kind: types.Type, name: str) -> types.Type | None:
    member = None if name.startswith("__") else defined(kind, name)
    if isinstance(member, property):
        return calls.result_type(callee_of(member), [kind])
    if isinstance(member, staticmethod):
        return callee_of(member)
    if member:
        receiver = types.NamedTupleClass(kind.instance_class) if isinstance(member, classmethod) else kind
        return BoundMethod(receiver, callee_of(member))
    if isinstance(kind, types.BaseNamedTuple) and name in kind.fields:
        return kind[kind.fields.index(name)]  # Numba would take a field `index` for the method of tuples
    if name == "_replace" and isinstance(kind, types.BaseNamedTuple):
        return _Replace(kind, None)
    return _numba_attribute_type(context, kind, name)


def _get_attribute(context: Any, kind: types.Type, name: str) -> Any:
    member = defined(kind, name)

    def read(context: Any, builder: Any, kind: Any, value: Any, name: str) -> Any:
        if isinstance(member, property):
            return calls.lowered(context, builder, callee_of(member), [kind])[1]([value])
        return _made(context, builder, kind, [*zip(cgutils.unpack_tuple(builder, value), kind, strict=True)])

    if isinstance(member, classmethod | staticmethod):
        return None  # such a value takes no storage
    if member or (name == "_replace" and isinstance(kind, types.BaseNamedTuple)):
        return read
    if isinstance(kind, types.BaseNamedTuple) and name == "index" and name in kind.fields:
        return _numba_get_attribute(context, kind, "")  # the one that reads any field
    return _numba_get_attribute(context, kind, name)


def _define_operator(function: Any) -> None:
    name = function.__name__.rstrip("_")
    in_place = [getattr(operator, f"i{name}")] if hasattr(operator, f"i{name}") else []

    def generic(template: Any, args: Sequence[types.Type], kws: Any) -> Signature | None:
        for spelled, order in ((f"__{name}__", 1), (f"__r{name}__", -1)):
            if current_compile.get() and args and (member := defined(args[::order][0], spelled)):
                return _operated(callee_of(member), args, order)
        return None

    # The target puts it ahead of Numba's own templates for tuples.
    members = {"generic": generic, "metadata": {"target": "cuda"}, "__module__": __name__}
    for each in (function, *in_place):
        infer_global(each, types.Function(type("StructOperator", (AbstractTemplate,), {"key": each, **members})))


def _operated(callee: types.Type, args: Sequence[types.Type], order: int) -> Signature | None:
    def lower(context: Any, builder: Any, argtypes: Sequence[types.Type], values: Sequence[Any]) -> Any:
        return calls.lowered(context, builder, callee, argtypes[::order])[1](values[::order])

    result = calls.result_type(callee, args[::order])
    return result and overrides.inlined(result, args, {}, lower)


for _name in _OPERATORS.split():
    _define_operator(getattr(operator, f"__{_name}__"))


REPLACEMENTS = [(CUDATypingContext, "resolve_getattr", _attribute_type), (BaseContext, "get_getattr", _get_attribute)]
