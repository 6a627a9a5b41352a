"""LLM in a Flash (Alizadeh et al., 2023): ReLU layers that read only the neurons likely to fire.

A neuron's up row and down column are one record on disk. A low-rank predictor selects the neurons
that a token needs. Recent tokens have left many of them in a cache, and only the rest are read.
"""

import functools
import json
import os
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np

from jinfinity.checkpoint import safetensors
from jinfinity.config import Config
from jinfinity.core.errors import BudgetError, Error, as_error
from jinfinity.core.sizes import format_size
from jinfinity.distributed.host_callback import call_host
from jinfinity.distributed.sharding import DeviceMesh, ShardedType
from jinfinity.inference.record_cache import RecordReader, SlotTable, usage_of
from jinfinity.inference.report import Usage
from jinfinity.inference.sizing import reserve_host_memory
from jinfinity.memory.budgets import budgets
from jinfinity.memory.direct_io import open_for_reading, transfer
from jinfinity.memory.host import allocate
from jinfinity.memory.slots import PAGE, round_up
from jinfinity.models.base import FFNWeights, Model

FORMAT = 1
NOTES_FILE, RECORDS_FILE, PREDICTORS_FILE = "sparse.json", "neurons.bin", "predictors.safetensors"

_MIN_SLOTS = 16
_REWRITE = "Write it with jinfinity sparsify."

Predict = Callable[[int, np.ndarray], np.ndarray]
"""Maps a layer's index and its inputs, `[rows, features]`, to a mask of the neurons to use."""


class FFNShape(NamedTuple):
    layers: int
    neurons: int
    features: int

    @property
    def record_bytes(self) -> int:
        return round_up(8 * self.features, PAGE)

    @property
    def nbytes(self) -> int:
        return self.layers * self.neurons * self.record_bytes


class Neurons:
    """A model's feed-forward layers, computed on the host from a cache of `slots` neurons each.

    Attributes:
        window: For how many tokens a neuron stays cached after it was last selected. If None, it
            stays until its slot is needed.
    """

    def __init__(self, file: Path, shape: FFNShape, slots: int, predict: Predict) -> None:
        self.window: int | None = None
        self.predict = predict
        self._path = file
        self._shape = shape
        memory = allocate(shape.layers * slots * shape.record_bytes)
        self._records = memory.view(np.float32).reshape(shape.layers, slots, -1)
        self._tables = [SlotTable(slots) for _ in range(shape.layers)]
        self._file = open_for_reading(file, is_direct=True)
        self._reader = RecordReader()

    @property
    def usage(self) -> Usage:
        return usage_of(self._reader, self._tables)

    def feed(self, layer: int, x: jax.Array) -> jax.Array:
        """Calls `compute` from a traced function, through a host callback."""

        def run(_: object, inputs: Sequence[np.ndarray], outputs: Sequence[np.ndarray]) -> bool:
            outputs[0][...] = self.compute(layer, inputs[0])
            return False

        rows = x.reshape(-1, x.shape[-1]).astype(np.float32)
        like = ShardedType(rows.shape, np.float32)
        mesh = jax.sharding.AbstractMesh((), ())
        _, (result,) = call_host(run, mesh, jax.numpy.zeros(1, np.int32), [(rows, like)], [like])
        return result.reshape(x.shape).astype(x.dtype)

    def compute(self, layer: int, x: np.ndarray) -> np.ndarray:
        """Applies a layer to `x`, using the predicted neurons and all others that are cached."""
        table, records = self._tables[layer], self._records[layer]
        missing = table.look_up(self.predict(layer, x), self.window)
        result = self._apply(records, x, table.held >= 0)
        # Every cached neuron has been applied by now, so any of them may be evicted.
        for start in range(0, len(missing), len(records)):
            neurons = missing[start : start + len(records)]
            slots = table.victims()[: len(neurons)]
            table.assign(slots, -1)
            self._load(layer, neurons, slots)
            table.assign(slots, neurons)
            result += self._apply(records[slots], x, True)
        return result

    def close(self) -> None:
        self._reader.close()
        os.close(self._file)

    def _apply(self, records: np.ndarray, x: np.ndarray, mask: np.ndarray | bool) -> np.ndarray:
        size = self._shape.features
        activations = np.where(mask, np.maximum(x @ records[:, :size].T, 0), 0)
        return activations @ records[:, size : 2 * size]

    def _load(self, layer: int, neurons: np.ndarray, slots: np.ndarray) -> None:
        offsets = (layer * self._shape.neurons + neurons) * self._shape.record_bytes
        pairs = zip(slots.tolist(), offsets.tolist(), strict=True)
        reads = [functools.partial(self._read, self._records[layer, x], at) for x, at in pairs]
        with as_error(f"Cannot use {self._path}", _REWRITE, OSError):
            self._reader.wait(self._reader.start(reads))

    def _read(self, record: np.ndarray, offset: int) -> int:
        if not transfer(os.preadv, self._file, record, offset):
            raise OSError("it is cut short")
        return record.nbytes


