"""Writes the schedule of a program on a placement.

With no reduction across leaves, a chunk is updated as soon as its gradient is final and its last
reader is done. With one (a global-norm clip), backward only measures and stores the gradients. The
updates then *catch up* at the head of the next schedule, each just ahead of its chunk's first use.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jinfinity.memory.slots import Slot
from jinfinity.planning import actions as act
from jinfinity.planning.actions import Buffer, Place, Ref, Register, Schedule
from jinfinity.planning.chunks import Chunk
from jinfinity.planning.ring import Ring
from jinfinity.planning.work import Placement, Work
from jinfinity.program.calls import Call, Visit
from jinfinity.program.graph import Value


@dataclass(frozen=True)
class Scheduled:
    """A schedule, and the most that it holds in the pool when its actions run one at a time."""

    schedule: Schedule
    pool_bytes: int


def schedule(
    work: Work, placement: Placement, pool_bytes: int, *, catches_up: bool, runs: bool = True
) -> Scheduled:
    """The schedule that `runs` the program, after it `catches_up` with the last step, or both."""
    writer = _Writer(work, placement, pool_bytes)
    if catches_up:
        writer.behind = {chunk for chunk in work.layout.chunks if chunk.is_updated}
    if runs:
        writer.run_program()
    for chunk in work.layout.chunks:
        writer.catch_up(chunk)
    actions = (*writer.actions, *map(act.Free, writer.ring.remaining()))
    inputs = writer.fed if runs else ()
    return Scheduled(Schedule(actions, inputs), writer.ring.peak_bytes)


class _Mover:
    """Brings slots to the host or the device, and takes them home again."""

    def __init__(self, placement: Placement, pool_bytes: int) -> None:
        self.tiers = placement.tiers
        self.ring = Ring(pool_bytes)
        self.actions: list[act.Action] = []
        self.emit = self.actions.append

    def acquire(self, slot: Slot, on_device: bool, *, loaded: bool = True) -> Place:
        """A place with the slot's contents, or if not `loaded`, with room for them."""
        tier = self.tiers.get(slot)
        if tier == ("device" if on_device else "host"):
            return slot
        if on_device:
            source = self._on_host(slot, loaded=True) if loaded else None
            register = Register(f"{slot}@device", slot.payload, source)
            if source:
                self.emit(act.Put(source, register))
            return register
        return self._on_host(slot, loaded=loaded)

    def _on_host(self, slot: Slot, *, loaded: bool) -> Slot | Buffer:
        if self.tiers.get(slot) == "host":
            return slot
        buffer = self.ring.find(slot)
        if buffer is None:
            buffer, evicted = self.ring.place(slot)
            self.actions.extend(map(act.Free, evicted))
            if loaded and self.tiers[slot] == "nvme":
                self.emit(act.Read(slot, buffer))
            elif loaded:
                self.emit(act.Get(_refs(slot, slot), slot, buffer))
        self.ring.hold(buffer)
        return buffer

    def release(self, place: Place | None) -> None:
        if isinstance(place, Register):
            self.emit(act.Free(place))
            self.release(place.lender)
        elif isinstance(place, Buffer):
            self.ring.release(place)

    def store(self, slot: Slot, place: Place) -> None:
        """Makes what `place` holds the contents of `slot`."""
        if isinstance(place, Register):
            staged = self._on_host(slot, loaded=False)
            self.emit(act.Get(_refs(place, slot), slot, staged))
            self.store(slot, staged)
            self.release(staged)
        elif isinstance(place, Buffer):
            self.emit((act.Write if self.tiers[slot] == "nvme" else act.Put)(place, slot))


def _refs(place: Place, slot: Slot) -> tuple[Ref, ...]:
    return tuple(Ref(place, position) for position in range(len(slot.entries)))


