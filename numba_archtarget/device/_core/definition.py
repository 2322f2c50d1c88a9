"""Defines instructions, and the types that they work on.

An instruction is a generator. It checks its arguments, yields the type of its result, is sent the `Code` to append
to, and returns the result. Typing runs it up to the `yield`; lowering runs it again, whole, in the caller's function.

A type checker holds a kernel's call to the definition's annotations. So a run-time parameter of an instruction is
annotated `Operand`, which admits anything, although the definition receives a `Value`.
"""

import difflib
import functools
import inspect
import typing
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Annotated, Any, ClassVar, ParamSpec, TypeVar

from numba.cuda import types
from numba.cuda.extending import (
    core_models,
    infer_getattr,
    lower_builtin,
    lower_getattr,
    register_model,
    typeof_impl,
)
from numba.cuda.typing.templates import AbstractTemplate, AttributeTemplate, Signature, infer_global

from ..._frontend import kernel_state
from ..._numba.compiler import overrides
from ..._numba.constants import constant_types
from ..._numba.constants.constant_types import UNKNOWN, constant_of, type_of_constant
from ..._numba.types import numba_type
from ...errors import CompileError, Error, listing
from .code import Code, Value
from .documentation import MEMBERS, Member, as_called, is_constant

_T = TypeVar("_T")
_P = ParamSpec("_P")
Constant = Annotated[_T, "constant"]
Steps = Generator[types.Type | None, Code, Any]  # it returns a Value, unless it yields None
Definition = Callable[..., Steps]

_CONSTANT_KINDS = {int: "an integer", bool: "True or False", str: "a string"}
_SPELLINGS = {
    "bool": "A test for truth",
    "cast": "A cast",
    "getitem": "This subscript",
    "getiter": "Iteration",
    "matmul": "The matrix product",
    "setitem": "This assignment",
}


class Instruction(constant_types.DeviceAPI):
    """A function that only kernels can call."""

    def __init__(self, definition: Definition, name: str, needs: str | None = None) -> None:
        self.name, self._definition, self._needs = name, definition, needs
        self._signature = inspect.signature(definition)
        self.__name__ = self.__qualname__ = definition.__name__.lstrip("_")
        self.__module__, self.__doc__ = definition.__module__.partition("._")[0], definition.__doc__
        self.__signature__ = as_called(self._signature)

    def __get__(self, instance: object, owner: type | None = None) -> "Instruction":
        # With this, `inspect` and `help` take it for a function and not for data.
        return self

    def __repr__(self) -> str:
        return f"<instruction {self.name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise Error(
            f"{self.name} needs a GPU: it runs only in a kernel compiled by numba_archtarget, "
            "not in plain Python or in the simulator."
        )

    def __reduce__(self) -> Any:
        return self.__name__

    def _result_type(self, argtypes: Sequence[types.Type], keywords: Sequence[str] = ()) -> types.Type:
        """`keywords` name the last of the arguments."""
        code = Code(self.name)
        result = next(self._start(code, [Value(code, kind) for kind in argtypes], keywords))
        return types.void if result is None else result

    def _lower(self, context: Any, builder: Any, argtypes: Any, args: Any, keywords: Sequence[str] = ()) -> Any:
        code = Code(self.name, context, builder)
        if self._needs:
            code.require(self._needs)
        steps = self._start(code, [Value(code, *argument) for argument in zip(argtypes, args, strict=True)], keywords)
        result = appended(steps, code)
        return context.get_dummy_value() if result is None else result.ir

    def _inlined(self, args: Sequence[types.Type], kws: Mapping[str, types.Type], *receiver: types.Type) -> Signature:
        result = self._result_type((*receiver, *args, *kws.values()), tuple(kws))
        return overrides.inlined(result, args, kws, functools.partial(self._lower, keywords=tuple(kws)), *receiver)

    def _start(self, code: Code, values: Sequence[Value], keywords: Sequence[str]) -> Steps:
        split = len(values) - len(keywords)
        try:
            bound = self._signature.bind(*values[:split], **dict(zip(keywords, values[split:], strict=True)))
        except TypeError as error:
            raise CompileError(f"{self.name}({', '.join(self._signature.parameters)}): {error}.") from None
        bound.apply_defaults()
        for name, given in bound.arguments.items():
            parameter = self._signature.parameters[name]
            if parameter.kind is parameter.VAR_POSITIONAL:
                bound.arguments[name] = tuple(_argument(code, parameter, item) for item in given)
            else:
                bound.arguments[name] = _argument(code, parameter, given)
        return self._definition(*bound.args, **bound.kwargs)


