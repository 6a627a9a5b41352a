"""`jinfinity train`: text in, a fine-tuned model folder out."""

import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

import jinfinity
from jinfinity.checkpoint.safetensors import unwritable
from jinfinity.cli import cluster, data, text
from jinfinity.cli.progress import describe_use, show_progress
from jinfinity.cli.settings import Settings
from jinfinity.cli.signals import defer_signals
from jinfinity.cli.start import Start, find_start
from jinfinity.cli.workdir import METRICS_FILE, Workdir, open_workdir
from jinfinity.config import TIERS
from jinfinity.errors import Error
from jinfinity.models import export

_DROPOUT_KEYS = ("attention_dropout", "attn_pdrop", "embd_pdrop", "resid_pdrop")


def train(settings: Settings) -> int:
    """Returns the exit code: 0, or the shell's code for the signal that ended the run early."""
    mesh, process = cluster.connect(settings), jax.process_index()
    with open_workdir(settings.workdir / (f"process-{process}" if process else "")) as workdir:
        start = find_start(settings)
        graphdef, shapes = nnx.split(start.outline)
        parameters = sum(leaf.size for leaf in jax.tree.leaves(shapes))
        sequences = _tokenize(settings, start, workdir)
        params = start.params(settings.seed)
        workdir.require_room(0 if process else 4 * parameters)
        _introduce(settings, start, parameters, sequences.token_count, workdir)

        def loss_fn(params: Any, batch: jax.Array) -> jax.Array:
            return nnx.merge(graphdef, params).loss(batch)

        batches = data.batches(sequences, settings.batch_size, settings.seed)
        optimizer, folder = _optimizer(settings), workdir.model_folder
        with (
            defer_signals() as signals,
            jinfinity.Engine(loss_fn, params, optimizer, settings.engine, mesh=mesh) as engine,
        ):
            steps, signal = _take_steps(engine, batches, settings, workdir, signals)
            trained = engine._params(gathers=True)
            if process:
                export.read_along(trained)
            else:
                export.write_folder(folder, trained, start.options, start.companions)
            print(describe_use(engine.stats()))
            where = f"to {folder}" if process == 0 else "through process 0"
            print(f"Wrote the weights after step {steps} {where}", flush=True)
        signal = signals[0] if signals else signal
        return 128 + signal if signal else 0


def _optimizer(settings: Settings) -> optax.GradientTransformation:
    def warm_up(count: jax.Array) -> jax.Array:
        done = (count + 1).astype(jnp.float32) / settings.warmup_steps
        return settings.learning_rate * jnp.minimum(done, 1)

    adamw = optax.adamw(
        warm_up if settings.warmup_steps else settings.learning_rate,
        weight_decay=settings.weight_decay,
        mask=lambda params: jax.tree.map(lambda leaf: leaf.ndim > 1, params),
    )
    if not settings.clip_norm:
        return adamw
    return optax.chain(optax.clip_by_global_norm(settings.clip_norm), adamw)


def _tokenize(settings: Settings, start: Start, workdir: Workdir) -> data.Sequences:
    """The tokenizer is dropped on return, before the engine needs its memory."""
    origin = f"{export.TOKENIZER_FILE} of {settings.model}"
    encode = text.load_encoder(start.companions[export.TOKENIZER_FILE], origin)
    pieces = map(encode, text.read_pieces(settings.data))
    try:
        data.store_tokens(pieces, start.outline.vocab_size, workdir.scratch)
    except OSError as error:
        raise unwritable(workdir.path, error) from error
    return data.Sequences(workdir.scratch, settings.seq_len)


def _introduce(
    settings: Settings, start: Start, parameters: int, tokens: int, workdir: Workdir
) -> None:
    weights = "random" if start.source is None else "pretrained"
    epochs = settings.steps * settings.batch_size * settings.seq_len / tokens
    print(f"Model    {settings.model}: {parameters:,} parameters, {weights}")
    print(f"Data     {settings.data or 'the manual that comes with Python'}: {tokens:,} tokens")
    print(
        f"Steps    {settings.steps} of {settings.batch_size} x {settings.seq_len} tokens, "
        f"{epochs:,.2f} passes over the data"
    )
    devices, processes = jax.devices(), jax.process_count()
    among = f" in {processes} processes" if processes > 1 else ""
    print(f"Devices  {len(devices)} x {devices[0].device_kind}{among}")
    print(f"Metrics  {workdir.path / METRICS_FILE}")
    if tokens <= settings.seq_len:
        print("Note     The text is shorter than one sequence, and repeats to fill it.")
    if dropout := [key for key in _DROPOUT_KEYS if start.options.get(key)]:
        print(f"Note     Training uses no dropout, though the model sets {', '.join(dropout)}.")
    if workdir.run > 1:
        print(
            f"Note     This is run {workdir.run} in this workdir. It starts again from "
            f"{settings.model}; earlier metrics and weights are kept."
        )
    print("Planning and compiling the first step...", flush=True)


def _take_steps(
    engine: jinfinity.Engine,
    batches: Any,
    settings: Settings,
    workdir: Workdir,
    signals: Sequence[int],
) -> tuple[int, int]:
    """Trains until the last step or a signal. Returns the steps taken, and the signal or 0."""
    tokens = settings.batch_size * settings.seq_len
    with show_progress(settings.steps) as show:
        for step in range(1, settings.steps + 1):
            began = time.perf_counter()
            result = engine.step(cluster.own_rows(batches[step - 1]))
            loss = float(result.loss)
            grad_norm = None if result.grad_norm is None else float(result.grad_norm)
            seconds, stats = time.perf_counter() - began, engine.stats()
            record = {
                "step": step,
                "loss": loss,
                "grad_norm": grad_norm,
                "skipped": bool(result.skipped),
                "tokens": step * tokens,
                "step_seconds": seconds,
                "tokens_per_second": tokens / seconds,
                **{f"{tier}_peak_bytes": getattr(stats, tier).peak_bytes for tier in TIERS},
                "nvme_read_bytes": stats.nvme.read_bytes,
                "nvme_written_bytes": stats.nvme.written_bytes,
            }
            workdir.log(record)
            show(record, stats)
            if not result.skipped and not math.isfinite(loss + (grad_norm or 0)):
                raise Error(
                    f"Training diverged at step {step} (loss {loss}, gradient norm {grad_norm}), "
                    "so no weights were written. "
                    f"Lower learning_rate from {settings.learning_rate}."
                )
            if signal := cluster.first_signal(signals):
                break
    return step, signal
