"""The kind of device that a function is being traced for, which decides how operations run."""

import contextlib
from typing import NamedTuple

import jax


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


def current() -> Target:
    if _ASSUMED.value is not None:
        return _ASSUMED.value
    device = jax.local_devices()[0]
    # AMD's GPUs give the name of their architecture.
    parts = str(getattr(device, "compute_capability", "")).split(".")
    return Target(device.platform, tuple(int(x) for x in parts if x.isdigit()), is_here=True)
