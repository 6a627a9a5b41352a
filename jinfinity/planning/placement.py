"""Decides the tier of every slot from the budgets.

The device first gets what the schedule cannot do without. What is left goes to room for transfers
to run ahead, then to activations, then to whole chunks. The host likewise gets its pool, and then
activations, weights and optimizer state. The rest goes to disk.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np

from jinfinity.config import Config, Tier
from jinfinity.memory.budgets import Budgets
from jinfinity.memory.slots import PAGE, Slot, round_up
from jinfinity.planning.actions import Schedule
from jinfinity.planning.chunks import Chunk
from jinfinity.planning.ring import PoolTooSmallError
from jinfinity.planning.scheduling import Scheduled, schedule
from jinfinity.planning.work import Placement, Work

_ENDLESS = 1 << 62
# A pool this many times what one visit holds lets it read, update and write at once.
_DEEP_POOL = 4
# This much still hides the disk behind most stages, and is worth it to keep activations off it.
_SHALLOW_POOL = 2


@dataclass(frozen=True, eq=False)
class Placed:
    """Work that fits.

    Attributes:
        working_bytes: The device memory for registers and scratch, beside the slots there.
        first: The schedule when no update is pending.
        steady: The schedule after a step, and `flush` the one that only finishes that step. Both
            are None unless updates are deferred.
    """

    work: Work
    placement: Placement
    working_bytes: int
    pool_bytes: int
    first: Schedule
    steady: Schedule | None
    flush: Schedule | None

    def stored(self, tier: Tier) -> int:
        return _stored(self.placement.tiers, tier)


class ShortfallError(Exception):
    """A budget is too small.

    Attributes:
        fixed: The part of the need that smaller stages would not shrink.
        position: On the device, the call at which the need is greatest.
    """

    def __init__(self, setting: str, need: int, fixed: int, position: int = 0) -> None:
        super().__init__(setting, need)
        self.setting, self.need, self.fixed, self.position = setting, need, fixed, position


def place(work: Work, budgets: Budgets, config: Config, current: Placement | None) -> Placed:
    """Places `work`. A forward pass leaves the state as it `current`ly is, if it can."""
    placer = _Placer(work, budgets, config)
    with contextlib.suppress(ShortfallError):
        return placer.place(runs_ahead=True, current=current) if current else placer.resident()
    with contextlib.suppress(ShortfallError):
        return placer.place(runs_ahead=True)
    return placer.place(runs_ahead=False)


def _stored(tiers: dict[Slot, Tier], tier: Tier) -> int:
    slots = (slot for slot, where in tiers.items() if where == tier)
    return sum(slot.payload if tier == "device" else slot.nbytes for slot in slots)


class _Placer:
    def __init__(self, work: Work, budgets: Budgets, config: Config) -> None:
        self._work, self._budgets, self._config = work, budgets, config
        self._chunks = work.layout.chunks
        # In the order in which they deserve the host.
        self._settings: dict[Slot, str] = {}
        if config.activation_tier != "device":
            # The latest are needed back soonest.
            latest_first = reversed(work.activations.values())
            self._settings |= dict.fromkeys(latest_first, config.activation_tier)
        self._settings |= {chunk.weights: config.param_tier for chunk in self._chunks}
        for chunk in self._chunks:
            self._settings |= dict.fromkeys(work.optimizer_slots(chunk), config.optimizer_tier)

    def resident(self) -> Placed:
        """With all that may be on the device there, it needs no room for that to pass through."""
        activations = self._work.activations.values()
        kept = set(activations) if self._config.activation_tier == "auto" else set()
        return self._finish(self._draft(self._settings, set(self._chunks), kept))

    def place(self, *, runs_ahead: bool, current: Placement | None = None) -> Placed:
        settings = dict(self._settings)
        if current:
            settings |= {slot: current.tiers[slot] for slot in self._work.layout.slots()}
        bare = self._draft(settings, set(), set())
        use = self._device_use(bare[0], self._schedule(bare[0], _ENDLESS))
        room = self._budgets.device_memory - _stored(bare[0].tiers, "device")
        room -= self._lookahead() if runs_ahead else 0

        kept = set()
        if self._config.activation_tier == "auto":
            # Small ones are not worth a transfer, and short waits hide one worst.
            waits = self._work.waits
            for value in sorted(waits, key=lambda x: x.nbytes * sum(b - a for a, b in waits[x])):
                spans = [use[a + 1 : b + 1] for a, b in waits[value]]
                if all(span.max() + value.nbytes <= room for span in spans):
                    kept.add(self._work.activations[value])
                    for span in spans:
                        span += value.nbytes

        resident, transient = set(), 0
        room -= int(use.max())
        for chunk in () if current else self._chunks:
            slots = [chunk.weights, *self._work.optimizer_slots(chunk)]
            size = sum(slot.payload for slot in slots if settings[slot] == "auto")
            # Its gradient and the update's results are on the device for a moment too.
            moment = max(transient, chunk.weights.payload + sum(slot.payload for slot in slots))
            if size + moment <= room:
                resident.add(chunk)
                room, transient = room - size, moment
        return self._finish(self._draft(settings, resident, kept))

    def _draft(
        self, settings: dict[Slot, str], resident: set[Chunk], kept: set[Slot]
    ) -> tuple[Placement, list[Slot]]:
        """A placement with the undecided slots on the host, and a list of those."""
        on_device = {
            slot
            for chunk in resident
            for slot in (chunk.weights, *self._work.optimizer_slots(chunk))
        }
        tiers: dict[Slot, Tier] = {}
        undecided = []
        for slot, setting in settings.items():
            if setting != "auto":
                tiers[slot] = cast(Tier, setting)
            elif slot in on_device:
                tiers[slot] = "device"
            elif slot not in kept:
                tiers[slot] = "host"
                undecided.append(slot)
        updated = {"device": self._chunks, "auto": resident}.get(self._config.optimizer_tier, ())
        return Placement(tiers, frozenset(updated)), undecided

    def _finish(self, draft: tuple[Placement, list[Slot]]) -> Placed:
        placement, undecided = draft
        trial = self._schedule(placement, _ENDLESS)
        stored = _stored(placement.tiers, "device")
        peak = int(self._device_use(placement, trial).max())
        working = min(self._budgets.device_memory - stored, peak + self._lookahead())

        host, tiers = self._budgets.host_memory, placement.tiers
        if (
            self._config.nvme_dir is not None
            and _stored(tiers, "host") + _SHALLOW_POOL * trial.pool_bytes > host
        ):
            tiers.update(dict.fromkeys(undecided, "nvme"))
            trial = self._schedule(placement, _ENDLESS)
            room = host - _stored(tiers, "host")
            activations = set(self._work.activations.values())
            for slot in undecided:
                depth = _SHALLOW_POOL if slot in activations else _DEEP_POOL
                if slot.nbytes <= room - depth * trial.pool_bytes:
                    tiers[slot], room = "host", room - slot.nbytes

        stored = _stored(tiers, "host")
        largest = min((host - stored) // PAGE * PAGE, _DEEP_POOL * trial.pool_bytes)
        # Whether the ring finds its gaps is not monotonic in its size, so after the largest size
        # the search goes up from the least, and finds the same answer under any budget.
        for pool in (largest, *_growing(trial.pool_bytes)):
            with contextlib.suppress(PoolTooSmallError):
                if pool < trial.pool_bytes:
                    continue
                schedules = self._schedules(placement, pool)
                if stored + pool > host:
                    raise ShortfallError("host_memory", stored + pool, stored)
                return Placed(self._work, placement, working, pool, *schedules)
        raise AssertionError("a large enough ring always has a gap")

    def _device_use(self, placement: Placement, trial: Scheduled) -> np.ndarray:
        """The schedule's needs, if they fit. What is hopeless is refused before it is compiled."""
        stored = _stored(placement.tiers, "device")
        for scratch in (False, True):
            use = np.array(trial.schedule.device_bytes(scratch=scratch))
            if (need := stored + int(use.max())) > self._budgets.device_memory:
                fixed = stored + sum(value.nbytes for value in self._work.fed)
                raise ShortfallError("device_memory", need, fixed, int(use.argmax()))
        return use

    def _schedule(self, placement: Placement, pool: int) -> Scheduled:
        """The most demanding of the schedules."""
        return schedule(self._work, placement, pool, catches_up=self._work.is_deferred)

    def _schedules(
        self, placement: Placement, pool: int
    ) -> tuple[Schedule, Schedule | None, Schedule | None]:
        first = schedule(self._work, placement, pool, catches_up=False).schedule
        if not self._work.is_deferred:
            return first, None, None
        flush = schedule(self._work, placement, pool, catches_up=True, runs=False)
        return first, self._schedule(placement, pool).schedule, flush.schedule

    def _lookahead(self) -> int:
        """Room for the next visit's weights and activations, and the last one's gradients."""
        work = self._work
        return max(
            (
                sum(
                    x.weights.payload for x in work.layout.chunks_of(work.program.windows_of(visit))
                )
                + sum(value.nbytes for value in visit.gradients.values())
                + sum(value.nbytes for value in visit.calls[0].inputs if value in work.waits)
                for visit in work.program.visits
            ),
            default=0,
        )


def _growing(size: int) -> Iterator[int]:
    for _ in range(200):
        yield size
        size = round_up(size + size // 8 + 1, PAGE)
