"""Types and lowers a call of anything that a kernel could call, from inside an instruction."""

from collections.abc import Callable, Sequence
from typing import Any

from numba.cuda import types
from numba.cuda.descriptor import cuda_target


def _resolved(function: Any, argtypes: Sequence[types.Type]) -> tuple[types.Type, Any]:
    typing = cuda_target.typing_context
    callee = function if isinstance(function, types.Type) else typing.resolve_value_type(function)
    return callee, typing.resolve_function_type(callee, tuple(argtypes), {})


def result_type(function: Any, argtypes: Sequence[types.Type]) -> types.Type | None:
    """What a Python callable, or a value of a callable type, returns. None if it does not take these arguments."""
    signature = _resolved(function, argtypes)[1]
    return signature and signature.return_type


def member(module: Any, name: str) -> types.Type:
    """The type of a function that Numba knows only as an attribute, such as one of `cuda.atomic`."""
    return cuda_target.typing_context.resolve_getattr(types.Module(module), name)


def converts(source: types.Type, destination: types.Type) -> bool:
    return cuda_target.typing_context.can_convert(source, destination) is not None


def lowered(
    context: Any, builder: Any, function: Any, argtypes: Sequence[types.Type]
) -> tuple[types.Type, Callable[[Sequence[Any]], Any]]:
    """The type of the result, and a function that appends one call on LLVM values."""
    callee, signature = _resolved(function, argtypes)
    implementation = context.get_function(callee, signature)

    def call(values: Sequence[Any]) -> Any:
        given = [context.cast(builder, *each) for each in zip(values, argtypes, signature.args, strict=False)]
        omitted = [context.get_dummy_value() for _ in signature.args[len(given) :]]
        return implementation(builder, [*given, *omitted])

    return signature.return_type, call
