"""Bad input gets an error with the cause and the way out, and failures reach the caller."""

import collections
import errno
import os
import re
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jinfinity as ji
from jinfinity.core.sizes import format_size, parse_size
from support import problems
from support.problems import mlp_apply, mlp_loss
from support.reference import adamw, assert_close, resident, to_numpy

PROBLEM = problems.mlp(width=64)
(BATCH,) = PROBLEM.arguments(0)


def one_step(loss_fn=mlp_loss, params=PROBLEM.init, optimizer=None, has_aux=False, **settings):
    config = ji.Config(**settings)
    with ji.Engine(loss_fn, params, optimizer or adamw(), config, has_aux=has_aux) as engine:
        return engine.step(BATCH)


def on_disk(path):
    return {"nvme_dir": path, "param_tier": "nvme", "optimizer_tier": "nvme"}


@pytest.mark.quick
@pytest.mark.parametrize(
    ("size", "count"),
    [("1.5GiB", 3 << 29), ("40 GB", 40 * 10**9), (" 2 mib ", 2 << 20), ("512", 512), (1e6, 10**6)],
)
def test_sizes(size, count):
    assert parse_size(size, "size") == count
    assert count <= parse_size(format_size(count), "size") <= count * 1.1


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        *(("device_memory", x) for x in ("16G", "lots", "-1GiB", 0, -5, True, float("nan"), "")),
        ("param_tier", "disk"),
        ("optimizer_tier", "nvme"),
        ("nvme_io", "aio"),
        ("nvme_dir", 3),
        ("nvme_dir", ()),
        ("nvme_dir", ("a", None)),
        ("nvme_dir", "gs://bucket/swap"),
        ("micro_batches", 0),
        ("micro_batches", 2.0),
        ("compute_dtype", "bf16"),
        ("delayed_update", "no"),
        ("delayed_update_after", -1),
        ("delayed_update_after", 3),
    ],
)
def test_a_bad_setting_is_named(setting, value):
    with pytest.raises(ji.Error, match=f"{setting}={re.escape(repr(value))}"):
        ji.Config(**{setting: value})


def test_an_unknown_setting_gets_a_suggestion():
    with pytest.raises(ji.Error, match=r"device_memroy.*device_memory"):
        ji.Config(device_memroy=1)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"device_memory": 1000}, "device_memory is 1000 B"),
        ({"device_memory": 100_000, "host_memory": 100_000}, "nvme_dir is not set"),
        ({"device_memory": 1000, "host_memory": 1000}, "device_memory to .* and host_memory to"),
        (
            {"device_memory": 100_000, "host_memory": 1000, "nvme_dir": True},
            "host_memory is 1000 B",
        ),
        ({"device_memory": 100_000, "param_tier": "device"}, "set param_tier to 'auto'"),
    ],
)
def test_a_refused_budget_names_settings_that_work(settings, words, tmp_path):
    settings = settings | ({"nvme_dir": tmp_path} if "nvme_dir" in settings else {})
    params = PROBLEM.init()
    with pytest.raises(ji.BudgetError, match=words) as refusal:
        one_step(params=params, **settings)
    assert list(tmp_path.iterdir()) == []
    raised = dict(re.findall(r"(\w+_memory) to ([\d.]+ \w+)", str(refusal.value)))
    assert_close(one_step(params=params, **settings | raised).loss, mlp_loss(params, BATCH))


def whole_model_vjp(params, x):
    model = jax.custom_vjp(mlp_loss)
    model.defvjp(lambda *args: jax.vjp(mlp_loss, *args), lambda pull_back, g: pull_back(g))
    return model(params, x)


def whole_model_cond(params, x):
    return jax.lax.cond(x.sum() > 0, mlp_loss, lambda *_: 0.0, params, x)


def sorted_weights(params, x):
    return (x @ jnp.sort(jnp.concatenate([layer["w"] for layer in params], 1))).mean()


@pytest.mark.parametrize(
    ("loss_fn", "op", "way"),
    [
        (whole_model_vjp, "custom_vjp_call", "wrap each layer"),
        (whole_model_cond, "cond", "wrap each layer"),
        (sorted_weights, "sort", "smaller"),
    ],
)
def test_what_cannot_be_streamed_is_refused_by_name_and_line(loss_fn, op, way):
    place = rf"test_errors.py:\d+.*{loss_fn.__name__}"
    with pytest.raises(ji.BudgetError, match=f"^{op} at .*{place}.*cannot be streamed.*{way}"):
        one_step(loss_fn, device_memory=100_000)


