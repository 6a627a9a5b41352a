"""The entry point: picks the command, and turns users' errors into messages and exit codes."""

import contextlib
import importlib
import io
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from jinfinity.core import dependencies
from jinfinity.core.errors import Error, describe, print_note


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs a command and returns its exit code."""
    _open_streams()
    try:
        with dependencies.explained():
            code = _run(sys.argv[1:] if arguments is None else arguments)
        if not code:
            sys.stdout.flush()
        return code
    except KeyboardInterrupt:
        print_note("interrupted.")
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    except Exception as error:
        if not isinstance(error, Error) and sys.flags.dev_mode:
            raise
        hint = "" if isinstance(error, Error) else "\nSet PYTHONDEVMODE=1 to see where it arose."
        print_note(f"error: {describe(error)}{hint}")
        return 1
    finally:
        _flush_streams()


def _open_streams() -> None:
    """Opens the null device for each closed standard stream, or a file would get its number."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass
    os.close(descriptor)
    sys.stdout = sys.stdout or Path(os.devnull).open("w")  # noqa: SIM115
    sys.stderr = sys.stderr or Path(os.devnull).open("w")  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A path that the terminal cannot spell must not end a run.
        sys.stdout.reconfigure(errors="backslashreplace")


def _flush_streams() -> None:
    """Drops output that cannot be written. Python would try it again at exit, and exit with 120."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            with contextlib.suppress(OSError), Path(os.devnull).open("wb") as null:
                os.dup2(null.fileno(), stream.fileno())


def _run(arguments: Sequence[str]) -> int:
    wants_help = not arguments or bool({"-h", "--help"} & set(arguments))
    if "--version" in arguments and not wants_help:
        version = dependencies.installed_version("jinfinity")
        print("jinfinity", version or "(not installed; running from source)")
        return 0
    # These import JAX, which may be broken, so they wait until `main` can report that.
    from jinfinity.cli import environment, help, parser
    from jinfinity.cli.commands import COMMANDS

    command = arguments[0] if arguments else ""
    if wants_help:
        print(help.describe(command if command in COMMANDS else None))
        return 0
    if command not in COMMANDS:
        raise Error(f"{command!r} is not a command. Run jinfinity {', '.join(COMMANDS)}.")
    settings = parser.parse(command, arguments[1:])
    environment.prepare(command)
    # Help and mistyped keys should not wait for Flax, grain and tokenizers to load.
    return int(importlib.import_module(f"jinfinity.cli.{command}").run(settings))
