"""A plan as users see it."""

from dataclasses import dataclass, field

from jinfinity.config import TIERS
from jinfinity.memory.budgets import Budgets
from jinfinity.planning import actions as act
from jinfinity.planning.placement import Placed
from jinfinity.sizes import format_size


@dataclass(frozen=True)
class Plan:
    """What an engine would do. Print it for the details.

    Attributes:
        device_bytes: The most that a step holds on the device.
        host_bytes: Host memory: what is stored there, and the buffers.
        nvme_bytes: The size of the swap files.
    """

    device_bytes: int
    host_bytes: int
    nvme_bytes: int
    _details: str = field(repr=False)

    def __str__(self) -> str:
        return self._details


def report(placed: Placed, budgets: Budgets) -> Plan:
    work, tiers = placed.work, placed.placement.tiers
    rows = {
        kind: dict.fromkeys(TIERS, 0) for kind in ("weights", "state", "gradient", "activation")
    }
    for slot, tier in tiers.items():
        rows[slot.name.partition("-")[0]][tier] += slot.payload if tier == "device" else slot.nbytes
    labels = ("weights", "optimizer state", "stored gradients", "saved activations")
    table = dict(zip(labels, (list(row.values()) for row in rows.values()), strict=True))
    table["working memory"] = [placed.working_bytes, placed.pool_bytes, 0]
    totals = table["total"] = [sum(column) for column in zip(*table.values(), strict=True)]
    table["budget"] = list(budgets)

    actions = (placed.steady or placed.first).actions
    read = sum(x.source.nbytes for x in actions if isinstance(x, act.Read))
    written = sum(x.target.nbytes for x in actions if isinstance(x, act.Write))
    leaves = work.optimizer.leaves if work.optimizer else ()
    native = sum(leaf.adam is not None for leaf in leaves)
    frozen = sum(leaf.formula is None for leaf in leaves)
    lines = [
        f"{'':18}" + "".join(f"{tier:>12}" for tier in TIERS),
        *(
            f"{label:18}" + "".join(f"{format_size(size) if size else '-':>12}" for size in row)
            for label, row in table.items()
        ),
        f"stages: {len(work.program.stages)} ({work.program.distinct_stages} distinct)",
        f"leaves: {native} AdamW (native on the host), {len(leaves) - native - frozen} through "
        f"XLA, {frozen} frozen",
        f"updates: {'ahead of the next forward' if work.is_deferred else 'during backward'}",
        f"disk traffic a step: {format_size(read)} read, {format_size(written)} written",
    ]
    device_bytes, host_bytes, nvme_bytes = totals
    return Plan(device_bytes, host_bytes, nvme_bytes, "\n".join(lines))
