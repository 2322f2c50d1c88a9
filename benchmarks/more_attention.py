"""Attention's other forms beside their peers: `python benchmarks/more_attention.py [GROUP ...]`.

The time of a backward pass is that of both passes less that of the forward pass.
"""

import functools
import itertools
import sys

import attention
import timing
import torch
from torch.nn.attention import flex_attention as flex

import numba_archtarget as nat
from examples import example
from numba_archtarget import kernels

LENGTHS = (1024, 4096, 16384)
VARIANT_SHAPE, WINDOW, SOFTCAP = (2, 16, 8192, 128), 1024, 30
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


def pass_times(ours, theirs, shape):
    """The seconds of both contenders' forward passes, and of their backward passes, once their results agree."""
    sets = timing.rotation(lambda: drawn(*[shape] * 4))
    for result, expected in zip(both_passes(ours, *sets[0]), both_passes(theirs, *sets[0]), strict=True):
        timing.check(result, expected.double(), 8e-3)
    forward = [lambda q, k, v, d_out, function=function: function(q, k, v) for function in (ours, theirs)]
    both = [functools.partial(both_passes, function) for function in (ours, theirs)]
    times = [*timing.seconds(dict(enumerate(forward + both)), sets, calls=4, rounds=7).values()]
    return times[:2], [whole - first for first, whole in zip(times, times[2:], strict=False)]


def backward_rows(head_sizes=(64, 128, 256), deterministic=True):
    ours = functools.partial(kernels.attention, deterministic=deterministic)
    title = "attention, backward" + " in any order" * (not deterministic)
    for head_size, causal, length in itertools.product(head_sizes, (False, True), LENGTHS):
        shape = attention.TOKENS // length, attention.WIDTH // head_size, length, head_size
        contenders = (functools.partial(each, causal=causal) for each in (ours, attention.cudnn))
        work = 10 * attention.TOKENS * attention.WIDTH * length / (2 if causal else 1) / 1e12
        rates = (work / time for time in pass_times(*contenders, shape)[1])
        yield timing.Row(title, f"head {head_size}, {length}{', causal' * causal}", "cuDNN", *rates, "TFLOP/s")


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


def variant_rows():
    """FlexAttention's block mask is made beforehand, and ours in each call."""
    heads, length = VARIANT_SHAPE[1:3]
    slopes = torch.exp2(-8 * torch.arange(1, heads + 1, device="cuda") / heads)
    starts = torch.tensor([700, 2100, 2900, 4500, 5600, 7300], device="cuda")
    documents = torch.bucketize(torch.arange(length, device="cuda"), starts, right=True).int()

    def causal(batch, head, query, key):
        return key <= query

    variants = {
        "causal window of 1024": ({"mask_mod": in_window}, None, lambda b, h, q, k: (k <= q) & (q - k <= WINDOW)),
        "causal, soft cap of 30": (
            {"mask_mod": is_earlier, "softcap": SOFTCAP},
            lambda score, *place: SOFTCAP * torch.tanh(score / SOFTCAP),
            causal,
        ),
        "causal, ALiBi": (
            {"mask_mod": is_earlier, "score_mod": alibi, "score_args": (slopes,)},
            lambda score, b, h, q, k: score + slopes[h] * (k - q),
            causal,
        ),
        "causal, 7 documents": (
            {"mask_mod": in_document, "mask_args": (documents,)},
            None,
            lambda b, h, q, k: (k <= q) & (documents[q] == documents[k]),
        ),
    }
    compiled = torch.compile(flex.flex_attention, dynamic=False)
    for name, (options, score_mod, mask_mod) in variants.items():
        mask = flex.create_block_mask(mask_mod, None, None, length, length)
        theirs = functools.partial(compiled, score_mod=score_mod, block_mask=mask)
        times = pass_times(functools.partial(kernels.attention, **options), theirs, VARIANT_SHAPE)
        for way, pair in zip(("forward", "backward"), times, strict=True):
            yield timing.Row(
                f"attention with functions, {way}", name, "FlexAttention", *(1 / x for x in pair), "calls/s"
            )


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
    "variants": variant_rows,
    "decoding": decoding_rows,
    "training": training_rows,
}

if __name__ == "__main__":
    timing.show(row for group in sys.argv[1:] or GROUPS for row in GROUPS[group]())
