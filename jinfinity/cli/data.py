"""Shuffled batches of tokens. The tokens wait in a file, so memory does not grow with the text."""

import importlib
import os
import sys
import zlib
from collections.abc import Iterable
from types import ModuleType
from typing import IO, Any

import numpy as np

from jinfinity.errors import Error

_TOKEN = np.dtype(np.int32)


def _import_grain() -> ModuleType:
    """Grain loads Orbax if it can, for a handler that is unused here but counts against RSS."""
    if "orbax.checkpoint" in sys.modules:
        return importlib.import_module("grain")
    sys.modules["orbax.checkpoint"] = None  # type: ignore[assignment]
    try:
        return importlib.import_module("grain")
    finally:
        del sys.modules["orbax.checkpoint"]


grain = _import_grain()


class Sequences:
    """A grain source: the tokens of `file`, cut into rows of `seq_len + 1` that overlap by one.

    The last row continues at the start of the text. So no token is dropped, and a text shorter
    than one row repeats to fill it.
    """

    def __init__(self, file: IO[bytes], seq_len: int) -> None:
        self._file, self._seq_len = file, seq_len
        self.token_count = os.fstat(file.fileno()).st_size // _TOKEN.itemsize

    def __len__(self) -> int:
        return len(range(0, self.token_count, self._seq_len))

    def __getitem__(self, index: int) -> np.ndarray:
        row, offset = b"", index * self._seq_len * _TOKEN.itemsize
        while missing := (self._seq_len + 1) * _TOKEN.itemsize - len(row):
            part = os.pread(self._file.fileno(), missing, offset)
            row += part
            offset = (offset + len(part)) % (self.token_count * _TOKEN.itemsize)
        return np.frombuffer(row, _TOKEN)


def store_tokens(pieces: Iterable[list[int]], vocab_size: int, file: IO[bytes]) -> int:
    """Writes tokens for `Sequences` to read, and gives their checksum."""
    count = checksum = 0
    for piece in pieces:
        if (highest := max(piece, default=0)) >= vocab_size:
            raise Error(
                f"The tokenizer gave token {highest}, but the model has vocab_size={vocab_size}. "
                "Use the tokenizer that was saved with the model."
            )
        file.write(stored := np.array(piece, _TOKEN).tobytes())
        count, checksum = count + len(piece), zlib.crc32(stored, checksum)
    file.flush()
    if count < 2:
        raise Error("The text gives fewer than 2 tokens. Set data to a longer text.")
    return checksum


def batches(sequences: Sequences, batch_size: int, seed: int) -> Any:
    """An endless `grain.MapDataset`, shuffled anew in each epoch. Item `i` is step `i`'s batch.

    Indexing it needs no thread or worker process, and makes the step the whole data position.
    """
    return grain.MapDataset.source(sequences).shuffle(seed).repeat().batch(batch_size)
