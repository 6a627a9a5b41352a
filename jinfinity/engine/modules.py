"""NNX modules as `params`: which of their variables are trained, and which a call changes.

A module is stored as its `nnx.State`, so tied weights are one leaf and checkpoints have the usual
keys. The optimizer sees only the `nnx.Param`s. Every other variable is a frozen leaf, until a trace
shows that the loss changes it, as it does batch statistics and the count of an `nnx.Rngs`. From
then on the engine holds that variable on the device, passes it to each call and keeps the result.
"""

import functools
import sys
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import PyTreeDef

from jinfinity.compiler.graph import Graph, Value, from_jaxpr
from jinfinity.core import compat

# Each result of these is the result of their body at the same position.
_WRAPPERS = ("scan", *compat.REMATS)
# NNX's transformations put every variable through these, whether or not it changes.
_HARMLESS = ("transpose", "broadcast_in_dim", "sharding_constraint")


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True)
class SplitModule:
    """A module as a pytree that has the keys of its `nnx.State`."""

    graphdef: Any
    state: Any

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], Any]:
        names = sorted(items := self.state.raw_mapping)
        return [(jax.tree_util.DictKey(x), items[x]) for x in names], (self.graphdef, tuple(names))

    @classmethod
    def tree_unflatten(cls, static: Any, children: Iterable[Any]) -> "SplitModule":
        return cls(static[0], _nnx().State(dict(zip(static[1], children, strict=True))))


def split(params: Any) -> Any:
    """`params` with a `SplitModule` in place of each module."""

    def is_module(node: object) -> bool:
        return isinstance(node, _nnx().Module)

    def one(node: Any) -> Any:
        return SplitModule(*_nnx().split(node)) if is_module(node) else node

    return jax.tree.map(one, params, is_leaf=is_module) if _nnx() else params


def merge(params: Any) -> Any:
    """The inverse of `split`."""
    return _map_modules(lambda module: _nnx().merge(module.graphdef, module.state), params)


def trained_leaves(params: Any) -> list[bool]:
    """For each leaf of split `params`, whether it is an `nnx.Param` or lies outside all modules."""

    def is_variable(node: object) -> bool:
        return isinstance(node, _nnx().Variable)

    found = []
    for node in jax.tree.leaves(params, is_leaf=_is_split):
        for part in jax.tree.leaves(node, is_leaf=is_variable) if _is_split(node) else [node]:
            is_trained = not _is_split(node) or isinstance(part, _nnx().Param)
            found += [is_trained] * len(jax.tree.leaves(part))
    return found


def has_modules(params: Any) -> bool:
    return any(map(_is_split, jax.tree.leaves(params, is_leaf=_is_split)))


def differ_only_in_attributes(one: PyTreeDef, other: PyTreeDef) -> bool:
    """Whether two structures of split params are equal but for their modules' static attributes."""

    def without_attributes(tree: PyTreeDef) -> PyTreeDef:
        params = jax.tree.unflatten(tree, range(tree.num_leaves))
        return jax.tree.structure(_map_modules(lambda x: SplitModule(None, x.state), params))

    return bool(without_attributes(one) == without_attributes(other))


def optimizer_for(
    optimizer: optax.GradientTransformation, params: Any
) -> optax.GradientTransformation:
    """`optimizer` for abstract, split `params`. It freezes all that is not trained.

    The optimizer gets a module's parameters as `nnx.Optimizer` passes them: as an `nnx.State`. A
    module that has nothing else is first offered as it is, as plain optax would take it.
    """
    if not has_modules(params):
        return optimizer
    nnx, trained = _nnx(), trained_leaves(params)

    def states(tree: Any) -> Any:
        return _map_modules(lambda module: nnx.filter_state(module.state, nnx.Param), tree)

    def on_view(view: Callable[[Any], Any]) -> optax.GradientTransformation:
        order = jax.tree.leaves(
            view(jax.tree.unflatten(jax.tree.structure(params), range(len(trained))))
        )

        def update(gradients: Any, state: Any, params: Any, **extra: Any) -> tuple[Any, Any]:
            updates, state = optimizer.update(view(gradients), state, view(params), **extra)
            known = dict(zip(order, jax.tree.leaves(updates), strict=True))
            leaves, tree = jax.tree.flatten(params)
            every = [known[i] if i in known else jnp.zeros_like(x) for i, x in enumerate(leaves)]
            return jax.tree.unflatten(tree, every), state

        return optax.GradientTransformationExtraArgs(lambda x: optimizer.init(view(x)), update)

    modules = merge(params)
    is_plain = len(jax.tree.leaves(modules)) == len(trained) and all(trained)
    if is_plain and all(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(modules)):
        try:
            jax.eval_shape(optimizer.init, modules)
        except Exception:
            # Its masks or labels were written for a State.
            return on_view(states)
        return on_view(merge)
    return on_view(states)


