"""A plan as users see it."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from jinfinity.config import TIERS
from jinfinity.memory.budgets import Budgets
from jinfinity.planning import actions as act
from jinfinity.planning.placement import Placed
from jinfinity.planning.scheduling import variants
from jinfinity.sizes import format_size

_LABELS = {
    "weights": "weights",
    "masters": "master weights",
    "stale": "delayed weights",
    "state": "optimizer state",
    "gradient": "stored gradients",
    "activation": "saved activations",
}


@dataclass(frozen=True)
class Plan:
    """What an engine would do. Print it for the details.

    Attributes:
        device_bytes: The most that a step holds on each device.
        host_bytes: For each process: what is stored on the host, and the buffers.
        nvme_bytes: The size of each process's swap files.
    """

    device_bytes: int
    host_bytes: int
    nvme_bytes: int
    _details: str = field(repr=False)

    def __str__(self) -> str:
        return self._details


def report(placed: Placed, budgets: Budgets, names: Sequence[str]) -> Plan:
    work = placed.work
    table = {label: [0] * len(TIERS) for label in _LABELS.values()}
    for slot, tier in placed.placement.tiers.items():
        row = table[_LABELS[slot.name.partition("-")[0]]]
        row[TIERS.index(tier)] += slot.size_in(tier)
    table["working memory"] = [placed.working_bytes, placed.pool_bytes + placed.scratch_bytes, 0]
    totals = table["total"] = [sum(column) for column in zip(*table.values(), strict=True)]
    table["budget"] = list(budgets)

    actions = placed.schedules[variants(work)[-1]].actions
    read = sum(x.source.nbytes for x in actions if isinstance(x, act.Read))
    written = sum(x.target.nbytes for x in actions if isinstance(x, act.Write))
    when = "ahead of the next forward" if work.last_pass else "during backward"
    when = "during the next step" if work.is_delayed else when
    if work.last_pass > 1:
        when += f", after {work.last_pass - 1} more passes over the state between steps"
    lines = [
        f"{'':18}" + "".join(f"{tier:>12}" for tier in TIERS),
        *(
            f"{label:18}" + "".join(f"{format_size(size) if size else '-':>12}" for size in row)
            for label, row in table.items()
            if any(row)
        ),
        f"stages: {len(work.program.stages)} ({work.program.distinct_stages} distinct)",
        f"updates: {when}",
        f"disk traffic a step: {format_size(read)} read, {format_size(written)} written",
        *(_listed(kernel, leaves) for kernel, leaves in _kernels(placed, names).items()),
    ]
    device_bytes, host_bytes, nvme_bytes = totals
    return Plan(device_bytes, host_bytes, nvme_bytes, "\n".join(lines))


def _kernels(placed: Placed, names: Sequence[str]) -> dict[str, list[str]]:
    """The leaves that each kind of kernel updates. One that spans tiers may be under two."""
    assert placed.work.optimizer is not None
    leaves = defaultdict(set)
    for window, (chunk, _) in placed.work.layout.homes.items():
        update = placed.work.optimizer.leaves[window.leaf]
        if update.formula is None:
            kernel = "frozen"
        elif chunk in placed.placement.on_device:
            kernel = "XLA on the device"
        elif update.adam is not None:
            kernel = "native AdamW"
        else:
            kernel = f"XLA on the host, {'whole' if update.whole_for else 'in chunks'}"
        leaves[kernel].add(window.leaf)
    return {kernel: [names[leaf] for leaf in sorted(found)] for kernel, found in leaves.items()}


def _listed(kernel: str, names: Sequence[str]) -> str:
    """Leaves that differ only in a layer's number are named once."""
    alike = defaultdict(list)
    for name in names:
        alike[re.sub(r"\d+", "*", name)].append(name)
    parts = (same[0] if len(same) == 1 else f"{name} ({len(same)})" for name, same in alike.items())
    line = f"{kernel}, {len(names)} {'leaf' if len(names) == 1 else 'leaves'}: {', '.join(parts)}"
    return textwrap.fill(line, 100, subsequent_indent="    ", break_long_words=False)
