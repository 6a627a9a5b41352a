"""The user's pytrees and functions as graphs, with errors for what cannot be one."""

import contextlib
import enum
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
import optax

from jinfinity.config import Config
from jinfinity.errors import Error
from jinfinity.memory.budgets import Budgets
from jinfinity.optim.scaling import scale_gradient
from jinfinity.planning.chunks import Training
from jinfinity.program.graph import Graph, trace
from jinfinity.program.optimizer import with_norm
from jinfinity.program.splitting import split_optimizer
from jinfinity.sharding import Spread, on_mesh
from jinfinity.sizes import power_of_two

if TYPE_CHECKING:
    from jinfinity.weights import Weights

_Abstract = jax.ShapeDtypeStruct
# These become part of a plan, so they must not be able to change behind its back.
_FIXED = (bool, str, bytes, enum.Enum, np.dtype, type, FunctionType)


@contextlib.contextmanager
def blaming(culprit: str) -> Iterator[None]:
    """Turns what JAX raises about the user's code into an `Error`."""
    try:
        yield
    except Error:
        raise
    except Exception as error:
        raise Error(
            f"{culprit} failed: {type(error).__name__}: {error}\n"
            "It must work under jax.jit, and a loss under jax.grad; the traceback shows where not."
        ) from error


def trace_on(spread: Spread, fn: Callable[..., Any], *args: Any) -> tuple[Graph, Any]:
    """With the mesh in force, so that `fn` can name its axes."""
    try:
        with on_mesh(spread.mesh):
            return trace(fn, *args)
    except ValueError as error:
        if spread.mesh is None:
            raise
        if spread.given != spread.mesh and re.search(r"\b(Auto|Explicit)\b", str(error)):
            raise Error(
                f"The model needs the mesh's Explicit axes, but is traced with Auto ones: {error}\n"
                "Make the mesh with axis_types of AxisType.Auto, or leave it out of shard_map and "
                "constraints. Use with_sharding_constraint in place of reshard."
            ) from error
        # Under a mesh Flax applies each `nn.Partitioned`, though it may name axes of another.
        with contextlib.suppress(Exception):
            return trace(fn, *args)
        raise error


def as_array(leaf: Any, where: str) -> Any:
    """A leaf with a shape and a dtype."""
    if isinstance(leaf, bool | int | float | complex):
        leaf = np.asarray(leaf)
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        raise Error(
            f"{where} is a {type(leaf).__name__}. Every leaf must be an array or a lazy one."
        )
    return leaf


def abstract(leaf: Any) -> _Abstract:
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return _Abstract(tuple(leaf.shape), dtype)


@dataclass(frozen=True)
class Arguments:
    """A call's arguments. Arrays and numbers are traced; flags, strings and the like are fixed.

    Attributes:
        signature: Equal for calls that can share a plan.
    """

    arrays: list[Any]
    types: list[_Abstract]
    signature: Hashable
    rebuild: Callable[[Sequence[Any]], Any]


def arguments(args: tuple[Any, ...]) -> Arguments:
    leaves, tree = jax.tree.flatten(args)
    fixed, arrays, types = {}, [], []
    for index, leaf in enumerate(leaves):
        if hasattr(leaf, "dtype") and hasattr(leaf, "shape"):
            type_ = abstract(leaf)
            types.append(
                _Abstract(type_.shape, type_.dtype, weak_type=getattr(leaf, "weak_type", False))
            )
        elif isinstance(leaf, int | float | complex) and not isinstance(leaf, bool):
            types.append(_Abstract((), jax.numpy.result_type(leaf), weak_type=True))
        elif isinstance(leaf, _FIXED):
            fixed[index] = leaf
            continue
        else:
            raise Error(
                f"An argument holds a {type(leaf).__name__}, which is neither an array nor a "
                "pytree. Pass its arrays in a dict or a tuple, or register it as a pytree."
            )
        arrays.append(
            leaf if isinstance(leaf, jax.Array | _Abstract) else np.asarray(leaf, types[-1].dtype)
        )
    count = len(leaves)

    def rebuild(values: Sequence[Any]) -> Any:
        traced = iter(values)
        return jax.tree.unflatten(
            tree, [fixed[i] if i in fixed else next(traced) for i in range(count)]
        )

    return Arguments(arrays, types, (tree, tuple(types), tuple(fixed.items())), rebuild)


def trace_function(
    fn: Callable[..., Any], weights: "Weights", args: Arguments
) -> tuple[Graph, Any]:
    """The graph of `fn(params, *args)`, and the structure of its result."""
    with blaming("The function"):
        return trace_on(
            weights.spread,
            lambda params, xs: fn(params, *args.rebuild(xs)),
            weights.tree.unflatten(weights.computed),
            args.types,
        )


def trace_loss(
    loss_fn: Callable[..., Any], weights: "Weights", args: Arguments, has_aux: bool, is_scaled: bool
) -> tuple[Graph, Any]:
    """The graph from weights and arguments to loss and aux, and the structure of that pair.

    If it `is_scaled`, the last argument is not `loss_fn`'s. It multiplies the gradient.
    """

    def checked(params: Any, xs: Sequence[Any]) -> tuple[Any, Any]:
        given = args.rebuild(xs)
        result = loss_fn(params, *given[: len(given) - is_scaled])
        is_pair = isinstance(result, tuple | list) and len(result) == 2
        if has_aux and not is_pair:
            raise Error("has_aux=True, but loss_fn did not return a pair. Return (loss, aux).")
        loss, aux = result if has_aux else (result, None)
        if not isinstance(loss, jax.Array | np.ndarray | np.generic | float):
            way = "pass has_aux=True" if is_pair and not has_aux else "put the rest in aux"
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
        if is_scaled:
            loss = scale_gradient(loss, given[-1])
        return loss, aux

    with blaming("loss_fn"):
        return trace_on(
            weights.spread, checked, weights.tree.unflatten(weights.computed), args.types
        )


def check_loss(loss_fn: object) -> None:
    if not callable(loss_fn):
        raise Error(f"loss_fn is a {type(loss_fn).__name__}. Pass a function of (params, batch).")


def check_config(config: object) -> None:
    if not isinstance(config, Config):
        raise Error(f"config is a {type(config).__name__}. Pass a jinfinity.Config.")


def check_optimizer(optimizer: object) -> None:
    if not (callable(getattr(optimizer, "init", None)) and hasattr(optimizer, "update")):
        raise Error(
            f"optimizer is a {type(optimizer).__name__}. Pass an optax transformation, such as "
            "optax.adamw(3e-4)."
        )


def trace_training(
    optimizer: optax.GradientTransformation, weights: "Weights", config: Config, budgets: Budgets
) -> Training:
    check_optimizer(optimizer)
    # With its gradient, state and results, and room for the next to arrive, such a leaf still fits.
    whole_bytes = power_of_two(min(budgets) // 32)
    with blaming("The optimizer"):
        program = split_optimizer(optimizer, weights.tree.unflatten(weights.masters), whole_bytes)
    if config.compute_dtype == "float16":
        program = with_norm(program)
    # A frozen leaf never needs more bits than it came with.
    leaves = zip(program.leaves, weights.masters, weights.given, strict=True)
    masters = (x.dtype if leaf.reads_weights else y.dtype for leaf, x, y in leaves)
    return Training(program, tuple(masters), config.delayed_update)
