"""Traces the user's functions, and turns what JAX raises about them into clear errors."""

import contextlib
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jinfinity.compiler.graph import Graph, trace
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


def trace_on(device_mesh: DeviceMesh, fn: Callable[..., Any], *args: Any) -> tuple[Graph, Any]:
    """Traces `fn` with the mesh in force, so that it can name the mesh's axes."""
    graph, tree = _trace_on(device_mesh, fn, *args)
    for op in graph.ops:
        if op.name == "shard_map" and (count := op.params["mesh"].size) != device_mesh.count:
            raise Error(
                f"{op} runs on {count} devices, but the weights are streamed to "
                f"{device_mesh.count}. Pass its mesh as mesh=, with axis_types of AxisType.Auto."
            )
    return graph, tree


def _trace_on(device_mesh: DeviceMesh, fn: Callable[..., Any], *args: Any) -> tuple[Graph, Any]:
    try:
        with on_mesh(device_mesh.mesh):
            return trace(fn, *args)
    except ValueError as error:
        if device_mesh.mesh is None:
            raise
        if device_mesh.given != device_mesh.mesh and re.search(r"\b(Auto|Explicit)\b", str(error)):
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
