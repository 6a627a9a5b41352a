"""ZeRO on several devices gives the numbers of one, and each device holds and moves its share."""

import collections
import functools
import gc
import itertools
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType, Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jinfinity as ji
from jinfinity.core import compat
from jinfinity.distributed.sharding import DeviceMesh
from jinfinity.engine.batches import MicroBatches
from jinfinity.memory import device as transfers
from jinfinity.planning.actions import Run
from jinfinity.planning.hardware import NAMED
from support import problems
from support.optimizers import ALL
from support.problems import features
from support.reference import (
    Problem,
    adamw,
    assert_close,
    assert_same_run,
    resident,
    streamed,
    to_numpy,
)

ODD = problems.odd_shapes()
PARAMS = to_numpy(ODD.init())
TIERS = ("device", "host", "nvme")


def mesh_of(*shape, axis_type=AxisType.Auto):
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    return Mesh(devices, ("data", "model")[: len(shape)], (axis_type,) * len(shape))


@functools.cache
def expected(name):
    return resident(ODD, ALL[name], 3)


def cases():
    """Each count with each stage, on the pairs of tiers in turn. By default, each of them once."""
    pairs = itertools.cycle(itertools.product(TIERS, TIERS))
    steady = {
        (2, 0): ("device", "device"),
        (3, 1): ("device", "host"),
        (4, 2): ("host", "device"),
        (8, 3): ("nvme", "nvme"),
    }
    special = {(3, 1): pytest.mark.quick, (4, 2): pytest.mark.optimized}
    for case in itertools.product((2, 3, 4, 8), range(4)):
        marks = special.get(case, ()) if case in steady else pytest.mark.exhaustive
        yield pytest.param(*case, *steady.get(case) or next(pairs), marks=marks)


@pytest.mark.parametrize(("count", "stage", "param_tier", "optimizer_tier"), list(cases()))
def test_every_stage_follows_one_device(count, stage, param_tier, optimizer_tier, tmp_path):
    name = "scaled and clipped" if (count + stage) % 2 else "adamw"
    # The smaller budget decides the stages, and the host's is the one that a mesh does not change.
    budgets = {"host_memory": "4MiB", "device_memory": 60_000, "nvme_dir": tmp_path}
    if "device" in (param_tier, optimizer_tier):
        budgets["device_memory"] = 98_000
    tiers = {"param_tier": param_tier, "optimizer_tier": optimizer_tier, "zero_stage": stage}
    run = streamed(ODD, ALL[name], 3, PARAMS, mesh=mesh_of(count), **budgets, **tiers)
    assert_same_run(run, expected(name))
    assert "backward 1" in {event.name for event in run.stats.events}
    assert run.stats.device.peak_bytes <= budgets["device_memory"]


@pytest.mark.parametrize("name", ["clipped adafactor", "clipped by the update's norm"])
def test_reductions_leave_out_padding_and_whole_leaves_are_updated_on_the_mesh(name, tmp_path):
    # Adam's update of padding would be 0/0.
    optimizer = optax.chain(optax.adam(1e-2, eps=0, eps_root=0), optax.clip_by_global_norm(0.1))
    optimizer = ALL[name] if "adafactor" in name else optimizer
    tiers = {"param_tier": "host", "optimizer_tier": "nvme", "activation_tier": "nvme"}
    run = streamed(
        ODD, optimizer, 2, mesh=mesh_of(3), device_memory=90_000, nvme_dir=tmp_path, **tiers
    )
    assert_same_run(run, resident(ODD, optimizer, 2))


