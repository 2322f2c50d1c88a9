"""Decides which functions are folded: only those that numba-cuda cannot compile.

A function is first compiled as written, and so is all that it calls, which is exactly what numba-cuda does. If that
fails, or meets the device API, the function is folded, and each of its callees gets the same two attempts. If a kernel
fails even so, it may need the result of a plain helper as a constant, and a last round folds such helpers too:
only those that a folded function calls, and in them only what the result needs.

Numba types a failing call several times at each level of a call chain, so failures are remembered for the round.
"""

import contextlib
import copy
import re
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numba.cuda import types
from numba.cuda.descriptor import cuda_target

from ...errors import CompileError, Error
from ..error_types import NumbaError


class _NeedsFoldingError(Exception):
    """Ends the attempts to compile a function's callers as written. Numba lets it pass, as it is not one of its own."""


# Besides the compilers' own errors, these are what an extension raises at an argument that it needs as a literal.
_CURABLE = (
    *(NumbaError, Error, _NeedsFoldingError),
    *(AssertionError, AttributeError, LookupError, NotImplementedError, TypeError, ValueError),
)


class Outcome(NamedTuple):
    """How a function came to be compiled."""

    error_as_written: Exception | None  # None unless it was folded
    hides_constants: bool  # whether the last round could compile it differently
    certain_raise: str | None


@dataclass
class Attempt:
    """One run of Numba's pipeline over a function."""

    function: Callable
    folds: bool
    may_fold: bool  # False while a caller is compiled as written
    hides_constants: bool = False
    for_its_result: bool = False  # whether it is folded only because a caller may need its result as a constant
    certain_raise: str | None = None  # describes an exception that constants make certain
    likely_cause: str | None = None  # explains a failure better than Numba does
    failed_calls: dict[tuple, Exception] = field(default_factory=dict)


@dataclass
class Round:
    """The attempts for one kernel and all that it calls."""

    is_last: bool = False
    stack: list[Attempt] = field(default_factory=list)
    folded: dict[Callable, bool] = field(default_factory=dict)  # for each function, how it was last compiled
    failures: dict[Hashable, tuple[Exception, Callable]] = field(default_factory=dict)
    hides_constants: bool = False
    certain_raise: str | None = None

    @property
    def folds_helpers(self) -> bool:
        """Whether a plain helper that is called now is folded for its result."""
        return self.is_last and bool(self.stack) and self.stack[-1].folds

    def require_folding(self) -> None:
        """Fold the function that is being compiled, from here on."""
        if not self.stack[-1].may_fold:
            raise _NeedsFoldingError
        self.stack[-1].folds = True

    def note_hidden_constants(self) -> None:
        self.hides_constants = True
        for attempt in self.stack:
            attempt.hides_constants = True

    def reuse(self, function: Callable, outcome: Outcome) -> None:
        """Account for a call of code that is already compiled. To a caller as written, folded code does not exist."""
        if outcome.error_as_written and self.stack and not self.stack[-1].folds:
            raise _duplicate(outcome.error_as_written)
        self.folded[function] = outcome.error_as_written is not None
        if outcome.hides_constants:
            self.note_hidden_constants()


current_round: ContextVar[Round | None] = ContextVar("current_round", default=None)


@contextlib.contextmanager
def new_round(is_last: bool = False) -> Iterator[Round]:
    round_ = Round(is_last)
    token = current_round.set(round_)
    try:
        yield round_
    finally:
        current_round.reset(token)


def is_callee() -> bool:
    """Whether a function that is compiled now is called by another."""
    round_ = current_round.get()
    return bool(round_ and round_.stack)


def compiled(function: Callable, argtypes: tuple, options: Hashable, run: Callable[[], Any]) -> tuple[Any, Outcome]:
    """The result of `run`, which compiles `function`, from the first attempt that succeeds."""
    round_ = current_round.get()
    assert round_ is not None
    call = _Call(function, argtypes, options, run)
    if round_.stack:
        return _callee(round_, call) if round_.stack[-1].folds else _attempt(round_, call, folds=False, may_fold=False)
    try:
        return _either_way(round_, call)
    except _CURABLE as first:
        error = first
    if round_.hides_constants:
        with new_round(is_last=True) as last:
            try:
                return _either_way(last, call)
            except _CURABLE as second:
                error = _more_telling(error, second)
    if round_.certain_raise:  # such a callee has no result, which its caller then fails to use
        raise CompileError(round_.certain_raise) from error
    raise error


