"""Named tuples as structs: their methods and properties, `_replace`, and `for` over one that defines `__next__`."""

import functools
import inspect
from collections.abc import Sequence
from typing import Any

from numba.cuda import cgutils, types
from numba.cuda.core.base import BaseContext
from numba.cuda.descriptor import cuda_target
from numba.cuda.dispatcher import CUDADispatcher
from numba.cuda.extending import core_models, lower_builtin, lower_cast, register_model
from numba.cuda.target import CUDATypingContext
from numba.cuda.typing.templates import Signature

from ...errors import CompileError, listing
from ..constants.default_bits import narrowed_function
from ..types import ConstantType
from . import calls, loop_hints, overrides

_numba_attribute_type, _numba_get_attribute = CUDATypingContext.resolve_getattr, BaseContext.get_getattr
_MAX_WIDENINGS = 8  # of an iterator's type. Numbers settle sooner, so more means that it nests without end.


def _defined(kind: types.Type, name: str) -> Any:
    """The user's method or property of this name, if the type is a struct that has one."""
    if not isinstance(kind, types.BaseNamedTuple) or name in kind.fields:
        return None
    member = inspect.getattr_static(kind.instance_class, name, None)
    is_users = inspect.isfunction(member) and member.__globals__["__name__"] != "collections"
    return member if is_users or isinstance(member, property | CUDADispatcher) else None


def _callee(member: Any) -> types.Type:
    """The type of a method, or of a property's getter, as a device function whose first argument is the struct.

    One that is not decorated as such has its caller's `default_bits`.
    """
    function = member.fget if isinstance(member, property) else member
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

    def __init__(self, receiver: types.BaseNamedTuple, callee: Any) -> None:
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
    member = None if name.startswith("__") else _defined(kind, name)
    if isinstance(member, property):
        return calls.result_type(_callee(member), [kind])
    if member:
        return BoundMethod(kind, _callee(member))
    if name == "_replace" and isinstance(kind, types.BaseNamedTuple):
        return _Replace(kind, None)
    return _numba_attribute_type(context, kind, name)


def _get_attribute(context: Any, kind: types.Type, name: str) -> Any:
    member = _defined(kind, name)
    if isinstance(member, property):
        return lambda context, builder, kind, value, name: calls.lowered(context, builder, _callee(member), [kind])[1](
            [value]
        )
    if member or (name == "_replace" and isinstance(kind, types.BaseNamedTuple)):
        return lambda context, builder, kind, value, name: _made(
            context, builder, kind, [*zip(cgutils.unpack_tuple(builder, value), kind, strict=True)]
        )
    return _numba_get_attribute(context, kind, name)


class _Iterator(types.SimpleIteratorType):
    """It points to the struct that gives the next item."""

    def __init__(self, state: types.BaseNamedTuple, callee: types.Type, item: types.Type) -> None:
        self.state, self.callee = state, callee
        super().__init__(f"iter({state})", item)

    @property
    def key(self) -> Any:
        return self.state, self.callee

    def unify(self, context: Any, other: types.Type) -> types.Type | None:
        state = isinstance(other, _Iterator) and unified(context, self.state, other.state)
        start = state and _iterate([state], {})
        return start.return_type if start else None


register_model(_Iterator)(lambda manager, kind: core_models.PrimitiveModel(manager, kind, _pointer(manager, kind)))


def _pointer(manager: Any, kind: _Iterator) -> Any:
    return manager.lookup(kind.state).get_value_type().as_pointer()


def _iterate(args: Sequence[types.Type], kws: Any) -> Signature | None:
    start = state = args[0]
    if not (member := _defined(start, "__next__")):
        return None
    callee, following = _callee(member), None
    for _ in range(_MAX_WIDENINGS):
        step: Any = calls.result_type(callee, [state])
        if isinstance(step, types.BaseAnonymousTuple) and len(step) == 3 and isinstance(step[0], types.Boolean):
            following = unified(cuda_target.typing_context, state, step[2])
        if following in (None, state):
            break
        state, following = following, None
    if following is None:
        raise CompileError(
            f"{start.instance_class.__name__}.__next__ returns whether there is an item, the item, and the struct that "
            f"gives the items after it, but here it returns {step} for {state}."
        )

    def lower(context: Any, builder: Any, argtypes: Any, values: Sequence[Any]) -> Any:
        return cgutils.alloca_once_value(builder, context.cast(builder, values[0], start, state))

    return overrides.inlined(_Iterator(state, callee, types.unliteral(step[1])), args, {}, lower)


def _iterate_within(function: Any, args: Sequence[types.Type], kws: Any) -> Signature | None:
    """`enumerate` and `zip` would go through the fields."""
    starts = [_iterate([kind], {}) for kind in args]
    if kws or not any(starts):
        return None
    iterables = [start.return_type if start else kind for start, kind in zip(starts, args, strict=True)]

    def lower(context: Any, builder: Any, argtypes: Any, values: Sequence[Any]) -> Any:
        given = [
            context.get_function("getiter", start)(builder, [value]) if start else value
            for start, value in zip(starts, values, strict=True)
        ]
        return calls.lowered(context, builder, function, iterables)[1](given)

    result = calls.result_type(function, iterables)
    return result and overrides.inlined(result, args, {}, lower)


overrides.register("getiter", types.BaseNamedTuple, _iterate)
for _function in (enumerate, zip):
    overrides.register(_function, types.BaseNamedTuple, functools.partial(_iterate_within, _function))


@lower_builtin("iternext", _Iterator)
def _next(context: Any, builder: Any, signature: Signature, args: Sequence[Any]) -> Any:
    kind = signature.args[0]
    loop_hints.request(builder, 1, False, lambda copies: None)
    step, call = calls.lowered(context, builder, kind.callee, [kind.state])
    returned = cgutils.unpack_tuple(builder, call([builder.load(args[0])]))
    wanted = types.boolean, kind.yield_type, kind.state
    more, item, following = (context.cast(builder, *each) for each in zip(returned, step, wanted, strict=True))
    builder.store(following, args[0])
    return cgutils.make_anonymous_struct(builder, [item, more])


REPLACEMENTS = [(CUDATypingContext, "resolve_getattr", _attribute_type), (BaseContext, "get_getattr", _get_attribute)]
