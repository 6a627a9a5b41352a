"""Splits an optax update into one elementwise program for each leaf and one shared program.

The update is traced once, with `apply_updates`. A value *belongs* to a leaf if it is computed from
that leaf's weights, gradient or state. Full reductions, such as the terms of a global norm, lead
out of a leaf; everything that belongs to no leaf (counts, schedules, the clip factor) is shared.
Since a leaf's operations are elementwise, its program is kept as a graph of scalars, which fits
any window of it.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jinfinity.errors import Error
from jinfinity.program import compat
from jinfinity.program.adam import adam_coefficients, is_square
from jinfinity.program.graph import (
    Builder,
    Folder,
    Graph,
    Op,
    Value,
    enclose,
    from_jaxpr,
    needed,
    trace,
    uncollected,
)
from jinfinity.program.identity import Keys, constant_key
from jinfinity.program.pushback import is_elementwise, reshape

REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "reduce_and", "reduce_or")
_MAX_SHARED_ELEMENTS = 1 << 16


@dataclass(frozen=True)
class Formula:
    """A graph of scalars, and the positions among the shared results of its last inputs."""

    graph: Graph
    scalars: tuple[int, ...]


@dataclass(frozen=True)
class Measure:
    """A reduction over one leaf of a formula of its gradient. `index` numbers it among all."""

    index: int
    reduction: str
    formula: Formula
    is_sum_of_squares: bool


@dataclass(frozen=True)
class LeafUpdate:
    """What the optimizer does with one leaf.

    Attributes:
        state: Its leaves of the optimizer state, the two moments in order if it is Adam.
        formula: From gradient, weights, state and scalars to weights and state. None if frozen.
        adam: If the formula is AdamW, the position of the kernel's coefficients.
    """

    state: tuple[int, ...]
    formula: Formula | None
    adam: int | None
    measures: tuple[Measure, ...]

    @property
    def reads_gradient(self) -> bool:
        return self.formula is not None or bool(self.measures)


@dataclass(frozen=True)
class OptimizerProgram:
    """An optimizer, split.

    Attributes:
        init: From the weights to the state's leaves.
        shared_state: The leaves of the state that belong to no weight.
        shared: From that state and the measures to the new state and then the scalars.
    """

    init: Graph
    state_tree: Any
    leaves: tuple[LeafUpdate, ...]
    shared_state: tuple[int, ...]
    shared: Graph

    @property
    def is_deferred(self) -> bool:
        """Whether no leaf can be updated until every gradient has been measured."""
        return any(leaf.measures for leaf in self.leaves)


@uncollected()
def split_optimizer(optimizer: optax.GradientTransformation, params: Any) -> OptimizerProgram:
    """Analyses `optimizer` on a pytree of abstract `params`."""
    init, state_tree = trace(optimizer.init, params)
    if any(value.is_key for value in init.outputs):
        raise Error("The optimizer's state holds a random key. Use one that adds no noise.")
    state = jax.tree.unflatten(state_tree, [value.abstract() for value in init.outputs])

    def update(gradients: Any, params: Any, state: Any) -> tuple[Any, Any]:
        updates, state = optimizer.update(gradients, state, params)
        return optax.apply_updates(params, updates), state

    graph = _Inliner().rewrite(trace(update, params, params, state)[0])
    return _Splitter(graph, len(init.inputs)).split(init, state_tree)


class _Inliner(Builder):
    """Nothing here is differentiated, and both sides of a `cond` are cheap."""

    def add(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        if op.name in ("custom_jvp_call", "custom_vjp_call", *compat.REMATS):
            return self.splice(from_jaxpr(compat.body(op.params)), inputs)
        if op.name == "cond" and not op.has_effects:
            results = [self.splice(from_jaxpr(x), inputs[1:]) for x in op.params["branches"]]
            return [
                self.call(lax.select_n, inputs[0], *cases) for cases in zip(*results, strict=True)
            ]
        return super().add(op, inputs)


class _Simplifier(Builder):
    """Shares equal operations, so that leaves share scalars, and drops what changes nothing."""

    def __init__(self) -> None:
        super().__init__()
        self._keys, self._fold = Keys(derivatives=False), Folder()
        self._seen: dict[Hashable, Sequence[Value]] = {}

    def add(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        result = op.outputs[0] if op.outputs else None
        if result and not result.shape:
            if op.name == "add":
                for kept, other in (inputs, inputs[::-1]):
                    if (known := self._fold(other)) is not None and known == 0:
                        return [kept]
            keeps = op.name in ("copy", "convert_element_type", "stop_gradient")
            if (keeps or op.params.get("y") == 1) and inputs[0].dtype == result.dtype:
                return [inputs[0]]
        if op.has_effects:
            return super().add(op, inputs)
        key = (self._keys.op(op), *(constant_key(x) if x.is_literal else x for x in inputs))
        if key not in self._seen:
            self._seen[key] = super().add(op, inputs)
        return self._seen[key]


def _is_reduction(op: Op) -> bool:
    return op.name in REDUCTIONS and not op.outputs[0].shape


def _refuse(op: Op, why: str) -> Error:
    return Error(
        f"The optimizer cannot be applied window by window: {op} {why}. Use an elementwise "
        "optimizer (adamw, adam, sgd, lion, ...), with schedules, masks and global-norm clipping "
        "as you like. To accumulate gradients before a clip, set micro_batches."
    )


class _Splitter:
    def __init__(self, graph: Graph, count: int) -> None:
        self._graph = graph
        self._gradients, self._weights = graph.inputs[:count], graph.inputs[count : 2 * count]
        self._state = graph.inputs[2 * count :]
        self._new_weights, self._new_state = graph.outputs[:count], graph.outputs[count:]
        self._builder = _Simplifier()
        self._owner = self._owners()
        # A value of the traced graph becomes a scalar if it belongs to a leaf or is the same
        # everywhere, and stays whole if it is shared.
        self._point = {x: Value((), x.dtype) for x in graph.inputs if x in self._owner}
        self._whole: dict[Value, Value] = {}
        self._owned = set(self._point.values())
        self._reduced: list[tuple[Op, Value]] = []
        self._scalars: dict[Value, int] = {}
        self._adams: dict[Formula, tuple[int | None, bool]] = {}
        self._formulas: dict[Hashable, Graph] = {}

    def _owners(self) -> dict[Value, int]:
        owner = {x: leaf for xs in (self._gradients, self._weights) for leaf, x in enumerate(xs)}
        # State joins the leaf that it meets, however late: a frozen leaf's never meets a gradient.
        roots = {value: {value} for value in self._state if value.shape}
        for op in self._graph.ops:
            if found := {root for value in op.inputs for root in roots.get(value, ())}:
                roots.update({value: found for value in op.outputs if value.shape})
        known = -1
        while known != len(owner):
            known = len(owner)
            for op in self._graph.ops:
                leaves = {owner[value] for value in op.inputs if value in owner}
                if not leaves or _is_reduction(op):
                    continue
                if len(leaves) > 1:
                    raise _refuse(op, "mixes several leaves")
                met = (root for value in op.inputs for root in roots.get(value, ()))
                owner.update(dict.fromkeys((*op.outputs, *met), *leaves))
            for old, new in zip(self._state, self._new_state, strict=True):
                if new in owner:
                    owner[old] = owner[new]
        return owner

    def _as_point(self, value: Value) -> Value | None:
        if value in self._point:
            return self._point[value]
        return (
            reshape(self._builder, self._whole.get(value, value), ()) if value.size == 1 else None
        )

    def _lower(self, op: Op) -> None:
        leaf = next((self._owner[value] for value in op.inputs if value in self._owner), None)
        if leaf is not None and _is_reduction(op):
            self._whole[op.outputs[0]] = op.outputs[0].like()
            self._reduced.append((op, self._whole[op.outputs[0]]))
            return
        if leaf is None:
            outputs = self._builder.add(op, [self._whole.get(value, value) for value in op.inputs])
            self._whole.update(zip(op.outputs, outputs, strict=True))
        elif not is_elementwise(op) or op.outputs[0].shape != self._weights[leaf].shape:
            raise _refuse(op, "is not elementwise")
        if op.name == "broadcast_in_dim" or is_elementwise(op):
            points = [point for value in op.inputs if (point := self._as_point(value))]
            if len(points) < len(op.inputs):
                if leaf is not None:
                    raise _refuse(op, "reads an array that is neither a weight nor state")
            elif op.name == "broadcast_in_dim":
                self._point[op.outputs[0]] = points[0]
            else:
                self._point[op.outputs[0]] = self._builder.resized(op, points, ())
                if not self._owned.isdisjoint(points):
                    self._owned.add(self._point[op.outputs[0]])

    def split(self, init: Graph, state_tree: Any) -> OptimizerProgram:
        for op in self._graph.ops:
            self._lower(op)
        state: list[list[int]] = [[] for _ in self._weights]
        shared_state: list[int] = []
        for index, value in enumerate(self._state):
            (state[self._owner[value]] if value in self._owner else shared_state).append(index)
        measures: list[list[Measure]] = [[] for _ in self._weights]
        for index, (op, _) in enumerate(self._reduced):
            measures[self._owner[op.inputs[0]]].append(self._measure(index, op))
        leaves = [self._leaf(i, state[i], tuple(measures[i])) for i in range(len(self._weights))]

        for index in shared_state:
            self._check_type(self._state[index], self._new_state[index])
        new_state = [self._whole.get(x, x) for x in (self._new_state[i] for i in shared_state)]
        inputs = [*(self._state[i] for i in shared_state), *(value for _, value in self._reduced)]
        outputs = (*new_state, *self._scalars)
        shared = Graph(tuple(inputs), tuple(needed(self._builder.ops, outputs)), outputs)
        for op in shared.ops:
            if any(value.size > _MAX_SHARED_ELEMENTS for value in op.outputs):
                raise _refuse(op, "works on a large array that belongs to no weight")
        return OptimizerProgram(init, state_tree, tuple(leaves), tuple(shared_state), shared)

    def _measure(self, index: int, op: Op) -> Measure:
        gradient = self._point[self._gradients[self._owner[op.inputs[0]]]]
        operand = self._point[op.inputs[0]]
        sources = set(_ancestors([operand]))
        inputs = {*self._owned.intersection(x for x in sources if x.producer is None)}
        if inputs - {gradient} or not sources.isdisjoint(value for _, value in self._reduced):
            raise _refuse(op, "reduces something other than the gradient")
        is_native = op.name == "reduce_sum" and is_square(operand) is gradient
        return Measure(index, op.name, self._formula([gradient], [operand]), is_native)

    def _leaf(self, leaf: int, state: list[int], measures: tuple[Measure, ...]) -> LeafUpdate:
        def points(state: list[int]) -> tuple[list[Value], list[Value]]:
            old = [self._weights[leaf], *(self._state[i] for i in state)]
            new = [self._new_weights[leaf], *(self._new_state[i] for i in state)]
            for before, after in zip(old, new, strict=True):
                self._check_type(before, after)
            return [self._point[x] for x in old], [self._as_point(x) or x for x in new]

        if not self._weights[leaf].is_inexact:
            return LeafUpdate(tuple(state), None, None, measures)
        gradient, (old, new) = self._point[self._gradients[leaf]], points(state)
        if old == new:
            return LeafUpdate(tuple(state), None, None, measures)
        # Leaves with the same formula and scalars need to be recognised only once.
        formula = self._formula([gradient, *old], new)
        if formula not in self._adams:
            self._adams[formula] = None, False
            for is_reversed in (False, True) if len(state) == 2 else ():
                moments = points(state[::-1] if is_reversed else state)
                if found := adam_coefficients(self._builder, self._owned, gradient, *moments):
                    vector = self._builder.call(_vector, *found)
                    self._adams[formula] = self._export(vector), is_reversed
                    break
        adam, is_reversed = self._adams[formula]
        if is_reversed:
            old, new = points(state := state[::-1])
            formula = self._formula([gradient, *old], new)
        return LeafUpdate(tuple(state), formula, adam, measures)

    def _formula(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Formula:
        values = _ancestors(outputs, self._owned)
        ops = [value.producer for value in values if value in self._owned and value.producer]
        scalars = [value for value in enclose(ops, outputs).inputs if value not in self._owned]
        graph = Graph((*inputs, *scalars), tuple(ops), tuple(outputs))
        graph = self._formulas.setdefault(Keys(derivatives=False).graph(graph), graph)
        return Formula(graph, tuple(map(self._export, scalars)))

    def _export(self, value: Value) -> int:
        return self._scalars.setdefault(value, len(self._scalars))

    @staticmethod
    def _check_type(old: Value, new: Value) -> None:
        if (old.shape, old.dtype) != (new.shape, new.dtype):
            raise Error(
                f"The optimizer turns state of type {old.dtype}{list(old.shape)} into "
                f"{new.dtype}{list(new.shape)}. Make its init and update agree on the types."
            )


def _ancestors(roots: Sequence[Value], through: set[Value] | None = None) -> list[Value]:
    """`roots` and what they are computed from, inputs first. Only passes `through` those given."""
    order: dict[Value, None] = {}
    stack = [(value, False) for value in reversed(roots)]
    while stack:
        value, is_ready = stack.pop()
        if is_ready or value.producer is None or (through is not None and value not in through):
            order[value] = None
        elif value not in order:
            stack.append((value, True))
            stack.extend((operand, False) for operand in reversed(value.producer.inputs))
    return list(order)


def _vector(*scalars: jax.Array) -> jax.Array:
    return jnp.stack(scalars)