def changed_variables(
    graph: Graph, names: Sequence[str], is_fixed: Sequence[bool], added: Sequence[str]
) -> list[int]:
    """The variables that a call changes. `graph` gives the leaves before it, and then after it.

    It warns of the changes that cannot be kept: those of fixed leaves, and the `added` variables.
    """
    values = list(map(functools.partial(_origin, functools.cache(from_jaxpr)), graph.outputs))
    changed, dropped = [], list(added)
    for leaf, (old, new) in enumerate(zip(values, values[len(names) :], strict=False)):
        if new is old:
            continue
        if not is_fixed[leaf]:
            changed.append(leaf)
        elif not (op := new.producer) or not (op.name in _HARMLESS or compat.bodies(op.params)):
            dropped.append(names[leaf])
    if dropped:
        warnings.warn(
            f"loss_fn sets {', '.join(dropped[:3])}{' and more' * (len(dropped) > 3)}, but the "
            "engine keeps only changes to the module's existing variables that are not nnx.Params. "
            "To use such a value, return it as aux.",
            stacklevel=1,
        )
    return changed


def is_counter(old: Value, new: Value) -> bool:
    """Whether a variable is an integer to which the call adds something."""
    while (op := new.producer) and op.name in ("add", "sub") and not old.is_inexact:
        if old in op.inputs[: 2 if op.name == "add" else 1]:
            return True
        new = op.inputs[0]
    return False


@functools.partial(jax.jit, static_argnums=3)
def combined(
    old: list[jax.Array], stacks: list[jax.Array], shares: jax.Array, counters: tuple[bool, ...]
) -> list[jax.Array]:
    """The variables after a step, from a stack of each with a row for each micro-batch.

    Floats are averaged as the loss is, and counters advance by all that was added to them. Any
    other variable is as the last micro-batch left it.
    """
    results = [stack[-1] for stack in stacks]
    for i, (before, stack) in enumerate(zip(old, stacks, strict=True)):
        if jnp.issubdtype(stack.dtype, jnp.inexact):
            share = shares.reshape(-1, *[1] * before.ndim)
            results[i] = jnp.where(share > 0, share * stack, 0).sum(0).astype(stack.dtype)
        elif counters[i]:
            results[i] = before + (stack - before).sum(0, stack.dtype)
    return results


def _origin(graph_of: Callable[[Any], Graph], value: Value) -> Value:
    """The value that `value` is an exact copy of, looking through scans and remats."""
    while op := value.producer:
        if op.name in ("random_wrap", "random_unwrap"):
            value = op.inputs[0]
            continue
        if op.name not in _WRAPPERS:
            break
        body = graph_of(compat.body(op.params))
        inner = _origin(graph_of, body.outputs[op.outputs.index(value)])
        passed = list(compress(op.inputs, (x is inner for x in body.inputs)))
        if not passed or passed[0].shape != value.shape:
            break
        value = passed[0]
    return value


def _nnx() -> Any:
    """Flax takes a second to import, and a program that has not done so has no modules."""
    return sys.modules.get("flax.nnx")


def _is_split(node: object) -> bool:
    return isinstance(node, SplitModule)


def _map_modules(fn: Callable[[SplitModule], Any], params: Any) -> Any:
    return jax.tree.map(lambda x: fn(x) if _is_split(x) else x, params, is_leaf=_is_split)
