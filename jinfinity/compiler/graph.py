"""The compiler's representation of a program: a flattened jaxpr that is cheap to rewrite.

A pass is a subclass of `Builder` that overrides `add`, and `rewrite` runs it over a graph. New
operations are never put together by hand: `Builder.call` traces ordinary JAX code for them.
"""

import contextlib
import functools
import gc
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import numpy as np
from jax.extend import core
from jax.typing import ArrayLike, DTypeLike

from jinfinity.compiler.source_lines import describe
from jinfinity.core import compat
from jinfinity.core.boxes import Shape


@dataclass(eq=False, slots=True)
class Value:
    """An array in a graph: an input, a constant, or the result of an operation."""

    shape: Shape
    dtype: Any
    producer: "Op | None" = field(default=None, repr=False)
    constant: Any = field(default=None, repr=False)
    weak_type: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * int(self.dtype.itemsize)

    @property
    def is_key(self) -> bool:
        return jax.dtypes.issubdtype(self.dtype, jax.dtypes.prng_key)

    @property
    def is_inexact(self) -> bool:
        return jax.dtypes.issubdtype(self.dtype, np.inexact)

    @property
    def is_literal(self) -> bool:
        return self.constant is not None and not self.shape and not self.is_key

    def like(self) -> "Value":
        """A new value of the same type, which no operation produces."""
        return Value(self.shape, self.dtype, weak_type=self.weak_type)

    def abstract(self, sharding: jax.sharding.Sharding | None = None) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(
            self.shape, self.dtype, sharding=sharding, weak_type=self.weak_type
        )


@dataclass(eq=False, slots=True)
class Op:
    """One primitive applied to values.

    Attributes:
        origin: The jaxpr equation that it came from, which holds its source line and effects.
        callers: The equations that it was inlined from or that it replaces, innermost first.
    """

    primitive: core.Primitive
    params: Mapping[str, Any]
    origin: core.JaxprEqn
    callers: tuple[core.JaxprEqn, ...]
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...] = ()

    @property
    def name(self) -> str:
        return self.primitive.name

    @property
    def has_effects(self) -> bool:
        return bool(self.origin.effects)

    @property
    def is_kernel(self) -> bool:
        """Whether it is a custom kernel. A jaxpr that one holds must not be made a `Graph`."""
        return self.name in compat.KERNELS

    @property
    def is_eager(self) -> bool:
        """Whether it is a call of Python between executables, from `ops/eager.py`."""
        return self.name == "eager_call"

    def __str__(self) -> str:
        return describe(self.origin, *self.callers)


@dataclass(frozen=True, eq=False)
class Graph:
    """A function, as operations in the order in which they run. Calling it runs them in JAX.

    A constant that is listed among `inputs` is read as an argument.
    """

    inputs: tuple[Value, ...]
    ops: tuple[Op, ...]
    outputs: tuple[Value, ...]

    @classmethod
    def from_ops(cls, ops: Sequence[Op], outputs: Sequence[Value]) -> "Graph":
        """A graph whose inputs are all that `ops` take from elsewhere, except literals."""
        inputs = (value for value in external(ops, outputs) if not value.is_literal)
        return cls(tuple(inputs), tuple(ops), tuple(outputs))

    @property
    def is_eager(self) -> bool:
        """Whether it is one eager call, and so is run without being compiled."""
        return len(self.ops) == 1 and self.ops[0].is_eager

    def __call__(self, *args: Any) -> list[Any]:
        env = dict(zip(self.inputs, args, strict=True))

        def read(values: Iterable[Value]) -> list[Any]:
            return [env.get(value, value.constant) for value in values]

        for op in self.ops:
            results = compat.bind(op.primitive, op.params, op.origin, read(op.inputs))
            env.update(zip(op.outputs, results, strict=True))
        return read(self.outputs)

    def of(self, outputs: Iterable[Value]) -> "Graph":
        """The subgraph that computes only `outputs`, without what is there just for its effects."""
        outputs = tuple(outputs)
        return Graph(self.inputs, needed(self.ops, outputs, effects=False), outputs)


