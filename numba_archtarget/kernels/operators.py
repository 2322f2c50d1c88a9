"""The ready-made kernels as PyTorch's operators: how each runs, what it gives for fake tensors, and its gradients."""

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

import numba_archtarget as nat

from . import dispatch, gemm_arguments, operands
from .attention import attention as run_attention
from .attention import attention_backward as run_attention_backward
from .attention_arguments import BlockMask
from .grouped_matmul import grouped_matmul as run_grouped_matmul
from .grouped_matmul import launch_outer
from .matmul import matmul as run_matmul
from .transpose import transpose as run_transpose

_LIBRARY = __name__.rpartition(".")[0].removesuffix(".kernels").replace(".", "_")  # a copy of the folder has its own
NUMBER_TYPES = {"f": np.float32, "i": np.int32, "b": bool, "n": lambda number: number}
functions: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # an operator takes one by its id
compiled_functions: dict[int, Any] = {}  # copies of those in compiled graphs, by the id of the original


@contextmanager
def launching() -> Iterator[None]:
    before, dispatch.state.is_inside = dispatch.state.is_inside, True
    try:
        yield
    finally:
        dispatch.state.is_inside = before


def _operator(function: Callable[..., Any]) -> Any:
    return torch.library.custom_op(f"{_LIBRARY}::{function.__name__}", launching()(function), mutates_args=())


def _for_tma(tensor: Tensor) -> Tensor:
    """Gradients and compiled graphs come with any strides."""
    if 0 in tensor.shape or not tensor.is_cuda or operands.has_rows(nat.ArrayView.of(tensor)):
        return tensor
    return operands.empty(tensor, tensor.shape, gemm_arguments.type_name(tensor.dtype)).copy_(tensor)


@_operator
def matmul(a: Tensor, b: Tensor, scale: float | None, dtype: torch.dtype, precision: str | None, fast: bool) -> Tensor:
    out = _product_like(a, b, scale, dtype)
    return run_matmul(a, b, out, scale_a=scale, precision=precision, fast_accumulation=fast)


@matmul.register_fake
def _product_like(a: Tensor, b: Tensor, scale: Any, dtype: torch.dtype, *rest: Any) -> Tensor:
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-2:][0]:
        raise operands.OperandError(f"matmul takes (..., M, K) and (..., K, N), not {(*a.shape,)} and {(*b.shape,)}.")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2]) if b.ndim > 2 else a.shape[:-2]
    return a.new_empty((*batch, *a.shape[-2:-1], *b.shape[1:][-1:]), dtype=dtype)


