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
from support.reference import Problem, adamw, assert_close, assert_same_bits, resident, to_numpy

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


def test_rngs_and_modules_among_the_arguments_change_as_under_nnx_jit():
    def draw(w, x, rngs, other):
        return w * small_loss(other, x)[0], rngs.normal(())

    given, plain = ((nnx.Rngs(1), Small()) for _ in range(2))
    with ji.Engine(draw, np.float32(1), optax.sgd(0.0), has_aux=True) as engine:
        for step in range(2):
            result = engine.step(batch(step), *given)
            assert_close((result.loss, result.aux), draw(1.0, batch(step), *plain))
        for _ in range(2):
            drawn = engine.apply(lambda _, rngs: rngs.normal(()), rngs=given[0])
            assert_close(drawn, plain[0].normal(()))
    assert_close(values(given), values(plain))


def test_counters_in_scans_and_in_arguments_advance_by_every_micro_batch():
    def count(x, layer):
        layer["rows"][...] += len(x)
        layer["routed"][...] = layer["routed"][...].at[x.argmax(1) % 2].add(1)
        return x

    def loss_fn(model, x, other):
        other.rows[...] += len(x)
        return nnx.scan(count, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(x, model).sum()

    model = nnx.Dict(rows=Rows(np.zeros(3, "i")), routed=Rows(np.zeros((3, 2), "i")))
    with ji.Engine(loss_fn, model, adamw(), ji.Config(micro_batches=2)) as engine:
        engine.step(batch(0), other := Small())
        assert engine.params["rows"][...].tolist() == [8] * 3
        assert engine.params["routed"][...].sum(1).tolist() == [8] * 3
    assert other.rows[...] == 8


def test_switching_between_train_and_eval_traces_each_once():
    def traced(model, x):
        modes.append(model.deterministic)
        return model(x).sum()

    modes = []
    with ji.Engine(traced, nnx.Dropout(0.5, rngs=nnx.Rngs(0)), adamw()) as engine:
        engine.step(batch(0))
        modes.clear()
        for _ in range(2):
            engine.params.eval()
            assert_close(engine.apply(traced, batch(0)), batch(0).sum())
            engine.params.train()
            assert engine.step(batch(0)).loss != pytest.approx(batch(0).sum())
    assert modes == [True]


@pytest.mark.parametrize("make", [Small, lambda: nnx.LayerNorm(WIDTH, rngs=nnx.Rngs(0))])
def test_the_state_of_an_nnx_optimizer_is_adopted(make):
    optimizer = nnx.Optimizer(make(), optax.chain(adamw(), optax.add_noise(1, 1, 0)), wrt=nnx.Param)
    moments = jax.tree.map(lambda x: x + 1, optimizer.opt_state[0])
    state = moments, optimizer.opt_state[1]
    with ji.Engine(small_loss, make(), optimizer.tx, opt_state=state) as engine:
        assert_same_bits(*(jax.tree.leaves(to_numpy(x)) for x in (engine.opt_state, state)))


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
    with pytest.warns(match="share a variable.*nnx.Dict"):
        ji.Engine(grows, [model := Small(), model.norm], adamw()).close()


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


def test_dropout_with_a_raw_key_follows_a_plain_loop_from_disk(tmp_path):
    def dropped(params, x, key):
        return mlp_loss(params, x * jax.random.bernoulli(key, 0.5, x.shape))

    def accumulated(params, x, key):
        halves = enumerate(jnp.split(x, 2))
        return sum(dropped(params, half, jax.random.fold_in(key, i)) for i, half in halves) / 2

    def arguments(step):
        return batch(step), jax.random.PRNGKey(step)

    problem = Problem(accumulated, problems.mlp(layers=10, width=WIDTH).init, arguments)
    config = on_disk(tmp_path, problem.weight_bytes, micro_batches=2)
    with ji.Engine(dropped, problem.init, adamw(), config) as engine:
        for step in range(3):
            engine.step(*arguments(step))
        assert_close(to_numpy(engine.params), resident(problem, adamw(), 3).params)
