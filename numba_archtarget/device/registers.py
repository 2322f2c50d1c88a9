"""Small arrays that live in a thread's registers. Every index is known once `static_range` has unrolled."""

import math
import operator
from typing import Any

from numba.cuda import types

from .._frontend.narrow_casts import is_real
from ..errors import CompileError
from ._core.checks import check
from ._core.code import Code, Operand, Slots, Value
from ._core.definition import Constant, DeviceType, Steps, expose, instruction, method, operation

__all__ = ["array"]

MAX_REGISTERS = 255


class Registers(DeviceType):
    """An array in one thread's registers, as `registers.array` returns it."""

    is_changed_in_place = True

    def __init__(self, shape: tuple[int, ...], dtype: types.Type) -> None:
        self.shape, self.dtype, self.ndim, self.size = shape, dtype, len(shape), math.prod(shape)
        super().__init__(f"registers({shape}, {dtype})", slots=types.CPointer(dtype))


expose(
    Registers,
    shape="The shape, as a tuple of integers.",
    dtype="The element type.",
    ndim="The number of axes.",
    size="The number of elements.",
)


@instruction()
def array(shape: Constant[Any], dtype: Constant[Any], fill: Operand = 0) -> Steps:
    """Returns an array in registers with every element set to `fill`.

    Leave out the last index to read or write a row as a tuple.
    """
    shape = shape if isinstance(shape, tuple) else (shape,)
    if not shape or any(type(length) is not int or length < 1 for length in shape):
        raise CompileError(f"The shape of a register array is a positive integer or a tuple of them, not {shape}.")
    if not is_real(dtype):
        raise CompileError(f"A register array holds real numbers, such as float32, not {dtype!r}.")
    kind = Registers(shape, dtype)
    if (needed := math.ceil(kind.size * dtype.bitwidth / 32)) > MAX_REGISTERS:
        raise CompileError(f"{kind} takes {needed} registers, but a thread has {MAX_REGISTERS}. Use cuda.local.array.")
    fill.expect(types.Number, "`fill`")
    code = yield kind
    result = code.make(kind, slots=code.variable(dtype, kind.size).pointer)
    _set_all(result, fill)
    return result


@method(Registers)
def _fill(registers: Value, value: Operand) -> Steps:
    """Sets every element to `value`."""
    value.expect(types.Number, "the value")
    yield None
    _set_all(registers, value)


@operation(len, Registers)
def _length(registers: Value) -> Steps:
    """Returns the length of the first axis."""
    code = yield types.literal(registers.type.shape[0])
    return code.constant(registers.type.shape[0], types.literal(registers.type.shape[0]))


@operation(operator.getitem, Registers)
def _read(registers: Value, index: Value) -> Steps:
    """Returns an element, or a row as a tuple if the last index is left out."""
    selected = _selected_type(registers.type, index)
    code = yield selected
    slots, first = Slots(registers.member("slots")), _position(code, registers.type, index)
    if isinstance(selected, types.UniTuple):
        return code.pack([slots[first + offset] for offset in range(len(selected))])
    return slots[first]


@operation(operator.setitem, Registers)
def _write(registers: Value, index: Value, value: Value) -> Steps:
    """Writes an element, or a row from a tuple if the last index is left out."""
    selected = _selected_type(registers.type, index)
    count = len(selected) if isinstance(selected, types.UniTuple) else 1
    if len(value.items) != count or not all(
        isinstance(item.type, types.Number | types.Boolean) for item in value.items
    ):
        raise CompileError(f"That index of {registers.type} takes {selected}, not {types.unliteral(value.type)}.")
    code = yield None
    slots, first = Slots(registers.member("slots")), _position(code, registers.type, index)
    for offset, item in enumerate(value.items):
        slots[first + offset] = item


def _set_all(registers: Value, value: Value) -> None:
    slots, converted = Slots(registers.member("slots")), value.to(registers.type.dtype)
    for position in range(registers.type.size):
        slots[position] = converted


def _selected_type(kind: Registers, index: Value) -> types.Type:
    if not all(isinstance(item.type, types.Integer) for item in index.items):
        raise CompileError(f"The indices of a register array are integers, not {types.unliteral(index.type)}.")
    if len(index.items) not in (kind.ndim, kind.ndim - 1):
        raise CompileError(f"{kind} takes {kind.ndim} indices, or one fewer for a row, not {len(index.items)}.")
    if not index.unrolled:
        raise CompileError(
            f"This index into {kind} is not known at compile time, and registers have no addresses.\n"
            "Build it from constants and the indices of nat.static_range, or use cuda.local.array."
        )
    return kind.dtype if len(index.items) == kind.ndim else types.UniTuple(kind.dtype, kind.shape[-1])


def _position(code: Code, kind: Registers, index: Value) -> Value:
    position = code.constant(0, types.int64)
    for axis, item in enumerate(index.items):
        length = kind.shape[axis]
        if item.constant is not None and not -length <= item.constant < length:
            raise CompileError(f"Index {item.constant} is out of range for axis {axis} of {kind}.")
        given = item.to(types.int64)
        check(
            code, (given >= -length) & (given < length), f"index {{}} is out of range for axis {axis} of {kind}", given
        )
        position += code.select(given < 0, given + length, given) * math.prod(kind.shape[axis + 1 :])
    return position
