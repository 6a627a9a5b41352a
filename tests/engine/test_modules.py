"""An NNX module as `params` trains as under `nnx.Optimizer`, and raw keys differ by micro-batch."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jinfinity as ji
from support import problems
from support.problems import features, mlp_loss, on_disk
from support.reference import adamw, assert_close, assert_same_bits, to_numpy

WIDTH = 64


class Rows(nnx.Variable):
    pass


class Frozen(nnx.Variable):
    pass


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(WIDTH, WIDTH, use_bias=False, rngs=rngs)
        self.base = Frozen(jax.random.normal(rngs.params(), (WIDTH, WIDTH)) / 8)
        self.norm = nnx.BatchNorm(WIDTH, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)

    def __call__(self, x):
        return x + self.dropout(jnp.tanh(self.norm(self.linear(x) + x @ self.base[...])))


class Model(nnx.Module):
    """It has batch statistics, dropout, frozen matrices, a counter, a flag and a tied weight."""

    def __init__(self, rngs, is_scanned=False):
        if is_scanned:
            self.stack = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 8))
        self.blocks = nnx.List(Block(rngs) for _ in range(0 if is_scanned else 8))
        self.first, self.last = (nnx.Linear(WIDTH, WIDTH, rngs=rngs) for _ in range(2))
        self.last.kernel = self.first.kernel
        self.rows, self.has_run = Rows(jnp.int32(0)), Rows(jnp.int32(0))

    def __call__(self, x):
        self.rows[...] += len(x)
        self.has_run[...] = jnp.int32(1)
        x = self.first(x)
        for block in self.blocks:
            x = block(x)
        if not self.blocks:
            layer = nnx.remat(lambda x, block: block(x))
            x = nnx.scan(layer, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, self.stack)
        return self.last(x)


def build(is_scanned=False):
    return Model(nnx.Rngs(0), is_scanned)


def loss_fn(model, x):
    return jnp.square(model(x) - x).mean()


def batch(step):
    return 3 * features(step, (8, WIDTH))


def config_for(folder, **settings):
    return on_disk(folder, 17 * WIDTH * WIDTH * 4, **settings)


def values(model):
    return to_numpy(nnx.to_pure_dict(nnx.state(model)))


@nnx.jit
def plain_step(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(loss_fn)(model, x)
    optimizer.update(model, gradients)
    return loss


@pytest.mark.parametrize(
    ("is_scanned", "is_lazy", "devices"),
    [
        (False, False, 1),
        (True, True, 1),
        pytest.param(True, False, 2, marks=pytest.mark.exhaustive),
    ],
)
def test_a_module_follows_nnx_optimizer(is_scanned, is_lazy, devices, tmp_path):
    model, make = build(is_scanned), functools.partial(build, is_scanned)
    optimizer = nnx.Optimizer(model, adamw(clip=True), wrt=nnx.Param)
    given = make if is_lazy else make()
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("data",))
    with ji.Engine(loss_fn, given, adamw(clip=True), config_for(tmp_path), mesh=mesh) as engine:
        for step in range(3):
            assert_close(engine.step(batch(step)).loss, plain_step(model, optimizer, batch(step)))
        assert_close(values(engine.params), values(model))
        moments = (jax.tree.leaves(to_numpy(x.opt_state)) for x in (engine, optimizer))
        assert_close(*moments)

        def evaluate(model, x):
            model.eval()
            return model(x)

        assert_close(engine.apply(evaluate, batch(9)), evaluate(nnx.clone(model), batch(9)), 1e-4)
        assert_close(values(engine.params), values(model))
    assert_same_bits(values(make() if is_lazy else given), values(make()))


class Small(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.norm = nnx.BatchNorm(WIDTH, momentum=0.5, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        self.rows, self.has_run = Rows(jnp.int32(0)), Rows(jnp.int32(0))


def small_loss(model, x):
    model.rows[...] += len(x)
    model.has_run[...] = jnp.int32(1)
    mask = model.dropout(jnp.ones(WIDTH))
    return jnp.square(model.norm(x) * mask - 1).mean(), mask


def test_micro_batches_start_from_the_steps_state_with_keys_of_their_own(tmp_path):
    config = ji.Config(micro_batches=2, nvme_dir=tmp_path, param_tier="nvme")
    mean, masks = np.zeros(WIDTH, "f"), []
    with ji.Engine(small_loss, Small(), adamw(), config, has_aux=True) as engine:
        for step in range(3):
            masks += list(np.asarray(engine.step(x := batch(step), weights=[1, 3]).aux))
            mean = (mean + x[:4].mean(0) / 4 + x[4:].mean(0) * 3 / 4) / 2
        model = engine.params
        assert_close(model.norm.mean[...], mean)
        assert (int(model.rows[...]), int(model.has_run[...])) == (24, 1)
    assert len({mask.tobytes() for mask in masks}) == 6


def test_variables_are_checkpointed_and_can_be_set(tmp_path):
    def make(params):
        config = ji.Config(micro_batches=2, compute_dtype="bfloat16")
        return ji.Engine(small_loss, params, adamw(), config, has_aux=True)

    with make(Small()) as first, make(Small) as second:
        first.step(batch(0))
        first.save(tmp_path, wait=False)
        first.step(batch(1))
        first.save(tmp_path)
        second.restore(tmp_path, step=1)
        second.step(batch(1))
        assert_same_bits(values(second.params), values(first.params))
        assert first.params.norm.var.dtype == np.float32

        first.params.rows[...] = 100
        first.params.eval()
        assert (first.step(batch(2)).aux == 1).all()
        assert_same_bits(first.params.norm.var[...], second.params.norm.var[...])
        assert int(first.params.rows[...]) == 108
        first.params = Small()
        assert_same_bits(first.step(batch(0)).aux, make(Small()).step(batch(0)).aux)


@pytest.mark.parametrize("written_for", ["module", "state"])
def test_a_mask_may_be_written_for_the_module_or_for_its_state(written_for):
    model = nnx.Linear(3, 3, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    mask = jax.tree.map(
        lambda x: x.ndim > 1, model if written_for == "module" else nnx.state(model)
    )
    optimizer = optax.chain(optax.add_decayed_weights(0.5, lambda _: mask), optax.sgd(1.0))
    with ji.Engine(lambda model, x: x, model, optimizer) as engine:
        engine.step(0.0)
        assert_close(values(engine.params), {"bias": model.bias[...], "kernel": model.kernel / 2})


def test_changes_that_cannot_be_kept_are_not_silent():
    def sows(model, x):
        model.peak = nnx.Intermediate(x.max())
        model.norm.scale[...] *= 2
        return small_loss(model, x)[0]

    def grows(model, x):
        model.rows.set_value(x)
        return x.sum()

    with ji.Engine(sows, Small(), adamw()) as engine, pytest.warns(match="peak.*norm/scale"):
        engine.step(batch(0))
    with ji.Engine(grows, Small(), adamw()) as engine, pytest.raises(ji.Error, match="turns rows"):
        engine.step(batch(0))


def test_a_released_checkpoint_with_moments_for_batch_statistics_restores():
    rngs, x = nnx.Rngs(0), np.arange(8, dtype="f").reshape(4, 2)
    model = nnx.Sequential(nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs))
    with ji.Engine(lambda model, x: (model(x) * x).mean(), model, optax.adam(0.1)) as engine:
        assert engine.restore(Path(__file__).parents[1] / "fixtures/released/module") == 1
        gradients = nnx.grad(lambda model: (model(x) * x).mean())(model)
        expected = [gradient / 10 for gradient in jax.tree.leaves(gradients)]
        assert_close(jax.tree.leaves(to_numpy(engine.opt_state[0].mu)), expected)
        assert np.isfinite(engine.step(x).loss)


def test_a_plan_takes_an_abstract_module(tmp_path):
    config = config_for(tmp_path, micro_batches=2)
    plans = (ji.plan(loss_fn, x, adamw(), config, batch(0)) for x in (nnx.eval_shape(build), build))
    assert len({plan.nvme_bytes for plan in plans}) == 1


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_raw_keys_are_folded_like_typed_ones(impl):
    def noisy(params, x, keys, sizes):
        def body(x, key):
            return x + jax.random.normal(jax.random.wrap_key_data(key, impl=impl), x.shape), None

        noise, _ = jax.lax.scan(jax.checkpoint(body), jnp.zeros_like(x), keys["stack"][1:])
        return mlp_loss(params, x + noise), (noise + jax.random.normal(keys["one"]), sizes)

    def folded(keys, index):
        stack = jax.random.wrap_key_data(keys["stack"], impl=impl)
        stack = jax.vmap(jax.random.fold_in, (0, None))(stack, index)
        return {"one": jax.random.fold_in(keys["one"], index), "stack": jax.random.key_data(stack)}

    stack = jax.random.key_data(jax.random.split(jax.random.key(1, impl=impl), 3))
    keys, sizes = {"one": jax.random.PRNGKey(0), "stack": np.asarray(stack)}, np.uint32([3, 4])
    params, x = problems.mlp(layers=1).init(), features(0)
    parts = [noisy(params, x[2 * i : 2 * i + 2], folded(keys, i), sizes)[1] for i in (0, 1)]
    with ji.Engine(noisy, params, adamw(), ji.Config(micro_batches=2), has_aux=True) as engine:
        assert_close(engine.step(x, keys, sizes).aux, jax.tree.map(lambda *x: np.stack(x), *parts))


def test_a_key_made_from_a_shared_seed_gets_a_warning():
    def noisy(w, x, step):
        return (w * x * jax.random.normal(jax.random.fold_in(jax.random.key(0), step))).sum()

    engine = ji.Engine(noisy, np.float32(1), adamw(), ji.Config(micro_batches=2))
    with engine, pytest.warns(match="same random numbers.*test_modules.py"):
        engine.step(np.ones(2, "f"), 0)
