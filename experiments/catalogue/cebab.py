"""Whether labels alone put four aspects of a review in the order of their true effects.

People edited restaurant reviews to change one aspect at a time (CEBaB; Abraham et al., 2022). An
aspect's true effect is what its edit from negative to positive does to DistilBERT's log-odds. The
estimates see only other reviews, one of each, with their aspects' labels.
"""

from itertools import pairwise

import numpy as np
import pandas as pd

import conceptlens as cl
from experiments.datasets import locate
from experiments.discovered import pretrained
from experiments.frame import Claim, Setup

MODEL = "hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ASPECTS = ("food", "service", "ambiance", "noise")
SIDES = ["Negative", "Positive"]
LAYER = "distilbert.transformer.layer.5"  # The last, of which the head reads the first token.
ASKED = {"target": "POSITIVE", "score": "log_odds", "progress": False}


def run(setup: Setup) -> list[Claim]:
    model = pretrained(MODEL, device=setup.device)
    edited = reviews(setup, "test").head(setup.choose(smoke=150, laptop=None, paper=None))
    labelled = reviews(setup, "train_exclusive").head(
        setup.choose(smoke=150, laptop=None, paper=None)
    )
    truth = {
        aspect: cl.causal_effect(model, pairs=edits(edited, aspect), **ASKED).effects.item()
        for aspect in ASPECTS
    }
    effects = cl.causal_effect(
        model, labelled.text.tolist(), concept_labels=labelled[[*ASPECTS]], values=SIDES, **ASKED
    )
    estimates = {
        "adjusted for the other aspects": effects.effect("adjusted").ravel(),
        "observed difference": effects.effect("observed").ravel(),
        **by_directions(setup, model, labelled),
    }
    order = sorted(truth, key=truth.get, reverse=True)
    intervals = effects.to_frame().query("method == 'adjusted'")[["low", "high"]].to_numpy()
    claims = [Claim("true effects", truth, min(truth.values()) > 0, "each is above zero")]
    for method, values in estimates.items():
        measured = dict(zip(ASPECTS, values, strict=True))
        holds = all(measured[a] > measured[b] for a, b in pairwise(order))
        if method.startswith("adjusted"):
            measured["95% intervals"] = intervals.tolist()
        claims.append(Claim(method, measured, holds, "the order is that of the true effects"))
    return claims


def reviews(setup: Setup, split: str) -> pd.DataFrame:
    table = pd.read_csv(locate(setup.data, f"cebab/{split}.csv"))
    names = {f"{aspect}_aspect_majority": aspect for aspect in ASPECTS}
    return table.rename(columns=names | {"description": "text"})


def edits(table: pd.DataFrame, aspect: str) -> tuple[list[str], list[str]]:
    """Two versions of one review, in which only this aspect was edited: negative, and positive."""
    versions = table[table.is_original | (table.edit_type == aspect)]
    negative, positive = (versions[versions[aspect] == side] for side in SIDES)
    both = negative.merge(positive, on="original_id")
    return both.text_x.tolist(), both.text_y.tolist()


def by_directions(setup: Setup, model: cl.ModelBundle, table: pd.DataFrame) -> dict[str, list]:
    """Each aspect's direction parts the reviews that praise it from those that blame it."""
    most = setup.choose(smoke=10, laptop=120, paper=120)
    inputs = table.text.head(setup.choose(smoke=60, laptop=600, paper=None)).tolist()
    tests = []
    for aspect in ASPECTS:
        negative, positive = (table.text[table[aspect] == side].head(most) for side in SIDES)
        test = cl.tcav(
            model,
            inputs[:most],
            concepts={aspect: positive.tolist()},
            random=negative.tolist(),
            layers=[LAYER],
            pooling="first",
            seed=setup.seed,
            **ASKED,
        )
        tests.append(test)
    directions = np.vstack([test.cavs[LAYER].directions for test in tests])
    concepts = cl.Concepts(directions, names=ASPECTS, layer=LAYER, pooling="first")
    shares = cl.concept_shap(model, inputs, concepts=concepts, seed=setup.seed, progress=False)
    return {
        "TCAV score": [test.scores.item() for test in tests],
        "TCAV effect": [test.effects.item() for test in tests],
        "ConceptSHAP": shares.values.tolist(),
    }
