"""A kernel as a function that `jax.jit` can call."""

import threading
from collections.abc import Callable
from typing import Any

from .._model import dtypes
from ..runtime.arrays import ArrayView
from ..runtime.arrays.layout import c_strides

_running = threading.local()  # XLA may call from several threads, each with a stream of its own


def jax_function(launch: Callable[..., Any], results: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function of JAX arrays that runs a kernel on XLA's stream and buffers, also inside `jax.jit`.

    Under `jax.vmap` it runs once for each element of the batch. For gradients, wrap it in `jax.custom_vjp`.

    Args:
        launch: A function of the inputs and then the results, each an `ArrayView`. The inputs are read-only. It may be
            a configured kernel, such as `square[256, 256]`. Its launches name no stream.
        results: A function of the inputs that gives something with the `shape` and `dtype` of the result, such as an
            input or a `jax.ShapeDtypeStruct`, or a tuple of those.
    """
    import jax
    from jax.experimental.buffer_callback import buffer_callback

    def run(context: Any, outputs: Any, *inputs: Any) -> None:
        _running.stream = context.stream
        launch(*(_view(each, True) for each in inputs), *(_view(each, False) for each in jax.tree.leaves(outputs)))

    def function(*inputs: Any) -> Any:
        arrays = [jax.numpy.asarray(each) for each in inputs]
        return buffer_callback(run, results(*arrays), vmap_method="sequential")(*arrays)

    return function


def _current_stream() -> int:
    return _running.stream


def _view(buffer: Any, readonly: bool) -> ArrayView:
    """XLA's buffers are dense and stored by rows."""
    element, shape = dtypes.of(buffer.dtype), tuple(buffer.shape)
    strides = c_strides(shape, element.itemsize)
    address = buffer.__cuda_array_interface__["data"][0]
    return ArrayView(address, shape, strides, element, None, _current_stream, readonly=readonly)
