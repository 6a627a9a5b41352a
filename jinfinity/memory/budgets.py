"""The budgets in bytes: as configured, or detected."""

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from jinfinity.config import Config
from jinfinity.errors import Error
from jinfinity.sizes import parse_size


class Budgets(NamedTuple):
    device_memory: int
    host_memory: int


def budgets(config: Config, devices: Sequence[Any], neighbours: int = 1) -> Budgets:
    """Those of this machine.

    Args:
        devices: Those of this process.
        neighbours: The processes on this host, this one included.
    """
    platform = devices[0].platform
    limit = 0 if config.device_memory else device_limit(devices, neighbours)
    return budgets_within(config, platform, Budgets(limit, host_limit() // neighbours))


def budgets_within(config: Config, platform: str, limits: Budgets) -> Budgets:
    """What is not configured leaves room for the runtime, the data loader and the system."""
    shares = (35, 35) if platform == "cpu" else (90, 70)
    return Budgets(
        *(
            limit * share // 100
            if (size := getattr(config, name)) is None
            else parse_size(size, name)
            for name, limit, share in zip(Budgets._fields, limits, shares, strict=True)
        )
    )


def host_budget(config: Config, platform: str) -> int:
    return budgets_within(config, platform, Budgets(0, host_limit())).host_memory


def device_limit(devices: Sequence[Any], neighbours: int = 1) -> int:
    if devices[0].platform == "cpu":
        return host_limit() // (neighbours * len(devices))
    if limit := min((x.memory_stats() or {}).get("bytes_limit", 0) for x in devices):
        return int(limit)
    raise Error(f"{devices[0]} does not report its memory. Set device_memory.")


def host_limit(root: Path = Path("/")) -> int:
    """The machine's RAM, or the tightest limit of this process's control groups."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    groups = root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        folder, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            # A group with no limit has no such file, or one that says "max".
            with contextlib.suppress(OSError, ValueError):
                limits.append(int((root / "sys/fs/cgroup" / folder / ancestor / name).read_text()))
    return min(limits)
