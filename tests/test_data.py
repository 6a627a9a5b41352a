"""From a text file to batches of tokens."""

import json
import tempfile
import tracemalloc
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest

from jinfinity.cli import data, text
from jinfinity.errors import Error
from jinfinity.models.presets import byte_tokenizer
from jinfinity.models.tokenizer import Tokenizer
from jinfinity.sizes import MiB

NOTES = "Café notes, 日本語 🙂\n\n  an indented line.\nthe end\n"
BYTES = byte_tokenizer()["tokenizer.json"]


@pytest.fixture
def scratch(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        yield file


def tokens_of(path, definition=BYTES):
    encode = Tokenizer(definition, "test").encode
    return [token for piece in text.read_pieces(path) for token in encode(piece)]


@pytest.mark.parametrize("piece", [1, 7, 1000])
@pytest.mark.parametrize(
    "saved",
    [NOTES, "\ufeff" + NOTES, NOTES.replace("\n", "\r\n"), NOTES.replace("\n", "\r"), NOTES[:-1]],
    ids=["plain", "bom", "crlf", "cr", "no-final-newline"],
)
def test_the_same_text_gives_the_same_tokens(tmp_path, saved, piece, monkeypatch):
    monkeypatch.setattr(text, "_PIECE_CHARACTERS", piece)
    (tmp_path / "notes.txt").write_bytes(saved.encode())
    assert tokens_of(tmp_path / "notes.txt") == list(NOTES.encode())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_pieces_give_the_tokens_of_the_whole_text(tmp_path, name, monkeypatch):
    whole = "".join(text.read_pieces(None))[:100_000] + NOTES
    (tmp_path / "notes.txt").write_bytes(whole.encode())
    definition = Path(huggingface_hub.hf_hub_download(name, "tokenizer.json")).read_bytes()
    monkeypatch.setattr(text, "_PIECE_CHARACTERS", 500)
    expected = Tokenizer(definition, name).encode(whole)
    assert tokens_of(tmp_path / "notes.txt", definition) == expected


def test_a_saved_length_limit_does_not_cut_the_text():
    limit = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    definition = json.dumps(json.loads(BYTES) | {"truncation": limit}).encode()
    assert Tokenizer(definition, "test").encode(NOTES) == list(NOTES.encode())


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("absent.txt", None, "Cannot read .*absent.txt: No such file"),
        (".", None, "Is a directory"),
        ("a.txt", b"", "has no text"),
        ("a.txt", b"\xef\xbb\xbf \r\n\n", "has no text"),
        ("a.txt", b"fine\n" * 20_000 + b"caf\xe9\n", "line 20001 has the byte 0xE9"),
        ("a.txt", NOTES.encode("utf-16"), "line 1 has the byte 0xFF"),
        ("a.txt", "notes".encode("utf-16-le"), "line 1 has the byte 0x00"),
        ("a.jsonl", b'{"text": "notes"}\n', "only plain text"),
    ],
    ids=["absent", "folder", "empty", "blank", "latin-1", "utf-16", "utf-16-no-bom", "records"],
)
def test_what_is_not_text_is_refused(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(Error, match=message):
        tokens_of(tmp_path / name)


def test_a_damaged_or_mismatched_tokenizer_is_refused(scratch):
    with pytest.raises(Error, match="test cannot be loaded"):
        Tokenizer(BYTES[:-9], "test")
    with pytest.raises(Error, match="token 10, but the model has vocab_size=10"):
        data.store_tokens([[1, 10]], 10, scratch)
    with pytest.raises(Error, match="longer text"):
        data.store_tokens([[1], []], 10, scratch)


def test_an_epoch_predicts_every_token_in_an_order_fixed_by_the_seed(scratch):
    data.store_tokens([list(range(50)), list(range(50, 118))], 118, scratch)

    def epochs(seed):
        batches = data.batches(data.Sequences(scratch, 4), 3, seed)
        return np.stack([batches[step] for step in range(20)]).reshape(2, 30, 5)

    rows = epochs(seed=0)
    expected = [[(start + i) % 118 for i in range(5)] for start in range(0, 118, 4)]
    assert sorted(rows[0].tolist()) == sorted(rows[1].tolist()) == expected
    assert expected != rows[0].tolist() != rows[1].tolist()
    assert epochs(seed=1).tolist() != rows.tolist() == epochs(seed=0).tolist()


def test_a_short_text_repeats_to_fill_a_batch(scratch):
    data.store_tokens([[1, 2, 3]], 10, scratch)
    assert data.batches(data.Sequences(scratch, 6), 2, 0)[5].tolist() == [[1, 2, 3, 1, 2, 3, 1]] * 2


@pytest.mark.parametrize("unit", ["some words\n", "x"], ids=["lines", "one-word"])
def test_memory_does_not_grow_with_the_file(tmp_path, scratch, unit):
    (tmp_path / "big.txt").write_text(unit * (4 * MiB // len(unit)))
    tracemalloc.start()
    try:
        pieces = (list(piece.encode()) for piece in text.read_pieces(tmp_path / "big.txt"))
        data.store_tokens(pieces, 256, scratch)
        sequences = data.Sequences(scratch, 4)
        data.batches(sequences, 2, 0)[1000]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert abs(sequences.token_count - 4 * MiB) <= len(unit)
    assert peak < 2 * MiB
