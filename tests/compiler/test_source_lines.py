"""An error names an operation by the user's line, whoever made the operation."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P

import jinfinity as ji
from jinfinity.compiler.graph import trace
from jinfinity.compiler.windows import windowed

WEIGHTS, IDS = np.ones((512, 64), "f"), np.zeros(4, int)
MESH = jax.sharding.Mesh(jax.devices()[:1], ("data",))


def lookup(w, ids):
    return w[ids].sum()


def library_loss(w, ids):
    return ji.cross_entropy(jnp.ones((4, 64)), w, ids, block_size=128).sum()


def flax_layer(w, ids):
    return nn.Dense(64, use_bias=False).apply({"params": {"kernel": w}}, jnp.ones(512)).sum()


def scanned(w, ids):
    return lax.scan(jax.checkpoint(_turn), jnp.ones(64), w.reshape(8, 64, 64))[0].sum()


def _turn(x, w):
    return x @ w, None


@pytest.mark.parametrize("fn", [lookup, library_loss, flax_layer, scanned])
def test_every_use_of_weights_has_a_line_of_the_user(fn):
    model = windowed(trace(fn, WEIGHTS, IDS)[0], 1, 4096, None)
    users = {str(model.graph.ops[use.stop - 1]) for use in model.uses}
    assert users
    for user in users:
        assert user.split(" at ")[-1].startswith(__file__), user


def ordered(w, ids):
    return jnp.sort(w, axis=None)[ids].sum()


def with_own_derivative(fn):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvps(lambda tangent, _, w, ids: fn(tangent, ids), None)
    return wrapped


def branching(w, ids):
    return lax.cond(ids[0] > 0, lookup, ordered, w, ids)


@pytest.mark.parametrize(
    ("loss_fn", "words"),
    [
        (ordered, r"sort at \S+:\d+:\d+ \(ordered\)"),
        (with_own_derivative(lookup), r"custom_jvp_call at \S+:\d+:\d+ \(lookup\)"),
        (
            jax.shard_map(branching, mesh=MESH, in_specs=P(), out_specs=P()),
            r"cond at \S+:\d+:\d+ \(branching\)",
        ),
    ],
    ids=["a cached library function", "a wrapper with no line", "inside a shard_map"],
)
def test_a_refusal_names_the_operation_and_its_line(loss_fn, words):
    jax.eval_shape(functools.partial(jnp.sort, axis=None), WEIGHTS)
    config = ji.Config(device_memory=WEIGHTS.nbytes // 2)
    with pytest.raises(ji.BudgetError, match=f"^{words} uses") as caught:
        ji.plan(loss_fn, WEIGHTS, optax.set_to_zero(), config, IDS)
    assert __file__ in str(caught.value)
