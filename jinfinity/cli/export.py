"""`jinfinity export`: a checkpoint's weights as a folder that transformers loads."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jinfinity.checkpoint import folders
from jinfinity.checkpoint.loading import open_checkpoint
from jinfinity.cli.runs import Run, open_run, runs_in
from jinfinity.cli.settings import ExportSettings
from jinfinity.cli.workdir import latest_run
from jinfinity.errors import Error
from jinfinity.models import export, pretrained, sources
from jinfinity.models.options import Options


def run(settings: ExportSettings) -> int:
    export.check_vacant(settings.out)
    if settings.workdir is None and settings.checkpoint_dir is None:
        if settings.model is None or settings.step is not None:
            raise Error(
                "Nothing to export. Set workdir to that of a run, as in workdir=runs/first."
            )
        source = sources.open_source(settings.model)
        options, companions = pretrained.read_options(source), export.read_companions(source)
        params = nnx.state(pretrained.load_weights(pretrained.outline(options), source))
        origin = settings.model
    else:
        directory, found = _find(settings)
        checkpoint = open_checkpoint(directory, settings.step)
        options, companions = _describe(settings.model, found, directory)
        shapes = nnx.state(pretrained.outline(options))
        params = jax.tree.unflatten(jax.tree.structure(shapes), checkpoint.weights(shapes))
        origin = str(checkpoint.path)
    dtype, size = jnp.dtype(settings.dtype), settings.shard_size
    export.write_folder(settings.out, params, options, companions, dtype=dtype, shard_bytes=size)
    print(f"Wrote the weights of {origin} in {settings.dtype} to {settings.out}")
    return 0


def _find(settings: ExportSettings) -> tuple[Any, Run | None]:
    """The directory of checkpoints, and the run that wrote them if that is known."""
    if settings.checkpoint_dir is not None:
        directory = folders.as_path(settings.checkpoint_dir)
        return directory, open_run(directory) or open_run(directory.parent)
    assert settings.workdir is not None
    latest = latest_run(settings.workdir)
    for found in runs_in(settings.workdir):
        if latest in (None, found.number) and folders.steps(found.folder):
            return found.folder, found
    raise Error(
        f"{settings.workdir} holds no complete checkpoint of its latest run. Set workdir to "
        "that of a run, or checkpoint_dir to where it saved. To convert a model folder, set only "
        "model and out."
    )


def _describe(
    model: str | None, found: Run | None, directory: object
) -> tuple[Options, dict[str, bytes]]:
    if model is not None:
        source = sources.open_source(model)
        return pretrained.read_options(source), export.read_companions(source)
    if found is None:
        raise Error(
            f"{directory} was not written by jinfinity train. Set model to the one that was "
            "trained, for its configuration and tokenizer."
        )
    files = found.model_files()
    return pretrained.parse_options(files.pop(sources.CONFIG_FILE, b""), str(found.folder)), files
