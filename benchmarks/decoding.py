"""Streamed forward passes and decoding, on RANDOM weights in a safetensors file.

The model is a float32 GPT-2 of 300M parameters, or with --large a bfloat16 Qwen3-4B. It compares
prefetching with loading each stage on demand, and decoding with a bare O_DIRECT read of the file,
and plots tokens a second against the batch size. Exits non-zero unless prefetching is 1.6 times as
fast, decoding reaches 0.8 of the bare rate, and the predictions are within 25%.
"""

import argparse
import contextlib
import functools
import mmap
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import matplotlib.pyplot as plt
import numpy as np
import random_models
from contenders import machine
from disk import slow_down
from flax import nnx

import jinfinity as ji
from jinfinity.inference.decoding import Decoder
from jinfinity.models import from_pretrained, presets
from jinfinity.models.hf import export, pretrained
from jinfinity.models.hf.config import HFConfig
from jinfinity.planning import actions
from jinfinity.runtime.probe import probe

CONFIG = ji.Config(device_memory="320MiB", host_memory="320MiB")
# With the interpreter, this is a quarter of the large model.
LARGE_CONFIG = ji.Config(device_memory="660MiB", host_memory="660MiB")
BLOCK, THREADS, BATCHES = 8 << 20, 4, (1, 4, 16, 64)


def write_model(folder: Path) -> None:
    hf_config = HFConfig(
        presets.PRESETS["small"] | {"n_embd": 1024, "n_layer": 24, "n_head": 16}, ""
    )
    noise = np.random.default_rng(0).normal(0, 0.02, 4 << 20).astype(np.float32)
    shapes = nnx.state(pretrained.abstract_model(hf_config))
    export.write_folder(
        folder, jax.tree.map(lambda x: noise[: x.size].reshape(x.shape), shapes), hf_config, {}
    )


def in_turns(rounds: int, *calls: Callable[[], Any]) -> list[list[float]]:
    def seconds(call: Callable[[], Any]) -> float:
        start = time.perf_counter()
        call()
        return time.perf_counter() - start

    return [list(map(seconds, calls)) for _ in range(rounds + 1)][1:]


def balanced_prefetching(model: Any) -> float:
    """The gain at a batch whose compute takes about as long as its reads."""
    rows = 4
    for _ in range(4):
        gain, imbalance = prefetching(model, rows)
        if 0.8 <= imbalance <= 1.25:
            break
        rows = max(round(rows * imbalance), 1)
    return gain


def prefetching(model: Any, rows: int) -> tuple[float, float]:
    """The gain, and the time of the reads against that of the compute."""
    (graphdef, params), ids = nnx.split(model), np.zeros((rows, 16), np.int32)
    # A read that keeps its place among the stages starts only when the one before has ended.
    in_order = property(lambda read: (read.target, actions.RUNS))

    def on_demand() -> None:
        with mock.patch.object(actions.Read, "writes", in_order):
            forward(ids)

    config = ji.Config(
        device_memory="320MiB",
        host_memory="320MiB",
        param_tier="nvme",
        nvme_dir=tempfile.gettempdir(),
    )
    with ji.stream(lambda params, ids: nnx.merge(graphdef, params)(ids), params, config) as forward:
        rounds = in_turns(5, lambda: forward(ids), on_demand)
        events = forward.stats().events
    last = [x for x in events if x.start > [x.end for x in events if x.name == "return"][-2]]
    busy = {
        lane: sum(x.end - x.start for x in last if x.lane == lane) for lane in ("read", "compute")
    }
    ratio = statistics.median(b / a for a, b in rounds)
    print(
        f"{ids.size} tokens: on demand reads {busy['read']:.2f} s and computes "
        f"{busy['compute']:.2f} s; prefetching is {ratio:.2f} times as fast"
    )
    return ratio, busy["read"] / busy["compute"]


