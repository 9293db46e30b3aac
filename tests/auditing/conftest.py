from types import SimpleNamespace

import pytest
import torch

import conceptlens as cl
from conceptlens.synthetic.marked_digits import digits, train_classifier, with_mark


@pytest.fixture(scope="package")
def planted():
    """A network that saw a mark on nine in ten of the 8s, its control, and an audit of it."""
    images, labels = digits(seed=0)
    is_marked = (labels == 8) & (torch.arange(len(labels)) % 10 > 0)
    marked = torch.where(is_marked[:, None, None, None], with_mark(images), images)
    model, control = (
        train_classifier(x[:1200], labels[:1200], seed=0, progress=False) for x in (marked, images)
    )
    audited = torch.isin(labels, torch.tensor([3, 5, 8])) & (torch.arange(len(labels)) < 1200)
    audit = cl.audit(model, marked[audited], labels[audited], namer=None, progress=False)
    return SimpleNamespace(
        model=model,
        control=control,
        audit=audit,
        concept=audit.to_frame().query("label == 8")["concept"].iloc[0],
        audited=(marked[audited], labels[audited]),
        is_marked=is_marked[audited].numpy(),
        training=(marked[:1200], labels[:1200]),
        clean=(images[:1200], labels[:1200]),
        unseen=(images[1200:], labels[1200:]),
    )
