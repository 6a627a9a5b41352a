"""Makes lazy arrays known to JAX and Flax, neither of which asks an object what it is."""

import contextlib
import sys
from typing import Any

import jax
import numpy as np


def register_with_jax(cls: type) -> None:
    """Lets a class and its subclasses be arguments of `jax.jit`, `jax.grad` and `jax.device_put`.

    JAX gets the type without reading, and the contents only when it runs something. It has no
    public interface for this. If the private one changes, JAX refuses such arguments as invalid.
    """

    def type_of(array: Any) -> Any:
        dtype = jax.dtypes.canonicalize_dtype(array.dtype)
        return jax.typeof(np.broadcast_to(np.zeros((), dtype), array.shape))

    with contextlib.suppress(ImportError, AttributeError):
        from jax._src import core, dtypes

        canonical = dtypes.canonicalize_value
        dtypes.register_canonicalize_value_handler(cls, lambda x: canonical(np.asarray(x)))
        core.pytype_aval_mappings[cls] = type_of


def register_with_flax(cls: type) -> None:
    """Lets `flax.serialization` write a class as an array, if Flax is in use.

    Flax takes a second to import, so this never imports it.
    """
    serialization = sys.modules.get("flax.serialization")
    if register := getattr(serialization, "register_serialization_state", None):
        register(cls, np.asarray, lambda _, state: state, override=True)
