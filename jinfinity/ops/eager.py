"""Calls of Python in the middle of a traced function, which a stream makes between executables.

Unlike a callback, such a function gets the device's own arrays and may call JAX. So it can look at
a router's choices, and then fetch and apply only those weights. `compiler/graph.py` knows the
primitive by name. It cannot be compiled or differentiated, so it works only in a forward pass.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend.core import Primitive


def call_eagerly(
    fn: Callable[..., jax.Array], like: jax.Array, *others: Any, scratch_bytes: int
) -> jax.Array:
    """Traces a call of `fn(like, *others)`, whose result has the shape and the dtype of `like`.

    Args:
        fn: Layers that pass the same function can share their executables.
        others: Arrays, or NumPy scalars, which stay on the host.
        scratch_bytes: The device memory that `fn` takes beside its arguments and its result.
    """
    return _EAGER_CALL.bind(like, *others, fn=fn, scratch_bytes=scratch_bytes)


_EAGER_CALL = Primitive("eager_call")
_EAGER_CALL.def_impl(lambda *args, fn, scratch_bytes: fn(*args))
_EAGER_CALL.def_abstract_eval(lambda like, *_, **__: like)
