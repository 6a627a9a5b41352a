"""Which settings resume a run, by what its run.json records."""

import dataclasses
import json
from pathlib import Path

import pytest

from jinfinity.cli.parser import parse
from jinfinity.config.keys import key
from jinfinity.config.kinds import NATURAL
from jinfinity.training.resume import choose_run
from jinfinity.training.settings import Settings

pytestmark = pytest.mark.quick

KEYS = ["model=tiny", "workdir=out", "decay=cosine", "steps=9"]


@pytest.fixture(autouse=True)
def _a_recorded_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    choose_run(parse("train", KEYS), 0, 1, 7)[0].record({})


def outcome(settings):
    run, reason = choose_run(settings, 0, 2, 8)
    assert (run.number, run.identity) == ((2, 8) if reason else (1, 7))
    return reason.removeprefix("run 1 had another ").partition(".")[0] or "resumed"


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ("keep=5 eval_every=3 engine.micro_batches=2 model=./tiny", "resumed"),
        ("steps=20 decay_steps=9", "resumed"),
        ("steps=20", "decay_end"),
        ("model=small adam_b2=0.95", "model and adam_b2"),
    ],
)
def test_only_keys_that_change_past_steps_start_a_new_run(keys, expected):
    assert outcome(parse("train", [*KEYS, *keys.split()])) == expected


def test_a_key_that_is_added_later_counts_as_its_default():
    @dataclasses.dataclass(frozen=True, kw_only=True)
    class Later(Settings):
        rank: int = key(NATURAL, 4, "A key that the recorded run never knew.", defines_run=True)

    values = vars(parse("train", KEYS))
    assert outcome(Later(**values)) == "resumed"
    assert outcome(Later(**values, rank=8)) == "rank"


def test_a_missing_key_does_not_match_any_other_value():
    file = Path("out/checkpoints/run.json")
    recorded = json.loads(file.read_text())
    del recorded["definition"]["adam_b2"]
    file.write_text(json.dumps(recorded))
    assert outcome(parse("train", KEYS)) == "resumed"
    assert outcome(parse("train", [*KEYS, "adam_b2=0.95"])) == "adam_b2"
