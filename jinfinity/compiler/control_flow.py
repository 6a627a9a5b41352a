"""Cuts a forward pass into basic blocks, at the loops and branches that hold too many weights.

A `while_loop` or a `cond` cannot be unrolled, and a long scan around the whole model should not be.
So each becomes jumps between blocks, which the host follows. A block is a forward pass of its own.
A sampler has three:

    block 0   state = prefill(W, prompt)    jump to 1 if goes_on(state), and else to 2
    block 1   state = step(W, state)        jump to 1 if goes_on(state), and else to 2
    block 2   return finish(W, state)

The condition ends the body's block, so a loop repeats one plan. What is computed from the weights
before a loop, such as a cast or a normalised copy, would not fit the device if it were kept. So
each block recomputes it where it is first used, and only small results such as norms are kept.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jinfinity.compiler.graph import (
    Graph,
    Op,
    Value,
    constant,
    external,
    from_jaxpr,
    gc_paused,
    needed,
)
from jinfinity.compiler.views import ViewFinder
from jinfinity.core import compat

_JUMPS = frozenset({"cond", "scan", "while"})
# A guess at the turns of a loop, to compare the blocks inside it with those outside.
_TURNS = 8


class Thresholds(NamedTuple):
    """Which loops and branches become jumps.

    Attributes:
        stage_bytes: The weights that a stage should hold. A scan with no more stays as it is.
        whole_bytes: The weights up to which a `while_loop` or a `cond` stays as it is.
        unrolled_turns: The length up to which a scan is left to be unrolled.
    """

    stage_bytes: int
    whole_bytes: int
    unrolled_turns: float = math.inf


@dataclass(eq=False)
class Block:
    """A run of operations with no jump inside.

    Attributes:
        graph: Its inputs are the weights, and then every value that is live when it starts, even
            if only a later block reads it. So a plan for it counts them all.
        successors: The blocks among which its first output chooses. The last block has none.
        names: For each of its other outputs, the input of those blocks that it becomes.
        traffic: A guess at the bytes of weights that it reads in one call of the function.
    """

    graph: Graph
    successors: list["Block"] = field(default_factory=list)
    names: tuple[Value, ...] = ()
    traffic: int = 0


@gc_paused()
def basic_blocks(model: Graph, count: int, thresholds: Thresholds) -> list[Block]:
    """The blocks of `model`, whose first `count` inputs are weights. The first is the entry."""
    may_jump = any(op.name in _JUMPS or _holds_jumps(op) for op in model.ops)
    blocks = _Cutter(model.inputs[:count], thresholds).cut(model) if may_jump else []
    return blocks if len(blocks) > 1 else [Block(model)]


def _holds_jumps(op: Op) -> bool:
    """Whether a loop or a branch lies in it. The host cannot follow one that each shard takes."""
    names = (eqn.primitive.name for eqn in compat.equations_in(op.params))
    return op.name != "shard_map" and not _JUMPS.isdisjoint(names)


class _Cutter(ViewFinder):
    """The pass that inlines the bodies of loops and branches, and notes where each block ends."""

    def __init__(self, leaves: Sequence[Value], thresholds: Thresholds) -> None:
        super().__init__(leaves, thresholds.stage_bytes)
        self._thresholds = thresholds
        self._blocks = [Block(Graph((), (), ()))]
        self._start = 0
        self._runs = 1
        # What depends only on weights, constants and scalars, and whether weights are behind it.
        self._fixed = dict.fromkeys(leaves, True)
        # The position of each operation that blocks recompute.
        self._recomputed: dict[Op, int] = {}

    def cut(self, model: Graph) -> list[Block]:
        self._end_block(self.splice(model, model.inputs))
        self._blocks.pop()
        _find_live_values(self._blocks, model.inputs, len(self.leaves))
        return self._blocks

    def should_inline(self, op: Op, inputs: Sequence[Value]) -> bool:
        """Inlines only to reach a loop or a branch. The rest is left to each block's own plan."""
        return _holds_jumps(op) and super().should_inline(op, inputs)

    def add(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        if op.name in ("while", "cond"):
            if sum(map(self._streamed_bytes, set(inputs))) > self._thresholds.whole_bytes:
                return self._while(op, inputs) if op.name == "while" else self._branch(op, inputs)
        elif op.name == "scan" and self._repeats_the_model(op, inputs):
            return self._scan(op, inputs)
        outputs = super().add(op, inputs)
        if self.ops and outputs is self.ops[-1].outputs and not op.has_effects:
            self._classify(self.ops[-1])
        return outputs

    def _classify(self, op: Op) -> None:
        is_fixed = all(x in self._fixed or x.size == 1 or x.constant is not None for x in op.inputs)
        is_view = any(map(self.is_lazy, op.outputs))
        if is_fixed or is_view:
            self._fixed |= dict.fromkeys(op.outputs, any(map(self._fixed.get, op.inputs)))
            largest = max((value.size for value in op.inputs), default=0)
            if is_view or sum(value.size for value in op.outputs) > max(largest // 2, 1):
                self._recomputed[op] = len(self.ops)

    def _streamed_bytes(self, value: Value) -> int:
        """The bytes of weights that a stage would hold if it took `value` whole."""
        is_prepared = self._fixed.get(value) and value.producer in self._recomputed
        return max(self.weight_bytes(value), value.nbytes if is_prepared else 0)

    def _repeats_the_model(self, scan: Op, inputs: Sequence[Value]) -> bool:
        """Whether a scan is long and one turn reads most of its weights, unlike one over layers."""
        weights = {value: value.like() for value in inputs if self.weight_bytes(value)}
        total = sum(value.nbytes for value in weights)
        if scan.params["length"] <= self._thresholds.unrolled_turns or total <= self.limit:
            return False
        if not weights.keys().isdisjoint(inputs[sum(compat.scan_arity(scan.params)) :]):
            return False
        turn = ViewFinder(list(weights.values()), self.limit)
        once = replace(scan, params={**scan.params, "length": 1})
        turn.add(once, [weights.get(value, value) for value in inputs])
        return 2 * turn.bytes_read(turn.ops) > total

    def _while(self, op: Op, inputs: Sequence[Value]) -> list[Value]:
        condition, body = (from_jaxpr(op.params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
        first = op.params["cond_nconsts"]
        second = first + op.params["body_nconsts"]
        initial = inputs[second:]
        # What the body hands on unchanged is not carried, so weights in the state stay views.
        pairs = zip(body.inputs[second - first :], body.outputs, strict=True)
        changed = [i for i, (old, new) in enumerate(pairs) if new is not old]

        def whole(carried: Sequence[Value]) -> list[Value]:
            known = dict(zip(changed, carried, strict=True))
            return [known.get(i, value) for i, value in enumerate(initial)]

        def tested(carried: Sequence[Value]) -> list[Value]:
            return [*self.splice(condition, [*inputs[:first], *whole(carried)]), *carried]

        def turn(goes_on: Value, *old: Value) -> list[Value]:
            results = self.splice(body, [*inputs[first:second], *whole(old)])
            new = [results[i] for i in changed]
            if goes_on.shape:
                new = [self.call(_select_rows, goes_on, *x) for x in zip(new, old, strict=True)]
            return tested(new)

        return whole(self._loop(tested([initial[i] for i in changed]), turn))

    def _scan(self, op: Op, inputs: Sequence[Value]) -> list[Value]:
        body = from_jaxpr(compat.body(op.params))
        constants, carried = compat.scan_arity(op.params)
        length = op.params["length"]
        start, stop, step = (length - 1, -1, -1) if op.params["reverse"] else (0, length, 1)

        def turn(_: Value, index: Value, *state: Value) -> list[Value]:
            pick = {"axis": 0, "keepdims": False}
            stacked = inputs[constants + carried :]
            row = [self.call(lax.dynamic_index_in_dim, x, index, **pick) for x in stacked]
            results = self.splice(body, [*inputs[:constants], *state[:carried], *row])
            for i in range(carried, len(results)):
                update = lax.dynamic_update_index_in_dim
                results[i] = self.call(update, state[i], results[i], index, axis=0)
            index = self.call(lax.add, index, constant(step, np.int32))
            return [self.call(lax.ne, index, constant(stop, np.int32)), index, *results]

        empty = (self.call(jnp.zeros, shape=x.shape, dtype=x.dtype) for x in op.outputs[carried:])
        state = (constant(start, np.int32), *inputs[constants : constants + carried], *empty)
        return self._loop([constant(np.True_), *state], turn)[1:]

    def _loop(self, initial: Sequence[Value], turn: Callable[..., list[Value]]) -> list[Value]:
        """Adds a loop over a state whose first value says whether to go on. Returns the others."""
        state = [value.like() for value in initial]
        before = self._end_block([self.call(jnp.any, initial[0]), *initial], state)
        body = self._blocks[-1]
        self._runs *= _TURNS
        results = turn(*state)
        last = self._end_block([self.call(jnp.any, results[0]), *results], state)
        self._runs //= _TURNS
        before.successors = last.successors = [self._blocks[-1], body]
        return state[1:]

    def _branch(self, op: Op, inputs: Sequence[Value]) -> list[Value]:
        results = [value.like() for value in op.outputs]
        before = self._end_block(inputs[:1])
        ends = []
        for branch in op.params["branches"]:
            before.successors.append(self._blocks[-1])
            outputs = self.splice(from_jaxpr(branch), inputs[1:])
            ends.append(self._end_block([constant(0, np.int32), *outputs], results))
        for end in ends:
            end.successors = [self._blocks[-1]]
        return results

    def _end_block(self, outputs: Sequence[Value], names: Sequence[Value] = ()) -> Block:
        """Ends the present block, which it returns, and starts the next."""
        ops: dict[Op, None] = {}

        def prepare(values: Sequence[Value]) -> None:
            found, stack = set(), [value.producer for value in values]
            while stack:
                op = stack.pop()
                if op and op in self._recomputed and op not in ops and op not in found:
                    found.add(op)
                    stack += [value.producer for value in op.inputs]
            ops.update(dict.fromkeys(sorted(found, key=self._recomputed.__getitem__)))

        for op in self.ops[self._start :]:
            if op not in self._recomputed:
                prepare(op.inputs)
                ops[op] = None
        prepare(outputs)
        block = self._blocks[-1]
        block.graph = Graph((), tuple(ops), tuple(outputs))
        block.names = tuple(names)
        block.traffic = self._runs * self.bytes_read(block.graph.ops)
        self._start = len(self.ops)
        self._blocks.append(Block(Graph((), (), ())))
        return block


def _find_live_values(blocks: Sequence[Block], inputs: Sequence[Value], count: int) -> None:
    """Gives each block the inputs and outputs that carry what is live, and drops its dead code.

    The function's own `inputs` are live throughout, since the caller may hold them on the device.
    """
    drafts = {block: (block.graph, block.names) for block in blocks}
    is_growing = True
    while is_growing:
        is_growing = False
        for block, (draft, names) in reversed(drafts.items()):
            outputs = draft.outputs
            if block.successors:
                assigned = dict(zip(names, outputs[1:], strict=True))
                wanted = (x for after in block.successors for x in after.graph.inputs[count:])
                block.names = tuple(dict.fromkeys(wanted))
                outputs = (outputs[0], *(assigned.get(name, name) for name in block.names))
            ops = needed(draft.ops, outputs)
            used = (value for value in external(ops, outputs) if value.constant is None)
            live = tuple(dict.fromkeys([*inputs, *used]))
            is_growing |= len(live) > len(block.graph.inputs)
            block.graph = Graph(live, ops, outputs)


def _select_rows(goes_on: jax.Array, new: jax.Array, old: jax.Array) -> jax.Array:
    """Under `vmap` a loop runs until all rows have stopped, and a stopped row keeps its state."""
    return lax.select(lax.broadcast_in_dim(goes_on, new.shape, range(goes_on.ndim)), new, old)
