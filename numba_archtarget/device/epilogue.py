"""What a GEMM does with a finished accumulator: it scales it, applies the user's function, and stores it.

These work on the accumulators of `wgmma` and `mma.sync` and on fragments from tensor memory alike.
"""

from typing import Any

import numpy as np
from numba.cuda import cgutils, types
from numba.cuda.extending import lower_builtin

from .._numba.compiler import loop_hints
from .._numba.types import TensorMapType
from ..errors import CompileError
from ._core import scalars
from ._core.code import Code, Operand, Slots, Value
from ._core.definition import Constant, DeviceType, Steps, appended, instruction, method
from ._core.ptx import emit
from ._core.subscripts import Pick
from .fragments._arrays import read_array
from .fragments._conversion import converted
from .fragments._exchange import in_layout, part
from .fragments._math import applied, assign, indices, operated
from .fragments._types import Accumulator, Distributed, Fragment
from .tiles import Tile
from .tma._boxes import check_origin, check_staging, store_staged

__all__ = ["output", "prepare"]

_DUE = 3, 7  # the steps of the next tile after which the two halves of a deferred one are stored
_MULTIPLY = scalars.FUNCTIONS[np.multiply]
_NOT_NEGATIVE = 0x7FFFFFFF
_FACTORS = {types.float32: "factor", types.float64: "wide_factor"}  # the compiler drops the one that is not used


class Epilogue(DeviceType):
    """Scales and a function to apply to accumulators, as `epilogue.prepare` returns them."""

    def __init__(self, transposed: bool, **members: types.Type) -> None:
        self.transposed = transposed
        super().__init__(f"Epilogue({members}, {transposed})", **members)


@instruction()
def prepare(
    function: Operand = None,
    args: Operand = None,
    scale: Operand = None,
    row_scale: Operand = None,
    column_scale: Operand = None,
    shape: Operand = None,
    transposed: Constant[bool] = False,
) -> Steps:
    """Returns an epilogue that computes `function(x * scales, row, column, *args)` of each element `x`.

    Whatever is None costs nothing. `scale` is a number. `row_scale` and `column_scale` are arrays with a factor for
    each row or column, or 0-D arrays, which are read now. With the `shape` of the matrix, the indices of elements past
    its edges are clamped, so that `function` may index arrays with them. `transposed` swaps the two indices.
    """
    arrays = {"row_scale": row_scale, "column_scale": column_scale}
    for name, array in arrays.items():
        if array and array.expect(types.Array, f"`{name}`").type.ndim > 1:
            raise CompileError(f"epilogue.prepare takes an array of 0 or 1 axes as `{name}`, not {array.type}.")
    if shape and [isinstance(item.type, types.Integer) for item in shape.items] != [True, True]:
        raise CompileError(f"epilogue.prepare takes two integers as `shape`, not {shape.type}.")
    singles = [array for array in arrays.values() if array and not array.type.ndim]
    given = {
        "function": function,
        "args": args,
        "shape": shape,
        **{k: x for k, x in arrays.items() if x not in singles},
    }
    members = {name: value for name, value in given.items() if value}
    has_factor = bool(singles or (scale and scale.expect(types.Number, "`scale`")))
    kind = Epilogue(
        transposed,
        **{name: value.type for name, value in members.items()},
        **{name: dtype for dtype, name in _FACTORS.items() if has_factor},
    )
    code = yield kind
    factors = {name: code.value(scale or 1, dtype) for dtype, name in _FACTORS.items()}
    for array in singles:
        data = code.context.make_array(array.type)(code.context, code.builder, array.ir).data
        single = Slots(Value(code, types.CPointer(array.type.dtype), data))[0]
        factors = {name: scalars.multiply(factor, single.to(factor.type)) for name, factor in factors.items()}
    return code.make(kind, **members, **factors)


