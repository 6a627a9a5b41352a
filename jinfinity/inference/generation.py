"""The generation loop: tokenizes prompts, samples until each row ends, and detokenizes."""

import contextlib
import os
import warnings
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from jinfinity.config import Config
from jinfinity.core.errors import Error
from jinfinity.inference import generation_config, report
from jinfinity.inference.decoding import Decoder
from jinfinity.inference.drafts import DraftSource
from jinfinity.inference.sampling import Detokenizer, NewToken, Sampling
from jinfinity.inference.sparse.ffn import open_sparse
from jinfinity.inference.speculative import Speculation
from jinfinity.models.base import Model
from jinfinity.models.hf.chat_template import ChatTemplate, Message
from jinfinity.models.hf.config import HFConfig
from jinfinity.models.hf.export import TOKENIZER_FILE
from jinfinity.models.hf.loading import LoadedModel, open_model
from jinfinity.models.hf.template_files import with_template
from jinfinity.models.hf.tokenizer import Tokenizer

_Path = str | os.PathLike[str]


def open_for_prompts(
    model: object, adapter: _Path | None, chat: bool, chat_template: _Path | None
) -> tuple[LoadedModel, ChatTemplate | None]:
    """Opens what `generate` takes as its model, and the chat template if prompts go through one."""
    if isinstance(model, Model):
        if adapter is not None or chat:
            raise Error("adapter and chat need a model's files. Pass its name or its folder.")
        return LoadedModel(model, HFConfig({}, "the model"), {}, "A model object"), None
    if not isinstance(model, str | os.PathLike):
        raise Error(
            f"model is a {type(model).__name__}. Pass a name, a folder or what from_pretrained "
            "returns. For a model of your own, use jinfinity.stream."
        )
    if chat_template is not None and not chat:
        raise Error("chat_template has no effect by itself. Set chat to true, or leave it out.")
    loaded = open_model(model, adapter)
    if not chat:
        return loaded, None
    _check_tokenizer(loaded)
    given = None if chat_template is None else os.fspath(chat_template)
    files = with_template(loaded.extra_files, given, loaded.origin)
    return loaded, ChatTemplate(files, loaded.hf_config, loaded.origin)


def complete(
    loaded: LoadedModel,
    template: ChatTemplate | None,
    prompts: Sequence[Any],
    config: Config,
    sampling: Sampling,
    on_text: Callable[[int, str], object] | None,
    sparse: _Path | None,
    draft: DraftSource | None,
) -> list[Any]:
    """Continues each prompt, giving token ids for token ids, and otherwise text."""
    texts = {row: "" for row, prompt in enumerate(prompts) if template or isinstance(prompt, str)}
    if template:
        tokenizer: Tokenizer | None = template.tokenizer
        prompts = [template.prompt(_messages(prompt)) for prompt in prompts]
    else:
        tokenizer = tokenizer_of(loaded) if texts else None
    rows = [_prompt_tokens(loaded, tokenizer, prompt) for prompt in prompts]
    # A prompt that goes to an encoder is no part of the decoder's sequence.
    prefixes = [[] if loaded.model.has_encoder else row for row in rows]
    context = loaded.model.context_length
    limits = [min(sampling.max_tokens, context - len(prefix)) for prefix in prefixes]
    detokenizers = {row: Detokenizer(tokenizer.decode, prefixes[row]) for row in texts if tokenizer}
    outputs: list[list[int]] = [[] for _ in rows]
    ends = template.end_tokens if template else generation_config.end_tokens(loaded)
    if note := generation_config.ignored_fields(loaded, sampling):
        warnings.warn(note, stacklevel=3)
    tokens = _tokens(loaded.model, rows, limits, ends, config, sampling, sparse, draft)
    with contextlib.closing(tokens):
        for row, token, is_last in tokens:
            outputs[row].append(token)
            shown = [] if token in ends else [token]
            if row in texts and (new_text := detokenizers[row].add(shown, is_last=is_last)):
                texts[row] += new_text
                if on_text:
                    on_text(row, new_text)
    if any(len(x) < sampling.max_tokens and x[-1] not in ends for x in outputs):
        warnings.warn(f"The text ends early, at the model's context of {context}.", stacklevel=3)
    return [texts.get(row, tokens) for row, tokens in enumerate(outputs)]


