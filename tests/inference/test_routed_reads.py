"""Decoding that reads only the chosen experts: its tokens, its reads, its cache and its memory."""

import collections
import contextlib
import gc
import os
import re
import tempfile
import threading
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
from emulator import Emulator

import jinfinity as ji
from jinfinity.checkpoint.safetensors import StoredTensor, TensorFile
from jinfinity.core.sizes import parse_size
from jinfinity.inference import report
from jinfinity.inference.decoding import Decoder
from jinfinity.inference.experts import mixing
from jinfinity.inference.experts.cache import ExpertCache
from jinfinity.inference.experts.records import StoredExperts
from jinfinity.inference.record_cache import SlotTable
from jinfinity.inference.speculative import Depth
from jinfinity.inference.weights import DecoderWeights
from jinfinity.memory.host import allocate
from jinfinity.models import from_pretrained, save_pretrained
from jinfinity.models.moe import without_experts
from jinfinity.planning.hardware import NAMED
from jinfinity.planning.simulation import traffic
from support.families import CASES
from support.hf_models import LLAMA, logits_of, random_tensors, save

exhaustive = pytest.mark.exhaustive
BFLOAT16 = ml_dtypes.bfloat16
PROMPTS = [[5, 9, 2, 7, 7, 30, 4, 5, 9, 2], [8, 40], [3, 11, 12, 6]]
QWEN = LLAMA | {"model_type": "qwen3_moe", "num_experts": 12, "num_experts_per_tok": 3}
QWEN |= {"moe_intermediate_size": 37}
# An expert is 384 KiB in bfloat16, so that whole pages add little to its reads.
LARGE = QWEN | {"hidden_size": 128, "moe_intermediate_size": 512, "num_experts": 16}
# Weights in safetensors files are read in place, so nothing is written there.
NO_CACHE = ji.Config(param_tier="nvme", nvme_dir=tempfile.gettempdir())


def write(folder, config, dtype="f", *, is_stacked=True):
    """Returns the model, and its tensors with each layer's experts stacked."""
    tensors = {name: x.astype(dtype) for name, x in random_tensors(config).items()}
    model = from_pretrained(source := save(folder / "stacked", config, tensors))
    if not is_stacked:
        save_pretrained(from_pretrained(source, dtype=dtype), folder / "apart", source)
        model = from_pretrained(folder / "apart")
    return model, tensors


def experts_of(model, compute_dtype="f"):
    return StoredExperts(without_experts(model)[1], np.dtype(compute_dtype), is_direct=True)


def expected_matrices(tensors, layer, expert):
    stem = f"model.layers.{layer}.mlp.experts"
    gate_up, down = tensors[f"{stem}.gate_up_proj"], tensors[f"{stem}.down_proj"]
    return [*np.split(gate_up[expert], 2), down[expert]]


@contextlib.contextmanager
def on_a_gpu():
    """EMULATED: the CPU is taken for a device with its own memory, and XLA applies the experts."""
    with Emulator(NAMED["h100"]).installed():
        yield


def with_slots(monkeypatch, device_slots, host_slots):
    """Gives each layer's cache this many slots, whatever the budgets leave."""

    def resize(cache, *_, resize=ExpertCache.resize):
        size = cache._stored.record_bytes * cache._stored.layers
        resize(cache, device_slots * size, host_slots * size)

    monkeypatch.setattr(ExpertCache, "resize", resize)


def _modes():
    usual = {("qwen3-moe", "some"), ("mixtral", "gpu"), ("qwen3.5-moe", "lookup")}
    for name in ("qwen3-moe", "mixtral", "qwen3.5-moe"):
        for mode in ("none", "some", "all", "gpu", "lookup", "draft"):
            marks = [exhaustive] * ((name, mode) not in usual)
            marks += [pytest.mark.transformers5] * CASES[name].needs_5
            yield pytest.param(name, mode, marks=marks)


