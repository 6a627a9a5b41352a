"""Packs windows into chunks: the units in which weights are stored, moved and updated."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from jinfinity.layout import Grid, Window, volume, whole
from jinfinity.memory.slots import Slot, pack
from jinfinity.program.calls import Program
from jinfinity.program.graph import Value
from jinfinity.program.optimizer import LeafUpdate, OptimizerProgram

_FROZEN = LeafUpdate((), None, None, (), None)


@dataclass(frozen=True)
class Training:
    """What a step does beside computing gradients.

    Attributes:
        masters: For each leaf, the dtype in which its true values are kept.
        is_delayed: Whether a step may compute on weights that are one update behind.
    """

    optimizer: OptimizerProgram
    masters: tuple[Any, ...]
    is_delayed: bool


@dataclass(frozen=True, eq=False)
class Chunk:
    """Windows that the same stages use and that the optimizer treats alike.

    Attributes:
        weights: In the dtype that the model sees.
        masters: The same slot, unless their true values have another dtype.
        stale: With delayed updates, the copy of `weights` that steps compute on.
        state: For each window in turn, the same box of each of its leaf's state leaves. These are
            numbered after the leaves of the weights. A whole leaf's first window has all its state.
        state_spans: The entries of `state` for each window.
        is_updated: False if it is frozen.
        measures: For each pass that measures it, whether that reads more than its gradient.
    """

    name: str
    weights: Slot
    masters: Slot
    stale: Slot | None
    gradient: Slot
    state: Slot | None
    state_spans: tuple[slice, ...]
    is_updated: bool
    measures: dict[int, bool]

    @property
    def windows(self) -> list[Window]:
        return [entry.window for entry in self.weights.entries]

    @property
    def slots(self) -> list[Slot]:
        """Those that last from step to step."""
        return [x for x in dict.fromkeys((self.weights, self.masters, self.stale, self.state)) if x]

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Layout:
    """How the model's state is stored. It is fixed from the first step on.

    Attributes:
        homes: The chunk of each window, and its position there.
        groups: For each chunk, those that are updated with it: itself, or all of a whole leaf.
    """

    grids: tuple[Grid, ...]
    chunks: tuple[Chunk, ...]
    homes: dict[Window, tuple[Chunk, int]]
    groups: dict[Chunk, tuple[Chunk, ...]]

    def chunks_of(self, windows: Sequence[Window]) -> list[Chunk]:
        return list(dict.fromkeys(self.homes[window][0] for window in windows))

    def slots(self) -> Iterator[Slot]:
        return (slot for chunk in self.chunks for slot in chunk.slots)


def lay_out(
    program: Program, leaves: Sequence[Value], training: Training | None, limit: int
) -> Layout:
    """Chunks of at most `limit` bytes of weights, or of one window, in the order of first use."""
    stages: dict[Window, set[int]] = defaultdict(set)
    for visit in program.visits:
        for window in program.windows_of(visit):
            stages[window].add(visit.stage)
    cells = (Window(leaf, box) for leaf, grid in enumerate(program.grids) for box in grid.cells())
    packer = _Packer(leaves, training)

    packs: list[list[Window]] = []
    filling: dict[object, tuple[list[Window], int]] = {}
    for window in dict.fromkeys([*stages, *cells]):
        kind = (frozenset(stages[window]), packer.treatment(window), packer.split_leaf(window))
        size = volume(window.box) * packer.masters[window.leaf].itemsize
        windows, filled = filling.get(kind, ([], limit + 1))
        if filled + size > limit:
            windows, filled = [], 0
            packs.append(windows)
        windows.append(window)
        filling[kind] = windows, filled + size

    chunks = tuple(packer.chunk(index, windows) for index, windows in enumerate(packs))
    homes = {window: (chunk, i) for chunk in chunks for i, window in enumerate(chunk.windows)}
    together = defaultdict(list)
    for chunk, windows in zip(chunks, packs, strict=True):
        leaf = packer.split_leaf(windows[0])
        together[chunk if leaf is None else leaf].append(chunk)
    groups = {chunk: group for group in map(tuple, together.values()) for chunk in group}
    return Layout(program.grids, chunks, homes, groups)


class _Packer:
    def __init__(self, leaves: Sequence[Value], training: Training | None) -> None:
        self._leaves, self._training = leaves, training
        self._updates = training.optimizer.leaves if training else [_FROZEN] * len(leaves)
        self.masters = training.masters if training else [leaf.dtype for leaf in leaves]

    def treatment(self, window: Window) -> tuple[bool, bool, tuple[tuple[int, bool], ...]]:
        """Whether it is updated, whether it has a master, and its measures."""
        update, measures = self._updates[window.leaf], defaultdict[int, bool](bool)
        for measure in update.measures:
            measures[measure.pass_] |= measure.formula.reads_state
        has_master = self.masters[window.leaf] != self._leaves[window.leaf].dtype
        return update.formula is not None, has_master, tuple(sorted(measures.items()))

    def split_leaf(self, window: Window) -> int | None:
        """Its leaf, if that is updated whole and has other windows too."""
        is_part = window.box != whole(self._leaves[window.leaf].shape)
        return window.leaf if is_part and self._updates[window.leaf].whole_for else None

    def chunk(self, index: int, windows: Sequence[Window]) -> Chunk:
        is_updated, has_master, measures = self.treatment(windows[0])
        boxes = [(window, self._leaves[window.leaf].dtype) for window in windows]
        weights = masters = pack(f"weights-{index}", boxes)
        if has_master:
            masters = pack(f"masters-{index}", [(x, self.masters[x.leaf]) for x in windows])
        is_delayed = is_updated and self._training and self._training.is_delayed
        state: list[tuple[Window, Any]] = []
        spans = []
        for window in windows:
            start = len(state)
            state += self._state(window)
            spans.append(slice(start, len(state)))
        return Chunk(
            f"chunk-{index}",
            weights,
            masters,
            pack(f"stale-{index}", boxes) if is_delayed else None,
            pack(f"gradient-{index}", boxes),
            pack(f"state-{index}", state) if state else None,
            tuple(spans),
            is_updated,
            dict(measures),
        )

    def _state(self, window: Window) -> Iterator[tuple[Window, Any]]:
        update = self._updates[window.leaf]
        if self._training and not (update.whole_for and any(start for start, _ in window.box)):
            for index in update.state:
                value = self._training.optimizer.init.outputs[index]
                box = whole(value.shape) if update.whole_for else window.box
                yield Window(len(self._leaves) + index, box), value.dtype
