"""Concept bottlenecks on photos of animals: correcting concepts raises accuracy in each regime.

After Koh et al. (2020), on ten classes of Tiny ImageNet with the attributes of Animals with
Attributes (Xian et al., 2018). Attributes belong to classes, and the match of classes is
model-labelled. The backbone is a frozen ResNet-18 at 64 pixels, whose features are computed once.
"""

import pandas as pd
import torch
from torch import nn

import conceptlens as cl
from experiments.datasets import Labelled, tiny_imagenet
from experiments.discovered import pretrained
from experiments.frame import Claim, MissingData, Setup

MODEL = "timm:resnet18.a1_in1k"
# The regime and λ of each model. The paper takes λ = 0.01 for birds and 1 for X-rays.
VARIANTS = {
    "independent": ("independent", 1.0),
    "sequential": ("sequential", 1.0),
    "joint, λ = 0.01": ("joint", 0.01),
    "joint, λ = 1": ("joint", 1.0),
}


def run(setup: Setup) -> list[Claim]:
    table = _attributes(setup)
    truth = torch.tensor(table.to_numpy()).float()
    (x, y), (test_x, test_y) = _features(setup)
    curves, models = {}, {}
    for name, (regime, weight) in VARIANTS.items():
        model = cl.ConceptBottleneck(
            nn.Identity(),
            features=x.shape[1],
            concepts=list(table.columns),
            classes=list(table.index),
            regime=regime,
            seed=setup.seed,
        )
        epochs = setup.choose(smoke=1, laptop=30, paper=200)
        models[name] = cl.fit_bottleneck(
            model, x, truth[y], y, epochs=epochs, concept_weight=weight, seed=setup.seed
        )
        curves[name] = cl.intervention_curve(model, test_x, truth[test_y], test_y, seed=setup.seed)
    setup.keep(cl.plot(curves["independent"]), "interventions")
    prediction = cl.explain_bottleneck(models["independent"], test_x[0])
    cl.report(prediction, *curves.values()).save(setup.path("report.html"))
    ends = {name: curve.uncertain[[0, -1]] for name, curve in curves.items()}
    means = {name: [curve.random.mean(), curve.uncertain.mean()] for name, curve in curves.items()}
    return [
        Claim(
            "each regime learns the classes",
            {name: pair[0] for name, pair in ends.items()},
            all(pair[0] >= 0.4 for pair in ends.values()),
            "held-out accuracy is at least 40%, where chance is 10%",
        ),
        *(
            Claim(
                f"accuracy rises with intervention ({name})",
                {"before": before, "after": after},
                after >= before + 0.1,
                "correcting every concept adds at least 10 points",
            )
            for name, (before, after) in ends.items()
        ),
        Claim(
            "the most uncertain concepts are the best to correct",
            means,
            all(uncertain > random for random, uncertain in means.values()),
            "in each regime, mean accuracy along the curve is higher than in random order",
        ),
    ]


def _attributes(setup: Setup) -> pd.DataFrame:
    """A row a class, in the order of the labels, and a column for each attribute that varies."""
    path = setup.data / "tiny-imagenet/class_attributes.csv"
    if not path.exists():
        raise MissingData(f"{path} is missing. docs/experiments.md says how to make it.")
    table = pd.read_csv(path).sort_values("wnid")
    folders = sorted(folder.name for folder in path.parent.glob("train/n*"))
    if folders != list(table["wnid"]):
        raise MissingData(f"{path.parent / 'train'} must hold just the classes of {path.name}.")
    table = table.set_index("imagenet_name").loc[:, "black":]
    return table.loc[:, table.nunique() > 1]


def _features(setup: Setup) -> list[Labelled]:
    """Standardised features and labels of the training and validation images."""
    backbone = pretrained(MODEL).model.eval().to(setup.device)
    mean, std = (torch.tensor(backbone.pretrained_cfg[k]).view(3, 1, 1) for k in ("mean", "std"))
    splits = []
    for split in ("train", "val"):
        most = setup.choose(smoke=1, laptop=200, paper=None)
        images, labels = tiny_imagenet(setup.data, split, most=most)
        batches = (((part / 255 - mean) / std).to(setup.device) for part in images.split(100))
        with torch.no_grad():
            parts = [backbone.forward_features(batch).mean(dim=(2, 3)).cpu() for batch in batches]
        splits.append((torch.cat(parts), labels))
    centre, spread = splits[0][0].mean(dim=0), splits[0][0].std()
    return [((features - centre) / spread, labels) for features, labels in splits]
