"""Splits an optax update by leaf, so that it can run on one chunk of weights and state at a time.

An optax update is one function of all gradients, weights and state. But in nearly every optimizer
the leaves meet only through scalars, so the function can be taken apart:

1. Trace `optimizer.update` and `optax.apply_updates` into one graph.
2. Give each value to the leaf that it is computed from, or call it shared (`ownership`).
   If a leaf's operations are not all elementwise, find the axes that none mixes (`batch_axes`).
3. Copy the graph, cutting it at each reduction from a leaf to a scalar. A leaf with only
   elementwise operations is copied as one element, so its formula fits a window of any shape.
4. Collect each leaf's formula and reductions. What is left is the shared program.
5. Recognise the formulas that are AdamW, which has a native kernel (`adam`).

For example, take `chain(clip_by_global_norm(1.0), sgd(0.1, momentum=0.9))` on a leaf `b` of shape
(3,) and a leaf `w` of (2, 3). With p, g and m for one element of a leaf, its gradient and its
momentum, the update splits into:

    pass 0, for each leaf    total = sum(g * g)
    the shared program       norm = sqrt(total_b + total_w)
                             is_small = norm < 1.0
    pass 1, for each leaf    m = where(is_small, g, g / norm * 1.0) + 0.9 * m
                             p = p - 0.1 * m

Both leaves have the same formula, and only `is_small` and `norm` pass from the shared program to
it. Without the clip there would be no reduction, and so a single pass.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath, PyTreeDef

from jinfinity.compiler.cache_keys import CacheKeys
from jinfinity.compiler.graph import Builder, Graph, Op, Value, external, gc_paused, needed, trace
from jinfinity.compiler.slicing import reshape
from jinfinity.core.errors import Error
from jinfinity.optim.adam import adam_coefficients, squared_operand
from jinfinity.optim.arguments import Keywords, argument_errors
from jinfinity.optim.batch_axes import BatchAxis
from jinfinity.optim.ownership import MAX_SHARED_ELEMENTS, Ownership, cannot_split
from jinfinity.optim.program import (
    REDUCTIONS,
    Formula,
    LeafUpdate,
    OptimizerProgram,
    RandomKeyLeaves,
    Reduction,
)
from jinfinity.optim.simplify import Simplifier, without_branches, without_inner_products


@gc_paused()
def split_optimizer(
    optimizer: optax.GradientTransformation,
    params: optax.Params,
    whole_bytes: float = math.inf,
    *,
    gradients: optax.Updates | None = None,
    applies: bool = True,
    extra_args: Mapping[str, Any] | None = None,
) -> OptimizerProgram:
    """Splits `optimizer` for a pytree of abstract `params`.

    Args:
        whole_bytes: A leaf up to this size is updated whole if that saves a pass over it. With
            the default, no batch axes are looked for.
        gradients: The abstract gradients, if their types differ from those of `params`.
        applies: If False, formulas give optax's updates in place of the new weights.
        extra_args: Abstract keyword arguments for the update, which become inputs of the shared
            program. A leaf that has no shape, such as a string, is passed as it is.
    """
    init, state_tree, keys = trace_init(optimizer, params)
    keywords = Keywords(extra_args or {}, params)

    def update(gradients: Any, params: Any, leaves: list[Any], arrays: list[Any]) -> Any:
        state = state_tree.unflatten(keys.wrap(leaves))
        with argument_errors():
            updates, state = optimizer.update(gradients, state, params, **keywords.around(arrays))
        return optax.apply_updates(params, updates), keys.unwrap(state_tree.flatten_up_to(state))

    gradients = params if gradients is None else gradients
    state = [value.abstract() for value in init.outputs]
    graph, _ = trace(update, gradients, params, state, keywords.types)
    graph = without_inner_products(without_branches(graph))
    count = len(init.inputs)
    for old, new in zip(graph.inputs[count:], graph.outputs, strict=False):
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise Error(
                f"The optimizer turns state of type {old.dtype}{list(old.shape)} into "
                f"{new.dtype}{list(new.shape)}. Make its init and update agree on the types."
            )
    splitter = _Splitter(graph, count, Ownership(graph, count, whole_bytes), applies)
    return OptimizerProgram(init, state_tree, keys, *splitter.split(keywords.paths))


def trace_init(
    optimizer: optax.GradientTransformation, params: optax.Params
) -> tuple[Graph, PyTreeDef, RandomKeyLeaves]:
    """The graph from abstract `params` to the flat state, with the state's structure and keys."""
    typed, state_tree = trace(optimizer.init, params)
    keys = RandomKeyLeaves({i: x.dtype for i, x in enumerate(typed.outputs) if x.is_key})
    builder = Builder()
    outputs = [builder.call(jax.random.key_data, x) if x.is_key else x for x in typed.outputs]
    return Graph(typed.inputs, (*typed.ops, *builder.ops), tuple(outputs)), state_tree, keys