@pytest.mark.parametrize(("checkpoint", "mode"), list(_modes()), indirect=["checkpoint"])
def test_greedy_tokens_equal_pytorchs_however_much_is_cached(checkpoint, mode, monkeypatch):
    if mode not in ("none", "all"):
        with_slots(monkeypatch, 2 * (mode == "gpu"), 6)
    config = {"none": NO_CACHE, "gpu": ji.Config(param_tier="host")}.get(mode, ji.Config())
    draft = {"lookup": "lookup", "draft": checkpoint.folder}.get(mode)
    with on_a_gpu() if mode == "gpu" else contextlib.nullcontext(), report.collecting() as reports:
        found = ji.generate(checkpoint.folder, PROMPTS, config, max_tokens=8, draft=draft)
    assert found == [checkpoint.greedy(x, 8)[0] for x in PROMPTS]
    rate, read = reports[0].hit_rate, reports[0].read_bytes
    assert {"none": rate == 0, "all": (rate, read) == (1, 0)}.get(mode, 0 < rate < 1)


@pytest.mark.usefixtures("_leave_the_maps_unread")
@pytest.mark.parametrize("is_stacked", [False, pytest.param(True, marks=exhaustive)])
def test_with_no_cache_a_token_reads_its_experts_and_the_shared_weights(is_stacked, tmp_path):
    """Counted by the operating system, which the report must agree with."""

    def counted():
        return int(Path("/proc/self/io").read_text().split()[1]), decoder.usage.read_bytes

    model, tensors = write(tmp_path, LARGE, BFLOAT16, is_stacked=is_stacked)
    shares = {name: 3 / 16 if "experts" in name else "embed" not in name for name in tensors}
    needed = sum(shares[name] * x.nbytes for name, x in tensors.items())
    with contextlib.closing(Decoder(model, [[5]], 5, NO_CACHE)) as decoder:
        decoder.append(np.array([1]))
        before = counted()
        for token in range(4):
            decoder.append(np.array([token]))
        by_system, reported = np.subtract(counted(), before) / 4
    assert needed <= by_system <= 1.2 * needed
    assert reported == pytest.approx(by_system, rel=0.05)


@exhaustive
def test_a_batch_reads_an_expert_once_and_none_for_a_row_that_has_ended(tmp_path):
    def experts_read(prompts, tokens, running=None):
        with contextlib.closing(Decoder(model, prompts, 1, NO_CACHE)) as each:
            before = each.usage.lookups
            each.append(np.array(tokens), running)
            return each.usage.lookups - before

    model, _ = write(tmp_path, QWEN)
    assert experts_read([[5]] * 3, [1, 1, 1]) == 2 * 3
    assert 2 * 3 < experts_read([[5], [6], [7]], [1, 2, 3]) < 2 * 9
    assert experts_read([[5], [6], [7]], [1, 2, 3], running=[1]) == 2 * 3


@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize(
    ("stored", "computed", "shift", "is_copied"),
    [
        ("f", "f", 0, False),
        (BFLOAT16, "f", 2, False),
        ("f", BFLOAT16, 0, True),
        ("f", "f", 1, True),
    ],
)
def test_an_expert_is_copied_only_to_narrow_or_to_align_it(
    stored, computed, shift, is_copied, is_stacked, tmp_path, monkeypatch
):
    _, tensors = write(tmp_path, QWEN, stored, is_stacked=is_stacked)
    path = tmp_path / ("stacked" if is_stacked else "apart") / "model.safetensors"
    content = path.read_bytes()
    end = 8 + int.from_bytes(content[:8], "little")
    length = (end - 8 + shift).to_bytes(8, "little")
    path.write_bytes(length + content[8:end] + b" " * shift + content[end:])
    copied, read = [], StoredTensor.read_into
    monkeypatch.setattr(StoredTensor, "read_into", lambda *x, **k: copied.append(read(*x, **k)))
    monkeypatch.setattr("jinfinity.inference.experts.records._BLOCK_BYTES", 8192)

    experts = experts_of(from_pretrained(path.parent), computed)
    for layer, expert in np.ndindex(2, 12):
        matrices, reads = experts.reads(layer, expert, allocate(experts.record_bytes))
        for each in reads:
            each()
        for found, expected in zip(
            matrices, expected_matrices(tensors, layer, expert), strict=True
        ):
            assert found.dtype.itemsize == min(np.dtype(x).itemsize for x in (stored, computed))
            np.testing.assert_array_equal(found, expected.astype(found.dtype))
    assert bool(copied) == is_copied


