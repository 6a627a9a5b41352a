"""`engine.params` and `engine.opt_state`: pytrees of lazy arrays, whose edits the engine keeps.

An edit such as `engine.params["head"] = zeros` changes an ordinary dict, and tells nobody. So each
getter returns the same tree until the next step, and the engine looks for replaced leaves in it
before it next uses its state.
"""

import warnings
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jinfinity.compiler.tracing import as_array
from jinfinity.core.boxes import LazyArray
from jinfinity.core.errors import Error
from jinfinity.engine import modules
from jinfinity.engine.base import StreamedModel
from jinfinity.engine.params import LeafCodec, leaves_by_name
from jinfinity.engine.state_arrays import StateArrays, StateLeaf
from jinfinity.optim.program import OptimizerProgram

Name = Literal["params", "opt_state"]

_KINDS = (np.bool_, np.integer, np.floating, np.complexfloating)


class _Structure(NamedTuple):
    """How the arrays from number `first` on make up one of the two trees."""

    tree: PyTreeDef
    codec: LeafCodec
    first: int

    @property
    def names(self) -> list[str]:
        return list(leaves_by_name(self.tree.unflatten(range(self.tree.num_leaves))))


class _Match(NamedTuple):
    """A tree from the user: the leaves that the engine has, by position, and the others' names."""

    tree: PyTreeDef
    leaves: dict[int, Any]
    unknown: list[str]


class _Watched(NamedTuple):
    """A tree that the user has, and its leaves when the engine last looked."""

    tree: Any
    leaves: Sequence[Any]


class StateTrees:
    """Hands out an engine's two pytrees, and takes back those that are edited or assigned."""

    def __init__(
        self, model: StreamedModel, optimizer: OptimizerProgram, arrays: StateArrays
    ) -> None:
        self._model = model
        self._optimizer = optimizer
        self._arrays = arrays
        self._watched: dict[Name, _Watched] = {}

    def forget(self) -> None:
        """Stops watching the trees that were handed out."""
        self._watched = {}

    def gathered_params(self) -> Any:
        self.take_edits()
        return self._build("params", gathers=True).tree

    def get(self, name: Name) -> Any:
        self._model.check_open()
        if name in self._watched and not self._is_reusable(name):
            self.take_edits()
            del self._watched[name]
        if name not in self._watched:
            self._watched[name] = self._build(name)
        return self._watched[name].tree

    def set(self, name: Name, tree: Any) -> None:
        self._model.check_open()
        match, names = self._match(name, tree), self._structure(name).names
        missing = [names[leaf] for leaf in range(len(names)) if leaf not in match.leaves]
        if missing or match.unknown:
            fault = f"has no {missing[0]}" if missing else f"has a new leaf, {match.unknown[0]}"
            raise Error(
                f"The tree that is assigned to engine.{name} {fault}. Give it the same leaves as "
                f"engine.{name}. Another structure needs a new Engine."
            )
        self._take({name: (match, self._checked(name, match.leaves))})
        if name in self._watched and self._watched[name].tree is tree:
            self._watched[name] = _Watched(tree, [match.leaves[i] for i in range(len(names))])
        else:
            self._watched.pop(name, None)

    def take_edits(self) -> None:
        """Gives the engine the leaves that were replaced in the trees that it has handed out."""
        if self._watched:
            try:
                self._take({})
            except Error as error:
                names = " and ".join(f"engine.{name}" for name in self._watched)
                self.forget()
                raise Error(f"{error} The edits of {names} were dropped.") from error

    def _take(self, assigned: dict[Name, tuple[_Match, dict[int, LazyArray]]]) -> None:
        """Takes both trees' changes at once, since either may use the other's old leaves."""
        changes, seen = dict(assigned), {}
        for name in self._watched.keys() - assigned.keys():
            tree, old = self._watched[name]
            match = self._match(name, tree)
            if match.unknown:
                message = f"engine.{name} has no {match.unknown[0]}, so setting it has no effect."
                warnings.warn(message, stacklevel=1)
            # A NumPy array may have been changed in place since it was last taken.
            leaves = match.leaves.items()
            edits = {i: x for i, x in leaves if x is not old[i] or isinstance(x, np.ndarray)}
            changes[name] = match, self._checked(name, edits)
            seen[name] = _Watched(tree, [edits.get(i, x) for i, x in enumerate(old)])
        self._arrays.replace({n: x for _, arrays in changes.values() for n, x in arrays.items()})
        self._watched |= seen
        if "params" in changes:
            self._model.adopt_attributes(changes["params"][0].tree)

    def _structure(self, name: Name) -> _Structure:
        weights, optimizer = self._model.weights, self._optimizer
        if name == "params":
            return _Structure(weights.tree, weights.codec, 0)
        return _Structure(optimizer.state_tree, LeafCodec(optimizer.keys), len(weights.names))

    def _build(self, name: Name, *, gathers: bool = False) -> _Watched:
        tree, codec, first = self._structure(name)
        numbers = range(first, first + tree.num_leaves)
        leaves = codec.decode([StateLeaf(self._arrays, x, gathers=gathers) for x in numbers])
        return _Watched(modules.merge(tree.unflatten(leaves)), leaves)

    def _is_reusable(self, name: Name) -> bool:
        """Whether a watched tree still has its structure, and no leaf that is out of date."""
        tree, leaves = self._watched[name]
        match = self._match(name, tree)
        is_whole = len(match.leaves) == len(leaves) and not match.unknown
        return is_whole and all(x.is_current for x in leaves if isinstance(x, StateLeaf))

    def _match(self, name: Name, given: Any) -> _Match:
        structure = self._structure(name)
        given = modules.split(given) if name == "params" else given
        leaves, tree = jax.tree.flatten(given)
        if tree == structure.tree:
            return _Match(tree, dict(enumerate(leaves)), [])
        named = leaves_by_name(given)
        found = {leaf: named.pop(x) for leaf, x in enumerate(structure.names) if x in named}
        return _Match(tree, found, list(named))

    def _checked(self, name: Name, leaves: dict[int, Any]) -> dict[int, LazyArray]:
        """The new leaves as they are stored, by their numbers."""
        structure = self._structure(name)
        names, arrays = structure.names if leaves else [], {}
        for leaf, value in leaves.items():
            where = f"engine.{name} at {names[leaf]}"
            array = structure.codec.encode(as_array(value, where))
            like = self._arrays.likes[structure.first + leaf]
            is_abstract = isinstance(array, jax.ShapeDtypeStruct | jax.core.Tracer)
            if is_abstract or array.shape != like.shape or _kind(array.dtype) > _kind(like.dtype):
                raise Error(
                    f"{where} is {like.dtype}{list(like.shape)}, and cannot be replaced by "
                    f"{'an abstract ' * is_abstract}{array.dtype}{list(array.shape)}. Give an "
                    "array of its shape and type."
                )
            arrays[structure.first + leaf] = array
        return arrays


def _kind(dtype: Any) -> int:
    """A rank among dtypes. An array converts to a dtype of the same or a higher rank."""
    kinds = (i for i, kind in enumerate(_KINDS) if jax.dtypes.issubdtype(dtype, kind))
    return next(kinds, len(_KINDS))
