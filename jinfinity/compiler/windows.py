"""Rewrites a model so that it reads its weights in *windows*: boxes of a leaf, of bounded size.

Windows are what is stored, moved to the device and passed to stages. Those of one leaf are the
cells of a grid. A stack of layers gets a window for each layer, and a large matrix one for each
tile. There are four steps:

1. `ViewFinder` inlines large scans and finds the views. Grids are cut where those read the leaves.
2. `Tiler` tiles the operations that still read too many weights, and cuts the grids further.
3. If activations are to be tiled too, `SequenceTiler` makes loops over their tiles.
4. `_WindowReader` replaces each use of a view by operations that compute it from windows.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp

from jinfinity.compiler.graph import Builder, Graph, Op, Value
from jinfinity.compiler.sequence import LayerOpener, SequenceTiler, TileLimit
from jinfinity.compiler.slicing import crop, dynamic_crop, join, take
from jinfinity.compiler.tiling import Tiler
from jinfinity.compiler.views import ViewFinder
from jinfinity.core.boxes import Box, Grid, Window, along, extents, volume, whole, within


@dataclass(frozen=True)
class Windowed:
    """A model whose weights are windows: the cells of one grid for each leaf.

    Attributes:
        graph: Its inputs are the model's other inputs. Windows appear among its operands.
        windows: The window that each of those operands stands for.
        uses: For each operation that uses weights, the range of `graph.ops` that prepares them and
            ends with it. No stage boundary falls inside one.
        loops: How many loops over tiles of activations it has.
        stops: The positions in `graph.ops` at which a stage should end.
    """

    graph: Graph
    windows: dict[Value, Window]
    uses: tuple[range, ...]
    grids: tuple[Grid, ...]
    loops: int = 0
    stops: tuple[int, ...] = ()

    def sections(self) -> Iterator["Windowed"]:
        """The parts between its stops, to be partitioned one by one. Each has a use of weights."""
        ops = self.graph.ops
        last_use = {value: index for index, op in enumerate(ops) for value in op.inputs}
        last_use.update(dict.fromkeys(self.graph.outputs, len(ops)))
        start = 0
        for stop in (*(x for x in self.stops if self.uses and x <= self.uses[-1].start), len(ops)):
            uses = [
                range(x.start - start, x.stop - start) for x in self.uses if start < x.stop <= stop
            ]
            if uses or stop == len(ops):
                made = (value for op in ops[start:stop] for value in op.outputs)
                outputs = tuple(value for value in made if last_use.get(value, 0) >= stop)
                graph = Graph(self.graph.inputs, ops[start:stop], outputs)
                yield replace(self, graph=graph, uses=tuple(uses), stops=())
                start = stop


def windowed(
    model: Graph,
    count: int,
    limit: int,
    grids: Sequence[Grid] | None,
    tile: TileLimit | None = None,
) -> Windowed:
    """Rewrites `model`, whose first `count` inputs are weights, to read them in windows.

    Args:
        limit: The most bytes of weights that one operation should read.
        grids: The grids of weights that are already stored, or None to choose new ones.
        tile: The limit on a tile of activations, or None to leave them whole.
    """
    leaves = model.inputs[:count]
    views = LayerOpener(leaves, limit, tile) if tile else ViewFinder(leaves, limit)
    inlined = views.rewrite(model)
    uncut = [Grid.uncut(leaf.shape) for leaf in leaves]
    start = _cut_where_read(uncut, inlined, views) if grids is None else grids
    tiler = Tiler(leaves, limit, start, fixed=grids is not None)
    tiled = tiler.rewrite(inlined)
    if grids is None:
        pairs = zip(_cut_where_read(tiler.grids, tiled, tiler), leaves, strict=True)
        grids = [_bounded(grid, limit // leaf.dtype.itemsize) for grid, leaf in pairs]
    if tile is None:
        return _WindowReader(tiler, tuple(grids)).read(tiled)
    looper = SequenceTiler(tiler, tiled, tile)
    return _with_loops(_WindowReader(looper, tuple(grids)).read(looper.tiled()), looper)


def _with_loops(model: Windowed, looper: SequenceTiler) -> Windowed:
    """`model` with the stops of its loops. Each is one use, so that its weights move only once."""
    ops = model.graph.ops
    uses: list[range] = []
    for use in model.uses:
        is_remainder = ops[use.stop - 1].origin in looper.remainders
        uses.append(range(uses.pop().start, use.stop) if is_remainder else use)
    ends = {i: looper.loops[op.origin] for i, op in enumerate(ops, 1) if op.origin in looper.loops}
    return replace(model, uses=tuple(uses), loops=len(ends), stops=tuple(filter(ends.get, ends)))


def _real_ops(graph: Graph, views: ViewFinder) -> list[Op]:
    """The operations whose results are not views."""
    return [op for op in graph.ops if not (op.outputs and views.is_lazy(op.outputs[0]))]


def _cut_where_read(grids: Sequence[Grid], graph: Graph, views: ViewFinder) -> list[Grid]:
    """Refines each leaf's grid so that every box that `graph` reads of it is whole cells."""
    boxes: list[list[Box]] = [[] for _ in grids]
    operands = [value for op in _real_ops(graph, views) for value in op.inputs]
    for value in filter(views.is_lazy, [*operands, *graph.outputs]):
        for window in views.windows(value, whole(value.shape)):
            boxes[window.leaf].append(window.box)
    return list(map(Grid.cut, grids, boxes))


