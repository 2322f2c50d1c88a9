"""Where Numba cannot type what a kernel does with one of our values, that value's type says what is offered."""

from collections.abc import Iterator
from typing import Any

from numba.cuda import types
from numba.cuda.core import ir, typeinfer
from numba.cuda.target import CUDATypingContext

from ...errors import CompileError
from ..constants.constant_types import Refusing
from ..constants.early_typing import at_line
from ..error_types import TYPING_ERRORS
from .overrides import SpecialType, parts

_numba_propagate, _numba_resolve_setattr = typeinfer.TypeInferer.propagate, CUDATypingContext.resolve_setattr


def _propagate(inferer: Any, raise_errors: bool = True) -> Any:
    try:
        errors = _numba_propagate(inferer, raise_errors)
    except TYPING_ERRORS as error:
        kinds = (part for variable in inferer.typevars.values() if variable.defined for part in parts(variable.type))
        # Where one of Numba's own functions fails, the user's call of it is what needs explaining.
        if any(isinstance(kind, Refusing) for kind in kinds) and not str(inferer.func_id.modname).startswith("numba."):
            _explain(inferer, error)
        raise
    _check_returns(inferer)
    return errors


def _check_returns(inferer: Any) -> None:
    """A value that is changed in place ends with the function that made it. The caller would read garbage."""

    def held(name: str) -> set[Any]:
        kinds = parts(inferer.typevars[name].type)
        return {kind for kind in kinds if isinstance(kind, Refusing) and kind.is_changed_in_place}

    given = {kind for name in inferer.arg_names.values() for kind in held(name)}
    for block in inferer.blocks.values():
        if isinstance(end := block.terminator, ir.return_types) and (made := held(end.value.name) - given):
            message = (
                f"A device function cannot return the {min(map(str, made))} that it has made, whose registers end with "
                "it. Make that in the caller and pass it in, or return values that are computed from it."
            )
            _refuse(inferer, end.loc, message, None)


def _refuse(inferer: Any, loc: Any, message: str, cause: Exception | None) -> None:
    def refuse() -> None:
        raise CompileError(message) from cause

    at_line(inferer, loc, refuse)


def _explain(inferer: Any, cause: Exception) -> None:
    constraint = next((each for each in inferer.constraints.constraints if _fails(each, inferer)), None)
    if constraint and (message := next(_messages(constraint, inferer), None)):
        _refuse(inferer, constraint.loc, message, cause)


def _fails(constraint: Any, inferer: Any) -> bool:
    try:
        constraint(inferer)
    except TYPING_ERRORS:
        return True
    return False


def _messages(constraint: Any, inferer: Any) -> Iterator[str]:
    def type_of(variable: Any) -> Any:
        return inferer.typevars[getattr(variable, "name", variable)].type

    def ours(*variables: Any) -> list[Any]:
        return [part for each in variables for part in parts(type_of(each)) if isinstance(part, Refusing)]

    def of_call(name: str, call: Any) -> Iterator[str]:
        variables = [*call.args, *dict(call.kws).values()]
        return (kind.refuse_call(name, list(map(type_of, variables))) for kind in ours(*variables))

    match constraint:
        case typeinfer.Propagate(src=source, dst=target):
            pairs = zip(parts(type_of(source)), parts(type_of(target)), strict=False)
            for one, other in (pair for pair in pairs if pair[0] != pair[1]):
                if isinstance(one, Refusing) or isinstance(other, Refusing):
                    yield one.refuse_mixing(other) if isinstance(one, Refusing) else other.refuse_mixing(one)
        case typeinfer.GetAttrConstraint(value=owner, attr=name) if isinstance(type_of(owner), Refusing):
            yield type_of(owner).refuse_attribute(name)
        case typeinfer.GetAttrConstraint(target=target, attr=name):  # such as a function that Numba does not know
            for call in inferer.constraints.constraints:
                if isinstance(call, typeinfer.CallConstraint) and call.func == target:
                    yield from of_call(name, call)
        case typeinfer.IntrinsicCallConstraint(func=function):
            yield from of_call(getattr(function, "__name__", function), constraint)
        case typeinfer.CallConstraint(func=function) if name := _library_name(type_of(function)):
            yield from of_call(name, constraint)
        case typeinfer.StaticGetItemConstraint() if constraint.fallback:
            yield from of_call("getitem", constraint.fallback)
        case (
            typeinfer.SetItemConstraint(target=owner, index=index, value=value)
            | typeinfer.StaticSetItemConstraint(target=owner, index_var=index, value=value)
        ):
            operands = list(map(type_of, (owner, index, value)))
            yield from (kind.refuse_call("setitem", operands) for kind in ours(owner, index, value))
        case typeinfer.ExhaustIterConstraint(iterator=source) if isinstance(type_of(source), Refusing):
            yield type_of(source).refuse_call("getiter", [type_of(source)])


def _library_name(callee: types.Type) -> str | None:
    """The name of a function, unless it is the user's own, whose error tells what failed inside it."""
    if isinstance(callee, SpecialType):
        return callee.name
    if isinstance(callee, types.NumberClass):
        return "cast"
    return getattr(callee.typing_key, "__name__", None) if isinstance(callee, types.BaseFunction) else None


def _resolve_setattr(context: Any, owner: types.Type, name: str, value: types.Type) -> Any:
    """Numba types an assignment to any attribute that can be read, and fails only when it lowers that."""
    if isinstance(owner, types.BaseNamedTuple):
        raise CompileError(f"A struct cannot be changed. Make a new one, as in `item = item._replace({name}=...)`.")
    if isinstance(owner, Refusing):
        raise CompileError(f"The attributes of {owner} cannot be assigned.")
    return _numba_resolve_setattr(context, owner, name, value)


REPLACEMENTS = [
    (typeinfer.TypeInferer, "propagate", _propagate),
    (CUDATypingContext, "resolve_setattr", _resolve_setattr),
]
