"""Checks before the first step that a run's batch fits the devices, and its files the disks."""

import shutil
from pathlib import Path

import jax
import numpy as np
from etils import epath
from flax import nnx

from jinfinity.checkpoint import folders
from jinfinity.config import nvme_dirs
from jinfinity.core.errors import BudgetError, Error
from jinfinity.core.sizes import format_size, format_sizes
from jinfinity.engine.plan import plan
from jinfinity.memory import swap
from jinfinity.memory.budgets import budgets
from jinfinity.models.layers import CausalLM
from jinfinity.training.objective import loss_of, optimizer_of
from jinfinity.training.settings import Settings

# A batch within these sizes is built in about a second, so the first step can be left to refuse it.
_ORDINARY_ROWS, _ORDINARY_LENGTH, _ORDINARY_TOKENS = 1 << 14, 1 << 17, 1 << 26


def batch_shape(settings: Settings) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((settings.batch_size, settings.seq_len + 1), np.int32)


def check_batch(settings: Settings, model: CausalLM, mesh: jax.sharding.Mesh) -> None:
    """Raises `BudgetError` for a huge batch that cannot fit, from its shape alone."""
    batch = batch_shape(settings)
    is_ordinary = settings.batch_size <= _ORDINARY_ROWS and settings.seq_len <= _ORDINARY_LENGTH
    if is_ordinary and batch.size <= _ORDINARY_TOKENS:
        return
    budget = budgets(settings.engine, jax.local_devices()).device_memory
    if (need := batch.size * batch.dtype.itemsize // mesh.size) > budget:
        take, has = format_sizes(need, budget)
        raise BudgetError(
            f"The tokens of batch_size={settings.batch_size} and seq_len={settings.seq_len} alone "
            f"take {take} on a device, but device_memory is {has}. "
            "Lower those keys. `jinfinity plan` tells what fits."
        )
    graphdef, shapes = nnx.split(model)
    plan(loss_of(graphdef), shapes, optimizer_of(settings), settings.engine, batch, mesh=mesh)


def check_disks(
    settings: Settings, parameters: int, folder: epath.Path | None, *, has_swap: bool
) -> None:
    """Raises unless the local disks have room for all that the run has yet to write.

    Args:
        folder: The folder of checkpoints, if there is one.
        has_swap: Whether the swap files exist. Before they do, their least size is counted.
    """
    needs = [(settings.workdir, 4 * parameters, "the trained weights")]
    if folder is not None and folders.is_local(folder):
        count = _further_checkpoints(settings, list(folders.steps(folder)))
        # A checkpoint has AdamW's two moments beside each weight.
        size = (12 + _copy_bytes(settings) * settings.engine.delayed_update) * parameters
        what = f"{count} more checkpoint{'s' * (count > 1)} of {format_size(size)}"
        needs.append((Path(folder), count * size, what))
    swaps = [Path(path).expanduser() for path in nvme_dirs(settings.engine)]
    own_disks = {_disk_of(path) for path, _, _ in needs}
    if swaps and not has_swap:
        swap.free_bytes([path for path in swaps if path.is_dir()])
        share = _least_swap(settings, parameters) // len(swaps)
        needs += [(path, share, f"the swap files in {path}") for path in swaps]
    for path, _, _ in needs:
        folders.reclaim(path)
    for disk in own_disks:
        here = [(path, size, what) for path, size, what in needs if size and _disk_of(path) == disk]
        total = sum(size for _, size, _ in here)
        if here and (free := shutil.disk_usage(_existing(here[0][0])).free) < total:
            parts = ", ".join(f"{format_size(size)} for {what}" for _, size, what in here)
            paths = [path for path, _, _ in here]
            ways = [f"Free {format_size(total - free)} there", "use a larger disk"]
            if folder is not None and Path(folder) in paths:
                ways.append(f"lower keep from {settings.keep} (a save needs room for one more)")
            need, has = format_sizes(total, free)
            raise Error(
                f"The run needs {need} on the disk of {paths[0]}, which has "
                f"{has} free: {parts}. {', or '.join(ways)}."
            )


def _further_checkpoints(settings: Settings, saved: list[int]) -> int:
    """How many more checkpoints the folder holds at its fullest than it does now."""
    done = max(saved, default=0)
    saves = max(settings.steps - done, 0)
    if saves and not settings.save_minutes:
        every = settings.save_every or settings.steps
        saves = 1 + (settings.steps - 1) // every - done // every
    # The oldest is removed only once a new one is complete.
    return max(min(saves, settings.keep + 1 - len(saved)), 0)


def _least_swap(settings: Settings, parameters: int) -> int:
    """The bytes of this process's state that must be on disk, whatever the plan turns out to be."""
    config, copy = settings.engine, _copy_bytes(settings)
    stores_gradient = (
        settings.clip_norm or config.delayed_update or config.compute_dtype == "float16"
    )
    optimizer = 8 + 4 * bool(config.compute_dtype) + copy * bool(stores_gradient)
    weights = copy * (1 + config.delayed_update)
    forced = optimizer * (config.optimizer_tier == "nvme") + weights * (config.param_tier == "nvme")
    device, host = budgets(config, jax.local_devices())
    own = parameters // jax.process_count()
    return max(forced * own, (optimizer + weights) * own - device * jax.local_device_count() - host)


def _copy_bytes(settings: Settings) -> int:
    return 2 if settings.engine.compute_dtype else 4


def _existing(path: Path) -> Path:
    return next(x for x in (path, *path.absolute().parents) if x.exists())


def _disk_of(path: Path) -> int:
    return _existing(path).stat().st_dev
