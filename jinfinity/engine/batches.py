"""Splits a call's arguments over micro-batches and devices, and joins their results."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding
from numpy.typing import ArrayLike

from jinfinity.compiler.tracing import abstract, is_key
from jinfinity.config import Config
from jinfinity.core.errors import Error
from jinfinity.distributed.sharding import DATA, DeviceMesh, ShardedShape
from jinfinity.engine.arguments import Arguments, arguments
from jinfinity.engine.random_keys import folded
from jinfinity.planning.bounds import check_micro_batches


class MicroBatches:
    """The arguments of one step, split into micro-batches for gradient accumulation.

    Args:
        weights: How much each micro-batch counts in the loss, or None for equal shares.
        loss_scale: In float16, it is passed to each micro-batch as one more argument.

    Attributes:
        first: The arguments of the first micro-batch, whose shapes all the others have too.
        in_batch: How many of its arrays are rows of the batch. They come first.
        shares: How much each micro-batch counts. They sum to 1.
    """

    def __init__(
        self,
        batch: Any,
        rest: tuple[Any, ...],
        config: Config,
        device_mesh: DeviceMesh,
        weights: ArrayLike | None = None,
        loss_scale: float = 1,
    ) -> None:
        self.count = count = config.micro_batches
        self.has_loss_scale = config.compute_dtype == "float16"
        rest = (*rest, np.float32(loss_scale)) if self.has_loss_scale else rest
        self._batch = global_batch(batch, device_mesh)
        _check_divisible(self._batch, count, device_mesh.data_size)
        check_micro_batches(config)
        self.shares = _shares(weights, count)
        part = _part(self._batch, 0, count)
        self.first = arguments((part, *rest))
        self.in_batch = len(arguments((part,)).arrays)

    def inputs(self, variables: Sequence[jax.Array], keys: Mapping[int, Any]) -> list[Any]:
        """The arrays to pass to the step's program.

        Args:
            variables: Further arrays, which follow each micro-batch's arguments.
            keys: The dtype of the random keys at each position that has some.
        """
        arrays = [*self.first.arrays, *variables]
        if self.count == 1:
            return arrays
        given = [arrays[position] for position in keys]
        inputs = []
        for index, own in enumerate(folded(given, tuple(keys.values()), self.count)):
            if index:
                arrays[: self.in_batch] = arguments((_part(self._batch, index, self.count),)).arrays
            for position, key in zip(keys, own, strict=True):
                arrays[position] = key
            inputs += [*arrays, self.shares[index]]
        return inputs

    def join(self, outputs: Sequence[jax.Array]) -> list[jax.Array]:
        """Averages the micro-batches' losses by their weights, and stacks their other outputs."""
        if self.count == 1:
            return list(outputs)
        width = len(outputs) // self.count
        losses, *aux = (jnp.stack(outputs[i::width]) for i in range(width))
        mean = jnp.where(self.shares > 0, self.shares * losses.astype(np.float32), 0).sum()
        return [mean.astype(losses.dtype), *aux]


def global_batch(batch: Any, device_mesh: DeviceMesh) -> Any:
    """Joins the rows that each process brings as NumPy arrays into global arrays."""

    def join(leaf: Any) -> Any:
        if isinstance(leaf, jax.ShapeDtypeStruct) or not getattr(leaf, "shape", ()):
            return leaf
        if isinstance(leaf, jax.Array):
            # Off the caller's mesh, whose explicit axes would refuse most slices.
            by_rows = device_mesh.sharding(*_by_rows(leaf, device_mesh))
            return jax.device_put(leaf, by_rows) if len(leaf.sharding.device_set) > 1 else leaf
        if len(device_mesh.processes) == 1:
            return leaf
        shape = (device_mesh.data_size,)
        parts = ShardedShape(shape, shape, device_mesh.sharding(DATA)).pieces
        if len(parts) * len(device_mesh.processes) != device_mesh.data_size:
            raise Error(
                f"Several processes share a place on the mesh's {DATA!r} axis, so none has rows "
                "of its own. Pass a global jax.Array, from jax.make_array_from_process_local_data."
            )
        if leaf.shape[0] % len(parts):
            raise Error(
                f"This process's batch of shape {leaf.shape} cannot be split over its devices. "
                f"Give it a multiple of {len(parts)} rows, or pass the whole as a jax.Array."
            )
        local = np.asarray(leaf, abstract(leaf).dtype)
        return jax.make_array_from_process_local_data(device_mesh.sharding(DATA), local)

    return jax.tree.map(join, batch) if device_mesh.count > 1 else batch


