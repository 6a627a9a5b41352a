"""Checks a state against XLA's pool of pinned host memory, where `pinned_host` arrays live.

Each GPU has its own pool, which grows by doubling up to a limit, and never shrinks.
"""

import os
import warnings

from jinfinity.core.errors import BudgetError
from jinfinity.core.sizes import GiB, format_size, format_sizes

_LIMIT, _PREALLOCATE = "XLA_PJRT_GPU_HOST_MEMORY_LIMIT_GB", "XLA_PJRT_GPU_HOST_MEMORY_PREALLOCATE"


def check_pool(state_bytes: int, devices: int, host_memory: int) -> None:
    """Refuses a state that cannot fit the pools, and warns of one that may not.

    A step that does not donate the state holds it twice. Whether it will is not known here.

    Args:
        state_bytes: The size of each GPU's part of the state.
        devices: How many GPUs of this process hold a part.
    """
    limit, share = _limit(), host_memory // devices
    # Transfers are staged in the same pool, so it needs a little more than the state.
    gibibytes = 2 * state_bytes // GiB + 2
    changes = [f"set {_LIMIT}={gibibytes} before JAX starts"] * (2 * state_bytes > limit)
    if 2 * state_bytes > share:
        changes.append(f"raise host_memory to {format_size(2 * state_bytes * devices)}")
    takes, allowed, shared = format_sizes(state_bytes, limit, share)
    facts = (
        f"The offloaded state takes {takes} of pinned memory for each GPU, and "
        f"twice that in a step that does not donate it. XLA allows a GPU {allowed}, and "
        f"host_memory allows it {shared}."
    )
    if state_bytes > min(limit, share):
        raise BudgetError(f"{facts} Leave out pure=True, or {' and '.join(changes)}.")
    if changes:
        advice = f"Donate the state with the parameters, or {' and '.join(changes)}."
        warnings.warn(f"{facts} {advice}", stacklevel=3)
    elif min(4 * state_bytes, limit) > share >= GiB:
        advice = f"Set {_LIMIT}={share // GiB} before JAX starts, to stop it there."
        warnings.warn(f"{facts} XLA's pool doubles, and may outgrow that. {advice}", stacklevel=3)


def _limit() -> int:
    """The pool's limit in bytes. As in XLA, a setting that is not an integer is ignored."""
    try:
        return int(os.environ.get(_LIMIT, "")) * GiB
    except ValueError:
        return (16 if os.environ.get(_PREALLOCATE, "").lower() in ("1", "true") else 64) * GiB
