"""Unchanged optax chains are split correctly, and only true AdamW reaches the native kernel."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import problems
import pytest
from problems import features, normal
from reference import (
    Problem,
    assert_close,
    assert_same_bits,
    assert_same_run,
    resident,
    streamed,
    to_numpy,
)

import jinfinity as ji
from jinfinity import _native

SCHEDULE = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, 2, 6)
EPS = {"eps": 1e-4}


def matrices(params):
    return jax.tree.map(lambda x: x.ndim > 1, params)


NATIVE = {
    "adam": optax.adam(1e-2, **EPS),
    "adamw": optax.adamw(1e-2, b1=0.8, b2=0.9, weight_decay=0.3, **EPS),
    "scheduled": optax.adamw(SCHEDULE, weight_decay=SCHEDULE, **EPS),
    "masked decay": optax.adamw(1e-2, weight_decay=0.5, mask=matrices, **EPS),
    "eps_root": optax.adamw(1e-2, eps_root=1e-3, **EPS),
    "injected": optax.inject_hyperparams(optax.adamw)(SCHEDULE, **EPS),
    "scaled and clipped": optax.chain(
        optax.scale(3.0), optax.clip_by_global_norm(0.1), optax.adam(1e-2, **EPS)
    ),
    "never clipped": optax.chain(optax.clip_by_global_norm(1e3), optax.adamw(1e-2, **EPS)),
    "by hand": optax.chain(
        optax.scale_by_adam(**EPS), optax.scale_by_schedule(SCHEDULE), optax.scale(-1)
    ),
}
OTHERS = {
    "sgd": optax.sgd(0.1),
    "momentum": optax.chain(
        optax.clip_by_global_norm(0.1), optax.sgd(SCHEDULE, 0.9, nesterov=True)
    ),
    "nadamw": optax.nadamw(1e-2, **EPS),
    "adabelief": optax.adabelief(1e-2, **EPS),
    "adamax": optax.adamax(1e-2, **EPS),
    "amsgrad": optax.amsgrad(1e-2, **EPS),
    "yogi": optax.yogi(1e-2),
    "rmsprop with momentum": optax.rmsprop(1e-3, momentum=0.9, **EPS),
    "clipped by value": optax.chain(optax.clip(0.01), optax.adam(1e-2, **EPS)),
    "decay before adam": optax.chain(optax.add_decayed_weights(0.1), optax.adam(1e-2, **EPS)),
    "clipped update": optax.chain(optax.adam(1e-2, **EPS), optax.clip(5e-3)),
    "if finite": optax.apply_if_finite(optax.adam(1e-2, **EPS), 3),
    "multi steps": optax.MultiSteps(optax.adam(1e-2, **EPS), 2),
    "frozen ahead of momentum": optax.chain(
        optax.freeze([{"w": True, "b": False}] * 3), optax.sgd(0.1, 0.9)
    ),
    "ema": optax.chain(optax.adam(1e-2, **EPS), optax.ema(0.9)),
}


@pytest.fixture
def native_elements(monkeypatch):
    sizes, adamw = [], _native.adamw
    monkeypatch.setattr(
        _native, "adamw", lambda w, *a, **k: (sizes.append(w.size), adamw(w, *a, **k))
    )
    return sizes


@pytest.mark.parametrize("name", NATIVE | OTHERS)
def test_it_tracks_optax_on_the_right_kernel(name, native_elements, tmp_path):
    problem, optimizer = problems.mlp(layers=3), (NATIVE | OTHERS)[name]
    tiers = {"param_tier": "host", "optimizer_tier": "nvme", "nvme_dir": tmp_path}
    run = streamed(problem, optimizer, 5, device_memory=30_000, **tiers)
    assert_same_run(run, resident(problem, optimizer, 5))
    assert 4 * sum(native_elements) == (5 * problem.weight_bytes if name in NATIVE else 0)


@pytest.mark.parametrize("tier", ["device", "host"])
def test_a_step_that_is_not_finite_is_left_to_the_optimizer(tier):
    problem, optimizer = problems.mlp(layers=3), OTHERS["if finite"]
    problem.arguments = lambda step: (features(step) * (np.nan if step == 1 else 1),)
    run, expected = (
        streamed(problem, optimizer, 3, optimizer_tier=tier),
        resident(problem, optimizer, 3),
    )
    assert np.isnan(run.losses.pop(1))
    assert np.isnan(expected.losses.pop(1))
    assert_same_run(run, expected)


def lora():
    def init():
        base = {"w": normal(0, 24, 96, 96), "order": jnp.arange(96)[::-1]}
        return {"frozen": base, "trained": {"a": normal(1, 24, 96, 2), "b": normal(2, 24, 2, 96)}}

    def loss_fn(params, x):
        base, low_rank = params["frozen"], params["trained"]
        merged = base["w"] + low_rank["a"] @ low_rank["b"]
        # A while loop has no reverse derivative, so it only works if frozen leaves get none.
        scale = base["w"][0, 0] / 2
        x = jax.lax.while_loop(lambda x: jnp.abs(x).max() > 1, lambda x: x * scale, x)
        x, _ = jax.lax.scan(
            lambda x, w: (x + jnp.tanh(x @ w)[:, base["order"]] / 8, None), x, merged
        )
        return jnp.square(x - 0.5).mean()

    return Problem(loss_fn, init, lambda step: (features(step, (2, 96)),))


def test_frozen_and_integer_leaves_cost_no_state_gradient_or_write(tmp_path, device):
    problem, adam = lora(), optax.adam(1e-2, **EPS)
    params = to_numpy(jax.jit(problem.init)())
    parts = {"frozen": optax.set_to_zero(), "trained": adam}
    optimizer = optax.partition(parts, {name: name for name in parts})
    only_trained = Problem(
        lambda trained, x: problem.loss_fn({**params, "trained": trained}, x),
        lambda: params["trained"],
        problem.arguments,
    )
    tiers = {"param_tier": "nvme", "optimizer_tier": "nvme", "nvme_dir": tmp_path}
    config = ji.Config(device_memory=400_000, **tiers)
    with ji.Engine(problem.loss_fn, params, optimizer, config, mesh=device.mesh) as engine:
        for step in range(3):
            engine.step(*problem.arguments(step))
        result, stats = to_numpy(engine.params), engine.stats()
    assert_close(result["trained"], resident(only_trained, adam, 3).params)
    assert_same_bits(result["frozen"], params["frozen"])
    assert device.peak_bytes <= 400_000
    assert stats.device.read_bytes < stats.nvme.written_bytes < 3 * params["frozen"]["w"].nbytes
    assert stats.nvme.peak_bytes < 2 * problem.weight_bytes


def test_a_clip_ahead_of_freezing_reads_the_frozen_gradients():
    problem = problems.mlp(layers=3)
    parts = {"w": optax.set_to_zero(), "b": optax.sgd(1.0)}
    partition = optax.partition(parts, [{"w": "w", "b": "b"}] * 3)
    optimizer = optax.chain(optax.clip_by_global_norm(0.01), partition)
    run = streamed(problem, optimizer, 3, device_memory=30_000, optimizer_tier="host")
    assert_same_run(run, resident(problem, optimizer, 3))