def _tokens(
    model: Model,
    rows: Sequence[Sequence[int]],
    limits: Sequence[int],
    ends: Sequence[int],
    config: Config,
    sampling: Sampling,
    sparse: _Path | None,
    draft: DraftSource | None,
) -> Generator[NewToken, None, None]:
    """Opens the streams, and yields tokens until each row reaches its limit or an end token."""
    with contextlib.ExitStack() as stack:
        meter = report.Meter()
        neurons = None
        if sparse is not None:
            neurons, config = open_sparse(sparse, model, config)
            stack.callback(neurons.close)
        if not any(limits):
            return
        source: Decoder | Speculation
        if draft is None:
            feed = neurons.feed if neurons else None
            source = Decoder(model, rows, max(limits) - 1, config, feed)
            passes = _plain_passes(source, sampling, limits, ends)
        else:
            source = Speculation(model, draft, rows, limits, config, sampling)
            passes = source.passes(ends)
        stack.callback(source.close)
        for new_tokens in passes:
            usage = source.usage
            meter.count(
                new_tokens, neurons.usage.with_reads(usage.read_bytes) if neurons else usage
            )
            yield from new_tokens
        meter.finish()


def _plain_passes(
    decoder: Decoder, sampling: Sampling, limits: Sequence[int], ends: Sequence[int]
) -> Iterator[list[NewToken]]:
    """Yields the tokens of each pass: one for every row that has not ended."""
    running = list(range(len(limits)))
    tokens = np.zeros(len(limits), np.int32)
    for step in range(max(limits)):
        new_tokens = []
        for row in running:
            tokens[row] = token = sampling.choose(decoder.logits[row], row, step)
            new_tokens.append(NewToken(row, token, token in ends or step + 1 == limits[row]))
        yield new_tokens
        if not (running := [x.row for x in new_tokens if not x.is_last]):
            return
        decoder.append(tokens.copy(), running)


def tokenizer_of(loaded: LoadedModel) -> Tokenizer:
    _check_tokenizer(loaded)
    return Tokenizer(loaded.extra_files[TOKENIZER_FILE], f"{TOKENIZER_FILE} of {loaded.origin}")


def _check_tokenizer(loaded: LoadedModel) -> None:
    if TOKENIZER_FILE not in loaded.extra_files:
        raise Error(
            f"{loaded.origin} has no {TOKENIZER_FILE}. Pass token ids, or the name or folder of a "
            "model that has one."
        )


def _prompt_tokens(loaded: LoadedModel, tokenizer: Tokenizer | None, prompt: Any) -> list[int]:
    """Returns a prompt's token ids, or raises if the model cannot take them."""
    model = loaded.model
    if tokenizer and isinstance(prompt, str):
        prompt = tokenizer.encode(prompt, is_prompt=True)
    tokens = np.asarray(prompt)
    if tokens.shape == (0,):
        if type(start := loaded.hf_config.get("bos_token_id")) is not int:
            raise Error("A prompt is empty, and the model has no start token. Give it some text.")
        tokens = np.array([start])
    if tokens.ndim != 1 or tokens.dtype.kind not in "iu":
        raise Error("A prompt is neither text nor a list of token ids. Pass one of those.")
    if tokens.min() < 0 or tokens.max() >= model.vocab_size:
        raise Error(f"A prompt has a token that the model lacks. Use 0 to {model.vocab_size - 1}.")
    if len(tokens) > (most := model.context_length - (not model.has_encoder)):
        raise Error(
            f"A prompt has {len(tokens)} tokens, but the model's context is "
            f"{model.context_length}. Shorten it to {most} or fewer."
        )
    return tokens.tolist()


def _messages(prompt: Any) -> Sequence[Message]:
    if isinstance(prompt, str):
        return [{"role": "user", "content": prompt}]
    turns = prompt if isinstance(prompt, Sequence) else ()
    if not turns or not all(isinstance(x, Mapping) and "role" in x for x in turns):
        raise Error('A chat prompt is not a conversation. Pass text, or messages with a "role".')
    return turns
