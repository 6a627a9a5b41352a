"""Step time against resident JAX, and disk traffic, on the 86M GPT.

With all state on NVMe, both recompute each layer in the backward pass. With budgets that hold
everything, neither does. Their steps alternate, and the ratio is the median over the pairs. Exits
non-zero if a target is missed.
"""

import argparse
import math
import statistics
import sys
import tempfile
from typing import Any

from contenders import Contender, machine, on_disk, parameters

MAX_BYTES = {False: 29, True: 37}


def compare(
    name: str, config: dict[str, Any], target: float, steps: int, turn: int, **model: Any
) -> bool:
    with (
        Contender("contenders.resident", remat=bool(config), **model) as theirs,
        Contender("contenders.streamed", config=config, **model) as ours,
    ):
        for _ in range(2):
            theirs.step(), ours.step()
        before = ours.disk_bytes()
        pairs = [
            [[x.step() for _ in range(turn)][-1] for x in (theirs, ours)] for _ in range(steps)
        ]
        traffic = (ours.disk_bytes() - before) / (steps * turn) / parameters()
        peaks = theirs.peak_rss() >> 20, ours.peak_rss() >> 20

    ratios = [b[0] / a[0] for a, b in pairs]
    seconds = [statistics.median(step[0] for step in side) for side in zip(*pairs, strict=True)]
    agree = all(math.isclose(a[1], b[1], rel_tol=1e-4) for a, b in pairs)
    print(
        f"{name}, {model}: resident {seconds[0]:.2f} s, {peaks[0]} MiB; "
        f"jinfinity {seconds[1]:.2f} s, {peaks[1]} MiB; ratio {statistics.median(ratios):.3f} "
        f"({min(ratios):.2f} to {max(ratios):.2f}); {traffic:.1f} disk bytes a parameter; "
        f"losses {'agree' if agree else 'DIFFER'}",
        flush=True,
    )
    return agree and statistics.median(ratios) <= target and traffic <= MAX_BYTES[model["clip"]]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--turn", type=int, default=1, help="steps in a turn; the last is timed")
    parser.add_argument("--only", default="", help="the start of a case's name")
    parser.add_argument("--dir", default=".", help="a directory on the disk to measure")
    args = parser.parse_args()
    print(machine())
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        cases = [
            ("on NVMe, small", on_disk(folder), 512, 1.15),
            ("on NVMe, large", on_disk(folder, host_memory="260MiB"), 2048, 1.05),
            ("with room", {}, 512, 1.05),
        ]
        met = [
            compare(name, config, target, args.steps, args.turn, tokens=tokens, clip=clip)
            for name, config, tokens, target in cases
            for clip in (False, True)
            if name.startswith(args.only)
        ]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
