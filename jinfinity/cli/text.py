"""Turns a text file into tokens, a bounded piece at a time."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from jinfinity.errors import Error

_PIECE_CHARACTERS = 1 << 15
# Subword tokens do not span the end of a word, so a cut there changes none of them.
_UP_TO_LAST_WORD_END = re.compile(r".*[^\W_](?=\s)", re.DOTALL)
# NUL, and the stand-ins that surrogateescape gives to bytes that are not UTF-8.
_NOT_TEXT = re.compile(r"[\x00\udc80-\udcff]")


def read_pieces(path: Path | None) -> Iterator[str]:
    """The text of `path`, or of Python's manual, with no BOM and every line ending in LF."""
    if path is None:
        from pydoc_data.topics import topics

        yield from _pieces(io.StringIO("\n".join(topics.values())), "Python's manual")
        return
    if path.suffix.lower() in (".jsonl", ".ndjson", ".parquet"):
        raise Error(f"{path} holds records, and only plain text is read. Save the text as .txt.")
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as stream:
            yield from _pieces(stream, str(path))
    except OSError as error:
        raise Error(
            f"Cannot read {path}: {error.strerror}. Set data to a UTF-8 text file."
        ) from error


def _pieces(stream: TextIO, name: str) -> Iterator[str]:
    held, line, blank, ended = "", 1, True, True
    while fresh := stream.read(_PIECE_CHARACTERS):
        if bad := _NOT_TEXT.search(fresh):
            line += fresh.count("\n", 0, bad.start())
            raise Error(
                f"{name} is not UTF-8 text: line {line} has the byte 0x{ord(bad[0]) & 0xFF:02X}. "
                "Save it as plain text in UTF-8, or convert it with iconv."
            )
        line += fresh.count("\n")
        blank, ended = blank and fresh.isspace(), fresh.endswith("\n")
        held += fresh
        if len(held) >= _PIECE_CHARACTERS:
            words = _UP_TO_LAST_WORD_END.match(held)
            cut = words.end() if words else len(held)
            yield held[:cut]
            held = held[cut:]
    if blank:
        raise Error(f"{name} has no text in it. Set data to a file with something to learn from.")
    yield held if ended else held + "\n"