@pytest.mark.quick
def test_the_slots_hold_the_most_recently_used_records():
    rng, table, recent = np.random.default_rng(0), SlotTable(5), collections.OrderedDict()
    for _ in range(300):
        if rng.random() < 0.1:
            table.resize(int(rng.integers(1, 9)))
        while len(recent) > len(table.held):
            recent.popitem(last=False)
        record = int(rng.integers(12))
        missing = table.look_up(np.arange(12) == record).tolist()
        assert missing == [record] * (record not in recent)
        if missing:
            table.assign(table.victims()[0], record)
        recent[record] = recent.pop(record, None)
        if len(recent) > len(table.held):
            recent.popitem(last=False)
        assert set(table.held[table.held >= 0]) == set(recent)


def test_any_fetches_give_the_right_matrices_within_the_caches_sizes(tmp_path, device):
    model, tensors = write(tmp_path, QWEN)
    rng, experts = np.random.default_rng(0), experts_of(model)
    with contextlib.closing(ExpertCache(experts, 3, device.mesh.devices[0])) as cache:
        for step in range(200):
            if step % 10 == 0:
                slots = rng.integers(0, 16, 2) * rng.integers(0, 3, 2)
                cache.resize(*(slots * experts.record_bytes).tolist())
            layer, wanted, seen = int(rng.integers(2)), rng.random(12) < rng.random(), []
            for expert, matrices in cache.fetch(layer, wanted):
                seen.append(expert)
                np.testing.assert_equal(
                    list(map(np.asarray, matrices)), expected_matrices(tensors, layer, expert)
                )
            assert sorted(seen) == np.flatnonzero(wanted).tolist()
            held = [x for each in cache._layers for x in each.entries.values()]
            on_host = sum(x.buffer is not None for x in held)
            assert len(held) - on_host <= slots[0]
            assert on_host + len(cache._spares) <= slots[1] + 3


def test_reads_go_on_while_an_expert_is_applied(tmp_path, device, monkeypatch):
    done, read = threading.Semaphore(0), TensorFile.read_pages
    monkeypatch.setattr(
        TensorFile, "read_pages", lambda *x, **k: (read(*x, **k), done.release())[0]
    )
    experts = experts_of(write(tmp_path, QWEN, is_stacked=False)[0])
    with contextlib.closing(ExpertCache(experts, 4, device.mesh.devices[0])) as cache:
        reads = sum(len(experts.reads(0, x, allocate(experts.record_bytes))[1]) for x in range(4))
        while done.acquire(blocking=False):
            pass
        next(cache.fetch(0, np.arange(12) < 6))
        assert all(done.acquire(timeout=10) for _ in range(reads))


@pytest.mark.parametrize("is_gpu", [False, pytest.param(True, marks=exhaustive)])
def test_the_shared_weights_come_first_and_the_cache_takes_the_rest(is_gpu, tmp_path):
    model, _ = write(tmp_path, LARGE, BFLOAT16)
    config, text = ji.Config(device_memory="5MiB", host_memory="4MiB"), list(range(12))
    with (
        on_a_gpu() if is_gpu else contextlib.nullcontext(),
        contextlib.closing(Decoder(model, [text[:2]], 10, config)) as decoder,
    ):
        for token in text[2:]:
            decoder.append(np.array([token]))
        plan, experts = decoder.stream._state.plan, decoder.weights.experts
        assert traffic(plan.steady).read == 0
        slots = sum(len(x.table.held) for x in experts.cache._layers)
        total = plan.device_bytes + plan.host_bytes + experts.reserved_bytes
        total += slots * experts._stored.record_bytes
    assert 8 << 20 < total <= 9 << 20
    expected = logits_of(model, np.array([text]))[0, -1]
    np.testing.assert_allclose(decoder.logits[0], expected, atol=2e-4)


