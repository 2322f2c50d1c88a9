"""Helpers for the tests of the device language."""

import re

import numpy as np
import pytest
from numba import cuda
from numba.cuda import types

import numba_archtarget as nat

INTS, WORDS, FLOATS = types.int32[::1], types.uint32[::1], types.float32[::1]
DIALECTS = ("sm_90a", "sm_100f")  # NVVM reads another version of LLVM for each
_UNITS = [
    "approx",
    "cluster",
    "collectives",
    "cp_async",
    "epilogue",
    "fence",
    "formats",
    "fragments",
    "griddepcontrol",
    "loops",
    "matrix",
    "memory",
    "mma",
    "pipeline",
    "registers",
    "schedules",
    "tiles",
    "warpgroup",
]

# Leaves a compile-time integer in the PTX, so that tests can see values with no GPU.
note = nat.asm("nanosleep.u32 %0;", "void(immediate)")


def notes(kernel, *argtypes, target="sm_90a", **options):
    """The values that `kernel` passes to `note`, in the order of its code."""
    ptx = nat.compile(kernel, argtypes, target, **{"lto": False, **options}).ptx
    return [int(value) for value in re.findall(r"nanosleep\.u32 (-?\d+);", ptx)]


def refusal(kernel, *argtypes, target="sm_90a", error=nat.CompileError, **options):
    """The error that `kernel` gives. It must quote the line that is marked `# refused`."""
    with pytest.raises(error) as caught:
        nat.compile(kernel, argtypes, target, **options)
    message = str(caught.value)
    assert re.search(r'File ".*test_\w+\.py", line \d+: .*# refused', message), message
    return message


def refused_line(statement, *argtypes, target="sm_90a", error=nat.CompileError, **options):
    """The error for a kernel of the arguments `a`, `b` and `c` whose body is one line, which the error must name."""
    names = {
        "__name__": "user",
        "nat": nat,
        "np": np,
        "cuda": cuda,
        **{name: getattr(types, name) for name in (*types.__all__, "float16")},
        **{name: getattr(nat.device, name) for name in _UNITS},
    }
    parameters = ", ".join("abc"[: len(argtypes)])
    exec(compile(f"def kernel({parameters}):\n    {statement}", "users_kernel.py", "exec"), names)
    with pytest.raises(error) as caught:
        nat.compile(names["kernel"], argtypes, target, **options)
    assert 'File "users_kernel.py", line 2' in str(caught.value)
    return str(caught.value)
