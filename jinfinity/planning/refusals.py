"""The message of a `BudgetError`: the cause, and only those ways out that can work.

Budgets and tiers are named once a plan has been made with them. Advice that changes the batch or
the model cannot be tried, so it is given only where an estimate of what would remain fits.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from jinfinity.compiler.costs import cost
from jinfinity.compiler.graph import Op, from_jaxpr
from jinfinity.config import Config
from jinfinity.core import compat
from jinfinity.core.errors import BudgetError
from jinfinity.core.sizes import GiB, format_size, format_sizes, rounded_up
from jinfinity.memory.budgets import Budgets
from jinfinity.planning.bounds import Bounds
from jinfinity.planning.diagnostics import FitFailure
from jinfinity.planning.placement import ExecutionPlan

_TIERS = ("param_tier", "optimizer_tier", "activation_tier")
# Nobody can raise a budget to suit such a batch, and its sizes might overflow inside XLA.
_LARGEST_COMPILED_BATCH = 64 * GiB
# A stage needs about this many times its weights, for gradients, copies and XLA's temporaries.
_COPIES_OF_WEIGHTS = 6


def check_batch(bounds: Bounds, budgets: Budgets, config: Config, *, trains: bool) -> None:
    """Refuses, with nothing compiled, a batch that is far too large for the device."""
    need = bounds.inputs + bounds.activation
    if need <= max(budgets.device_memory, _LARGEST_COMPILED_BATCH):
        return
    least, budget = format_sizes(need, budgets.device_memory)
    ways = [*_batch_ways(bounds, budgets, config, need, 0, accumulates=trains)]
    raise BudgetError(
        f"The device needs at least {least} for the batch and one activation, but "
        f"device_memory is {budget}. That is only a lower bound, since nothing was compiled. "
        + _sentence(ways or ["use smaller inputs"])
    )


def other_tiers(config: Config, setting: str, *, may_swap: bool) -> Iterator[Config]:
    """Changes to the tiers that may relieve the budget `setting`, the smaller ones first."""
    forced = [x for x in _TIERS if getattr(config, x) == setting.removesuffix("_memory")]
    auto = dataclasses.replace(config, **dict.fromkeys(forced, "auto"))  # type: ignore[arg-type]
    if forced:
        yield auto
    if may_swap and config.nvme_dir is None and (forced or setting == "host_memory"):
        yield dataclasses.replace(auto, nvme_dir="any")


@dataclasses.dataclass(frozen=True)
class Refusal:
    """What is known about budgets that nothing fits.

    Attributes:
        enough: Budgets that have been checked to fit.
        names: The name of each leaf of the weights.
        tiers: One of `other_tiers` that fits `budgets`, with its plan.
    """

    failure: FitFailure
    bounds: Bounds
    budgets: Budgets
    enough: Budgets
    config: Config
    names: Sequence[str]
    tiers: tuple[Config, ExecutionPlan] | None

    def message(self, most: Budgets | None) -> str:
        """The error's text. `most` are the largest budgets that the machine allows, if known."""
        changes = zip(Budgets._fields, self.budgets, self.enough, strict=True)
        raised = {name: format_size(new) for name, old, new in changes if new > old}
        first = "raise " + " and ".join(f"{name} to {size}" for name, size in raised.items())
        if most and any(getattr(self.enough, name) > getattr(most, name) for name in raised):
            sizes = " and ".join(f"{size} of {name}" for name, size in raised.items())
            first = f"use a machine that allows {sizes}"
        ways = [first, *self._model_ways(), *self._batch_ways(), *self._tier_ways()]
        return f"{self._cause()}. {_sentence(ways)}"

    def _cause(self) -> str:
        failure, setting = self.failure, self.failure.shortfall.setting
        budget, enough = getattr(self.budgets, setting), getattr(self.enough, setting)
        # The figure that is suggested, so that the message gives one need for the budget.
        enough = enough if enough > budget else rounded_up(failure.shortfall.need)
        need, given = format_size(enough), format_sizes(enough, budget)[1]
        fixed = format_size(failure.shortfall.fixed)
        if setting == "host_memory":
            cause = (
                f"The host needs {need}, {fixed} for what is stored there and the rest for buffers"
            )
            given += " and nvme_dir is not set" * (
                not self.config.nvme_dir and failure.shortfall.fixed > 0
            )
        else:
            nbytes, op = failure.largest
            where = f", where the largest array is {format_size(nbytes)} from {op}"
            where *= op is not None and not self._untiled_op
            cause = (
                f"The device needs {need} in the smallest plan found, {fixed} for inputs and what "
                f"is stored there and the rest for one stage{where}"
            )
        if self._untiled_op:
            cause = (
                f"{self._untiled_op} uses {format_size(failure.stage.weight_bytes)} of weights "
                f"at once and cannot be streamed. {cause}"
            )
        elif failure.whole_leaf is not None and failure.work.optimizer:
            update = failure.work.optimizer.leaves[failure.whole_leaf]
            part = "whole slices" if update.batch_axes else "all"
            leaf = f"{part} of {self.names[failure.whole_leaf]}"
            cause = f"The optimizer needs {leaf} at once for {update.whole_for}. {cause}"
        return f"{cause}, but {setting} is {given}"

    @property
    def _untiled_op(self) -> Op | None:
        """The operation that could not be tiled, if its weights are much of the need."""
        shortfall, weights = self.failure.shortfall, self.failure.stage.weight_bytes
        is_cause = 2 * _COPIES_OF_WEIGHTS * weights > shortfall.need - shortfall.fixed
        return self.failure.untiled_op if is_cause else None

    def _model_ways(self) -> Iterator[str]:
        """Changes to the model or the optimizer, if the budgets suffice for all else."""
        failure, bounds, op = self.failure, self.bounds, self._untiled_op
        others = bounds.inputs + bounds.untiled + bounds.min_limit
        if not _has_room(bounds, self.budgets, self.config, _COPIES_OF_WEIGHTS * others):
            return
        if op is None:
            if failure.whole_leaf is not None:
                yield "give that leaf an elementwise optimizer with optax.partition"
            return
        windows = failure.work.program.windows
        leaves = {
            windows[x].leaf for each in failure.stage.ops for x in each.inputs if x in windows
        }
        if str(op).startswith("while "):
            yield "run the loop with apply, outside any shard_map"
        elif _layers(op) > 1:
            yield "wrap each layer instead of the whole"
        elif len(leaves) > 1:
            yield "apply it to smaller parts of the weights"
        else:
            yield "split that leaf into smaller ones"

    def _batch_ways(self) -> Iterator[str]:
        failure, optimizer = self.failure, self.failure.work.optimizer
        if failure.shortfall.setting != "device_memory":
            return
        whole = failure.stage.weight_bytes if failure.untiled_op else 0
        if optimizer and failure.whole_leaf is not None:
            whole = max(whole, 2 * optimizer.init.inputs[failure.whole_leaf].nbytes)
        stored = self.bounds.forced("device", self.config) // self.bounds.device_mesh.count
        # Micro-batches keep as many activations between them as the whole batch does.
        accumulates = bool(optimizer) and self.enough.host_memory == self.budgets.host_memory
        accumulates = accumulates and self.config.activation_tier != "device"
        need = self.enough.device_memory - stored
        yield from _batch_ways(
            self.bounds, self.budgets, self.config, need, whole, accumulates=accumulates
        )

    def _tier_ways(self) -> Iterator[str]:
        if self.tiers is None:
            return
        config, plan = self.tiers
        freed = [x for x in _TIERS if getattr(config, x) != getattr(self.config, x)]
        parts = [f"{' and '.join(freed)} to 'auto'"] if freed else []
        if config.nvme_dir != self.config.nvme_dir:
            # The search may settle on another plan, which leaves more or less of it to the host.
            room = plan.stored("nvme") + plan.stored("host")
            parts.append(f"nvme_dir to a disk with {format_size(room)} free")
        yield f"set {' and '.join(parts)}"


