"""Collects the reasons for a run to end, so that it can save its work before it reports them."""

import contextlib
import errno
import json
import signal
import sys
from collections.abc import Callable, Iterator
from typing import Any, TextIO, cast

from jinfinity.core.errors import cause_of, describe
from jinfinity.distributed.process_group import ProcessGroup
from jinfinity.training import cluster
from jinfinity.training.health import DivergedError
from jinfinity.training.signals import Signals

# A closed pipe and a lost terminal end a run as the signals that announce them do.
_SIGNALS = {errno.EPIPE: signal.SIGPIPE, errno.EIO: signal.SIGHUP}


class Ending:
    """Why a run should end: a signal, lost output, failures or divergence.

    Attributes:
        failures: The message of each failure, in order.
        divergence: The first sign that the weights are ruined, if there was one.
    """

    def __init__(self) -> None:
        self.signals = Signals()
        self.failures: list[str] = []
        self.divergence: str | None = None
        self._other_signal = 0

    @property
    def signal(self) -> int:
        return self.signals.first or self._other_signal

    @property
    def has_failed(self) -> bool:
        return bool(self.failures or self.divergence)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Catches signals, and notes a failure to print in place of raising it."""
        output = _Output(sys.stdout, self._note_lost_output)
        with self.signals.catching(), contextlib.redirect_stdout(cast(TextIO, output)):
            yield
            output.flush()

    @contextlib.contextmanager
    def noting(self, kind: type[Exception] = Exception) -> Iterator[None]:
        """Ends the block at an exception of this kind, or at divergence, and notes it."""
        try:
            yield
        except DivergedError as error:
            self.divergence = self.divergence or str(error)
        except kind as error:
            self._note(describe(error))

    def agree(self, group: ProcessGroup) -> None:
        """Learns the reasons of the other processes, which must all call this together."""
        own = json.dumps([self.signal, self.divergence, self.failures])
        for number, divergence, failures in map(json.loads, group.share(cluster.TOPIC, own)):
            self._other_signal = self._other_signal or number
            self.divergence = self.divergence or divergence
            for failure in failures:
                self._note(failure)

    def _note(self, failure: str) -> None:
        if failure not in self.failures:
            self.failures.append(failure)

    def _note_lost_output(self, error: OSError) -> None:
        if error.errno in _SIGNALS:
            self._other_signal = self._other_signal or _SIGNALS[error.errno]
        else:
            self._note(f"Cannot write standard output: {cause_of(error)}. Send it elsewhere.")


class _Output:
    """A text stream that passes its errors to `on_error`."""

    def __init__(self, stream: TextIO, on_error: Callable[[OSError], None]) -> None:
        self._stream = stream
        self._on_error = on_error

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, action: Callable[[], object]) -> None:
        try:
            action()
        except OSError as error:
            self._on_error(error)
