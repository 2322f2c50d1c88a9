"""NumPy's elementwise functions on single numbers, for fragments and for reductions over threads."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np
from numba.cuda import types

from ..._frontend import kernel_state
from ..._numba.compiler import calls
from ..._numba.types import element_of
from ...errors import CompileError, listing
from .code import Code, Value
from .ptx import emit

Scalar = Callable[..., Value]  # computes one number from numbers of one type


class Function(NamedTuple):
    """An elementwise function.

    Its operands are first brought to one type. It `takes` "numbers" with booleans as integers, "any" with booleans as
    they are, "bits" and "integers" alike but without floats, or it converts all to "floats" or to "booleans".
    """

    arity: int
    takes: Literal["numbers", "any", "bits", "integers", "floats", "booleans"]
    compute: Scalar
    is_test: bool = False  # whether it gives booleans


def as_numba_does(function: Any, code: Code, *argtypes: types.Type) -> Scalar:
    """Calls an operator, a device function or an instruction on values of these types."""
    result, call = calls.lowered(code.context, code.builder, function, argtypes)
    return lambda *values: Value(code, result, call([value.ir for value in values]))


def _numbas(function: Any) -> Scalar:
    def compute(*values: Value) -> Value:
        code, key = values[0].code, (function, *(value.type for value in values))
        if key not in code.resolved:  # a fragment has up to hundreds of elements, and resolving is slow
            code.resolved[key] = as_numba_does(function, code, *key[1:])
        return code.resolved[key](*values)

    return compute


add, subtract, multiply, divide, less, equal = map(
    _numbas, (operator.add, operator.sub, operator.mul, operator.truediv, operator.lt, operator.eq)
)
_WITH_FAST_FORM = ("sin", "cos", "tan", "exp", "log", "log2", "log10", "pow")


def _libdevice(name: str) -> Scalar:
    def compute(*values: Value) -> Value:
        code, kind = values[0].code, values[0].type
        fast = "fast_" * bool(kind == types.float32 and name in _WITH_FAST_FORM and code.context.fastmath)
        return code.call(f"__nv_{fast}{name}{'f' * (kind == types.float32)}", kind, *values)

    return compute


def _on_floats(compute: Scalar) -> Scalar:
    """A rounding function, which leaves integers as they are."""
    return lambda x: compute(x) if isinstance(x.type, types.Float) else x


def _number(like: Value, number: float) -> Value:
    return like.code.constant(number, like.type)


def is_nan(x: Value) -> Value:
    return ~equal(x, x)


def extremum(which: str, skips_nan: bool, left: Value, right: Value) -> Value:
    """The "min" or "max". Of a NaN and a number it gives the number if it `skips_nan`, and otherwise NaN."""
    code, kind = left.code, types.unliteral(left.type)
    if kind == types.boolean:
        return left | right if which == "max" else left & right
    must_keep = isinstance(kind, types.Float) and not skips_nan
    in_one = must_keep and kind == types.float32 and kernel_state.active_target().major >= 8
    text = f"{which}{'.NaN' * in_one}.{element_of(kind).ptx} %0, %1, %2;"
    result = emit(code, text, left, right, results=[kind], pure=True)[0]
    if must_keep and not in_one:
        return code.select(is_nan(left) | is_nan(right), _number(result, math.nan), result)
    return result


maximum, minimum, fmax, fmin = (
    functools.partial(extremum, which, skips_nan) for skips_nan in (False, True) for which in ("max", "min")
)


def _sign(x: Value) -> Value:
    code, zero = x.code, _number(x, 0)
    return code.select(less(zero, x), _number(x, 1), code.select(less(x, zero), _number(x, -1), x))


def _power(x: Value, exponent: Value) -> Value:
    return (_libdevice("pow") if isinstance(x.type, types.Float) else _numbas(operator.pow))(x, exponent)


def _shift(opcode: str, x: Value, count: Value) -> Value:
    """PTX's shifts, like NumPy's and unlike LLVM's, are defined for counts beyond the width."""
    code, bits = x.code, x.type.bitwidth
    unsigned = count.to(types.uint64)
    clamped = code.select(unsigned < bits, unsigned, bits).to(types.uint32)
    suffix = f"b{bits}" if opcode == "shl" else element_of(x.type).ptx
    return emit(code, f"{opcode}.{suffix} %0, %1, %2;", x, clamped, results=[x.type], pure=True)[0]


