"""Moves fragments between registers and a rectangle of an array."""

import contextlib
from collections.abc import Iterator

from numba.cuda import cgutils, types

from ...errors import CompileError
from .._core.code import Value
from .._core.definition import Steps, method
from .._core.ptx import emit
from .._core.threads import WARPGROUP
from .._core.tile_layout import CHUNK_BYTES
from ..formats import packed
from ..tiles import Tile
from ._conversion import converted
from ._memory import Vectors, write_tile
from ._types import Distributed, Fragment, cells_of, computed, first_cell, fragment_of, registers_of


def array_axes(array: Value, kind: Distributed, origin: Value | None) -> list[int]:
    """The axes of the fragment that run along those of the array or tile."""
    name = array.code.name
    if not isinstance(array.type, types.Array | Tile):
        raise CompileError(f"{name} takes a tile or an array, not {array.type}.")
    axes = [0, 1] if array.type.ndim == 2 else [axis for axis in (0, 1) if kind.extents[axis] > 1] or [1]
    if len(axes) != array.type.ndim:
        raise CompileError(
            f"{name} takes a 2-D array, or a 1-D one for a single row or column, but {kind} meets {array.type}."
        )
    if origin is not None and [isinstance(item.type, types.Integer) for item in origin.items] != [True] * len(axes):
        raise CompileError(f"{name} takes {len(axes)} integers as the origin in this array, not {origin.type}.")
    return axes


class _Rectangle:
    """Where the thread's elements lie in an array."""

    def __init__(self, array: Value, kind: Distributed, origin: Value | None) -> None:
        code = self.code = array.code
        self.kind, self.axes = kind, array_axes(array, kind, origin)
        view, size = code.context.make_array(array.type)(code.context, code.builder, array.ir), kind.element.itemsize
        self.shape, self.strides = (
            [Value(code, types.int64, each) for each in cgutils.unpack_tuple(code.builder, part)]
            for part in (view.shape, view.strides)
        )
        if array.type.layout in "CF":
            self.strides[-1 if array.type.layout == "C" else 0] = code.constant(size, types.int64)
        self.origin = [code.value(each, types.int64) for each in (origin.items if origin else [0] * len(self.axes))]
        self.data, first = (
            Value(code, types.uint64, code.builder.ptrtoint(view.data, cgutils.intp_t)),
            first_cell(code, kind),
        )
        self.starts = [start + first[axis] for start, axis in zip(self.origin, self.axes, strict=True)]
        self.address = sum((start * stride for start, stride in zip(self.starts, self.strides, strict=True)), self.data)
        self.vectors = Vectors(kind, CHUNK_BYTES)
        # The steps from the thread's first element that stay inside. In 32 bits, a test is one instruction.
        self.inside = [
            (_clamped(0 - start), _clamped(n - start)) for start, n in zip(self.starts, self.shape, strict=True)
        ]

    def place(self, *cell: int) -> tuple[Value, Value]:
        """Whether one of the thread's elements lies inside the array, and its address."""
        steps = [self.kind.steps[axis][cell[axis]] for axis in self.axes]
        inside = [(first <= step) & (stop > step) for (first, stop), step in zip(self.inside, steps, strict=True)]
        return inside[0] & inside[-1], sum(map(Value.__mul__, self.strides, steps), self.address)

    @contextlib.contextmanager
    def by_alignment(self) -> Iterator[tuple]:
        """The branch for an array in which each vector is aligned and lies all inside or outside, and the other."""
        vectors, size = self.vectors, self.kind.element.itemsize
        edges = (self.origin[-1] | self.shape[-1]) * size
        misaligned = (self.data | edges | (self.strides[0] if len(self.axes) > 1 else 0)) & vectors.nbytes - 1
        with self.code.builder.if_else((misaligned.eq(0) & self.strides[-1].eq(size)).ir, likely=True) as branches:
            yield branches

    @property
    def may_use_vectors(self) -> bool:
        """Not beside wgmma, whose MMAs ptxas serialises around a branch that it takes for divergent."""
        layout, length = self.kind.layout, self.vectors.length
        is_along_rows = self.axes[-1] == 1 and not layout.transposed
        return is_along_rows and (length > 2 or (length == 2 and layout.threads != WARPGROUP))


