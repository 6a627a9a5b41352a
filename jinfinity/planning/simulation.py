"""Predicts a step's time, by replaying its schedule on a virtual clock.

A machine is modelled as a few parts: the disk, each direction of the link, the device and the
host's cores. `CostModel` gives each action a part and a duration, such as its bytes over the disk's
rate. The runtime's own scoreboard says when an action may start, and each part serves one action at
a time. So the simulation overlaps what the runtime would. Steps are replayed until one leaves as
much in flight as it found, three at most, and the last one's time is the prediction.
"""

import functools
import heapq
import itertools
import math
from collections import defaultdict, deque
from typing import NamedTuple

from jinfinity.compiler.costs import Cost, cost
from jinfinity.memory.slots import Slot
from jinfinity.optim.program import OptimizerProgram
from jinfinity.planning import actions as act
from jinfinity.planning.actions import Register, Schedule
from jinfinity.planning.hardware import Hardware
from jinfinity.planning.scoreboard import Capacity, Scoreboard, Task
from jinfinity.planning.tasks import tasks
from jinfinity.planning.work import Workload

COMPUTE = "compute"
DISK = "disk"
_HOST_UPDATE = "host update"
_HOST_COPY = "host copy"
# The first step finds nothing in flight, and so takes another time than the rest.
_STEPS = 3
# Python's share of handing one array to an action.
_SECONDS_AN_ARRAY = 10e-6
# Python's own time for an action, with its caches emptied by the weights that pass through them. In
# profiles of decoding on the CPU backend, it is the processor time outside the kernels.
_SECONDS_AN_ACTION = 0.8e-3
# The host's updates through XLA copy each block in and out.
_XLA_SLOWDOWN = 3
# The compact kernel moves 16 bytes a parameter in about the time in which the other moves 28.
_COMPACT_SLOWDOWN = 28 / 16
# An estimate for an accelerator's host, which multiplies only for leaves too large for the device.
_HOST_FLOPS = 1e12


class Forecast:
    """The predicted times of one step in the steady state. Only `seconds` takes a simulation.

    Attributes:
        busy: The seconds that each kind of work takes.
        arithmetic: The part of the device's seconds that goes to the stages' own operations.
        host_seconds: The time for which an accelerator's host updates and copies.
        least_seconds: A lower bound on `seconds`: the time for which the busiest part works.
    """

    def __init__(
        self, work: Workload, schedule: Schedule, capacity: Capacity, hardware: Hardware
    ) -> None:
        self._schedule, self._capacity, self._hardware = schedule, capacity, hardware
        self._prices = prices = CostModel(work, schedule, hardware)
        busy: dict[str, float] = defaultdict(float)
        for action in (x for x in schedule.actions if x.lane):
            kind, seconds = prices.of(action)
            busy[kind] += seconds
            if landing := prices.landing(action):
                busy[_HOST_COPY] += landing
        self.busy = dict(busy)
        self.arithmetic = sum(map(prices.arithmetic, schedule.of(act.Run)))
        parts: dict[str, float] = defaultdict(float)
        for kind, seconds in busy.items():
            parts[_part(kind, hardware)] += seconds
        self.host_seconds = parts[_HOST_UPDATE]
        self.least_seconds = max(parts.values())

    @property
    def bottleneck(self) -> str:
        return max(self.busy, key=self.busy.__getitem__)

    @functools.cached_property
    def seconds(self) -> float:
        """The time of a step. As in the runtime, one is submitted when the last has returned."""
        machine = _Machine(self._prices, self._capacity.beside(self._schedule), self._hardware)
        for _ in range(_STEPS):
            found = machine.backlog()
            seconds = machine.step(self._schedule)
            if machine.backlog() == found:
                break
        # What is left undone at each return may still be growing.
        return max(seconds, self.least_seconds)


def _part(kind: str, hardware: Hardware) -> str:
    """The part of the machine that does one kind of work."""
    if hardware.platform == "cpu" and kind != DISK:
        return COMPUTE
    return _HOST_UPDATE if kind == _HOST_COPY else kind


