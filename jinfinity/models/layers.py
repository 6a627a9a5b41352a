"""The families' shared layers. Weights have PyTorch's shapes, so loading transposes nothing."""

import abc
import functools

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jinfinity.core.errors import Error
from jinfinity.models.base import Model
from jinfinity.ops.attention import attention
from jinfinity.ops.fused import kernel_name
from jinfinity.ops.kernels import Call
from jinfinity.ops.losses import cross_entropy
from jinfinity.ops.scores import Scoring

causal_attention = functools.partial(attention, causal=True)
"""Self-attention over whole sequences, where decoding has `KVCache.attend`."""


class CausalLM(Model):
    """A decoder-only model, which can be trained to predict the next token."""

    @abc.abstractmethod
    def hidden(self, tokens: jax.Array) -> jax.Array:
        """Returns the final hidden states of whole sequences, `[batch, seq, features]`."""

    def __call__(self, tokens: jax.Array) -> jax.Array:
        """Returns logits `[batch, seq, vocabulary]` for tokens `[batch, seq]`."""
        self._check_tokens(tokens, targets=0)
        return project(self.hidden(without_padding(tokens, self.vocab_size)), self.head())

    def loss(self, tokens: jax.Array) -> jax.Array:
        """Returns the mean next-token loss of tokens `[batch, seq + 1]`.

        Negative tokens at the end of a row, such as -100, are padding and do not count. With no
        token that counts, the mean is NaN and its gradient is zero, as in PyTorch.
        """
        self._check_tokens(tokens, targets=1)
        hidden = self.hidden(without_padding(tokens, self.vocab_size)[:, :-1])
        labels = jnp.asarray(tokens[:, 1:], jnp.int32)
        total = cross_entropy(hidden, self.head(), labels).sum()
        count = (labels >= 0).sum(dtype=total.dtype)
        return jnp.where(count > 0, total / jnp.maximum(count, 1), jnp.nan)

    def attention_kernel(self, length: int, dtype: DTypeLike) -> str:
        """Returns the name of the kernel that attention uses here in training."""
        config = self.config
        scoring = Scoring(scale=config.head_width**-0.5, causal=True)
        is_grouped = config.heads > config.kv_heads
        return kernel_name(Call(scoring, length, config.head_width, jnp.dtype(dtype), is_grouped))

    def _check_tokens(self, tokens: jax.Array, targets: int) -> None:
        if tokens.ndim != 2 or not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise Error(
                f"The model got {tokens.dtype} tokens of shape {tokens.shape}. "
                "Pass integers of shape [batch, length]."
            )
        if not 1 <= tokens.shape[1] - targets <= self.context_length:
            raise Error(
                f"The model got rows of {tokens.shape[1]} tokens, and its context is "
                f"{self.context_length}. Pass {1 + targets} to {self.context_length + targets}."
            )


def without_padding(tokens: jax.Array, vocab_size: int) -> jax.Array:
    """Returns tokens `[batch, seq]` in which 0 replaces the negative ones that end a row.

    A causal model's earlier positions do not see those. A negative token before a real one leaves
    the model without an input that it needs, so it stays, and `Embedding` gives NaN for it. Tokens
    in NumPy are known before the model runs, and get an `Error` instead.
    """
    if isinstance(tokens, np.ndarray):
        if (highest := tokens.max(initial=0)) >= vocab_size:
            raise Error(f"The model got the token {highest}. Use 0 to {vocab_size - 1}.")
        if ((tokens[:, :-1] < 0) & (tokens[:, 1:] >= 0)).any():
            raise Error(
                "The model got a negative token before a real one, but it can only pad the end of "
                "a row. To leave other tokens out of the loss, pass the real ones to "
                "model(tokens), and mask the losses of its logits."
            )
    tokens = jnp.asarray(tokens, jnp.int32)
    following = jnp.concatenate([tokens[:, 1:], tokens[:, -1:]], axis=1)
    return jnp.where((tokens < 0) & (following < 0), 0, tokens)


class Embedding(nnx.Module):
    """A table with one row for each token or position. An index outside it gives NaN."""

    def __init__(self, rows: int, features: int, std: float, rngs: nnx.Rngs) -> None:
        self.weight = normal((rows, features), std, rngs)

    def __call__(self, indices: jax.Array) -> jax.Array:
        table = self.weight[...]
        # JAX would count a negative index from the end.
        inside = jnp.where(indices < 0, table.shape[0], jnp.asarray(indices, jnp.int32))
        return jnp.take(table, inside, axis=0)

    def lookup_on_host(self, indices: np.ndarray) -> np.ndarray:
        """Gathers rows with NumPy. Of a lazy table, only those rows are read."""
        table = self.weight.get_value()
        rows, inverse = np.unique(indices, return_inverse=True)
        found = np.stack([np.asarray(table[int(row)], np.float32) for row in rows])
        return found[inverse.reshape(indices.shape)]


class Linear(nnx.Module):
    def __init__(self, inputs: int, outputs: int, bias: bool, std: float, rngs: nnx.Rngs) -> None:
        self.weight = normal((outputs, inputs), std, rngs)
        self.bias = constant(outputs, 0) if bias else None

    def __call__(self, x: jax.Array) -> jax.Array:
        y = project(x, self.weight[...])
        return y if self.bias is None else y + self.bias[...][None, None]


class RMSNorm(nnx.Module):
    def __init__(self, features: int, eps: float) -> None:
        self.eps = eps
        self.weight = constant(features, 1)

    def __call__(self, x: jax.Array) -> jax.Array:
        wide = x.astype(jnp.float32)
        unit = wide * jax.lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + self.eps)
        return unit.astype(x.dtype) * self.weight[...][None, None]


def normal(shape: tuple[int, ...], std: float, rngs: nnx.Rngs) -> nnx.Param:
    return nnx.Param(std * jax.random.normal(rngs.params(), shape, jnp.float32))


def constant(features: int, value: float) -> nnx.Param:
    return nnx.Param(jnp.full(features, value, jnp.float32))


def project(x: jax.Array, weight: jax.Array) -> jax.Array:
    """Computes `x @ weight.T` as one 2-D product, whose gradient takes XLA fewer copies."""
    rows = jax.lax.dot_general(x.reshape(-1, x.shape[-1]), weight, (((1,), (1,)), ((), ())))
    return rows.reshape(*x.shape[:-1], -1)
