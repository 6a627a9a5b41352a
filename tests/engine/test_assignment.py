"""Writing `engine.params` and `engine.opt_state` does what it does in a plain loop."""

import dataclasses
import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jinfinity as ji
from jinfinity.core.boxes import BoxedArray
from support import problems
from support.problems import features, mlp_apply, mlp_loss, on_disk
from support.reference import adamw, assert_close, assert_same_bits, to_numpy

PROBLEM = problems.mlp(layers=10, width=64, rows=8)


@functools.cache
def injected(clip=True):
    def make(learning_rate):
        clipping = optax.clip_by_global_norm(0.05) if clip else optax.identity()
        return optax.chain(clipping, optax.adamw(learning_rate, eps=1e-4))

    return optax.inject_hyperparams(make)(1e-2)


@dataclasses.dataclass
class PlainLoop:
    """Has an engine's `params`, `opt_state` and `step`."""

    optimizer: optax.GradientTransformation
    dtype: str = "float32"
    is_delayed: bool = False

    def __post_init__(self):
        self.params = PROBLEM.init()
        self.opt_state = self.optimizer.init(self.params)
        self.before = self.after = jax.tree.leaves(self.params)

    def step(self, x):
        # A weight that has been replaced since the last step is not one update behind.
        now, tree = jax.tree.flatten(self.params)
        rows = zip(self.before, self.after, now, strict=True)
        used = [a if self.is_delayed and np.array_equal(b, c) else c for a, b, c in rows]
        state = self.params, self.opt_state, tree.unflatten(used)
        self.params, self.opt_state = _step(self.optimizer, self.dtype, *state, x)
        self.before, self.after = now, jax.tree.leaves(self.params)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _step(optimizer, dtype, params, state, used, x):
    gradients = jax.grad(mlp_loss)(optax.tree.cast(used, dtype), x)
    updates, state = optimizer.update(optax.tree.cast(gradients, "float32"), state, params)
    return optax.apply_updates(params, updates), state


def lower_the_rate(loop):
    loop.opt_state.hyperparams["learning_rate"] = 0.001


def zero_a_layer(loop):
    loop.params[3] = {"w": np.zeros((64, 64)), "b": jnp.ones(64)}


def swap_layers(loop):
    params = loop.params
    params[0]["w"], params[5]["w"] = params[5]["w"], params[0]["w"]


def halve_all(loop):
    loop.params = jax.tree.map(lambda x: np.asarray(x) / 2, loop.params)


def reset_the_optimizer(loop):
    loop.opt_state = jax.tree.map(np.zeros_like, to_numpy(loop.opt_state))._replace(
        hyperparams={"learning_rate": 0.02}
    )


def trade_weights_and_moments(loop):
    params, mu = loop.params, loop.opt_state.inner_state[1][0].mu
    params[1]["b"], mu[1]["b"] = mu[1]["b"], params[1]["b"]
    # Beside its old second moment, so large a first one would blow up the weight and its rounding.
    loop.opt_state.inner_state[1][0].nu[1]["b"] = np.ones(64, "f")


def assign_the_same(loop):
    loop.params, loop.opt_state = to_numpy(loop.params), loop.opt_state


EDITS = [
    lower_the_rate,
    zero_a_layer,
    swap_layers,
    halve_all,
    trade_weights_and_moments,
    reset_the_optimizer,
    assign_the_same,
]


def follow(edits, engine, plain, atol=1e-5):
    for index, edit in enumerate(edits):
        for loop in (engine, plain):
            edit(loop)
            loop.step(features(index, (8, 64)))
    assert_close(to_numpy(engine.params), to_numpy(plain.params), atol)
    assert_close(to_numpy(engine.opt_state), to_numpy(plain.opt_state), atol)


@pytest.mark.parametrize(
    ("clip", "settings", "devices"),
    [
        pytest.param(True, {}, 1, marks=pytest.mark.quick),
        (False, {"delayed_update": True, "nvme_io": "tensorstore"}, 1),
        (True, {"compute_dtype": "bfloat16", "param_tier": "host"}, 1),
        (
            False,
            {"param_tier": "device", "optimizer_tier": "device", "zero_stage": 1}
            | {"device_memory": "2MiB", "compute_dtype": "bfloat16"},
            4,
        ),
        pytest.param(True, {"device_memory": 120_000}, 4, marks=pytest.mark.exhaustive),
    ],
)
def test_edits_between_steps(clip, settings, devices, tmp_path):
    config = on_disk(tmp_path, PROBLEM.weight_bytes, **settings)
    mesh = jax.sharding.Mesh(jax.devices()[:devices], ("data",))
    plain = PlainLoop(injected(clip), config.compute_dtype or "float32", config.delayed_update)
    with ji.Engine(mlp_loss, PROBLEM.init, injected(clip), config, mesh=mesh) as engine:
        follow([zero_a_layer, *EDITS], engine, plain, 3e-3 if config.compute_dtype else 1e-5)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(x, marks=pytest.mark.exhaustive) for x in (1, 2))]
)
def test_random_edits_around_apply_save_and_restore(seed, tmp_path):
    random, plain, x = np.random.default_rng(seed), PlainLoop(injected()), features(9, (8, 64))
    with ji.Engine(
        mlp_loss, PROBLEM.init, injected(), on_disk(tmp_path, PROBLEM.weight_bytes)
    ) as e:
        for index in range(16):
            edit = random.choice(EDITS)
            edit(e), edit(plain)
            match random.integers(4):
                case 0:
                    assert_close(e.apply(mlp_apply, x), mlp_apply(plain.params, x))
                case 1:
                    e.save(tmp_path / str(index), wait=False)
                    # Neither a save in the background nor a restore keeps a later edit.
                    e.params = jax.tree.map(np.ones_like, to_numpy(e.params))
                    zero_a_layer(e)
                    e.restore(tmp_path / str(index))
                case 2:
                    follow([lambda _: None], e, plain)
        follow([lambda _: None], e, plain)


