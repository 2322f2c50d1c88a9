"""Assembling PTX as a whole program, which is the only way in which ptxas keeps `setmaxnreg`."""

import json
import re
from collections.abc import Sequence

from .. import features, nvrtc
from .._toolchain import nvjitlink
from ..binaries import Binary, ptx
from ..errors import CompileError
from ..target import Target

_HEADER_LINE = re.compile(r"^[ \t]*+\.(?:version|target|address_size)\b.*", re.MULTILINE)


def assemble_if_needed(code: Binary, target: Target, options: Sequence[str]) -> nvjitlink.Output | None:
    """The cubin of a program that moves registers, unless ptxas names a line, whose number would be shifted here."""
    if code.kind != "ptx" or "setmaxnreg" not in features.used_by(code.text):
        return None
    try:
        whole = assemble(code, target, options)
    except CompileError:
        return None  # nvJitLink then reports it
    return None if whole and re.search(r"\bline \d", whole.log) else whole


def assemble(code: Binary, target: Target, options: Sequence[str]) -> nvjitlink.Output | None:
    """The cubin, or None if the input is no program.

    nvJitLink always assembles PTX as relocatable, and NVRTC takes no PTX. But NVRTC copies inline PTX as it stands,
    so the module goes between two empty kernels, which ptxas is then told to leave out.
    """
    symbols = ptx.symbols(code) if code.kind == "ptx" else ()
    kernels = [symbol.name for symbol in symbols if symbol.kind == "kernel"]
    if not kernels:
        return None
    body = _HEADER_LINE.sub("", code.text.encode("ascii", "replace").decode())
    inline = json.dumps(f"ret; }}\n{body}\n.visible .entry __nat_after() {{")
    source = nvrtc.Source(
        f'extern "C" __global__ void __nat_before() {{ asm volatile({inline}); }}',
        code.name,
        ("-rdc=false", *(f"-Xptxas={option}" for option in ("-v", f"--entry={','.join(kernels)}", *options))),
    )
    return nvjitlink.Output(*nvrtc.run(source, target, "cubin"))