def _sign_bit(x: Value) -> Value:
    return x.bitcast(types.Integer.from_bitwidth(x.type.bitwidth)) < 0


def _log_add_exp(exp: str, factor: float, x: Value, y: Value) -> Value:
    below = x.code.select(equal(x, y), _number(x, 0), subtract(fmin(x, y), fmax(x, y)))  # two infinities give no NaN
    return add(maximum(x, y), multiply(_libdevice("log1p")(_libdevice(exp)(below)), _number(x, factor)))


def _scaled(factor: float) -> Scalar:
    return lambda x: multiply(x, _number(x, factor))


def _fmod(x: Value, y: Value) -> Value:
    if isinstance(x.type, types.Float):
        return _libdevice("fmod")(x, y)
    return x % x.code.select(y.eq(0), _number(y, 1), y)


_SAME_NAMES = (
    "sin cos tan sinh cosh tanh exp exp2 expm1 log log2 log10 log1p sqrt cbrt fabs erf erfc lgamma "
    "asin acos atan asinh acosh atanh"
)
_ROWS: list[tuple[tuple[Any, ...], Function]] = [
    ((operator.add, np.add), Function(2, "numbers", add)),
    ((operator.sub, np.subtract), Function(2, "numbers", subtract)),
    ((operator.mul, np.multiply), Function(2, "numbers", multiply)),
    ((operator.truediv, np.divide), Function(2, "floats", divide)),
    ((operator.floordiv, np.floor_divide), Function(2, "numbers", _numbas(operator.floordiv))),
    ((operator.mod, np.mod), Function(2, "numbers", _numbas(operator.mod))),
    ((operator.pow, pow, np.power), Function(2, "numbers", _power)),
    ((math.pow,), Function(2, "floats", _power)),
    ((np.fmod, math.fmod), Function(2, "numbers", _fmod)),
    ((operator.neg, np.negative), Function(1, "numbers", _numbas(operator.neg))),
    ((operator.pos, np.positive, np.conjugate), Function(1, "numbers", lambda x: x)),
    ((abs, np.absolute), Function(1, "numbers", _numbas(abs))),
    ((np.sign,), Function(1, "numbers", _sign)),
    ((np.square,), Function(1, "numbers", lambda x: multiply(x, x))),
    ((np.reciprocal,), Function(1, "numbers", lambda x: divide(_number(x, 1), x))),
    ((operator.and_, np.bitwise_and), Function(2, "bits", operator.and_)),
    ((operator.or_, np.bitwise_or), Function(2, "bits", operator.or_)),
    ((operator.xor, np.bitwise_xor), Function(2, "bits", operator.xor)),
    ((operator.invert, np.invert), Function(1, "bits", operator.invert)),
    ((operator.lshift, np.left_shift), Function(2, "integers", functools.partial(_shift, "shl"))),
    ((operator.rshift, np.right_shift), Function(2, "integers", functools.partial(_shift, "shr"))),
    ((np.logical_and,), Function(2, "booleans", operator.and_)),
    ((np.logical_or,), Function(2, "booleans", operator.or_)),
    ((np.logical_xor,), Function(2, "booleans", operator.xor)),
    ((np.logical_not,), Function(1, "booleans", operator.invert)),
    ((operator.lt, np.less), Function(2, "numbers", less, True)),
    ((operator.le, np.less_equal), Function(2, "numbers", _numbas(operator.le), True)),
    ((operator.gt, np.greater), Function(2, "numbers", _numbas(operator.gt), True)),
    ((operator.ge, np.greater_equal), Function(2, "numbers", _numbas(operator.ge), True)),
    ((operator.eq, np.equal), Function(2, "numbers", equal, True)),
    ((operator.ne, np.not_equal), Function(2, "numbers", _numbas(operator.ne), True)),
    ((np.isnan, math.isnan), Function(1, "floats", is_nan, True)),
    ((np.isinf, math.isinf), Function(1, "floats", _numbas(math.isinf), True)),
    ((np.isfinite, math.isfinite), Function(1, "floats", _numbas(math.isfinite), True)),
    ((np.signbit,), Function(1, "floats", _sign_bit, True)),
    ((np.maximum,), Function(2, "any", maximum)),
    ((np.minimum,), Function(2, "any", minimum)),
    ((np.fmax,), Function(2, "any", fmax)),
    ((np.fmin,), Function(2, "any", fmin)),
    ((np.floor, math.floor), Function(1, "any", _on_floats(_libdevice("floor")))),
    ((np.ceil, math.ceil), Function(1, "any", _on_floats(_libdevice("ceil")))),
    ((np.trunc, math.trunc), Function(1, "any", _on_floats(_libdevice("trunc")))),
    ((np.rint, np.round, round), Function(1, "any", _on_floats(_libdevice("rint")))),
    ((np.degrees, np.rad2deg, math.degrees), Function(1, "floats", _scaled(180 / math.pi))),
    ((np.radians, np.deg2rad, math.radians), Function(1, "floats", _scaled(math.pi / 180))),
    ((np.logaddexp,), Function(2, "floats", functools.partial(_log_add_exp, "exp", 1))),
    ((np.logaddexp2,), Function(2, "floats", functools.partial(_log_add_exp, "exp2", 1 / math.log(2)))),
    ((math.gamma,), Function(1, "floats", _libdevice("tgamma"))),
    ((math.remainder,), Function(2, "floats", _libdevice("remainder"))),
    *(
        (tuple(getattr(module, name) for module in (math, np) if hasattr(module, name)), function)
        for arity, names in ((1, _SAME_NAMES), (2, "atan2 hypot copysign nextafter"))
        for name in names.split()
        for function in [Function(arity, "floats", _libdevice(name))]
    ),
]
FUNCTIONS = {spelling: function for spellings, function in _ROWS for spelling in spellings}

