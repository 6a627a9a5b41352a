"""`generate` with a chat template, `top_k`, and the fields of generation_config.json."""

import json
import warnings

import numpy as np
import pytest

import jinfinity as ji
from jinfinity.inference import generation
from jinfinity.inference.report import Usage
from jinfinity.inference.sampling import Sampling
from support import chat_runs
from support.chat_runs import CLOSE, END, OPEN, START

pytestmark = pytest.mark.quick


@pytest.fixture
def prompts(monkeypatch):
    """The prompts that reach a model which says "ok", closes its turn and then rambles."""
    seen = []

    class Scripted:
        usage = Usage()

        def __init__(self, model, rows, *_):
            seen.extend(rows)
            self._script = iter([*b"ok", CLOSE, *b"more", END])
            self.append(rows)

        def append(self, tokens, running=None):
            self.logits = np.tile(100 * np.eye(260)[next(self._script)], (len(tokens), 1))

        def close(self):
            pass

    monkeypatch.setattr(generation, "Decoder", Scripted)
    return seen


def test_a_chat_prompt_has_one_start_token_and_stops_at_the_end_of_the_turn(prompts, tmp_path):
    model = chat_runs.save_model(tmp_path, ends=[END])
    turns = [{"role": "system", "content": "x"}, {"role": "user", "content": "hi"}]
    assert ji.generate(model, "hi") == "okmore"
    assert ji.generate(model, "hi", chat=True) == "ok"
    assert ji.generate(model, turns, chat=True) == "ok"
    assert ji.generate(model, [turns, "hi"], chat=True) == ["ok", "ok"]
    asked = [OPEN, *b"uhi", CLOSE, *b"|", OPEN, *b"a"]
    with_system = [START, OPEN, *b"sx", CLOSE, *b"|", *asked]
    assert prompts[:3] == [[START, *b"hi"], [START, *asked], with_system]


def test_a_model_without_a_template_can_be_given_one(prompts, tmp_path):
    model = chat_runs.save_model(tmp_path, template=None)
    with pytest.raises(ji.Error, match="Set chat_template"):
        ji.generate(model, "hi", chat=True)
    with pytest.raises(ji.Error, match="no effect by itself"):
        ji.generate(model, "hi", chat_template="plain")
    with pytest.raises(ji.Error, match="not a conversation"):
        ji.generate(model, [1, 2], chat=True, chat_template="plain")
    assert ji.generate(model, "hi", chat=True, chat_template="plain") == "ok"
    assert prompts == [[START, *b"User:\nhi\nAssistant:\n"]]


@pytest.mark.parametrize(
    ("fields", "keywords", "words"),
    [
        ({"temperature": 0.6, "num_beams": 1, "pad_token_id": 3, "_from_model_config": 1}, {}, ""),
        ({"do_sample": True, "temperature": 0.6, "top_k": 9}, {}, "set temperature=0.6 top_k=9."),
        ({"do_sample": True}, {}, "set temperature=1."),
        (
            {"do_sample": True, "temperature": 0.6, "top_p": 0.9},
            {"temperature": 1},
            "set top_p=0.9.",
        ),
        ({"do_sample": True, "temperature": 0.6}, {"temperature": 1}, ""),
        ({"repetition_penalty": 1.1, "forced_eos_token_id": 1}, {}, "penalty=1.1, forced_eos"),
    ],
)
def test_what_generation_config_sets_in_vain_is_named(fields, keywords, words, prompts, tmp_path):
    model = chat_runs.save_model(tmp_path)
    (model / "generation_config.json").write_text(json.dumps(fields | {"eos_token_id": END}))
    with warnings.catch_warnings(record=True, action="always") as notes:
        assert ji.generate(model, "hi", **keywords) == "okmore"
    assert [words in str(note.message) for note in notes] == [True] * bool(words)


def test_top_k_applies_before_top_p():
    logits = np.log([0.1, 0.4, 0.2, 0.3])

    def shares(**keywords):
        sampling = Sampling(**{"max_tokens": 1, "temperature": 1, "top_p": 1, "seed": 0} | keywords)
        return np.bincount([sampling.choose(logits, 0, n) for n in range(1000)], minlength=4) / 1000

    assert shares(top_k=3) == pytest.approx(np.array([0, 4, 2, 3]) / 9, abs=0.04)
    assert shares(top_k=3)[0] == 0
    assert list(shares(top_k=2, top_p=0.5)) == [0, 1, 0, 0]
    assert list(shares(top_k=99)) == list(shares())
    with pytest.raises(ji.Error, match="top_k has no effect"):
        shares(top_k=2, temperature=0)
