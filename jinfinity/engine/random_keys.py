"""Gives each micro-batch random keys of its own, whether they are typed or raw `PRNGKey`s."""

import functools
import warnings
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jinfinity.compiler.graph import Graph, Value, from_jaxpr
from jinfinity.core import compat

# These pass on elements of their first operand.
_MOVES = {
    *("broadcast_in_dim", "reshape", "squeeze", "transpose"),
    *("dynamic_slice", "gather", "slice", "split", "unstack"),
    *("convert_element_type", "copy", "device_put", "pvary", "sharding_constraint"),
}
_MAKERS = ("random_seed", "random_fold_in", "random_wrap")


def key_types(graph: Graph, inputs: Sequence[Value]) -> dict[Value, Any]:
    """Those of `inputs` that are random keys, or are used as such, each with its keys' dtype."""
    found = {value: value.dtype for value in inputs if value.is_key}
    raw = [value for value in inputs if value.dtype == np.uint32 and value.shape]
    wrapped = _wrapped(graph) if raw else {}
    for value in filter(wrapped.__contains__, raw):
        key = jax.ShapeDtypeStruct((), wrapped[value])
        if value.shape[-1:] == jax.eval_shape(jax.random.key_data, key).shape:
            found[value] = wrapped[value]
    return found


@functools.partial(jax.jit, static_argnums=(1, 2))
def folded(keys: list[jax.Array], dtypes: tuple[Any, ...], count: int) -> list[list[jax.Array]]:
    """For each of `count` micro-batches, `keys` with its index folded in. Raw keys stay raw."""

    def one(key: jax.Array, dtype: Any, index: int) -> jax.Array:
        typed = key if key.dtype == dtype else jax.random.wrap_key_data(key, dtype=dtype)
        new = jax.vmap(lambda x: jax.random.fold_in(x, index))(typed.reshape(-1))
        return (new if key.dtype == dtype else jax.random.key_data(new)).reshape(key.shape)

    return [[one(*pair, i) for pair in zip(keys, dtypes, strict=True)] for i in range(count)]


def warn_of_shared_keys(graph: Graph, shared: Collection[Value], own: Collection[Value]) -> None:
    """Warns if a key is made from arguments that all micro-batches share, such as a seed."""
    from_shared, from_own = set(shared), set(own)
    for op in graph.ops:
        if not from_own.isdisjoint(op.inputs):
            from_own.update(op.outputs)
        elif not from_shared.isdisjoint(op.inputs):
            from_shared.update(op.outputs)
            if op.name in _MAKERS:
                warnings.warn(
                    f"Every micro-batch draws the same random numbers from the key of {op}. For "
                    "each to get its own, make the key outside and pass it after the batch.",
                    stacklevel=1,
                )
                return


def _wrapped(graph: Graph) -> dict[Value, Any]:
    """The integer values whose elements become keys, each with the dtype of those keys."""
    found: dict[Value, Any] = {}
    for op in reversed(graph.ops):
        if op.name == "random_wrap":
            found[op.inputs[0]] = op.outputs[0].dtype
        elif op.name in _MOVES:
            found.update((op.inputs[0], found[x]) for x in op.outputs if x in found)
        elif not op.is_kernel and any(value.dtype == np.uint32 for value in op.inputs):
            for body in map(from_jaxpr, compat.bodies(op.params)):
                found.update(_passed(op.inputs, body))
    return found


def _passed(operands: Sequence[Value], body: Graph) -> Iterator[tuple[Value, Any]]:
    """The operands that `body` makes keys of. A loop's or a branch's inputs are the last ones."""
    inside = _wrapped(body)
    for outer, inner in zip(operands[::-1], body.inputs[::-1], strict=False):
        if inner in inside:
            yield outer, inside[inner]
