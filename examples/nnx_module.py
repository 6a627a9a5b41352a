"""An NNX module with BatchNorm and dropout, trained in micro-batches, saved and evaluated.

The engine optimizes the module's parameters. It keeps the batch statistics and the random state
that each step leaves, and saves them too.
"""

import tempfile

import jax
import numpy as np
import optax
from flax import nnx

import jinfinity as ji


class Classifier(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.List(nnx.Linear(128 if i else 4, 128, rngs=rngs) for i in range(6))
        self.norms = nnx.List(nnx.BatchNorm(128, momentum=0.8, rngs=rngs) for _ in range(6))
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(128, 4, rngs=rngs)

    def __call__(self, x):
        for layer, norm in zip(self.layers, self.norms, strict=True):
            x = self.dropout(jax.nn.gelu(norm(layer(x))))
        return self.head(x)


def batch_at(step):
    x = np.random.default_rng(step).standard_normal((32, 4), np.float32)
    return {"x": x, "label": x.argmax(-1)}


def loss_fn(model, batch):
    logits = model(batch["x"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()


def accuracy(model, batch):
    model.eval()  # Nothing that a function changes under `apply` is kept.
    return (model(batch["x"]).argmax(-1) == batch["label"]).mean()


def build():  # The engine runs this piece by piece, so the weights never have to fit in memory.
    return Classifier(nnx.Rngs(0))


with tempfile.TemporaryDirectory() as folder:
    budgets = {"device_memory": "400KiB", "host_memory": "600KiB", "nvme_dir": folder}
    config = ji.Config(**budgets, micro_batches=2)
    with ji.Engine(loss_fn, build, optax.adamw(3e-3), config) as engine:
        for step in range(30):
            loss = engine.step(batch_at(step)).loss
        engine.save(f"{folder}/checkpoints")

    with ji.Engine(loss_fn, build, optax.adamw(3e-3), config) as engine:
        engine.restore(f"{folder}/checkpoints")
        score = engine.apply(accuracy, batch_at(99))
        variance = engine.params.norms[0].var[...].mean()
        print(f"loss {loss:.4f}, accuracy {score:.2f}, running variance {variance:.2f}")
