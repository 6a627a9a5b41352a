"""Ends `jinfinity train` again and again, and checks that it resumes to an unbroken run's bits.

An ending is a signal at a random moment, a closed pipe, or a write that fails with ENOSPC. After
each one, the exit code and the message are checked, and every checkpoint and logged loss is
compared with an unbroken run's, as the weights are at the last step. Exits non-zero at a fault.

Each command is a fork of this process, which has imported the libraries but never starts JAX.
Segments of data and the interval at which the loss scale grows are made tiny, so that a short run
crosses many segments and overflows float16 now and then.
"""

import argparse
import contextlib
import dataclasses
import errno
import hashlib
import json
import multiprocessing
import os
import random
import shutil
import signal
import sys
import tempfile
import threading
import time
import types
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
from flax import nnx

import jinfinity.cli.train  # noqa: F401
from jinfinity import Engine
from jinfinity.checkpoint import arrays, safetensors
from jinfinity.cli.main import main as command
from jinfinity.data import corpus, loader
from jinfinity.models import presets
from jinfinity.models.hf import export, pretrained
from jinfinity.models.hf.config import HFConfig
from jinfinity.optim import scaling
from jinfinity.training import tensorboard
from jinfinity.training.workdir import Workdir

STEPS = 80
# Within this many steps, a run prints, saves, starts a segment and notices a failed save.
MARGIN = 14
TIMEOUT_SECONDS = 300
SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1}
KEYS = f"""
    train model=base data=text.jsonl steps={STEPS} batch_size=4 seq_len=16 learning_rate=0.01
    warmup_steps=5 engine.device_memory=64MiB engine.host_memory=64MiB engine.nvme_dir=swap
    engine.param_tier=nvme engine.optimizer_tier=nvme engine.nvme_io=direct
""".split()
VARIANTS = {
    "clipped": "",
    "float16": "engine.compute_dtype=float16",
    "delayed": "engine.delayed_update=true clip_norm=0",
    "delayed float16": "engine.delayed_update=true engine.compute_dtype=float16",
}
SIGNALS = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGXCPU", "SIGKILL")
NO_SPACE = os.strerror(errno.ENOSPC)


class Ending(NamedTuple):
    """A way to end a run, and what the run must then do.

    Attributes:
        begin: Brings it about, inside the command's process.
        words: What standard error must say.
        saves: Whether the last finished step must be in a checkpoint.
    """

    begin: Callable[[], object]
    code: int
    words: str
    saves: bool = True


def full(*_: Any, **__: Any) -> None:
    raise OSError(errno.ENOSPC, NO_SPACE)


def tear_metrics() -> None:
    def torn(workdir: Workdir, record: dict[str, Any]) -> None:
        file = types.SimpleNamespace(write=lambda line: full(workdir.metrics.write(line[:30])))
        log(dataclasses.replace(workdir, metrics=file), record)

    log, Workdir.log = Workdir.log, torn


def close_pipe() -> None:
    reader, writer = os.pipe()
    os.close(reader)
    os.dup2(writer, 1)


def kill(name: str) -> None:
    os.kill(os.getpid(), signal.Signals[name])


def failing(owner: object, name: str) -> Callable[[], None]:
    return lambda: setattr(owner, name, full)


ENDINGS = {
    **{x: Ending(lambda x=x: kill(x), 128 + signal.Signals[x], x) for x in SIGNALS},
    "SIGKILL": Ending(lambda: kill("SIGKILL"), -signal.SIGKILL, "", saves=False),
    "closed pipe": Ending(close_pipe, 128 + signal.SIGPIPE, "SIGPIPE"),
    "Ctrl-C through a pipe": Ending(lambda: (close_pipe(), kill("SIGINT")), 130, "SIGINT"),
    "metrics": Ending(tear_metrics, 1, NO_SPACE),
    "TensorBoard": Ending(failing(tensorboard, "_record"), 1, NO_SPACE),
    "tokens": Ending(failing(loader, "store_tokens"), 1, NO_SPACE),
    "checkpoint": Ending(failing(arrays.Writer, "write"), 1, NO_SPACE, saves=False),
    "swap": Ending(failing(os, "pwritev"), 1, NO_SPACE, saves=False),
    "weights": Ending(lambda: (failing(safetensors, "write_file")(), kill("SIGTERM")), 1, NO_SPACE),
}


def arm(ending: Ending, step: int | None, delay: float) -> None:
    """Begins `ending` a moment after `step` has started, or for None, the engine's constructor."""
    timer = threading.Timer(delay, ending.begin)
    take_step, construct = Engine.step, Engine.__init__

    def stepping(engine: Engine, *arguments: Any) -> Any:
        if engine.step_count + 1 == step:
            timer.start()
        elif engine.step_count > (step or 0) + 1:
            timer.join()
        return take_step(engine, *arguments)

    def constructing(*arguments: Any, **keywords: Any) -> None:
        if step is None:
            timer.start()
        construct(*arguments, **keywords)

    Engine.step, Engine.__init__ = stepping, constructing


def forked(action: Callable[[], int | None]) -> tuple[int | None, str]:
    """Runs `action` in a child. Returns its exit code, or None if it hung, and standard error."""

    def child() -> None:
        for number, name in ((1, "stdout"), (2, "stderr")):
            os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), number)
        # A shell starts a background job with this signal ignored.
        signal.signal(signal.SIGQUIT, signal.SIG_DFL)
        sys.exit(action())

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join(TIMEOUT_SECONDS)
    code = process.exitcode
    process.kill()
    process.join()
    return code, Path("stderr").read_text()


