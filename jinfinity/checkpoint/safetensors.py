"""Safetensors files, read and written a block at a time.

A file is the length of its header in 8 bytes, the header in JSON, and the tensors' bytes. The
`safetensors` package maps the file to read it and takes whole arrays to write it. Either would
count against the memory budget, so this module uses plain reads and writes.
"""

import abc
import copy
import json
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Self, cast

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jinfinity.core import boxes
from jinfinity.core.errors import Error, as_error
from jinfinity.core.sizes import MiB
from jinfinity.memory import direct_io
from jinfinity.memory.host import allocate
from jinfinity.memory.slots import PAGE, round_up

BLOCK_BYTES = 4 * MiB

_MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
_DTYPES: dict[str, np.dtype] = {
    "BOOL": np.dtype(bool),
    "BF16": np.dtype(jnp.bfloat16),
    **{f"F{bits}": np.dtype(f"<f{bits // 8}") for bits in (16, 32, 64)},
    **{f"I{bits}": np.dtype(f"<i{bits // 8}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": np.dtype(f"<u{bits // 8}") for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}
_staging = threading.local()


class _Descriptor:
    """An open file, which is closed once nothing refers to it."""

    def __init__(self, path: Path, *, is_direct: bool) -> None:
        self.number = direct_io.open_for_reading(path, is_direct=is_direct)
        weakref.finalize(self, os.close, self.number).atexit = False


@dataclass(frozen=True)
class TensorFile:
    """A file as it was when its header was read. Without a `descriptor`, it can be copied."""

    path: Path
    size: int
    modified_ns: int
    descriptor: "_Descriptor | None" = None

    def read(self, offset: int, nbytes: int, *, is_direct: bool) -> np.ndarray:
        """Reads a span of the file into a buffer that this thread's next read overwrites."""
        skip = offset % PAGE
        memory = _staged(skip + nbytes)
        self.read_pages(memory, offset - skip, skip + nbytes, is_direct=is_direct)
        return memory[skip : skip + nbytes]

    def read_into(self, offset: int, target: np.ndarray, *, is_direct: bool) -> None:
        """Fills the bytes `target`, by reading into its own whole pages and then shifting them.

        That takes half the time of a copy from another buffer, and none if both start on a page.
        """
        skip, start = offset % PAGE, -target.ctypes.data % PAGE
        pages = target[start:][: max(len(target) - start, 0) // PAGE * PAGE]
        needed = skip + len(target)
        overflow = _staged(needed - len(pages))
        self._read(pages, overflow, offset - skip, needed, is_direct=is_direct)
        landed = pages[skip:]
        if skip or start:
            target[: len(landed)] = landed
        target[len(landed) :] = overflow[max(skip - len(pages), 0) : needed - len(pages)]

    def read_pages(self, memory: np.ndarray, offset: int, nbytes: int, *, is_direct: bool) -> int:
        """Reads the pages that hold `nbytes` from a page's `offset` on, and returns their size."""
        pages = memory[: round_up(nbytes, PAGE)]
        self._read(pages, None, offset, nbytes, is_direct=is_direct)
        return len(pages)

    def _read(
        self,
        pages: np.ndarray,
        overflow: np.ndarray | None,
        offset: int,
        nbytes: int,
        *,
        is_direct: bool,
    ) -> None:
        with _reading(self.path):
            # One that is opened here is closed as this returns.
            descriptor = self.descriptor or _Descriptor(self.path, is_direct=is_direct)
            file = descriptor.number
            is_whole = direct_io.transfer(os.preadv, file, pages, offset, nbytes, overflow)
            status = os.fstat(file)
        if not is_whole or (status.st_size, status.st_mtime_ns) != (self.size, self.modified_ns):
            raise Error(f"{self.path} changed after it was opened. Load it again.")


def _staged(nbytes: int) -> np.ndarray:
    """Whole pages for this many bytes, in the buffer of this thread."""
    nbytes = round_up(nbytes, PAGE)
    if not hasattr(_staging, "memory") or len(_staging.memory) < nbytes:
        _staging.memory = allocate(max(nbytes, BLOCK_BYTES + 2 * PAGE))
    return cast(np.ndarray, _staging.memory[:nbytes])


class FileSpan(NamedTuple):
    """The bytes of a file from `start` up to `stop`."""

    file: TensorFile
    start: int
    stop: int


class OpenFiles:
    """Holds tensors' files open, so that they stay readable if they are deleted or replaced."""

    def __init__(self, *, is_direct: bool) -> None:
        self._is_direct = is_direct
        self._files: dict[TensorFile, TensorFile] = {}

    def holding(self, file: TensorFile) -> TensorFile:
        """The same file with a descriptor, which all of its tensors share."""
        if not file.descriptor and file not in self._files:
            with _reading(file.path):
                descriptor = _Descriptor(file.path, is_direct=self._is_direct)
            self._files[file] = replace(file, descriptor=descriptor)
        return self._files.get(file, file)

    def close(self) -> None:
        """Lets each file close as its last tensor is dropped."""
        self._files.clear()


class StoredTensor(boxes.BoxedArray):
    """A tensor that stays in its files until a part of it is asked for. So does a copy of it."""

    concurrency = boxes.Concurrency(scratch_bytes=BLOCK_BYTES)

    def __init__(self, shape: boxes.Shape, stored: np.dtype, dtype: DTypeLike) -> None:
        super().__init__(shape, dtype)
        self._stored = stored

    def __reduce_ex__(self, protocol: Any) -> Any:
        return object.__reduce_ex__(self, protocol)

    def astype(self, dtype: DTypeLike) -> Self:
        """The same tensor, converted as it is read."""
        converted = copy.copy(self)
        converted.dtype = np.dtype(dtype)
        return converted

    def as_stored(self) -> Self:
        return self.astype(self._stored)

    def read(self, box: boxes.Box) -> np.ndarray:
        self.read_into(box, result := np.empty(boxes.extents(box), self.dtype))
        return result

    def read_into(self, box: boxes.Box, target: np.ndarray, *, is_direct: bool = False) -> None:
        if self.can_skip_cast(self._stored, target):
            self._read_stored(box, target, is_direct=is_direct)
        else:
            super().read_into(box, target)

    @abc.abstractmethod
    def span_of(self, box: boxes.Box, dtype: np.dtype) -> FileSpan | None:
        """Where a box of whole rows lies, if its bytes are an aligned array of `dtype` there."""

    @abc.abstractmethod
    def held_by(self, files: OpenFiles) -> "StoredTensor":
        """The same tensor, read through descriptors that stay open."""

    @abc.abstractmethod
    def _read_stored(self, box: boxes.Box, target: np.ndarray, *, is_direct: bool) -> None:
        """Converts a box from the type in the files straight to that of the target."""


class _FileTensor(StoredTensor):
    """One run of bytes in one file."""

    def __init__(self, file: TensorFile, offset: int, shape: boxes.Shape, stored: np.dtype) -> None:
        super().__init__(shape, stored, stored)
        self._file, self._offset = file, offset

    def span_of(self, box: boxes.Box, dtype: np.dtype) -> FileSpan | None:
        start, stop = direct_io.span(box, direct_io.strides(self.shape, dtype), dtype)
        is_usable = dtype == self._stored and not self._offset % dtype.itemsize
        return (
            FileSpan(self._file, self._offset + start, self._offset + stop) if is_usable else None
        )

    def held_by(self, files: OpenFiles) -> StoredTensor:
        file = files.holding(self._file)
        return _FileTensor(file, self._offset, self.shape, self._stored).astype(self.dtype)

    def _read_stored(self, box: boxes.Box, target: np.ndarray, *, is_direct: bool) -> None:
        def read_bytes(offset: int, nbytes: int) -> np.ndarray:
            return self._file.read(self._offset + offset, nbytes, is_direct=is_direct)

        stored = self._stored
        start, stop = direct_io.span(box, direct_io.strides(self.shape, stored), stored)
        if target.dtype == stored and target.flags.c_contiguous and stop - start == target.nbytes:
            into = target.reshape(-1).view(np.uint8)
            self._file.read_into(self._offset + start, into, is_direct=is_direct)
        else:
            direct_io.read_box(read_bytes, (self.shape, stored), box, target, BLOCK_BYTES)


class StackedTensor(StoredTensor):
    """Equal matrices as one array, in which each slice of the first axis is a few of them.

    A read touches only the matrices that it needs, such as those of one expert.

    Attributes:
        parts: For each slice, its matrices from the top down, in the types of their files.
    """

    def __init__(self, parts: Sequence[Sequence[StoredTensor]]) -> None:
        self.parts = [[matrix.as_stored() for matrix in each] for each in parts]
        rows, columns = parts[0][0].shape
        stored = jnp.result_type(*{matrix.dtype for each in self.parts for matrix in each})
        super().__init__((len(parts), len(parts[0]) * rows, columns), stored, stored)

    def span_of(self, box: boxes.Box, dtype: np.dtype) -> FileSpan | None:
        (matrix, own, _), *others = self._matrices_in(box)
        return None if others else matrix.span_of(own, dtype)

    def held_by(self, files: OpenFiles) -> StoredTensor:
        parts = [[matrix.held_by(files) for matrix in each] for each in self.parts]
        return StackedTensor(parts).astype(self.dtype)

    def _read_stored(self, box: boxes.Box, target: np.ndarray, *, is_direct: bool) -> None:
        for matrix, own, part in self._matrices_in(box):
            matrix.read_into(own, boxes.view_of(target, part, box)[0], is_direct=is_direct)

    def _matrices_in(self, box: boxes.Box) -> Iterator[tuple[StoredTensor, boxes.Box, boxes.Box]]:
        """The matrices that a box touches, and its part of each in their axes and the stack's."""
        rows, columns = self.parts[0][0].shape
        for cell, part in boxes.cells_around(self.shape, (1, rows, columns), box):
            yield self.parts[cell[0][0]][cell[1][0] // rows], boxes.within(part, cell)[1:], part


def read_file(path: Path) -> dict[str, StoredTensor]:
    """The tensors of one file. Only the header is read, and checked against the file's size."""
    with _reading(path), path.open("rb") as stream:
        status = os.fstat(stream.fileno())
        length = int.from_bytes(stream.read(8), "little")
        if length > min(status.st_size - 8, _MAX_HEADER_BYTES):
            raise _damaged(path, "it has no whole header (is it a Git LFS pointer?)")
        header = stream.read(length)

    file = TensorFile(path.absolute(), status.st_size, status.st_mtime_ns)
    tensors: dict[str, StoredTensor] = {}
    end = 0
    for start, stop, shape, code, name in _entries(header, path):
        if code not in _DTYPES:
            raise Error(
                f"{name} in {path} has type {code}, which is not supported. "
                "Use a checkpoint in BF16, F16 or F32."
            )
        dtype = _DTYPES[code]
        if (start, stop) != (end, end + math.prod(shape) * dtype.itemsize):
            raise _damaged(path, f"the offsets of {name} do not match its shape and position")
        tensors[name] = _FileTensor(file, 8 + length + start, shape, dtype)
        end = stop
    if (expected := 8 + length + end) != status.st_size:
        raise _damaged(path, f"it has {status.st_size} bytes, and its header describes {expected}")
    return tensors


def read_shards(index: Path, locate: Callable[[str], Path]) -> dict[str, StoredTensor]:
    """The tensors of the files that `index` lists. `locate` gives the path of a file's name."""
    try:
        with _reading(index):
            weight_map = dict(json.loads(index.read_bytes())["weight_map"])
        shards = sorted(set(weight_map.values()))
        outside = [shard for shard in shards if Path(shard).name != shard]
    except (ValueError, KeyError, TypeError) as error:
        raise _damaged(index, "it is not JSON with a weight_map of file names") from error
    if outside:
        raise _damaged(index, f"it names {outside[0]}, which is outside its folder")

    tensors: dict[str, StoredTensor] = {}
    for shard in shards:
        found = read_file(locate(shard))
        listed = {name for name, file in weight_map.items() if file == shard}
        if disputed := listed ^ found.keys():
            raise _damaged(index, f"it and {shard} disagree on where {min(disputed)} is")
        tensors |= found
    return tensors


def write_file(path: Path, tensors: Mapping[str, boxes.LazyArray]) -> None:
    """Writes a new file, holding one block at a time."""
    header = _header(_ordered(tensors))
    with path.open("xb") as stream:
        stream.write(len(header).to_bytes(8, "little") + header)
        for block in read_blocks(tensors):
            stream.write(block.reshape(-1).view(np.uint8).data)


def read_blocks(tensors: Mapping[str, boxes.LazyArray]) -> Iterator[np.ndarray]:
    """Yields the tensors' contents block by block, in the order that a file would have them."""
    for _, tensor in _ordered(tensors):
        dtype = np.dtype(tensor.dtype)
        for block in boxes.blocks(boxes.whole(tensor.shape), BLOCK_BYTES // dtype.itemsize):
            yield np.ascontiguousarray(tensor[boxes.slices(block)], dtype)


def _entries(header: bytes, path: Path) -> list[tuple[int, int, boxes.Shape, str, str]]:
    """Each tensor's start, stop, shape, type and name, in the order of the file."""
    entries = []
    try:
        for name, entry in json.loads(header).items():
            if name != "__metadata__":
                (start, stop), shape = entry["data_offsets"], tuple(entry["shape"])
                if any(type(count) is not int or count < 0 for count in (start, stop, *shape)):
                    raise _damaged(path, f"the shape or offsets of {name} are not counts")
                entries.append((start, stop, shape, str(entry["dtype"]), name))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise _damaged(path, "its header is not a safetensors header") from error
    return sorted(entries)


def _header(tensors: list[tuple[str, boxes.LazyArray]]) -> bytes:
    # transformers refuses a file that does not name a framework it knows.
    entries: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in tensors:
        if (dtype := np.dtype(tensor.dtype)) not in _CODES:
            raise Error(f"{name} has type {dtype}, which cannot be written. Cast it to float32.")
        start, end = end, end + math.prod(tensor.shape) * dtype.itemsize
        place = {"shape": tensor.shape, "data_offsets": (start, end)}
        entries[name] = {"dtype": _CODES[dtype], **place}
    header = json.dumps(entries, separators=(",", ":")).encode()
    return header + b" " * (-len(header) % 8)


def _ordered(tensors: Mapping[str, boxes.LazyArray]) -> list[tuple[str, boxes.LazyArray]]:
    """Widest types first, so that every tensor is aligned for readers that map the file."""
    return sorted(tensors.items(), key=lambda item: -np.dtype(item[1].dtype).itemsize)


def _damaged(path: Path, reason: str) -> Error:
    return Error(f"{path} is damaged or incomplete: {reason}. Download or copy it again.")


def _reading(path: Path) -> AbstractContextManager[None]:
    advice = "Keep the checkpoint in place and readable while it is in use."
    return as_error(f"Cannot read {path}", advice, OSError)
