"""Computes a slice of a value without the whole, by pushing the slice back through its producers.

A *box* is a start and a stop on every axis. Each primitive has a rule that says which boxes of its
inputs a box of its result needs, and how to compute the result from them. `walk` applies the rules
backwards until the caller says to stop, usually at the stored weights. `take` then adds the small
operations to a graph, inputs first.

For example, take a LoRA weight with W of shape (6, 8), A of (6, 2) and B of (2, 8):

    P = A @ B
    S = W + P
    V = S.T

To compute `V[0:4, 3:6]`:

    transpose      V[0:4, 3:6]  needs  S[3:6, 0:4]
    add            S[3:6, 0:4]  needs  W[3:6, 0:4] and P[3:6, 0:4]
    dot_general    P[3:6, 0:4]  needs  A[3:6, 0:2] and B[0:2, 0:4]

So the new graph is `(W[3:6, 0:4] + A[3:6, :] @ B[:, 0:4]).T`, and no array of (6, 8) ever exists.

The same mechanism gives one layer of a stacked leaf, a cast of all weights, the tiles of a large
matrix, and streamed initialisation. To support a new primitive, add a function to `_RULES`.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.random import threefry2x32_p
from jax.typing import DTypeLike

from jinfinity.compiler.graph import Builder, Op, Value, constant
from jinfinity.core import compat
from jinfinity.core.boxes import Box, Shape, along, extents, volume, whole, within

Span = tuple[int, int]
"""A start and a stop on one axis."""

Part = tuple[Value, Box]
"""One box of one value."""


class SliceRule(NamedTuple):
    """The boxes of inputs that a box of a result needs, and how to compute it from them."""

    parts: Sequence[Part]
    build: Callable[[Builder, Sequence[Value]], Value]


ELEMENTWISE = frozenset(
    """
    abs acos acosh add add_any and asin asinh atan atan2 atanh cbrt ceil clamp clz complex conj
    convert_element_type copy cos cosh digamma div eq erf erf_inv erfc exp exp2 expm1 floor fma ge
    gt imag integer_pow is_finite le lgamma log log1p log2 logistic lt max min mul name ne neg
    nextafter not one_minus_square or population_count pow real reduce_precision rem round rsqrt
    select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sqrt square stop_gradient sub tan tanh xor
    """.split()  # noqa: SIM905
)


def is_elementwise(op: Op) -> bool:
    if op.name == "bitcast_convert_type":
        return op.inputs[0].shape == op.outputs[0].shape
    return op.name in ELEMENTWISE


def can_push(op: Op) -> bool:
    """Whether there is a rule for pushing a slice through `op`."""
    if op.name == "random_bits":
        return compat.has_counter_bits(op.inputs[0].dtype, op.params, op.origin)
    if op.name == "reshape" and op.params["dimensions"] is not None:
        return False
    if op.name == "gather" and not _is_table_lookup(op):
        return False
    return (op.name in _RULES or is_elementwise(op)) and op.outputs[0].size > 0


def push(op: Op, box: Box) -> SliceRule:
    """How to compute `box` of the result of an `op` that `can_push` accepts."""
    if box == whole(op.outputs[0].shape) and op.name != "slice":
        parts = [(value, whole(value.shape)) for value in op.inputs]
        return SliceRule(parts, lambda builder, inputs: builder.add(op, inputs)[0])
    return _RULES.get(op.name, _elementwise)(op, box)


def walk(
    root: Part, expand: Callable[[Value, Box], SliceRule | None]
) -> Iterator[tuple[Part, SliceRule | None]]:
    """Yields each part that `root` needs, with its rule, once and after the parts that it needs.

    The walk goes no further back where `expand` returns None.
    """
    expanded: dict[Part, SliceRule | None] = {}
    stack = [(root, False)]
    while stack:
        part, is_ready = stack.pop()
        if is_ready:
            yield part, expanded[part]
        elif part not in expanded:
            rule = expanded[part] = expand(*part)
            stack.append((part, True))
            stack.extend((need, False) for need in reversed(rule.parts if rule else ()))


def take(
    builder: Builder,
    root: Part,
    expand: Callable[[Value, Box], SliceRule | None],
    fetch: Callable[[Value, Box], Value],
) -> Value:
    """Adds the operations that compute `root`. `fetch` gives the parts where `expand` stops."""
    taken: dict[Part, Value] = {}
    for part, rule in walk(root, expand):
        if rule is None:
            taken[part] = fetch(*part)
        else:
            taken[part] = rule.build(builder, [taken[need] for need in rule.parts])
    return taken[root]


def slab(value: Value, axis: int, span: Span) -> Box:
    """The box that has `span` of one axis of `value`, and all of its other axes."""
    return along(whole(value.shape), axis, *span)


def crop(builder: Builder, value: Value, box: Box) -> Value:
    """Adds a static slice of `value`."""
    if box == whole(value.shape):
        return value
    starts, stops = zip(*box, strict=True)
    return builder.call(lax.slice, value, start_indices=starts, limit_indices=stops)


def dynamic_crop(builder: Builder, value: Value, box: Box) -> Value:
    """Adds a slice whose corner is an operand, so that slices of one size share an executable."""
    if box == whole(value.shape):
        return value
    corner = constant([start for start, _ in box], np.int32)
    return builder.call(lax.dynamic_slice, value, corner, slice_sizes=extents(box))


def join(builder: Builder, values: Sequence[Value], axis: int) -> Value:
    return values[0] if len(values) == 1 else builder.call(_concatenate, *values, axis=axis)


def reshape(builder: Builder, value: Value, shape: Shape) -> Value:
    return builder.call(lax.reshape, value, new_sizes=shape)


def _concatenate(*arrays: jax.Array, axis: int) -> jax.Array:
    return lax.concatenate(arrays, axis)


def _same_op(op: Op, box: Box, boxes: Sequence[Box], **params: Any) -> SliceRule:
    parts = list(zip(op.inputs, boxes, strict=True))
    return SliceRule(parts, lambda builder, xs: builder.resized(op, xs, extents(box), **params))


def _unbroadcast(shape: Shape, spans: Sequence[Span]) -> Box:
    return tuple((0, 1) if size == 1 else span for size, span in zip(shape, spans, strict=False))


def _elementwise(op: Op, box: Box) -> SliceRule:
    return _same_op(op, box, [_unbroadcast(value.shape, box) for value in op.inputs])


def _broadcast(op: Op, box: Box) -> SliceRule:
    spans = [box[axis] for axis in op.params["broadcast_dimensions"]]
    return _same_op(op, box, [_unbroadcast(op.inputs[0].shape, spans)], shape=extents(box))


def _transpose(op: Op, box: Box) -> SliceRule:
    return _same_op(op, box, [tuple(box[axis] for axis in np.argsort(op.params["permutation"]))])


def _rev(op: Op, box: Box) -> SliceRule:
    source = box
    for axis in op.params["dimensions"]:
        size = op.inputs[0].shape[axis]
        start, stop = box[axis]
        source = along(source, axis, size - stop, size - start)
    return _same_op(op, box, [source])


def _slice(op: Op, box: Box) -> SliceRule:
    strides = tuple(map(int, op.params["strides"] or (1,) * len(box)))
    corner = map(int, op.params["start_indices"])
    source = tuple(
        (first + start * stride, first + (stop - 1) * stride + 1)
        for first, stride, (start, stop) in zip(corner, strides, box, strict=True)
    )
    if volume(source) == volume(box):
        return SliceRule([(op.inputs[0], source)], lambda _, inputs: inputs[0])
    return _same_op(op, box, [source], start_indices=(0,) * len(box), limit_indices=extents(source))


def _concatenation(op: Op, box: Box) -> SliceRule:
    axis = op.params["dimension"]
    parts = []
    offset = 0
    for value in op.inputs:
        start, stop = max(box[axis][0] - offset, 0), min(box[axis][1] - offset, value.shape[axis])
        if start < stop:
            parts.append((value, along(box, axis, start, stop)))
        offset += value.shape[axis]
    return SliceRule(parts, lambda builder, inputs: join(builder, inputs, axis))


def _stack(op: Op, box: Box) -> SliceRule:
    axis = op.params["axis"]
    parts = [(value, box[:axis] + box[axis + 1 :]) for value in op.inputs[slice(*box[axis])]]
    return SliceRule(parts, lambda builder, inputs: builder.resized(op, inputs, extents(box)))


def _reshape(op: Op, box: Box) -> SliceRule:
    """A box of a reshaped array need not be a box of the original, so this may take more and crop.

    The axes pair up in groups of equal size. In each group the box is rounded up to a contiguous
    range of flat indices, and the source is the smallest contiguous box of the input around that.
    """
    old, new = op.inputs[0].shape, op.outputs[0].shape
    source: Box = ()
    rounded: Box = ()
    flat_source: Box = ()
    flat_rounded: Box = ()
    for olds, news in _groups(old, new):
        cover, span = _cover(*_flat_span(box[news], new[news]), new[news])
        needs, needed_span = _cover(*span, old[olds])
        source += needs
        rounded += cover
        flat_source += (needed_span,)
        flat_rounded += (span,)

    def build(builder: Builder, inputs: Sequence[Value]) -> Value:
        value = inputs[0]
        if flat_source != flat_rounded:
            value = reshape(builder, value, extents(flat_source))
            value = crop(builder, value, within(flat_rounded, flat_source))
        return crop(builder, reshape(builder, value, extents(rounded)), within(box, rounded))

    return SliceRule([(op.inputs[0], source)], build)


def _groups(old: Shape, new: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes of `old` and `new` that hold the same elements."""
    olds, news = (
        {math.prod(shape[:axis]): axis for axis in range(len(shape) + 1)} for shape in (old, new)
    )
    ends = [(olds[size], news[size]) for size in sorted(olds.keys() & news.keys())]
    for (a, b), (c, d) in itertools.pairwise([(0, 0), *ends]):
        yield slice(a, c), slice(b, d)


