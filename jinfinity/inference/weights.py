"""Decides where a decoder's weights are, opens its stream, and counts what its passes read."""

import weakref
from collections.abc import Callable
from typing import Any

from jinfinity.config import Config
from jinfinity.distributed.sharding import DeviceMesh
from jinfinity.engine.stream import Decoding, Stream
from jinfinity.inference import products
from jinfinity.inference.experts.routing import open_experts
from jinfinity.inference.report import Usage
from jinfinity.inference.sizing import with_budgets
from jinfinity.memory.budgets import Budgets, budgets
from jinfinity.models.base import Model
from jinfinity.planning.placement import ExecutionPlan
from jinfinity.planning.simulation import traffic


class DecoderWeights:
    """A model's weights: those that are streamed, and any experts that are read when chosen.

    Args:
        may_route: Whether experts may be taken out of the stream.

    Attributes:
        streamed: The model, without its `experts` if there are any.
        config: The configuration, with the budgets that are left for the stream.
    """

    def __init__(self, model: Model, config: Config, *, may_route: bool) -> None:
        devices = DeviceMesh(None).local
        self._device = devices[0]
        self._limits = limits = budgets(config, devices)
        self.experts = open_experts(model, config, limits, self._device) if may_route else None
        self.streamed, self.config = model, config
        if self.experts:
            host = max(limits.host_memory - self.experts.reserved_bytes, 1)
            self.streamed = self.experts.shared
            self.config = with_budgets(config, limits._replace(host_memory=host))
        self._of_stream = Usage()
        self._of_plans = weakref.WeakKeyDictionary[ExecutionPlan, tuple[Usage, Budgets]]()

    @property
    def usage(self) -> Usage:
        """All reads, and the hits of the experts or else of the streamed weights' bytes."""
        if self.experts is None:
            return self._of_stream
        return self.experts.cache.usage.with_reads(self._of_stream.read_bytes)

    @property
    def routed_share(self) -> float:
        """The part of the reads that was for experts, and so grows with the tokens of a pass."""
        return 1 - (self._of_stream.read_bytes + 1) / (self.usage.read_bytes + 1)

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
        usage, free = self._of_plans[plan]
        self._of_stream = Usage(*map(sum, zip(self._of_stream, usage, strict=True)))
        if self.experts:
            self.experts.take(free)


def _usage_of(plan: ExecutionPlan) -> Usage:
    """What one pass reads, with the bytes of the weights that it uses as the lookups."""
    used = [x.weights for x in plan.work.last_visit if not plan.work.layout.is_mutable(x)]
    held = (slot for slot in used if plan.placement.tiers[slot] != "nvme")
    return Usage(traffic(plan.steady).read, *(sum(x.nbytes for x in xs) for xs in (held, used)))
