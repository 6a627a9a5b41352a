"""The safetensors reader and writer, against the reference implementation."""

import copy
import json
import os
import threading
import tracemalloc

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors import numpy as reference

from jinfinity.checkpoint import safetensors
from jinfinity.core import boxes
from jinfinity.core.errors import Error
from jinfinity.core.sizes import MiB
from jinfinity.memory.host import allocate
from jinfinity.memory.slots import PAGE


@pytest.fixture
def arrays():
    rng = np.random.default_rng(0)
    return {
        "odd": rng.normal(size=7).astype(np.float16),
        "cube": rng.normal(size=(5, 6, 7)).astype(np.float32),
        "brain": rng.normal(size=(9, 11)).astype(jnp.bfloat16),
        "scalar": np.array(3, np.int64),
        "empty": np.zeros((0, 4), np.float32),
        "mäsk": rng.normal(size=3) > 0,
    }


@pytest.fixture
def path(tmp_path, arrays):
    reference.save_file(arrays, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


class Counting(boxes.BoxedArray):
    """Rows that hold their own number, made on demand."""

    def read(self, box):
        rows = np.arange(*box[0], dtype=self.dtype)[:, None]
        return np.broadcast_to(rows, boxes.extents(box)).copy()


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        read = np.asarray(found[name])
        assert (read.shape, read.dtype, read.tobytes()) == (
            array.shape,
            array.dtype,
            array.tobytes(),
        )


@pytest.mark.quick
def test_reads_what_the_reference_wrote(path, arrays):
    assert_same(copy.deepcopy(safetensors.read_file(path)), arrays)


@pytest.mark.quick
@pytest.mark.parametrize("block_bytes", [8, 100, MiB])
def test_the_reference_reads_what_was_written(tmp_path, arrays, block_bytes, monkeypatch):
    monkeypatch.setattr(safetensors, "BLOCK_BYTES", block_bytes)
    arrays["strided"] = arrays["cube"].T
    safetensors.write_file(tmp_path / "out", arrays)
    assert_same(reference.load_file(tmp_path / "out"), arrays)
    assert list(tmp_path.iterdir()) == [tmp_path / "out"]


@pytest.mark.quick
@pytest.mark.parametrize("block_bytes", [8, 60, 400, MiB])
def test_any_box_is_read(path, arrays, block_bytes, monkeypatch):
    monkeypatch.setattr(safetensors, "BLOCK_BYTES", block_bytes)
    tensors, rng = safetensors.read_file(path), np.random.default_rng(1)
    for name in ("odd", "cube", "brain"):
        for _ in range(20):
            index = tuple(slice(*sorted(rng.integers(0, n + 1, 2))) for n in arrays[name].shape)
            np.testing.assert_array_equal(
                tensors[name].astype(np.float32)[index],
                arrays[name][index].astype(np.float32),
                strict=True,
            )


def test_a_thread_reads_a_larger_block_than_its_first(tmp_path, monkeypatch):
    expected = np.arange(1 << 16, dtype=np.float32)
    reference.save_file({"w": expected}, tmp_path / "long")
    tensor = safetensors.read_file(tmp_path / "long")["w"]
    monkeypatch.setattr(safetensors, "_staging", threading.local())
    for block_bytes in (64 << 10, MiB):
        monkeypatch.setattr(safetensors, "BLOCK_BYTES", block_bytes)
        np.testing.assert_array_equal(tensor[:], expected)


@pytest.mark.parametrize("is_direct", [False, True])
def test_any_span_is_read_into_any_address_and_nothing_beside_it(is_direct, tmp_path):
    rng, path = np.random.default_rng(0), tmp_path / "bytes"
    (content := rng.integers(1, 256, 9 * PAGE + 77, np.uint8)).tofile(path)
    file = safetensors.TensorFile(path, len(content), path.stat().st_mtime_ns)
    edges = [page * PAGE + extra for page in range(10) for extra in (-1, 0, 0, 8, 77)][1:]
    for _ in range(500):
        (start, stop), address = sorted(rng.choice(edges, 2)), rng.choice(edges)
        memory = allocate(20 * PAGE)
        file.read_into(start, memory[address:][: stop - start], is_direct=is_direct)
        np.testing.assert_array_equal(memory[address:][: stop - start], content[start:stop])
        assert np.count_nonzero(memory) == stop - start


def test_short_reads_are_continued(path, arrays, monkeypatch):
    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", lambda fd, views, at: preadv(fd, [views[0][:5]], at))
    assert_same(safetensors.read_file(path), arrays)


def test_memory_does_not_grow_with_the_tensor(tmp_path):
    tracemalloc.start()
    try:
        safetensors.write_file(tmp_path / "big", {"w": Counting((4096, 4096), np.float32)})
        column = safetensors.read_file(tmp_path / "big")["w"][:, 7]
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(column, np.arange(4096))
    assert peak < 16 * MiB


def file_of(header, data=bytes(8)):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(**changes):
    return {"dtype": "F32", "shape": [2], "data_offsets": [0, 8], **changes}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no whole header"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (file_of({"w": entry()})[:20], "no whole header"),
        (file_of({"w": entry()})[:-1], "header describes"),
        (file_of({"w": entry()}) + b"x", "header describes"),
        (file_of({"w": entry()}).replace(b"{", b"\xff", 1), "not a safetensors header"),
        (file_of([]), "not a safetensors header"),
        (file_of({"w": {"dtype": "F32"}}), "not a safetensors header"),
        (file_of({"w": entry(shape=[3])}), "offsets of w"),
        (file_of({"w": entry(shape=[-1, -2])}), "of w are not counts"),
        (file_of({"v": entry(), "w": entry()}), "offsets of w"),
        (file_of({"w": entry(dtype="F8_E4M3")}), "F8_E4M3, which is not supported"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, content, message):
    (tmp_path / "bad").write_bytes(content)
    with pytest.raises(Error, match=message):
        safetensors.read_file(tmp_path / "bad")


def test_a_file_that_changes_or_goes_is_noticed(path):
    cube = safetensors.read_file(path)["cube"]
    os.truncate(path, 100)
    with pytest.raises(Error, match="changed after it was opened"):
        np.asarray(cube)
    path.unlink()
    with pytest.raises(Error, match="Cannot read"):
        np.asarray(cube)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"weight_map": {"a": "1", "b": "2"}}, None),
        ({"weight_map": {"a": "1", "b": "2", "c": "2"}}, "where c is"),
        ({"weight_map": {"a": "1", "b": "3"}}, "Cannot read .*3"),
        ({"weight_map": {"a": "../1"}}, "outside its folder"),
        ({"weight_map": {"a": 1}}, "weight_map"),
        ({}, "weight_map"),
    ],
)
def test_shards_follow_their_index(tmp_path, index, message):
    arrays = {"a": np.arange(3.0), "b": np.arange(4.0)}
    reference.save_file({"a": arrays["a"]}, tmp_path / "1")
    reference.save_file({"b": arrays["b"]}, tmp_path / "2")
    (tmp_path / "index").write_text(json.dumps(index))
    if message is None:
        assert_same(safetensors.read_shards(tmp_path / "index", tmp_path.joinpath), arrays)
    else:
        with pytest.raises(Error, match=message):
            safetensors.read_shards(tmp_path / "index", tmp_path.joinpath)
