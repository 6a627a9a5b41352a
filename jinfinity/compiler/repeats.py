"""Finds the stretches of a sequence that repeat with some period, as a model's layers do."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

T = TypeVar("T")


class Repeat(NamedTuple):
    """The items from `start` to `stop`, where each equals the one that lies `period` before it.

    In `xabcabcaby` that is `Repeat(1, 9, 3)`. The last period need not be whole.
    """

    start: int
    stop: int
    period: int


def best_repeat(
    kinds: np.ndarray, sizes: np.ndarray, least: int, use: Callable[[Repeat], T | None]
) -> T | None:
    """What `use` makes of the repeat with the largest copies, among those that it does not refuse.

    Args:
        kinds: A number for each item, which equal items share.
        sizes: The size of each item.
        least: The size that the copies must exceed. They are all of a repeat but its first period.
    """
    totals = np.cumsum([0, *sizes])
    best = None
    for period in range(1, len(kinds) // 2 + 1):
        if totals[-1] - totals[period] <= least:
            break
        is_copy = kinds[period:] == kinds[:-period]
        changes = period + np.flatnonzero(np.diff(is_copy, prepend=False, append=False))
        starts, stops = changes[::2], changes[1::2]
        copied = np.where(stops - starts >= period, totals[stops] - totals[starts], 0)
        if copied.max(initial=0) > least:
            i = np.argmax(copied)
            if (used := use(Repeat(int(starts[i]) - period, int(stops[i]), period))) is not None:
                best, least = used, copied[i]
    return best
