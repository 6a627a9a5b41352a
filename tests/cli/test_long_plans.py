"""`jinfinity plan` on sequences beyond a model's context."""

import json

import pytest

from jinfinity.cli.main import main

MODELS = {
    "gpt2": {"n_embd": 8, "n_head": 1, "n_layer": 1, "n_positions": 8},
    "llama": {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    | {"intermediate_size": 8, "max_position_embeddings": 8},
}


@pytest.mark.parametrize("kind", ["gpt2", pytest.param("llama", marks=pytest.mark.exhaustive)])
def test_a_longer_context_is_planned_with_a_note(kind, tmp_path, capsys):
    config = {"model_type": kind, "vocab_size": 16, **MODELS[kind]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    keys = ["plan", f"model={tmp_path}", "batch_size=1", "devices=1"]
    assert main([*keys, "seq_len=16"]) == 0
    output = capsys.readouterr().out
    assert "seq_len=16 is beyond the model's context of 8" in output
    assert "attention: portable" in output
    assert main([*keys, "seq_len=1000000000"]) == 1
    assert "Set seq_len to 2097152 or less" in capsys.readouterr().err
