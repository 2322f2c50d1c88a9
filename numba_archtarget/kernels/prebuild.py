"""Builds the kernels that `matmul` may choose on Hopper into the disk cache, with no GPU."""

import inspect
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from numba import typeof
from tqdm import tqdm

import numba_archtarget as nat

from . import dmma_tilings, gemm_arguments, gemm_plan, gemv_plan, halves_plan, residue_plan
from .candidates import Kind, candidate, candidates
from .capacity import H100, Capacity, probe
from .gemm_layout import canonicalize, flipped
from .operands import ALIGNMENT, OperandError, element_of, reals_of, rounded_up
from .planning import UNFINISHED, Planning
from .sum_parts import IN_FLIGHT

LAYOUTS = ("nn", "nt", "tn", "tt")
_TARGET = "sm_90a"
_HOPPER = SimpleNamespace(sm_count=H100.sm_count, max_shared_bytes=H100.shared_bytes)  # the SMs change no kernel's code
# Batches, M, N and K, which between them give the arrays each of Numba's layouts, and need each kind of copy.
_SIDES = 64, 67, 2051
_MATRICES = [*itertools.product((*_SIDES, 1), (*_SIDES, 1), _SIDES), (68,) * 3, (1, 66, 64), (1, 64, 8), (64, 1, 8)]
_SIZES = [(batch, *sizes) for batch in (1, 3) for sizes in _MATRICES]
_PARTS = 1, 2, IN_FLIGHT + 1  # of K: none, and one for each kernel that adds them up
_PARTED = candidate("64x64 parted").config
_Build = tuple[Any, tuple[Any, ...]]  # a kernel and its argument types


def prebuild_matmul(
    dtypes: Sequence[Any],
    layouts: Sequence[str] = ("nn", "nt"),
    *,
    out_dtype: Any = None,
    precision: str | None = None,
    workers: int | None = None,
    progress: bool = True,
) -> int:
    """Builds every kernel that `matmul` may choose on Hopper into the disk cache, and returns how many there are.

    It needs no GPU. Calls with contiguous matrices of any size then compile nothing, unless they have scales, an
    epilogue or `fast_accumulation`. An operand with one row or column may count as stored either way.

    Args:
        dtypes: The element types of the operands.
        layouts: A letter for `a` and one for `b`: "n" if it is stored by rows, and "t" if by columns, as `x.T` is.
        out_dtype: As for `matmul`.
        precision: As for `matmul`.
        workers: How many processes build at once. By default there is one for each CPU.
        progress: Whether to show a progress bar.
    """
    if workers is not None and workers < 1:
        raise OperandError(f"`workers` is the number of builds that run at once, so it cannot be {workers}.")
    names = [gemm_arguments.type_name(each) for each in _listed(dtypes)]
    request = names, _listed(layouts), out_dtype and gemm_arguments.type_name(out_dtype), precision
    count = len(builds(*request))
    shares = min(count, workers or os.cpu_count() or 1)
    # Processes, because Numba's typing holds the GIL. Those of `multiprocessing` would run the caller's script again.
    program = f"import sys; sys.path[:] = sys.argv[2:]; import {__name__} as module; module.build_share(sys.argv[1])"

    def run(share: int) -> None:
        command = [sys.executable, "-c", program, json.dumps([request, [*range(share, count, shares)]]), *sys.path]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for _ in process.stdout:
                bar.update()
        if process.returncode:
            raise nat.Error(
                f"A process that builds matmul's kernels ended with {process.returncode}. See its log above."
            )

    with (
        tqdm(total=count, desc="matmul", unit="kernel", disable=not progress) as bar,
        ThreadPoolExecutor(shares or 1) as pool,
    ):
        list(pool.map(run, range(shares)))
    return count


def build_share(text: str) -> None:
    """What one process does. It prints a line for each kernel."""
    request, indices = json.loads(text)
    listed = builds(*request)
    for index in indices:
        kernel, argtypes = listed[index]
        nat.compile(kernel, argtypes, _TARGET)
        print(flush=True)


