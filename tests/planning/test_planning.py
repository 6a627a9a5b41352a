"""Plans: what they say, and how they scale."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jinfinity as ji
from jinfinity.planning.actions import Run
from support import problems
from support.problems import features, normal
from support.reference import (
    Problem,
    adamw,
    assert_close,
    assert_same_run,
    resident,
    streamed,
    to_numpy,
)

GiB = 1 << 30


def test_a_model_far_beyond_this_machine_is_planned_from_shapes():
    layer = {
        "w": jax.ShapeDtypeStruct((16384, 16384), np.float32),
        "b": jax.ShapeDtypeStruct((16384,), np.float32),
    }
    batch = jax.ShapeDtypeStruct((4096, 16384), np.float32)
    config = ji.Config(device_memory="16GiB", host_memory="48GiB", nvme_dir="/no/such/disk")
    plan = ji.plan(problems.mlp_loss, [layer] * 500, adamw(), config, batch)
    assert 8 * GiB < plan.device_bytes <= 16 * GiB
    assert 40 * GiB < plan.host_bytes <= 48 * GiB
    assert (1500 - 64) * GiB < plan.nvme_bytes < (1501 + 500 / 4) * GiB
    assert plan._facts.distinct_stages <= 4


def test_layers_that_differ_only_in_literals_share_an_executable():
    def loss_fn(params, x, key):
        for i, layer in enumerate(params):
            noise = jax.random.normal(jax.random.fold_in(key, i), x.shape)
            x = problems.mlp_apply([layer], x + noise) / (2.0 + i)
        return x.mean()

    problem, config = problems.mlp(layers=20, width=60), ji.Config(device_memory=100_000)
    plan = ji.plan(loss_fn, problem.init, adamw(), config, *problem.arguments(0), jax.random.key(0))
    assert (plan._facts.stages, plan._facts.distinct_stages) == (21, 3)


def scanned(layers):
    def loss_fn(params, x):
        return jnp.square(
            jax.lax.scan(lambda x, w: (x + jnp.tanh(x @ w) / 16, None), x, params)[0]
        ).mean()

    return Problem(
        loss_fn, lambda: normal(0, layers, 60, 60), lambda step: (features(step, (64, 60)),)
    )


def test_the_device_peak_is_flat_in_depth_with_activations_offloaded(device):
    tiers = dict.fromkeys(("param_tier", "optimizer_tier", "activation_tier"), "host")
    config = ji.Config(device_memory=190_000, **tiers)
    planned = []
    for problem in map(scanned, (4, 64)):
        arguments = (problem.loss_fn, problem.init, adamw(), config)
        planned.append(ji.plan(*arguments, *problem.arguments(0)).device_bytes)
        with ji.Engine(*arguments, mesh=device.mesh) as engine:
            engine.step(*problem.arguments(0))
        assert device.peak_bytes <= planned[-1]
    # The 64 layers' saved activations alone are five times the budget.
    assert planned[1] <= 1.05 * planned[0]


def test_auto_offloads_the_activations_that_do_not_fit(tmp_path):
    problem = scanned(64)
    run = streamed(
        problem, adamw(), 2, device_memory=300_000, host_memory=300_000, nvme_dir=tmp_path
    )
    assert_same_run(run, resident(problem, adamw(), 2))
    assert any(event.name.startswith("read activation") for event in run.stats.events)


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_spare_device_memory_keeps_products_in_place_of_recomputing(micro_batches, device):
    problem, flops = problems.mlp(layers=12, width=64, rows=16), []
    tiers = {"param_tier": "host", "optimizer_tier": "host", "micro_batches": micro_batches}
    for activations in ("host", "auto"):
        config = ji.Config(device_memory=420_000, activation_tier=activations, **tiers)
        with ji.Engine(problem.loss_fn, problem.init, adamw(), config, mesh=device.mesh) as engine:
            engine.step(*problem.arguments(0))
            assert_close(to_numpy(engine.params), resident(problem, adamw(), 1).params)
            runs = (x for x in engine._state.plan.steady.actions if isinstance(x, Run))
            flops.append(sum(run.executable.cost.flops for run in runs) / (2 * 16 * 64 * 64))
    # Three products a layer, less the first one's for the batch.
    assert flops[0] > flops[1] == 3 * 12 - 1
    assert device.peak_bytes <= 420_000