def _keep_inputs(count: int) -> Callable[..., None]:
    def keep(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        ctx.save_for_backward(*inputs[:count])
        ctx.options = inputs[count:]

    return keep


def _differentiate_matmul(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    (a, b), (scale, _, precision, _) = ctx.saved_tensors, ctx.options
    left, right, gradient = a, b, gradient.to(a.dtype)
    if b.ndim == 1:
        right, gradient = b[:, None], gradient[..., None]
    if a.ndim == 1:
        left, gradient = a[None], gradient.unsqueeze(-2)
    if right.ndim == 2:  # one product then sums over the batch too
        left, gradient = left.flatten(0, -2), gradient.flatten(0, -2)

    def product(x: Tensor, y: Tensor, like: Tensor) -> Tensor:
        # A gradient that is stored as its operand is, such as a weight's, needs no copy to be added up.
        is_by_columns = like.stride(-1) != 1 and like.stride(-2) == 1
        x, y = (y.mT, x.mT) if is_by_columns else (x, y)
        result = matmul(x, y, scale, a.dtype, precision, False)
        return (result.mT if is_by_columns else result).sum_to_size(like.shape)

    d_a = product(gradient, right.mH, left).reshape(a.shape) if ctx.needs_input_grad[0] else None
    d_b = product(left.mH, gradient, right).reshape(b.shape) if ctx.needs_input_grad[1] else None
    return d_a, d_b, *(None for _ in ctx.options)


matmul.register_autograd(_differentiate_matmul, setup_context=_keep_inputs(2))


@_operator
def transpose(array: Tensor) -> Tensor:
    return run_transpose(_for_tma(array)).contiguous()


transpose.register_fake(lambda array: array.new_empty(array.mT.shape))
transpose.register_autograd(lambda ctx, gradient: transpose(gradient))


@_operator
def grouped_matmul(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    b = _for_tma(b.mT).mT if b.ndim == 3 and b.stride(2) != 1 else _for_tma(b)
    return run_grouped_matmul(_for_tma(a), b, offsets).contiguous()


@_operator
def grouped_outer(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    out = operands.empty(a, (len(offsets), a.shape[1], b.shape[1]), gemm_arguments.type_name(a.dtype))
    if not a.numel() or not out.numel():
        return out.zero_().contiguous()
    launch_outer(*map(nat.ArrayView.of, (_for_tma(a), _for_tma(b), offsets, out)))
    return out.contiguous()


def _differentiate_grouped(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    (a, b, offsets), (needs_a, needs_b, _) = ctx.saved_tensors, ctx.needs_input_grad
    d_a, d_b = grouped_matmul(gradient, b.mT, offsets) if needs_a else None, None
    if needs_b:
        d_b = grouped_outer(a, gradient, offsets) if b.stride(2) == 1 else grouped_outer(gradient, a, offsets).mT
    return d_a, d_b, None


grouped_matmul.register_fake(lambda a, b, offsets: a.new_empty((a.shape[0], b.shape[2])))
grouped_outer.register_fake(lambda a, b, offsets: a.new_empty((offsets.shape[0], a.shape[1], b.shape[1])))
grouped_matmul.register_autograd(_differentiate_grouped, setup_context=_keep_inputs(3))


def _function(number: int) -> Any:
    """The device function with this id, or else the None or the 1 that the number stands for."""
    if number <= 1:
        return number or None
    return functions.get(number) or compiled_functions[number]


def _keywords(q: Tensor, k: Tensor, *options: Any) -> dict[str, Any]:
    """The keywords of `attention`, from the `_ATTENTION_OPTIONS` that an operator can take.

    `kinds` has a letter for each of the functions' arguments, which is "a" for one of `arrays` and else one of
    `NUMBER_TYPES`. A comma follows those of `score_mod`.
    """
    *tables, arrays, numbers, kinds, function_ids, causal, scale, left, right, align, softcap, deterministic = options
    keywords = {"causal": causal, "scale": scale, "window": (left, right), "align": align, "softcap": softcap}
    keywords["deterministic"] = deterministic
    keywords |= {name: table for name, table in zip(_TABLES, tables, strict=True) if table is not None}
    keywords |= zip(("score_mod", "score_grad", "mask_mod"), map(_function, function_ids), strict=True)
    next_array, next_number = iter(arrays).__next__, iter(numbers).__next__
    for name, letters in zip(("score_args", "mask_args"), kinds.split(","), strict=True):
        keywords[name] = [next_array() if kind == "a" else NUMBER_TYPES[kind](next_number()) for kind in letters]
    if "cells" in keywords:
        mask_mod, mask_args, cells = map(keywords.pop, ("mask_mod", "mask_args", "cells"))
        keywords["block_mask"] = BlockMask(mask_mod, mask_args, cells, (q.shape[-2], k.shape[-2]))
    return keywords


_TABLES = "query_offsets", "key_offsets", "key_lengths", "page_table", "cells"
_ATTENTION_OPTIONS = "".join(f"Tensor? {name}, " for name in _TABLES) + (
    "Tensor[] arrays, Scalar[] numbers, str kinds, int[] function_ids, bool causal, float? scale, SymInt left, "
    "SymInt right, str align, float? softcap, bool deterministic"
)


@launching()
def _attention(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    out, lse = run_attention(*map(_for_tma, (q, k, v)), return_lse=True, **_keywords(q, k, *options))
    return out.contiguous(), lse


@launching()
def _attention_backward(*arguments: Any) -> tuple[Tensor, ...]:
    (q, k, v, out, lse, d_out, d_lse), keywords = arguments[:7], _keywords(*arguments[:2], *arguments[7:])
    if "key_lengths" in keywords:
        raise operands.OperandError("attention gives no gradient through a cache. For training, use `query_offsets`.")
    gradients = _gradients_like(q, k, v)
    if not q.numel():
        return tuple(each.zero_() for each in gradients)
    in_place = [each if each.shape[-1] % 8 == 0 else None for each in gradients]
    inputs = *map(_for_tma, (q, k, v)), out, lse, _for_tma(d_out), d_lse
    written = run_attention_backward(*inputs, gradients=in_place, **keywords)
    return tuple(
        each if each is result else each.copy_(result) for each, result in zip(gradients, written, strict=True)
    )


def _attention_like(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> tuple[Tensor, Tensor]:
    rows = q.shape[:-1] if q.ndim == 4 else (q.shape[1], q.shape[0])
    return q.new_empty((*q.shape[:-1], v.shape[-1])), q.new_empty(rows, dtype=torch.float32)


def _gradients_like(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    """With the heads inside the sequence if the input has them so, which spares the projection's gradient a copy."""
    return tuple(
        x.new_empty(x.transpose(1, 2).shape).transpose(1, 2)
        if x.ndim == 4 and x.stride(1) < x.stride(2)
        else x.new_empty(x.shape)
        for x in (q, k, v)
    )


def _keep_attention(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    *tensors, arrays = inputs[: 4 + len(_TABLES)]
    ctx.save_for_backward(*output, *tensors, *arrays)
    ctx.options = inputs[4 + len(_TABLES) :]
    ctx.functions = [*map(_function, ctx.options[2])]  # so that they live until the backward pass
    ctx.set_materialize_grads(False)


def _differentiate_attention(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Any, ...]:
    out, lse, q, k, v, *rest = ctx.saved_tensors
    tables, arrays = rest[: len(_TABLES)], rest[len(_TABLES) :]
    if any(ctx.needs_input_grad[3 + len(_TABLES)]):
        raise operands.OperandError("attention gives no gradient for `score_args` or `mask_args`. Pass them detached.")
    d_out = torch.zeros_like(out) if d_out is None else d_out
    gradients = attention_backward(q, k, v, out, lse, d_out, d_lse, *tables, arrays, *ctx.options)
    # An empty list counts as one of tensors, whose gradients are a list too.
    return *gradients, *[None] * len(tables), [None] * len(arrays), *([] if x == [] else None for x in ctx.options)


_define = functools.partial(torch.library.custom_op, mutates_args=())
attention = _define(
    f"{_LIBRARY}::attention",
    _attention,
    schema=f"(Tensor q, Tensor k, Tensor v, {_ATTENTION_OPTIONS}) -> (Tensor, Tensor)",
)
attention_backward = _define(
    f"{_LIBRARY}::attention_backward",
    _attention_backward,
    schema="(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, "
    f"{_ATTENTION_OPTIONS}) -> (Tensor, Tensor, Tensor)",
)
attention.register_fake(_attention_like)
attention_backward.register_fake(_gradients_like)
attention.register_autograd(_differentiate_attention, setup_context=_keep_attention)
