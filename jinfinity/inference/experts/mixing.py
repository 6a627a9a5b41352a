"""Applies a layer's experts one at a time, in whatever order they arrive.

Each *choice*, one token's pick of one expert, gets its own row of terms. A token's terms are summed
at the end, in the order of its choices, so the result does not depend on what was cached.
"""

import functools
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jinfinity.inference.experts.records import Matrices
from jinfinity.memory.device import send
from jinfinity.ops.expert_blocks import Operands, feed_forward
from jinfinity.optim import native

Arrivals = Iterable[tuple[np.ndarray, Matrices]]
"""For each expert, the indices of its choices among all of them, and its matrices."""


def on_host(x: jax.Array, weights: jax.Array, arrivals: Arrivals) -> jax.Array:
    """The mixture by the native kernel, which reads the matrices where the disk put them."""
    tokens, scales = np.asarray(x, np.float32), np.asarray(weights, np.float32)
    active, features = scales.shape[-1], tokens.shape[-1]
    terms = np.zeros((scales.size, features), np.float32)
    for picks, (gate, up, down) in arrivals:
        rows = tokens.reshape(-1, features)[picks // active]
        gates = _project(rows, gate)
        # SiLU, in a form that cannot overflow.
        hidden = gates * (0.5 + 0.5 * np.tanh(0.5 * gates)) * _project(rows, up)
        terms[picks] = _project(hidden * scales.reshape(-1, 1)[picks], down)
    total = terms.reshape(*scales.shape, features).sum(-2).astype(x.dtype)
    return send([total], [x.device])[0]


def on_device(
    x: jax.Array, weights: jax.Array, arrivals: Arrivals, to_device: Callable[[Matrices], Matrices]
) -> jax.Array:
    """The mixture by XLA. It pads an expert's choices to a power of two, to compile less."""
    terms = _no_terms(x, weights)
    for picks, matrices in arrivals:
        height = min(1 << (len(picks) - 1).bit_length(), x.size // x.shape[-1])
        padded = np.full(height, weights.size, np.int32)
        padded[: len(picks)] = picks
        is_sent = isinstance(matrices.gate, np.ndarray)
        matrices = to_device(matrices) if is_sent else matrices
        terms = _with_terms(terms, x, weights, send([padded], [x.device])[0], matrices)
        if is_sent:
            # The host's buffer is about to be reused, and the device has room for one such copy.
            terms.block_until_ready()
    return _total(terms, x)


def scratch_bytes(tokens: int, active: int, features: int, neurons: int) -> int:
    """The memory of the terms, and of the activations if every token chooses the same expert."""
    return 4 * tokens * ((active + 4) * features + 4 * neurons)


def _project(x: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    native.project(result := np.empty((len(x), len(matrix)), np.float32), x, matrix)
    return result


# Its result must lie on the device of the arguments, whose values it does not use.
@functools.partial(jax.jit, keep_unused=True)
def _no_terms(x: jax.Array, weights: jax.Array) -> jax.Array:
    return jnp.zeros((weights.size, x.shape[-1]), jnp.promote_types(x.dtype, jnp.float32))


@functools.partial(jax.jit, donate_argnums=0)
def _with_terms(
    terms: jax.Array, x: jax.Array, weights: jax.Array, picks: jax.Array, matrices: Matrices
) -> jax.Array:
    rows = jnp.take(x.reshape(-1, x.shape[-1]), picks // weights.shape[-1], axis=0, mode="clip")
    scales = jnp.take(weights.reshape(-1), picks, mode="clip")
    new = feed_forward(Operands(rows, picks, scales, *(each.astype(x.dtype) for each in matrices)))
    return terms.at[picks].set(new.astype(terms.dtype), mode="drop")


@jax.jit
def _total(terms: jax.Array, x: jax.Array) -> jax.Array:
    return terms.reshape(*x.shape[:-1], -1, x.shape[-1]).sum(-2).astype(x.dtype)
