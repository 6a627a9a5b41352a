"""`generate`, against transformers."""

import json
from collections import Counter
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import jinfinity as ji
from jinfinity.cli.main import main
from jinfinity.inference.decoding import Decoder
from jinfinity.inference.sampling import Detokenizer, Sampling
from jinfinity.inference.sparse import calibration, ffn
from jinfinity.models import from_pretrained, presets
from jinfinity.models.hf.tokenizer import Tokenizer
from support.hf_models import GPT2, LLAMA, logits_of, random_tensors, save

T5 = {"model_type": "t5", "vocab_size": 256, "d_model": 32, "d_kv": 4, "d_ff": 96, "num_layers": 2}
T5 |= {"num_heads": 4, "relative_attention_max_distance": 20, "decoder_start_token_id": 0}
PROMPTS = [[5, 9, 2, 7, 7, 30, 4], [8], [3, 11, 12]]
TOKENS = [4, 20, 6, 1, 9]


@pytest.fixture(scope="module")
def t5(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("t5"), T5, random_tensors(T5))
    (folder / "tokenizer.json").write_bytes(presets.byte_tokenizer()["tokenizer.json"])
    return folder


def logits_along(model, prompts, tokens, config=ji.Config(), feed=None):  # noqa: B008
    decoder, found = Decoder(model, prompts, len(tokens), config, feed), []
    for token in tokens:
        found.append(decoder.logits)
        decoder.append(np.full(len(prompts), token))
    decoder.close()
    return np.stack(found, 1), decoder.stream


@pytest.mark.parametrize(
    "config",
    [
        GPT2,
        LLAMA | {"model_type": "mistral", "sliding_window": 4},
        T5,
        pytest.param(
            T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False},
            marks=pytest.mark.exhaustive,
        ),
    ],
    ids=["gpt2", "mistral", "t5", "gated t5"],
)
def test_cached_logits_of_uneven_prompts_equal_pytorchs(config, tmp_path, torch, transformers):
    folder, tokens = save(tmp_path, config, random_tensors(config)), [4, 20, 6, 1, 9]
    kind = "Seq2SeqLM" if config["model_type"] == "t5" else "CausalLM"
    theirs = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(folder)
    ours, _ = logits_along(model := from_pretrained(folder), PROMPTS, tokens)
    for prompt, found in zip(PROMPTS, ours, strict=True):
        if kind == "CausalLM":
            wanted = theirs(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        else:
            source, target = torch.tensor([prompt]), torch.tensor([[0, *tokens[:-1]]])
            wanted = theirs(source, decoder_input_ids=target).logits[0]
        np.testing.assert_allclose(found, wanted.detach(), atol=1e-4)
    if kind != "CausalLM":
        graphdef, params = nnx.split(model)
        whole = nnx.merge(graphdef, jax.tree.map(jax.numpy.asarray, params))
        np.testing.assert_allclose(whole(source.numpy(), target.numpy())[0], found, atol=1e-4)


def test_a_cache_that_does_not_fit_the_device_stays_on_the_host(tmp_path):
    config = LLAMA | {"num_hidden_layers": 8, "max_position_embeddings": 256}
    model = from_pretrained(save(tmp_path, config, random_tensors(config)))
    prompts = np.random.default_rng(0).integers(30, size=(2, 100))
    budgets = ji.Config(device_memory=150_000, host_memory=400_000)
    found, stream = logits_along(model, prompts, [3, 4], budgets)
    wanted = logits_of(model, np.pad(prompts, [(0, 0), (0, 1)], constant_values=3))[:, -2:]
    np.testing.assert_allclose(found, wanted, atol=1e-4)
    stats = stream.stats()
    assert stats.steps > 3
    assert stats.device.peak_bytes <= 150_000 < 8 * 2 * 2 * 100 * 16 * 4
    assert stats.nvme.read_bytes > 0


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "mebibytes"),
    [
        ("openai-community/gpt2", 475),
        ("HuggingFaceTB/SmolLM2-135M", 257),
        ("google-t5/t5-small", 231),
    ],
)
def test_greedy_text_equals_pytorchs_in_a_third_of_the_weights(name, mebibytes, transformers):
    prompts = [
        "translate English to German: The house is small, and the garden is large.",
        "Gravity is",
    ]
    budgets = dict.fromkeys(("device_memory", "host_memory"), (mebibytes << 20) // 6)
    ours = ji.generate(name, prompts, ji.Config(**budgets), max_tokens=24)
    kind = "Seq2SeqLM" if "t5" in name else "CausalLM"
    theirs = getattr(transformers, f"AutoModelFor{kind}").from_pretrained(name).float()
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    for prompt, text in zip(prompts, ours, strict=True):
        tokens = theirs.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=24)
        whole = tokenizer.decode(
            tokens[0], skip_special_tokens=True, clean_up_tokenization_spaces=False
        )
        assert whole == prompt * (kind == "CausalLM") + text
        print(repr(text))