def bytes_moved():
    counts = dict(line.split(": ") for line in Path("/proc/self/io").read_text().splitlines())
    return np.array([int(counts["rchar"]), int(counts["wchar"])])


def test_only_what_changes_is_moved(tmp_path):
    problem = problems.mlp(layers=4, width=1024)
    config = on_disk(tmp_path, 8 * problem.weight_bytes, host_memory="400MiB")
    optimizer = optax.inject_hyperparams(optax.novograd)(1e-3)
    with ji.Engine(mlp_loss, problem.init, optimizer, config) as engine:
        engine.step(*problem.arguments(0))
        copy = to_numpy(engine.params)

        def moved_by(name, tree):
            before = bytes_moved()
            setattr(engine, name, tree)
            return bytes_moved() - before

        state = engine.opt_state
        state.hyperparams["learning_rate"] = 0.5
        # This scalar lies among the moments on disk.
        state.inner_state[0].nu[2]["w"] = 7.0
        assert moved_by("opt_state", state).sum() < 2**16
        assert float(engine.opt_state.hyperparams["learning_rate"]) == 0.5
        assert moved_by("params", engine.params).sum() < 2**10
        copy[1]["b"] = copy[1]["b"] + 1
        assert 4096 <= moved_by("params", copy)[1] < 2**16
        assert_same_bits(to_numpy(engine.params), copy)
        assert float(engine.opt_state.inner_state[0].nu[2]["w"]) == 7


@pytest.fixture
def engine():
    params = {"w": np.ones(3, "f"), "steps": np.zeros((), "i")}
    with ji.Engine(lambda p, x: p["w"] @ x, params, optax.sgd(1.0)) as engine:
        engine.step(np.ones(3, "f"))
        yield engine


def weights_of(engine):
    return engine.apply(lambda p: p["w"]).tolist()


def test_a_tree_stays_the_engines_until_the_next_step(engine):
    params = engine.params
    old = params["w"]
    params["w"] = np.full(3, 5)
    assert (old[...].tolist(), weights_of(engine)) == ([0] * 3, [5] * 3)
    engine.params["w"][0] = 6
    assert weights_of(engine) == [6, 5, 5]
    params["w"] = jnp.full(3, 7.0)
    engine.step(np.ones(3, "f"))
    params["w"] = jnp.zeros(3)
    assert weights_of(engine) == [6] * 3
    with pytest.raises(ji.Error, match="out of date"):
        engine.params = {"w": old, "steps": 0}


def test_a_leaf_is_set_in_place_like_a_numpy_array(engine):
    leaf = engine.params["w"]
    leaf[1:] = 2
    engine.params["w"][0] += 1
    assert weights_of(engine) == leaf[...].tolist() == [1, 2, 2]


def test_removing_or_adding_a_key_changes_nothing(engine):
    del engine.params["steps"]
    assert set(engine.params) == {"w", "steps"}
    engine.params["v"] = np.ones(3)
    with pytest.warns(UserWarning, match="has no v, so setting it has no effect"):
        assert weights_of(engine) == [0] * 3


class Unreadable(BoxedArray):
    def read(self, box):
        raise ji.Error("The file is gone.")


@pytest.mark.parametrize(
    ("leaves", "words"),
    [
        ({"w": np.ones(4)}, r"at w is float32\[3\], and cannot be replaced by float64\[4\]"),
        ({"w": "zeros"}, "is a str"),
        ({"w": jax.ShapeDtypeStruct((3,), "f")}, "an abstract"),
        ({"w": np.ones(3), "steps": 0.5}, "at steps is int32"),
        ({"steps": 1, "w": Unreadable((3,), "f")}, "file is gone"),
    ],
)
def test_a_bad_leaf_is_refused_and_nothing_changes(leaves, words, engine):
    with pytest.raises(ji.Error, match=words):
        engine.params = {**engine.params, **leaves}
    engine.params.update(leaves)
    with pytest.raises(ji.Error, match=f"{words}.*were dropped"):
        engine.step(np.ones(3, "f"))
    assert (engine.step_count, int(engine.params["steps"]), weights_of(engine)) == (1, 0, [0] * 3)


def test_a_tree_with_other_leaves_is_refused(engine):
    with pytest.raises(ji.Error, match="has no steps"):
        engine.params = {"w": np.ones(3)}
    with pytest.raises(ji.Error, match="new leaf, 0/count"):
        engine.opt_state = adamw().init(np.ones(3))
