"""Steps that keep the old state, after a bad gradient or for any other reason."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import jinfinity as ji
from support.reference import adamw, assert_close, to_numpy

PARAMS = {"w": np.linspace(-1, 1, 8, dtype=np.float32)}
# Each step's factor of the gradient. The steps with 3 are rejected too, though they are finite.
FACTORS = [np.inf, 1, np.nan, 3, 2, 1]


def by_where(is_good, state, grads):
    new = state.apply_gradients(grads=grads)
    return jax.tree.map(functools.partial(jnp.where, is_good), new, state)


def by_arithmetic(is_good, state, grads):
    new = state.apply_gradients(grads=grads)
    return jax.tree.map(lambda a, b: is_good * a + (1 - is_good) * b, new, state)


def by_cond_afterwards(is_good, state, grads):
    new = state.apply_gradients(grads=grads)
    return jax.lax.cond(is_good, lambda: new, lambda: state)


def by_cond(is_good, state, grads):
    return jax.lax.cond(is_good, lambda: state.apply_gradients(grads=grads), lambda: state)


def never(is_good, state, grads):
    return state.apply_gradients(grads=grads)


def train(tx, skipping):
    @jax.jit
    def step(state, factor):
        return skipping(factor < 3, state, {"w": factor * jnp.sin(state.params["w"])})

    state = TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    for factor in FACTORS:
        state = step(state, np.float32(factor))
    return to_numpy(state.params)


@pytest.fixture
def tx():
    with contextlib.closing(ji.offload(adamw())) as offloaded:
        yield offloaded


@pytest.mark.parametrize("skipping", [by_where, by_arithmetic, by_cond_afterwards])
def test_a_choice_after_the_update_is_refused_while_it_is_traced(skipping, tx):
    state = TrainState.create(apply_fn=None, params=PARAMS, tx=tx)
    with pytest.raises(ji.Error, match=r"before and after an update.*jax\.lax\.cond"):
        jax.jit(skipping).trace(True, state, PARAMS)


def test_multi_steps_is_refused_outside(tx):
    with pytest.raises(ji.Error, match=r"before and after an update.*MultiSteps inside"):
        train(optax.MultiSteps(tx, 2), never)


def test_an_update_inside_a_branch_follows_optax(tx):
    assert_close(train(tx, by_cond), train(adamw(), by_where))


def test_apply_if_finite_follows_optax_on_either_side(tx):
    expected = train(optax.apply_if_finite(adamw(), 5), never)
    assert_close(train(optax.apply_if_finite(tx, 5), never), expected)
    with contextlib.closing(ji.offload(optax.apply_if_finite(adamw(), 5))) as outermost:
        assert_close(train(outermost, never), expected)


def test_other_uses_of_both_states_are_no_choice_between_them(tx):
    def twice(is_good, state, grads):
        new = state.apply_gradients(grads=grads).apply_gradients(grads=grads)
        new, _ = jax.jit(lambda a, b: (jax.tree.map(jnp.copy, a), b.step))(new, state)
        return jax.lax.cond(
            is_good, lambda a, _: a, lambda a, b: a.replace(step=b.step), new, state
        )

    with jax.checking_leaks():
        jax.jit(twice).trace(True, TrainState.create(apply_fn=None, params=PARAMS, tx=tx), PARAMS)