def described(args: tuple[Any, ...]) -> str:
    """Text that all processes must agree on: the shapes, and a checksum of an unsharded batch."""
    traced = arguments(args)
    types = [
        f"{x.dtype}{list(x.shape)}" for x in (*traced.types, *(x.like for x in traced.streamed))
    ]
    for index, array in enumerate(arguments(args[:1]).arrays):
        if isinstance(array, jax.Array) and array.is_fully_addressable and not is_key(array):
            types[index] += f" with checksum {zlib.crc32(np.asarray(array).tobytes()):x}"
    return ", ".join(types)


def _by_rows(array: jax.Array | jax.ShapeDtypeStruct, device_mesh: DeviceMesh) -> PartitionSpec:
    divides = array.shape and array.shape[0] % device_mesh.data_size == 0
    return PartitionSpec(DATA) if divides else PartitionSpec()


def input_specs(args: Arguments, count: int, device_mesh: DeviceMesh) -> list[PartitionSpec]:
    """Shards the first `count` arrays by rows where they divide, and replicates the others."""
    by_rows = [_by_rows(x, device_mesh) for x in args.types[:count]]
    return by_rows + [PartitionSpec() for _ in args.types[count:]]


def to_devices(arrays: Sequence[Any], shardings: Sequence[Sharding]) -> list[jax.Array]:
    """Puts arrays on the devices. One that is not global must be the same in every process."""
    if all(sharding.is_fully_addressable for sharding in shardings):
        return list(jax.device_put(list(arrays), list(shardings)))

    def place(array: Any, sharding: Sharding) -> jax.Array:
        if not getattr(array, "is_fully_addressable", True):
            return jax.device_put(array, sharding)
        # device_put would compare it across processes, with a collective for each array.
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    return list(map(place, arrays, shardings))


def on_callers_mesh(results: Any, device_mesh: DeviceMesh) -> Any:
    """Moves results to the caller's mesh, if the engine worked on a copy with automatic axes."""
    if device_mesh.count == 1 or device_mesh.given is None or device_mesh.given == device_mesh.mesh:
        return results
    given = device_mesh.given
    return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(given, x.sharding.spec)), results)


def _part(batch: Any, index: int, count: int) -> Any:
    if count == 1:
        return batch

    def rows(leaf: Any) -> Any:
        size = leaf.shape[0] // count
        if isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct((size, *leaf.shape[1:]), leaf.dtype)
        if isinstance(leaf, jax.Array) and len(leaf.sharding.device_set) > 1:
            return _rows(leaf, index * size, size, leaf.sharding)
        return leaf[index * size : (index + 1) * size]

    return jax.tree.map(rows, batch)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _rows(array: jax.Array, start: int, size: int, sharding: Sharding) -> jax.Array:
    """Slices rows and keeps them sharded. Left to itself, XLA would replicate them."""
    rows = jax.lax.dynamic_slice_in_dim(array, start, size)
    return jax.lax.with_sharding_constraint(rows, sharding)


def _check_divisible(batch: Any, count: int, devices: int) -> None:
    for path, leaf in jax.tree.flatten_with_path(batch)[0]:
        shape = tuple(getattr(leaf, "shape", ()))
        if (shape and shape[0] % (count * devices)) or (count > 1 and not (shape and shape[0])):
            ways = [f"micro_batches={count}"] * (count > 1) + [f"{devices} devices"] * (devices > 1)
            raise Error(
                f"batch{jax.tree_util.keystr(path)} has shape {shape}, which cannot be split into "
                f"{' on '.join(ways)} on its leading axis. Use a batch size that is a multiple "
                f"of {count * devices}, and pass what should not be split after the batch."
            )


def _shares(weights: ArrayLike | None, count: int) -> np.ndarray:
    values = np.ones(count) if weights is None else np.asarray(weights, np.float64)
    if values.shape != (count,) or not ((values >= 0).all() and 0 < values.sum() < np.inf):
        raise Error(
            f"weights={weights!r} cannot weight micro_batches={count}. Give one finite number for "
            "each micro-batch, none negative and at least one positive."
        )
    return (values / values.sum()).astype(np.float32)