class _Call(NamedTuple):
    function: Any
    argtypes: tuple
    options: Hashable
    run: Callable[[], Any]

    @property
    def source(self) -> Hashable:
        """Equal for the copies of one implementation that an `@overload` makes each time that it is asked."""
        function = self.function
        captured = [function.__globals__, *(function.__defaults__ or ())]
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # an empty cell
                captured.append(cell.cell_contents)
        return id(function.__code__), *map(id, captured), self.options


def _callee(round_: Round, call: _Call) -> tuple[Any, Outcome]:
    """Compile a callee of a folded function."""
    # Numba goes on typing after a failed call. Trying other constants there could double the work at each level.
    typing = next((frame.typeinfer for frame in cuda_target.typing_context.callstack), None)
    similar = (
        typing,
        call.source,
        tuple(type(kind) if isinstance(kind, types.Literal) else kind for kind in call.argtypes),
    )
    failed = round_.stack[-1].failed_calls
    if similar in failed:
        raise _duplicate(failed[similar])
    try:
        return _either_way(round_, call)
    except NumbaError as error:
        if typing:
            failed[similar] = _duplicate(error)
        raise


def _either_way(round_: Round, call: _Call) -> tuple[Any, Outcome]:
    as_written = Attempt(call.function, folds=False, may_fold=True)
    try:
        return _run(round_, call, as_written)
    except _CURABLE as error:
        if as_written.folds:
            raise
        first = error
    try:
        result, outcome = _attempt(round_, call, folds=True, may_fold=True)
    except _CURABLE as error:
        second = error
    else:
        return result, outcome._replace(error_as_written=_duplicate(first))
    raise _more_telling(first, second)


def _attempt(round_: Round, call: _Call, *, folds: bool, may_fold: bool) -> tuple[Any, Outcome]:
    return _run(round_, call, Attempt(call.function, folds, may_fold))


def _run(round_: Round, call: _Call, attempt: Attempt) -> tuple[Any, Outcome]:
    key = call.source, call.argtypes
    if failure := round_.failures.get((*key, attempt.folds)):
        raise _duplicate(failure[0])
    round_.stack.append(attempt)
    try:
        result = call.run()
    except _CURABLE as error:
        if attempt.likely_cause and attempt.folds:
            raise CompileError(attempt.likely_cause) from error
        # The function is kept alive, since the key holds addresses.
        round_.failures.setdefault((*key, False), (_NeedsFoldingError(), call.function))
        if isinstance(error, NumbaError):
            round_.failures[*key, attempt.folds] = _duplicate(error), call.function
        raise
    finally:
        round_.stack.pop()
    round_.folded[call.function] = attempt.folds
    if attempt.hides_constants:
        round_.note_hidden_constants()
    return result, Outcome(
        _NeedsFoldingError() if attempt.folds else None, attempt.hides_constants, attempt.certain_raise
    )


def _duplicate(error: Exception) -> Exception:
    """An error to raise again. Numba adds to the message of one as it passes through each caller."""
    if not isinstance(error, NumbaError):
        return _NeedsFoldingError()
    duplicate = Exception.__new__(type(error))
    duplicate.args = error.args
    vars(duplicate).update(
        {name: copy.copy(each) if type(each) is list else each for name, each in vars(error).items()}
    )
    return duplicate


def _more_telling(first: Exception, second: Exception) -> Exception:
    """numba-cuda's own error, unless folding gets past the line that it blames."""
    blamed = [re.findall(r'File "[^"]*", line \d+', str(error))[:1] for error in (first, second)]
    is_same = isinstance(first, NumbaError) and isinstance(second, NumbaError) and blamed[0] == blamed[1]
    return first if is_same else second