def _bounded(grid: Grid, elements: int) -> Grid:
    """`grid` cut further, leading axes first, until no cell has more than `elements`."""
    for axis in range(len(grid.edges)):
        largest = max(grid.cells(), key=volume, default=())
        if volume(largest) <= max(elements, 1):
            break
        rows = max(elements // volume(along(largest, axis, 0, 1)), 1)
        spans = itertools.pairwise(grid.edges[axis])
        starts = [row for start, stop in spans for row in range(start, stop, rows)]
        grid = grid.cut([along(grid.box, axis, 0, row) for row in starts])
    return grid


class _WindowReader:
    """Replaces each use of a view by the operations that compute it from windows."""

    def __init__(self, views: ViewFinder, grids: tuple[Grid, ...]) -> None:
        self._views = views
        self._grids = grids
        self._builder = Builder()
        self._values: dict[Window, Value] = {}
        self._env: dict[Value, Value] = {}

    def read(self, graph: Graph) -> Windowed:
        ops = self._builder.ops
        uses = []
        for op in _real_ops(graph, self._views):
            first = len(ops)
            results = self._builder.add(op, [self._take(value) for value in op.inputs])
            self._env.update(zip(op.outputs, results, strict=True))
            if any(map(self._views.is_lazy, op.inputs)):
                uses.append(range(first, len(ops)))
        outputs = []
        for value in graph.outputs:
            if self._views.is_lazy(value):
                first = len(ops)
                outputs.append(self._builder.call(jnp.copy, self._take(value)))
                uses.append(range(first, len(ops)))
            else:
                outputs.append(self._take(value))
        rewritten = Graph(graph.inputs[len(self._grids) :], tuple(ops), tuple(outputs))
        windows = {value: window for window, value in self._values.items()}
        return Windowed(rewritten, windows, tuple(uses), self._grids)

    def _take(self, value: Value) -> Value:
        if not self._views.is_lazy(value):
            return self._env.get(value, value)
        return take(self._builder, (value, whole(value.shape)), self._views.expand, self._fetch)

    def _fetch(self, value: Value, box: Box) -> Value:
        if value not in self._views.leaves:
            return dynamic_crop(self._builder, self._env.get(value, value), box)
        if not volume(box):
            return self._builder.call(jnp.zeros, shape=extents(box), dtype=value.dtype)
        cells = self._grids[self._views.leaves[value]].around(box)
        return crop(self._builder, self._assemble(value, cells, ()), within(box, cells.box))

    def _assemble(self, leaf: Value, cells: Grid, chosen: Box) -> Value:
        """Joins the cells that lie in the `chosen` spans of the first axes."""
        axis = len(chosen)
        if axis == len(leaf.shape):
            window = Window(self._views.leaves[leaf], chosen)
            return self._values.setdefault(window, Value(extents(chosen), leaf.dtype))
        spans = itertools.pairwise(cells.edges[axis])
        parts = [self._assemble(leaf, cells, (*chosen, span)) for span in spans]
        return join(self._builder, parts, axis)