def appended(steps: Steps, code: Code) -> Any:
    """Runs a definition to its end, and returns its value. One definition can so be part of another."""
    kind = next(steps)
    try:
        steps.send(code)
    except StopIteration as stop:
        return None if kind in (None, types.void) else stop.value.to(kind)
    raise AssertionError(f"{code.name} yields twice")


def _argument(code: Code, parameter: inspect.Parameter, given: Any) -> Any:
    """What the definition receives for an argument or a default."""
    if is_constant(parameter):
        return _constant(code, parameter, given.type) if isinstance(given, Value) else given
    if isinstance(given, Value):
        if given.type != types.none:
            return given
        if parameter.default is not None:
            raise CompileError(f"{code.name} needs a value for `{parameter.name}`, not None.")
        return None
    if given is None:
        return None
    kind = type_of_constant(given)
    return Value(code, kind) if code.builder is None else code.constant(given, kind)


def _constant(code: Code, parameter: inspect.Parameter, kind: types.Type) -> Any:
    is_pythons_type = parameter.name == "dtype" and getattr(kind, "typing_key", None) in (bool, int, float)
    value = numba_type(kind.typing_key) if is_pythons_type else constant_of(kind)
    if value is UNKNOWN:
        raise CompileError(
            f"{code.name} needs `{parameter.name}` at compile time, but this {types.unliteral(kind)} is "
            + ("different in each step of static_range. " if constant_types.is_unrolled(kind) else "not a constant. ")
            + "Build it from numbers, globals, closure values and arguments annotated as Constant."
        )
    wanted = typing.get_args(parameter.annotation)[0]
    if wanted in _CONSTANT_KINDS and type(value) is not wanted:
        raise CompileError(f"{code.name} takes {_CONSTANT_KINDS[wanted]} as `{parameter.name}`, not {value!r}.")
    return value


class DeviceType(types.Type, constant_types.DeviceAPI, constant_types.Refusing):
    """A type whose values are made of `members`. Its name must say all else that sets it apart."""

    # The nearest thing that is offered, by the names of attributes, functions and operators that are not.
    instead: ClassVar[Mapping[str, str]] = {}
    is_changed_in_place = False

    def __init_subclass__(cls) -> None:
        register_model(cls)(_MembersModel)

    def __init__(self, name: str, /, **members: types.Type) -> None:
        self.members = members
        super().__init__(name)

    @property
    def key(self) -> Any:
        return self.name, *self.members.values()  # the per-target copies of a function share a name

    def refuse_attribute(self, name: str) -> str:
        offered = sorted({each for kind in type(self).__mro__ for each in MEMBERS.get(kind, ()) if each[0] != "_"})
        close = [f"Did you mean `.{each}`?" for each in difflib.get_close_matches(name, offered, n=1)]
        hint = self.instead.get(name) or next(iter(close), f"It has {listing(offered, 'and') or 'no attributes'}.")
        return f"{self} has no attribute `{name}`. {hint}"

    def refuse_call(self, name: str, argtypes: list[types.Type]) -> str:
        given = ", ".join(str(types.unliteral(kind)) for kind in argtypes)
        hint = self.instead.get(name) or self.instead.get(
            "", f"The API reference lists what a {type(self).__name__} has."
        )
        return f"{_SPELLINGS.get(name, f'`{name}`')} is not offered for ({given}). {hint}"

    def refuse_mixing(self, other: types.Type) -> str:
        hint = self.instead.get("=", "Give each its own name.")
        return f"One variable cannot hold both {self} and {types.unliteral(other)}. {hint}"


class _MembersModel(core_models.StructModel):
    def __init__(self, manager: Any, kind: DeviceType) -> None:
        super().__init__(manager, kind, list(kind.members.items()))


class _Callee(types.Callable):
    """The type of an instruction, or of a method with its receiver."""

    def __init__(self, instruction: Instruction, *receiver: types.Type) -> None:
        self.instruction, self.receiver = instruction, receiver
        super().__init__(instruction.name)

    @property
    def key(self) -> Any:
        return self.instruction, self.receiver

    def get_call_type(self, context: Any, args: Sequence[types.Type], kws: Mapping[str, types.Type]) -> Signature:
        return self.instruction._inlined(args, dict(kws), *self.receiver)

    def get_call_signatures(self) -> tuple[tuple[()], bool]:
        return (), True

    def get_impl_key(self, signature: Signature) -> type:
        return _Callee


class _Function(_Callee, types.Dummy):
    """An instruction as a value, which takes no storage."""


register_model(_Function)(core_models.OpaqueModel)
register_model(_Callee)(lambda manager, kind: manager.lookup(*kind.receiver))
typeof_impl.register(Instruction)(lambda value, context: _Function(value))
# Only numba-cuda's own compiles come here, and are told how to get one of ours.
lower_builtin(_Callee, types.VarArg(types.Any))(lambda *call: kernel_state.active_target())


