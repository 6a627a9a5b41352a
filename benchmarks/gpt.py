"""The GPT that the benchmarks train: 86M parameters at its default size, with an untied head."""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

SEQUENCE, VOCABULARY, HEAD_SIZE = 512, 512, 64


class Block(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        batch, length, width = x.shape
        qkv = nn.Dense(3 * width)(nn.LayerNorm()(x)).reshape(batch, length, 3, -1, HEAD_SIZE)
        q, k, v = qkv.transpose(2, 0, 3, 1, 4)
        scores = q @ k.swapaxes(-1, -2) / np.sqrt(HEAD_SIZE)
        attention = jax.nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf))
        x = x + nn.Dense(width)((attention @ v).transpose(0, 2, 1, 3).reshape(x.shape))
        return x + nn.Dense(width)(nn.gelu(nn.Dense(4 * width)(nn.LayerNorm()(x))))


class GPT(nn.Module):
    layers: int = 12
    width: int = 768
    remat: bool = False

    @nn.compact
    def __call__(self, ids: jax.Array) -> jax.Array:
        x = nn.Embed(VOCABULARY, self.width)(ids[:, :-1])
        x += self.param("positions", nn.initializers.normal(0.02), (SEQUENCE, self.width))[
            : x.shape[1]
        ]
        for index in range(self.layers):
            x = (nn.remat(Block) if self.remat else Block)(name=f"block_{index}")(x)
        logits = nn.Dense(VOCABULARY, use_bias=False)(nn.LayerNorm()(x))
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()


def batch(tokens: int) -> np.ndarray:
    shape = (max(tokens // SEQUENCE, 1), min(tokens, SEQUENCE) + 1)
    return np.random.default_rng(0).integers(VOCABULARY, size=shape, dtype=np.int32)


def optimizer(*, clip: bool) -> optax.GradientTransformation:
    adamw = optax.adamw(1e-4, weight_decay=0.01)
    return optax.chain(optax.clip_by_global_norm(1.0), adamw) if clip else adamw


def problem(*, tokens: int, clip: bool, config: dict[str, Any], **size: int) -> tuple[Any, ...]:
    """The arguments of `jinfinity.plan`, of which an engine takes all but the last."""
    import jinfinity as ji

    model, ids = GPT(**size), batch(tokens)
    init = functools.partial(model.init, jax.random.key(0), ids)
    return model.apply, init, optimizer(clip=clip), ji.Config(**config), ids
