"""Tokens of -100, and other tokens that a model lacks."""

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jinfinity as ji
from jinfinity.models.hf import pretrained
from jinfinity.models.hf.config import HFConfig
from support.hf_models import GPT2, LLAMA
from support.reference import assert_close

T5 = {"model_type": "t5", "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}
SHAPE = {"vocab_size": 4096, "num_hidden_layers": 1, "n_layer": 1}
ROWS = np.random.default_rng(0).integers(0, 50, (3, 9), np.int32)
PADDED = np.where(np.arange(9) < np.array([[9], [4], [1]]), ROWS, -100)
FAMILIES = [
    pytest.param(LLAMA, id="llama"),
    pytest.param(GPT2, id="gpt2", marks=pytest.mark.exhaustive),
]


def build(config):
    return pretrained.build(HFConfig(config | SHAPE, "test"), seed=0)


def changed(row, column, token):
    tokens = ROWS.copy()
    tokens[row, column] = token
    return tokens


@pytest.mark.parametrize("config", FAMILIES)
def test_padding_is_left_out_of_the_mean_and_other_gaps_are_nan(config):
    graphdef, params = nnx.split(build(config))

    def plain(params):
        logits = nnx.merge(graphdef, params)(ROWS[:, :-1])
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, ROWS[:, 1:])
        return losses[PADDED[:, 1:] != -100].mean()

    ours = jax.jit(jax.value_and_grad(lambda p, x: nnx.merge(graphdef, p).loss(x)))
    assert_close(ours(params, PADDED), jax.jit(jax.value_and_grad(plain))(params))
    for column, token in [(0, -100), (4, -1), (7, -100), (0, 4096), (8, 4096)]:
        assert np.isnan(ours(params, changed(1, column, token))[0])
    # As in PyTorch, a mean over nothing is NaN, and has no gradient.
    loss, grads = ours(params, np.full_like(ROWS, -100))
    assert np.isnan(loss)
    assert not any(np.any(x) for x in jax.tree.leaves(grads))


@pytest.mark.parametrize("config", [*FAMILIES, pytest.param(T5, id="t5")])
def test_logits_are_right_before_padding_and_nan_after_a_gap(config):
    model = build(config)
    logits = jax.jit((lambda x: model(ROWS, x)) if model.has_encoder else lambda x: model(x))
    np.testing.assert_array_equal(logits(PADDED)[PADDED >= 0], logits(ROWS)[PADDED >= 0])
    assert np.isnan(logits(changed(1, 3, -100))[1, 4:]).all()
    if model.has_encoder:
        # An encoder would attend to its padding.
        assert np.isnan(jax.jit(lambda x: model(x, ROWS))(PADDED)[1]).all()


@pytest.mark.parametrize(("token", "words"), [(-100, "end of a row"), (4096, "0 to 4095")])
def test_tokens_in_numpy_are_refused_with_the_cause(token, words):
    model = pretrained.abstract_model(HFConfig(LLAMA | SHAPE, "test"))
    with pytest.raises(ji.Error, match=words):
        model.loss(changed(1, 3, token))


@pytest.mark.exhaustive
def test_the_engine_gives_the_same_with_a_tiled_embedding_and_micro_batches():
    graphdef, params = nnx.split(build(LLAMA))

    def loss_fn(params, tokens):
        return nnx.merge(graphdef, params).loss(tokens)

    config = ji.Config(device_memory="1MiB", micro_batches=3)
    with ji.Engine(loss_fn, params, optax.sgd(0), config) as engine:
        found = engine.step(PADDED, weights=(PADDED[:, 1:] >= 0).sum(1)).loss
        np.testing.assert_allclose(found, jax.jit(loss_fn)(params, PADDED), rtol=1e-5)
        assert np.isnan(engine.apply(loss_fn, changed(1, 3, -100)))
