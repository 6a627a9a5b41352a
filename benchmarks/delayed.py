"""Fine-tunes GPT-2 for 200 steps with and without delayed updates, on the same batches.

It downloads openai-community/gpt2. Exits non-zero if the losses at the end differ by over 1%.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

STEPS, TAIL = 200, 20
SETTINGS = ["model=openai-community/gpt2", f"steps={STEPS}", "batch_size=2", "seq_len=64"]
SETTINGS += ["warmup_steps=20", "engine.param_tier=host", "engine.optimizer_tier=host"]


def losses(*keys: str) -> list[float]:
    with tempfile.TemporaryDirectory() as workdir:
        settings = [*SETTINGS, f"workdir={workdir}", *keys]
        command = [sys.executable, "-m", "jinfinity", "train", *settings]
        subprocess.run(command, check=True, stdout=sys.stderr)
        lines = Path(workdir, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["loss"] for line in lines]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--learning-rate", default="5e-5")
    parser.add_argument("--after", default="40", help="exact steps before the delay begins")
    args = parser.parse_args()
    rate = f"learning_rate={args.learning_rate}"
    delay = "engine.delayed_update=true", f"engine.delayed_update_after={args.after}"
    runs, gaps = [losses(rate), losses(rate, *delay)], []
    print(f"{'steps':12}{'exact':>9}{'delayed':>9}{'gap':>9}")
    for first, last in ((STEPS - TAIL + 1, STEPS), (STEPS, STEPS)):
        exact, delayed = (statistics.mean(run[first - 1 : last]) for run in runs)
        gaps.append(delayed / exact - 1)
        print(f"{f'{first} to {last}':12}{exact:9.4f}{delayed:9.4f}{gaps[-1]:+9.2%}")
    return 0 if max(map(abs, gaps)) <= 0.01 else 1


if __name__ == "__main__":
    sys.exit(main())
