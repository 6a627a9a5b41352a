"""An update that treats each layer of a stacked leaf alone needs only one layer at a time."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import Mesh
from optax.contrib import MuonDimensionNumbers

import jinfinity as ji
from jinfinity.core.boxes import extents, slices, whole
from jinfinity.optim.splitting import split_optimizer
from support.optimizers import EPS, FACTORED
from support.problems import features
from support.reference import Problem, assert_close, assert_same_run, resident, streamed, to_numpy

ON_DISK = {"param_tier": "nvme", "optimizer_tier": "nvme"}
exhaustive = pytest.mark.exhaustive


def muon(rows=-2, columns=-1, **options):
    numbers = MuonDimensionNumbers(rows, columns)
    return optax.contrib.muon(1e-2, muon_weight_dimension_numbers=numbers, **EPS, **options)


def over_layers(optimizer):
    return optax.GradientTransformation(jax.vmap(optimizer.init), jax.vmap(optimizer.update))


def clipped(optimizer):
    return optax.chain(optax.clip_by_global_norm(0.1), optimizer)


def stateless(fn):
    return optax.stateless(lambda updates, _: jax.tree.map(fn, updates))


def stack(*shape, axis=0):
    """A scan over one axis of a leaf. Within a layer, the matrices of any other axis are summed."""

    def layer(x, w):
        w = w.reshape(-1, *w.shape[-2:])
        return x + jnp.tanh(sum(x @ matrix for matrix in w))[:, : x.shape[1]] / 4, None

    def loss_fn(params, x):
        return jnp.square(lax.scan(layer, x, jnp.moveaxis(params["w"], axis, 0))[0] - 1).mean()

    rows = np.delete(shape, axis)[-2]
    weights = features(99, shape) / 6
    return Problem(loss_fn, lambda: {"w": weights}, lambda step: (features(step, (4, rows)),))


LAYERS = stack(32, 32, 48)
FEW = stack(12, 32, 48)
DECAY = np.linspace(0.5, 1, 12, dtype=np.float32)[:, None, None]
ADAFACTOR = optax.adafactor(1e-2, momentum=0.9, **FACTORED)


@pytest.mark.parametrize(
    ("problem", "optimizer", "settings"),
    [
        pytest.param(LAYERS, muon(), {}, id="muon"),
        pytest.param(FEW, ADAFACTOR, {}, id="adafactor"),
        pytest.param(
            stack(32, 12, 48, axis=1), clipped(muon(0, 2)), {}, id="second axis", marks=exhaustive
        ),
        pytest.param(
            FEW,
            optax.chain(optax.sgd(0.1, 0.9), stateless(lambda x: x * DECAY)),
            {},
            id="a rate for each layer",
            marks=exhaustive,
        ),
        pytest.param(FEW, over_layers(optax.lamb(1e-2, **EPS)), {}, id="vmap", marks=exhaustive),
        pytest.param(FEW, over_layers(muon()), {}, id="vmap of muon", marks=exhaustive),
        pytest.param(stack(6, 3, 32, 48), muon(), {}, id="two axes", marks=exhaustive),
        pytest.param(FEW, muon(adaptive=True), {}, id="adaptive", marks=exhaustive),
        pytest.param(stack(16, 32, 48), clipped(ADAFACTOR), {}, id="clipped", marks=exhaustive),
        pytest.param(FEW, muon(), {"micro_batches": 2}, id="micro-batches", marks=exhaustive),
        pytest.param(FEW, muon(), {"delayed_update": True}, id="delayed", marks=exhaustive),
    ],
)
def test_it_tracks_optax_in_less_memory_than_the_whole_leaf_needs(
    problem, optimizer, settings, tmp_path
):
    budgets = {"device_memory": problem.weight_bytes // 2, "host_memory": 2 * problem.weight_bytes}
    run = streamed(problem, optimizer, 3, nvme_dir=tmp_path, **ON_DISK, **budgets, **settings)
    delay = 0 if "delayed_update" in settings else None
    assert_same_run(run, resident(problem, optimizer, 3, delayed_after=delay))
    assert run.stats.host.peak_bytes <= budgets["host_memory"]


def test_stacked_layers_need_no_more_of_the_host_than_separate_ones(tmp_path):
    def unstacked(params, x):
        for w in params:
            x = x + jnp.tanh(x @ w)[:, :32] / 4
        return jnp.square(x - 1).mean()

    config = ji.Config(device_memory=LAYERS.weight_bytes // 2, nvme_dir=tmp_path, **ON_DISK)
    x, params = features(0), LAYERS.init()
    ours = ji.plan(LAYERS.loss_fn, params, muon(), config, x)
    theirs = ji.plan(unstacked, list(params["w"]), muon(), config, x)
    assert ours._facts.memory["total"]["host"] <= theirs._facts.memory["total"]["host"]
    assert ours._facts.traffic.written <= theirs._facts.traffic.written


@pytest.mark.parametrize(
    ("devices", "optimizer"),
    [
        (1, optax.chain(muon(), stateless(lambda x: x * DECAY[:3]))),
        pytest.param(3, ADAFACTOR, marks=exhaustive),
        pytest.param(2, optax.chain(muon(), stateless(lambda x: x * DECAY[:3])), marks=exhaustive),
    ],
)
def test_tiled_layers_are_saved_and_restored_into_another_layout(devices, optimizer, tmp_path):
    problem = stack(3, 32, 256)
    problem.arguments = lambda step: (features(step, (6, 32)),)
    mesh = Mesh(jax.devices()[:devices], ("data",))
    # On a mesh, the devices do the update. Either way the smaller budget decides the tiles.
    budget = {"host_memory": 190_000} if devices > 1 else {"device_memory": 90_000}
    config = ji.Config(nvme_dir=tmp_path, **ON_DISK, **budget)
    with ji.Engine(problem.loss_fn, problem.init(), optimizer, config, mesh=mesh) as engine:
        for step in range(2):
            engine.step(*problem.arguments(step))
        engine.save(tmp_path / "saved")
        layout = engine._state.plan.work.layout
    groups = set(layout.groups.values())
    assert len(groups) == 3 < len(layout.chunks)
    with ji.Engine(problem.loss_fn, problem.init(), optimizer) as engine:
        engine.restore(tmp_path / "saved")
        engine.step(*problem.arguments(2))
        state = to_numpy((engine.params, engine.opt_state))
    expected = resident(problem, optimizer, 3)
    assert_close(state, (expected.params, expected.opt_state))


def test_offload_keeps_the_shared_state_that_its_checkpoints_have():
    """Muon's coefficients went with the leaf in released versions, if it was the only one."""
    assert len(split_optimizer(muon(), FEW.init(), applies=False).leaves[0].state) == 2


