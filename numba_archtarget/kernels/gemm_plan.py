"""Plans a GEMM for three layouts: what is copied, which kernels multiply, and how much workspace they need."""

from typing import Any, NamedTuple

import numba_archtarget as nat

from . import (
    dmma_plan,
    dmma_tilings,
    gemm_arguments,
    gemv_plan,
    halves_plan,
    mma_plan,
    operands,
    residue_plan,
    staging,
    wgmma_plan,
)
from .gemm_arguments import FP8
from .gemm_layout import GemmLayout, canonicalize, reals_in
from .operands import HALVES, OperandError
from .planning import Planning, Run
from .reduction import Reduction

_WORTH_SPLITS = 0.9  # of the safe kernel's time. The splits are wasted on data that needs that kernel anyway.


class Options(NamedTuple):
    """What a plan depends on, beside the arrays and the GPU."""

    precision: str | None = None
    fast_accumulation: bool = False
    has_epilogue: bool = False
    scales_rows: bool = False
    scales_columns: bool = False
    is_padded: bool = False  # the bytes after each row of the result, up to a multiple of 16, are its own
    config: Any = None
    reduction: Reduction | None = None
    parts: int = 1  # of K, with a `config`

    @property
    def may_cut_rows(self) -> bool:
        """Whether nothing depends on an element's place, so that a launch may take some rows as a matrix."""
        return not (self.has_epilogue or self.scales_rows or self.scales_columns or self.reduction)


def plan(a: nat.ArrayView, b: nat.ArrayView, out: nat.ArrayView, options: Options, planning: Planning) -> Run:
    """The arrays have passed `gemm_arguments.check`, and `out` is not empty."""
    a, b, out = gemm_arguments.as_matrices(a, b, out)
    is_wide, has_wgmma = gemm_arguments.is_wide(a.dtype, options.precision), planning.has("wgmma")
    if not (planning.has("mma.sync.f64") if is_wide else has_wgmma or a.dtype in HALVES):
        needs = "sm_90 or later" if is_wide else "wgmma, which only sm_90a has"
        raise OperandError(f"matmul of {options.precision or a.dtype} needs {needs}. Use {' or '.join(HALVES)} here.")
    if options.reduction and options.config is not None and not is_wide:
        raise OperandError("`reduce` has one tiling. Leave `config` out.")
    if options.reduction and not (is_wide or has_wgmma):
        raise OperandError(f"`reduce` with {a.dtype} needs wgmma, which only sm_90a has. Use float32 here.")
    only_k_major = a.itemsize != 2 and not is_wide  # wgmma transposes no other elements than those of 16 bits
    reading, writing = (a.itemsize, out.itemsize) if is_wide else (operands.ALIGNMENT,) * 2  # what must be aligned
    may_overrun = options.is_padded or not has_wgmma
    staged = (
        staging.stage_input(a, True if only_k_major else None, planning, reading),
        staging.stage_input(b, False if only_k_major else None, planning, reading),
        None if options.reduction else staging.stage_output(out, writing, may_overrun, planning),
    )
    a, b, out = (each.view if each else view for each, view in zip(staged, (a, b, out), strict=True))
    keep_rows = options.has_epilogue or options.scales_rows or options.reduction is not None
    layout = canonicalize(a, b, out, keep_rows, min(reading, writing), options.reduction)
    if options.has_epilogue:
        layout = layout._replace(has_epilogue=True)
    if is_wide:
        run = _plan_wide(layout, options, planning, has_wgmma)
    elif has_wgmma:
        promote = a.dtype in FP8 and not options.fast_accumulation
        run = wgmma_plan.plan(layout, planning, options.config, options.parts, promote)
    else:
        run = mma_plan.plan(layout, planning, options.config)
    return staging.around(_for_callers_arrays(run, layout), *staged)


def _plan_wide(layout: GemmLayout, options: Options, planning: Planning, has_wgmma: bool) -> Run:
    by_halves = has_wgmma and layout.k and gemm_arguments.may_split(layout.a.dtype, options.precision)
    by_residues = has_wgmma and options.precision == "int8" and residue_plan.choose(layout, planning.device)
    config, parts, is_guarded = options.config, options.parts, options.precision != "float16x3"
    device = planning.device
    if config is None and (for_vector := gemv_plan.choose(layout, device)):
        _, config, parts = for_vector
    elif config is None:
        choice = halves_plan.choose(layout, device, is_guarded) if by_halves else by_residues or None
        if not choice or choice.cycles >= _WORTH_SPLITS * dmma_tilings.least_cycles(layout, device):
            safe = dmma_tilings.choose(layout, device)
            if not choice or choice.cycles >= _WORTH_SPLITS * safe.cycles:
                if options.may_cut_rows and (cut := dmma_tilings.whole_waves(layout, device, safe.cycles)):
                    return dmma_plan.plan_in_two(layout, planning, *cut)
                choice = safe
        _, config, parts = choice
    if isinstance(config, gemv_plan.Config) and config in gemv_plan.configs(layout):
        return gemv_plan.plan(layout, planning, config, parts)
    if isinstance(config, halves_plan.Config) and by_halves:
        return halves_plan.plan(layout, planning, config, parts, is_guarded)
    if isinstance(config, residue_plan.Config) and by_residues:
        return residue_plan.plan(layout, planning)
    known = [dmma_tilings.REDUCING] if layout.reduction else dmma_tilings.CONFIGS[reals_in(layout)]
    if config not in known or not isinstance(config, dmma_plan.Config):
        raise OperandError(f"{config!r} is no tiling for {layout.a.dtype}. Leave `config` out.")
    return dmma_plan.plan(layout, planning, config, parts)


def _for_callers_arrays(launch: Run, layout: GemmLayout) -> Run:
    """Undoes the canonical layout: the launch is repeated for outer axes, and may take the operands swapped."""

    def run(
        workspace: Any, a: int, b: int, c: int, stream: Any, alpha: Any, a_scale: Any, b_scale: Any, *epilogue: Any
    ) -> None:
        for a_offset, b_offset, c_offset in layout.offsets:
            # Empty arrays may have no address, and nothing is read of them.
            left, right = (a + a_offset, b + b_offset) if layout.k else (c - c % operands.ALIGNMENT,) * 2
            if layout.swapped:
                launch(workspace, right, left, c + c_offset, stream, alpha, b_scale, a_scale, *epilogue)
            else:
                launch(workspace, left, right, c + c_offset, stream, alpha, a_scale, b_scale, *epilogue)

    return launch if len(layout.offsets) == 1 and layout.k and not layout.swapped else run
