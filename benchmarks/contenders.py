"""Ways to train the benchmarks' GPT, each in a process of its own, measured from outside it."""

import multiprocessing
import os
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Self

Step = Callable[[], float]


def resident(*, tokens: int, clip: bool, **size: int) -> Step:
    """Plain JAX with per-layer remat, in one jitted and donated step."""
    import gpt
    import jax
    import optax

    model, ids, optimizer = gpt.GPT(remat=True, **size), gpt.batch(tokens), gpt.optimizer(clip=clip)

    def update(state: Any, ids: Any) -> tuple[Any, Any]:
        params, moments = state
        loss, gradients = jax.value_and_grad(model.apply)(params, ids)
        updates, moments = optimizer.update(gradients, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    params = jax.jit(model.init)(jax.random.key(0), ids)
    state, jitted = (params, optimizer.init(params)), jax.jit(update, donate_argnums=0)

    def step() -> float:
        nonlocal state
        state, loss = jax.block_until_ready(jitted(state, ids))
        return float(loss)

    return step


def streamed(*, tokens: int, clip: bool, config: dict[str, Any], **size: int) -> Step:
    import gpt
    import jax

    import jinfinity as ji

    model, ids, optimizer = gpt.GPT(**size), gpt.batch(tokens), gpt.optimizer(clip=clip)
    engine = ji.Engine(
        model.apply, lambda: model.init(jax.random.key(0), ids), optimizer, ji.Config(**config)
    )

    def step() -> float:
        loss = float(engine.step(ids).loss)
        # The last writes would hide behind the next step, but here they are charged to this one.
        engine._state._runtime.drain()
        return loss

    return step


def _serve(pipe: Connection, make: Callable[..., Step], options: dict[str, Any]) -> None:
    step = make(**options)
    while pipe.recv():
        start = time.perf_counter()
        loss = step()
        pipe.send((time.perf_counter() - start, loss))


class Contender:
    """Takes a step when asked to."""

    def __init__(self, make: Callable[..., Step], **options: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, make, options))
        self._process.start()
        theirs.close()

    def step(self) -> tuple[float, float]:
        """The seconds that it took, and its loss."""
        self._pipe.send(True)
        return self._pipe.recv()

    def disk_bytes(self) -> int:
        return self._count("io", "read_bytes") + self._count("io", "write_bytes")

    def peak_rss(self) -> int:
        return self._count("status", "VmHWM") * 1024

    def _count(self, file: str, key: str) -> int:
        lines = Path(f"/proc/{self._process.pid}/{file}").read_text().splitlines()
        return next(int(line.split()[1]) for line in lines if line.startswith(key))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._process.is_alive():
            self._pipe.send(False)
        self._process.join()


def parameters(**size: int) -> int:
    import gpt
    import jax

    shapes = jax.eval_shape(gpt.GPT(**size).init, jax.random.key(0), gpt.batch(2))
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


def machine() -> str:
    from importlib.metadata import version

    return f"{len(os.sched_getaffinity(0))} cores, jax {version('jax')}"
