"""Ctrl-C at any moment leaves an engine at a whole number of steps, able to go on."""

import contextlib
import faulthandler
import functools
import itertools
import signal
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jinfinity as ji
from jinfinity.core.boxes import BoxedArray, slices
from support import problems
from support.problems import mlp_apply, mlp_loss
from support.reference import adamw, assert_close, assert_same_bits, resident, to_numpy

PROBLEM = problems.mlp(layers=4, width=64)
PACKAGE = str(Path(ji.__file__).parent)


@pytest.fixture(autouse=True)
def _end_a_hang():
    faulthandler.dump_traceback_later(600, exit=True, file=sys.__stderr__)
    yield
    faulthandler.cancel_dump_traceback_later()


def engine_in(folder, params=PROBLEM.init, loss_fn=mlp_loss, clip=True, **settings):
    tiers = {"param_tier": "nvme", "optimizer_tier": "nvme", "nvme_dir": folder}
    config = ji.Config(device_memory=100_000, **tiers, **settings)
    return ji.Engine(loss_fn, params, adamw(clip=clip), config)


def step(engine):
    return engine.step(*PROBLEM.arguments(engine.step_count))


def interrupted_after(seconds, call):
    """Whether a signal's handler raised KeyboardInterrupt during the call."""
    is_armed = True

    def handle(*_):
        if is_armed:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, handle)
    try:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        call()
        is_armed = False
    except KeyboardInterrupt:
        return True
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    return False


def interrupted_at(line, call):
    """Whether the call ran this many lines of the package, and so was interrupted there."""
    counter = itertools.count()

    def trace(frame, event, _):
        if event == "line" and next(counter) == line:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        return True
    finally:
        sys.settrace(None)
    return False


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    ("count", "clip", "delayed"),
    [
        (200, True, False),
        pytest.param(1000, False, False, marks=pytest.mark.exhaustive),
        pytest.param(1000, True, True, marks=pytest.mark.exhaustive),
    ],
)
def test_interrupts_at_random_moments_of_step_apply_and_save(count, clip, delayed, tmp_path):
    random, (x,) = np.random.default_rng(0), PROBLEM.arguments(0)
    folders = (tmp_path / f"saved-{i}" for i in itertools.count())
    with engine_in(tmp_path, clip=clip, delayed_update=delayed) as engine:
        calls = [
            lambda: step(engine),
            lambda: engine.apply(mlp_apply, x),
            lambda: engine.save(next(folders), wait=bool(random.integers(2))).result(),
        ]
        seconds = []
        for call in calls * 2:
            began = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - began)
        while count:
            which = random.choice(3, p=[0.6, 0.3, 0.1])
            count -= interrupted_after(random.uniform(1e-5, seconds[3 + which]), calls[which])
        step(engine)
        steps, state = engine.step_count, to_numpy((engine.params, engine.opt_state))

    # Over so many steps, rounding adds up. So the plain loop is followed, and a calm run matched.
    expected = resident(PROBLEM, adamw(clip=clip), steps, delayed_after=0 if delayed else None)
    assert_close(state[0], expected.params, 1e-4)
    saved = {int(path.name): path.parent for path in tmp_path.glob("saved-*/*")}
    with engine_in(tmp_path, clip=clip, delayed_update=delayed) as calm:
        for _ in range(steps):
            step(calm)
        assert_same_bits(state, to_numpy((calm.params, calm.opt_state)))
        for _ in range(steps - calm.restore(saved[max(saved)])):
            step(calm)
        assert_same_bits(state, to_numpy((calm.params, calm.opt_state)))


def test_an_interrupt_at_each_line_of_a_step(tmp_path):
    with engine_in(tmp_path) as engine:
        step(engine)
        lines = next(n for n in itertools.count() if not interrupted_at(n, lambda: step(engine)))
        assert 2 < engine.step_count < lines
        expected = resident(PROBLEM, adamw(clip=True), engine.step_count)
        assert_close(to_numpy(engine.params), expected.params, 1e-4)