def relu_layers(model: Model) -> tuple[list[FFNWeights], FFNShape]:
    """Returns the layers that can be sparse and their shape, or raises if there are none."""
    if not (layers := model.relu_layers()):
        raise Error(
            f"The model's feed-forward activation is {model.activation}, which is dense: almost no "
            "neuron is exactly zero, so none can be left unread. Sparse streaming needs ReLU, as "
            "in google-t5/t5-small. Generate without it."
        )
    return layers, FFNShape(len(layers), *layers[0][0].shape)


def fingerprint(layers: Sequence[FFNWeights]) -> int:
    """Hashes the first row of each matrix, which any fine-tuning changes."""
    rows = (np.asarray(matrix[0], np.float32).tobytes() for layer in layers for matrix in layer)
    return zlib.crc32(b"".join(rows))


def size_cache(shape: FFNShape, config: Config, predictor_bytes: int) -> tuple[int, Config]:
    """Returns the cache's slots for each layer, and `config` with the host memory that is left.

    The cache and the predictors take half of the layers' size, or of the host budget if less.
    """
    limits = budgets(config, DeviceMesh(None).local)
    slot_bytes = shape.layers * shape.record_bytes
    least = predictor_bytes + min(_MIN_SLOTS, shape.neurons) * slot_bytes
    if least > limits.host_memory // 2:
        raise BudgetError(
            f"The predictors and the smallest cache of neurons need {format_size(least)}, and may "
            f"take half of host_memory. Raise it to {format_size(2 * least)}."
        )
    room = max(min(shape.nbytes, limits.host_memory) // 2, least)
    return (room - predictor_bytes) // slot_bytes, reserve_host_memory(config, limits, room)


def open_sparse(
    folder: str | os.PathLike[str], model: Model, config: Config
) -> tuple[Neurons, Config]:
    """Opens what `sparsify` wrote. Also returns `config` with the host memory that is left."""
    layers, shape = relu_layers(model)
    path = Path(folder).expanduser()
    with as_error(f"Cannot use {path}", _REWRITE, OSError, ValueError, KeyError, TypeError):
        notes = json.loads((path / NOTES_FILE).read_bytes())
        if notes["format"] > FORMAT:
            raise Error(f"{path} was written by a later jinfinity. Upgrade, or write it again.")
        if notes["fingerprint"] != fingerprint(layers):
            raise Error(
                f"{path} was fitted to other weights. Run jinfinity sparsify on this model."
            )
        if (path / RECORDS_FILE).stat().st_size != shape.nbytes:
            raise OSError(f"{RECORDS_FILE} has the wrong size")
        tensors = safetensors.read_file(path / PREDICTORS_FILE)
        slots, config = size_cache(shape, config, sum(x.nbytes for x in tensors.values()))
        parts = [
            [np.asarray(tensors[f"{layer}.{name}"]) for name in ("narrow", "widen", "threshold")]
            for layer in range(shape.layers)
        ]

        def predict(layer: int, x: np.ndarray) -> np.ndarray:
            narrow, widen, threshold = parts[layer]
            return np.asarray((x @ narrow @ widen > threshold).any(0))

        return Neurons(path / RECORDS_FILE, shape, slots, predict), config
