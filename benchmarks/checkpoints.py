"""Starting, saving and restoring the 86M GPT, against the bare disk and through a slow bucket.

The yardstick is an O_DIRECT loop that reads and writes as many bytes, or a copy of the state by
all cores if that takes longer. They take turns. Planning and compiling are not counted. The bucket
is a local folder whose every request waits 100 ms. Exits non-zero unless filling and restoring
reach 0.7 of their yardstick, and restoring from the bucket is 20 times as fast as with --before.
"""

import argparse
import contextlib
import json
import mmap
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import bucket
import gpt
import jax
import jax.numpy as jnp
import numpy as np
from contenders import forget_cached, machine, on_disk, parameters

import jinfinity as ji

FILE_BYTES, THREADS, LATENCY = 16 << 20, 4, 0.1
# Bytes a parameter: the model's file, a checkpoint, and the state with its bfloat16 copy.
MODEL, SAVED, STATE = 2, 12, 14
# The host has less than four times the checkpoint, as it has for any large model.
SETTINGS = {"device_memory": "250MiB", "host_memory": "2GiB", "compute_dtype": "bfloat16"}
ON_HOST = SETTINGS | {"param_tier": "host", "optimizer_tier": "host"}


def seconds(action: Callable[[], object]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def settled(action: Callable[[], object]) -> float:
    """Its seconds, once the disk has finished with what came before."""
    os.sync()
    return seconds(action)


def untouched(nbytes: int) -> np.ndarray:
    pages = mmap.mmap(-1, nbytes, flags=mmap.MAP_PRIVATE)
    pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def buffer(nbytes: int) -> np.ndarray:
    memory = untouched(nbytes)
    memory[:] = np.resize(np.frombuffer(os.urandom(1 << 20), np.uint8), nbytes)
    return memory


class Yardstick:
    """Moves bytes with nothing else to do."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._parameters = parameters()
        self._files = self._parameters / FILE_BYTES
        self._buffers = [buffer(FILE_BYTES) for _ in range(THREADS)]
        self._kept: list[np.ndarray] = []
        self._cores = len(os.sched_getaffinity(0))
        self._copied = [buffer(self._cores << 27).reshape(self._cores, -1) for _ in "ab"]

    def seconds(self, read: int, written: int, *, is_durable: bool = False) -> float:
        """The least time for these bytes a parameter."""
        for name in ("old", "new"):
            shutil.rmtree(self._folder / name, ignore_errors=True)
            (self._folder / name).mkdir()
        # A virtual disk may serve a second read faster, and a checkpoint is read only once.
        self._disk(0, read, is_durable=True, name="old")
        disk = settled(lambda: self._disk(read, written, is_durable=is_durable, name="new"))
        self._kept.clear()
        with ThreadPoolExecutor(self._cores) as pool:
            copy = seconds(lambda: list(pool.map(np.copyto, *self._copied)))
        return max(disk, copy * max(read, written) * self._parameters / self._copied[0].size)

    def _disk(self, read: int, written: int, *, is_durable: bool, name: str) -> None:
        def lane(index: int) -> None:
            for number in range(index, round(max(read, written) * self._files), THREADS):
                if number < round(read * self._files):
                    file = os.open(self._folder / "old" / str(number), os.O_RDONLY | os.O_DIRECT)
                    # What is read and not written stays in memory, which is new.
                    target = self._buffers[index] if written else untouched(FILE_BYTES)
                    self._kept.append(target)
                    os.preadv(file, [target], 0)
                    os.close(file)
                if number < round(written * self._files):
                    flags = os.O_WRONLY | os.O_CREAT | os.O_DIRECT
                    file = os.open(self._folder / name / str(number), flags)
                    os.pwritev(file, [self._buffers[index]], 0)
                    if is_durable:
                        os.fsync(file)
                    os.close(file)

        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(lane, range(THREADS)))


@contextlib.contextmanager
def engine_with(config: dict[str, Any], params: Any = None) -> Iterator[tuple[ji.Engine, Any]]:
    loss_fn, init, *rest, ids = gpt.problem(tokens=4, clip=False, config=config)
    with ji.Engine(loss_fn, init if params is None else params, *rest) as engine:
        yield engine, ids


def write_model(path: Path) -> Any:
    """Returns random weights that are read lazily from a bfloat16 file, as a hub model's are."""
    from jinfinity.checkpoint import safetensors

    shapes, tree = jax.tree.flatten(jax.eval_shape(gpt.problem(tokens=4, clip=False, config={})[1]))
    values = np.random.default_rng(0).normal(0, 0.02, 100_003).astype(jnp.bfloat16)
    safetensors.write_file(path, {str(i): np.resize(values, x.shape) for i, x in enumerate(shapes)})
    tensors = safetensors.read_file(path)
    return tree.unflatten(tensors[str(i)].astype(np.float32) for i in range(len(shapes)))


def locally(folder: Path, rounds: int) -> bool:
    """Prints the local figures, and returns whether they meet their target."""
    yardstick, params = Yardstick(folder), write_model(folder / "model")
    results: dict[str, list[tuple[float, float, int]]] = {}

    def note(name: str, action: Callable[[], object], read: int, written: int) -> None:
        bare = yardstick.seconds(read, written, is_durable=name.startswith("save"))
        results.setdefault(name, []).append((bare, settled(action), read + written))

    def measure(tier: str, config: dict[str, Any]) -> None:
        is_disk = tier == "disk"
        with engine_with(config, params) as (engine, ids):
            sources, state = dict(engine._model.sources), engine._state
            engine.step(ids)
            plan, updater = state.plan, engine._arrays.updater

            def empty() -> None:
                with state.resetting():
                    engine._arrays.updater = None

            def restore() -> None:
                engine.restore(folder / "saved")
                engine._arrays.updater = state.shield.run(lambda: engine._create(plan))

            def fill() -> None:
                state.shield.run(lambda: state.create(plan, sources, updater))

            for _ in range(rounds):
                shutil.rmtree(folder / "saved", ignore_errors=True)
                state.finish()
                save = lambda: engine.save(folder / "saved")  # noqa: E731
                note(f"save from the {tier}", save, SAVED * is_disk, SAVED)
                if is_disk:
                    empty()
                    forget_cached(folder / "model")
                    note("fill the disk from a model's file", fill, MODEL, STATE)
                empty()
                note(f"restore to the {tier}", restore, SAVED, STATE * is_disk)

    measure("disk", on_disk(str(folder / "swap"), **SETTINGS))
    measure("host", ON_HOST)
    is_met = True
    for name, rows in results.items():
        bare, ours, moved = map(statistics.median, zip(*rows, strict=True))
        ratios = [row[0] / row[1] for row in rows]
        gigabytes = moved * parameters() / 1e9
        print(
            f"{name}: {ours:.2f} s, {gigabytes / ours:.2f} GB/s; yardstick {gigabytes / bare:.2f}; "
            f"ratio {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        )
        is_met &= name.startswith("save") or statistics.median(ratios) >= 0.7
    return is_met


def through_bucket(folder: Path, port: int) -> dict[str, float]:
    """Restores, steps and saves. It also runs on earlier versions, each with its own checkpoint."""
    name, times = f"run-{os.getpid()}", {}
    with bucket.mounted(folder, port, LATENCY), engine_with(ON_HOST) as (engine, ids):
        engine.restore(folder / "saved")
        engine.step(ids)
        times["save"] = seconds(lambda: engine.save(bucket.URL + name))
    with bucket.mounted(folder, port, LATENCY), engine_with(ON_HOST) as (engine, ids):
        create = engine._state.create
        engine._state.create = lambda *x: times.update(fill=seconds(lambda: create(*x)))
        times["restore"] = seconds(lambda: engine.restore(bucket.URL + name))
        engine.step(ids)
    shutil.rmtree(folder / name)
    return {"save": times["save"], "restore": times["restore"] + times["fill"]}


def remotely(folder: Path, before: str | None) -> bool:
    """Prints the bucket's figures, and returns whether they meet their target."""
    serve = [sys.executable, bucket.__file__, str(folder), str(LATENCY)]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as server:
        try:
            port = server.stdout.readline().strip()
            now = through_bucket(folder, int(port))
            command = [before, Path(__file__).resolve(), "--served", folder, port]
            old = json.loads(subprocess.check_output(command, cwd=folder)) if before else {}
        finally:
            server.kill()
    for name, taken in now.items():
        gain = f"; before {old[name]:.1f} s, {old[name] / taken:.1f} times as long" if old else ""
        print(f"{name} through the bucket: {taken:.2f} s{gain}")
    return not old or old["restore"] >= 20 * now["restore"]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--dir", default=".", help="a directory on the disk to measure")
    parser.add_argument("--before", help="a Python that has an earlier jinfinity installed")
    parser.add_argument("--served", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.served:
        print(json.dumps(through_bucket(Path(args.served[0]), int(args.served[1]))))
        return 0
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.dir) as name:
        folder = Path(name).resolve()
        return 0 if all([locally(folder, args.rounds), remotely(folder, args.before)]) else 1


if __name__ == "__main__":
    sys.exit(main())
