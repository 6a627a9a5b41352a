"""The loss and the optimizer that the commands train with."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from jinfinity.training.settings import Settings


def loss_of(graphdef: nnx.GraphDef) -> Callable[[nnx.State, jax.Array], jax.Array]:
    """Returns the mean next-token loss as a function of the weights and a batch."""
    return lambda params, batch: nnx.merge(graphdef, params).loss(batch)


def optimizer_of(settings: Settings) -> optax.GradientTransformation:
    """Returns AdamW with its learning-rate schedule, after gradient clipping if that is on."""
    warmup, end = settings.warmup_steps, settings.decay_end

    def rate(count: jax.Array) -> jax.Array:
        step = (count + 1).astype(jnp.float32)
        rise = step / max(warmup, 1)
        if settings.warmup == "log" and warmup > 1:
            rise = jnp.log(step) / math.log(warmup)
        scale = jnp.minimum(rise, 1)
        if end is not None:
            done = jnp.clip((step - 1 - warmup) / max(end - warmup, 1), 0, 1)
            fall = done if settings.decay == "linear" else (1 - jnp.cos(jnp.pi * done)) / 2
            scale *= 1 - (1 - settings.final_ratio) * fall
        return settings.learning_rate * scale

    adamw = optax.adamw(
        rate if warmup or end else settings.learning_rate,
        settings.adam_b1,
        settings.adam_b2,
        settings.adam_eps,
        weight_decay=settings.weight_decay,
        mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
    )
    if not settings.clip_norm:
        return adamw
    return optax.chain(optax.clip_by_global_norm(settings.clip_norm), adamw)


def with_state_of(
    first: optax.GradientTransformation, optimizer: optax.GradientTransformation
) -> optax.GradientTransformation:
    """Returns `optimizer` with its state in the tree of `first`, whose checkpoints it then reads.

    Clipping and a schedule each change that tree, but it holds only Adam's state and its count.
    """

    def is_adam(node: Any) -> bool:
        return isinstance(node, optax.ScaleByAdamState)

    def arranged(state: Any, target: optax.GradientTransformation, params: Any) -> Any:
        adam = next(filter(is_adam, jax.tree.leaves(state, is_adam)))
        like = jax.eval_shape(target.init, params)
        return jax.tree.map(lambda x: adam if is_adam(x) else adam.count, like, is_leaf=is_adam)

    def update(gradient: Any, state: Any, params: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(gradient, arranged(state, optimizer, params), params)
        return updates, arranged(state, first, params)

    return optax.GradientTransformation(first.init, update)
