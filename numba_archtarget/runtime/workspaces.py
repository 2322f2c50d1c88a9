"""Scratch memory for one launch, which nothing else gets while that launch, or a graph that holds it, can run."""

import ctypes
import functools
import operator
import threading
from typing import Any, NamedTuple

from cuda.bindings import driver as cu

from .._model import dtypes
from . import driver, ordering, streams
from .arrays import ArrayView

__all__ = ["workspace"]

_SEMAPHORE_BYTES = 64  # twice a sem_t


class _Block(NamedTuple):
    """Memory that graphs hold in turn. The driver posts the semaphore when one is destroyed and has stopped running."""

    context: int
    nbytes: int
    address: int
    semaphore: ctypes.c_void_p


_blocks: list[_Block] = []
_lock = threading.Lock()


def workspace(nbytes: int, *arrays: Any, stream: Any = None) -> ArrayView:
    """Return uninitialized bytes on the GPU for one launch. Hold the view until the launch is queued.

    The memory comes from the library of the first array, which reuses it in stream order. While the stream is being
    captured, it belongs to the graph instead, whichever library captures, until that graph is destroyed.

    Args:
        nbytes: The size. The address is a multiple of 256.
        *arrays: The launch's arrays, at least one and in its order. They decide its stream if it names none.
        stream: The stream that the launch names, if any.
    """
    if not arrays or operator.index(nbytes) < 0:
        raise ValueError(f"A workspace takes a size of 0 or more, not {nbytes}, and at least one array.")
    views, named = [ArrayView.of(array, stream) for array in arrays], streams.stream_handle(stream)
    handle = streams.sources(view.current_stream for view in views).route(named).stream
    current_stream = views[0].current_stream
    if handle:
        driver.current_context()  # a new thread has none yet
    if ordering.is_capturing(handle):
        # Then a launch with the workspace is captured too, even if it has none of the capturing library's arrays.
        libraries = filter(None, (view.current_stream for view in views))
        current_stream = next((each for each in libraries if each() == handle), current_stream)
        address = _held_by_graph(nbytes, handle) if nbytes else 0
        return ArrayView(address, (nbytes,), (1,), dtypes.of("uint8"), None, current_stream)
    stream = None if current_stream and current_stream() == handle else handle or ordering.LEGACY
    return ArrayView.of(ArrayView.empty_like(views[0], (nbytes,), "uint8", stream))


def _held_by_graph(nbytes: int, stream: int) -> int:
    # A memory node would do this too, but a graph that has one cannot be cloned, nested or instantiated twice.
    context, libc = driver.current_context(), _libc()
    with _lock, ordering.outside_capture():
        fitting = (each for each in _blocks if each.context == context and nbytes <= each.nbytes <= 2 * nbytes)
        block = next((each for each in fitting if not libc.sem_trywait(each.semaphore)), None)
        if block is None:
            address = int(driver.call(cu.cuMemAlloc, nbytes))
            # It is never freed, since the driver may post it while Python shuts down.
            block = _Block(context, nbytes, address, ctypes.c_void_p(libc.malloc(_SEMAPHORE_BYTES)))
            libc.sem_init(block.semaphore, 0, 0)
            _blocks.append(block)
        graph = driver.call(cu.cuStreamGetCaptureInfo, stream)[2]
        # The destructor runs on a thread of the driver's, where neither CUDA nor Python may be called.
        destructor = cu.CUhostFn(ctypes.cast(libc.sem_post, ctypes.c_void_p).value)
        flags = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
        owner = driver.call(cu.cuUserObjectCreate, block.semaphore.value, destructor, 1, flags)
        driver.call(cu.cuGraphRetainUserObject, graph, owner, 1, cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
    return block.address


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None)
    libc.malloc.restype, libc.malloc.argtypes = ctypes.c_void_p, [ctypes.c_size_t]
    return libc
