"""Step time against resident JAX, and disk traffic, with all of the 86M GPT's state on NVMe.

Both recompute each layer in the backward pass. Their steps alternate, and the ratio is the median
over the pairs. Exits non-zero if a target is missed.
"""

import argparse
import math
import statistics
import sys
import tempfile

from contenders import Contender, machine, parameters, resident, streamed

MAX_RATIO = 1.15
MAX_BYTES = {False: 29, True: 37}


def compare(args: argparse.Namespace, nvme_dir: str, *, clip: bool) -> bool:
    config = {
        "device_memory": args.device_memory,
        "host_memory": args.host_memory,
        "nvme_dir": nvme_dir,
        "param_tier": "nvme",
        "optimizer_tier": "nvme",
    }
    with (
        Contender(resident, tokens=args.tokens, clip=clip) as theirs,
        Contender(streamed, tokens=args.tokens, clip=clip, config=config) as ours,
    ):
        theirs.step(), ours.step()
        before = ours.disk_bytes()
        pairs = [(theirs.step(), ours.step()) for _ in range(args.steps)]
        traffic = (ours.disk_bytes() - before) / args.steps / parameters()
        peaks = theirs.peak_rss() >> 20, ours.peak_rss() >> 20

    ratios = [b[0] / a[0] for a, b in pairs]
    seconds = [statistics.median(step[0] for step in side) for side in zip(*pairs, strict=True)]
    agree = all(math.isclose(a[1], b[1], rel_tol=1e-4) for a, b in pairs)
    print(
        f"{'clipped' if clip else 'plain':8} resident {seconds[0]:.2f} s, {peaks[0]} MiB; "
        f"jinfinity {seconds[1]:.2f} s, {peaks[1]} MiB; ratio {statistics.median(ratios):.3f} "
        f"({min(ratios):.2f} to {max(ratios):.2f}); {traffic:.1f} disk bytes a parameter; "
        f"losses {'agree' if agree else 'DIFFER'}",
        flush=True,
    )
    return agree and statistics.median(ratios) <= MAX_RATIO and traffic <= MAX_BYTES[clip]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--device-memory", default="250MiB")
    parser.add_argument("--host-memory", default="200MiB")
    parser.add_argument("--dir", default=".", help="a directory on the disk to measure")
    args = parser.parse_args()
    print(f"{args.tokens} tokens a step, {machine()}")
    with tempfile.TemporaryDirectory(dir=args.dir) as nvme_dir:
        met = [compare(args, nvme_dir, clip=clip) for clip in (False, True)]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
