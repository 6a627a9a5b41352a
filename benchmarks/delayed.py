"""Fine-tunes GPT-2 for 200 steps with and without delayed updates, on the same batches.

It downloads openai-community/gpt2. Exits non-zero if the losses at the end differ by over 1%.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS, TAIL = 200, 20
SETTINGS = ["model=openai-community/gpt2", f"steps={STEPS}", "batch_size=2", "seq_len=64"]
SETTINGS += ["warmup_steps=20", "engine.param_tier=host", "engine.optimizer_tier=host"]


def losses(*, delayed: bool) -> list[float]:
    with tempfile.TemporaryDirectory() as workdir:
        settings = [*SETTINGS, f"workdir={workdir}", f"engine.delayed_update={delayed}"]
        command = [sys.executable, "-m", "jinfinity", "train", *settings]
        subprocess.run(command, check=True, stdout=sys.stderr)
        lines = Path(workdir, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def main() -> int:
    runs, gaps = [losses(delayed=False), losses(delayed=True)], []
    print(f"{'steps':12}{'exact':>9}{'delayed':>9}{'gap':>9}")
    for first, last in ((1, TAIL), (STEPS - TAIL + 1, STEPS), (STEPS, STEPS)):
        exact, delayed = (statistics.mean(run[first - 1 : last]) for run in runs)
        gaps.append(delayed / exact - 1)
        print(f"{f'{first} to {last}':12}{exact:9.4f}{delayed:9.4f}{gaps[-1]:+9.2%}")
    return 0 if max(map(abs, gaps[1:])) <= 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())