def gram(x):
    return x @ x.mT


def while_loop(x):
    return lax.while_loop(lambda c: c[0] < 2, lambda c: (c[0] + 1, gram(c[1]) @ x / 9), (0, x))[1]


def scan_with_results(x):
    def step(total, row):
        return total + row, total * row

    return jnp.moveaxis(lax.scan(step, jnp.ones(x.shape[:-1]), jnp.moveaxis(x, -1, 0))[1], 0, -1)


def merged(x):
    flat = x.reshape(24, 5) * np.arange(24.0)[:, None]
    return (flat / flat.max(1, keepdims=True)).reshape(x.shape)


# On a leaf of (4, 6, 5), each with the axes along which it treats the slices alone.
UPDATES = {
    "muon": (muon(), [0]),
    "muon across the last axis": (muon(0, 1, ns_coeffs="dion"), [2]),
    "muon with a branch": (muon(preconditioning="aol"), [0]),
    "muon with an svd": (muon(preconditioning="spectral"), [0]),
    "muon on all of it": (muon((0, 1), 2), []),
    "adafactor": (optax.adafactor(1e-2, min_dim_size_to_factor=5), [0]),
    "adam with a count for each layer": (over_layers(optax.adam(1e-2)), [0, 1, 2]),
    "novograd with a norm for each layer": (over_layers(optax.novograd(1e-2)), [0]),
    "noise": (optax.noisy_sgd(0.1, key=0), []),
    "merged axes": (stateless(merged), [0, 1]),
    "a reshape across axes": (stateless(lambda x: x.reshape(3, 40).sort().reshape(x.shape)), []),
    "a transposed reshape": (stateless(lambda x: x.transpose(1, 0, 2).reshape(x.shape)), [2]),
    "swapped slices": (stateless(lambda x: x.at[:, :4].add(x[:, :4].transpose(1, 0, 2))), []),
    "a mean over layers": (stateless(lambda x: x - x.mean(0)), [1, 2]),
    "a running sum": (stateless(lambda x: x.cumsum(1)), [0, 2]),
    "reversed": (stateless(lambda x: x[::-1]), [1, 2]),
    "rolled": (stateless(lambda x: jnp.roll(x, 1, 0)), [1, 2]),
    "shifted": (stateless(lambda x: lax.pad(x, 0.0, [(1, -1, 0), (0, 0, 0), (0, 0, 0)])), [1, 2]),
    "the first layer": (stateless(lambda x: x * x[:1]), [1, 2]),
    "a threshold": (stateless(lambda x: x * (x >= lax.top_k(x, 2)[0][..., 1:])), [0, 1]),
    "a while loop": (stateless(while_loop), [0]),
    "a scan with results": (stateless(scan_with_results), [0, 1]),
    "a map over layers": (stateless(lambda x: lax.map(lambda w: gram(w) @ w, x)), [0]),
    "a scan over layers": (
        stateless(lambda x: lax.scan(lambda c, w: (c + w, c * w), x[0], x)[1]),
        [1, 2],
    ),
}
SLOW = [
    name for name, (_, axes) in UPDATES.items() if axes and ("mu" in name or "for each" in name)
]


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[exhaustive] * (x in SLOW)) for x in UPDATES]
)
def test_a_box_along_the_batch_axes_is_updated_as_in_the_whole(name):
    optimizer, expected = UPDATES[name]
    weights, gradient = features(0, (4, 6, 5)), features(1, (4, 6, 5))
    program = split_optimizer(optimizer, weights, whole_bytes=0)
    (update,) = program.leaves
    assert [x.axis for x in update.batch_axes] == expected
    if not expected:
        return

    # Any values will do for the scalars and the state.
    seeds = itertools.count(2)
    inputs = update.formula.graph.inputs[2:]
    rest = [(1 + np.abs(features(next(seeds), x.shape))).astype(x.dtype) for x in inputs]
    state, scalars = rest[: len(update.state)], rest[len(update.state) :]
    results = jax.jit(update.formula)([gradient, weights, *state], scalars)

    box = tuple((1, 3) if axis in expected else x for axis, x in enumerate(whole(weights.shape)))
    boxes = [box, *(update.state_box(i, x.shape, box) for i, x in enumerate(state))]
    arrays = [
        x[slices(box)] for x, box in zip([gradient, weights, *state], [box, *boxes], strict=True)
    ]
    part = program.narrowed(0, update.formula, extents(box))
    actual = jax.jit(part)(arrays, [*scalars, *[np.int32(1)] * len(expected)])
    for x, y, box in zip(actual, results, boxes, strict=True):
        np.testing.assert_allclose(x, y[slices(box)], rtol=1e-4, atol=1e-5)
