"""Patches that make numba-cuda treat bfloat16 and the 8-bit floats as it does other numbers."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from numba.cuda import types
from numba.cuda.extending import overload

from ..._model.compile_context import current_compile
from ..replacing import replaced
from ..types import Float8
from . import structs


@contextlib.contextmanager
def supported(lower_cast: Callable[..., Any]) -> Iterator[None]:
    """Within this, `lower_cast` is offered every cast from or to these floats. It returns None to decline."""
    # These are slow to import, and need `import_array_support`, which precedes a compile.
    from numba.cuda import cudaimpl
    from numba.cuda.target import CUDATargetContext, CUDATypingContext

    numba_cast, numba_array = CUDATargetContext.cast, cudaimpl._generic_array
    numba_unify = CUDATypingContext.unify_pairs

    def cast(context: Any, builder: Any, value: Any, source: types.Type, destination: types.Type) -> Any:
        is_ours = source != destination and (_is_narrow(source) or _is_narrow(destination))
        result = lower_cast(context, builder, value, source, destination) if is_ours else None
        return numba_cast(context, builder, value, source, destination) if result is None else result

    def array(context: Any, builder: Any, shape: Any, dtype: types.Type, *args: Any, **kwargs: Any) -> Any:
        """`cuda.shared.array` and `cuda.local.array` refuse these types, whose arrays look like those of integers."""
        stored = types.Integer.from_bitwidth(dtype.bitwidth) if _is_narrow(dtype) else dtype
        return numba_array(context, builder, shape, stored, *args, **kwargs)

    def unify(context: Any, first: types.Type, second: types.Type) -> types.Type | None:
        """A variable that also holds other numbers widens as a float32 would. numba-cuda recurses without end."""
        if first != second and isinstance(first, types.Number) and isinstance(second, types.Number):
            first, second = (types.float32 if _is_narrow(kind) else kind for kind in (first, second))
        return structs.unified(context, first, second) or numba_unify(context, first, second)

    with (
        replaced(CUDATargetContext, "cast", cast),
        replaced(CUDATypingContext, "unify_pairs", unify),
        replaced(cudaimpl, "_generic_array", array),
    ):
        yield


@overload(float)
def _float(value):  # type: ignore[no-untyped-def]
    if _is_narrow(value):
        return lambda value: types.float64(value)


def _is_narrow(kind: types.Type) -> bool:
    return (kind == types.bfloat16 or isinstance(kind, Float8)) and current_compile.get() is not None
