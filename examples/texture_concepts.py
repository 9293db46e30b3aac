"""Test which textures a ResNet-50 and a vision transformer use for a class.

Without folders it draws zebras, and asks whether the models use stripes or dots for them.
The sets are small, for speed: real work needs about 50 images a concept and 300 random ones.
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data

import conceptlens as cl

OUT = Path("conceptlens-out/texture_concepts")
MODELS = ["timm:resnet50.a1_in1k", "hf:google/vit-base-patch16-224"]
SIZE = 224
rng = np.random.default_rng(0)


def draw_pattern(name: str) -> np.ndarray:
    """A mask of the dark parts, at a random angle and scale, and warped as on a hide."""
    y, x = np.mgrid[:SIZE, :SIZE] / rng.uniform(14, 26)
    angle, phase = rng.uniform(0, np.pi, 2)
    u, v = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    u += 0.6 * np.sin(0.7 * v + phase) * np.cos(0.5 * u)
    return u % 1 < 0.5 if name == "striped" else np.hypot(u % 1 - 0.5, v % 1 - 0.5) < 0.25


def draw_texture(name: str) -> Image.Image:
    dark, light = rng.integers(0, 60, 3), rng.integers(190, 256, 3)
    return Image.fromarray(np.where(draw_pattern(name)[..., None], dark, light).astype(np.uint8))


def draw_zebra() -> Image.Image:
    top, left = rng.integers(512 - SIZE, size=2)
    grass = data.grass()[top : top + SIZE, left : left + SIZE, None] * np.array([1.0, 0.95, 0.55])
    horse = np.array(Image.fromarray(~data.horse()).resize((SIZE, SIZE)))
    hide = np.where(draw_pattern("striped"), 25, 230)
    return Image.fromarray(np.where(horse[..., None], hide[..., None], grass).astype(np.uint8))


def crop_photos(count: int) -> list[Image.Image]:
    photos = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    crops = []
    for index in rng.integers(len(photos), size=count):
        top, left = rng.integers(np.array(photos[index].shape[:2]) - SIZE)
        crops.append(Image.fromarray(photos[index][top : top + SIZE, left : left + SIZE]))
    return crops


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", action="append", help="repeatable (default: both)")
parser.add_argument("--target", default="zebra", help="the class in question")
parser.add_argument("--inputs", type=Path, help="a folder of images of that class")
parser.add_argument("--concept", type=Path, action="append", help="a folder; repeatable")
parser.add_argument("--random", type=Path, help="a folder of ordinary photos")
args = parser.parse_args()

inputs = args.inputs or [draw_zebra() for _ in range(8)]
random = args.random or crop_photos(40)
concepts = args.concept or {
    name: [draw_texture(name) for _ in range(15)] for name in ("striped", "dotted")
}

results = []
for model in args.model or MODELS:
    result = cl.tcav(model, inputs, concepts=concepts, random=random, target=args.target)
    print(model, result, sep="\n", end="\n\n")
    results.append(result)
print("Report:", cl.report(*results).save(OUT / "report.html"))
