from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse

import conceptlens as cl
from conceptlens.readers.frames import as_table

pl = pytest.importorskip("polars")
datasets = pytest.importorskip("datasets")


@pytest.mark.parametrize("form", [lambda f: f, lambda f: f.lazy(), lambda f: f.to_arrow()])
def test_a_frame_keeps_its_categories_and_nulls(form):
    frame = pl.DataFrame(
        {
            "kids": [1, None],
            "size": pl.Series(["small", None], dtype=pl.Enum(["small", "large"])),
            "price": [Decimal("1.50"), Decimal("2.25")],
        }
    )
    table = as_table(form(frame))
    assert table.iloc[0].tolist() == [1, "small", 1.5]
    assert table.iloc[1].isna().tolist() == [True, True, False]
    assert list(table["size"].cat.categories) == ["small", "large"]
    assert table["price"].dtype == float


def test_a_data_set_gives_the_rows_and_columns_that_it_shows():
    dataset = datasets.Dataset.from_dict({"a": [1.0, 2, 3], "b": list("xyz"), "c": [[1], [2], [3]]})
    shown = dataset.select([2, 0]).with_format(columns=["a", "b"])
    assert as_table(shown).to_dict("list") == {"a": [3, 1], "b": ["z", "x"]}


def test_what_is_no_table_stays_as_it_is():
    plain = datasets.Dataset.from_dict({"a": [1.0, 2]})
    for source in (
        datasets.Dataset.from_dict({"pixels": [[1.0], [2.0]]}),
        plain.with_transform(lambda rows: rows),
        plain.with_format("torch"),
        plain.to_iterable_dataset(),
        datasets.DatasetDict(train=plain),
        pd.DataFrame({"a": [1]}),
        torch.zeros(2),
        "text",
        None,
    ):
        assert as_table(source) is source


def test_a_sparse_matrix_is_filled_in_unless_that_would_exhaust_memory():
    assert np.array_equal(as_table(sparse.eye_array(3)).to_numpy(), np.eye(3))
    with pytest.raises(cl.ConceptLensError, match=r"matrix\[:134\]"):
        as_table(sparse.eye_array(10**6))


def test_concepts_by_label_takes_other_frames_and_columns():
    frame = pl.DataFrame({"age": [1, 2, 3], "city": ["York", "Bath", "York"]})
    for examples in (frame, frame.lazy(), datasets.Dataset.from_polars(frame)):
        for labels in ("city", frame["city"]):
            assert cl.concepts_by_label(examples, labels)["city=York"]["age"].tolist() == [1, 3]
