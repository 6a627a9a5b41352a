"""Decides which values of an optimizer's update belong to which leaf.

A value *belongs* to a leaf if it is computed from the leaf's weights, gradient or state. That ends
at a reduction to a scalar. Whatever belongs to no leaf is *shared*: step counts, schedules, the
clip factor. A leaf whose operations are all elementwise can be updated window by window. Any other
is *whole*, and needs all of its arrays in memory at once, except along its batch axes.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Sequence

from jinfinity.compiler.graph import Graph, Op, Value
from jinfinity.compiler.slicing import is_elementwise
from jinfinity.core.errors import Error
from jinfinity.optim.batch_axes import MixedError, Position, follow
from jinfinity.optim.program import REDUCTIONS

MAX_SHARED_ELEMENTS = 1 << 16
"""The size of the largest array in the shared program, whose memory no budget counts."""

_SEVERAL = -1
# XLA computes only the slice that is used of these, and of elementwise operations.
_FUSED = ("broadcast_in_dim", "iota", "reshape", "squeeze", "transpose")


def cannot_split(op: Op | str, why: str) -> Error:
    return Error(
        f"The optimizer cannot be split into a program for each leaf: {op} {why}. Use one whose "
        "leaves meet only through scalars, as nearly all of optax's do."
    )


class Ownership:
    """The owners of the values in a graph from gradients, weights and state to their new values.

    Args:
        graph: Any inputs after the state are keyword arguments, which are shared.
        count: The number of leaves.
        whole_bytes: A leaf up to this size is made whole if that saves a pass over it. If it is
            infinite, no whole leaf is cut along its batch axes either.

    Attributes:
        owner: The leaf of each value that has one.
        leaf_of: The leaf of each operation that has one.
        whole: For each whole leaf, an operation that makes it so.
        batch_axes: For each batch axis of a whole leaf, where it lies in the leaf's values.
        reductions: The reductions from a leaf's values to a shared scalar.
        uniform: The shared values whose elements are all equal.
    """

    def __init__(self, graph: Graph, count: int, whole_bytes: float) -> None:
        self._graph = graph
        self._cuts_leaves = whole_bytes < math.inf
        self._gradients, self._weights = graph.inputs[:count], graph.inputs[count : 2 * count]
        self._new_state = graph.outputs[count:]
        self._state = graph.inputs[2 * count :][: len(self._new_state)]
        self.owner = {x: i for xs in (self._gradients, self._weights) for i, x in enumerate(xs)}
        self.whole: dict[int, Op] = {}
        self.batch_axes: dict[int, dict[int, dict[Value, Position]]] = defaultdict(dict)
        self.reductions: set[Op] = set()
        self.uniform: set[Value] = set()
        self.leaf_of: dict[Op, int] = {}
        self._propagate()
        while self._adopt_state():
            self._propagate()
        self._find_whole()
        if self._cuts_leaves:
            self._find_batch_axes()
        self._keep_inside(whole_bytes)

    def _propagate(self) -> None:
        """Gives each operation and its results to the leaf that owns its inputs."""
        owner = self.owner
        for op in self._graph.ops:
            if not (leaves := {owner[value] for value in op.inputs if value in owner}):
                continue
            if len(leaves) > 1:
                raise cannot_split(op, "mixes several leaves")
            if op.has_effects:
                raise cannot_split(op, "passes a whole leaf to a callback")
            self.leaf_of[op] = leaf = leaves.pop()
            if _is_reduction(op):
                self.reductions.add(op)
            else:
                owner.update(dict.fromkeys(op.outputs, leaf))

    def _adopt_state(self) -> bool:
        """Gives each state array to the leaf that it is computed from, or else is combined with.

        Returns whether any array got an owner.
        """
        owner = self.owner
        known = len(owner)
        pairs = zip(self._state, self._new_state, strict=True)
        owner.update({old: owner[new] for old, new in pairs if new in owner})
        if len(owner) == known:
            # A frozen leaf's momentum never meets a gradient, only the weights.
            roots = {x: {x} for x in self._state if x.size > 1 and x not in owner}
            met = defaultdict(set)
            large = {x for x in roots if _is_large(x)}
            for op in self._graph.ops if roots else ():
                found = {root for value in op.inputs for root in roots.get(value, ())}
                if found and (leaf := self.leaf_of.get(op)) is not None:
                    for root in found:
                        met[root].add(leaf)
                elif found:
                    roots.update({value: found for value in op.outputs if value.shape})
                if not large.isdisjoint(op.inputs) or any(map(_is_large, op.outputs)):
                    large.update(op.outputs)
            # A small array, such as Muon's coefficients, stays shared for all parts of the leaf.
            # `offload` cuts no leaf, and its checkpoints depend on which state is shared.
            for old, new in zip(self._state, self._new_state, strict=True):
                if len(met[old]) == 1:
                    leaf = met[old].pop()
                    is_own = old.shape == self._weights[leaf].shape or {old, new} & large
                    if is_own or not self._cuts_leaves:
                        owner[old] = leaf
        return len(owner) > known

    def _find_whole(self) -> None:
        owner, uniform = self.owner, self.uniform
        for op in self._graph.ops:
            is_pointwise = (is_elementwise(op) or op.name == "broadcast_in_dim") and all(
                value in owner or value in uniform or value.size == 1 for value in op.inputs
            )
            if (leaf := self.leaf_of.get(op)) is None:
                uniform.update(op.outputs if is_pointwise else ())
                continue
            shape = self._weights[leaf].shape
            is_pointwise &= op.name != "broadcast_in_dim" and op.outputs[0].shape == shape
            is_pointwise |= op in self.reductions
            if not is_pointwise or any(x.shape != shape for x in op.inputs if x in owner):
                self.whole.setdefault(leaf, op)

    def _find_batch_axes(self) -> None:
        ops = defaultdict(list)
        # For each shared value, the largest array that is needed for even one slice of it.
        bulk: dict[Value, int] = defaultdict(int)
        for op in self._graph.ops if self.whole else ():
            if op in self.leaf_of:
                ops[self.leaf_of[op]].append(op)
                continue
            made = () if is_elementwise(op) or op.name in _FUSED else op.outputs
            sizes = [0, *(bulk[x] for x in op.inputs), *(x.size for x in made)]
            bulk.update((x, max(sizes)) for x in op.outputs if x.shape)
        state: dict[int | None, dict[Value, Value]] = defaultdict(dict)
        for old, new in zip(self._state, self._new_state, strict=True):
            state[self.owner.get(old)][old] = new
        for leaf in self.whole:
            weights = self._weights[leaf]
            # Noise would be drawn for the whole leaf, again for each part.
            if all(bulk[x] < weights.size for op in ops[leaf] for x in op.inputs):
                for axis in (axis for axis, size in enumerate(weights.shape) if size > 1):
                    with contextlib.suppress(MixedError):
                        found = self._follow(leaf, axis, ops[leaf], state[leaf])
                        self.batch_axes[leaf][axis] = found

    def _follow(
        self, leaf: int, axis: int, ops: Sequence[Op], state: dict[Value, Value]
    ) -> dict[Value, Position]:
        """Follows one axis through a leaf's `ops`, and through its `state` into the next step."""
        weights = self._weights[leaf]
        size = weights.shape[axis]
        inside = [op for op in ops if op not in self.reductions]
        given = dict.fromkeys((self._gradients[leaf], weights), Position(axis))
        while True:
            known = follow(inside, given, size)
            found = {old: known[new] for old, new in state.items() if new in known}
            if found.keys() <= given.keys():
                break
            given = found | given
        found[weights] = known[self._graph.outputs[leaf]]
        # Each array must keep the axis where it had it, and hold nothing else along it.
        if any(x not in given or found.get(x) != given[x] for x in (weights, *state)):
            raise MixedError
        if any(x.shape[position.axis] != size for x, position in given.items()):
            raise MixedError
        # Each part adds its share to a reduction, so none may have the same terms as another.
        if any(op.inputs[0] not in known for op in ops if op in self.reductions):
            raise MixedError
        return known

    def _keep_inside(self, whole_bytes: float) -> None:
        """Gives a whole leaf the reductions that only it uses, such as LAMB's trust ratio.

        That saves a pass. Reductions of the gradient alone stay shared, since the backward pass
        takes them as it produces each gradient. So do those of a large leaf that can be updated in
        parts, such as Adafactor's on a stack of layers.
        """
        owner = self.owner
        ops = self._graph.ops
        # The values that need more than the gradients, and so are not known in the backward pass.
        late = {x for x in (*self._weights, *self._state) if x in owner}
        for op in ops:
            if op in self.reductions or not late.isdisjoint(op.inputs):
                late.update(op.outputs)
        if all(late.isdisjoint(op.inputs) for op in self.reductions):
            return

        # The leaf whose reductions each shared value is computed from.
        source: dict[Value, int] = {}
        for op in ops:
            if op in self.reductions:
                source[op.outputs[0]] = self.leaf_of[op]
            elif self.leaf_of.get(op) is None and (found := source.keys() & op.inputs):
                leaves = {source[value] for value in found}
                source |= dict.fromkeys(op.outputs, leaves.pop() if len(leaves) == 1 else _SEVERAL)

        # Of those values, the ones that reach the shared state, a callback or another leaf.
        escaping = source.keys() & self._new_state
        for op in reversed(ops):
            if not source.keys().isdisjoint(op.inputs):
                user = self.leaf_of.get(op)
                if user is None and not op.has_effects and escaping.isdisjoint(op.outputs):
                    user = source[op.outputs[0]]
                escaping.update(x for x in op.inputs if source.get(x, user) != user)

        for op in ops:
            if op in self.reductions:
                leaf = source[op.outputs[0]]
                must_be_whole = leaf in self.whole and not self.batch_axes[leaf]
                can_be_whole = must_be_whole or self._weights[leaf].nbytes <= whole_bytes
                if op.outputs[0] in escaping or late.isdisjoint(op.inputs) or not can_be_whole:
                    continue
                self.reductions.remove(op)
                self.whole.setdefault(leaf, op)
                self.batch_axes[leaf].clear()
            if users := [owner[value] for value in op.inputs if value in owner]:
                self.leaf_of[op] = users[0]
                owner.update(dict.fromkeys(op.outputs, users[0]))


def _is_large(value: Value) -> bool:
    return value.size > MAX_SHARED_ELEMENTS


def _is_reduction(op: Op) -> bool:
    return op.name in REDUCTIONS and not op.outputs[0].shape
