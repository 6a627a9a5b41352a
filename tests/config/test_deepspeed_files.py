"""DeepSpeed files as people keep them, and whole numbers as people write them."""

import importlib.metadata
import json
import sys

import pytest

import jinfinity as ji
from jinfinity.cli.main import main
from jinfinity.cli.parser import parse

pytestmark = pytest.mark.quick

PLAIN = {
    "train_batch_size": 16,
    "gradient_clipping": 0.5,
    "bf16": {"enabled": True},
    "optimizer": {"type": "AdamW", "params": {"lr": 2e-5, "betas": [0.8, 0.9]}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}},
}
RELAXED = """\
// For one card.
{
  "_comment": "See https://example.org, #2",
  "train_batch_size": 1.6e1,  # "train_batch_size": 32,
  gradient_clipping: 0.5
  'bf16': {"enabled": "true",},
  /* "fp16": {"enabled": true}, */
  "optimizer": {"type": "ADAMW", "params": {"lr": 2e-5, "betas": [0.8, 0.9,],},},
  "scheduler": {"_comment": "none yet"},
  "zero_optimization": {
    "__notes": {"why": ["memory"]},
    "stage": 2,
    "stage_comment": "or 3",
    "offload_optimizer": {"//": "slow", "device": "cpu"},
  },
}
"""
STOCK = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": 1e-6}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
    "gradient_clipping": "auto",
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
}


@pytest.fixture
def read(tmp_path, capsys):
    """Returns the settings that `train` takes from a file and some keys, and its notes."""

    def run(content, *keys, name="ds.json"):
        text = content if isinstance(content, str) else json.dumps(content)
        (tmp_path / name).write_bytes(text.encode())
        settings = parse("train", [str(tmp_path / name), "model=tiny", "workdir=w", *keys])
        return settings, capsys.readouterr().err

    return run


@pytest.mark.parametrize("text", [RELAXED, "\ufeff" + RELAXED.replace("\n", "\r\n")], ids=len)
def test_comments_and_trailing_commas_change_nothing(text, read):
    assert read(text) == read(PLAIN)
    assert read(text)[1] == ""


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"bf16": {},\n"fp16": {}, // again\n"fp16": {}}', "fp16 twice"),
        ('{"bf16": {}, // open\n"fp16": {', "line 2"),
        ('{"zero_optimization": {\n"cpu_offload": False,\n}}', "cpu_offload.*true or false"),
        ('{"bf16": {},\n"dump_state": True, "gradient_clipping": 2\n}', "dump_state.*quotes"),
        ('{"steps": 1,\n"workdir": out,\n}', "line 2"),
    ],
)
def test_what_hjson_would_misread_is_refused(text, words, read):
    with pytest.raises(ji.Error, match=words):
        read(text)


def test_only_a_file_that_is_not_json_needs_hjson(read, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "hjson", None)
    monkeypatch.setattr(importlib.metadata, "requires", lambda _: ["jax", "hjson>=3.1"])
    read(PLAIN)
    (tmp_path / "ds.json").write_text(RELAXED)
    assert main(["train", str(tmp_path / "ds.json")]) == 1
    assert "pip install jax 'hjson>=3.1'" in capsys.readouterr().err
    with pytest.raises(ImportError, match="pip install"):
        ji.load_config(tmp_path / "ds.json")


def test_keys_of_recent_versions_are_known(read):
    names = ["allgather_sequential", "stage3_allgather_sequential", "legacy_stage1"]
    names += ["override_module_apply", "pipeline_loading_checkpoint", "log_trace_cache_warnings"]
    names += ["enable_sanity_checks", "save_muon_momentum_buffer_in_memory", "compute_grad_norm"]
    zero = dict.fromkeys(names, True) | {"stage": 2, "zeropp_loco_param": {"err_beta": 0.8}}
    zero["offload_optimizer"] = {"device": "cpu", "cpuadam_cores_perc": 0.9}
    for is_float32 in (True, False):
        params = PLAIN["optimizer"]["params"] | {"fp32_optimizer_states": is_float32}
        given = {"zero_optimization": zero, "optimizer": {"params": params}}
        settings, notes = read(PLAIN | given | {"dataloader_drop_last": True})
        needless, unsupported = notes.splitlines()
        assert settings == read(PLAIN)[0]
        assert all(name in needless for name in [*names, "cpuadam_cores_perc"])
        assert "zeropp_loco_param" in unsupported
        assert "fp32_optimizer_states" in (needless if is_float32 else unsupported)


def test_each_auto_that_nothing_settles_is_named_with_what_it_became(read):
    settings, notes = read(STOCK)
    assert settings.engine.compute_dtype is None
    assert "float32" in notes
    assert "engine.compute_dtype=bfloat16" in notes
    keys = ["learning_rate", "adam_b1", "adam_b2", "warmup_steps", "clip_norm", "batch_size"]
    assert all(f"{key}={getattr(settings, key)}" in notes for key in keys)
    assert "engine.micro_batches=1" in notes
    assert "adam_eps" not in notes

    chosen = [f"{key}={getattr(settings, key)}" for key in keys]
    _, notes = read(STOCK, *chosen, "micro_batch_size=2", "engine.compute_dtype=bfloat16")
    assert "auto" not in notes
    assert "float32" not in read(STOCK | {"fp16": {"enabled": True}})[1]
    assert "batch_size=" not in read(STOCK | {"train_micro_batch_size_per_gpu": 2})[1]
    with pytest.warns(UserWarning, match="float32"):
        ji.load_config(STOCK)


def test_a_clip_that_the_file_does_not_ask_for_is_named(read):
    unclipped = {key: x for key, x in PLAIN.items() if key != "gradient_clipping"}
    settings, notes = read(unclipped)
    assert settings.clip_norm == 1
    assert "gradient_clipping" in notes
    assert "clip_norm=0" in notes
    assert read(unclipped, "clip_norm=0")[1] == read(PLAIN | {"gradient_clipping": 0})[1] == ""


@pytest.mark.parametrize("text", ["1e4", "1E+4", "10000.0", "10_000", "0.1e5"])
def test_a_whole_number_may_be_written_as_a_float(text):
    keys = ["steps", "seed", "engine.delayed_update_after"]
    found = parse("train", [*(f"{key}={text}" for key in keys), "engine.delayed_update=true"])
    assert repr([found.steps, found.seed, found.engine.delayed_update_after]) == repr([10000] * 3)


@pytest.mark.parametrize("text", ["1.5", "1e-1", "inf", "nan", "1e999999999", "10,000", "10.000"])
def test_other_numbers_are_not_rounded(text):
    with pytest.raises(ji.Error, match="Give an integer"):
        parse("train", [f"steps={text}"])


@pytest.mark.filterwarnings("ignore:For your own loop")
def test_every_kind_of_file_takes_whole_floats(tmp_path):
    files = {
        "a.gin": "Config.micro_batches = 1e1",
        "a.py": "def get_config(): return {'engine': {'micro_batches': 1e1}}",
        "a.json": '{"gradient_accumulation_steps": 1e1}',
        "b.json": '{"train_batch_size": 8e1, "train_micro_batch_size_per_gpu": "1"}',
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
        assert repr(ji.load_config(tmp_path / name)) == repr(ji.Config(micro_batches=10))
    with pytest.raises(ji.Error, match="batch_size='many' is not valid"):
        ji.load_config({"train_batch_size": "many", "train_micro_batch_size_per_gpu": 1})
