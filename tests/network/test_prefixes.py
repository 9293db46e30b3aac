"""Shared prefixes and skipped positions: the same scores from fewer tokens."""

import numpy as np
import pytest
import torch

import conceptlens as cl
from conceptlens.network.fast import prefixes
from tests.conformance.oracle import assert_explains, class_log_odds
from tests.conformance.test_transformers import (
    DECODERS,
    NO_SEGMENTS,
    TOKENS,
    built,
    text_model,
    transformers,
)

TEXT = "very good dog runs bad dog sleeps"
TEMPLATE = "{% for m in messages %}[CLS] {{ m.content }} [SEP] {% endfor %}[MASK] "
CHAT = transformers.BertTokenizer(
    vocab=NO_SEGMENTS.get_vocab(),
    model_input_names=NO_SEGMENTS.model_input_names,
    chat_template=TEMPLATE,
)


def tokens_run(model):
    counts = []
    embedding = model.get_input_embeddings()
    embedding.register_forward_pre_hook(lambda _, inputs: counts.append(inputs[0].numel()))
    return counts


def both_paths(model, x=TEXT, tokenizer=NO_SEGMENTS, **options):
    options = {"baseline": "remove", "target": 7, "tokenizer": tokenizer, **options}
    return [cl.explain(model, x, path=path, **options) for path in ("auto", "plain")]


def values(explanation):
    return (explanation.interactions or explanation.sampling).values


@pytest.mark.parametrize("target", [7, "dog runs dog"])
@pytest.mark.parametrize("baseline", ["remove", "mask"])
@pytest.mark.parametrize("name", [name for name in DECODERS if name != "bloom"])
def test_a_tree_of_prompts_gives_the_models_own_scores(name, baseline, target, monkeypatch):
    monkeypatch.setattr(prefixes, "_TOKENS_IN_A_CPU_PASS", 40)
    shared, plain = both_paths(text_model(name, "CausalLM")[0], baseline=baseline, target=target)
    assert (shared.path, plain.path, shared.notes) == ("shared", "plain", ())
    np.testing.assert_allclose(values(shared), values(plain), atol=1e-4)


def test_each_distinct_prefix_runs_once():
    model, _ = text_model("llama", "CausalLM")
    counts, text = tokens_run(model), "very good dog runs bad cat sleeps"
    cl.explain(model, text, tokenizer=NO_SEGMENTS, baseline="remove", target=7)
    # A word and a [SEP] for each mask; the two ends and at most four checks alone, of 9 tokens.
    assert 2 * 126 <= sum(counts) <= 2 * 128 + 6 * 9


def test_the_tree_that_chose_the_path_is_the_one_that_runs(monkeypatch):
    trees, build = [], prefixes.Tree.of
    monkeypatch.setattr(prefixes.Tree, "of", lambda *given: trees.append(given) or build(*given))
    shared, _ = both_paths(text_model("llama", "CausalLM")[0])
    assert shared.path == "shared" and len(trees) == 1


def test_a_long_fixed_prefix_runs_once_over_the_rounds_of_a_sampled_game():
    model, _ = text_model("llama", "CausalLM")
    words = [f"{a} {b}" for a in ("dog", "cat", "bad") for b in ("runs", "sleeps", "good")]
    text, counts = "very " * 400 + " [UNK] ".join(words), tokens_run(model)
    options = {"players": cl.Spans(words), "budget": 200, "tokenizer": NO_SEGMENTS, "target": 7}
    shared = cl.explain(model, text, **options)
    assert (shared.path, shared.method) == ("shared", "sampled")
    assert sum(counts) <= 200 * 28 + (1 + 2 + 4) * 430  # The prefix, the ends and the checks.
    plain = cl.explain(model, text, **options, path="plain")
    np.testing.assert_allclose(values(shared), values(plain), atol=1e-4)


GIVING_WAY = {
    "biases by distance": lambda: text_model("bloom", "CausalLM")[0],
    "local layers": lambda: built(
        "CausalLM",
        "gpt_neo",
        {**TOKENS, "hidden_size": 16},
        num_layers=1,
        num_heads=2,
        attention_types=[[["local"], 1]],
        window_size=200,
    ),
    "sliding window": lambda: text_model("mistral", "CausalLM", sliding_window=7)[0],
    "recurrent": lambda: built(
        "CausalLM", "mamba", {**TOKENS, "hidden_size": 8}, num_hidden_layers=1
    ),
}


