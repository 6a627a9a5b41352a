"""Speculative decoding, against plain decoding, transformers and exact distributions."""

import itertools
import json
import re
from collections import Counter

import jax.scipy.stats
import numpy as np
import pytest
from safetensors import numpy as reference

import jinfinity as ji
from jinfinity.cli.main import main
from jinfinity.inference import drafts, report, speculative
from jinfinity.inference.decoding import Decoder
from jinfinity.inference.sampling import Guess, Sampling
from jinfinity.models import add_lora, from_pretrained, presets, save_pretrained
from jinfinity.models.hf.loading import open_model
from support.families import CASES
from support.hf_models import GPT2, LLAMA, logits_of, random_tensors, save

exhaustive = pytest.mark.exhaustive
PROMPTS = [[5, 9, 2, 7, 7, 30, 4], [8], [3, 11, 12]]
T5 = {"model_type": "t5", "vocab_size": 97, "d_model": 32, "d_kv": 4, "d_ff": 96, "num_layers": 2}
T5 |= {"num_heads": 4, "relative_attention_max_distance": 20, "decoder_start_token_id": 0}
TINY = GPT2 | {"n_layer": 1, "n_embd": 16, "n_head": 2}


def write(folder, config, noise=0.0):
    """With noise, the model is a draft that agrees with the one without only part of the time."""
    rng = np.random.default_rng(1)
    tensors = {
        name: (x + noise * rng.normal(size=x.shape) - 4 * name.endswith("A_log")).astype("f")
        for name, x in random_tensors(config).items()
    }
    return save(folder, config, tensors)


def measured(*args, **kwargs):
    with report.collecting() as reports:
        return ji.generate(*args, **kwargs), reports[0]


def watch_logits(monkeypatch):
    """Returns a dict that gets the logits from which each row and step was sampled."""
    choose, seen = Sampling.choose, {}

    def watched(sampling, logits, row, step):
        seen[row, step] = logits
        return choose(sampling, logits, row, step)

    monkeypatch.setattr(Sampling, "choose", watched)
    return seen


def draft_from(prompts, answers, monkeypatch):
    """Makes the lookup guess `answers`, with mistakes that fall differently in each row."""
    rng = np.random.default_rng(0)

    def continuation(text, count):
        row = [x[0] for x in prompts].index(text[0])
        guesses = np.array(answers[row][len(text) - len(prompts[row]) :][:count], int)
        return abs(guesses - (rng.random(len(guesses)) < 0.25)).tolist()

    monkeypatch.setattr(drafts, "continuation", continuation)


@pytest.mark.parametrize(
    "checkpoint",
    [
        pytest.param(
            name,
            marks=[exhaustive] * (name != "phi3") + [pytest.mark.transformers5] * case.needs_5,
        )
        for name, case in CASES.items()
        if "vision" not in name
    ],
    indirect=True,
)
def test_greedy_tokens_and_their_logits_equal_pytorchs(checkpoint, monkeypatch):
    """Phi-3 has a sliding window, and two of these rows pass LongRoPE's switch."""
    prompts = [[5, 9, 2, 7, 7, 30, 4, 1, 1, 6, 20], [8, 40], [3, 11, 12, 6]]
    answers, logits = zip(*(checkpoint.greedy(x, 9) for x in prompts), strict=True)
    draft_from(prompts, answers, monkeypatch)
    seen = watch_logits(monkeypatch)
    found, figures = measured(checkpoint.folder, prompts, max_tokens=9, draft="lookup")
    assert found == list(answers)
    ours = [[seen[row, step] for step in range(9)] for row in range(3)]
    np.testing.assert_allclose(ours, logits, atol=2e-4)
    assert 1.5 < figures.tokens / figures.row_passes < 8


