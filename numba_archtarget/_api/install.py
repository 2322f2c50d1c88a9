"""Sending plain `numba.cuda` programs through this package, and back."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from .. import _numba

__all__ = ["install", "uninstall"]

_lock = threading.Lock()
_undo: ExitStack | None = None
_holders: set[object] = set()  # `install` itself, and each simulation


def install() -> None:
    """Make `cuda.jit` and the `cuda.compile` functions compile through this package.

    Kernels that were decorated earlier stay as they are. A second call does nothing, and neither does a call under
    CUDASIM (`NUMBA_ENABLE_CUDASIM`), which compiles nothing.
    """
    _hold(install)


def uninstall() -> None:
    """Undo `install`. Kernels that were decorated while it was in effect keep working."""
    _release(install)


@contextmanager
def installed() -> Iterator[None]:
    """Keep `install` in effect for a block, whatever calls of it and of `uninstall` are made meanwhile."""
    _hold(holder := object())
    try:
        yield
    finally:
        _release(holder)


def _hold(holder: object) -> None:
    global _undo
    with _lock:
        if _undo or _numba.CUDASIM:
            _holders.add(holder)
            return
        _numba.verify()
        # These subclass what `verify` has just checked.
        from .._build import forward_compat
        from .._numba import settings
        from .._numba.dispatch import patching
        from . import cuda_compile, dispatcher

        settings.import_array_support()
        with ExitStack() as undo:
            patching.route(
                undo, _cuda_jit, dispatcher.Dispatcher, cuda_compile.REPLACEMENTS, forward_compat.load_memory_system
            )
            dispatcher.Dispatcher._is_installed = True
            undo.callback(setattr, dispatcher.Dispatcher, "_is_installed", False)
            _undo = undo.pop_all()
        _holders.add(holder)


def _cuda_jit(func_or_sig: Any = None, device: bool = False, *positional: Any, **options: Any) -> Any:
    """A program that was written for numba-cuda is taken to mean its float64, so it gets no advisory."""
    from .jit import jit

    if not device:
        options.setdefault("default_bits", 64)
    return jit(func_or_sig, device, *positional, **options)


def _release(holder: object) -> None:
    global _undo
    with _lock:
        _holders.discard(holder)
        if _undo and not _holders:
            _undo.close()
            _undo = None
