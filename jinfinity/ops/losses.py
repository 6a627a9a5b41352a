"""Cross-entropy that never holds the logits of the whole vocabulary."""

import jax
import jax.numpy as jnp

from jinfinity.core.errors import Error

_Running = tuple[jax.Array, jax.Array, jax.Array]
"""The largest logit so far, the sum of exponentials relative to it, and the label's logit."""


def cross_entropy(
    hidden: jax.Array, table: jax.Array, labels: jax.Array, *, block_size: int = 2048
) -> jax.Array:
    """Computes softmax cross-entropy from hidden states, without holding all the logits.

    It equals `optax.softmax_cross_entropy_with_integer_labels(hidden @ table.T, labels)`, but
    visits the vocabulary in blocks with a running logsumexp, and recomputes each block's logits
    in the backward pass. The engine streams `table` by the same blocks.

    Args:
        hidden: Final hidden states, `[..., features]`.
        table: The output projection or tied embedding, `[vocabulary, features]`. Transpose the
            kernel of a Flax `Dense`.
        labels: Integer targets, `[...]`. A negative label is ignored, and its loss is 0. A label
            beyond the vocabulary gives NaN.
        block_size: How many rows of `table` are in a block.

    Returns:
        The float32 loss for each label, in the shape of `labels`. For the mean over the labels
        that count, as PyTorch takes it, divide its sum by their number.

    Example:
        hidden = jnp.ones((2, 16, 64))
        embedding = jnp.ones((50_000, 64))
        labels = jnp.zeros((2, 16), jnp.int32)
        loss = jinfinity.cross_entropy(hidden, embedding, labels).sum() / (labels >= 0).sum()
    """
    if table.ndim != 2 or hidden.shape != (*labels.shape, table.shape[1]):
        raise Error(
            f"cross_entropy got hidden {hidden.shape}, table {table.shape} and labels "
            f"{labels.shape}. Pass [..., features], [vocabulary, features] and [...]; "
            "transpose a head of shape [features, vocabulary]."
        )
    if not jnp.issubdtype(labels.dtype, jnp.integer) or block_size < 1:
        raise Error(
            f"cross_entropy got {labels.dtype} labels and block_size={block_size}. "
            "Pass integer labels and a block_size from 1 up."
        )
    labels = jnp.asarray(labels, jnp.int32)

    @jax.checkpoint
    def visit(running: _Running, block: tuple[jax.Array, jax.Array]) -> tuple[_Running, None]:
        peak, total, picked = running
        rows, first = block
        logits = jnp.einsum("...d,vd->...v", hidden, rows, preferred_element_type=jnp.float32)
        # The result does not depend on the peak, which only keeps the exponentials in range.
        higher = jax.lax.stop_gradient(jnp.maximum(peak, logits.max(-1)))
        total = total * jnp.exp(peak - higher) + jnp.exp(logits - higher[..., None]).sum(-1)
        columns = jax.lax.broadcasted_iota(jnp.int32, logits.shape, labels.ndim)
        picked += jnp.where(columns == (labels - first)[..., None], logits, 0).sum(-1)
        return (higher, total, picked), None

    vocabulary, features = table.shape
    count, rest = divmod(vocabulary, block_size)
    edge = count * block_size
    zeros = jnp.zeros(labels.shape, jnp.float32)
    running = (zeros - jnp.inf, zeros, zeros)
    if count:
        stacked = table[:edge].reshape(count, block_size, features)
        firsts = jnp.arange(0, edge, block_size, dtype=jnp.int32)
        running, _ = jax.lax.scan(visit, running, (stacked, firsts))
    if rest:
        running, _ = visit(running, (table[edge:], jnp.int32(edge)))
    peak, total, picked = running
    loss = jnp.where(labels < vocabulary, peak - picked + jnp.log(total), jnp.nan)
    return jnp.where(labels < 0, 0, loss)