def test_an_explicit_mesh_with_micro_batches_float16_and_delay():
    mesh, problem = mesh_of(3, axis_type=AxisType.Explicit), problems.mlp(layers=3, rows=12)
    settings = {"compute_dtype": "float16", "delayed_update": True, "micro_batches": 2}
    config = ji.Config(zero_stage=2, param_tier="device", optimizer_tier="host", **settings)
    alone = streamed(problem, optax.sgd(0.1, 0.9), 3, **settings)
    with jax.set_mesh(mesh):
        params = jax.device_put(problem.init(), P())
        with ji.Engine(problem.loss_fn, params, optax.sgd(0.1, 0.9), config, mesh=mesh) as engine:
            batches = (jax.device_put(problem.arguments(step)[0], P("data")) for step in range(3))
            losses = [engine.step(batch).loss + 0 * params[0]["b"][0] for batch in batches]
            outputs, trained = (
                engine.apply(problems.mlp_apply, features(0, (5, 32))),
                to_numpy(engine.params),
            )
    assert_close(list(map(float, losses)), alone.losses)
    # A float16 gradient may round the other way after another order of summation.
    assert_close(trained, alone.params, 2e-5)
    assert_close(
        outputs, problems.mlp_apply(optax.tree.cast(trained, np.float16), features(0, (5, 32)))
    )


def test_a_clip_reads_a_last_shard_of_one_column():
    problem = Problem(
        lambda w, x: (x @ w).mean(), lambda: features(9, (5, 7)), lambda t: (features(t, (4, 5)),)
    )
    run = streamed(
        problem, adamw(clip=True), 2, problem.init(), mesh=mesh_of(4), optimizer_tier="host"
    )
    assert_same_run(run, resident(problem, adamw(clip=True), 2))


def test_the_micro_batches_of_a_sharded_batch_stay_sharded():
    batch = jax.device_put(
        features(0, (16, 3)), NamedSharding(Mesh(jax.devices()[:4], ("x",)), P("x"))
    )
    batches = MicroBatches(batch, (), ji.Config(micro_batches=2), DeviceMesh(mesh_of(4)))
    first, _, second, _ = batches.inputs([], {})
    assert [x.addressable_data(0).shape for x in (first, second)] == [(2, 3)] * 2
    assert_close(np.concatenate([first, second]), np.asarray(batch))


def held_by_each_device():
    gc.collect()
    held = collections.defaultdict(dict)
    for shard in (shard for array in jax.live_arrays() for shard in array.addressable_shards):
        held[shard.device.id][shard.data.unsafe_buffer_pointer()] = shard.data.nbytes
    return np.array([sum(held[device].values()) for device in range(8)])


@pytest.mark.parametrize(
    ("stage", "whole", "shared"), [(0, 16, 0), (1, 4, 12), (2, 2, 14), (3, 0, 16)]
)
def test_each_device_holds_what_the_zero_paper_says(stage, whole, shared):
    """2 bytes of weights, 2 of gradient and 12 of optimizer state for each parameter."""
    params, x = [np.ones((256, 256), np.float32)] * 2, features(0, (4, 256))
    config = ji.Config(zero_stage=stage, compute_dtype="bfloat16")
    before = held_by_each_device()
    loss_fn = lambda params, x: (x @ params[0] @ params[1]).mean()  # noqa: E731
    with ji.Engine(loss_fn, params, adamw(clip=True), config, mesh=mesh_of(4)) as engine:
        engine.step(x)
        engine._state._runtime.drain()
        held = (held_by_each_device() - before) / (2 * 256 * 256)
    np.testing.assert_allclose(held, [whole + shared / 4] * 4 + [0] * 4, atol=0.05)


def test_each_link_carries_only_its_devices_share(monkeypatch):
    def counting(arrays, devices):
        for array, device in zip(arrays, devices, strict=True):
            sent[device] += array.nbytes
        return send(arrays, devices)

    problem, send = problems.mlp(layers=2, width=100, rows=24), transfers.send
    monkeypatch.setattr(transfers, "send", counting)
    for count in (1, 3, 8):
        sent = collections.Counter()
        tiers = {"param_tier": "host", "optimizer_tier": "host"}
        run = streamed(problem, adamw(), 1, to_numpy(problem.init()), mesh=mesh_of(count), **tiers)
        assert list(sent.values()) == [run.stats.device.written_bytes] * count
        for moved in (run.stats.device.written_bytes, run.stats.device.read_bytes):
            assert 1 <= moved * count / problem.weight_bytes <= 1.05


