"""Turns stages into calls, and differentiates them one by one with activation checkpointing.

A stage's backward call is its `jax.vjp`. Stages differ in which residuals the forward call saves
for it, and the rest is rematerialised:

- "recompute", the default, saves only the stage's inputs.
- "save attention" also saves attention's output, and a fused kernel's log-sum-exp. At long context
  these spare the most arithmetic for their size. The scores are never saved.
- "save products" saves those and the results of matrix products with weights. They are a small part
  of the residuals, and nearly all that is costly to recompute.
- "save all" is for a stage with effects, so that a callback fires as often as under `jax.grad`.
- "fused" is for the last stage, which runs forward and backward in one call.

Stages that compute the same thing, such as a transformer's layers, are differentiated only once.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import compress, pairwise
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp

from jinfinity.compiler.cache_keys import CacheKeys, constant_key
from jinfinity.compiler.costs import cost
from jinfinity.compiler.executables import ExecutableCache
from jinfinity.compiler.graph import Graph, Op, Value, constant, external, is_zero, needed, trace
from jinfinity.compiler.partition import Stage
from jinfinity.compiler.program import Call, Program, StageCalls
from jinfinity.compiler.windows import Windowed
from jinfinity.core.boxes import Window

_Mode = Literal["recompute", "save attention", "save products", "save all", "fused"]

# The planner differentiates the same stages of a model several times, as it chooses what they save.
_TEMPLATES = weakref.WeakKeyDictionary[Graph, dict[Hashable, "_Template"]]()


class Saved(NamedTuple):
    """The numbers of the stages that save more than their inputs for the backward pass."""

    products: frozenset[int] = frozenset()
    attention: frozenset[int] = frozenset()


def is_attention(op: Op) -> bool:
    """Whether an operation that uses no weights is as well worth saving as attention's output.

    It must multiply matrices and, unlike the product that gives the scores, not outgrow its inputs.
    """
    made, read = (sum(x.nbytes for x in values) for values in (op.outputs, op.inputs))
    return made <= read and cost([op]).has_products


def forward(model: Windowed, stages: Sequence[Stage], executables: ExecutableCache) -> Program:
    """The program that computes the model's outputs."""
    parts = [_between_eager_calls(stage.ops) for stage in stages]
    graphs = iter(_graphs(model, [ops for each in parts for ops in each]))
    visits = [
        StageCalls(i, "forward", tuple(_call(next(graphs), executables) for _ in each))
        for i, each in enumerate(parts)
    ]
    return _program(model, stages, visits, saved_stages=0)


def differentiated(
    model: Windowed,
    stages: Sequence[Stage],
    executables: ExecutableCache,
    trainable: Collection[int],
    saved: Saved,
) -> Program:
    """The program that also gives the gradient of the first output for the `trainable` leaves."""
    graphs = _graphs(model, [stage.ops for stage in stages])
    loss = model.graph.outputs[0]
    dependent = _depending_on(model, trainable)
    keys = CacheKeys(derivatives=True)
    templates = _TEMPLATES.setdefault(model.graph, {})
    cotangents = {loss: constant(1, loss.dtype)} if loss in dependent else {}
    forwards, backwards = [], []
    for index, graph in reversed(list(enumerate(graphs))):
        # The outputs that have a cotangent. Those cotangents are the seeds of the backward call.
        seeded = tuple(i for i, value in enumerate(graph.outputs) if value in cotangents)
        if not seeded:
            forwards.append(StageCalls(index, "forward", (_call(graph, executables),)))
            continue
        mode: _Mode = "save attention" if index in saved.attention else "recompute"
        mode = "save products" if index in saved.products else mode
        mode = "save all" if any(op.has_effects for op in graph.ops) else mode
        mode = "fused" if index == len(graphs) - 1 else mode
        active = tuple(i for i, value in enumerate(graph.inputs) if value in dependent)
        weights = tuple(i for i, value in enumerate(graph.inputs) if value in model.windows)
        key = (keys.graph(graph), active, seeded, weights, mode, executables)
        if key not in templates:
            templates[key] = _template(graph, active, seeded, weights, mode, executables)
        seeds = [cotangents.pop(graph.outputs[i]) for i in seeded]
        forward, backward, results = templates[key].apply(graph, seeds)

        calls = [backward]
        gradients: dict[Window, Value] = {}
        for value, result in results.items():
            if value in model.windows:
                gradients[model.windows[value]] = result
            elif value in cotangents:
                calls.append(call_function(jnp.add, [cotangents[value], result], executables))
                cotangents[value] = calls[-1].outputs[0]
            else:
                cotangents[value] = result
        if forward:
            forwards.append(StageCalls(index, "forward", (forward,)))
        backwards.append(StageCalls(index, "backward", tuple(calls), gradients))
    return _program(model, stages, [*reversed(forwards), *backwards], len(saved.products))


