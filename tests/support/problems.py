"""Small models, written as users write them, with no thought of offloading."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import jinfinity as ji
from support.reference import Problem

VOCABULARY, WIDTH = 500, 32


def tokens(step, shape=(2, 5), vocabulary=VOCABULARY):
    return np.random.default_rng(step).integers(vocabulary, size=shape, dtype=np.int32)


def features(step, shape=(4, WIDTH)):
    return np.random.default_rng(step).standard_normal(shape, np.float32)


def normal(seed, *shape):
    return jax.random.normal(jax.random.key(seed), shape) / np.sqrt(WIDTH)


class LinenBlock(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = x + nn.SelfAttention(2, deterministic=True)(nn.LayerNorm()(x))
        hidden = nn.Dropout(0.1, deterministic=False)(nn.gelu(nn.Dense(2 * WIDTH)(x)))
        return x + nn.Dense(WIDTH)(hidden)


class LinenTransformer(nn.Module):
    """It has a tied head, an unused leaf and dropout."""

    @nn.compact
    def __call__(self, ids):
        self.param("unused", nn.initializers.normal(), (7, 3))
        embed = nn.Embed(VOCABULARY, WIDTH)
        x = embed(ids)
        for _ in range(4):
            x = LinenBlock()(x)
        return embed.attend(nn.LayerNorm()(x))


def linen_transformer():
    model = LinenTransformer()

    def loss_fn(params, ids, key):
        logits = model.apply(params, ids[:, :-1], rngs={"dropout": key})
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1:]).mean()
        return loss, {"first": logits[0, 0, :3], "tokens": jnp.asarray(ids.size)}

    return Problem(
        loss_fn,
        lambda: model.init(jax.random.key(0), tokens(0)),
        lambda step: (tokens(step), jax.random.key(step)),
        has_aux=True,
    )


class NnxModel(nnx.Module):
    """It has a tied head under the tiled loss, and a scalar leaf."""

    def __init__(self, rngs):
        self.embed = nnx.Embed(VOCABULARY, WIDTH, rngs=rngs)
        self.ups = nnx.List(nnx.Linear(WIDTH, 63, rngs=rngs) for _ in range(5))
        self.downs = nnx.List(nnx.Linear(63, WIDTH, rngs=rngs) for _ in range(5))
        self.scale = nnx.Param(jnp.ones(()))

    def __call__(self, ids):
        x = self.embed(ids)
        for up, down in zip(self.ups, self.downs, strict=True):
            x = x + down(nnx.relu(up(x)))
        return x * self.scale[...]


def nnx_model():
    graphdef, _ = nnx.split(nnx.eval_shape(lambda: NnxModel(nnx.Rngs(0))))

    def loss_fn(params, ids):
        model = nnx.merge(graphdef, params)
        table = model.embed.embedding[...]
        return ji.cross_entropy(model(ids[:, :-1]), table, ids[:, 1:], block_size=96).mean()

    return Problem(loss_fn, lambda: nnx.state(NnxModel(nnx.Rngs(0))), lambda step: (tokens(step),))


def mlp(layers=8, width=WIDTH, rows=4):
    def init():
        return [{"w": normal(i, width, width), "b": normal(99 + i, width)} for i in range(layers)]

    return Problem(mlp_loss, init, lambda step: (features(step, (rows, width)),))


def odd_shapes():
    """Few of its sizes divide by anything. It has a tied table, stacked layers and a scalar."""

    def init():
        table, layers = normal(0, 101, 22), normal(1, 4, 22, 22)
        return {"table": table, "w": layers, "b": normal(2, 5), "scale": jnp.float32(0.7)}

    def loss_fn(params, ids):
        x = params["table"][ids[:, 0]] + params["b"].sum()
        x, _ = jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w), None), x, params["w"])
        logits = params["scale"] * x @ params["table"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1]).mean(), x[:, 0]

    return Problem(loss_fn, init, lambda step: (tokens(step, (24, 2), 101),), has_aux=True)


def mlp_apply(params, x):
    for layer in params:
        x = jnp.tanh(x @ layer["w"] + layer["b"])
    return x


def mlp_loss(params, x):
    return jnp.square(mlp_apply(params, x) - x).mean()


def on_disk(folder, weight_bytes, **settings):
    """A config with all state on NVMe, and half of the weights' size on the device."""
    tiers = {"nvme_dir": folder, "param_tier": "nvme", "optimizer_tier": "nvme"}
    return ji.Config(**{"device_memory": weight_bytes // 2, **tiers, **settings})
