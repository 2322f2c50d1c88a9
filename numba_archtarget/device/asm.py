"""Inline PTX: `asm` for kernels, and `emit`, through which every instruction of this package goes."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from llvmlite import ir
from numba.cuda import types
from numba.cuda.typing.templates import Signature

from .. import argtypes, features, lowering
from ..casts import is_real
from ..errors import CompileError
from ._code import Code, Value
from ._template import parse
from ._toolkit import Instruction, Steps

__all__ = ["asm"]

_features_in = functools.lru_cache(maxsize=4096)(features.used_by)


class _InOut(types.Type):
    """In a signature: an argument that is the first value of a result, and shares its operand."""

    def __init__(self, kind: types.Type) -> None:
        self.kind = kind
        super().__init__(f"inout({kind})")


class asm(Instruction):
    """A function for kernels that is the given PTX.

    Operands are numbered as in CUDA C++: the results, then the arguments. A tuple is one operand for each member,
    and a boolean is a predicate. In `sig`, `asm.immediate` is an integer that is written into the text, and the
    `asm.inout(type)` arguments are the values that the last results start with.

    With `pure`, the results depend on the arguments alone, so the compiler may move, merge or drop the call.
    """

    immediate = types.Dummy("immediate")
    inout = _InOut

    def __init__(self, template: str, sig: Signature | str, pure: bool = False) -> None:
        if not isinstance(template, str):
            raise TypeError(f"An asm template is a string, not {type(template).__name__}.")
        self.template, self.sig, self.pure = template, _signature(sig), bool(pure)
        self._results = [] if self.sig.return_type == types.void else _scalars(self.sig.return_type)
        self._check_operands()
        first_word = next(iter(template.strip("{} \t\r\n").split(None, 1)), "").rstrip(";")
        super().__init__(self._steps, f'asm("{first_word[:80]} ...")')

    def __repr__(self) -> str:
        return f"asm({self.template!r}, {self.sig}, pure={self.pure})"

    def __reduce__(self) -> Any:
        return asm, (self.template, self.sig, self.pure)

    def _check_operands(self) -> None:
        used, results = parse(self.template).operands, self._results
        tied = [part for kind in self.sig.args if isinstance(kind, _InOut) for part in _scalars(kind.kind)]
        inputs = [part for kind in self.sig.args if not isinstance(kind, _InOut) for part in _scalars(kind, True)]
        if tied != results[len(results) - len(tied) :]:
            raise CompileError(f"The last results of asm must have the types of its inout arguments: {self.sig}.")
        if used and max(used) >= len(results) + len(inputs):
            raise CompileError(
                f"The asm template names %{max(used)}, but the signature {self.sig} has {len(results)} results and "
                f"{len(inputs)} inputs, numbered from %0 in that order."
            )
        if unwritten := set(range(len(results) - len(tied))) - used:
            raise CompileError(f"The asm template never names its result %{min(unwritten)}. Results come first.")
        if self.pure and not results:
            raise CompileError("A pure asm with no result would be removed. Leave out pure=True.")

    def _steps(self, *arguments: Value) -> Steps:
        if len(arguments) != len(self.sig.args):
            raise CompileError(f"{self.name} takes {len(self.sig.args)} arguments, not {len(arguments)}: {self.sig}.")
        tied: list[tuple[Value, types.Type]] = []
        inputs: list[tuple[Value, types.Type]] = []
        for number, (argument, kind) in enumerate(zip(arguments, self.sig.args, strict=True), 1):
            group = tied if isinstance(kind, _InOut) else inputs
            group += self._matched(argument, kind.kind if group is tied else kind, number)
        code = yield self.sig.return_type
        outputs = emit(
            code,
            self.template,
            *(_operand(value, kind) for value, kind in inputs),
            results=self._results[: len(self._results) - len(tied)],
            tied=[value.to(kind) for value, kind in tied],
            pure=self.pure,
        )
        return _regrouped(code, iter(outputs), self.sig.return_type) if outputs else None

    def _matched(self, value: Value, kind: types.Type, number: int) -> list[tuple[Value, types.Type]]:
        """The scalars of an argument, each with the type of its operand."""
        given = types.unliteral(value.type)
        if isinstance(kind, types.BaseTuple):
            if isinstance(given, types.BaseTuple) and len(given) == len(kind):
                members = zip(value.items, kind, strict=True)
                return [pair for item, member in members for pair in self._matched(item, member, number)]
        elif kind == self.immediate:
            if isinstance(given, types.Integer | types.Boolean) and value.unrolled:
                return [(value, kind)]
            raise CompileError(
                f"Argument {number} of {self.name} is an immediate, but this {given} is not an integer known at "
                "compile time. Build it from constants and the indices of static_range."
            )
        elif _converts(given, kind):
            return [(value, kind)]
        raise CompileError(f"{self.name} takes {kind} as argument {number}, not {given}. Convert it yourself.")


def _signature(sig: Signature | str) -> Signature:
    if isinstance(sig, str):
        names = {**vars(types), **vars(argtypes), "immediate": asm.immediate, "inout": asm.inout}
        try:
            sig = eval(sig.strip(), {"__builtins__": {}}, names)  # as Numba reads the text of a signature
        except (SyntaxError, NameError, TypeError, AttributeError) as error:
            raise TypeError(f"{sig!r} is not a signature, such as 'int32(int32, float32)': {error}.") from None
    if not hasattr(sig, "return_type"):  # Numba and numba-cuda each have a class for signatures
        raise TypeError(f"asm takes a signature with its result, such as int32(int32) or void(), not {sig!r}.")
    return sig


def _scalars(kind: types.Type, is_input: bool = False) -> list[types.Type]:
    if isinstance(kind, types.BaseTuple):
        return [part for member in kind for part in _scalars(member, is_input)]
    is_number = is_real(kind) or isinstance(kind, types.Boolean)
    is_address = isinstance(kind, types.CPointer | types.RawPointer | argtypes.TensorMapType)
    if not (is_number or is_address or (is_input and kind == asm.immediate)):
        raise TypeError(
            f"An operand of asm is a real number, a boolean, a pointer or a tuple of them, not {kind}. "
            "For an array, pass memory.address(array, index) as uint64."
        )
    return [kind]


def _converts(given: types.Type, kind: types.Type) -> bool:
    """Numbers convert as in an assignment, but a float does not silently lose its fraction."""
    if isinstance(given, types.Integer | types.Boolean):
        return isinstance(kind, types.Number | types.Boolean)
    if is_real(given):
        return is_real(kind) and not isinstance(kind, types.Integer)
    return given == kind


def _operand(value: Value, kind: types.Type) -> Value | int:
    return immediate(value) if kind == asm.immediate else value.to(kind)


def immediate(value: Value) -> Value | int:
    """An `unrolled` integer as an input of `emit` that is written into the text."""
    if value.constant is not None:
        return value.constant
    lowering.require_unrolling(value.code.builder)
    return _Immediate(value.code, value.type, value.ir)


def _regrouped(code: Code, scalars: Iterator[Value], kind: types.Type) -> Value:
    if isinstance(kind, types.BaseTuple):
        return code.pack([_regrouped(code, scalars, member) for member in kind], kind)
    return next(scalars)


def vector(first: int, count: int) -> str:
    """Consecutive operands in braces."""
    return "{" + ", ".join(f"%{number}" for number in range(first, first + count)) + "}"


def emit(
    code: Code,
    template: str,
    *inputs: Value | int,
    results: Sequence[types.Type] = (),
    tied: Sequence[Value] = (),
    pure: bool = False,
    memory: bool = True,
    convergent: bool = True,
) -> list[Value]:
    """Appends PTX whose operands are the results, then `tied` (read and written), then the inputs.

    Booleans are predicates and Python integers are immediates. Returns the results, then the new values of `tied`.
    """
    for feature in _features_in(template):
        code.require(feature)
    outputs = [*results, *(types.unliteral(value.type) for value in tied)]
    constraints = ["=" + _register(kind)[0] for kind in outputs]
    spellings = [f"${{{number}}}" for number in range(len(outputs))]
    arguments: list[ir.Value] = []
    before, after = [], []

    def as_predicate(read: bool, written: bool, position: int) -> None:
        # NVVM takes no predicate operands before sm_100, so they travel as integers; ptxas removes the detour.
        register, predicate = spellings[position], f"nat_p{position}"
        spellings[position] = predicate
        before.append(f".reg .pred {predicate}; " + f"setp.ne.b32 {predicate}, {register}, 0; " * read)
        after.append(f" selp.b32 {register}, 1, 0, {predicate};" * written)

    for position, kind in enumerate(outputs):
        if isinstance(kind, types.Boolean):
            as_predicate(position >= len(results), True, position)
    for operand in inputs:
        if isinstance(operand, int):
            spellings.append(str(int(operand)))
            continue
        spellings.append(f"${{{len(constraints)}}}")
        constraints.append("n" if isinstance(operand, _Immediate) else _register(operand.type)[0])
        arguments.append(operand.ir if isinstance(operand, _Immediate) else _to_register(operand))
        if isinstance(operand.type, types.Boolean):
            as_predicate(True, False, len(spellings) - 1)
    constraints += map(str, range(len(results), len(outputs)))
    arguments += map(_to_register, tied)
    if memory and not pure:
        constraints.append("~{memory}")

    text = parse(template).render(spellings)
    if before:
        text = "{ " + "".join(before) + text + "".join(after) + " }"
    registers = [_register(kind)[1] for kind in outputs]
    returns = ir.LiteralStructType(registers) if len(registers) > 1 else registers[0] if registers else ir.VoidType()
    prototype = ir.FunctionType(returns, [argument.type for argument in arguments])
    assembly = ir.InlineAsm(prototype, _quoted(text), ",".join(constraints), side_effect=not pure)
    attributes = ("readnone", "nounwind") if pure else ("convergent", "nounwind") if convergent else ("nounwind",)
    returned = code.builder.call(assembly, arguments, attrs=attributes)
    return [
        _from_register(code, kind, code.builder.extract_value(returned, position) if len(outputs) > 1 else returned)
        for position, kind in enumerate(outputs)
    ]


class _Immediate(Value):
    """An integer that becomes a constant when its loop is unrolled."""


def _quoted(text: str) -> str:
    """llvmlite writes the text between quotes as it is."""
    return "".join(f"\\{ord(character):02X}" if character in '\\"\n\t' else character for character in text)


def _register(kind: types.Type) -> tuple[str, ir.Type]:
    """The constraint letter and the LLVM type of the register that holds a value."""
    kind = types.unliteral(kind)
    if kind == types.float32:
        return "f", ir.FloatType()
    if kind == types.float64:
        return "d", ir.DoubleType()
    bits = 32 if isinstance(kind, types.Boolean) else max(getattr(kind, "bitwidth", 64), 16)
    return {16: "h", 32: "r", 64: "l"}[bits], ir.IntType(bits)


def _to_register(value: Value) -> ir.Value:
    builder, register = value.code.builder, _register(value.type)[1]
    if isinstance(value.ir.type, ir.PointerType):
        return builder.ptrtoint(value.ir, register)
    if value.ir.type == register:
        return value.ir
    return (builder.sext if getattr(value.type, "signed", False) else builder.zext)(value.ir, register)


def _from_register(code: Code, kind: types.Type, register: ir.Value) -> Value:
    wanted = code.context.get_value_type(kind)
    if isinstance(wanted, ir.PointerType):
        register = code.builder.inttoptr(register, wanted)
    elif isinstance(kind, types.Boolean):
        register = code.builder.icmp_unsigned("!=", register, register.type(0))
    elif wanted != register.type:
        register = code.builder.trunc(register, wanted)
    return Value(code, kind, register)
