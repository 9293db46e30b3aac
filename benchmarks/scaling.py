"""``python -m benchmarks.scaling [ROW ...]``: each job at a usual size, and at ten times that.

The models are small, so that what grows is conceptlens's own work. Every job ends by saving its
result and its report.
"""

import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import nn

import conceptlens as cl
from benchmarks.measure import measure

Job = Callable[[], Any]


def rows_of_reference(rows: int, folder: Path) -> Job:
    _table(rows, 12).to_csv(folder / "rows.csv", index=False)
    return partial(cl.explain, _of_rows, _table(1, 12), reference=folder / "rows.csv")


def columns(count: int, folder: Path) -> Job:
    table = _table(1000, count)
    return partial(cl.explain, _of_rows, table[:1], reference=table)


def words(count: int, folder: Path) -> Job:
    def model(texts: list[str]) -> list[float]:
        return [np.tanh(text.count("1") - text.count("2")) for text in texts]

    return partial(cl.explain, model, " ".join(f"w{k}" for k in range(count)))


def pixels(count: int, folder: Path) -> Job:
    side = round(count**0.5)
    return partial(cl.explain, _cnn(side), _photos(1, folder)[0], players=cl.Superpixels(8))


def photos_of_reference(count: int, folder: Path) -> Job:
    x = _photos(count, folder)[0]
    return partial(cl.explain, _cnn(), x, players=cl.Patches(2), reference=folder)


def many_rows(count: int, folder: Path) -> Job:
    table = _table(count, 8)
    return partial(cl.explain_many, _of_rows, table, reference=table)


def many_photos(count: int, folder: Path) -> Job:
    return partial(cl.explain_many, _cnn(), _photos(count, folder), players=cl.Patches(2))


def tcav(count: int, folder: Path) -> Job:
    files = _photos(count + 100, folder)
    sets = {"concepts": {"a": files[:50]}, "random": files[100:]}
    return partial(cl.tcav, _cnn(), files[50:100], **sets, layers="3")


def tcav_inputs(count: int, folder: Path) -> Job:
    files = _photos(count + 150, folder)
    sets = {"concepts": {"a": files[:50]}, "random": files[50:150]}
    return partial(cl.tcav, _cnn(), files[150:], **sets, layers="3")


def discover(count: int, folder: Path) -> Job:
    return partial(cl.discover, _cnn(), _photos(count, folder), layer="3")


def study(count: int, folder: Path) -> Job:
    x, model = torch.randn(count, 10), nn.Sequential(nn.Linear(10, 32), nn.Tanh(), nn.Linear(32, 2))
    return partial(cl.study, model, x, torch.arange(count) % 2, baseline=cl.Tau(), reference=x)


def completeness(count: int, folder: Path) -> Job:
    x, model = torch.randn(count, 256), nn.Sequential(nn.Identity(), nn.Linear(256, 4))
    return partial(cl.completeness, model, x, concepts=cl.Concepts(x[:8], layer="0"))


