"""Sequence tiling: work that treats positions alone is done on a few of them at a time.

The pass finds *runs* of operations through which one axis can be followed (`following`), and makes
a loop (`tile_loops`) of each run that has an inner value over the limit. Whether the axis is one of
positions, of queries or of examples makes no difference.

1. A run starts at any operation, along any axis of an operand. The axis that saves most wins.
2. It ends as soon as it has saved much and leaves no more alive than it found, since a stage may
   well end there too.
3. Otherwise it can go on until an operation mixes the slices or its weights exceed a stage's, and
   it ends where it has saved most until then.

A transformer's layer thus becomes a loop for the norm and the projections, its attention, and a
loop from the output projection to the end of the feed-forward network.
"""

import contextlib
import functools
import math
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jax.extend.core import JaxprEqn

from jinfinity.compiler.axes import MixedError, Position
from jinfinity.compiler.cache_keys import CacheKeys
from jinfinity.compiler.costs import cost
from jinfinity.compiler.following import REARRANGING, Follower, generated_by
from jinfinity.compiler.graph import Graph, Op, Value, external, from_jaxpr, needed
from jinfinity.compiler.steps import Placed, Step, operands
from jinfinity.compiler.tile_loops import loop
from jinfinity.compiler.views import ViewFinder
from jinfinity.core import compat

# A loop is worth its copies if its inner values are this many times its operands and results.
_GAIN = 2


class TileLimit(NamedTuple):
    """How to tile activations.

    Attributes:
        nbytes: The most bytes of one value in one tile, on all devices together.
        sharded: The sizes of the inputs' axes that are sharded over devices. Those stay whole.
    """

    nbytes: int
    sharded: frozenset[int] = frozenset()


def largest_result(ops: Sequence[Op]) -> tuple[int, Op | None]:
    """The bytes of the largest value that `ops` or their bodies compute, and the first to do so."""
    found = ((x.nbytes, op) for op in _innermost(ops) for x in op.outputs)
    return max(found, key=lambda pair: pair[0], default=(0, None))


def _innermost(ops: Sequence[Op]) -> Iterator[Op]:
    for op in ops:
        for body in () if op.is_kernel else compat.bodies(op.params):
            for inner in _innermost(from_jaxpr(body).ops):
                yield replace(inner, callers=(*inner.callers, op.origin, *op.callers))
        if op.name not in REARRANGING:
            yield op


class LayerOpener(ViewFinder):
    """A `ViewFinder` that also inlines the layers which hide a value over the `tile` limit."""

    def __init__(self, leaves: Sequence[Value], limit: int, tile: TileLimit) -> None:
        super().__init__(leaves, limit)
        self._tile = tile

    def should_inline(self, op: Op, inputs: Sequence[Value]) -> bool:
        if super().should_inline(op, inputs):
            return True
        if op.name == "scan":
            has_layers = any(map(self.weight_bytes, inputs[sum(compat.scan_arity(op.params)) :]))
        else:
            has_layers = op.name in compat.REMATS and any(map(self.weight_bytes, inputs))
        if not has_layers or (nbytes := largest_result([op])[0]) <= self._tile.nbytes:
            return False
        # A scan can stay closed if a loop can go around it.
        pairs = zip(op.inputs, inputs, strict=True)
        seeds = (x for x, given in pairs if op.name == "scan" and not self.is_lazy(given))
        for follower in _followers(seeds, self._tile, ()):
            with contextlib.suppress(MixedError):
                if follower.size * self._tile.nbytes >= nbytes:
                    return not follower.add(op)
        return True


def _followers(
    seeds: Iterator[Value], tile: TileLimit, generated: Collection[Value]
) -> Iterator[Follower]:
    """One for each axis of the `seeds` that can be tiled."""
    for seed in seeds:
        # XLA decides how activations are sharded, so this is a guess. A wrong one only costs time.
        sharded = {seed.shape.index(size) if size in seed.shape else 0 for size in tile.sharded}
        for axis, size in enumerate(seed.shape):
            if size > 1 and seed.size and axis not in sharded:
                yield Follower(size, {seed: Position(axis)}, generated)


@dataclass(frozen=True)
class _Run:
    """Operations along an axis of `size` slices, up to the index `stop`.

    Attributes:
        inner: The bytes of the values that only its own steps read.
        is_closed: Whether it leaves no more alive than it found.
    """

    steps: Sequence[Step]
    outputs: Sequence[Placed]
    size: int
    stop: int
    inner: int
    is_closed: bool

    @property
    def saved(self) -> int:
        return self.inner - sum(value.nbytes for value, _ in self.outputs)

    @functools.cached_property
    def largest(self) -> tuple[int, Op | None]:
        return largest_result([step.op for step in self.steps])


