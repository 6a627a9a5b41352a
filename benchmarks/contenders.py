"""Ways to train the benchmarks' GPT, each in a process of its own, measured from outside it."""

import importlib
import json
import os
import platform
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

Step = Callable[[], float]

# By default glibc maps every large buffer anew, so a baseline would spend much of each step in page
# faults that the engine mostly avoids. These give it huge pages and a heap that it never shrinks.
_TUNABLES = {"hugetlb": 1, "mmap_max": 0, "arena_max": 1, "trim_threshold": 1 << 40}
_KEEPING_PAGES = ":".join(f"glibc.malloc.{name}={value}" for name, value in _TUNABLES.items())


@contextmanager
def resident(*, tokens: int, clip: bool, remat: bool = True, **size: int) -> Iterator[Step]:
    """Plain JAX in one jitted and donated step."""
    import gpt
    import jax
    import optax

    model, ids, optimizer = (
        gpt.GPT(remat=remat, **size),
        gpt.batch(tokens),
        gpt.optimizer(clip=clip),
    )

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

    yield step


@contextmanager
def streamed(
    *, tokens: int, clip: bool, config: dict[str, Any], timeline: str = "", **size: int
) -> Iterator[Step]:
    import gpt

    import jinfinity as ji

    *arguments, ids = gpt.problem(tokens=tokens, clip=clip, config=config, **size)

    def step() -> float:
        loss = float(engine.step(ids).loss)
        # The last writes would hide behind the next step, but here they are charged to this one.
        engine._state._runtime.drain()
        return loss

    with ji.Engine(*arguments) as engine:
        yield step
        if timeline:
            for _ in range(2):
                engine.step(ids)
            engine.stats().write_timeline(timeline)


def on_disk(nvme_dir: str, **settings: Any) -> dict[str, Any]:
    """All state on NVMe. Activations leave the device, so that every stage is recomputed."""
    tiers = {"param_tier": "nvme", "optimizer_tier": "nvme", "activation_tier": "host"}
    return (
        {"device_memory": "250MiB", "host_memory": "200MiB", "nvme_dir": nvme_dir}
        | tiers
        | settings
    )


class Contender:
    """Takes a step when asked to.

    Args:
        make: The function that yields its step, as "module.function".
        python: An interpreter that has what it needs.
        keeps_pages: Whether glibc is told to keep freed memory, which inflates `peak_rss`.
    """

    def __init__(
        self, make: str, python: str = sys.executable, *, keeps_pages: bool = False, **options: Any
    ) -> None:
        results, theirs = os.pipe()
        path = {"PATH": f"{Path(python).parent}{os.pathsep}{os.environ['PATH']}"}
        self._process = subprocess.Popen(
            [python, __file__, make, json.dumps(options), str(theirs)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[theirs],
            env=os.environ | path | ({"GLIBC_TUNABLES": _KEEPING_PAGES} if keeps_pages else {}),
        )
        os.close(theirs)
        self._results = os.fdopen(results)

    def step(self) -> tuple[float, float]:
        """The seconds that it took, and its loss."""
        assert self._process.stdin is not None
        os.write(self._process.stdin.fileno(), b"\n")
        if not (line := self._results.readline()):
            raise RuntimeError(f"{self._process.args[2]} has ended")
        return tuple(json.loads(line))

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
        self._process.communicate()
        self._results.close()


def peak_rss(make: str, python: str = sys.executable, **options: Any) -> int:
    """Of three steps under glibc's default settings, which give freed memory back."""
    with Contender(make, python, **options) as contender:
        for _ in range(3):
            contender.step()
        return contender.peak_rss()


def parameters(**size: int) -> int:
    import gpt
    import jax

    shapes = jax.eval_shape(gpt.GPT(**size).init, jax.random.key(0), gpt.batch(2))
    return sum(leaf.size for leaf in jax.tree.leaves(shapes))


def forget_cached(path: Path) -> None:
    """Drops a file from the page cache."""
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def machine() -> str:
    from importlib.metadata import version

    from jinfinity import _native

    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    cpu = f"{next(iter(names), platform.machine())} ({_native.instruction_sets()[0]})"
    return f"{len(os.sched_getaffinity(0))} cores of {cpu}, jax {version('jax')}"


def _serve(make: str, options: str, results: str) -> None:
    module, name = make.split(".")
    with getattr(importlib.import_module(module), name)(**json.loads(options)) as step:
        for _ in sys.stdin:
            start = time.perf_counter()
            loss = step()
            os.write(int(results), f"{json.dumps([time.perf_counter() - start, loss])}\n".encode())


if __name__ == "__main__":
    _serve(*sys.argv[1:])
