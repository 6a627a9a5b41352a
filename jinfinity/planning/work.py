"""What a program asks of the tiers, wherever things are placed."""

import itertools
from collections import defaultdict
from dataclasses import dataclass

from jinfinity.config import Tier
from jinfinity.layout import Window, whole
from jinfinity.memory.slots import Slot, pack
from jinfinity.planning.chunks import Chunk, Layout
from jinfinity.program.calls import Program
from jinfinity.program.graph import Value
from jinfinity.program.optimizer import OptimizerProgram

# A value that is needed again within this many calls would be back before it had left.
_SHORT_WAIT = 3


@dataclass(frozen=True)
class Placement:
    """Where everything lives.

    Attributes:
        tiers: The tier of each stored slot. An activation without one stays on the device.
        on_device: The chunks that are updated on the device.
    """

    tiers: dict[Slot, Tier]
    on_device: frozenset[Chunk]


class Work:
    """A program on a layout. Without an optimizer it is a forward pass.

    Attributes:
        uses: For each computed value, the positions of the calls that make and then read it.
        waits: For each value that could leave the device, the spans of calls that do not need it.
        activations: The slot for each such value.
        last_visit: For each chunk, the last visit that reads it or adds to its gradient.
        stored_gradients: The chunks whose gradient must be kept from one visit to another.
    """

    def __init__(
        self, program: Program, layout: Layout, optimizer: OptimizerProgram | None
    ) -> None:
        self.program, self.layout, self.optimizer = program, layout, optimizer
        self.is_deferred = bool(optimizer and optimizer.is_deferred)
        self.fed = (*dict.fromkeys(program.inputs), *program.constants())

        self.uses: dict[Value, list[int]] = {}
        for position, call in enumerate(program.calls()):
            for value in dict.fromkeys(call.inputs):
                if value in self.uses:
                    self.uses[value].append(position)
            self.uses.update({value: [position] for value in call.outputs})
        self.waits = {
            value: waits
            for value, uses in self.uses.items()
            if value.size > 1 and not value.is_key
            if (waits := [(a, b) for a, b in itertools.pairwise(uses) if b - a > _SHORT_WAIT])
        }
        self.activations = {
            value: pack(f"activation-{index}", [(Window(-1, whole(value.shape)), value.dtype)])
            for index, value in enumerate(self.waits)
        }

        self.last_visit: dict[Chunk, int] = {}
        contributions: dict[Chunk, list[int]] = defaultdict(list)
        for index, visit in enumerate(program.visits):
            for chunk in layout.chunks_of([*visit.gradients]):
                contributions[chunk].append(index)
            touched = layout.chunks_of([*program.windows_of(visit), *visit.gradients])
            self.last_visit.update(dict.fromkeys(touched, index))
        self.stored_gradients = {
            chunk
            for chunk, visits in contributions.items()
            if visits != [self.last_visit[chunk]] or (self.is_deferred and chunk.is_updated)
        }

    def optimizer_slots(self, chunk: Chunk) -> list[Slot]:
        slots = [chunk.state] if chunk.state else []
        return [*slots, chunk.gradient] if chunk in self.stored_gradients else slots
