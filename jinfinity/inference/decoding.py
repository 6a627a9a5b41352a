"""Computes next-token logits for a batch of prompts, streaming the weights and the KV cache.

The KV cache is streamed like the weights, but has first claim on device memory and then on host
memory. Prompts are prefilled in chunks that fit the device, and later tokens come one at a time.
When a row grows to one of the model's `restart_lengths`, the batch is prefilled again.

For speculative decoding, a pass also takes drafted tokens after each row's text, and is padded on
the right to one of a few widths. Their keys and values are cached, and dropped again where the text
turns out to differ. Recurrent states cannot be rolled back, so they advance only over the text, and
the drafted tokens that were accepted go through the next pass once more.
"""

import contextlib
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jinfinity.config import Config
from jinfinity.core.boxes import Window, along, whole
from jinfinity.core.errors import BudgetError
from jinfinity.distributed.sharding import DeviceMesh
from jinfinity.engine.stream import Stream, overwrite, place_anew
from jinfinity.inference.kv_cache import KVCache, empty_cache
from jinfinity.inference.report import Usage
from jinfinity.inference.sizing import cache_bytes, reserve_host_memory
from jinfinity.inference.weights import DecoderWeights
from jinfinity.memory.budgets import budgets
from jinfinity.models.base import DecodeContext, FeedForward, Model
from jinfinity.models.layers import to_logits

PASS_WIDTHS = (2, 8, 16, 32)
"""The tokens of each row in a pass that has drafted ones. Each width needs a plan of its own."""


class _Layout(NamedTuple):
    """What the columns of a pass hold.

    Attributes:
        positions: `[batch, width]`, negative for padding.
        columns: `[batch, count]`, the columns whose logits are wanted. By default it is the last.
        is_settled: As in `KVCache`.
        is_routed: `[batch, width]`, the tokens for which experts are read, if any are.
    """

    positions: Any
    columns: Any = None
    is_settled: Any = None
    is_routed: Any = None

    def wanted(self, hidden: jax.Array) -> jax.Array:
        if self.columns is None:
            return hidden[:, -1:]
        return jnp.take_along_axis(hidden, self.columns[..., None], axis=1, mode="clip")


