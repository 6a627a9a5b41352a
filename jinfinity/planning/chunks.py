"""Packs windows into chunks: the units in which weights are stored, moved and updated."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jinfinity.layout import Grid, Window, volume
from jinfinity.memory.slots import Slot, pack
from jinfinity.program.calls import Program
from jinfinity.program.graph import Value
from jinfinity.program.optimizer import OptimizerProgram


@dataclass(frozen=True, eq=False)
class Chunk:
    """Windows that the same stages use and that the optimizer treats alike.

    Attributes:
        state: For each window in turn, the same box of each of its leaf's state leaves. These are
            numbered after the leaves of the weights.
        is_updated: False if it is frozen.
        is_measured: Whether a reduction, such as a global norm, reads its gradient.
    """

    name: str
    weights: Slot
    gradient: Slot
    state: Slot | None
    is_updated: bool
    is_measured: bool

    @property
    def windows(self) -> list[Window]:
        return [entry.window for entry in self.weights.entries]

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True, eq=False)
class Layout:
    """How the model's state is stored. It is fixed from the first step on."""

    grids: tuple[Grid, ...]
    chunks: tuple[Chunk, ...]
    homes: dict[Window, tuple[Chunk, int]]
    """The chunk of each window, and its position there."""

    def chunks_of(self, windows: Sequence[Window]) -> list[Chunk]:
        return list(dict.fromkeys(self.homes[window][0] for window in windows))

    def slots(self) -> Iterator[Slot]:
        """Those that hold the weights and the optimizer's state."""
        return (slot for chunk in self.chunks for slot in (chunk.weights, chunk.state) if slot)


def lay_out(
    program: Program, leaves: Sequence[Value], optimizer: OptimizerProgram | None, limit: int
) -> Layout:
    """Chunks of at most `limit` bytes of weights, or of one window, in the order of first use."""
    stages: dict[Window, set[int]] = defaultdict(set)
    for visit in program.visits:
        for window in program.windows_of(visit):
            stages[window].add(visit.stage)
    cells = (Window(leaf, box) for leaf, grid in enumerate(program.grids) for box in grid.cells())

    def treatment(window: Window) -> tuple[bool, bool]:
        update = optimizer.leaves[window.leaf] if optimizer else None
        return bool(update and update.formula), bool(update and update.measures)

    groups: list[list[Window]] = []
    filling: dict[object, tuple[list[Window], int]] = {}
    for window in dict.fromkeys([*stages, *cells]):
        kind = (frozenset(stages[window]), treatment(window))
        size = volume(window.box) * leaves[window.leaf].dtype.itemsize
        group, filled = filling.get(kind, ([], limit + 1))
        if filled + size > limit:
            group, filled = [], 0
            groups.append(group)
        group.append(window)
        filling[kind] = group, filled + size

    chunks = []
    for index, group in enumerate(groups):
        boxes = [(window, leaves[window.leaf].dtype) for window in group]
        state = [
            (Window(len(leaves) + leaf, window.box), optimizer.init.outputs[leaf].dtype)
            for window in group
            if optimizer
            for leaf in optimizer.leaves[window.leaf].state
        ]
        slots = pack(f"weights-{index}", boxes), pack(f"gradient-{index}", boxes)
        state_slot = pack(f"state-{index}", state) if state else None
        chunks.append(Chunk(f"chunk-{index}", *slots, state_slot, *treatment(group[0])))
    homes = {window: (chunk, i) for chunk in chunks for i, window in enumerate(chunk.windows)}
    return Layout(program.grids, tuple(chunks), homes)
