"""Lazy arrays act as arrays, and are read only when their contents are needed."""

import copy
import itertools
import operator
import pickle

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx, serialization

import jinfinity as ji
from jinfinity.checkpoint import safetensors
from jinfinity.core.boxes import BoxedArray, slices
from support import problems
from support.reference import assert_close, to_numpy

MATRIX = np.random.default_rng(0).uniform(0.5, 2, (6, 4)).astype(np.float32)


class Counted(BoxedArray):
    def __init__(self, array):
        super().__init__(array.shape, array.dtype)
        self.array, self.reads = array, 0

    def read(self, box):
        self.reads += 1
        return np.array(self.array[slices(box)])


def assert_as_jax(expression, array):
    assert_close(expression(Counted(array)), expression(jnp.asarray(array)))


@pytest.mark.quick
@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.int32])
def test_operators_follow_jax_and_leave_their_results_on_the_host(dtype):
    names = "add sub mul truediv floordiv mod pow lt le gt ge eq ne"
    names += " and_ or_ xor lshift rshift" * (dtype == np.int32)
    array = (MATRIX * 2).astype(dtype)
    sides = [lambda x: (x, 2), lambda x: (2, x), lambda x: (x, x)]
    pairs = itertools.product((getattr(operator, name) for name in names.split()), sides)
    expressions = [lambda x, op=op, side=side: op(*side(x)) for op, side in pairs]
    expressions += [lambda x: 0.5 * x, lambda x: x * jnp.asarray(0.5), lambda x: -x, abs]
    lazy = [expression(Counted(array)) for expression in expressions]
    expected = jax.jit(lambda x: [expression(x) for expression in expressions])(array)
    for actual, wanted in zip(lazy, expected, strict=True):
        assert type(actual) is np.ndarray
        assert actual.dtype == wanted.dtype
        np.testing.assert_allclose(np.float64(actual), np.float64(wanted), 1e-6)


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16])
def test_methods_follow_jax(dtype):
    def results(x):
        shaped = x.T, x.mT, x.reshape(3, -1), x.transpose(1, 0), x.ravel(), x.astype(np.float16)
        reduced = x.mean(), x.sum(0), x.std(axis=1, keepdims=True), x.sum(dtype=np.float32), x.max()
        return *shaped, *reduced, x.real, x.imag, x.at[0].set(7)

    # Summed in bfloat16, it would stop growing at 512.
    array = np.tile(MATRIX, (200, 1)).astype(dtype)
    for actual, wanted in zip(results(Counted(array)), jax.jit(results)(array), strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        rtol = 2**-7 if dtype == jnp.bfloat16 else 1e-5
        np.testing.assert_allclose(np.float64(actual), np.float64(wanted), rtol)


@pytest.mark.quick
def test_jax_takes_lazy_arrays_wherever_it_takes_numpys():
    def loss(x):
        return jnp.square(x).sum()

    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], ("data",)), jax.P("data"))
    jitted, ones = jax.jit(loss), jnp.ones((4, 4))
    for expression in (
        jitted,
        jitted,
        jax.grad(loss),
        jax.vmap(loss),
        jax.lax.exp,
        jnp.linalg.norm,
        jax.device_put,
        jax.device_get,
        lambda x: jax.device_put(x, sharding),
        lambda x: jnp.stack([x, x]),
        lambda x: x @ ones + ones[0] * x,
        lambda x: jax.jit(lambda y: x * y + jnp.sin(x))(2.0),
        lambda x: jax.lax.scan(lambda total, row: (total + row, None), ones[0], x)[0],
    ):
        assert_as_jax(expression, MATRIX)
    assert_as_jax(jitted, MATRIX.astype(np.float64))


def test_numpy_gives_its_own_results():
    lazy, wide = Counted(MATRIX), MATRIX.astype(np.float64)
    for expression in (
        np.exp,
        np.mean,
        np.transpose,
        lambda x: np.var(x, axis=0, ddof=1),
        lambda x: np.sum(x, dtype=np.float64),
        lambda x: np.cumsum(x, out=np.empty(24, np.float32)),
        lambda x: np.reshape(x, (2, 12), order="F"),
        lambda x: (x - wide) * (wide / x),
        lambda x: x == MATRIX.tolist(),
    ):
        np.testing.assert_array_equal(expression(lazy), expression(MATRIX), strict=True)


def test_a_scalar_acts_as_a_number():
    count, rate = Counted(np.array(3, np.int32)), Counted(np.array(0.125, np.float32))
    assert f"{count} {count:03d} {rate:.1e} {rate!s}" == "3 003 1.2e-01 0.125"
    assert (count.item(), round(rate, 1), list(range(count))) == (3, 0.1, [0, 1, 2])
    assert count == 3
    assert count != 4
    with pytest.raises(TypeError, match="only an integer scalar"):
        range(rate)