def bare_read(path: Path) -> Callable[[], None]:
    buffers = [mmap.mmap(-1, BLOCK, flags=mmap.MAP_PRIVATE) for _ in range(THREADS)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)

    def lane(index: int) -> None:
        file = os.open(path, os.O_RDONLY | os.O_DIRECT)
        for offset in range(index * BLOCK, path.stat().st_size, THREADS * BLOCK):
            os.preadv(file, [buffers[index]], offset)
        os.close(file)

    def sweep() -> None:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(lane, range(THREADS)))

    return sweep


def report_busy_cores(path: Path) -> None:
    """Prints how much of its rate the bare read keeps while every core reads memory.

    A virtual disk that is served from its host's memory may use the same cores.
    """
    code = "import numpy; x = numpy.ones(1 << 25); input()\nwhile True: x.max()"
    command, read = ["nice", "-n19", sys.executable, "-c", code], bare_read(path)
    with contextlib.ExitStack() as stack:
        start = functools.partial(subprocess.Popen, command, stdin=subprocess.PIPE, bufsize=0)
        loads = [stack.enter_context(start()) for _ in os.sched_getaffinity(0)]
        for load in loads:
            stack.callback(load.kill)
        idle = statistics.median(x for (x,) in in_turns(5, read))
        for load in loads:
            load.stdin.write(b"\n")
        share = idle / statistics.median(x for (x,) in in_turns(5, read))
    print(f"bare: {path.stat().st_size / idle / 1e9:.1f} GB/s, and {share:.2f} of it on busy cores")


def decoding(model: Any, path: Path, batch: int, config: ji.Config) -> tuple[float, float, float]:
    """Tokens a second, their prediction, and the share of the disk's rate."""
    with contextlib.closing(Decoder(model, [[1]] * batch, 9, config)) as decoder:
        decoder.append(np.ones(batch, np.int32))
        before = decoder.stream.stats().nvme.read_bytes
        rounds = in_turns(7, lambda: decoder.append(np.ones(batch, np.int32)), bare_read(path))
        read = (decoder.stream.stats().nvme.read_bytes - before) / 8
        hardware = probe.__wrapped__(tuple(jax.devices()), (path.parent,), "auto", 0.2)
        predicted = batch / decoder.stream._state.plan.forecast(hardware).seconds
    share = statistics.median(b / a for a, b in rounds) * read / path.stat().st_size
    rate = batch / statistics.median(a for a, _ in rounds)
    print(
        f"batch {batch}: {rate:.3g} tokens/s, predicted {predicted:.3g}; "
        f"{read / 2**20:.0f} MiB a pass, at {share:.2f} of the bare rate",
        flush=True,
    )
    return rate, predicted, share


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", type=float, help="emulate a disk of this many bytes a second")
    parser.add_argument("--large", action="store_true", help="take the model of 8 GB")
    parser.add_argument("--plot", type=Path, help="an SVG file to write")
    parser.add_argument("--dir", default=".", help="a directory on the disk to measure")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        path, config = Path(folder, "model"), LARGE_CONFIG if args.large else CONFIG
        if args.large:
            random_models.write_safetensors(path, random_models.SHAPES["dense"])
        else:
            write_model(path)
        model, file = from_pretrained(path), path / "model.safetensors"
        if args.rate:
            slow_down(args.rate)
        report_busy_cores(file)
        prefetches = args.large or balanced_prefetching(model) >= 1.6
        batches = BATCHES if args.plot else BATCHES[:1]
        rates, predictions, shares = zip(
            *(decoding(model, file, x, config) for x in batches), strict=True
        )
    if args.plot:
        plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jinfinity"}
        figure, axis = plt.subplots(figsize=(5, 3), layout="constrained")
        axis.loglog(batches, rates, "o-", label="measured")
        axis.loglog(batches, predictions, "--", label="predicted")
        axis.set(xlabel="prompts in a batch", ylabel="tokens a second")
        axis.set_xticks(batches, map(str, batches))
        axis.legend()
        figure.savefig(args.plot, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    is_predicted = np.allclose(predictions, rates, rtol=0.25)
    return 0 if prefetches and shares[0] >= 0.8 and is_predicted else 1


if __name__ == "__main__":
    sys.exit(main())
