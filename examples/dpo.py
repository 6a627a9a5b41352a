"""Direct preference optimization (Rafailov et al., 2023), with a streamed reference model.

The reference is a tree of lazy arrays that is passed to each step. The engine streams it from its
own files, so it takes no swap space, is never written and is in no checkpoint.

    python examples/dpo.py HuggingFaceTB/SmolLM2-135M /mnt/nvme 1GiB

The arguments are a model's name or folder, a folder for swap files, and the budget of both the
device and the host. The preferences here are made up: they favour the answer that counts upwards.
"""

import sys

import jax
import numpy as np
import optax

import jinfinity as ji
from jinfinity.models import from_pretrained

name, nvme_dir, budget = sys.argv[1:]
BETA, PAIRS, LENGTH = 0.1, 2, 8


def batch_at(step):
    """Token ids of shape (pairs, 2, length). The first of each pair is the preferred one."""
    starts = np.random.default_rng(step).integers(LENGTH, 2 * LENGTH, (PAIRS, 1, 1))
    return (starts + np.array([[1], [-1]]) * np.arange(LENGTH)).astype(np.int32)


def log_probabilities(model, pairs):
    """Of each whole sequence. With real data, leave out the prompt's tokens and the padding."""
    tokens = pairs.reshape(-1, LENGTH)
    losses = optax.softmax_cross_entropy_with_integer_labels(model(tokens[:, :-1]), tokens[:, 1:])
    return -losses.sum(-1).reshape(-1, 2)


def loss_fn(policy, pairs, reference):
    rewards = BETA * (log_probabilities(policy, pairs) - log_probabilities(reference, pairs))
    return -jax.nn.log_sigmoid(rewards[:, 0] - rewards[:, 1]).mean()


reference = from_pretrained(name)  # Its weights are lazy, so this reads none of them.
config = ji.Config(device_memory=budget, host_memory=budget, nvme_dir=nvme_dir)
with ji.Engine(loss_fn, reference, optax.adamw(1e-5), config) as engine:
    for step in range(3):
        print(f"step {step + 1}: loss {engine.step(batch_at(step), reference).loss:.4f}")