@pytest.mark.quick
def test_asking_about_a_lazy_array_reads_nothing():
    graphdef, state = nnx.split(nnx.Linear(6, 4, use_bias=False, rngs=nnx.Rngs(0)))
    lazy = Counted(MATRIX)
    state = jax.tree.map(lambda _: lazy, state)
    assert lazy in {lazy: 0}
    assert lazy not in (None, "text")
    assert repr(lazy) == f"{lazy}" == "Counted(shape=(6, 4), dtype=float32)"
    repr(nnx.split(nnx.clone(nnx.merge(graphdef, state))))
    assert jax.eval_shape(lambda x: x.T, lazy).shape == (4, 6)
    assert jax.typeof(lazy) == jax.typeof(MATRIX)
    assert jnp.shape(lazy) == np.shape(lazy) == jnp.zeros_like(lazy).shape
    assert jnp.result_type(lazy) == lazy.imag.dtype

    def loss_fn(params, x):
        return nnx.merge(graphdef, params)(x).sum()

    jax.jit(loss_fn).lower(state, MATRIX.T)
    with ji.Engine(loss_fn, state, optax.adam(1e-3)) as engine:
        repr((engine.params, engine.opt_state))
    assert lazy.reads == 0


def test_a_copy_outlives_its_source_but_that_of_a_file_stays_lazy(tmp_path):
    lazy = Counted(MATRIX.copy())
    copies = [copy.copy(lazy), copy.deepcopy(lazy), pickle.loads(pickle.dumps(lazy)), lazy.copy()]
    copies.append(serialization.from_bytes([lazy], serialization.to_bytes([lazy]))[0])
    lazy.array[...] = 0
    for each in copies:
        np.testing.assert_array_equal(each, MATRIX, strict=True)
    safetensors.write_file(tmp_path / "file", {"w": MATRIX})
    stored = safetensors.read_file(tmp_path / "file")["w"]
    for each in (copy.deepcopy(stored), pickle.loads(pickle.dumps(stored)), stored.astype("f4")):
        assert isinstance(each, BoxedArray)
        np.testing.assert_array_equal(each * 2, MATRIX * 2)


def test_the_squares_of_a_norm_stay_off_an_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    host, accelerator = jax.devices()[:2]
    with jax.default_device(accelerator):
        norm = optax.tree.norm([Counted(MATRIX), Counted(MATRIX)])
    assert norm.devices() == {host}
    np.testing.assert_allclose(norm, np.linalg.norm([MATRIX, MATRIX]), 1e-6)


def test_a_loop_that_averages_logs_and_evaluates_follows_the_plain_one(tmp_path):
    model = nn.Sequential([nn.Dense(32) for _ in range(12)])
    params = to_numpy(jax.jit(model.init)(jax.random.key(0), problems.features(0)))
    optimizer = optax.contrib.schedule_free(optax.sgd(0.1), 0.1)
    apply = jax.jit(model.apply)

    def loss_fn(params, x):
        return jnp.square(model.apply(params, x) - 1).mean()

    def loop(step):
        average, logs = params, []
        for x in map(problems.features, range(3)):
            new, state = step(x)
            average = optax.incremental_update(new, average, 0.1)
            evaluated = optax.contrib.schedule_free_eval_params(state, new)
            means = jax.tree.map(lambda leaf: leaf.mean(), new)
            outputs = apply(new, x), apply(evaluated, x), model.apply(new, x)
            logs.append((optax.tree.norm(new), means, outputs, copy.deepcopy(state)))
        return average, evaluated, logs

    @jax.jit
    def update(params, state, x):
        updates, state = optimizer.update(jax.grad(loss_fn)(params, x), state, params)
        return optax.apply_updates(params, updates), state

    def plain(x):
        held[:] = update(*held, x)
        return held

    def streamed(x):
        engine.step(x)
        return engine.params, engine.opt_state

    held = [params, optimizer.init(params)]
    half = sum(x.nbytes for x in jax.tree.leaves(params)) // 2
    tiers = {"param_tier": "nvme", "optimizer_tier": "nvme"}
    config = ji.Config(device_memory=half, nvme_dir=tmp_path, **tiers)
    with ji.Engine(loss_fn, params, optimizer, config) as engine:
        actual = loop(streamed)
    assert_close(actual, loop(plain))
    assert {type(x) for x in jax.tree.leaves(actual[:2])} == {np.ndarray}