def _call(graph: Graph, executables: ExecutableCache) -> Call:
    return Call(executables(graph), graph.inputs, graph.outputs)


def call_function(fn: Callable[..., Any], inputs: Sequence[Value], cache: ExecutableCache) -> Call:
    """A call of `fn`, a JAX function whose arguments are all arrays."""
    graph, _ = trace(fn, *(value.abstract() for value in inputs))
    return Call(cache(graph), tuple(inputs), tuple(value.like() for value in graph.outputs))


def _program(
    model: Windowed, stages: Sequence[Stage], visits: Sequence[StageCalls], saved_stages: int
) -> Program:
    inputs, outputs = model.graph.inputs, model.graph.outputs
    busy = tuple(x for x in visits if x.calls[0].executable.graph.ops or x.calls[0].outputs)
    return Program(inputs, busy, outputs, model.windows, model.grids, tuple(stages), saved_stages)


def _between_eager_calls(ops: tuple[Op, ...]) -> list[tuple[Op, ...]]:
    """Cuts a stage so that each call of `ops/eager.py` is a part by itself."""
    edges = {i + side for i, op in enumerate(ops) if op.is_eager for side in (0, 1)}
    return [ops[a:b] for a, b in pairwise(sorted({0, len(ops), *edges}))] or [ops]


def _graphs(model: Windowed, stages: Sequence[tuple[Op, ...]]) -> list[Graph]:
    """Each stage as a graph. Literals that differ between otherwise equal stages become inputs."""
    used_later = set(model.graph.outputs)
    general = []
    for ops in reversed(stages):
        outputs = [value for op in ops for value in op.outputs if value in used_later]
        general.append(Graph(tuple(external(ops, outputs)), ops, tuple(outputs)))
        used_later.update(general[-1].inputs)
    general.reverse()

    keys = CacheKeys(derivatives=False)
    families = defaultdict(list)
    for graph in general:
        # An eager call is not compiled, so it keeps its literals.
        families[graph if graph.is_eager else keys.graph(graph)].append(graph)
    inputs = {}
    for family in families.values():
        columns = zip(*(graph.inputs for graph in family), strict=True)
        is_input = [
            not all(value.is_literal for value in column) or len(set(map(constant_key, column))) > 1
            for column in columns
        ]
        inputs.update({graph: tuple(compress(graph.inputs, is_input)) for graph in family})
    return [Graph(inputs[graph], graph.ops, graph.outputs) for graph in general]


def _depending_on(model: Windowed, trainable: Collection[int]) -> set[Value]:
    """The values that may have a derivative with respect to a trainable leaf."""
    dependent = {value for value, window in model.windows.items() if window.leaf in trainable}
    for op in model.graph.ops:
        if op.name != "stop_gradient" and not dependent.isdisjoint(op.inputs):
            dependent.update(value for value in op.outputs if value.is_inexact)
    return dependent


