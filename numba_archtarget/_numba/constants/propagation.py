"""Constant propagation over Numba's IR."""

import enum
import operator
from collections import defaultdict
from collections.abc import Iterator
from types import BuiltinFunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from numba.cuda import types
from numba.cuda.core import ir, postproc
from numba.cuda.core.analysis import compute_cfg_from_blocks
from numba.cuda.core.consts import ConstantInference
from numba.cuda.core.ir_utils import build_definitions

from ...errors import CompileError
from ...target import Target
from ..error_types import NumbaError
from ..types import ConstantType
from . import certain_raises
from .constant_types import CONSTANT_FIELDS, EXPOSED, UNKNOWN, Query, Sliceable, constant_of
from .early_typing import EarlyTypes
from .evaluation import evaluate, is_literal

NAMED = (*ir.const_types, *ir.global_types, *ir.freevar_types)


def assignments(func_ir: Any) -> Iterator[Any]:
    return (each for block in func_ir.blocks.values() for each in block.body if isinstance(each, ir.assign_types))


def _read(owner: Any, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError as error:
        raise CompileError(f"{error}.") from None


class Folder:
    """One walk over the live blocks of a function in SSA form, each after the blocks that lead to it.

    A `plain` walk keeps dead branches. One that does not `rewrite` only looks, and reports no error. With `only`,
    it replaces no other variables by their values.
    """

    def __init__(self, state: Any, plain: bool, rewrite: bool = True, only: set[str] | None = None) -> None:
        self.state, self.func_ir, self.plain, self.rewrite, self.only = state, state.func_ir, plain, rewrite, only
        self.known: dict[str, Any] = {}
        self.attributes: dict[str, Any] = {}  # the expression behind each variable that holds an attribute
        self.given: set[str] = set()  # the arguments whose types rule None out
        self.types = EarlyTypes(state)
        self.order: dict[int, int] = {}  # the position of each block that the walk has passed
        self.live = {min(self.func_ir.blocks)}
        self.tests: defaultdict[int, list[Any]] = defaultdict(list)  # where each block tests a condition
        self.decided: set[int] = set()  # the blocks that leave no choice to run time
        self.certain_raise: str | None = None
        self.edges: set[tuple[int, int]] = set()
        self.changed = self.kept_a_branch = False

    def run(self) -> None:
        blocks, live = self.func_ir.blocks, self.live
        for label in compute_cfg_from_blocks(blocks).topo_order():
            if label in live:
                successors = self._visit(label, blocks[label])
                live.update(successors)
                self.edges.update((label, successor) for successor in successors)
            self.order[label] = len(self.order)
        self.certain_raise = certain_raises.describe(self)
        if self.changed:
            self._tidy()

    def _visit(self, label: int, block: Any) -> list[int]:
        statements, block.body = block.body, []
        for statement in statements:
            if isinstance(statement, ir.assign_types):
                if self._is_test(statement):
                    self.tests[label].append(statement.loc)
                self._fold(statement, label)
            statement = self._adapt(statement, block)
            if isinstance(statement, ir.assign_types):
                self.types.define(statement)
            block.body.append(statement)
        branch = block.terminator
        if not isinstance(branch, ir.branch_types):
            self.decided.add(label)  # where Numba has removed a branch, its test remains
        elif type(taken := self.value(branch.cond)) is bool:
            self.decided.add(label)
            if not self.rewrite:
                return [branch.truebr if taken else branch.falsebr]
            if self.plain:
                self.kept_a_branch = True
            else:
                block.body[-1] = ir.Jump(branch.truebr if taken else branch.falsebr, branch.loc)
                self.changed = True
        return block.terminator.get_targets()

    def _is_test(self, statement: Any) -> bool:
        call = statement.value
        return getattr(call, "op", None) == "call" and self.value(call.func) is bool and "pred" in statement.target.name

    def _fold(self, statement: Any, label: int) -> None:
        source = statement.value
        if getattr(source, "op", None) == "getattr":
            self.attributes[statement.target.name] = source
        elif isinstance(source, ir.arg_types) and not isinstance(self.state.args[source.index], types.Optional):
            self.given.add(statement.target.name)
        value = self._value_of(source, label)
        if value is UNKNOWN:
            return
        is_numpy_integer = type(value) is np.int64
        self.known[statement.target.name] = value = int(value) if is_numpy_integer else value
        if not self.rewrite or (self.only is not None and statement.target.name not in self.only):
            return
        if is_numpy_integer or self._is_worth_replacing(source, value):
            name, loc = statement.target.name, statement.loc
            statement.value = ir.Const(value, loc) if is_literal(value) else ir.Global(name, value, loc)
            self.changed = True
        elif not is_literal(value) and not isinstance(source, ir.expr_types) and self._is_opaque(value):
            self.changed = True  # it has to go once nothing reads it

    def _adapt(self, statement: Any, block: Any) -> Any:
        """The statement to append to the block in place of this one. `Rewriter` may append others before it."""
        return statement

    def _is_worth_replacing(self, source: Any, value: Any) -> bool:
        if isinstance(source, ir.arg_types):
            return isinstance(self.state.args[source.index], types.Omitted) and type(value) is tuple
        if not isinstance(source, ir.expr_types) or source.op in ("build_tuple", "exhaust_iter"):
            return False
        if is_literal(value) or isinstance(value, Target) or (type(value) is tuple and all(map(is_literal, value))):
            return True
        if source.op == "getattr" and self._constant_field(source.value, source.attr) is not UNKNOWN:
            return True
        return source.op != "phi" and any(self._is_opaque(self.value(each)) for each in source.list_vars())

    def _is_opaque(self, value: Any) -> bool:
        """Whether it is an object of the user's, such as a dataclass, that Numba has no type for."""
        if value is UNKNOWN or is_literal(value) or str(getattr(value, "__module__", "")).startswith("numba."):
            return False
        try:
            self.state.typingctx.resolve_value_type(value)
        except (ValueError, NumbaError):
            return True
        return False

    def value(self, variable: Any) -> Any:
        return self.known.get(getattr(variable, "name", ""), UNKNOWN)

    def _value_of(self, source: Any, label: int) -> Any:
        if isinstance(source, NAMED):
            return source.value
        if isinstance(source, ir.var_types):
            return self.value(source)
        if isinstance(source, ir.arg_types):
            return constant_of(self.state.args[source.index])
        if not isinstance(source, ir.expr_types):
            return UNKNOWN
        match source.op:
            case "binop" if source.fn in (operator.is_, operator.is_not) and self.value(source.rhs) is None:
                is_none = self._is_none(source.lhs)
                return is_none if is_none is UNKNOWN else is_none == (source.fn is operator.is_)
            case "binop":
                return self._apply(source.fn, source.lhs, source.rhs)
            case "inplace_binop":
                return self._apply(source.immutable_fn, source.lhs, source.rhs)
            case "unary":
                return self._apply(source.fn, source.value)
            case "getitem":
                return self._apply(operator.getitem, source.value, source.index)
            case "static_getitem" if self.value(source.value) is not UNKNOWN:
                return evaluate(operator.getitem, self.value(source.value), source.index)
            case "exhaust_iter" if isinstance(items := self.value(source.value), tuple) and len(items) == source.count:
                return items
            case "build_tuple":
                items = tuple(map(self.value, source.items))
                return UNKNOWN if any(item is UNKNOWN for item in items) else items
            case "getattr":
                return self._attribute(source.value, source.attr, source.loc)
            case "call" if not source.vararg:
                return self._call(source)
            case "phi":
                return self._merge(source, label)
        return UNKNOWN

    def _apply(self, function: Any, *variables: Any) -> Any:
        operands = list(map(self.value, variables))
        return UNKNOWN if any(operand is UNKNOWN for operand in operands) else evaluate(function, *operands)

    def _is_none(self, variable: Any) -> Any:
        """Beside constants, it is known of an argument or a struct's field, whose type says it."""
        if (value := self.value(variable)) is not UNKNOWN:
            return value is None
        if variable.name in self.given and not self.plain:
            return False
        read = self.attributes.get(variable.name)
        if (
            read
            and (self.rewrite or not self.plain)
            and isinstance(kind := self.types.of(read.value), types.BaseNamedTuple)
        ):
            field = kind[kind.fields.index(read.attr)] if read.attr in kind.fields else None
            if field is not None and not isinstance(field, types.Optional | ConstantType):
                return field == types.none
        return UNKNOWN

    def _attribute(self, variable: Any, name: str, loc: Any) -> Any:
        owner = self.value(variable)
        if owner is UNKNOWN:
            if not self.plain and name in EXPOSED and isinstance(kind := self.types.of(variable), EXPOSED[name]):
                return getattr(kind, name)
            return self._constant_field(variable, name)
        if isinstance(owner, ModuleType):
            # Special registers such as cuda.laneid are attributes of numba's modules, but no values.
            value = getattr(owner, name, UNKNOWN)
            if owner.__name__ in ("numba_archtarget", "numba_archtarget.device"):
                self.state.targetctx.refresh()  # their names load on first use, which registers overloads
            return UNKNOWN if owner.__name__ == "numba.cuda" and not isinstance(value, types.Type) else value
        if self.rewrite and self._is_opaque(owner) and not self.kept_a_branch:
            return self.types.at(loc, lambda: _read(owner, name))
        if isinstance(owner, tuple | enum.Enum | enum.EnumMeta) or self._is_opaque(owner):
            return getattr(owner, name, UNKNOWN)
        return getattr(owner, name, UNKNOWN) if isinstance(owner, types.Number) and name == "bitwidth" else UNKNOWN

    def _constant_field(self, variable: Any, name: str) -> Any:
        if name in CONSTANT_FIELDS and not self.plain and self.value(variable) is UNKNOWN:
            kind = self.types.of(variable)
            if isinstance(kind, types.BaseNamedTuple) and name in kind.fields:
                field = kind[kind.fields.index(name)]
                return field.value if isinstance(field, ConstantType) else UNKNOWN
        return UNKNOWN

    def _call(self, call: Any) -> Any:
        function = self.value(call.func)
        if function is len and not self.plain and len(call.args) == 1 and self.value(call.args[0]) is UNKNOWN:
            kind: Any = self.types.of(call.args[0])
            if isinstance(kind, types.BaseTuple | Sliceable):
                return len(kind) if isinstance(kind, types.BaseTuple) else kind.shape[0]
        asks_target = isinstance(function, MethodType) and isinstance(function.__self__, Target)
        if self.rewrite and (isinstance(function, Query) or asks_target):
            args, keywords = list(map(self.value, call.args)), {name: self.value(each) for name, each in call.kws}
            if any(argument is UNKNOWN for argument in (*args, *keywords.values())):
                return UNKNOWN
            return self.types.at(call.loc, lambda: function(*args, **keywords))
        if (isinstance(function, BuiltinFunctionType) or function is int or function is bool) and not call.kws:
            return self._apply(function, *call.args) if call.args else UNKNOWN
        return UNKNOWN

    def _merge(self, phi: Any, label: int) -> Any:
        values = [
            self.value(variable)
            for block, variable in zip(phi.incoming_blocks, phi.incoming_values, strict=True)
            if (block, label) in self.edges or block not in self.order
        ]
        first = values[0] if values else UNKNOWN
        same = all(value is first or (is_literal(value) and repr(value) == repr(first)) for value in values)
        return first if same else UNKNOWN

    def _tidy(self) -> None:
        blocks = self.func_ir.blocks
        for label in set(blocks) - self.live:
            del blocks[label]
        for label, block in blocks.items():
            for phi in block.find_exprs("phi"):
                pairs = zip(phi.incoming_blocks, phi.incoming_values, strict=True)
                kept = [(source, variable) for source, variable in pairs if (source, label) in self.edges]
                phi.incoming_blocks[:], phi.incoming_values[:] = [each[0] for each in kept], [each[1] for each in kept]
        self._drop_unused()
        self.func_ir._definitions = build_definitions(blocks)
        self.func_ir._consts = ConstantInference(self.func_ir)
        postproc.PostProcessor(self.func_ir).run(emit_dels=False)

    def _drop_unused(self) -> None:
        """Removes what only fed folded expressions or dead branches, since some of it has no type."""
        definitions = {each.target.name: each for each in assignments(self.func_ir) if self._is_droppable(each)}
        statements = (statement for block in self.func_ir.blocks.values() for statement in block.body)
        pending = [each for each in statements if not (isinstance(each, ir.assign_types) and self._is_droppable(each))]
        while pending:
            pending += [definitions.pop(each.name) for each in pending.pop().list_vars() if each.name in definitions]
        unused = set(map(id, definitions.values()))
        for block in self.func_ir.blocks.values():
            block.body = [statement for statement in block.body if id(statement) not in unused]

    def _is_droppable(self, statement: Any) -> bool:
        if statement.target.name not in self.known:
            return getattr(statement.value, "op", None) == "phi"
        # A debugger shows the user's own variables.
        return (
            statement.target.is_temp or not self.state.flags.debuginfo or self._is_opaque(self.value(statement.target))
        )
