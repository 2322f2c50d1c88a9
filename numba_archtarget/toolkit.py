"""Where the CUDA toolkit's parts are, and their versions."""

import functools
from pathlib import Path
from typing import NamedTuple

from cuda import pathfinder
from cuda.bindings import nvjitlink, nvrtc, nvvm

from .errors import Error

LIBRARIES = ("nvrtc", "nvvm", "nvJitLink")
_INSTALL = "Install the toolkit with `pip install 'numba-archtarget[cu13]'` (or `[cu12]`), or set CUDA_HOME."


class Library(NamedTuple):
    name: str
    path: str
    version: tuple[int, int]  # of the CUDA release, except for NVVM, which counts for itself


@functools.cache
def library(name: str) -> Library:
    """Load one of `LIBRARIES`, or say how to get it."""
    try:
        path = pathfinder.load_nvidia_dynamic_lib(name).abs_path
    except pathfinder.DynamicLibNotFoundError as cause:
        raise Error(f"The CUDA library {name} was not found. {_INSTALL}\n{cause}") from cause
    *_, major, minor = {"nvrtc": nvrtc.nvrtcVersion, "nvvm": nvvm.version, "nvJitLink": nvjitlink.version}[name]()
    return Library(name, path, (major, minor))


@functools.cache
def include_paths() -> tuple[str, ...]:
    """The folders of the CUDA runtime's and CCCL's headers, where they are installed."""
    return tuple(dict.fromkeys(filter(None, map(pathfinder.find_nvidia_header_directory, ("cudart", "cccl")))))


@functools.cache
def libdevice() -> Path:
    """The bitcode file of NVIDIA's math functions."""
    try:
        return Path(pathfinder.find_bitcode_lib("device"))
    except pathfinder.BitcodeLibNotFoundError as cause:
        raise Error(f"libdevice was not found. {_INSTALL}\n{cause}") from cause
