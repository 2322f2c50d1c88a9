"""Looking into LTO-IR, which only nvJitLink can read, and linking it for a family target."""

import functools
import json
import re
from collections.abc import Collection, Sequence

from .. import _nvjitlink, nvrtc, nvvm
from ..binaries import Binary, Entry, ptx
from ..binaries.symbols import Prototype
from ..target import Target

# `keeper` cannot know the prototypes, so it declares all functions with one that no real function has.
UNKNOWN_PROTOTYPE = Prototype(0, (8 * nvvm.KEEPER_BYTES,))


@functools.lru_cache(maxsize=64)
def keeper(functions: frozenset[str], target: Target) -> Binary:
    """LTO-IR that makes LTO keep these functions, visible and with their own prototypes."""
    return nvvm.compile(nvvm.keeping(functions), target, output="ltoir", name="kept functions")


def merged(entries: Sequence[Entry], target: Target, keep: Collection[str], options: Sequence[str] = ()) -> Binary:
    """The PTX after LTO: the kernels, the functions in `keep`, and all that they reach."""
    return Binary("ptx", merge(entries, target, keep, options).data, entries[0].name)


def merge(entries: Sequence[Entry], target: Target, keep: Collection[str], options: Sequence[str]) -> _nvjitlink.Output:
    inputs = [entry.binary for entry in entries] + ([keeper(frozenset(keep), target)] if keep else [])
    data, log = _nvjitlink.run(inputs, target, [*options, "-lto", "-ptx"])
    return _nvjitlink.Output(ptx.retargeted(Binary("ptx", data), target).data, log)


@functools.cache
def loses_suffix(target: Target) -> bool:
    """Whether LTO writes a baseline `.target` for this one, as nvJitLink 12.9 and 13.0 do for families."""
    if target.suffix != "f":
        return False
    output = _nvjitlink.run([keeper(frozenset({"probe"}), target)], target, ["-lto", "-ptx"])
    return ptx.target(Binary("ptx", output.data)) != target


def assemble_whole(code: Binary, target: Target, options: Sequence[str]) -> _nvjitlink.Output:
    """Assemble PTX as a whole program, which is the only way in which ptxas keeps `setmaxnreg`.

    nvJitLink always assembles PTX as relocatable, and NVRTC takes no PTX. But NVRTC copies inline PTX as it stands,
    so the module goes between two empty kernels, which ptxas is then told to leave out.
    """
    kernels = [symbol.name for symbol in ptx.symbols(code) if symbol.kind == "kernel"]
    body = re.sub(r"(?m)^\.(?:version|target|address_size)\b.*", "", code.text.encode("ascii", "replace").decode())
    inline = json.dumps(f"ret; }}\n{body}\n.visible .entry __nat_after() {{")
    source = nvrtc.Source(
        f'extern "C" __global__ void __nat_before() {{ asm volatile({inline}); }}',
        code.name,
        ("-rdc=false", *(f"-Xptxas={option}" for option in ("-v", f"--entry={','.join(kernels)}", *options))),
    )
    return _nvjitlink.Output(*nvrtc.run(source, target, "cubin"))
