"""Attention and its gradients in float64, with NumPy."""

import numpy as np


def dense(q, k, v, visible=True, scale=None, change=lambda scores: (scores, 1), d_out=None, d_lse=0):
    """The result and the log-sum-exp, and with `d_out` the three gradients. `change` gives scores and their slopes."""
    group, scale = q.shape[1] // k.shape[1], q.shape[3] ** -0.5 if scale is None else scale
    q, k, v = q.astype(np.float64), *(each.astype(np.float64).repeat(group, 1) for each in (k, v))
    scores, slopes = change(q @ k.swapaxes(2, 3) * scale)
    scores = np.where(visible, scores, -np.inf)
    lse = np.logaddexp.reduce(scores, 3, keepdims=True)
    weights = np.exp(scores - np.where(np.isinf(lse), 0, lse))
    out = weights @ v
    if d_out is None:
        return out, lse[..., 0]
    d_out = d_out.astype(np.float64)
    mean = (d_out * out).sum(3, keepdims=True) - np.expand_dims(d_lse, -1)
    d_products = weights * (d_out @ v.swapaxes(2, 3) - mean) * slopes * scale
    by_query_head = d_products.swapaxes(2, 3) @ q, weights.swapaxes(2, 3) @ d_out
    return out, lse[..., 0], d_products @ k, *(x.reshape(len(x), -1, group, *x.shape[2:]).sum(2) for x in by_query_head)


def band(queries, keys, causal=False, window=None, align="start"):
    distance = np.arange(keys) - np.arange(queries)[:, None] - (keys - queries) * (align == "end")
    left, right = (np.inf if side in (None, -1) else side for side in window or (None, None))
    return (distance >= -left) & (distance <= (0 if causal else right))


def assert_near(result, expected, roundings=2):
    """Each row by itself, so that one wrong key in one row shows. A row that should be zero must be."""
    error = np.linalg.norm(result.astype(np.float64) - expected, axis=-1)
    sizes = np.linalg.norm(expected, axis=-1)
    rounding = 2.0**-11 if result.dtype == np.float16 else 2.0**-8
    assert (error <= roundings * rounding * (sizes + sizes.mean() * (roundings > 2))).all(), (
        error / sizes.mean()
    ).max()
