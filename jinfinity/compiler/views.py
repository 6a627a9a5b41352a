"""Finds *views*: values that are computed from weights cheaply enough to redo at each use.

A cast, a transpose, one layer of a stack and LoRA's `W + A @ B` are views. A view is never passed
between stages. Each operation that uses one computes the box that it needs from the stored leaves.
"""

from collections.abc import Iterator, Sequence

from jinfinity.compiler.graph import Op, Value
from jinfinity.compiler.inlining import Inliner
from jinfinity.compiler.shard_maps import ShardMapOpener, can_open
from jinfinity.compiler.slicing import SliceRule, can_push, push, walk
from jinfinity.core.boxes import Box, Grid, Window, volume, whole

_GENERATORS = ("broadcast_in_dim", "iota", "random_bits")
# A longer chain is a computation in its own right, and recomputing it would take quadratic time.
_MAX_DEPTH = 32


class ViewFinder(Inliner):
    """A pass that finds views, and inlines whatever wraps more than `limit` bytes of weights."""

    def __init__(self, leaves: Sequence[Value], limit: int) -> None:
        super().__init__()
        self.leaves = {value: leaf for leaf, value in enumerate(leaves)}
        self.limit = limit
        self._depth = dict.fromkeys(leaves, 0)
        self._is_opening = False

    def is_lazy(self, value: Value) -> bool:
        return value in self._depth

    def should_inline(self, op: Op, inputs: Sequence[Value]) -> bool:
        return sum(map(self.weight_bytes, set(inputs))) > self.limit

    def add(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        may_open = op.name == "shard_map" and not self._is_opening
        if may_open and self.should_inline(op, inputs) and can_open(op):
            # The small ones that it turns into must stay closed.
            self._is_opening = True
            results = ShardMapOpener(self, op).open(inputs)
            self._is_opening = False
            return results
        outputs = super().add(op, inputs)
        if self.ops and outputs is self.ops[-1].outputs and self.makes_view(op, inputs):
            self._depth[outputs[0]] = 1 + max((self._depth.get(x, 0) for x in inputs), default=0)
        return outputs

    def makes_view(self, op: Op, inputs: Sequence[Value]) -> bool:
        """Whether the result of `op` on `inputs` is a view."""
        views = [value for value in inputs if self.is_lazy(value)]
        others = [value for value in inputs if not self.is_lazy(value)]
        if not (views or op.name in _GENERATORS) or not can_push(op):
            return False
        result = op.outputs[0]
        if not views:
            # A mask or a constant of a large leaf's shape must not exist whole either.
            return result.nbytes > self.limit
        if max(self._depth[value] for value in views) >= _MAX_DEPTH:
            return False
        if op.name == "dot_general":
            # Only a low-rank product of weights, which is larger than its factors.
            return not others and result.size > sum(value.size for value in inputs)
        if all(value.size == 1 or value.constant is not None for value in others):
            return True
        are_small = all(value.nbytes <= self.limit for value in others)
        return are_small and any(self.weight_bytes(value) > self.limit for value in views)

    def expand(self, value: Value, box: Box) -> SliceRule | None:
        if value.producer is None or not self.is_lazy(value):
            return None
        return push(value.producer, box)

    def windows(self, value: Value, box: Box) -> Iterator[Window]:
        """The boxes of stored leaves that `box` of `value` is computed from."""
        for (part, part_box), _ in walk((value, box), self.expand):
            if part in self.leaves and part.size:
                yield Window(self.leaves[part], part_box)

    def bytes_read(self, ops: Sequence[Op]) -> int:
        """The bytes of the distinct boxes of leaves that these operations use."""
        users = (op for op in ops if not any(map(self.is_lazy, op.outputs)))
        views = {value for op in users for value in op.inputs if self.is_lazy(value)}
        read = {window for value in views for window in self.windows(value, whole(value.shape))}
        sizes = [leaf.dtype.itemsize for leaf in self.leaves]
        return sum(volume(box) * sizes[leaf] for leaf, box in read)

    def weight_bytes(self, value: Value, box: Box | None = None, grids: Sequence[Grid] = ()) -> int:
        """The bytes of weights behind a box of `value`, in whole cells of `grids` if given."""
        stored = product = 0
        root = (value, whole(value.shape) if box is None else box)
        for (part, part_box), rule in walk(root, self.expand):
            if part in self.leaves and part.size:
                cells = grids[self.leaves[part]].around(part_box).box if grids else part_box
                stored += volume(cells) * part.dtype.itemsize
            elif rule and part.producer and part.producer.name == "dot_general":
                # A low-rank product is as large as a weight, though its factors are small.
                product = max(product, volume(part_box) * part.dtype.itemsize)
        return max(stored, product)
