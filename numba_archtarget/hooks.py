"""Routing plain `numba.cuda` programs through this package, and back."""

import threading
from contextlib import ExitStack

from . import _upstream

__all__ = ["install", "uninstall"]

_lock = threading.Lock()
_undo: ExitStack | None = None


def install() -> None:
    """Send `cuda.jit` and `cuda.compile*` through this package. Kernels decorated earlier stay as they are.

    Calling it again does nothing. Neither does calling it under the simulator, which compiles nothing.
    """
    global _undo
    with _lock:
        if _undo or _upstream.SIMULATOR:
            return
        _upstream.verify()
        # These subclass what `verify` has just checked.
        from . import decorator, dispatcher, finishing, stock_compile
        from ._upstream import patching, settings

        settings.import_array_support()
        with ExitStack() as undo:
            patching.route(
                undo, decorator.jit, dispatcher.Dispatcher, stock_compile.REPLACEMENTS, finishing.load_memory_system
            )
            _undo = undo.pop_all()


def uninstall() -> None:
    """Undo `install`. Kernels decorated in between keep working."""
    global _undo
    with _lock:
        if _undo:
            _undo.close()
            _undo = None
