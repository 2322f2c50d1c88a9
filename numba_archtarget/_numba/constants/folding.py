"""A pass that computes constant expressions and drops dead branches before Numba types a function.

`attempts` decides whether a function is folded at all. Dropping a branch can change a type, since Numba unifies the
types of both, so a folded function that uses nothing of the device API keeps its branches if it types with them.
"""

import contextlib
from collections.abc import Iterator
from types import ModuleType
from typing import Any, NamedTuple

from numba.cuda import types
from numba.cuda.compiler import DefaultPassBuilder
from numba.cuda.core.compiler_machinery import FunctionPass, PassManager, register_pass
from numba.cuda.core.typed_passes import type_inference_stage
from numba.cuda.core.typeinfer import TypeInferer
from numba.cuda.core.untyped_passes import LiteralPropagationSubPipelinePass, ReconstructSSA
from numba.cuda.lowering import CUDALower

from ..._model.compile_context import current_compile
from ...errors import Error
from ..compiler import loop_hints, other_compilers
from ..compiler.overrides import parts
from ..error_types import TYPING_ERRORS
from ..replacing import replaced
from ..types import constant_fields, constant_positions
from . import attempts, certain_raises, default_bits, results
from .constant_types import DeviceAPI, Unrolled
from .propagation import NAMED, Folder, assignments
from .rewriting import Rewriter

_numba_pipeline = DefaultPassBuilder.define_untyped_pipeline
_numba_typeof_expression = TypeInferer.typeof_expr
_numba_lower = CUDALower.lower_normal_function


@contextlib.contextmanager
def enabled() -> Iterator[None]:
    """Adds this pass, and the hints on loops, to what Numba compiles for us meanwhile."""
    with (
        replaced(DefaultPassBuilder, "define_untyped_pipeline", staticmethod(_pipeline)),
        replaced(CUDALower, "lower_normal_function", _lower),
        replaced(TypeInferer, "typeof_expr", _typeof_expression),
    ):
        yield


def _pipeline(state: Any, name: str = "untyped") -> PassManager:
    pipeline = _numba_pipeline(state, name)
    passes = [each for each, _ in pipeline.passes]
    # Without SSA it is a function about to be inlined, which is folded as part of its caller.
    if current_compile.get() and ReconstructSSA in passes and not str(state.func_id.modname).startswith("numba."):
        pipeline.passes.insert(passes.index(LiteralPropagationSubPipelinePass), (FoldConstants, "fold constants"))
    return pipeline


def _lower(lower: CUDALower, descriptor: Any) -> None:
    _numba_lower(lower, descriptor)
    loop_hints.apply(lower.function)


def _typeof_expression(inferer: TypeInferer, statement: Any, target: Any, expression: Any) -> None:
    _numba_typeof_expression(inferer, statement, target, expression)
    if expression.op == "phi" and len(expression.incoming_values) > 1:
        inferer.constraints.append(_Choice(target.name, statement.loc))


class _Choice(NamedTuple):
    """A constraint: which of several static integers a variable holds is not itself known at compile time."""

    name: str
    loc: Any

    def __call__(self, inferer: TypeInferer) -> None:
        kind = inferer.typevars[self.name].type
        if any(isinstance(part, Unrolled) for part in parts(kind)):
            inferer.add_type(self.name, types.unliteral(kind), self.loc)


@register_pass(mutates_CFG=True, analysis_only=False)
class FoldConstants(FunctionPass):
    _name = "archtarget_fold_constants"

    def __init__(self) -> None:
        FunctionPass.__init__(self)

    def run_pass(self, state: Any) -> bool:
        if any(isinstance(part, DeviceAPI | Unrolled) for kind in state.args for part in parts(kind)):
            state.flags.forceinline = True  # registers have no address that a call could pass
        round_, plain = attempts.current_round.get(), not _uses_device_api(state)
        assert round_ is not None
        attempt = round_.stack[-1] if round_.stack else attempts.Attempt(state.func_id.func, False, False)
        attempt.likely_cause = attempt.likely_cause or other_compilers.mix_up(state.func_ir)
        folds = _is_folded(round_, state, plain)
        certain_raise = None
        is_plain_kernel = len(round_.stack) == 1 and not folds
        if plain and not is_plain_kernel and certain_raises.has_raise(state.func_ir):
            certain_raise = _walk(state, plain=True, rewrite=False).certain_raise
        if folds and not (attempt.for_its_result and _folded_for_its_result(state)):
            folder = _walk(state, plain=plain)
            if folder.kept_a_branch and types.pyobject not in state.args and not _types_as_it_is(state):
                folder = _walk(state, plain=False)
            certain_raise = certain_raise if folder.plain else folder.certain_raise
        attempt.certain_raise = attempt.certain_raise or certain_raise
        if folds:
            round_.certain_raise = round_.certain_raise or certain_raise
        return folds


def _walk(state: Any, *, plain: bool, rewrite: bool = True, only: set[str] | None = None) -> Folder:
    folder = (Rewriter if rewrite else Folder)(state, plain, rewrite, only)
    folder.run()
    return folder


def _folded_for_its_result(state: Any) -> bool:
    """Fold only what a helper returns, and say whether it then types. Each literal argument costs a callee a copy."""
    _walk(state, plain=True, only=results.sources(_walk(state, plain=True, rewrite=False)))
    return types.pyobject not in state.args and _types_as_it_is(state)


def _is_folded(round_: attempts.Round, state: Any, plain: bool) -> bool:
    function = state.func_id.func
    if round_.stack and round_.stack[-1].function is function:
        hides_constants = plain and len(round_.stack) > 1 and results.may_be_constant(state)
        round_.stack[-1].hides_constants |= hides_constants and not round_.stack[-1].folds
        attempt = round_.stack[-1]
        attempt.for_its_result = hides_constants and round_.is_last and attempt.may_fold and not attempt.folds
        if not plain or attempt.for_its_result:
            round_.require_folding()
        return attempt.folds
    if function in round_.folded:  # an overload that has just been compiled, and is read again to be inlined
        return round_.folded[function]
    if plain:  # an extension compiles it while it lowers a call, so it has no attempts of its own
        round_.note_hidden_constants()
    return not plain or round_.is_last


def _uses_device_api(state: Any) -> bool:
    ours = (type(part).__module__ for kind in state.args for part in parts(kind))
    function = state.func_id.func
    if constant_positions(function) or function is default_bits.narrowed_function.get():
        return True
    if any(module.startswith("numba_archtarget.") for module in ours):
        return True
    named = (each.value.value for each in assignments(state.func_ir) if isinstance(each.value, NAMED))
    return any(
        isinstance(value, DeviceAPI)
        or constant_fields(value)
        or (isinstance(value, ModuleType) and value.__name__.startswith("numba_archtarget"))
        for value in named
    )


def _types_as_it_is(state: Any) -> bool:
    try:
        type_inference_stage(state.typingctx, state.targetctx, state.func_ir, state.args, state.return_type)
    except (*TYPING_ERRORS, Error):
        return False
    return True
