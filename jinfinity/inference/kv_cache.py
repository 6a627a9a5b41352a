"""The KV cache: the keys and values of earlier tokens, and attention over them.

Each layer has one array of keys and one of values, `[batch, kv_heads, slots, head_width]`. Prompts
are padded on the left, so every row writes its next token to the same slot. A table gives the
position of the token in each slot, and is negative for padding and for slots not yet written. For
prompts of three tokens and of one, with room for two more, it is

    [[ 0,  1,  2, -1, -1],
     [-2, -1,  0, -1, -1]]

A forward pass only reads the cache. It returns the new keys and values for its caller to store.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jinfinity.models.base import Model
from jinfinity.ops.attention import portable_attention
from jinfinity.ops.blockwise import Source
from jinfinity.ops.scores import Labels, Scoring


def empty_cache(model: Model, batch: int, slots: int) -> list[list[np.ndarray]]:
    """Returns each layer's keys and values, as zeros that take no memory."""
    shapes = [(batch, heads, slots, width) for heads, width in model.kv_shapes()]
    return [[np.broadcast_to(np.float32(0), shape) for _ in range(2)] for shape in shapes]


class KVCache:
    """The cache as one traced forward pass sees it.

    Args:
        layers: Each layer's cached keys and values.
        positions: The positions of the new tokens, `[batch, length]`.
        slots: The position of the token in each slot, `[batch, slots]`.

    Attributes:
        updates: The keys and then the values of the new tokens, for each layer so far.
    """

    def __init__(
        self, layers: Sequence[Sequence[jax.Array]], positions: jax.Array, slots: jax.Array
    ) -> None:
        self._layers = iter(layers)
        self._positions = positions
        self._slots = slots
        self.updates: list[jax.Array] = []

    def attend(
        self,
        queries: jax.Array,
        keys: jax.Array,
        values: jax.Array,
        *,
        window: int | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        relative_bias: jax.Array | None = None,
    ) -> jax.Array:
        """Computes the next layer's causal attention over the cached tokens and the new ones.

        The options are those of `jinfinity.attention`. The cache is read where it lies, since
        joining it to the new tokens would copy it for every token.
        """
        old = next(self._layers)
        new = [keys.swapaxes(1, 2), values.swapaxes(1, 2)]
        self.updates += new
        scale = queries.shape[-1] ** -0.5 if scale is None else scale
        scoring = Scoring(scale=scale, causal=True, window=window, soft_cap=soft_cap)
        sources = [self._source(old, self._slots), self._source(new, self._positions)]
        return portable_attention(scoring, queries, sources, relative_bias)

    def _source(self, arrays: Sequence[jax.Array], positions: jax.Array) -> Source:
        places = Labels(self._positions, positions)
        # All tokens are in segment 0, and a negative position gives the id of padding.
        segments = Labels(*(jnp.minimum(x, 0) for x in places))
        return Source(arrays[0], arrays[1], places, segments)
