"""LLM in a Flash on t5-small's decoder, with half of its feed-forward weights' size in RAM.

Predictors are fitted on the start of Python's manual, and tested on passages from its end, one at a
time. The loss is that of the text's own continuation, and of one sampled from the dense model.
Naive streaming keeps half of the weights and reads the rest for every token. Exits non-zero unless
the bytes read are a fifth of that, with both losses within 2% of dense.
"""

import argparse
import contextlib
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import numpy as np
from contenders import machine

import jinfinity as ji
from jinfinity.data import text
from jinfinity.inference.decoding import Decoder
from jinfinity.inference.generation import tokenizer_of
from jinfinity.inference.sampling import Sampling
from jinfinity.inference.sparse import calibration, ffn
from jinfinity.models.hf import loading

HALF, END = 32, 1


def follow(
    model: Any, prompt: Any, rest: Any, config: ji.Config, feed: Any
) -> tuple[Any, float, float]:
    """The tokens, sampled if none are given, their loss, and the median seconds for one."""
    tokens, losses, times = [], [], []
    with contextlib.closing(Decoder(model, [[*prompt, END]], HALF, config, feed)) as decoder:
        for step in range(HALF):
            tokens.append(
                Sampling(0, 1, 1, 0).choose(decoder.logits[0], 0, step)
                if rest is None
                else rest[step]
            )
            losses.append(-float(jax.nn.log_softmax(decoder.logits[0])[tokens[-1]]))
            start = time.perf_counter()
            decoder.append(np.array(tokens[-1:]))
            times.append(time.perf_counter() - start)
    return tokens, float(np.mean(losses)), float(np.median(times))


def unbundle(sparse: ffn.Neurons) -> None:
    """Emulates up rows and down columns that lie apart: two reads of half the size."""
    read = sparse._read

    def twice(record: np.ndarray, offset: int) -> int:
        halves = enumerate(np.split(record, 2))
        return sum(read(half, offset + part * half.nbytes) for part, half in halves)

    sparse._read = twice


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passages", type=int, default=6)
    parser.add_argument("--dir", default=".", help="a directory on the disk to measure")
    args = parser.parse_args()
    print(machine())
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    found, config = loading.open_model("google-t5/t5-small"), ji.Config()
    model, (_, shape) = found.model, ffn.relu_layers(found.model)
    tokens = tokenizer_of(found).encode("".join(text.read_pieces(None)))
    starts = np.linspace(len(tokens) // 2, len(tokens) - 2 * HALF, args.passages).astype(int)
    rows: dict[str, list[tuple[float, ...]]] = {}
    with tempfile.TemporaryDirectory(dir=args.dir) as folder:
        jax.config.update("jax_compilation_cache_dir", f"{folder}/executables")
        calibration.sparsify(
            model, tokens[:16384], END, out := Path(folder, "sparse"), config, 128, 0.15
        )
        windows = {
            "predictor": 0,
            "and a window of 5": 5,
            "and a full cache": None,
            "unbundled": None,
        }
        ways = {name: ffn.open_sparse(out, model, config)[0] for name in windows}
        for name, window in windows.items():
            ways[name].window = window
        unbundle(ways["unbundled"])
        every = np.ones(shape.neurons, bool)
        ways["naive"] = ffn.Neurons(
            out / ffn.RECORDS_FILE, shape, shape.neurons // 2, lambda *_: every
        )
        for start in starts:
            prompt, rest = np.split(np.array(tokens[start : start + 2 * HALF]), 2)
            sampled, own_loss, seconds = follow(model, prompt, None, config, None)
            rows.setdefault("resident", []).append(
                (follow(model, prompt, rest, config, None)[1], own_loss, seconds, 0)
            )
            for name, sparse in ways.items():
                if name in ("naive", "unbundled") and start > starts[1]:
                    continue
                before = sparse.usage.read_bytes
                runs = [follow(model, prompt, x, config, sparse.feed) for x in (rest, sampled)]
                read = (sparse.usage.read_bytes - before) / (2 * HALF + 2)
                rows.setdefault(name, []).append((runs[0][1], runs[1][1], runs[1][2], read))
        for sparse in ways.values():
            sparse.close()
    results = {}
    for name, row in rows.items():
        mean, dense = np.mean(row, 0), np.mean(rows["resident"][: len(row)], 0)
        results[name] = gaps, read = mean[:2] / dense[:2] - 1, mean[3]
        print(
            f"{name:18} {read / 2**20:5.2f} MiB and {1e3 * mean[2]:5.1f} ms a token; "
            f"losses {mean[0]:.3f} ({gaps[0]:+.1%}), {mean[1]:.3f} ({gaps[1]:+.1%})"
        )
    gaps, read = results["and a full cache"]
    return 0 if max(abs(gaps)) <= 0.02 and 5 * read <= shape.nbytes / 2 else 1


if __name__ == "__main__":
    sys.exit(main())