def test_an_initialiser_that_needs_the_whole_leaf_is_refused():
    def init():
        return jax.nn.initializers.orthogonal()(jax.random.key(0), (64, 4096))

    with pytest.raises(ji.BudgetError, match=r"Initialisation needs .*Raise device_memory"):
        one_step(lambda w, x: (x @ w).mean(), init, device_memory=500_000)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"loss_fn": mlp_apply}, r"scalar.*float32\[4, 64\].*mean"),
        ({"loss_fn": lambda p, x: (mlp_loss(p, x), x)}, "has_aux=True"),
        ({"loss_fn": lambda p, x: mlp_apply(p, x).argmax()}, "floating-point scalar"),
        ({"loss_fn": lambda p, x: None}, "NoneType"),
        ({"has_aux": True}, "did not return a pair"),
        ({"loss_fn": lambda p, x: p["missing"]}, "loss_fn failed.*TypeError"),
        (
            {"loss_fn": lambda p, x: jax.lax.while_loop(jnp.isnan, jnp.sin, mlp_loss(p, x))},
            "Differentiating.*while_loop",
        ),
        ({"params": np.zeros(4, jnp.float6_e2m3fn)}, "narrower than a byte"),
        ({"loss_fn": 3}, "loss_fn is a int"),
        ({"params": {"a": "text"}}, r"params\['a'\] is a str"),
        ({"params": lambda: {"key": jax.random.key(0)}}, "random key"),
        ({"params": jax.eval_shape(PROBLEM.init)}, "no values"),
        ({"optimizer": optax.adamw}, "optax transformation"),
        ({"optimizer": optax.flatten(optax.sgd(1.0))}, "concatenate.* mixes several leaves"),
    ],
)
def test_a_bad_argument_is_explained(arguments, words):
    with pytest.raises(ji.Error, match=words):
        one_step(**arguments)


def test_a_foreign_optimizer_state_is_refused():
    params = PROBLEM.init()
    with pytest.raises(ji.Error, match="structure"):
        ji.Engine(mlp_loss, params, adamw(), opt_state=optax.sgd(1.0).init(params))
    with pytest.raises(ji.Error, match=r"mu.*float32\[32\]"):
        ji.Engine(mlp_loss, params, adamw(), opt_state=adamw().init(problems.mlp().init()))


def test_a_refused_step_loses_nothing():
    config = ji.Config(device_memory=100_000)
    with ji.Engine(mlp_loss, PROBLEM.init, adamw(clip=True), config) as engine:
        engine.step(*PROBLEM.arguments(0))
        with pytest.raises(ji.BudgetError):
            engine.step(np.ones((1000, 64), "f"))
        with pytest.raises(ji.Error, match="loss_fn failed"):
            engine.step(np.ones((4, 63), "f"))
        engine.step(*PROBLEM.arguments(1))
        assert_close(to_numpy(engine.params), resident(PROBLEM, adamw(clip=True), 2).params)


def test_an_unusable_nvme_dir_is_refused_at_once(tmp_path):
    (tmp_path / "file").touch()
    for path in (tmp_path / "no" / "parent", tmp_path / "file", tmp_path / "file" / "x", "/proc"):
        with pytest.raises(ji.Error, match=f"nvme_dir {path} cannot be created or written"):
            ji.Engine(mlp_loss, PROBLEM.init, adamw(), ji.Config(nvme_dir=path))


def test_too_little_free_disk_is_refused_before_anything_is_written(tmp_path, monkeypatch):
    usage = collections.namedtuple("usage", "total used free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(0, 0, 10_240))
    with pytest.raises(ji.BudgetError, match=r"swap files need .* has 10.0 KiB free"):
        one_step(**on_disk(tmp_path))
    assert list(tmp_path.iterdir()) == []


def test_a_disk_that_fills_up_stops_the_engine(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with ji.Engine(mlp_loss, PROBLEM.init, adamw(), ji.Config(**on_disk(tmp_path))) as engine:
        engine.step(BATCH)
        to_numpy(engine.params)
        monkeypatch.setattr(os, "pwritev", full)
        with pytest.raises(ji.Error, match="No space left"):
            [engine.step(BATCH) for _ in range(2)]
        monkeypatch.undo()
        with pytest.raises(ji.Error, match="half updated"):
            to_numpy(engine.params)


@pytest.mark.parametrize("io", ["direct", "tensorstore"])
@pytest.mark.parametrize(
    "damage", [os.remove, lambda path: os.truncate(path, 4096)], ids=["gone", "short"]
)
def test_a_damaged_swap_file_is_an_error_and_not_zeros(io, damage, tmp_path):
    config = ji.Config(nvme_io=io, **on_disk(tmp_path))
    with ji.Engine(mlp_loss, PROBLEM.init, adamw(), config) as engine:
        engine.step(BATCH)
        to_numpy(engine.params)
        damage(next(tmp_path.glob("*/weights-0/c.0")))
        with pytest.raises(ji.Error, match="Could not read weights-0"):
            engine.step(BATCH)


def test_an_exception_in_a_callback_reaches_the_caller():
    def fail(_):
        raise RuntimeError("no such token")

    def loss_fn(params, x):
        return mlp_loss(params, jax.pure_callback(fail, x, x))

    with ji.Engine(loss_fn, PROBLEM.init, adamw(), ji.Config(device_memory=100_000)) as engine:
        with pytest.raises(ji.Error, match="no such token"):
            engine.apply(loss_fn, BATCH)
        # A failed evaluation has changed nothing, but a failed step may have.
        assert_close(engine.apply(mlp_loss, BATCH), mlp_loss(PROBLEM.init(), BATCH))
        with pytest.raises(ji.Error, match=r"(?s)no such token.*has stopped"):
            engine.step(BATCH)


def test_a_batch_that_is_not_a_pytree_is_refused():
    engine = ji.Engine(lambda p, batch: mlp_loss(p, batch["x"]), PROBLEM.init, adamw())
    with engine, pytest.raises(ji.Error, match="UserDict, which is neither"):
        engine.step(collections.UserDict(x=BATCH))
