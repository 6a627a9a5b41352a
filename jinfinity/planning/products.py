"""Chooses the stages that save their matrix products, in place of recomputing them."""

import bisect
import contextlib
import itertools
from collections.abc import Callable

from jinfinity.config import Config
from jinfinity.memory.budgets import Budgets
from jinfinity.planning import placement
from jinfinity.planning.hardware import Hardware
from jinfinity.planning.placement import ExecutionPlan, ShortfallError
from jinfinity.planning.simulation import COMPUTE
from jinfinity.planning.work import Placement, Workload

Saved = int
"""How many stages save their products, counted back from the last but one."""

NONE_SAVED: Saved = 0


def with_saved_products(
    plain: ExecutionPlan,
    saving: Callable[[Saved], Workload],
    budgets: Budgets,
    config: Config,
    current: Placement | None,
    hardware: Hardware,
) -> ExecutionPlan:
    """Lets the last stages save their products, as many as the device has room for.

    They may push state off it, if that is faster.

    Args:
        plain: The plan in which every stage is recomputed.
        saving: Gives the workload of the same stages, with some of them saving their products.
    """
    program = plain.work.program
    spare = budgets.device_memory - plain.working_bytes
    may_keep = config.activation_tier in ("auto", "device")
    if not may_keep or len(program.stages) < 2 or _offloads_activations(plain):
        return plain
    shards = plain.work.device_mesh.count
    sizes = [config.micro_batches * x.product_bytes // shards for x in program.stages[-2::-1]]
    # One more is on its way to the backward pass.
    needs = [total + max(sizes) for total in itertools.accumulate(sizes)]
    if is_auto := placement.tiers_are_auto(config):
        displaces = not plain.placement.on_device.issuperset(plain.work.layout.own.chunks)
        displaces = displaces and plain.forecast(hardware).bottleneck == COMPUTE
    else:
        displaces = "device" not in (config.param_tier, config.optimizer_tier)
    saved_stages = bisect.bisect(needs, spare - (0 if displaces else plain.stored("device")))
    # The estimate omits what else a stage then saves, and each attempt means compiling.
    for count in (x for x in (saved_stages, saved_stages // 2) if any(sizes[:x])):
        with contextlib.suppress(ShortfallError):
            plan = placement.place(saving(count), budgets, config, current, hardware)
            if not _offloads_activations(plan):
                return placement.fastest([plan, plain], hardware) if is_auto else plan
    return plain


def _offloads_activations(plan: ExecutionPlan) -> bool:
    return any(slot in plan.placement.tiers for slot in plan.work.activations.values())
