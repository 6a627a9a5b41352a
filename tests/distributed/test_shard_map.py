"""A `shard_map` around the whole loss streams, and gives what it gives in a plain loop."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.experimental import pallas as pl
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

import jinfinity as ji
from support.problems import features, normal, tokens
from support.reference import Problem, assert_same_run, resident, streamed
from support.zoo import DEPTH, WIDTH, layer, listed, score, stacked, table


def mesh_of(*shape):
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    return Mesh(devices, ("data", "model")[: len(shape)])


def rows(step):
    return (features(step, (4, WIDTH)),)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        hidden = nn.relu(nn.BatchNorm(False, epsilon=0.1)(nn.Dense(WIDTH)(x)))
        return x + nn.Dropout(0.2, deterministic=False)(hidden) / 4, None


def data_parallel(**options):
    """Scanned layers, with dropout and batch statistics of each shard's own."""
    model = nn.scan(
        nn.remat(Block),
        variable_axes={"params": 0, "batch_stats": 0},
        split_rngs={"params": True, "dropout": True},
        length=DEPTH,
    )()
    variables = jax.jit(lambda: model.init(jax.random.key(0), *rows(0), None))()

    def on_shard(params, x, key):
        rngs = {"dropout": jax.random.fold_in(key, lax.axis_index("data"))}
        given = {**variables, "params": params}
        (y, _), stats = model.apply(given, x, None, rngs=rngs, mutable="batch_stats")
        positive = lax.psum((y > 0).sum(), "data")
        return lax.pmean(score(y), "data"), (positive, jax.tree.map(lambda x: x[:2], stats))

    specs = {"in_specs": (P(), P("data"), P()), "out_specs": (P(), (P(), P("data")))}
    return Problem(
        jax.shard_map(on_shard, **specs, **options),
        lambda: variables["params"],
        lambda step: (*rows(step), jax.random.key(step)),
        has_aux=True,
    )


def tied_embedding(**options):
    """One leaf over the budget, and a mean that is taken outside."""

    def loss_fn(embedding, ids):
        def on_shard(embedding, ids):
            logits = jnp.tanh(embedding[ids[:, 0]]) @ embedding.T
            return optax.softmax_cross_entropy_with_integer_labels(logits, ids[:, 1])

        specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
        return jax.shard_map(on_shard, **specs, **options)(embedding, ids).mean()

    return Problem(loss_fn, table, lambda step: (tokens(step, (4, 2), 777),))


def rules_for_each_shard(**options):
    """A derivative that is not linear sees each shard's own cotangent."""
    clipped = jax.custom_vjp(lambda w: w)
    clipped.defvjp(lambda w: (w, None), lambda _, g: (jnp.clip(g, -1e-3, 1e-3),))

    def on_shard(params, x):
        def body(i, x):
            x = x + jnp.tanh(x @ params["w"][i] + clipped(params["b"][i])) / 2
            return lax.cond(x[0, 0] > 0, jnp.sin, jnp.negative, x)

        x = lax.fori_loop(0, DEPTH, body, x)
        size = lax.axis_size("data")
        x = x * lax.ppermute(x, "data", [(i, (i + 1) % size) for i in range(size)])
        return lax.pmean(score(x), "data")

    return Problem(
        jax.shard_map(on_shard, in_specs=(P(), P("data")), out_specs=P(), **options), stacked, rows
    )


def gathered_by_hand(**options):
    """FSDP, with all of the weights gathered before the first layer."""

    def on_shard(params, x):
        for w in lax.all_gather(params, "data", axis=1, tiled=True):
            x = x + jnp.tanh(x @ w) / 2
        return lax.pmean(score(x), "data")

    specs = {"in_specs": (P(None, "data"), P("data")), "out_specs": P()}
    return Problem(jax.shard_map(on_shard, **specs, **options), listed, rows)


def tensor_parallel(**options):
    def on_shard(params, x):
        for up, down in params:
            x = x + lax.psum(jnp.tanh(x @ up) @ down, "model") / 2
        return lax.pmean(score(x), "data")

    specs = {"in_specs": ([(P(None, "model"), P("model"))] * 8, P("data")), "out_specs": P()}
    return Problem(
        jax.shard_map(on_shard, **specs, **options),
        lambda: [(normal(i, WIDTH, 64), normal(9 + i, 64, WIDTH)) for i in range(8)],
        rows,
    )


def kernels_and_empty_results(**options):
    def doubled(source, target):
        target[...] = 2 * source[...]

    def body(x, weights):
        gain = pl.pallas_call(doubled, jax.ShapeDtypeStruct(x.shape, x.dtype), interpret=True)
        return layer(x, weights) * jnp.cos(gain(lax.stop_gradient(x) / 9)), x[:0]

    def on_shard(params, x):
        x, nothing = lax.scan(body, x, params)
        return lax.pmean(score(x) + nothing.sum(), "data")

    specs = {"in_specs": (P(), P("data")), "out_specs": P()}
    return Problem(jax.shard_map(on_shard, **specs, **options), stacked, rows)


def cases():
    usual = [(rules_for_each_shard, (2,), True)]
    makers = (data_parallel, tied_embedding, rules_for_each_shard, gathered_by_hand)
    every = [(make, (2,), check) for make in makers for check in (True, False)]
    every += [
        (data_parallel, (1,), False),
        (tied_embedding, (1,), True),
        (rules_for_each_shard, (4,), True),
    ]
    every += [(tensor_parallel, (2, 2), check) for check in (True, False)]
    every += [(kernels_and_empty_results, (2,), False)]
    for make, shape, check in dict.fromkeys(usual + every):
        marks = () if (make, shape, check) in usual else pytest.mark.exhaustive
        yield pytest.param(make, shape, check, marks=marks, id=f"{make.__name__}-{shape}-{check}")


def follows_the_plain_loop(problem, mesh, folder, ambient=None):
    optimizer, budget = optax.sgd(0.1, 0.9), problem.weight_bytes // 2
    tiers = {"param_tier": "nvme", "optimizer_tier": "nvme", "nvme_dir": folder}
    run = streamed(problem, optimizer, 3, problem.init(), mesh=mesh, device_memory=budget, **tiers)
    with jax.set_mesh(ambient):
        assert_same_run(run, resident(problem, optimizer, 3))
    assert run.stats.device.peak_bytes <= budget


@pytest.mark.parametrize(("make", "shape", "check_vma"), list(cases()))
def test_training_follows_the_plain_loop(make, shape, check_vma, tmp_path):
    mesh = mesh_of(*shape)
    follows_the_plain_loop(make(mesh=mesh, check_vma=check_vma), mesh, tmp_path)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("options", "mesh"),
    [
        ({"mesh": mesh_of(1)}, None),
        ({}, mesh_of(2)),
        ({"axis_names": {"data"}}, mesh_of(2, 2)),
    ],
    ids=["an engine with no mesh", "the ambient mesh", "one of two axes"],
)
def test_other_ways_to_name_the_mesh(options, mesh, tmp_path):
    follows_the_plain_loop(rules_for_each_shard(**options), mesh, tmp_path, mesh)


def test_a_shard_map_over_other_devices_is_refused_with_the_way_out():
    problem = tied_embedding(mesh=mesh_of(2))
    with pytest.raises(ji.Error, match=r"shard_map at .*test_shard_map.py.*2 devices.*mesh="):
        streamed(problem, optax.sgd(0.1), 1)
