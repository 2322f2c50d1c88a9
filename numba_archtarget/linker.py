"""Link device code of any kind into one cubin, with nvJitLink."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import _ptxas_log, nvrtc, nvvm
from ._linking import nvjitlink
from ._linking.inputs import Input, read
from .binaries import Binary, Resources, cubin
from .errors import LinkError
from .target import Spelling, Target


class Declaration(NamedTuple):
    symbol: str
    result_bits: int
    parameter_bits: tuple[int, ...]
    origin: str


@dataclass(frozen=True)
class Linked:
    target: Target
    cubin: bytes
    log: str
    resources: Resources
    advisories: tuple[str, ...]
    modules: Callable[[], tuple[Binary, ...]]


def link(
    inputs: Iterable[Input],
    target: Spelling,
    *,
    lto: bool | None = None,
    entry: str | None = None,
    max_registers: int | None = None,
    debug: bool = False,
    lineinfo: bool = False,
    include_paths: Any = (),
    declarations: Iterable[Declaration] = (),
    warn: bool = True,
) -> Linked:
    target = nvrtc.validate(target)
    items = [read(item) for item in inputs]
    if lto is None:
        lto = any(isinstance(item, Binary) and item.kind == "ltoir" for item in items)
    output = "ltoir" if lto else "ptx"
    units = []
    for item in items:
        if not isinstance(item, Binary):
            item = nvrtc.compile(
                item, target, output=output, include_paths=include_paths, debug=debug, lineinfo=lineinfo
            )
        elif item.kind == "nvvm":
            item = nvvm.compile(item, target, output=output, libdevice=True)
        units.append(item)
    merged = any(unit.kind == "ltoir" for unit in units)
    options = ["-Xptxas=-v"] + ["-lto"] * merged + ["-g"] * debug + ["-lineinfo"] * lineinfo
    options += [f"-maxrregcount={max_registers}"] * bool(max_registers)
    try:
        data, log = nvjitlink.run(units, target, options)
    except nvjitlink.Failure as failure:
        raise LinkError(failure.log) from None

    def modules() -> tuple[Binary, ...]:
        if not merged:
            return tuple(units)
        ptx = nvjitlink.run([unit for unit in units if unit.kind == "ltoir"], target, [*options, "-ptx"]).data
        return (Binary("ptx", ptx, units[0].name), *(unit for unit in units if unit.kind != "ltoir"))

    kernels = cubin.kernels(Binary("cubin", data))
    entry = entry or next(iter(kernels), "")
    resources = dataclasses.replace(kernels.get(entry, Resources()), spill_bytes=_ptxas_log.spills(log).get(entry, 0))
    return Linked(target, data, log, resources, _ptxas_log.advisories(log), modules)
