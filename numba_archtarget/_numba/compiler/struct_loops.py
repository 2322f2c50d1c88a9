"""`for`, `enumerate` and `zip` over a struct that defines `__next__`."""

import functools
from collections.abc import Sequence
from typing import Any

from numba.cuda import cgutils, types
from numba.cuda.descriptor import cuda_target
from numba.cuda.extending import core_models, lower_builtin, register_model
from numba.cuda.typing.templates import Signature

from ...errors import CompileError
from . import calls, loop_hints, overrides
from .structs import callee_of, defined, unified

_MAX_WIDENINGS = 8  # of an iterator's type. Numbers settle sooner, so more means that it nests without end.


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
    if not (member := defined(start, "__next__")):
        return None
    callee, following = callee_of(member), None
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
