"""`default_bits=32`: literals take the type of what they meet, as in NumPy 2, and operators do not widen to 64 bits.

The folding pass marks each literal of such a function, and turns each operator into a call of an `Operator`.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

from numba.cuda import types
from numba.cuda.core.imputils import lower_constant
from numba.cuda.extending import core_models, lower_cast, register_model, typeof_impl
from numba.cuda.typeconv import Conversion
from numba.cuda.typing.templates import Signature

from ..compiler import calls, overrides
from .constant_types import Unrolled

# The function that is being compiled, if it has the option. Its callees each have their own.
narrowed_function: ContextVar[Callable | None] = ContextVar("narrowed_function", default=None)

_MAX_PRODUCTS = 16  # a power up to this is multiplied out


class _Weak:
    def unify(self, context: Any, other: types.Type) -> types.Type | None:
        return promoted([self, other]) if _is_real(other) else None


class Int32Literal(_Weak, types.IntegerLiteral):
    literal_type = types.int32

    def __init__(self, value: int) -> None:
        super().__init__(int(value))
        self.name = f"Literal[int32]({int(value)})"


class Float32Literal(_Weak, types.Literal, types.Float):
    """It is a float32, but converts to float64 with all its digits."""

    literal_type = types.float32

    def __init__(self, value: float) -> None:
        self._literal_init(float(value))
        types.Float.__init__(self, "float32")
        self.name = f"Literal[float32]({float(value)!r})"

    @property
    def key(self) -> str:
        return self.name  # 0.0 and -0.0 are equal, and NaN is not

    def can_convert_to(self, context: Any, other: types.Type) -> Conversion | None:
        conversion = context.can_convert(types.float32, other)
        return conversion and max(conversion, Conversion.promote)


class _Int(int):
    pass


class _Float(float):
    pass


class _Tuple(tuple):
    pass


def marked(value: Any) -> Any:
    """The same constant in a class that Numba types as a 32-bit literal, or None if it holds no such number."""
    if type(value) is tuple and value and None not in (items := list(map(marked, value))):
        return _Tuple(items)
    if type(value) is int and types.int32.minval <= value <= types.int32.maxval:
        return _Int(value)
    return _Float(value) if type(value) is float else None


def _type_of(value: Any) -> types.Type:
    return types.Tuple(list(map(_type_of, value))) if isinstance(value, tuple) else types.literal(value)


types.Literal.ctor_map.update({_Int: Int32Literal, _Float: Float32Literal, _Tuple: _type_of})
for _class in (_Int, _Float, _Tuple):
    typeof_impl.register(_class)(lambda value, context: _type_of(value))
register_model(Int32Literal)(core_models.IntegerModel)
register_model(Float32Literal)(lambda manager, kind: manager.lookup(types.float32))
lower_constant(Float32Literal)(lambda context, builder, kind, value: context.get_constant(types.float32, value))


def _cast_literal(context: Any, builder: Any, source: Float32Literal, destination: types.Type, value: Any) -> Any:
    exact = types.float32 if destination == types.float32 else types.float64
    return context.cast(builder, context.get_constant(exact, source.literal_value), exact, destination)


for _destination in (types.Integer, types.Float, types.Complex, types.Boolean):
    lower_cast(Float32Literal, _destination)(_cast_literal)


def _is_real(kind: Any) -> bool:
    return isinstance(kind, types.Number | types.Boolean) and not isinstance(kind, types.Complex)


def promoted(kinds: Sequence[Any], floating: bool = False) -> types.Type:
    """The type in which real numbers are combined. It has 64 bits only if one of them needs that."""
    firm = [kind for kind in kinds if not isinstance(kind, types.Literal | Unrolled | types.Boolean)]
    if floating or not all(isinstance(kind, types.Integer | types.Boolean) for kind in kinds):
        return types.float64 if types.float64 in firm else types.float32
    literals = [kind.literal_value for kind in kinds if isinstance(kind, types.IntegerLiteral)]
    wide = [kind for kind in firm if kind.bitwidth >= 32]
    reached = [*literals, *(limit for kind in wide for limit in (kind.minval, kind.maxval))]
    candidates = *wide, types.int32, types.int64
    fitting = (kind for kind in candidates if all(kind.minval <= number <= kind.maxval for number in reached))
    return next(fitting, types.uint64)


_WRAPPING = {operator.add: "add", operator.sub: "sub", operator.mul: "mul"}
_OF_FLOATS = {
    operator.truediv,
    float,
    *(getattr(math, name) for name in dir(math) if callable(getattr(math, name)) and name[0] != "_"),
} - {math.ldexp, math.gcd, math.floor, math.ceil, math.trunc}
_ON_BITS = {operator.and_, operator.or_, operator.xor, operator.invert}
_KEEPING_TYPE = {
    *(*_WRAPPING, *_ON_BITS, operator.floordiv, operator.mod, operator.pow, operator.lshift, operator.rshift),
    *(operator.neg, operator.pos, abs, min, max, pow, divmod, int, float),
}
_COMPARISONS = {operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne}
FUNCTIONS = frozenset({*_OF_FLOATS, *_KEEPING_TYPE, *_COMPARISONS})


class Operator(overrides.Special):
    """One of `FUNCTIONS` under the 32-bit rules. `in_place` is its augmented assignment, for mutable operands."""

    def __init__(self, function: Callable, in_place: Callable | None) -> None:
        self.function, self.in_place = function, in_place

    def __str__(self) -> str:
        return self.function.__name__

    def signature(self, context: Any, args: Sequence[types.Type], kws: Mapping[str, types.Type]) -> Signature | None:
        function = self.in_place if self.in_place and args[0].mutable else self.function
        if kws or not args or not all(map(_is_real, args)) or self._is_numbas(args):
            return _as_numba_does(context, function, args, kws)
        if literal := self._folded(args):
            value = literal.literal_value
            return overrides.inlined(
                literal, args, {}, lambda context, builder, *_: context.get_constant_generic(builder, literal, value)
            )
        kind = promoted(args, function in _OF_FLOATS)
        if function in (int, float):
            kind = kind if function is float or isinstance(kind, types.Integer) else types.int32
            return overrides.inlined(kind, [kind], {}, lambda context, builder, kinds, values: values[0])
        is_power = function in (operator.pow, pow)
        target = math.pow if is_power and isinstance(kind, types.Float) else operator.pow if is_power else function
        result = calls.result_type(target, [kind] * len(args))
        if result is None:
            return None
        if function in _KEEPING_TYPE:
            result = types.UniTuple(kind, 2) if function is divmod else kind
        constant = args[-1].literal_value if isinstance(args[-1], types.IntegerLiteral) else None
        return overrides.inlined(result, [kind] * len(args), {}, functools.partial(_lower, target, result, constant))

    def _is_numbas(self, args: Sequence[types.Type]) -> bool:
        """Whether Numba's result is already no wider than the operands, or stays a static index."""
        if all(isinstance(kind, types.Boolean) for kind in args):
            return self.function in _ON_BITS
        if all(isinstance(kind, Unrolled | types.IntegerLiteral) for kind in args):
            is_static = any(isinstance(kind, Unrolled) for kind in args)
            return is_static and isinstance(calls.result_type(self.function, args), Unrolled)
        return len({*args}) == 1 and not isinstance(args[0], types.Integer) and args[0].bitwidth < 32

    def _folded(self, args: Sequence[types.Type]) -> types.Type | None:
        """Literals give a literal, so `2 * math.pi` still has all its digits where it meets a float64."""
        if not all(isinstance(kind, types.IntegerLiteral | Float32Literal) for kind in args):
            return None
        if self.function in (operator.lshift, operator.pow, pow) and abs(args[-1].literal_value) > 1024:
            return None
        try:
            value = self.function(*(kind.literal_value for kind in args))
        except (ArithmeticError, TypeError, ValueError):
            return None
        return types.literal(number) if isinstance(number := marked(value), int | float) else None


