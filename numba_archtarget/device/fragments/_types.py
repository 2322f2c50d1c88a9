"""The types of matrices in the registers of a group of threads, and how their elements are read and written."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from numba.cuda import types

from ..._numba.constants.constant_types import Sliceable
from ..._numba.types import element_of
from ...errors import CompileError
from .._core.code import Code, Slots, Value
from .._core.definition import DeviceType, Steps, attribute, expose
from .._core.ptx import emit
from ..formats import packed, split
from ._layout import LANE_BITS, TENSOR_MEMORY, WGMMA, Axis, Layout

_MAX_REGISTERS = 256
_STORE = "Write it with `x.store(array, origin)`, or to scattered places with `array[rows, columns] = x`."
_MULTIPLY = "Use `wgmma.mma` or `mma.multiply`."
_REDUCE = "Say `x.any()` or `x.all()`, or choose for each element with `np.where`."
_ONE = "Take one element, as in `x[0, 0]`, or reduce it, as in `x.sum()`."
_RESHAPE = "A fragment keeps its axes: it has slices and `.T`. For another shape, store it to a tile and load that."
_SPREAD = "Compute it from `x.mean(axis, keepdims=True)`."

Cells = list[list[Value]]  # what one thread holds, by its own rows and columns


class FragmentLayout(DeviceType):
    """A register layout, which says which thread holds which element. It fits many shapes, and takes no storage."""

    def __init__(self, layout: Layout) -> None:
        self.layout, self.threads = layout, layout.threads
        super().__init__(f"FragmentLayout({layout})")


class Distributed(DeviceType, Sliceable):
    """What fragments and accumulators share. Elements of 8 and 16 bits are kept in pairs.

    `extents` and `axes` always have two members: a vector is a single row.
    """

    instead = {  # noqa: RUF012
        "": "For any function of single elements, use `fragments.apply(function, x)`.",
        "=": "Start the variable as a fragment of the same shape, type and layout, as `np.zeros_like(x)` gives. "
        "Change an accumulator with `+=` or `.assign(x)`.",
        **dict.fromkeys(("bool", "not_", "truth", "contains"), _REDUCE),
        **dict.fromkeys(("matmul", "imatmul", "dot", "einsum", "tensordot", "inner"), _MULTIPLY),
        **dict.fromkeys(("reshape", "ravel", "flatten", "concatenate", "stack", "hstack", "vstack"), _RESHAPE),
        **dict.fromkeys(("getiter", "enumerate", "zip"), "Loop over a range, and take `x[i]`."),
        **dict.fromkeys(("int", "float", "item"), _ONE),
        **dict.fromkeys(("var", "std"), _SPREAD),
        **dict.fromkeys(("sort", "argsort", "median", "partition"), "The nearest are `x.argmin` and `x.argmax`."),
        **dict.fromkeys(
            ("nanmax", "nanmin", "nansum", "nan_to_num"), "Replace NaNs with `np.where(np.isnan(x), 0, x)`."
        ),
        **dict.fromkeys(("tril", "triu"), "Compare `fragments.row_indices` with `column_indices` in `np.where`."),
        **dict.fromkeys(("reduce", "accumulate"), "Use `x.reduce(function, axis)` or `x.accumulate(function, axis)`."),
        "at": "Use `fragments.atomic_add(array, indices, x)`.",
        "take": "Write `array[indices]`.",
        "cast": "Convert it with `x.astype(dtype)`.",
        "setitem": f"A fragment is never changed in part: make a new one with `np.where`. {_STORE}",
        "getitem": "For elements that fragments of indices pick, store it to a tile and use `tile[rows, columns]`.",
        "fill": "Make a new one with `np.full_like(x, value)`, or call `.assign(value)` on an accumulator.",
        "assign": "Only an accumulator changes in place. Bind the name to a new fragment.",
        "max": "Use `np.maximum(x, y)` or `x.max(axis)`.",
        "min": "Use `np.minimum(x, y)` or `x.min(axis)`.",
        "sum": "Use `x.sum(axis)`.",
        "outer": "Write `x[:, None] * y`.",
        "norm": "Write `np.sqrt((x * x).sum(axis))`.",
    }

    def __init__(self, shape: Any, dtype: Any, layout: Layout = WGMMA) -> None:
        if not (isinstance(shape, tuple) and len(shape) in (1, 2) and all(type(n) is int and n > 0 for n in shape)):
            raise CompileError(f"The shape of a fragment is one or two positive integers, not {shape!r}.")
        if not isinstance(dtype, types.Number | types.Boolean) or isinstance(dtype, types.Complex):
            raise CompileError(f"A fragment holds integers, floats or booleans, not {dtype}.")
        self.shape, self.extents, self.ndim, self.size = shape, (1, *shape)[-2:], len(shape), math.prod(shape)
        self.dtype, self.element = dtype, element_of(dtype)
        if not layout.holds(self.extents):
            raise CompileError(
                f"A fragment in the layout {layout} has a multiple of {layout.period(0)} rows and of "
                f"{layout.period(1)} columns, or a smaller power of two, not the shape {shape}. Take the next larger "
                "shape, and leave out the rest with `.mask` or `np.where`."
            )
        if self.size > _MAX_REGISTERS * 2 * layout.threads:
            raise self._too_large()
        if layout.name == TENSOR_MEMORY.name and self.extents[layout.transposed] == 1:
            layout = WGMMA.T if layout.transposed else WGMMA  # they are the same for a single row
        self.layout = layout
        self.axes: tuple[Any, ...] = tuple(map(Axis.of, layout.patterns, self.extents))
        self.steps = tuple(axis.steps for axis in self.axes)
        self.height, self.width = map(len, self.steps)
        self.paired = dtype != types.boolean and self.element.itemsize < 4
        self.register = dtype if not self.paired else types.uint32 if self.element.itemsize == 2 else types.uint16
        self.order = self._order()
        if len(self.order) > _MAX_REGISTERS:
            raise self._too_large()
        rarely = f", {layout}" * (layout != WGMMA)
        super().__init__(f"{type(self).__name__}({shape}, {self.element}{rarely})", registers=self.storage())

    def _order(self) -> list[tuple[int, int]]:
        """The cell, or the first of the two, in each register, in the order of the tensor cores' operands."""
        flip = -1 if self.layout.transposed else 1
        height, width = (self.height, self.width)[::flip]
        return [
            (row, column)[::flip]  # type: ignore[misc]
            for top in range(0, height, 2)
            for left in range(0, width, 2)
            for row in range(top, min(top + 2, height))
            for column in range(left, min(left + (1 if self.paired else 2), width))
        ]

    def _too_large(self) -> CompileError:
        return CompileError(
            f"A {self.shape} fragment of {self.element} takes more than the 255 registers that a thread has. "
            "Share it among more threads."
        )

    def partner(self, row: int, column: int) -> tuple[int, int]:
        """The other cell of a paired register. The last of an odd number is there twice."""
        if self.layout.transposed:
            return min(row + 1, self.height - 1), column
        return row, min(column + 1, self.width - 1)

    def like(self, shape: Any = None, dtype: Any = None) -> "Fragment":
        """A fragment in the same layout."""
        return Fragment(shape or self.shape, self.dtype if dtype is None else dtype, self.layout)

    @property
    def warp_rows(self) -> int:
        return next((stride for digit, stride in self.axes[0].spread if digit.bit >= LANE_BITS), 16)

    def storage(self) -> types.Type:
        raise NotImplementedError

    @property
    def working_type(self) -> types.Type:
        """The type that arithmetic on its elements is done in."""
        return self.dtype if not self.paired else types.float32 if self.element.is_float else types.int32


