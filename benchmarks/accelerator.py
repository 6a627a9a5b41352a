"""Checks and measures the engine on the accelerators of this machine. It needs no network.

In turn: parity with plain JAX and the device budget; transfer rates against a raw pinned copy; the
step time against resident JAX on a Llama that fits; and TFLOP/s on one that does not. On the CPU
backend the same runs in a small form, whose rates say nothing about any accelerator. Exits non-zero
if parity or the budget fails.
"""

import argparse
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np
import optax
from contenders import machine
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jinfinity as ji
from jinfinity.memory.device import Links
from jinfinity.memory.host import allocate
from jinfinity.models.llama import Llama, LlamaConfig
from jinfinity.sharding import Form
from jinfinity.sizes import GiB, MiB, format_size

DEVICES = jax.local_devices()
MESH = Mesh(DEVICES, ("data",))
IS_SMALL = DEVICES[0].platform == "cpu"
OPTIMIZER = optax.adamw(1e-4, eps=1e-4)


class Job:
    """A Llama, and a batch of `rows` sequences for each device."""

    def __init__(
        self, features: int, layers: int, rows: int, length: int, mesh: Mesh = MESH
    ) -> None:
        self.mesh = mesh
        heads = max(features // 128, 2)
        config = LlamaConfig(
            vocab_size=4 * features,
            context_length=length,
            features=features,
            mlp_features=4 * features,
            layers=layers,
            heads=heads,
            kv_heads=heads,
            head_width=features // heads,
        )
        self.init = lambda: nnx.state(Llama(config, rngs=nnx.Rngs(0)))
        self.graphdef, shapes = nnx.split(nnx.eval_shape(lambda: Llama(config, rngs=nnx.Rngs(0))))
        self.parameters = sum(leaf.size for leaf in jax.tree.leaves(shapes))
        shape = (rows * mesh.size, length + 1)
        self.batch = np.random.default_rng(0).integers(4 * features, size=shape, dtype=np.int32)
        self.tokens = shape[0] * length

    def loss(self, params: Any, batch: jax.Array) -> jax.Array:
        return nnx.merge(self.graphdef, params).loss(batch)

    def engine(self, **settings: Any) -> ji.Engine:
        return ji.Engine(self.loss, self.init, OPTIMIZER, ji.Config(**settings), mesh=self.mesh)

    def resident(self, dtype: str) -> Callable[[], Any]:
        """Gives a function that takes a data-parallel step, and returns the weights."""

        def step(params: Any, state: Any, batch: jax.Array) -> tuple[Any, Any]:
            gradients = jax.grad(lambda p: self.loss(optax.tree.cast(p, dtype), batch))(params)
            updates, state = OPTIMIZER.update(gradients, state, params)
            return optax.apply_updates(params, updates), state

        everywhere = NamedSharding(self.mesh, PartitionSpec())
        params = jax.jit(self.init, out_shardings=everywhere)()
        carry = params, jax.jit(OPTIMIZER.init, out_shardings=everywhere)(params)
        jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=everywhere)
        batch = jax.device_put(self.batch, NamedSharding(self.mesh, PartitionSpec("data")))

        def run() -> Any:
            nonlocal carry
            carry = jax.block_until_ready(jitted(*carry, batch))
            return carry[0]

        return run


def median_seconds(*runs: Callable[[], object], rounds: int = 5) -> list[float]:
    """They take turns, after one round to warm up."""
    samples: list[list[float]] = [[] for _ in runs]
    for _ in range(1 + rounds):
        for run, seconds in zip(runs, samples, strict=True):
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
    return [statistics.median(seconds[1:]) for seconds in samples]


@contextmanager
def sampled_use() -> Iterator[list[int]]:
    """What the first device's allocator has in use, every millisecond. The CPU's does not say."""
    samples, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(1e-3):
            samples.append((DEVICES[0].memory_stats() or {}).get("bytes_in_use", 0))

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def parity() -> bool:
    job = Job(128, 8, 1, 16) if IS_SMALL else Job(1024, 8, 1, 128)
    budget = 2 * job.parameters
    with jax.default_matmul_precision("highest"):
        with job.engine(device_memory=budget, optimizer_tier="host") as engine:
            # Compiling tries kernels out on the device, which is no part of a step.
            engine.step(job.batch)
            with sampled_use() as samples:
                engine.step(job.batch)
            trained = jax.tree.map(np.asarray, engine.params)
            counted = engine.stats().device.peak_bytes
        step = job.resident("float32")
        expected = [jax.device_get(step()) for _ in range(2)][-1]
    errors = jax.tree.map(lambda a, b: np.abs(a - b).max(), trained, expected)
    error, sampled = max(jax.tree.leaves(errors)), max(samples)
    print(f"parity: after 2 steps the weights differ by at most {error:.1e} (limit 1e-5)")
    seen = f"{format_size(sampled)} by the allocator's" if sampled else "no other"
    print(f"budget: {format_size(counted)} by the engine's count, {seen}, of {format_size(budget)}")
    return bool(error <= 1e-5 and max(counted, sampled) <= budget)


