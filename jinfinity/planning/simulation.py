"""Predicts a step's time, by replaying its schedule through the scoreboard on a virtual clock."""

import functools
import heapq
import itertools
import math
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

from jinfinity.hardware import Hardware
from jinfinity.memory.slots import Slot
from jinfinity.planning import actions as act
from jinfinity.planning.actions import Register, Schedule
from jinfinity.planning.scoreboard import Scoreboard, Task
from jinfinity.planning.work import Work

COMPUTE = "compute"
# The first step finds nothing in flight, and so takes another time than the rest.
_STEPS = 3
# Python's share of handing one array to an action.
_SECONDS_AN_ARRAY = 10e-6
# The host's updates through XLA copy each block in and out.
_XLA_SLOWDOWN = 3


@dataclass(frozen=True)
class Forecast:
    """One step among many.

    Attributes:
        busy: The seconds for which each part of the machine works.
        arithmetic: The part of the device's seconds that goes to the stages' own operations.
    """

    seconds: float
    busy: dict[str, float]
    arithmetic: float

    @property
    def bottleneck(self) -> str:
        return max(self.busy, key=self.busy.__getitem__)


def forecast(work: Work, schedule: Schedule, working_bytes: int, hardware: Hardware) -> Forecast:
    """As in the runtime, a step is submitted when the one before has returned."""
    prices = _Prices(work, schedule, hardware)
    price = functools.cache(prices.of)
    board, now, returns = Scoreboard(), 0.0, list[float]()
    board.capacity = working_bytes - sum(register.nbytes for register in schedule.inputs)
    waiting: dict[str, deque[Task]] = defaultdict(deque)
    running: list[tuple[float, int, str, Task]] = []
    order = itertools.count()

    def server(task: Task) -> str:
        part = price(task.action)[0]
        return COMPUTE if hardware.platform == "cpu" and part != "disk" else part

    def begin(name: str) -> None:
        task = waiting[name][0]
        heapq.heappush(running, (now + price(task.action)[1], next(order), name, task))

    def dispatch(tasks: list[Task]) -> None:
        for task in tasks:
            if task.action.lane is None:
                tasks += board.finish(task)
                continue
            waiting[name := server(task)].append(task)
            if len(waiting[name]) == 1:
                begin(name)

    while len(returns) < _STEPS:
        for action in schedule.actions:
            dispatch(board.submit(action, None))
        while True:
            now, _, name, task = heapq.heappop(running)
            waiting[name].popleft()
            if waiting[name]:
                begin(name)
            dispatch(board.finish(task))
            if isinstance(task.action, act.Return):
                returns.append(now)
                break
    busy: dict[str, float] = defaultdict(float)
    for action in (x for x in schedule.actions if x.lane):
        busy[price(action)[0]] += price(action)[1]
    arithmetic = sum(prices.arithmetic(x) for x in schedule.actions if isinstance(x, act.Run))
    # What is left undone at each return may still be growing.
    return Forecast(max(returns[-1] - returns[-2], *busy.values()), dict(busy), arithmetic)


def traffic(schedule: Schedule) -> Counter[act.Lane | None]:
    """The bytes that each lane moves. Those of the links are for each device."""
    moved: Counter[act.Lane | None] = Counter()
    for action in schedule.actions:
        moved[action.lane] += _moved(action)
    return moved


def _moved(action: act.Action) -> int:
    match action:
        case act.Read(source=source) | act.Write(source=source):
            return source.nbytes
        case act.Put(source=act.Buffer(slot=slot) | (Slot() as slot)):
            return slot.payload
        case act.Get(sources=sources, slot=slot):
            return sum(
                x.size(x.form.shard) for x, y in zip(slot.entries, sources, strict=True) if y
            )
    return 0


class _Prices:
    def __init__(self, work: Work, schedule: Schedule, hardware: Hardware) -> None:
        moved, runs = traffic(schedule), sum(isinstance(x, act.Run) for x in schedule.actions)
        # On the CPU backend, the disk takes its share of the memory that the stages compute in.
        on_disk = (moved["read"] + moved["write"]) * (hardware.platform == "cpu")
        # What is read where it lies is then copied into place.
        on_disk *= 3 if work.layout.keeping.in_place else 1
        self._drag = on_disk / hardware.host_rate / max(runs, 1)
        self._work, self._hardware = work, hardware
        self._count, self._local = work.spread.count, len(work.spread.local)
        self._sharing = self._local if hardware.platform == "cpu" else 1
        self._link = min(hardware.link_rate, hardware.links_rate / self._local)
        between_nodes = hardware.network_rate if self._count > self._local else math.inf
        self._fabric = min(hardware.fabric_rate, between_nodes)

    def of(self, action: act.Action) -> tuple[str, float]:
        """The part of the machine that it takes, and for how long."""
        hardware = self._hardware
        match action:
            case act.Read():
                return "disk", _moved(action) / hardware.read_rate
            case act.Write():
                return "disk", _moved(action) / hardware.write_rate
            case act.Put(target=Register(lender=lender)) if lender and hardware.platform == "cpu":
                return "link to the device", _SECONDS_AN_ARRAY
            case act.Put():
                return "link to the device", _moved(action) / self._link
            case act.Get():
                return "link to the host", _moved(action) / self._link
            case act.Clone(source=source):
                return "host update", 2 * source.nbytes / hardware.host_rate
            case act.Keep(slot=slot, adds=adds):
                gathered = (slot.resting - slot.payload) / self._fabric
                return COMPUTE, self._touching(3 * adds * slot.resting) + gathered
            case act.Run():
                return COMPUTE, self._run(action)
            case act.Optimize():
                return self._optimize(action)
            case act.Settle():
                return "host update", _SECONDS_AN_ARRAY
        return COMPUTE, 0

    def _touching(self, nbytes: float) -> float:
        return self._sharing * nbytes / self._hardware.device_rate

    def arithmetic(self, run: act.Run) -> float:
        hardware, cost = self._hardware, run.routine.cost
        products = cost.flops / hardware.flops + cost.half_flops / hardware.half_flops
        return (self._sharing * products + self._touching(cost.nbytes)) / self._count

    def _run(self, run: act.Run) -> float:
        others = 1 - 1 / self._count
        gathers, scatters = (x * others / self._fabric for x in (run.gathered, run.scattered))
        arrays = len(run.inputs) + len(run.outputs)
        return (
            max(self.arithmetic(run), gathers) + scatters + self._drag + arrays * _SECONDS_AN_ARRAY
        )

    def _optimize(self, action: act.Optimize) -> tuple[str, float]:
        optimizer, times = self._work.optimizer, 1 + isinstance(action, act.Update)
        assert optimizer is not None
        seconds = 0.0
        for chunk, _, masters, state, copy in action.group:
            slots = [chunk.gradient, *[chunk.masters] * (times * bool(masters))]
            slots += [chunk.state] * times if state and chunk.state else []
            slots += [chunk.weights] if copy else []
            seconds += len(slots) * len(chunk.windows) * _SECONDS_AN_ARRAY
            if action.on_device:
                seconds += self._touching(sum(slot.payload for slot in slots))
            else:
                is_native = times == 1 or optimizer.leaves[chunk.windows[0].leaf].adam is not None
                nbytes = sum(slot.nbytes for slot in slots) * (1 if is_native else _XLA_SLOWDOWN)
                seconds += nbytes / self._hardware.host_rate
        return COMPUTE if action.on_device else "host update", seconds
