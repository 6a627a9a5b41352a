"""Portable attention: FlashAttention's algorithm (Dao et al., 2022) in plain JAX.

The forward pass visits pairs of a block of queries and a block of keys. For each query it keeps the
largest score so far, the sum of exponentials relative to it, and the weighted sum of values. It
saves only the result and the logsumexp, from which the backward pass computes the weights again.

Inside, queries are `[batch, kv_heads, group, length, width]`. Only the length is ever cut, so the
batch and the heads can stay sharded.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jinfinity.ops.block_pairs import Pair, over_pairs
from jinfinity.ops.scores import Labels, Scoring

# The running maximum starts finite, so that a query that sees no key never computes inf - inf.
_LOWEST = -1e30


class Source(NamedTuple):
    """Keys and values of `[batch, kv_heads, length, width]`, and how queries are placed to them."""

    keys: jax.Array
    values: jax.Array
    positions: Labels | None = None
    segments: Labels | None = None


# Under `jit`, equal layers share one trace, and with it one derivative rule and one executable.
@functools.partial(jax.jit, static_argnums=(0, 1))
def blockwise_attention(
    scoring: Scoring,
    side: int,
    queries: jax.Array,
    sources: Sequence[Source],
    bias: jax.Array | None = None,
) -> jax.Array:
    """Attention of queries `[batch, length, heads, width]` to the keys of all the `sources`.

    Args:
        side: The most queries in a block.
        bias: The relative bias, `[heads, 2 * reach + 1]`.
    """
    batch, length, heads, _ = queries.shape
    groups = (sources[0].keys.shape[1], heads // sources[0].keys.shape[1])
    grouped = queries.swapaxes(1, 2).reshape(batch, *groups, length, -1)
    table = None if bias is None else bias.astype(_wide(queries)).reshape(*groups, -1)
    mixed = _attend(scoring, side, grouped, list(sources), table)
    return mixed.reshape(batch, heads, length, -1).swapaxes(1, 2)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _attend(*args: Any) -> jax.Array:
    return _forward(*args)[0]


def _forward(
    scoring: Scoring, side: int, queries: jax.Array, sources: list[Source], bias: jax.Array | None
) -> tuple[jax.Array, Any]:
    def visit(source: Source, running: list[jax.Array], pair: Pair) -> list[jax.Array]:
        def step(parts: list[jax.Array]) -> list[jax.Array]:
            peak, total, mixed = parts
            products = _with_keys(pair.queries.take(queries), pair.keys.take(source.keys))
            scores = scoring.scores(products, bias, pair.positions, pair.segments)
            higher = jnp.maximum(peak, scores.max(-1, keepdims=True))
            weights, fading = jnp.exp(scores - higher), jnp.exp(peak - higher)
            total = total * fading + weights.sum(-1, keepdims=True)
            mixed = mixed * fading + _over_keys(weights, pair.keys.take(source.values))
            return [higher, total, mixed]

        parts = pair.unless_masked(step, [pair.queries.take(x) for x in running])
        return list(map(pair.queries.put, running, parts))

    # Zeros that are made from the queries have their sharding, and vary as they do in `shard_map`.
    zeros = jnp.zeros_like(queries[..., :1], _wide(queries))
    running = [zeros + _LOWEST, zeros, jnp.repeat(zeros, sources[0].values.shape[-1], -1)]
    for source in sources:
        running = _loop(visit, running, scoring, side, queries, source)
    peak, total, mixed = running
    total = jnp.where(total == 0, 1, total)
    result = (mixed / total).astype(queries.dtype)
    return result, (queries, sources, bias, result, peak + jnp.log(total))


def _backward(scoring: Scoring, side: int, saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
    queries, sources, bias, result, logsumexp = saved
    wide = _wide(queries)
    # The weighted mean of the weights' cotangents, which softmax's derivative subtracts.
    mean = (result.astype(wide) * cotangent.astype(wide)).sum(-1, keepdims=True)

    def visit(source: Source, sums: list[Any], pair: Pair) -> list[Any]:
        def step(parts: list[Any]) -> list[Any]:
            rows, seeds = pair.queries.take(queries), pair.queries.take(cotangent)
            keys, values = pair.keys.take(source.keys), pair.keys.take(source.values)
            score = functools.partial(
                scoring.scores, positions=pair.positions, segments=pair.segments
            )
            scores, pull_back = jax.vjp(score, _with_keys(rows, keys), bias)
            weights = jnp.exp(scores - pair.queries.take(logsumexp))
            d_scores = weights * (_with_keys(seeds, values) - pair.queries.take(mean))
            d_products, d_bias = pull_back(d_scores)
            terms = [_over_keys(d_products, keys), _over_queries(d_products, rows)]
            return jax.tree.map(jnp.add, parts, [*terms, _over_queries(weights, seeds), d_bias])

        blocks = (pair.queries, pair.keys, pair.keys)
        parts = [block.take(x) for block, x in zip(blocks, sums[:3], strict=True)]
        *parts, d_bias = pair.unless_masked(step, [*parts, sums[3]])
        return [*(b.put(x, y) for b, x, y in zip(blocks, sums[:3], parts, strict=True)), d_bias]

    d_queries, d_bias = jax.tree.map(lambda x: jnp.zeros_like(x, wide), (queries, bias))
    d_sources = []
    for source in sources:
        sums = [d_queries, *(jnp.zeros_like(x, wide) for x in source[:2]), d_bias]
        d_queries, d_keys, d_values, d_bias = _loop(visit, sums, scoring, side, queries, source)
        d_sources.append(Source(d_keys.astype(queries.dtype), d_values.astype(queries.dtype)))
    return d_queries.astype(queries.dtype), d_sources, d_bias


_attend.defvjp(_forward, _backward)


def _loop(
    visit: Any, state: list[Any], scoring: Scoring, side: int, queries: jax.Array, source: Source
) -> list[Any]:
    lengths = (queries.shape[-2], source.keys.shape[-2])
    step = functools.partial(visit, source)
    return over_pairs(step, state, lengths, side, scoring, source.positions, source.segments)


def _wide(array: jax.Array) -> jnp.dtype:
    return jnp.promote_types(array.dtype, jnp.float32)


def _with_keys(rows: jax.Array, keys: jax.Array) -> jax.Array:
    return jnp.einsum("bhgqd,bhkd->bhgqk", rows, keys, preferred_element_type=_wide(keys))


def _over_keys(weights: jax.Array, keys: jax.Array) -> jax.Array:
    narrow = weights.astype(keys.dtype)
    return jnp.einsum("bhgqk,bhkd->bhgqd", narrow, keys, preferred_element_type=weights.dtype)


def _over_queries(weights: jax.Array, rows: jax.Array) -> jax.Array:
    # In this order, the CPU transposes the small operand and not the weights.
    narrow = weights.astype(rows.dtype)
    sums = jnp.einsum("bhgqd,bhgqk->bhdk", rows, narrow, preferred_element_type=weights.dtype)
    return sums.swapaxes(2, 3)
