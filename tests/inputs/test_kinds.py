"""The same examples give the same results in every form, and nothing is left out silently."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import conceptlens as cl
from conceptlens.core.notes import collecting
from conceptlens.inputs.examples import Examples
from conceptlens.network.network import Network
from tests.conformance.test_transformers import text_model

FIRSTS, SECONDS = ["good dog", "bad cat runs", "dog"], ["cat sleeps", "very good", "bad dog"]
PAIRS, LABELS = list(zip(FIRSTS, SECONDS, strict=True)), [0, 1, 0]
ROWS = [{"premise": a, "hypothesis": b, "label": 1} for a, b in PAIRS]


@pytest.fixture(scope="module")
def bert():
    model, tokenizer = text_model("bert")
    return cl.ModelBundle(
        model=model, name="bert", tokenizer=tokenizer, class_names=("no", "yes", "so so")
    )


def read(model, source):
    notes = {}
    with collecting(notes):
        examples = Examples(Network(model), source, name="the inputs")
        return [examples[k] for k in range(len(examples))], list(notes)


def hugging_face(rows):
    return pytest.importorskip("datasets").Dataset.from_list(rows)


FORMS_OF_PAIRS = {
    "tuples": lambda: PAIRS,
    "lists": lambda: [list(pair) for pair in PAIRS],
    "zip": lambda: zip(FIRSTS, SECONDS, strict=True),
    "two lists": lambda: (FIRSTS, SECONDS),
    "with labels": lambda: list(zip(FIRSTS, SECONDS, LABELS, strict=True)),
    "nested with labels": lambda: list(zip(PAIRS, LABELS, strict=True)),
    "loader": lambda: DataLoader(PAIRS, batch_size=2),
    "loader with labels": lambda: DataLoader(list(zip(PAIRS, LABELS, strict=True)), batch_size=2),
    "loader that lists": lambda: DataLoader(PAIRS, batch_size=2, collate_fn=list),
    "two arrays": lambda: (np.array(FIRSTS), np.array(SECONDS)),
    "data set of tensors": lambda: hugging_face(ROWS).with_format("torch"),
    "many labels": lambda: hugging_face([row | {"label": [0, 1]} for row in ROWS]),
    "dictionaries": lambda: ROWS,
    "loader of dictionaries": lambda: DataLoader(ROWS, batch_size=2),
    "dictionary of lists": lambda: {"text": FIRSTS, "text_pair": SECONDS},
    "table": lambda: pd.DataFrame(ROWS),
    "data set": lambda: hugging_face(ROWS),
}


@pytest.mark.parametrize("form", FORMS_OF_PAIRS)
def test_pairs_in_every_form(bert, form):
    assert read(bert, FORMS_OF_PAIRS[form]()) == (PAIRS, [])
    many = cl.explain_many(bert, FORMS_OF_PAIRS[form](), target=1)
    for pair, found in zip(PAIRS, many.explanations, strict=True):
        logits = bert.model(**bert.tokenizer(*pair, return_tensors="pt")).logits[0]
        assert found.prediction == pytest.approx(logits.softmax(0)[1].logit().item(), abs=1e-4)


@pytest.mark.parametrize(
    "source",
    [
        (FIRSTS, LABELS),
        [{"text": text, "label": "positive", "idx": 4} for text in FIRSTS],
        pd.DataFrame({"review": FIRSTS, "stars": LABELS}),
    ],
)
def test_texts_beside_plain_labels_need_no_note(bert, source):
    assert read(bert, source) == (FIRSTS, [])


@pytest.mark.parametrize(
    ("seconds", "are_pairs"),
    [
        (["Yes", "so so", "no"], False),
        (["y", "y", "n"], False),
        (["dog", "cat", "bad"], True),
    ],
)
def test_a_second_text_that_could_be_a_label_gets_a_note(bert, seconds, are_pairs):
    given = list(zip(FIRSTS, seconds, strict=True))
    found, (note,) = read(bert, given)
    assert found == (given if are_pairs else FIRSTS)
    assert ("side of a pair" if are_pairs else "for a label") in note


def test_a_column_of_text_that_is_not_read_is_named(bert):
    found, notes = read(
        bert, pd.DataFrame({"title": ["a", "b", "c", "d"], "body": [*FIRSTS, None]})
    )
    assert found == FIRSTS
    assert "got 'body', and not 'title'" in notes[0] and "left out: 1 of 4" in notes[1]


def test_a_row_of_texts_is_explained_as_its_pair(bert):
    expected = cl.explain(bert, PAIRS[0])
    for row in (ROWS[0], pd.Series(ROWS[0]), pd.DataFrame(ROWS[:1])):
        found = cl.explain(bert, row)
        assert (found.players, found.prediction) == (expected.players, expected.prediction)


def test_a_function_gets_both_sides_of_a_pair_and_no_phrase_crosses_them():
    def overlap(pairs):
        return np.array([len(set(a.split()) & set(b.split())) for a, b in pairs], dtype=float)

    found = cl.explain(overlap, ("red fox ", " a fox"))
    assert [(each.players, each.effect) for each in found.concepts] == [(("fox", "fox (2)"), 1)]
    assert cl.explain(overlap, ("red fox ", " a fox"), players="phrases").players == (
        "red fox",
        "a fox",
    )


def test_a_separator_typed_into_a_text_points_to_pairs(bert):
    assert "--text-pair" in cl.explain(bert, "dog [SEP] cat").notes[0]


def test_a_book_is_refused_before_it_is_tokenized(bert, monkeypatch):
    monkeypatch.setattr(type(bert.tokenizer), "__call__", None)
    with pytest.raises(cl.ConceptLensError, match="200,000 players"):
        cl.explain(bert, "good dog " * 100_000)


def test_a_part_that_the_model_might_take_is_dropped_only_with_a_note():
    class Timed(nn.Linear):
        def forward(self, x, step=0):
            return super().forward(x) + torch.as_tensor(step).reshape(-1, 1)

    rows, steps = torch.randn(3, 4), torch.arange(3)
    assert read(nn.Linear(4, 2), TensorDataset(rows, steps))[1] == []
    for model, extra in ((Timed(4, 2), steps), (nn.Linear(4, 2), torch.randn(3, 2))):
        (note,) = read(model, TensorDataset(rows, extra))[1]
        assert "taken for a label" in note
    found, notes = read(Timed(4, 2), {"x": rows, "step": steps})
    assert found[2]["step"] == 2 and notes == []


def test_explain_many_takes_datasets_and_loaders():
    model, rows, labels = nn.Linear(4, 1), torch.randn(3, 4), torch.arange(3)
    data = TensorDataset(rows, labels)
    for source in (data, DataLoader(data, batch_size=2), (rows, labels), list(data)):
        many = cl.explain_many(model, source, baseline=0)
        found = np.array([each.shapley() for each in many.explanations])
        np.testing.assert_allclose(found, (rows * model.weight).detach(), atol=1e-6)


def test_a_data_set_of_pictures_serves_as_inputs_and_as_reference():
    pictures = [Image.new("RGB", (4, 4), (51 * k, 0, 0)) for k in range(3)]
    data = hugging_face([{"image": picture, "label": 0} for picture in pictures])
    many = cl.explain_many(
        cl.ModelBundle(model=lambda x: x[:, 0].mean((1, 2)), name="red", normalisation=(0, 1)),
        data,
        players=cl.Patches(1),
        reference=data.with_format("torch"),
    )
    assert [each.shapley()[0] for each in many.explanations] == pytest.approx(
        [-0.2, 0, 0.2], abs=1e-6
    )


@pytest.mark.parametrize(
    ("shape", "axis", "given", "is_noted"),
    [
        ((3, 8, 12), 0, None, False),
        ((8, 12, 3), 2, None, False),
        ((8, 8, 13), 2, None, True),
        ((13, 8, 8), 0, None, True),
        ((8, 8, 8), 2, -1, False),
    ],
)
def test_the_channel_axis_is_known_given_or_noted(shape, axis, given, is_noted):
    def top_left(batch):
        images = np.moveaxis(batch, axis + 1, 1)
        return 2 * images[:, :, :4, : images.shape[3] // 2].mean(axis=(1, 2, 3))

    found = cl.explain(
        top_left, np.ones(shape), players=cl.Patches(2, channel_axis=given), baseline=0
    )
    np.testing.assert_allclose(found.shapley(), [2, 0, 0, 0], atol=1e-12)
    assert any("channel_axis" in note for note in found.notes) == is_noted


def test_the_first_convolution_tells_the_channel_axis():
    class ChannelsLast(nn.Conv2d):
        def forward(self, x):
            return super().forward(x.movedim(3, 1))[:, 0, 0, 0]

    found = cl.explain(
        ChannelsLast(13, 1, 1), torch.ones(4, 6, 13), players=cl.Patches(2), baseline=0
    )
    assert np.flatnonzero(found.shapley()).tolist() == [0] and found.notes == ()


def test_graphs_and_scans_are_refused_by_name(tmp_path):
    graph = type("Data", (), {"__module__": "torch_geometric.data"})()
    with pytest.raises(cl.ConceptLensError, match="Graphs are not supported"):
        cl.explain(nn.Linear(4, 2), graph)
    with pytest.raises(cl.ConceptLensError, match="Graphs are not supported"):
        cl.tcav(
            nn.Sequential(nn.Linear(4, 2)),
            [graph],
            concepts={"a": [graph]},
            random=[graph],
            layers=["0"],
        )
    (scan := tmp_path / "scan.dcm").write_bytes(bytes(128) + b"DICM")
    with pytest.raises(cl.ConceptLensError, match=r"scan\.dcm is .*DICOM"):
        cl.explain(nn.Conv2d(1, 2, 3), str(scan))


@pytest.mark.parametrize("side", ["left", "right"])
def test_tokens_lose_their_padding_their_text_and_their_label(bert, side):
    expected = [cl.explain(bert, text, target=1).prediction for text in FIRSTS]
    padded = bert.tokenizer(FIRSTS, padding=True, padding_side=side, return_tensors="pt")
    rows = hugging_face([{"text": text, "label": 0, **bert.tokenizer(text)} for text in FIRSTS])
    for source in (padded, rows):
        found = [each.prediction for each in cl.explain_many(bert, source, target=1).explanations]
        assert found == pytest.approx(expected, abs=1e-4)
    assert set(read(bert, rows)[0][0]) == {"input_ids", "token_type_ids", "attention_mask"}


def test_a_field_named_target_is_left_out_only_with_a_note(bert):
    class Compares(nn.Module):
        def forward(self, source, target=None):
            return source

    assert (
        "not 'target'"
        in read(Compares(), {"source": torch.ones(2, 3), "target": torch.ones(2, 3)})[1][0]
    )
    assert "not 'target'" in read(bert, pd.DataFrame({"source": SECONDS, "target": FIRSTS}))[1][0]


def test_what_cannot_be_told_apart_is_refused(bert):
    with pytest.raises(cl.ConceptLensError, match="batches of pairs"):
        cl.explain_many(bert, list(DataLoader(PAIRS, batch_size=2)))


def test_json_lines_are_a_table_and_no_lines_of_text(bert, tmp_path):
    (file := tmp_path / "texts.jsonl").write_text('{"text": "good dog"}\n')
    assert cl.explain_many(bert, file)[0].players == ("good", "dog")


def test_every_chunk_of_a_reference_counts():
    rows = torch.arange(12.0).reshape(6, 2)
    found = cl.explain(lambda x: x.sum(dim=1), rows[0], reference=rows.split(2))
    assert found.intercept == pytest.approx(11)