class _Splitter:
    """Does steps 3 to 5 on a graph from gradients, weights and state to new weights and state."""

    def __init__(self, graph: Graph, count: int, ownership: Ownership, applies: bool) -> None:
        self._graph = graph
        self._count = count
        self._ownership = ownership
        self._applies = applies
        self._builder = Simplifier()
        owner, whole = ownership.owner, ownership.whole
        # Each value's copy, as one element or as an array. Uniform values have both.
        self._element = {
            x: Value((), x.dtype) for x in graph.inputs if x in owner and owner[x] not in whole
        }
        self._array: dict[Value, Value] = {}
        self._owned = self._builder.owned
        self._owned.update(self._element.get(x, x) for x in graph.inputs if x in owner)
        # How many passes must be over before each value is known.
        self._pass: dict[Value, int] = {}
        # Each reduction's operation, its copied operand, and the shared input for its total.
        self._reductions: list[tuple[Op, Value, Value]] = []
        self._scalars: dict[Value, int] = {}
        self._adams: dict[Formula, tuple[int | None, bool]] = {}
        self._formulas: dict[Hashable, Graph] = {}
        self._keys = CacheKeys(derivatives=False)

    def split(
        self, paths: Sequence[KeyPath]
    ) -> tuple[tuple[LeafUpdate, ...], tuple[int, ...], Graph, tuple[KeyPath, ...]]:
        """Each leaf's update, the positions of the shared state, and the shared program.

        Last come those that it uses of the `paths`, which are of the graph's last inputs.
        """
        for op in self._graph.ops:
            self._copy(op)
        owner = self._ownership.owner
        count = self._count
        end = len(self._graph.inputs) - len(paths)
        old_state, new_state = self._graph.inputs[2 * count : end], self._graph.outputs[count:]
        state: list[list[int]] = [[] for _ in range(count)]
        shared_state: list[int] = []
        for index, value in enumerate(old_state):
            (state[owner[value]] if value in owner else shared_state).append(index)
        reduced: dict[int | None, list[int]] = {leaf: [] for leaf in range(count)}
        for index, (op, _, _) in enumerate(self._reductions):
            reduced[self._ownership.leaf_of.get(op)].append(index)
        leaves = tuple(self._leaf(leaf, state[leaf], reduced[leaf]) for leaf in range(count))

        outputs = (*(self._as_array(new_state[i]) for i in shared_state), *self._scalars)
        ops = needed(self._builder.ops, outputs)
        used = set(external(ops, outputs))
        given = zip(paths, self._graph.inputs[end:], strict=True)
        arguments = {path: value for path, value in given if value in used}
        totals = (total for _, _, total in self._reductions)
        inputs = (*(old_state[i] for i in shared_state), *arguments.values(), *totals)
        shared = Graph(inputs, ops, outputs)
        for value in (*inputs, *(value for op in shared.ops for value in op.outputs)):
            if value.size > MAX_SHARED_ELEMENTS:
                why = f"has an array of shape {value.shape} that is no leaf's"
                raise cannot_split(value.producer or "its state", why)
        return leaves, tuple(shared_state), shared, tuple(arguments)

    def _as_array(self, value: Value) -> Value:
        return self._array.get(value, value)

    def _as_element(self, value: Value) -> Value:
        if value not in self._element:
            array = self._as_array(value)
            self._element[value] = reshape(self._builder, array, ()) if array.shape else array
        return self._element[value]

    def _copy(self, op: Op) -> None:
        ownership, builder = self._ownership, self._builder
        leaf = ownership.leaf_of.get(op)
        passes = max((self._pass.get(value, 0) for value in op.inputs), default=0)
        if passes := passes + (op in ownership.reductions):
            self._pass.update(dict.fromkeys(op.outputs, passes))
        is_pointwise = leaf is not None and leaf not in ownership.whole

        if op in ownership.reductions:
            operand = (self._as_element if is_pointwise else self._as_array)(op.inputs[0])
            self._array[op.outputs[0]] = op.outputs[0].like()
            self._reductions.append((op, operand, self._array[op.outputs[0]]))
            return
        if not is_pointwise and (kept := self._unchanged(op)):
            self._array[op.outputs[0]] = self._as_array(kept)
        elif not is_pointwise:
            outputs = builder.add(op, list(map(self._as_array, op.inputs)))
            self._array.update(zip(op.outputs, outputs, strict=True))
        if is_pointwise or any(x.shape and x in ownership.uniform for x in op.outputs):
            elements = list(map(self._as_element, op.inputs))
            is_copy = op.name == "broadcast_in_dim"
            element = elements[0] if is_copy else builder.resized(op, elements, ())
            self._element[op.outputs[0]] = element

    def _unchanged(self, op: Op) -> Value | None:
        """The array to which `op` adds zeros, as a norm does for an imaginary part."""
        for kept, other in (op.inputs, op.inputs[::-1]) if op.name == "add" else ():
            is_uniform = other.shape and other in self._ownership.uniform
            is_zero = is_uniform and self._builder.is_zero(self._element[other], is_update=False)
            if is_zero and kept.shape == op.outputs[0].shape:
                return kept
        return None

    def _leaf(self, leaf: int, state: list[int], reduced: list[int]) -> LeafUpdate:
        graph, count = self._graph, self._count
        whole_for = self._ownership.whole.get(leaf)
        copied = self._as_array if whole_for else self._as_element

        def operands(state: list[int]) -> tuple[list[Value], list[Value]]:
            positions = [leaf, *(count + index for index in state)]
            old = [graph.inputs[leaf], *(graph.inputs[count + i] for i in positions)]
            return list(map(copied, old)), [copied(graph.outputs[i]) for i in positions]

        old, new = operands(state)
        weights = graph.inputs[count + leaf]
        if not weights.size and any(graph.inputs[2 * count + index].size for index in state):
            raise cannot_split(whole_for or "it", "keeps state for a leaf with no elements")
        formula, adam = None, None
        if weights.is_inexact and old[1:] != new:
            formula = self._formula(old, new, not whole_for)
        if formula and formula.is_pointwise and len(state) == 2:
            # Leaves with the same formula and scalars need to be recognised only once.
            if formula not in self._adams:
                self._adams[formula] = self._find_adam(map(operands, (state, state[::-1])))
            adam, is_reversed = self._adams[formula]
            if is_reversed:
                old, new = operands(state := state[::-1])
                formula = self._formula(old, new, is_pointwise=True)
        if formula and not self._applies:
            update = copied(_added(graph.outputs[leaf]))
            formula = self._formula(old, [update, *new[1:]], not whole_for)
        reductions = tuple(self._reduction(index, old, not whole_for) for index in reduced)
        batch_axes = tuple(
            BatchAxis(axis, tuple(known[graph.inputs[2 * count + index]].axis for index in state))
            for axis, known in self._ownership.batch_axes[leaf].items()
        )
        return LeafUpdate(tuple(state), formula, adam, reductions, whole_for, batch_axes)

    def _find_adam(self, orders: Iterable[Sequence[list[Value]]]) -> tuple[int | None, bool]:
        """Tries the two state arrays as Adam's moments, in both orders.

        Returns the position of the coefficients, if any, and whether the order is the reversed one.
        """
        for is_reversed, (old, new) in enumerate(orders):
            if found := adam_coefficients(self._builder, self._owned, old[0], old[1:], new):
                return self._export(self._builder.call(_vector, *found)), bool(is_reversed)
        return None, False

    def _reduction(self, index: int, operands: Sequence[Value], is_pointwise: bool) -> Reduction:
        op, operand, _ = self._reductions[index]
        reads_state = not set(_ancestors([operand], self._is_inside)).isdisjoint(operands[1:])
        formula = self._formula(operands if reads_state else operands[:1], [operand], is_pointwise)
        if operand.producer and operand.producer.name == "convert_element_type":
            operand = operand.producer.inputs[0]
        is_norm = op.name == "reduce_sum" and squared_operand(operand) is operands[0]
        reduction = REDUCTIONS[op.name]
        return Reduction(index, self._pass[op.outputs[0]] - 1, reduction, formula, is_norm)

    def _is_inside(self, value: Value) -> bool:
        """Whether a formula computes `value` itself, as it does shared arrays such as noise."""
        return value in self._owned or value.size > 1 or value.is_key

    def _formula(
        self, inputs: Sequence[Value], outputs: Sequence[Value], is_pointwise: bool
    ) -> Formula:
        inside = (x for x in _ancestors(outputs, self._is_inside) if self._is_inside(x))
        ops = tuple(dict.fromkeys(value.producer for value in inside if value.producer))
        scalars = [x for x in external(ops, outputs) if x not in inputs and x.constant is None]
        graph = Graph((*inputs, *scalars), ops, tuple(outputs))
        graph = self._formulas.setdefault(self._keys.graph(graph), graph)
        return Formula(graph, tuple(map(self._export, scalars)), is_pointwise)

    def _export(self, value: Value) -> int:
        """Makes `value` one of the shared program's scalars, and returns its position."""
        return self._scalars.setdefault(value, len(self._scalars))


def _added(new_weights: Value) -> Value:
    """The update that `optax.apply_updates` added to give `new_weights`."""
    assert new_weights.producer is not None
    op = new_weights.producer
    return op.inputs[1] if op.name == "add" else _added(op.inputs[0])


def _ancestors(roots: Sequence[Value], is_open: Callable[[Value], bool]) -> list[Value]:
    """`roots` and what they are computed from, inputs first. It stops at values not `is_open`."""
    order: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(roots)]
    while stack:
        value, is_ready = stack.pop()
        if is_ready or value.producer is None or not is_open(value):
            order[value] = None
        elif value not in order:
            stack.append((value, True))
            stack.extend((operand, False) for operand in reversed(value.producer.inputs))
    return list(order)


def _vector(*scalars: jax.Array) -> jax.Array:
    return jnp.stack(scalars)


def check_optimizer(optimizer: object) -> None:
    if not (callable(getattr(optimizer, "init", None)) and hasattr(optimizer, "update")):
        raise Error(
            f"optimizer is a {type(optimizer).__name__}. Pass an optax transformation, such as "
            "optax.adamw(3e-4)."
        )