class SequenceTiler(ViewFinder):
    """The pass that makes loops. `views` is the pass that wrote the graph.

    Attributes:
        loops: The origin of each loop's last operation, and whether a stage should end with it.
            If one went on, its backward pass would compute the loop's products once more.
        remainders: The origins of the scans for a last, shorter tile.
    """

    def __init__(self, views: ViewFinder, graph: Graph, tile: TileLimit) -> None:
        super().__init__(list(views.leaves), views.limit)
        self.loops: dict[JaxprEqn, bool] = {}
        self.remainders: set[JaxprEqn] = set()
        self._views, self._graph, self._tile = views, graph, tile
        self._generated = generated_by(graph.ops)
        self._last_use = {x: index for index, op in enumerate(graph.ops) for x in op.inputs}
        self._last_use.update(dict.fromkeys(graph.outputs, len(graph.ops)))
        self._keys = CacheKeys(derivatives=True)
        self._traced: dict[Hashable, Graph] = {}
        self._env: dict[Value, Value] = {}
        self._best_run = functools.cache(self._find_run)

    def should_inline(self, op: Op, inputs: Sequence[Value]) -> bool:
        return False

    def tiled(self) -> Graph:
        """The graph with its loops."""
        ops, start = self._graph.ops, 0
        while start < len(ops):
            run = self._best_run(start)
            if run and not self._reaches(run) and self._is_outdone(run, start):
                run = None
            stop = run.stop if run else start + 1
            if run and run.largest[0] > self._tile.nbytes:
                self._add_loop(run, ops[start:stop])
            else:
                self._copy(ops[start:stop])
            start = stop
        outputs = tuple(self._env.get(value, value) for value in self._graph.outputs)
        return Graph(self._graph.inputs, needed(self.ops, outputs), outputs)

    def _is_activation(self, value: Value) -> bool:
        is_made = value in self._generated or self._views.is_lazy(value)
        return not is_made and value.constant is None

    def _reaches(self, run: _Run) -> bool:
        """Whether its axis is long enough for tiles within the limit."""
        return run.largest[0] <= run.size * self._tile.nbytes

    def _is_outdone(self, run: _Run, start: int) -> bool:
        """Whether a run that starts inside it tiles its largest value along a longer axis."""
        others = filter(None, map(self._best_run, range(start + 1, run.stop)))
        return any(x.size > run.size and x.largest[0] >= run.largest[0] for x in others)

    def _find_run(self, start: int) -> _Run | None:
        op = self._graph.ops[start]
        seeds = filter(self._is_activation, dict.fromkeys(op.inputs))
        followers = _followers(seeds, self._tile, self._generated)
        runs = filter(None, (self._run(follower, start) for follower in followers))
        return max(runs, key=lambda run: (self._reaches(run), run.saved, run.size), default=None)

    def _run(self, follower: Follower, start: int) -> _Run | None:
        best = None
        for run in self._prefixes(follower, start):
            if run.is_closed:
                return run
            best = run if best is None or run.saved >= best.saved else best
        return best

    def _prefixes(self, follower: Follower, start: int) -> Iterator[_Run]:
        """The runs from `start` that are worth a loop, shortest first."""
        weights: dict[Value, int] = {}
        read: set[Value] = set()
        made: dict[Value, int] = {}
        alive: list[Placed] = []
        nested = 0
        widest = max(value.size for value in follower.positions)
        for index in range(start, len(self._graph.ops)):
            op = self._graph.ops[index]
            try:
                has_axis = follower.add(op)
            except MixedError:
                return
            if not has_axis:
                # It will run before the loop. A large result may have a better run of its own.
                if any(self._is_activation(x) and x.size >= widest for x in op.outputs):
                    return
                continue
            step = follower.steps[-1]
            views = filter(self._views.is_lazy, op.inputs)
            weights |= {value: self._views.weight_bytes(value) for value in views}
            if sum(weights.values()) > self.limit:
                return
            cut = (value for value, position in step.reads if position and value not in made)
            read.update(filter(self._is_activation, cut))
            made |= {x: x.nbytes * (op.name not in REARRANGING) for x in op.outputs}
            widest = max(widest, *(value.size for value in op.outputs))
            alive = [x for x in (*alive, *step.writes) if self._last_use.get(x[0], 0) > index]
            nested += largest_result([op])[0] if compat.bodies(op.params) else 0
            inner = nested + sum(made.values()) - sum(made[value] for value, _ in alive)
            left = sum(value.nbytes for value, _ in alive)
            if alive and inner > _GAIN * (left + sum(value.nbytes for value in read)):
                freed = sum(value.nbytes for value in read if self._last_use[value] <= index)
                steps = tuple(follower.steps)
                yield _Run(steps, alive, follower.size, index + 1, inner, left <= freed)

    def _copy(self, ops: Sequence[Op]) -> None:
        for op in ops:
            results = self.add(op, [self._env.get(value, value) for value in op.inputs])
            self._env.update(zip(op.outputs, results, strict=True))

    def _add_loop(self, run: _Run, ops: Sequence[Op]) -> None:
        """Adds the loop, after those of `ops` that do not depend on it."""
        own = [step.op for step in run.steps]
        inside: set[Value] = set()
        for op in ops:
            is_generator = inside.isdisjoint(op.inputs) and self._generated.issuperset(op.outputs)
            if op in own and not is_generator:
                inside.update(op.outputs)
            else:
                self._copy([op])
        self._generated -= inside
        self._best_run.cache_clear()

        nbytes, culprit = run.largest
        rows = _rows(run.size, math.ceil(nbytes / self._tile.nbytes))
        outputs = tuple(value for value, _ in run.outputs)
        key = self._keys.graph(Graph(tuple(external(own, outputs)), tuple(own), outputs))
        key = (key, run.size, rows, *((*step.inputs, *step.outputs) for step in run.steps))
        if key not in self._traced:
            self._traced[key] = loop(run.steps, run.outputs, run.size, rows)
        graph = self._traced[key]
        self.rewriting = (culprit.origin, *culprit.callers) if culprit else ()
        args = [self._env.get(value, value) for value, _ in operands(run.steps)]
        self._env.update(zip(outputs, self.splice(graph, args), strict=True))
        self.rewriting = ()
        self.loops[graph.ops[-1].origin] = run.is_closed and cost(own).has_products
        self.remainders.update([op.origin for op in graph.ops if op.name == "scan"][1:])


def _rows(size: int, count: int) -> int:
    """The slices in each of at least `count` tiles. A shorter last tile costs copies and code."""
    most = max(size // count, 1)
    return next((rows for rows in range(most, most // 2, -1) if not size % rows), most)