def transfers() -> None:
    count, links = (16 if IS_SMALL else 256) * MiB // 4, Links(DEVICES)
    shape = (count * len(DEVICES),)
    form = Form(shape, shape, NamedSharding(MESH, PartitionSpec("data")))
    pool = allocate(4 * shape[0])
    links.register(pool)
    buffer = pool.view(np.float32).reshape(form.host_shape)
    buffer.fill(1)
    (on_device,) = links.put([buffer], [form])
    pinning = on_device.sharding.with_memory_kind("pinned_host")
    pinned = jax.device_put(on_device, pinning)

    def get() -> None:
        for target, source in zip(
            form.shards(buffer), *links.fetch([on_device], [form]), strict=True
        ):
            np.copyto(target, source)

    pairs = {
        "to the devices": (
            lambda: links.put([buffer], [form]),
            lambda: jax.device_put(pinned, form.sharding).block_until_ready(),
        ),
        "to the host": (get, lambda: jax.device_put(on_device, pinning).block_until_ready()),
    }
    for name, pair in pairs.items():
        ours, raw = (pool.nbytes / seconds / 1e9 for seconds in median_seconds(*pair))
        print(f"{name}: {ours:.1f} GB/s, {ours / raw:.2f} of a raw pinned copy's {raw:.1f}")


def against_resident() -> None:
    limit = (DEVICES[0].memory_stats() or {}).get("bytes_limit", 64 * MiB)
    # At 16K tokens, a layer takes resident JAX about 3 GiB. The engine gets a quarter of the card.
    job = Job(128, 4, 4, 64) if IS_SMALL else Job(2048, max(limit // (7 * GiB), 1), 8, 2048)
    resident = job.resident("bfloat16")
    tiers = {"param_tier": "host", "optimizer_tier": "host", "device_memory": limit // 4}
    with job.engine(compute_dtype="bfloat16", **tiers) as engine:
        ours, theirs = median_seconds(lambda: engine.step(job.batch), resident)
    print(
        f"{job.parameters / 1e6:,.0f}M parameters on the host, {job.tokens} tokens: {ours:.3f} s a "
        f"step, {ours / theirs:.2f} times resident JAX's, which recomputes nothing"
    )


def too_large(nvme_dir: str | None) -> None:
    features, rows, length = (128, 4, 64) if IS_SMALL else (4096, 8, 2048)
    # JAX's allocator takes three quarters of a card. A parameter has 14 bytes of state.
    card = (DEVICES[0].memory_stats() or {}).get("bytes_limit", 12 * MiB) * 4 // 3
    layers = card // (14 * 16 * features**2) + 1
    job = Job(features, layers, rows, length, Mesh(DEVICES[:1], ("data",)))
    budget = {"device_memory": card} if IS_SMALL else {}
    with job.engine(compute_dtype="bfloat16", nvme_dir=nvme_dir, **budget) as engine:
        (seconds,) = median_seconds(lambda: engine.step(job.batch), rounds=3)
        stats = engine.stats()
    rate = 6 * job.parameters * job.tokens / seconds / 1e12
    print(
        f"{job.parameters / 1e6:,.0f}M parameters, {format_size(14 * job.parameters)} of state, "
        f"{job.tokens} tokens: {seconds:.2f} s a step, {rate:.3g} TFLOP/s on one device at "
        f"6 FLOPs a parameter and token, {stats.stall_seconds / stats.seconds:.0%} stalled"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--nvme-dir", help="for what fits neither the devices nor the host")
    args = parser.parse_args()
    print(machine())
    print(f"{len(DEVICES)} x {DEVICES[0].device_kind}{', the small form' * IS_SMALL}", flush=True)
    is_right = parity()
    transfers()
    against_resident()
    try:
        too_large(args.nvme_dir)
    except ji.BudgetError as error:
        print(f"The large Llama was not run: {error}")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