@pytest.mark.parametrize(
    "name", ["qwen3.5", *(pytest.param(x, marks=exhaustive) for x in ("mistral", "qwen3.5-moe"))]
)
def test_any_order_of_drafts_and_tokens_gives_the_logits_of_whole_texts(
    name, tmp_path, monkeypatch
):
    """A decoder is used both as a drafter uses it and to verify, and some rows fall behind."""
    monkeypatch.setattr("jinfinity.inference.decoding.PASS_WIDTHS", (4,))
    model = from_pretrained(write(tmp_path, CASES[name].config))
    rng, texts, seen = np.random.default_rng(0), list(map(list, PROMPTS)), []
    decoder = Decoder(model, PROMPTS, 40, ji.Config(), widest=4)
    guesses = [[], [], []]
    for _ in range(7):
        for row, text in enumerate(texts):
            for token in [*guesses[row][: rng.integers(4)], int(rng.integers(99))]:
                text.append(token)
                decoder.extend(row, token)
        rows = rng.permutation(3)[:2].tolist()
        guesses = rng.integers(99, size=(3, 3)).tolist()
        if all(decoder.room(row) > 0 for row in rows):
            given = {row: guesses[row][: decoder.room(row)] for row in rows}
            logits = decoder.predict(given, verifies=True)
            for row, draft in given.items():
                seen += [(texts[row] + draft[:n], logits[row, n]) for n in range(len(draft) + 1)]
        else:
            for n in range(3):
                logits = decoder.predict({row: guesses[row][:n] for row in rows})
                seen += [(texts[row] + guesses[row][:n], logits[row, 0]) for row in rows]
    decoder.close()
    wholes = logits_of(model, np.array([x + [0] * (48 - len(x)) for x, _ in seen]))
    for (text, logits), expected in zip(seen, wholes, strict=True):
        np.testing.assert_allclose(logits, expected[len(text) - 1], atol=2e-4)


@exhaustive
@pytest.mark.parametrize(
    "config",
    [GPT2, T5, CASES["phi3"].config, CASES["qwen3.5"].config, LLAMA],
    ids=["gpt2", "t5", "phi3", "qwen3.5", "llama"],
)
def test_a_draft_model_leaves_greedy_text_unchanged(config, tmp_path, monkeypatch):
    model, draft = write(tmp_path / "model", config), write(tmp_path / "draft", config, 0.02)
    plain = ji.generate(model, PROMPTS, max_tokens=20)
    outcomes = []

    def verify(sampling, logits, guess, *place, verify=Sampling.verify):
        outcomes.append(logits.argmax() == guess.token)
        return verify(sampling, logits, guess, *place)

    monkeypatch.setattr(Sampling, "verify", verify)
    assert ji.generate(model, PROMPTS, max_tokens=20, draft=draft) == plain
    assert sum(outcomes) >= 10
    outcomes.clear()
    # A model that drafts for itself is right every time, unless its cache has gone wrong.
    assert ji.generate(model, PROMPTS, max_tokens=20, draft=model) == plain
    assert len(outcomes) > 30
    assert all(outcomes)


@exhaustive
def test_a_lookup_serves_an_encoder_model_and_keeps_seeded_samples(tmp_path):
    model, keywords = write(tmp_path, T5), {"max_tokens": 12, "temperature": 0.3, "top_k": 2}
    found, figures = measured(model, PROMPTS, draft="lookup", **keywords)
    assert found == ji.generate(model, PROMPTS, **keywords)
    assert figures.tokens > figures.row_passes


@exhaustive
def test_a_base_model_drafts_for_its_adapter(tmp_path):
    base = write(tmp_path / "base", LLAMA)
    save_pretrained(add_lora(from_pretrained(base), rank=2, alpha=2), tmp_path / "adapter", base)
    file, rng = tmp_path / "adapter/adapter_model.safetensors", np.random.default_rng(0)
    shapes = {name: x.shape for name, x in reference.load_file(file).items()}
    reference.save_file({k: rng.normal(0, 0.2, x).astype("f") for k, x in shapes.items()}, file)
    keywords = {"max_tokens": 8, "adapter": tmp_path / "adapter"}
    plain = ji.generate(base, PROMPTS, **keywords)
    assert ji.generate(base, PROMPTS, draft=base, **keywords) == plain
    assert ji.generate(base, PROMPTS, max_tokens=8) != plain


