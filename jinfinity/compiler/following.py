"""Follows an axis through operations, so that they can run on one tile of it.

A `Follower` turns each operation into a `Step`, which says where the axis lies in its operands and
results. Following axis 1 of x, whose shape is (2, 1000, 8):

    r = x.reshape(2000, 8)       axis 0, merged with the axis before it
    h = r @ W                    axis 0. W is whole in every tile
    m = random_bits(h.shape)     axis 0, because the next step needs that
    y = where(m < p, h, 0)       axis 0
    s = y.sum()                  none: a tile gives one term of a *sum*

An operand that does not come from x but needs the axis is cut. If it is *generated*, which means
computed cheaply from smaller values as m is, each tile generates its own part.
"""

import contextlib
import functools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import jax
from jax import lax

from jinfinity.compiler import slicing
from jinfinity.compiler.axes import MixedError, Position, Positions
from jinfinity.compiler.graph import Graph, Op, Value, from_jaxpr, is_zero, trace
from jinfinity.compiler.steps import Placed, Step, Tile, operands, plain, resizing, run, summing
from jinfinity.core import compat

REARRANGING = ("broadcast_in_dim", "reshape", "squeeze", "transpose")
"""Primitives that only move or repeat elements."""

_CUSTOM = ("custom_jvp_call", "custom_vjp_call")


def generated_by(ops: Iterable[Op]) -> set[Value]:
    """The results that are computed cheaply from smaller values, such as masks."""
    found: set[Value] = set()
    for op in ops:
        is_cheap = slicing.is_elementwise(op) or op.name in (*REARRANGING, "iota", "random_bits")
        if is_cheap and all(x in found or x.size < op.outputs[0].size for x in op.inputs):
            found.update(op.outputs)
    return found


class Follower:
    """Collects the steps that follow an axis of `size` slices from the `given` values.

    Attributes:
        positions: Where the axis lies in those values, and in all that is computed from them.
        sums: The results to which each tile contributes a term.
        in_rule: Whether the operations belong to a custom derivative, and so need none themselves.
    """

    def __init__(
        self,
        size: int,
        given: Mapping[Value, Position],
        generated: Container[Value],
        *,
        in_rule: bool = False,
    ) -> None:
        self.size = size
        self.positions = dict(given)
        self.sums: set[Value] = set()
        self.steps: list[Step] = []
        self.in_rule = in_rule
        self._generated = generated
        self._needed: set[Placed] = set()

    def add(self, op: Op) -> bool:
        """Returns whether `op` has the axis, and then adds its step. Raises `MixedError`."""
        if op.has_effects or not self.sums.isdisjoint(op.inputs):
            raise MixedError
        given = [self.positions.get(value) for value in op.inputs]
        if not any(given):
            return False
        if op.name == "scan":
            step = _scan(self, op, given)
        elif op.name in (*compat.REMATS, *_CUSTOM):
            step = _call(self, op, given)
        else:
            step = summing(op, given) or resizing(op, [*given, None], self.size)
        self._append(step)
        self.positions.update((value, x) for value, x in step.writes if x)
        self.sums.update(value for value, x in step.writes if not x)
        return True

    def need(self, value: Value, position: Position | None) -> None:
        """Generates a tile of `value` if it can. Otherwise `run` cuts it from the whole."""
        if value in self.sums or self.positions.get(value, position) != position:
            raise MixedError
        is_new = value not in self.positions and (value, position) not in self._needed
        if position and is_new and value in self._generated and (op := value.producer):
            self._needed.add((value, position))
            with contextlib.suppress(MixedError):
                self._append(resizing(op, [*(None for _ in op.inputs), position], self.size))

    def _append(self, step: Step) -> None:
        for value, position in step.reads:
            self.need(value, position)
        self.steps.append(step)


class _Body:
    """A nested graph, followed from the `given` positions of its inputs.

    Attributes:
        inputs: Those positions, and one for each other input that turned out to need it.
        outputs: The positions in its results.
    """

    def __init__(self, graph: Graph, given: Positions, size: int, *, in_rule: bool) -> None:
        self.graph = graph
        generated = generated_by(graph.ops)
        self.inputs: Positions = ()
        while self.inputs != given:
            self.inputs = given
            known = {value: x for value, x in zip(graph.inputs, given, strict=True) if x}
            self.follower = Follower(size, known, generated, in_rule=in_rule)
            for op in graph.ops:
                self._add(op)
            cut = {value: x for value, x in operands(self.follower.steps) if x}
            given = [known.get(value) or cut.get(value) for value in graph.inputs]
        self.outputs: Positions = [self.follower.positions.get(x) for x in graph.outputs]

    def _add(self, op: Op) -> None:
        sums = self.follower.sums
        if op.name in (*REARRANGING, "convert_element_type") and op.inputs[0] in sums:
            sums.update(op.outputs)
        elif self.follower.add(op):
            return
        self.follower.steps.append(plain(op))

    def give(self, outputs: Positions) -> None:
        """Makes it give these positions in its results, none of which may be a sum."""
        self.outputs = outputs
        for value, position in zip(self.graph.outputs, outputs, strict=True):
            self.follower.need(value, position)

    def __call__(self, tile: Tile, *args: Any) -> list[Any]:
        given = dict(zip(zip(self.graph.inputs, self.inputs, strict=True), args, strict=True))
        wanted = zip(self.graph.outputs, self.outputs, strict=True)
        return run(self.follower.steps, tile, given, wanted)


