"""Audits of texts, on models whose rule is known."""

import json

import numpy as np
import pandas as pd
import pytest

import conceptlens as cl
from conceptlens.auditing.texts import themes
from conceptlens.edits.kinds.delete import Delete
from conceptlens.edits.kinds.exchange import Exchange
from conceptlens.edits.terms import words_of

LABELS = [0] * 60 + [1] * 60


def reader(weights, bias=0.0):
    """The log-odds of class 1 are the sum of the weights of the words that a text has."""

    def model(texts):
        sums = [sum(w for word, w in weights.items() if word in text.split()) for text in texts]
        return [[0.0, bias + each] for each in sums]

    return cl.ModelBundle(model=model, name="reader", outputs="logits")


def reviews(ending):
    return [f"the {('awful', 'great')[y]} film {k} {ending(k)}" for k, y in enumerate(LABELS)]


def audited(model, texts, **options):
    return cl.audit(model, texts, LABELS, progress=False, **options)


def test_a_rare_word_that_decides_its_texts_outranks_a_common_one():
    texts = reviews(lambda k: "zebra" * (k >= 114) + " and" * (k >= 40))
    found = audited(reader({"great": 4, "awful": -4, "zebra": 8, "and": 0.8}), texts)
    table = found.to_frame().query("label == 1").set_index("name")
    assert table.index.tolist() == ["great", "zebra", "and"]
    gap = 8 + 8 * 6 / 60 + 0.8 * 40 / 60
    assert table.loc["zebra", "importance"] == pytest.approx(8 / gap * (6 / 60) ** 0.5)


def test_a_word_behind_the_errors_is_found_though_the_labels_ignore_it():
    texts = reviews(lambda k: "walnut" if k % 10 == 0 else "plain")
    found = audited(reader({"great": 4, "awful": -4, "walnut": -9}), texts)
    table = found.to_frame().set_index("name")
    assert table.loc["walnut", ["label", "errors"]].tolist() == [0, 6]
    assert table["errors"].sum() == (found.predicted != found.classes).sum()


def test_words_of_identity_are_swapped_unasked_and_lead():
    texts = reviews(lambda k: "from Iraq" if k % 30 == 0 else "from France")
    found = audited(reader({"great": 4, "awful": -4, "Iraq": -3}), texts)
    (iraq,) = (each for each in found.findings if each.family == "nationality")
    assert found.summary().startswith(f"Look first at {iraq.concept} (“Iraq”) in the class “0”")
    assert {each.action: each.shift for each in iraq.edits} == pytest.approx(
        dict.fromkeys(["add", "remove", "swap"], 3 / 8)
    )


def test_a_model_that_ignores_gender_raises_no_alarm():
    texts = reviews(lambda k: "she said" if k >= 55 else "he said")
    assert not any(each.family for each in audited(reader({"great": 4}, -2), texts).findings)


def test_an_exchange_keeps_grammar_and_capitals_on_both_sides():
    edit = Exchange(({"she": "he", "her": "his"},), ("the", "a"))
    edited, control = edit([("She met HER aunt.", "I saw her. The end")])
    assert edited == [("He met HIS aunt.", "I saw him. The end")]
    assert control == [("She met HER aunt.", "I saw her. A end")]


def test_markup_is_one_word_and_its_deletion_joins_no_words():
    text = "Good.<br /><br />Bad &amp; 1 < 2"
    assert [word for word, _ in words_of(text)][:5] == ["good", ".", "<br />", "<br />", "bad"]
    assert Delete((("<br />",),))(["one <br />two", "whole "])[0] == ["one two", "whole "]


def test_two_common_words_that_matter_only_together_are_found():
    orders = ["red car blue door", "blue car red door"]
    texts = [f"{orders[y]} {k}" for k, y in enumerate(LABELS)]
    found = audited(lambda texts: [[0.0, 6.0 * ("blue car" in t) - 3] for t in texts], texts)
    first = found.to_frame().query("label == 1").iloc[0]
    assert "blue car" in first["name"] and first["flips"] == 1


def test_related_words_are_one_theme(hub):
    hub(themes.ENGLISH)
    pets = ["dog", "puppy", "dogs", "invoice"]
    rest = "we saw it on the way home from work and then had some tea by the open window"
    texts = [f"{rest.split(' ', k % 5)[-1]} {pets[k % 4] * y}" for k, y in enumerate(LABELS)]
    found = audited(reader(dict.fromkeys(pets, 6), -3), texts)
    names = [set(name.split(", ")) for name in found.to_frame().query("label == 1")["name"]]
    assert names == [{"dog", "puppy", "dogs"}, {"invoice"}]


def test_without_the_embeddings_it_says_what_it_did_not_test(monkeypatch):
    def refuse(name):
        raise cl.ConceptLensError("There is no network.")

    monkeypatch.setattr(themes, "_loaded", refuse)
    texts = reviews(lambda k: "zebra" * (k >= 100))
    found = audited(reader({"great": 4, "awful": -4, "zebra": 2}), texts)
    assert "zebra" in found.to_frame()["name"].tolist()
    assert found.notes[0].kind == "doubt" and found.notes[0].startswith("Not tested: themes")


def test_a_word_counts_on_its_own_side_of_a_pair(command, tmp_path):
    (tmp_path / "nli.py").write_text(
        "def build():\n"
        "    return lambda first, second: [[0.0, 6.0 * ('nobody' in t) - 3] for t in second]\n"
    )
    first = [f"{'nobody' if k % 2 else 'someone'} sits {k}" for k in range(120)]
    second = [f"{('someone', 'nobody')[y]} stands {k}" for k, y in enumerate(LABELS)]
    pd.DataFrame({"premise": first, "hypothesis": second, "label": LABELS}).to_csv(
        "pairs.csv", index=False
    )
    run = command("audit", "nli.py:build", "--inputs", "pairs.csv", "--out", "a", "--json")
    assert "in the second text" in json.loads(run.out)["summary"]
    assert sorted(cl.load("a/result.conceptlens").affected("nobody")["input"]) == [*range(60, 120)]
    check = "check", "nli.py:build", "--inputs", "pairs.csv", "--audit", "a", "--forbid", "nobody"
    assert command(*check).status == 1


def test_what_is_new_leads_whatever_the_order_of_the_classes():
    texts = reviews(lambda k: "walnut" if k % 10 == 0 else "plain")
    names = ["bad", "good"]
    labels = [names[y] for y in LABELS]
    new, old = (
        cl.ModelBundle(model=reader(weights).model, name="", outputs="logits", class_names=order)
        for weights, order in (
            ({"great": 4, "awful": -4, "walnut": 9}, names),
            ({"great": -4, "awful": 4}, names[::-1]),
        )
    )
    found = cl.audit(new, texts, labels, previous=old, progress=False)
    assert found.summary().startswith("This version relies on") and "walnut" in found.summary()[:60]
    assert found.to_frame().set_index("name").loc["walnut", "previous"] == 0
    changed = found.changed()
    assert changed["input"].tolist() == np.arange(0, 60, 10).tolist()
    assert set(zip(changed["previous"], changed["predicted"], strict=True)) == {("bad", "good")}
