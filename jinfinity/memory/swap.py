"""Private, locked directories for files that must not outlive their process."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

from jinfinity.errors import BudgetError, Error
from jinfinity.sizes import format_size

_SWAP = "jinfinity-swap-"
_LOCK = "jinfinity.lock"


def check_nvme_dir(nvme_dir: str | os.PathLike[str]) -> Path:
    """Creates `nvme_dir` if its parent exists, and proves that it can be written."""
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


def free_bytes(nvme_dir: Path) -> int:
    """The room on its disk, once the swap files of dead processes are gone."""
    reclaim(nvme_dir, _SWAP)
    try:
        return shutil.disk_usage(nvme_dir).free
    except OSError as error:
        raise Error(
            f"nvme_dir {nvme_dir} cannot be reached: {error.strerror}. Create or mount it again."
        ) from error


def check_free(nvme_dir: Path, need: int, reusable: int = 0) -> None:
    """Raises unless the disk has room for `need` bytes in place of `reusable` ones."""
    if need > (room := free_bytes(nvme_dir) + reusable):
        raise BudgetError(
            f"The swap files need {format_size(need)}, but the disk of nvme_dir "
            f"{nvme_dir} has {format_size(room)} free. Free {format_size(need - room)} "
            "there, set nvme_dir to a larger disk, or raise host_memory."
        )


class SwapDirectory:
    """Holds a lock for as long as the process lives, so a dead one's files can be told apart."""

    def __init__(self, parent: Path, prefix: str = _SWAP) -> None:
        reclaim(parent, prefix)
        self.path = Path(tempfile.mkdtemp(prefix=prefix, dir=parent))
        # The lock file gets its name only once it is locked, so no other engine finds it free.
        self._lock = (self.path / "starting").open("wb")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        (self.path / "starting").rename(self.path / _LOCK)
        self._owner = os.getpid()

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
    for path in (x for x in parent.glob(f"{prefix}*") if not x.is_symlink()):
        with contextlib.suppress(OSError):
            with (path / _LOCK).open("r+b") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _empty(path)
            path.rmdir()


def _empty(path: Path) -> None:
    """The lock goes last, so that the next process knows what a killed one left half removed."""
    for child in sorted(path.iterdir(), key=lambda child: child.name == _LOCK):
        if child.is_dir() and not child.is_symlink():
            shutil.rmtree(child)
        else:
            child.unlink()
