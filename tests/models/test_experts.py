"""What only models with experts have: their files, their balancing loss and their plans."""

import json
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax import nnx
from safetensors import numpy as reference

import jinfinity as ji
from jinfinity.checkpoint import safetensors
from jinfinity.cli.main import main
from jinfinity.compiler.costs import cost
from jinfinity.compiler.graph import trace
from jinfinity.core.boxes import slices
from jinfinity.models import add_lora, from_pretrained, presets, save_pretrained
from jinfinity.models.hf import pretrained
from jinfinity.models.hf.config import HFConfig
from jinfinity.training.objective import count_parameters
from support.commands import NOTES, metrics, see_devices
from support.families import CASES, VOCABULARY
from support.hf_models import LLAMA, random_tensors, resident, save
from support.reference import assert_close, assert_same_gradients, recorder, to_numpy

exhaustive = pytest.mark.exhaustive

MIXTRAL = LLAMA | {"model_type": "mixtral", "num_local_experts": 5, "intermediate_size": 11}
QWEN = LLAMA | {"model_type": "qwen3_moe", "num_experts": 12, "num_experts_per_tok": 3}
QWEN |= {"moe_intermediate_size": 11, "norm_topk_prob": True}
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.7}
STACKED = "model.layers.1.mlp.experts.gate_up_proj"


def abstract(config):
    return pretrained.abstract_model(HFConfig(config, "test"))


def leaves_of(model):
    return pretrained.named_leaves(nnx.state(model))


def mixtral_files(tensors):
    """The tensors as Mixtral's files have them."""
    files = {}
    for name, x in tensors.items():
        stem, _, kind = name.replace("mlp", "block_sparse_moe").rpartition(".")
        if kind == "weight":
            files[f"{stem}.weight"] = x
        for expert, matrix in enumerate(x if kind != "weight" else ()):
            parts = (
                {"w2": matrix} if kind == "down_proj" else {"w1": matrix[:11], "w3": matrix[11:]}
            )
            files |= {f"{stem}.{expert}.{key}.weight": part for key, part in parts.items()}
    return files


@pytest.mark.quick
@pytest.mark.parametrize("is_stacked", [False, True])
def test_either_layout_loads_and_an_export_has_a_tensor_for_each_expert(is_stacked, tmp_path):
    tensors = random_tensors(MIXTRAL)
    files = mixtral_files(tensors)
    model = from_pretrained(save(tmp_path / "in", MIXTRAL, tensors if is_stacked else files))
    assert_close(to_numpy(leaves_of(model)), tensors, atol=0)
    save_pretrained(model, tmp_path / "out", tmp_path / "in")
    assert_close(reference.load_file(tmp_path / "out/model.safetensors"), files, atol=0)


def test_a_box_of_the_experts_reads_only_their_own_bytes(tmp_path, monkeypatch):
    tensors = {name: x.astype(np.float16) for name, x in random_tensors(MIXTRAL).items()}
    lazy = leaves_of(from_pretrained(save(tmp_path, MIXTRAL, mixtral_files(tensors))))[STACKED]
    read, sizes = safetensors.TensorFile.read, []

    def watched(file, offset, nbytes, **options):
        sizes.append(nbytes)
        return read(file, offset, nbytes, **options)

    monkeypatch.setattr(safetensors.TensorFile, "read", watched)
    lazy = pickle.loads(pickle.dumps(lazy))
    assert (lazy[3].dtype, lazy.as_stored().dtype) == (np.float32, np.float16)
    assert sizes == [11 * 32 * 2] * 2
    rng = np.random.default_rng(0)
    for _ in range(50):
        box = slices([sorted(rng.integers(0, size + 1, 2)) for size in lazy.shape])
        np.testing.assert_array_equal(lazy[box], tensors[STACKED][box])


def test_a_faulty_expert_is_named_as_the_files_name_it(tmp_path):
    files = mixtral_files(random_tensors(MIXTRAL))
    stem = "model.layers.1.block_sparse_moe.experts"
    files[f"{stem}.5.w3.weight"] = files.pop(f"{stem}.4.w3.weight")
    files[f"{stem}.0.w2.weight"] = np.zeros((32, 12), np.float32)
    with pytest.raises(ji.Error, match=r"(?s)missing.*4\.w3.*unexpected.*5\.w3.*0\.w2.* is \(32"):
        from_pretrained(save(tmp_path, MIXTRAL, files))


@pytest.mark.parametrize(
    "change",
    [
        {"num_experts_per_tok": 13},
        {"num_experts": 0},
        {"num_experts": 12, "num_local_experts": 8},
        {"hidden_act": "gelu_pytorch_tanh"},
        {"mlp_only_layers": 1},
        {"decoder_sparse_step": 0},
        {"router_aux_loss_coef": -1, "output_router_logits": True},
    ],
    ids=str,
)
def test_a_bad_setting_is_refused_by_name(change):
    with pytest.raises(ji.Error, match=f"has {next(iter(change))}="):
        abstract(QWEN | change)


