"""Notes keep their kind wherever they go, and only doubts are shown as warnings."""

import json
import pickle
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import conceptlens as cl
from conceptlens.cli.output import as_dictionary
from conceptlens.core.notes import (
    Assumption,
    Doubt,
    collecting,
    note_assumption,
    note_doubt,
    pass_on,
)
from conceptlens.interactions.game.journal import Record

STORED = Path(__file__).parents[1] / "storage"
READ_AS_LOGITS = "read as the logits of one softmax"
RARE_MEAN = "hardly occurs"


def logits(rows):
    rows = np.asarray(rows)
    return np.column_stack([rows[:, 0] * rows[:, 1] + 2, rows[:, 1]])


def kinds(result):
    return [(note.kind, str(note)) for note in result.notes]


@pytest.fixture(scope="module")
def both():
    """The mean of a column of 0 and 100 is in no row, and the outputs' meaning is not declared."""
    reference = pd.DataFrame({"gain": [0.0] * 90 + [100.0, 200, 300, 400, 500] * 2})
    reference["age"] = np.linspace(0, 1, 100)
    return cl.explain(logits, reference.iloc[-1], reference=reference, baseline="mean")


def test_a_result_has_its_doubts_and_then_its_assumptions_as_strings(both):
    doubt, assumption = both.notes
    assert doubt.kind == "doubt" and RARE_MEAN in doubt
    assert assumption.kind == "assumption" and READ_AS_LOGITS in assumption
    assert json.loads(json.dumps(as_dictionary(both)["notes"])) == [doubt, assumption]


def test_kinds_survive_a_file_and_a_pickle(both, tmp_path):
    # No wording tells the kinds of these two.
    result = replace(both, notes=(Doubt("One."), Assumption("Two.")))
    expected = [("doubt", "One."), ("assumption", "Two.")]
    assert kinds(cl.load(cl.save(result, tmp_path / "result.conceptlens"))) == expected
    assert kinds(pickle.loads(pickle.dumps(result))) == expected


def test_only_a_doubt_is_shown_as_a_warning(both):
    *_, warning, quiet = repr(both).splitlines()
    assert warning == f"Warning: {both.notes[0]}" and quiet == f"Note: {both.notes[1]}"
    assert both._repr_html_().count("Warning:") == 1
    page = cl.report(both).html
    (box,) = re.findall(r'<ul class="doubts".*?</ul>', page, re.DOTALL)
    (line,) = re.findall(r'<p class="assumptions.*?</p>', page)
    assert RARE_MEAN in box and READ_AS_LOGITS not in box
    assert READ_AS_LOGITS in line and RARE_MEAN not in line

    assumed = replace(both, notes=both.notes[1:])
    assert '<ul class="doubts"' not in cl.report(assumed).html
    assert "Warning:" not in repr(assumed) + assumed._repr_html_()


def test_a_note_about_one_of_many_inputs_names_it_and_keeps_its_kind():
    rows = pd.DataFrame({"a": [1.0, 2.0], "b": [1.0, 3.0], "unused": [1.0, np.nan]})
    results = cl.explain_many(logits, rows, baseline=0.0)
    assert not any("no value" in note for note in results[0].notes)
    (own,) = (note for note in results[1].notes if "no value" in note)
    assert ("assumption", f"“{results.names[1]}”: {own}") in kinds(results)


def test_kinds_survive_a_cache():
    notes = [Doubt("One."), Assumption("Two.")]
    record = Record("run", [0.0], "logit", "plain", notes, 1, np.ones(1), np.ones((1, 1), np.uint8))
    assert kinds(Record.read(bytes(record))) == [("doubt", "One."), ("assumption", "Two.")]


def test_notes_passed_on_keep_their_kind_and_are_said_once():
    inner, outer = {}, {}
    with collecting(inner):
        note_doubt("One.")
        note_assumption("Two.")
        note_doubt("One.")
    with collecting(outer):
        pass_on(inner, prefix="In a: ")
    assert [(type(note), note) for note in outer] == [
        (Doubt, "In a: One."),
        (Assumption, "In a: Two."),
    ]


def test_notes_stored_without_a_kind_get_one():
    found = {
        note: note.kind
        for path in STORED.glob("*/*.conceptlens")
        for note in getattr(cl.load(path), "notes", ())
    }
    assert {kind for note, kind in found.items() if "does not say what" in note} == {"assumption"}
    assert {kind for note, kind in found.items() if "small differences" in note} == {"doubt"}
