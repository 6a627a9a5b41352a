"""The drafters of speculative decoding: a lookup in the text so far, and a small resident model."""

import dataclasses
import json
import os
import warnings
from collections.abc import Mapping, Sequence
from typing import Literal, Protocol

import jax
import numpy as np
from flax import nnx

from jinfinity.config import Config
from jinfinity.core.errors import BudgetError, Error, as_error
from jinfinity.core.sizes import MiB, format_size
from jinfinity.distributed.sharding import DeviceMesh
from jinfinity.inference import products
from jinfinity.inference.decoding import PASS_WIDTHS, Decoder
from jinfinity.inference.sampling import Guess, Sampling
from jinfinity.inference.sizing import (
    cache_bytes,
    state_bytes,
    token_bytes,
    weight_bytes,
    with_budgets,
)
from jinfinity.memory import device as transfers
from jinfinity.memory.budgets import Budgets, budgets
from jinfinity.models.base import Model
from jinfinity.models.hf.export import TOKENIZER_FILE
from jinfinity.models.hf.loading import LoadedModel, open_model

DraftSource = Model | Literal["lookup"]

_LONGEST_MATCH = 16


class Drafter(Protocol):
    """Guesses how the rows of a batch go on.

    Attributes:
        memory: What it takes of the budgets.
    """

    memory: Budgets

    @property
    def read_bytes(self) -> int: ...

    def extend(self, row: int, token: int) -> None:
        """Adds a token that the model chose to a row."""

    def draft(self, counts: Mapping[int, int], steps: Sequence[int]) -> dict[int, list[Guess]]:
        """Guesses at most `counts[row]` tokens for rows that have generated `steps[row]`."""

    def close(self) -> None: ...


class Lookup:
    """Drafts what followed the last time that a row ended as it does now, prompt included."""

    memory = Budgets(0, 0)
    read_bytes = 0

    def __init__(self, prompts: Sequence[Sequence[int]]) -> None:
        self._texts = list(map(list, prompts))

    def extend(self, row: int, token: int) -> None:
        self._texts[row].append(token)

    def draft(self, counts: Mapping[int, int], steps: Sequence[int]) -> dict[int, list[Guess]]:
        return {
            row: list(map(Guess, continuation(self._texts[row], count)))
            for row, count in counts.items()
        }

    def close(self) -> None:
        self._texts.clear()


def continuation(text: Sequence[int], count: int) -> list[int]:
    """Returns what follows the latest of the longest earlier matches of the end of `text`.

    If that reaches the end of the text, it repeats: `[1, 2, 3, 2]` goes on `[3, 2, 3, ...]`.
    """
    tokens = np.array(text)
    starts = np.arange(1, len(tokens))
    found = None
    for length in range(1, min(_LONGEST_MATCH, len(tokens)) + 1):
        starts = starts[starts >= length]
        starts = starts[tokens[starts - length] == tokens[-length]]
        if not len(starts):
            break
        found = starts[-1]
    return [] if found is None else np.resize(tokens[found:], count).tolist()


class ModelDrafter:
    """Drafts with a model that stays in memory, one token for all rows at a time.

    Args:
        vocab_size: That of the model which verifies. Either table may be padded beyond the other.
    """

    def __init__(
        self,
        model: Model,
        vocab_size: int,
        prompts: Sequence[Sequence[int]],
        max_appends: int,
        config: Config,
        sampling: Sampling,
    ) -> None:
        self._known = min(vocab_size, model.vocab_size)
        self._sampling = sampling
        # A recurrent model takes the whole of its draft again in each pass.
        widest = PASS_WIDTHS[-1 if model.state_shapes() else 0]
        slots = max(map(len, prompts)) + max_appends + widest
        rows = [list(map(self._readable, prompt)) for prompt in prompts]
        shares, working = _shares(model, len(prompts), slots, widest, config)
        for self.memory in shares:
            own = dataclasses.replace(with_budgets(config, self.memory), param_tier="auto")
            try:
                self._decoder = Decoder(
                    model,
                    rows,
                    max_appends,
                    own,
                    widest=widest,
                    prefill_memory=working,
                    may_route=False,
                )
                break
            except BudgetError as error:
                if self.memory == shares[-1]:
                    raise BudgetError(
                        "The draft model cannot run in its share of the budgets, so raise them or "
                        f'use "lookup". It gets half of device_memory, and of its share: {error}'
                    ) from None
        self._read_for_prompts = self.read_bytes

    @property
    def read_bytes(self) -> int:
        return self._decoder.usage.read_bytes

    def extend(self, row: int, token: int) -> None:
        self._decoder.extend(row, self._readable(token))

    def draft(self, counts: Mapping[int, int], steps: Sequence[int]) -> dict[int, list[Guess]]:
        guesses: dict[int, list[Guess]] = {row: [] for row in counts}
        for index in range(max(counts.values())):
            drafts = {row: [x.token for x in guesses[row]] for row in counts if counts[row] > index}
            logits = self._decoder.predict(drafts)[:, 0, : self._known]
            if not np.isfinite(logits[list(drafts)].max(-1)).all():
                raise Error("The draft's logits are not finite. Check its weights, or use float32.")
            for row in drafts:
                guesses[row].append(self._sampling.guess(logits[row], row, steps[row] + index))
        return guesses

    def close(self) -> None:
        read = self.read_bytes - self._read_for_prompts
        self._decoder.close()
        if read:
            warnings.warn(
                f"The draft model did not stay in memory, and read {format_size(read)} from disk. "
                "Raise device_memory, or use a smaller draft.",
                stacklevel=1,
            )

    def _readable(self, token: int) -> int:
        """Any token can stand in for one that the draft lacks, since that only spoils a guess."""
        return token if token < self._known else 0