def _clamped(steps: Value) -> Value:
    select, most = steps.code.select, types.int32.maxval
    return select(steps > 0, select(steps < most, steps, most), 0).to(types.int32)


def _bits(kind: Distributed) -> types.Integer:
    return types.Integer.from_bitwidth(8 * kind.element.itemsize, signed=False)


def write_array(matrix: Value, array: Value, origin: Value | None) -> None:
    code, matrix = matrix.code, converted(matrix, array.type.dtype)
    rectangle, raw = _Rectangle(array, matrix.type, origin), _bits(matrix.type)

    def write_singly() -> None:
        for row, cells in enumerate(cells_of(matrix)):
            for column, value in enumerate(cells):
                bits = value.to(raw) if value.type == types.boolean else value.bitcast(raw)
                emit(code, f"@%0 st.b{raw.bitwidth} [%1], %2;", *rectangle.place(row, column), bits, convergent=False)

    if not rectangle.may_use_vectors:
        return write_singly()
    vectors, registers = rectangle.vectors, registers_of(matrix)
    with rectangle.by_alignment() as (aligned, otherwise):
        with aligned:
            for cell, positions in vectors:
                words, text = vectors.words([registers[at] for at in positions]), f"[%1], {vectors.operands(2)};"
                emit(code, f"@%0 st{vectors.suffix} {text}", *rectangle.place(*cell), *words, convergent=False)
        with otherwise:
            write_singly()
    return None


def read_array(array: Value, kind: Fragment, origin: Value | None, fill: Value) -> Value:
    code, rectangle, raw = array.code, _Rectangle(array, kind, origin), _bits(kind)
    outside = fill.to(types.boolean).to(raw) if kind.dtype == types.boolean else fill.to(kind.dtype).bitcast(raw)

    def read_one(row: int, column: int) -> Value:
        text = f"@%1 ld.b{raw.bitwidth} %0, [%2];"
        (bits,) = emit(code, text, *rectangle.place(row, column), tied=[outside], convergent=False)
        return bits.ne(0) if kind.dtype == types.boolean else bits.bitcast(kind.dtype)

    if not rectangle.may_use_vectors:
        return fragment_of(code, kind, computed(code, kind, read_one))
    vectors, result = rectangle.vectors, code.variable(kind)
    words = [packed(code, [outside] * (vectors.word.bitwidth // raw.bitwidth), raw)] * vectors.count

    def read_run(row: int, column: int) -> list[Value]:
        text = f"@%{vectors.count} ld{vectors.suffix} {vectors.operands(0)}, [%{vectors.count + 1}];"
        return emit(code, text, *rectangle.place(row, column), tied=words, convergent=False)

    with rectangle.by_alignment() as (aligned, otherwise):
        with aligned:
            result[0] = fragment_of(code, kind, vectors.assembled(read_run))
        with otherwise:
            result[0] = fragment_of(code, kind, computed(code, kind, read_one))
    return result[0]


def check_tile(tile: Value, kind: Distributed) -> None:
    if tile.type.ndim > 2 or tuple(kind.extents[axis] for axis in array_axes(tile, kind, None)) != tile.type.shape:
        raise CompileError(
            f"{kind} is stored to a tile of the same shape, with no origin, not to a {tile.type.layout}. "
            "Take a slice of the tile."
        )


@method(Distributed)
def _store(matrix: Value, destination: Value, origin: Value | None = None) -> Steps:
    """Writes the matrix, converted, to a tile of its shape, or into an array at `origin`, cut off at the edges."""
    if isinstance(destination.type, Tile):
        check_tile(destination, matrix.type)
        if origin is not None:
            raise CompileError(f"{matrix.code.name} takes no origin in a tile. Store to a slice of the tile.")
        yield None
        write_tile(matrix, destination)
        return None
    array_axes(destination, matrix.type, origin)
    if not destination.type.mutable:
        raise CompileError(f"{matrix.code.name} cannot write to the read-only {destination.type}.")
    yield None
    write_array(matrix, destination, origin)
    return None