def _flat_span(box: Box, shape: Shape) -> Span:
    first = last = 0
    for (start, stop), size in zip(box, shape, strict=True):
        first, last = first * size + start, last * size + stop - 1
    return first, last + 1


def _cover(start: int, stop: int, shape: Shape) -> tuple[Box, Span]:
    """The smallest contiguous box of `shape` around a flat span, and that box's own span."""
    box = whole(shape)
    for axis, size in enumerate(shape):
        stride = math.prod(shape[axis + 1 :])
        first, last = start // stride % size, (stop - 1) // stride % size
        box = along(box, axis, first, last + 1)
        if first != last:
            break
    return box, _flat_span(box, shape)


def dot_axes(op: Op, operand: int) -> dict[int, int]:
    """Maps each axis of an operand of `dot_general` that is not contracted to the result's axis."""
    contracting, batch = (axes[operand] for axes in op.params["dimension_numbers"])
    free = [x for x in range(len(op.inputs[operand].shape)) if x not in (*contracting, *batch)]
    # The result has the batch axes, then the left operand's free axes, then the right one's.
    first = len(op.outputs[0].shape) - len(free) if operand else len(batch)
    return {x: i for i, x in enumerate(batch)} | {x: i for i, x in enumerate(free, first)}


def _dot(op: Op, box: Box) -> SliceRule:
    boxes = []
    for operand, value in enumerate(op.inputs):
        kept = dot_axes(op, operand)
        spans = (box[kept[i]] if i in kept else (0, n) for i, n in enumerate(value.shape))
        boxes.append(tuple(spans))
    return _same_op(op, box, boxes)


