"""Takes a model's experts out of its stream, and fetches each only when a router has chosen it.

The stream holds the shared weights and the KV cache, and plans for them as for a dense model, so
they have first claim on the budgets. Whatever a plan leaves is the cache of experts. At each
mixture the stream calls `RoutedExperts` between two executables (`ops/eager.py`):

    attention, router | wait for the choices; start the reads; apply what is cached, and then
                        each expert as it arrives | the next layer
"""

from typing import cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jinfinity.checkpoint.safetensors import StoredTensor
from jinfinity.config import Config
from jinfinity.core import compat
from jinfinity.core.errors import BudgetError
from jinfinity.core.sizes import MiB, format_size
from jinfinity.inference import products
from jinfinity.inference.experts import mixing
from jinfinity.inference.experts.cache import ExpertCache
from jinfinity.inference.experts.records import StoredExperts
from jinfinity.inference.report import Usage
from jinfinity.inference.sizing import weight_bytes
from jinfinity.memory import device as transfers
from jinfinity.memory.budgets import Budgets
from jinfinity.models.base import Mixture, Model
from jinfinity.models.moe import MoEConfig, without_experts
from jinfinity.ops.eager import call_eagerly
from jinfinity.optim import native

# This much in flight keeps a disk busy while an expert is applied.
_SPARE_BYTES = 64 * MiB


class RoutedExperts:
    """A model's experts, read from their files as they are chosen, until `close` is called.

    Attributes:
        shared: The model without them.
        reserved_bytes: The host memory that they take even with no cache.
    """

    def __init__(
        self,
        shared: Model,
        stored: StoredExperts,
        config: Config,
        limits: Budgets,
        device: jax.Device,
    ) -> None:
        self.shared = shared
        self._stored = stored
        self._active = cast(MoEConfig, shared.config).active_experts
        self._tier = config.param_tier
        self._has_link = transfers.has_link(device)
        self._is_native = products.is_available(device) and stored.dtype in native.KERNEL_TYPES
        wanted = int(np.clip(_SPARE_BYTES // stored.record_bytes, 2, 8))
        spares = max(min(wanted, limits.host_memory // 4 // stored.record_bytes), 1)
        self.reserved_bytes = spares * stored.record_bytes
        self.cache = ExpertCache(stored, spares, device)
        self._has_room = self.reserved_bytes < limits.host_memory
        self._free: Budgets | None = None
        self._precision = compat.matmul_precision()

    def reset(self) -> None:
        """Empties the cache, so that a new stream can plan with all but the `reserved_bytes`."""
        if not self._has_room:
            raise BudgetError("host_memory has no room for an expert.")
        self._free = None
        self.cache.reset()

    def mixture(self, is_real: jax.Array) -> Mixture:
        """The mixtures of a traced pass. A token for which `is_real` is false gets no experts."""
        scratch = self.scratch_bytes(is_real.size)

        def mix(layer: int, x: jax.Array, choices: jax.Array, weights: jax.Array) -> jax.Array:
            choices = jnp.where(is_real[..., None], choices, -1)
            arguments = x, choices, weights, np.int32(layer)
            return call_eagerly(self._mix, *arguments, scratch_bytes=scratch)

        return mix

    def take(self, free: Budgets) -> None:
        """Makes the cache as large as the memory that the stream leaves, in the allowed tiers."""
        if free == self._free:
            return
        self._free = free
        device = free.device_memory if self._tier == "auto" else 0
        host = max(free.host_memory - self.reserved_bytes, 0) if self._tier != "nvme" else 0
        # A CPU's device memory is the host's.
        self.cache.resize(*((device, host) if self._has_link else (0, device + host)))

    def token_usage(self) -> Usage:
        """A token's experts, with their bytes as the lookups, if all are chosen equally often."""
        stored = self._stored
        nbytes = stored.layers * self._active * stored.record_bytes
        held = nbytes * self.cache.slots // (stored.layers * stored.count)
        return Usage(nbytes - held, held, nbytes)

    def advice(self, tokens: int) -> str:
        """What to say if a pass of this many tokens fits only with the experts in the stream."""
        host, device = map(format_size, (2 * self.reserved_bytes, self.scratch_bytes(tokens)))
        return (
            "Each token reads every expert, because the budgets have no room for single ones. To "
            f"read only the chosen ones, add {host} to host_memory and {device} to device_memory."
        )

    def close(self) -> None:
        self.cache.close()

    def scratch_bytes(self, tokens: int) -> int:
        """The device memory that a mixture takes while it runs."""
        stored = self._stored
        activations = mixing.scratch_bytes(tokens, self._active, stored.features, stored.neurons)
        # XLA gets a copy of the expert, and may widen it.
        matrices = stored.record_bytes + 4 * 3 * stored.features * stored.neurons
        return activations + (0 if self._is_native else matrices)

    def _mix(self, x: jax.Array, choices: jax.Array, weights: jax.Array, layer: int) -> jax.Array:
        chosen = jax.device_get(choices).reshape(-1)
        wanted = np.bincount(chosen[chosen >= 0], minlength=self._stored.count) > 0
        fetched = self.cache.fetch(int(layer), wanted)
        arrivals = ((np.flatnonzero(chosen == expert), matrices) for expert, matrices in fetched)
        if self._is_native:
            return mixing.on_host(x, weights, arrivals)
        with jax.default_matmul_precision(self._precision):
            return mixing.on_device(x, weights, arrivals, self.cache.send)


def open_experts(
    model: Model, config: Config, limits: Budgets, device: jax.Device
) -> RoutedExperts | None:
    """Returns the model's experts for routed reads, or None if they are better left in it.

    Args:
        limits: The memory that the weights may take.
    """
    shared, layers = without_experts(model) if model.has_experts else (model, [])
    tensors = [tensor for layer in layers for tensor in layer]
    if not tensors or not all(isinstance(x, StoredTensor) for x in tensors):
        return None
    nbytes = weight_bytes(model)
    # An accelerator that holds them all need not wait for the host at each layer.
    fits = nbytes <= limits.device_memory * 3 // 4 and not products.is_available(device)
    if config.param_tier == "device" or (config.param_tier == "auto" and fits):
        return None
    if config.param_tier == "host" and nbytes > limits.host_memory * 3 // 4:
        return None
    leaves = jax.tree.leaves(nnx.state(model, nnx.Param)) or jax.tree.leaves(nnx.state(model))
    compute_dtype = jnp.dtype(config.compute_dtype or leaves[0].dtype)
    stored = StoredExperts(layers, compute_dtype, is_direct=config.nvme_io != "tensorstore")
    return RoutedExperts(shared, stored, config, limits, device)
