"""Figures 2 to 6 of Liu et al. on Tiny ImageNet."""

from experiments.datasets import tiny_imagenet
from experiments.frame import Claim, Setup
from experiments.protocol import Scale, study_images

LAPTOP = Scale(epochs=30, checkpoints=(2, 10), studied=5, classes=3, draws=3, cells=10, stride=2)


def run(setup: Setup) -> list[Claim]:
    classes = setup.choose(smoke=2, laptop=10, paper=None)
    most = setup.choose(smoke=8, laptop=200, paper=None)
    train, test = (
        tiny_imagenet(setup.data, split, classes=classes, most=most) for split in ("train", "val")
    )
    return study_images("tiny-imagenet", train, test, LAPTOP, setup)
