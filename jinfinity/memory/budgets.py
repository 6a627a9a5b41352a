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
    """What is detected leaves room for the runtime, the data loader and the system.

    Args:
        devices: Those of this process.
        neighbours: The processes on this host, this one included.
    """
    platform = devices[0].platform
    if config.device_memory is not None:
        device_memory = parse_size(config.device_memory, "device_memory")
    elif platform == "cpu":
        device_memory = host_limit() * 35 // 100 // (neighbours * len(devices))
    elif limit := min((x.memory_stats() or {}).get("bytes_limit", 0) for x in devices):
        device_memory = limit * 90 // 100
    else:
        raise Error(f"{devices[0]} does not report its memory. Set device_memory.")
    return Budgets(device_memory, host_budget(config, platform, neighbours))


def host_budget(config: Config, platform: str, neighbours: int = 1) -> int:
    if config.host_memory is not None:
        return parse_size(config.host_memory, "host_memory")
    return host_limit() * (35 if platform == "cpu" else 70) // 100 // neighbours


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