def constant(array: ArrayLike | Sequence[int], dtype: DTypeLike | None = None) -> Value:
    array = np.asarray(array, dtype)
    return Value(array.shape, array.dtype, constant=array)


class Builder:
    """Collects the operations of a new graph.

    Attributes:
        rewriting: The origin and callers of the operation that `splice` is adding. What a pass
            splices in its place gets them as callers, and so keeps the user's line.
    """

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.rewriting: tuple[core.JaxprEqn, ...] = ()

    def add(self, op: Op, inputs: Sequence[Value]) -> Sequence[Value]:
        """Adds a copy of `op` on other inputs of the same types, and returns its results."""
        copy = Op(op.primitive, op.params, op.origin, op.callers, tuple(inputs))
        copy.outputs = tuple(Value(x.shape, x.dtype, copy, None, x.weak_type) for x in op.outputs)
        self.ops.append(copy)
        return copy.outputs

    def resized(self, op: Op, inputs: Sequence[Value], result: Shape, **params: Any) -> Value:
        """Adds a copy of a single-result `op` on inputs of other shapes, with shape `result`."""
        outputs = (Value(result, op.outputs[0].dtype),)
        changed = {**op.params, **params} if params else op.params
        like = Op(op.primitive, changed, op.origin, op.callers, (), outputs)
        return self.add(like, inputs)[0]

    def splice(self, graph: Graph, args: Sequence[Value]) -> list[Value]:
        """Adds all of `graph`, applied to `args`."""
        env = dict(zip(graph.inputs, args, strict=True))
        outer = self.rewriting
        for op in graph.ops:
            inner = replace(op, callers=op.callers + outer) if outer else op
            self.rewriting = (inner.origin, *inner.callers)
            results = self.add(inner, [env.get(value, value) for value in op.inputs])
            env.update(zip(op.outputs, results, strict=True))
        self.rewriting = outer
        return [env.get(value, value) for value in graph.outputs]

    def call(self, fn: Callable[..., Any], *args: Value, **static: Hashable) -> Value:
        """Adds `fn(*args, **static)`, a JAX function with one result."""
        types = tuple((value.shape, value.dtype) for value in args)
        return self.splice(_trace_cached(fn, types, tuple(static.items())), args)[0]

    def rewrite(self, graph: Graph) -> Graph:
        """Runs this pass over `graph`, and drops dead code from the result."""
        outputs = self.splice(graph, graph.inputs)
        return Graph(graph.inputs, needed(self.ops, outputs), tuple(outputs))


@contextlib.contextmanager
def gc_paused() -> Iterator[None]:
    """Pauses the garbage collector, which would scan a growing graph again and again in vain."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@gc_paused()
def trace(fn: Callable[..., Any], *args: Any) -> tuple[Graph, Any]:
    """Traces `fn` on abstract `args`. Returns a graph on their leaves, and the result's treedef."""
    leaves, tree = jax.tree.flatten(args)
    structures = []

    # A new function bypasses JAX's trace cache, which would not notice a changed closure.
    # Flat arguments save JAX from naming every leaf by its path.
    def flat(*xs: Any) -> list[Any]:
        results, structure = jax.tree.flatten(fn(*jax.tree.unflatten(tree, xs)))
        structures.append(structure)
        return results

    jaxpr, constants = compat.split_constants(jax.make_jaxpr(flat)(*leaves))
    graph = _flatten(compat.without_dead_code(jaxpr), constants)
    # JAX may keep a Pallas kernel whose results are unused, and all that feeds it.
    return Graph(graph.inputs, needed(graph.ops, graph.outputs), graph.outputs), structures[0]


@functools.lru_cache(maxsize=4096)
def _trace_cached(
    fn: Callable[..., Any],
    types: tuple[tuple[Shape, Any], ...],
    static: tuple[tuple[str, Hashable], ...],
) -> Graph:
    args = (jax.ShapeDtypeStruct(*type_) for type_ in types)
    return trace_off_mesh(functools.partial(fn, **dict(static)), *args)


