import numpy as np
import pytest
import torch
from PIL import Image

from experiments import datasets
from experiments.frame import MissingData, Setup, run

FEATURES = [1, 2, 4, 6, 8, 10, 12, 14, 16, 4124]


@pytest.fixture
def channels(tmp_path):
    """Two files in TV News's format, with 12 rows of news and 28 commercials, and their values."""
    values = np.random.default_rng(0).uniform(1, 9, (40, 4126)).round(3)
    values[::2, 16] = 0
    lines = [
        ("1" if row >= 12 else "-1")
        + "".join(f"  {k}:{values[row, k]}" for k in (*range(1, 19), 4124, 4125) if values[row, k])
        for row in range(40)
    ]
    (tmp_path / "tv-news").mkdir()
    for name, part in {"BBC": lines[:20], "CNN": lines[20:], "readme": ["Some prose."]}.items():
        (tmp_path / f"tv-news/{name}.txt").write_text("\n".join(part))
    return values[:, FEATURES]


def test_tv_news_takes_the_ten_features_in_balanced_classes(channels, tmp_path):
    x, y = datasets.tv_news(tmp_path)
    assert y.bincount().tolist() == [12, 12]
    torch.testing.assert_close(x.mean(dim=0), torch.zeros(10))
    news, written = x[y == 0].numpy(), channels[:12]
    news, written = (rows[rows[:, 0].argsort()] for rows in (news, written))
    correlations = [np.corrcoef(news[:, k], written[:, k])[0, 1] for k in range(10)]
    np.testing.assert_allclose(correlations, 1, atol=1e-6)


def test_tv_news_runs_on_files_in_its_format(channels, tmp_path):
    claims = run("tv-news", Setup(preset="smoke", data=tmp_path, out=tmp_path / "out"))
    assert len(claims[0].measured["by_order"]) == 10
    assert Image.open(tmp_path / "out/tv-news.png").width > 100


def test_tiny_imagenet_in_its_official_layout(tmp_path):
    root = tmp_path / "tiny-imagenet"
    shades = {
        "train/n1/images/a": 10,
        "train/n2/images/b": 90,
        "val/images/c": 90,
        "val/images/d": 10,
    }
    for name, shade in shades.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (64, 64), shade).save(root / f"{name}.JPEG")
    (root / "val/val_annotations.txt").write_text(
        "c.JPEG\tn2\t0\t0\t9\t9\nd.JPEG\tn1\t0\t0\t9\t9\n"
    )
    for split in ("train", "val"):
        images, labels = datasets.tiny_imagenet(tmp_path, split)
        assert images[:, 2, 0, 0].tolist() == [10, 90] and labels.tolist() == [0, 1]


def test_the_published_counts(data):
    assert datasets.census(data)[0].shape == (30_162, 12)
    assert datasets.motorbikes(data, points=8, seed=0)[0].shape == (99, 8, 3)
    images, labels = datasets.mnist(data, "test")
    assert images.shape == (10_000, 1, 28, 28) and labels[:5].tolist() == [7, 2, 1, 0, 4]


@pytest.mark.parametrize("name", ["sst2", "mnist", "cifar10", "tiny_imagenet"])
def test_absent_data_gives_its_address(name, tmp_path):
    with pytest.raises(MissingData, match=r"Download it from https?://"):
        getattr(datasets, name)(tmp_path, "train")


def test_per_class_takes_what_a_small_class_has():
    labels = torch.tensor([0] * 9 + [1] * 2)
    rows = datasets.per_class(labels, 3, seed=0)
    assert labels[rows.unique()].bincount().tolist() == [3, 2]
