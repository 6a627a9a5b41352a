"""What an engine would do, without doing it."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax

from jinfinity.batches import MicroBatches
from jinfinity.config import Config
from jinfinity.memory.budgets import budgets
from jinfinity.planning.chunks import Division
from jinfinity.planning.fitting import Fitter, Request
from jinfinity.planning.report import Plan, report
from jinfinity.program.graph import uncollected
from jinfinity.program.routines import Routines
from jinfinity.sharding import Spread, on_mesh
from jinfinity.tracing import (
    blaming,
    check_config,
    check_loss,
    trace_loss,
    trace_training,
)
from jinfinity.weights import Weights


@uncollected()
def plan(
    loss_fn: Callable[..., Any],
    params: Any,
    optimizer: optax.GradientTransformation,
    config: Config,
    batch: Any,
    *rest: Any,
    has_aux: bool = False,
    mesh: jax.sharding.Mesh | None = None,
) -> Plan:
    """What an `Engine` would do for steps like this one. It allocates nothing.

    `params` and the batch may be `jax.ShapeDtypeStruct`s, and this machine need not have the room.
    Raises `BudgetError` if the step does not fit `config`.
    """
    check_loss(loss_fn)
    check_config(config)
    spread = Spread(mesh)
    with on_mesh(None):
        weights, limits = (
            Weights(params, config.compute_dtype, spread),
            budgets(config, spread.local),
        )
        is_scaled = config.compute_dtype == "float16"
        rest = (*rest, np.float32(1)) if is_scaled else rest
        batches = MicroBatches(batch, rest, config.micro_batches, None, spread)
        graph, _ = trace_loss(loss_fn, weights, batches.first, has_aux, is_scaled)
        division = Division(spread, weights.specs, config.zero_stage)
        request = Request(graph, weights.names, division, batches.shardings, batches.shared)
        fitter = Fitter(request, config, Routines(spread, will_run=False))
        fitter.anticipate(limits)
        training = trace_training(optimizer, weights, config, limits)
        with blaming("Differentiating or compiling the function"):
            placed = fitter.fit(limits, training)
    return report(placed, limits, weights.names)
