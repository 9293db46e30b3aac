"""Discovery on a pretrained ResNet-18: stripes lead for zebras, and the top concepts matter most.

After Ghorbani et al. (2019). The textures of DTD play no part in finding or ranking the concepts;
they only suggest names afterwards.
"""

from pathlib import Path

import numpy as np

import conceptlens as cl
from experiments.datasets import locate
from experiments.discovered import keep, merits, other_methods, pretrained
from experiments.frame import Claim, Setup

MODEL, ZEBRA = "timm:resnet18.a1_in1k", 340
MARGIN = 0.1
TEXTURES = ("striped", "zigzagged", "dotted", "chequered", "honeycombed", "waffled")


def run(setup: Setup) -> list[Claim]:
    def first(folder: str, count: int) -> list[Path]:
        return sorted(locate(setup.data, folder).iterdir())[:count]

    zebras = first("imagenet/zebra", setup.choose(smoke=8, laptop=50, paper=50))
    size = setup.choose(smoke=2, laptop=25, paper=100)
    names = setup.choose(smoke=TEXTURES[:2], laptop=TEXTURES, paper=TEXTURES)
    textures = {name: first(f"dtd/{name}", size) for name in names}
    model, count = pretrained(MODEL), setup.choose(smoke=2, laptop=None, paper=None)
    found = cl.discover(
        model,
        zebras,
        target=ZEBRA,
        count=count,
        name_from=textures,
        mask_inputs=setup.preset != "smoke",
        seed=setup.seed,
    )
    table = {found.method: merits(found)}
    for method in other_methods(setup):
        other = cl.discover(model, zebras, target=ZEBRA, method=method, seed=setup.seed)
        table[method] = merits(other)
    keep(setup, found, table)
    assert found.curves is not None
    left = {order: curve[:6][-1] for order, curve in found.curves.delete.items()}
    areas = [dict(each).get("striped", 0.5) for each in found.suggestions]
    claims = [
        Claim(
            "the top concept is among the most striped",
            {"area for stripes": areas, "q": found.q_values[0], "drop": found.drops[0]},
            found.q_values[0] <= 0.05 and areas[0] >= np.quantile(areas, 2 / 3) and areas[0] > 0.5,
            "it has q ≤ 0.05, and tells stripes from other textures better than two thirds do",
        ),
        Claim(
            "deleting the top five costs more than five at random",
            {"accuracy": left, "methods": table},
            left["top"] < left["random"] - MARGIN,
            f"{MARGIN:.0%} fewer of the held-out zebras keep their class",
        ),
    ]
    if found.input_curves is not None:
        # Five concepts own nearly a whole zebra, so in the input the first three tell more.
        for verb, sign in (("keep", 1), ("delete", -1)):
            shares = {k: v[1:4].mean() for k, v in getattr(found.input_curves, verb).items()}
            claims.append(
                Claim(
                    f"{verb} in the input: the top concepts matter more than random ones",
                    shares,
                    sign * (shares["top"] - shares["random"]) > MARGIN,
                    f"over one to three concepts, the shares still called zebra differ by {MARGIN}",
                )
            )
    return claims
