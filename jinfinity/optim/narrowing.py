"""Rewrites a graph on whole arrays into one on a few slices along a batch axis.

Every operation is applied again, to smaller operands. What does not come from the sliced inputs but
differs along the axis, such as a rate for each layer, is sliced where it is used. The index of the
first slice is an argument, so all layers of a stack share one executable.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinfinity.compiler.graph import Graph, Op, from_jaxpr, trace
from jinfinity.core import compat
from jinfinity.core.boxes import Shape
from jinfinity.optim.batch_axes import Position, Positions, through, unstacked
from jinfinity.optim.simplify import WRAPPERS

# For each primitive that states a size for every axis of its result, that parameter.
_SIZES = {
    "broadcast_in_dim": "shape",
    "dynamic_slice": "slice_sizes",
    "reshape": "new_sizes",
    "slice": "limit_indices",
}


def narrow(graph: Graph, axes: Sequence[int], count: int) -> Graph:
    """`graph` on `count` slices of its first inputs, which have the batch axis at `axes`.

    The index of the first slice is one more input, after all the others.
    """
    size = graph.inputs[0].shape[axes[0]]
    given: list[Position | None] = [None] * len(graph.inputs)
    given[: len(axes)] = map(Position, axes)

    def narrowed(arrays: list[jax.Array], start: jax.Array) -> list[jax.Array]:
        return _Narrowing(size, count, start).run(graph, given, None, *arrays)

    types = [
        value.abstract().update(shape=_resized(value.shape, position, size, count))
        for value, position in zip(graph.inputs, given, strict=True)
    ]
    return trace(narrowed, types, jax.ShapeDtypeStruct((), np.int32))[0]


def _resized(shape: Shape, position: Position | None, size: int, count: int) -> Shape:
    axis = position.axis if position else None
    return tuple(x // size * count if i == axis else x for i, x in enumerate(shape))


@dataclass(frozen=True)
class _Narrowing:
    """Runs graphs on `count` of an axis's `size` slices, from `start` on."""

    size: int
    count: int
    start: jax.Array

    def run(
        self, graph: Graph, given: Positions, wanted: Positions | None, *args: Any
    ) -> list[Any]:
        """The results of `graph`, sliced at the `wanted` positions if they are not already."""
        arrays = dict(zip(graph.inputs, args, strict=True))
        known = dict(zip(graph.inputs, given, strict=True))

        def read(values: Sequence[Any], needed: Positions | None) -> list[Any]:
            pairs = zip(values, needed or [None] * len(values), strict=True)
            return [
                self._slice(arrays.get(x, x.constant), None if known.get(x) else y)
                for x, y in pairs
            ]

        for op in graph.ops:
            if any(positions := [known.get(value) for value in op.inputs]):
                needed, made = through(op, positions, self.size)
                results = self._apply(op, needed, made, read(op.inputs, needed))
                known.update(zip(op.outputs, made, strict=True))
            else:
                results = compat.bind(op.primitive, op.params, op.origin, read(op.inputs, None))
            arrays.update(zip(op.outputs, results, strict=True))
        return read(graph.outputs, wanted)

    def _slice(self, array: Any, position: Position | None) -> Any:
        if position is None:
            return array
        shape, (axis, stride) = array.shape, position
        apart = jnp.reshape(array, (*shape[:axis], -1, self.size, stride, *shape[axis + 1 :]))
        part = lax.dynamic_slice_in_dim(apart, self.start, self.count, axis + 1)
        return part.reshape(_resized(shape, position, self.size, self.count))

    def _apply(self, op: Op, needed: Positions, made: Positions, args: list[Any]) -> Sequence[Any]:
        if op.name == "scan":
            return self._scan(op, needed, made, args)
        if op.name == "while":
            return self._while(op, needed, made, args)
        if op.name == "cond":
            bodies = map(from_jaxpr, op.params["branches"])
            branches = [functools.partial(self.run, body, needed[1:], made) for body in bodies]
            return list(lax.switch(args[0], branches, *args[1:]))
        if op.name in WRAPPERS:
            return self.run(from_jaxpr(compat.body(op.params)), needed, made, *args)
        params = dict(op.params)
        if name := _SIZES.get(op.name):
            params[name] = _resized(params[name], made[0], self.size, self.count)
        return compat.bind(op.primitive, params, op.origin, args)

    def _scan(self, op: Op, needed: Positions, made: Positions, args: list[Any]) -> list[Any]:
        body = from_jaxpr(compat.body(op.params))
        start, count = compat.scan_arity(op.params)
        end = start + count
        given = [*needed[:end], *unstacked(needed[end:])]
        wanted = [*made[:count], *unstacked(made[count:])]

        def turn(carry: list[Any], rows: list[Any]) -> tuple[list[Any], list[Any]]:
            results = self.run(body, given, wanted, *args[:start], *carry, *rows)
            return results[:count], results[count:]

        length = None if args[end:] else op.params["length"]
        options = {name: op.params[name] for name in ("reverse", "unroll")}
        carry, rows = lax.scan(turn, args[start:end], args[end:], length, **options)
        return [*carry, *rows]

    def _while(self, op: Op, needed: Positions, made: Positions, args: list[Any]) -> list[Any]:
        test, body = (from_jaxpr(op.params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
        middle, end = len(test.inputs) - len(made), len(args) - len(made)
        return lax.while_loop(
            lambda xs: self.run(test, [*needed[:middle], *made], None, *args[:middle], *xs)[0],
            lambda xs: self.run(body, needed[middle:], made, *args[middle:end], *xs),
            args[end:],
        )