class _Machine:
    """The parts of a machine, each of which serves one action at a time, as they come.

    An accelerator's host has one thread for updates and one for copies out of pinned memory. They
    take turns at its memory, so a copy holds up the updates that were ready before it.
    """

    def __init__(self, prices: "CostModel", capacity: Capacity, hardware: Hardware) -> None:
        self._prices = prices
        self._hardware = hardware
        self._scoreboard = Scoreboard()
        self._scoreboard.capacity = capacity
        self._now = 0.0
        self._free_at: dict[str, float] = defaultdict(float)
        self._ends: list[tuple[float, int, str, Task]] = []
        self._order = itertools.count()
        threads = (_HOST_UPDATE, _HOST_COPY) if hardware.has_link else ()
        self._threads = {kind: deque[tuple[Task, float]]() for kind in threads}

    def backlog(self) -> tuple[int, list[tuple[float, act.Action]]]:
        """How many tasks are unfinished, and how long each that has started has left."""
        left = [(round(end - self._now, 9), task.action) for end, _, _, task in sorted(self._ends)]
        return self._scoreboard.unfinished, left

    def step(self, schedule: Schedule) -> float:
        """Submits a step, and gives the time that it takes to return."""
        start = self._now
        ready = [task for x in schedule.actions for task in self._scoreboard.submit(x, None)]
        self._dispatch(ready)
        while True:
            self._now, _, kind, task = heapq.heappop(self._ends)
            if waiting := self._threads.get(kind):
                waiting.popleft()
                if waiting:
                    self._occupy(kind, *waiting[0])
            elif seconds := self._prices.landing(task.action):
                self._queue(_HOST_COPY, task, seconds)
                continue
            self._dispatch(self._scoreboard.finish(task))
            if isinstance(task.action, act.Return):
                return self._now - start

    def _dispatch(self, ready: list[Task]) -> None:
        """Starts the ready tasks, and issues those for a device in the runtime's order."""
        to_issue: list[Task] = []
        while ready or to_issue:
            for task in ready:
                if task.action.lane is None:
                    ready += self._scoreboard.finish(task)
                elif task.needs_issue:
                    heapq.heappush(to_issue, task)
                else:
                    self._start(task)
            ready = []
            if to_issue:
                self._start(task := heapq.heappop(to_issue))
                ready = self._scoreboard.issue(task)

    def _start(self, task: Task) -> None:
        kind, seconds = self._prices.of(task.action)
        if task.needs_issue and self._hardware.platform == "gpu":
            # A transfer waits for the stages that were issued before it.
            self._free_at[kind] = max(self._free_at[kind], self._free_at[COMPUTE])
        self._queue(kind, task, seconds)

    def _queue(self, kind: str, task: Task, seconds: float) -> None:
        if (waiting := self._threads.get(kind)) is not None:
            waiting.append((task, seconds))
        if waiting is None or len(waiting) == 1:
            self._occupy(kind, task, seconds)

    def _occupy(self, kind: str, task: Task, seconds: float) -> None:
        part = _part(kind, self._hardware)
        end = self._free_at[part] = max(self._free_at[part], self._now) + seconds
        heapq.heappush(self._ends, (end, next(self._order), kind, task))


class Traffic(NamedTuple):
    """The bytes that a step moves: on each node's disks, and up to and down from each device."""

    read: int
    written: int
    up: int
    down: int


def traffic(schedule: Schedule) -> Traffic:
    kinds = act.Read, act.Write, act.HostToDevice, act.DeviceToHost
    return Traffic(*(sum(map(_moved, schedule.of(kind))) for kind in kinds))


def _moved(action: act.Action) -> int:
    """The bytes that an action moves between tiers."""
    match action:
        case act.Read(source=source) | act.Write(source=source):
            return source.nbytes
        case act.HostToDevice(source=act.Buffer(slot=slot) | (Slot() as slot)):
            return slot.payload
        case act.DeviceToHost(sources=sources, slot=slot):
            pairs = zip(slot.entries, sources, strict=True)
            return sum(entry.size(entry.sharded.shard) for entry, source in pairs if source)
    return 0


def _contention(work: Workload, schedule: Schedule, hardware: Hardware) -> float:
    """What each stage loses on the CPU backend, whose cores and memory serve everything else."""
    # Weights that are read from their own files are then shifted in their buffer.
    shifted = work.layout.own.in_place
    moves = (x for x in schedule.of(act.Copy) if isinstance(x, act.Read | act.Write))
    on_disk = sum(_moved(x) * (3 if x.source in shifted else 1) for x in moves)
    in_python = _SECONDS_AN_ACTION * sum(x.lane is not None for x in schedule.actions)
    return (on_disk / hardware.host_rate + in_python) / max(len(schedule.of(act.Run)), 1)


