"""Peak RSS from import to the last step, with state of over twice the whole RSS limit.

The limit is device_memory + host_memory + 600 MiB. Exits non-zero unless jinfinity keeps it and
resident JAX breaks it.
"""

import argparse
import sys
import tempfile

from contenders import Contender, machine, parameters

MiB = 1 << 20
STREAMED = "contenders.streamed"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--device-mib", type=int, default=250)
    parser.add_argument("--host-mib", type=int, default=200)
    parser.add_argument("--dir", default=".", help="a directory on a disk with 4 GB free")
    args = parser.parse_args()
    limit, state = args.device_mib + args.host_mib + 600, 12 * parameters(layers=args.layers) // MiB
    print(f"limit {limit} MiB, weights and moments {state} MiB, {machine()}")

    peaks = {}
    model = {"layers": args.layers, "tokens": args.tokens}
    with tempfile.TemporaryDirectory(dir=args.dir) as nvme_dir:
        budgets = {"device_memory": args.device_mib * MiB, "host_memory": args.host_mib * MiB}
        config = {"nvme_dir": nvme_dir, **budgets}
        runs = {
            "jinfinity": (STREAMED, {"clip": False, "config": config}),
            "jinfinity, clipped": (STREAMED, {"clip": True, "config": config}),
            "jinfinity, clipped, TensorStore": (
                STREAMED,
                {"clip": True, "config": {"nvme_io": "tensorstore", **config}},
            ),
            "resident": ("contenders.resident", {"clip": False}),
        }
        for name, (make, options) in runs.items():
            with Contender(make, **model, **options) as contender:
                for _ in range(args.steps):
                    contender.step()
                peaks[name] = contender.peak_rss() // MiB
            print(f"{name:32} {peaks[name]:5} MiB", flush=True)
    is_telling = state >= 2 * limit and peaks.pop("resident") > limit
    return 0 if is_telling and max(peaks.values()) <= limit else 1


if __name__ == "__main__":
    sys.exit(main())
