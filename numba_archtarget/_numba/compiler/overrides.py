"""Lets the type of an argument take over a call of someone else's function, as `__array_function__` does in NumPy."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from numba.cuda import types
from numba.cuda.core.base import BaseContext
from numba.cuda.extending import core_models, register_model, typeof_impl
from numba.cuda.typing.context import BaseContext as TypingContext
from numba.cuda.typing.templates import AbstractTemplate, Signature, infer_global

Lowering = Callable[[Any, Any, Sequence[types.Type], Sequence[Any]], Any]  # context, builder, types, values
# It returns None to leave the call to Numba.
Override = Callable[[Sequence[types.Type], Mapping[str, types.Type]], Signature | None]

_overrides: dict[Any, list[tuple[type, Override]]] = {}
_numba_resolve, _numba_get_function = TypingContext.resolve_function_type, BaseContext.get_function


class _Spelling(inspect.Signature):
    """The arguments that one call spells out. It is the one part of a signature that reaches lowering unchanged."""

    lower: Lowering


def inlined(
    result: types.Type,
    args: Sequence[types.Type],
    kws: Mapping[str, types.Type],
    lower: Lowering,
    receiver: types.Type | None = None,
) -> Signature:
    """The signature of a call whose code `lower` appends. It is given the receiver, `args` and then `kws`."""
    names = [*(f"_{position}" for position in range(len(args))), *kws]
    spelling = _Spelling([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])
    spelling.lower = lower
    return Signature(result, (*args, *kws.values()), receiver, spelling)


def register(function: Any, owner: type, override: Override) -> None:
    """Offers `override` each call of `function` with an argument, or a member of one, of the class of types `owner`."""
    if function not in _overrides and callable(function):
        # Numba refuses the very name of a function for which it has no template.
        infer_global(function, types.Function(type("Declines", (_Declines,), {"key": function})))
    _overrides.setdefault(function, []).append((owner, override))


class _Declines(AbstractTemplate):
    def generic(self, args: Any, kws: Any) -> None:
        return None


def parts(kind: types.Type) -> Iterator[types.Type]:
    """A type, and all that it holds as a tuple."""
    yield kind
    if isinstance(kind, types.BaseTuple):
        for member in kind:
            yield from parts(member)


def _resolve_function_type(context: Any, function: Any, args: Sequence[types.Type], kws: Any) -> Signature | None:
    key = function.typing_key if isinstance(function, types.Function) else function
    for owner, override in _overrides.get(key, ()):
        kws = dict(kws)
        given = (part for kind in (*args, *kws.values()) for part in parts(kind))
        if any(isinstance(part, owner) for part in given) and (signature := override(args, kws)):
            return signature
    return _numba_resolve(context, function, args, kws)


def _get_function(context: Any, function: Any, signature: Signature, _firstcall: bool = True) -> Any:
    spelling = signature.pysig
    if not isinstance(spelling, _Spelling):
        return _numba_get_function(context, function, signature, _firstcall)
    argtypes = signature.as_function().args
    return lambda builder, values, loc=None: spelling.lower(context, builder, argtypes, values)


class Special:
    """A callable that only kernels have, and that decides the signature of each of its calls."""

    def signature(self, context: Any, args: Sequence[types.Type], kws: Mapping[str, types.Type]) -> Signature | None:
        raise NotImplementedError


class SpecialType(types.Callable, types.Opaque):
    def __init__(self, special: Special) -> None:
        self.special = special
        super().__init__(str(special))

    @property
    def key(self) -> Special:
        return self.special

    def get_call_type(self, context: Any, args: Sequence[types.Type], kws: Any) -> Signature | None:
        return self.special.signature(context, args, dict(kws))

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, signature: Signature) -> Special:
        return self.special


typeof_impl.register(Special)(lambda value, context: SpecialType(value))
register_model(SpecialType)(core_models.OpaqueModel)

REPLACEMENTS = [
    (TypingContext, "resolve_function_type", _resolve_function_type),
    (BaseContext, "get_function", _get_function),
]