def audit_photos(count: int, folder: Path, *, classes: int = 2) -> Job:
    """Each class has its own brightness, which the model reads. The subject is the centre."""
    labels = torch.arange(count) % classes
    x = (labels.view(-1, 1, 1, 1) + torch.rand(count, 3, 32, 32)) / classes
    masks = nn.functional.pad(torch.ones(count, 16, 16), (8,) * 4)
    model = nn.Sequential(nn.Conv2d(3, 8, 4, 4), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    nn.init.uniform_(model[0].weight, 0, 0.1)
    with torch.no_grad():
        means = torch.stack([model(x[labels == k]).mean(dim=0) for k in range(classes)])
    model.append(nn.Linear(8, classes))
    model[4].weight.data = 2 * classes * means
    model[4].bias.data = -classes * means.square().sum(dim=1)
    bundle = cl.ModelBundle(model=model, name="", outputs="logits", normalisation=(0, 1))
    return partial(cl.audit, bundle, x, labels, masks=masks, layer="1", namer=None)


def audit_texts(count: int, folder: Path, *, classes: int = 2) -> Job:
    random = np.random.default_rng(0)
    labels = np.arange(count) % classes
    texts = [" ".join([f"t{k}", *(f"w{n}" for n in random.zipf(1.3, 15))]) for k in labels]

    def model(texts: list[str]) -> np.ndarray:
        logits = np.zeros((len(texts), classes))
        for row, text in zip(logits, texts, strict=True):
            row[
                [int(word[1:]) for word in text.split() if word[0] == "t" and word[1:].isdigit()]
            ] = 6
        return logits

    return partial(cl.audit, cl.ModelBundle(model=model, name="", outputs="logits"), texts, labels)


def of_classes(audit: Callable[..., Job], classes: int, folder: Path) -> Job:
    return audit(100 * classes, folder, classes=classes)


def _table(rows: int, width: int) -> pd.DataFrame:
    values = np.random.default_rng(rows).normal(size=(rows, width)).round(3)
    return pd.DataFrame(values).add_prefix("x")


def _of_rows(rows: pd.DataFrame) -> np.ndarray:
    values = rows.to_numpy()
    return np.tanh(values[:, :4].sum(axis=1)) + values[:, 4] * values[:, 5]


def _photos(count: int, folder: Path) -> list[Path]:
    random, files = np.random.default_rng(0), [folder / f"{k}.jpg" for k in range(count)]
    for file in files:
        blobs = Image.fromarray(random.integers(256, size=(6, 6, 3), dtype=np.uint8))
        blobs.resize((224, 224), Image.Resampling.BICUBIC).save(file)
    return files


def _cnn(side: int = 224) -> cl.ModelBundle:
    def preprocess(picture: Image.Image) -> torch.Tensor:
        return torch.from_numpy(np.array(picture.resize((side, side)))).permute(2, 0, 1) / 255

    model = nn.Sequential(
        *(nn.Conv2d(3, 16, 8, 8), nn.ReLU(), nn.Conv2d(16, 64, 2, 2), nn.ReLU()),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 2)),
    )
    return cl.ModelBundle(model=model, name="small CNN", preprocess=preprocess)


ROWS = {
    "reference-rows": (rows_of_reference, 100_000),
    "columns": (columns, 50),
    "words": (words, 50),
    "pixels": (pixels, 224**2),
    "reference-photos": (photos_of_reference, 200),
    "many-rows": (many_rows, 100),
    "many-photos": (many_photos, 50),
    "tcav-random": (tcav, 500),
    "tcav-inputs": (tcav_inputs, 500),
    "discover": (discover, 100),
    "study": (study, 100),
    "completeness": (completeness, 2000),
    "audit-photos": (audit_photos, 600),
    "audit-photo-classes": (partial(of_classes, audit_photos), 4),
    "audit-texts": (audit_texts, 2000),
    "audit-text-classes": (partial(of_classes, audit_texts), 10),
}


def _prepare(name: str, size: int, folder: Path) -> Job:
    torch.manual_seed(0)
    job = ROWS[name][0](size, folder)

    def work() -> float:
        result = job(progress=False)
        cl.report(result).save(folder / "report.html")
        return cl.save(result, folder / "result").stat().st_size / 1e6

    return work


if __name__ == "__main__":
    print("| Row | Size | Time | Peak memory | Result | Ten times: time | Memory | Result |")
    for name in sys.argv[1:] or ROWS:
        cells, usual = [], ROWS[name][1]
        for size in (usual, 10 * usual):
            with tempfile.TemporaryDirectory() as folder:
                found = measure(partial(_prepare, name, size, Path(folder)))
            cells.append(
                f"{found.seconds:.1f} s | {found.gigabytes:.2f} GB | {found.result:.2g} MB"
            )
        print(f"| {name} | {usual:,} | {' | '.join(cells)} |", flush=True)
