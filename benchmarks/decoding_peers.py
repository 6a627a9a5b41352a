"""Decoding from disk against llama.cpp and accelerate, each in a quarter of the model's size.

The three take turns on the same RANDOM bfloat16 weights. Each has a control group of its own, whose
limit counts the page cache, so this needs the right to make groups under --cgroup. llama-bench
comes with llama.cpp. conda-forge's build has no AVX, so try one for this processor too. The rest
comes from the extras `reference` and `benchmarks`. Exits non-zero unless jinfinity is ahead of
both, for a dense model and for one with experts.
"""

import argparse
import contextlib
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import random_models
from contenders import Contender, forget_cached, machine

from jinfinity.core.sizes import MiB

TOKENS = {"dense": 3, "experts": 16}
# What the interpreter and the libraries take. For jinfinity it is the documented allowance.
OVERHEAD = 600 * MiB
OURS = "jinfinity"


def own_group() -> Path:
    """This process's group for memory, in either version of control groups."""
    lines = (x.split(":", 2) for x in Path("/proc/self/cgroup").read_text().splitlines())
    paths = {controller: path for _, controller, path in lines}
    return Path(
        "/sys/fs/cgroup" + (f"/memory{paths['memory']}" if "memory" in paths else paths[""])
    )


@contextlib.contextmanager
def limited(parent: Path, nbytes: int) -> Iterator[str]:
    group = Path(tempfile.mkdtemp(prefix="jinfinity-", dir=parent))
    try:
        limits = (group / name for name in ("memory.limit_in_bytes", "memory.max"))
        if (limit := next(filter(Path.exists, limits), None)) is None:
            sys.exit(f"Groups under {parent} cannot limit memory. Name another with --cgroup.")
        limit.write_text(str(nbytes))
        yield str(group)
    finally:
        group.rmdir()


def compare(name: str, root: Path, args: argparse.Namespace) -> bool:
    folder, gguf, tokens = root / name, root / f"{name}.gguf", TOKENS[name]
    if not gguf.exists():
        random_models.write_safetensors(folder, random_models.SHAPES[name])
        random_models.write_gguf(gguf, folder, random_models.SHAPES[name])
    weights = folder / "model.safetensors"
    limit = weights.stat().st_size // 4
    budgets = dict.fromkeys(("device_memory", "host_memory"), (limit - OVERHEAD) // 2)
    entries = {
        OURS: ("ours", {"folder": str(folder), "steps": args.rounds + 1, "config": budgets}),
        "llama.cpp": ("llama_cpp", {"file": str(gguf), "program": args.llama_bench}),
        # It maps what it offloads, so it needs room for that in the page cache.
        "accelerate": ("accelerate", {"folder": str(folder), "memory": limit - 3 * OVERHEAD // 2}),
    }
    with contextlib.ExitStack() as stack:
        contenders = {}
        for who, (make, options) in entries.items():
            # Cached pages would be charged to whoever wrote or read them first.
            forget_cached(weights), forget_cached(gguf)
            group = stack.enter_context(limited(args.cgroup, limit))
            contender = Contender(f"decoders.{make}", group=group, tokens=tokens, **options)
            contenders[who] = stack.enter_context(contender)
            contender.step()
        before = contenders[OURS].disk_bytes()
        rounds = [{who: x.step()[1] for who, x in contenders.items()} for _ in range(args.rounds)]
        read = (contenders[OURS].disk_bytes() - before) / (args.rounds * tokens)
        peak = contenders[OURS].peak_rss()
    print(
        f"{name}: {4 * limit / MiB:.0f} MiB of weights in {limit / MiB:.0f} MiB; {OURS} reads "
        f"{read / MiB:.0f} MiB a token, and its RSS peaks at {peak / MiB:.0f} MiB"
    )
    gains = {}
    for who in entries:
        ratios = [x[who] / x[OURS] for x in rounds]
        gains[who], rate = statistics.median(ratios), 1 / statistics.median(x[who] for x in rounds)
        lead = f"; {OURS} is {gains[who]:.2f} ({min(ratios):.2f} to {max(ratios):.2f}) times that"
        print(f"  {who}: {rate:.2f} tokens a second{lead * (who != OURS)}", flush=True)
    return all(gain > 1 for who, gain in gains.items() if who != OURS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=TOKENS, default=list(TOKENS))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-bench", default="llama-bench", help="that program's path")
    parser.add_argument("--cgroup", type=Path, default=own_group(), help="by default, its own")
    parser.add_argument("--dir", default=".", help="a directory with 23 GB free, on the disk")
    parser.add_argument(
        "--keep", type=Path, help="instead, one that keeps the models for next time"
    )
    args = parser.parse_args()
    print(machine())
    are_ahead = []
    for name in args.models:
        with tempfile.TemporaryDirectory(dir=args.dir) as folder:
            are_ahead.append(compare(name, args.keep or Path(folder), args))
    return int(not all(are_ahead))


if __name__ == "__main__":
    sys.exit(main())