WIDTH = 32


class Partitioned(nn.Module):
    @nn.compact
    def __call__(self, x):
        for _ in range(3):
            up, down = (
                nn.with_partitioning(nn.initializers.lecun_normal(), names)
                for names in ((None, "model"), ("model", None))
            )
            x = x + nn.Dense(WIDTH, kernel_init=down)(jnp.tanh(nn.Dense(64, kernel_init=up)(x)))
        return jnp.square(x).mean()


def linen_boxes(mesh):
    model = Partitioned()
    return model.apply, lambda: model.init(jax.random.key(0), features(0))


def nnx_metadata(mesh):
    def make():
        init = nnx.with_partitioning(nnx.initializers.lecun_normal(), (None, "model"))
        layers = (nnx.Linear(WIDTH, WIDTH, kernel_init=init, rngs=nnx.Rngs(i)) for i in range(8))
        return nnx.Sequential(*layers)

    with jax.set_mesh(mesh):
        graphdef, _ = nnx.split(nnx.eval_shape(make))
    return lambda p, x: jnp.square(nnx.merge(graphdef, p)(x)).mean(), lambda: nnx.state(make())


def by_hand(mesh):
    def loss_fn(params, x):
        for up, down in params:
            x = jax.lax.with_sharding_constraint(x, P("data", None))
            x = x + jax.shard_map(
                lambda x, up, down: jax.lax.psum(jnp.tanh(x @ up) @ down, "model"),
                mesh=mesh,
                in_specs=(P("data"), P(None, "model"), P("model")),
                out_specs=P("data"),
            )(x, up, down)
        return jnp.square(x).mean()

    pairs = [(problems.normal(i, WIDTH, 64), problems.normal(9 + i, 64, WIDTH)) for i in range(3)]
    shardings = [(NamedSharding(mesh, P(None, "model")), NamedSharding(mesh, P("model")))] * 3
    return loss_fn, jax.device_put(pairs, shardings)


@pytest.mark.parametrize(
    "make", [linen_boxes, pytest.param(nnx_metadata, marks=pytest.mark.exhaustive), by_hand]
)
def test_a_models_own_axis_divides_its_weights_in_the_stages(make):
    mesh = mesh_of(2, 2)
    loss_fn, params = make(mesh)
    problem = Problem(
        loss_fn, params if callable(params) else lambda: params, lambda t: (features(t),)
    )
    with jax.set_mesh(mesh):
        wanted = resident(problem, adamw(clip=True), 2)
    config = ji.Config(device_memory=100_000, param_tier="host", optimizer_tier="host")
    with ji.Engine(loss_fn, params, adamw(clip=True), config, mesh=mesh) as engine:
        losses = [float(engine.step(*problem.arguments(step)).loss) for step in range(2)]
        assert_close((losses, to_numpy(engine.params)), (wanted.losses, wanted.params))
        program = engine._state.plan.work.program
    matrices = [value for value in program.windows if len(value.shape) == 2]
    assert {value.nbytes / program.device_bytes(value) for value in matrices} == {2}
    assert len(program.stages) > 1


def test_explicit_axes_inside_a_remat_are_refused_with_the_way_out():
    mesh = mesh_of(2, 2, axis_type=AxisType.Explicit)
    loss_fn, params = by_hand(mesh)
    with pytest.raises(ji.Error, match=r"(?s)needs the mesh's Explicit axes.*AxisType.Auto"):
        ji.plan(jax.checkpoint(loss_fn), params, adamw(), ji.Config(), features(0), mesh=mesh)


