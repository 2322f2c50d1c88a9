"""One view of an array from any library: where it is, its layout, and whose stream it follows."""

import functools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from numba.cuda import types

from ..._model import dtypes
from ..._model.dtypes import Element
from ..._model.parameters import Parameter
from ..._numba.types import numba_type
from ..guards import Guards, NoFastPath
from .adapter import Adapter, ArraySource, CurrentStream, adapter_of, adapter_of_class, element_of, guard_axes
from .handles import stream_handle
from .layout import layout_of


@dataclass(slots=True, eq=False)
class ArrayView:
    """The memory of an array of any library. Kernels and `TensorMap` take a view in the array's place.

    Make one with `ArrayView.of`. A view copies nothing, and keeps its array alive.

    Attributes:
        address: The address of the first element.
        shape: The length of each axis.
        strides: The step along each axis, in bytes.
        element: The element type. `dtype` is its name.
        owner: The object that keeps the memory alive, usually the array.
        current_stream: A function that returns the handle of the stream on which the array's library now works, or
            None if the array follows no stream.
        device: The index of the GPU that holds the memory, or None if the array does not say.
        readonly: Whether the array forbids writing.
        on_host: Whether the memory is host memory that a kernel cannot read.
    """

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    element: Element = field(repr=False)
    owner: Any = field(default=None, repr=False)
    current_stream: CurrentStream | None = field(default=None, repr=False)
    device: int | None = None
    readonly: bool = False
    on_host: bool = False
    # Of the owner and a launch's stream. It makes that stream wait for the array, where a protocol asks for that.
    _producer: Callable[[Any, int], None] | None = field(default=None, repr=False)
    follows_a_stream: ClassVar[bool] = True

    @staticmethod
    def of(array: Any, stream: Any = None) -> "ArrayView":
        """View an array of PyTorch, CuPy, Numba or NumPy, or any that has DLPack or the CUDA Array Interface.

        An array that is known only by one of these protocols makes `stream` wait on the GPU until it is ready, and does
        the same for the stream of each launch that takes the view.

        A view is returned as it is, and an object that is no array raises `TypeError`.
        """
        if type(array) is ArrayView:  # planning passes views on many times
            return array
        return (adapter_of(array) or _refuse(array)).checked_view(array, stream)

    @staticmethod
    def peek(array: Any, stream: Any = None) -> tuple[Any, int, Hashable]:
        """Return `(array, address, key)`, for host code that caches a plan and has no time for a view at each call.

        Arrays with equal keys have the same shape, strides, element type and device. Go on with the returned array,
        which is the one given or its view. The arguments and errors are those of `ArrayView.of`.
        """
        return (adapter_of_class(type(array)) or adapter_of(array) or _refuse(array)).peek(array, stream)

    @staticmethod
    def empty_like(like: Any, shape: Sequence[int], dtype: Any, stream: Any = None) -> Any:
        """Allocate an uninitialized C-contiguous array on the GPU, in the library of the array or view `like`.

        The result is a PyTorch tensor or a CuPy array if `like` is or views one, and otherwise a Numba device array.
        PyTorch and CuPy reuse memory in stream order, so pass the `stream` on which the array will be written, unless
        that is the library's current stream. Outside PyTorch, bfloat16 and float8 need the ml_dtypes package.
        """
        owner = like.owner if isinstance(like, ArrayView) else like
        adapter = adapter_of(owner) or Adapter()
        return adapter.empty(owner, tuple(shape), element_of(dtype), stream_handle(stream))

    @property
    def dtype(self) -> str:
        """The name of the element type, such as `"bfloat16"`."""
        return self.element.name

    @property
    def itemsize(self) -> int:
        """The size of one element in bytes."""
        return self.element.itemsize

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    def transpose(self, *axes: int) -> "ArrayView":
        """Return a view of the same memory with its axes in this order, or reversed if no order is given."""
        order = axes or range(self.ndim)[::-1]
        if sorted(order) != list(range(self.ndim)):
            raise ValueError(f"{axes} is not an order of the axes 0 to {self.ndim - 1}.")
        return self.with_layout([self.shape[axis] for axis in order], [self.strides[axis] for axis in order])

    def with_layout(self, shape: Sequence[int], strides: Sequence[int]) -> "ArrayView":
        """Return a view of the same address with another shape, and other strides in bytes.

        Nothing checks that the new view stays inside the array.
        """
        if len(shape) != len(strides):
            raise ValueError(f"The shape {tuple(shape)} needs {len(shape)} strides, not {len(strides)}.")
        # Planning makes many of these, and `replace` takes several times as long.
        rest = self.element, self.owner, self.current_stream, self.device, self.readonly, self.on_host, self._producer
        return ArrayView(self.address, tuple(shape), tuple(strides), *rest)

    def view(self, dtype: Any) -> "ArrayView":
        """Return a view of the same memory as elements of another type of the same size."""
        element = dtypes.of(dtype)
        if element.itemsize != self.itemsize:
            raise ValueError(f"{element} takes {element.itemsize} B, but {self.dtype} takes {self.itemsize} B.")
        return replace(self, element=element)

    @property
    def parameter(self) -> Parameter:
        """The parameter of a kernel that is compiled for this view, as `CompiledKernel.parameters` lists it."""
        layout = layout_of(self.shape, self.strides, self.itemsize)
        return Parameter("array", self.dtype, self.ndim, layout, self.readonly)

    def _hand_over(self, stream: int) -> None:
        if self._producer and self.owner is not None:
            self._producer(self.owner, stream)

    @property
    def _numba_type_(self) -> types.Array:
        form = self.ndim, layout_of(self.shape, self.strides, self.itemsize), self.readonly
        if self.dtype in dtypes.ELEMENTS:
            return _listed_array_type(self.element, *form)
        return _array_type(self.owner.dtype, *form)


def _array_type(dtype: Any, ndim: int, layout: str, readonly: bool) -> types.Array:
    return types.Array(numba_type(dtype), ndim, layout, readonly=readonly)


# Not for records, since NumPy's `==` does not tell aligned ones apart.
_listed_array_type = functools.cache(_array_type)


def _refuse(value: Any) -> Adapter:
    raise TypeError(f"A {type(value).__name__} has neither DLPack nor the CUDA Array Interface.")


class ViewAdapter(Adapter):
    """A view is an array too."""

    def recognizes_class(self, kind: type) -> bool:
        return issubclass(kind, ArrayView)

    def is_typed_by_numba(self, array: Any) -> bool:
        return True

    def view(self, array: ArrayView, stream: Any) -> ArrayView:
        return array

    checked_view = view  # its array has passed the rules already

    def guard(self, guards: Guards, variable: str, array: Any, view: ArrayView) -> ArraySource:
        if view.dtype.startswith("record"):  # only the owner knows whether its records are aligned
            raise NoFastPath
        guards.miss_if(
            f"{variable}.element.name != {view.dtype!r}",
            f"{'not ' * bool(view.readonly)}{variable}.readonly",
            f"{variable}.on_host",
            f"{variable}.device != {view.device}",
            f"{variable}.current_stream is not {guards.name(view.current_stream)}",
        )
        return ArraySource(f"{variable}.address", *guard_axes(guards, variable, view, f"{variable}.strides"))