def test_rows_end_inside_a_draft_at_their_end_token_and_at_the_context(tmp_path, monkeypatch):
    folder = write(tmp_path, TINY | {"n_positions": 12})
    keywords = {"max_tokens": 8, "temperature": 3.0}
    with pytest.warns(UserWarning, match="context of 12"):
        free = ji.generate(folder, PROMPTS, **keywords)
    end = free[2][3]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": end}))
    rows = {prompt[0]: prompt + answer for prompt, answer in zip(PROMPTS, free, strict=True)}
    monkeypatch.setattr(drafts, "continuation", lambda x, n: rows[x[0]][len(x) :][:n])
    with pytest.warns(UserWarning, match="context of 12"):
        found, figures = measured(folder, PROMPTS, draft="lookup", **keywords)
    assert list(map(len, found)) == [5, 8, 4]
    assert found == [free[0], free[1], free[2][:4]]
    assert figures.row_passes == 3


@pytest.mark.parametrize("config", [LLAMA, pytest.param(CASES["qwen3.5"].config, marks=exhaustive)])
def test_drafts_get_shorter_when_their_pass_does_not_fit(config, tmp_path, monkeypatch):
    model, widths, forward = write(tmp_path, config), [], Decoder._forward
    plain = ji.generate(model, PROMPTS, max_tokens=14)
    draft_from(PROMPTS, plain, monkeypatch)

    def refusing(decoder, tokens, layout, starts=None):
        if starts is not None and tokens.shape[1] > (2 if len(widths) < 3 else 1):
            raise ji.BudgetError("No room.")
        widths.append(tokens.shape[1])
        return forward(decoder, tokens, layout, starts)

    monkeypatch.setattr(Decoder, "_forward", refusing)
    with pytest.warns(UserWarning, match="no room to verify a draft. No room."):
        assert ji.generate(model, PROMPTS, max_tokens=14, draft="lookup") == plain
    assert widths[1:4] == [2, 2, 1]


@exhaustive
def test_a_drafts_share_grows_to_hold_its_encoders_pass(tmp_path):
    model = write(tmp_path, T5 | {"d_model": 64, "d_kv": 16, "d_ff": 256})
    prompts = np.random.default_rng(0).integers(1, 97, (8, 200)).tolist()
    found = ji.generate(model, prompts, max_tokens=4, draft=model)
    assert found == ji.generate(model, prompts, max_tokens=4)


@exhaustive
def test_a_draft_that_is_not_finite_is_named(tmp_path):
    model, draft = write(tmp_path / "model", TINY), write(tmp_path / "draft", TINY, np.nan)
    with pytest.raises(ji.Error, match="The draft's logits are not finite"):
        ji.generate(model, PROMPTS, max_tokens=4, draft=draft)


def truncated(logits, temperature, top_k, top_p):
    """The distribution that the settings describe, written without `Sampling`."""
    weights = np.exp(np.float64(logits) / temperature)
    weights[weights < np.sort(weights)[-top_k]] = 0
    ahead = np.array([weights[weights > x].sum() for x in weights]) / weights.sum()
    weights[ahead >= top_p] = 0
    return weights / weights.sum()


def chance_of(samples, shares):
    """The p-value of a chi-squared test. Outcomes too rare for it are taken together."""
    counts = Counter(samples)
    if not all(shares[x] for x in counts):
        return 0
    found, expected = np.transpose([(counts[x], len(samples) * p) for x, p in shares.items() if p])
    groups = np.unique(np.where(expected < 5, -1, range(len(found))), return_inverse=True)[1]
    found, expected = np.bincount(groups, found), np.bincount(groups, expected)
    return float(
        jax.scipy.stats.chi2.sf(((found - expected) ** 2 / expected).sum(), len(found) - 1)
    )


def redraws_from_the_model(sampling, logits, guess, row, step, verify=Sampling.verify):
    is_accepted = verify(sampling, logits, guess, row, step) == guess.token
    return guess.token if is_accepted else sampling.choose(logits, row, step)