def test_stages_gather_the_next_ones_weights_and_lower_for_accelerators():
    problem, mesh = problems.mlp(layers=4, width=62), mesh_of(4)
    config = ji.Config(device_memory=120_000, param_tier="host", optimizer_tier="host")
    with ji.Engine(problem.loss_fn, problem.init, adamw(), config, mesh=mesh) as engine:
        engine.step(features(0, (4, 62)))
        (schedule,) = engine._state.plan.schedules.values()
    runs = [action for action in schedule.actions if isinstance(action, Run)]
    assert [run.label for run in runs if "gather" in run.label] == ["gather for forward 0"]
    firsts = [next(calls) for _, calls in itertools.groupby(runs, lambda run: run.label)]
    assert len(firsts) == 1 + 3 + 4
    # The first layer's backward pass reads no weights.
    for run, following in itertools.pairwise(firsts[:-1]):
        gathered = {register for register in run.outputs if register.name == "gathered window"}
        assert gathered and gathered <= set(following.reads)  # noqa: PT018
        assert "all-gather" in run.executable.compiled.as_text()
    for executable in {run.executable for run in runs}:
        jitted, types = executable.jitted()
        exported = jax.export.export(jitted, platforms=["cuda", "tpu"])(*types)
        assert (exported.platforms, exported.nr_devices) == (("cuda", "tpu"), 4)


@pytest.mark.parametrize(
    ("mesh", "rows", "words"),
    [
        (mesh_of(3), 4, r"batch has shape \(4, 32\).*3 devices.*multiple of 3"),
        (Mesh(jax.devices()[:2], ("x",)), 4, "axes.*'x'.*split over 'data'"),
        (jax.devices(), 4, "mesh is a list"),
    ],
)
def test_a_bad_mesh_or_batch_is_explained(mesh, rows, words):
    with pytest.raises(ji.Error, match=words):
        streamed(problems.mlp(layers=1, rows=rows), adamw(), 1, mesh=mesh)


@pytest.mark.parametrize("fails", ["nothing", "registration", "both"])
def test_the_accelerator_path_or_one_warning_and_the_staged_one(fails, tmp_path, monkeypatch):
    """The CPU backend has `pinned_host`, but no DMA, so registration is a mock."""
    registered, kinds, device_put = {}, set(), jax.device_put

    def register(device, address, nbytes):
        if fails != "nothing":
            return really_register(device, address, nbytes)
        registered[address] = nbytes
        return lambda: registered.pop(address)

    def pin(arrays, targets=None, **options):
        kinds.update(getattr(x, "memory_kind", None) for x in jax.tree.leaves(targets))
        if fails == "both" and "pinned_host" in kinds:
            kinds.remove("pinned_host")
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: no pinned memory")
        return device_put(arrays, targets, **options)

    really_register, problem = compat.register_for_dma, problems.mlp(layers=6)
    monkeypatch.setattr(compat, "register_for_dma", register)
    monkeypatch.setattr(jax, "device_put", pin)
    monkeypatch.setattr("jinfinity.engine.base.typical_of", lambda devices: NAMED["h100"])
    monkeypatch.setattr(transfers, "has_link", lambda device: True)
    tiers = {"param_tier": "host", "optimizer_tier": "nvme", "activation_tier": "host"}
    config = ji.Config(device_memory=30_000, nvme_dir=tmp_path, **tiers)
    engine = ji.Engine(problem.loss_fn, problem.init, adamw(), config, mesh=mesh_of(2))
    with warnings.catch_warnings(record=True, action="always") as caught, engine:
        engine.step(*problem.arguments(0))
        assert_close(to_numpy(engine.params), resident(problem, adamw(), 1).params)
        assert (sum(registered.values()) >= problem.weight_bytes) == (fails == "nothing")
    assert ["slower path" in str(x.message) for x in caught] == [True] * (fails != "nothing")
    assert ("pinned_host" in kinds) == (fails != "both")
    gc.collect()
    assert not registered
