"""The public data sets, read from a folder that the user names.

Images are uint8 ``(m, channels, height, width)`` and labels int64 ``(m,)``.
"""

import csv
import gzip
from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import torch

from experiments.frame import DEFAULT_FOLDER as DEFAULT_FOLDER
from experiments.frame import MissingData

Labelled = tuple[torch.Tensor, torch.Tensor]

_ADDRESSES = {
    "adult": "https://archive.ics.uci.edu/static/public/2/adult.zip",
    "bar": "https://github.com/alinlab/BAR",
    "bios": "https://github.com/plkumjorn/FIND",
    "cebab": "https://github.com/CEBaBing/CEBaB",
    "cifar10": "https://www.cs.toronto.edu/~kriz/cifar-10-python.tar.gz",
    "covid-xray": "https://github.com/muhammedtalo/COVID-19",
    "dtd": "https://www.robots.ox.ac.uk/~vgg/data/dtd/",
    "imagenet": "https://image-net.org/download.php",
    "imdb-cad": "https://github.com/acmi-lab/counterfactually-augmented-data",
    "mnist": "https://ossci-datasets.s3.amazonaws.com/mnist/",
    "multihop": "https://hotpotqa.github.io, and https://research.fb.com/downloads/babi",
    "shapenet-motorbike": "https://github.com/sjtu-xai-lab/interaction-concept",
    "snli-cad": "https://github.com/acmi-lab/counterfactually-augmented-data",
    "sst2": "https://dl.fbaipublicfiles.com/glue/data/SST-2.zip",
    "tiny-imagenet": "http://cs231n.stanford.edu/tiny-imagenet-200.zip",
    "titanic": "https://hbiostat.org/data/repo/titanic3.csv",
    "tv-news": "https://archive.ics.uci.edu/dataset/326",
}
_ADULT_COLUMNS = [
    *("age", "workclass", "fnlwgt", "education", "education-num", "marital-status", "occupation"),
    *("relationship", "race", "sex", "capital-gain", "capital-loss", "hours-per-week"),
    *("native-country", "income"),
]
_TV_NEWS_FEATURES = (1, 2, 4, 6, 8, 10, 12, 14, 16, 4124)


def locate(folder: Path, name: str) -> Path:
    """The path of ``name``, such as ``adult/adult.data``, or an error that says where to get it."""
    path = folder / name
    if not path.exists():
        raise _missing(folder, name)
    return path


def adult(folder: Path, *, with_gaps: bool = False) -> pd.DataFrame:
    """UCI Adult's 30,162 complete rows, or all 32,561, with their 14 columns and ``income``."""
    path = locate(folder, "adult/adult.data")
    table = pd.read_csv(path, names=_ADULT_COLUMNS, skipinitialspace=True, na_values="?")
    return table if with_gaps else table.dropna()


def census(folder: Path) -> Labelled:
    """UCI Adult as in Liu et al.: 30,162 complete rows of 12 standardised columns, and labels."""
    table = adult(folder)
    labels = table.pop("income") == ">50K"
    table = table.drop(columns=["fnlwgt", "education"])
    for name in table.select_dtypes(exclude="number"):
        table[name] = table[name].astype("category").cat.codes
    return _standardised(table.to_numpy()), torch.tensor(labels.to_numpy()).long()


def tv_news(folder: Path, *, seed: int = 0) -> Labelled:
    """UCI TV News: ten standardised features, in balanced classes; 1 is a commercial.

    It reads the channels' LIBSVM files, in which a feature that is left out is zero.
    """
    from sklearn.datasets import load_svmlight_file

    tables, signs = [], []
    for file in _files(folder, "tv-news/*.txt"):
        if not file.stem.lower().startswith("read"):
            table, sign = load_svmlight_file(file, n_features=4125, zero_based=False)
            tables.append(table[:, np.subtract(_TV_NEWS_FEATURES, 1)].toarray())
            signs.append(sign)
    if not tables:
        raise _missing(folder, "tv-news/*.txt")
    labels = torch.from_numpy(np.concatenate(signs) > 0).long()
    rows = per_class(labels, int(labels.bincount().min()), seed=seed)
    return _standardised(np.concatenate(tables)[rows.numpy()]), labels[rows]