_COMBINING = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "min": np.minimum}
_COMBINING |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}


def combining(op: Value, kind: types.Type) -> Callable[[Value, Value], Value]:
    """What a reduction's `op`, a name or a function, makes of two values of this type. It is checked at once."""
    code, name = op.code, op.constant
    if isinstance(name, str):
        if name not in _COMBINING:
            names = listing(map(repr, _COMBINING), "or")
            raise CompileError(f"{code.name} takes a function of two values, or {names}, not {name!r}.")
        known = FUNCTIONS[_COMBINING[name]]
    else:
        known = FUNCTIONS.get(getattr(op.type, "typing_key", None))  # type: ignore[assignment]
    if known and known.arity == 2 and not isinstance(kind, types.Complex):
        return _elementwise(known, kind, code)
    callee = {"sum": operator.add, "prod": operator.mul}.get(name, op.type)
    result = None if callee is op.type and isinstance(name, str) else calls.result_type(callee, [kind, kind])
    if result is None or not calls.converts(result, kind):
        raise CompileError(
            f"{code.name} needs a function that makes one {kind} of two, but {name or op.type} gives "
            f"{result or 'nothing'} for them."
        )
    return lambda left, right: _numbas(callee)(left, right).to(kind)


def _elementwise(function: Function, kind: types.Type, code: Code) -> Callable[[Value, Value], Value]:
    if isinstance(kind, types.BaseTuple):
        members = [_elementwise(function, member, code) for member in kind]
        return lambda left, right: code.pack(
            [combine(*pair) for combine, *pair in zip(members, left.items, right.items, strict=True)], kind
        )
    is_float = isinstance(kind, types.Float)
    if (function.takes in ("bits", "integers") and is_float) or (function.takes == "floats" and not is_float):
        raise CompileError(f"{code.name} cannot combine values of {kind} with that function.")
    operand = types.boolean if function.takes == "booleans" else kind
    return lambda left, right: function.compute(left.to(operand), right.to(operand)).to(kind)