@pytest.mark.parametrize("stride", [5, pytest.param(1, marks=pytest.mark.exhaustive)])
def test_an_interrupt_at_each_line_of_close(stride, tmp_path):
    config = ji.Config(nvme_dir=tmp_path, param_tier="nvme")
    for line in itertools.count(0, stride):
        engine = ji.Engine(lambda w, x: w @ x, np.ones(2, "f"), adamw(), config)
        engine.step(np.ones(2, "f"))
        was_interrupted = interrupted_at(line, engine.close)
        engine.close()
        assert list(tmp_path.iterdir()) == []
        if not was_interrupted:
            break
    assert line > 5


def test_an_interrupt_at_each_line_of_an_offloaded_optimizers_save(tmp_path):
    params = np.ones(2, "f")
    with contextlib.closing(ji.offload(optax.adam(0.1))) as optimizer:
        update = jax.jit(optimizer.update)
        _, state = update(params, optimizer.init(params), params)
        for line in itertools.count():
            save = functools.partial(optimizer.save, state, tmp_path / str(line), wait=False)
            if not interrupted_at(line, save):
                break
            # If a save were left half begun, this would wait for it for ever.
            _, state = jax.block_until_ready(update(params, state, params))
    assert line > 5


class Gate:
    """Stands in the middle of a call, interrupts the main thread there, and waits to be opened."""

    def __init__(self):
        self.is_armed, self.opened, self.passes = False, threading.Event(), 0

    def __call__(self, value):
        self.passes += 1
        if self.is_armed:
            self.is_armed = False
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            assert self.opened.wait(60)
        return value

    @contextlib.contextmanager
    def interrupting(self):
        self.is_armed = True
        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            with pytest.raises(KeyboardInterrupt):
                yield
        finally:
            signal.signal(signal.SIGINT, previous)


class Gated(BoxedArray):
    def __init__(self, array, gate):
        super().__init__(array.shape, array.dtype)
        self.array, self.gate = np.asarray(array), gate

    def read(self, box):
        return self.gate(self.array[slices(box)].copy())


def test_an_interrupt_ends_the_filling_of_the_tiers_early(tmp_path):
    gate = Gate()
    params = jax.tree.map(lambda x: Gated(x, gate), PROBLEM.init())
    with engine_in(tmp_path, params) as engine:
        with gate.interrupting():
            step(engine)
        gate.opened.set()
        assert engine.step_count == 0
        assert gate.passes < len(jax.tree.leaves(params))
        step(engine)
        assert_close(to_numpy(engine.params), resident(PROBLEM, adamw(clip=True), 1).params)


def test_closing_does_not_run_the_rest_of_an_interrupted_step(tmp_path):
    gate = Gate()

    def loss_fn(params, x):
        for layer in params:
            x = mlp_apply([layer], x)
            jax.debug.callback(gate, x)
        return x.mean()

    with engine_in(tmp_path, loss_fn=loss_fn) as engine:
        with gate.interrupting():
            step(engine)
        threading.Timer(0.5, gate.opened.set).start()
    assert gate.passes < 4


def test_an_interrupted_save_is_completed_and_can_be_asked_for_again(tmp_path):
    gate = Gate()
    with engine_in(tmp_path, jax.tree.map(lambda x: Gated(x, gate), PROBLEM.init())) as engine:
        with gate.interrupting():
            engine.save(tmp_path / "saved")
        gate.opened.set()
        assert Path(engine.save(tmp_path / "saved").result()) == tmp_path / "saved" / "0"
        with pytest.raises(ji.Error, match="exists already"):
            engine.save(tmp_path / "saved")
        assert engine.restore(tmp_path / "saved") == 0


def test_the_failure_of_an_interrupted_save_is_not_lost(tmp_path):
    gate = Gate()

    def fail(value):
        gate(value)
        raise ji.Error("The source is gone.")

    engine = engine_in(tmp_path, jax.tree.map(lambda x: Gated(x, fail), PROBLEM.init()))
    with gate.interrupting():
        engine.save(tmp_path / "saved")
    gate.opened.set()
    with pytest.raises(ji.Error, match="source is gone"):
        engine.close()
