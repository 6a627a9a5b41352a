"""The memory traffic of a program that XLA has compiled for a GPU, by XLA's own cost analysis."""

import math
import re

import jax
from jax._src.lib import _jax

_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"^\s*(?:ROOT )?(%\S+) = (.*?) [a-z-]+\((.*?)\)(.*)$", re.MULTILINE)


def bytes_accessed(compiled):
    """The bytes that its kernels read and write. The body of a loop counts once.

    With no card, `compiled.cost_analysis()` is None, so the CPU's client runs the analysis on the
    GPU's fused program. That skips calls of cuBLAS, which read each operand and write one result.
    """
    (module,) = compiled.runtime_executable().hlo_modules()
    total = _jax.hlo_module_cost_analysis(jax.devices("cpu")[0].client, module)["bytes accessed"]
    instructions = _INSTRUCTION.findall(compiled.as_text())
    types = {name: type_ for name, type_, _, _ in instructions}
    for _, type_, operands, rest in instructions:
        if 'custom_call_target="__cublas' in rest:
            total += sum(
                map(_first_array, [type_, *map(types.get, re.findall(r"%[^,]+", operands))])
            )
    return total


def _first_array(type_):
    bits, shape = _ARRAY.search(type_).groups()
    return math.prod(map(int, re.findall(r"\d+", shape))) * int(bits or 8) // 8
