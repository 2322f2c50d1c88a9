"""A kernel as a PyTorch operator."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from ..errors import Error

_SCHEMA_TYPES = {"int": "SymInt", "float": "float", "bool": "bool"}


def torch_operator(
    name: str, launch: Callable[..., Any], results: Callable[..., Any], backward: Callable[..., Any] | None = None
) -> Any:
    """Returns a PyTorch operator that runs a kernel, for use with autograd, `torch.compile` and CUDA graphs.

    Args:
        name: The operator's name, such as "my_library::square".
        launch: A function of the inputs and then the results, which writes the results and nothing else. It may be a
            configured kernel, such as `square[256, 256]`.
        results: A function of the inputs that allocates the result, or a tuple of results, and reads no element. Its
            parameters are the operator's. They are tensors, unless annotated `int`, `float` or `bool`. For several
            results, annotate its return type as a tuple, such as `tuple[Tensor, Tensor]`.
        backward: A function of the gradient of each result, then the inputs, then the results. It returns the gradient
            of each input, or None for one that has none. Without it, a backward pass through the operator is an error.
    """
    import torch

    signature = inspect.signature(results, eval_str=True)
    count = len(getattr(signature.return_annotation, "__args__", ())) or None
    parameters = [
        f"{_SCHEMA_TYPES.get(getattr(each.annotation, '__name__', ''), 'Tensor')} {each.name}"
        for each in signature.parameters.values()
    ]
    returned = f"({', '.join(['Tensor'] * count)})" if count else "Tensor"

    def allocate(*inputs: Any) -> Any:
        allocated = results(*inputs)
        if (len(allocated) if isinstance(allocated, tuple) else None) != count:
            raise Error(
                f"`results` of {name} returns a {type(allocated).__name__}, but its annotation says {returned}. For "
                "several results, return a tuple and annotate it, as in `-> tuple[Tensor, Tensor]`."
            )
        return allocated

    def run(*inputs: Any) -> Any:
        allocated = allocate(*inputs)
        launch(*inputs, *_as_tuple(allocated))
        return allocated

    def keep(ctx: Any, inputs: Sequence[Any], output: Any) -> None:
        values = [*inputs, *_as_tuple(output)]
        ctx.numbers = [None if isinstance(each, torch.Tensor) else each for each in values]
        ctx.save_for_backward(*(each if isinstance(each, torch.Tensor) else None for each in values))

    def differentiate(ctx: Any, *gradients: Any) -> Any:
        kept = zip(ctx.saved_tensors, ctx.numbers, strict=True)
        return backward and backward(*gradients, *(number if tensor is None else tensor for tensor, number in kept))

    operator = torch.library.custom_op(name, run, mutates_args=(), schema=f"({', '.join(parameters)}) -> {returned}")
    operator.register_fake(allocate)
    if backward:
        operator.register_autograd(differentiate, setup_context=keep)
    return operator


def _as_tuple(results: Any) -> tuple[Any, ...]:
    return results if isinstance(results, tuple) else (results,)
