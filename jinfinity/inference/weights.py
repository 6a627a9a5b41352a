"""Decides where a decoder's weights are, opens its stream, and counts what its passes read."""

import operator
import weakref
from collections.abc import Callable
from typing import Any

from jinfinity.config import Config
from jinfinity.distributed.sharding import DeviceMesh
from jinfinity.engine.stream import Decoding, Stream
from jinfinity.inference import products
from jinfinity.inference.experts.routing import open_experts
from jinfinity.inference.report import Usage
from jinfinity.inference.sizing import longest_pass, reserve_host_memory, with_budgets
from jinfinity.memory.budgets import Budgets, budgets
from jinfinity.models.base import Model
from jinfinity.planning.placement import ExecutionPlan
from jinfinity.planning.simulation import traffic

# What it costs to use a byte in memory, as a part of what it costs to read one from disk.
_MEMORY_COST = 0.1


class DecoderWeights:
    """A model's weights: those that are streamed, and any experts that are read when chosen.

    Args:
        may_route: Whether experts may be taken out of the stream.
        cache_bytes: The size of the KV cache, which gets the device before they do.

    Attributes:
        streamed: The model, without its `experts` if there are any.
        config: The configuration, with the budgets that are left for the stream.
    """

    def __init__(
        self, model: Model, config: Config, *, may_route: bool, cache_bytes: int = 0
    ) -> None:
        devices = DeviceMesh(None).local
        self._device = devices[0]
        self._limits = limits = budgets(config, devices)
        room = limits._replace(device_memory=limits.device_memory - cache_bytes)
        self.experts = open_experts(model, config, room, self._device) if may_route else None
        self.streamed, self.config = model, config
        if self.experts:
            self.streamed = self.experts.shared
            reserved = self.experts.reserved_bytes
            self.config = reserve_host_memory(with_budgets(config, limits), limits, reserved)
        self._of_stream = self._of_last_pass = Usage()
        self._of_plans = weakref.WeakKeyDictionary[ExecutionPlan, tuple[Usage, Budgets]]()

    @property
    def usage(self) -> Usage:
        """All reads, and the hits of the experts or else of the streamed weights' bytes."""
        if self.experts is None:
            return self._of_stream
        return self.experts.cache.usage.with_reads(self._of_stream.read_bytes)

    @property
    def routed_share(self) -> float:
        """The part of a plain pass's cost that is for its experts, and so grows with its tokens."""
        if self.experts is None:
            return 0
        usages = self.experts.token_usage(), self._of_last_pass
        routed, shared = (x.read_bytes + _MEMORY_COST * x.lookups for x in usages)
        return routed / (routed + shared)

    def longest_pass(self, batch: int, slots: int, device_memory: int) -> int:
        """Estimates how many positions a pass can have, beside the experts that it applies."""
        fixed, one = (self.experts.scratch_bytes(x) if self.experts else 0 for x in (0, batch))
        return longest_pass(self.streamed, batch, slots, device_memory - fixed, one - fixed)

    def stream(self, fn: Callable[..., Any], params: Any, config: Config, mutable: int) -> Stream:
        """Opens a stream of `params`, whose first `mutable` leaves are the KV cache."""
        rewrite = products.with_native_products if products.is_available(self._device) else None
        return Stream(fn, params, config, None, Decoding(mutable, rewrite, self._before_pass))

    def close(self) -> None:
        if self.experts:
            self.experts.close()

    def _before_pass(self, plan: ExecutionPlan) -> None:
        if plan not in self._of_plans:
            device, host = self._limits
            free = Budgets(device - plan.device_bytes, host - plan.host_bytes)
            self._of_plans[plan] = _usage_of(plan), free
        self._of_last_pass, free = self._of_plans[plan]
        self._of_stream = Usage(*map(operator.add, self._of_stream, self._of_last_pass))
        if self.experts:
            self.experts.take(free)


def _usage_of(plan: ExecutionPlan) -> Usage:
    """What one pass reads, with the bytes of the weights that it uses as the lookups."""
    used = [x.weights for x in plan.work.last_visit if not plan.work.layout.is_mutable(x)]
    held = (slot for slot in used if plan.placement.tiers[slot] != "nvme")
    return Usage(traffic(plan.steady).read, *(sum(x.nbytes for x in xs) for xs in (held, used)))