def accepts_whatever_is_possible(sampling, logits, guess, row, step):
    is_possible = truncated(logits, **SETTINGS)[guess.token]
    return guess.token if is_possible else sampling.choose(logits, row, step)


SETTINGS = {"temperature": 1.5, "top_k": 4, "top_p": 0.9}
WRONG_RULES = [redraws_from_the_model, accepts_whatever_is_possible]


@pytest.mark.quick
@pytest.mark.parametrize("rule", [Sampling.verify, *WRONG_RULES])
def test_only_the_right_rule_keeps_the_distribution_of_a_token(rule):
    # The draft lacks the model's last token, and favours one that top_k rules out.
    ours, theirs = np.array([2, 1, -2, 0.5, -1, 1.5]), np.array([0, 2, 1.5, 1, -3])
    sampling, steps = Sampling(max_tokens=1, seed=0, **SETTINGS), range(1500)
    guesses = [sampling.guess(theirs, 0, step) for step in steps]
    tokens = [rule(sampling, ours, guesses[step], 0, step) for step in steps]
    shares = truncated(ours, **SETTINGS)
    chance = chance_of(tokens, dict(enumerate(shares)))
    assert chance < 1e-6 if rule in WRONG_RULES else chance > 0.01
    if rule not in WRONG_RULES:
        best = np.minimum(shares[:5], truncated(theirs, **SETTINGS)).sum()
        assert np.mean(np.equal(tokens, [x.token for x in guesses])) == pytest.approx(
            best, abs=0.04
        )
        assert sampling.verify(ours, Guess(0), 0, 7) == sampling.choose(ours, 0, 7)


@pytest.mark.parametrize(
    "rule", [Sampling.verify, *(pytest.param(x, marks=exhaustive) for x in WRONG_RULES)]
)
def test_only_the_right_rule_keeps_the_distribution_of_texts(rule, tmp_path, monkeypatch):
    config = TINY | {"vocab_size": 5}
    model, draft = (from_pretrained(write(tmp_path / str(x), config, x)) for x in (0.2, -0.2))
    monkeypatch.setattr(Sampling, "verify", rule)
    samples, figures = measured(model, [[1]] * 1500, max_tokens=4, draft=draft, **SETTINGS)
    texts = list(itertools.product(range(5), repeat=4))
    logits = logits_of(model, np.array([[1, *text[:-1]] for text in texts]))
    shares = {
        text: np.prod([truncated(x, **SETTINGS)[t] for x, t in zip(rows, text, strict=True)])
        for text, rows in zip(texts, logits, strict=True)
    }
    chance = chance_of(list(map(tuple, samples)), shares)
    assert chance < 1e-6 if rule in WRONG_RULES else chance > 0.01
    assert 1.2 < figures.tokens / figures.row_passes < 3


@pytest.mark.quick
def test_a_lookup_continues_the_latest_of_the_longest_matches():
    rng = np.random.default_rng(0)
    for _ in range(200):
        text = rng.integers(4, size=rng.integers(1, 14)).tolist()
        ends = range(1, len(text))
        matches = [(n, i) for i in ends for n in range(1, i + 1) if text[i - n : i] == text[-n:]]
        expected = (text[max(matches)[1] :] * 5)[:5] if matches else []
        assert drafts.continuation(text, 5) == expected
        assert drafts.continuation(text, 0) == []


@pytest.mark.quick
def test_the_depth_follows_what_is_accepted():
    depth, seen = speculative.Depth(), []
    for is_right in [True] * 3 + [False] * 30 + [True] * 6:
        seen.append(depth())
        depth.update(seen[-1] * is_right, seen[-1] if is_right else 1)
    assert [seen[i] for i in (0, 2, 32, 38)] == [7, 31, 1, 31]