def test_lora_leaves_out_routers_and_experts(tmp_path):
    config = QWEN | {"decoder_sparse_step": 2}
    base = save(tmp_path / "base", config, random_tensors(config))
    save_pretrained(add_lora(from_pretrained(base)), tmp_path / "adapter", base)
    targets = json.loads((tmp_path / "adapter/adapter_config.json").read_text())["target_modules"]
    dense = {f"model.layers.0.mlp.{x}_proj" for x in ("gate", "up", "down")}
    assert set(targets) == {"q_proj", "k_proj", "v_proj", "o_proj", *dense}
    with pytest.raises(ji.Error, match="Routers and experts take no adapters"):
        add_lora(abstract(MIXTRAL), targets="w1")


@pytest.mark.transformers5
@pytest.mark.parametrize(
    "checkpoint", ["qwen3-moe", pytest.param("mixtral", marks=exhaustive)], indirect=True
)
def test_the_balancing_loss_is_that_of_transformers(checkpoint, torch, tmp_path):
    folder = shutil.copytree(checkpoint.folder, tmp_path / "balanced")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | BALANCED))
    rng = np.random.default_rng(0)
    tokens = rng.integers(0, VOCABULARY, (3, 9), np.int32)
    tokens[1, 4:] = tokens[2, 5:] = -100
    mask = rng.random(tokens.shape) < 0.6

    theirs = checkpoint.load(folder)
    inputs, is_input = torch.tensor(tokens[:, :-1].clip(0)).long(), tokens[:, 1:] >= 0
    result = theirs(input_ids=inputs, attention_mask=torch.tensor(is_input).long())
    labels = torch.tensor(np.where(mask, tokens, -100)[:, 1:]).long()
    loss = torch.nn.functional.cross_entropy(result.logits.flatten(0, 1), labels.flatten())
    (loss := loss + 0.7 * result.aux_loss).backward()

    # The last two rows, packed in one.
    tokens, mask = (np.stack([x[0], np.r_[x[1, :4], x[2, :5]]]) for x in (tokens, mask))
    segment_ids = np.array([[0] * 9, [0] * 4 + [1] * 5], np.int32)
    graphdef, params = resident(from_pretrained(folder))

    def ours(params, *batch):
        model = nnx.merge(graphdef, params)
        return model.loss(*batch), model.losses(*batch)[1]

    gradient = jax.jit(jax.value_and_grad(ours, has_aux=True))
    found, gradients = gradient(params, tokens, mask, segment_ids)
    np.testing.assert_allclose(found, [loss.item(), result.aux_loss.item()], rtol=1e-5)
    gradients = pretrained.named_leaves(gradients)
    for name, weight in theirs.named_parameters():
        if "experts" not in name:
            found = gradients[name.replace("block_sparse_moe", "mlp")]
            np.testing.assert_allclose(found, weight.grad, atol=1e-5, rtol=1e-4, err_msg=name)


@exhaustive
@pytest.mark.transformers5
@pytest.mark.parametrize("checkpoint", ["qwen3-moe", "mixtral"], indirect=True)
def test_whatever_transformers_saves_is_read(checkpoint, tmp_path):
    checkpoint.theirs.save_pretrained(tmp_path, save_original_format=False, max_shard_size="50KB")
    found, expected = (leaves_of(from_pretrained(x)) for x in (tmp_path, checkpoint.folder))
    assert_close(to_numpy(found), to_numpy(expected), atol=0)


def random_model(config, folder):
    return resident(from_pretrained(save(folder, config, random_tensors(config))))


@exhaustive
def test_on_a_mesh_each_micro_batch_has_its_own_balancing_loss(tmp_path, programs):
    graphdef, params = random_model(QWEN | BALANCED, tmp_path / "model")
    tokens = np.random.default_rng(0).integers(0, 97, (4, 13), np.int32)
    tokens[1, 5:] = -100

    def loss_fn(params, tokens):
        return nnx.merge(graphdef, params).loss(tokens)

    def mean(params):
        return (loss_fn(params, tokens[:2]) + loss_fn(params, tokens[2:])) / 2

    loss, gradients = jax.jit(jax.value_and_grad(mean))(params)
    mesh = jax.sharding.Mesh(jax.devices()[:2], ("data",))
    config = ji.Config(device_memory="200KiB", micro_batches=2, nvme_dir=tmp_path)
    with ji.Engine(loss_fn, params, recorder(), config, mesh=mesh) as engine:
        assert_close(engine.step(tokens).loss, loss)
        assert_same_gradients(to_numpy(engine.opt_state[0].trace), to_numpy(gradients))
    assert sum(op.name == "routed_experts" for x in programs[0].stages for op in x.ops) > 2


