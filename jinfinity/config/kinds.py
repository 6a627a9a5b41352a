"""The kinds of value that a command's key can have, and how each is read from text."""

import math
import re
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

from jinfinity.core.errors import Error
from jinfinity.core.sizes import parse_size


class Kind(NamedTuple):
    """The type of a key's value, and how to read one from text.

    Attributes:
        convert: Turns the text into a value, and raises if it cannot.
        expected: Describes a valid value, to complete the sentence "Give ...".
        allows: Whether a converted value is in range.
    """

    convert: Callable[[str], Any]
    expected: str
    allows: Callable[[Any], bool] = lambda value: True

    def read(self, key: str, text: str) -> Any:
        """Returns the value of `key=text`, or raises an `Error` that says what is valid."""
        refusal = Error(f"{key}={text!r} is not valid. Give {self.expected}.")
        try:
            value = self.convert(text)
        except (ValueError, KeyError, RuntimeError, Error) as error:
            raise refusal from error
        if not self.allows(value):
            raise refusal
        return value


def choice(*names: str) -> Kind:
    return Kind(str, f"one of {', '.join(names)}", names.__contains__)


def _whole_number(text: str) -> int:
    """Reads 10000, 1e4 or 10000.0. It refuses 10.000, which is ten or ten thousand by country."""
    if float(text).is_integer() and not re.fullmatch(r"[1-9]\d{0,2}\.000", text):
        return int(Decimal(text))
    raise ValueError(text)


def _local_path(text: str) -> Path:
    if "://" in text:
        raise ValueError(text)
    return Path(text).expanduser()


def _local_paths(text: str) -> Path | tuple[Path, ...]:
    if "," not in text or _local_path(text).exists():
        return _local_path(text)
    return tuple(_local_path(part.strip()) for part in text.strip("[]").split(",") if part.strip())


TEXT = Kind(str, "a name")
PROMPT = Kind(str, "text")
SHARE = Kind(float, "a number above 0, and at most 1", lambda value: 0 < value <= 1)
DECAY = Kind(float, "a number from 0 up, and below 1", lambda value: 0 <= value < 1)
PATH = Kind(_local_path, "a path on a local disk")
PATHS = Kind(_local_paths, "a path on a local disk, or several joined by commas")
FLAG = Kind(lambda text: {"true": True, "false": False}[text.lower()], "true or false")
INTEGER = Kind(_whole_number, "an integer")
COUNT = Kind(_whole_number, "an integer from 1 up", lambda value: value >= 1)
NATURAL = Kind(_whole_number, "an integer from 0 to 2147483647", lambda value: 0 <= value < 2**31)
AMOUNT = Kind(float, "a number from 0 up, such as 3e-4", lambda value: 0 <= value < math.inf)
SIZE = Kind(lambda text: parse_size(text, "it"), "a size such as 400MiB or 5GB")
