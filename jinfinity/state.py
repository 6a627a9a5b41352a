"""An engine's state in its tiers, and the runtime that works on it."""

import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from jinfinity.config import TIERS, Config
from jinfinity.errors import Error
from jinfinity.layout import Box, BoxedArray, LazyArray, extents, intersect, slices, within
from jinfinity.memory.budgets import Budgets
from jinfinity.memory.slots import Slot
from jinfinity.memory.swap import check_nvme_dir
from jinfinity.memory.tiers import Tiers
from jinfinity.optim.updater import Updater
from jinfinity.planning.placement import Placed
from jinfinity.runtime.performer import Performer
from jinfinity.runtime.runtime import Runtime
from jinfinity.runtime.stats import Stats, TierStats


class State:
    """Holds the arrays of one layout, placed for one plan at a time.

    Arrays are numbered: the leaves of the weights, then those of the optimizer's state.

    Attributes:
        placed: The plan that the tiers are arranged for, or None while they are empty.
    """

    def __init__(self, config: Config, budgets: Budgets, device: Any) -> None:
        nvme_dir = None if config.nvme_dir is None else check_nvme_dir(config.nvme_dir)
        self._budgets = budgets
        self._tiers = Tiers(device, nvme_dir, config.nvme_io)
        self._performer = Performer(self._tiers)
        self._runtime = Runtime(self._performer)
        self.placed: Placed | None = None
        self._is_behind = False
        self._homes: dict[int, list[tuple[Box, Slot, int]]] = {}
        self._stored = dict.fromkeys(TIERS, 0)
        self._peaks = dict.fromkeys(TIERS, 0)
        self._seconds = 0.0

    def create(self, placed: Placed, sources: Sequence[LazyArray], updater: Updater | None) -> None:
        """Replaces whatever is held by the contents of `sources`, in the layout of `placed`."""
        self.finish()
        self._clear()
        self._tiers.check_disk(placed.placement.tiers)
        if self._tiers.device.platform == "cpu":
            self._performer.heap.allow(sum(self._budgets))
        try:
            self._arrange(placed)
            for slot in placed.work.layout.slots():
                self._tiers.fill(slot, lambda entry, box: sources[entry.window.leaf][slices(box)])
                for index, entry in enumerate(slot.entries):
                    leaf, box = entry.window
                    self._homes.setdefault(leaf, []).append((box, slot, index))
        except BaseException:
            self._clear()
            raise
        self._performer.updater = updater

    def start(self, placed: Placed, inputs: Sequence[Any]) -> Callable[[], list[Any]]:
        """Starts a plan on the held layout. Returns the function that waits for its results."""
        self._runtime.check()
        assert self.placed is not None
        assert placed.work.layout is self.placed.work.layout
        if placed is not self.placed:
            self.finish()
            self._tiers.check_disk(placed.placement.tiers)
            try:
                self._arrange(placed)
            except BaseException as error:
                self._runtime.failure = error
                raise
        began = time.perf_counter()
        schedule = placed.steady if self._is_behind and placed.steady else placed.first
        job = self._runtime.submit(schedule, inputs, placed.working_bytes)
        self._is_behind = placed.steady is not None

        def wait() -> list[Any]:
            # A forward pass runs alone and writes no state, so its failure harms nothing.
            results = self._runtime.results(job, is_harmless=placed.work.optimizer is None)
            self._seconds += time.perf_counter() - began
            return results

        return wait

    def finish(self) -> None:
        """Waits until every update, deferred ones too, has reached its tier."""
        if self._is_behind and self.placed and self.placed.flush:
            self._runtime.submit(self.placed.flush, (), self.placed.working_bytes)
            self._is_behind = False
        self._runtime.drain()

    def read(self, array: int, box: Box, dtype: Any) -> np.ndarray:
        self.finish()
        result = np.empty(extents(box), dtype)
        for cell, slot, index in self._homes[array]:
            if (common := intersect(cell, box)) is not None:
                # The ellipsis keeps the target a view even when the array is a scalar.
                where: Any = (*slices(within(common, box)), ...)
                target = result[where]
                self._tiers.read(slot, index, within(common, cell), target)
        return result

    def stored_on_device(self) -> int:
        return self._stored["device"] if self.placed else 0

    def stats(self, steps: int) -> Stats:
        runtime, moved = self._runtime, self._runtime.moved
        self._note_peaks()
        peaks, (device_budget, host_budget) = self._peaks, self._budgets
        return Stats(
            steps=steps,
            seconds=self._seconds,
            stall_seconds=max(self._seconds - runtime.compute_seconds, 0),
            device=TierStats(device_budget, peaks["device"], moved["get"], moved["put"]),
            host=TierStats(
                host_budget,
                peaks["host"],
                moved["put"] + moved["write"],
                moved["get"] + moved["read"],
            ),
            nvme=TierStats(None, peaks["nvme"], moved["read"], moved["write"]),
            events=runtime.events(),
        )

    def close(self) -> None:
        self._runtime.close()
        self._clear()

    def _arrange(self, placed: Placed) -> None:
        self._note_peaks()
        self._runtime.peak_device_bytes = self._runtime.peak_pool_bytes = 0
        self._tiers.arrange(placed.placement.tiers, placed.pool_bytes)
        self._stored = {tier: placed.stored(tier) for tier in TIERS}
        self.placed = placed

    def _note_peaks(self) -> None:
        working = (self._runtime.peak_device_bytes, self._runtime.peak_pool_bytes, 0)
        for tier, extra in zip(TIERS, working, strict=True):
            self._peaks[tier] = max(self._peaks[tier], self._stored[tier] + extra)

    def _clear(self) -> None:
        self._tiers.clear()
        self._homes.clear()
        self.placed = None


class Leaf(BoxedArray):
    """A leaf of an engine's weights or optimizer state, as of the moment it was asked for."""

    def __init__(
        self, like: Any, read: Callable[[Box], Any], is_current: Callable[[], bool]
    ) -> None:
        super().__init__(like.shape, like.dtype)
        self._read, self._is_current = read, is_current

    def read(self, box: Box) -> np.ndarray:
        if not self._is_current():
            raise Error(
                "This lazy array is out of date: its engine has since taken a step or been closed. "
                "Ask the engine for it again, or copy it with np.asarray beforehand."
            )
        return np.asarray(self._read(box), self.dtype)
