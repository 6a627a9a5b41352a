"""The entry point: picks the command, and turns users' errors into messages and exit codes."""

import importlib.metadata
import io
import signal
import sys
from collections.abc import Sequence

from jinfinity.cli import settings
from jinfinity.errors import Error

_USAGE = """\
usage: jinfinity train [key=value ...]
       jinfinity plan [hardware=NAME] [key=value ...]
       jinfinity probe [engine.nvme_dir=FOLDER] [out=FILE]
       jinfinity generate model=MODEL prompt=TEXT [key=value ...]
       jinfinity sparsify model=MODEL out=FOLDER [key=value ...]
       jinfinity export workdir=RUN out=FOLDER [key=value ...]
       jinfinity --help | --version

Trains a language model whose weights and optimizer state need not fit in memory. Writes
metrics.jsonl, checkpoints, and at the end a model folder that transformers loads, to the
workdir. The same command with the same workdir resumes.

  jinfinity train
      A demo that needs no download: a small model, with its state on disk.

  jinfinity train model=HuggingFaceTB/SmolLM2-135M data=notes.txt batch_size=2 seq_len=256 \\
      engine.nvme_dir=swap engine.device_memory=400MiB engine.host_memory=300MiB
      Fine-tunes a checkpoint on your text, within those budgets.

  jinfinity plan model=llama-70b hardware=h100 batch_size=8 seq_len=4096 \\
      engine.compute_dtype=bfloat16 engine.nvme_dir=/mnt/nvme
      Says whether that would fit, how fast it would go, and why. It needs no weights.

  jinfinity generate model=runs/first prompt="Once upon a time" engine.device_memory=100MiB
      Continues the text, reading the weights that do not fit from their files.

  jinfinity export workdir=runs/first out=tuned dtype=bfloat16
      Writes the weights of the newest checkpoint as sharded safetensors.
"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit code."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A path that the terminal cannot spell must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(sys.argv[1:] if arguments is None else arguments)
    except Error as error:
        print(f"jinfinity: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("jinfinity: interrupted.", file=sys.stderr)
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE


def _run(arguments: Sequence[str]) -> int:
    if not arguments or {"-h", "--help"} & set(arguments):
        print(f"{_USAGE}\n{settings.describe()}")
        return 0
    if "--version" in arguments:
        print(f"jinfinity {_version()}")
        return 0
    command, *assignments = arguments
    parsers = {
        "train": settings.parse,
        "plan": settings.parse_plan,
        "generate": settings.parse_generate,
        "export": settings.parse_export,
        "probe": settings.parse_probe,
        "sparsify": settings.parse_sparsify,
    }
    if command not in parsers:
        raise Error(f"{command!r} is not a command. Run jinfinity {', '.join(parsers)}.")
    chosen = parsers[command](assignments)
    # Help and mistyped keys should not wait for Flax, grain and tokenizers to load.
    return int(importlib.import_module(f"jinfinity.cli.{command}").run(chosen))


def _version() -> str:
    try:
        return importlib.metadata.version("jinfinity")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed; running from source)"
