"""Turns the layouts of three arrays into the tiling and the launch of the GEMM that uses `mma.sync`."""

import dataclasses
from collections.abc import Callable
from typing import Any

from .gemm_layout import GemmLayout
from .mma_matmul import Config, Form, multiply
from .operands import HALVES, OperandError

CONFIGS = (Config(128, 256, 3), Config(128, 128, 3), Config(64, 128, 3))


def choose(device: Any, batch: int, m: int, n: int) -> Config:
    """The largest tile that fits this GPU and still gives each SM one."""
    fitting = (config for config in CONFIGS if config.shared_bytes <= device.max_shared_bytes)
    return next((config for config in fitting if _blocks(config, batch, m, n) >= device.sm_count), CONFIGS[-1])


def plan(layout: GemmLayout, device: Any, config: Config | None = None) -> Callable[..., None]:
    """A function that launches on three addresses."""
    if layout.a.dtype not in HALVES:
        raise OperandError(
            f"Without wgmma, which needs sm_90a, matmul takes {' or '.join(HALVES)}, not {layout.a.dtype}."
        )
    form, (batch, m, n) = Form(layout.a_k_major, layout.b_k_major, layout.swapped), layout.c.shape
    config = config or choose(device, batch, m, n)
    blocks = _blocks(config, batch, m, n)

    def launch(a: int, b: int, c: int, stream: Any, *finishing: Any) -> None:
        views = (dataclasses.replace(view, address=at) for view, at in zip(layout[:3], (a, b, c), strict=True))
        multiply[blocks, config.threads, stream or 0](*views, *finishing, form, config)

    return launch


def _blocks(config: Config, batch: int, m: int, n: int) -> int:
    return batch * -(-m // config.rows) * -(-n // config.columns)
