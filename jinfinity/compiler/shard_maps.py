"""Opens a `shard_map` that holds too many weights, so that its body can be cut into stages.

Each value of the body becomes one global array: its shards, stacked along a leading axis for each
mesh axis over which they differ. A replicated weight has no such axis, and so stays a view.

- An operation that slicing or tiling must see is mapped over those axes with `vmap`.
- Any other gets a `shard_map` of its own. So collectives, custom kernels, callbacks and custom
  derivatives still run on each shard, as they were traced.

For example, on 4 devices with `x` of shape (8, 3) split over "data":

    in the body                     opened
    x         (2, 3)                x = shard_map(expand_dims)(x)        (4, 2, 3)
    h = x @ W                       h = x @ W                            (4, 2, 5)
    y = psum(h, "data")             y = shard_map(psum)(h)               (2, 5)
"""

import functools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jinfinity.compiler.cache_keys import CacheKeys
from jinfinity.compiler.graph import Graph, Op, Value, from_jaxpr, trace_off_mesh
from jinfinity.compiler.inlining import Inliner
from jinfinity.compiler.slicing import can_push, reshape
from jinfinity.core import compat

_Axes = tuple[str, ...]
# Beside those that slicing can see through: what is tiled, and what unrolling a scan adds.
_MAPPED = frozenset(
    {"conv_general_dilated", "dynamic_slice", "gather", "reduce_max", "reduce_min", "reduce_sum"}
    | {"broadcast_in_dim", "concatenate", "squeeze", "stack"}
)
_GATHERS = ("all_gather", "all_gather_invariant")


class _Stacked(NamedTuple):
    """A global array with the shards of a value, and the mesh axis of each of its leading axes."""

    value: Value
    axes: _Axes


def can_open(shard_map: Op) -> bool:
    """Whether all the values in its body are ordinary arrays, which can be stacked."""
    body, _ = compat.split_constants(compat.body(shard_map.params))
    results = (var for eqn in compat.equations_in(shard_map.params) for var in eqn.outvars)
    return all(compat.varying_axes(var.aval) is not None for var in (*body.invars, *results))


