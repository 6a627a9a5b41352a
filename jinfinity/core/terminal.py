"""Keeps text that came from a model or a file from giving commands to a terminal."""

import re
from typing import TextIO

# The C0 and C1 control codes and DEL, except for tabs and line ends.
_CONTROL = re.compile(r"(?!\r\n)[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str, stream: TextIO | None) -> str:
    """Returns `text` with its control codes spelt as in JSON, if `stream` is a terminal."""
    if stream is None or not stream.isatty():
        return text
    return _CONTROL.sub(lambda code: f"\\u{ord(code[0]):04x}", text)
