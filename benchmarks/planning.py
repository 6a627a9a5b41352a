"""How long large models take to plan, and how that changes with their depth and the budget.

Each time is the CPU time of a new process, and includes tracing and compiling. Exits non-zero
unless llama-70b plans in under 10 s of wall time, ten times its layers cost at most about ten times
as much, and no budget makes llama-8b or a 64B Linen GPT cost more than it or have over 8 distinct
stages.
"""

import argparse
import multiprocessing
import statistics
import sys
import time
from typing import Any, NamedTuple

from contenders import machine

# In GiB. The last holds each model with all of its state.
BUDGETS = {"llama-8b": (8, 24, 70, 400), "gpt-64b": (8, 24, 70, 2000)}
# Two runs of one plan differ by about this much.
NOISE = 1.1


class Result(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    stages: int
    distinct: int


def problem(name: str, **changes: int) -> tuple[Any, ...]:
    """The loss, the shapes of the weights and the shape of a batch."""
    import gpt
    import jax
    from flax import nnx

    from jinfinity.models import presets
    from jinfinity.models.hf import pretrained
    from jinfinity.models.hf.config import HFConfig

    if name == "gpt-64b":
        model, ids = gpt.GPT(layers=80, width=8192), gpt.batch(gpt.SEQUENCE)
        return model.apply, jax.eval_shape(model.init, jax.random.key(0), ids), ids
    hf_config = HFConfig(presets.PRESETS[name] | changes, "")
    graphdef, params = nnx.split(pretrained.abstract_model(hf_config))

    def loss_fn(params: Any, batch: jax.Array) -> jax.Array:
        return nnx.merge(graphdef, params).loss(batch)

    return loss_fn, params, jax.ShapeDtypeStruct((1, 4097), "int32")


def plan(name: str, budget: int, hardware: str | None, **changes: int) -> Result:
    import gpt

    import jinfinity as ji

    loss_fn, params, batch = problem(name, **changes)
    host = max(budget, 200)
    config = ji.Config(device_memory=budget << 30, host_memory=host << 30, nvme_dir="swap")
    cpu, wall = time.process_time(), time.perf_counter()
    found = ji.plan(loss_fn, params, gpt.optimizer(clip=True), config, batch, hardware=hardware)
    cpu, wall = time.process_time() - cpu, time.perf_counter() - wall
    return Result(cpu, wall, found._facts.stages, found._facts.distinct_stages)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hardware", help="a machine to plan for, in place of this one")
    parser.add_argument("--repeats", type=int, default=3, help="of llama-70b, the yardstick")
    parser.add_argument("--depth", type=int, default=800, help="of the deep llama-70b; 0 for none")
    args = parser.parse_args()
    print(machine())
    print(f"{'model':10} {'device':>9} {'CPU':>7} {'wall':>7} {'stages':>6} {'distinct':>8}")
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:

        def measure(name: str, budget: int, **changes: int) -> Result:
            result = pool.apply(plan, (name, budget, args.hardware), changes)
            row = "{:10} {:5} GiB {:5.1f} s {:5.1f} s {:6} {:8}"
            print(row.format(name, budget, *result), flush=True)
            return result

        large = [measure("llama-70b", 70) for _ in range(args.repeats)]
        others = [measure(name, budget) for name in BUDGETS for budget in BUDGETS[name]]
        deep = measure("llama-70b", 70, num_hidden_layers=args.depth) if args.depth else None
    seconds = statistics.median(x.cpu_seconds for x in large)
    targets = (
        statistics.median(x.wall_seconds for x in large) < 10,
        all(x.cpu_seconds <= NOISE * seconds for x in others),
        all(x.distinct <= 8 for x in [*large, *others]),
        not deep or deep.cpu_seconds <= NOISE * seconds * args.depth / 80,
    )
    return 0 if all(targets) else 1


if __name__ == "__main__":
    sys.exit(main())
