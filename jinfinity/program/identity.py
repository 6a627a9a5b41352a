"""Keys that are equal only for graphs that compute the same thing."""

import hashlib
from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from jinfinity import compat
from jinfinity.program.graph import Graph, Op, Value, from_jaxpr


class _Identity:
    """Compares by identity, and keeps the object alive so that its id is not used again."""

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.target is self.target


class Keys:
    """Makes keys, and remembers those of nested jaxprs.

    With `derivatives`, equal keys also promise equal derivatives: custom rules, which are opaque
    Python functions, then count by identity.
    """

    def __init__(self, *, derivatives: bool) -> None:
        self._ignored = frozenset() if derivatives else compat.DERIVATIVE_RULES
        self._nested: dict[_Identity, Hashable] = {}

    def graph(self, graph: Graph) -> Hashable:
        numbers = {value: number for number, value in enumerate(graph.inputs)}

        def refer(value: Value) -> Hashable:
            return numbers[value] if value in numbers else constant_key(value)

        parts: list[Hashable] = [(x.shape, x.dtype, x.weak_type) for x in graph.inputs]
        for op in graph.ops:
            parts.append((self.op(op), *map(refer, op.inputs)))
            for value in op.outputs:
                numbers[value] = len(numbers)
        return (*parts, tuple(map(refer, graph.outputs)))

    def op(self, op: Op) -> Hashable:
        """What `op` does, whatever its inputs."""
        params = (
            (name, self._param(param))
            for name, param in op.params.items()
            if name not in self._ignored
        )
        return (op.primitive, compat.context(op.origin), *params)

    def _param(self, param: Any) -> Hashable:
        if compat.is_jaxpr(param):
            identity = _Identity(param)
            if identity not in self._nested:
                self._nested[identity] = self.graph(from_jaxpr(param))
            return self._nested[identity]
        if isinstance(param, tuple | list):
            return tuple(map(self._param, param))
        if isinstance(param, float):
            # NaN differs from itself, and -0.0 equals 0.0.
            return repr(param)
        try:
            hash(param)
        except TypeError:
            return _Identity(param)
        return param


def constant_key(value: Value) -> Hashable:
    if value.is_key:
        array = np.asarray(jax.random.key_data(value.constant))
    else:
        array = np.asarray(value.constant, value.dtype)
    data = array.tobytes()
    return value.shape, value.dtype, data if len(data) <= 32 else hashlib.sha256(data).digest()