def trace_off_mesh(fn: Callable[..., Any], *args: jax.ShapeDtypeStruct) -> Graph:
    """Traces code of the compiler's own, which must not depend on the caller's mesh."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        return trace(fn, *args)[0]


def from_jaxpr(jaxpr: core.Jaxpr | core.ClosedJaxpr) -> Graph:
    """The graph of a jaxpr found among an operation's parameters."""
    return _flatten(*compat.split_constants(jaxpr))


def _flatten(jaxpr: core.Jaxpr, constants: Sequence[ArrayLike]) -> Graph:
    ops: list[Op] = []

    def inline(
        jaxpr: Any, constants: Sequence[ArrayLike], args: Sequence[Value], *callers: core.JaxprEqn
    ) -> list[Value]:
        env = dict(zip(jaxpr.invars, args, strict=True))
        for var, array in zip(jaxpr.constvars, constants, strict=True):
            env[var] = _typed(var.aval, constant=array)

        def read(atom: core.Var | core.Literal) -> Value:
            if isinstance(atom, core.Literal):
                return _typed(atom.aval, constant=atom.val)
            return env[atom]

        for eqn in jaxpr.eqns:
            inputs = tuple(map(read, eqn.invars))
            if eqn.primitive.name in compat.CALLS:
                body, body_constants = compat.split_constants(compat.body(eqn.params))
                results = inline(body, body_constants, inputs, eqn, *callers)
            elif compat.is_idle(eqn):
                results = list(inputs)
            else:
                op = Op(eqn.primitive, eqn.params, eqn, callers, inputs)
                results = [_typed(var.aval, op) for var in eqn.outvars]
                op.outputs = tuple(results)
                ops.append(op)
            env.update(zip(eqn.outvars, results, strict=True))
        return [read(atom) for atom in jaxpr.outvars]

    inputs = tuple(_typed(var.aval) for var in jaxpr.invars)
    outputs = inline(jaxpr, constants, inputs)
    return Graph(inputs, tuple(ops), tuple(outputs))


def _typed(aval: Any, producer: Op | None = None, constant: Any = None) -> Value:
    return Value(aval.shape, aval.dtype, producer, constant, getattr(aval, "weak_type", False))


def needed(ops: Sequence[Op], outputs: Iterable[Value], *, effects: bool = True) -> tuple[Op, ...]:
    """The operations that `outputs` depend on and, by default, those with effects."""
    live = set(outputs)
    kept = []
    for op in reversed(ops):
        if not live.isdisjoint(op.outputs) or (effects and op.has_effects):
            live.update(op.inputs)
            kept.append(op)
    return tuple(reversed(kept))


def external(ops: Sequence[Op], outputs: Sequence[Value]) -> list[Value]:
    """The values that `ops` and `outputs` use but `ops` do not produce, in order of first use."""
    made = {value for op in ops for value in op.outputs}
    used = dict.fromkeys([*(value for op in ops for value in op.inputs), *outputs])
    return [value for value in used if value not in made]


def is_zero(value: Value) -> bool:
    """Whether `value` is zero by construction."""
    while value.producer and value.producer.name in ("broadcast_in_dim", "convert_element_type"):
        value = value.producer.inputs[0]
    return value.is_literal and bool(value.constant == 0)


class ConstantFolder:
    """Evaluates values that depend on constants alone."""

    def __init__(self) -> None:
        self._known: dict[Value, Any] = {}

    def __call__(self, value: Value) -> Any:
        """The array that `value` always is, or None if it depends on an input or a kernel."""
        known = self._known
        stack = [value]
        while stack:
            top = stack[-1]
            op = top.producer
            if top in known:
                stack.pop()
            elif op is None or op.has_effects:
                known[top] = top.constant
            elif any(known.get(operand, 0) is None for operand in op.inputs):
                known[top] = None
            elif missing := [operand for operand in op.inputs if operand not in known]:
                stack.append(missing[0])
            elif any(compat.kernels_in(op.name, op.params)):
                known[top] = None
            else:
                args = [known[operand] for operand in op.inputs]
                with jax.ensure_compile_time_eval():
                    results = compat.bind(op.primitive, op.params, op.origin, args)
                known.update(zip(op.outputs, results, strict=True))
        return known[value]
