"""The types of single variables, worked out on demand before Numba types the whole function."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from numba.cuda import types
from numba.cuda.core import errors, ir
from numba.cuda.core.typeinfer import ConstraintNetwork, TypeInferer

from ..error_types import TYPING_ERRORS


class EarlyTypes:
    """Types just the statements that a variable comes from, so dead branches are never looked at."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self._untyped: dict[str, tuple[int, Any]] = {}
        self._count = 0
        self._inferer = TypeInferer(state.typingctx, state.func_ir, errors.WarningsFixer(errors.NumbaWarning))
        for position, (name, kind) in enumerate(zip(state.func_ir.arg_names, state.args, strict=True)):
            self._inferer.seed_argument(name, position, kind)

    def define(self, assignment: Any) -> None:
        """Takes the live assignments in their order."""
        self._count += 1
        self._untyped[assignment.target.name] = self._count, assignment

    def of(self, variable: Any) -> types.Type | None:
        """None where typing fails, which the real typing then reports."""
        state, pending, needed = self._state, [variable], []
        while pending:
            if entry := self._untyped.pop(pending.pop().name, None):
                needed.append(entry)
                pending += entry[1].list_vars()
        with state.typingctx.callstack.register(state.targetctx.target, self._inferer, state.func_id, state.args):
            for _, assignment in sorted(needed, key=lambda entry: entry[0]):
                self._type(assignment)
        return self._inferer.typevars[variable.name].type

    def _type(self, assignment: Any) -> None:
        inferer = self._inferer
        inferer.constraints = ConstraintNetwork()
        try:
            inferer.constrain_statement(assignment)
        except TYPING_ERRORS:
            return
        inferer.constraints.propagate(inferer)
        variable = inferer.typevars[assignment.target.name]
        # What a loop assigns later is not typed here, and would keep this from being a literal.
        if isinstance(assignment.value, ir.expr_types) and assignment.value.op == "phi" and variable.defined:
            variable.type = types.unliteral(variable.type)

    def at(self, loc: Any, compute: Callable[[], Any]) -> Any:
        return at_line(self._inferer, loc, compute)


def at_line(inferer: TypeInferer, loc: Any, compute: Callable[[], Any]) -> Any:
    """Runs `compute` as a step of typing, so that its errors are given this line."""
    results = []
    network = ConstraintNetwork()
    network.append(_Step(loc=loc, run=lambda: results.append(compute())))
    network.propagate(inferer)
    return results[0]


class _Step(SimpleNamespace):
    def __call__(self, inferer: TypeInferer) -> None:
        self.run()
