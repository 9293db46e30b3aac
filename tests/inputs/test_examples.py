import io
import threading
import time
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from conceptlens import ConceptLensError, ModelBundle
from conceptlens.core.notes import collecting
from conceptlens.inputs.examples import Examples
from conceptlens.network.network import Network

X, Y = torch.arange(20.0).reshape(5, 4), torch.arange(5)
PAIRS = TensorDataset(X, Y)


def batches(model, source):
    found = []
    examples = Examples(Network(model, batch_size=2), source, name="the inputs")
    examples.each_batch(lambda rows, batch: found.append(batch), progress=False)
    return found


FORMS = {
    "tensor": lambda: X,
    "array": lambda: X.double().numpy(),
    "tensors": lambda: list(X),
    "tuple of tensors": lambda: tuple(X),
    "lists": X.tolist,
    "table": lambda: pd.DataFrame(X.numpy()),
    "pair": lambda: (X, Y),
    "pairs": lambda: list(zip(X, Y.tolist(), strict=True)),
    "dataset": lambda: PAIRS,
    "loader": lambda: DataLoader(PAIRS, batch_size=3),
    "loader without labels": lambda: DataLoader(X, batch_size=3),
    "loader's iterator": lambda: iter(DataLoader(PAIRS, batch_size=3)),
    "list of batches": lambda: list(DataLoader(PAIRS, batch_size=3)),
    "list of batches without labels": lambda: list(X.split(2)),
    "generator": lambda: (row for row in X),
    "generator of batches": lambda: iter(X.split(2)),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_batches(form):
    assert torch.equal(torch.cat(batches(nn.Linear(4, 2), FORMS[form]())), X)


@pytest.mark.parametrize(
    "source",
    [(X, -X), (X, -X, Y), TensorDataset(X, -X, Y), DataLoader(TensorDataset(X, -X), batch_size=4)],
)
def test_a_model_of_two_inputs_gets_both(source):
    first, second = zip(*batches(nn.Bilinear(4, 4, 2), source), strict=True)
    assert torch.equal(torch.cat(first), X) and torch.equal(torch.cat(second), -X)


def test_a_list_of_sequences_is_not_taken_for_batches():
    class Tagger(nn.LSTM):
        def forward(self, x):
            return super().forward(x)[0]

    class Averages(nn.Linear):
        def forward(self, x):
            return super().forward(x).mean(dim=-2)

    for model in (Tagger(4, 2, batch_first=True), Averages(4, 2)):
        assert torch.equal(batches(model, [X, -X])[0], torch.stack([X, -X]))


def test_a_vector_is_one_example_unless_the_model_takes_one_number():
    assert [batch.shape for batch in batches(nn.Linear(4, 2), X[0])] == [(1, 4)]
    assert torch.equal(torch.cat(batches(nn.Linear(1, 2), X[0])), X[0])


def test_an_optional_mask_is_kept_and_a_label_is_not():
    class Masked(nn.Module):
        def forward(self, x, mask=None, labels=None):
            return x

    passed = pytest.warns(UserWarning, match="passed as the model's optional mask")
    with pytest.warns(UserWarning, match="has 3 parts. The model got the first 2"), passed:
        assert len(batches(Masked(), DataLoader(TensorDataset(X, X > 3, Y), batch_size=2))[0]) == 2


def test_sentences_with_labels_from_a_loader():
    pairs = [("a b", 0), ("c", 1), ("d", 0)]
    for source in (pairs, DataLoader(pairs, batch_size=3), DataLoader(["a b", "c", "d"], 3)):
        assert batches(nn.Identity(), source) == [["a b", "c"], ["d"]]


def test_pictures_from_a_folder_paths_or_memory(tmp_path):
    model = ModelBundle(model=nn.Conv2d(3, 1, 1), name="tiny", normalisation=(0, 1))
    with pytest.raises(ConceptLensError, match="contains no images"):
        batches(model, tmp_path)
    pictures = [Image.new("RGB", (4, 4), (51 * k, 0, 0)) for k in range(3)]
    paths = [tmp_path / f"{k}.png" for k in range(3)]
    for picture, path in zip(pictures, paths, strict=True):
        picture.save(path)
    for source in (tmp_path, str(tmp_path), paths, list(map(str, paths)), pictures):
        np.testing.assert_allclose(torch.cat(batches(model, source))[:, 0, 0, 0], [0, 0.2, 0.4])
    thumbnail = Examples(Network(model), paths[2], name="one").preview(0)
    assert Image.open(io.BytesIO(thumbnail)).getpixel((2, 2)) == pytest.approx((102, 0, 0), abs=3)
    paths[2].write_bytes(b"damaged")
    with pytest.raises(ConceptLensError, match=r"2\.png is damaged"):
        batches(model, tmp_path)


def test_batches_shrink_when_memory_runs_out():
    seen = []

    def work(rows, batch):
        if len(batch) > 2:
            raise MemoryError
        assert torch.equal(batch, X[rows])
        seen.append(rows[0])

    Examples(Network(nn.Linear(4, 2)), list(X), name="x").each_batch(work, progress=False)
    assert seen == [0, 2, 4]


@pytest.mark.parametrize("is_random", [False, True])
def test_threads_decode_files_in_order_repeatably_and_with_notes(tmp_path, monkeypatch, is_random):
    for k in range(20):
        frames = [Image.new("RGB", (4, 4), (k, 0, 0)), Image.new("RGB", (4, 4))]
        frames[0].save(
            tmp_path / f"{k:02}.tif", save_all=k == 13, append_images=frames[1:] * (k == 13)
        )
    threads, filters = set(), warnings.filters[:]

    def preprocess(picture):
        threads.add(threading.get_ident())
        time.sleep(0.002 * (picture.getpixel((0, 0))[0] % 3))
        return torch.tensor(np.array(picture)).permute(2, 0, 1) + (
            torch.rand(1) if is_random else 0.0
        )

    def read(spare_cores):
        cores = torch.get_num_threads() + spare_cores
        monkeypatch.setattr("conceptlens.inputs.examples.cpu_count", lambda: cores)
        network = Network(
            ModelBundle(model=nn.Conv2d(3, 1, 1), name="tiny", preprocess=preprocess), batch_size=8
        )
        reds, notes = [], {}
        with collecting(notes):
            Examples(network, tmp_path, name="").each_batch(
                lambda _, batch: reds.extend(batch[:, 0, 0, 0].tolist()), progress=False
            )
        return reds, list(notes)

    reds, notes = read(4)
    assert len(threads) == 2 if is_random else len(threads) > 2
    assert (reds, notes) == read(0)
    assert list(map(int, reds)) == list(range(20)) and "first page" in notes[0]
    assert warnings.filters == filters
