"""Finds the lines on which float64 arithmetic starts from nothing but literals and narrower numbers."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numba.cuda import types
from numba.cuda.core import ir

from ..constants.propagation import NAMED
from .overrides import SpecialType, parts

_WIDE = (types.float64, types.complex128)
Line = tuple[str, int]


class Widening(NamedTuple):
    line: Line
    literals: list[Line]  # where those of its operands are written


def holds_float64(kind: types.Type) -> bool:
    """Whether it is or has 64-bit floats: as a number, a member, an element or a field."""
    if isinstance(kind, types.Record):
        return any(holds_float64(field.type) for field in kind.fields.values())
    inner = getattr(kind, "item", None) or getattr(kind, "dtype", None) or getattr(kind, "instance_type", None)
    members = list(parts(kind))[1:] or ([inner] if isinstance(inner, types.Type) else [])
    return kind in _WIDE or any(map(holds_float64, members))


def find(annotations: Sequence[Any]) -> Iterator[Widening]:
    """`annotations` are those of the typed functions of one kernel."""
    kinds = {kind for annotation in annotations for kind in annotation.typemap.values()}
    # Unless the kernel asks for float64 somewhere, one that a function takes or returns comes from a literal too.
    is_asked_for = any(holds_float64(kind) for kind in kinds if not isinstance(kind, types.Number | types.BaseTuple))
    for annotation in annotations:
        if any(kind in _WIDE for kind in annotation.typemap.values()):
            yield from _Function(annotation, is_asked_for).widenings()


class _Function:
    def __init__(self, annotation: Any, is_asked_for: bool) -> None:
        self.types, self.is_asked_for = annotation.typemap, is_asked_for
        self.statements = [each for block in annotation.blocks.values() for each in block.find_insts(ir.assign_types)]
        self.sources = defaultdict(list)
        for statement in self.statements:
            self.sources[statement.target.name].append(statement)

    def widenings(self) -> Iterator[Widening]:
        for statement in self.statements:
            operands = self._operands(statement.value) if self.types[statement.target.name] in _WIDE else []
            origins = [self._origins(each) for each in operands if self.types[each.name] in _WIDE]
            if not all(map(self._is_constant, operands)) and all(any(map(self._is_implicit, each)) for each in origins):
                literals = [_line(each) for found in origins for each in found if self._is_literal(each)]
                yield Widening(_line(statement), literals)

    def _operands(self, source: Any) -> list[Any]:
        """Those of an operator or a library function. A cast says what the user wants."""
        op = getattr(source, "op", None)
        if op == "call":
            callee = self.types[source.func.name]
            is_library = isinstance(callee, types.BaseFunction | SpecialType) and not hasattr(callee.key, "sig")
            return list(source.args) if is_library and "float64" not in str(callee) else []
        return source.list_vars() if op in ("binop", "inplace_binop", "unary") else []

    def _origins(self, variable: Any) -> list[Any]:
        """The statements whose values reach a variable unchanged."""
        seen, pending, found = set(), [variable.name], []
        while pending:
            if (name := pending.pop()) not in seen:
                seen.add(name)
                for statement in self.sources[name]:
                    if isinstance(statement.value, ir.var_types):
                        pending.append(statement.value.name)
                    else:
                        found.append(statement)
        return found

    def _is_literal(self, statement: Any, depth: int = 4) -> bool:
        source = statement.value
        if getattr(source, "op", None) == "getattr":
            return (
                isinstance(self.types[source.value.name], types.Module) and self.types[statement.target.name] in _WIDE
            )
        operands = self._operands(source)
        return isinstance(source, NAMED) or bool(
            depth and operands and all(self._is_constant(x, depth - 1) for x in operands)
        )

    def _is_constant(self, variable: Any, depth: int = 4) -> bool:
        origins = self._origins(variable)
        return len(origins) == 1 and self._is_literal(origins[0], depth)

    def _is_implicit(self, statement: Any) -> bool:
        source = statement.value
        is_returned = getattr(source, "op", None) == "call" and isinstance(
            self.types[source.func.name], types.Dispatcher
        )
        return self._is_literal(statement) or (
            not self.is_asked_for and (is_returned or isinstance(source, ir.arg_types))
        )


def _line(statement: Any) -> Line:
    return statement.loc.filename, statement.loc.line
