"""What the runtime has done."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Event(NamedTuple):
    """An action that ran on a lane, between two readings of `time.perf_counter`."""

    lane: str
    name: str
    start: float
    end: float


@dataclass(frozen=True)
class TierStats:
    """One tier since the engine was made. Traffic is to and from the other tiers.

    The figures are for each device, or for this process's host and disk.
    """

    budget_bytes: int | None
    peak_bytes: int
    read_bytes: int
    written_bytes: int


@dataclass(frozen=True)
class Stats:
    """An engine's record.

    Attributes:
        steps: Steps taken.
        seconds: Time spent in steps and forward passes, without planning and compiling.
        stall_seconds: The part of it in which the device had no stage to run.
        events: The most recent actions, in the order in which they ended.
        loss_scale: In float16, what the next step multiplies the loss by.
    """

    steps: int
    seconds: float
    stall_seconds: float
    device: TierStats
    host: TierStats
    nvme: TierStats
    events: tuple[Event, ...] = field(repr=False)
    loss_scale: float | None = None