@pytest.mark.parametrize("kind", GIVING_WAY)
def test_a_model_that_takes_no_tree_runs_plainly_with_a_note(kind):
    tried, plain = both_paths(GIVING_WAY[kind]())
    assert tried.path == "plain" and "No work was shared" in tried.notes[0]
    np.testing.assert_allclose(values(tried), values(plain), atol=1e-5)


def test_a_tree_shrinks_when_memory_runs_out():
    def cramped(module, inputs):
        if len(inputs[0]) == 1 and inputs[0].numel() > 30:
            raise torch.OutOfMemoryError

    model, _ = text_model("llama", "CausalLM")
    model.get_input_embeddings().register_forward_pre_hook(cramped)
    shared, plain = both_paths(model)
    assert shared.path == "shared"
    np.testing.assert_allclose(values(shared), values(plain), atol=1e-4)


def test_sources_in_a_chat_are_deleted_before_the_template():
    model, _ = text_model("llama", "CausalLM")
    sources = ["cat sleeps", "very good", "dog runs", "bad bad"]

    def messages(present):
        a, b, c, d = (source * bool(kept) for source, kept in zip(sources, present, strict=True))
        return [
            {"role": "system", "content": f"{b} cat {d}"},
            {"role": "user", "content": f"{c} {a}"},
        ]

    def score(present):
        encoded = CHAT.apply_chat_template(messages(present), return_dict=True, return_tensors="pt")
        return class_log_odds(model(**encoded).logits[:, -1], 5)

    found = cl.explain(
        model, messages([1] * 4), players=cl.Spans(sources), target="dog", tokenizer=CHAT
    )
    assert (found.players, found.path) == (tuple(sources), "shared")
    assert_explains(found, score)
    assert "very good" in cl.report(found).html


@pytest.mark.parametrize(
    ("spans", "tokenizer", "message"),
    [
        (["fox"], CHAT, "occurs 0 times"),
        (["dog"], CHAT, "occurs 2 times"),
        (["good dog", "dog runs"], CHAT, "overlaps"),
        (["runs"], NO_SEGMENTS, "no chat template"),
    ],
)
def test_bad_spans_and_chats_are_named(spans, tokenizer, message):
    model, chat = text_model("llama", "CausalLM")[0], [{"role": "user", "content": TEXT}]
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.explain(model, chat, players=cl.Spans(spans), tokenizer=tokenizer)


@pytest.mark.parametrize("baseline", ["mask", "remove"])
@pytest.mark.parametrize(
    ("name", "last"),
    [("bert", "bert.encoder.layer.1.output.dense"), ("llama", "model.layers.1.mlp.up_proj")],
)
def test_the_last_block_runs_only_at_the_position_that_is_read(name, last, baseline):
    model, tokenizer = text_model(name, hidden_size=64, initializer_range=0.1)
    skipped = []
    model.get_submodule(last).register_forward_hook(
        lambda module, inputs, output: skipped.append(output[..., 0].isnan().sum().item())
    )
    fast, plain = both_paths(model, f"{TEXT} cat", tokenizer, baseline=baseline, target=1)
    assert sum(skipped) >= 254 * 5 and fast.notes == ()
    np.testing.assert_allclose(values(fast), values(plain), atol=1e-4)


def test_a_position_that_only_some_masks_read_is_not_skipped():
    class Sometimes(torch.nn.Linear):
        def forward(self, x):
            states = super().forward(x)[..., 0]
            return torch.where(x[:, 3:6, 0].eq(0).all(dim=1), states[:, 1], states[:, 0])

    torch.manual_seed(0)
    model, x = Sometimes(64, 2), torch.randn(8, 64)
    found = cl.explain(model, x, players=cl.Windows(8, time_axis=0), baseline=0)
    assert_explains(found, lambda present: model((x * torch.tensor(present)[:, None])[None])[0])
