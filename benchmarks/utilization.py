"""The SIMULATED rate of llama-8b on one H100, at 8 x 4,096 tokens a step in bfloat16.

Nothing runs on a GPU: each figure is a plan's prediction. The temporaries are a GPU's only with the
extra gpu-compiler. Recomputation is not counted among the FLOPs, nor is attention's masked half.
Exits non-zero unless every machine reaches 400 TFLOP/s without gradient clipping.
"""

import argparse
import sys

import gpt
import jax
from flax import nnx
from jax.sharding import AbstractMesh

import jinfinity as ji
from jinfinity.models import presets
from jinfinity.models.hf import pretrained
from jinfinity.models.hf.config import HFConfig
from jinfinity.training.objective import loss_of

MACHINES = ("h100", "a3-highgpu-1g")
LLAMA, ROWS, LENGTH, TARGET = presets.PRESETS["llama-8b"], 8, 4096, 400


def simulated(hardware: str, *, clip: bool) -> float:
    """Prints and returns the TFLOP/s."""
    graphdef, params = nnx.split(pretrained.abstract_model(HFConfig(LLAMA, "")))
    plan = ji.plan(
        loss_of(graphdef),
        params,
        gpt.optimizer(clip=clip),
        ji.Config(compute_dtype="bfloat16"),
        jax.ShapeDtypeStruct((ROWS, LENGTH + 1), "int32"),
        mesh=AbstractMesh((1,), ("data",)),
        hardware=hardware,
    )
    width = LLAMA["hidden_size"]
    # The embedding is looked up, not multiplied. A query meets half of the keys and of the values.
    weights = sum(x.size for x in jax.tree.leaves(params) if x.ndim == 2)
    weights -= LLAMA["vocab_size"] * width
    flops = 6 * (weights + LLAMA["num_hidden_layers"] * LENGTH * width) * ROWS * LENGTH
    rate, facts = flops / plan.step_seconds / 1e12, plan._facts
    busy = ", ".join(f"{part} {time:.2f} s" for part, time in facts.prediction.busy.items())
    print(
        f"{hardware}{', clipped' * clip}: {rate:.0f} TFLOP/s (simulated), "
        f"{plan.step_seconds:.2f} s a step\n"
        f"    {facts.saved_stages} of {facts.stages} stages save their products; busy: {busy}\n"
        f"    temporaries {facts.temporaries}",
        flush=True,
    )
    return rate


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hardware", nargs="+", default=MACHINES)
    machines = parser.parse_args().hardware
    rates = [simulated(hardware, clip=False) for hardware in machines]
    for hardware in machines:
        simulated(hardware, clip=True)
    return 0 if min(rates) >= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