def _batch_ways(
    bounds: Bounds, budgets: Budgets, config: Config, need: int, whole: int, *, accumulates: bool
) -> Iterator[str]:
    """The ways to compute on fewer rows at once, if a single row is likely to fit.

    Args:
        need: The device memory that the present rows take, beside stored state.
        whole: The bytes of weights that one stage must hold whatever the rows.
        accumulates: Whether there may be more micro-batches.
    """
    row = 3 * need // (2 * bounds.rows) + _COPIES_OF_WEIGHTS * max(whole, bounds.min_limit)
    if bounds.rows > 1 and _has_room(bounds, budgets, config, row):
        yield "use a smaller batch"
        # The inputs of all micro-batches stay on the device.
        if accumulates and _has_room(bounds, budgets, config, row + bounds.inputs):
            yield "use more micro_batches"


def _has_room(bounds: Bounds, budgets: Budgets, config: Config, working: int) -> bool:
    """Whether the budgets hold the state, beside `working` bytes on each device."""
    spare = budgets.device_memory - working
    host = bounds.least(max(spare, 0), config).host_memory
    # Whatever is offloaded also needs buffers.
    host += working if host else 0
    stored = bounds.forced("device", config) // bounds.device_mesh.count
    return spare >= stored and budgets.host_memory >= host


def _layers(op: Op) -> int:
    """How many matrix products an operation holds in its bodies. A loop counts as several."""
    bodies = () if op.is_kernel else compat.bodies(op.params)
    if not bodies:
        return int(cost([op]).has_products)
    inner = sum(_layers(each) for body in bodies for each in from_jaxpr(body).ops)
    return inner * (2 if op.name in ("scan", "while") else 1)


def _sentence(ways: Sequence[str]) -> str:
    text = ", or ".join(ways)
    return f"{text[0].upper()}{text[1:]}."
