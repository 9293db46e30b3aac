"""Figures 2 to 6 of Liu et al. on CIFAR-10."""

from experiments.datasets import cifar10
from experiments.frame import Claim, Setup
from experiments.protocol import Scale, study_images

LAPTOP = Scale(epochs=24, checkpoints=(2, 8), trained=1000, studied=5, classes=3, draws=3, cells=10)


def run(setup: Setup) -> list[Claim]:
    most = setup.choose(smoke=16, laptop=1000, paper=None)
    images, labels = cifar10(setup.data, "test")
    test = images[:most], labels[:most]
    return study_images("cifar10", cifar10(setup.data, "train"), test, LAPTOP, setup)
