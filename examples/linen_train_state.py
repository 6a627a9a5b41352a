"""A Linen `TrainState` loop that moves to an `Engine` in mid-run, and carries on as it would have.

It has dropout, a learning rate that is set by hand, and an evaluation. The budgets are tiny, so
that even this small model is streamed from disk.
"""

import tempfile

import flax.linen as nn
import jax
import numpy as np
import optax
from flax.training.train_state import TrainState

import jinfinity as ji


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, x, *, train):
        for _ in range(6):
            x = nn.Dropout(0.1, deterministic=not train)(nn.gelu(nn.Dense(128)(x)))
        return nn.Dense(4)(x)


def batch_at(step):
    x = np.random.default_rng(step).standard_normal((16, 4), np.float32)
    return {"x": x, "label": x.argmax(-1)}


def loss_fn(params, batch, key):
    logits = model.apply({"params": params}, batch["x"], train=True, rngs={"dropout": key})
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()


def accuracy(params, batch):
    logits = model.apply({"params": params}, batch["x"], train=False)
    return (logits.argmax(-1) == batch["label"]).mean()


model = Classifier()
optimizer = optax.inject_hyperparams(optax.adamw)(learning_rate=3e-3, eps=1e-4)
params = model.init(jax.random.key(0), batch_at(0)["x"], train=False)["params"]
state = TrainState.create(apply_fn=model.apply, params=params, tx=optimizer)


# Before: a jitted step, with everything on the device.
@jax.jit
def train_step(state, batch, key):
    loss, gradients = jax.value_and_grad(loss_fn)(state.params, batch, key)
    return state.apply_gradients(grads=gradients), loss


for step in range(10):
    state, loss = train_step(state, batch_at(step), jax.random.key(step))

# After: the engine takes over the weights and the optimizer's state.
config = ji.Config(device_memory="300KiB", host_memory="500KiB", nvme_dir=tempfile.gettempdir())
with ji.Engine(loss_fn, state.params, optimizer, config, opt_state=state.opt_state) as engine:
    for step in range(10, 30):
        if step == 20:
            engine.opt_state.hyperparams["learning_rate"] = 3e-4
        loss = engine.step(batch_at(step), jax.random.key(step)).loss
    print(f"loss {loss:.4f}, accuracy {engine.apply(accuracy, batch_at(99)):.2f}")
