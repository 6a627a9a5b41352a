"""Searches for stages that fit the budgets, or else for budgets that would fit.

Only XLA knows how much memory a stage needs, so the search tries and corrects:

1. Cut the model into stages, optimistically: each gets weights of up to a sixth of the smaller
   budget.
2. Compile the distinct stages, and try to place them (`placement.py`).
3. If the device is short and the stage at fault can be divided, cut shorter stages. Otherwise halve
   the limit on weights, which tiles large operations more finely. Go back to 2.
4. Once they fit, halve the stages whose temporaries are too large a block for an accelerator. Then
   use spare memory to turn off activation checkpointing for the last stages' matrix products.

If that fails, the last resort is the *finest cut*, in which each stage has one use of weights. It
does not depend on the budgets, so compiling it once shows which budgets are certain to fit, and the
error names those. Budgets below the bounds of `bounds.py` go straight there.
"""

import contextlib
import copy
import functools
import itertools
from collections.abc import Mapping, Sequence

from jinfinity.compiler import autodiff
from jinfinity.compiler.executables import ExecutableCache, start_compiling
from jinfinity.compiler.graph import gc_paused
from jinfinity.compiler.microbatches import with_micro_batches
from jinfinity.compiler.partition import Stage, cut, halved
from jinfinity.compiler.program import Program
from jinfinity.compiler.spmd import scattered, sharded
from jinfinity.compiler.windows import Windowed, windowed
from jinfinity.config import Config
from jinfinity.core.errors import BudgetError
from jinfinity.core.sizes import GiB, MiB, power_of_two, rounded_up
from jinfinity.memory.budgets import Budgets
from jinfinity.planning import placement
from jinfinity.planning.bounds import Bounds, lower_bounds
from jinfinity.planning.chunks import TrainingSpec, lay_out, with_arguments
from jinfinity.planning.diagnostics import FitFailure, diagnose, finer_tiles_may_help
from jinfinity.planning.hardware import Hardware
from jinfinity.planning.placement import ExecutionPlan, ShortfallError
from jinfinity.planning.products import NONE_SAVED, Saved, with_saved_products
from jinfinity.planning.refusals import Refusal, check_batch, other_tiers
from jinfinity.planning.request import PlanRequest as PlanRequest
from jinfinity.planning.work import Workload

# A visit holds its weights, their gradient and two moments, while the next ones arrive.
_STAGES_PER_BUDGET = 6
# Larger stages would only take longer to compile and more memory to pass through.
_LARGEST_STAGE = 4 * GiB
# On an accelerator, three stages' weights and gradients are on the device at once.
_LARGEST_LINKED_STAGE = 2 * GiB
# A stage's temporaries are one block, and XLA's allocator moves nothing to make room for it. With
# transfers running ahead, a block of a third of the budget may find no gap.
_TEMPORARIES_PER_BUDGET = 8
_CHUNK_BYTES = 16 * MiB
# The finest cut's tiles are a few times an activation, up to this size, since smaller ones would
# save little. A large model, or a tiny one with few rows, gets larger tiles to be quick to plan.
_FINEST_TILE = 64 * MiB
_FINEST_TILES = 512


