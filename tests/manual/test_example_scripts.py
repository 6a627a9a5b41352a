"""The scripts in examples/ run, and do what they say."""

import math
import re
import runpy
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from support import hf_models

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(name):
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def test_every_example_is_tested():
    tested = set(re.findall(r'run\("(\w+\.py)"\)', Path(__file__).read_text()))
    assert {path.name for path in EXAMPLES.glob("*.py")} == tested


def test_the_linen_loop_goes_on_as_the_jitted_one_would():
    names = run("linen_train_state.py")
    state = names["state"]
    for step in range(10, 30):
        state.opt_state.hyperparams["learning_rate"] = jnp.float32(3e-3 if step < 20 else 3e-4)
        state, loss = names["train_step"](state, names["batch_at"](step), jax.random.key(step))
    assert float(names["loss"]) == pytest.approx(float(loss), rel=1e-3)
    assert names["engine"].stats().nvme.written_bytes


def test_the_module_learns_and_is_restored_with_its_statistics():
    names = run("nnx_module.py")
    assert names["score"] > 0.7
    assert names["variance"] != pytest.approx(1, abs=0.01)


def test_dpo_follows_a_plain_loop(tmp_path, monkeypatch, capsys):
    sizes = hf_models.LLAMA | {"hidden_size": 128, "intermediate_size": 256}
    folder = hf_models.save(tmp_path / "model", sizes, hf_models.random_tensors(sizes))
    monkeypatch.setattr(sys, "argv", ["dpo.py", str(folder), str(tmp_path), "600KiB"])
    names = run("dpo.py")
    printed = list(map(float, re.findall(r"loss (\S+)", capsys.readouterr().out)))

    policy = reference = jax.tree.map(np.asarray, names["reference"])
    optimizer, expected = optax.adamw(1e-5), []
    state, differentiate = optimizer.init(policy), jax.jit(jax.value_and_grad(names["loss_fn"]))
    for step in range(3):
        loss, gradients = differentiate(policy, names["batch_at"](step), reference)
        updates, state = jax.jit(optimizer.update)(gradients, state, policy)
        policy = jax.jit(optax.apply_updates)(policy, updates)
        expected.append(float(loss))
    assert printed == pytest.approx(expected, abs=1e-4)
    assert printed[0] == pytest.approx(math.log(2), abs=1e-4) != printed[-1]