operator_for = functools.cache(Operator)


def _as_numba_does(context: Any, function: Callable, args: Sequence[types.Type], kws: Any) -> Signature | None:
    callee = context.resolve_value_type(function)
    signature = context.resolve_function_type(callee, tuple(args), kws)
    if signature is None or kws:
        return None
    return overrides.inlined(
        signature.return_type,
        args,
        {},
        lambda context, builder, kinds, values: calls.lowered(context, builder, callee, kinds)[1](values),
    )


def _lower(
    function: Any, result: types.Type, constant: int | None, context: Any, builder: Any, kinds: Any, values: Any
) -> Any:
    kind, first = kinds[0], values[0]
    if function in (math.pow, operator.pow) and constant is not None and 0 < constant <= _MAX_PRODUCTS:
        return functools.reduce(builder.mul if isinstance(kind, types.Integer) else builder.fmul, [first] * constant)
    if isinstance(kind, types.Integer):
        if function in _WRAPPING:
            return getattr(builder, _WRAPPING[function])(*values)
        if function in (operator.floordiv, operator.mod, divmod):
            pair = _divided(context, builder, kind, first, values[1], constant)
            return context.make_tuple(builder, result, pair) if function is divmod else pair[function is operator.mod]
    returned, call = calls.lowered(context, builder, function, kinds)
    return context.cast(builder, call(values), returned, result)


def _divided(context: Any, builder: Any, kind: types.Integer, left: Any, right: Any, constant: int | None) -> list[Any]:
    """Python's quotient and remainder. Numba would widen to 64 bits, whose division is a subroutine."""
    if constant and constant > 0 and constant.bit_count() == 1:
        shift = builder.ashr if kind.signed else builder.lshr
        return [shift(left, left.type(constant.bit_length() - 1)), builder.and_(left, left.type(constant - 1))]
    implementation = context.get_function(divmod, types.UniTuple(kind, 2)(kind, kind))
    pair = implementation(builder, [left, right])
    return [builder.extract_value(pair, position) for position in (0, 1)]
