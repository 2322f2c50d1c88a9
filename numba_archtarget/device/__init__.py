"""The instructions that kernels call, with one module for each hardware unit.

Import the ones you need: `from numba_archtarget.device import mbarrier, tma, wgmma`.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "approx",
    "asm",
    "cluster",
    "collectives",
    "constants",
    "cp_async",
    "epilogue",
    "fence",
    "formats",
    "fragments",
    "griddepcontrol",
    "launch_control",
    "loops",
    "matrix",
    "mbarrier",
    "memory",
    "microscaling",
    "mma",
    "pipeline",
    "reductions",
    "registers",
    "schedules",
    "tcgen05",
    "tiles",
    "timeline",
    "tma",
    "warpgroup",
    "wgmma",
]

if TYPE_CHECKING:
    from . import (
        approx,
        asm,
        cluster,
        collectives,
        constants,
        cp_async,
        epilogue,
        fence,
        formats,
        fragments,
        griddepcontrol,
        launch_control,
        loops,
        matrix,
        mbarrier,
        memory,
        microscaling,
        mma,
        pipeline,
        reductions,
        registers,
        schedules,
        tcgen05,
        tiles,
        timeline,
        tma,
        warpgroup,
        wgmma,
    )
else:
    # Modules load on first use. A type checker that saw this function would accept any name.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module(f"{__name__}.{name}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
