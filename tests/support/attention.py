"""Attention by its definition, with every score in memory, and random inputs for it."""

import jax
import jax.numpy as jnp
import numpy as np


def plain_attention(
    queries,
    keys,
    values,
    relative_bias=None,
    *,
    causal=False,
    window=None,
    segment_ids=None,
    positions=None,
    scale=None,
    soft_cap=None,
):
    def pair(given):
        left, right = given if isinstance(given, tuple) else (given, given)
        return left[:, None, :, None], right[:, None, None, :]

    _, length, heads, width = queries.shape
    count = keys.shape[1]
    keys, values = (jnp.repeat(x, heads // x.shape[2], 2) for x in (keys, values))
    scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys) * (scale or width**-0.5)
    if soft_cap:
        scores = soft_cap * jnp.tanh(scores / soft_cap)
    if positions is None:
        positions = (np.arange(count - length, count)[None], np.arange(count)[None])
    distance = np.subtract(*pair(positions))
    if relative_bias is not None:
        reach = relative_bias.shape[1] // 2
        scores += relative_bias[
            np.arange(heads)[:, None, None], distance.clip(-reach, reach) + reach
        ]
    visible = ((distance >= 0) | (not causal)) & (abs(distance) < (window or np.inf))
    if segment_ids is not None:
        left, right = pair(segment_ids)
        visible = visible & (left == right) & (right >= 0)
    weights = jax.nn.softmax(jnp.where(visible, scores, -1e30)) * visible
    return jnp.einsum("bhqk,bkhd->bqhd", weights, values)


def inputs(length, key_length=None, *, batch=2, heads=4, kv_heads=2, width=8, dtype=np.float32):
    rng = np.random.default_rng(length)
    sizes = [(length, heads), *[(key_length or length, kv_heads)] * 2]
    return [rng.normal(size=(batch, *size, width)).astype(dtype) for size in sizes]


def packed(length, batch=2):
    """Segment ids that differ between rows, which end in padding."""
    ids = np.sort(np.random.default_rng(length).integers(0, 5, (batch, length)), axis=1)
    return np.where(ids == 4, -1, ids).astype(np.int32)


def with_gradients(fn):
    """Makes `fn` return its result, and the gradient for each argument."""

    def run(*arrays):
        result, pull_back = jax.vjp(fn, *arrays)
        seed = jnp.cos(jnp.arange(result.size, dtype=jnp.float32)).reshape(result.shape)
        return result, *pull_back(seed.astype(result.dtype))

    return jax.jit(run)


def assert_all_close(actual, expected, atol=2e-5):
    for ours, theirs in zip(actual, expected, strict=True):
        atol_here = atol * max(np.abs(theirs).max(), 1)
        np.testing.assert_allclose(np.float32(ours), theirs, atol=atol_here, equal_nan=False)