@pytest.mark.quick
def test_samples_follow_the_truncated_distribution():
    logits, sampling = np.log([0.05, 0.5, 0.15, 0.3]) * 2, Sampling(1, 2.0, 0.9, seed=0)
    counts = Counter(sampling.choose(logits, 0, step) for step in range(4000))
    shares = [counts[token] / 4000 for token in range(4)]
    np.testing.assert_allclose(shares, np.array([0, 0.5, 0.15, 0.3]) / 0.95, atol=0.025)
    assert not counts[0]


@pytest.mark.quick
def test_text_comes_in_whole_characters():
    tokenizer = Tokenizer(presets.byte_tokenizer()["tokenizer.json"], "")
    detokenizer = Detokenizer(tokenizer.decode, list("añadió 日本語".encode()))
    tokens = list("é a日".encode())
    pieces = [detokenizer.add([token], is_last=False) for token in tokens]
    assert pieces == ["", "é", " ", "a", "", "", "日"]
    assert detokenizer.add(list(b"\xffok"), is_last=True) == "\ufffdok"


def test_the_command_takes_an_export_or_a_checkpoint(job, capsys):
    assert main(["train", *job, "steps=60", "learning_rate=0.01"]) == 0
    capsys.readouterr()
    texts = set()
    for model in ("out/model", "out", "out/checkpoints/60"):
        assert main(["generate", f"model={model}", "prompt=Some no", "max_tokens=6"]) == 0
        texts.add(capsys.readouterr().out)
    tokens = list(b"Some no")
    for _ in range(6):
        tokens.append(
            int(logits_of(from_pretrained("out/model"), np.array([tokens]))[0, -1].argmax())
        )
    assert texts == {bytes(tokens[7:]).decode() + "\n"}
    Path("prompts").write_bytes(b"\xef\xbb\xbfSome no\r\n\r\n" + b"x" * 30)
    assert main(["generate", "model=out", "prompts=prompts", "max_tokens=6"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out.splitlines()[0]) + "\n" in texts
    assert "context of 32" in err


def test_rows_stop_at_their_end_token(tmp_path):
    model = from_pretrained(save(tmp_path, GPT2, random_tensors(GPT2)))
    free = ji.generate(model, PROMPTS, max_tokens=6, temperature=3.0)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [free[0][2]]}))
    ended = ji.generate(tmp_path, PROMPTS, max_tokens=6, temperature=3.0)
    assert ended == [x[: [*x, free[0][2]].index(free[0][2]) + 1] for x in free]
    assert ji.generate(model, PROMPTS[0], max_tokens=0) == ji.generate(model, []) == []


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        (["prompt="], "empty, and the model has no start token"),
        (["prompt=" + "x" * 32], "has 32 tokens, but the model's context is 32"),
        (["prompt=a", "top_p=0.5"], "Set temperature"),
        ([], "Give either prompt"),
        (["prompt=a", "sparse=folder"], "GELU, which is dense"),
    ],
)
def test_a_bad_request_is_explained(keys, words, micro, capsys):
    assert main(["generate", f"model={micro}", *keys]) == 1
    out, err = capsys.readouterr()
    assert not out
    assert words in err


@pytest.fixture(scope="module")
def dense_logits(t5):
    return logits_along(from_pretrained(t5), PROMPTS[:1], TOKENS)[0]


@pytest.mark.parametrize(("slots", "window"), [(7, None), (96, 2)])
def test_with_a_perfect_predictor_sparse_equals_dense(slots, window, t5, dense_logits, tmp_path):
    model = from_pretrained(t5)
    layers, shape = ffn.relu_layers(model)
    calibration.write_records(tmp_path / "records", layers, shape)
    wanted = [[] for _ in layers]

    def predict(layer, x):
        wanted[layer].append((x @ np.asarray(layers[layer][0]).T > 0).any(0))
        return wanted[layer][-1]

    sparse = ffn.Neurons(tmp_path / "records", shape, slots, predict)
    sparse.window = window
    found, _ = logits_along(model, PROMPTS[:1], TOKENS, feed=sparse.feed)
    sparse.close()
    np.testing.assert_allclose(found, dense_logits, atol=1e-4)
    if window:
        new = (
            x & ~np.any(xs[max(i - window, 0) : i], 0) for xs in wanted for i, x in enumerate(xs)
        )
        assert sparse.usage.read_bytes == sum(x.sum() for x in new) * 4096


def test_the_command_fits_predictors_for_one_model(t5, tmp_path, capsys):
    keys, out = [f"model={t5}", "prompt=Some notes", "max_tokens=8"], tmp_path / "sparse"
    assert main(["sparsify", f"model={t5}", f"out={out}", "tokens=512", "density=0.7"]) == 0
    prompt = list(b"Some notes")
    assert ji.generate(t5, prompt, max_tokens=8, sparse=out) == ji.generate(
        t5, prompt, max_tokens=8
    )
    other = save(tmp_path / "other", T5, {k: 2 * x for k, x in random_tensors(T5).items()})
    with pytest.raises(ji.Error, match="fitted to other weights"):
        ji.generate(other, prompt, sparse=out)
    (out / "neurons.bin").write_bytes(b"")
    assert main(["generate", *keys, f"sparse={out}"]) == 1
    assert "wrong size" in capsys.readouterr().err
