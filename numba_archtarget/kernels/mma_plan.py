"""Turns the layouts of three arrays into the tiling and the launch of the product that uses `mma.sync`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

import numba_archtarget as nat

from .mma_matmul import Config, Form, multiply
from .operands import HALVES, OperandError, has_rows

CONFIGS = (Config(128, 256, 3), Config(128, 128, 3), Config(64, 128, 3))


def choose(device: Any, batch: int, m: int, n: int) -> Config:
    """The largest tile that fits this GPU and still gives each multiprocessor one."""
    fitting = (config for config in CONFIGS if config.shared_bytes <= device.max_shared_bytes)
    return next((config for config in fitting if _blocks(config, batch, m, n) >= device.sm_count), CONFIGS[-1])


def plan(
    a: nat.ArrayView, b: nat.ArrayView, c: nat.ArrayView, device: Any, config: Config | None = None
) -> Callable[..., None]:
    """For (batch, M, K), (batch, K, N) and (batch, M, N): a function that launches on three addresses."""
    if a.dtype not in HALVES:
        raise OperandError(f"Without wgmma, which needs sm_90a, matmul takes {' or '.join(HALVES)}, not {a.dtype}.")
    swapped = not has_rows(c)
    if swapped:
        a, b, c = _flipped(b), _flipped(a), _flipped(c)
    is_empty = a.shape[2] == 0
    form = Form(is_empty or has_rows(a), is_empty or has_rows(_flipped(b)), swapped)
    stored = [_tidied(each) for each in (a if form.a_k_major else _flipped(a), _flipped(b) if form.b_k_major else b, c)]
    config = config or choose(device, *c.shape)
    blocks, (_, m, n) = _blocks(config, *c.shape), c.shape

    def launch(a: int, b: int, c: int, stream: Any, alpha: Any, a_scale: Any, b_scale: Any, *epilogue: Any) -> None:
        if swapped:
            a, b, a_scale, b_scale = b, a, b_scale, a_scale
        addresses = (c, c, c) if is_empty else (a, b, c)
        views = (dataclasses.replace(view, address=address) for view, address in zip(stored, addresses, strict=True))
        scales = None if alpha is None else np.float32(alpha), _spread(a_scale, m), _spread(b_scale, n)
        multiply[blocks, config.threads, stream or 0](*views, scales, *epilogue, form, config)

    return launch


def _flipped(view: nat.ArrayView) -> nat.ArrayView:
    return view.transpose(0, 2, 1)


def _tidied(view: nat.ArrayView) -> nat.ArrayView:
    """The layout alone. An axis of one element may have had any stride, but the kernel steps past the edges."""
    outer = (
        stride if length > 1 and all(view.shape) else 0
        for length, stride in zip(view.shape[:2], view.strides, strict=False)
    )
    return dataclasses.replace(view, strides=(*outer, view.itemsize), owner=None)


def _spread(scale: nat.ArrayView | None, length: int) -> nat.ArrayView | None:
    """One factor for each row, or for each column."""
    return scale and scale.with_layout((length,), (scale.strides[0] if scale.ndim == 2 else 0,))


def _blocks(config: Config, batch: int, m: int, n: int) -> int:
    return batch * -(-m // config.rows) * -(-n // config.columns)
