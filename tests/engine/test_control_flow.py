"""Loops and branches around the whole model, in `stream` and `apply`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax import lax
from jax.sharding import PartitionSpec as P

import jinfinity as ji
from support.problems import features, normal
from support.reference import assert_close, to_numpy
from support.zoo import DEPTH, WIDTH, layer, listed, score, stacked

VOCABULARY, LENGTH = 20, 6
CASES = {}


def case(fn):
    CASES[fn.__name__] = lambda: (fn, {"layers": stacked(), "table": normal(2, VOCABULARY, WIDTH)})
    return fn


def model(params, x):
    return lax.scan(lambda x, p: (jnp.tanh(layer(x, p)), None), x, params["layers"])[0]


@case
def sampler(params, x, n):
    """With a KV cache, a key, a stop token, and work on the weights before and after."""
    params = jax.tree.map(lambda w: w * 0.9, params)
    table = params["table"] / jnp.linalg.norm(params["table"]) * 20

    def attend(carry, row):
        (x, i), (weights, cache) = carry, row
        cache = cache.at[:, i].set(x[:, :4])
        return (layer(x, weights) + cache.sum((1, 2))[:, None] / 50, i), cache

    def step(state):
        i, tokens, caches, key = state
        (x, _), caches = lax.scan(attend, (table[tokens[:, i]], i), (params["layers"], caches))
        key, use = jax.random.split(key)
        return i + 1, tokens.at[:, i + 1].set(jax.random.categorical(use, x @ table.T)), caches, key

    def goes_on(state):
        return (state[0] < n) & (state[1][:, state[0]] % 7 != 3).any()

    first = (model(params, x) @ table.T).argmax(-1)
    tokens = jnp.zeros((len(x), LENGTH), int).at[:, 0].set(first)
    caches = jnp.zeros((DEPTH, len(x), LENGTH, 4))
    i, tokens, caches, key = lax.while_loop(goes_on, step, (0, tokens, caches, jax.random.key(n)))
    return i, tokens, caches[-1], key, score(table[tokens] @ params["layers"]["w"][3])


@case
def traced_bound(params, x, n):
    return lax.fori_loop(0, n, lambda i, x: model(params, x) + i, x)


@case
def large_state_and_a_value_that_waits(params, x, n):
    def step(i, state):
        return model(params, state[0]), state[1].at[i].set(state[0][0])

    waiting = jnp.tile(x.ravel(), 50)
    x, kept = lax.fori_loop(0, n, step, (x, jnp.zeros((60, WIDTH))))
    return waiting[x.argmax()], kept.sum(1)


def weights_prepared_before_the_loop():
    """With operations that make no view, on leaves that are each small."""

    def fn(params, x, n):
        params = [jnp.sort(w / jnp.linalg.norm(w, axis=0), axis=1) for w in params]

        def step(_, x):
            for w in params:
                x = jnp.tanh(x @ w / 9) + x / 2
            return x

        return lax.fori_loop(0, n, step, x)

    return fn, listed()


@case
def weights_in_the_state(params, x, n):
    step = jax.jit(lambda state: (state[0], model(*state[:2]), state[2] - 1))
    params, x, _ = lax.while_loop(lambda state: state[2] > 0, step, (params, x, n))
    return model(params, x)


@case
def model_in_the_condition(params, x, n):
    return lax.while_loop(lambda s: s[0] + score(model(params, s[1])) < n, _grown, (0, x))


def _grown(state):
    return state[0] + 1, state[1] * 1.5


@case
def rows_that_stop_apart(params, x, n):
    def run(row, stop):
        return lax.while_loop(
            lambda s: s[0] < stop, lambda s: (s[0] + 1, model(params, s[1])), (0, row)
        )

    return jax.vmap(run)(x, n - jnp.arange(len(x)))


@case
def branches_in_nested_loops(params, x, n):
    def inner(i, x):
        branches = [jnp.cos, lambda x: model(params, x), lambda x: -model(params, 2 * x)]
        return lax.switch(i % 3, branches, x)

    return lax.fori_loop(0, n, lambda i, y: lax.fori_loop(0, i + 1, inner, y) + x, x)


@case
def long_scan(params, x, n):
    def step(x, noise):
        return model(params, x / 4 + noise), x[0, :2]

    return lax.scan(step, x, jnp.linspace(0, n, 20), reverse=True)


def linen_while():
    class Sampler(nn.Module):
        @nn.compact
        def __call__(self, x, n):
            def step(module, state):
                x = state[1]
                for i in range(DEPTH):
                    x = jnp.tanh(nn.Dense(WIDTH, name=f"layer{i}", parent=module)(x)) + x / 2
                return state[0] + 1, x

            if self.is_initializing():
                return step(self, (0, x))
            return nn.while_loop(lambda _, state: state[0] < n, step, self, (0, x))

    return Sampler().apply, Sampler().init(jax.random.key(0), features(0, (2, WIDTH)), 1)


def nnx_while():
    keys = jax.random.split(jax.random.key(0), DEPTH)
    make = nnx.vmap(lambda key: nnx.Linear(WIDTH, WIDTH, rngs=nnx.Rngs(key)))
    graphdef, params = nnx.split(make(keys))
    run = nnx.scan(
        lambda x, linear: jnp.tanh(linear(x)) + x / 2, in_axes=(nnx.Carry, 0), out_axes=nnx.Carry
    )

    def sample(params, x, n):
        def step(state):
            return state[0], run(state[1], state[0]), state[2] + 1

        return nnx.while_loop(
            lambda state: state[2] < n, step, (nnx.merge(graphdef, params), x, 0)
        )[1:]

    return sample, params


CASES |= {x.__name__: x for x in (weights_prepared_before_the_loop, linen_while, nnx_while)}
USUAL = ("sampler", "rows_that_stop_apart", "large_state_and_a_value_that_waits")


def on_disk(params, folder, share=0.5):
    budget = int(sum(x.nbytes for x in jax.tree.leaves(params)) * share)
    return ji.Config(
        device_memory=budget, param_tier="nvme", optimizer_tier="nvme", nvme_dir=folder
    )


def assert_follows_jit(run, fn, params, rows=2):
    plain = jax.jit(fn)
    for n in (3, 0, 5):
        x = features(n, (rows, WIDTH))
        assert_close(to_numpy(run(x, n)), to_numpy(plain(params, x, n)))


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in USUAL else pytest.mark.exhaustive) for x in CASES]
)
def test_a_stream_gives_what_jit_gives_within_its_budget(name, device, tmp_path):
    fn, params = CASES[name]()
    config = on_disk(params, tmp_path)
    with ji.stream(fn, params, config, mesh=device.mesh) as forward:
        assert_follows_jit(forward, fn, params)
        assert 0 < device.peak_bytes <= forward.stats().device.peak_bytes <= config.device_memory
        # A long scan is planned once, and not once for each turn.
        assert len(forward._state.plan.work.program.stages) <= 2 * DEPTH


@pytest.mark.exhaustive
@pytest.mark.parametrize("devices", [1, 2])
def test_an_engine_samples_between_its_steps(devices, tmp_path):
    fn, params = CASES["sampler" if devices > 1 else "traced_bound"]()
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("data",))
    loss_fn, config = lambda params, x: score(model(params, x)), on_disk(params, tmp_path)
    with ji.Engine(loss_fn, params, optax.sgd(0.5), config, mesh=mesh) as engine:
        for step in range(2):
            assert_follows_jit(lambda *args: engine.apply(fn, *args), fn, params)
            engine.step(x := features(step, (2, WIDTH)))
            params = jax.tree.map(lambda w, g: w - g / 2, params, jax.grad(loss_fn)(params, x))
        assert engine.stats().device.peak_bytes <= config.device_memory


@pytest.mark.parametrize(("host_memory", "reads"), [("8MiB", 1), (100_000, 4)])
def test_a_loop_stays_in_one_stage_if_it_can(host_memory, reads, tmp_path):
    fn, params = CASES["traced_bound"]()
    config = ji.Config(
        device_memory="1MiB", host_memory=host_memory, param_tier="nvme", nvme_dir=tmp_path
    )
    with ji.stream(fn, params, config) as forward:
        forward(features(0, (2, WIDTH)), 4)
        moved = forward.stats().device.written_bytes
    assert moved / sum(x.nbytes for x in jax.tree.leaves(params["layers"])) == pytest.approx(
        reads, 0.05
    )


@pytest.mark.exhaustive
def test_the_loop_chooses_what_stays_on_the_device():
    def translate(params, x, n):
        return traced_bound(params["decoder"], model(params["an encoder"], x), n)

    _, half = CASES["traced_bound"]()
    params, size = {"an encoder": half, "decoder": half}, DEPTH * WIDTH * WIDTH * 4
    with ji.stream(translate, params, ji.Config(device_memory=size)) as forward:
        assert_follows_jit(forward, translate, params)
        moved = [forward.stats().device.written_bytes]
        for turns in (1, 11):
            forward(features(0, (2, WIDTH)), turns)
            moved.append(forward.stats().device.written_bytes)
    assert 0 < np.diff(moved, 2)[0] / 10 < 0.6 * size


@pytest.mark.exhaustive
def test_a_loop_around_a_shard_map_streams_and_one_inside_is_refused(tmp_path):
    def outside(params, x, n):
        step = jax.shard_map(model, mesh=mesh, in_specs=(P(), P("data")), out_specs=P("data"))
        return lax.fori_loop(0, n, lambda _, x: step(params, x), x)

    fn, params = CASES["traced_bound"]()
    mesh, config = jax.sharding.Mesh(jax.devices()[:2], ("data",)), on_disk(params, tmp_path)
    with ji.stream(outside, params, config, mesh=mesh) as forward:
        assert_follows_jit(forward, outside, params)
    inside = jax.shard_map(fn, mesh=mesh, in_specs=(P(), P("data"), P()), out_specs=P("data"))
    refusal = pytest.raises(ji.BudgetError, match=r"^while at \S+ \(traced_bound\)")
    with ji.stream(inside, params, config, mesh=mesh) as forward, refusal:
        forward(features(0, (2, WIDTH)), 2)


def test_a_long_loop_over_layers_reads_each_once(tmp_path):
    def fn(w, x):
        return lax.fori_loop(0, len(w), lambda i, x: jnp.tanh(x @ w[i]), x)

    weights = normal(0, 20, WIDTH, WIDTH)
    with ji.stream(fn, weights, on_disk(weights, tmp_path)) as forward:
        forward(features(0, (2, WIDTH)))
        assert forward.stats().device.written_bytes == weights.nbytes


@pytest.mark.exhaustive
def test_a_callback_fires_once_a_turn(tmp_path):
    def noisy(params, x, n):
        return lax.fori_loop(
            0, n, lambda i, x: jax.debug.callback(seen.append, i) or model(params, x), x
        )

    seen, (_, params) = [], CASES["traced_bound"]()
    with ji.stream(noisy, params, on_disk(params, tmp_path)) as forward:
        forward(features(0, (2, WIDTH)), 3)
    jax.effects_barrier()
    assert np.array(seen).tolist() == [0, 1, 2]