@method(Epilogue)
def _apply(epilogue: Value, matrix: Value, origin: Value) -> Steps:
    """Returns what the epilogue makes of a matrix whose first row and column are `origin`.

    An accumulator of float32 or float64 is changed in place.
    """
    code, source, members = epilogue.code, matrix.expect(Distributed, "the matrix").type, epilogue.type.members
    if source.ndim != 2 or [isinstance(item.type, types.Integer) for item in origin.items] != [True, True]:
        raise CompileError(
            f"Epilogue.apply takes a matrix and two integers as its origin, not {source} and {origin.type}."
        )
    lines = [source.like((source.shape[0], 1), types.int32), source.like((1, source.shape[1]), types.int32)]
    is_changed = members.keys() & {"factor", "row_scale", "column_scale", "function"}
    kind = (
        source.like(dtype=types.float64 if source.dtype == types.float64 else types.float32) if is_changed else source
    )

    def function_of(x: Value, *places: Value) -> Steps:
        function, args = epilogue.member("function"), epilogue.member("args") if "args" in members else None
        return applied(function, [x, *places[:: -1 if epilogue.type.transposed else 1], *(args.items if args else ())])

    if "function" in members:
        next(function_of(*(Value(code, each) for each in (kind, *lines))))
    is_in_place = not is_changed or (isinstance(source, Accumulator) and source.dtype == kind.dtype)
    code = yield source if is_in_place else kind
    # An origin is never negative. Saying so spares the function Numba's handling of negative indices.
    starts, result = [item.to(types.int32) & _NOT_NEGATIVE for item in origin.items], matrix
    if is_changed:
        result = converted(result, kind.dtype)
    if "factor" in members:
        result = appended(operated(_MULTIPLY, result, epilogue.member(_FACTORS[kind.dtype])), code)
    for name, line, start in zip(("row_scale", "column_scale"), lines, starts, strict=True):
        if name in members:
            factors = read_array(epilogue.member(name), line.like(dtype=members[name].dtype), start, code.constant(0))
            result = appended(operated(_MULTIPLY, result, factors), code)
    if "function" in members:
        places = [appended(indices(line, axis, starts[axis]), code) for axis, line in enumerate(lines)]
        for axis, extent in enumerate(epilogue.member("shape").items if "shape" in members else ()):
            last = (extent - 1).to(types.int32) & _NOT_NEGATIVE
            places[axis] = appended(operated(scalars.FUNCTIONS[np.minimum], places[axis], last), code)
        result = appended(function_of(result, *places), code)
    if is_changed and is_in_place:
        assign(matrix, result)  # its old elements would otherwise stay alive, as operands of the next tile's first MMA
    return matrix if is_in_place else converted(result, kind.dtype)


class Output(DeviceType):
    """Where a warpgroup's finished tiles go, as `epilogue.output` returns it."""

    def __init__(self, tensor_map: TensorMapType, held: Fragment, via: Tile, deferred: bool) -> None:
        self.held, self.deferred, self.is_changed_in_place = held, deferred, deferred
        self.origin = types.UniTuple(types.int32, tensor_map.ndim)
        box = tensor_map.box[-1]
        half = held.shape[1] // box // 2 * box
        self.parts = [Pick(0, half), Pick(half, held.shape[1] - half)] if half else [Pick(0, held.shape[1])]
        waiting = {"held": held, "map": tensor_map, "origin": self.origin, "parts": types.uint32}
        super().__init__(
            f"Output({tensor_map}, {held}, {via}, {deferred})",
            tensor_map=tensor_map,
            via=via,
            **{name: types.CPointer(kind) for name, kind in waiting.items() if deferred},
        )


@instruction(needs="cp.async.bulk.tensor")
def output(tensor_map: Operand, like: Operand, via: Operand, deferred: Constant[bool] = False) -> Steps:
    """Returns an output that stores matrices such as `like` through a tensor map, with `via` as in `tma.store`.

    If it is `deferred`, a finished tile waits in registers, converted to the map's type, and is stored in two halves
    behind the MMAs of the next tile. Then the tensor cores are idle only for the conversion.
    """
    check_staging(like.expect(Distributed, "`like`"), tensor_map.expect(TensorMapType, "the map"), via)
    kind = Output(tensor_map.type, like.type.like(dtype=tensor_map.type.dtype), via.type, deferred)
    code = yield kind
    waiting = {
        name: code.variable(each.dtype).pointer
        for name, each in kind.members.items()
        if isinstance(each, types.CPointer)
    }
    if deferred:
        Slots(waiting["parts"])[0] = 0
    return code.make(kind, tensor_map=tensor_map, via=via, **waiting)


