"""Partitions a model into stages: runs of operations whose weights are on the device together.

Whatever is live at the end of a stage is saved for later stages and for the backward pass, so a
boundary is best where the fewest bytes are live, as between two layers of a transformer.

Each gap between two uses of weights offers one candidate, the position in it where least is live.
The candidates divide the model into *segments*, and a stage is a run of those.

1. A model that is within the limits and quick to compile is one stage.
2. Equal stages are compiled once, so segments that repeat are cut into equal groups of layers. A
   group is one layer, unless that is too little work to be worth a stage.
3. What lies before, in and after the groups is searched for repeats in turn. Where there is none,
   dynamic programming picks the candidates with the fewest live bytes in total, such that no stage
   is over the limits.

So 7 large layers give `embedding | 1 | 2 | 3 | 4 | 5 | 6 | 7 | head` however large the limits are,
and 7 smaller ones may give `embedding | 1 2 3 | 4 5 6 | 7 head`.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from jinfinity.compiler.cache_keys import CacheKeys
from jinfinity.compiler.graph import Graph, Op, Value, from_jaxpr
from jinfinity.compiler.repeats import Repeat, best_repeat
from jinfinity.compiler.slicing import is_elementwise
from jinfinity.compiler.windows import Windowed
from jinfinity.core import compat
from jinfinity.core.sizes import MiB

_FREE = ("broadcast_in_dim", "iota", "reshape", "slice", "squeeze", "transpose")
# A transformer's layer is 100 to 200 operations. One stage recomputes nothing, which is worth the
# time to compile about a dozen layers.
_QUICK_OPS = 1536
# A repeat with no more operations than this in its copies is not worth a boundary.
_SHARED_OPS = 192
# A stage with this much bulk, or this many operations, runs long enough to hide the cost of
# starting it.
_BUSY_BULK = 256 * MiB
_BUSY_OPS = 512
# A layer reads one of its own values in at most this many gaps, as for queries, keys and values.
_OWN_READERS = 3


@dataclass(frozen=True)
class Stage:
    """A run of operations whose weights are on the device together.

    Attributes:
        bulk: A rough guess at its weights and residuals, only good for comparing stages of a model.
        users: Its operations that use weights. If there are several, the stage can be divided.
    """

    ops: tuple[Op, ...]
    weight_bytes: int
    bulk: int
    users: tuple[Op, ...]


def cut(model: Windowed, weight_limit: int, bulk_limit: int) -> list[Stage]:
    """Partitions `model` into stages within both limits, except those that cannot be divided."""
    segments = _Segments(model)
    cutter = _Cutter(segments, weight_limit, bulk_limit)
    whole = range(len(segments.kinds))
    is_one = segments.size(whole) <= _QUICK_OPS and cutter.fits(whole)
    return list(map(segments.stage, [whole] if is_one else cutter.cut(whole)))


def halved(model: Windowed, stages: Sequence[Stage]) -> list[tuple[Stage, Stage]]:
    """Each of these stages, which must have a boundary inside, cut in two. Equal ones stay equal.

    The cut is where least is live in the middle half of the stage, or else nearest its middle.
    """
    segments = _Segments(model)
    numbers = {user: number for number, user in enumerate(segments.users)}
    first_halves: dict[bytes, int] = {}
    pairs = []
    for stage in stages:
        start, stop = numbers[stage.users[0]], numbers[stage.users[-1]] + 1
        bulk = np.cumsum([segments.stage(range(i, i + 1)).bulk for i in range(start, stop)])
        offsets = np.abs(bulk[:-1] / max(bulk[-1], 1) - 0.5)
        order = np.lexsort((offsets, segments.live[start + 1 : stop], offsets.clip(min=0.25)))
        kinds = segments.kinds[start:stop].tobytes()
        middle = start + first_halves.setdefault(kinds, 1 + int(order[0]))
        pairs.append((segments.stage(range(start, middle)), segments.stage(range(middle, stop))))
    return pairs


class _Segments:
    """A model's segments. A range of their numbers is called a *span*.

    Attributes:
        users: For each segment, the operation that uses weights.
        windows: The windows that each one reads.
        kinds: A number for each, which is the same for equal operations on equal types.
        sizes: How many operations each one gives XLA to compile.
        residuals: The bulk of each, without its weights.
        live: The bytes that are live before each segment, and after the last.
    """

    def __init__(self, model: Windowed) -> None:
        ops = model.graph.ops
        edges = _boundaries(model)
        self._ops = [ops[start:stop] for start, stop in itertools.pairwise(edges)]
        self.live = _live_bytes(model.graph)[edges]
        self.users = tuple(ops[use.stop - 1] for use in model.uses)
        self.windows = [
            {x for op in segment for x in op.inputs if x in model.windows} for segment in self._ops
        ]
        keys = CacheKeys(derivatives=False)
        # A kind is the number of its first segment.
        firsts: dict[Hashable, int] = {}
        kinds = []
        for number, segment in enumerate(self._ops):
            key = ((keys.op(op), *((x.shape, x.dtype) for x in op.inputs)) for op in segment)
            kinds.append(firsts.setdefault(tuple(key), number))
        self.kinds = np.array(kinds)
        sizes = {i: sum(map(_size, self._ops[i])) for i in firsts.values()}
        residuals = {i: sum(map(_bulk, self._ops[i])) for i in firsts.values()}
        self.sizes = np.array([sizes[kind] for kind in kinds])
        self.residuals = np.array([residuals[kind] for kind in kinds], np.int64)

    def size(self, span: range) -> int:
        return int(self.sizes[span.start : span.stop].sum())

    def weight_bytes(self, span: range) -> int:
        return sum(x.nbytes for x in set[Value]().union(*self.windows[span.start : span.stop]))

    def bulk(self, span: range) -> int:
        return self.weight_bytes(span) + int(self.residuals[span.start : span.stop].sum())

    def stage(self, span: range) -> Stage:
        ops = tuple(op for number in span for op in self._ops[number])
        users = self.users[span.start : span.stop]
        return Stage(ops, self.weight_bytes(span), self.bulk(span), users)


@dataclass(frozen=True)
class _Cutter:
    """Cuts spans into the spans of stages, for one pair of limits."""

    segments: _Segments
    weight_limit: int
    bulk_limit: int

    def fits(self, span: range) -> bool:
        has_room = self.segments.weight_bytes(span) <= self.weight_limit
        return has_room and self.segments.bulk(span) <= self.bulk_limit

    def cut(self, span: range) -> list[range]:
        """Cuts between the layers of the largest repeat in `span`, and then cuts each part."""

        def edges_of(repeat: Repeat) -> range | None:
            start, stop = span.start + repeat.start, span.start + repeat.stop
            return self._equal_edges(Repeat(start, stop, repeat.period))

        kinds, sizes = (
            x[span.start : span.stop] for x in (self.segments.kinds, self.segments.sizes)
        )
        edges = best_repeat(kinds, sizes, _SHARED_OPS, edges_of)
        if edges is None:
            return self._cheapest(span)
        parts = itertools.starmap(range, itertools.pairwise([span.start, *edges, span.stop]))
        return [stage for part in parts if part for stage in self.cut(part)]

    def _equal_edges(self, repeat: Repeat) -> range | None:
        """The edges of two or more equal groups of layers, or None if `repeat` gives none."""
        segments = self.segments
        start, stop, period = repeat
        # Layers are taken to begin where least is live. The model's own start has nothing live.
        start += int(np.argmin(segments.live[start + period : start + 2 * period]))

        def layers(count: int) -> range:
            return range(start, start + count * period)

        if segments.weight_bytes(layers(2)) <= 1.5 * segments.weight_bytes(layers(1)):
            # As in a recurrent network, each stage would have to fetch the same weights again.
            return None
        count = 1
        while layers(2 * count).stop <= stop:
            more = layers(count + 1)
            is_busy = segments.bulk(layers(count)) >= _BUSY_BULK or segments.size(more) > _BUSY_OPS
            if is_busy or not self.fits(more):
                return range(start, stop + 1, count * period)
            count += 1
        return None

    def _cheapest(self, span: range) -> list[range]:
        """The cut of `span` with the fewest live bytes in total."""
        segments = self.segments
        # The cost of the best partition up to each edge.
        cheapest = np.zeros(len(span) + 1)
        # The bytes of weights in a stage from each edge to `stop`. A shared window counts once.
        weights = np.zeros(len(span) + 1, np.int64)
        bulk = np.cumsum([0, *segments.residuals[span.start : span.stop]], dtype=np.int64)
        last_seen: dict[Value, int] = {}
        best_start: dict[int, int] = {}
        first = 0
        for stop, number in enumerate(span, 1):
            for value in segments.windows[number]:
                weights[max(last_seen.get(value, 0), first) : stop] += value.nbytes
                last_seen[value] = stop
            while first < stop - 1 and (
                weights[first] > self.weight_limit
                or weights[first] + bulk[stop] - bulk[first] > self.bulk_limit
            ):
                first += 1
            # Among equally cheap cuts, the fraction of a byte picks the most even one.
            shares = weights[first:stop] / self.weight_limit
            costs = cheapest[first:stop] + np.square(shares).clip(max=1) / 2
            start = first + int(np.argmin(costs))
            cheapest[stop] = costs[start - first] + segments.live[number + 1] + 1
            best_start[stop] = start

        stages = []
        stop = len(span)
        while stop:
            stages.append(span[best_start[stop] : stop])
            stop = best_start[stop]
        return stages[::-1]


def _boundaries(model: Windowed) -> list[int]:
    """The positions at which a stage may start or end."""
    ops = model.graph.ops
    gaps = [(before.stop, after.start) for before, after in itertools.pairwise(model.uses)]
    readers = Counter(x for i, j in gaps for x in {x for op in ops[i:j] for x in op.inputs})
    # The end of a value that all layers read, such as a mask, would move the last one's boundaries.
    live = _live_bytes(model.graph, (x for x, count in readers.items() if count > _OWN_READERS))
    return [0, *(i + int(np.argmin(live[i : j + 1])) for i, j in gaps), len(ops)]


def _live_bytes(graph: Graph, lasting: Iterable[Value] = ()) -> np.ndarray:
    """For each position, the bytes computed before it that are `lasting` or still to be used."""
    last_use = {value: index for index, op in enumerate(graph.ops) for value in op.inputs}
    last_use.update(dict.fromkeys((*graph.outputs, *lasting), len(graph.ops)))
    change = np.zeros(len(graph.ops) + 2, np.int64)
    for index, op in enumerate(graph.ops):
        for value in op.outputs:
            change[index + 1] += value.nbytes
            change[last_use.get(value, index) + 1] -= value.nbytes
    return np.cumsum(change)


def _bulk(op: Op) -> int:
    """The bytes of results that XLA cannot fuse away, which are likely to become residuals."""
    if is_elementwise(op) or op.name in _FREE:
        return 0
    inner = 0
    if op.name == "scan":
        inner = op.params["length"] * sum(map(_bulk, from_jaxpr(compat.body(op.params)).ops))
    return inner + sum(value.nbytes for value in op.outputs)


def _size(op: Op) -> int:
    """How many operations `op` is, with those of its bodies. A kernel counts as one."""
    bodies = () if op.is_kernel else compat.bodies(op.params)
    return 1 + sum(_size(inner) for body in bodies for inner in from_jaxpr(body).ops)
