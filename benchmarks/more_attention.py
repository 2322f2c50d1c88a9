"""Attention's other forms beside their peers: `python benchmarks/more_attention.py [GROUP ...]`.

The time of a backward pass is that of both passes less that of the forward pass.
"""

import functools
import itertools
import math
import random
import sys

import attention
import timing
import torch
from torch.nn.attention import flex_attention as flex

import numba_archtarget as nat
from examples import example
from numba_archtarget import kernels

LENGTHS = (1024, 4096, 16384)
PASSES = {"forward": 4, "backward": 10}  # operations for each query, key and element of a head
VARIANT_SHAPE, WINDOW, SOFTCAP = (2, 16, 8192, 128), 1024, 30
FEW_HEADS = [(1, 2, 8192, 128), (1, 4, 4096, 128), (1, 8, 2048, 128), (2, 4, 4096, 128)]
DECODED = [
    (1, 2048),
    (1, 32768),
    (1, 131_072),
    (4, 8192),
    (7, 20_000),
    (16, 4096),
    (24, 16384),
    (64, 2048),
    (64, 16384),
]


def drawn(*shapes):
    return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]


def both_passes(function, q, k, v, d_out):
    inputs = [each.detach().requires_grad_() for each in (q, k, v)]
    out = function(*inputs)
    return out.detach(), *torch.autograd.grad(out, inputs, d_out)


def pass_times(contenders, shape, key_heads=None):
    """The seconds of each contender's forward pass, and of its backward pass, once all agree with the last one."""
    shared = shape[0], key_heads or shape[1], *shape[2:]
    sets = timing.rotation(lambda: drawn(shape, shared, shared, shape))
    *ours, theirs = (both_passes(each, *sets[0]) for each in contenders)
    for results in ours:
        for result, expected in zip(results, theirs, strict=True):
            timing.check(result, expected.double(), 8e-3)
    forward = [lambda q, k, v, d_out, function=function: function(q, k, v) for function in contenders]
    both = [functools.partial(both_passes, function) for function in contenders]
    times, count = [*timing.seconds(dict(enumerate(forward + both)), sets, calls=4, rounds=7).values()], len(forward)
    return times[:count], [whole - first for first, whole in zip(times, times[count:], strict=False)]


def pass_rows(title, shape, key_heads, causal, deterministic=True):
    """The rows of the forward and of the backward pass."""
    title += " in any order" * (not deterministic)
    ours = functools.partial(kernels.attention, causal=causal, deterministic=deterministic)
    theirs = functools.partial(attention.cudnn, causal=causal, enable_gqa=key_heads < shape[1])
    work = math.prod(shape) * shape[2] / (2 if causal else 1) / 1e12
    name = f"{' x '.join(map(str, shape))}{f', {key_heads} key heads' * (key_heads < shape[1])}{', causal' * causal}"
    return [
        timing.Row(f"{way}{title}", name, "cuDNN", *(factor * work / time for time in times), "TFLOP/s")
        for (way, factor), times in zip(PASSES.items(), pass_times([ours, theirs], shape, key_heads), strict=True)
    ]


def backward_rows(head_sizes=(64, 128, 256), deterministic=True):
    for head_size, causal, length in itertools.product(head_sizes, (False, True), LENGTHS):
        shape = attention.TOKENS // length, attention.WIDTH // head_size, length, head_size
        yield pass_rows("", shape, shape[1], causal, deterministic)[1]


def few_heads_rows():
    for shape, causal, deterministic in itertools.product(FEW_HEADS, (False, True), (True, False)):
        yield pass_rows(" of few heads", shape, shape[1], causal, deterministic)[1]


def untuned_rows(count=24, seed=5):
    """Nothing was tuned on these. Each has 4,096 to 32,768 tokens, and half of them have grouped heads."""
    draw = random.Random(seed)
    for number in range(count):
        length, heads = round(2 ** draw.uniform(9, 14)), draw.choice([8, 12, 16, 24, 32])
        shape = math.ceil(2 ** draw.uniform(12, 14) / length), heads, length, (64, 128)[number % 2]
        yield from pass_rows(", untuned shapes", shape, heads // (1, 4)[number // 4 % 2], number // 2 % 2 == 1)


@nat.jit(device=True, default_bits=32)
def in_window(batch, head, query, key):
    return 0 <= query - key <= WINDOW


@nat.jit(device=True, default_bits=32)
def is_earlier(batch, head, query, key):
    return key <= query


@nat.jit(device=True, default_bits=32)
def in_document(batch, head, query, key, documents):
    return (key <= query) & (documents[query] == documents[key])


@nat.jit(device=True, default_bits=32)
def alibi(score, batch, head, query, key, slopes):
    return score + slopes[head] * (key - query)


@nat.jit(device=True, default_bits=32)
def capped(score, batch, head, query, key):
    return SOFTCAP * math.tanh(score * (1 / SOFTCAP))


@nat.jit(device=True, default_bits=32)
def slope_of_capped(score, batch, head, query, key):
    tanh = math.tanh(score * (1 / SOFTCAP))
    return 1 - tanh * tanh


def variants():
    """By name: our keywords for the mask and for the scores, and FlexAttention's `mask_mod` and `score_mod`."""
    heads, length = VARIANT_SHAPE[1:3]
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device="cuda") / heads)
    starts = torch.tensor([700, 2100, 2900, 4500, 5600, 7300], device="cuda")
    documents = torch.bucketize(torch.arange(length, device="cuda"), starts, right=True).int()

    def causal(batch, head, query, key):
        return key <= query

    return {
        "causal window of 1024": ({"mask_mod": in_window}, {}, lambda b, h, q, k: (k <= q) & (q - k <= WINDOW), None),
        "causal, soft cap of 30": (
            {"mask_mod": is_earlier},
            {"score_mod": capped, "score_grad": slope_of_capped},
            causal,
            lambda score, *place: SOFTCAP * torch.tanh(score / SOFTCAP),
        ),
        "causal, ALiBi": (
            {"mask_mod": is_earlier},
            {"score_mod": alibi, "score_args": (slopes,)},
            causal,
            lambda score, b, h, q, k: score + slopes[h] * (k - q),
        ),
        "causal, 7 documents": (
            {"mask_mod": in_document, "mask_args": (documents,)},
            {},
            lambda b, h, q, k: (k <= q) & (documents[q] == documents[k]),
            None,
        ),
    }


