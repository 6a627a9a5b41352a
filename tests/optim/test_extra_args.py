"""An optimizer gets the step's loss and the caller's keywords, as it would in a plain loop."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from emulator import Emulator
from jax.sharding import Mesh

import jinfinity as ji
from jinfinity.compiler.cache_keys import CacheKeys
from jinfinity.optim.splitting import split_optimizer
from jinfinity.planning.hardware import NAMED
from jinfinity.planning.search import PlanSearch
from support import problems
from support.optimizers import ALL, EPS
from support.problems import features
from support.reference import assert_close, to_numpy

MLP = problems.mlp(layers=8, rows=6)
PARAMS = [{"w": features(i, (32, 32)) / 6, "b": features(9 + i, (32,)) / 6} for i in range(8)]
SCALAR = jax.ShapeDtypeStruct((), np.float32)
PLATEAU = optax.chain(
    optax.adam(1e-2, **EPS), optax.contrib.reduce_on_plateau(0.5, patience=1, rtol=0.5)
)
exhaustive = pytest.mark.exhaustive


def custom(update):
    """SGD with momentum, whose updates then pass through `update(updates, **keywords)`."""
    inner = optax.sgd(0.1, 0.9)

    def wrapped(gradients, state, params=None, **keywords):
        updates, state = inner.update(gradients, state, params)
        return update(updates, **keywords), state

    return optax.GradientTransformationExtraArgs(inner.init, wrapped)


def by_layer(updates, *, rates):
    return [optax.tree.scale(rates[i], layer) for i, layer in enumerate(updates)]


def plain(optimizer, keywords, *, has_value=True, weights=(1,), is_delayed=False):
    """A plain loop, with one step for each of `keywords`."""

    def loss_fn(params, x):
        pairs = zip(weights, jnp.split(x, len(weights)), strict=True)
        return sum(w * MLP.loss_fn(params, rows) for w, rows in pairs if w) / sum(weights)

    @jax.jit
    def step(params, used, state, x, given):
        loss, gradients = jax.value_and_grad(loss_fn)(used, x)
        given = ({"value": loss} if has_value else {}) | given
        updates, state = optimizer.update(gradients, state, params, **given)
        return optax.apply_updates(params, updates), state

    params, previous, state = PARAMS, PARAMS, optimizer.init(PARAMS)
    for index, given in enumerate(keywords):
        used, previous = previous if is_delayed else params, params
        params, state = step(params, used, state, *MLP.arguments(index), given)
    return to_numpy((params, state))


@pytest.fixture
def on_disk(tmp_path):
    def engine(optimizer, mesh=None, **settings):
        tiers = {"param_tier": "nvme", "optimizer_tier": "nvme", "nvme_dir": tmp_path}
        config = ji.Config(device_memory=8 * 33 * 32 * 4 // 2, **tiers, **settings)
        return ji.Engine(MLP.loss_fn, PARAMS, optimizer, config, mesh=mesh)

    return engine


def train(engine, keywords, first=0, **options):
    for index, given in enumerate(keywords, first):
        engine.step(*MLP.arguments(index), extra_args=given, **options)
    return to_numpy((engine.params, engine.opt_state))


@pytest.mark.parametrize(
    "optimizer",
    [
        pytest.param(optax.polyak_sgd(10.0, 0.1), id="polyak", marks=exhaustive),
        pytest.param(optax.contrib.momo(10.0), id="momo", marks=exhaustive),
        pytest.param(optax.contrib.momo_adam(**EPS), id="momo adam", marks=exhaustive),
        pytest.param(optax.MultiSteps(PLATEAU, 2), id="multi steps", marks=exhaustive),
    ],
)
def test_the_loss_is_passed_as_value(optimizer, on_disk):
    with on_disk(optimizer) as engine:
        assert_close(train(engine, [None] * 3), plain(optimizer, [{}] * 3))


def test_a_value_on_some_steps_needs_no_second_plan_nor_a_stored_gradient(on_disk, monkeypatch):
    plans, fit = [], PlanSearch.fit
    monkeypatch.setattr(PlanSearch, "fit", lambda *args: plans.append(fit(*args)) or plans[-1])
    keywords = [{}, {"value": 0.01}, {}, {"value": np.float16(0.001)}, {}]
    with on_disk(PLATEAU) as engine:
        actual = train(engine, keywords)
    assert_close(actual, plain(PLATEAU, keywords))
    assert actual[1][1].scale == 0.25
    (plan,) = plans
    assert not plan.work.stored_gradients
    assert all(update.adam is not None for update in plan.work.optimizer.leaves)


@pytest.mark.parametrize(
    ("devices", "weights", "is_delayed"),
    [(1, (1, 0, 3), False), pytest.param(2, (2, 1, 0), True, marks=exhaustive)],
)
def test_the_value_is_the_weighted_mean_of_the_micro_batches(devices, weights, is_delayed, on_disk):
    optimizer = custom(lambda updates, value: optax.tree.scale(value, updates))
    mesh = Mesh(jax.devices()[:devices], ("data",))
    with on_disk(optimizer, mesh, micro_batches=3, delayed_update=is_delayed) as engine:
        actual = train(engine, [None] * 3, weights=weights)
    assert_close(actual, plain(optimizer, [{}] * 3, weights=weights, is_delayed=is_delayed))


@exhaustive
def test_the_loss_crosses_an_emulated_link_to_an_update_on_the_device(on_disk):
    def by_row(updates, value):
        return jax.tree.map(lambda x: x * value * np.linspace(0, 1, 32, dtype=np.float32), updates)

    with Emulator(NAMED["a3-highgpu-1g"]).installed(), on_disk(custom(by_row)) as engine:
        actual = train(engine, [None] * 3)
        assert engine._state.plan.placement.on_device
    assert_close(actual, plain(custom(by_row), [{}] * 3))


def test_the_value_is_not_scaled_in_float16():
    config = ji.Config(compute_dtype="float16")
    with ji.Engine(lambda w, x: (w * x).sum() / 8, np.ones(3, np.float32), PLATEAU, config) as e:
        loss = e.step(np.float16([1, 2, 3])).loss
        assert float(e.opt_state[1].best_value) == loss == 0.75


def test_keywords_may_be_required_and_may_change_their_shapes(on_disk, tmp_path):
    optimizer = optax.chain(optax.clip_by_global_norm(0.1), custom(by_layer))
    rates = [features(0, (8,)), features(1, (8,)), features(2, (9,)), features(3, (8,))]
    keywords = [{"rates": x} for x in rates]
    with on_disk(optimizer) as engine:
        with pytest.raises(ji.Error, match=r"needs rates\. .*extra_args=\{'rates': \.\.\.\}"):
            engine.step(*MLP.arguments(0))
        train(engine, keywords[:1])
        engine.save(tmp_path / "saved")
    with on_disk(optimizer) as engine:
        engine.restore(tmp_path / "saved")
        actual = train(engine, keywords[1:], 1)
    assert_close(actual, plain(optimizer, keywords, has_value=False))


@exhaustive
def test_a_keyword_may_be_a_random_key_a_flag_or_a_pytree(on_disk):
    def noisy(updates, **given):
        noise = jax.random.uniform(given["key"], minval=given["bounds"][0])
        return optax.tree.scale(jnp.where(given["is_on"], noise, 1), updates)

    keywords = [{"key": jax.random.key(i), "is_on": i != 1, "bounds": [i / 4]} for i in range(3)]
    with on_disk(custom(noisy)) as engine:
        assert_close(train(engine, keywords), plain(custom(noisy), keywords))


def test_a_change_that_the_layout_cannot_follow_is_refused_until_a_restore(tmp_path):
    def clip(updates, mode="off", **_):
        return optax.tree.scale(1 / optax.tree.norm(updates) if mode == "unit" else 1, updates)

    with ji.Engine(lambda w, x: w @ x, np.zeros(2, np.float32), custom(clip)) as engine:
        x = np.float32([3, 4])
        engine.step(x)
        with pytest.raises(ji.Error, match="save and restore"):
            engine.step(x, extra_args={"mode": "unit"})
        engine.save(tmp_path)
        engine.restore(tmp_path)
        engine.step(x, extra_args={"mode": "unit"})
        assert_close(to_numpy(engine.params), -0.1 * x - x / 5)


@pytest.mark.parametrize(
    ("optimizer", "name"),
    [
        (optax.lbfgs(), "value_fn"),
        (optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(5)), "value_fn"),
        (optax.contrib.sam(optax.sgd(1.0), optax.sgd(1.0), opaque_mode=True), "grad_fn"),
        (optax.contrib.sophia(1.0), "obj_fn"),
        (custom(lambda updates, *, grad, **_: grad), "grad"),
    ],
)
def test_what_needs_the_model_is_refused_by_the_constructor(optimizer, name):
    with pytest.raises(ji.Error, match=rf"takes (a function, )?{name}, .*polyak_sgd") as refusal:
        ji.Engine(MLP.loss_fn, PARAMS[:1], optimizer)
    assert "jax.jit" not in str(refusal.value)


@pytest.mark.parametrize(
    ("optimizer", "extra_args", "message"),
    [
        (PLATEAU, {"value_fn": jnp.sum}, "takes a function, value_fn"),
        (PLATEAU, {"previous": PARAMS[:1]}, "previous, which is shaped like the weights"),
        (PLATEAU, {"table": np.zeros(70_000)}, "at most 65536"),
        (PLATEAU, {"x": object()}, "x in extra_args is a object"),
        (PLATEAU, [1.0], "must map keywords"),
        (optax.scale(-1), {"value": 1.0}, "takes no argument value"),
        (optax.scale(-1), {"rate": 1.0}, "takes no argument rate"),
    ],
)
def test_bad_arguments_are_refused_before_the_step(optimizer, extra_args, message):
    with ji.Engine(MLP.loss_fn, PARAMS[:1], optimizer) as engine:
        with pytest.raises(ji.Error, match=message):
            engine.step(features(0), extra_args=extra_args)
        assert engine.step_count == 0


def test_an_optimizer_that_ignores_the_value_is_split_as_without_it():
    keys, optimizer = CacheKeys(derivatives=False), ALL["clipped"]
    offered = split_optimizer(optimizer, PARAMS[:1], extra_args={"value": SCALAR})
    assert not offered.arguments
    assert keys.graph(offered.shared) == keys.graph(split_optimizer(optimizer, PARAMS[:1]).shared)


def test_an_inner_product_is_taken_in_chunks():
    program = split_optimizer(optax.contrib.momo(), PARAMS[:1], extra_args={"value": SCALAR})
    assert not any(update.whole_for for update in program.leaves)


def test_a_plan_assumes_scalars_and_says_how_to_give_it_arrays():
    def plan(optimizer):
        return ji.plan(MLP.loss_fn, PARAMS[:1], optimizer, ji.Config(), features(0))

    assert plan(optax.chain(PLATEAU, custom(lambda x, rate, **_: optax.tree.scale(rate, x))))
    optimizer = custom(by_layer)
    with pytest.raises(ji.Error, match=r"scalar for rates.*functools\.partial"):
        plan(optimizer)
    update = functools.partial(optimizer.update, rates=np.ones(1))
    assert plan(optax.GradientTransformationExtraArgs(optimizer.init, update))
