"""The kinds of value that the quick key trusts, and one digest for all that such values reach."""

import hashlib
import struct
import sys
import types
from collections.abc import Iterable
from typing import Any, NamedTuple

import cffi
import numpy as np
from numba.cuda.types import Type

from ..._numba.cache_key import objects
from ..._numba.constants.constant_types import DeviceAPI
from ..._numba.types import constant_fields, constant_positions
from . import bytecode, links

_OWN_PACKAGE = __name__.partition(".")[0]
_VERSIONED_PACKAGES = ("numba", "numba_cuda", "llvmlite", "numpy", _OWN_PACKAGE)
_PURE_MODULES = ("builtins", "math", "cmath", "_operator")
_IMPURE_BUILTINS = ("__import__", "dir", "eval", "exec", "globals", "hash", "id", "input", "vars")
_INERT_CLASSES = (Type, np.generic, tuple, Exception)
_MAX_VALUES = 200_000
_ATOMS: dict[type, Any] = {
    **dict.fromkeys([type(None), type(...), bool], lambda value: repr(value).encode()),
    int: lambda value: hex(value).encode(),
    float: lambda value: struct.pack("<d", value),
    complex: lambda value: struct.pack("<dd", value.real, value.imag),
    str: lambda value: value.encode(errors="surrogatepass"),
    bytes: lambda value: value,
}
_NAMED_TUPLE_METHODS = ("_make", "_replace", "_asdict", "_field_defaults")


class UntrustedError(Exception):
    """The quick key cannot be sure what a value does to a kernel."""


class Function(NamedTuple):
    """A Python function, and what is done with it."""

    function: Any
    use: str  # "compiled" by Numba, "run" by Python during the compile, or run only as far as "declining" a call


class Linked(NamedTuple):
    """Inputs of the linker, whose order does not matter."""

    inputs: tuple[Any, ...]


def is_versioned(value: Any) -> bool:
    """Whether the versions in every key stand for the code of a function or class."""
    module = getattr(value, "__module__", None) or ""
    if isinstance(value, types.FunctionType):  # `functools.wraps` copies `__module__` from another function
        module = value.__globals__.get("__name__", "")
    return module.partition(".")[0] in _VERSIONED_PACKAGES and ".tests." not in module


class Fingerprint:
    """A walk over values, which raises `UntrustedError` at the first that is of no kind in `_parts`."""

    def __init__(self, *values: Any, use: str = "compiled") -> None:
        self.codes: list[types.CodeType] = []
        self.links: list[links.Link] = []
        self.classes: set[type] = set()  # of the user's named tuples
        self.callees: list[Any] = []
        self.has_lines = False
        self._numbers: dict[tuple[int, str], tuple[int, Any]] = {}
        hashed = hashlib.sha256()
        # A stack of our own, because a chain of callees can be deeper than Python's.
        pending: list[tuple[Any, str]] = [(values, use)]
        for _ in range(_MAX_VALUES):
            if not pending:
                self.digest = hashed.hexdigest()
                return
            value, use = pending.pop()
            if encode := _ATOMS.get(type(value)):
                data = encode(value)
                hashed.update(b"%s %d %s" % (type(value).__name__.encode(), len(data), data))
            else:
                use = value.use if type(value) is Function else use
                parts = list(self._parts(value, use))
                hashed.update(b"parts %d " % len(parts))
                pending.extend((part, use) for part in reversed(parts))
        raise UntrustedError(f"more than {_MAX_VALUES:,} values")

    def _parts(self, value: Any, use: str) -> Iterable[Any]:
        """Simpler values that say all about `value`. This is the list of what is trusted."""
        kind = type(value)
        if kind in (tuple, list):
            return kind.__name__, *value
        if kind is frozenset:
            return "frozenset", *sorted(value, key=repr)
        if kind is types.CodeType:
            return "code", *bytecode.essence(value)
        if kind is Function:
            return self._again(value.function, use) or self._function(value.function, use)
        if kind is Linked:
            found = sorted(map(links.identify, value.inputs), key=lambda link: link.digest)
            self.links.extend(found)
            return "links", *(link.digest for link in found)
        if isinstance(value, np.dtype) and not value.hasobject:
            return "dtype", repr(value), value.str
        if isinstance(value, np.generic):
            return kind, value.dtype, value.tobytes()
        if kind is np.ndarray:
            layout = value.shape, value.flags.c_contiguous, value.flags.f_contiguous
            return self._again(value, use) or ("array", value.dtype, layout, value.tobytes())
        if isinstance(value, tuple):
            return kind, *value
        if made_of := objects.ingredients(value):
            self.has_lines |= made_of.has_lines
            self.callees += [value] if made_of.function else []
            return *made_of.values, made_of.function and Function(made_of.function, "compiled"), Linked(made_of.links)
        if name := _trusted_name(value, use):
            return "name", name
        if isinstance(value, type) and value.__bases__ == (tuple,) and hasattr(value, "_fields"):
            return self._again(value, use) or self._named_tuple_class(value)
        if kind is types.FunctionType and use != "compiled":
            return (Function(value, use),)
        if isinstance(value, DeviceAPI) and is_versioned(kind) and isinstance(made := value.__reduce__(), tuple):
            return made  # `asm`
        if kind is cffi.FFI:  # all that a kernel can do with one is `from_buffer`
            return ("ffi",)
        raise UntrustedError(f"a value of {kind.__qualname__}")

    def _again(self, value: Any, use: str) -> tuple[object, ...]:
        """A reference, if the walk has met `value` before."""
        if known := self._numbers.get((id(value), use)):
            return "again", known[0]
        self._numbers[id(value), use] = len(self._numbers), value
        return ()

    def _function(self, function: Any, use: str) -> Iterable[Any]:
        if type(function) is not types.FunctionType:
            raise UntrustedError(repr(function))
        self.codes.extend(bytecode.nested(function.__code__))
        defaults = function.__defaults__, sorted((function.__kwdefaults__ or {}).items())
        constants = sorted(constant_positions(function))
        return use, function.__code__, defaults, constants, *bytecode.reads(function, use == "declining")

    def _named_tuple_class(self, cls: Any) -> Iterable[Any]:
        self.classes.add(cls)
        yield cls.__qualname__, cls._fields, cls.__new__.__defaults__, constant_fields(cls)
        for name, member in vars(cls).items():
            member = member.fget if type(member) is property else member
            if type(member) is types.FunctionType:
                if member.__globals__.get("__name__") != "collections":
                    yield name, Function(member, "run")
            elif not name.startswith("__") and name not in (*cls._fields, *_NAMED_TUPLE_METHODS):
                yield name, member


def _trusted_name(value: Any, use: str) -> str | None:
    """The name by which a function or class of Python's or of a versioned package can be imported."""
    module = "numpy" if type(value) is np.ufunc else getattr(value, "__module__", None)
    name = getattr(value, "__name__", None) if callable(value) else None
    if not isinstance(name, str) or getattr(sys.modules.get(module or ""), name, None) is not value:
        return None
    if module in _PURE_MODULES:
        return None if name in _IMPURE_BUILTINS or type(value) is types.FunctionType else f"{module}.{name}"
    # Numba compiles a call of `np.loadtxt` or refuses it, but Python would read the file.
    is_inert = use == "compiled" or (isinstance(value, type) and issubclass(value, _INERT_CLASSES))
    return f"{module}.{name}" if is_inert and (type(value) is np.ufunc or is_versioned(value)) else None