def builds(dtypes: Sequence[str], layouts: Sequence[str], out_dtype: Any, precision: Any) -> list[_Build]:
    recording = Recording()
    for dtype, given in itertools.product(dtypes, layouts):
        if (layout := str(given).strip().lower()) not in LAYOUTS:
            raise OperandError(f"A layout is {', '.join(LAYOUTS[:-1])} or {LAYOUTS[-1]}, not {given!r}.")
        if dtype not in gemm_arguments.OPERAND_TYPES:
            raise OperandError(f"matmul takes {' or '.join(gemm_arguments.OPERAND_TYPES)}, not {dtype}.")
        options = gemm_plan.Options(gemm_arguments.precision(precision, dtype))
        is_wide = gemm_arguments.is_wide(dtype, options.precision)
        for sizes in _SIZES:
            arrays = recording.arrays(sizes, dtype, layout, out_dtype, is_padded=not is_wide)
            if is_wide:
                tilings = _vector_tilings(*arrays) if 1 in sizes[1:] else _wide_tilings(dtype, options)
            elif sizes[1:] in ((64,) * 3, (67,) * 3, (68,) * 3):
                tilings = _wgmma_tilings(*arrays, layout)
            else:  # wgmma's kernels take no arrays, so further sizes add only copies and the sums of parts
                tilings = iter([(None, 1), *((_PARTED, parts) for parts in _PARTS[1:])])
            for config, parts in tilings:
                recording.record(*arrays, options._replace(is_padded=not is_wide, config=config, parts=parts))
            if not is_wide:
                recording.record(*recording.arrays(sizes, dtype, layout, out_dtype, is_padded=False), options)
    return list(recording.builds)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple | set) else [given]


def _wide_tilings(dtype: str, options: gemm_plan.Options) -> Iterator[tuple[Any, int]]:
    may_split = gemm_arguments.may_split(dtype, options.precision)
    in_float64 = dmma_tilings.CONFIGS[reals_of(dtype)]
    yield from itertools.product([*in_float64, *halves_plan.CONFIGS * may_split], _PARTS)
    if options.precision == "int8":
        yield residue_plan.Config(), 1


def _vector_tilings(a: nat.ArrayView, b: nat.ArrayView, out: nat.ArrayView) -> Iterator[tuple[Any, int]]:
    return itertools.product(gemv_plan.configs(canonicalize(a, b, out, False, a.itemsize)), _PARTS)


def _wgmma_tilings(a: nat.ArrayView, b: nat.ArrayView, out: nat.ArrayView, layout: str) -> Iterator[tuple[Any, int]]:
    a_k_major, b_k_major = (letter == along_k or a.itemsize != 2 for letter, along_k in zip(layout, "nt", strict=True))
    kind = Kind(a.itemsize, out.itemsize, a_k_major, b_k_major, promote=a.dtype in gemm_arguments.FP8)
    return (
        (config, parts)
        for config, is_parted in candidates(kind, H100.shared_bytes)
        for parts in (_PARTS[1:] if is_parted else [1])
    )


class Recording(Planning):
    """A planning for Hopper whose launches only note their kernels and argument types."""

    def __init__(self) -> None:
        super().__init__(_HOPPER)
        self.builds: dict[_Build, None] = {}

    @property
    def capacity(self) -> Capacity:
        self.builds[probe, ()] = None
        return H100

    def has(self, feature: str) -> bool:
        return True

    def launcher(self, kernel: Any, blocks: int, threads: int, dependent: bool = True) -> Callable[[Any], Any]:
        def note(*arguments: Any) -> None:
            pairs = zip(inspect.get_annotations(kernel.py_func).values(), arguments, strict=False)
            self.builds[kernel, tuple((kind if kind is nat.Constant else typeof)(x) for kind, x in pairs)] = None

        return lambda stream: note

    def record(self, a: nat.ArrayView, b: nat.ArrayView, out: nat.ArrayView, options: gemm_plan.Options) -> None:
        workspace = nat.ArrayView(0, (), (), element_of("uint8"))
        gemm_plan.plan(a, b, out, options, self)(workspace, a.address, b.address, out.address, None, *UNFINISHED)

    def arrays(
        self, sizes: Sequence[int], dtype: str, layout: str, out_dtype: Any, is_padded: bool
    ) -> tuple[nat.ArrayView, nat.ArrayView, nat.ArrayView]:
        """The layouts of contiguous operands and of their result."""
        (batch, m, n, k), element = sizes, element_of(dtype)
        a, b = (
            flipped(self.reserve((batch, *shape[::-1]), element))
            if letter == "t"
            else self.reserve((batch, *shape), element)
            for letter, shape in zip(layout, [(m, k), (k, n)], strict=True)
        )
        result = element_of(gemm_arguments.result(a, b, out_dtype, False)[1])
        pitch = rounded_up(n * result.itemsize, ALIGNMENT if is_padded else 1)
        return a, b, self.reserve((batch, m, n), result, pitch)
