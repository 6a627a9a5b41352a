"""Traces the user's loss, function and optimizer into what the planner is asked to fit.

`plan` and `Engine.step` both call `step_request`, so a plan describes the step that would run.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.tree_util import PyTreeDef

from jinfinity.compiler.graph import Graph
from jinfinity.compiler.tracing import trace_on, user_errors
from jinfinity.core.errors import Error
from jinfinity.engine import modules, packing
from jinfinity.engine.arguments import Arguments
from jinfinity.engine.batches import MicroBatches, input_shardings
from jinfinity.engine.params import Weights, leaves_by_name
from jinfinity.engine.random_keys import key_types, warn_of_shared_keys
from jinfinity.optim.scaling import scale_gradient
from jinfinity.planning.request import PlanRequest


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
        loss = jnp.asarray(loss)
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


@dataclass(frozen=True)
class TracedCall:
    """A traced function: what the planner must fit, and how to feed it and read its results.

    Attributes:
        tree: The structure of its results.
        variables: The leaves that it takes after its arguments, and does not read from the tiers.
        changed: Those whose new values follow its results, each with whether it is a counter.
        keys: For each input that every micro-batch gets its own of, the dtype of its random keys.
    """

    request: PlanRequest
    tree: PyTreeDef
    variables: tuple[int, ...]
    changed: Mapping[int, bool] = field(default_factory=dict)
    keys: Mapping[int, Any] = field(default_factory=dict)


def step_request(
    loss: Loss, weights: Weights, batches: MicroBatches, held: Collection[int] = ()
) -> TracedCall:
    """Traces a training step, which gives `(loss, aux)`. `held` are variables outside the tiers."""
    fn, args = loss.scaled if batches.has_loss_scale else loss, batches.first
    changed = _changed_by(fn, weights, args) if weights.has_modules else []
    variables = tuple(sorted({*held, *changed, *weights.codec.keys.dtypes}))

    def step(params: Any, *args: Any) -> tuple[Any, list[jax.Array]]:
        results = fn(params, *args)
        return results, _new_variables(weights, params, changed)

    graph, tree = _trace(step, "loss_fn", weights, args, variables)
    request = _request(graph, weights, args, batches.in_batch, variables)
    inputs = graph.inputs[len(request.names) :]
    old = dict(zip(variables, inputs[len(args.arrays) :], strict=True))
    new = zip(changed, graph.outputs[len(graph.outputs) - len(changed) :], strict=True)
    counters = {leaf: modules.is_counter(old[leaf], value) for leaf, value in new}
    if batches.count == 1:
        return TracedCall(request, tree.children()[0], variables, counters)

    keys = key_types(graph, inputs[batches.in_batch :])
    shared = [i >= batches.in_batch and x not in keys for i, x in enumerate(inputs)]
    warn_of_shared_keys(graph, set(compress(inputs, shared)), [*inputs[: batches.in_batch], *keys])
    shardings = [*request.shardings, weights.device_mesh.sharding()] * batches.count
    request = replace(request, shardings=shardings, shared=shared)
    positions = {i: keys[x] for i, x in enumerate(inputs) if x in keys}
    return TracedCall(request, tree.children()[0], variables, counters, positions)


def forward_request(
    fn: Callable[..., Any], weights: Weights, args: Arguments, in_batch: int, held: Collection[int]
) -> TracedCall:
    """Traces `fn` on the weights and `args`, the last of which is a dict of keyword arguments.

    Args:
        in_batch: How many of the arguments' arrays are rows of a batch.
        held: The variables that are outside the tiers.
    """

    def forward(params: Any, *args: Any) -> Any:
        return fn(params, *args[:-1], **args[-1])

    variables = tuple(sorted(held))
    graph, tree = _trace(forward, "The function", weights, args, variables)
    return TracedCall(_request(graph, weights, args, in_batch, variables), tree, variables)


def _trace(
    fn: Callable[..., Any], name: str, weights: Weights, args: Arguments, variables: Sequence[int]
) -> tuple[Graph, PyTreeDef]:
    """The graph's inputs are the weights, the streamed arguments, the others, and `variables`."""

    def on_arrays(
        leaves: list[Any], streamed: list[Any], arrays: list[Any], held: list[Any]
    ) -> Any:
        current = dict(enumerate(leaves)) | dict(zip(variables, held, strict=True))
        return fn(weights.presented(current.values()), *args.rebuild(streamed, arrays))

    streamed, held = [x.sent for x in args.streamed], [weights.computed[x] for x in variables]
    with user_errors(name):
        return trace_on(
            weights.device_mesh, on_arrays, weights.computed, streamed, args.types, held
        )


def _request(
    graph: Graph, weights: Weights, args: Arguments, in_batch: int, variables: Sequence[int]
) -> PlanRequest:
    shardings = input_shardings(args, in_batch, weights.device_mesh)
    replicated = [weights.device_mesh.sharding()] * len(variables)
    count = len(args.streamed)
    names = [*weights.names, *["a streamed argument"] * count]
    zero = replace(weights.zero, specs=[*weights.specs, *[PartitionSpec()] * count])
    return PlanRequest(graph, names, zero, [*shardings, *replicated], streamed=count)


def _changed_by(fn: Callable[..., Any], weights: Weights, args: Arguments) -> list[int]:
    """The variables of the modules in `params` that `fn` changes."""
    added: list[str] = []

    def leaves_after(params: Any, *args: Any) -> list[Any]:
        before = leaves_by_name(modules.split(params))
        fn(params, *args)
        after = leaves_by_name(modules.split(params))
        added.extend(name for name in after if name not in before)
        new = (after.get(name, leaf) for name, leaf in before.items())
        return list(map(weights.codec.encode, [*before.values(), *new]))

    graph, _ = _trace(leaves_after, "loss_fn", weights, args, ())
    pairs = zip(weights.trained, weights.given, strict=True)
    is_fixed = [is_trained or packing.is_packed(like.dtype) for is_trained, like in pairs]
    return modules.changed_variables(graph, weights.names, is_fixed, added)


def _new_variables(weights: Weights, params: Any, changed: Sequence[int]) -> list[jax.Array]:
    """The `changed` leaves of `params`, replicated and with the types that they are stored in."""
    if not changed:
        return []
    names = list(leaves_by_name(jax.tree.unflatten(weights.tree, weights.masters)))
    after, values = leaves_by_name(modules.split(params)), []
    for leaf in changed:
        like, value = weights.masters[leaf], weights.codec.encode(jnp.asarray(after[names[leaf]]))
        if value.shape != like.shape or (_is_inexact(value) and not _is_inexact(like)):
            raise Error(
                f"loss_fn turns {names[leaf]} from {like.dtype}{list(like.shape)} into "
                f"{value.dtype}{list(value.shape)}. Create that variable with the shape and type "
                "that it is going to have."
            )
        values.append(value.astype(like.dtype))
    if weights.device_mesh.count == 1:
        return values
    return list(jax.lax.with_sharding_constraint(values, weights.device_mesh.sharding()))


def _is_inexact(array: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)
