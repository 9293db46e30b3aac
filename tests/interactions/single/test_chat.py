"""Chats and sentences: their players, their default target, their words and their command."""

import json

import numpy as np
import pytest
import torch

import conceptlens as cl
from tests.conformance.oracle import assert_explains
from tests.conformance.test_transformers import NO_SEGMENTS, text_model, transformers
from tests.literal import all_coalitions

SOURCES = ["dog runs", "cat sleeps", "very bad"]
CHAT = [
    {"role": "system", "content": "good"},
    {"role": "user", "content": f"{' '.join(SOURCES)} good good"},
]
REVIEW = "Dr. Lee liked it. The plot was thin!\n\nStill, we stayed until 9.30 p.m. that day."


@pytest.fixture(scope="module")
def writer():
    tokenizer = transformers.BertTokenizer(
        vocab=NO_SEGMENTS.get_vocab(), model_input_names=NO_SEGMENTS.model_input_names
    )
    tokenizer.chat_template = "[CLS]{% for m in messages %} {{ m.content }} [SEP]{% endfor %}"
    return cl.ModelBundle(model=text_model("llama", "CausalLM")[0], name="w", tokenizer=tokenizer)


def steps(writer, mask, answer):
    """Each token's log-probability, from one pass on the chat with sources deleted."""
    kept = " ".join(np.array(SOURCES)[np.array(mask)])
    text = f"[CLS] good [SEP] {kept} good good [SEP] {answer}"
    tokens = writer.tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
    chances = writer.model(tokens).logits[0, :-1].double().log_softmax(dim=1)
    return chances.gather(1, tokens[0, 1:, None])[-len(answer.split()) :, 0].detach()


def test_each_word_of_the_answer_has_the_values_of_its_own_game(writer):
    e = cl.explain(
        writer, CHAT, players=cl.Spans(SOURCES), target="cat very good", score="log_probability"
    )
    assert e.players == tuple(SOURCES)
    assert_explains(e, lambda mask: steps(writer, mask, "cat very good").sum())
    assert e.answer.words == ("cat", " very", " good")
    table = np.array([steps(writer, mask, "cat very good") for mask in all_coalitions(3)])
    for word, values in enumerate(table.T):
        game = cl.harsanyi(values, players=SOURCES)
        np.testing.assert_allclose(e.answer.effects[word], game.shapley(), atol=1e-4)
        assert e.answer.pairs[word, 2, 0] == pytest.approx(game.index("SII")[0, 2], abs=1e-4)


def test_the_default_target_is_the_greedy_reply(writer):
    tokens = writer.tokenizer.apply_chat_template(CHAT, return_dict=True)["input_ids"]
    said = []
    while len(said) < 64 and 3 not in said:
        said.append(int(writer.model(torch.tensor([tokens + said])).logits[0, -1].argmax()))
    e = cl.explain(writer, CHAT, players=cl.Spans(SOURCES))
    assert e.target_name == writer.tokenizer.decode([k for k in said if k != 3] or said)


def test_the_template_gives_no_players_and_its_opening_is_not_doubled(writer):
    by_words = cl.explain(writer, CHAT, target="cat", score="logit")
    written = writer.tokenizer.apply_chat_template(CHAT, tokenize=False)
    as_text = cl.explain(writer, written, target=6, score="logit", baseline="remove")
    assert as_text.players == by_words.players and "[SEP]" not in "".join(as_text.players)
    np.testing.assert_allclose(as_text.interactions.values, by_words.interactions.values, atol=1e-4)


def test_an_unlikely_answer_is_named(writer):
    def notes(target):
        return " ".join(cl.explain(writer, CHAT, players=cl.Spans(SOURCES), target=target).notes)

    def rule_out_cat(module, arguments, logits):
        return logits - 20 * (torch.arange(logits.shape[-1]) == 6)

    assert "unlikely" not in notes(None)
    with writer.model.lm_head.register_forward_hook(rule_out_cat):
        assert "very unlikely: it gives “cat”" in notes("cat")
        assert "very unlikely: it gives “cat”" in notes("dog cat")