class CostModel:
    """The cost model: which part of a machine each action occupies, and for how long."""

    def __init__(self, work: Workload, schedule: Schedule, hardware: Hardware) -> None:
        self._contention = 0 if hardware.has_link else _contention(work, schedule, hardware)
        self._work = work
        self._hardware = hardware
        self._count, self._local = work.device_mesh.count, len(work.device_mesh.local)
        self._sharing = self._local if hardware.platform == "cpu" else 1
        self._link = hardware.shared_link_rate(self._local)
        between_nodes = hardware.network_rate if self._count > self._local else math.inf
        self._fabric = min(hardware.fabric_rate, between_nodes)
        self.of = functools.cache(self._of)
        self._cost = functools.cache(lambda graph: cost(graph.ops))

    def landing(self, action: act.Action) -> float:
        """The seconds that the host takes to copy or add a transfer out of pinned memory."""
        if isinstance(action, act.DeviceToHost) and self._hardware.has_link:
            return (2 + action.adds) * action.nbytes / self._hardware.host_rate
        return 0

    def _of(self, action: act.Action) -> tuple[str, float]:
        """The part of the machine that an action occupies, and the seconds that it takes."""
        hardware = self._hardware
        match action:
            case act.Read():
                return DISK, _moved(action) / hardware.read_rate
            case act.Write():
                return DISK, _moved(action) / hardware.write_rate
            case act.HostToDevice(target=Register(lender=host)) if host and not hardware.has_link:
                return "link to the device", _SECONDS_AN_ARRAY
            case act.HostToDevice():
                return "link to the device", _moved(action) / self._link
            case act.DeviceToHost():
                return "link to the host", _moved(action) / self._link
            case act.HostCopy(source=source):
                return _HOST_UPDATE, 2 * source.nbytes / hardware.host_rate
            case act.Accumulate(slot=slot, adds=adds):
                gathered = (slot.resting - slot.payload) / self._fabric
                return COMPUTE, self._memory_seconds(3 * adds * slot.resting) + gathered
            case act.Run():
                return COMPUTE, self._run(action)
            case act.Optimize() if self._work.optimizer:
                return self._optimize(action, self._work.optimizer)
            case act.UpdateScalars():
                return _HOST_UPDATE, _SECONDS_AN_ARRAY
        return COMPUTE, 0

    def _memory_seconds(self, nbytes: float) -> float:
        return self._sharing * nbytes / self._hardware.device_rate

    def arithmetic(self, run: act.Run) -> float:
        return self._compute_seconds(run.executable.cost)

    def _compute_seconds(self, ops: Cost) -> float:
        """The time of operations that are divided evenly among all devices."""
        products = ops.flops / self._hardware.flops + ops.half_flops / self._hardware.half_flops
        return (self._sharing * products + self._memory_seconds(ops.nbytes)) / self._count

    def _run(self, run: act.Run) -> float:
        """A run's time. Its all-gathers overlap its arithmetic, and its reduce-scatters do not."""
        others = 1 - 1 / self._count
        gathers, scatters = (x * others / self._fabric for x in (run.gathered, run.scattered))
        dispatch = (len(run.inputs) + len(run.outputs)) * _SECONDS_AN_ARRAY
        return max(self.arithmetic(run), gathers) + scatters + self._contention + dispatch

    def _optimize(self, action: act.Optimize, optimizer: OptimizerProgram) -> tuple[str, float]:
        times = 1 + isinstance(action, act.Update)
        seconds = 0.0
        for chunk, _, masters, state, copy in action.group:
            slots = [chunk.gradient, *[chunk.masters] * (times * bool(masters))]
            slots += [chunk.state] * times if state and chunk.state else []
            slots += [chunk.weights] if copy else []
            seconds += len(slots) * len(chunk.windows) * _SECONDS_AN_ARRAY
            if action.on_device:
                seconds += self._memory_seconds(sum(slot.payload for slot in slots))
            else:
                is_native = times == 1 or optimizer.leaves[chunk.windows[0].leaf].adam is not None
                nbytes = sum(slot.nbytes for slot in slots) * (1 if is_native else _XLA_SLOWDOWN)
                slowdown = _COMPACT_SLOWDOWN if chunk.is_compact and times == 2 else 1
                seconds += slowdown * nbytes / self._hardware.host_rate
        seconds += self._whole_leaves(action, optimizer)
        return COMPUTE if action.on_device else _HOST_UPDATE, seconds

    def _whole_leaves(self, action: act.Optimize, optimizer: OptimizerProgram) -> float:
        """The time for arithmetic in updates that are not elementwise, such as Muon's."""
        chunks = [x.chunk for x in action.group]
        if not any(optimizer.leaves[window.leaf].whole_for for window in chunks[0].windows):
            return 0
        formulas = (x.kernel.formula for x in tasks(chunks, optimizer, action.pass_, None))
        costs = [self._cost(formula.graph) for formula in formulas if not formula.is_pointwise]
        if action.on_device or not self._hardware.has_link:
            return sum(map(self._compute_seconds, costs))
        return sum(x.flops + x.half_flops for x in costs) / _HOST_FLOPS
