"""The host's side of `offload`: what its callbacks do. Nothing here may run a JAX program."""

import threading
import weakref
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from jinfinity.checkpoint.saving import Contents
from jinfinity.config import Config
from jinfinity.core.errors import Error
from jinfinity.distributed.process_group import ProcessGroup
from jinfinity.offloading import checkpointing
from jinfinity.offloading.checkpointing import RestoredState
from jinfinity.offloading.rollbacks import WAY_OUT
from jinfinity.offloading.shard_index import ShardIndex
from jinfinity.offloading.tables import BucketShard, StateTables
from jinfinity.optim import native
from jinfinity.optim.adam import COEFFICIENTS

_Arrays = Sequence[np.ndarray]
_DECAY = COEFFICIENTS.index("decay")
_ALL, _MOMENTS, _PENDING = slice(None), slice(2), slice(2, 3)


class ShardRequest(NamedTuple):
    """A callback's request for one shard of one bucket, at the version that it expects."""

    store: int
    version: int
    shard: int
    bucket: int
    shard_index: ShardIndex


@dataclass
class _Store:
    """The state behind one handle. Its first update sets `shard_index` and consumes `restored`."""

    shard_index: ShardIndex | None = None
    version: int = 0
    restored: RestoredState | None = None
    shards: dict[tuple[int, int], BucketShard] = field(default_factory=dict)


class StateStores:
    """Holds the state behind every handle of one transformation, by the handle's store id."""

    def __init__(self, config: Config, host_memory: int) -> None:
        self.tables = StateTables(config, host_memory)
        self._delayed_from = config.delayed_update_after if config.delayed_update else None
        self._stores: dict[int, _Store] | None = {}
        self._background = ThreadPoolExecutor(1, "jinfinity-delayed")
        self._lock = threading.Condition()
        self._is_saving = False
        self.failures: dict[int, Exception] = {}
        """For each store, the error of a failed callback, which the step raises at its end."""
        # A compiled step holds this object, and may outlive the transformation.
        self._release = weakref.finalize(self, _release, self._background, self.tables)

    def check(self, store: int, version: int) -> None:
        """Raises unless this handle is the newest of its store."""
        found = self._open_stores().get(store)
        _check_version(version, found.version if found else 0)

    def fetch(self, request: ShardRequest, _: _Arrays, outputs: _Arrays) -> None:
        def copy(row: int, span: slice, stored: np.ndarray) -> None:
            _bytes(outputs[row])[span] = stored

        self.tables.visit(self._shard(request, outputs, 1, changes=False).table, _ALL, copy, "r")

    def write_back(self, request: ShardRequest, arrays: _Arrays, _: _Arrays) -> None:
        def copy(row: int, span: slice, stored: np.ndarray) -> None:
            stored[:] = _bytes(arrays[row])[span]

        held = self._shard(request, arrays, 1, changes=True)
        self.tables.visit(held.table, _ALL, copy, "w")
        held.version = request.version + 1

    def adamw(self, request: ShardRequest, inputs: _Arrays, outputs: _Arrays) -> None:
        """Runs the native AdamW kernel on a bucket's gradients, without its weights.

        It outputs each leaf's factor of weight decay and the rest of its update, which the device
        combines with the weights. A delayed update outputs the previous call's results, and then
        computes the new ones in the background.
        """
        (coefficients, *gradients), (decays, *updates) = inputs, outputs
        held = self._shard(request, gradients, 2 if self._delayed_from is None else 3, changes=True)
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

        if self._delayed_from is None or request.version < self._delayed_from:
            self.tables.visit(held.table, _MOMENTS, update_now)
            decays[:] = coefficients[:, _DECAY]
        else:
            if held.running:
                held.running.result()
            self.tables.visit(held.table, _PENDING, exchange)
            decays[:] = held.decays
            held.decays = coefficients[:, _DECAY]
            held.running = self._background.submit(
                self.tables.visit, held.table, _ALL, update_later
            )
        held.version = request.version + 1

    def complete(self, store: int) -> None:
        """Drops a restored checkpoint, once an update has succeeded on every device."""
        if found := self._open_stores().get(store):
            found.restored = None

    def contents(self, store: int, version: int, inner: Any, group: ProcessGroup) -> Contents:
        """Describes a checkpoint of a store. Updates wait until the result is closed."""

        def close() -> None:
            with self._lock:
                self._is_saving = False
                self._lock.notify_all()

        with self._lock:
            self.check(store, version)
            found = self._open_stores().get(store) or _Store()
            for held in found.shards.values():
                _check_version(version, held.version)
            if found.restored:
                return found.restored.contents(inner, group)
            state = (found.shard_index, found.shards, self.tables) if found.shard_index else None
            contents = checkpointing.contents(store, version, inner, state, group)
            self._is_saving = True
            return replace(contents, close=close)

    def restore(self, store: int, restored: RestoredState) -> None:
        """Drops a store's contents, so that its next update loads them from a checkpoint."""
        with self._lock:
            stores = self._open_stores()
            old = stores.get(store) or _Store()
            stores[store] = _Store(version=restored.checkpoint.step, restored=restored)
            self.failures.pop(store, None)
        for held in old.shards.values():
            if held.running:
                held.running.exception()
            self.tables.remove(held.table)

    def close(self) -> None:
        self._stores = None
        self._release()

    def _open_stores(self) -> dict[int, _Store]:
        if self._stores is None:
            raise Error("This offloaded optimizer is closed. Call offload and its init again.")
        return self._stores

    def _shard(
        self, request: ShardRequest, rows: Sequence[np.ndarray], columns: int, *, changes: bool
    ) -> BucketShard:
        """Finds or creates the requested shard. If it `changes`, it is marked as half updated."""
        with self._lock:
            self._lock.wait_for(lambda: not self._is_saving)
            store_id, version, shard, bucket, index = request
            stores = self._open_stores()
            store = stores.get(store_id) or _Store()
            if store.shard_index is None:
                _check_version(version, store.version)
                self.tables.check_fit(index.nbytes, index.transit_bytes, is_new=True)
                store.shard_index = index
                stores[store_id] = store
            if store.shard_index.key != index.key:
                raise Error(
                    "This offloaded state was first updated with other parameters or on another "
                    "mesh. Shard the parameters before the first step, and keep them so."
                )
            if (held := store.shards.get((bucket, shard))) is None:
                table = self.tables.add([row.nbytes for row in rows], columns, index.transit_bytes)
                store.shards[bucket, shard] = held = BucketShard(table, -1)
                if store.restored:
                    store.restored.fill(index, bucket, shard, held)
                held.version = store.restored.checkpoint.step if store.restored else 0
            _check_version(version, held.version)
            if changes:
                held.version, store.version = -1, version + 1
            return held


def _release(background: ThreadPoolExecutor, tables: StateTables) -> None:
    background.shutdown(cancel_futures=True)
    tables.close()


def _check_version(given: int, stored: int) -> None:
    if stored < 0:
        raise Error(
            "An earlier update of this offloaded state failed halfway. Restore a checkpoint, or "
            "start from init."
        )
    if given < stored:
        raise Error(
            f"This offloaded state is stale: it is from step {given}, and its store is at step "
            f"{stored}. Pass each state to update once, and keep the one that it returns. "
            f"{WAY_OUT}"
        )
    if given > stored:
        raise Error(
            f"This offloaded state is from step {given}, but it is only a handle, and its store "
            "is not here. Keep the state with the transformation's own save and restore."
        )


def _bytes(array: np.ndarray) -> np.ndarray:
    return array.reshape(-1).view(np.uint8)
