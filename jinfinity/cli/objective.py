"""The loss and the optimizer that the commands train with."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jinfinity.cli.settings import Settings


def loss_of(graphdef: Any) -> Callable[[Any, jax.Array], jax.Array]:
    return lambda params, batch: nnx.merge(graphdef, params).loss(batch)


def optimizer_of(settings: Settings) -> optax.GradientTransformation:
    def warm_up(count: jax.Array) -> jax.Array:
        done = (count + 1).astype(jnp.float32) / settings.warmup_steps
        return settings.learning_rate * jnp.minimum(done, 1)

    adamw = optax.adamw(
        warm_up if settings.warmup_steps else settings.learning_rate,
        weight_decay=settings.weight_decay,
        mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
    )
    if not settings.clip_norm:
        return adamw
    return optax.chain(optax.clip_by_global_norm(settings.clip_norm), adamw)
