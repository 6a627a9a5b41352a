"""Checks and measures the engine on this machine's GPU, in under 8 minutes and with no network.

In turn: parity with plain JAX at default precision; a Llama's step with its state on the host, with
both budgets, the overlap and the plan's prediction; raw transfers beside a busy device; fused
attention against the portable form; the Llama's step in resident JAX and in PyTorch's FSDP2 with
CPU offload; and a Llama too large for the card.

Each part runs in a process of its own under a time limit, so a crash or a hang loses only that
part. Each result is printed and added to --out as it comes. On the CPU backend all runs in a small
form, whose rates say nothing about any accelerator. Exits non-zero if parity or a budget fails, or
a part does not finish.
"""

import argparse
import contextlib
import faulthandler
import importlib
import json
import os
import select
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from accelerator_sizes import Machine, Record, plan_runs, seconds_to_fill

SECONDS = 470

# What a process gets to print its threads' stacks, and to give back its memory when it is killed.
_STACK_SECONDS, _EXIT_SECONDS = 2, 15
# What any part needs, and what the large model needs to compile and step, beside filling the tiers.
_LEAST_SECONDS, _LARGE_SECONDS = 15, 75
_LOG_LINES = 150


class Part(NamedTuple):
    """A generator of records as "module.function", and the time after which it counts as hung."""

    function: str
    seconds: float
    is_baseline: bool = False


PARTS = {
    "machine": Part("accelerator_jax.machine", 60),
    "parity": Part("accelerator_jax.parity", 110),
    "engine": Part("accelerator_jax.engine", 190),
    "transfers": Part("accelerator_jax.transfers", 50),
    "attention": Part("accelerator_attention.compare", 60),
    "resident": Part("accelerator_jax.resident", 100, is_baseline=True),
    "fsdp2": Part("accelerator_torch.fsdp2", 110, is_baseline=True),
    "mesh": Part("accelerator_jax.parity", 110),
    "large": Part("accelerator_jax.engine", 400),
}


class Report:
    """The results so far. Each is on the screen and on the disk before the next is measured."""

    def __init__(self, path: Path) -> None:
        self.records: list[Record] = []
        self.start, self._path = time.monotonic(), path
        path.write_text("")

    def add(self, part: str, record: Record) -> None:
        machine = self.find("machine", "machine") or record
        record = {"part": part, "at_seconds": round(time.monotonic() - self.start, 1)} | record
        record["small_form"] = machine.get("platform") == "cpu"
        ours = self.find("engine", "step")
        if ours and record["result"] == "step" and PARTS[part].is_baseline:
            record["engine_over_this"] = ratio = ours["step_seconds"] / record["step_seconds"]
            record["text"] += f"; jinfinity takes {ratio:.2f} times as long"
        self.records.append(record)
        with self._path.open("a") as file:
            file.write(json.dumps(record) + "\n")
            file.flush()
            os.fsync(file.fileno())
        label = f"{part}{', small form' * record['small_form']}"
        verdict = "FAILED: " * (record.get("ok") is False)
        print(f"{record['at_seconds']:4.0f} s  {label}: {verdict}{record['text']}", flush=True)

    def find(self, part: str, result: str) -> Record | None:
        return next((x for x in self.records if (x["part"], x["result"]) == (part, result)), None)


