"""Turns the layouts of three arrays into the tiling and the launch of the GEMM that uses `mma.sync`."""

from typing import Any

from .gemm_layout import GemmLayout
from .mma_matmul import Config, Form, multiply
from .planning import Planning, Run, at

CONFIGS = (Config(128, 256, 3), Config(128, 128, 3), Config(64, 128, 3))


def choose(device: Any, batch: int, m: int, n: int) -> Config:
    """The largest tile that fits this GPU and still gives each SM one."""
    fitting = (config for config in CONFIGS if config.shared_bytes <= device.max_shared_bytes)
    return next((config for config in fitting if _blocks(config, batch, m, n) >= device.sm_count), CONFIGS[-1])


def plan(layout: GemmLayout, planning: Planning, config: Config | None = None) -> Run:
    form, (batch, m, n) = Form(layout.a_k_major, layout.b_k_major, layout.swapped), layout.c.shape
    config = config or choose(planning.device, batch, m, n)
    launcher = planning.launcher(multiply, _blocks(config, batch, m, n), config.threads, dependent=False)

    def launch(workspace: Any, a: int, b: int, c: int, stream: Any, *finishing: Any) -> None:
        launcher(stream)(*map(at, layout[:3], (a, b, c)), *finishing, form, config)

    return launch


def _blocks(config: Config, batch: int, m: int, n: int) -> int:
    return batch * -(-m // config.rows) * -(-n // config.columns)
