"""The keyword arguments of an optimizer's update: which it can be given, and which it lacks."""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import optax

from jinfinity.core.errors import Error
from jinfinity.optim.ownership import MAX_SHARED_ELEMENTS
from jinfinity.optim.program import RandomKeyLeaves

_WAY_OUT = "Use an optimizer that needs only the gradient and the loss, such as optax.polyak_sgd"


class ArgumentError(Error):
    """The update lacks keyword arguments, whose names are `missing`, or got an unknown one."""

    def __init__(self, message: str, missing: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.missing = missing


class Keywords:
    """Abstract keyword arguments for an update of `params`, as a list of arrays to trace.

    Attributes:
        paths: Where each array lies among the arguments.
        types: The type of each array. A random key is traced as its data.
    """

    def __init__(self, extra_args: Mapping[str, Any], params: optax.Params) -> None:
        _check_sizes(extra_args, params)
        self._leaves, self._tree = jax.tree.flatten_with_path(dict(extra_args))
        traced = {path: leaf for path, leaf in self._leaves if hasattr(leaf, "shape")}
        dtypes = enumerate(leaf.dtype for leaf in traced.values())
        keys = {i: x for i, x in dtypes if jax.dtypes.issubdtype(x, jax.dtypes.prng_key)}
        self._keys = RandomKeyLeaves(keys)
        self.paths = list(traced)
        self.types = jax.eval_shape(self._keys.unwrap, list(traced.values()))

    def around(self, arrays: Sequence[jax.Array]) -> dict[str, Any]:
        """The arguments, with `arrays` in place of their types."""
        traced = dict(zip(self.paths, self._keys.wrap(arrays), strict=True))
        return dict(jax.tree.unflatten(self._tree, [traced.get(*leaf) for leaf in self._leaves]))


def _check_sizes(extra_args: Mapping[str, Any], params: optax.Params) -> None:
    def shapes(tree: Any) -> tuple[Any, list[Any]]:
        leaves, structure = jax.tree.flatten(tree)
        return structure, [getattr(leaf, "shape", None) for leaf in leaves]

    for name, argument in extra_args.items():
        size = sum(getattr(leaf, "size", 0) for leaf in jax.tree.leaves(argument))
        if size > 1 and shapes(argument) == shapes(params):
            raise _like_weights(name)
        if size > MAX_SHARED_ELEMENTS:
            raise Error(
                f"extra_args[{name!r}] has {size} elements, but such an argument is not streamed "
                f"and may have at most {MAX_SHARED_ELEMENTS}. Keep it in the optimizer's state."
            )


def takes_function(name: str) -> Error:
    return Error(
        f"The optimizer takes a function, {name}, but its update runs a chunk of weights at a time "
        f"and cannot evaluate the model, as a line search does. {_WAY_OUT}. If the function does "
        "not evaluate the model, give it to the optimizer when you make that."
    )


def _like_weights(name: str) -> Error:
    return Error(
        f"The optimizer takes {name}, which is shaped like the weights, but only the gradient and "
        f"the optimizer's state are streamed. {_WAY_OUT}, or keep {name} in its state."
    )


@contextlib.contextmanager
def argument_errors() -> Iterator[None]:
    """Explains what an update raises about its keywords. Wrappers hide its signature."""
    try:
        yield
    except (TypeError, ValueError, KeyError) as error:
        text, missing = str(error), []
        if found := re.search(r"missing \d+ required (?:keyword-only|positional) .*?: (.*)", text):
            missing = re.findall(r"'(\w+)'", found[1])
        elif isinstance(error, KeyError):
            missing = re.findall(r"^'(\w+)'$", text)
        functions = [name for name in missing if name.endswith("_fn")]
        if functions := functions or re.findall(r"\b(\w+_fn) must be provided", text):
            raise takes_function(functions[0]) from error
        if "grad" in missing:
            raise _like_weights("grad") from error
        if missing:
            example = ", ".join(f"{name!r}: ..." for name in missing)
            raise ArgumentError(
                f"The optimizer's update needs {' and '.join(missing)}. Call an Engine's step with "
                f"extra_args={{{example}}}. With offload, apply that transformation outside it.\n"
                f"It raised {type(error).__name__}: {text}",
                missing,
            ) from error
        if found := re.search(r"unexpected keyword argument '(\w+)'", text):
            raise ArgumentError(
                f"The optimizer's update takes no argument {found[1]}. Leave it out of extra_args."
            ) from error
        raise
