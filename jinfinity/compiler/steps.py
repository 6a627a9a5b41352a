"""Steps: operations that are resized to run on one tile of an axis.

To support a new primitive, give it labels in `axes.py` or in `_LABELS`. If it depends on where the
tile lies, as `iota` does, also add a function to `_TILED`.
"""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jinfinity.compiler import axes, slicing
from jinfinity.compiler.axes import Labels, MixedError, Position, Positions
from jinfinity.compiler.graph import Op, Value
from jinfinity.core import compat
from jinfinity.core.boxes import Shape, whole

Placed = tuple[Value, Position | None]
"""A value's tile along the axis at a position, or else the whole value."""


class Tile(NamedTuple):
    """The `rows` slices from `start` on, of an axis that has `size` of them."""

    size: int
    rows: int
    start: Any

    def shape(self, shape: Shape, position: Position) -> Shape:
        axis = position.axis
        return (*shape[:axis], shape[axis] // self.size * self.rows, *shape[axis + 1 :])

    def cut(self, array: Any, position: Position) -> jax.Array:
        split = jnp.reshape(array, split_shape(array.shape, position, self.size))
        part = lax.dynamic_slice_in_dim(split, self.start, self.rows, position.axis + 1)
        return part.reshape(self.shape(array.shape, position))


def split_shape(shape: Shape, position: Position, size: int) -> Shape:
    """`shape` with three axes for that at `position`, of which the followed one is the second."""
    axis, stride = position
    return (*shape[:axis], shape[axis] // (size * stride), size, stride, *shape[axis + 1 :])


class Step(NamedTuple):
    """An operation on one tile. `apply` takes the `Tile` and the operands."""

    op: Op
    inputs: Positions
    outputs: Positions
    apply: Callable[..., Sequence[Any]]

    @property
    def reads(self) -> list[Placed]:
        return list(zip(self.op.inputs, self.inputs, strict=True))

    @property
    def writes(self) -> list[Placed]:
        return list(zip(self.op.outputs, self.outputs, strict=True))


def operands(steps: Sequence[Step]) -> list[Placed]:
    """What `steps` take from elsewhere, in order of first use."""
    made = {x for step in steps for x in step.writes}
    return list(dict.fromkeys(x for step in steps for x in step.reads if x not in made))


def run(
    steps: Iterable[Step], tile: Tile, given: Mapping[Placed, Any], wanted: Iterable[Placed]
) -> list[Any]:
    """Runs `steps` in JAX, on one tile."""
    env = dict(given)

    def read(value: Value, position: Position | None) -> Any:
        if (value, position) in env:
            return env[value, position]
        return tile.cut(read(value, None), position) if position else value.constant

    for step in steps:
        results = step.apply(tile, *(read(*x) for x in step.reads))
        env.update(zip(step.writes, results, strict=True))
    return [read(*x) for x in wanted]


def resizing(op: Op, given: Positions, size: int) -> Step:
    """The step of an operation with no body, from a position in an operand or in its result."""
    count = len(op.inputs)
    if op.name == "reshape" and op.params["dimensions"] is None:
        old, new = op.inputs[0].shape, op.outputs[0].shape
        before, after = given
        after = axes.reshaped(old, new, before, size) if before else after
        assert after is not None
        positions: Positions = [before or axes.reshaped(new, old, after, size), after]
    elif op.name in _LABELS:
        positions = axes.matched(_LABELS[op.name](op), given)
    else:
        raise MixedError
    if not all(positions[count:]):
        raise MixedError
    apply = _TILED.get(op.name, _resized)
    return Step(op, positions[:count], positions[count:], functools.partial(apply, op, positions))


def summing(op: Op, given: Positions) -> Step | None:
    """The step of an operation that sums over the axis, or None if `op` is not one."""
    if op.name == "reduce_sum":
        summed = [tuple(op.params["axes"])]
    elif op.name == "dot_general":
        summed = [tuple(each) for each in op.params["dimension_numbers"][0]]
    else:
        return None
    if not any(x and x.axis in each for x, each in zip(given, summed, strict=True)):
        return None
    labels = [
        [each.index(axis) if axis in each else None for axis in range(len(value.shape))]
        for value, each in zip(op.inputs, summed, strict=True)
    ]
    return plain(op)._replace(inputs=axes.matched(labels, given))


def plain(op: Op) -> Step:
    """The step of an operation that is the same in every tile."""

    def apply(_: Tile, *args: Any) -> list[Any]:
        return compat.bind(op.primitive, op.params, op.origin, args)

    return Step(op, [None] * len(op.inputs), [None] * len(op.outputs), apply)


def _resized(op: Op, positions: Sequence[Any], tile: Tile, *args: Any) -> list[Any]:
    names = ("shape", "new_sizes", "limit_indices", "slice_sizes")
    sizes = {x: tile.shape(op.params[x], positions[-1]) for x in names if x in op.params}
    return compat.bind(op.primitive, {**op.params, **sizes}, op.origin, args)


def _gather(op: Op, positions: Sequence[Any], tile: Tile, *args: Any) -> list[Any]:
    sizes = op.params["slice_sizes"]
    sizes = sizes if positions[1] else tile.shape(sizes, positions[0])
    return compat.bind(op.primitive, {**op.params, "slice_sizes": sizes}, op.origin, args)


def _iota(op: Op, positions: Sequence[Any], tile: Tile) -> list[Any]:
    result, axis, position = op.outputs[0], op.params["dimension"], positions[0]
    counts = lax.iota(result.dtype, result.shape[axis])
    if axis == position.axis:
        counts = tile.cut(counts, position._replace(axis=0))
    return [lax.broadcast_in_dim(counts, tile.shape(result.shape, position), (axis,))]


def _random_bits(op: Op, positions: Sequence[Any], tile: Tile, key: jax.Array) -> list[Any]:
    result, position = op.outputs[0], positions[1]
    words: list[Any] = slicing.index_words(result.shape, whole(result.shape))
    words[position.axis] = tile.cut(words[position.axis], position._replace(axis=1))
    return [slicing.hash_indices(key, *words, dtype=result.dtype)]


def _generator_labels(op: Op) -> Labels:
    if any(value.shape for value in op.inputs) or not slicing.can_push(op):
        raise MixedError
    return [*([] for _ in op.inputs), range(len(op.outputs[0].shape))]


def _gather_labels(op: Op) -> Labels:
    """For the axes that a lookup takes all of, or that are batched as in `take_along_axis`.

    The indices alone are not followed, since every tile would add to all of a table's gradient.
    """
    numbers, sizes = op.params["dimension_numbers"], op.params["slice_sizes"]
    table, indices, result = (value.shape for value in (*op.inputs, *op.outputs))
    batch = [axis for axis in range(len(result)) if axis not in numbers.offset_dims]
    shared = {i: batch[i] for i in numbers.start_indices_batching_dims}
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    kept = zip((i for i in range(len(table)) if i not in dropped), numbers.offset_dims, strict=True)
    in_table = {
        i: axis for i, axis in kept if sizes[i] == table[i] and i not in numbers.start_index_map
    }
    in_table.update(zip(numbers.operand_batching_dims, shared.values(), strict=True))
    in_indices = list(map(shared.get, range(len(indices))))
    in_result = [axis if axis in in_table.values() else None for axis in range(len(result))]
    return [list(map(in_table.get, range(len(table)))), in_indices, in_result]


def _convolution_labels(op: Op) -> Labels:
    if op.params["batch_group_count"] > 1:
        raise MixedError
    numbers = op.params["dimension_numbers"]
    batch = (numbers.lhs_spec[0], None, numbers.out_spec[0])
    return [[0 if i == axis else None for i in range(len(numbers.lhs_spec))] for axis in batch]


_LABELS: dict[str, Callable[[Op], Labels]] = {
    **axes.LABELS,
    "conv_general_dilated": _convolution_labels,
    "gather": _gather_labels,
    "iota": _generator_labels,
    "random_bits": _generator_labels,
}
_TILED: dict[str, Callable[..., list[Any]]] = {
    "gather": _gather,
    "iota": _iota,
    "random_bits": _random_bits,
}
