"""Finds stages that fit the budgets, or else budgets that fit.

The first cut is optimistic. Its distinct stages are compiled, XLA says what they really need, and
the limits shrink until the plan fits or nothing more can be gained.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax

from jinfinity.config import Config
from jinfinity.errors import BudgetError
from jinfinity.memory.budgets import Budgets
from jinfinity.planning.chunks import Layout, lay_out
from jinfinity.planning.placement import Placed, ShortfallError, place
from jinfinity.planning.work import Placement, Work
from jinfinity.program import compat, stages
from jinfinity.program.calls import Program
from jinfinity.program.cutting import Stage, cut
from jinfinity.program.graph import Graph, Op, uncollected
from jinfinity.program.microbatches import repeated
from jinfinity.program.optimizer import OptimizerProgram
from jinfinity.program.routines import Routines
from jinfinity.program.windows import Windowed, windowed
from jinfinity.sizes import GiB, MiB, format_size, parse_size

# A visit holds its weights, their gradient and two moments, while the next ones arrive.
_STAGES_PER_BUDGET = 6
# Larger stages would only take longer to compile and more memory to pass through.
_LARGEST_STAGE = 4 * GiB
_CHUNK_BYTES = 16 * MiB


@dataclass(frozen=True)
class Request:
    """What to plan.

    Attributes:
        model: Its first `leaves` inputs are the weights.
        optimizer: None for a forward pass.
        shared: For each other input, whether all micro-batches get the same one.
        layout: The layout of existing state, which the plan must keep.
        placement: Where that state is.
    """

    model: Graph
    leaves: int
    optimizer: OptimizerProgram | None = None
    shared: Sequence[bool] = ()
    layout: Layout | None = None
    placement: Placement | None = None


@uncollected()
def fit(request: Request, budgets: Budgets, config: Config, routines: Routines) -> Placed:
    """Raises a `BudgetError` with budgets that have been checked to fit, if these do not."""
    fitter = _Fitter(request, config, routines)
    outcome = first = fitter.fit(budgets)
    if isinstance(first, Placed):
        return first
    enough = budgets
    while isinstance(outcome, _Miss):
        setting, need = outcome.shortfall.setting, outcome.shortfall.need
        enough = enough._replace(**{setting: parse_size(format_size(need), setting)})
        outcome = fitter.fit(enough)
    raise BudgetError(_explain(first, budgets, enough, config))


@dataclass(frozen=True)
class _Miss:
    shortfall: ShortfallError
    work: Work
    stage: Stage
    obstacle: Op | None
    """An operation on more weights than a stage should hold, which could not be tiled."""


class _Fitter:
    def __init__(self, request: Request, config: Config, routines: Routines) -> None:
        self._request, self._config, self._routines = request, config, routines
        self._models: dict[int, Windowed] = {}
        self._works: dict[object, Work] = {}
        weights = sum(value.nbytes for value in request.model.inputs[: request.leaves])
        self._weight_bytes = weights
        # Finer windows than this would cost far more to plan and run than they could save.
        self._finest = _power_of_two(max(min(weights >> 7, 4 * MiB), weights >> 16, 256))

    def fit(self, budgets: Budgets) -> Placed | _Miss:
        limit = max(_power_of_two(min(budgets) // _STAGES_PER_BUDGET), self._finest)
        if self._weight_bytes > limit:
            limit = min(limit, _LARGEST_STAGE)
        bulk_limit = budgets.device_memory
        closest: dict[str, _Miss] = {}
        while True:
            model = self._model(limit)
            work = self._work(model, limit, cut(model, limit, bulk_limit))
            try:
                return place(work, budgets, self._config, self._request.placement)
            except ShortfallError as shortfall:
                miss = _miss(shortfall, work, limit)
            setting, need, stage = miss.shortfall.setting, miss.shortfall.need, miss.stage
            if setting not in closest or need < closest[setting].shortfall.need:
                closest[setting] = miss
            budget = getattr(budgets, setting)
            if setting == "device_memory" and len(stage.users) > 1 and stage.bulk:
                bulk_limit = min(bulk_limit, int(stage.bulk * min(max(budget / need, 0.5), 0.8)))
            elif limit > self._finest and _finer_tiles_may_help(miss, budget):
                limit //= 2
            else:
                return closest[setting]

    def _model(self, limit: int) -> Windowed:
        request = self._request
        if limit not in self._models:
            grids = request.layout.grids if request.layout else None
            self._models[limit] = windowed(request.model, request.leaves, limit, grids)
        return self._models[limit]

    def _work(self, model: Windowed, limit: int, cuts: Sequence[Stage]) -> Work:
        request, key = self._request, (limit, *(len(stage.ops) for stage in cuts))
        if key not in self._works:
            program, leaves = self._program(model, cuts), request.model.inputs[: request.leaves]
            chunk_bytes = min(limit // 2, _CHUNK_BYTES)
            layout = request.layout or lay_out(program, leaves, request.optimizer, chunk_bytes)
            self._works[key] = Work(program, layout, request.optimizer)
        return self._works[key]

    def _program(self, model: Windowed, cuts: Sequence[Stage]) -> Program:
        request, count = self._request, self._config.micro_batches
        if request.optimizer is None:
            return stages.forward(model, cuts, self._routines)
        trainable = {
            leaf
            for leaf, update in enumerate(request.optimizer.leaves)
            if update.reads_gradient and request.model.inputs[leaf].is_inexact
        }
        program = stages.differentiated(model, cuts, self._routines, trainable)
        return repeated(program, count, request.shared, self._routines) if count > 1 else program


def _power_of_two(count: int) -> int:
    """Rounding keeps the cut, and so every bit of the result, the same under similar budgets."""
    return 1 << max(count.bit_length() - 1, 0)


def _miss(shortfall: ShortfallError, work: Work, limit: int) -> _Miss:
    program = work.program
    indices = [visit.stage for visit in program.visits for _ in visit.calls] or [0]
    stage = program.stages[indices[min(shortfall.position, len(indices) - 1)]]
    if shortfall.setting == "host_memory":
        stage = max(program.stages, key=lambda stage: stage.weight_bytes)
    is_stuck = stage.weight_bytes > limit and len(stage.users) == 1
    return _Miss(shortfall, work, stage, stage.users[0] if is_stuck else None)


def _finer_tiles_may_help(miss: _Miss, budget: int) -> bool:
    """Whether a lower limit could still shrink the buffers, tile the stage or open a loop in it."""
    if miss.obstacle or miss.shortfall.fixed >= budget:
        return False
    if miss.shortfall.setting == "host_memory":
        return True
    is_closed = any(op.name in ("scan", *compat.REMATS) for op in miss.stage.users)
    return is_closed or 32 * miss.stage.weight_bytes > miss.shortfall.need


def _explain(miss: _Miss, budgets: Budgets, enough: Budgets, config: Config) -> str:
    shortfall = miss.shortfall
    need, fixed = format_size(shortfall.need), format_size(shortfall.fixed)
    budget = f"{shortfall.setting} is {format_size(getattr(budgets, shortfall.setting))}"
    changes = zip(Budgets._fields, budgets, enough, strict=True)
    remedy = " and ".join(
        f"{name} to {format_size(new)}" for name, old, new in changes if new > old
    )
    tier = shortfall.setting.removesuffix("_memory")
    settings = ("param_tier", "optimizer_tier", "activation_tier")
    forced = [name for name in settings if getattr(config, name) == tier]

    if tier == "host":
        cause = f"The host needs {need}, {fixed} for what is stored there and the rest for buffers"
    else:
        where = f" with {miss.stage.users[0]}" if miss.stage.users and not miss.obstacle else ""
        cause = (
            f"The device needs at least {need}, {fixed} for inputs and what is stored there "
            f"and the rest for one stage{where}"
        )
    ways = [f"Raise {remedy}"]
    if miss.obstacle:
        cause = (
            f"{miss.obstacle} uses {format_size(miss.stage.weight_bytes)} of weights at once and "
            f"cannot be streamed. {cause}"
        )
        is_wrapper = any(map(compat.is_jaxpr, jax.tree.leaves(dict(miss.obstacle.params))))
        ways.append(
            "wrap each layer instead of the whole"
            if is_wrapper
            else "split that leaf into smaller ones"
        )
    elif tier == "device":
        ways.append("use a smaller batch" + " or more micro_batches" * bool(miss.work.optimizer))
    if forced:
        ways.append(f"set {' and '.join(forced)} to 'auto'")
    if tier == "host" and config.nvme_dir is None and shortfall.fixed:
        budget += " and nvme_dir is not set"
        ways.append(f"set nvme_dir to a disk with {fixed} free")
    return f"{cause}, but {budget}. {', or '.join(ways)}."
