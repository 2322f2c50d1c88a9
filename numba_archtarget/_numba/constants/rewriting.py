"""What the folding pass does to statements besides computing them: it puts constants where typing can see them."""

import dataclasses
import dis
import operator
from collections.abc import Callable
from itertools import zip_longest
from typing import Any

from numba.cuda import types
from numba.cuda.core import ir
from numba.cuda.core.imputils import lower_constant
from numba.cuda.dispatcher import CUDADispatcher

from ...errors import CompileError
from ..compiler.structs import BoundMethod
from ..types import ConstantType, constant_fields, constant_positions
from . import default_bits, slices
from .constant_types import CONSTANT_FIELDS, UNKNOWN, Sliceable
from .evaluation import is_literal
from .propagation import Folder

_ASSIGNS_AN_ITEM: Any = (*ir.setitem_types, *ir.staticsetitem_types)


class _Carrier:
    """Takes a constant into a device function or a struct as a kernel's `Constant` arguments arrive: in its type."""

    def __init__(self, value: Any) -> None:
        try:
            self._numba_type_ = ConstantType(value)
        except TypeError as error:
            raise CompileError(str(error)) from None


lower_constant(ConstantType)(lambda context, builder, kind, value: context.get_constant_undef(kind))


def _calls_itself(function: Callable) -> bool:
    reads = (each for each in dis.get_instructions(function) if each.opname in ("LOAD_GLOBAL", "LOAD_DEREF"))
    return any(each.argval == function.__name__ for each in reads)