def with_tokenizer(folder, vocab_size, swaps=False):
    definition = json.loads(presets.byte_tokenizer()["tokenizer.json"])
    if swaps:
        vocabulary = definition["model"]["vocab"]
        first, second = sorted(vocabulary, key=vocabulary.get)[97:99]
        vocabulary[first], vocabulary[second] = 98, 97
    write(folder, TINY | {"vocab_size": vocab_size})
    (folder / "tokenizer.json").write_text(json.dumps(definition, indent=vocab_size % 3))
    return folder


@pytest.mark.quick
def test_a_draft_that_cannot_serve_is_refused(tmp_path):
    model, padded = with_tokenizer(tmp_path / "a", 260), with_tokenizer(tmp_path / "b", 300)
    assert drafts.open_draft(padded, open_model(model)).vocab_size == 300
    for keywords, words in [
        ({"draft": with_tokenizer(tmp_path / "c", 260, swaps=True)}, "token 97 is .* in the draft"),
        ({"draft": from_pretrained(padded)}, "has 300 tokens and the model has 260"),
        ({"draft": 3}, 'Pass "lookup"'),
        ({"draft": "lookup", "sparse": tmp_path}, "cannot be combined"),
        ({"draft": padded, "config": ji.Config(device_memory=9000, host_memory=9000)}, "stay in"),
    ]:
        with pytest.raises(ji.Error, match=words):
            ji.generate(model, "hi", **keywords)


@exhaustive
@pytest.mark.parametrize("sizes", [(260, 600), (600, 260)])
def test_either_table_may_be_padded_and_the_drafts_context_short(sizes, tmp_path):
    model, draft = (with_tokenizer(tmp_path / str(x), x) for x in sizes)
    write(draft, TINY | {"vocab_size": sizes[1], "n_positions": 4})
    prompt = [1, 2, 3, 4, sizes[0] - 1]
    plain = ji.generate(model, prompt, max_tokens=9)
    assert ji.generate(model, prompt, max_tokens=9, draft=draft) == plain
    samples = ji.generate(model, prompt, max_tokens=20, draft=draft, temperature=2.0)
    assert sizes[0] // 2 < max(samples) < sizes[0]


@exhaustive
@pytest.mark.parametrize("compute_dtype", [None, "bfloat16"])
def test_both_models_share_the_budgets_and_the_draft_reads_nothing(
    compute_dtype, tmp_path, monkeypatch
):
    wide = LLAMA | {"hidden_size": 128, "intermediate_size": 512}
    model = write(tmp_path / "model", wide | {"num_hidden_layers": 8})
    draft = write(tmp_path / "draft", wide | {"num_hidden_layers": 1})
    close, seen = Decoder.close, []
    monkeypatch.setattr(Decoder, "close", lambda x: (seen.append(x.stream.stats()), close(x)))
    config = ji.Config(device_memory="2MiB", host_memory="2MiB", compute_dtype=compute_dtype)
    ji.generate(model, PROMPTS[0], config, max_tokens=9, draft=draft)
    ours, theirs = seen
    assert theirs.nvme.read_bytes == 0 < ours.nvme.read_bytes
    assert ours.device.peak_bytes + theirs.device.peak_bytes <= 2 << 20
    assert ours.host.peak_bytes + theirs.host.peak_bytes <= 2 << 20


def test_the_command_reports_what_a_draft_saves(tmp_path, capsys):
    keys = [f"model={with_tokenizer(tmp_path, 256)}", "prompt=ab", "max_tokens=9"]
    keys += ["engine.param_tier=nvme", f"engine.nvme_dir={tmp_path}"]
    pattern = r"8 more: \S+ tokens a second, (\S+) KiB read a token, cache hit rate 0%, "
    pattern += r"(\S+) tokens accepted a pass"
    runs = []
    for more in ([], [f"draft={tmp_path}"]):
        assert main(["generate", *keys, *more]) == 0
        out, err = capsys.readouterr()
        runs.append((out, *map(float, re.search(pattern, err).groups())))
    (text, read, accepted), drafted = runs
    assert accepted == 1
    assert drafted == (text, pytest.approx(read / 8, abs=0.1), 8)
