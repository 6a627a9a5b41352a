"""Transfers to and from the devices. Each device's shard goes over its own link."""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from jinfinity import compat
from jinfinity.layout import Box, intersect, slices, volume, within
from jinfinity.sharding import Form, box_of


class Links:
    """The links of this process's devices."""

    def __init__(self, devices: Sequence[Any]) -> None:
        self.devices = devices
        self._is_cpu = devices[0].platform == "cpu"
        self._pins = self._registers = has_link(devices[0])
        self._registered: weakref.WeakValueDictionary[int, np.ndarray]
        self._registered = weakref.WeakValueDictionary()

    def lend(self, arrays: Sequence[np.ndarray], forms: Sequence[Form]) -> list[jax.Array]:
        """The arrays on the devices. On CPU they may share memory, so leave them unchanged."""
        shards, devices = [], []
        for array, form in zip(arrays, forms, strict=True):
            stacked = form.shards(array)
            for device, position in (form.local or {self.devices[0]: 0}).items():
                shards.append(stacked[position])
                devices.append(device)
        sent = iter(send(shards, devices))
        return [
            jax.make_array_from_single_device_arrays(
                form.padded, form.sharding, [next(sent) for _ in form.local]
            )
            if form.sharding
            else next(sent)
            for form in forms
        ]

    def put(self, arrays: Sequence[np.ndarray], forms: Sequence[Form]) -> list[jax.Array]:
        """Copies of the arrays on the devices."""
        return self.lend([np.array(x) for x in arrays] if self._is_cpu else arrays, forms)

    def fetch(self, arrays: Sequence[jax.Array], forms: Sequence[Form]) -> list[list[np.ndarray]]:
        """Each array's distinct shards on the host, to be read and dropped."""
        shards = []
        for array, form in zip(arrays, forms, strict=True):
            held = array.addressable_shards if form.sharding else ()
            distinct = {form.local[shard.device]: shard.data for shard in held} or {0: array}
            shards.append([distinct[position] for position in sorted(distinct)])
        if self._pins:
            # Pinned memory is several times faster to reach, and `np.asarray` would keep its copy
            # for as long as the device array lives.
            try:
                pinned = jax.tree.map(lambda x: x.sharding.with_memory_kind("pinned_host"), shards)
                shards = jax.block_until_ready(jax.device_put(shards, pinned))
            except (jax.errors.JaxRuntimeError, ValueError) as error:
                self._pins = False
                self._warn(error)
        return [list(map(np.asarray, group)) for group in shards]

    def register(self, memory: np.ndarray) -> None:
        """Lets the devices read `memory` with no staging copy, for as long as it lives."""
        if self._registers and memory.size and id(memory) not in self._registered:
            try:
                undo = compat.register_for_dma(self.devices[0], memory.ctypes.data, memory.nbytes)
            except (AttributeError, jax.errors.JaxRuntimeError) as error:
                self._registers = False
                self._warn(error)
            else:
                self._registered[id(memory)] = memory
                # The backend may be gone by the time that the interpreter exits.
                weakref.finalize(memory, undo).atexit = False

    def _warn(self, error: Exception) -> None:
        if self._pins or self._registers:
            message = f"Host memory cannot be pinned, so transfers take a slower path: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def has_link(device: Any) -> bool:
    """Whether its memory is apart from the host's."""
    return bool(device.platform != "cpu")


def send(arrays: Sequence[np.ndarray], devices: Sequence[Any]) -> list[jax.Array]:
    """Each array to its device, all at once."""
    return list(jax.block_until_ready(jax.device_put(list(arrays), list(devices))))


def read(array: jax.Array, box: Box, into: np.ndarray) -> bool:
    """Copies a box from this process's shards, and says whether they held all of it."""
    shards = {box_of(x.index, array.shape): x.data for x in array.addressable_shards}
    missing = volume(box)
    for held, shard in shards.items():
        if (common := intersect(held, box)) is not None:
            source = shard if has_link(shard.device) else np.asarray(shard)
            into[slices(within(common, box))] = source[slices(within(common, held))]
            missing -= volume(common)
    return not missing


@functools.partial(jax.jit, donate_argnums=0)
def updated(array: jax.Array, values: np.ndarray, corner: list[int]) -> jax.Array:
    return jax.lax.dynamic_update_slice(array, jax.numpy.asarray(values, array.dtype), corner)


def converted(array: jax.Array, form: Form) -> jax.Array:
    """`array` in another form. With several processes, all must ask in the same order."""
    if form.sharding is None or (
        array.shape == form.padded and array.sharding.is_equivalent_to(form.sharding, array.ndim)
    ):
        return array
    return _converter(form)(array)


@functools.lru_cache(maxsize=1024)
def _converter(form: Form) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(form.adopt, out_shardings=form.sharding)
