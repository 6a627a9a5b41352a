"""An optax update after `splitting`: a program for each leaf, and one that all leaves share.

An update makes *passes* over the leaves. Each but the last only takes reductions, such as the terms
of a global norm. The last writes the new weights and state. The shared program runs before every
pass, and turns step counts, schedules and earlier reductions into the scalars for that pass.
"""

import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.tree_util import DictKey, KeyPath

from jinfinity.compiler.graph import Graph, Op, trace
from jinfinity.core.boxes import Box, Shape, along, whole
from jinfinity.optim.batch_axes import BatchAxis
from jinfinity.optim.narrowing import narrow

REDUCTIONS = {
    "reduce_sum": "sum",
    "reduce_max": "max",
    "reduce_min": "min",
    "reduce_and": "all",
    "reduce_or": "any",
}
"""The reductions that can be taken in parts, and their names in NumPy."""

VALUE: KeyPath = (DictKey("value"),)
"""Where optax expects the loss among an update's keyword arguments."""


@dataclass(frozen=True)
class Formula:
    """A function of a leaf's gradient, then perhaps its weights and state, then shared scalars.

    Attributes:
        graph: It works on single elements if `is_pointwise`, and so fits a window of any shape.
            Otherwise it works on whole arrays.
        scalars: For each of its last inputs, the position among the shared program's scalars.
            In a formula for part of a leaf, `~axis` stands for where the part starts on that axis.
    """

    graph: Graph
    scalars: tuple[int, ...]
    is_pointwise: bool

    @property
    def reads_state(self) -> bool:
        return len(self.graph.inputs) - len(self.scalars) > 1

    def __call__(self, arrays: Sequence[jax.Array], scalars: Sequence[jax.Array]) -> list[Any]:
        def function(*xs: jax.Array) -> list[jax.Array]:
            return self.graph(*xs, *scalars)

        for _ in range(arrays[0].ndim if self.is_pointwise else 0):
            function = jax.vmap(function)
        return list(function(*arrays))


@dataclass(frozen=True)
class Reduction:
    """A reduction to a scalar of a formula over one leaf, such as its term of a global norm.

    Attributes:
        index: Its position among the reductions of all leaves.
        pass_: The pass that takes it, from 0.
        kind: NumPy's name for it.
        is_norm: Whether it is the sum of the gradient's squares.
    """

    index: int
    pass_: int
    kind: str
    formula: Formula
    is_norm: bool


@dataclass(frozen=True)
class LeafUpdate:
    """What the optimizer does with one leaf.

    Attributes:
        state: The positions of its arrays in the flat optimizer state. For Adam, the first moment
            and then the second.
        formula: It gives the new weights and state. It is None if the leaf is frozen.
        adam: If the formula is AdamW, the position of its coefficients among the shared scalars.
        whole_for: The operation that makes the leaf be updated whole, or None if windows will do.
        batch_axes: The axes along which even a whole leaf can be cut, such as that of its layers.
    """

    state: tuple[int, ...]
    formula: Formula | None
    adam: int | None
    reductions: tuple[Reduction, ...]
    whole_for: Op | None
    batch_axes: tuple[BatchAxis, ...] = ()

    def part(self, shape: Shape, window: Box) -> Box:
        """The smallest box of the leaf that holds a window and can be updated by itself."""
        box = whole(shape) if self.whole_for else window
        for axis, _ in self.batch_axes:
            box = along(box, axis, *window[axis])
        return box

    def state_box(self, position: int, shape: Shape, part: Box) -> Box:
        """The box that goes with a part of the leaf, in its state array of this `shape`."""
        box = whole(shape) if self.whole_for else part
        for axis, state in self.batch_axes:
            box = along(box, state[position], *part[axis])
        return box

    @property
    def reads_gradient(self) -> bool:
        return self.formula is not None or bool(self.reductions)

    @property
    def reads_weights(self) -> bool:
        return self.formula is not None or any(x.formula.reads_state for x in self.reductions)


