"""A run's folder of checkpoints, which also says what was trained, and with what."""

import json
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from etils import epath

from jinfinity.checkpoint import folders
from jinfinity.cli.settings import Settings
from jinfinity.errors import Error, cause_of

_RUN_FILE = "run.json"
_MODEL_FILES = "model-files"
_FOLDER = re.compile(r"checkpoints(?:-([0-9]+))?")
# With any of these changed, the steps so far would have been different ones.
_DEFINING = (
    "batch_size",
    "seq_len",
    "learning_rate",
    "warmup_steps",
    "weight_decay",
    "clip_norm",
    "seed",
)


@dataclass(frozen=True)
class Run:
    """The seed and a checkpoint's step fix the position in the data, and all that is random.

    Attributes:
        number: Within the workdir that it began in.
        identity: Random. It is in the run's metrics too, which tells its number in any workdir.
        definition: What another command must have in common with it to resume it.
    """

    folder: epath.Path
    number: int
    identity: int
    definition: Mapping[str, Any]

    def is_recorded(self) -> bool:
        return (self.folder / _RUN_FILE).exists()

    def record(self, model_files: Mapping[str, bytes]) -> None:
        """Keeps the model's configuration and tokenizer too, so that export needs nothing else."""
        text = json.dumps(
            {"run": self.number, "run_id": self.identity, "definition": self.definition}, indent=2
        )
        files = {f"{_MODEL_FILES}/{name}": content for name, content in model_files.items()}
        for name, content in (files | {_RUN_FILE: text.encode()}).items():
            folders.write_whole(self.folder / name, content)

    def model_files(self) -> dict[str, bytes]:
        try:
            paths = (x for x in (self.folder / _MODEL_FILES).iterdir() if x.name[0] != ".")
            return {path.name: path.read_bytes() for path in paths}
        except OSError as error:
            raise Error(
                f"Cannot read {self.folder / _MODEL_FILES}: {cause_of(error)}. Set model to the "
                "one that was trained, for its configuration and tokenizer."
            ) from error


def open_run(folder: epath.Path) -> Run | None:
    if not (folder / _RUN_FILE).exists():
        return None
    try:
        found = json.loads((folder / _RUN_FILE).read_bytes())
        return Run(folder, int(found["run"]), int(found["run_id"]), dict(found["definition"]))
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise Error(
            f"{folder / _RUN_FILE} is damaged or cannot be read: {cause_of(error)}. Copy it again, "
            "or move its folder away."
        ) from error


def runs_in(workdir: Path) -> list[Run]:
    """The newest first."""
    paths = (x for x in workdir.glob("checkpoints*") if _FOLDER.fullmatch(x.name))
    runs = filter(None, (open_run(folders.as_path(path)) for path in paths))
    return sorted(runs, key=lambda run: -run.number)


def choose_run(
    settings: Settings, data_checksum: int, next_number: int, identity: int
) -> tuple[Run, str]:
    """The run that these settings resume, or else a new one and what sets it apart."""
    definition = {"model": os.path.normpath(settings.model), "data": data_checksum}
    definition |= {key: getattr(settings, key) for key in _DEFINING}
    given = folders.as_path(settings.checkpoint_dir) if settings.checkpoint_dir else None
    runs = runs_in(settings.workdir) if given is None else list(filter(None, [open_run(given)]))
    for run in runs:
        if not _differences(run, definition):
            return run, ""
    reason = f"run {runs[0].number} had another {_differences(runs[0], definition)}" if runs else ""
    number = max([next_number, *(run.number + 1 for run in runs)])
    name = "checkpoints" if number == 1 else f"checkpoints-{number}"
    folder = folders.as_path(settings.workdir / name) if given is None else given
    if (runs and given is not None) or folders.steps(folder):
        reason = reason or f"it has no {_RUN_FILE}"
        raise Error(
            f"{folder} holds the checkpoints of other training: {reason}. Give the same keys as "
            "then, or set checkpoint_dir to another directory."
        )
    return Run(folder, number, identity, definition), reason


def _differences(run: Run, definition: Mapping[str, Any]) -> str:
    def is_same(key: str) -> bool:
        old, new = run.definition.get(key), definition[key]
        return old == new or (key == "model" and Path(str(old)).resolve() == Path(new).resolve())

    return " and ".join(key for key in definition if not is_same(key))