class PlanSearch:
    """Searches for a plan for one request, and caches the programs that it has tried."""

    def __init__(
        self, request: PlanRequest, config: Config, executables: ExecutableCache, hardware: Hardware
    ) -> None:
        self._request = request
        self._config = config
        self._executables = executables
        self._hardware = hardware
        self._windowed: dict[int, Windowed] = {}
        self._programs: dict[object, Program] = {}
        self._works: dict[int, Workload] = {}
        self._limits: dict[int, int] = {}
        self._floats = frozenset(i for i, leaf in enumerate(request.own_leaves) if leaf.is_inexact)

    def precompile(self, budgets: Budgets) -> None:
        """Starts compiling the likeliest stages in the background, while the caller goes on."""
        # With a leaf that will turn out to be frozen, the loss may have no derivative.
        with contextlib.suppress(Exception):
            if not self._bounds(None).allow(budgets, self._config):
                return
            limit, bulk_limit = self._first_limits(budgets)
            program = self._program(limit, self._cut(limit, bulk_limit), self._floats, NONE_SAVED)
            start_compiling(call.executable for call in program.calls())

    @gc_paused()
    def fit(
        self, budgets: Budgets, training: TrainingSpec | None, most: Budgets | None = None
    ) -> ExecutionPlan:
        """Plans a training step, or a forward pass if `training` is None.

        Args:
            most: The largest budgets that the machine allows. An error suggests none above them.

        Raises:
            BudgetError: If no plan fits. The settings that it names have been checked to fit.
        """
        bounds = self._bounds(training)
        check_batch(bounds, budgets, self._config, trains=training is not None)
        plan: ExecutionPlan | FitFailure | None = None
        if bounds.allow(budgets, self._config):
            plan = self._attempt(budgets, training)
        if isinstance(plan, FitFailure):
            finest = self._try(self._finest(bounds, training), budgets)
            plan = finest if isinstance(finest, ExecutionPlan) else plan
        if not isinstance(plan, ExecutionPlan):
            plan = self._refuse(plan, bounds, budgets, training, most)
        if self._hardware.has_link:
            plan = self._with_small_temporaries(plan, budgets, training)
        if training is None:
            return plan
        program, current = plan.work.program, self._request.placement
        saving = functools.partial(self._work, self._limits[id(program)], program.stages, training)
        return with_saved_products(plan, saving, budgets, self._config, current, self._hardware)

    def _refuse(
        self,
        failure: FitFailure | None,
        bounds: Bounds,
        budgets: Budgets,
        training: TrainingSpec | None,
        most: Budgets | None,
    ) -> ExecutionPlan:
        """Raises `BudgetError`, unless the plan that is found for larger budgets fits these too.

        Args:
            failure: How the search ended, or None if it was skipped.
        """
        config = self._config
        is_tight = bounds.least(0, config).device_memory > budgets.device_memory
        if failure and failure.shortfall.setting == "device_memory":
            # The finest cut has the most activations, so it is far from the best if they must stay.
            is_tight = config.activation_tier != "device"
        enough, plan = self._enough(bounds, budgets, training, is_tight=is_tight)
        raised = [
            x for x, old, new in zip(Budgets._fields, budgets, enough, strict=True) if new > old
        ]
        if not failure or failure.shortfall.setting not in raised:
            outcome = self._try(plan.work, budgets)
            if isinstance(outcome, ExecutionPlan):
                return outcome
            failure = outcome
        setting = failure.shortfall.setting
        tiers = self._other_tiers(setting, bounds, budgets, training, is_tight=is_tight)
        refusal = Refusal(failure, bounds, budgets, enough, config, self._request.names, tiers)
        raise BudgetError(refusal.message(most))

    def _other_tiers(
        self,
        setting: str,
        bounds: Bounds,
        budgets: Budgets,
        training: TrainingSpec | None,
        *,
        is_tight: bool,
    ) -> tuple[Config, ExecutionPlan] | None:
        """A change to the tiers that relieves the budget `setting`, and the plan that then fits."""
        # A disk is of no use without a buffer for a tile.
        may_swap = budgets.host_memory >= self._finest_limit(bounds)
        for config in other_tiers(self._config, setting, may_swap=may_swap):
            # Programs do not depend on the tiers, so the copy shares those that are compiled.
            search = copy.copy(self)
            search._config = config  # noqa: SLF001
            if bounds.allow(budgets, config):
                found = search._check(bounds, budgets, training, is_tight=is_tight)  # noqa: SLF001
                if isinstance(found, ExecutionPlan):
                    return config, found
        return None

    def _enough(
        self, bounds: Bounds, budgets: Budgets, training: TrainingSpec | None, *, is_tight: bool
    ) -> tuple[Budgets, ExecutionPlan]:
        """Raises the budgets until a plan fits. `is_tight` says that the device is short."""
        least = bounds.least(budgets.device_memory, self._config).host_memory
        if not is_tight and least > budgets.host_memory:
            # Below this, each rise in the host's budget would change the cut, and compile again.
            limit, _ = self._first_limits(budgets._replace(host_memory=budgets.device_memory))
            steady = min(_STAGES_PER_BUDGET * limit, 3 * least)
            budgets = budgets._replace(host_memory=rounded_up(max(least, steady)))
        is_tight = is_tight or self._first_limits(budgets)[0] < self._finest_limit(bounds)
        while True:
            outcome = self._check(bounds, budgets, training, is_tight=is_tight)
            if isinstance(outcome, ExecutionPlan):
                return budgets, outcome
            shortfall = outcome.shortfall
            budgets = budgets._replace(**{shortfall.setting: rounded_up(shortfall.need)})

    def _check(
        self, bounds: Bounds, budgets: Budgets, training: TrainingSpec | None, *, is_tight: bool
    ) -> ExecutionPlan | FitFailure:
        """A quick part of what `fit` tries, so that if this finds a plan then `fit` does too."""
        if is_tight or self._first_limits(budgets)[0] < self._finest_limit(bounds):
            return self._try(self._finest(bounds, training), budgets)
        return self._attempt(budgets, training, spares_host=False)

    def _bounds(self, training: TrainingSpec | None) -> Bounds:
        return lower_bounds(self._request, training, self._config, self._executables.device_mesh)

    def _finest_limit(self, bounds: Bounds) -> int:
        weights = self._request.weight_bytes
        tile = min(4 * (bounds.activation + bounds.inputs), _FINEST_TILE)
        tile = max(tile, min(weights // 16, MiB))
        tile = max(tile, min(weights // _FINEST_TILES, _LARGEST_LINKED_STAGE))
        return max(power_of_two(tile), bounds.min_limit)

    def _finest(self, bounds: Bounds, training: TrainingSpec | None) -> Workload:
        limit = self._finest_limit(bounds)
        return self._work(limit, self._cut(limit, 0), training)

    def _first_limits(self, budgets: Budgets) -> tuple[int, int]:
        """The first limits on a stage's weights and on its bulk, which the devices share."""
        limit = max(power_of_two(min(budgets) // _STAGES_PER_BUDGET), self._request.min_limit)
        if self._request.weight_bytes > limit:
            limit = min(limit, _LARGEST_LINKED_STAGE if self._hardware.has_link else _LARGEST_STAGE)
        return limit, budgets.device_memory * self._executables.device_mesh.count

    def _attempt(
        self, budgets: Budgets, training: TrainingSpec | None, *, spares_host: bool = True
    ) -> ExecutionPlan | FitFailure:
        """Shrinks the stages until they fit, or else returns the failure that came closest.

        Args:
            spares_host: Whether to shrink them for the host's sake too.
        """
        limit, bulk_limit = self._first_limits(budgets)
        closest: dict[str, FitFailure] = {}
        while True:
            failure = self._try(self._work(limit, self._cut(limit, bulk_limit), training), budgets)
            if isinstance(failure, ExecutionPlan):
                return failure
            setting, need = failure.shortfall.setting, failure.shortfall.need
            if setting == "host_memory" and not spares_host:
                return failure
            stage = failure.stage
            if setting not in closest or need < closest[setting].shortfall.need:
                closest[setting] = failure
            budget = getattr(budgets, setting)
            if setting == "device_memory" and len(stage.users) > 1 and stage.bulk:
                bulk_limit = min(bulk_limit, int(stage.bulk * min(max(budget / need, 0.5), 0.8)))
            elif limit > self._request.min_limit and finer_tiles_may_help(failure, budget):
                limit //= 2
            else:
                return closest[setting]

    def _try(self, work: Workload, budgets: Budgets) -> ExecutionPlan | FitFailure:
        try:
            return self._place(work, budgets)
        except ShortfallError as shortfall:
            return diagnose(shortfall, work, self._limits[id(work.program)])

    def _place(self, work: Workload, budgets: Budgets) -> ExecutionPlan:
        return placement.place(work, budgets, self._config, self._request.placement, self._hardware)

    def _with_small_temporaries(
        self, plan: ExecutionPlan, budgets: Budgets, training: TrainingSpec | None
    ) -> ExecutionPlan:
        """Halves each stage whose temporaries are too large, for as long as that shrinks them."""
        program = plan.work.program
        most = budgets.device_memory // _TEMPORARIES_PER_BUDGET
        limit = self._limits[id(program)]
        sizes = _temporaries(program)
        cuts = large = program.stages
        while large := tuple(x for x in large if sizes[x] > most and len(x.users) > 1):
            halves = dict(zip(large, halved(self._windowed[limit], large), strict=True))
            sizes |= _temporaries(self._work(limit, _replaced(cuts, halves), training).program)
            # One operation, such as attention, may need most of it however the stage is cut.
            shrunk = (x for x in large if max(sizes[half] for half in halves[x]) <= 0.8 * sizes[x])
            halves = {stage: halves[stage] for stage in shrunk}
            cuts, large = _replaced(cuts, halves), tuple(itertools.chain(*halves.values()))
        if cuts != program.stages:
            with contextlib.suppress(ShortfallError):
                return self._place(self._work(limit, cuts, training), budgets)
        return plan

    def _cut(self, limit: int, bulk_limit: int) -> Sequence[Stage]:
        request = self._request
        if limit not in self._windowed:
            grids = request.layout.grids if request.layout else None
            cut_by = functools.partial(windowed, request.model, len(request.names), limit)
            if grids is not None and request.streamed:
                grids += cut_by(None).grids[len(grids) :]
            self._windowed[limit] = cut_by(grids)
        return cut(self._windowed[limit], limit, bulk_limit)

    def _work(
        self,
        limit: int,
        cuts: Sequence[Stage],
        training: TrainingSpec | None,
        saved: Saved = NONE_SAVED,
    ) -> Workload:
        request = self._request
        trainable = None
        if training:
            updates = training.optimizer.leaves
            trainable = frozenset(leaf for leaf in self._floats if updates[leaf].reads_gradient)
        program = self._program(limit, cuts, trainable, saved)
        self._limits[id(program)] = limit
        if id(program) not in self._works:
            # Each process stores only its share of a chunk.
            size = min(limit // 2, _CHUNK_BYTES * len(self._executables.device_mesh.processes))
            layout = request.layout or lay_out(
                program, request.own_leaves, training, request.zero, size, request.storage
            )
            if request.streamed:
                layout = with_arguments(layout, program, request.leaves, request.zero, size)
            self._works[id(program)] = Workload(program, layout, training, self._executables)
        return self._works[id(program)]

    def _program(
        self, limit: int, cuts: Sequence[Stage], trainable: frozenset[int] | None, saved: Saved
    ) -> Program:
        """The program for a cut. It is a forward pass if `trainable` is None."""
        request, executables = self._request, self._executables
        model = self._windowed[limit]
        key = (limit, trainable, saved, *(len(stage.ops) for stage in cuts))
        if key not in self._programs:
            sharded_shapes = request.zero.sharded_shapes
            is_distributed = executables.device_mesh.count > 1
            if trainable is None:
                program = autodiff.forward(model, cuts, executables)
            else:
                program = autodiff.differentiated(model, cuts, executables, trainable, saved)
                if is_distributed:
                    program = scattered(program, sharded_shapes, executables)
                if (count := self._config.micro_batches) > 1:
                    program = with_micro_batches(program, count, request.shared, executables)
            if is_distributed:
                program = sharded(program, request.shardings, sharded_shapes, executables)
            self._programs[key] = program
        return self._programs[key]


def _temporaries(program: Program) -> dict[Stage, int]:
    """For each stage, the most temporary memory that XLA needs in any of its calls."""
    start_compiling(call.executable for call in program.calls())
    sizes = [0] * len(program.stages)
    for visit in program.visits:
        for call in visit.calls:
            sizes[visit.stage] = max(sizes[visit.stage], call.executable.scratch_bytes)
    return dict(zip(program.stages, sizes, strict=True))


def _replaced(cuts: Sequence[Stage], halves: Mapping[Stage, Sequence[Stage]]) -> tuple[Stage, ...]:
    return tuple(part for stage in cuts for part in halves.get(stage, (stage,)))
