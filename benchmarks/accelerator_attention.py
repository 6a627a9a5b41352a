"""The part of accelerator.py that compares fused attention with the portable form, and times both.

It has never run on an accelerator.
"""

import functools
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from accelerator_sizes import Record

import jinfinity as ji
from jinfinity.ops.fused import PORTABLE, kernel_name
from jinfinity.ops.kernels import Call
from jinfinity.ops.scores import Scoring

_WIDTH = 128
# Two forms that each round to bfloat16 should differ by about 0.005.
_TOLERANCE = 0.02


def compare(*, length: int, heads: int) -> Iterator[Record]:
    """Causal attention in bfloat16, forward and backward, with four query heads to a KV head."""
    shapes = [(1, length, count, _WIDTH) for count in (heads, heads // 4, heads // 4, heads)]
    arrays = [jax.random.normal(jax.random.key(i), x, jnp.bfloat16) for i, x in enumerate(shapes)]
    for window in (None, length // 4):
        scoring = Scoring(scale=_WIDTH**-0.5, causal=True, window=window)
        kernel = kernel_name(Call(scoring, length, _WIDTH, arrays[0].dtype, is_grouped=True))
        chosen = functools.partial(ji.attention, causal=True, window=window)
        found, seconds = _timed(chosen, arrays)
        # No fused kernel takes a bias, and one of a single column changes no weight.
        portable = functools.partial(chosen, relative_bias=jnp.zeros((heads, 1)))
        expected, portable_seconds = _timed(portable, arrays)
        error = max(map(_relative_error, found, expected))
        seen = window or length
        flops = 7 * 2 * heads * _WIDTH * (length * seen - seen * (seen - 1) / 2)
        yield {
            "result": "attention",
            "ok": error <= _TOLERANCE and (kernel != PORTABLE or jax.default_backend() == "cpu"),
            "kernel": kernel,
            "window": window,
            "error": error,
            "seconds": seconds,
            "portable_seconds": portable_seconds,
            "text": f"{kernel} attention on {length} tokens with a window of {seen} takes "
            f"{1e3 * seconds:.1f} ms ({flops / seconds / 1e12:.3g} TFLOP/s) and the portable form "
            f"{1e3 * portable_seconds:.1f} ms; results and gradients differ by {error:.1e}",
        }


def _timed(attend: Callable[..., jax.Array], arrays: list[jax.Array]) -> tuple[Any, float]:
    @jax.jit
    def run(*arrays: jax.Array) -> tuple[jax.Array, ...]:
        result, pull_back = jax.vjp(attend, *arrays[:3])
        return result, *pull_back(arrays[3])

    samples = []
    for _ in range(6):
        start = time.perf_counter()
        results = jax.block_until_ready(run(*arrays))
        samples.append(time.perf_counter() - start)
    return results, statistics.median(samples[1:])


def _relative_error(found: jax.Array, expected: jax.Array) -> float:
    found, expected = (x.astype(jnp.float32).ravel() for x in (found, expected))
    return float(
        jnp.nan_to_num(jnp.linalg.norm(found - expected) / jnp.linalg.norm(expected), nan=1)
    )