def variant_rows():
    """FlexAttention's block mask is made beforehand. Ours is too, or else is made in each call."""
    compiled, length = torch.compile(flex.flex_attention, dynamic=False), VARIANT_SHAPE[2]
    q, k = drawn(VARIANT_SHAPE, VARIANT_SHAPE)
    for name, (mask, scores, mask_mod, score_mod) in variants().items():
        masks = {"block_mask": {"block_mask": kernels.block_mask(q=q, k=k, **mask)}, "mask_mod": mask}
        ours = [functools.partial(kernels.attention, **each, **scores) for each in masks.values()]
        block_mask = flex.create_block_mask(mask_mod, None, None, length, length)
        theirs = functools.partial(compiled, score_mod=score_mod, block_mask=block_mask)
        for way, times in zip(PASSES, pass_times([*ours, theirs], VARIANT_SHAPE), strict=True):
            for keyword, time in zip(masks, times, strict=False):
                yield timing.Row(f"{way} with {keyword}", name, "FlexAttention", 1 / time, 1 / times[-1], "calls/s")


def decoding_rows(page_size=16):
    """One query, with 32 heads on 8 key heads of 128. The paged cache is the same memory, with its pages shuffled."""
    for batch, keys in DECODED:
        sets = timing.rotation(functools.partial(drawn, (batch, 32, 1, 128), *[(batch, 8, keys, 128)] * 2))
        lengths = torch.full((batch,), keys, dtype=torch.int32, device="cuda")
        table = torch.randperm(batch * keys // page_size, device="cuda").int().view(batch, -1)

        def as_pages(cache):
            return cache.view(-1, page_size, 8, 128).transpose(1, 2)

        def paged(q, k, v, lengths=lengths, table=table):
            return kernels.attention(q, as_pages(k), as_pages(v), key_lengths=lengths, page_table=table)

        def cudnn(q, k, v):
            return attention.cudnn(q, k, v, causal=False, enable_gqa=True)

        q, k, v = sets[0]
        timing.check(kernels.attention(q, k, v), cudnn(q, k, v).double(), 8e-3)
        gathered = (as_pages(each)[table].transpose(1, 2).flatten(2, 3) for each in (k, v))
        timing.check(paged(q, k, v), cudnn(q, *gathered).double(), 8e-3)
        times = timing.seconds({"decoding": kernels.attention, "decoding, paged": paged, "cuDNN": cudnn}, sets)
        rates = {name: 2e-12 * k.nbytes / time for name, time in times.items()}
        for work in ("decoding", "decoding, paged"):
            yield timing.Row(work, f"{batch} x {keys}", "cuDNN", rates[work], rates["cuDNN"], "TB/s")
        torch.cuda.empty_cache()


def training_rows(batch=2, length=4096, width=4096):
    """Both passes of the example's block in bf16, compiled. PyTorch's attention is cuDNN's."""
    names, steps = example("training"), {}
    for whose, operators in {"ours": names["OURS"], "theirs": (torch.matmul, attention.cudnn)}.items():
        torch.manual_seed(0)
        with torch.device("cuda"):
            block = names["Block"](operators, width, 128).bfloat16()

        def step(x, d_out, block=block, compiled=torch.compile(block, fullgraph=True)):  # noqa: B008
            return torch.autograd.grad(compiled(x), [*block.parameters()], d_out)

        steps[whose] = step
    sets = [drawn(*[(batch, length, width)] * 2)]
    for result, expected in zip(*(step(*sets[0]) for step in steps.values()), strict=True):
        timing.check(result, expected.double(), 2e-2)
    rates = (batch * length / time for time in timing.seconds(steps, sets, calls=2).values())
    yield timing.Row("training step of a block", f"{batch} x {length} x {width}", "PyTorch", *rates, "tokens/s")


GROUPS = {
    "wide": lambda: itertools.starmap(attention.measure, itertools.product([256], (False, True), LENGTHS)),
    "backward": backward_rows,
    "any-order": functools.partial(backward_rows, [128], deterministic=False),
    "few-heads": few_heads_rows,
    "untuned": untuned_rows,
    "variants": variant_rows,
    "decoding": decoding_rows,
    "training": training_rows,
}

if __name__ == "__main__":
    timing.show(row for group in sys.argv[1:] or GROUPS for row in GROUPS[group]())
