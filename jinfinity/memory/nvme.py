"""The NVMe tier: each slot is an uncompressed zarr v3 array of bytes.

TensorStore creates the arrays and can do all reads and writes. The direct path reads and overwrites
the same chunk files with O_DIRECT, which skips the page cache and every copy.
"""

import contextlib
import errno
import itertools
import os
import shutil
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import numpy as np
import tensorstore as ts

from jinfinity.errors import Error, cause_of
from jinfinity.memory.host import allocate
from jinfinity.memory.slots import PAGE, Slot
from jinfinity.memory.swap import SwapDirectory

_THREADS = 4


class Nvme:
    """Slots on disk. Buffers must be page-aligned, and offsets and lengths whole pages."""

    def __init__(self, nvme_dir: Path, io: str) -> None:
        self._nvme_dir = nvme_dir
        with self._explained("create a directory"):
            self._directory = SwapDirectory(nvme_dir)
        self._arrays: dict[Slot, ts.TensorStore] = {}
        # Swap files are scratch, so nothing waits for them to be durable.
        self._context = ts.Context({"file_io_sync": False})
        self._threads = ThreadPoolExecutor(_THREADS, "jinfinity-file")
        self.is_direct = io != "tensorstore" and _allows_direct(self._directory.path)
        if io == "direct" and not self.is_direct:
            self.close()
            raise Error(
                f"nvme_io='direct', but the file system of {nvme_dir} refuses O_DIRECT. "
                "Set nvme_io='auto', or move nvme_dir to a local disk."
            )

    def create(self, slot: Slot, beside: "Nvme | None" = None) -> None:
        spec = {
            "driver": "zarr3",
            "kvstore": {"driver": "file", "path": f"{self._path(slot)}/"},
            "metadata": {
                "shape": [slot.nbytes],
                "data_type": "uint8",
                "chunk_grid": {
                    "name": "regular",
                    "configuration": {"chunk_shape": [slot.nbytes // slot.files]},
                },
                "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
                "codecs": [{"name": "bytes"}],
            },
            # A chunk of zeros gets its file, and a missing file is an error, not zeros.
            "store_data_equal_to_fill_value": True,
            "fill_missing_data_reads": False,
        }
        with self._explained(f"create {slot}"):
            self._arrays[slot] = ts.open(spec, create=True, context=self._context).result()

    def remove(self, slot: Slot) -> None:
        del self._arrays[slot]
        with self._explained(f"remove {slot}"):
            shutil.rmtree(self._path(slot))

    def give(self, slot: Slot, other: "Nvme") -> None:
        """Moves a slot's files to one that has created it. Here it must next be written."""
        with self._explained(f"set {slot} aside"):
            for name in (f"c.{index}" for index in range(slot.files)):
                (self._path(slot) / name).rename(other._path(slot) / name)

    def read(self, slot: Slot, memory: np.ndarray) -> None:
        with self._explained(f"read {slot}"):
            self._each_file(self._read_file, slot, memory)

    def read_part(self, slot: Slot, memory: np.ndarray, start: int) -> None:
        """Fills `memory` from `start` on. It needs no thread, so it works while Python exits."""
        with self._explained(f"read {slot}"):
            for first, last in _by_file(slot, start, start + len(memory)):
                self._read_file(slot, memory[first - start : last - start], first)

    def write(self, slot: Slot, memory: np.ndarray) -> None:
        with self._explained(f"write {slot}"):
            self._each_file(self._write_file, slot, memory)

    def close(self) -> None:
        self._threads.shutdown()
        self._arrays.clear()
        self._directory.close()

    def _path(self, slot: Slot) -> Path:
        return self._directory.path / slot.name

    def _each_file(
        self, move: Callable[[Slot, np.ndarray, int], None], slot: Slot, memory: np.ndarray
    ) -> None:
        moves = [
            self._threads.submit(move, slot, memory[first:last], first)
            for first, last in _by_file(slot, 0, slot.nbytes)
        ]
        # Even after a failure, the buffer is in use until the last thread has let go.
        wait(moves)
        for done in moves:
            done.result()

    def _read_file(self, slot: Slot, memory: np.ndarray, start: int) -> None:
        if self.is_direct:
            self._direct(os.preadv, os.O_RDONLY, slot, memory, start)
        else:
            memory[:] = self._arrays[slot][start : start + len(memory)].read().result()

    def _write_file(self, slot: Slot, memory: np.ndarray, start: int) -> None:
        if self.is_direct:
            self._direct(os.pwritev, os.O_WRONLY | os.O_CREAT, slot, memory, start)
        else:
            region = self._arrays[slot][start : start + len(memory)]
            region.write(memory, can_reference_source_data_indefinitely=True).result()

    def _direct(
        self, move: Callable[..., int], flags: int, slot: Slot, memory: np.ndarray, start: int
    ) -> None:
        index, offset = divmod(start, slot.nbytes // slot.files)
        file = os.open(self._path(slot) / f"c.{index}", flags | os.O_DIRECT, 0o600)
        try:
            done = 0
            while done < len(memory):
                count = move(file, [memory[done:].data], offset + done)
                if count == 0 or count % PAGE:
                    raise OSError(errno.EIO, f"its file c.{index} is cut short")
                done += count
        finally:
            os.close(file)

    @contextlib.contextmanager
    def _explained(self, attempt: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:  # TensorStore raises ValueError.
            cause = cause_of(error)
            raise Error(
                f"Could not {attempt} in nvme_dir {self._nvme_dir}: {cause}. Check that the disk "
                "is healthy and has room, and that nothing else touches the swap files."
            ) from error


def _by_file(slot: Slot, start: int, stop: int) -> Iterator[tuple[int, int]]:
    size = slot.nbytes // slot.files
    return itertools.pairwise([start, *range(start // size * size + size, stop, size), stop])


def _allows_direct(directory: Path) -> bool:
    probe = directory / "probe"
    try:
        file = os.open(probe, os.O_WRONLY | os.O_CREAT | os.O_DIRECT, 0o600)
        try:
            os.pwritev(file, [allocate(PAGE).data], 0)
        finally:
            os.close(file)
    except AttributeError:  # The system has no O_DIRECT.
        return False
    except OSError as error:
        return error.errno not in (errno.EINVAL, errno.EOPNOTSUPP)
    finally:
        probe.unlink(missing_ok=True)
    return True
