"""Runs each token through only its own experts, in blocks of tokens that chose the same one.

A *choice* is one token's pick of one expert. The choices are sorted by expert, and each expert's
run of them is cut into blocks: the tallest as often as it fills, and then the lowest that holds the
rest. With heights of 2 and 4, and the choices of 6 tokens that pick two experts each:

    expert 0    tokens 0 1 2 3 4 5    blocks [0 1 2 3] [4 5]
    expert 1    tokens 1 2 5          block  [1 2 5 -]
    expert 2    none                  no block
    expert 3    tokens 0 3 4          block  [0 3 4 -]

For each height, a loop takes a few blocks a turn. It gathers their tokens and their experts'
matrices, multiplies them, and adds the results to the tokens' rows. The routing changes only the
number of turns, so no token is dropped, and memory is the same if all of them choose one expert.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jinfinity.core.boxes import Shape

_CPU_HEIGHTS = (1, 8, 32, 64, 96, 128, 160, 192, 256, 512)
# Each height is a loop to compile, which pays only from this many multiply-adds in a product.
_WORTH_MORE_LOOPS = 1 << 24
_MOST_HEIGHTS = 5
_LOWEST, _TALLEST = 16, 2048
_ROWS_IN_A_TURN = 16384


class Operands(NamedTuple):
    """The arrays of `routed_experts`, which documents them."""

    x: jax.Array
    choices: jax.Array
    weights: jax.Array
    gate: jax.Array
    up: jax.Array
    down: jax.Array


class Blocking(NamedTuple):
    """The heights that blocks may have, in rising order, and the most blocks in one turn."""

    heights: tuple[int, ...]
    lanes: int

    @classmethod
    def suiting(cls, platform: str, tokens: int, active: int, gate: Shape) -> "Blocking":
        """The blocking for one device's `tokens`, which each choose `active` experts.

        A CPU is short of arithmetic, so it takes one block at a time and pads little. An
        accelerator pays for each launch and for each copy of a matrix, so it takes tall blocks,
        and as many as make a layer about six turns of batched products.
        """
        load = -(-tokens * active // gate[0])
        height = min(max(1 << (load - 1).bit_length(), _LOWEST), _TALLEST, tokens)
        if platform != "cpu":
            return cls((height,), min(_ROWS_IN_A_TURN // height, max(-(-gate[0] // 4), active)))
        if load * math.prod(gate) < _WORTH_MORE_LOOPS:
            return cls((height,), 1)
        useful = {min(x, tokens) for x in _CPU_HEIGHTS if load / 8 < x <= max(1.5 * load, 128)}
        return cls(tuple(sorted(useful or _CPU_HEIGHTS[-1:])[-_MOST_HEIGHTS:]), 1)


class _Blocks(NamedTuple):
    """The blocks of one turn. A row or a block that is only padding has an index out of range.

    Attributes:
        experts: The expert of each block, `[lanes]`. With one lane, no array has that axis.
        choices: Each row's index among all the choices, `[lanes, height]`.
        tokens: Each row's token, in the same shape.
    """

    experts: jax.Array
    choices: jax.Array
    tokens: jax.Array

    @property
    def indices(self) -> tuple[jax.Array | None, ...]:
        """For each of the `Operands`, the indices that these blocks take along its first axis."""
        return self.tokens, None, self.choices, self.experts, self.experts, self.experts

    def take(self, operands: Operands) -> Operands:
        rows = _rows(operands.x, self.tokens), _rows(operands.weights, self.choices)
        matrices = (jnp.take(x, self.experts, axis=0, mode="clip") for x in operands[3:])
        return Operands(rows[0], self.choices, rows[1], *matrices)


def forward(blocking: Blocking, *arrays: jax.Array) -> jax.Array:
    """The weighted sum of each token's experts, in at least float32. It takes the `Operands`."""
    operands = _flattened(Operands(*arrays))

    def visit(blocks: _Blocks, total: jax.Array) -> jax.Array:
        return _added(total, blocks.tokens, feed_forward(blocks.take(operands)))

    total = _over_blocks(visit, _wide_zeros(operands.x), Operands(*arrays), blocking)
    return total.reshape(arrays[0].shape)


