"""Measures a call of `generate`: its speed, its reads, its hits and the tokens of a pass."""

import contextlib
import operator
import time
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import NamedTuple

from jinfinity.core.sizes import format_size
from jinfinity.inference.sampling import NewToken


class Usage(NamedTuple):
    """The bytes read from disk so far, and how many `hits` a cache's `lookups` have had."""

    read_bytes: int = 0
    hits: int = 0
    lookups: int = 0

    def with_reads(self, nbytes: int) -> "Usage":
        return self._replace(read_bytes=self.read_bytes + nbytes)


@dataclass
class Report:
    """The figures of one call. All but the first two leave out the prompts' pass.

    Attributes:
        rows: The prompts, each of which got its first token from that pass.
        first_seconds: The time until then.
        hit_rate: The share of the experts or sparse neurons that were in memory when they were
            wanted. For any other model it is that of the weights' bytes.
        row_passes: The passes, each counted once for every row that had not ended.
    """

    rows: int = 0
    first_seconds: float = 0
    tokens: int = 0
    seconds: float = 0
    read_bytes: int = 0
    hit_rate: float = 0
    row_passes: int = 0

    def __str__(self) -> str:
        first = f"The first token took {self.first_seconds:.1f} s."
        if not self.tokens:
            return first
        return (
            f"{first} {self.tokens} more: {self.tokens / self.seconds:.3g} tokens a second, "
            f"{format_size(self.read_bytes // self.tokens)} read a token, "
            f"cache hit rate {self.hit_rate:.0%}, "
            f"{self.tokens / self.row_passes:.2f} tokens accepted a pass."
        )


_reports: ContextVar[list[Report] | None] = ContextVar("reports", default=None)


@contextlib.contextmanager
def collecting() -> Iterator[list[Report]]:
    """Gives a list, to which each call of `generate` in the block adds its report."""
    reports: list[Report] = []
    previous = _reports.set(reports)
    try:
        yield reports
    finally:
        _reports.reset(previous)


class Meter:
    """Makes a call's report from its passes, if reports are being collected."""

    def __init__(self) -> None:
        self._reports = _reports.get()
        self._report = Report()
        self._began = time.perf_counter()
        self._at_first = Usage()

    def count(self, new_tokens: Sequence[NewToken], usage: Usage) -> None:
        """Takes the tokens of a pass that has just ended, and the totals so far."""
        if self._reports is None:
            return
        report, elapsed = self._report, time.perf_counter() - self._began
        if report.rows:
            report.tokens += len(new_tokens)
            report.row_passes += len({x.row for x in new_tokens})
            report.seconds = elapsed - report.first_seconds
            since = Usage(*map(operator.sub, usage, self._at_first))
            report.read_bytes = since.read_bytes
            report.hit_rate = since.hits / max(since.lookups, 1)
        else:
            report.rows = len(new_tokens)
            report.first_seconds = elapsed
            self._at_first = usage

    def finish(self) -> None:
        if self._reports is not None:
            self._reports.append(self._report)
