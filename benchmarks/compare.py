"""jinfinity against resident JAX, resident PyTorch and DeepSpeed, taking turns on the 86M GPT.

Writes a table, a plot and a timeline into --out. PyTorch and DeepSpeed come from PyPI into their
own environment, which needs libaio-dev and libnuma-dev. Exits non-zero unless jinfinity is 1.5
times as fast as DeepSpeed's faster NVMe setting, in half the peak RSS of its leaner one.
"""

import argparse
import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
from contenders import Contender, machine, on_disk

PEERS = ("torch==2.13.0", "deepspeed==0.20.3")
OURS = "jinfinity, NVMe"


def environment(folder: Path) -> str:
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [folder / "bin/pip", "install", "numpy", "ninja", "setuptools", "wheel", *PEERS]
        subprocess.run(install, check=True, env=os.environ | {"DS_ACCELERATOR": "cpu"})
    return str(folder.absolute() / "bin/python")


def measure(args: argparse.Namespace, folder: str) -> dict[str, tuple[list[float], int]]:
    python, timeline = environment(args.environment), str(args.out / "timeline.svg")
    recomputing = {"clip": False, "config": on_disk(folder)}
    config = on_disk(folder, activation_tier="auto", device_memory="390MiB", host_memory="170MiB")
    ours = {"clip": False, "config": config, "timeline": timeline}
    entries = {
        "JAX, resident": ("contenders.resident", sys.executable, {"clip": False}),
        "PyTorch, resident": ("torch_contenders.resident", python, {}),
        "jinfinity, NVMe, recomputing": ("contenders.streamed", sys.executable, recomputing),
        OURS: ("contenders.streamed", sys.executable, ours),
    }
    for name, pipelined in (("DeepSpeed, NVMe", False), ("DeepSpeed, NVMe, pipelined", True)):
        options = {"folder": tempfile.mkdtemp(dir=folder), "pipelined": pipelined}
        entries[name] = "torch_contenders.deepspeed_nvme", python, options
    with contextlib.ExitStack() as stack:
        contenders = {}
        for name, (make, python, options) in entries.items():
            contender = stack.enter_context(Contender(make, python, tokens=args.tokens, **options))
            # DeepSpeed spends its first step recording the order of the layers.
            contender.step(), contender.step()
            contenders[name] = contender
        rounds = [{name: x.step()[0] for name, x in contenders.items()} for _ in range(args.steps)]
        return {
            name: ([x[name] for x in rounds], contenders[name].peak_rss() >> 20) for name in entries
        }


def plot(results: dict[str, tuple[list[float], int]], path: Path) -> None:
    plt.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "jinfinity"}
    figure, axes = plt.subplots(1, 2, figsize=(9, 2.4), sharey=True, layout="constrained")
    columns = {
        "seconds a step": [round(statistics.median(x), 2) for x, _ in results.values()],
        "peak RSS, MiB": [rss for _, rss in results.values()],
    }
    colours = ["#228833" if name.startswith(OURS) else "#999999" for name in results]
    for axis, (title, values) in zip(axes, columns.items(), strict=True):
        axis.bar_label(axis.barh(list(results), values, color=colours), padding=3)
        axis.set(xlabel=title, xlim=(0, 1.15 * max(values)))
    axes[0].invert_yaxis()
    figure.savefig(path, metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--steps", type=int, default=7)
    parser.add_argument("--environment", type=Path, default=Path(".venv-peers"))
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[1] / "docs")
    parser.add_argument("--dir", default=".", help="a directory on the disk to measure")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=Path(args.dir).absolute()) as folder:
        results = measure(args, folder)
    ratios = {
        name: sorted(a / b for a, b in zip(times, results[OURS][0], strict=True))
        for name, (times, _) in results.items()
    }
    lines = [
        "# Against DeepSpeed\n",
        f"Written by `python benchmarks/compare.py`, on {machine()},\n{', '.join(PEERS)}. "
        f"The 86M GPT in float32 with AdamW, {args.tokens} tokens a step.\n"
        "Each layer is recomputed, but for jinfinity's default, which keeps products as far as "
        f"its\nbudgets of 390 + 170 MiB allow. The processes take {args.steps} steps in turn. "
        "Ratios are medians over those\nrounds, with their range.\n",
        "| | step | against jinfinity | peak RSS |\n|---|---|---|---|",
        *(
            f"| {name} | {statistics.median(times):.2f} s | {statistics.median(ratios[name]):.2f} "
            f"({ratios[name][0]:.2f} to {ratios[name][-1]:.2f}) | {rss} MiB |"
            for name, (times, rss) in results.items()
        ),
        "\n![Step time and peak memory](comparison.svg)\n",
        "One of jinfinity's steps, with the backward pass in dark green:\n",
        "![A step's timeline](timeline.svg)",
    ]
    (args.out / "comparison.md").write_text(text := "\n".join(lines) + "\n")
    plot(results, args.out / "comparison.svg")
    print(text)
    theirs = [name for name in results if name.startswith("DeepSpeed")]
    is_faster = min(statistics.median(ratios[name]) for name in theirs) >= 1.5
    return 0 if is_faster and 2 * results[OURS][1] <= min(results[x][1] for x in theirs) else 1


if __name__ == "__main__":
    sys.exit(main())
