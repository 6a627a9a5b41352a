"""A 3B GPT with all state on NVMe, against a 300M one, taking turns.

It needs 41 GB of disk. Exits non-zero unless the large one stays under 4 GiB of RSS, and within 1.2
times the small one's time for each parameter.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile

from contenders import Contender, machine, on_disk, parameters

SIZES = ({"layers": 24, "width": 1024}, {"layers": 60, "width": 2048})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--dir", default=".", help="a directory on the disk to measure")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.dir) as folder, contextlib.ExitStack() as stack:
        config = on_disk(folder, device_memory="1600MiB", host_memory="1600MiB")
        options = {"tokens": args.tokens, "clip": False, "config": config}
        pair = [
            stack.enter_context(Contender("contenders.streamed", **options, **x)) for x in SIZES
        ]
        # The disk is slow for a while after the large one's writes, which would flatter that one.
        rounds = [
            [min(pair[0].step() for _ in range(3)), pair[1].step()] for _ in range(args.steps + 1)
        ]
        peaks = [contender.peak_rss() >> 20 for contender in pair]
    paces = []
    for size, steps, peak in zip(SIZES, zip(*rounds, strict=True), peaks, strict=True):
        seconds, count = statistics.median(x[0] for x in steps[1:]), parameters(**size)
        paces.append(1e9 * seconds / count)
        print(
            f"{count / 1e6:.0f}M parameters: {seconds:.1f} s, {paces[-1]:.1f} ns a parameter, "
            f"{peak} MiB; losses {[round(x[1], 3) for x in steps]}"
        )
    print(f"ratio {paces[1] / paces[0]:.2f}; the large one's first step {rounds[0][1][0]:.0f} s")
    return 0 if peaks[1] < 4096 and paces[1] <= 1.2 * paces[0] else 1


if __name__ == "__main__":
    sys.exit(main())
