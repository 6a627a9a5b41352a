"""Finds the memory budgets in bytes, from the configuration or else from the machine."""

import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import jax

from jinfinity.config import Config
from jinfinity.core.errors import BudgetError, Error
from jinfinity.core.sizes import format_size, format_sizes, parse_size, power_of_two
from jinfinity.memory import cgroups

ALLOCATOR_SHARE = 0.92
"""The share of a GPU that the commands let XLA's allocator take. CUDA and NCCL need the rest."""

FRACTION_VARIABLES = ("XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION")
"""The new and the old name of that share in the environment. JAX refuses to have both set."""

_JAX_SHARE = 0.75
# A workstation's budget is fewer times a laptop's RAM than this. One in the wrong unit is more.
_MOST_TIMES_RAM = 32


class Budgets(NamedTuple):
    device_memory: int
    host_memory: int


def budgets(config: Config, devices: Sequence[jax.Device], neighbours: int = 1) -> Budgets:
    """Returns the budgets on this machine, leaving room for the arrays that its devices hold.

    Raises `BudgetError` if `device_memory` is more than an accelerator has free, or if a budget
    is far beyond the machine's RAM. Warns if the budgets exceed the RAM by less.

    Args:
        devices: The devices of this process.
        neighbours: How many processes share this host, this one included.
    """
    fullest = min(devices, key=_free_bytes)
    limit, used = _allocator_bytes(fullest)
    if not limit and config.device_memory is None:
        limit = device_limit(devices, neighbours)
    # A key or a batch more or less must not change the plan, and with it the results' bits.
    counted = used - used % power_of_two((limit - used) // 32)
    limits = Budgets(limit - counted, host_limit() // neighbours)
    found = budgets_within(config, fullest.platform, limits)
    users = {"host_memory": neighbours}
    if fullest.platform == "cpu":
        users["device_memory"] = neighbours * len(devices)
    _check_ram(config, fullest.platform, users)
    if limit and found.device_memory > limit - used:
        raise BudgetError(_explain(found.device_memory, fullest, limit, used))
    return found


def largest_budgets(devices: Sequence[jax.Device]) -> Budgets:
    """The budgets beyond which this machine has no memory free."""
    limit, used = _allocator_bytes(min(devices, key=_free_bytes))
    return Budgets(limit - used if limit else host_limit() // len(devices), host_limit())


def budgets_within(config: Config, platform: str, limits: Budgets) -> Budgets:
    """Fills in each budget that is not configured with a share of its limit.

    The rest is for the runtime, the data loader and the system. On a CPU both share one RAM.
    """
    device_share, host_share = (35, 35) if platform == "cpu" else (90, 70)

    def budget(name: str, share: int) -> int:
        size = getattr(config, name)
        return getattr(limits, name) * share // 100 if size is None else parse_size(size, name)

    return Budgets(budget("device_memory", device_share), budget("host_memory", host_share))


def host_budget(config: Config, platform: str) -> int:
    _check_ram(config, platform, {"host_memory": 1})
    return budgets_within(config, platform, Budgets(0, host_limit())).host_memory


def _check_ram(config: Config, platform: str, users: Mapping[str, int]) -> None:
    """Refuses a budget that cannot be meant, and warns of budgets that only a small model keeps.

    Args:
        users: For each budget that comes out of RAM, how many processes or devices have one.
    """
    ram = host_limit()
    given = {x: parse_size(size, x) for x in users if (size := getattr(config, x)) is not None}
    for name, size in given.items():
        if size > _MOST_TIMES_RAM * ram:
            default = getattr(budgets_within(Config(), platform, Budgets(ram, ram)), name)
            raise BudgetError(
                f"{name} is {format_size(size)}, but this machine or its container has "
                f"{format_size(ram)} of RAM. Lower {name} to "
                f"{format_size(default // users[name])}, or leave it unset."
            )
    if sum(size * users[name] for name, size in given.items()) > ram:
        # One text from one line, so that Python shows it once however many streams a call opens.
        warnings.warn(
            f"The budgets ({' and '.join(given)}) come to more than the {format_size(ram)} of RAM "
            "that this machine or its container has, so a model that fills them will run out of "
            "memory. Lower them, or leave them unset.",
            stacklevel=1,
        )


def device_limit(devices: Sequence[jax.Device], neighbours: int = 1) -> int:
    """The memory of the smallest device. CPU devices divide the host's among them."""
    if devices[0].platform == "cpu":
        return host_limit() // (neighbours * len(devices))
    if limit := min((x.memory_stats() or {}).get("bytes_limit", 0) for x in devices):
        return int(limit)
    raise Error(f"{devices[0]} does not report its memory. Set device_memory.")


def _allocator_bytes(device: jax.Device) -> tuple[int, int]:
    """The most that a device's allocator hands out, or 0 if unknown, and what is in use of it."""
    stats = device.memory_stats() or {}
    if device.platform == "cpu" or stats.get("bytes_limit", 0) <= 0:
        return 0, 0
    return stats["bytes_limit"], stats.get("bytes_in_use", 0)


def _free_bytes(device: jax.Device) -> int:
    limit, used = _allocator_bytes(device)
    return limit - used


def _explain(budget: int, device: jax.Device, limit: int, used: int) -> str:
    given, has = format_sizes(budget, limit)
    cause = f"XLA's allocator has {has} on {device}"
    ways = [f"Lower device_memory to {format_size((limit - used) * 9 // 10)}, or leave it unset."]
    if used:
        cause += f", and arrays already hold {format_size(used)} of that"
    if budget <= limit:
        ways.append(
            "Or free those arrays: close other engines, and pass params as NumPy arrays or as a "
            "function that makes them."
        )
    if device.platform == "gpu":
        name = next((x for x in FRACTION_VARIABLES if os.environ.get(x)), FRACTION_VARIABLES[0])
        share = float(os.environ.get(name) or _JAX_SHARE)
        if budget + used <= limit / share * ALLOCATOR_SHARE:
            ways.append(
                f"Or set {name}={ALLOCATOR_SHARE} before JAX starts, since the allocator has only "
                f"{share:.0%} of the card."
            )
        else:
            ways.append(f"The allocator has {share:.0%} of the card, which {name} sets.")
    return f"device_memory is {given}, but {cause}. {' '.join(ways)}"


def host_limit(root: Path = Path("/")) -> int:
    """The machine's RAM, or the tightest limit of this process's control groups."""
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([ram, *cgroups.memory_limits(root)])
