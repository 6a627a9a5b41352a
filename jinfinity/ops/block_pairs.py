"""Loops over the pairs of a block of queries and a block of keys that a mask may let through.

With three blocks of each, a causal mask gives

    (0, 0)  (1, 0) (1, 1)  (2, 0) (2, 1) (2, 2)

The pairs are counted while tracing, so the loop has a known length: a GPU runs it without waiting
for the host, and a plan prices the pairs that it visits. Only positions and segment ids, which are
data, put a conditional in it.

Nothing is padded. The last block of an odd length ends at the end, and what it shares with the
block before it is masked.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinfinity.ops.scores import Labels, Scoring

_State = TypeVar("_State")
_Result = TypeVar("_Result")


class Block(NamedTuple):
    """The tokens from `number * size` on, out of `length`."""

    number: jax.Array
    size: int
    length: int

    def take(self, array: jax.Array, axis: int = -2) -> jax.Array:
        axis %= array.ndim
        return lax.dynamic_slice_in_dim(
            array, self._start(), self.size, axis, allow_negative_indices=False
        )

    def put(self, array: jax.Array, part: jax.Array) -> jax.Array:
        return lax.dynamic_update_slice_in_dim(
            array, part, self._start(), array.ndim - 2, allow_negative_indices=False
        )

    def indices(self) -> jax.Array:
        return self._start() + lax.iota(jnp.int32, self.size)[None]

    def segments(self, ids: jax.Array | None) -> jax.Array:
        """Its segment ids, which are negative for the tokens of the block before it."""
        own = jnp.int32(0) if ids is None else self.take(ids, 1)
        return jnp.where(self.indices() >= self.number * self.size, own, -1)

    def _start(self) -> jax.Array:
        return jnp.minimum(self.number * self.size, self.length - self.size)


class Pair(NamedTuple):
    """One turn of the loop.

    Attributes:
        is_live: Whether any of its queries may see any of its keys, or None if that is certain.
    """

    queries: Block
    keys: Block
    positions: Labels
    segments: Labels | None
    is_live: jax.Array | None

    def unless_masked(self, step: Callable[[_Result], _Result], parts: _Result) -> _Result:
        """`step(parts)`, or `parts` as they are if the whole pair is masked."""
        if self.is_live is None:
            return step(parts)
        return lax.cond(self.is_live, step, lambda same: same, parts)


def over_pairs(
    visit: Callable[[_State, Pair], _State],
    state: _State,
    lengths: tuple[int, int],
    side: int,
    scoring: Scoring,
    positions: Labels | None,
    segments: Labels | None,
) -> _State:
    """Passes `state` through `visit` for each pair.

    Args:
        lengths: How many queries and keys there are.
        side: The most queries in a block. If there are fewer, a block has more keys.
        positions: By default the keys count from 0, and the queries end where they do.
    """
    queries, keys = lengths
    height = _even_size(queries, side)
    width = _even_size(keys, side * side // height if queries < side else height)
    rows, columns = -(-queries // height), -(-keys // width)
    shift = keys - queries

    def span(row: Any) -> tuple[Any, Any]:
        """The first and last block of keys for a block of queries, in NumPy or in JAX."""
        if positions is not None:
            return 0 * row, 0 * row + columns - 1
        start = row * height + shift
        edges = (start - scoring.behind, start + height - 1 + scoring.ahead)
        first, last = (x.clip(0, keys - 1) // width for x in edges)
        return first, last

    firsts, lasts = span(np.arange(rows))
    count = int((lasts - firsts + 1).sum())
    is_live = None
    if count > 1 and (positions is not None or segments is not None):
        is_live = _live_pairs((height, width), scoring, positions, segments)

    def turn(carry: Any, _: None) -> tuple[Any, None]:
        state, row, column = carry
        left, top = Block(row, height, queries), Block(column, width, keys)
        places = Labels(left.indices() + shift, top.indices())
        if positions is not None:
            places = Labels(left.take(positions.queries, 1), top.take(positions.keys, 1))
        ids = None
        if segments is not None or queries % height or keys % width:
            query_ids, key_ids = segments or (None, None)
            ids = Labels(left.segments(query_ids), top.segments(key_ids))
        live = None if is_live is None else is_live[row, column]
        state = visit(state, Pair(left, top, places, ids, live))
        ends_row = column == span(row)[1]
        return (state, row + ends_row, jnp.where(ends_row, span(row + 1)[0], column + 1)), None

    return lax.scan(turn, (state, jnp.int32(0), jnp.int32(firsts[0])), length=count)[0][0]


def _even_size(length: int, most: int) -> int:
    """The size of the fewest equal blocks that cover `length`, as a multiple of 16 if it can be."""
    count = -(-length // most)
    return min(-(-length // (16 * count)) * 16, most, length)


def _live_pairs(
    sizes: tuple[int, int], scoring: Scoring, positions: Labels | None, segments: Labels | None
) -> jax.Array:
    """Whether each pair may have a visible key in any row, going by its blocks' ranges."""

    def ranges(labels: Labels) -> list[jax.Array]:
        ends = []
        for array, size, new_axis in zip(labels, sizes, (2, 1), strict=True):
            padded = jnp.pad(array, ((0, 0), (0, -array.shape[1] % size)), mode="edge")
            blocks = jnp.expand_dims(padded.reshape(len(array), -1, size), new_axis)
            # Padding must not widen the range of the segments beside it.
            counts = blocks >= 0 if labels is segments else None
            ends += [blocks.min(-1, initial=np.iinfo(np.int32).max, where=counts), blocks.max(-1)]
        return ends

    live = jnp.bool_(True)
    for labels, behind, ahead in ((positions, scoring.behind, scoring.ahead), (segments, 0, 0)):
        if labels is not None:
            low_query, high_query, low_key, high_key = ranges(labels)
            live &= (low_query - behind <= high_key) & (high_query + ahead >= low_key)
    return live.any(0)
