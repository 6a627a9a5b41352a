"""The errors that a user can cause."""

import contextlib
import difflib
import re
import sys
from collections.abc import Iterable, Iterator

from jinfinity.core.terminal import printable


class Error(Exception):
    """The base of every error a user can cause. The message gives the cause and the way out."""


class BudgetError(Error):
    """Something does not fit. The message gives the numbers and a setting that would fit.

    Example:
        try:
            plan(loss_fn, params, optimizer, Config(device_memory="1MiB"), batch)
        except BudgetError as error:
            print(error)
    """


def cause_of(error: Exception) -> str:
    """The message of a system or TensorStore error, without the latter's long appendices."""
    text = getattr(error, "strerror", None) or str(error)
    return re.split(r" \[(?:source locations|tensorstore_spec|os_error_code)", text)[0]


def describe(error: Exception) -> str:
    """The message for any exception. One that is not an `Error` is named by its type."""
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


@contextlib.contextmanager
def as_error(problem: str, advice: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turns an exception of these `kinds` into an `Error` that says "problem: cause. advice"."""
    try:
        yield
    except kinds as error:
        raise Error(f"{problem}: {cause_of(error)}. {advice}") from error


def did_you_mean(word: str, known: Iterable[str], otherwise: str = "", cutoff: float = 0.6) -> str:
    """The sentence that suggests the closest known name, or `otherwise` if none is close."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f"Did you mean {close[0]}?" if close else otherwise


def print_note(text: object) -> None:
    """Tells the user of a command something, without mixing it into the command's output."""
    # With standard error lost, there is nobody to tell, and no reason to stop.
    with contextlib.suppress(OSError):
        print(printable(f"jinfinity: {text}", sys.stderr), file=sys.stderr)
