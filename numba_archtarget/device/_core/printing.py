"""`print` of values that hold many elements, a row to a line, in NumPy's brackets."""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types

from ...errors import CompileError
from .code import Code, Operand, Value
from .definition import Steps, function

WINDOW = 16  # elements in one call of `printf`, which takes up to 32
# Within it, the elements of a row from a column on are there to print. The arguments are the row, column and count.
Window = Callable[[Value, Value, int], AbstractContextManager[Sequence[Value]]]


_printers: dict[type, tuple[Callable[[Code, Any], Value], Callable[[Value], Window]]] = {}


def accept(owner: type, prints: Callable[[Code, Any], Value], window: Callable[[Value], Window]) -> None:
    """Lets `print` take values of a class of types with a `shape`. `prints` says whether this thread prints one."""
    _printers[owner] = prints, window
    function(owner, print)(_print)


def _printer(value: Value) -> Any:
    return next((printer for owner, printer in _printers.items() if isinstance(value.type, owner)), None)


def _print(*values: Value) -> Steps:
    if any(isinstance(value.type, types.BaseTuple) and any(map(_printer, value.items)) for value in values):
        raise CompileError("`print` takes tiles and fragments as arguments of their own, not in a tuple.")
    code = yield None
    prints = next(_printer(value)[0](code, value.type) for value in values if _printer(value))
    for is_printable, run in itertools.groupby(values, lambda value: bool(_printer(value))):
        given = list(run)
        if is_printable:
            for value in given:
                _print_rows(value)
            continue
        with code.when(prints):
            numbas = code.context.get_function(print, types.none(*(value.type for value in given)))
            numbas(code.builder, [value.ir for value in given])
    return None


def _print_rows(value: Value) -> None:
    code, (*outer, columns), window = value.code, value.type.shape, _printer(value)[1](value)
    rows, (whole, rest) = math.prod(outer), divmod(columns - 1, WINDOW)

    def text(condition: Value, if_true: str, if_false: str) -> Value:
        return code.select(condition, _string(code, if_true), _string(code, if_false))

    def show(row: Value, column: Value, count: int, ending: Callable[[], Value]) -> None:
        with window(row, column, count) as elements:
            opening = text(row.eq(0), "[[" if outer else "[", " [")
            first = code.select(column.eq(0), opening, _string(code, " "))
            formats, numbers = zip(*map(_formatted, elements), strict=True)
            _printf(code, f"%s{' '.join(formats)}%s", [first, *numbers, ending()])

    with code.loop(0, rows) as row:
        if whole:
            with code.loop(0, whole) as part:
                show(row, part * WINDOW, WINDOW, lambda: _string(code, ""))
        last = "]]\n" if outer else "]\n"
        show(row, code.constant(whole * WINDOW), rest + 1, lambda: text(row.eq(rows - 1), last, "]\n"))


def _formatted(element: Value) -> tuple[str, Operand]:
    code, kind = element.code, element.type
    if kind == types.boolean:
        return "%s", code.select(element, _string(code, " True"), _string(code, "False"))
    if isinstance(kind, types.Integer):
        return ("%6lld", element.to(types.int64)) if kind.signed else ("%6llu", element.to(types.uint64))
    if isinstance(kind, types.Complex):
        return "%.8g%+.8gj", element.to(types.complex128)
    wide = element if kind == types.float64 else element.to(types.float32)
    return "%11.8g", wide.to(types.float64)


def _string(code: Code, text: str) -> Value:
    return Value(code, types.voidptr, code.context.insert_string_const_addrspace(code.builder, text))


def _printf(code: Code, template: str, values: Sequence[Value]) -> None:
    builder = code.builder
    packed = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [each.ir for each in values]))
    pointer = Value(code, types.voidptr, builder.bitcast(packed, ir.IntType(8).as_pointer()))
    code.call("vprintf", types.int32, _string(code, template), pointer)