@exhaustive
def test_budgets_too_small_for_an_expert_stream_them_all_and_say_what_to_add(tmp_path):
    write(tmp_path, LARGE | {"num_experts": 4, "num_hidden_layers": 1}, BFLOAT16)
    folder, small = tmp_path / "stacked", {"device_memory": 1 << 20, "host_memory": 380 << 10}
    with pytest.warns(UserWarning, match="Each token reads every expert") as caught:
        found = ji.generate(folder, [5, 6], ji.Config(**small), max_tokens=3)
    host, device = (parse_size(x, "") for x in re.findall(r"[\d.]+ [KM]iB", str(caught[0].message)))
    larger = {"device_memory": (1 << 20) + device, "host_memory": (380 << 10) + host}
    assert ji.generate(folder, [5, 6], ji.Config(**larger), max_tokens=3) == found


@exhaustive
def test_on_a_gpu_a_long_prompt_is_cut_to_leave_room_for_the_experts(tmp_path):
    """A warning would say that they had gone back into the stream."""
    config = QWEN | {"hidden_size": 128, "moe_intermediate_size": 448}
    write(tmp_path, config | {"max_position_embeddings": 256}, BFLOAT16)
    budgets = ji.Config(device_memory="1300KiB", host_memory="2MiB")
    with on_a_gpu(), report.collecting() as reports:
        ji.generate(tmp_path / "stacked", [*range(97)] * 2, budgets, max_tokens=3)
    assert reports[0].read_bytes / 2 < 1.2 * 2 * 3 * (3 * 128 * 448 * 2)


@exhaustive
def test_on_a_gpu_experts_are_routed_if_the_kv_cache_leaves_them_no_room(tmp_path):
    model, config = write(tmp_path, LARGE, BFLOAT16)[0], ji.Config(device_memory="20MiB")
    with on_a_gpu():
        assert not DecoderWeights(model, config, may_route=True).experts
        assert DecoderWeights(model, config, may_route=True, cache_bytes=8 << 20).experts


@exhaustive
def test_on_a_gpu_a_restart_empties_the_cache_and_keeps_the_precision(tmp_path, monkeypatch):
    """LongRoPE prefills again at 12 tokens, and a new stream asks what the device has free."""
    factors = {"type": "longrope", "short_factor": [1.0] * 4, "long_factor": [2.0] * 4}
    write(tmp_path, QWEN | {"original_max_position_embeddings": 12, "rope_scaling": factors})
    cached, precisions, stream, add = [], set(), DecoderWeights.stream, mixing._with_terms

    def opening(weights, *args):
        cached.append(weights.experts.cache.slots)
        return stream(weights, *args)

    def adding(*args):
        precisions.add("HIGHEST" in add.lower(*args).as_text())
        return add(*args)

    monkeypatch.setattr(DecoderWeights, "stream", opening)
    monkeypatch.setattr(mixing, "_with_terms", adding)
    with on_a_gpu(), jax.default_matmul_precision("highest"):
        ji.generate(tmp_path / "stacked", [1] * 10, ji.Config(param_tier="host"), max_tokens=5)
    assert (cached, precisions) == ([0, 0], {True})


def test_a_file_that_changes_is_an_error_and_leaves_nothing_open(tmp_path):
    model, _ = write(tmp_path, QWEN)
    before = len([*Path("/proc/self/fd").iterdir()])
    with contextlib.closing(ExpertCache(experts_of(model), 2, jax.devices()[0])) as cache:
        list(cache.fetch(0, np.arange(12) < 3))
        os.truncate(tmp_path / "stacked/model.safetensors", 5000)
        with pytest.raises(ji.Error, match="changed after it was opened"):
            list(cache.fetch(1, np.arange(12) < 3))
    gc.collect()
    assert len([*Path("/proc/self/fd").iterdir()]) <= before
    assert not any("jinfinity-records" in x.name for x in threading.enumerate())


@pytest.mark.quick
def test_drafts_are_shallower_where_each_guess_reads_experts_of_its_own():
    depth = Depth()
    assert depth(0) == depth(0.05) > depth(0.3) > depth(0.9) == 1
    for _ in range(20):
        depth.update(7, 7)
    assert depth(0.9) > 7
