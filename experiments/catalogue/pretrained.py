"""Figures 2 to 6 of Liu et al. on a pretrained ResNet-18, beside one with random weights."""

import copy
from dataclasses import replace

import numpy as np
import torch

import conceptlens as cl
from experiments.datasets import locate
from experiments.discovered import pretrained
from experiments.frame import Claim, Setup
from experiments.protocol import CENTRAL_CELLS
from experiments.training import seeded
from experiments.trends import exponential, trend

MODEL, CLASSES = "timm:resnet18.a1_in1k", {"zebra": 340, "waffle_iron": 891}


def run(setup: Setup) -> list[Claim]:
    count, cells = setup.choose(smoke=(1, 3), laptop=(2, 10), paper=(10, 12))
    photos = [
        file
        for name in CLASSES
        for file in sorted(locate(setup.data, f"imagenet/{name}").iterdir())[:count]
    ]
    reference = sorted(locate(setup.data, "imagenet/random").iterdir())[: 16 * count]
    chosen = np.random.default_rng(setup.seed).choice(CENTRAL_CELLS, cells, replace=False)
    models = {"pretrained": pretrained(MODEL, device=setup.device)}
    if setup.preset != "smoke":
        models["random weights"] = untrained(models["pretrained"], reference, setup.seed)
    claims = []
    for name, model in models.items():
        is_trained = name == "pretrained"
        study = cl.study(
            model,
            photos,
            np.repeat([*CLASSES.values()], count),
            reference=reference,
            baseline=cl.Tau(2.0),
            players=cl.Patches(8, sorted(chosen.tolist())),
            draws=setup.choose(smoke=2, laptop=3, paper=5),
            attack=cl.PGD() if is_trained and setup.preset != "smoke" else None,
            seed=setup.seed,
        )
        cl.save(study, setup.path(f"{name}.conceptlens"))
        frame = study.to_frame().set_index("order")
        found = [exponential("variance", frame["variance"])]
        trends = {"stability": "falls", "instability": "rises"}
        trends |= {"adversarial": "rises"} if is_trained else {}
        found += [trend(key, frame[key], way, "in this model") for key, way in trends.items()]
        claims += [replace(each, claim=f"{name}: {each.claim}") for each in found]
    return claims


@torch.no_grad()
def untrained(bundle: cl.ModelBundle, photos: list, seed: int) -> cl.ModelBundle:
    """The same architecture with fresh weights, and its batch norms set from the photos."""
    from PIL import Image

    model = copy.deepcopy(bundle.model)
    with seeded(seed):
        for module in model.modules():
            getattr(module, "reset_parameters", lambda: None)()
            if isinstance(module, torch.nn.BatchNorm2d):
                module.momentum = None
    x = torch.stack([bundle.preprocess(Image.open(each).convert("RGB")) for each in photos[:32]])
    model.train()(x.to(next(model.parameters())))
    return replace(bundle, model=model.eval(), name="untrained ResNet-18")