class _Writer(_Mover):
    def __init__(self, work: Work, placement: Placement, pool_bytes: int) -> None:
        super().__init__(placement, pool_bytes)
        self._work, self._on_device = work, placement.on_device
        self._registers = {value: Register("input", value.nbytes) for value in work.fed}
        self.fed = tuple(self._registers.values())
        self.behind: set[Chunk] = set()
        self._position = 0
        self._saved: set[Value] = set()
        self._has_gradient: set[Chunk] = set()
        self._finished: set[Chunk] = set()
        self._is_settled = False
        gradients = (value for visit in work.program.visits for value in visit.gradients.values())
        self._outlive_calls = {*gradients, *work.program.outputs}

    def run_program(self) -> None:
        work, ending = self._work, defaultdict(list)
        for chunk, index in work.last_visit.items():
            ending[index].append(chunk)
        for index, visit in enumerate(work.program.visits):
            self._visit(visit, ending[index])
        if work.optimizer:
            self._settle_once()
            for chunk in work.layout.chunks:
                if chunk not in self._finished:
                    self._deliver(chunk, {}, None, is_final=True)
            if work.is_deferred:
                self.emit(act.Settle(tuple(x for x in work.layout.chunks if x.is_measured)))
        results = tuple(Ref(self._register(value)) for value in work.program.outputs)
        self.emit(act.Return(results, ("scalars",)))
        for register in self._registers.values():
            if register not in self.fed:
                self.release(register)

    def _visit(self, visit: Visit, ending: Sequence[Chunk]) -> None:
        work, layout = self._work, self._work.layout
        weights = {}
        for chunk in layout.chunks_of(work.program.windows_of(visit)):
            self.catch_up(chunk)
            weights[chunk] = self.acquire(chunk.weights, on_device=True)

        def operand(value: Value) -> Ref:
            if value not in work.program.windows:
                return Ref(self._register(value))
            chunk, position = layout.homes[work.program.windows[value]]
            return Ref(weights[chunk], position)

        for call in visit.calls:
            self._call(str(visit), call, operand)
        # The device lets go at once, unless it does the update. The host's copy may serve that.
        for chunk, place in weights.items():
            if isinstance(place, Register) and chunk not in self._on_device:
                assert place.lender is not None
                self.emit(act.Free(place))
                weights[chunk] = place.lender
        if visit.phase == "backward":
            self._settle_once()
            gradients: dict[Chunk, dict[int, Value]] = {chunk: {} for chunk in ending}
            for window, value in visit.gradients.items():
                chunk, position = layout.homes[window]
                gradients.setdefault(chunk, {})[position] = value
            for chunk, values in gradients.items():
                self._deliver(chunk, values, weights.get(chunk), is_final=chunk in ending)
                self.release(weights.pop(chunk, None))
        for place in weights.values():
            self.release(place)

    def _call(self, label: str, call: Call, operand: Callable[[Value], Ref]) -> None:
        inputs = tuple(map(operand, call.inputs))
        outputs = tuple(Register(f"result of {label}", value.nbytes) for value in call.outputs)
        self._registers.update(zip(call.outputs, outputs, strict=True))
        self.emit(act.Run(label, call.routine, inputs, outputs))
        work = self._work
        for value in dict.fromkeys((*call.inputs, *call.outputs)):
            if value not in work.uses:
                continue
            slot = work.activations.get(value)
            if work.uses[value][-1] == self._position and value not in self._outlive_calls:
                self.release(self._registers.pop(value))
            elif slot in self.tiers and any(a == self._position for a, _ in work.waits[value]):
                assert slot is not None
                if value not in self._saved:
                    self._saved.add(value)
                    self.store(slot, self._registers[value])
                self.release(self._registers.pop(value))
        self._position += 1

    def _register(self, value: Value) -> Register:
        if value not in self._registers:
            slot = self._work.activations[value]
            source = self.acquire(slot, on_device=False)
            # Only a slot may lend its memory, and only to what the caller does not get to keep.
            lends = isinstance(source, Slot) and value not in self._outlive_calls
            lender = slot if lends else None
            self._registers[value] = Register(f"{slot}@device", value.nbytes, lender)
            self.emit(act.Put(source, self._registers[value]))
            self.release(source)
        return self._registers[value]

    def _settle_once(self) -> None:
        """As late as possible, because it waits for the last step's updates."""
        if not self._is_settled:
            self._is_settled = True
            self.emit(act.Settle(early=self._work.is_deferred))

    def _deliver(
        self, chunk: Chunk, values: dict[int, Value], weights: Place | None, *, is_final: bool
    ) -> None:
        """Takes in a visit's part of a chunk's gradient, and uses the gradient if it is final."""
        if is_final:
            self._finished.add(chunk)
        self.catch_up(chunk)
        updates = is_final and chunk.is_updated and not self._work.is_deferred
        measures = is_final and chunk.is_measured
        if not (values or updates or measures):
            return
        on_device = chunk in self._on_device
        gradient = self._collect(chunk, values, adds=chunk in self._has_gradient)
        self._has_gradient.add(chunk)
        if measures:
            self.emit(act.Measure(chunk, gradient, on_device))
        if updates:
            self._update(chunk, gradient, weights if on_device else None)
        elif values and (chunk.is_updated or not is_final):
            self.store(chunk.gradient, gradient)
        self.release(gradient)

    def _collect(self, chunk: Chunk, values: dict[int, Value], *, adds: bool) -> Place:
        on_device = chunk in self._on_device
        gradient = self.acquire(chunk.gradient, on_device, loaded=adds)
        if values or not adds:
            sources = tuple(
                Ref(self._register(values[i])) if i in values else None
                for i in range(len(chunk.weights.entries))
            )
            self.emit((act.Keep if on_device else act.Get)(sources, chunk.gradient, gradient, adds))
        for value in values.values():
            self.release(self._registers.pop(value))
        return gradient

    def _update(self, chunk: Chunk, gradient: Place, held: Place | None) -> None:
        on_device = chunk in self._on_device
        weights = held or self.acquire(chunk.weights, on_device)
        state = self.acquire(chunk.state, on_device) if chunk.state else None
        self.emit(act.Update(chunk, gradient, weights, state, on_device))
        self.store(chunk.weights, weights)
        if chunk.state and state:
            self.store(chunk.state, state)
        self.release(state)
        if not held:
            self.release(weights)

    def catch_up(self, chunk: Chunk) -> None:
        """Applies the last step's update to a chunk that has not had it."""
        if chunk in self.behind:
            self.behind.remove(chunk)
            gradient = self._collect(chunk, {}, adds=chunk in self._work.stored_gradients)
            self._update(chunk, gradient, None)
            self.release(gradient)
