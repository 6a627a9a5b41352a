"""The keys of `jinfinity train`: their defaults, their checks and their help."""

import dataclasses
import difflib
import inspect
import math
import os
import re
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from jinfinity.config import Config
from jinfinity.errors import Error

DEMO_SWAP = "swap"

_ENGINE = "engine."
_DEMO = {
    "model": "tiny",
    "steps": "144",
    "batch_size": "8",
    "seq_len": "64",
    "learning_rate": "7e-4",
    "warmup_steps": "10",
    "engine.device_memory": "24MiB",
    "engine.host_memory": "16MiB",
    "engine.param_tier": "nvme",
    "engine.optimizer_tier": "nvme",
}


class _Kind(NamedTuple):
    """How to read a value. `convert` raises if the text is not of this kind."""

    convert: Callable[[str], Any]
    expected: str
    allows: Callable[[Any], bool] = lambda value: True


def _local_path(text: str) -> Path:
    if "://" in text:
        raise ValueError(text)
    return Path(text).expanduser()


_TEXT = _Kind(str, "a name")
_PATH = _Kind(_local_path, "a path on a local disk")
_FLAG = _Kind(lambda text: {"true": True, "false": False}[text.lower()], "true or false")
_INTEGER = _Kind(int, "an integer")
_COUNT = _Kind(int, "an integer from 1 up", lambda value: value >= 1)
_NATURAL = _Kind(int, "an integer from 0 to 2147483647", lambda value: 0 <= value < 2**31)
_AMOUNT = _Kind(float, "a number from 0 up, such as 3e-4", lambda value: 0 <= value < math.inf)


@dataclass(frozen=True, kw_only=True)
class Settings:
    model: str
    workdir: Path
    engine: Config
    data: Path | None = None
    steps: int = 20
    batch_size: int = 4
    seq_len: int = 256
    learning_rate: float = 1e-4
    warmup_steps: int = 0
    weight_decay: float = 0.01
    clip_norm: float = 1.0
    seed: int = 0
    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None
    heartbeat_seconds: int = 60


_KEYS = {
    "model": (_TEXT, "A hub name, a folder or a preset (tiny, small). Without it: the demo"),
    "data": (_PATH, "A UTF-8 text file. Without it: the manual that comes with Python"),
    "workdir": (_PATH, "Where results go. Without it: a new folder under runs/"),
    "steps": (_COUNT, "Updates to take"),
    "batch_size": (_COUNT, "Sequences in a step, over all devices"),
    "seq_len": (_COUNT, "Tokens in a sequence"),
    "learning_rate": (_AMOUNT, "AdamW's rate after the warm-up"),
    "warmup_steps": (_NATURAL, "Steps over which the rate rises linearly"),
    "weight_decay": (_AMOUNT, "AdamW's decay, on matrices only"),
    "clip_norm": (_AMOUNT, "Limit on the gradient's global norm; 0 for none"),
    "seed": (_NATURAL, "Fixes the order of the data, and a preset's weights"),
    "coordinator": (_TEXT, "For several processes: host:port of the first, or auto to detect"),
    "processes": (_COUNT, "How many there are"),
    "process_id": (_NATURAL, "Which one this is, from 0"),
    "heartbeat_seconds": (_COUNT, "How long a dead process can go unnoticed"),
}
_KINDS: dict[str, _Kind] = {
    **{key: kind for key, (kind, _) in _KEYS.items()},
    # Config checks its own values, so they only need their type here.
    **{
        _ENGINE + field.name: {bool: _FLAG, int: _INTEGER}.get(type(field.default), _TEXT)
        for field in dataclasses.fields(Config)
    },
    "engine.nvme_dir": _PATH,
}


def parse(assignments: Sequence[str]) -> Settings:
    """Settings from `key=value` arguments. The last value of a repeated key counts."""
    texts = dict(map(_split, assignments))
    demo = "model" not in texts
    values = {key: _convert(key, text) for key, text in (_DEMO | texts if demo else texts).items()}
    values.setdefault("workdir", Path("runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"))
    if demo:
        values.setdefault("engine.nvme_dir", values["workdir"] / DEMO_SWAP)
    engine = {key.removeprefix(_ENGINE): values.pop(key) for key in values.keys() - _KEYS.keys()}
    return Settings(**values, engine=Config(**engine))


def describe() -> str:
    """The keys, for `--help`. The engine's come from the docstring of Config."""
    lines = ["keys:"]
    for key, (_, meaning) in _KEYS.items():
        default = getattr(Settings, key, None)
        lines.append(f"  {key if default is None else f'{key}={default}':<23}{meaning}")
    attributes = (inspect.getdoc(Config) or "").partition("Attributes:\n")[2]
    engine = re.sub(r"(?m)^    (?=\w)", f"  {_ENGINE}", attributes).replace("if None", "if unset")
    return "\n".join([*lines, "", "engine keys (sizes look like 400MiB or 1.5GB):", engine])


def _split(assignment: str) -> tuple[str, str]:
    key, equals, text = assignment.partition("=")
    if key not in _KINDS:
        # Users often leave out the prefix, which would outweigh the rest of the comparison.
        names = {name.removeprefix(_ENGINE): name for name in _KINDS} | {"lr": "learning_rate"}
        close = difflib.get_close_matches(key.lstrip("-").removeprefix(_ENGINE), names, n=1)
        hint = f"Did you mean {names[close[0]]}=...? " if close else ""
        fault = "is not a key" if equals else "is not of the form key=value"
        raise Error(f"{key!r} {fault}. {hint}`jinfinity --help` lists the keys.")
    if not text:
        raise Error(f"{key} has no value. Write {key}=VALUE, with no spaces.")
    return key, text


def _convert(key: str, text: str) -> Any:
    kind = _KINDS[key]
    refusal = Error(f"{key}={text!r} is not valid. Give {kind.expected}.")
    try:
        value = kind.convert(text)
    except (ValueError, KeyError, RuntimeError) as error:
        raise refusal from error
    if not kind.allows(value):
        raise refusal
    return value