class Decoder:
    """Runs a model over a batch of prompts, and then over one more token for each at a time.

    It holds a stream's threads and memory until `close` is called.

    Args:
        max_appends: How many more tokens of each row the KV cache must have room for.
        feed: Replaces the model's ReLU feed-forward layers, for sparse streaming.
        widest: The most tokens of a row in a pass after the prompts.
        prefill_memory: The device memory by which to size the prompts' chunks, if not all of it.
        may_route: Whether a mixture's experts may stay in their files until they are chosen.

    Attributes:
        logits: The logits of each row's next token, `[batch, vocabulary]`, after the prompts and
            after `append`.
        weights: Where the weights are. The experts of a mixture are read only when chosen.
    """

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Sequence[int]],
        max_appends: int,
        config: Config,
        feed: FeedForward | None = None,
        *,
        widest: int = 1,
        prefill_memory: int | None = None,
        may_route: bool = True,
    ) -> None:
        self._model = model
        self._feed = feed
        self._widest = self._last_width = widest
        self._prefill_memory = prefill_memory
        self._is_recurrent = bool(model.state_shapes())
        self._is_running = np.ones(len(prompts), bool)
        cached = cache_bytes(model, len(prompts), max(map(len, prompts)) + max_appends + widest)
        self.weights = DecoderWeights(model, config, may_route=may_route, cache_bytes=cached)
        try:
            self._start(prompts, max_appends)
        except BudgetError:
            if (experts := self.weights.experts) is None:
                raise
            experts.close()
            # A stream can cut an expert into tiles, and so may fit where whole ones do not.
            self.weights = DecoderWeights(model, config, may_route=False)
            self._start(prompts, max_appends)
            if self.usage.read_bytes:
                with self._closing_on_error():
                    warnings.warn(experts.advice(len(prompts) * min(widest, 2)), stacklevel=1)

    @property
    def usage(self) -> Usage:
        return self.weights.usage

    def append(self, tokens: np.ndarray, running: Collection[int] | None = None) -> None:
        """Adds one token to each row, and updates the `logits` of all or of the `running` rows."""
        if running is not None:
            self._is_running = np.isin(np.arange(len(tokens)), list(running))
        for row, token in enumerate(tokens):
            self.extend(row, int(token))
        self.logits = self.predict(dict.fromkeys(range(len(self._texts)), ()))[:, 0]

    def extend(self, row: int, token: int) -> None:
        """Adds a token to a row's text without a pass, and forgets a draft that differs from it."""
        text, cached = self._texts[row], self._cached[row]
        if cached[len(text) : len(text) + 1] != [token]:
            del cached[len(text) :]
        text.append(token)

    def room(self, row: int) -> int:
        """How many drafted tokens of a row the next pass can verify."""
        if self._must_restart():
            return 0
        length = len(self._texts[row])
        uncached = max(length - len(self._cached[row]), 1)
        before = (x - 1 - length for x in self._model.restart_lengths() if x > length)
        return min([max(self._widest - uncached, 0), *before])

    def narrow(self) -> int:
        """After a pass was refused, allows only narrower ones. Returns the width, or 0 for none."""
        self._widest = max(x for x in (0, 1, *PASS_WIDTHS) if x < self._last_width)
        return self._widest

    def predict(self, drafts: Mapping[int, Sequence[int]], *, verifies: bool = False) -> np.ndarray:
        """Returns the logits after each row's text and draft, `[batch, 1, vocabulary]`.

        Args:
            drafts: The drafted tokens of the rows that take part. Since a row last took part, it
                must have had a token added to its text, or else to the end of its draft.
            verifies: Whether to return the logits after the text and after each drafted token, in
                that order on the second axis. No draft may then be longer than `room`.
        """
        if self._must_restart():
            self._restart()
            return self.logits[:, None]
        wholes = {row: [*self._texts[row], *draft] for row, draft in drafts.items()}
        firsts = {row: len(self._texts[row] if verifies else x) - 1 for row, x in wholes.items()}
        for row, first in firsts.items():
            del self._cached[row][first:]
        while behind := {
            row: x[: len(self._cached[row]) + self._widest]
            for row, x in wholes.items()
            if len(x) > len(self._cached[row]) + self._widest
        }:
            self._advance(behind, {}, verifies)
        return self._advance(wholes, firsts, verifies)

    def close(self) -> None:
        self.stream.close()
        self.weights.close()

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.close()
            raise

    def _must_restart(self) -> bool:
        lengths = list(zip(self._prefilled, map(len, self._texts), strict=True))
        return any(old < x <= new for x in self._model.restart_lengths() for old, new in lengths)

    def _restart(self) -> None:
        added = min(len(x) - old for x, old in zip(self._texts, self._prefilled, strict=True))
        self.stream.close()
        self._start(self._texts, self._max_appends - added)

    def _start(self, prompts: Sequence[Sequence[int]], max_appends: int) -> None:
        """Opens the stream with an empty cache, and prefills it."""
        weights, feed = self.weights, self._feed
        model, config, experts = weights.streamed, weights.config, weights.experts
        if experts:
            experts.reset()
        graphdef, params = nnx.split(model)
        limits = budgets(config, DeviceMesh(None).local)
        encoded = None
        if model.has_encoder:
            encoded = _encode(model, prompts, config)
            prompts = [[model.start_token]] * len(prompts)
            encoded_bytes = sum(x.nbytes for x in jax.tree.leaves(encoded))
            config = reserve_host_memory(config, limits, encoded_bytes)

        def fn(streamed: Any, embedded: Any, slots: jax.Array, layout: _Layout) -> Any:
            arrays, params, encoded = streamed
            cache = KVCache(arrays, layout.positions, slots, layout.is_settled)
            model = nnx.merge(graphdef, params).in_compute_dtype()
            mixture = experts.mixture(layout.is_routed) if experts else None
            context = DecodeContext(cache.attend, encoded, feed, cache, mixture)
            hidden = model.decode(embedded, context)
            return to_logits(model, layout.wanted(hidden)), cache.updates

        self._texts = list(map(list, prompts))
        self._cached = list(map(list, prompts))
        self._prefilled = list(map(len, prompts))
        self._max_appends = max_appends
        longest = max(self._prefilled)
        # A pass stores its padding too.
        spare = max_appends + self._widest - 1
        memory = self._prefill_memory or limits.device_memory
        chunks = -(-longest // weights.longest_pass(len(prompts), longest + spare, memory))
        width = -(-longest // chunks)
        tokens, positions = _pad_left(prompts, chunks * width)
        self._slot_positions = positions[:, :1] + np.arange(chunks * width + spare, dtype=np.int32)
        zeros = empty_cache(model, *self._slot_positions.shape)
        mutable = len(jax.tree.leaves(zeros))
        self.stream = weights.stream(fn, (zeros, params, encoded), config, mutable)
        with self._closing_on_error():
            for start in range(0, chunks * width, width):
                chunk = np.s_[:, start : start + width]
                layout = _Layout(positions[chunk])
                self.logits = self._forward(tokens[chunk], layout)[:, 0]
        # The memory that the prompts' activations took is for weights from now on.
        place_anew(self.stream)

    def _advance(
        self, wholes: Mapping[int, list[int]], firsts: Mapping[int, int], verifies: bool
    ) -> np.ndarray:
        """Runs what the cache lacks of some rows, for the logits from their positions `firsts`."""
        starts = np.array(list(map(len, self._cached)), np.int32)[:, None]
        needed = max(len(x) - len(self._cached[row]) for row, x in wholes.items())
        self._last_width = width = min(self._widest, *(x for x in PASS_WIDTHS if x >= needed))
        tokens = np.zeros((len(starts), width), np.int32)
        positions = np.full_like(tokens, -1)
        columns = np.zeros((len(starts), width if verifies else 1), np.int32)
        for row, wanted in wholes.items():
            start = len(self._cached[row])
            tokens[row, : len(wanted) - start] = wanted[start:]
            positions[row, : len(wanted) - start] = range(start, len(wanted))
            columns[row] = firsts.get(row, start) - start + np.arange(columns.shape[1])
        layout = _Layout(positions, np.minimum(columns, width - 1) if width > 1 else None)
        if self._is_recurrent and width > 1:
            layout = layout._replace(is_settled=positions < self._lengths()[:, None])
        logits = self._forward(tokens, layout, starts)
        for row, wanted in wholes.items():
            self._cached[row] = wanted[: len(self._texts[row])] if self._is_recurrent else wanted
        return logits

    def _forward(
        self, tokens: np.ndarray, layout: _Layout, starts: np.ndarray | None = None
    ) -> np.ndarray:
        """Runs a pass after the cached positions below `starts`, and stores what it adds."""
        is_filled = self._slot_positions < (layout.positions[:, :1] if starts is None else starts)
        # A row that has ended runs on with its batch, and a draft model's context may be short.
        positions = np.clip(layout.positions, 0, self._model.context_length - 1)
        embedded = self._model.embed(tokens, positions, self._lengths())
        slots = np.where(is_filled, self._slot_positions, np.int32(-1))
        if self.weights.experts:
            layout = layout._replace(is_routed=(layout.positions >= 0) & self._is_running[:, None])
        logits, updates = self.stream(embedded, slots, layout)
        spans = _spans(is_filled.sum(1).tolist(), layout.positions[:, 0] >= 0)
        appended = jax.device_get(jax.tree.leaves(updates.layers))
        parts = []
        for leaf, values in enumerate(appended):
            for first, last, slot in spans:
                box = along(whole(values.shape), 2, slot, slot + tokens.shape[1])
                parts.append((Window(leaf, along(box, 0, first, last)), values[first:last]))
        overwrite(self.stream, parts, dict(enumerate(updates.states, len(appended))))
        return np.asarray(logits, np.float32)

    def _lengths(self) -> np.ndarray:
        return np.array(list(map(len, self._texts)))


def _spans(slots: list[int], takes_part: np.ndarray) -> list[tuple[int, int, int]]:
    """Returns the ranges of rows to store, and the slot of each. Rows in step make one range."""
    if len(set(slots)) == 1:
        return [(0, len(slots), slots[0])]
    return [(row, row + 1, slot) for row, slot in enumerate(slots) if takes_part[row]]


def _pad_left(prompts: Sequence[Sequence[int]], length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the padded tokens and their positions, which are negative in the padding."""
    tokens = np.array([[0] * (length - len(x)) + list(x) for x in prompts], np.int32)
    return tokens, np.array([np.arange(len(x) - length, len(x)) for x in prompts], np.int32)


def _encode(model: Model, prompts: Sequence[Sequence[int]], config: Config) -> Any:
    graphdef, params = nnx.split(model)
    tokens, positions = _pad_left(prompts, max(map(len, prompts)))
    embedded = model.embed(tokens, positions, positions[:, -1] + 1)
    with Stream(lambda p, *xs: nnx.merge(graphdef, p).encode(*xs), params, config, None) as encode:
        return jax.device_get(encode(embedded, positions >= 0))
