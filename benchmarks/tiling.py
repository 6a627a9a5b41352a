"""ZeRO-Infinity's tiling experiment: the largest hidden size that trains under one budget.

The model is one feed-forward layer, from the hidden size to four times that and back. Without
tiling, each product is hidden in a `custom_vjp`, which the engine must keep whole. Every size takes
two real steps. Exits non-zero unless tiling allows 8 times the hidden size.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jinfinity as ji

opaque_matmul = jax.custom_vjp(jnp.matmul)
opaque_matmul.defvjp(lambda x, w: (x @ w, (x, w)), lambda xw, g: (g @ xw[1].T, xw[0].T @ g))


def trains(hidden: int, matmul: Callable[..., jax.Array], config: ji.Config) -> bool:
    def init() -> list[jax.Array]:
        shapes = (hidden, 4 * hidden), (4 * hidden, hidden)
        return [jax.random.normal(jax.random.key(i), x) / x[0] ** 0.5 for i, x in enumerate(shapes)]

    def loss_fn(params: list[jax.Array], x: jax.Array) -> jax.Array:
        return jnp.square(matmul(jax.nn.gelu(matmul(x, params[0])), params[1])).mean()

    x = np.random.default_rng(0).standard_normal((8, hidden), np.float32)
    try:
        with ji.Engine(loss_fn, init, optax.sgd(0.1), config) as engine:
            return bool(engine.step(x).loss > engine.step(x).loss)
    except ji.BudgetError:
        return False


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device-memory", default="64MiB")
    parser.add_argument("--most", type=int, default=8192, help="8192 needs 2.2 GB of disk")
    parser.add_argument("--dir", default=".")
    args = parser.parse_args()
    largest = {}
    with tempfile.TemporaryDirectory(dir=args.dir) as nvme_dir:
        config = ji.Config(
            device_memory=args.device_memory, host_memory="256MiB", nvme_dir=nvme_dir
        )
        for name, matmul in (("whole", opaque_matmul), ("tiled", jnp.matmul)):
            hidden = 128
            while hidden < args.most and trains(2 * hidden, matmul, config):
                hidden *= 2
            largest[name] = hidden
            print(f"{name}: {hidden}{', the largest tried' * (hidden >= args.most)}", flush=True)
    return 0 if largest["tiled"] >= 8 * largest["whole"] else 1


if __name__ == "__main__":
    sys.exit(main())
