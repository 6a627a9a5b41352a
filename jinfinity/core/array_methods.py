"""The operators and methods with which a lazy array acts as an array.

Each reads the whole array, computes on the host and returns a NumPy array. So a `jax.tree.map` over
a model reads one leaf at a time, and its results take no device memory, which an engine may have
filled. They also stay valid after the engine's next step.
"""

import abc
import operator
import sys
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

_Method = Callable[..., Any]


def _loaded(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, ArrayMethods) else x


def _method(name: str) -> _Method:
    def method(self: "ArrayMethods", *args: Any, **options: Any) -> Any:
        return getattr(np.asarray(self), name)(*map(_loaded, args), **options)

    return method


def _accumulation(name: str) -> _Method:
    """A method that adds or multiplies many elements. As in JAX, narrow types do so in 32 bits."""

    def method(self: "ArrayMethods", axis: Any = None, dtype: Any = None, **options: Any) -> Any:
        array = np.asarray(self)
        bits = jax.dtypes.itemsize_bits(array.dtype)
        is_narrow_float = jnp.issubdtype(array.dtype, np.floating) and bits < 32
        if is_narrow_float or bits < 8:
            array = array.astype(np.float32 if is_narrow_float else np.int32)
        result = getattr(array, name)(axis, dtype, **options)
        return result.astype(self.dtype) if is_narrow_float and dtype is None else result

    return method


def _operator(op: _Method, *, is_reflected: bool = False) -> _Method:
    def method(self: "ArrayMethods", other: Any) -> Any:
        is_numpy = isinstance(other, np.ndarray | np.generic | list | tuple)
        if not (is_numpy or isinstance(other, ArrayMethods | jax.Array | int | float | complex)):
            return NotImplemented
        is_jax = isinstance(other, jax.Array) and (other.ndim or isinstance(other, jax.core.Tracer))
        operands = [np.asarray(self), _loaded(other)][:: -1 if is_reflected else 1]
        return op(*operands) if is_numpy or is_jax else _as_jax_would(op, operands)

    return method


def _operators(op: _Method) -> tuple[_Method, _Method]:
    return _operator(op), _operator(op, is_reflected=True)


def _as_jax_would(op: _Method, operands: list[Any]) -> np.ndarray:
    """Applies `op` with JAX's promotion: NumPy's would make float32 of `0.5 * bfloat16`."""
    dtype = jnp.result_type(*operands)
    with np.errstate(all="ignore"):
        result = np.asarray(op(*(np.asarray(x).astype(dtype, copy=False) for x in operands)))
    if jnp.issubdtype(result.dtype, np.inexact):
        return result.astype(jnp.result_type(dtype, float), copy=False)
    return result


def _kept_on_host(array: np.ndarray) -> Any:
    """Commits an array to the CPU backend, if JAX would otherwise compute on an accelerator.

    `optax.tree.norm` squares `real` and `imag` of every leaf before it sums any, so the squares of
    a whole model would pile up on the device. Under a mesh, JAX refuses any other device.
    """
    if jax.default_backend() == "cpu" or not jax.sharding.get_abstract_mesh().empty:
        return array
    return jax.device_put(array, jax.local_devices(backend="cpu")[0])


class ArrayMethods(abc.ABC):
    """Arithmetic for a class that `np.asarray` can read. Its hash and `repr` read nothing."""

    shape: tuple[int, ...]
    dtype: np.dtype

    @abc.abstractmethod
    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray: ...

    def __jax_array__(self) -> jax.Array:
        return jnp.asarray(np.asarray(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        """A copy or a pickle is a NumPy array, since the source may change or close."""
        return np.asarray, (np.asarray(self),)

    __add__, __radd__ = _operators(operator.add)
    __sub__, __rsub__ = _operators(operator.sub)
    __mul__, __rmul__ = _operators(operator.mul)
    __matmul__, __rmatmul__ = _operators(operator.matmul)
    __truediv__, __rtruediv__ = _operators(operator.truediv)
    __floordiv__, __rfloordiv__ = _operators(operator.floordiv)
    __mod__, __rmod__ = _operators(operator.mod)
    __pow__, __rpow__ = _operators(operator.pow)
    __and__, __rand__ = _operators(operator.and_)
    __or__, __ror__ = _operators(operator.or_)
    __xor__, __rxor__ = _operators(operator.xor)
    __lshift__, __rlshift__ = _operators(operator.lshift)
    __rshift__, __rrshift__ = _operators(operator.rshift)
    __lt__, __gt__ = _operators(operator.lt)
    __le__, __ge__ = _operators(operator.le)
    __eq__ = _operator(operator.eq)
    __ne__ = _operator(operator.ne)
    __hash__ = object.__hash__

    __neg__ = _method("__neg__")
    __pos__ = _method("__pos__")
    __abs__ = _method("__abs__")
    __invert__ = _method("__invert__")
    __bool__ = _method("__bool__")
    __int__ = _method("__int__")
    __float__ = _method("__float__")
    __complex__ = _method("__complex__")

    all = _method("all")
    any = _method("any")
    argmax = _method("argmax")
    argmin = _method("argmin")
    argsort = _method("argsort")
    astype = _method("astype")
    clip = _method("clip")
    conj = conjugate = _method("conj")
    copy = _method("copy")
    diagonal = _method("diagonal")
    dot = _method("dot")
    flatten = _method("flatten")
    item = _method("item")
    max = _method("max")
    min = _method("min")
    nonzero = _method("nonzero")
    ravel = _method("ravel")
    repeat = _method("repeat")
    reshape = _method("reshape")
    round = _method("round")
    squeeze = _method("squeeze")
    swapaxes = _method("swapaxes")
    take = _method("take")
    tobytes = _method("tobytes")
    tolist = _method("tolist")
    trace = _method("trace")
    transpose = _method("transpose")
    view = _method("view")

    cumprod = _accumulation("cumprod")
    cumsum = _accumulation("cumsum")
    mean = _accumulation("mean")
    prod = _accumulation("prod")
    std = _accumulation("std")
    sum = _accumulation("sum")
    var = _accumulation("var")

    @property
    def T(self) -> np.ndarray:
        return np.asarray(self).T

    @property
    def mT(self) -> np.ndarray:
        return np.asarray(self).swapaxes(-1, -2)

    @property
    def real(self) -> Any:
        return _kept_on_host(np.asarray(self).real)

    @property
    def imag(self) -> Any:
        is_complex = jnp.issubdtype(self.dtype, np.complexfloating)
        part = np.asarray(self).imag if is_complex else np.zeros(self.shape, self.dtype)
        return _kept_on_host(part)

    @property
    def at(self) -> Any:
        """JAX's indexed updates, whose results are on the device."""
        return self.__jax_array__().at

    def __index__(self) -> int:
        if self.shape or not jnp.issubdtype(self.dtype, np.integer):
            raise TypeError(f"only an integer scalar can be an index, not {self!r}")
        return int(self)

    def __round__(self, digits: int | None = None) -> Any:
        return self.round(digits or 0) if self.shape else round(self.item(), digits)

    def __str__(self) -> str:
        return repr(self) if self.shape else str(np.asarray(self))

    def __format__(self, spec: str) -> str:
        return format(self.item(), spec) if spec else str(self)


def register_with_flax(cls: type) -> None:
    """Lets `flax.serialization` write a class as an array, if Flax is in use.

    Flax takes a second to import, so this never imports it.
    """
    serialization = sys.modules.get("flax.serialization")
    if register := getattr(serialization, "register_serialization_state", None):
        register(cls, np.asarray, lambda _, state: state, override=True)
