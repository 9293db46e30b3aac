"""Default audits of real photos and of real sentences."""

from collections.abc import Callable
from functools import partial

import conceptlens as cl
from experiments import datasets, natural
from experiments.frame import DEFAULT_FOLDER, Setup

_ACTIONS = ("climbing", "diving", "fishing", "racing")


def photos() -> Callable[[], None]:
    """600 photos of four actions, on ResNet-18 under a head that was fitted to 40 of them."""
    data = natural.photos(DEFAULT_FOLDER, "bar/train", _ACTIONS).some(150, 0)
    setup = Setup(preset="laptop", data=DEFAULT_FOLDER, out=DEFAULT_FOLDER)
    model = natural.network(setup, data.some(10, 0), fine_tuned=False)
    return partial(_audit, model, data.inputs, data.labels)


def texts() -> Callable[[], None]:
    """2,000 sentences of SST-2, on DistilBERT."""
    table = datasets.sst2(DEFAULT_FOLDER, "train")
    table = table[table["sentence"].str.split().str.len() >= 8].sample(2000, random_state=0)
    model = cl.load_model("hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    return partial(_audit, model, table["sentence"].tolist(), table["label"].tolist())


def _audit(model: cl.ModelBundle, inputs: list, labels: list) -> None:
    cl.report(cl.audit(model, inputs, labels, progress=False))
