"""Carries out the actions of a schedule: transfers, stages and optimizer updates."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jinfinity.core import compat
from jinfinity.memory.device import converted
from jinfinity.memory.heap import Heap
from jinfinity.memory.slots import Slot
from jinfinity.memory.snapshot import Snapshot
from jinfinity.memory.tiers import Tiers
from jinfinity.optim import native
from jinfinity.planning import actions as act
from jinfinity.planning.actions import Buffer, Place, Ref, Register
from jinfinity.runtime.updater import ChunkArrays, Updater

Completion = Callable[[], int]
"""Waits for an issued action, does the host's part of it, and gives the bytes that it moved."""


@dataclass(eq=False)
class Job:
    """One run of a schedule: what its registers hold, and in the end its results."""

    registers: dict[Register, list[Any]]
    has_link: bool
    completions: dict[act.Action, Completion] = field(default_factory=dict)
    results: list[jax.Array] | None = None
    has_x64: bool = field(default_factory=compat.has_x64)


class Executor:
    """Carries out one action at a call. Threads share it, for actions that may run together."""

    poisons: ClassVar[bool] = False
    """For tests: fill freed buffers with NaN, so that a late reader cannot go unnoticed."""

    def __init__(self, tiers: Tiers) -> None:
        self._tiers = tiers
        self.heap = Heap()
        self.updater: Updater | None = None
        self.snapshot: Snapshot | None = None

    def issue(self, action: act.Action, job: Job) -> None:
        """Puts an action on its stream. On an accelerator, it does not wait for it to end."""
        if not isinstance(action, act.DeviceToHost):
            self._protect(action)
        match action:
            case act.HostToDevice():
                completion = self._to_device(action, job)
            case act.DeviceToHost():
                completion = self._to_host(action, job)
            case act.Accumulate():
                completion = self._accumulate(action, job)
            case act.Run():
                completion = self._run(action, job)
            case act.Optimize():
                completion = self._optimize(action, job)
        job.completions[action] = completion

    def execute(self, action: act.Action, job: Job) -> int:
        """Carries an action through, issued or not. Returns the bytes moved between tiers."""
        if action.stream is not None:
            if action not in job.completions:
                self.issue(action, job)
            return job.completions.pop(action)()
        self._protect(action)
        match action:
            case act.Read(target=Buffer() as buffer):
                self._tiers.store(buffer.slot).read(buffer.slot, self._memory(buffer))
                return buffer.slot.nbytes
            case act.Write(source=Buffer() | Slot() as source, target=Slot() as slot):
                self._tiers.store(slot).write(slot, self._memory(source))
                return slot.nbytes
            case act.HostCopy(source=Buffer() | Slot() as source, target=Slot() as slot):
                native.copy(self._memory(slot), self._memory(source))
            case act.Optimize():
                self._optimize(action, job)()
            case act.UpdateScalars():
                assert self.updater is not None
                if action.loss:
                    self.updater.note_loss(self._arrays(action.loss, job))
                self.updater.update_scalars(action.pass_, is_last=action.is_last)
            case act.Return(results=results):
                job.results = [self._array(ref, job) for ref in results]
            case act.Free(place=Register() as register):
                del job.registers[register]
            case act.Free(place=Buffer() as buffer) if self.poisons:
                self._memory(buffer).fill(0xFF)
        return 0

    def _protect(self, action: act.Action) -> None:
        """Lets a save that is running set aside what the action is about to overwrite."""
        if (snapshot := self.snapshot) is not None:
            for place in action.writes:
                snapshot.protect(place)

    def _to_device(self, action: act.HostToDevice, job: Job) -> Completion:
        source, target, links = action.source, action.target, self._tiers.links
        assert not isinstance(source, Register)
        slot = source.slot if isinstance(source, Buffer) else source
        is_lent = isinstance(target, Register) and target.lender and not job.has_link
        shapes = [entry.sharded for entry in slot.entries]
        held = self._arrays(target, job)
        held.clear()
        held += (links.lend if is_lent else links.put)(self._arrays(source, job), shapes)
        return _completion(held, slot.payload * len(links.devices))

    def _to_host(self, action: act.DeviceToHost, job: Job) -> Completion:
        targets, slot = self._arrays(action.target, job), action.slot
        is_resting = action.sources[0] is not None and action.sources[0].place is slot
        if is_resting and any(entry.rest != entry.sharded for entry in slot.entries):
            # A low ZeRO stage replicates it, so each shard must be cut out.
            def download() -> int:
                self._protect(action)
                self._tiers.download(slot, self._arrays(slot, job), targets)
                return action.nbytes

            return download
        given = {i: self._array(ref, job) for i, ref in enumerate(action.sources) if ref}
        shapes = {i: slot.entries[i].sharded for i in given}
        fetched = self._tiers.links.fetch(list(given.values()), list(shapes.values()))
        land = native.add if action.adds else native.copy

        def finish() -> int:
            self._protect(action)
            for i, shards in zip(shapes, jax.block_until_ready(fetched), strict=True):
                for target, source in zip(shapes[i].shards(targets[i]), shards, strict=True):
                    land(target, np.asarray(source))
            for i, ref in enumerate(action.sources):
                if not (ref or action.adds):
                    targets[i].fill(0)
            return action.nbytes

        return finish

    def _accumulate(self, action: act.Accumulate, job: Job) -> Completion:
        held, entries = self._arrays(action.target, job), action.slot.entries
        if not action.adds:
            held[:] = [None] * len(entries)
        for i, (ref, entry) in enumerate(zip(action.sources, entries, strict=True)):
            sharded = entry.rest if isinstance(action.target, Slot) else entry.sharded
            if ref is not None:
                array = converted(self._array(ref, job), sharded)
                held[i] = _paced(held[i] + array if action.adds else array, job)
            elif not action.adds:
                where = sharded.sharding or self._tiers.links.devices[0]
                held[i] = jnp.zeros(sharded.padded, entry.dtype, device=where)
        return _completion(held)

    def _run(self, action: act.Run, job: Job) -> Completion:
        sizes = action.scratch_bytes, sum(register.nbytes for register in action.outputs)
        with self.heap.dispatching(*sizes, len(self._tiers.links.devices)):
            results = action.executable(*(self._array(ref, job) for ref in action.inputs))
        for register, result in zip(action.outputs, results, strict=True):
            job.registers[register] = [result]
        return _completion(results)

    def _optimize(self, action: act.Optimize, job: Job) -> Completion:
        assert self.updater is not None
        self.heap.trim_for(0 if action.on_device else action.scratch())
        group = {}
        for chunk, *places in action.group:
            group[chunk] = ChunkArrays(*(self._arrays(x, job) if x else [] for x in places))
            if action.on_device and places[-1]:
                group[chunk].copy[:] = [None] * len(chunk.weights.entries)
        waits = []
        for wait in self.updater.run(group, action.pass_, action.resting):
            if job.has_link:
                waits.append(wait)
            else:
                wait()

        def finish() -> int:
            for wait in waits:
                wait()
            return 0

        return finish

    def _memory(self, place: Buffer | Slot) -> np.ndarray:
        if isinstance(place, Slot):
            return self._tiers.memory(place)
        return self._tiers.pool[place.offset : place.end]

    def _arrays(self, place: Place, job: Job) -> list[Any]:
        """What a place holds: NumPy arrays on the host, or JAX arrays on the device."""
        if isinstance(place, Slot):
            return self._tiers.arrays[place]
        if isinstance(place, Buffer):
            return place.slot.views(self._memory(place))
        return job.registers.setdefault(place, [])

    def _array(self, ref: Ref, job: Job) -> Any:
        return self._arrays(ref.place, job)[ref.position]


def _completion(arrays: list[jax.Array], moved: int = 0) -> Completion:
    pending = list(arrays)

    def wait() -> int:
        jax.block_until_ready(pending)
        return moved

    return wait


def _paced(array: jax.Array, job: Job) -> jax.Array:
    """On the CPU backend, an operand's memory is free only when its computation has ended."""
    return array if job.has_link else jax.block_until_ready(array)
