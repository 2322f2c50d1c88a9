"""Where each element of a shared-memory tile lies. TMA, the tensor cores and indexing all read it from here."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..._model.dtypes import ELEMENTS, Element
from ...errors import CompileError
from .subscripts import Pick

CHUNK_BYTES = 16  # a swizzle moves chunks of this size
ATOM_ROWS = 8  # and its pattern repeats after this many rows
TMA_ALIGNMENT = 128
_SWIZZLES = (0, 16, 32, 64, 128)


@dataclass(frozen=True)
class Layout:
    """A tile, or a view of one.

    The last axis is cut into panels of `swizzle` bytes (0: one panel), and each panel is stored whole, row by row.
    `shape` is as stored, whether or not the view is transposed.
    """

    element: Element
    shape: tuple[int, ...]
    swizzle: int
    strides: tuple[int, ...]  # in bytes, for each axis but the last
    panel_stride: int
    alignment: int  # of the first row
    transposed: bool = False

    @classmethod
    def dense(cls, shape: tuple[int, ...], element: Element, swizzle: int) -> "Layout":
        if not 1 <= len(shape) <= 5 or min(shape) < 1:
            raise CompileError(f"A tile has 1 to 5 axes, each of at least one element, but the shape is {shape}.")
        if element.name not in ELEMENTS:
            raise CompileError(f"A tile holds numbers or booleans, not {element}.")
        if swizzle not in _SWIZZLES:
            raise CompileError(f"A tile's swizzle is 16, 32, 64 or 128 bytes, or 0 for plain rows, not {swizzle}.")
        row_bytes = shape[-1] * element.itemsize
        rows = shape[-2] if len(shape) > 1 else 1
        if swizzle and row_bytes % swizzle:
            raise CompileError(
                f"A row of a {shape} tile of {element} takes {row_bytes} B, which is not a multiple of its "
                f"swizzle of {swizzle} B. Widen the tile or use a smaller swizzle."
            )
        if swizzle and rows % ATOM_ROWS and row_bytes > swizzle:
            raise CompileError(
                f"A {shape} tile of {element} is wider than its swizzle of {swizzle} B, so its rows must be "
                f"a multiple of {ATOM_ROWS}, not {rows}."
            )
        pitch = swizzle or row_bytes
        outer = tuple(math.prod(shape[axis + 1 : -1]) * row_bytes for axis in range(len(shape) - 2))
        strides = (*outer, pitch)[: len(shape) - 1]
        return cls(element, shape, swizzle, strides, rows * pitch, max(TMA_ALIGNMENT, ATOM_ROWS * swizzle))

    @classmethod
    def of_box(cls, box: tuple[int, ...], element: Element, swizzle: int) -> "Layout":
        """The tile that one box fills. Axes of extent 1 only pick a slice of the array, so they are left out."""
        outer = tuple(extent for extent in box[:-1] if extent > 1) or box[-2:-1]
        return cls.dense((*outer, box[-1]), element, swizzle)

    @property
    def T(self) -> "Layout":
        return replace(self, transposed=not self.transposed)

    @property
    def visible_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.element.itemsize

    @property
    def row_bytes(self) -> int:
        return self.shape[-1] * self.element.itemsize

    @property
    def pitch(self) -> int:
        """The bytes from one row of a panel to the next."""
        return self.strides[-1] if self.strides else self.swizzle or self.row_bytes

    @property
    def panel_columns(self) -> int:
        return self.pitch // self.element.itemsize

    @property
    def swizzle_mask(self) -> int:
        """The bits of an address that are flipped by the bits three places above them."""
        return max(self.swizzle - CHUNK_BYTES, 0)

    @property
    def is_dense(self) -> bool:
        """Whether the view is one unbroken run of bytes."""
        last_row = sum((extent - 1) * stride for extent, stride in zip(self.shape, self.strides, strict=False))
        return last_row + self.column_offset(self.shape[-1] - 1) + self.element.itemsize == self.nbytes

    def column_offset(self, column: int) -> int:
        """The bytes from the start of a row to a column, before the swizzle."""
        panel, within = divmod(column, self.panel_columns) if self.swizzle else (0, column)
        return panel * self.panel_stride + within * self.element.itemsize

    def sliced(self, picks: Sequence[Pick]) -> "Layout":
        """The view that takes this of each stored axis. It is aligned as far as its start is known to be."""
        *outer, last = picks
        if not last.is_kept or last.step != 1:
            raise CompileError(
                f"A view of a {self} keeps neighbours along its contiguous axis. For one element of each row, "
                "write `j : j + 1`, and for a step take the slice of `fragments.load(tile)`."
            )
        kept = [(pick, stride) for pick, stride in zip(outer, self.strides, strict=True) if pick.is_kept]
        breaks_rows = kept and (not outer[-1].is_kept or outer[-1].step != 1)
        if any(pick.step < 0 for pick in outer) or (self.swizzle and breaks_rows):
            raise CompileError(f"A view of a {self} cannot reverse an axis, or skip rows if there is a swizzle.")
        offsets = [
            stride * (pick.multiple if pick.is_kept else 1)  # so that the type is the same for each index
            for pick, stride, extent in zip(outer, self.strides, self.shape, strict=False)
            if extent > 1
        ]
        return replace(
            self,
            shape=(*(pick.length for pick, _ in kept), last.length),
            strides=tuple(stride * pick.step for pick, stride in kept),
            alignment=math.gcd(self.alignment, *offsets, self._misalignment(last)),
            transposed=self.transposed and bool(kept),
        )

    def _misalignment(self, columns: Pick) -> int:
        if self.swizzle:
            step, width = self.part(1, columns.length)[1], self.panel_columns
            if columns.multiple % step == 0:
                return 0
            if not isinstance(columns.start, int) or columns.start % width + columns.length > width:
                raise CompileError(
                    f"{columns.length} columns of a {self} start at a multiple of {step}, or lie within one panel of "
                    f"{width}. Write a run-time start as `{step} * i`, or use `.columns(start, {columns.length})`."
                )
        return columns.multiple * self.element.itemsize

    def part(self, axis: int, count: int) -> tuple["Layout", int]:
        """The view of `count` stored rows (axis 0) or columns (axis 1), and what its start must be a multiple of."""
        shape = (count, self.shape[1]) if axis == 0 else (*self.shape[:-1], count)
        if axis == 0:
            step = self.alignment // math.gcd(self.alignment, self.pitch)
        elif not self.swizzle:
            step = CHUNK_BYTES // self.element.itemsize
        elif self.panel_columns % count == 0 and count * self.element.itemsize >= CHUNK_BYTES:
            step = count
        else:
            step = self.panel_columns
        if axis == 1 and not self.swizzle:
            return replace(self, shape=shape, alignment=math.gcd(self.alignment, CHUNK_BYTES)), step
        return replace(self, shape=shape), step

    def require_aligned(self, what: str) -> None:
        needed = max(TMA_ALIGNMENT, ATOM_ROWS * self.swizzle)
        if self.alignment < needed:
            raise CompileError(
                f"{what} needs a tile that is aligned to {needed} B, but this {self} is a slice of a larger tile, "
                f"and aligned only to {self.alignment} B. Make each slice a multiple of {needed} B, and write a "
                "run-time start as a multiple, such as `64 * i`, or use .rows."
            )

    def __str__(self) -> str:
        swizzle = f" with swizzle {self.swizzle}" if self.swizzle else ""
        return f"{'transposed ' * self.transposed}{self.visible_shape} tile of {self.element}{swizzle}"


class MatrixLayout(NamedTuple):
    """A tile as an operand of the tensor cores: the fields of its descriptor, in bytes."""

    layout: Layout
    k_major: bool
    leading_offset: int
    stride_offset: int

    @classmethod
    def of(cls, layout: Layout, operand: str, what: str) -> "MatrixLayout":
        """`operand` is "a", shaped (M, K), or "b", shaped (K, N)."""
        if len(layout.shape) != 2 or not (layout.swizzle or layout.pitch == CHUNK_BYTES):
            raise CompileError(
                f"{what} reads 2-D tiles with a swizzle of 16, 32, 64 or 128 B, but `{operand}` is a {layout}."
            )
        layout.require_aligned(what)
        k_major = layout.transposed == (operand == "b")
        atom = ATOM_ROWS * layout.pitch
        if layout.pitch == CHUNK_BYTES:  # unswizzled: the leading offset runs along K, the other along M or N
            offsets = (layout.panel_stride, atom) if k_major else (atom, layout.panel_stride)
        else:
            offsets = (CHUNK_BYTES, atom) if k_major else (layout.panel_stride, atom)
        return cls(layout, k_major, *offsets)

    def offset(self, mn: int, k: int) -> int:
        """The bytes from the tile's address to the block that starts at this row of A (or column of B) and this k."""
        row, column = (mn, k) if self.k_major else (k, mn)
        return row * self.layout.pitch + self.layout.column_offset(column)
