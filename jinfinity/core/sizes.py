"""Byte counts, as users write and read them."""

import itertools
import math
import numbers
import re
from collections.abc import Callable, Hashable, Iterable
from typing import TypeVar

from jinfinity.core.errors import Error

KiB, MiB, GiB, TiB = (1 << shift for shift in (10, 20, 30, 40))

_T = TypeVar("_T")
_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "gb": 10**9, "tb": 10**12}
_UNITS |= {"kib": KiB, "mib": MiB, "gib": GiB, "tib": TiB}
_SIZE = re.compile(r"\s*(\d+\.?\d*(?:e\d{1,2})?|\.\d+)\s*([a-z]*)\s*")


def parse_size(size: object, name: str) -> int:
    """The bytes in `size`, a number or a string such as "1.5GiB". `name` is for the error."""
    count = math.nan
    if isinstance(size, str):
        if (match := _SIZE.fullmatch(size.lower())) and match[2] in _UNITS:
            count = float(match[1]) * _UNITS[match[2]]
    elif isinstance(size, numbers.Real) and not isinstance(size, bool):
        count = float(size)
    if not 1 <= count < math.inf:
        raise Error(
            f"{name}={size!r} is not a size. Give a positive number of bytes, or a number with a "
            "unit (KiB, MiB, GiB, TiB, KB, MB, GB, TB), such as '1.5GiB' or '40 GB'."
        )
    return int(count)


def format_size(count: int, decimals: int = 1) -> str:
    """A size as text. It is rounded up, so that a budget copied from a message is enough.

    Sizes that a message compares go through `format_sizes`.
    """
    for name, unit in (("TiB", TiB), ("GiB", GiB), ("MiB", MiB), ("KiB", KiB)):
        if count >= unit:
            whole, part = divmod(-(-count * 10**decimals // unit), 10**decimals)
            return f"{whole}.{part:0{decimals}} {name}"
    return f"{count} B"


def format_sizes(*counts: int) -> list[str]:
    """Sizes as text, with as many decimals as it takes for each to read less than a larger one."""
    pairs = [(a, b) for a, b in itertools.pairwise(sorted({*counts})) if a > 0]
    # The last resolves one byte of a TiB.
    fine = (n for n in range(1, 13) if all(rounded_up(a, n) < b for a, b in pairs))
    decimals = next(fine, 13)
    return [format_size(count, decimals) for count in counts]


def rounded_up(count: int, decimals: int = 1) -> int:
    """The size that a user gets by copying `format_size(count)` into a setting."""
    return parse_size(format_size(count, decimals), "size")


def power_of_two(count: int) -> int:
    """Rounds down to a power of two, so that similar budgets give the same plan and bits."""
    return 1 << max(count.bit_length() - 1, 0)


def pack_up_to(
    limit: float, items: Iterable[_T], size: Callable[[_T], int], kind: Callable[[_T], Hashable]
) -> list[list[_T]]:
    """Packs items of the same kind, in order, into lists of up to `limit` bytes or of one item."""
    packs: list[list[_T]] = []
    filling: dict[Hashable, tuple[list[_T], int]] = {}
    for item in items:
        key, nbytes = kind(item), size(item)
        pack, filled = filling.get(key, ([], 0))
        if not pack or filled + nbytes > limit:
            pack, filled = [], 0
            packs.append(pack)
        pack.append(item)
        filling[key] = pack, filled + nbytes
    return packs
