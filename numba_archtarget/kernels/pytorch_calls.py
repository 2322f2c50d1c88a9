"""Turns a call with PyTorch's tensors into one of an operator, or else tells the user that it has no gradient.

`torch.compile` traces this file, so it stays plain Python.
"""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

import numba_archtarget as nat

from . import attention_arguments, operators
from .operands import OperandError

_CAST = (torch.float16, torch.bfloat16, torch.float32)
_RESULT_TYPES = {torch.float8_e4m3fn: torch.bfloat16, torch.float8_e5m2: torch.bfloat16}


def matmul(a: Tensor, b: Any, out: Any, options: dict[str, Any]) -> Any:
    """`options` are the keywords that differ from their defaults."""
    a, b = _autocast(out, a, b)
    taken = {name: x for name, x in options.items() if name in ("precision", "fast_accumulation")}
    taken |= {name: x for name, x in options.items() if name in ("scale_a", "scale_b") and isinstance(x, int | float)}
    if isinstance(options.get("out_dtype"), torch.dtype):
        taken["out_dtype"] = options["out_dtype"]
    refused = [name for name in options if name not in taken]
    if out is not None or refused or not isinstance(b, Tensor) or _has_no_gradients(a, b):
        return _launch(operators.run_matmul, (a, b), out, options, refused)
    scale = taken.get("scale_a", 1) * taken.get("scale_b", 1) if "scale_a" in taken or "scale_b" in taken else None
    is_integer = not (a.is_floating_point() or a.is_complex())
    dtype = (torch.int32 if scale is None else torch.float32) if is_integer else _RESULT_TYPES.get(a.dtype, a.dtype)
    return operators.matmul(
        a, b, scale, taken.get("out_dtype", dtype), taken.get("precision"), "fast_accumulation" in taken
    )


def grouped_matmul(a: Tensor, b: Any, offsets: Any, out: Any, stream: Any) -> Any:
    a, b = _autocast(out, a, b)
    if out is not None or stream is not None or not (isinstance(b, Tensor) and isinstance(offsets, Tensor)):
        return _launch(
            operators.run_grouped_matmul, (a, b, offsets), out, {"stream": stream}, ["stream"] * (stream is not None)
        )
    return operators.grouped_matmul(a, b, offsets)


def transpose(array: Tensor, out: Any, stream: Any) -> Any:
    if out is not None or stream is not None:
        return _launch(operators.run_transpose, (array,), out, {"stream": stream}, ["stream"] * (stream is not None))
    return operators.transpose(array)


def attention(inputs: Sequence[Any], out: Any, stream: Any, given: Any, cache: dict[str, Any], return_lse: bool) -> Any:
    """`given` are `attention_arguments.Options`."""
    inputs = _autocast(out, *inputs)
    attention_arguments.check_options(given)
    (mask_mod, mask_args), cells = given.mask, None if given.block_mask is None else given.block_mask.cells
    arguments, tables = (
        [*given.score_args, *mask_args],
        [given.query_offsets, given.key_offsets, *cache.values(), cells],
    )
    arrays = [x for x in arguments if _kind(x) == "a"]
    are_tensors = all(isinstance(x, Tensor) for x in (*inputs, *arrays, *(x for x in tables if x is not None)))
    if out is not None or stream is not None or not are_tensors:
        options = {**given._asdict(), **cache, "stream": stream, "return_lse": return_lse}
        return _launch(operators.run_attention, inputs, out, options, ["stream"] * (stream is not None))
    if cells is not None:
        attention_arguments.check_block_mask(given, inputs[0].shape[-2], inputs[1].shape[-2], cache["key_lengths"])
    kinds = ",".join("".join(_kind(x) for x in each) for each in (given.score_args, mask_args))
    numbers = [x.item() if isinstance(x, np.generic) else x for x in arguments if _kind(x) != "a"]
    functions = [_id_of(each) for each in (given.score_mod, given.score_grad, mask_mod)]
    left, right = (-1 if side is None else side for side in given.window or (None, None))
    band = bool(given.causal), given.scale, left, right, given.align, given.softcap, bool(given.deterministic)
    result, lse = operators.attention(*inputs, *tables, arrays, numbers, kinds, functions, *band)
    return (result, lse) if return_lse else result


def _kind(argument: Any) -> str:
    for letter, kind in (("b", bool), ("f", np.float32), ("i", np.int32), ("n", (int, float, np.number))):
        if isinstance(argument, kind):
            return letter
    return "a"


def _id_of(function: Any) -> int:
    if function is None or isinstance(function, int | float):
        return int(function == 1)
    if torch.compiler.is_compiling():
        _note_copy(id(function), function.py_func, function.targetoptions)
    else:
        operators.functions[id(function)] = function
    return id(function)


@torch.compiler.assume_constant_result
def _note_copy(number: int, function: Any, options: dict[str, Any]) -> bool:
    """It runs while the call is traced. The tracer hands over a Python function, but not a device function."""
    operators.compiled_functions[number] = nat.jit(function, **options)
    return True


def _autocast(out: Any, *arrays: Any) -> Sequence[Any]:
    """As with PyTorch's own operators, a call with `out` is not cast."""
    if out is not None or not torch.is_autocast_enabled():
        return arrays
    dtype = torch.get_autocast_dtype("cuda")
    return [x.to(dtype) if isinstance(x, Tensor) and x.is_cuda and x.dtype in _CAST else x for x in arrays]


def _has_no_gradients(a: Tensor, b: Tensor) -> bool:
    return a.dtype in _RESULT_TYPES and torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)


class _NoGradient(torch.autograd.Function):
    """Ties results to their inputs, so that a backward pass through them fails instead of passing them by."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Any], message: str, *inputs: Tensor) -> Any:
        ctx.message = message
        result = run()
        return tuple(each.detach() for each in result) if isinstance(result, tuple) else result.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise OperandError(ctx.message)


@torch.compiler.disable(reason="No operator takes out, stream, workspace, config, epilogue, reduce or array scales.")
def _launch(function: Any, arrays: Sequence[Any], out: Any, options: dict[str, Any], refused: Sequence[str]) -> Any:
    values = [*arrays, *(x for each in options.values() for x in (each if isinstance(each, tuple | list) else [each]))]
    tracked = [each for each in values if isinstance(each, Tensor) and each.requires_grad and torch.is_grad_enabled()]
    cause = " and ".join(f"`{name}`" for name in ["out"] * (out is not None) + [*refused]) or "these arrays"
    message = f"{function.__name__} gives no gradient with {cause}. If none is wanted, call it under torch.no_grad()."

    def run() -> Any:
        with operators.launching():
            return function(*arrays, out=out, **options)

    if tracked and out is None:
        return _NoGradient.apply(run, message, *tracked)
    if tracked:
        warnings.warn(message, RuntimeWarning, stacklevel=5)
    return run()
