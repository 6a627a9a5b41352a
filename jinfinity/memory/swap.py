"""A private, locked directory for one engine's swap files."""

import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

from jinfinity.errors import BudgetError, Error
from jinfinity.sizes import format_size

_PREFIX = "jinfinity-swap-"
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


def check_free(nvme_dir: Path, need: int, reusable: int = 0) -> None:
    """Raises unless the disk has room for `need` bytes in place of `reusable` ones."""
    _reclaim(nvme_dir)
    if need > (room := shutil.disk_usage(nvme_dir).free + reusable):
        raise BudgetError(
            f"The swap files need {format_size(need)}, but the disk of nvme_dir "
            f"{nvme_dir} has {format_size(room)} free. Free {format_size(need - room)} "
            "there, set nvme_dir to a larger disk, or raise host_memory."
        )


class SwapDirectory:
    """Holds a lock for as long as the process lives, so a dead one's files can be told apart."""

    def __init__(self, nvme_dir: Path) -> None:
        _reclaim(nvme_dir)
        self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=nvme_dir))
        # The lock file gets its name only once it is locked, so no other engine finds it free.
        self._lock = (self.path / "starting").open("wb")
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        (self.path / "starting").rename(self.path / _LOCK)
        self._owner = os.getpid()

    def close(self) -> None:
        # A forked child, such as a data loader's worker, inherits this object but not the files.
        if os.getpid() == self._owner:
            shutil.rmtree(self.path, ignore_errors=True)
        self._lock.close()


def _reclaim(nvme_dir: Path) -> None:
    for path in nvme_dir.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), (path / _LOCK).open("r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path)