class Fragment(Distributed):
    """An immutable matrix or vector in the registers of a warp, a warpgroup or a block.

    Operators, broadcasting, NumPy's and `math`'s functions work as in NumPy, and give new fragments.
    """

    def storage(self) -> types.Type:
        return types.UniTuple(self.register, len(self.order))


class Accumulator(Distributed):
    """A matrix in registers that the tensor cores update in place.

    It takes part in arithmetic as a fragment does, and operators such as `+=` change it in place.
    """

    mutable = is_changed_in_place = True

    def storage(self) -> types.Type:
        return types.CPointer(self.register)


expose(
    Distributed,
    shape="The shape, as a tuple of one or two integers.",
    ndim="The number of axes.",
    size="The number of elements.",
    dtype="The element type.",
    warp_rows="The number of consecutive rows that one warp of a warpgroup holds, 16 or 32.",
)
expose(FragmentLayout, threads="The number of threads that hold one fragment.")


def described(layout: Layout) -> Steps:
    code = yield FragmentLayout(layout)
    return code.make(FragmentLayout(layout))


@attribute(Distributed)
def _layout(matrix: Value) -> Steps:
    """The register layout, for the `layout` of functions that make fragments."""
    return described(matrix.type.layout)


@attribute(FragmentLayout, name="T")
def _transposed(layout: Value) -> Steps:
    """The layout that the transposes of such fragments have."""
    return described(layout.type.layout.T)