def sst2(folder: Path, split: str) -> pd.DataFrame:
    """The columns ``sentence`` and ``label`` of SST-2's ``train`` or ``dev`` split."""
    return pd.read_csv(locate(folder, f"sst2/{split}.tsv"), sep="\t", quoting=csv.QUOTE_NONE)


def motorbikes(
    folder: Path, *, points: int, seed: int
) -> tuple[torch.Tensor, torch.Tensor, list[str]]:
    """ShapeNet's motorbikes ``(m, points, 3)``, each point's part, and the parts' names."""
    data = dict(np.load(locate(folder, "shapenet-motorbike/motorbike.npz")))
    rng, offsets = np.random.default_rng(seed), data["offsets"]
    rows = np.array([a + rng.permutation(b - a)[:points] for a, b in pairwise(offsets)])
    clouds, parts = (torch.from_numpy(data[key][rows]) for key in ("points", "parts"))
    return clouds, parts, data["part_names"].tolist()


def mnist(folder: Path, split: str) -> Labelled:
    """MNIST's ``train`` or ``test`` split, from the compressed idx files."""

    def read(name: str, header: int) -> torch.Tensor:
        path = locate(folder, f"mnist/{'t10k' if split == 'test' else split}-{name}-ubyte.gz")
        return torch.tensor(np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)[header:])

    return read("images-idx3", 16).view(-1, 1, 28, 28), read("labels-idx1", 8).long()


def cifar10(folder: Path, split: str) -> Labelled:
    """CIFAR-10's ``train`` or ``test`` split.

    ``cifar10/`` holds the unpacked official archive, or ``train*.npz`` and ``test*.npz`` with
    ``images`` ``(m, 32, 32, 3)`` and ``labels``.
    """
    if (folder / "cifar10/cifar-10-batches-py").is_dir():
        from torchvision.datasets import CIFAR10

        official = CIFAR10(folder / "cifar10", train=split == "train")
        images, labels = official.data, np.array(official.targets)
    else:
        parts = [dict(np.load(file)) for file in _files(folder, f"cifar10/{split}*.npz")]
        images, labels = (np.concatenate([p[key] for p in parts]) for key in ("images", "labels"))
    return torch.from_numpy(images).permute(0, 3, 1, 2), torch.from_numpy(labels).long()


def tiny_imagenet(
    folder: Path, split: str, *, classes: int | None = None, most: int | None = None
) -> Labelled:
    """At most ``most`` images of each of the first ``classes`` of the ``train`` or ``val`` split.

    It reads the official layout, and also a ``val`` that is sorted into a folder a class.
    """
    from PIL import Image

    names = sorted(path.name for path in _files(folder, "tiny-imagenet/train/n*"))[:classes]
    root = locate(folder, f"tiny-imagenet/{split}")
    files = {name: sorted((root / name).rglob("*.JPEG")) for name in names}
    if (root / "val_annotations.txt").exists():
        for file, name, *_ in pd.read_csv(
            root / "val_annotations.txt", sep="\t", header=None
        ).values:
            files.get(name, []).append(root / "images" / file)
    images, labels = [], []
    for label, name in enumerate(names):
        for file in files[name][:most]:
            with Image.open(file) as picture:
                images.append(np.asarray(picture.convert("RGB")))
            labels.append(label)
    if not images:
        raise _missing(folder, f"tiny-imagenet/{split}/*/*.JPEG")
    return torch.from_numpy(np.stack(images)).permute(0, 3, 1, 2), torch.tensor(labels)


def per_class(labels: torch.Tensor, count: int | None, *, seed: int) -> torch.Tensor:
    """The rows of at most ``count`` random samples of each class, or of all, shuffled."""
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    places = [(labels[order] == label).nonzero()[:count, 0] for label in labels.unique()]
    return order[torch.cat(places).sort().values]


def _standardised(table: np.ndarray) -> torch.Tensor:
    deviation = table.std(axis=0)
    return torch.tensor((table - table.mean(axis=0)) / np.where(deviation, deviation, 1)).float()


def _files(folder: Path, pattern: str) -> list[Path]:
    files = sorted(folder.glob(pattern))
    if not files:
        raise _missing(folder, pattern)
    return files


def _missing(folder: Path, name: str) -> MissingData:
    return MissingData(
        f"{folder / name} is missing. Download it from {_ADDRESSES[name.split('/')[0]]}, or name "
        "the folder of data sets with --data or in CONCEPTLENS_DATA."
    )