class Rewriter(Folder):
    """A walk that also adapts calls and subscripts, and under `default_bits=32` literals and operators."""

    def __init__(self, state: Any, *options: Any) -> None:
        super().__init__(state, *options)
        self._sources: dict[str, Any] = {}  # each variable's expression as the user wrote it
        self._is_narrowed = state.func_id.func is default_bits.narrowed_function.get()
        self._own_lines = _lines_of(state.func_id.func.__code__) if self._is_narrowed else set()

    def _adapt(self, statement: Any, block: Any) -> Any:
        self._block, self._loc = block, statement.loc
        if isinstance(statement, _ASSIGNS_AN_ITEM):
            index = self._spelled_index(statement.target, getattr(statement, "index_var", statement.index))
            return ir.SetItem(statement.target, index, statement.value, statement.loc) if index else statement
        if not isinstance(statement, ir.assign_types):
            return statement
        source = self._sources[statement.target.name] = statement.value
        op = getattr(source, "op", None)
        if op == "call":
            self._adapt_call(source)
        elif op in ("getitem", "static_getitem") and self.value(statement.target) is UNKNOWN:
            index = self._spelled_index(source.value, source.index if op == "getitem" else source.index_var)
            statement.value = ir.Expr.getitem(source.value, index, source.loc) if index else source
        # The statements of an inlined function keep the arithmetic that it was written for.
        if (statement.loc.filename, statement.loc.line) in self._own_lines:
            self._narrow(statement)
        return statement

    def _added(self, source: Any) -> Any:
        """A new variable, assigned before the present statement."""
        assignment = ir.Assign(source, self._block.scope.make_temp(self._loc), self._loc)
        self._block.body.append(assignment)
        self.types.define(assignment)
        self.changed = True
        return assignment.target

    def _carried(self, name: str, value: Any) -> Any:
        return self._added(ir.Global(name, self.types.at(self._loc, lambda: _Carrier(value)), self._loc))

    def _adapt_call(self, call: Any) -> None:
        callee = self.value(call.func)
        if isinstance(callee, CUDADispatcher):
            self._pass_constants(call, callee.py_func, 0)
        elif isinstance(callee, type) and issubclass(callee, tuple) and hasattr(callee, "_fields"):
            self._fill_struct(call, callee)
        elif isinstance(callee, type) and dataclasses.is_dataclass(callee) and self._is_opaque(callee):
            self.types.at(call.loc, lambda: _refuse_dataclass(callee))
        elif callee is UNKNOWN and getattr(self._sources.get(call.func.name), "op", None) == "getattr":
            values = map(self.value, (*call.args, *dict(call.kws).values()))
            if any(value is not UNKNOWN and not is_literal(value) for value in values):
                method = self.types.of(call.func)
                if isinstance(method, BoundMethod) and method.callee:
                    self._pass_constants(call, method.callee.dispatcher.py_func, 1)

    def _pass_constants(self, call: Any, function: Any, first: int) -> None:
        """Gives a device function its constant arguments in the form that suits it."""
        names = function.__code__.co_varnames
        annotated = {names[position] for position in constant_positions(function)}

        def passed(name: str, variable: Any) -> Any:
            value = self.value(variable)
            if value is not UNKNOWN and name in annotated and not is_literal(value):
                return self._carried(name, value)
            if is_literal(value) and _calls_itself(function):
                # Numba compiles a function again for a literal, and recursion cannot cross from one copy to another.
                return self._added(ir.Const(value, call.loc, use_literal_type=False))
            return variable

        call.args = [passed(*each) for each in zip_longest(names[first : first + len(call.args)], call.args)]
        call.kws = tuple((name, passed(name, each)) for name, each in call.kws)

    def _fill_struct(self, call: Any, struct: Any) -> None:
        """Spells out the defaults, which Numba ignores, and puts the `Constant` fields into the struct's type."""
        constants = constant_fields(struct)
        CONSTANT_FIELDS.update(constants)
        if call.vararg:
            if not (constants or struct._field_defaults) or not isinstance(self.types.of(call.vararg), types.BaseTuple):
                return
            call.args, call.vararg = [*call.args, *self._items(call.vararg)], None

        def passed(name: str, variable: Any) -> Any:
            if name not in constants:
                return variable
            if (value := self.value(variable)) is UNKNOWN:
                self.types.at(call.loc, lambda: _refuse_field(struct, name))
            return self._carried(name, value)

        def default(name: str, value: Any) -> Any:
            if name in constants:
                return self._carried(name, value)
            narrowed = default_bits.marked(value) if self._is_narrowed else None
            return self._added(ir.Global(name, value if narrowed is None else narrowed, call.loc))

        given = {*struct._fields[: len(call.args)], *dict(call.kws)}
        call.args = [passed(*each) for each in zip_longest(struct._fields[: len(call.args)], call.args)]
        call.kws = (
            *((name, passed(name, each)) for name, each in call.kws),
            *((name, default(name, value)) for name, value in struct._field_defaults.items() if name not in given),
        )

    def _items(self, starred: Any) -> list[Any]:
        """A variable for each item of a tuple. Numba adds `*a, b` up as `a + (b,)`, and `b` may be a constant."""
        source, values = self._source(starred), self.value(starred)
        op = getattr(source, "op", None)
        if op == "build_tuple":
            return source.items
        if op == "binop" and source.fn is operator.add:
            return [*self._items(source.lhs), *self._items(source.rhs)]
        kind: Any = self.types.of(starred)
        places = range(len(kind))
        items = [self._added(ir.Expr.static_getitem(starred, place, None, self._loc)) for place in places]
        if values is not UNKNOWN:
            self.known.update(zip((item.name for item in items), values, strict=True))
        return items

    def _source(self, variable: Any) -> Any:
        source = self._sources.get(getattr(variable, "name", ""))
        return self._source(source) if isinstance(source, ir.var_types) else source

    def _spelled_index(self, owner: Any, index: Any) -> Any:
        """A subscript with its slices in the form of `slices.py`, if it has some and its owner takes that form."""
        source = self._source(index)
        is_tuple = getattr(source, "op", None) == "build_tuple"
        items = source.items if is_tuple else [index]
        bounds = list(map(self._bounds, items))
        if self.plain or not any(bounds) or not isinstance(self.types.of(owner), Sliceable):
            return None
        spelled = [self._spelled_slice(*each) if each else item for item, each in zip(items, bounds, strict=True)]
        return self._added(ir.Expr.build_tuple(spelled, self._loc))

    def _bounds(self, variable: Any) -> list[Any] | None:
        """The variables that hold the start, stop and step of a slice, with None for those left out."""
        if isinstance(known := self.value(variable), slice):  # Python 3.14, and globals
            return [self._constant(each) for each in (known.start, known.stop, known.step)]
        call = self._source(variable)
        if getattr(call, "op", None) != "call" or self.value(call.func) is not slice:
            return None
        return [None, *call.args, None] if len(call.args) == 1 else [*call.args, None][:3]

    def _constant(self, value: Any) -> Any:
        variable = self._added(ir.Const(value, self._loc))
        self.known[variable.name] = value
        return variable

    def _spelled_slice(self, *bounds: Any) -> Any:
        start, stop, step = (each or self._constant(None) for each in bounds)
        first, last = (slices.as_sum(each, lambda at: self._sources.get(at.name), self.value) for each in (start, stop))
        tag, *known = map(self._constant, (slices.TAG, slices.length(first, last), slices.multiple(first)))
        return self._added(ir.Expr.build_tuple([tag, start, stop, step, *known], self._loc))

    def _narrow(self, statement: Any) -> None:
        source, value = statement.value, self.value(statement.target)
        if value is not UNKNOWN:
            if (literal := default_bits.marked(value)) is not None:
                statement.value, self.changed = ir.Const(literal, statement.loc), True
            return
        match getattr(source, "op", None):
            case "binop":
                self._call_operator(statement, source.fn, None, source.lhs, source.rhs)
            case "inplace_binop":
                self._call_operator(statement, source.immutable_fn, source.fn, source.lhs, source.rhs)
            case "unary":
                self._call_operator(statement, source.fn, None, source.value)
            case "call" if not source.kws and not source.vararg:
                self._call_operator(statement, self.value(source.func), None, *source.args)

    def _call_operator(self, statement: Any, function: Any, in_place: Any, *operands: Any) -> None:
        if any(function is each for each in default_bits.FUNCTIONS):
            callee = self._added(ir.Global("operator", default_bits.operator_for(function, in_place), statement.loc))
            statement.value = ir.Expr.call(callee, list(operands), (), statement.loc)


def _lines_of(code: Any) -> set[tuple[str, int]]:
    inner = (line for each in code.co_consts if isinstance(each, type(code)) for line in _lines_of(each))
    return {*((code.co_filename, line) for *_, line in code.co_lines()), *inner}


def _refuse_dataclass(kind: type) -> None:
    raise CompileError(
        f"A kernel cannot make the dataclass {kind.__name__}. Derive it from typing.NamedTuple instead, which keeps "
        "its fields, methods and properties."
    )


def _refuse_field(struct: type, name: str) -> None:
    raise CompileError(
        f"The field `{name}` of {struct.__name__} is a Constant, but this value is not known at compile time."
    )
