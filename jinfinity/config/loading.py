"""Reads a configuration file or mapping as flat keys, such as `steps` and `engine.host_memory`."""

import json
import os
import runpy
import sys
import warnings
from collections.abc import Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import jax

from jinfinity.config import Config, deepspeed, gin_files
from jinfinity.config.kinds import COUNT
from jinfinity.config.values import ENGINE, ConfigValues, engine_values, flat
from jinfinity.core import dependencies
from jinfinity.core.errors import Error, cause_of

SUFFIXES = (".py", ".gin", ".json")


def load_config(source: str | os.PathLike[str] | Mapping[str, Any] | Any) -> Config:
    """Reads a `Config` from an ml_collections, gin or DeepSpeed configuration.

    The fields come from the `engine` section, or in gin from the bindings of `Config`. Other keys
    are left for your own code. If there is no such section, every key must be a field of `Config`.
    A warning lists the keys of a DeepSpeed configuration that the result does not reflect.

    Args:
        source: The path of a .py, .gin or .json file, a mapping, or a `ConfigDict`.

    Example:
        config = load_config("ds_config.json")
    """
    found = read(source)
    engine = engine_values(found.values)
    if found.is_deepspeed:
        sizes = {key: found.values.get(key) for key in ("batch_size", "micro_batch_size")}
        if all(sizes.values()) and "micro_batches" not in engine:
            total, each = (COUNT.read(key, str(size)) for key, size in sizes.items())
            engine["micro_batches"] = deepspeed.accumulation(total, each, None, jax.device_count())
        defaults = {ENGINE + field.name: field.default for field in fields(Config)}
        found.notes.extend(deepspeed.default_notes(found, found.values, defaults))
        if own := [key for key in found.values if not key.startswith(ENGINE)]:
            found.notes.append(f"For your own loop and optax chain to apply: {', '.join(own)}.")
    is_bare = not engine and not found.is_deepspeed and "engine" not in found.values
    names = {field.name for field in fields(Config)} - engine.keys()
    if not is_bare and (stray := [x for x in found.values if x.rpartition(".")[2] in names]):
        found.notes.append(f"Not used, as they are outside engine and Config: {', '.join(stray)}.")
    if found.notes:
        warnings.warn("\n".join(found.notes), stacklevel=2)
    given = found.values if is_bare else engine
    # Python and gin read 1e3 as a float.
    given |= {key: int(x) for key, x in given.items() if isinstance(x, float) and x.is_integer()}
    return Config(**given)


def read(source: object) -> ConfigValues:
    """Reads whatever `load_config` accepts, and keeps the keys that are not the engine's too."""
    if isinstance(source, Config):
        return ConfigValues({ENGINE + x.name: getattr(source, x.name) for x in fields(Config)})
    if isinstance(source, str | os.PathLike):
        return _read_file(os.fspath(source))
    values = source.to_dict() if hasattr(source, "to_dict") else source
    if not isinstance(values, Mapping):
        raise Error(f"The configuration is a {type(source).__name__}. Give a file or a mapping.")
    if deepspeed.recognises(values):
        return deepspeed.translate(values)
    if isinstance(engine := values.get("engine"), Config):
        return ConfigValues(flat({**values, "engine": {}}) | read(engine).values)
    return ConfigValues(flat(values) | ({"engine": {}} if engine == {} else {}))


def _read_file(text: str) -> ConfigValues:
    name, mark, argument = text.partition(".py:")
    path = Path(f"{name}.py" if mark else text).expanduser()
    if (suffix := path.suffix.lower()) not in SUFFIXES:
        raise Error(f"{path} is no kind of configuration file. Give a {', '.join(SUFFIXES)} one.")
    before = list(sys.path)
    # Like a script, a Python file can import a base configuration that lies beside it.
    sys.path[:] = [str(path.parent), *sys.path, ""]
    try:
        if suffix == ".gin":
            return gin_files.read(path)
        if suffix == ".json":
            return read(_parse_json(path.read_bytes()))
        if not callable(make := runpy.run_path(str(path)).get("get_config")):
            raise Error(f"{path} has no get_config(). Define it, to return a ConfigDict.")
        return read(make(argument) if mark else make())
    except Error:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {cause_of(error)}"
        raise Error(f"Cannot read {path}: {cause}. Correct the file, or its name.") from error
    finally:
        sys.path[:] = before


def _parse_json(content: bytes) -> Any:
    """Parses JSON, or for DeepSpeed's files Hjson, which allows comments and spare commas.

    Other files must be JSON, because Hjson takes most slips in a value for a string with no quotes.
    """
    try:
        return json.loads(content, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        with dependencies.explained():
            import hjson

        found = hjson.loads(error.doc, object_pairs_hook=_unique)
        if isinstance(found, Mapping) and deepspeed.recognises(found):
            return found
        raise


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        keys = [key for key, _ in pairs]
        raise ValueError(f"it has {max(keys, key=keys.count)} twice")
    return found
