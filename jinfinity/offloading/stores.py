"""The host's side of `offload`: what its callbacks do. Nothing here may call JAX."""

import threading
import weakref
from collections.abc import Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from jinfinity.config import Config
from jinfinity.errors import Error
from jinfinity.offloading.shelves import Shelves, Table
from jinfinity.optim import native
from jinfinity.program.adam import COEFFICIENTS

_Arrays = Sequence[np.ndarray]
_DECAY = COEFFICIENTS.index("decay")
_ALL, _MOMENTS, _PENDING = slice(None), slice(2), slice(2, 3)


class Address(NamedTuple):
    """One bucket of one shard of a store, and the version that the caller expects of it.

    Attributes:
        layout: Equal for calls that divide the state in the same way.
        nbytes: The size of the store, in this process.
        transit_bytes: The host memory that callbacks need for their operands.
    """

    store: int
    version: int
    shard: int
    bucket: int
    layout: Hashable
    nbytes: int
    transit_bytes: int


@dataclass
class _Cell:
    """Its version is negative while it changes, and so for good if that fails."""

    table: Table
    version: int = 0
    running: Future[None] | None = None
    decays: np.ndarray | float = 0


@dataclass
class _Store:
    layout: Hashable
    version: int = 0
    cells: dict[tuple[int, int], _Cell] = field(default_factory=dict)


class Stores:
    """The state behind each handle of one transformation. A store begins at its first update."""

    def __init__(self, config: Config, host_memory: int) -> None:
        self.shelves = Shelves(config, host_memory)
        self._delayed_from = config.delayed_update_after if config.delayed_update else None
        self._stores: dict[int, _Store] | None = {}
        self._background = ThreadPoolExecutor(1, "jinfinity-delayed")
        self._lock = threading.RLock()
        self.failures: dict[int, Exception] = {}
        """For a store, what a callback has met and the step has still to raise."""
        # A compiled step holds this object, and may outlive the transformation.
        self._release = weakref.finalize(self, _release, self._background, self.shelves)

    def check(self, store: int, version: int) -> None:
        """Raises unless this handle is the newest of its store."""
        found = self._open_stores().get(store)
        _check_version(version, found.version if found else 0)

    def fetch(self, at: Address, _: _Arrays, outputs: _Arrays) -> None:
        def copy(row: int, span: slice, stored: np.ndarray) -> None:
            _bytes(outputs[row])[span] = stored

        self.shelves.visit(self._cell(at, outputs, 1, changes=False).table, _ALL, copy, "r")

    def keep(self, at: Address, arrays: _Arrays, _: _Arrays) -> None:
        def copy(row: int, span: slice, stored: np.ndarray) -> None:
            stored[:] = _bytes(arrays[row])[span]

        cell = self._cell(at, arrays, 1, changes=True)
        self.shelves.visit(cell.table, _ALL, copy, "w")
        cell.version = at.version + 1

    def adamw(self, at: Address, inputs: _Arrays, outputs: _Arrays) -> None:
        """From coefficients and gradients to factors of weight decay and the rest of the updates.

        So the weights need not come to the host. If delayed, the outputs are the last call's.
        """
        (coefficients, *gradients), (decays, *updates) = inputs, outputs
        cell = self._cell(at, gradients, 2 if self._delayed_from is None else 3, changes=True)
        coefficients = coefficients.copy()

        def step(
            row: int, moments: Sequence[np.ndarray], gradient: np.ndarray, out: np.ndarray
        ) -> None:
            out.fill(0)
            out, gradient, *moments = (x.view(np.float32) for x in (out, gradient, *moments))
            native.adamw(out, tuple(moments), gradient, coefficients[row])

        def update_now(row: int, span: slice, *moments: np.ndarray) -> None:
            step(row, moments, _bytes(gradients[row])[span], _bytes(updates[row])[span])

        def exchange(row: int, span: slice, pending: np.ndarray) -> None:
            _bytes(updates[row])[span] = pending
            pending[:] = _bytes(gradients[row])[span]

        def update_later(row: int, span: slice, *columns: np.ndarray) -> None:
            step(row, columns[:2], columns[2].copy(), columns[2])

        if self._delayed_from is None or at.version < self._delayed_from:
            self.shelves.visit(cell.table, _MOMENTS, update_now)
            decays[:] = coefficients[:, _DECAY]
        else:
            if cell.running:
                cell.running.result()
            self.shelves.visit(cell.table, _PENDING, exchange)
            decays[:], cell.decays = cell.decays, coefficients[:, _DECAY]
            cell.running = self._background.submit(
                self.shelves.visit, cell.table, _ALL, update_later
            )
        cell.version = at.version + 1

    def close(self) -> None:
        self._stores = None
        self._release()

    def _open_stores(self) -> dict[int, _Store]:
        if self._stores is None:
            raise Error("This offloaded optimizer is closed. Call offload and its init again.")
        return self._stores

    def _cell(
        self, at: Address, rows: Sequence[np.ndarray], columns: int, *, changes: bool
    ) -> _Cell:
        with self._lock:
            stores = self._open_stores()
            if at.store not in stores:
                _check_version(at.version, 0)
                self.shelves.check_fit(at.nbytes, at.transit_bytes, is_new=True)
            store = stores.setdefault(at.store, _Store(at.layout))
            if store.layout != at.layout:
                raise Error(
                    "This offloaded state was first updated with other parameters or on another "
                    "mesh. Shard the parameters before the first step, and keep them so."
                )
            if (at.bucket, at.shard) not in store.cells:
                table = self.shelves.add([row.nbytes for row in rows], columns, at.transit_bytes)
                store.cells[at.bucket, at.shard] = _Cell(table)
            cell = store.cells[at.bucket, at.shard]
            _check_version(at.version, cell.version)
            if changes:
                cell.version, store.version = -1, at.version + 1
            return cell


def _release(background: ThreadPoolExecutor, shelves: Shelves) -> None:
    background.shutdown(cancel_futures=True)
    shelves.close()


def _check_version(given: int, stored: int) -> None:
    if stored < 0:
        raise Error("An earlier update of this offloaded state failed halfway. Start from init.")
    if given < stored:
        raise Error(
            f"This offloaded state is stale: it is from step {given}, and its store is at step "
            f"{stored}. Pass each state to update once, and put offload outside wrappers that "
            "drop a step, such as MultiSteps and apply_if_finite."
        )
    if given > stored:
        raise Error(
            f"This offloaded state is from step {given}, but it is only a handle, and its store "
            "is not here. To save the state with Orbax, use offload(..., pure=True)."
        )


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
