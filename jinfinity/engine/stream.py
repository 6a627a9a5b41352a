"""Forward passes over weights that need not fit in memory."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self

import jax
import numpy as np

from jinfinity.checkpoint.safetensors import StoredTensor
from jinfinity.compiler.executables import Rewrite
from jinfinity.config import Config, check_config
from jinfinity.core.boxes import Window
from jinfinity.core.errors import Error
from jinfinity.distributed.sharding import DeviceMesh
from jinfinity.engine.base import StreamedModel
from jinfinity.memory.budgets import budgets
from jinfinity.memory.device import has_link
from jinfinity.planning.chunks import StoragePolicy
from jinfinity.planning.placement import ExecutionPlan
from jinfinity.runtime.stats import Stats


class Decoding(NamedTuple):
    """What a decoder asks of its stream.

    Attributes:
        mutable: How many of the first leaves `overwrite` may change, such as a KV cache's.
        rewrite: Changes each stage into one that multiplies by 16-bit weights as they are.
        before_pass: Is told the plan of each call, before that takes any memory.
    """

    mutable: int = 0
    rewrite: Rewrite | None = None
    before_pass: Callable[[ExecutionPlan], None] = lambda plan: None


class Stream:
    """A function with its weights bound, which streams them through the device at each call.

    `stream` makes one. Use it from one thread, and close it or use it in a `with` block.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        params: Any,
        config: Config,
        mesh: jax.sharding.Mesh | None,
        decoding: Decoding = Decoding(),  # noqa: B008
    ) -> None:
        if not callable(fn):
            raise Error(f"fn is a {type(fn).__name__}. Pass a function of (params, *args).")
        check_config(config)
        leaves = jax.tree.leaves(params)
        has_files = any(isinstance(leaf, StoredTensor) for leaf in leaves)
        is_function = len(leaves) == 1 and leaves[0] is params and callable(params)
        in_place = has_files or (config.nvme_dir is None and not is_function)
        if has_files and not config.compute_dtype:
            devices = DeviceMesh(mesh).local
            room = budgets(config, devices).device_memory
            if _keeps_stored_types(leaves, room, has_link(devices[0]) or bool(decoding.rewrite)):
                fn, params = _narrowed(fn, params)
        self._fn = fn
        self._calls = 0
        self._model = model = StreamedModel(params, config, mesh, "stream", decoding.rewrite)
        fixed = range(decoding.mutable, len(model.weights.names)) if in_place else ()
        model.storage = StoragePolicy(frozenset(fixed), frozenset(range(decoding.mutable)))
        model.before_pass = decoding.before_pass
        self._state = model.state
        self._state.counts_in_place = True
        with model.starting():
            model.sources = dict(enumerate(model.weights.sources(model.room)))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        """Computes `fn(params, *args, **kwargs)`. Each new shape of those is planned once."""
        results = self._model.apply(self._fn, args, kwargs)
        self._calls += 1
        return results

    def stats(self) -> Stats:
        """The time, stalls, traffic and peak memory so far. Its `steps` counts the calls."""
        return self._state.stats(self._calls, None)

    def close(self) -> None:
        """Frees the threads, buffers and swap files."""
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def overwrite(
    stream: Stream, parts: Iterable[tuple[Window, np.ndarray]], wholes: Mapping[int, jax.Array]
) -> None:
    """Changes a stream's mutable leaves, in whichever tiers hold them.

    Args:
        parts: The new values of some boxes.
        wholes: Results of the stream that replace whole leaves. They need not leave the device.
    """
    state = stream._state  # noqa: SLF001

    @state.writing()
    def write() -> None:
        for window, values in parts:
            state.write(*window, values)
        for leaf, array in wholes.items():
            state.replace(leaf, array)

    state.shield.run(write)


def place_anew(stream: Stream) -> None:
    """Lets the next new shape of arguments move the weights, to use memory that it leaves free."""
    stream._model.keeps_placement = False  # noqa: SLF001


def stream(
    fn: Callable[..., Any],
    params: Any,
    config: Config = Config(),  # noqa: B008
    *,
    mesh: jax.sharding.Mesh | None = None,
) -> Stream:
    """Binds weights that need not fit in memory to a function, for inference.

    As much of the weights as fits stays on the device and the host between calls. The rest arrives
    while earlier stages compute. Weights from `from_pretrained` are read from their own files, and
    so is any lazy array if there is no `nvme_dir`. Leave those unchanged until the stream closes.

    Args:
        fn: A function of `(params, *args)` that works under `jax.jit`.
        params: A pytree of arrays or lazy arrays, or a function of no arguments that returns one.
        config: The memory budgets and tiers.
        mesh: A mesh with an axis named "data", or None for the default device.

    Returns:
        A function of `*args`, which also has `stats` and `close` and is a context manager.

    Example:
        with stream(model.apply, params, Config(device_memory="8GiB")) as forward:
            logits = forward(tokens)
    """
    return Stream(fn, params, config, mesh)


def _keeps_stored_types(leaves: list[Any], room: int, widens_freely: bool) -> bool:
    """Whether the weights stay in their files' dtype, such as bfloat16, until they are used.

    Weights that are streamed always do, to move fewer bytes. Those that fit are widened once,
    unless the device does that as it reads them, as an accelerator and decoding's kernel do.
    """
    tensors = [leaf for leaf in leaves if isinstance(leaf, StoredTensor)]
    wide, stored = sum(x.nbytes for x in tensors), sum(x.as_stored().nbytes for x in tensors)
    return wide > room * 3 // 4 or (widens_freely and stored < wide)


def _narrowed(fn: Callable[..., Any], params: Any) -> tuple[Callable[..., Any], Any]:
    """Gives a version of `fn` that widens the weights itself, and them in their files' dtype."""
    leaves, tree = jax.tree.flatten(params)
    wide = {i: x.dtype for i, x in enumerate(leaves) if isinstance(x, StoredTensor)}

    def widened(params: Any, /, *args: Any, **kwargs: Any) -> Any:
        held = enumerate(jax.tree.leaves(params))
        cast = [x.astype(wide[i]) if i in wide else x for i, x in held]
        return fn(jax.tree.unflatten(tree, cast), *args, **kwargs)

    narrow = [x.as_stored() if i in wide else x for i, x in enumerate(leaves)]
    return widened, jax.tree.unflatten(tree, narrow)
