"""Carries out one action."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jinfinity import compat
from jinfinity.memory.device import converted
from jinfinity.memory.heap import Heap
from jinfinity.memory.slots import Slot
from jinfinity.memory.snapshot import Snapshot
from jinfinity.memory.tiers import Tiers
from jinfinity.optim.updater import Arrays, Updater
from jinfinity.planning import actions as act
from jinfinity.planning.actions import Buffer, Place, Ref, Register


@dataclass(eq=False)
class Job:
    """One run of a schedule: what its registers hold, and in the end its results."""

    registers: dict[Register, list[Any]] = field(default_factory=dict)
    results: list[Any] | None = None
    has_x64: bool = field(default_factory=compat.has_x64)


class Performer:
    """Safe to call from several threads, for actions that the scoreboard lets run together."""

    poisons: ClassVar[bool] = False
    """For tests: fill freed buffers with NaN, so that a late reader cannot go unnoticed."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self.heap = Heap()
        self.updater: Updater | None = None
        self.snapshot: Snapshot | None = None

    def perform(self, action: act.Action, job: Job) -> int:
        """Returns the bytes that it moved between tiers."""
        tiers, snapshot = self._tiers, self.snapshot
        if snapshot is not None:
            for place in action.writes:
                snapshot.protect(place)
        match action:
            case act.Read(target=Buffer() as buffer):
                tiers.load(buffer.slot, self._memory(buffer))
                return buffer.slot.nbytes
            case act.Write(source=Buffer() | Slot() as source, target=Slot() as slot):
                tiers.nvme.write(slot, self._memory(source))
                return slot.nbytes
            case act.Clone(source=Buffer() | Slot() as source, target=Slot() as slot):
                np.copyto(self._memory(slot), self._memory(source))
            case act.Put(source=Buffer(slot=slot) | (Slot() as slot) as source, target=target):
                arrays, held = self._arrays(source, job), self._arrays(target, job)
                is_lent, forms = (
                    isinstance(target, Register) and target.lender,
                    [x.form for x in slot.entries],
                )
                held.clear()
                held += (tiers.links.lend if is_lent else tiers.links.put)(arrays, forms)
                return slot.payload * len(tiers.links.devices)
            case act.Get():
                return self._get(action, job)
            case act.Keep():
                self._keep(action, job)
            case act.Run(routine=routine, inputs=inputs, outputs=outputs):
                sizes = routine.scratch_bytes, sum(register.nbytes for register in outputs)
                with self.heap.dispatching(*sizes, len(tiers.links.devices)):
                    results = routine.executable(*(self._array(ref, job) for ref in inputs))
                for register, result in zip(outputs, jax.block_until_ready(results), strict=True):
                    job.registers[register] = [result]
            case act.Return(results=results):
                job.results = [self._array(ref, job) for ref in results]
            case act.Free(place=Register() as register):
                del job.registers[register]
            case act.Free(place=Buffer() as buffer):
                if self.poisons:
                    self._memory(buffer).fill(0xFF)
            case _:
                self._optimize(action, job)
        return 0

    def _optimize(self, action: act.Action, job: Job) -> None:
        updater = self.updater
        assert updater is not None
        if isinstance(action, act.Settle):
            updater.settle(action.pass_, is_last=action.is_last)
            return
        assert isinstance(action, act.Optimize)
        self.heap.trim_for(0 if action.on_device else action.scratch())
        group = {}
        for chunk, *places in action.group:
            group[chunk] = Arrays(*(self._arrays(x, job) if x else [] for x in places))
            if action.on_device and places[-1]:
                group[chunk].copy[:] = [None] * len(chunk.weights.entries)
        updater.run(group, action.pass_, action.resting)

    def _get(self, action: act.Get, job: Job) -> int:
        targets, slot = self._arrays(action.target, job), action.slot
        if action.sources[0] and action.sources[0].place is slot and slot.is_spread:
            self._tiers.download(slot, self._arrays(slot, job), targets)
            return sum(target.nbytes for target in targets)
        given = {i: self._array(ref, job) for i, ref in enumerate(action.sources) if ref}
        forms = [slot.entries[i].form for i in given]
        fetched = self._tiers.links.fetch(list(given.values()), forms)
        for i, form, shards in zip(given, forms, fetched, strict=True):
            for target, source in zip(form.shards(targets[i]), shards, strict=True):
                if action.adds:
                    with np.errstate(all="ignore"):
                        np.add(target, source, out=target)
                else:
                    np.copyto(target, source)
        for i, target in enumerate(() if action.adds else targets):
            if i not in given:
                target.fill(0)
        return sum(targets[i].nbytes for i in given)

    def _keep(self, action: act.Keep, job: Job) -> None:
        held, entries = self._arrays(action.target, job), action.slot.entries
        if not action.adds:
            held[:] = [None] * len(entries)
        for i, (ref, entry) in enumerate(zip(action.sources, entries, strict=True)):
            form = entry.rest if isinstance(action.target, Slot) else entry.form
            if ref is not None:
                array = converted(self._array(ref, job), form)
                held[i] = jax.block_until_ready(held[i] + array if action.adds else array)
            elif not action.adds:
                where = form.sharding or self._tiers.links.devices[0]
                held[i] = jnp.zeros(form.padded, entry.dtype, device=where)

    def _memory(self, place: Buffer | Slot) -> np.ndarray:
        if isinstance(place, Slot):
            return self._tiers.memory(place)
        return self._tiers.pool[place.offset : place.end]

    def _arrays(self, place: Place, job: Job) -> list[Any]:
        if isinstance(place, Slot):
            return self._tiers.arrays[place]
        if isinstance(place, Buffer):
            return place.slot.views(self._memory(place))
        return job.registers.setdefault(place, [])

    def _array(self, ref: Ref, job: Job) -> Any:
        return self._arrays(ref.place, job)[ref.position]
