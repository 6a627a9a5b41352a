"""Writes a model as a folder that transformers loads."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jinfinity.checkpoint import safetensors
from jinfinity.errors import Error
from jinfinity.models.options import Options
from jinfinity.models.pretrained import WEIGHTS_FILE, named_leaves
from jinfinity.models.sources import CONFIG_FILE, Source

TOKENIZER_FILE = "tokenizer.json"

_COMPANIONS = (
    TOKENIZER_FILE,
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
    "chat_template.jinja",
    "generation_config.json",
)


def read_companions(source: Source) -> dict[str, bytes]:
    """The files that travel with the weights unchanged: the tokenizer, and sampling defaults."""
    return {file: source.read(file) for file in _COMPANIONS if source.find(file)}


def write_folder(
    folder: Path, params: Any, options: Options, companions: Mapping[str, bytes]
) -> None:
    """Streams `params`, a model's state of arrays or lazy arrays, into a new `folder`.

    The folder appears whole or not at all. A tied table is stored once, as the embedding, which
    is how transformers stores it.
    """
    if folder.exists():
        raise Error(f"{folder} exists already. Move it away, or choose another folder.")
    # Both spellings, since transformers would round the weights to whichever type it finds.
    dtype = np.dtype(jax.tree.leaves(params)[0].dtype).name
    config = {**options.values, "dtype": dtype, "torch_dtype": dtype}
    files = {**companions, CONFIG_FILE: json.dumps(config, indent=2).encode() + b"\n"}
    partial = safetensors.partial_path(folder)
    try:
        partial.mkdir()
        for name, content in files.items():
            (partial / name).write_bytes(content)
        safetensors.write_file(partial / WEIGHTS_FILE, named_leaves(params))
        safetensors.publish(partial, folder)
    except OSError as error:
        raise safetensors.unwritable(folder, error) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def read_along(params: Any) -> None:
    """Reads what `write_folder` does, for a process that holds shards of what another writes."""
    for _ in safetensors.read_blocks(named_leaves(params)):
        pass