def run_part(
    part: Part, options: dict[str, Any], seconds: float, folder: Path, python: str = sys.executable
) -> Iterator[Record]:
    """Its records as they come, and a last one with the end of its log if it crashes or hangs."""
    deadline, (ours, theirs) = time.monotonic() + seconds, os.pipe()
    # Parts multiply the same shapes, so they share what XLA has compiled and tuned.
    environment = os.environ | {
        "JAX_COMPILATION_CACHE_DIR": str(folder / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    if part.is_baseline:
        # The engine's host tier is in huge pages, so a baseline's is too.
        environment["GLIBC_TUNABLES"] = "glibc.malloc.hugetlb=1"
    arguments = [part.function, json.dumps(options), str(theirs), str(seconds - _STACK_SECONDS)]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [python, __file__, "--serve", *arguments],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[theirs],
            env=environment,
            start_new_session=True,
        )
        os.close(theirs)
        try:
            for line in _lines(ours, deadline):
                if (record := json.loads(line)) is None:
                    return
                yield record
            is_late = time.monotonic() >= deadline - _STACK_SECONDS
        finally:
            os.close(ours)
            # Compilers' workers go too, and the card is free before the next part starts.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)
        log.seek(0)
        tail = "".join(log.readlines()[-_LOG_LINES:])
    how = f"was stopped after {seconds:.0f} s" if is_late else f"ended with {process.returncode}"
    yield {"result": "error", "ok": False, "text": f"The part {how}. Its log ends:\n{tail}"}


def _lines(descriptor: int, deadline: float) -> Iterator[bytes]:
    rest = b""
    while select.select([descriptor], [], [], max(deadline - time.monotonic(), 0))[0]:
        if not (data := os.read(descriptor, 1 << 16)):
            return
        *lines, rest = (rest + data).split(b"\n")
        yield from lines


def _serve(function: str, options: str, descriptor: str, seconds: str) -> None:
    """The other side of `run_part`. It also ends itself, in case its parent has been killed."""
    faulthandler.enable()
    faulthandler.dump_traceback_later(float(seconds), exit=True)
    os.set_inheritable(int(descriptor), False)
    module, name = function.split(".")
    try:
        generator = getattr(importlib.import_module(module), name)(**json.loads(options))
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        generator = [skipped(f"{sys.executable} has no PyTorch. Name another with --torch-python")]
    results = os.fdopen(int(descriptor), "w", closefd=False)
    for record in generator:
        print(json.dumps(record), file=results, flush=True)
    print("null", file=results, flush=True)


def skipped(reason: str) -> Record:
    return {"result": "skipped", "text": f"Skipped: {reason}."}


def seconds_needed(name: str, options: dict[str, Any], report: Report) -> float:
    """The least that is worth starting with."""
    if name != "large":
        return _LEAST_SECONDS
    return _LARGE_SECONDS + seconds_to_fill(options["shape"], report.find("engine", "start"))


def measure(args: argparse.Namespace, report: Report, folder: Path) -> None:
    runs: dict[str, dict[str, Any] | str] = {"machine": {}}
    for name, part in PARTS.items():
        if name not in runs or name not in ("machine", *args.parts):
            continue
        left = report.start + args.seconds - _EXIT_SECONDS - time.monotonic()
        if isinstance(options := runs[name], str):
            report.add(name, skipped(options))
        elif left < (need := seconds_needed(name, options, report)):
            reason = f"it needs {need:.0f} s, and {max(left, 0):.0f} s are left"
            report.add(name, skipped(f"{reason}. Run it with --parts {name}, or more --seconds"))
        else:
            # More time for the whole is more time for each part, as a slower machine needs.
            seconds = min(part.seconds * max(args.seconds / SECONDS, 1), left)
            python = args.torch_python if name == "fsdp2" else sys.executable
            for record in run_part(part, options, seconds, folder, python):
                report.add(name, record)
                if record["result"] == "machine":
                    found = Machine(*(record[field] for field in Machine._fields))
                    runs |= plan_runs(found, str(folder), args.nvme_dir)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("accelerator.jsonl"))
    parser.add_argument("--seconds", type=float, default=SECONDS, help="the deadline for it all")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--dir", default=".", help="a directory on a disk with 3 GB free")
    parser.add_argument("--nvme-dir", help="for what fits neither the device nor the host")
    parser.add_argument("--torch-python", default=sys.executable, help="one that has PyTorch")
    args = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    report = Report(args.out)
    with tempfile.TemporaryDirectory(dir=Path(args.dir).absolute()) as folder:
        measure(args, report, Path(folder))
    failed = sorted({x["part"] for x in report.records if x.get("ok") is False})
    print(f"Failed: {', '.join(failed) or 'none'}. The results are in {args.out}.")
    return 1 if failed or not report.find("machine", "machine") else 0


if __name__ == "__main__":
    sys.exit(_serve(*sys.argv[2:]) if sys.argv[1:2] == ["--serve"] else main())
