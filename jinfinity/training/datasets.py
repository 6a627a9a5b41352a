"""The batches of a training run, and of its evaluation on held-out data."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import numpy as np

from jinfinity.checkpoint import folders
from jinfinity.checkpoint.run_dir import METRICS_FILE
from jinfinity.core.errors import Error
from jinfinity.data import checked, loader
from jinfinity.data.corpus import Encode
from jinfinity.engine.engine import Engine
from jinfinity.models.hf.export import TOKENIZER_FILE
from jinfinity.models.hf.tokenizer import Tokenizer
from jinfinity.training import cluster
from jinfinity.training.model_init import InitialModel
from jinfinity.training.settings import Settings


def open_batches(
    path: Path | None,
    settings: Settings,
    model: InitialModel,
    folder: Path,
    stack: contextlib.ExitStack,
) -> loader.Batches:
    """Reads and checks the data at `path`, and returns its batches, which last as long as `stack`.

    A run that can be resumed keeps its checked copy of the text in `folder`, for the next start.
    The tokens go to an unnamed file there.
    """

    def tokenizer() -> tuple[Encode, list[int]]:
        origin = f"{TOKENIZER_FILE} of {settings.model}"
        loaded = Tokenizer(model.extra_files[TOKENIZER_FILE], origin)

        def encode(text: str) -> list[int]:
            # Before 1.0, tokenizers raises nothing narrower than Exception.
            try:
                return loaded.encode(text)
            except Exception as error:
                raise Error(
                    f"{origin} cannot encode the text that begins {text[:40]!r}: {error}. "
                    "Remove that text, or use a model whose tokenizer takes it."
                ) from error

        end = model.config.get("eos_token_id")
        return encode, encode("\n") if end is None else np.ravel(end)[:1].tolist()

    copy = folder / ("data.checked" if path == settings.data else "eval_data.checked")
    stack.enter_context(_undone_if_refused(copy, folder / METRICS_FILE))
    corpus = checked.open_corpus(path, settings.text_column, copy, settings.keep > 0, stack)
    with folders.writing(folder):
        tokens = stack.enter_context(tempfile.TemporaryFile(dir=folder))  # noqa: SIM115
    if not corpus.documents:
        raise Error(f"{path} has no text in it. Give data with something to learn from.")
    shape = settings.batch_size, settings.seq_len
    vocab_size = model.abstract.vocab_size
    return loader.Batches(corpus, tokenizer, vocab_size, tokens, shape, settings.seed)


@contextlib.contextmanager
def _undone_if_refused(copy: Path, metrics: Path) -> Iterator[None]:
    """Removes a copy that the block made, if it fails before a step has been logged."""

    def version(path: Path) -> tuple[int, int] | None:
        return (path.stat().st_size, path.stat().st_mtime_ns) if path.exists() else None

    old_copy, old_metrics = version(copy), version(metrics)
    try:
        yield
    except Exception:
        with contextlib.suppress(OSError):
            if version(metrics) == old_metrics and version(copy) != old_copy:
                copy.unlink()
        raise


class HeldOut:
    """Evaluates the model on held-out data, with the same few batches every time."""

    def __init__(self, batches: loader.Batches, settings: Settings) -> None:
        if batches.token_count <= settings.seq_len:
            raise Error(
                f"{settings.eval_data} has {batches.token_count} tokens, which would repeat within "
                f"a sequence of {settings.seq_len}. Give more held-out text."
            )
        one_pass = math.ceil(batches.token_count / (settings.batch_size * settings.seq_len))
        self._batches = [batches.take() for _ in range(min(settings.eval_batches, one_pass))]
        self._settings = settings

    def measure(self, engine: Engine, loss_fn: Callable[..., jax.Array]) -> dict[str, float]:
        """Returns the loss and the perplexity if an evaluation is due, and otherwise nothing."""
        step = engine.step_count
        every = self._settings.eval_every
        if step != self._settings.steps and not (every and step % every == 0):
            return {}
        count = self._settings.engine.micro_batches
        parts = (x for batch in self._batches for x in np.split(cluster.own_rows(batch), count))
        loss = float(np.mean([float(engine.apply(loss_fn, part)) for part in parts]))
        return {"eval_loss": loss, "eval_perplexity": math.exp(min(loss, 700))}