@exhaustive
def test_with_tiles_of_a_long_sequence(tmp_path, device):
    config = QWEN | BALANCED | {"intermediate_size": 768, "mlp_only_layers": [0]}
    graphdef, params = random_model(config | {"max_position_embeddings": 2048}, tmp_path)
    tokens = np.random.default_rng(0).integers(0, 97, (1, 2049), np.int32)

    def loss_fn(params, tokens):
        return nnx.merge(graphdef, params).loss(tokens)

    loss, gradients = jax.jit(jax.value_and_grad(loss_fn))(params, tokens)
    # This is one activation of the dense layer.
    budget = 2048 * 768 * 4
    config = ji.Config(device_memory=budget)
    with ji.Engine(loss_fn, params, recorder(), config, mesh=device.mesh) as engine:
        assert_close(engine.step(tokens).loss, loss)
        assert_same_gradients(to_numpy(engine.opt_state[0].trace), to_numpy(gradients))
    assert 0 < device.peak_bytes <= budget


@exhaustive
@pytest.mark.parametrize("compute_dtype", [None, "bfloat16"])
def test_compact_state_follows_float32(compute_dtype, tmp_path):
    graphdef, params = random_model(QWEN, tmp_path / "model")
    tokens = np.random.default_rng(0).integers(0, 97, (2, 13), np.int32)
    settings = {"device_memory": "200KiB", "nvme_dir": tmp_path, "compute_dtype": compute_dtype}
    moves = []
    for state_format in ("float32", "compact"):
        config = ji.Config(**settings, state_format=state_format)
        optimizer = optax.adamw(1e-2, eps=1e-3)
        with ji.Engine(lambda p, x: nnx.merge(graphdef, p).loss(x), params, optimizer, config) as e:
            assert e.step(tokens).loss > e.step(tokens).loss
            after, before = (pretrained.named_leaves(x)[STACKED] for x in (e.params, params))
            moves.append(np.asarray(after) - before)
    assert np.linalg.norm(moves[1] - moves[0]) < 0.05 * np.linalg.norm(moves[0])


@exhaustive
def test_train_balances_the_routers_but_reports_the_next_token_loss(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    see_devices(1, monkeypatch)
    Path("notes.txt").write_text(NOTES, encoding="utf-8")
    config = QWEN | {"vocab_size": 256, "num_hidden_layers": 1}
    save(Path("model"), config, random_tensors(config))
    for name, content in presets.byte_tokenizer().items():
        Path("model", name).write_bytes(content)
    job = ["train", "data=notes.txt", "batch_size=2", "seq_len=16", "learning_rate=0.02", "steps=9"]
    tokens = np.frombuffer(NOTES.encode(), np.uint8)[None, :60].astype(np.int32)
    balancing = []
    for weight in (0, 5):
        keys = ["model=model", f"workdir=run{weight}", f"router_aux_loss_coef={weight}"]
        assert main([*job, *keys]) == 0
        graphdef, params = resident(from_pretrained(f"run{weight}/model"))
        balancing.append(jax.jit(lambda p, g=graphdef: nnx.merge(g, p).losses(tokens)[1])(params))
    assert metrics("run0")[0]["loss"] == pytest.approx(metrics("run5")[0]["loss"], rel=1e-6)
    assert balancing[1] - 3 < (balancing[0] - 3) / 2
    assert main([*job, "model=tiny", "workdir=dense", "router_aux_loss_coef=1"]) == 1
    assert "no experts to balance" in capsys.readouterr().err


def test_the_preset_has_the_published_size_and_counts_active_flops():
    model = abstract(presets.PRESETS["qwen3-30b-a3b"])
    assert count_parameters(model) == 30_532_122_624
    graphdef, params = nnx.split(model)
    token = jax.ShapeDtypeStruct((1, 1), np.int32)
    graph, _ = trace(lambda params, token: nnx.merge(graphdef, params)(token), params, token)
    # Of the published 3.3 B active parameters, the embedding's are not multiplied.
    assert cost(graph.ops).flops / 2 == pytest.approx(3.35e9 - 151_936 * 2048, rel=0.005)


@exhaustive
def test_layers_and_tiles_share_their_executables():
    def plan(layers):
        model = abstract(CASES["mixtral"].config | {"num_hidden_layers": layers})
        tokens = jax.ShapeDtypeStruct((2, 9), np.int32)
        config = ji.Config(device_memory="400KiB")
        return ji.plan(lambda model, x: model.loss(x), model, optax.sgd(1), config, tokens)._facts

    few, many = plan(4), plan(9)
    assert many.stages > 2 * few.stages
    assert many.distinct_stages == few.distinct_stages
