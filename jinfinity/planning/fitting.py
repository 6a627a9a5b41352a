"""Finds stages that fit the budgets, or else budgets that fit.

The first cut is optimistic. Its distinct stages are compiled, XLA says what they really need, and
the limits shrink until the plan fits or nothing more can be gained.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from jinfinity.config import Config
from jinfinity.errors import BudgetError
from jinfinity.memory.budgets import Budgets
from jinfinity.planning.chunks import Layout, Training, lay_out
from jinfinity.planning.misses import Miss, diagnose, explain, finer_tiles_may_help
from jinfinity.planning.placement import Placed, ShortfallError, place
from jinfinity.planning.work import Placement, Work
from jinfinity.program import stages
from jinfinity.program.calls import Program
from jinfinity.program.cutting import Stage, cut
from jinfinity.program.graph import Graph, Value, uncollected
from jinfinity.program.microbatches import repeated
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
        model: Its first inputs are the weights.
        names: Of the weights' leaves.
        training: None for a forward pass.
        shared: For each other input, whether all micro-batches get the same one.
        layout: The layout of existing state, which the plan must keep.
        placement: Where that state is.
    """

    model: Graph
    names: Sequence[str]
    training: Training | None = None
    shared: Sequence[bool] = ()
    layout: Layout | None = None
    placement: Placement | None = None

    @property
    def leaves(self) -> Sequence[Value]:
        return self.model.inputs[: len(self.names)]


@uncollected()
def fit(request: Request, budgets: Budgets, config: Config, routines: Routines) -> Placed:
    """Raises a `BudgetError` with budgets that have been checked to fit, if these do not."""
    fitter = _Fitter(request, config, routines)
    outcome = first = fitter.fit(budgets)
    if isinstance(first, Placed):
        return first
    enough = budgets
    while isinstance(outcome, Miss):
        setting, need = outcome.shortfall.setting, outcome.shortfall.need
        enough = enough._replace(**{setting: parse_size(format_size(need), setting)})
        outcome = fitter.fit(enough)
    raise BudgetError(explain(first, budgets, enough, config, request.names))


class _Fitter:
    def __init__(self, request: Request, config: Config, routines: Routines) -> None:
        self._request, self._config, self._routines = request, config, routines
        self._models: dict[int, Windowed] = {}
        self._works: dict[object, Work] = {}
        weights = sum(value.nbytes for value in request.leaves)
        self._weight_bytes = weights
        # Finer windows than this would cost far more to plan and run than they could save.
        self._finest = _power_of_two(max(min(weights >> 7, 4 * MiB), weights >> 16, 256))

    def fit(self, budgets: Budgets) -> Placed | Miss:
        limit = max(_power_of_two(min(budgets) // _STAGES_PER_BUDGET), self._finest)
        if self._weight_bytes > limit:
            limit = min(limit, _LARGEST_STAGE)
        bulk_limit = budgets.device_memory
        closest: dict[str, Miss] = {}
        while True:
            model = self._model(limit)
            work = self._work(model, limit, cut(model, limit, bulk_limit))
            try:
                return place(work, budgets, self._config, self._request.placement)
            except ShortfallError as shortfall:
                miss = diagnose(shortfall, work, limit)
            setting, need, stage = miss.shortfall.setting, miss.shortfall.need, miss.stage
            if setting not in closest or need < closest[setting].shortfall.need:
                closest[setting] = miss
            budget = getattr(budgets, setting)
            if setting == "device_memory" and len(stage.users) > 1 and stage.bulk:
                bulk_limit = min(bulk_limit, int(stage.bulk * min(max(budget / need, 0.5), 0.8)))
            elif limit > self._finest and finer_tiles_may_help(miss, budget):
                limit //= 2
            else:
                return closest[setting]

    def _model(self, limit: int) -> Windowed:
        request = self._request
        if limit not in self._models:
            grids = request.layout.grids if request.layout else None
            self._models[limit] = windowed(request.model, len(request.names), limit, grids)
        return self._models[limit]

    def _work(self, model: Windowed, limit: int, cuts: Sequence[Stage]) -> Work:
        request, key = self._request, (limit, *(len(stage.ops) for stage in cuts))
        if key not in self._works:
            program = self._program(model, cuts)
            chunk_bytes = min(limit // 2, _CHUNK_BYTES)
            layout = request.layout or lay_out(
                program, request.leaves, request.training, chunk_bytes
            )
            self._works[key] = Work(program, layout, request.training, self._routines.device)
        return self._works[key]

    def _program(self, model: Windowed, cuts: Sequence[Stage]) -> Program:
        request, count = self._request, self._config.micro_batches
        if request.training is None:
            return stages.forward(model, cuts, self._routines)
        trainable = {
            leaf
            for leaf, update in enumerate(request.training.optimizer.leaves)
            if update.reads_gradient and request.leaves[leaf].is_inexact
        }
        program = stages.differentiated(model, cuts, self._routines, trainable)
        return repeated(program, count, request.shared, self._routines) if count > 1 else program


def _power_of_two(count: int) -> int:
    """Rounding keeps the cut, and so every bit of the result, the same under similar budgets."""
    return 1 << max(count.bit_length() - 1, 0)