def backward(
    blocking: Blocking, wanted: Sequence[int], cotangent: jax.Array, *arrays: jax.Array
) -> list[jax.Array]:
    """The cotangents of the `wanted` operands, in at least float32. Each block is recomputed."""
    operands = _flattened(Operands(*arrays))
    seeds = cotangent.reshape(operands.x.shape)

    def visit(blocks: _Blocks, totals: list[jax.Array]) -> list[jax.Array]:
        taken = blocks.take(operands)
        at = functools.partial(with_changes, lambda *xs: feed_forward(Operands(*xs)), taken, wanted)
        terms = jax.vjp(at, *(taken[i] for i in wanted))[1](_rows(seeds, blocks.tokens))
        return list(map(_added, totals, (blocks.indices[i] for i in wanted), terms))

    zeros = [_wide_zeros(operands[i]) for i in wanted]
    totals = _over_blocks(visit, zeros, Operands(*arrays), blocking)
    return [total.reshape(arrays[i].shape) for i, total in zip(wanted, totals, strict=True)]


def with_changes(
    fn: Callable[..., Any], args: Sequence[Any], positions: Sequence[int], *changed: Any
) -> Any:
    """`fn` on `args`, of which `changed` replace those at these `positions`."""
    return fn(*(dict(enumerate(args)) | dict(zip(positions, changed, strict=True))).values())


def feed_forward(block: Operands) -> jax.Array:
    """The weighted results of a block's tokens, which all go through its one expert."""
    gate, up = (jnp.einsum("...rd,...fd->...rf", block.x, x) for x in (block.gate, block.up))
    # With the weights applied before the last product, the backward pass need not repeat that one.
    hidden = (jax.nn.silu(gate) * up * block.weights[..., None]).astype(block.x.dtype)
    return jnp.einsum("...rf,...df->...rd", hidden, block.down)


def _over_blocks(
    visit: Callable[[_Blocks, Any], Any], state: Any, operands: Operands, blocking: Blocking
) -> Any:
    """Folds `visit` over the blocks, a turn at a time."""
    experts, active = len(operands.gate), operands.choices.shape[-1]
    choices = operands.choices.reshape(-1)
    choices = jnp.where(choices < 0, experts, choices)
    order = jnp.argsort(choices).astype(jnp.int32)
    loads = jnp.zeros_like(choices, shape=experts).at[choices].add(1, mode="drop")
    stops = jnp.cumsum(loads)
    tallest = blocking.heights[-1]
    rests = loads % tallest

    def turn(height: int, lanes: int, counts: jax.Array, index: Any, state: Any) -> Any:
        numbers = index if lanes == 1 else index * lanes + jnp.arange(lanes, dtype=jnp.int32)
        ends = jnp.cumsum(counts)
        expert = (jnp.expand_dims(numbers, -1) >= ends).sum(-1, dtype=jnp.int32)
        firsts = stops - (loads if height == tallest else rests) - (ends - counts) * height
        start = _rows(firsts, expert) + numbers * height
        places = start[..., None] + lax.broadcasted_iota(
            jnp.int32, (*start.shape, height), start.ndim
        )
        is_real = places < _rows(stops, expert)[..., None]
        picked = jnp.where(is_real, _rows(order, places), choices.size)
        return visit(_Blocks(expert, picked, picked // active), state)

    for lower, height in zip((0, *blocking.heights), blocking.heights, strict=False):
        counts = ((lower < rests) & (rests <= height)) + loads // tallest * (height == tallest)
        most = min(choices.size, choices.size // height + experts)
        # The copies of the matrices are at most half the size of all, unless one turn is enough.
        lanes = (
            most if most <= min(blocking.lanes, experts) else min(blocking.lanes, -(-experts // 2))
        )
        step = functools.partial(turn, height, lanes, counts)
        if most == lanes > 1:
            state = step(jnp.int32(0), state)
        else:
            state = lax.fori_loop(0, -(-counts.sum(dtype=jnp.int32) // lanes), step, state)
    return state


def _flattened(operands: Operands) -> Operands:
    """The operands with one axis of tokens, and one of choices."""
    *shape, features = operands.x.shape
    x = operands.x.reshape(math.prod(shape), features)
    return operands._replace(x=x, weights=operands.weights.reshape(-1))


def _rows(array: jax.Array, indices: jax.Array) -> jax.Array:
    """The rows at `indices`, and zeros for those that are out of range."""
    return jnp.take(array, indices, axis=0, mode="fill", fill_value=0)


def _added(total: jax.Array, indices: Any, terms: jax.Array) -> jax.Array:
    return total.at[indices].add(
        terms.astype(total.dtype), mode="drop", wrap_negative_indices=False
    )


def _wide_zeros(array: jax.Array) -> jax.Array:
    # Zeros that are made from an operand vary as it does in `shard_map`.
    return jnp.zeros_like(array, jnp.promote_types(array.dtype, jnp.float32))