def _state(output: Value, name: str) -> Slots:
    return Slots(output.member(name))


@method(Output)
def _put(output: Value, origin: Value, matrix: Value, tensor_map: Operand = None) -> Steps:
    """Stores a matrix at `origin`, now or deferred. The whole warpgroup calls it.

    `tensor_map` replaces the output's own for this matrix. A deferred output first stores what `steps` has left of
    the matrix before.
    """
    kind, map_type = output.type, output.type.members["tensor_map"]
    if matrix.expect(Distributed, "the matrix").type.shape != kind.held.shape or (
        tensor_map and tensor_map.type != map_type
    ):
        raise CompileError(f"This output stores matrices of the shape {kind.held.shape} through a {map_type}.")
    check_origin(Value(output.code, map_type), origin)
    code = yield None
    tensor_map, matrix = tensor_map or output.member("tensor_map"), in_layout(matrix, kind.held.layout)
    if not kind.deferred:
        return store_staged(tensor_map, origin, matrix, output.member("via"), None, None)
    _store_parts(output, lambda number: True)
    given = {
        "held": converted(matrix, kind.held.dtype),
        "map": tensor_map,
        "origin": code.pack(origin.items, kind.origin),
    }
    for name, value in {**given, "parts": len(kind.parts)}.items():
        _state(output, name)[0] = value
    return None


def _store_parts(output: Value, is_due: Any) -> None:
    code, kind, left = output.code, output.type, _state(output, "parts")
    for number, columns in enumerate(kind.parts):
        with code.when(left[0].eq(len(kind.parts) - number) & is_due(number)):
            *outer, column = _state(output, "origin")[0].items
            rows = Pick(0, kind.held.shape[0])
            half = part(_state(output, "held")[0], kind.held.like((rows.length, columns.length)), [rows, columns])
            origin = code.pack([*outer, column + columns.start])
            store_staged(_state(output, "map")[0], origin, half, output.member("via"), None, None)
            left[0] = len(kind.parts) - number - 1


class _Steps(DeviceType, types.IteratorType):
    yield_type = types.int32

    def __init__(self, output: Output) -> None:
        super().__init__(f"steps({output})", output=output, count=types.int32, done=types.CPointer(types.int32))


@method(Output)
def _steps(output: Value, count: Value) -> Steps:
    """Loops as `dynamic_range(count)` does. Use it for the steps along K, between which a deferred tile is stored.

    When the loop ends, nothing is left of that tile.
    """
    count.expect(types.Integer, "the count")
    code = yield _Steps(output.type)
    done = code.variable(types.int32)
    done[0] = 0
    return code.make(_Steps(output.type), output=output, count=count, done=done.pointer)


lower_builtin("getiter", _Steps)(lambda context, builder, signature, args: args[0])


@lower_builtin("iternext", _Steps)
def _next_step(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    steps = Value(Code("Output.steps", context, builder), signature.args[0], args[0])
    loop_hints.keep_rolled(builder)
    output, done = steps.member("output"), _state(steps, "done")
    step, done[0] = done[0], done[0] + 1
    more = step < steps.member("count")
    if output.type.deferred:
        _store_parts(output, lambda number: (step >= _DUE[number]) | ~more)
        # This changes nothing, but shows the compiler that the tile's registers are free for the next epilogue.
        with steps.code.when(~more):
            emit(steps.code, "", memory=False, convergent=False)  # as a select, LLVM would not see through it
            _state(output, "parts")[0] = 0
    return cgutils.make_anonymous_struct(builder, [step.ir, more.ir])


@method(Output)
def _finish(output: Value) -> Steps:
    """Stores what is left, and waits until the block may end. The whole warpgroup calls it, after its last `put`."""
    code = yield None
    if output.type.deferred:
        _store_parts(output, lambda number: True)
    emit(code, "cp.async.bulk.wait_group.read 0;")
    return None
