"""The flat keys and values that every format of configuration file is read into."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

ENGINE = "engine."


@dataclass(frozen=True)
class ConfigValues:
    """The contents of a configuration file.

    Attributes:
        values: The values under the command line's keys, such as `steps` and `engine.nvme_dir`.
        notes: Messages for the user about what the file has that was not used.
        automatic: The keys whose value a DeepSpeed file gives as "auto".
    """

    values: dict[str, Any]
    notes: list[str] = field(default_factory=list)
    is_deepspeed: bool = False
    automatic: tuple[str, ...] = ()


def flat(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested mappings, and joins their keys with dots."""
    found: dict[str, Any] = {}
    for key, value in values.items():
        name = f"{prefix}{key}"
        found |= flat(value, f"{name}.") if isinstance(value, Mapping) else {name: value}
    return found


def engine_values(values: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values whose keys begin with `engine.`, by their field's name in `Config`."""
    return {key.removeprefix(ENGINE): x for key, x in values.items() if key.startswith(ENGINE)}