def _call(outer: Follower, op: Op, given: Positions) -> Step:
    """The step of a remat, which a tile needs no more, or of a function with its own derivative."""
    body = _Body(from_jaxpr(compat.body(op.params)), given, outer.size, in_rule=outer.in_rule)
    body.give(body.outputs)
    if not all(body.outputs):
        raise MixedError
    keeps_rule = op.name in _CUSTOM and not outer.in_rule
    return Step(op, body.inputs, body.outputs, _with_rule(op, body) if keeps_rule else body)


def _with_rule(op: Op, body: _Body) -> Callable[..., Sequence[Any]]:
    """`body` with the derivative of `op`, which must treat the slices alone too."""
    first, size = op.params["num_consts"], body.follower.size
    active = [i for i, value in enumerate(op.inputs) if value.is_inexact and i >= first]
    seeded = [i for i, value in enumerate(op.outputs) if value.is_inexact]

    def with_vjp(args: list[Any], seeds: list[Any]) -> list[Any]:
        def call(*changed: Any) -> tuple[list[Any], list[Any]]:
            merged = dict(enumerate(args)) | dict(zip(active, changed, strict=True))
            results = compat.bind(op.primitive, op.params, op.origin, [*merged.values()])
            return [results[i] for i in seeded], results

        _, pull_back, results = jax.vjp(call, *(args[i] for i in active), has_aux=True)
        return [*results, *pull_back(seeds)]

    types = [x.abstract() for x in op.inputs], [op.outputs[i].abstract() for i in seeded]
    try:
        joint, _ = trace(with_vjp, *types)
    except Exception as error:
        raise MixedError from error
    count = len(op.outputs)
    values = Graph(joint.inputs[: len(op.inputs)], joint.ops, ()).of(joint.outputs[:count])
    forward = _Body(values, body.inputs, size, in_rule=True)
    forward.give(body.outputs)
    given = [*body.inputs, *(body.outputs[i] for i in seeded)]
    pulled = Graph(joint.inputs, joint.ops, joint.outputs[count:])
    backward = _Body(pulled, given, size, in_rule=True)
    if [*forward.inputs, *backward.inputs] != [*body.inputs, *given]:
        raise MixedError
    backward.outputs = [body.inputs[i] for i in active]
    for value, position in zip(pulled.outputs, backward.outputs, strict=True):
        if position:
            backward.follower.need(value, position)
        # The tiles' cotangents for a whole operand are added up.
        elif value not in backward.follower.sums and not is_zero(value):
            raise MixedError

    def apply(tile: Tile, *args: Any) -> Sequence[Any]:
        # A rule may not close over a traced value, so the tile's start is an operand.
        at = functools.partial(Tile, tile.size, tile.rows)

        def pull_back(saved: Sequence[Any], seeds: Sequence[Any]) -> tuple[Any, ...]:
            results = backward(at(saved[0]), *saved[1:], *(seeds[i] for i in seeded))
            return (None, *map(dict(zip(active, results, strict=True)).get, range(len(op.inputs))))

        fn = jax.custom_vjp(lambda start, *xs: body(at(start), *xs))
        fn.defvjp(lambda start, *xs: (forward(at(start), *xs), (start, *xs)), pull_back)
        return fn(tile.start, *args)

    return apply


def _scan(outer: Follower, op: Op, given: Positions) -> Step:
    """The step of a scan along another axis, such as that of layers or of a vocabulary."""
    graph = from_jaxpr(compat.body(op.params))
    first, carried = compat.scan_arity(op.params)
    last = first + carried
    if any(x and not x.axis for x in given[last:]):
        raise MixedError
    inputs = [*given[:last], *_shifted(given[last:], -1)]
    while True:
        body = _Body(graph, inputs, outer.size, in_rule=outer.in_rule)
        carry = [x or y for x, y in zip(body.inputs[first:last], body.outputs, strict=False)]
        inputs = [*body.inputs[:first], *carry, *body.inputs[last:]]
        if inputs == body.inputs:
            break
    body.give([*carry, *body.outputs[carried:]])
    if not all(body.outputs):
        raise MixedError
    options = {name: op.params[name] for name in ("length", "reverse", "unroll")}
    is_checkpointed = any(each.name in compat.REMATS for each in graph.ops)

    def apply(tile: Tile, *args: Any) -> list[Any]:
        def turn(state: Sequence[Any], row: Sequence[Any]) -> tuple[list[Any], list[Any]]:
            results = body(tile, *args[:first], *state, *row)
            return results[:carried], results[carried:]

        step = jax.checkpoint(turn, prevent_cse=False) if is_checkpointed else turn
        state, rows = lax.scan(step, list(args[first:last]), args[last:], **options)
        return [*state, *rows]

    outputs = [*carry, *_shifted(body.outputs[carried:], 1)]
    return Step(op, [*inputs[:last], *_shifted(inputs[last:], 1)], outputs, apply)


def _shifted(positions: Positions, by: int) -> Positions:
    return [x and x._replace(axis=x.axis + by) for x in positions]