@dataclass(frozen=True)
class _Template:
    """A stage's forward and backward calls on placeholder values, for all stages that equal it."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    forward: Call | None
    backward: Call
    results: dict[int, Value]

    def apply(
        self, graph: Graph, seeds: Sequence[Value]
    ) -> tuple[Call | None, Call, dict[Value, Value]]:
        """The forward call, the backward call, and the cotangent of each input that gets one."""
        env = dict(zip(self.inputs, [*graph.inputs, *seeds], strict=True))
        real = dict(zip(self.outputs, graph.outputs, strict=True))

        def instance(template: Call) -> Call:
            inputs = tuple(env.get(value, value) for value in template.inputs)
            made = {value: real.get(value) or value.like() for value in template.outputs}
            env.update(made)
            return Call(template.executable, inputs, tuple(made.values()))

        forward = instance(self.forward) if self.forward else None
        backward = instance(self.backward)
        return forward, backward, {graph.inputs[i]: env[value] for i, value in self.results.items()}


def _template(
    graph: Graph,
    active: Sequence[int],
    seeded: Sequence[int],
    weights: Sequence[int],
    mode: _Mode,
    executables: ExecutableCache,
) -> _Template:
    """Differentiates a stage.

    Args:
        active: The positions of the inputs that need a cotangent.
        seeded: The positions of the outputs that have one.
        weights: The positions of the inputs that are windows.
    """

    def with_vjp(args: list[jax.Array], seeds: list[jax.Array]) -> list[jax.Array]:
        def stage(*changed: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
            replaced = dict(zip(active, changed, strict=True))
            outputs = graph(*(replaced.get(i, arg) for i, arg in enumerate(args)))
            return [outputs[i] for i in seeded], outputs

        _, pull_back, outputs = jax.vjp(stage, *(args[i] for i in active), has_aux=True)
        return [*outputs, *pull_back(seeds)]

    types = [x.abstract() for x in graph.inputs], [graph.outputs[i].abstract() for i in seeded]
    joint, _ = trace(with_vjp, *types)
    values, cotangents = joint.outputs[: len(graph.outputs)], joint.outputs[len(graph.outputs) :]
    # A cotangent that is zero by construction is dropped: fed to an earlier stage it could meet an
    # infinite derivative that `jax.grad` never evaluates.
    results = {i: value for i, value in zip(active, cotangents, strict=True) if not is_zero(value)}
    outputs = tuple(value.like() for value in values)
    gradients = {i: value.like() for i, value in results.items()}

    def part(ops: Sequence[Op], computed: Sequence[Value], named: Sequence[Value]) -> Call:
        subgraph = Graph.from_ops(ops, computed)
        return Call(executables(subgraph), subgraph.inputs, tuple(named))

    wanted, names = list(results.values()), list(gradients.values())
    if mode == "fused":
        forward = None
        backward = part(joint.ops, [*values, *wanted], [*outputs, *names])
    elif mode == "recompute":
        # Not `graph` itself: under differentiation a custom rule's own forward part takes over.
        alone, _ = trace(lambda *args: with_vjp(*args)[: len(values)], *types)
        executable = executables(Graph(alone.inputs[: len(graph.inputs)], alone.ops, alone.outputs))
        forward = Call(executable, joint.inputs[: len(graph.inputs)], outputs)
        backward = part(needed(joint.ops, wanted), wanted, names)
    else:
        seeds = joint.inputs[len(graph.inputs) :]
        windows = [joint.inputs[i] for i in weights]
        early, late = _split_at_residuals(joint, seeds, windows, mode)
        late = needed(late, wanted)
        residuals = [value for value in external(late, wanted) if value.producer]
        early = needed(early, [*values, *residuals])
        forward = part(early, [*values, *residuals], [*outputs, *residuals])
        backward = part(late, wanted, names)
    return _Template(joint.inputs, outputs, forward, backward, gradients)


def _split_at_residuals(
    joint: Graph, seeds: Sequence[Value], weights: Sequence[Value], mode: _Mode
) -> tuple[Sequence[Op], Sequence[Op]]:
    """The operations of the forward and backward calls. Rematerialised ones are in both."""
    seeded = set(seeds)
    # What is computed from weights and constants alone is never worth saving.
    cheap, views = set(weights), set(weights)
    early, late = [], []
    for op in joint.ops:
        if not seeded.isdisjoint(op.inputs):
            seeded.update(op.outputs)
            late.append(op)
            continue
        early.append(op)
        if not op.has_effects and all(x in cheap or x.constant is not None for x in op.inputs):
            cheap.update(op.outputs)
            views.update(() if views.isdisjoint(op.inputs) else op.outputs)
            late.append(op)
        elif not _is_saved(op, mode, uses_weights=not views.isdisjoint(op.inputs)):
            late.append(op)
    return early, late


def _is_saved(op: Op, mode: _Mode, *, uses_weights: bool) -> bool:
    if mode == "save all":
        return True
    if uses_weights:
        return mode == "save products" and cost([op]).has_products
    return is_attention(op)
