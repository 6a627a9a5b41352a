"""Breaks a pass of the optimizer over a group of chunks into calls of kernels."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jinfinity.planning.chunks import Chunk
from jinfinity.program.kernels import Kernel
from jinfinity.program.optimizer import Measure, OptimizerProgram


class Task(NamedTuple):
    """One call of a kernel, for a `measure` or else for the update.

    Attributes:
        windows: Each as a chunk and a position in it.
    """

    leaf: int
    measure: Measure | None
    kernel: Kernel
    windows: tuple[tuple[Chunk, int], ...]


def tasks(group: Sequence[Chunk], optimizer: OptimizerProgram, pass_: int) -> Iterator[Task]:
    by_leaf = defaultdict(list)
    for chunk in group:
        for position, window in enumerate(chunk.windows):
            by_leaf[window.leaf].append((chunk, position))
    for leaf, windows in by_leaf.items():
        update, (chunk, position) = optimizer.leaves[leaf], windows[0]
        boxes = tuple(chunk.weights.entries[i].window.box for chunk, i in windows)
        kernels: list[tuple[Measure | None, Kernel]] = [
            (x, Kernel(x.formula, boxes, x.reduction)) for x in update.measures if x.pass_ == pass_
        ]
        if not kernels:
            assert update.formula is not None, "frozen leaves have chunks of their own"
            copy = None if chunk.masters is chunk.weights else chunk.weights.entries[position].dtype
            kernels = [(None, Kernel(update.formula, boxes, copy_dtype=copy))]
        for measure, kernel in kernels:
            if kernel.formula.is_pointwise:
                yield from (Task(leaf, measure, kernel._replace(boxes=()), (x,)) for x in windows)
            else:
                yield Task(leaf, measure, kernel, tuple(windows))
