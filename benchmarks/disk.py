"""The 86M GPT's step at 64 tokens, against a bare O_DIRECT loop that reads and rewrites its state.

The loop's rate is bytes read and written a second, and so is the step's, by the system's count.
They take turns. Exits non-zero unless the step reaches 0.8 of the loop's rate.
"""

import argparse
import mmap
import os
import resource
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gpt
from contenders import machine, on_disk, parameters

import jinfinity as ji

FILE_BYTES, THREADS, STEPS = 16 << 20, 4, 4


def slow_down(rate: float) -> None:
    """Emulates a slower disk, which serves one request at a time."""
    lock, free_at = threading.Lock(), 0.0

    def slowed(move: Callable[..., int]) -> Callable[..., int]:
        def moving(file: int, buffers: list[memoryview], offset: int) -> int:
            nonlocal free_at
            with lock:
                free_at = done = max(free_at, time.perf_counter()) + len(buffers[0]) / rate
            count = move(file, buffers, offset)
            time.sleep(max(done - time.perf_counter(), 0))
            return count

        return moving

    os.preadv, os.pwritev = slowed(os.preadv), slowed(os.pwritev)


def bare_loop(folder: Path, nbytes: int) -> Callable[[], None]:
    buffers = [mmap.mmap(-1, FILE_BYTES, flags=mmap.MAP_PRIVATE) for _ in range(THREADS)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(os.urandom(FILE_BYTES))

    def lane(index: int) -> None:
        for number in range(index, nbytes // FILE_BYTES, THREADS):
            file = os.open(folder / str(number), os.O_RDWR | os.O_CREAT | os.O_DIRECT)
            os.preadv(file, [buffers[index]], 0)
            os.pwritev(file, [buffers[index]], 0)
            os.close(file)

    def sweep() -> None:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(lane, range(THREADS)))

    return sweep


def measure(action: Callable[[], None]) -> tuple[float, float, float]:
    """Its seconds, its disk's bytes a second, and the cores that it kept busy."""
    before, start = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter()
    action()
    after, seconds = resource.getrusage(resource.RUSAGE_SELF), time.perf_counter() - start
    blocks = after.ru_inblock + after.ru_oublock - before.ru_inblock - before.ru_oublock
    return seconds, 512 * blocks / seconds, (sum(after[:2]) - sum(before[:2])) / seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--rate", type=float, help="emulate a disk of this many bytes a second")
    parser.add_argument("--dir", default=".", help="a directory on the disk to measure")
    args = parser.parse_args()
    if args.rate:
        slow_down(args.rate)
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        *arguments, ids = gpt.problem(tokens=64, clip=False, config=on_disk(folder))
        loop = bare_loop(Path(folder), 12 * parameters())
        with ji.Engine(*arguments) as engine:

            def steps() -> None:
                for _ in range(STEPS):
                    engine.step(ids)
                engine._state.finish()

            rounds = [(measure(loop), measure(steps)) for _ in range(args.rounds + 1)][1:]
    bare, ours = (
        [*map(statistics.median, zip(*x, strict=True))] for x in zip(*rounds, strict=True)
    )
    ratio = statistics.median(b[1] / a[1] for a, b in rounds)
    print(
        f"{machine()}\nloop {bare[1] / 1e9:.2f} GB/s on {bare[2]:.2f} cores; "
        f"a step {ours[0] / STEPS:.2f} s, {ours[1] / 1e9:.2f} GB/s "
        f"on {ours[2]:.2f} cores; ratio {ratio:.2f}"
    )
    return 0 if ratio >= 0.8 else 1


if __name__ == "__main__":
    sys.exit(main())
