"""Trains a small transformer twice, on this package's operators and on PyTorch's, and compares the loss curves."""

import torch
from torch import nn
from torch.nn import functional

from numba_archtarget import kernels

OURS = kernels.matmul, kernels.attention
PYTORCHS = torch.matmul, lambda q, k, v, causal: functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
VOCABULARY = 96


class Block(nn.Module):
    def __init__(self, operators, width, head_size):
        super().__init__()
        self.matmul, self.attention = operators
        self.head_size, shapes = head_size, [(3 * width, width), (width, width), (4 * width, width), (width, 4 * width)]
        self.qkv, self.mix, self.up, self.down = (nn.Parameter(torch.randn(each) / each[1] ** 0.5) for each in shapes)

    def forward(self, x):
        projected = self.matmul(functional.rms_norm(x, x.shape[-1:]), self.qkv.T)
        q, k, v = (each.transpose(1, 2) for each in projected.unflatten(2, (3, -1, self.head_size)).unbind(2))
        x = x + self.matmul(self.attention(q, k, v, True).transpose(1, 2).flatten(2), self.mix.T)
        hidden = functional.gelu(self.matmul(functional.rms_norm(x, x.shape[-1:]), self.up.T))
        return x + self.matmul(hidden, self.down.T)


def losses(operators, steps, width=128, length=128):
    """The model learns to go on with sequences in which each token is the one before plus a stride."""
    torch.manual_seed(0)
    blocks = (Block(operators, width, 64) for _ in range(2))
    model = nn.Sequential(nn.Embedding(VOCABULARY, width), *blocks, nn.Linear(width, VOCABULARY)).cuda()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for _ in range(steps):
        start, stride = torch.randint(VOCABULARY, (32, 1)), torch.randint(1, 6, (32, 1))
        tokens = ((start + stride * torch.arange(length + 1)) % VOCABULARY).cuda()
        with torch.autocast("cuda", torch.bfloat16):
            loss = functional.cross_entropy(model(tokens[:, :-1]).mT, tokens[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield loss.item()


def main(steps=100):
    ours, theirs = (list(losses(operators, steps)) for operators in (OURS, PYTORCHS))
    for step in range(0, steps, 10):
        print(f"step {step:3}: {ours[step]:.4f} with these operators, and {theirs[step]:.4f} with PyTorch's")
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0.01)
    assert ours[-1] < ours[0] / 2
    print("The training is right.")


if __name__ == "__main__":
    main()