def _is_table_lookup(op: Op) -> bool:
    """Whether a gather takes single values from a table of 8-bit codes at most, such as NF4's."""
    is_batched = op.params["dimension_numbers"].operand_batching_dims
    return not is_batched and op.inputs[0].size <= 256 and math.prod(op.params["slice_sizes"]) == 1


def _table_lookup(op: Op, box: Box) -> SliceRule:
    table, indices = op.inputs
    offsets = op.params["dimension_numbers"].offset_dims
    spans = (span for axis, span in enumerate(box) if axis not in offsets)
    return _same_op(op, box, [whole(table.shape), (*spans, (0, indices.shape[-1]))])


def _iota(op: Op, box: Box) -> SliceRule:
    axis = op.params["dimension"]
    start = constant([box[axis][0]], np.int32)
    static = {"shape": extents(box), "axis": axis, "dtype": op.outputs[0].dtype}
    return SliceRule([], lambda builder, _: builder.call(_count_from, start, **static))


def _count_from(start: jax.Array, shape: Shape, axis: int, dtype: DTypeLike) -> jax.Array:
    return (lax.broadcasted_iota(np.int32, shape, axis) + start[0]).astype(dtype)


def _random_bits(op: Op, box: Box) -> SliceRule:
    """Each element is the Threefry hash of its own flat index, so a box can be hashed alone."""
    keys = op.inputs[0]
    shape = op.params["shape"]
    outer, inner = box[: len(keys.shape)], box[len(keys.shape) :]
    words = [constant(word) for word in index_words(shape, inner)]
    dtype = op.outputs[0].dtype
    return SliceRule(
        [(keys, outer)],
        lambda builder, inputs: builder.call(hash_indices, inputs[0], *words, dtype=dtype),
    )


def index_words(shape: Shape, box: Box) -> list[np.ndarray]:
    """For each axis, its share of the flat indices in `box`, as a row of high and one of low words.

    Flat indices pass 2**32, and JAX may have no 64-bit integers.
    """
    shares = (
        np.arange(*span, dtype=np.uint64) * np.uint64(math.prod(shape[axis + 1 :]))
        for axis, span in enumerate(box)
    )
    return [np.stack(np.divmod(share, np.uint64(2**32))).astype(np.uint32) for share in shares]


def hash_indices(keys: jax.Array, *words: jax.Array, dtype: np.dtype) -> jax.Array:
    """The random bits at the indices that `index_words` gave."""
    shape = (*keys.shape, *(word.shape[1] for word in words))
    high = low = jnp.zeros(shape, np.uint32)
    for axis, word in enumerate(words, keys.ndim):
        share = lax.broadcast_in_dim(word[1], shape, (axis,))
        low += share
        high += lax.broadcast_in_dim(word[0], shape, (axis,)) + (low < share).astype(np.uint32)
    data = jax.random.key_data(keys)
    halves = [lax.broadcast_in_dim(data[..., i], shape, tuple(range(keys.ndim))) for i in (0, 1)]
    first, second = threefry2x32_p.bind(*halves, high, low)
    if dtype.itemsize == 8:
        return first.astype(dtype) << 32 | second.astype(dtype)
    return lax.convert_element_type(first ^ second, dtype)


_RULES: dict[str, Callable[[Op, Box], SliceRule]] = {
    "broadcast_in_dim": _broadcast,
    "concatenate": _concatenation,
    "dot_general": _dot,
    "gather": _table_lookup,
    "iota": _iota,
    "random_bits": _random_bits,
    "reshape": _reshape,
    "rev": _rev,
    "slice": _slice,
    "squeeze": _reshape,
    "stack": _stack,
    "transpose": _transpose,
}
