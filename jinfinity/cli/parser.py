"""Turns a command's `key=value` arguments and configuration files into its settings."""

import os
import re
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

from jinfinity.cli.commands import COMMANDS
from jinfinity.config import Config, deepspeed, loading
from jinfinity.config.keys import NO_DEFAULT, Key, keys_of
from jinfinity.config.kinds import PROMPT
from jinfinity.config.values import ENGINE, ConfigValues, engine_values
from jinfinity.core.errors import Error, did_you_mean, print_note
from jinfinity.training.settings import DEMO_SWAP, Settings

_FILE = re.compile(r"(?is).*\.(json|gin|py|py:.*)")
_DEMO = {
    "model": "tiny",
    "steps": 144,
    "batch_size": 8,
    "seq_len": 64,
    "learning_rate": 7e-4,
    "warmup_steps": 10,
    "engine.device_memory": "24MiB",
    "engine.host_memory": "16MiB",
    "engine.param_tier": "nvme",
    "engine.optimizer_tier": "nvme",
}


def parse(name: str, arguments: Sequence[str]) -> Any:
    """Returns the settings of the command `name`, or raises an `Error` that explains a mistake.

    Files are read before the other arguments. If a key is given twice, the last value counts.
    """
    command = COMMANDS[name]
    keys = keys_of(command.settings)
    skipped = keys_of(Settings).keys() - keys.keys() if command.reads_training_files else set()
    files = [x for x in arguments if _FILE.fullmatch(x) and x.partition("=")[0] not in keys]
    contents = list(map(loading.read, files))
    for note in (note for found in contents for note in found.notes):
        print_note(note)
    assignments = [x for found in contents for x in _assignments(found, skipped)]
    assignments += [x for x in arguments if x not in files]
    texts = dict(_split(assignment, keys) for assignment in assignments)
    values = {key: keys[key].kind.read(key, text) for key, text in texts.items()}
    if issubclass(command.settings, Settings):
        values = _training_defaults(values) | values
    for key, declared in keys.items():
        if declared.default is NO_DEFAULT and key not in values:
            raise Error(f"{key} is not set. Add {key}=VALUE. {declared.help}")
    settled = {key: declared.default for key, declared in keys.items()} | values
    for note in (x for found in contents for x in deepspeed.default_notes(found, texts, settled)):
        print_note(note)
    own = {key: value for key, value in values.items() if not key.startswith(ENGINE)}
    if engine_values(keys):
        own["engine"] = Config(**engine_values(values))
    return command.settings(**own)


def _training_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the defaults that are not constants: a new workdir, and with no model the demo's."""
    workdir = given.get("workdir", Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"))
    demo = {} if "model" in given else _DEMO | {"engine.nvme_dir": workdir / DEMO_SWAP}
    return demo | {"workdir": workdir, "given": frozenset(given)}


def _assignments(found: ConfigValues, skipped: Collection[str]) -> list[str]:
    """Returns a file's keys as `key=value` arguments, so that they are checked in the same way."""
    given = {key: x for key, x in found.values.items() if x is not None and x != {}}
    return [f"{key}={_as_text(value)}" for key, value in given.items() if key not in skipped]


def _as_text(value: Any) -> str:
    if type(value) in (list, tuple):
        return ",".join(map(str, value))
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _split(assignment: str, keys: Mapping[str, Key]) -> tuple[str, str]:
    key, equals, text = assignment.partition("=")
    if key not in keys:
        fault = "is not a key" if equals else "is not of the form key=value"
        raise Error(f"{key!r} {fault}. {_suggest(key, keys)}`--help` lists the keys.")
    if not equals or not (text or keys[key].kind is PROMPT):
        raise Error(f"{key} has no value. Write {key}=VALUE, with no spaces.")
    return key, text


def _suggest(mistyped: str, keys: Collection[str]) -> str:
    # Names are compared without `engine.`, which users often leave out, and shown with it.
    full_names = {key.removeprefix(ENGINE): key for key in keys}
    full_names |= {"lr": "learning_rate"} if "learning_rate" in keys else {}
    question = did_you_mean(mistyped.lstrip("-").rpartition(".")[2], full_names)
    return re.sub(r"(\w+)\?", lambda name: f"{full_names[name[1]]}=...? ", question)
