"""Lazy arrays among a call's arguments are streamed as frozen weights, from where they lie."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jinfinity as ji
from support import problems
from support.problems import features, mlp_apply, mlp_loss, normal, on_disk, tokens
from support.reference import adamw, assert_close, assert_same_run, resident, streamed, to_numpy

STUDENT = problems.mlp(layers=10, width=64, rows=8)
(X,) = STUDENT.arguments(0)


class Lazy:
    """The least that counts as a lazy array. It notes the largest part that is read."""

    def __init__(self, array):
        self.array, self.shape, self.dtype, self.largest = array, array.shape, array.dtype, 0

    def __getitem__(self, index):
        self.largest = max(self.largest, self.array[index].nbytes)
        return self.array[index]


def teacher():
    """Each of its leaves is larger than the device."""
    codes = np.random.default_rng(0).integers(-8, 8, (64, 4096)).astype(jnp.int4)
    return to_numpy({"stack": normal(1, 12, 64, 64), "table": normal(2, 900, 64), "codes": codes})


def teach(teacher, x):
    x, _ = jax.lax.scan(lambda x, w: (jnp.tanh(x @ w), None), x, teacher["stack"])
    scale = (x[:1] @ teacher["codes"].astype(jnp.bfloat16)).mean()
    return x + scale * teacher["table"][np.arange(len(x)) * 100]


def distil(params, x, teacher):
    return jnp.square(mlp_apply(params, x) - teach(teacher, x)).mean()


def distilling(teacher):
    return dataclasses.replace(
        STUDENT, loss_fn=distil, arguments=lambda step: (*STUDENT.arguments(step), teacher)
    )


def settings(folder, **others):
    config = dataclasses.asdict(on_disk(folder, STUDENT.weight_bytes, **others))
    return {key: value for key, value in config.items() if value is not None}


@pytest.mark.parametrize("wrap", [Lazy, np.asarray], ids=["lazy", "numpy"])
def test_a_teacher_larger_than_the_device_is_streamed(wrap, tmp_path, device):
    given, optimizer = jax.tree.map(wrap, teacher()), adamw(clip=True)
    run = streamed(distilling(given), optimizer, 3, mesh=device.mesh, **settings(tmp_path))
    assert_same_run(run, resident(distilling(teacher()), optimizer, 3))
    assert 0 < device.peak_bytes <= STUDENT.weight_bytes // 2
    assert wrap is not Lazy or max(x.largest for x in given.values()) < STUDENT.weight_bytes // 4


def test_with_micro_batches_on_a_mesh_and_no_disk():
    def loss_fn(params, x, other):
        return jnp.square(mlp_apply(params, x) - mlp_apply(other, 2 * x)).mean()

    def problem(other):
        return dataclasses.replace(distilling(other), loss_fn=loss_fn)

    other, mesh = to_numpy(STUDENT.init()), jax.sharding.Mesh(jax.devices()[:2], ("data",))
    options = {"mesh": mesh, "micro_batches": 2, "device_memory": 150_000}
    run = streamed(problem(jax.tree.map(Lazy, other)), adamw(), 3, **options)
    assert_same_run(run, resident(problem(other), adamw(), 3))


def written():
    return int(Path("/proc/self/io").read_text().split()[3])


def test_it_costs_no_writes_and_no_checkpoint_bytes(tmp_path):
    def costs(name, loss_fn, *rest):
        config = on_disk(tmp_path / name, STUDENT.weight_bytes, activation_tier="host")
        with ji.Engine(loss_fn, STUDENT.init, adamw(), config) as engine:
            engine.step(X, *rest)
            to_numpy(engine.params)
            before = written()
            engine.step(X, *rest)
            to_numpy(engine.params)
            writes, swap = written() - before, size_of(tmp_path / name)
            saved = size_of(engine.save(tmp_path / f"saved-{name}").result())
        return (
            writes,
            swap,
            saved,
            ji.plan(loss_fn, STUDENT.init, adamw(), config, X, *rest).nvme_bytes,
        )

    def size_of(folder):
        return sum(x.stat().st_size for x in Path(folder).rglob("*") if x.is_file())

    alone, taught = costs("a", mlp_loss), costs("b", distil, jax.tree.map(Lazy, teacher()))
    # The stages differ, and with them the chunks' padding and metadata.
    teacher_bytes = sum(x.nbytes for x in teacher().values())
    np.testing.assert_allclose(taught, alone, atol=teacher_bytes / 40)


@pytest.mark.parametrize("tier", ["nvme", "device"])
def test_two_engines_train_against_each_other(tier, tmp_path):
    def generator_loss(generator, x, critic):
        return -mlp_apply(critic, mlp_apply(generator, x)).mean()

    def critic_loss(critic, x, generator):
        return generator_loss(generator, x, critic) ** 2 + mlp_apply(critic, x).mean()

    optimizer, losses = adamw(clip=True), (generator_loss, critic_loss)

    @jax.jit(static_argnums=0)
    def plain_step(loss_fn, params, state, *args):
        updates, state = optimizer.update(jax.grad(loss_fn)(params, *args), state, params)
        return optax.apply_updates(params, updates), state

    config = on_disk(tmp_path, STUDENT.weight_bytes) if tier == "nvme" else ji.Config()
    plain = [(STUDENT.init(), optimizer.init(STUDENT.init()))] * 2
    first, second = engines = [ji.Engine(x, STUDENT.init, optimizer, config) for x in losses]
    with first, second:
        for step in range(6):
            own, x = step % 2, features(step, (8, 64))
            engines[own].step(x, engines[1 - own].params)
            plain[own] = plain_step(losses[own], *plain[own], x, plain[1 - own][0])
        outdated = second.params
        second.step(X, first.params)
        with pytest.raises(ji.Error, match="out of date"):
            first.step(X, outdated)
        assert_close(to_numpy(first.params), plain[0][0])


def test_apply_streams_the_engines_own_state_and_takes_keywords(tmp_path):
    def averaged(_, x, *, average, scale=1.0, negates=False):
        return mlp_apply(average, -x if negates else x) * scale

    optimizer = optax.chain(adamw(clip=True), optax.ema(0.5))
    config = on_disk(tmp_path, STUDENT.weight_bytes)
    with ji.Engine(mlp_loss, STUDENT.init, optimizer, config) as engine:
        for step in range(2):
            engine.step(*STUDENT.arguments(step))
        found = engine.apply(averaged, X, average=engine.opt_state[1].ema, scale=2, negates=True)
        engine.step(*STUDENT.arguments(2))
        assert_close(to_numpy(engine.params), resident(STUDENT, optimizer, 3).params)
    assert_close(found, 2 * mlp_apply(resident(STUDENT, optimizer, 2).opt_state[1].ema, -X))


def test_a_step_gets_its_own_engines_weights_as_they_were():
    def loss_fn(w, x, before):
        return w @ x * before.sum()

    with ji.Engine(loss_fn, np.ones(2, "f"), optax.sgd(0.25)) as engine:
        for _ in range(2):
            engine.step(np.ones(2, "f"), engine.params)
        assert engine.params[...].tolist() == [0.25] * 2


def test_an_engine_that_still_reads_anothers_weights_does_not_stop_it():
    x, start = np.ones(2, "f"), (lambda w, x, other: w @ x * other.sum(), np.ones(2, "f"))
    with ji.Engine(*start, optax.sgd(0.25)) as online, ji.Engine(*start, optax.sgd(0.0)) as target:
        online.step(x, x)
        target.params = online.params
        with pytest.raises(ji.Error, match=r"has not taken a step.*np\.asarray"):
            online.step(x, target.params)
        online.step(x, x)
        with pytest.raises(ji.Error, match=r"out of date.*first step"):
            online.step(x, target.params)
        target.params = np.asarray(online.params) + 1
        online.step(x, target.params)
        assert online.params[...].tolist() == [-0.5] * 2


def test_lazy_token_ids_do_not_keep_a_table_from_being_tiled():
    table, ids = np.asarray(normal(0, 2000, 64)), tokens(0)
    with ji.stream(lambda w, *, ids: w[ids], table, ji.Config(device_memory=100_000)) as lookup:
        assert_close(lookup(ids=Lazy(ids)), table[ids])