def _shares(
    model: Model, batch: int, slots: int, widest: int, config: Config
) -> tuple[list[Budgets], int]:
    """Returns budgets in which a draft model stays resident, and the part that passes use.

    It takes up to half of the device, and up to three quarters of the host for the rest. The first
    budgets are an estimate, and they double up to those limits in case it is too low.
    """
    devices = DeviceMesh(None).local
    total = budgets(config, devices)
    leaves = jax.tree.leaves(nnx.state(model))
    wide = sum(x.nbytes for x in leaves)
    weights = weight_bytes(model)
    if config.compute_dtype:
        weights = sum(x.size for x in leaves) * jax.numpy.dtype(config.compute_dtype).itemsize
    cache = cache_bytes(model, batch, slots)
    scores = 16 * batch * model.config.heads * slots
    passing = widest * (token_bytes(model, batch) + scores) + 8 * batch * model.vocab_size
    working = weights // 4 + state_bytes(model, batch) + 2 * passing
    may_widen = not (
        config.compute_dtype or products.is_available(devices[0]) or transfers.has_link(devices[0])
    )
    if may_widen and wide <= (weights + cache + working) * 3 // 4:
        # With that much room, a stream on a CPU that lacks the kernel widens its weights once.
        weights = wide
    needed = weights + cache + working
    device = min(needed, total.device_memory // 2)
    staging = min(max(weights // 8, MiB), total.host_memory // 4)
    host = staging + (needed - device)
    if host > total.host_memory * 3 // 4:
        raise BudgetError(
            f"The draft model needs {format_size(needed)} with its KV cache to stay in memory, and "
            "may take half of device_memory and most of host_memory. Raise device_memory to "
            f"{format_size(2 * needed)} or host_memory to {format_size(2 * (needed - device))}, or "
            'use a smaller draft or "lookup".'
        )
    if device < needed and transfers.has_link(devices[0]):
        # The stages in flight then take more of the device, and leave it fewer weights.
        host = max(host, staging + weights)
    most = Budgets(total.device_memory // 2, total.host_memory * 3 // 4)
    grown = (Budgets(*map(min, (device << x, host << x), most)) for x in range(64))
    return list(dict.fromkeys(grown)), min(working, device)


def open_draft(draft: object, target: LoadedModel) -> DraftSource:
    """Opens what `generate` takes as its draft, and refuses a model with another vocabulary."""
    if isinstance(draft, str) and draft == "lookup":
        return "lookup"
    if isinstance(draft, Model):
        _check_vocabulary(draft, None, target)
        return draft
    if not isinstance(draft, str | os.PathLike):
        raise Error(
            f'draft is a {type(draft).__name__}. Pass "lookup", a name, a folder or what '
            "from_pretrained returns."
        )
    loaded = open_model(draft)
    _check_vocabulary(loaded.model, _vocabulary(loaded), target)
    return loaded.model


def _check_vocabulary(draft: Model, theirs: dict[int, str] | None, target: LoadedModel) -> None:
    """Compares the tokenizers. Sizes count only without them, since tables may be padded."""
    ours = None if theirs is None else _vocabulary(target)
    if ours is None or theirs is None:
        if draft.vocab_size == target.model.vocab_size:
            return
        cause = (
            f"it has {draft.vocab_size} tokens and the model has {target.model.vocab_size}, and "
            f"without a {TOKENIZER_FILE} for both, that cannot be told from padding"
        )
    elif ours == theirs:
        return
    else:
        token = min(token for token, _ in ours.items() ^ theirs.items())
        own, other = (repr(x[token]) if token in x else "missing" for x in (theirs, ours))
        cause = f"token {token} is {own} in the draft and {other} in the model"
    raise Error(
        f"The draft has another vocabulary: {cause}. Use a smaller model of the same family, or "
        '"lookup".'
    )


def _vocabulary(loaded: LoadedModel) -> dict[int, str] | None:
    """Returns the text of each token, if the model has a tokenizer."""
    if TOKENIZER_FILE not in loaded.extra_files:
        return None
    problem = f"{TOKENIZER_FILE} of {loaded.origin} cannot be loaded"
    faults = (ValueError, LookupError, TypeError, AttributeError)
    with as_error(problem, "Download or save it again.", *faults):
        definition = json.loads(loaded.extra_files[TOKENIZER_FILE])
        entries = definition["model"]["vocab"]
        if isinstance(entries, list):  # A unigram model lists its pieces with their scores.
            entries = {piece: token for token, (piece, _) in enumerate(entries)}
        added = {x["id"]: x["content"] for x in definition.get("added_tokens") or ()}
        return {token: piece for piece, token in entries.items()} | added
