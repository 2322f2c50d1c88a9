"""The fast path: for each kind of arguments that has been launched, a function written to launch just that kind.

A fast path tests that its arguments are of the kinds that it was made for, packs them with one call, and launches. When
any test fails it returns nothing, having done nothing. So it decides nothing itself, and refuses nothing: it repeats a
choice that the general path made, for arguments that Numba would type in the same way. The bytes come from `abi`, the
tests of an array from its library's adapter, and the order between streams from `streams.Sources`.
"""

import functools
import os
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .._model.parameters import Parameter
from . import abi, launch_stub, streams
from .arrays import ArrayView
from .arrays.adapter import Transfer, adapter_of_class
from .guards import Guards, NoFastPath
from .loading import Function
from .packing import Packing, is_out_of_reach
from .program import Program, launch_failure

FastPath = Callable[[Any, tuple[Any, ...]], bool | None]

_TEMPLATE = """\
def fast_path(launch, args):
    if len(args) != {count}: return
    [{names}] = args
    try:
        pass
{tests}
    except RuntimeError:  # PyTorch's answer where a tensor has no strides or no storage
        return
    config = launch._configs.get(function)
    if config is None:
        {configure}
    stream, route = launch._stream, None
    if stream is None:
        stream = {stream}
        if {crosses}:
            stream = (route := sources.route(None)).stream
    elif {binds_named_stream}:
        route = sources.route(stream)
    try:
        data = pack(config[0], stream, config[1], function.context, {values})
    except (PackError, OverflowError):  # a number out of range, or a kernel that has been unloaded
        return
    if route is None:
        {hand_overs}
        status = send(data)
    else:
        with route:
            {hand_overs}
            status = send(data)
    if status > 0:
        raise launch_failure(function, status)
    return not status
"""


class _Writer(Guards):
    """The tests of a launch's arguments on one GPU, and their fields."""

    def __init__(self, device: int, never_stored: frozenset[int]) -> None:
        super().__init__()
        self.fields: list[abi.Field] = []
        self.foreign: list[str] = []  # the variables of views and maps, which may have a producer
        self._device, self._never_stored = device, never_stored

    def watch(self, variable: str) -> None:
        # `os.environ.get` takes a microsecond to miss, so this reads the dictionary behind it.
        environment, key = os.environ._data, os.environ.encodekey(variable)  # type: ignore[attr-defined]
        self.miss_if(f"{self.name(environment.get)}({key!r}) != {self.name(environment.get(key))}")

    def argument(self, a: str, parameter: Parameter, value: Any) -> None:
        """Write the code for the variable `a`, given a value that the general path has taken for this parameter."""
        if isinstance(value, tuple) and parameter.kind == "constant":  # which is mostly the same object again
            with self.only_if(f"{a} is not {self.name(value)}"):
                self._argument(a, parameter, value)
        else:
            self._argument(a, parameter, value)

    def _argument(self, a: str, parameter: Parameter, value: Any) -> None:
        self.miss_if(f"type({a}) is not {self.name(type(value))}")
        if isinstance(value, tuple) and parameter.kind in ("tuple", "constant"):
            self.miss_if(f"len({a}) != {len(value)}")
            names = self.unpack(f"{a}_", len(value), a)
            for name, member, each in zip(names, parameter.members or [parameter] * len(value), value, strict=True):
                self.argument(name, member, each)
        elif parameter.kind == "constant":
            by_text = isinstance(value, float | np.floating)  # -0.0 equals 0.0, and NaN nothing
            self.miss_if(f"repr({a}) != {repr(value)!r}" if by_text else f"{a} != {self.name(value)}")
        elif parameter.kind == "none":
            self.fields += abi.none()
        elif parameter.kind == "enum":
            self.argument(self.assign(f"{a}_value", f"{a}.value"), parameter.members[0], value.value)
        elif parameter.kind == "array":
            self.fields += self._array(a, parameter, value)
        elif parameter.kind in ("scalar", "pointer"):
            self.fields += self._scalar(a, parameter.element or "uint64", value)
        elif parameter.kind in ("tensor_map", "tensor_map_array"):
            self.miss_if(f"{a}.parameter is not {self.name(value.parameter)}")
            self.miss_if(f"{a}.current_stream is not {self.name(value.current_stream)}")
            if len(self.fields) not in self._never_stored:
                self.miss_if(f"{a}._no_stores")
            self.foreign.append(a)
            by_value = parameter.kind == "tensor_map"
            self.fields += abi.tensor_map(f"{a}.__bytes__()") if by_value else abi.address(f"{a}.address")
        else:
            raise NoFastPath

    def _scalar(self, a: str, element: str, value: Any) -> list[abi.Field]:
        is_number = type(value) in (bool, int, float, complex) or isinstance(value, np.number | np.bool_)
        if not (is_number and abi.is_plain(element)) or (type(value) is int and value not in abi.INT64):
            raise NoFastPath
        if "int" in element:  # packing a signed word is itself the test that a Python integer is an int64
            return abi.integer(a, signed=not isinstance(value, np.unsignedinteger))
        if type(value) is int:
            self.miss_if(f"not {abi.INT64.start} <= {a} < {abi.INT64.stop}")
        if "complex" in element:
            return abi.complex_number(element, f"{a}.real", f"{a}.imag")
        return abi.real(element, a)

    def _array(self, a: str, parameter: Parameter, value: Any) -> list[abi.Field]:
        adapter = adapter_of_class(type(value))
        if adapter is None or adapter.transfer is not Transfer.IN_PLACE:
            raise NoFastPath
        view = ArrayView.of(value)
        if parameter.layout not in ("A", view.parameter.layout):
            raise NoFastPath
        address, shape, strides, enforced = adapter.guard(self, a, value, view)
        address = self.assign(f"{a}_address", address)
        for rule in adapter.rules(view.element):
            if rule not in enforced:
                self.enforce(rule, a, address)
        if view.device not in (None, self._device):
            self.miss_if(f"{self.name(is_out_of_reach)}({address})")
        if view is value:
            self.foreign.append(a)
        return abi.array(" * ".join(shape) or "1", str(view.itemsize), address, shape, strides)


