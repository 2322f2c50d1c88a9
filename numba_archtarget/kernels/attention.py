"""`attention` and `attention_backward`, which check their arguments, allocate their results and choose the kernels."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numba_archtarget as nat

from . import attention_arguments, attention_plan, backward_plan, decode_plan, mask_plan, operands
from .attention_arguments import BlockMask, Call, Options, with_batch
from .dispatch import is_for_pytorch
from .planning import remember


class _Plan(NamedTuple):
    """How to run `attention` on any arrays of three layouts. It keeps none of them alive."""

    device: Any
    shape: tuple[int, ...]
    lse_shape: tuple[int, ...]
    dtype: str
    launch: attention_plan.Launch | None  # None if the result is empty


_plans: dict[Hashable, _Plan] = {}


def attention(
    q: Any,
    k: Any,
    v: Any,
    causal: bool = False,
    out: Any = None,
    *,
    scale: float | None = None,
    stream: Any = None,
    window: tuple[int | None, int | None] | None = None,
    align: str = "start",
    softcap: float | None = None,
    score_mod: Any = None,
    score_grad: Any = None,
    score_args: Sequence[Any] = (),
    mask_mod: Any = None,
    mask_args: Sequence[Any] = (),
    query_offsets: Any = None,
    key_offsets: Any = None,
    key_lengths: Any = None,
    page_table: Any = None,
    return_lse: bool = False,
    deterministic: bool = True,
    block_mask: BlockMask | None = None,
) -> Any:
    """Returns `softmax(q @ k.T * scale) @ v` for each head, as PyTorch's `scaled_dot_product_attention` does.

    The arrays are (batch, heads, sequence, head size), all bfloat16 or all float16, with a head size of up to 256.
    `k` and `v` may have a divisor of `q`'s heads. A query that sees no key gives zeros.

    Args:
        q: The queries.
        k: The keys.
        v: The values.
        causal: Whether a query sees no key after its own position.
        out: The array to write the result to.
        scale: By default it is 1 / sqrt(head size).
        stream: The stream to run on.
        window: How many keys a query sees before and after its own position. None or -1 stands for all.
        align: With "start", the first query has the position of the first key. With "end", the last has the last's.
        softcap: A scaled score becomes `softcap * tanh(score / softcap)`.
        score_mod: A device function of `(score, batch, head, query, key, *score_args)` that gives the score to use.
        score_grad: For gradients, a function of the same arguments that gives the derivative of `score_mod`.
        score_args: Further arguments of both, such as arrays.
        mask_mod: A device function of `(batch, head, query, key, *mask_args)` that says whether the query sees the key.
        mask_args: Further arguments of it.
        query_offsets: For packed arrays of (tokens, heads, head size), where each sequence starts and the last ends.
        key_offsets: The same for the keys, if they differ.
        key_lengths: The number of keys that each batch has in the cache `k` and `v`.
        page_table: The pages of each batch, where `k` and `v` are (pages, heads, page size, head size).
        return_lse: Whether to return a pair of the result and the float32 log-sum-exp of each query's scores.
        deterministic: False lets the gradient of `q` be summed in any order, which is faster with few heads.
        block_mask: What the function `block_mask` returned, in place of `mask_mod` and `mask_args`.
    """
    masks = causal, scale, window, align, softcap, score_mod, score_grad, score_args, mask_mod, mask_args
    options = Options(*masks, query_offsets, key_offsets, deterministic, block_mask)
    if is_for_pytorch(q, k, (v, *(score_args if isinstance(score_args, (tuple, list)) else ()))):
        from . import pytorch_calls

        cache = {"key_lengths": key_lengths, "page_table": page_table}
        return pytorch_calls.attention((q, k, v), out, stream, options, cache, return_lse)
    key = None
    if all(
        x is None
        for x in (out, window, score_mod, mask_mod, block_mask, query_offsets, key_offsets, key_lengths, page_table)
    ):
        key, addresses = _key(q, k, v, options, return_lse, stream)
    plan = _plans.get(key) if key else None
    if plan and plan.device is nat.current_device():
        out = operands.empty(q, plan.shape, plan.dtype, stream)
        addresses.append(nat.ArrayView.peek(out)[1])
    else:
        call = attention_arguments.checked(q, k, v, options, stream, key_lengths, page_table)
        out, plan, addresses = _plan(call, out, return_lse)
        _hand_over((q, k, v, out), call)
        if key:
            remember(_plans, key, plan)
    lse = operands.empty(q, plan.lse_shape, "float32", stream, for_tma=False) if return_lse else None
    if plan.launch:
        plan.launch(
            addresses, with_batch(nat.ArrayView.of(lse), len(plan.shape) == 3) if return_lse else None, q, stream
        )
    return (out, lse) if return_lse else out


def _hand_over(arrays: Sequence[Any], call: Call) -> None:
    """A launch by addresses does not tell a DLPack array that it runs on the current stream of another array."""
    views = *call[:3], nat.ArrayView.of(arrays[3])
    current = next((each.current_stream for each in views if each.current_stream), None)
    if call.stream is None and current:
        for array, view in zip(arrays, views, strict=True):
            if view.current_stream is None:
                nat.ArrayView.of(array, current())


def _key(q: Any, k: Any, v: Any, options: Options, return_lse: bool, stream: Any) -> tuple[Hashable, list[int]]:
    """What the plan of a call with no other arrays depends on, or None if it is not to be kept, and the addresses."""
    causal, scale, _, align, softcap = options[:5]
    are_plain = type(causal) is bool and type(align) is str and {type(scale), type(softcap)} <= {int, float, type(None)}
    if not are_plain or options.score_args != () or options.mask_args != () or not type(q) is type(k) is type(v):
        return None, []
    try:
        _, addresses, layouts = zip(*(nat.ArrayView.peek(each, stream) for each in (q, k, v)), strict=True)
    except TypeError:  # the checks name the argument that is no array
        return None, []
    if any(address % operands.ALIGNMENT for address in addresses):
        return None, []
    return (layouts, causal, scale, align, softcap, bool(return_lse)), [*addresses]


def _plan(call: Call, out: Any, has_lse: bool) -> tuple[Any, _Plan, list[int]]:
    """The result, the plan, and the addresses that its launch takes."""
    shape, inputs = (*call.q.shape[:3], call.v.shape[3]), call.inputs
    out, view = operands.output(out, call.as_given(shape), call.q.dtype, call.stream, **inputs)
    operands.require_rows(out=view)
    plan = _Plan(None, call.as_given(shape), call.as_given(shape[:3]), call.q.dtype, None)
    if 0 not in shape:
        operands.require_hopper("attention", **inputs, out=view)
        view = with_batch(view, call.is_packed)
        launch = decode_plan.plan(call, view) if decode_plan.suits(call) else attention_plan.plan(call, view, has_lse)
        plan = plan._replace(device=nat.current_device(), launch=launch)
    return out, plan, [each.address for each in (*call[:3], view)]


def block_mask(mask_mod: Any, q: Any, k: Any, mask_args: Sequence[Any] = (), *, stream: Any = None) -> BlockMask:
    """Evaluates `mask_mod` once, for any number of calls of `attention` with the shapes of this `q` and `k`.

    Make it again after the arrays in `mask_args` have changed.
    """
    if mask_mod is None:
        raise operands.OperandError("block_mask needs a device function as `mask_mod`, not None.")
    call = attention_arguments.checked(q, k, k, Options(mask_mod=mask_mod, mask_args=mask_args), stream)
    cells = operands.empty(q, call.cells_shape, "uint8", stream, for_tma=False)
    if 0 not in call.cells_shape:
        mask_plan.fill_cells(call, nat.ArrayView.of(cells))
    return BlockMask(mask_mod, tuple(mask_args), cells, (call.q.shape[2], call.k.shape[2]))


def attention_backward(
    q: Any,
    k: Any,
    v: Any,
    out: Any,
    lse: Any,
    d_out: Any,
    d_lse: Any = None,
    *,
    gradients: Sequence[Any] = (None, None, None),
    stream: Any = None,
    **options: Any,
) -> tuple[Any, Any, Any]:
    """Returns the gradients of `q`, `k` and `v`, given that of `out` and perhaps that of `lse`.

    `out` and `lse` are what `attention` returned with `return_lse=True`, and `options` are its other keywords, except
    those of a cache. `gradients` may hold three arrays to write to.
    """
    if unknown := options.keys() - set(Options._fields):
        raise operands.OperandError(
            f"attention_backward takes no {' or '.join(f'`{name}`' for name in sorted(unknown))}."
        )
    given = Options(**options)
    call = attention_arguments.checked(q, k, v, given, stream)
    call = call._replace(functions=attention_arguments.for_gradients(given, call.functions))
    shape, inputs = (*call.q.shape[:3], call.v.shape[3]), call.inputs
    if 0 in shape and 0 not in call.k.shape:
        raise operands.OperandError("attention_backward needs at least one query. With none, all gradients are zero.")
    for name, array in {"out": out, "lse": lse, "d_out": d_out, "d_lse": d_lse}.items():
        if array is not None or name != "d_lse":
            wanted, dtype = (shape[:3], "float32") if "lse" in name else (shape, call.q.dtype)
            inputs[name] = with_batch(
                operands.view_of_shape(name, array, dtype, call.as_given(wanted), stream), call.is_packed
            )
    operands.require_rows(d_out=inputs["d_out"])
    results = []
    views: dict[str, nat.ArrayView] = {}
    for name, array, like in zip(("d_q", "d_k", "d_v"), gradients, call[:3], strict=True):
        result, view = operands.output(array, call.as_given(like.shape), like.dtype, stream, name, **inputs, **views)
        results.append(result)
        views[name] = with_batch(view, call.is_packed)
    operands.require_rows(**views)
    if 0 not in shape:
        operands.require_hopper("attention_backward", **inputs, **views)
        backward_plan.launch(
            call,
            (inputs["out"], inputs["lse"]),
            (inputs["d_out"], inputs.get("d_lse")),
            [*views.values()],
            bool(given.deterministic),
        )
    return results[0], results[1], results[2]
