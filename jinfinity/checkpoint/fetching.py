"""Reads all of a checkpoint once, so that damage is found before any state is given up.

Only the next step's plan says which tier each array belongs in. If there is room to spare, the
arrays wait for that in a private copy, and the checkpoint is not needed again.
"""

import contextlib
import itertools
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import tensorstore as ts
from etils import epath

from jinfinity.checkpoint import folders
from jinfinity.checkpoint.arrays import (
    IN_FLIGHT_BYTES,
    ArraySpec,
    StoredArray,
    Writer,
    open_store,
    read_chunks,
)
from jinfinity.core.boxes import Box, view_of
from jinfinity.core.errors import BudgetError
from jinfinity.core.sizes import format_size, format_sizes
from jinfinity.distributed.process_group import ProcessGroup
from jinfinity.memory.swap import SwapDirectory, free_bytes

# Beside the copy there must be room for the state itself, with its gradients and narrow copies.
_COPIES = 4
# A chunk is in memory as it is stored, decoded, and as the result.
_COPIES_OF_A_CHUNK = 3


class Fetched:
    """Verifies the checksums of `arrays`, and offers them or their copies as `self.arrays`.

    Args:
        host_room: The bytes of the host's budget that are free.
    """

    def __init__(
        self,
        arrays: Sequence[StoredArray],
        host_room: int,
        nvme_dirs: Sequence[Path],
        process_group: ProcessGroup,
    ) -> None:
        self.arrays = list(arrays)
        cleanup = contextlib.ExitStack()
        self.close = weakref.finalize(self, cleanup.close)

        def fetch() -> None:
            room = host_room - _reading_bytes(self.arrays, host_room)
            need = _COPIES * sum(array.nbytes for array in self.arrays)
            # One of several processes cannot yet tell which shards will be its own.
            if process_group.is_alone and need <= room:
                self._copy(ts.KvStore.open("memory://").result())
            elif process_group.is_alone and nvme_dirs and need <= free_bytes(nvme_dirs[:1]):
                with folders.writing(nvme_dirs[0]):
                    swap = cleanup.enter_context(contextlib.closing(SwapDirectory(nvme_dirs[0])))
                    self._copy(open_store(epath.Path(swap.path.resolve()), is_durable=False))
            else:
                own = itertools.islice(self._cells(), process_group.rank, None, process_group.count)
                read_chunks(own, lambda *_: None)

        try:
            process_group.together("calls", fetch)
        except BaseException:
            self.close()
            raise

    def _cells(self) -> Iterator[tuple[StoredArray, Box]]:
        return ((array, cell) for array in self.arrays for cell in array.cells())

    def _copy(self, store: ts.KvStore) -> None:
        specs = {x: ArraySpec(x.shape, x.dtype, x.chunk) for x in self.arrays}
        names = {spec: str(number) for number, spec in enumerate(specs.values())}

        def keep(array: StoredArray, cell: Box, chunk: np.ndarray) -> None:
            writer.write(specs[array], cell, lambda x: np.array(view_of(chunk, x, cell)))

        with Writer(store, names, creates=True) as writer:
            read_chunks(self._cells(), keep)
        last: dict[object, np.ndarray] = {}
        copies = ((writer.arrays[specs[x]], f"The copy of {x.label}") for x in self.arrays)
        self.arrays = [StoredArray(copy, label, last) for copy, label in copies]


def _reading_bytes(arrays: Sequence[StoredArray], host_room: int) -> int:
    """The memory that reading an oversized chunk takes. Orbax makes a whole shard one chunk."""
    largest = max(arrays, key=lambda array: array.chunk_bytes, default=None)
    if largest is None or largest.chunk_bytes <= IN_FLIGHT_BYTES:
        return 0
    if (need := _COPIES_OF_A_CHUNK * largest.chunk_bytes) > host_room:
        needed, free = format_sizes(need, max(host_room, 0))
        raise BudgetError(
            f"{largest.label} is stored in chunks of {format_size(largest.chunk_bytes)}. Reading "
            f"one needs {needed}, but {free} of host_memory "
            f"is free. Raise host_memory by {format_size(need - host_room)}, or save the weights "
            "with Orbax's SaveArgs(chunk_byte_size=4 << 20)."
        )
    return need
