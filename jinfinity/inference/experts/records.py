"""Reads single experts from their safetensors files, straight into the memory that caches them.

Direct I/O moves whole pages, and a tensor may start anywhere in one. So the pages around an
expert's matrices are read, and the matrices are views at whatever offsets they then have. Matrices
that follow each other in a file, as an expert's usually do, are read as one run:

    file      | . . d d | d g g g | u u u . |      pages, with down, gate and up
    memory    | . . d d | d g g g | u u u . |      nothing is copied
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jinfinity.checkpoint.safetensors import FileSpan, OpenFiles, StoredTensor
from jinfinity.core.boxes import Box, blocks, extents, view_of, volume
from jinfinity.core.sizes import MiB
from jinfinity.inference.record_cache import Read
from jinfinity.memory.slots import PAGE, round_up

# Several threads share an expert, so the first one arrives early and is applied while others load.
_BLOCK_BYTES = 2 * MiB


class Matrices(NamedTuple):
    """An expert's weights on the host or the device, shaped as in `ops.experts.routed_experts`."""

    gate: Any
    up: Any
    down: Any


class StoredExperts:
    """The experts of all layers, as `models.moe.Experts` holds them.

    Args:
        layers: Each layer's `gate_up_proj` and `down_proj`. All layers have the same shapes.
        compute_dtype: The type of the activations.

    Attributes:
        dtype: The type of the matrices in memory. It is that of the files, unless that is too wide.
        record_bytes: The host memory that an expert is read into.
    """

    def __init__(
        self,
        layers: Sequence[tuple[StoredTensor, StoredTensor]],
        compute_dtype: np.dtype,
        *,
        is_direct: bool,
    ) -> None:
        self._layers = layers
        self._is_direct = is_direct
        self._files = OpenFiles(is_direct=is_direct)
        self.layers = len(layers)
        self.count, self.features, self.neurons = layers[0][1].shape
        types = {_held_type(tensor, compute_dtype) for layer in layers for tensor in layer}
        self.dtype = types.pop() if len(types) == 1 else compute_dtype
        matrix_bytes = self.features * self.neurons * self.dtype.itemsize
        self.record_bytes = 3 * (round_up(matrix_bytes, PAGE) + PAGE)

    def reads(self, layer: int, expert: int, memory: np.ndarray) -> tuple[Matrices, list[Read]]:
        """Returns an expert's matrices as views of `memory`, and the reads that fill them."""
        (gate_up, down), own = self._layers[layer], (expert, expert + 1)
        neurons, features = (0, self.neurons), (0, self.features)
        parts = [
            (gate_up, (own, neurons, features)),
            (gate_up, (own, (self.neurons, 2 * self.neurons), features)),
            (down, (own, features, neurons)),
        ]
        spans = [span for tensor, box in parts if (span := tensor.span_of(box, self.dtype))]
        is_in_place = len(spans) == len(parts)
        if is_in_place:
            offsets, reads = self._in_place(spans, memory)
        else:
            offsets, reads = list(range(0, self.record_bytes, self.record_bytes // 3)), []
        views = []
        for (tensor, box), offset in zip(parts, offsets, strict=True):
            views.append(np.ndarray(extents(box), self.dtype, memory, offset))
            reads += () if is_in_place else self._converting(tensor, box, views[-1])
        return Matrices(*(view[0] for view in views)), reads

    def close(self) -> None:
        self._files.close()

    def _in_place(self, spans: list[FileSpan], memory: np.ndarray) -> tuple[list[int], list[Read]]:
        """Returns where in `memory` each span lands, and the reads of their pages."""
        offsets: dict[FileSpan, int] = {}
        reads: list[Read] = []
        used = 0
        for run in _runs(spans):
            file, stop = self._files.holding(run[0].file), run[-1].stop
            first = run[0].start // PAGE * PAGE
            offsets |= {span: used + span.start - first for span in run}
            step = round_up(-(-(stop - first) // math.ceil((stop - first) / _BLOCK_BYTES)), PAGE)
            for start in range(first, stop, step):
                needed = min(step, stop - start)
                read = functools.partial(file.read_pages, is_direct=self._is_direct)
                reads.append(functools.partial(read, memory[used:], start, needed))
                used += round_up(needed, PAGE)
        return [offsets[span] for span in spans], reads

    def _converting(self, tensor: StoredTensor, box: Box, view: np.ndarray) -> Iterator[Read]:
        """The reads of a matrix that must change its type or its alignment, and so is copied."""
        width = tensor.as_stored().dtype.itemsize

        def read(block: Box) -> int:
            # A weight too large for float16 becomes infinite, as it does in JAX.
            with np.errstate(over="ignore"):
                tensor.read_into(block, view_of(view, block, box), is_direct=self._is_direct)
            return volume(block) * width

        return (functools.partial(read, block) for block in blocks(box, _BLOCK_BYTES // width))


def _held_type(tensor: StoredTensor, compute_dtype: np.dtype) -> np.dtype:
    """The narrowest type that has the values with which the model computes."""
    dtype = tensor.as_stored().dtype
    for later in (tensor.dtype, compute_dtype):
        dtype = dtype if dtype.itemsize < later.itemsize else later
    return dtype


def _runs(spans: Sequence[FileSpan]) -> list[list[FileSpan]]:
    """Groups the spans that follow each other in one file."""
    runs: list[list[FileSpan]] = []
    for span in sorted(spans, key=lambda span: span.start):
        if runs and (runs[-1][-1].file, runs[-1][-1].stop) == (span.file, span.start):
            runs[-1].append(span)
        else:
            runs.append([span])
    return runs
