"""`kernels.attention` beside cuDNN's, through PyTorch: `python benchmarks/attention.py`."""

import functools
import itertools

import timing
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from numba_archtarget import kernels

TOKENS = 16384  # batch x sequence
WIDTH = 2048  # heads x head size
CHECKED_ROWS = 1024


def cudnn(q, k, v, causal, enable_gqa=False):
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=enable_gqa)


def check(q, k, v, causal):
    """Compares the last rows of the last head with float64."""
    out = kernels.attention(q, k, v, causal, out=torch.full_like(q, torch.nan))
    q, k, v = (each[-1, -1].double() for each in (q, k, v))
    scores = q[-CHECKED_ROWS:] @ k.T / q.shape[1] ** 0.5
    if causal:
        scores += torch.full_like(scores, -torch.inf).triu(len(k) - len(scores) + 1)
    timing.check(out[-1, -1, -CHECKED_ROWS:], scores.softmax(1) @ v, 4e-3)


def measure(head_size, causal, length):
    shape = TOKENS // length, WIDTH // head_size, length, head_size
    sets = timing.rotation(lambda: [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in "qkv"])
    check(*sets[0], causal)
    contenders = {"ours": kernels.attention, "cuDNN": cudnn}
    times = timing.seconds({name: functools.partial(each, causal=causal) for name, each in contenders.items()}, sets)
    work = 4 * TOKENS * WIDTH * length / (2 if causal else 1) / 1e12
    name = f"head {head_size}, {length}{', causal' * causal}"
    return timing.Row("attention", name, "cuDNN", work / times["ours"], work / times["cuDNN"], "TFLOP/s")


def rows():
    return itertools.starmap(measure, itertools.product((64, 128), (False, True), (1024, 4096, 16384)))


if __name__ == "__main__":
    timing.show(rows())
