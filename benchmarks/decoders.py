"""Ways to decode from disk, for `contenders.Contender`, each within a control group's memory.

A step feeds some random tokens, one at a time, and returns the seconds that each took. llama-bench
does the same. Greedy text from random weights would soon repeat one token, and its experts.
"""

import json
import os
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from contenders import Step


def _join(group: str) -> None:
    Path(group, "cgroup.procs").write_text(str(os.getpid()))


def _timed(append: Callable[[int], None], tokens: int, vocabulary: int) -> Step:
    rng = random.Random(0)

    def step() -> float:
        start = time.perf_counter()
        for _ in range(tokens):
            append(rng.randrange(vocabulary))
        return (time.perf_counter() - start) / tokens

    return step


@contextmanager
def ours(
    *, group: str, folder: str, tokens: int, steps: int, config: dict[str, Any]
) -> Iterator[Step]:
    _join(group)
    import numpy as np

    import jinfinity as ji
    from jinfinity.inference.decoding import Decoder
    from jinfinity.models import from_pretrained

    model = from_pretrained(folder)
    with closing(Decoder(model, [[1]], tokens * steps, ji.Config(**config))) as decoder:
        yield _timed(lambda token: decoder.append(np.array([token])), tokens, model.vocab_size)


@contextmanager
def accelerate(*, group: str, folder: str, tokens: int, memory: int) -> Iterator[Step]:
    """Keeps what fits `memory`, experts last, and reads the rest from the safetensors file."""
    _join(group)
    import torch
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device("meta"):
        empty = transformers.AutoModelForCausalLM.from_config(config)
    sizes = {
        name: 2 * sum(x.numel() for x in module.parameters())
        for name, module in empty.named_modules()
        if list(module.parameters(recurse=False))
    }
    places = {"model.rotary_emb": "cpu"}
    if config.tie_word_embeddings:
        places["lm_head"] = "cpu"
        del sizes["lm_head"]
    for name in sorted(sizes, key=lambda name: ".experts." in name):
        # Of a table that is not also the head, a token touches only one row.
        is_idle = "embed" in name and not config.tie_word_embeddings
        places[name] = "disk" if is_idle or sizes[name] > memory else "cpu"
        memory -= sizes[name] * (places[name] == "cpu")
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.bfloat16, device_map=places, offload_folder=f"{folder}-offload"
    )
    cache = transformers.DynamicCache()

    @torch.inference_mode()
    def append(token: int) -> None:
        model(torch.tensor([[token]]), past_key_values=cache)

    yield _timed(append, tokens, config.vocab_size)


@contextmanager
def llama_cpp(*, group: str, file: str, tokens: int, program: str) -> Iterator[Step]:
    """Each step starts llama-bench, which maps the file, and takes its second, warm run."""
    _join(group)
    threads = len(os.sched_getaffinity(0))
    options = {"m": file, "p": 0, "n": tokens, "r": 2, "t": threads, "o": "json"}
    command = [program, *(word for key, x in options.items() for word in (f"-{key}", str(x)))]

    def step() -> float:
        (result,) = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
        return result["samples_ns"][-1] / 1e9 / tokens

    yield step
