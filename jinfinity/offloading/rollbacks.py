"""Refuses a step that may go back to the handle from before its update, while it is being traced.

An update overwrites its store, so `jnp.where(is_finite, new_state, old_state)` cannot undo it. That
would take a second copy of the state. The step would run well until its first bad gradient, so the
choice is looked for in the trace: it makes a version that depends on both the old and the new one.
"""

import weakref

import jax

from jinfinity.core.compat import operands_of
from jinfinity.core.errors import Error

WAY_OUT = (
    "To skip a step, put its update inside a branch: "
    "jax.lax.cond(is_good, lambda: state.apply_gradients(grads=grads), lambda: state). "
    "Put MultiSteps inside offload."
)

# A choice by arithmetic, such as `keep * new + (1 - keep) * old`, takes a few operations.
_DEPTH = 4

_replaced: dict[int, weakref.ref[jax.Array]] = {}
"""For the id of each traced version that an update has made, the version that it was given."""


def note_update(old: jax.Array, new: jax.Array) -> None:
    """Records the versions of a handle before and after an update, if they are traced."""
    if isinstance(old, jax.core.Tracer) and isinstance(new, jax.core.Tracer):
        _replaced[id(new)] = weakref.ref(old)
        weakref.finalize(new, _replaced.pop, id(new), None)


def check_version(version: object) -> None:
    """Raises if a handle's version is traced as a choice between the two sides of an update."""
    found: dict[int, object] = {}
    # NNX wraps the version in a variable.
    values = [x for x in jax.tree.leaves(version) if isinstance(x, jax.core.Tracer)]
    for _ in range(_DEPTH):
        # An update has effects, so the search does not go back through it.
        values = [x for value in values for x in operands_of(value)]
        found |= {id(x): x for x in values}
    if any(id(_replaced[new]()) in found for new in found if new in _replaced):
        raise Error(
            "This step chooses between the offloaded states from before and after an update, as "
            "jnp.where(is_finite, new, old) does. The update has overwritten the old state by "
            f"then, so the step would fail once it chose that. {WAY_OUT}"
        )
