"""Private, locked directories for files that must not outlive their process."""

import contextlib
import fcntl
import os
import re
import secrets
import shutil
import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from jinfinity.core.errors import BudgetError, Error, as_error
from jinfinity.core.sizes import format_size, format_sizes

_SWAP = "jinfinity-swap-"
_LOCK = "jinfinity.lock"


def check_nvme_dirs(nvme_dirs: Iterable[str | os.PathLike[str]]) -> tuple[Path, ...]:
    """Creates each directory if its parent exists, and raises unless it can be written."""
    return tuple(map(_check, nvme_dirs))


def _check(nvme_dir: str | os.PathLike[str]) -> Path:
    path = Path(nvme_dir).expanduser().absolute()
    try:
        path.mkdir(exist_ok=True)
        tempfile.TemporaryFile(dir=path).close()
    except OSError as error:
        cause = {
            FileNotFoundError: "its parent does not exist or holds no files",
            FileExistsError: "it is not a directory",
        }.get(type(error), error.strerror)
        raise Error(
            f"nvme_dir {path} cannot be created or written: {cause}. "
            "Set nvme_dir to a writable directory on a local disk."
        ) from error
    return path


def free_bytes(nvme_dirs: Sequence[Path]) -> int:
    """The room for files that are striped evenly, once those of dead processes are removed."""
    return len(nvme_dirs) * min(_shares(nvme_dirs), default=(0, None))[0]


def check_free(nvme_dirs: Sequence[Path], need: int, reusable: int = 0) -> None:
    """Raises unless the disks have room for `need` bytes in place of `reusable` ones."""
    share, fullest = min(_shares(nvme_dirs))
    need = -(-need // len(nvme_dirs))
    room = share + reusable // len(nvme_dirs)
    if need > room:
        each = " in each directory" * (len(nvme_dirs) > 1)
        needed, free = format_sizes(need, room)
        # Directories on one disk share what is freed there.
        sharing = sum(path.stat().st_dev == fullest.stat().st_dev for path in nvme_dirs)
        raise BudgetError(
            f"The swap files need {needed}{each}, but the disk of nvme_dir {fullest} has {free} "
            f"free{' for each' * (sharing > 1)}. Free {format_size(sharing * (need - room))} "
            "there, set nvme_dir to a larger disk, or raise host_memory and set no tier to 'nvme'."
        )


def _shares(nvme_dirs: Sequence[Path]) -> list[tuple[int, Path]]:
    """Each directory's part of its disk's free bytes."""
    found = []
    for path in nvme_dirs:
        reclaim(path, _SWAP)
        with as_error(f"nvme_dir {path} cannot be reached", "Create or mount it again.", OSError):
            found.append((shutil.disk_usage(path).free, path.stat().st_dev, path))
    counts = Counter(disk for _, disk, _ in found)
    return [(free // counts[disk], path) for free, disk, path in found]


class SwapDirectory:
    """A private scratch directory. Its lock ends with its process, and then it can be reclaimed."""

    def __init__(self, parent: Path, prefix: str = _SWAP) -> None:
        reclaim(parent, prefix)
        self._owner = os.getpid()
        # Until it is locked, a new directory looks like a dead one, and another may reclaim it.
        while True:
            self.path = parent.absolute() / f"{prefix}{secrets.token_hex(8)}"
            self.path.mkdir(0o700)
            with contextlib.suppress(FileNotFoundError):
                self._lock = (self.path / _LOCK).open("wb")
                # Where the file system has no locks, `reclaim` cannot take this one either.
                with contextlib.suppress(OSError):
                    fcntl.flock(self._lock, fcntl.LOCK_EX)
                if (self.path / _LOCK).exists():
                    return
                self._lock.close()

    def close(self) -> None:
        # A forked child, such as a data loader's worker, inherits this object but not the files.
        if os.getpid() == self._owner:
            with contextlib.suppress(OSError):
                _empty(self.path)
        self._lock.close()
        # NFS keeps a deleted file in its directory for as long as it is open.
        with contextlib.suppress(OSError):
            self.path.rmdir()


def reclaim(parent: Path, prefix: str) -> None:
    """Removes the scratch directories in `parent` that no living process has locked."""
    for path in (x for x in parent.glob(f"{prefix}*") if not x.is_symlink()):
        with contextlib.suppress(OSError):
            try:
                with (path / _LOCK).open("r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _empty(path)
            except FileNotFoundError:
                # Ours is empty before it gets its lock and after that has gone. Its name tells it.
                if not re.fullmatch("[0-9a-f]{16}", path.name.removeprefix(prefix)):
                    continue
            path.rmdir()


def _empty(path: Path) -> None:
    """Empties a directory. Its lock file goes last, so one that is half emptied is reclaimed."""
    for child in sorted(path.iterdir(), key=lambda child: child.name == _LOCK):
        if child.is_dir() and not child.is_symlink():
            shutil.rmtree(child)
        else:
            child.unlink()
