"""`offload(pure=True)`, whose optax state is the optimizer's own, in `pinned_host` arrays."""

import math
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jinfinity.core.errors import BudgetError, Error
from jinfinity.core.sizes import format_sizes
from jinfinity.offloading.backends import PinnedHostBackend
from jinfinity.offloading.pinned_pool import check_pool
from jinfinity.offloading.transformation import Transformation, as_arrays, sharding_of
from jinfinity.offloading.update import Arrays, Operands, step
from jinfinity.optim.program import OptimizerProgram


class PureTransformation(Transformation):
    """Holds no state itself and uses no callback, so its update is a pure JAX function."""

    _has_kernel = False

    def init(self, params: Any) -> Any:
        params = as_arrays(params)
        program = self._program(params, params)
        weights = jax.tree.leaves(params)
        if (need := program.state_bytes // jax.process_count()) > self._host_memory:
            needed, budget = format_sizes(need, self._host_memory)
            raise BudgetError(
                f"The offloaded state needs {needed}, but host_memory is {budget}. "
                f"Raise host_memory to {needed}, or "
                "leave out pure=True and set nvme_dir."
            )
        # A traced weight does not tell how it is sharded.
        is_traced = any(isinstance(weight, jax.core.Tracer) for weight in weights)
        if jax.default_backend() == "gpu" and not is_traced:
            check_pool(*_pinned_bytes(program, weights), self._host_memory)
        leaves: dict[int, jax.Array] = {}
        for update, weight in zip(program.leaves, weights, strict=True):
            for index in update.state:
                # One at a time, so that the device never holds more.
                (array,) = program.init.of([program.init.outputs[index]])(*weights)
                array = _beside(array, weight)
                leaves[index] = jax.device_put(array, jax.memory.Space.Host)
        shared = program.init.of(program.init.outputs[index] for index in program.shared_state)
        for index, array in zip(program.shared_state, shared(*weights), strict=True):
            leaves[index] = _beside(array, weights[0])
        return program.state_tree.unflatten(program.keys.wrap([leaves[i] for i in sorted(leaves)]))

    def save(self, *_: object, **__: object) -> NoReturn:
        raise Error("With pure=True the state is ordinary arrays. Keep it with Orbax itself.")

    restore = save

    def _step(self, operands: Operands, state: Any) -> tuple[Arrays, Any]:
        program = operands.program
        leaves, tree = jax.tree.flatten(state)
        backend = PinnedHostBackend(program, program.keys.unwrap(leaves))
        shared = [backend.state[index] for index in program.shared_state]
        updates, shared = step(operands, backend, shared, None)
        for index, array in zip(program.shared_state, shared, strict=True):
            backend.state[index] = array
        return updates, jax.tree.unflatten(tree, program.keys.wrap(backend.state))


def _beside(array: jax.Array, weight: jax.Array) -> jax.Array:
    return jax.device_put(jnp.array(array), _sharding_beside(np.shape(array), weight))


def _sharding_beside(shape: tuple[int, ...], weight: jax.Array) -> jax.sharding.Sharding | None:
    """Shards a leaf of the state like its weight, or replicates it if their shapes differ."""
    sharding = sharding_of(weight)
    if isinstance(sharding, NamedSharding) and shape != weight.shape:
        return sharding.update(spec=PartitionSpec())
    return sharding


def _pinned_bytes(program: OptimizerProgram, weights: Arrays) -> tuple[int, int]:
    """The bytes of state for each device, replicas included, and the number of local devices."""
    total, devices = 0, 1
    for update, weight in zip(program.leaves, weights, strict=True):
        for like in (program.init.outputs[index] for index in update.state):
            shape = like.shape
            if sharding := _sharding_beside(shape, weight):
                shape = sharding.shard_shape(shape)
                devices = max(devices, len(sharding.addressable_devices))
            total += math.prod(shape) * like.dtype.itemsize
    return total, devices
