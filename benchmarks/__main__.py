"""``python -m benchmarks [--device NAME] [ROW ...]``: each row's two sides, one after the other."""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from benchmarks.measure import Measurement, measure


def line(ours: Measurement, other: float | None = None, difference: float | None = None) -> str:
    cells = [
        f"{ours.seconds:.3g} s",
        "" if other is None else f"{other:.3g} s",
        "" if other is None else f"{other / ours.seconds:,.1f}×",
        f"{ours.gigabytes:.2f} GB" + f", {ours.on_device:.2f} GB on the GPU" * bool(ours.on_device),
        "" if difference is None else f"{difference:.0e}",
    ]
    return " | ".join(cells)


def exact(model: str, players: int = 12, **more: Any) -> str:
    from benchmarks import exact_speed as speed

    case = speed.Case(model, players, **more)
    ours, loop = (measure(partial(side, case)) for side in (speed.ours, speed.plain_loop))
    difference = None if ours.result is None else np.abs(ours.result - loop.result).max()
    return line(ours, loop.seconds * case.masks / len(case.looped), difference)


def language(model: str, players: int, **more: Any) -> str:
    from benchmarks import language_speed as speed

    case = speed.Case(model, players, **more)
    ours, loop = (measure(partial(side, case)) for side in (speed.ours, speed.plain_loop))
    return line(ours, loop.seconds, np.abs(ours.result - loop.result).max())


def tcav_on_files(device: str) -> str:
    from benchmarks import tcav_speed

    return line(measure(partial(tcav_speed.on_files, device)))


def dividends(players: int) -> str:
    from benchmarks import dividend_speed

    ours = measure(partial(dividend_speed.ours, players))
    if players > 14:
        return line(ours)
    peer = measure(partial(dividend_speed.shapiq, players))
    return line(ours, peer.seconds, abs(ours.result - peer.result))


def tcav(other: str) -> str:
    from benchmarks import tcav_speed

    return line(measure(tcav_speed.ours), measure(getattr(tcav_speed, other)).seconds)


def concept_shap() -> str:
    from benchmarks import concept_shap_speed as speed

    ours, loop = measure(speed.ours), measure(speed.one_after_another)
    extrapolated = loop.seconds * (2**speed.CONCEPTS - 1) / speed.LOOPED
    return line(ours, extrapolated, abs(ours.result - loop.result))


def discover(photos: int) -> str:
    from benchmarks import discover_speed

    return line(measure(partial(discover_speed.ours, photos)))


def audit(inputs: str) -> str:
    from benchmarks import audit_speed

    return line(measure(getattr(audit_speed, inputs)))


def command_help() -> str:
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "conceptlens", "--help"], capture_output=True, check=True
        )
        seconds.append(time.perf_counter() - started)
    return f"{np.median(seconds):.2f} s | | | |"


# In this order, since a process starts with its parent's peak memory and the first rows are small.
ROWS: dict[str, Callable[[], str]] = {
    "help": command_help,
    "dividends-14": partial(dividends, 14),
    "dividends-24": partial(dividends, 24),
    "concept-shap": concept_shap,
    "resnet18-cells": partial(exact, "resnet18"),
    "vgg11-cells": partial(exact, "vgg11"),
    "resnet20-cells": partial(exact, "resnet20"),
    "resnet20-study": partial(exact, "resnet20", games=70, studied=True),
    "resnet18-superpixels": partial(exact, "resnet18", superpixels=True),
    "resnet50-superpixels": partial(exact, "resnet50", superpixels=True),
    "resnet18-15-cells": partial(exact, "resnet18", 15),
    "distilbert-words": partial(exact, "distilbert", 10),
    "vit-cells": partial(exact, "vit_tiny"),
    "smollm-words": partial(language, "smollm", 10),
    "smollm-chat": partial(language, "smollm", 8, chat=True),
    "tcav-bare": partial(tcav, "bare"),
    "tcav-captum": partial(tcav, "captum"),
    "discover": partial(discover, 50),
    "discover-500": partial(discover, 500),
    "audit-photos": partial(audit, "photos"),
    "audit-texts": partial(audit, "texts"),
}
# With random weights, so that they need no download and no data.
_ONE_IMAGE = (
    "resnet18",
    "resnet50",
    "vgg11",
    "convnext_tiny",
    "efficientnet_b0",
    "vit_base",
    "resnet20",
)
GPU_ROWS: dict[str, Callable[..., str]] = {
    **{f"{model}-cells": partial(exact, model) for model in _ONE_IMAGE},
    "bert-words": partial(exact, "bert"),
    "bert-120-words": partial(exact, "bert", 120),
    "llama-words": partial(language, "llama", 12),
    "resnet18-games": partial(exact, "resnet18", games=20),
    "vgg11-games": partial(exact, "vgg11", games=20),
    "resnet20-study": partial(exact, "resnet20", games=70, studied=True),
    "tcav-files": tcav_on_files,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Each row's two sides, one after the other.")
    parser.add_argument("rows", nargs="*", metavar="ROW")
    parser.add_argument("--device", default="cpu", help="such as cuda, which has rows of its own")
    asked = parser.parse_args()
    on_device = {name: partial(row, device=asked.device) for name, row in GPU_ROWS.items()}
    rows = on_device | ROWS if asked.device == "cpu" else on_device
    if unknown := set(asked.rows) - set(rows):
        sys.exit(f"There is no row {min(unknown)}. Choose from: {' '.join(rows)}")
    print("| Row | conceptlens | Other side | Ratio | Peak memory | Largest difference |")
    for name in asked.rows or (ROWS if asked.device == "cpu" else GPU_ROWS):
        print(f"| {name} | {rows[name]()} |", flush=True)
