"""Looks back at what a traced value was computed from. JAX has no public interface for this."""

from collections.abc import Iterator
from typing import Any

from jax.interpreters import partial_eval

from jinfinity.core import compat


def operands_of(value: Any) -> Iterator[Any]:
    """The tracers that the operation which made `value` computed it from.

    It yields nothing where that is unknown: for an array, for the result of a loop or of an
    operation with effects, and under a version of JAX that keeps no such record.
    """
    equation: Any = getattr(value, "parent", None)
    operands = getattr(equation, "in_tracers", ())
    if not operands or equation.effects:
        return
    if not (bodies := compat.bodies(equation.params)):
        yield from operands
    elif equation.primitive.name in compat.CALLS | {"cond"}:
        wanted = [result is value.val for result in equation.outvars]
        for body in bodies:
            _, used = partial_eval.dce_jaxpr(compat.split_constants(body)[0], wanted)
            # A cond's first operand chooses the branch.
            passed = operands[len(operands) - len(used) :]
            yield from (x for x, is_used in zip(passed, used, strict=True) if is_used)
