"""Traces the user's loss, function and optimizer into what the planner is asked to fit.

`plan` and `Engine.step` both call `step_request`, so a plan describes the step that would run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax
from jax.sharding import Sharding
from jax.tree_util import PyTreeDef

from jinfinity.compiler.graph import Graph
from jinfinity.compiler.tracing import trace_on, user_errors
from jinfinity.config import Config
from jinfinity.core.errors import Error
from jinfinity.core.sizes import power_of_two
from jinfinity.engine import packing
from jinfinity.engine.arguments import Arguments
from jinfinity.engine.batches import MicroBatches
from jinfinity.engine.params import Weights
from jinfinity.memory.budgets import Budgets
from jinfinity.optim.program import with_norm
from jinfinity.optim.scaling import scale_gradient
from jinfinity.optim.splitting import check_optimizer, split_optimizer
from jinfinity.planning.chunks import TrainingSpec
from jinfinity.planning.search import PlanRequest


@dataclass(frozen=True)
class Loss:
    """The user's loss function, as a function that always returns `(loss, aux)`."""

    fn: Callable[..., Any]
    has_aux: bool

    def __post_init__(self) -> None:
        if not callable(self.fn):
            raise Error(
                f"loss_fn is a {type(self.fn).__name__}. Pass a function of (params, batch)."
            )

    def __call__(self, *args: Any) -> tuple[jax.Array, Any]:
        result = self.fn(*args)
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if self.has_aux and not is_pair:
            raise Error("has_aux=True, but loss_fn did not return a pair. Return (loss, aux).")
        loss, aux = result if self.has_aux else (result, None)
        if not isinstance(loss, jax.Array | np.ndarray | np.generic | float):
            way = "pass has_aux=True" if is_pair and not self.has_aux else "put the rest in aux"
            raise Error(
                f"The loss must be a scalar, but loss_fn returned a {type(loss).__name__}. "
                f"Return the loss alone, or {way}."
            )
        loss = jax.numpy.asarray(loss)
        if loss.shape or not jax.dtypes.issubdtype(loss.dtype, np.floating):
            raise Error(
                f"The loss must be a floating-point scalar, but loss_fn returned {loss.dtype}"
                f"{list(loss.shape)}. Reduce it, for example with .mean()."
            )
        return loss, aux

    def scaled(self, *args: Any) -> tuple[jax.Array, Any]:
        """The same, with a last argument that multiplies the gradient, for float16."""
        loss, aux = self(*args[:-1])
        return scale_gradient(loss, args[-1]), aux


def step_request(
    loss: Loss, weights: Weights, batches: MicroBatches
) -> tuple[PlanRequest, PyTreeDef]:
    """The request for a training step, and the structure of its `(loss, aux)`."""
    fn = loss.scaled if batches.has_loss_scale else loss
    graph, tree = _trace(fn, "loss_fn", weights, batches.first)
    return PlanRequest(graph, weights.names, weights.zero, batches.shardings, batches.shared), tree


def forward_request(
    fn: Callable[..., Any], weights: Weights, args: Arguments, shardings: Sequence[Sharding]
) -> tuple[PlanRequest, PyTreeDef]:
    """The request for `fn(params, *args)`, and the structure of its result."""
    graph, tree = _trace(fn, "The function", weights, args)
    return PlanRequest(graph, weights.names, weights.zero, shardings), tree


def trace_training(
    optimizer: optax.GradientTransformation, weights: Weights, config: Config, budgets: Budgets
) -> TrainingSpec:
    """Splits the optimizer by leaf, and chooses the dtype of each master weight."""
    check_optimizer(optimizer)
    # With its gradient, state and results, and room for the next to arrive, such a leaf still fits.
    whole_bytes = power_of_two(min(budgets) // 32)
    params = weights.tree.unflatten(weights.masters)
    with user_errors("The optimizer"):
        program = packing.checked_frozen(
            lambda: split_optimizer(optimizer, params, whole_bytes), weights.masters, weights.names
        )
    if config.compute_dtype == "float16":
        program = with_norm(program)
    # A frozen leaf never needs more bits than it came with.
    leaves = zip(
        program.leaves, weights.masters, map(packing.stored_type, weights.given), strict=True
    )
    masters = (x.dtype if leaf.reads_weights else y.dtype for leaf, x, y in leaves)
    return TrainingSpec(program, tuple(masters), config.delayed_update)


def _trace(
    fn: Callable[..., Any], name: str, weights: Weights, args: Arguments
) -> tuple[Graph, PyTreeDef]:
    def on_arrays(params: Any, arrays: Sequence[jax.Array]) -> Any:
        params = weights.tree.unflatten(map(packing.unpack, jax.tree.leaves(params), weights.given))
        return fn(params, *args.rebuild(arrays))

    params = weights.tree.unflatten(weights.computed)
    with user_errors(name):
        return trace_on(weights.device_mesh, on_arrays, params, args.types)
