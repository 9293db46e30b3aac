"""TCAV on ResNet-18: 3 layers, 3 concepts of 50 images, 500 random photos and 50 zebras.

Each function does its set-up, and returns the work to be timed. All of them decode the images.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.models import ResNet50_Weights, resnet50

import conceptlens as cl
from benchmarks.models import noise
from experiments.datasets import DEFAULT_FOLDER, locate

MODEL = "timm:resnet18.a1_in1k"
LAYERS = ["layer2", "layer3", "layer4"]
CONCEPTS = ("striped", "dotted", "zigzagged")
ZEBRA = 340
RANDOM_SETS = 10
BATCH_SIZE = 8


def ours(size: int = 50) -> Callable[[], Any]:
    """The default call, with its permutation test."""
    bundle, (zebras, concepts, random) = cl.load_model(MODEL), _files(size)
    tcav = cl.tcav
    return lambda: tcav(
        bundle,
        zebras,
        concepts=concepts,
        random=random,
        layers=LAYERS,
        target=ZEBRA,
        progress=False,
    )


def on_files(device: str) -> Callable[[], Any]:
    """The same sizes on ResNet-50 with random weights, and 700 JPEG files of noise."""
    transform = ResNet50_Weights.DEFAULT.transforms()
    model = resnet50().eval().to(device)
    bundle = cl.ModelBundle(model=model, name="resnet50", preprocess=transform)
    folder = tempfile.TemporaryDirectory()
    files = [Path(folder.name, f"{seed}.jpg") for seed in range(700)]
    for seed, file in enumerate(files):
        noise(seed).save(file, quality=90)
    concepts = {name: files[50 * k :][:50] for k, name in enumerate(CONCEPTS, 1)}

    def work() -> str:
        options = {"layers": LAYERS, "target": ZEBRA, "progress": False}
        cl.tcav(bundle, files[:50], concepts=concepts, random=files[200:], **options)
        return folder.name  # The folder lasts as long as this function does.

    if device != "cpu":
        work()
    return work


def captum(size: int = 50) -> Callable[[], Any]:
    """Captum's default classifier, for each concept against each of ten random sets."""
    from captum.concept import TCAV, Concept

    bundle, (zebras, concepts, random) = cl.load_model(MODEL), _files(size)
    sets = concepts | {f"random{k}": random[k::RANDOM_SETS] for k in range(RANDOM_SETS)}
    named = [Concept(k, name, _loader(bundle, sets[name])) for k, name in enumerate(sets)]
    pairs = [[own, other] for own in named[: len(concepts)] for other in named[len(concepts) :]]

    def work() -> Any:
        with tempfile.TemporaryDirectory() as folder:
            tcav = TCAV(bundle.model.eval(), LAYERS, save_path=folder)
            return len(
                tcav.interpret(torch.cat(list(_loader(bundle, zebras))), pairs, target=ZEBRA)
            )

    return work


def bare(size: int = 50) -> Callable[[], Any]:
    """A forward pass of every example, and a backward pass of the zebras as far as the layers."""
    bundle, (zebras, concepts, random) = cl.load_model(MODEL), _files(size)
    model = bundle.model.eval().requires_grad_(False)
    others = [file for files in (*concepts.values(), random) for file in files]

    def work() -> None:
        with torch.inference_mode():
            for batch in _loader(bundle, others):
                model(batch)
        shallowest = model.get_submodule(LAYERS[0])
        with shallowest.register_forward_hook(lambda *call: call[-1].detach().requires_grad_()):
            for batch in _loader(bundle, zebras):
                model(batch)[:, ZEBRA].sum().backward()

    return work


def _files(size: int) -> tuple[list[Path], dict[str, list[Path]], list[Path]]:
    def first(folder: str, count: int) -> list[Path]:
        return sorted(locate(DEFAULT_FOLDER, folder).iterdir())[:count]

    concepts = {name: first(f"dtd/{name}", size) for name in CONCEPTS}
    return first("imagenet/zebra", size), concepts, first("imagenet/random", RANDOM_SETS * size)


def _loader(bundle: Any, files: list[Path]) -> DataLoader:
    def decode(batch: list[Path]) -> torch.Tensor:
        return torch.stack([bundle.preprocess(Image.open(file).convert("RGB")) for file in batch])

    return DataLoader(files, batch_size=BATCH_SIZE, collate_fn=decode)
