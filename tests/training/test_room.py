"""What cannot fit is refused before the first step."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from safetensors import numpy as reference

from jinfinity.cli.main import main
from jinfinity.data.loader import Batches
from support.commands import DISK, after_step, steps_in


class BeganError(BaseException):
    """The command got as far as building a batch."""


def refusal(keys, capsys, monkeypatch):
    """Returns the command's error, or None if it would train."""

    def take(_):
        raise BeganError

    with monkeypatch.context() as patch:
        patch.setattr(Batches, "take", take)
        try:
            assert main(["train", *keys]) == 1
        except BeganError:
            return None
    return capsys.readouterr().err


@pytest.fixture
def leave_free(micro, monkeypatch):
    """Sets the disk's free space, in bytes for each parameter."""
    count = sum(x.size for x in reference.load_file(micro / "model.safetensors").values())
    return lambda each: monkeypatch.setattr(
        shutil, "disk_usage", lambda _: SimpleNamespace(free=int(each * count))
    )


@pytest.mark.parametrize(
    ("keys", "need"),
    [
        ("", 4 + 3 * 12),
        ("keep=0", 4),
        ("save_minutes=0", 4 + 12),
        ("keep=9 save_minutes=0 save_every=10", 4 + 2 * 12),
        ("keep=1 engine.delayed_update=true", 4 + 2 * 16),
        (f"keep=1 {' '.join(DISK)}", 4 + 2 * 12 + 16),
    ],
)
def test_the_disk_must_hold_all_at_once(keys, need, job, leave_free, capsys, monkeypatch):
    leave_free(need - 0.1)
    assert "use a larger disk" in (refusal([*job, *keys.split()], capsys, monkeypatch) or "")
    assert list(Path().iterdir()) == [Path("notes.txt")]
    leave_free(need)
    assert refusal([*job, *keys.split()], capsys, monkeypatch) is None


@pytest.mark.exhaustive
def test_checkpoints_that_are_there_count_and_so_does_the_real_swap(
    job, leave_free, capsys, monkeypatch
):
    after_step(1, lambda: leave_free(4 + 2 * 12), monkeypatch)
    assert main(["train", *job, *DISK]) == 1
    assert "3 more checkpoints" in capsys.readouterr().err
    assert steps_in("out/checkpoints") == [1]
    assert refusal(job, capsys, monkeypatch) is None


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("batch_size=1000000000 engine.device_memory=64MiB", "batch_size=1000000000"),
        ("engine.micro_batches=1000000000", "too long to plan"),
        ("batch_size=1000000000 micro_batch_size=1", "too long to plan"),
        ("seq_len=1000000000", "beyond the context"),
        pytest.param(
            "batch_size=20000 engine.device_memory=16MiB",
            "device_memory is 16",
            marks=pytest.mark.exhaustive,
        ),
    ],
)
def test_a_huge_batch_is_refused_from_its_shape(keys, words, job, capsys, monkeypatch):
    keys = [*(x for x in job if "batch_size" not in x), "eval_data=notes.txt", *keys.split()]
    assert words in (refusal(keys, capsys, monkeypatch) or "")


@pytest.mark.parametrize("name", ["tensorboard", "trace.json/file"])
def test_an_output_that_is_blocked_is_found_first(name, job, capsys, monkeypatch):
    (path := Path("out", name)).parent.mkdir(parents=True)
    path.touch()
    assert "Move it away" in (refusal([*job, "trace=true"], capsys, monkeypatch) or "")