class ShardMapOpener(Inliner):
    """A pass over the body of one `shard_map`, which adds its global form to the `outer` pass."""

    def __init__(self, outer: Inliner, shard_map: Op) -> None:
        super().__init__()
        self.rewriting = outer.rewriting
        self._outer = outer
        self._params = shard_map.params
        self._sizes = shard_map.params["mesh"].shape
        self._axes = compat.manual_axes(shard_map.params)
        self._stacked: dict[Value, _Stacked] = {}
        self._keys = CacheKeys(derivatives=True)
        self._traced: dict[Hashable, tuple[Graph, list[_Axes]]] = {}

    def open(self, inputs: Sequence[Value]) -> list[Value]:
        """Adds the whole `shard_map` on these inputs, and returns its results."""
        body = from_jaxpr(compat.body(self._params))
        for shard, value, spec in zip(body.inputs, inputs, self._params["in_specs"], strict=True):
            self._stacked[shard] = self._split(value, spec, shard)
        results = zip(self.splice(body, body.inputs), self._params["out_specs"], strict=True)
        return [self._joined(self._global(shard), spec) for shard, spec in results]

    def is_lazy(self, value: Value) -> bool:
        return self._outer.is_lazy(self._global(value).value)

    def should_inline(self, op: Op, inputs: Sequence[Value]) -> bool:
        return self._outer.should_inline(op, [self._global(value).value for value in inputs])

    def add(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        if op.name == "pvary":
            return inputs
        outputs = super().add(op, inputs)
        if self.ops and outputs is self.ops[-1].outputs:
            self._stacked.update(zip(outputs, self._add_global(self.ops[-1]), strict=True))
        return outputs

    def _global(self, value: Value) -> _Stacked:
        if value not in self._stacked:
            # It is a constant, whose array may carry a type on the manual mesh.
            array = value.constant if value.is_key else np.array(value.constant, value.dtype)
            self._stacked[value] = _Stacked(replace(value, constant=array), ())
        return self._stacked[value]

    def _ordered(self, names: Iterable[str]) -> _Axes:
        return tuple(filter(set(names).__contains__, self._axes))

    def _add_global(self, op: Op) -> list[_Stacked]:
        values = [self._global(value).value for value in op.inputs]
        axes = [self._global(value).axes for value in op.inputs]
        if self._gathers_weights(op):
            return [self._gathered(op)]
        is_mapped = (can_push(op) or op.name in _MAPPED) and op.name != "sharding_constraint"
        if is_mapped or (op.name == "ragged_dot_general" and not any(axes)):
            # Any sharding among the parameters is on the manual mesh.
            params = {k: None if isinstance(x, NamedSharding) else x for k, x in op.params.items()}
            op, globalise = replace(op, params=params), self._vmapped
        else:
            globalise = self._on_each_shard
        types = [value.abstract() for value in values]
        key = (self._keys.op(op), compat.traceback(op.origin), *types, *axes)
        if key not in self._traced:
            fn, result_axes = globalise(op, axes)
            self._traced[key] = trace_off_mesh(fn, *types), result_axes
        graph, result_axes = self._traced[key]
        before, self._outer.rewriting = self._outer.rewriting, (op.origin, *op.callers)
        results = self._outer.splice(graph, values)
        self._outer.rewriting = before
        return list(map(_Stacked, results, result_axes))

    def _vmapped(self, op: Op, axes: Sequence[_Axes]) -> tuple[Callable[..., Any], list[_Axes]]:
        result = self._ordered(name for names in axes for name in names)
        fn = functools.partial(_bind, op)
        for name in reversed(result):
            fn = jax.vmap(fn, [0 if name in names else None for names in axes])
        return fn, [result]

    def _on_each_shard(
        self, op: Op, axes: Sequence[_Axes]
    ) -> tuple[Callable[..., Any], list[_Axes]]:
        # Without `check_vma` any result may differ between shards, and so may any cotangent.
        results = [self._axes] * len(op.outputs)
        wanted: Sequence[_Axes] = axes
        if self._params["check_vma"]:
            wanted, results = (
                [self._ordered(compat.varying_axes(var.aval) or ()) for var in variables]
                for variables in (op.origin.invars, op.origin.outvars)
            )

        def on_shard(*arrays: jax.Array) -> list[jax.Array]:
            outputs = _bind(op, *map(_unstacked, arrays, axes, wanted))
            return list(map(_expanded, outputs, results))

        specs = ([PartitionSpec(*names) for names in side] for side in (axes, results))
        return self._shard_map(on_shard, tuple(next(specs)), next(specs)), results

    def _shard_map(self, fn: Callable[..., Any], inputs: Any, outputs: Any) -> Callable[..., Any]:
        options = {name: self._params[name] for name in ("mesh", "check_vma")}
        names = frozenset(self._axes)
        return jax.shard_map(fn, in_specs=inputs, out_specs=outputs, axis_names=names, **options)

    def _split(self, value: Value, spec: PartitionSpec, shard: Value) -> _Stacked:
        """The shards of an argument. Those of a view are a view too."""
        splits = self._splits(spec, len(value.shape))
        axes = self._ordered(name for names in splits for name in names)
        if not axes:
            return _Stacked(value, axes)
        if not self._outer.is_lazy(value):
            fn = self._shard_map(lambda x: _expanded(x, axes), spec, PartitionSpec(*axes))
            return _Stacked(self._call(fn, value), axes)
        labels: list[str | int] = []
        for axis, names in enumerate(splits):
            labels += [*names, axis]
        shape = (shard.shape[x] if isinstance(x, int) else self._sizes[x] for x in labels)
        order = tuple(map(labels.index, (*axes, *range(len(splits)))))
        value = reshape(self._outer, value, tuple(shape))
        return _Stacked(self._outer.call(lax.transpose, value, permutation=order), axes)

    def _joined(self, shards: _Stacked, spec: PartitionSpec) -> Value:
        """A result, from its shards."""
        names = (name for names in self._splits(spec, len(spec)) for name in names)
        wanted = self._ordered([*shards.axes, *names])
        if not wanted:
            return shards.value
        stacked = PartitionSpec(*shards.axes)
        fn = self._shard_map(lambda x: _unstacked(x, shards.axes, wanted), stacked, spec)
        return self._call(fn, shards.value)

    def _splits(self, spec: PartitionSpec, rank: int) -> list[_Axes]:
        """For each axis of an array, the mesh axes that split it."""
        entries = (x if isinstance(x, tuple) else (x,) for x in [*spec, *[None] * rank][:rank])
        return [tuple(name for name in names if name in self._axes) for names in entries]

    def _call(self, fn: Callable[..., Any], value: Value) -> Value:
        return self._outer.splice(trace_off_mesh(fn, value.abstract()), [value])[0]

    def _gathers_weights(self, op: Op) -> bool:
        if op.name not in _GATHERS or op.params.get("axis_index_groups"):
            return False
        is_split = set(op.params["axis_name"]) <= set(self._global(op.inputs[0]).axes)
        return is_split and self.is_lazy(op.inputs[0])

    def _gathered(self, op: Op) -> _Stacked:
        """An all-gather of weights, as a view. Each stage gathers what it reads anyway."""
        value, axes = self._global(op.inputs[0])
        names = op.params["axis_name"]
        kept = tuple(name for name in axes if name not in names)
        labels: list[str | int] = [*axes, *range(len(op.inputs[0].shape))]
        position = len(axes) + op.params["all_gather_dimension"]
        wanted = (*kept, *labels[len(axes) : position], *names, *labels[position:])
        value = self._outer.call(lax.transpose, value, permutation=tuple(map(labels.index, wanted)))
        shape = (*value.shape[: len(kept)], *op.outputs[0].shape)
        return _Stacked(reshape(self._outer, value, shape), kept)


def _bind(op: Op, *arrays: jax.Array) -> list[jax.Array]:
    return compat.bind(op.primitive, op.params, op.origin, arrays)


def _expanded(shard: jax.Array, axes: _Axes) -> jax.Array:
    return lax.expand_dims(shard, range(len(axes)))


def _unstacked(array: jax.Array, axes: _Axes, varying: _Axes) -> jax.Array:
    """One shard without its leading axes, and typed as `varying` over those mesh axes."""
    shard = lax.squeeze(array, range(len(axes)))
    missing = tuple(name for name in varying if name not in axes)
    return lax.pcast(shard, missing, to="varying") if missing else shard