@attribute(Distributed)
def _registers(matrix: Value) -> Steps:
    """This thread's registers as a tuple, in the order of PTX's operands."""
    code = yield types.UniTuple(matrix.type.register, len(matrix.type.order))
    return code.pack(registers_of(matrix))


def stored_registers(matrix: Value) -> list[Value]:
    """The registers as they are, even while the tensor cores are writing them."""
    if isinstance(matrix.type, Fragment):
        return matrix.member("registers").items
    slots = Slots(matrix.member("registers"))
    return [slots[position] for position in range(len(matrix.type.order))]


def registers_of(matrix: Value, positions: Sequence[int] | None = None) -> list[Value]:
    """All the registers, or those at some positions."""
    if isinstance(matrix.type, Fragment) and positions is not None:
        held = matrix.member("registers")
        return [held.part(position, matrix.type.register) for position in positions]
    registers = stored_registers(matrix)
    if isinstance(matrix.type, Accumulator) and matrix.type.layout == WGMMA:
        # LLVM does not know that wgmma is asynchronous. This keeps it from moving the reads above `wgmma.wait`.
        registers = emit(matrix.code, "", tied=registers, memory=False, convergent=False)
        overwrite(matrix, registers)
    return registers if positions is None else [registers[position] for position in positions]


def overwrite(accumulator: Value, registers: list[Value]) -> None:
    slots = Slots(accumulator.member("registers"))
    for position, register in enumerate(registers):
        slots[position] = register


def new_accumulator(code: Code, kind: Accumulator, registers: list[Value]) -> Value:
    accumulator = code.make(kind, registers=code.variable(kind.register, len(kind.order)).pointer)
    overwrite(accumulator, registers)
    return accumulator


def fragment_of(code: Code, kind: Distributed, registers: list[Value]) -> Value:
    kind = kind.like()
    return code.make(kind, registers=code.pack(registers, kind.storage()))


def cells_of(matrix: Value) -> Cells:
    """The thread's elements, each in the matrix's own type."""
    kind, cells = matrix.type, {}
    for cell, register in zip(kind.order, registers_of(matrix), strict=True):
        if kind.paired:
            cells[kind.partner(*cell)], cells[cell] = split(register, kind.dtype)[::-1]
        else:
            cells[cell] = register
    return [[cells[row, column] for column in range(kind.width)] for row in range(kind.height)]


def computed(code: Code, kind: Distributed, cell: Callable[[int, int], Value]) -> list[Value]:
    """The registers of a matrix of this kind, given each of the thread's elements in any type."""

    def pair(first: tuple[int, int], second: tuple[int, int]) -> Value:
        low = cell(*first)
        return packed(code, [low, low if second == first else cell(*second)], kind.dtype)

    return [pair(at, kind.partner(*at)) if kind.paired else cell(*at).to(kind.dtype) for at in kind.order]


def built(code: Code, kind: Distributed, cell: Callable[[int, int], Value]) -> Value:
    return fragment_of(code, kind, computed(code, kind, cell))


def first_cell(code: Code, kind: Distributed) -> tuple[Value, ...]:
    """The row and the column of the thread's first element."""
    thread = code.thread_rank()
    return tuple(axis.first(thread) for axis in kind.axes)


def is_original(code: Code, kind: Distributed) -> Value:
    """True in one of the threads that hold copies of the same elements."""
    unused = kind.layout.threads - 1 & ~(kind.axes[0].mask | kind.axes[1].mask)
    return (code.thread_rank() & unused).eq(0)