def _name_of(definition: Definition) -> str:
    """Its name as a kernel spells it: that of the public module below `device`, then its own."""
    unit = definition.__module__.rpartition(".device.")[2].partition(".")[0]
    return f"{unit}.{definition.__name__}"


def instruction(needs: str | None = None) -> Callable[[Callable[_P, Steps]], Callable[_P, Any]]:
    """Defines a function for kernels. `needs` is the feature that a target must have for it."""
    return lambda definition: Instruction(definition, _name_of(definition), needs)


def _add_attribute(owner: type, name: str, resolve: Callable[[Any], types.Type], lower: Callable[..., Any]) -> None:
    members = {"key": owner, f"resolve_{name}": lambda template, kind: resolve(kind)}
    infer_getattr(type(f"{owner.__name__}_{name}", (AttributeTemplate,), members))
    lower_getattr(owner, name)(lower)


def _document(owner: type, name: str, member: Instruction, *, is_called: bool) -> None:
    _receiver, *parameters = member.__signature__.parameters.values()
    signature = inspect.Signature(parameters) if is_called else None
    MEMBERS[owner][name] = Member(name, signature, inspect.cleandoc(member.__doc__ or ""))


def _member(owner: type, definition: Definition, name: str | None, needs: str | None) -> tuple[str, Instruction]:
    name = name or definition.__name__.lstrip("_")
    return name, Instruction(definition, f"{owner.__name__}.{name}", needs)


def method(owner: type, needs: str | None = None, *, name: str | None = None) -> Callable[[Definition], Definition]:
    """Defines a method of the values of a class of types. Leading underscores are not part of its name."""

    def define(definition: Definition) -> Definition:
        attr, member = _member(owner, definition, name, needs)
        _document(owner, attr, member, is_called=True)
        _add_attribute(owner, attr, lambda kind: _Callee(member, kind), lambda context, builder, kind, value: value)
        return definition

    return define


def attribute(owner: type, needs: str | None = None, *, name: str | None = None) -> Callable[[Definition], Definition]:
    """Defines an attribute that is computed at run time."""

    def define(definition: Definition) -> Definition:
        attr, member = _member(owner, definition, name, needs)
        _document(owner, attr, member, is_called=False)
        _add_attribute(
            owner,
            attr,
            lambda kind: member._result_type([kind]),
            lambda context, builder, kind, value: member._lower(context, builder, [kind], [value]),
        )
        return definition

    return define


def expose(owner: type, **docs: str) -> None:
    """Makes Python attributes of a class of types compile-time constants of its values, each with its docstring."""
    for name, doc in docs.items():
        MEMBERS[owner][name] = Member(name, None, f"{doc} It is a compile-time constant.")
        constant_types.expose(owner, name)

        def resolve(kind: types.Type, name: str = name) -> types.Type:
            return type_of_constant(getattr(kind, name))

        def lower(context: Any, builder: Any, kind: types.Type, value: Any, name: str = name) -> Any:
            return context.get_constant_generic(builder, resolve(kind, name), getattr(kind, name))

        _add_attribute(owner, name, resolve, lower)


def function(owner: type, *functions: Any) -> Callable[[Definition], Definition]:
    """Defines what these functions of Python's or NumPy's do when an argument has a type of the class `owner`."""

    def define(definition: Definition) -> Definition:
        for each in functions:
            overrides.register(each, owner, Instruction(definition, each.__name__)._inlined)
        return definition

    return define


def operation(
    function: Any, owner: type, when: Callable[[Sequence[types.Type]], bool] | None = None
) -> Callable[[Definition], Definition]:
    """Defines an operator or a built-in `when` it has certain operands: by default a first one of the class `owner`."""

    def define(definition: Definition) -> Definition:
        _, member = _member(owner, definition, function.__name__, None)
        if definition.__doc__:  # arithmetic has none, and is described once, with its type
            _document(owner, f"__{function.__name__}__", member, is_called=True)

        class Template(AbstractTemplate):
            key = function
            prefer_literal = True

            def generic(self, args: Sequence[types.Type], kws: Any) -> Signature | None:
                if args and (when(args) if when else isinstance(args[0], owner)):
                    return Signature(member._result_type(args), args, None)
                return None

            def get_impl_key(self, signature: Signature) -> Instruction:
                return member

        infer_global(function, types.Function(Template))
        lower_builtin(member, types.VarArg(types.Any))(
            lambda context, builder, signature, args: member._lower(context, builder, signature.args, args)
        )
        return definition

    return define