def write_inputs() -> None:
    config = HFConfig(presets.PRESETS["tiny"] | SIZES, "base")
    params = nnx.state(pretrained.build(config, seed=0))
    export.write_folder(Path("base"), params, config, presets.byte_tokenizer())
    records = (json.dumps({"text": f"{n} times {n} is {n * n}."}) for n in range(100))
    Path("text.jsonl").write_text("\n".join(records))


def checkpoints(workdir: str) -> dict[int, str]:
    """A digest of each checkpoint's arrays, loss scale and position in the data."""
    found = {}
    for step in Path(workdir, "checkpoints").glob("[0-9]*"):
        metadata = json.loads((step / "_CHECKPOINT_METADATA").read_text())["custom_metadata"]
        digest = hashlib.sha256(json.dumps(metadata).encode())
        for file in sorted(step.glob("*/*/c*")):
            digest.update(file.read_bytes())
        found[int(step.name)] = digest.hexdigest()
    return found


def losses(workdir: str) -> list[tuple[int, float | None, bool]]:
    file = Path(workdir, "metrics.jsonl")
    lines = file.read_text().splitlines() if file.exists() else []
    records = (json.loads(line) for line in lines if line.endswith("}"))
    return [(record["step"], record["loss"], record["skipped"]) for record in records]


def weights(workdir: str) -> bytes:
    return Path(workdir, "model/model.safetensors").read_bytes()


class Unbroken:
    """A run that is never ended, with a checkpoint of every step."""

    def __init__(self, variant: str) -> None:
        self.keys = [*KEYS, *VARIANTS[variant].split()]
        every = ["workdir=whole", "save_every=1", f"keep={STEPS}"]
        code, error = forked(lambda: command([*self.keys, *every]))
        assert code == 0, error
        self.checkpoints, self.losses = checkpoints("whole"), losses("whole")
        self.weights = weights("whole")
        shutil.rmtree("whole")

    def differences(self) -> Iterator[str]:
        """Compares the broken run with this one, as far as it has got."""
        for step, digest in checkpoints("broken").items():
            if digest != self.checkpoints[step]:
                yield f"checkpoint {step} differs"
        logged = losses("broken")
        if [x for x in self.losses if x in logged] != logged:
            yield "the losses differ"


def broken_run(whole: Unbroken, names: list[str], rng: random.Random, made: Counter[str]) -> int:
    """Ends one run until it nears its last step or `names` is empty. Returns the faults found."""
    keys = [*whole.keys, "workdir=broken", "save_every=3", f"keep={rng.choice((1, 2))}"]
    newest = faults = 0
    # Before its first update, a run has no weights to write.
    first = next(step for step, _, skipped in whole.losses if not skipped)

    def report(what: str, problems: list[str], error: str) -> int:
        problems += whole.differences()
        problems += ["a traceback"] * ("Traceback" in error)
        print(f"  {what}: {'; '.join(problems) or 'ok'}", error * bool(problems), flush=True)
        return bool(problems)

    while names and (step := max(newest + rng.randint(1, 5), first)) <= STEPS - MARGIN:
        ending = ENDINGS[name := names.pop()]
        is_early = name in SIGNALS and rng.random() < 0.2
        delay = rng.uniform(0, 1 if is_early else 0.03)
        moment = None if is_early else step, delay
        code, error = forked(lambda e=ending, m=moment: arm(e, *m) or command(keys))
        before, newest = newest, max(checkpoints("broken"), default=0)
        # The step whose metrics failed is saved, but not logged.
        finished = max((x[0] for x in losses("broken")), default=0) + (name == "metrics")
        checks = {
            f"exit code {code}": code == ending.code,
            "no message": ending.words in error,
            f"step {before} was lost": newest >= before,
            f"step {finished} was not saved": newest >= finished or not ending.saves or is_early,
        }
        problems = [problem for problem, holds in checks.items() if not holds]
        faults += report(f"{name} {'early' if is_early else f'at step {step}'}", problems, error)
        made[name] += 1
    code, error = forked(lambda: command(keys))
    problems = [f"exit code {code}"] if code != 0 else []
    problems += ["the weights differ"] * (code == 0 and weights("broken") != whole.weights)
    problems += [f"{x} is left" for x in (*Path("swap").iterdir(), *Path().rglob(".jinfinity-*"))]
    faults += report("to the last step", problems, error)
    shutil.rmtree("broken")
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--endings", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--dir", help="where to work, on a file system that allows O_DIRECT")
    args = parser.parse_args()
    rng, made, began = random.Random(args.seed), Counter(), time.monotonic()
    kinds = rng.sample(list(ENDINGS), len(ENDINGS))
    names = [kinds[n % len(kinds)] for n in range(args.endings)]
    rng.shuffle(names)
    corpus._BLOCK_BYTES, loader._BLOCKS_IN_A_SEGMENT, scaling._GROWTH_INTERVAL = 100, 2, 3
    faults = 0
    with tempfile.TemporaryDirectory(dir=args.dir) as folder, contextlib.chdir(folder):
        jax.config.update("jax_compilation_cache_dir", str(Path("cache").absolute()))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_disable_most_optimizations", True)
        code, error = forked(write_inputs)
        assert code == 0, error
        for index, variant in enumerate(VARIANTS):
            own, whole = names[index :: len(VARIANTS)], Unbroken(variant)
            skipped = sum(skipped for _, _, skipped in whole.losses)
            print(f"{variant}: {len(own)} endings; {skipped} of {STEPS} updates are skipped")
            while own:
                faults += broken_run(whole, own, rng, made)
    print(", ".join(f"{count} x {name}" for name, count in sorted(made.items())))
    print(f"{made.total()} endings, {faults} faults, {time.monotonic() - began:.0f} s")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
