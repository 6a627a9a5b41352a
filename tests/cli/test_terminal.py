"""Text from a model or a file cannot command a terminal, and reaches a pipe as it is."""

import contextlib
import json
import os
import tty
import unicodedata

import pytest

import jinfinity
from jinfinity.cli.main import main

pytestmark = pytest.mark.quick

PIECES = ["café\t日本\n\x1b", "[2J\x1b]0;title\x07", "\rover\x08\x9b31m\x7f\x00"]
TEXT = "".join(PIECES)


@pytest.fixture(autouse=True)
def _generate_control_codes(monkeypatch):
    def generate(model, prompts, config, on_text, **options):
        for piece in PIECES if on_text else ():
            on_text(0, piece)
        return TEXT if on_text else [TEXT] * len(prompts)

    monkeypatch.setattr(jinfinity, "generate", generate)


def received(arguments, is_terminal):
    """What a command writes to a real terminal or pipe."""
    reader, writer = os.openpty() if is_terminal else os.pipe()
    if is_terminal:
        tty.setraw(writer)
    with (
        os.fdopen(writer, "w", encoding="utf-8") as stream,
        contextlib.redirect_stdout(stream),
        contextlib.redirect_stderr(stream),
    ):
        main(arguments)
    data = b""
    # A terminal ends with an error where a pipe ends with no bytes.
    with os.fdopen(reader, "rb", buffering=0) as stream, contextlib.suppress(OSError):
        while more := stream.read(4096):
            data += more
    return data.decode()


def controls(text):
    return {x for x in text if unicodedata.category(x) == "Cc"} - set("\n\t")


def test_streamed_text_is_escaped_only_for_a_terminal():
    command = ["generate", "model=m", "prompt=p"]
    assert received(command, is_terminal=False) == TEXT + "\n"
    shown = received(command, is_terminal=True)
    assert not controls(shown)
    assert shown.startswith("café\t日本\n\\u001b[2J")


@pytest.mark.parametrize("is_terminal", [True, False])
def test_json_lines_give_the_exact_text_anywhere(is_terminal, tmp_path):
    (tmp_path / "prompts").write_text("one\ntwo\n")
    shown = received(["generate", "model=m", f"prompts={tmp_path}/prompts"], is_terminal)
    assert list(map(json.loads, shown.split("\n")[:-1])) == [TEXT] * 2
    assert controls(shown) == (set() if is_terminal else {"\x9b", "\x7f"})


def test_a_message_escapes_what_it_quotes_from_a_file(tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"bf16": {}, TEXT: 1}))
    shown = received(["train", str(tmp_path / "ds.json")], is_terminal=True)
    assert "\\u001b[2J" in shown
    assert not controls(shown)
