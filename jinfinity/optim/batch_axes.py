"""Finds a leaf's *batch axes*: those along which an update treats each slice alone.

Muon needs a whole matrix, but on a stack of layers it never combines two of them. That is found by
following each axis of the leaf through the traced operations. For a leaf x of shape (32, 8, 4):

                               axis 0      axis 1        axis 2
    y = transpose(x, 0, 2, 1)  axis 0      axis 2        axis 1
    a = y @ x                  axis 0      contracted    both axes 1 and 2
    z = x @ a                  axis 0

So only axis 0 is a batch axis. An operation that has no rule here is taken to mix all axes. To
support a new primitive, add a function to `LABELS` in `compiler/axes.py`.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jinfinity.compiler.axes import LABELS, Labels, matched, reshaped
from jinfinity.compiler.axes import MixedError as MixedError
from jinfinity.compiler.axes import Position as Position
from jinfinity.compiler.axes import Positions as Positions
from jinfinity.compiler.graph import Graph, Op, Value, from_jaxpr
from jinfinity.core import compat
from jinfinity.optim.simplify import WRAPPERS


class BatchAxis(NamedTuple):
    """A batch axis of a leaf, and the axis that goes with it in each of the leaf's state arrays."""

    axis: int
    state: tuple[int, ...]


def follow(
    ops: Iterable[Op], given: Mapping[Value, Position | None], size: int
) -> dict[Value, Position]:
    """The position of an axis of `size` slices in all that `ops` compute from `given` values."""
    known = {value: position for value, position in given.items() if position}
    for op in ops:
        if any(inputs := [known.get(value) for value in op.inputs]):
            results = zip(op.outputs, through(op, inputs, size)[1], strict=True)
            known.update((value, position) for value, position in results if position)
    return known


def through(op: Op, given: Positions, size: int) -> tuple[Positions, Positions]:
    """The positions that `op` needs in its operands, and those that it gives its results.

    It may need one in an operand that has none, such as a constant with a rate for each layer.
    """
    if op.name == "reshape" and op.params["dimensions"] is None:
        return given, [reshaped(op.inputs[0].shape, op.outputs[0].shape, _only(given), size)]
    if op.name == "scan" and not _maps_slices(op, given):
        return _scan(op, given, size)
    if op.name == "while":
        return _while(op, given, size)
    if op.name in ("cond", *WRAPPERS):
        operands = given[op.name == "cond" :]
        branches = [_results(from_jaxpr(x), operands, size) for x in compat.bodies(op.params)]
        return given, _merged(*branches)
    rule = _map if op.name == "scan" else LABELS.get(op.name)
    if rule is None:
        raise MixedError
    positions = matched(rule(op), given)
    if not all(positions[len(given) :]):
        raise MixedError
    return positions[: len(given)], positions[len(given) :]


def unstacked(positions: Positions) -> Positions:
    """The positions in one row of each value, as a scan's body sees them."""
    return [x._replace(axis=x.axis - 1) if x and x.axis else None for x in positions]


def _only(positions: Positions) -> Position:
    first, *others = set(filter(None, positions))
    if others:
        raise MixedError
    return first


def _merged(*rows: Positions) -> Positions:
    return [_only(column) if any(column) else None for column in zip(*rows, strict=True)]


def _results(body: Graph, given: Positions, size: int) -> Positions:
    known = follow(body.ops, dict(zip(body.inputs, given, strict=True)), size)
    return [known.get(value) for value in body.outputs]


def _carried(
    body: Graph, constants: Positions, carry: Positions, rows: Positions, size: int
) -> tuple[Positions, Positions]:
    """The positions in a loop's carry once further turns add none, and in its other results."""
    while True:
        results = _results(body, [*constants, *carry, *rows], size)
        if (merged := _merged(carry, results[: len(carry)])) == list(carry):
            return carry, results[len(carry) :]
        carry = merged


def _maps_slices(op: Op, given: Positions) -> bool:
    """Whether a scan runs along the followed axis."""
    return any(x and not x.axis for x in given[sum(compat.scan_arity(op.params)) :])


def _scan(op: Op, given: Positions, size: int) -> tuple[Positions, Positions]:
    start, count = compat.scan_arity(op.params)
    constants, carry, stacked = given[:start], given[start : start + count], given[start + count :]
    body = from_jaxpr(compat.body(op.params))
    carry, rows = _carried(body, constants, carry, unstacked(stacked), size)
    results = [x and x._replace(axis=x.axis + 1) for x in rows]
    return [*constants, *carry, *stacked], [*carry, *results]


def _while(op: Op, given: Positions, size: int) -> tuple[Positions, Positions]:
    test, body = (from_jaxpr(op.params[name]) for name in ("cond_jaxpr", "body_jaxpr"))
    middle, end = len(test.inputs) - len(op.outputs), len(given) - len(op.outputs)
    carry, _ = _carried(body, given[middle:end], given[end:], (), size)
    # A scalar can depend on the slices only by mixing them.
    _results(test, [*given[:middle], *carry], size)
    return [*given[:end], *carry], carry


def _map(op: Op) -> Labels:
    """For a scan along the followed axis. A carry would pass from one slice to the next."""
    constants, carried = compat.scan_arity(op.params)
    values = enumerate((*op.inputs, *op.outputs))
    if carried:
        raise MixedError
    return [
        [0 if n >= constants and not i else None for i in range(len(x.shape))] for n, x in values
    ]
