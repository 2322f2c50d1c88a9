"""Tensor memory: where matrices lie in its 128 lanes of 512 32-bit columns, and how a block gets some of it.

An address is the lane in its upper half and the column in its lower half.
"""

import itertools
import operator
from dataclasses import dataclass, replace
from typing import Any

from numba.cuda import types

from ..._frontend import kernel_state
from ..._numba.types import element_of, float8_e4m3
from ...errors import CompileError
from .. import cluster, warpgroup
from .._core.checks import check
from .._core.code import Code, Operand, Value
from .._core.definition import Constant, DeviceType, Steps, attribute, expose, instruction, method, operation
from .._core.ptx import emit
from ..microscaling import checked_scale_format

LANES, COLUMNS = 128, 512
STEP_BYTES = 32  # of a row of A or B, in one instruction
STEP_COLUMNS = 8
SCALE_GROUP = 4  # scale factors in one word; those of 128 rows also take this many columns
BEFORE_SYNC, AFTER_SYNC = "tcgen05.fence::before_thread_sync;", "tcgen05.fence::after_thread_sync;"
_LEAST_COLUMNS = 32
_OPERAND_TYPES = ("float32", "float16", "bfloat16", "float8_e4m3", "float8_e5m2", "int8", "uint8")


@dataclass(frozen=True)
class Placement:
    """A matrix in the tensor memory of one block.

    Of 128 rows, each has a lane. Of 64, each 16 start a quarter of the lanes. An accumulator gives each element a
    column, and an operand packs them. Of scale factors, row r is in lane r % 32 of every quarter and in column r // 32.
    """

    role: str
    shape: tuple[int, int]
    dtype: types.Type
    scale_format: str | None = None
    pair: bool = False

    @property
    def is_folded(self) -> bool:
        """A pair with 64 rows in each block keeps the right half of the columns in the lanes from 64 on."""
        return self.pair and self.role == "accumulator" and self.shape[0] < LANES

    @property
    def per_word(self) -> int:
        return 1 if self.role == "accumulator" else 32 // self.dtype.bitwidth

    @property
    def word_columns(self) -> int:
        """The columns that one word of every row takes."""
        return -(-self.shape[0] // LANES) * SCALE_GROUP if self.role == "scales" else 1

    @property
    def step(self) -> int:
        """The elements of a row that an instruction starts at a multiple of."""
        return SCALE_GROUP if self.role == "scales" else STEP_COLUMNS * self.per_word

    @property
    def columns(self) -> int:
        return self.shape[1] // self.per_word * self.word_columns // (2 if self.is_folded else 1)

    @property
    def stride(self) -> int:
        return -(-self.columns // STEP_COLUMNS) * STEP_COLUMNS

    @property
    def group(self) -> str:
        return f"cta_group::{1 + self.pair}"

    def __str__(self) -> str:
        return f"{self.shape} {self.role} of {self.scale_format or element_of(self.dtype)}{' in a pair' * self.pair}"


class Description(DeviceType):
    """One matrix, or a row of `count`, with no memory."""

    def __init__(self, placement: Placement, count: int | None) -> None:
        self.placement, self.count = placement, count
        super().__init__(f"Description({placement}, count={count})")


class TensorMatrix(DeviceType):
    """A matrix in tensor memory, or a view of one."""

    def __init__(self, placement: Placement) -> None:
        self.placement, self.shape, self.dtype = placement, placement.shape, placement.dtype
        super().__init__(f"TensorMatrix({placement})", address=types.uint32)


class TensorMatrices(DeviceType):
    """An array of matrices in tensor memory, such as one for each stage of a pipeline."""

    def __init__(self, placement: Placement, count: int) -> None:
        self.placement, self.count = placement, count
        super().__init__(f"TensorMatrices({count} of {placement})", address=types.uint32)


class TensorMemory(DeviceType):
    """An allocation of tensor memory, as `tcgen05.allocate` returns it, with its matrices side by side."""

    def __init__(self, descriptions: list[Description], pair: bool) -> None:
        placed = [(_placed(each.placement, pair), each.count) for each in descriptions]
        self.parts = [TensorMatrices(matrix, count) if count else TensorMatrix(matrix) for matrix, count in placed]
        *self.offsets, self.used = itertools.accumulate((each.stride * (n or 1) for each, n in placed), initial=0)
        self.columns = max(_LEAST_COLUMNS, 1 << (self.used - 1).bit_length())
        self.placement = placed[0][0]
        super().__init__(f"TensorMemory({', '.join(map(str, self.parts))})", address=types.uint32)


expose(TensorMatrix, shape="The number of rows and of columns.", dtype="The element type.")
expose(TensorMemory, columns="The number of columns of tensor memory that the allocation takes.")


def _placed(placement: Placement, pair: bool) -> Placement:
    placement = replace(placement, pair=pair)
    if pair and placement.role == "operand" and placement.shape[0] < LANES:
        raise CompileError(f"A pair of blocks reads A from tensor memory only with {LANES} rows in each: {placement}.")
    if placement.is_folded and placement.shape[1] % 16:
        raise CompileError(f"A {placement} needs a multiple of 16 columns.")
    return placement


def placement_of(matrix: Value, what: str = "the matrix", *roles: str) -> Placement:
    name = matrix.code.name
    if not isinstance(matrix.type, TensorMatrix):
        hint = " Index it." if isinstance(matrix.type, TensorMatrices) else " Take one of an allocation's .matrices."
        raise CompileError(f"{name} takes a matrix in tensor memory as {what}, not {matrix.type}.{hint}")
    if roles and matrix.type.placement.role not in roles:
        wanted = " or ".join(f"tcgen05.{role}" for role in roles)
        raise CompileError(f"{name} takes a {wanted} as {what}, not a {matrix.type.placement}.")
    return matrix.type.placement


def _described(placement: Placement, count: Any) -> Steps:
    name, (rows, columns) = f"tcgen05.{placement.role}", placement.shape
    if placement.role != "scales" and rows not in (64, LANES):
        raise CompileError(f"{name} has 64 or {LANES} rows in each block, not {rows}.")
    if columns < 1 or columns % placement.step:
        raise CompileError(f"{name} has a positive multiple of {placement.step} columns here, not {columns}.")
    if count is not None and (type(count) is not int or count < 1):
        raise CompileError(f"{name} takes a positive integer as `count`, not {count!r}.")
    kind = Description(placement, count)
    code = yield kind
    return code.make(kind)


@instruction()
def accumulator(
    rows: Constant[int], columns: Constant[int], dtype: Constant = types.float32, count: Constant = None
) -> Steps:
    """Describes this block's rows of an accumulator, or of `count` accumulators, for `allocate`.

    Simulated, not run on hardware.
    """
    if dtype not in (types.float32, types.float16, types.int32):
        raise CompileError(f"An accumulator holds float32, float16 or int32, not {dtype}.")
    return _described(Placement("accumulator", (rows, columns), dtype), count)


@instruction()
def operand(rows: Constant[int], columns: Constant[int], dtype: Constant, count: Constant = None) -> Steps:
    """Describes an (M, K) matrix that `mma` takes as `a`, or `count` of them, for `allocate`.

    Simulated, not run on hardware.
    """
    if not isinstance(dtype, types.Number) or element_of(dtype).name not in _OPERAND_TYPES:
        raise CompileError(f"tcgen05.operand holds one of {', '.join(_OPERAND_TYPES)}, not {dtype}.")
    return _described(Placement("operand", (rows, columns), dtype), count)


@instruction()
def scales(
    rows: Constant[int], columns: Constant[int], format: Constant[str] = "ue8m0", count: Constant = None
) -> Steps:
    """Describes `columns` scale factors for each row of A or column of B, for `allocate`.

    Simulated, not run on hardware.
    """
    dtype = float8_e4m3 if checked_scale_format("tcgen05.scales", format) == "ue4m3" else types.uint8
    if rows % 8 or not 8 <= rows <= 256:
        raise CompileError(f"tcgen05.scales has a multiple of 8 rows up to 256, as M or N has, not {rows}.")
    return _described(Placement("scales", (rows, columns), dtype, format), count)


def _synchronize(code: Code, pair: bool) -> None:
    barrier = "barrier.cluster.arrive.release; barrier.cluster.wait.acquire;" if pair else "bar.sync 0;"
    emit(code, f"{BEFORE_SYNC} {barrier} {AFTER_SYNC}")


def _is_first_warp(code: Code) -> Value:
    return warpgroup.uniform(code, code.thread_rank() // warpgroup.WARP).eq(0)


@instruction(needs="tcgen05")
def allocate(*matrices: Operand, pair: Constant[bool] = False, last: Constant[bool] = True) -> Steps:
    """Allocates tensor memory for the described matrices, which the result holds as `.matrices`.

    Their contents are undefined. Simulated, not run on hardware.

    Every thread of the block calls it, and it synchronises them. With `pair` that is the cluster, whose blocks 2i and
    2i + 1 then multiply together. Only after `last=False` may the block allocate again, and then no more columns.
    """
    if not matrices or not all(isinstance(each.type, Description) for each in matrices):
        given = ", ".join(str(types.unliteral(each.type)) for each in matrices) or "nothing"
        raise CompileError(f"tcgen05.allocate takes tcgen05.accumulator, .operand and .scales, not {given}.")
    kind = TensorMemory([each.type for each in matrices], pair)
    if kind.used > COLUMNS:
        raise CompileError(f"{kind} takes {kind.used} columns, but tensor memory has {COLUMNS}. Use fewer stages.")
    code = yield kind
    slot = Value(code, types.uint32, kernel_state.reserve_shared(code.builder, 4, 16))
    if pair:
        blocks = cluster.special(code, "cluster_nctaid.x")
        check(code, (blocks & 1).eq(0), "pairs need clusters of an even number of blocks along x, not {}", blocks)
        emit(code, "barrier.cluster.arrive.relaxed; barrier.cluster.wait;")  # the other block must have started
    with code.when(_is_first_warp(code)):
        emit(code, f"tcgen05.alloc.{kind.placement.group}.sync.aligned.shared::cta.b32 [%0], {kind.columns};", slot)
        if last:
            emit(code, f"tcgen05.relinquish_alloc_permit.{kind.placement.group}.sync.aligned;")
    _synchronize(code, pair)
    return code.make(kind, address=code.shared(slot, types.uint32)[0])


@instruction(needs="tcgen05")
def free(memory: Operand) -> Steps:
    """Gives an allocation back, as a block must before it ends. Simulated, not run on hardware.

    Every thread calls it, after the last MMA was waited for, and it synchronises them as `allocate` does.
    """
    if not isinstance(memory.type, TensorMemory):
        raise CompileError(f"tcgen05.free takes what tcgen05.allocate returned, not {memory.type}.")
    code = yield None
    kind = memory.type
    _synchronize(code, kind.placement.pair)
    with code.when(_is_first_warp(code)):
        text = f"tcgen05.dealloc.{kind.placement.group}.sync.aligned.b32 %0, {kind.columns};"
        emit(code, text, memory.member("address"))
    return None


@attribute(TensorMemory)
def _matrices(memory: Value) -> Steps:
    """The matrices, as a tuple in the order that `allocate` was given their descriptions."""
    kind = types.BaseTuple.from_types(memory.type.parts)
    code = yield kind
    placed = zip(memory.type.parts, memory.type.offsets, strict=True)
    return code.pack([code.make(part, address=memory.member("address") + offset) for part, offset in placed], kind)


@operation(operator.getitem, TensorMatrices)
def _getitem(matrices: Value, index: Value) -> Steps:
    """Returns the matrix at an index."""
    index.expect(types.Integer, "the index")
    kind, count = TensorMatrix(matrices.type.placement), matrices.type.count
    code = yield kind
    if index.constant is not None and not 0 <= index.constant < count:
        raise CompileError(f"The index {index.constant} is out of range for {count} matrices.")
    position = index.to(types.uint32)
    check(code, position < count, f"the index {{}} is out of range for {count} matrices", index)
    return code.make(kind, address=matrices.member("address") + position * kind.placement.stride)


@attribute(TensorMatrix)
def _address(matrix: Value) -> Steps:
    """The uint32 address in tensor memory."""
    yield types.uint32
    return matrix.member("address")


def require_unfolded(name: str, placement: Placement) -> None:
    if placement.is_folded:
        raise CompileError(
            f"{name} cannot take a {placement}, whose right half lies below its left half.\n"
            f"Take it as that: .reinterpret(tcgen05.accumulator({LANES}, {placement.columns}))."
        )


@method(TensorMatrix)
def _columns(matrix: Value, start: Operand, count: Constant[int]) -> Steps:
    """Returns a view of `count` columns."""
    whole, (rows, extent) = matrix.type.placement, matrix.type.shape
    start.expect(types.Integer, "the start")
    require_unfolded(matrix.code.name, whole)
    rule = f"the columns of a {whole} are taken in multiples of {whole.step} within its shape, not {count} from"
    if count % whole.step or not 0 < count <= extent:
        raise CompileError(f"{matrix.code.name}: {rule} anywhere.")
    kind = TensorMatrix(replace(whole, shape=(rows, count)))
    code = yield kind
    if start.constant is not None and (start.constant % whole.step or not 0 <= start.constant <= extent - count):
        raise CompileError(f"{code.name}: {rule} {start.constant}.")
    first = start.to(types.uint32)
    check(code, (first % whole.step).eq(0) & (first <= extent - count), rule + " {}", start)
    return code.make(kind, address=matrix.member("address") + first // whole.per_word * whole.word_columns)


@method(TensorMatrix)
def _reinterpret(matrix: Value, description: Value) -> Steps:
    """Returns the same columns as another matrix, which is described as for `allocate`."""
    held = matrix.type.placement
    if not isinstance(description.type, Description) or description.type.count:
        raise CompileError(f"{matrix.code.name} takes the description of one matrix, not {description.type}.")
    wanted = _placed(description.type.placement, held.pair)
    if wanted.columns > held.columns:
        raise CompileError(f"A {wanted} takes {wanted.columns} columns, but this {held} has {held.columns}.")
    code = yield TensorMatrix(wanted)
    return code.make(TensorMatrix(wanted), address=matrix.member("address"))