def test_having_any_text_at_all_is_no_headline():
    def model(texts):
        return [9.0 * bool(text.strip()) + 4 * ("Two" in text) for text in texts]

    e = cl.explain(model, "One is. Two is. Three is. Four is. Five is.", players=cl.Sentences())
    assert e.summary().startswith("The score needs sentence 2, and no other")


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        (lambda t: "Lee" in t, "The score needs sentence 1, and no other sentence"),
        (lambda t: "Lee" in t or "day" in t, "Either sentence 1 or sentence 3 suffices"),
        (lambda t: "Lee" in t and "plot" in t, "The score needs sentences 1 and 2 together"),
        (lambda t: "plot" not in t, "The score needs sentence 2, and no other sentence"),
    ],
)
def test_sentences_are_deleted_whole_and_their_rule_is_put_in_words(rule, said):
    e = cl.explain(lambda texts: [3.0 * rule(t) for t in texts], REVIEW, players=cl.Sentences())
    assert e.players == (
        "Dr. Lee liked it.",
        "The plot was thin!",
        "Still, we stayed until 9.30 p.m. that day.",
    )
    assert e.summary().startswith(said) and said in cl.report(e).html


@pytest.fixture
def folder(writer, tmp_path):
    for part in (writer.model, writer.tokenizer):
        part.save_pretrained(tmp_path / "writer")
    return tmp_path / "writer"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_reads_a_chat_and_its_sources(command, writer, folder, tmp_path, encoding):
    (tmp_path / "chat.json").write_text(json.dumps({"messages": CHAT}), encoding=encoding)
    flags = ["--chat", "chat.json", "--target", "cat good"]
    for k, source in enumerate(SOURCES):
        (tmp_path / f"{k}.txt").write_text(f"{source}\r\n", encoding=encoding)
        flags += ["--source", f"{k}.txt"]
    found = json.loads(command("explain", folder, *flags, "--json").out)
    expected = steps(writer, [True] * 3, "cat good").sum().exp().logit().item()
    assert (found["players"], found["prediction"]) == (SOURCES, pytest.approx(expected, abs=1e-4))
    (tmp_path / "0.txt").write_text("dog sleeps")
    assert "0.txt is not in the messages" in command("explain", folder, *flags).err
    (tmp_path / "chat.json").write_text("user: hello")
    assert "not JSON" in command("explain", folder, *flags).err


def test_a_long_text_is_explained_by_sentences_and_then_by_words(command, tmp_path):
    code = "def build():\n    return lambda texts: [2.0 * ('not bad' in t) for t in texts]\n"
    (tmp_path / "m.py").write_text(code)
    filler = [
        f"Scene {k} went on for a very long time and then it ended at last." for k in range(4)
    ]
    text = " ".join([*filler[:2], "It was not bad.", *filler[2:]])
    found = json.loads(command("explain", "m.py:build", "--text", text, "--json").out)
    assert [each["players"] for each in found["concepts"]] == [["It was not bad."]]
    assert [each["players"] for each in found["closer_look"]["concepts"]] == [["not", "bad"]]

    e = cl.explain("m.py:build", text, players="auto")
    assert (e.summary(), e.closer_look.summary()) == (
        found["summary"],
        found["closer_look"]["summary"],
    )
    by_words = cl.explain("m.py:build", " ".join(filler[:3]), method="sampled", budget=400)
    assert by_words.players[0] == "Scene" and by_words.closer_look is None
    short = cl.explain("m.py:build", "It was not bad", players="auto")
    assert short.players == ("It", "was", "not", "bad") and short.closer_look is None
    assert cl.explain_many("m.py:build", [text], players="auto")[0].players == e.players


def test_the_causal_command_swaps_whole_words_and_keeps_capitals(command, tmp_path):
    code = (
        "def build():\n    return lambda ts: [t.count('She') + 10.0 * t.count('her ') for t in ts]"
    )
    (tmp_path / "m.py").write_text(code)
    (tmp_path / "t.txt").write_text("He sold his car.\nShe left the hissing shed.\nNobody came.\n")
    flags = ["--inputs", "t.txt", "--swap", "he,his", "--swap", "she,her", "--json"]
    found = json.loads(command("causal", "m.py:build", *flags).out)
    assert found["rows"][0]["effect"] == (11 + 1) / 2 and found["inputs"] == 2
    assert "at least two words" in command("causal", "m.py:build", *flags[:4]).err


@pytest.mark.parametrize(
    "sentences",
    [
        ["I was sad :( It broke.", "I sent it back.", "Now happy ;-) Thanks."],
        ['It is 5" wide.', "It broke.", 'The other is 6" wide.'],
        ["'Tis good.", "I don't.", "'Em dogs' bowls are red.", "She said 'yes.'", "Fine."],
        ['He said "Stop! Now!" and left.', "It works (see p. 2. It is short) well."],
    ],
)
def test_marks_that_quote_nothing_hold_no_sentences_together(sentences):
    e = cl.explain(lambda texts: list(map(len, texts)), " ".join(sentences), players=cl.Sentences())
    assert list(e.players) == sentences
