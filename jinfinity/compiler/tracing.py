"""Traces the user's functions, and turns what JAX raises about them into clear errors."""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from jinfinity.compiler.graph import Builder, Graph, Op, Value, trace
from jinfinity.core import compat
from jinfinity.core.errors import Error
from jinfinity.distributed.sharding import DeviceMesh, on_mesh


@contextlib.contextmanager
def user_errors(culprit: str) -> Iterator[None]:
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


def trace_on(
    device_mesh: DeviceMesh, fn: Callable[..., Any], *args: Any, specs: Sequence[PartitionSpec] = ()
) -> tuple[Graph, Any]:
    """Traces `fn` with the mesh in force, so that it can name the mesh's axes.

    Args:
        specs: How the first leaves of `args` are sharded, for a function that needs Explicit axes.
    """
    graph, tree = _trace_on(device_mesh, fn, args, specs)
    for op in graph.ops:
        if op.name == "shard_map" and (count := op.params["mesh"].size) != device_mesh.count:
            raise Error(
                f"{op} runs on {count} devices, but the weights are streamed to "
                f"{device_mesh.count}. Pass its mesh as mesh=."
            )
    return graph, tree


def _trace_on(
    device_mesh: DeviceMesh, fn: Callable[..., Any], args: Any, specs: Sequence[PartitionSpec]
) -> tuple[Graph, Any]:
    try:
        with on_mesh(device_mesh.mesh):
            return trace(fn, *args)
    except ValueError as error:
        if device_mesh.given is device_mesh.mesh and "in_specs passed to shard_map" in str(error):
            raise Error(
                f"The function calls a shard_map on Explicit axes. Pass its mesh as mesh=. {error}"
            ) from error
        if device_mesh.mesh is None:
            raise
        if device_mesh.given != device_mesh.mesh and re.search(r"\b(Auto|Explicit)\b", str(error)):
            try:
                return _trace_explicitly(device_mesh, fn, args, specs)
            except Exception as second:
                raise Error(
                    "The model needs the mesh's Explicit axes in a way that cannot be streamed: "
                    f"{second}\nMake the mesh with axis_types of AxisType.Auto, or leave it out of "
                    "shard_map and constraints. Use with_sharding_constraint in place of reshard."
                ) from second
        # Under a mesh Flax applies each `nn.Partitioned`, though it may name axes of another.
        with contextlib.suppress(Exception):
            return trace(fn, *args)
        raise error


def _trace_explicitly(
    device_mesh: DeviceMesh, fn: Callable[..., Any], args: Any, specs: Sequence[PartitionSpec]
) -> tuple[Graph, Any]:
    """Traces on the caller's mesh, with shardings in the types, and then takes those out again.

    They cannot be taken out of a body. That of a `shard_map` over all axes has none.
    """
    given, (leaves, structure) = device_mesh.given, jax.tree.flatten(args)
    assert given is not None
    for index, spec in enumerate(specs):
        leaves[index] = leaves[index].update(sharding=NamedSharding(given, spec))
    with on_mesh(given):
        graph, tree = trace(fn, *jax.tree.unflatten(structure, leaves))
    return _AutoAxes(device_mesh).rewrite(graph), tree


class _AutoAxes(Builder):
    """The pass that moves a graph from the caller's mesh to the engine's, whose axes are Auto."""

    def __init__(self, device_mesh: DeviceMesh) -> None:
        super().__init__()
        self._mesh = device_mesh.mesh

    def add(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        if op.name in ("reshard", "sharding_constraint"):
            return inputs
        params = without_shardings(op.params)
        if op.name == "shard_map" and compat.manual_axes(params) == params["mesh"].axis_names:
            params["mesh"] = self._mesh
        elif compat.bodies(params):
            raise Error(f"{op} lies outside any shard_map over all of them.")
        return super().add(replace(op, params=params), inputs)


def without_shardings(params: Mapping[str, Any]) -> dict[str, Any]:
    """An operation's parameters, without those that tie it to the mesh it was traced on."""
    return {name: None if isinstance(x, NamedSharding) else x for name, x in params.items()}


def is_key(leaf: Any) -> bool:
    """Whether it is an array of typed random keys, or an abstract one."""
    return hasattr(leaf, "dtype") and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def as_array(leaf: Any, where: str) -> Any:
    """Checks that `leaf` has a shape and a dtype. A Python scalar becomes an array."""
    if isinstance(leaf, bool | int | float | complex):
        leaf = np.asarray(leaf)
    if not (hasattr(leaf, "shape") and hasattr(leaf, "dtype")):
        raise Error(
            f"{where} is a {type(leaf).__name__}. Every leaf must be an array or a lazy one."
        )
    return leaf


def abstract(leaf: Any) -> jax.ShapeDtypeStruct:
    dtype = jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    return jax.ShapeDtypeStruct(tuple(leaf.shape), dtype)
