"""The 86M GPT's step with all state on disk, against a bare O_DIRECT loop that rewrites as much.

Float32 state, compact state, the loop and perhaps DeepSpeed take turns, each in its own process.
Rates are bytes read and written a second, by the system's count. Exits non-zero unless the float32
step reaches 0.85 of the loop's rate, and the compact one is 1.6 times as fast. The disk is the
limit only while the cores have time to spare, so watch that column, and lower --tokens or --rate.
"""

import argparse
import contextlib
import itertools
import mmap
import os
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from contenders import Contender, Step, machine, on_disk, parameters

FILE_BYTES, THREADS, STEPS = 16 << 20, 4, 4
# DeepSpeed spends its first step recording the order of the layers.
WARM_UP = 2
LOOP_TARGET, COMPACT_TARGET, CHECKSUM_TARGET = 0.85, 1.6, 1.03
LOOP, UNCHECKED = "bare loop", "float32, no checksums"


class Turn(NamedTuple):
    """The mean of one contender's steps in one round."""

    seconds: float
    disk_bytes: float
    cores: float

    @property
    def rate(self) -> float:
        return self.disk_bytes / self.seconds


def slow_down(rate: float) -> None:
    """Emulates a slower disk, which serves one request at a time."""
    lock, free_at = threading.Lock(), 0.0

    def slowed(move: Callable[..., int]) -> Callable[..., int]:
        def moving(file: int, buffers: list[memoryview], offset: int) -> int:
            nonlocal free_at
            with lock:
                free_at = done = max(free_at, time.perf_counter()) + sum(map(len, buffers)) / rate
            count = move(file, buffers, offset)
            time.sleep(max(done - time.perf_counter(), 0))
            return count

        return moving

    os.preadv, os.pwritev = slowed(os.preadv), slowed(os.pwritev)


@contextlib.contextmanager
def bare_loop(*, folder: str, files: int, rate: float | None) -> Iterator[Step]:
    if rate:
        slow_down(rate)
    buffers = [mmap.mmap(-1, FILE_BYTES, flags=mmap.MAP_PRIVATE) for _ in range(THREADS)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(FILE_BYTES))

    def lane(index: int) -> None:
        for number in range(index, files, THREADS):
            file = os.open(f"{folder}/{number}", os.O_RDWR | os.O_CREAT | os.O_DIRECT)
            os.preadv(file, [buffers[index]], 0)
            os.pwritev(file, [buffers[index]], 0)
            os.close(file)

    with ThreadPoolExecutor(THREADS) as pool:
        yield lambda: len(list(pool.map(lane, range(THREADS))))


@contextlib.contextmanager
def streamed(*, rate: float | None, has_checksums: bool = True, **problem: Any) -> Iterator[Step]:
    """Steps that overlap as they do in training, but for the last of each turn."""
    import gpt

    import jinfinity as ji
    from jinfinity.memory import checksums

    if rate:
        slow_down(rate)
    if not has_checksums:
        checksums.add_checksums = lambda *_: None
    *arguments, ids = gpt.problem(**problem)
    count = itertools.count(1 - WARM_UP)

    def step() -> float:
        loss = float(engine.step(ids).loss)
        if next(count) % STEPS == 0:
            engine._state._runtime.drain()
        return loss

    with ji.Engine(*arguments) as engine:
        yield step


def entries(args: argparse.Namespace, folder: str, size: int) -> dict[str, dict[str, Any]]:
    """The arguments of each `Contender`."""

    def ours(state_format: str) -> dict[str, Any]:
        config = on_disk(folder, state_format=state_format, compute_dtype=args.compute_dtype)
        problem = {"tokens": args.tokens, "clip": False, "config": config}
        return {"make": "disk.streamed", "rate": args.rate, **problem}

    loop = {"make": "disk.bare_loop", "files": 12 * size // FILE_BYTES, "rate": args.rate}
    found = {
        LOOP: loop | {"folder": tempfile.mkdtemp(dir=folder)},
        "float32": ours("float32"),
        "compact": ours("compact"),
    }
    if args.checksums:
        found[UNCHECKED] = ours("float32") | {"has_checksums": False}
    if args.deepspeed:
        found["DeepSpeed"] = {
            "make": "torch_contenders.deepspeed_nvme",
            "python": str(args.deepspeed.absolute() / "bin/python"),
            "keeps_pages": True,
            "tokens": args.tokens,
            "folder": tempfile.mkdtemp(dir=folder),
            "pipelined": True,
        }
    return found


def take_turn(contender: Contender) -> Turn:
    def counts() -> tuple[int, float]:
        fields = Path(f"/proc/{contender._process.pid}/stat").read_text().split(")")[-1].split()
        return contender.disk_bytes(), sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")

    before = counts()
    seconds = sum(contender.step()[0] for _ in range(STEPS))
    disk_bytes, busy = (b - a for a, b in zip(before, counts(), strict=True))
    return Turn(seconds / STEPS, disk_bytes / STEPS, busy / seconds)


def report(rounds: list[dict[str, Turn]], size: int) -> bool:
    """Prints medians over the rounds, and returns whether the targets are met."""
    shares, speeds = {}, {}
    columns = ("seconds", "bytes/param", "GB/s", "cores", "of the loop", "speed-up")
    print(" " * 22 + "".join(f"{column:>13}" for column in columns))
    for name in rounds[0]:
        rows = [
            (
                *(x[name].seconds, x[name].disk_bytes / size, x[name].rate / 1e9, x[name].cores),
                x[name].rate / x[LOOP].rate,
                x["float32"].seconds / x[name].seconds,
            )
            for x in rounds
        ]
        cells = *_, shares[name], speeds[name] = [*map(statistics.median, zip(*rows, strict=True))]
        print(f"{name:<22}" + "".join(f"{x:>13.2f}" for x in cells[: 4 if name == LOOP else None]))
    is_cheap = speeds.get(UNCHECKED, 1) <= CHECKSUM_TARGET
    return shares["float32"] >= LOOP_TARGET and speeds["compact"] >= COMPACT_TARGET and is_cheap


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--compute-dtype", choices=["bfloat16"], help="for jinfinity alone")
    parser.add_argument("--checksums", action="store_true", help="also time a step without them")
    parser.add_argument("--dir", default=".", help="a directory on the disk to measure")
    # DeepSpeed's I/O does not pass through Python, where the slower disk is emulated.
    either = parser.add_mutually_exclusive_group()
    either.add_argument("--rate", type=float, help="emulate a disk of this many bytes a second")
    either.add_argument("--deepspeed", type=Path, help="the environment that compare.py makes")
    args = parser.parse_args()
    size = parameters()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=Path(args.dir).absolute()))
        every = entries(args, folder, size).items()
        contenders = {name: stack.enter_context(Contender(**entry)) for name, entry in every}
        for contender in [*contenders.values()] * WARM_UP:
            contender.step()
        rounds = [
            {name: take_turn(contender) for name, contender in contenders.items()}
            for _ in range(args.rounds)
        ]
    print(f"{machine()}, {args.tokens} tokens, median of {args.rounds} rounds")
    return 0 if report(rounds, size) else 1


if __name__ == "__main__":
    sys.exit(main())
