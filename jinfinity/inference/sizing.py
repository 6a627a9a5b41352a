"""Estimates the memory of a pass of decoding, and divides the budgets among those who use them."""

import dataclasses
import math

import jax
import numpy as np
from flax import nnx

from jinfinity.checkpoint.safetensors import StoredTensor
from jinfinity.config import Config
from jinfinity.inference.kv_cache import empty_cache
from jinfinity.memory.budgets import Budgets
from jinfinity.models.base import Model
from jinfinity.ops import target
from jinfinity.ops.blockwise import block_side

# What a token takes on the device as it passes through a layer, in multiples of its embedding.
_ACTIVATIONS = 24
# What a recurrent layer adds to that, in multiples of the channels of its convolution.
_RECURRENT_ACTIVATIONS = 12


def with_budgets(config: Config, memory: Budgets) -> Config:
    return dataclasses.replace(config, **memory._asdict())


def reserve_host_memory(config: Config, limits: Budgets, nbytes: int) -> Config:
    """Returns `config` with `nbytes` taken out of its host budget."""
    return dataclasses.replace(config, host_memory=max(limits.host_memory - nbytes, 1))


def longest_pass(model: Model, batch: int, slots: int, device_memory: int, extra: int = 0) -> int:
    """Estimates how many positions a pass can have in a third of the free memory.

    Args:
        extra: What each position takes beside `token_bytes`.
    """
    # The new states of all layers are results, however short the pass is.
    nbytes = (device_memory - state_bytes(model, batch)) // 3
    token = token_bytes(model, batch) + extra
    score = 16 * batch * model.config.heads
    # Attention holds the chunk's scores for every slot, or one block of them if that is less.
    with_all = nbytes // (token + score * slots)
    with_block = (nbytes - score * block_side(target.current().platform) ** 2) // token
    return max(with_all, with_block, 1)


def weight_bytes(model: Model) -> int:
    """The size of the weights in the types of their files, or else in their own."""
    leaves = jax.tree.leaves(nnx.state(model))
    return sum((x.as_stored() if isinstance(x, StoredTensor) else x).nbytes for x in leaves)


def cache_bytes(model: Model, batch: int, slots: int) -> int:
    """The size of the KV cache and the recurrent states, in float32."""
    return sum(x.nbytes for x in jax.tree.leaves(empty_cache(model, batch, slots)))


def state_bytes(model: Model, batch: int) -> int:
    return 4 * batch * sum(map(math.prod, model.state_shapes()))


def token_bytes(model: Model, batch: int) -> int:
    """Estimates the device memory of one position of a pass, without its scores and logits."""
    token = np.zeros((batch, 1), np.int32)
    activations = _ACTIVATIONS * jax.tree.leaves(model.embed(token, token, token[:, 0]))[0].nbytes
    channels = max((x[-1] for x in model.state_shapes()), default=0)
    activations += _RECURRENT_ACTIVATIONS * 4 * batch * channels
    heads = model.config.heads
    # A pass's keys and values are results, so those of all layers are on the device at once.
    qkv = sum(4 * batch * (heads + 2 * kv_heads) * width for kv_heads, width in model.kv_shapes())
    return activations + qkv
