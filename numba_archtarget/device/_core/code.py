"""Typed values, and the code that an instruction appends to while it is lowered."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from llvmlite import ir
from numba.cuda import cgutils, types

from ..._frontend import block, kernel_state, timeline
from ..._numba.compiler import loop_hints
from ..._numba.constants.constant_types import UNKNOWN, constant_of, is_unrolled
from ...errors import CompileError

Operand = Any  # a `Value`, or a Python number that stands for one
SHARED_SPACE = 3  # LLVM's number for it

_KINDS = {types.Integer: "an integer", types.Boolean: "a boolean", types.Array: "an array", types.Number: "a number"}


def _arithmetic(signed: str, unsigned: str | None = None, *, swapped: bool = False) -> Callable[..., "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        kind = types.unliteral(self.type)
        operands = [self.ir, self.code.value(other, kind).ir]
        build = getattr(self.code.builder, signed if getattr(kind, "signed", False) else unsigned or signed)
        return Value(self.code, kind, build(*(reversed(operands) if swapped else operands)))

    return apply


def _comparison(symbol: str) -> Callable[..., "Value"]:
    def apply(self: "Value", other: Operand) -> "Value":
        kind, builder = types.unliteral(self.type), self.code.builder
        compare = builder.icmp_signed if getattr(kind, "signed", False) else builder.icmp_unsigned
        return Value(self.code, types.boolean, compare(symbol, self.ir, self.code.value(other, kind).ir))

    return apply


class Value:
    """A value of a kernel. While a call is typed it has no `ir` yet.

    Integer operators keep the width of the left operand, where Numba would widen to 64 bits. Division truncates.
    """

    def __init__(self, code: "Code", type: types.Type, value: ir.Value | None = None) -> None:
        self.code, self.type = code, type
        self.ir: Any = value

    @property
    def constant(self) -> Any:
        """The Python value if it is known at compile time, else None."""
        value = constant_of(self.type)
        return None if value is UNKNOWN else value

    @property
    def unrolled(self) -> bool:
        """Whether it is a constant once the `static_range` loops around it are unrolled."""
        return is_unrolled(self.type)

    @property
    def items(self) -> list["Value"]:
        """The members of a tuple; anything else is its own only item."""
        if not isinstance(self.type, types.BaseTuple):
            return [self]
        return [self.part(position, kind) for position, kind in enumerate(self.type)]

    def part(self, position: int, kind: types.Type) -> "Value":
        return Value(self.code, kind, None if self.ir is None else self.code.builder.extract_value(self.ir, position))

    def expect(self, kind: type, role: str) -> "Value":
        """Refuses a value whose type is not of that class."""
        if not isinstance(self.type, kind):
            wanted = _KINDS.get(kind, f"a {kind.__name__}")
            raise CompileError(f"{self.code.name} takes {wanted} as {role}, not {types.unliteral(self.type)}.")
        return self

    def to(self, kind: types.Type) -> "Value":
        if kind is self.type:
            return self
        return Value(self.code, kind, self.code.context.cast(self.code.builder, self.ir, self.type, kind))

    def bitcast(self, kind: types.Type) -> "Value":
        return Value(self.code, kind, self.code.builder.bitcast(self.ir, self.code.context.get_value_type(kind)))

    def member(self, name: str) -> "Value":
        """A run-time member of a `DeviceType`."""
        return self.part(list(self.type.members).index(name), self.type.members[name])

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __and__ = __rand__ = _arithmetic("and_")
    __or__ = __ror__ = _arithmetic("or_")
    __xor__ = __rxor__ = _arithmetic("xor")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swapped=True)
    __lshift__, __rlshift__ = _arithmetic("shl"), _arithmetic("shl", swapped=True)
    __rshift__ = _arithmetic("ashr", "lshr")
    __floordiv__ = _arithmetic("sdiv", "udiv")
    __mod__ = _arithmetic("srem", "urem")
    __lt__, __le__, __gt__, __ge__, eq, ne = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))

    def __invert__(self) -> "Value":
        return Value(self.code, types.unliteral(self.type), self.code.builder.not_(self.ir))


class _Aggregate(Value):
    """A tuple or a struct that this call has put together. Taking it apart again appends no code."""

    def __init__(self, code: "Code", type: types.Type, parts: Sequence[Value]) -> None:
        self.code, self.type, self._parts = code, type, parts

    def part(self, position: int, kind: types.Type) -> Value:
        return self._parts[position]

    def __getattr__(self, name: str) -> Any:
        if name != "ir":
            raise AttributeError(name)
        whole = self.code.context.get_constant_undef(self.type)  # made at each use, since uses may be in any branch
        for position, part in enumerate(self._parts):
            whole = self.code.builder.insert_value(whole, part.ir, position)
        return whole


class Slots:
    """Variables behind a pointer. They end up in registers if every index is constant."""

    def __init__(self, pointer: Value) -> None:
        self.pointer, self.code, self.dtype = pointer, pointer.code, pointer.type.dtype

    def __getitem__(self, index: Operand) -> Value:
        code = self.code
        return Value(code, self.dtype, code.context.unpack_value(code.builder, self.dtype, self._at(index)))

    def __setitem__(self, index: Operand, value: Operand) -> None:
        code = self.code
        code.context.pack_value(code.builder, self.dtype, code.value(value, self.dtype).ir, self._at(index))

    def _at(self, index: Operand) -> ir.Value:
        return self.code.builder.gep(self.pointer.ir, [self.code.value(index, types.int32).ir], inbounds=True)


class Code:
    """One call of the instruction `name`. While it is typed there is no context and no builder."""

    def __init__(self, name: str, context: Any = None, builder: Any = None) -> None:
        self.name, self.context, self.builder = name, context, builder
        self.resolved: dict[
            Any, Callable[..., Value]
        ] = {}  # the functions that it has called, by their operands' types

    def require(self, feature: str) -> None:
        kernel_state.require(self.builder, feature, self.name)

    def timed(self, name: str | None = None) -> AbstractContextManager[None]:
        """With `profile=True`, the code that is appended meanwhile is a span of the timeline."""
        return timeline.span(self.builder, name or self.name)

    def constant(self, number: Any, type: types.Type = types.uint32) -> Value:
        return Value(self, type, self.context.get_constant_generic(self.builder, type, number))

    def value(self, operand: Operand, kind: types.Type) -> Value:
        """A value or a Python number, as that type."""
        return operand.to(kind) if isinstance(operand, Value) else self.constant(operand, kind)

    def make(self, kind: types.Type, /, **members: Operand) -> Value:
        """A value of a `DeviceType`."""
        return _Aggregate(self, kind, [self.value(members[name], member) for name, member in kind.members.items()])

    def pack(self, items: Sequence[Operand], kind: types.BaseTuple | None = None) -> Value:
        """A tuple."""
        kind = types.BaseTuple.from_types([item.type for item in items]) if kind is None else kind
        return _Aggregate(self, kind, [self.value(item, member) for item, member in zip(items, kind, strict=True)])

    def select(self, condition: Value, if_true: Value, if_false: Operand) -> Value:
        kind = types.unliteral(if_true.type)
        return Value(self, kind, self.builder.select(condition.ir, if_true.ir, self.value(if_false, kind).ir))

    @contextmanager
    def when(self, condition: Value, likely: bool | None = None) -> Iterator[None]:
        with self.builder.if_then(condition.to(types.boolean).ir, likely):
            yield

    @contextmanager
    def loop(self, start: Operand, stop: Operand) -> Iterator[Value]:
        """Repeats the code that is appended meanwhile for each uint32 of a range."""
        first, end = (self.value(each, types.uint32).ir for each in (start, stop))
        with cgutils.for_range(self.builder, end, first, first.type) as loop:
            yield Value(self, types.uint32, loop.index)

    @contextmanager
    def while_(self, condition: Callable[[], Value]) -> Iterator[None]:
        builder = self.builder
        test, body, end = (builder.append_basic_block(f"while.{part}") for part in ("test", "body", "end"))
        builder.branch(test)
        builder.position_at_end(test)
        loop_hints.keep_rolled(builder)
        builder.cbranch(condition().ir, body, end)
        builder.position_at_end(body)
        yield
        builder.branch(test)
        builder.position_at_end(end)

    def variable(self, kind: types.Type, count: int = 1) -> Slots:
        element = self.context.get_data_type(kind)
        # An array type and not a counted alloca, which LLVM would not split into registers. Numba's own helper
        # would clear it at each call.
        with self.builder.goto_entry_block():
            memory = self.builder.alloca(ir.ArrayType(element, count))
        first = self.builder.gep(memory, [cgutils.int32_t(0)] * 2, inbounds=True)
        return Slots(Value(self, types.CPointer(kind), first))

    def call(self, symbol: str, result: types.Type, *arguments: Value) -> Value:
        """Calls one of LLVM's or NVVM's intrinsics."""
        returns = ir.VoidType() if result == types.void else self.context.get_value_type(result)
        prototype = ir.FunctionType(returns, [argument.ir.type for argument in arguments])
        function = cgutils.get_or_insert_function(self.builder.module, prototype, symbol)
        return Value(self, result, self.builder.call(function, [argument.ir for argument in arguments]))

    def special(self, register: str) -> Value:
        """A 32-bit special register, such as "tid.x" or "laneid"."""
        return self.call(f"llvm.nvvm.read.ptx.sreg.{register}", types.uint32)

    def thread_rank(self) -> Value:
        """The thread's position in its block, in the order that forms warps."""
        x, y, z = (self.special(f"tid.{axis}") for axis in "xyz")
        return x + self.special("ntid.x") * (y + self.special("ntid.y") * z)

    def block_threads(self) -> Value:
        """The threads of the block, which is a constant if the kernel names them."""
        named = Value(self, types.uint32, block.threads(self.builder))
        x, y, z = (self.special(f"ntid.{axis}") for axis in "xyz")
        return self.select(named.ne(0), named, x * y * z)

    def shared(self, address: Value, dtype: types.Type) -> Slots:
        """The shared memory at an address, as values of that type."""
        pointer = self.builder.inttoptr(address.ir, self.context.get_data_type(dtype).as_pointer(SHARED_SPACE))
        return Slots(Value(self, types.CPointer(dtype), pointer))
