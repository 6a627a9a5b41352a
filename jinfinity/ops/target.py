"""The kind of device that a function is being traced for, which decides how operations run."""

import contextlib
from typing import NamedTuple

import jax
from jax.sharding import AbstractMesh


class Target(NamedTuple):
    """A kind of device.

    Attributes:
        platform: "cpu", "gpu" or "tpu".
        capability: An NVIDIA GPU's compute capability.
        is_here: Whether this process has one, as opposed to planning for another machine.
    """

    platform: str
    capability: tuple[int, ...] = ()
    is_here: bool = False


# This is part of the key of JAX's caches, so a trace for another machine is never run on this one.
_ASSUMED = jax.make_user_context(None)


def assuming(target: Target) -> contextlib.AbstractContextManager[None]:
    """Makes this thread trace for `target`."""
    return _ASSUMED(target)


def mesh_of(array: jax.Array | None) -> AbstractMesh:
    """The mesh that is set, or else the one that `array` lies on. It may be empty."""
    mesh = jax.sharding.get_abstract_mesh()
    return jax.typeof(array).sharding.mesh if mesh.empty and array is not None else mesh


def current(array: jax.Array | None = None) -> Target:
    """Where an operation on `array` will run, as far as a trace can tell."""
    if _ASSUMED.value is not None:
        return _ASSUMED.value
    device = jax.config.jax_default_device or jax.local_devices()[0]  # type: ignore[attr-defined]
    if isinstance(device, str):
        device = jax.local_devices(backend=device)[0]
    if (kind := mesh_of(array).abstract_device) and kind.device_kind == "cpu":
        return Target("cpu", is_here=True)
    # AMD's GPUs give the name of their architecture.
    parts = str(getattr(device, "compute_capability", "")).split(".")
    return Target(device.platform, tuple(int(x) for x in parts if x.isdigit()), is_here=True)
