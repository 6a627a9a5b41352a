"""Names an operation for an error message, by the line of the user's code that it comes from."""

import itertools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from jax.extend.core import JaxprEqn

from jinfinity.core import compat

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"
_PASSES = tuple(f"{_PACKAGE}{name}{os.sep}" for name in ("compiler", "optim"))
_MODELS = f"{_PACKAGE}models{os.sep}"
_INSTALLED = re.compile(r"-packages[/\\]")
_FRAMEWORKS = re.compile(r"-packages[/\\](flax|optax)[/\\]")


def describe(*equations: JaxprEqn) -> str:
    """An operation's name and line, from its own equation and then those of its callers.

    What a pass made is named after what it replaces. A line in a library of models follows the
    user's own. A wrapper that was passed as the function has no line, so its body gives one.
    """
    made = (i for i, equation in enumerate(equations[:-1], 1) if _is_made_by_a_pass(equation))
    equations = equations[max(made, default=0) :]
    name = equations[0].primitive.name
    library = None
    for line in _lines(*equations, *compat.equations_in(equations[0].params)):
        if not (_INSTALLED.search(line) or line.startswith(_PACKAGE)):
            return f"{name} at {line} through {library}" if library else f"{name} at {line}"
        library = library or line
    return f"{name} at {library}" if library else name


def _is_made_by_a_pass(equation: JaxprEqn) -> bool:
    return any(line.startswith(_PASSES) for line in compat.frames(equation)[:1])


def _lines(*equations: JaxprEqn) -> Iterator[str]:
    """The lines of the traced function and of the models that it calls, innermost first."""
    for equation in equations:
        frames = compat.frames(equation)
        for line in itertools.takewhile(lambda line: not line.startswith(_PASSES), frames):
            is_machinery = line.startswith(_PACKAGE) and not line.startswith(_MODELS)
            if not (is_machinery or _FRAMEWORKS.search(line)):
                yield line