def learn(
    paths: list[FastPath],
    program: Program,
    function: Function,
    args: Sequence[Any],
    sources: streams.Sources,
    packed: Packing,
    variables: Sequence[str],
) -> None:
    """Add the fast path for arguments like these, which have just been launched, if there can be one."""
    parameters = program.compiled.parameters
    if program.compiled._reports or program.extensions or packed.afterwards:
        return
    writer = _Writer(function.device.index, packed.never_stored)
    names = [f"a{position}" for position in range(len(args))]
    try:
        for name, parameter, value in zip(names, parameters, args, strict=True):
            writer.argument(name, parameter, value)
    except NoFastPath:
        return
    for variable in variables:
        writer.watch(variable)
    source = _TEMPLATE.format(
        count=len(names),
        names=", ".join(names),
        tests="".join(f"        {test}\n" for test in writer.lines),
        configure="return" if program.launch_config_sensitive else "config = launch._config_for(function)",
        stream=f"{writer.name(sources.libraries[0])}()" if sources.libraries else streams.DEFAULT,
        crosses=not sources.is_single and (len(sources.libraries) > 1 or f"stream != {streams.DEFAULT}"),
        binds_named_stream=sources.binds_named_stream,
        hand_overs="; ".join(f"{each}._producer and {each}._hand_over(stream)" for each in writer.foreign),
        values=", ".join(abi.values_of(writer.fields)),
    )
    scope: dict[str, Any] = {
        **writer.objects,
        "identity": (function, source, sources, [(type(each), each) for each in writer.objects.values()]),
        "function": function,
        "sources": sources,
        "send": launch_stub.sender(function, packed.offsets),
        "pack": abi.layout(writer.fields, launch_stub.HEAD.format)[0].pack,
        "PackError": struct.error,
        "launch_failure": launch_failure,
    }
    exec(_compile(source), scope)
    loaded = [path for path in paths if path.__globals__["function"].context is not None]
    paths[:] = [scope["fast_path"], *(path for path in loaded if path.__globals__["identity"] != scope["identity"])]


@functools.lru_cache(maxsize=256)
def _compile(source: str) -> Any:
    return compile(source, "<fast path>", "exec")
