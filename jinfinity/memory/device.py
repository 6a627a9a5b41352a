"""Transfers to and from the device."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np


def lend(arrays: Sequence[np.ndarray], device: Any) -> list[jax.Array]:
    """The arrays on the device. On CPU they may share memory, so leave the originals unchanged."""
    return list(jax.block_until_ready(jax.device_put(list(arrays), device)))


def put(arrays: Sequence[np.ndarray], device: Any) -> list[jax.Array]:
    """Copies of the arrays on the device."""
    return lend([np.array(x) for x in arrays] if device.platform == "cpu" else arrays, device)


def view(array: jax.Array) -> np.ndarray:
    """The contents on the host, to be read and dropped."""
    if any(device.platform != "cpu" for device in array.devices()):
        # Pinned memory is several times faster to reach, and `np.asarray` would keep its copy
        # for as long as the device array lives.
        array = jax.device_put(array, array.sharding.with_memory_kind("pinned_host"))
    return np.asarray(array)