@dataclass(frozen=True)
class RandomKeyLeaves:
    """The random keys in a flat optimizer state, with their dtypes. Graphs hold their raw data."""

    dtypes: dict[int, Any]

    def wrap(self, leaves: Iterable[Any]) -> list[Any]:
        wrapped = list(leaves)
        for index, dtype in self.dtypes.items():
            wrapped[index] = jax.random.wrap_key_data(jnp.asarray(wrapped[index][...]), dtype=dtype)
        return wrapped

    def unwrap(self, leaves: Iterable[Any]) -> list[Any]:
        return [jax.random.key_data(x) if i in self.dtypes else x for i, x in enumerate(leaves)]


@dataclass(frozen=True)
class OptimizerProgram:
    """An optimizer that has been split by leaf.

    Attributes:
        init: The graph from the weights to the flat state.
        shared_state: The positions in the flat state of the arrays that belong to no leaf.
        shared: The graph from the shared state, the `arguments` and the reductions' totals to the
            new shared state, followed by the scalars that the formulas take.
        arguments: The paths of those arrays among the update's keyword arguments that it uses.
    """

    init: Graph
    state_tree: jax.tree_util.PyTreeDef
    keys: RandomKeyLeaves
    leaves: tuple[LeafUpdate, ...]
    shared_state: tuple[int, ...]
    shared: Graph
    arguments: tuple[KeyPath, ...] = ()
    _narrowed: dict[Hashable, Graph] = field(default_factory=dict, init=False, compare=False)

    def narrowed(self, leaf: int, formula: Formula, shape: Shape) -> Formula:
        """One of a leaf's formulas, for a part of the leaf that has this shape."""
        for axis, state in () if formula.is_pointwise else self.leaves[leaf].batch_axes:
            if shape[axis] < formula.graph.inputs[0].shape[axis]:
                axes = (axis, axis, *state) if formula.reads_state else (axis,)
                if (key := (formula.graph, axes, shape[axis])) not in self._narrowed:
                    self._narrowed[key] = narrow(*key)
                formula = Formula(self._narrowed[key], (*formula.scalars, ~axis), False)
        return formula

    @property
    def reductions(self) -> list[Reduction]:
        return sorted((x for leaf in self.leaves for x in leaf.reductions), key=lambda x: x.index)

    @property
    def state_bytes(self) -> int:
        """The size of the state that belongs to the leaves."""
        return sum(self.init.outputs[index].nbytes for leaf in self.leaves for index in leaf.state)

    @property
    def reduction_passes(self) -> int:
        return max((x.pass_ + 1 for x in self.reductions), default=0)

    @property
    def shared_without_effects(self) -> Graph:
        """The shared program without callbacks, for all passes but the last, so they fire once."""
        has_effects = any(op.has_effects for op in self.shared.ops)
        return self.shared.of(self.shared.outputs) if has_effects else self.shared


def with_norm(program: OptimizerProgram) -> OptimizerProgram:
    """`program`, extended to take the squared norm of every gradient that it reads."""
    leaves = list(program.leaves)
    indices = itertools.count(len(program.reductions))
    squares = {
        dtype: Formula(trace(_squared, jax.ShapeDtypeStruct((), dtype))[0], (), is_pointwise=True)
        for dtype in {value.dtype for value in program.init.inputs}
    }
    for i, (leaf, value) in enumerate(zip(leaves, program.init.inputs, strict=True)):
        if leaf.reads_gradient and not any(x.is_norm for x in leaf.reductions):
            norm = Reduction(next(indices), 0, "sum", squares[value.dtype], is_norm=True)
            leaves[i] = replace(leaf, reductions=(*leaf.reductions, norm))
    return replace(program, leaves=tuple(leaves))


def _squared(x: jax.Array) -> jax.Array:
    return jnp.real(x * jnp.conj(x))
