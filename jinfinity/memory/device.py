"""Transfers to and from the devices. Each device's shard goes over its own link.

A transfer is only issued here. Its arrays are its completion handle: wait for them with
`jax.block_until_ready` before the source is reused or the result is read.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import TypeVar, cast

import jax
import numpy as np

from jinfinity.core import compat
from jinfinity.core.boxes import Box, blocks, intersect, slices, view_of, volume, whole, within
from jinfinity.core.sizes import MiB
from jinfinity.distributed.sharding import ShardedShape, box_of, on_mesh
from jinfinity.memory.host import hide_from_forks
from jinfinity.memory.slots import FILE_BYTES

_Tree = TypeVar("_Tree")
_sharding_on = functools.cache(jax.sharding.make_single_device_sharding)


class Links:
    """Moves arrays between the host and this process's devices, over links such as PCIe."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        self.devices = devices
        self._is_cpu = devices[0].platform == "cpu"
        self._registers = has_link(devices[0])
        self._has_warned = False
        self._registered: weakref.WeakValueDictionary[int, np.ndarray]
        self._registered = weakref.WeakValueDictionary()

    def lend(
        self, arrays: Sequence[np.ndarray], sharded_shapes: Sequence[ShardedShape]
    ) -> list[jax.Array]:
        """Starts sending arrays to the devices. A CPU may alias them, so leave them unchanged."""
        shards, devices = [], []
        for array, sharded in zip(arrays, sharded_shapes, strict=True):
            stacked = sharded.shards(array)
            for device, position in (sharded.local or {self.devices[0]: 0}).items():
                shards.append(stacked[position])
                devices.append(device)
        sent = iter(send(shards, devices))
        return [
            jax.make_array_from_single_device_arrays(
                sharded.padded, sharded.sharding, [next(sent) for _ in sharded.local]
            )
            if sharded.sharding
            else next(sent)
            for sharded in sharded_shapes
        ]

    def put(
        self, arrays: Sequence[np.ndarray], sharded_shapes: Sequence[ShardedShape]
    ) -> list[jax.Array]:
        """Starts sending arrays to the devices, which never alias them."""
        return self.lend([np.array(x) for x in arrays] if self._is_cpu else arrays, sharded_shapes)

    def fetch(
        self, arrays: Sequence[jax.Array], sharded_shapes: Sequence[ShardedShape]
    ) -> list[list[jax.Array]]:
        """Starts bringing each array's distinct shards to the host, for `np.asarray` to read."""
        shards = []
        for array, sharded in zip(arrays, sharded_shapes, strict=True):
            held = array.addressable_shards if sharded.sharding else ()
            distinct = {sharded.local[shard.device]: shard.data for shard in held} or {0: array}
            shards.append([distinct[position] for position in sorted(distinct)])
        return _pinned(shards, self._warn) if has_link(self.devices[0]) else shards

    def register(self, memory: np.ndarray) -> None:
        """Pins `memory` for as long as it lives, so that devices read it with no staging copy."""
        if self._registers and memory.size and id(memory) not in self._registered:
            try:
                undo = compat.register_for_dma(self.devices[0], memory.ctypes.data, memory.nbytes)
            except (AttributeError, jax.errors.JaxRuntimeError) as error:
                self._registers = False
                self._warn(error)
            else:
                self._registered[id(memory)] = memory
                hide_from_forks(memory)
                # The backend may be gone by the time that the interpreter exits.
                weakref.finalize(memory, undo).atexit = False

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            message = f"Host memory cannot be pinned, so transfers take a slower path: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)


def has_link(device: jax.Device) -> bool:
    """Whether a device has its own memory, as a GPU or a TPU does."""
    return bool(device.platform != "cpu")


def send(arrays: Sequence[np.ndarray], devices: Sequence[jax.Device]) -> list[jax.Array]:
    """Starts sending each array to its device."""
    # This takes half as long in Python as `jax.device_put`, but JAX's guard counts it as implicit.
    with jax.transfer_guard_host_to_device("allow"):
        return [
            jax.make_array_from_callback(array.shape, _sharding_on(device), array.__getitem__)
            for array, device in zip(arrays, devices, strict=True)
        ]


def _pinned(shards: _Tree, warn: Callable[[Exception], None] = lambda _: None) -> _Tree:
    """Starts copying arrays to `pinned_host`, or gives them back if that fails this time.

    Pinned memory is several times faster to reach, and `np.asarray` reads it in place. Of a device
    array it would make a copy, and keep that for as long as the array lives.
    """
    try:
        targets = jax.tree.map(lambda x: x.sharding.with_memory_kind("pinned_host"), shards)
        return cast(_Tree, jax.device_put(shards, targets))
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        warn(error)
        return shards


def read(array: jax.Array, box: Box, into: np.ndarray) -> bool:
    """Copies a box from this process's shards, and says whether they held all of it."""
    shards = {box_of(x.index, array.shape): x.data for x in array.addressable_shards}
    missing = volume(box)
    for held, shard in shards.items():
        if (common := intersect(held, box)) is not None:
            into[slices(within(common, box))] = _on_host(shard, within(common, held))
            missing -= volume(common)
    return not missing


def _on_host(shard: jax.Array, box: Box) -> np.ndarray:
    if not has_link(shard.device):
        return np.asarray(shard)[slices(box)]
    # The caller may be reading a lazy array inside a function that JAX is tracing.
    with jax.ensure_compile_time_eval():
        return np.asarray(_pinned(shard[slices(box)]))


def write(arrays: list[jax.Array], index: int, box: Box, values: np.ndarray) -> None:
    """Sets a box in this process's shards of `arrays[index]`, in place and with no collective."""
    shape, dtype, sharding = arrays[index].shape, arrays[index].dtype, arrays[index].sharding
    # A KV cache is written at every token, and taking an array apart costs more than the update.
    held = arrays[index].addressable_shards if len(sharding.device_set) > 1 else None
    outers = [box_of(x.index, shape) for x in held] if held else [whole(shape)]
    shards = [x.data for x in held] if held else [arrays[index]]
    with on_mesh(None), jax.transfer_guard_host_to_device("allow"):
        for position, outer in enumerate(outers):
            common = intersect(outer, box)
            for block in () if common is None else blocks(common, FILE_BYTES // dtype.itemsize):
                corner = np.array([start for start, _ in within(block, outer)], np.int32)
                part = view_of(values, block, box).astype(dtype)
                shards[position] = _updated(shards[position], part, corner)
                # Large blocks must not pile up, but a token's keys and values are not worth a wait.
                if part.nbytes > MiB:
                    shards[position].block_until_ready()
    joined = functools.partial(jax.make_array_from_single_device_arrays, shape, sharding)
    arrays[index] = joined(shards) if held or shards[0].sharding != sharding else shards[0]


@functools.partial(jax.jit, donate_argnums=0)
def _updated(array: jax.Array, values: np.ndarray, corner: np.ndarray) -> jax.Array:
    return jax.lax.dynamic_update_slice(array, values, list(corner))


def converted(array: jax.Array, sharded: ShardedShape) -> jax.Array:
    """Pads and reshards an array. It may be a collective, so all processes call it in order."""
    if sharded.sharding is None or (
        array.shape == sharded.padded
        and array.sharding.is_equivalent_to(sharded.sharding, array.ndim)
    ):
        return array
    return _converter(sharded)(array)


@functools.lru_cache(maxsize=1024)
def _converter(sharded: ShardedShape) -> Callable[[jax.Array], jax.Array]:
    return jax.jit(sharded.adopt, out_shardings=sharded.sharding)
