"""A compiled kernel as JSON and files, for bundles and cache entries. Reading trusts nothing and runs nothing."""

import dataclasses
import functools
import reprlib
import types
import typing
from collections.abc import Callable
from typing import Any

from .._linking.modules import Modules
from ..binaries import Binary
from ..target import Target
from . import call_signature
from .compiled_kernel import CompiledKernel
from .parameters import Parameter

# The fields that JSON holds as they are. The others are files, or have a spelling of their own.
_PLAIN = ("name", "entry", "parameters", "needs", "resources", "features", "raises", "advisories")
# These are left out when they are empty, and release 0.1.0 neither writes nor reads them.
_OPTIONAL = ("parameter_names", "recorded_map_uses", "profile")
_INTEGERS = range(-1, 1 << 31)
_MAX_DIMENSIONS = 64  # NumPy's limit

_hints: Any = functools.cache(typing.get_type_hints)


def to_record(kernel: CompiledKernel, store: Callable[[Binary], str]) -> dict[str, Any]:
    """The kernel as a value for `json`. `store` keeps a piece of code, and says under which name."""
    return {
        "target": str(kernel.target),
        "cubin": store(Binary("cubin", kernel.cubin)),
        "modules": [{"kind": module.kind, "name": module.name, "file": store(module)} for module in kernel.modules],
        **{name: _plain(getattr(kernel, name)) for name in _PLAIN},
        **{name: _plain(value) for name in _OPTIONAL if (value := getattr(kernel, name))},
    }


def from_record(record: Any, fetch: Callable[[str], bytes]) -> CompiledKernel:
    """The inverse of `to_record`. For anything else it raises KeyError, TypeError, ValueError or LinkError."""
    modules = [
        Binary(_typed(module["kind"], str), fetch(_typed(module["file"], str)), _typed(module["name"], str))
        for module in _typed(record["modules"], list)
    ]
    present = [*_PLAIN, *(name for name in _OPTIONAL if name in record)]
    kernel = CompiledKernel(
        target=Target.parse(_typed(record["target"], str)),
        cubin=fetch(_typed(record["cubin"], str)),
        make_modules=Modules(tuple(modules)),
        **{name: _typed(record[name], _hints(CompiledKernel)[name]) for name in present},
    )
    if len(call_signature.parameters_of(kernel.parameter_names)) not in (0, len(kernel.parameters)):
        raise ValueError("the kernel has more or fewer names than parameters")
    return kernel


def _plain(value: Any) -> Any:
    if isinstance(value, Parameter):
        return value.to_json()
    if dataclasses.is_dataclass(value) or hasattr(value, "_fields"):
        return {name: _plain(getattr(value, name)) for name in _hints(type(value))}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    # Only the arguments of a `raise` can be anything else, and they are there to be printed.
    return value if isinstance(value, str | int | float | None) else repr(value)


def _typed(plain: Any, hint: Any) -> Any:
    """`plain` as a value of the annotated type."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if hint is Parameter:
        return _bounded(Parameter.from_json(plain))
    if hint is object:
        return tuple(_typed(item, object) for item in plain) if isinstance(plain, list) else plain
    if origin is types.UnionType:
        return None if plain is None else _typed(plain, arguments[0])
    if origin is tuple:
        items = _typed(plain, list)
        hints = arguments[:1] * len(items) if arguments[-1] is ... else arguments
        return tuple(_typed(*pair) for pair in zip(items, hints, strict=True))
    if dataclasses.is_dataclass(hint) or hasattr(hint, "_fields"):
        return hint(**{name: _typed(item, _hints(hint)[name]) for name, item in _typed(plain, dict).items()})
    if type(plain) is not hint or (hint is int and plain not in _INTEGERS):
        raise TypeError(f"{reprlib.repr(plain)} is not a valid {hint.__name__}")
    return plain


def _bounded(parameter: Parameter) -> Parameter:
    if not 0 <= parameter.ndim <= _MAX_DIMENSIONS:
        raise ValueError(f"an array cannot have {parameter.ndim} dimensions")
    for member in parameter.members:
        _bounded(member)
    return parameter
