"""Long sequences, whose activations are tiled.

`train` takes steps with a two-layer Llama on one sequence, and exits non-zero unless its losses are
those of resident JAX and its peak RSS is within device_memory + host_memory + 600 MiB.

`plan` asks XLA's GPU compiler whether llama-8b fits one H100 at each length, and exits non-zero
unless it does at the first. It needs the extra gpu-compiler, and runs nothing on a GPU.
"""

import argparse
import math
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from contenders import Contender, Step, machine

MiB = 1 << 20
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "vocab_size": 49_152,
}


def problem(tokens: int, **changes: int) -> tuple[Any, Any, Any, Any]:
    """The loss, initialiser, optimizer and batch of llama-8b with `changes` to its config.json."""
    import numpy as np
    import optax
    from flax import nnx

    from jinfinity.models.hf import pretrained
    from jinfinity.models.hf.config import HFConfig
    from jinfinity.models.presets import PRESETS
    from jinfinity.training.objective import loss_of

    values = PRESETS["llama-8b"] | changes | {"max_position_embeddings": tokens}
    config = HFConfig(values, "the benchmark")
    graphdef = nnx.graphdef(nnx.eval_shape(lambda: pretrained.build(config, 0)))
    # Few enough words occur that one step changes the loss.
    ids = np.random.default_rng(0).integers(0, 256, (1, tokens + 1), np.int32)
    return loss_of(graphdef), lambda: nnx.state(pretrained.build(config, 0)), optax.adamw(1e-2), ids


@contextmanager
def streamed(*, tokens: int, config: dict[str, Any]) -> Iterator[Step]:
    import jinfinity as ji

    *arguments, ids = problem(tokens, **SMALL)
    with ji.Engine(*arguments, ji.Config(**config)) as engine:
        yield lambda: float(engine.step(ids).loss)


@contextmanager
def resident(*, tokens: int) -> Iterator[Step]:
    import jax
    import optax

    loss_fn, init, optimizer, ids = problem(tokens, **SMALL)
    differentiate, params = jax.jit(jax.value_and_grad(loss_fn)), jax.jit(init)()
    moments = optimizer.init(params)

    def step() -> float:
        nonlocal params, moments
        loss, gradients = differentiate(params, ids)
        updates, moments = optimizer.update(gradients, moments, params)
        params = optax.apply_updates(params, updates)
        return float(loss)

    yield step


def train(args: argparse.Namespace) -> bool:
    limit = args.device_mib + args.host_mib + 600
    print(f"{args.tokens:,} tokens, limit {limit} MiB, {machine()}")
    losses, peaks = {}, {}
    with tempfile.TemporaryDirectory(dir=args.dir) as nvme_dir:
        budgets = {"device_memory": args.device_mib * MiB, "host_memory": args.host_mib * MiB}
        runs = {"streamed": {"config": {"nvme_dir": nvme_dir, **budgets}}, "resident": {}}
        for name, options in runs.items():
            with Contender(f"long_context.{name}", tokens=args.tokens, **options) as contender:
                losses[name] = [contender.step()[1] for _ in range(args.steps)]
                peaks[name] = contender.peak_rss() // MiB
            print(f"{name:10} {peaks[name]:5} MiB, losses {losses[name]}", flush=True)
    pairs = zip(*losses.values(), strict=True)
    return peaks["streamed"] <= limit and all(math.isclose(a, b, rel_tol=1e-5) for a, b in pairs)


def plan(args: argparse.Namespace) -> bool:
    import jinfinity as ji
    from jinfinity.core.sizes import format_size
    from jinfinity.planning.gpu_compiler import cuda_version

    if cuda_version() is None:
        sys.exit("Install jinfinity with the extra gpu-compiler.")
    config = ji.Config(compute_dtype="bfloat16", nvme_dir="/mnt/nvme")
    fits = []
    for tokens in args.tokens:
        *arguments, ids = problem(tokens, num_hidden_layers=args.layers)
        try:
            found = ji.plan(*arguments, config, ids, hardware=args.hardware)
        except ji.BudgetError as error:
            print(f"{tokens:,} tokens: {error}", flush=True)
            continue
        fits.append(tokens)
        memory = found._facts.memory
        saved = ", ".join(f"{format_size(n)} {x}" for x, n in memory["saved activations"].items())
        print(
            f"{tokens:,} tokens: fits, with temporaries {found._facts.temporaries}. "
            f"Saved activations: {saved}. Simulated step: {found.step_seconds:.0f} s",
            flush=True,
        )
    return args.tokens[0] in fits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    training = commands.add_parser("train")
    training.add_argument("--tokens", type=int, default=16_384)
    training.add_argument("--steps", type=int, default=2)
    training.add_argument("--device-mib", type=int, default=100)
    training.add_argument("--host-mib", type=int, default=100)
    training.add_argument("--dir", default=".", help="a directory on a disk with 200 MB free")
    training.set_defaults(run=train)
    planning = commands.add_parser("plan")
    planning.add_argument("--tokens", type=int, nargs="+", default=[131_072, 500_000])
    planning.add_argument("--layers", type=int, default=32)
    planning.add_argument("--hardware", default="a3-highgpu-1g")
    planning.set_defaults(run=plan)
    args = parser.parse_args()
    return 0 if args.run(args) else 1


if __name__ == "__main__":
    sys.exit(main())
