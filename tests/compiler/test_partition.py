"""Which stages a model is cut into. Nothing here is compiled."""

import collections
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jinfinity.compiler.graph import trace
from jinfinity.compiler.partition import cut, halved
from jinfinity.compiler.repeats import best_repeat
from jinfinity.compiler.windows import windowed

ANY = 1 << 50


def layer(x, weights, mask, *, is_local=False):
    """About 100 operations, with two products that read `mask` and two that do not."""
    for index, (up, down) in enumerate(weights):
        hidden = x @ up
        if not index:
            hidden = hidden * (jnp.tril(mask) if is_local else mask)[:, :1]
        for _ in range(45):
            hidden = jax.lax.sin(hidden)
        x = x + hidden @ down
    return x


def model(layers, width, *, form="unrolled", limit=ANY):
    """An embedding, `layers` layers of `32 * width**2` bytes that share a mask, and a head."""

    def loss_fn(table, stack, head, tokens):
        x, mask = table[tokens], jnp.cos(jnp.outer(tokens, tokens))
        if form == "scanned":
            x = jax.lax.scan(lambda x, weights: (layer(x, weights, mask), None), x, stack)[0]
        else:
            order = {"recurrent": stack[:1] * layers, "twice": stack * 2}.get(form, stack)
            for index, weights in enumerate(order):
                x = layer(x, weights, mask, is_local=form == "alternating" and index % 2)
        return (x @ head).sum()

    def floats(*shape):
        return jax.ShapeDtypeStruct(shape, np.float32)

    stacked = (layers,) if form == "scanned" else ()
    weights = [(floats(*stacked, width, 2 * width), floats(*stacked, 2 * width, width))] * 2
    params = floats(7, width), weights if stacked else [weights] * layers, floats(width, 7)
    graph, _ = trace(loss_fn, *params, jax.ShapeDtypeStruct((8,), np.int32))
    return windowed(graph, len(jax.tree.leaves(params)), limit, None)


def text(stage):
    """The operations of a stage, and the shapes of their operands."""
    return tuple((op.name, *(x.shape for x in op.inputs)) for op in stage.ops)


def layers_in(stage):
    return sum(op.name == "sin" for op in stage.ops) / 90


def compiled_layers(stages):
    return sum(map(layers_in, {text(stage): stage for stage in stages}.values()))


@pytest.mark.parametrize(
    ("form", "period"), [("unrolled", 1), ("scanned", 1), ("alternating", 2), ("twice", 1)]
)
def test_large_layers_are_compiled_once_whatever_the_limits(form, period):
    size = 32 * 4096**2
    found = model(17, 4096, form=form, limit=size)
    for limit in (size // 2, size, 5 * size // 2, 9 * size, ANY):
        stages = cut(found, limit, ANY)
        assert [op for stage in stages for op in stage.ops] == list(found.graph.ops)
        assert max(stage.weight_bytes for stage in stages) <= limit
        assert max(map(layers_in, stages)) <= period
        # The first layer computes the mask, so the first and last stages come to one more layer.
        assert compiled_layers(stages) <= period + 1


@pytest.mark.parametrize("layers", [17, 24])
def test_tiny_layers_are_grouped_and_only_the_last_stage_has_those_left_over(layers):
    first, *groups, last = cut(model(layers, 8), ANY, ANY)
    assert len(set(map(text, groups))) == 1
    assert 3 <= layers_in(groups[0]) <= 6
    assert layers_in(first) < 1
    assert layers_in(last) < layers_in(groups[0])


def test_a_model_that_fits_and_is_quick_to_compile_is_one_stage():
    assert len(cut(model(12, 4096), ANY, ANY)) == 1


def test_layers_that_share_their_weights_fetch_them_once():
    assert len(cut(model(17, 4096, form="recurrent"), ANY, ANY)) == 1


def test_equal_stages_have_equal_halves():
    def loss_fn(stack, x):
        # It is live throughout every stage but the last, where it ends early.
        shared = jnp.tile(x, (64, 1))
        for first, second, third, fourth in stack:
            x = (x @ first @ second + shared[:8, :1]) @ third @ fourth
            for _ in range(100):
                x = jax.lax.sin(x)
        return x @ stack[0][0]

    shapes = [(4, 4), (4, 6), (6, 5), (5, 4)]
    stack = [[jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]] * 5
    graph, _ = trace(loss_fn, stack, jax.ShapeDtypeStruct((8, 4), np.float32))
    found = windowed(graph, 20, ANY, None)
    by_text = collections.defaultdict(set)
    stages = [x for x in cut(found, 4 * (16 + 24 + 30 + 20), ANY) if len(x.users) > 1]
    for stage, halves in zip(stages, halved(found, stages), strict=True):
        by_text[text(stage)].add(tuple(map(text, halves)))
    assert len(by_text) < len(stages)
    assert all(len(halves) == 1 for halves in by_text.values())


def test_the_best_repeat_is_the_one_that_trying_every_stretch_finds():
    random = np.random.default_rng(0)
    for _ in range(200):
        kinds = random.integers(2, size=random.integers(1, 14))
        sizes = random.integers(1, 9, size=len(kinds))
        copied = {
            (start, stop, period): sizes[start + period : stop].sum()
            for start, stop in itertools.combinations(range(len(kinds) + 1), 2)
            for period in range(1, (stop - start) // 2 + 1)
            if (kinds[start + period : stop] == kinds[start : stop - period]).all()
        }
        found = best_repeat(kinds, sizes, 0, lambda repeat: repeat)
        assert copied.get(found) == max(copied.values(), default=None)
