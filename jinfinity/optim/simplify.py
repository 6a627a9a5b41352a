"""Passes that simplify a traced optimizer update, so that it can be split and recognised."""

from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinfinity.compiler.cache_keys import CacheKeys, constant_key
from jinfinity.compiler.graph import Builder, ConstantFolder, Graph, Op, Value, from_jaxpr
from jinfinity.core import compat

WRAPPERS = ("custom_jvp_call", "custom_vjp_call", *compat.REMATS)
"""Primitives that only run their one jaxpr, unless they are differentiated."""


def without_branches(graph: Graph) -> Graph:
    """`graph` with each `cond` turned into selects, and remats and custom derivatives inlined.

    A `cond` around all leaves, as in `optax.apply_if_finite`, would tie them together. The others
    only matter to differentiation, and an update is never differentiated.
    """
    has_any = any(op.name in ("cond", *WRAPPERS) for op in graph.ops)
    return _BranchInliner().rewrite(graph) if has_any else graph


class _BranchInliner(Builder):
    def add(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        if op.name == "cond" and not op.has_effects:
            results = [self.splice(from_jaxpr(x), inputs[1:]) for x in op.params["branches"]]
            return [self.call(lax.select_n, inputs[0], *xs) for xs in zip(*results, strict=True)]
        if op.name in WRAPPERS:
            return self.splice(from_jaxpr(compat.body(op.params)), inputs)
        return super().add(op, inputs)


def without_inner_products(graph: Graph) -> Graph:
    """`graph` with each inner product turned into a sum, which can be taken in parts."""
    return _InnerProducts().rewrite(graph) if any(map(_is_inner_product, graph.ops)) else graph


class _InnerProducts(Builder):
    def add(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        if not _is_inner_product(op):
            return super().add(op, inputs)
        axes = tuple(map(tuple, op.params["dimension_numbers"][0]))
        return [self.call(_sum_of_products, *inputs, axes=axes, dtype=op.outputs[0].dtype)]


def _is_inner_product(op: Op) -> bool:
    return op.name == "dot_general" and not op.outputs[0].shape


def _sum_of_products(
    x: jax.Array, y: jax.Array, axes: tuple[Sequence[int], Sequence[int]], dtype: np.dtype
) -> jax.Array:
    wide = jnp.promote_types(dtype, np.float32) if jnp.issubdtype(dtype, np.inexact) else dtype
    return (x.astype(wide) * jnp.moveaxis(y, axes[1], axes[0]).astype(wide)).sum().astype(dtype)


class Simplifier(Builder):
    """A builder that drops operations which change nothing, and merges equal shared ones.

    Merging makes all leaves use the same scalars, such as one bias correction.

    Attributes:
        owned: The values that belong to a leaf.
    """

    def __init__(self) -> None:
        super().__init__()
        self.owned: set[Value] = set()
        self._keys = CacheKeys(derivatives=False)
        self._fold = ConstantFolder()
        self._seen: dict[Hashable, Sequence[Value]] = {}

    def add(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        if op.outputs and not op.outputs[0].shape:
            if op.name == "add":
                for kept, other in (inputs, inputs[::-1]):
                    if other not in self.owned and self.is_zero(other, kept in self.owned):
                        return [kept]
            keeps = op.name in ("copy", "convert_element_type", "stop_gradient")
            if (keeps or op.params.get("y") == 1) and inputs[0].dtype == op.outputs[0].dtype:
                return [inputs[0]]
            if op.name == "select_n" and len(set(map(_identity, inputs[1:]))) == 1:
                return [inputs[1]]
        if not self.owned.isdisjoint(inputs):
            self.owned.update(outputs := super().add(op, inputs))
            return outputs
        if op.has_effects:
            return super().add(op, inputs)
        key = (self._keys.op(op), *map(_identity, inputs))
        if key not in self._seen:
            self._seen[key] = super().add(op, inputs)
        return self._seen[key]

    def is_zero(self, value: Value, is_update: bool) -> bool:
        # A frozen leaf's update stays zero whatever rate it is multiplied by.
        if is_update and value.producer and value.producer.name == "mul":
            return any(self.is_zero(factor, is_update) for factor in value.producer.inputs)
        return (known := self._fold(value)) is not None and not np.asarray(known).any()


def _identity(value: Value) -> Hashable:
    return constant_key(value) if value.is_literal else value
