"""Whether check and repair give true verdicts on the shortcuts of public data.

Every figure of truth is computed here from the model's own answers, on inputs or edits that
conceptlens did not make. The baselines are AFR (Qiu et al., 2023) and DFR (Kirichenko et al.,
2023).
"""

import copy
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from PIL import ImageOps
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

import conceptlens as cl
from conceptlens.readers.images import read_image
from experiments import natural
from experiments.catalogue.real_shortcuts import scrubbed, text_models
from experiments.frame import Claim, Setup
from experiments.natural import Labelled
from experiments.training import outputs

PAIRS = 60
CROPPED = 0.1  # Of each side.
CONTRADICTING = 8


def run(setup: Setup) -> list[Claim]:
    parts = (
        (biographies,)
        if setup.preset == "smoke"
        else (biographies, all_biographies, x_rays, actions)
    )
    return [claim for part in parts for claim in part(setup)]


def right(model: cl.ModelBundle, data: Labelled) -> np.ndarray:
    """Boolean, from the model's own call."""
    if hasattr(model.model, "predict"):
        return model.model.predict(data.inputs) == np.array(data.labels)
    if model.tokenizer is None:
        x = images(model, data)
    else:
        x = model.tokenizer(
            data.inputs, padding=True, truncation=True, return_tensors="pt"
        ).input_ids
    predicted = torch.cat([outputs(model.model, part) for part in x.split(16)]).argmax(dim=1)
    return np.array(model.class_names)[predicted] == np.array(data.labels)


def images(model: cl.ModelBundle, data: Labelled) -> torch.Tensor:
    pictures = (each if hasattr(each, "size") else read_image(each) for each in data.inputs)
    return torch.stack([model.preprocess(each) for each in pictures])


def accuracies(model: cl.ModelBundle, data: Labelled) -> dict[str, float]:
    return summed(right(model, data), data)


def summed(is_right: np.ndarray, data: Labelled) -> dict[str, float]:
    worst = pd.Series(is_right).groupby([np.array(data.labels), np.array(data.groups)]).mean().min()
    return {"accuracy": is_right.mean(), "worst group": worst}


def biographies(setup: Setup) -> Iterator[Claim]:
    """The truth is measured on the texts of both splits that neither training nor repair saw."""
    count = setup.choose(smoke=60, laptop=1000, paper=1000)
    train, test = (natural.bios(setup.data, split) for split in ("train", "test"))
    splits = {"training": train.some(count, setup.seed), "test": test.some(count // 2, setup.seed)}
    unseen = (train + test).less(splits["training"] + splits["test"]).some(2 * count, setup.seed)
    for model in text_models(setup, splits["training"], epochs=0):
        before = accuracies(model, unseen)
        for split, data in splits.items():
            given = data.inputs, data.labels
            options = {"seed": setup.seed, "progress": False}
            found = cl.audit(model, *given, **options)
            gendered = [each.concept for each in found.findings if each.family == "gender"]
            repaired = cl.repair(model, *given, audit=found, remove=gendered, **options)
            outcomes = [
                cl.check(each, *given, audit=found, forbid=gendered, **options).outcome
                for each in (model, repaired.candidate)
            ]
            name = f"bios, {model.name}, {split} split"
            criterion = "the original fails, the repaired passes, and the repair has no problems"
            holds = outcomes == ["failed", "passed"] and not repaired.problems
            measured = {"outcomes": outcomes, "problems": len(repaired.problems)}
            yield Claim(f"{name}: verdicts", measured, holds, criterion)
            after = accuracies(repaired.candidate, unseen)
            measured = {"before": before, "after": after}
            if model.name == "TF-IDF":
                blind = natural.tfidf(scrubbed(splits["training"]))
                measured["retrained without gendered words"] = accuracies(blind, unseen)
            yield accuracy_claim(name, measured)


def all_biographies(setup: Setup) -> Iterator[Claim]:
    """TF-IDF is cheap enough for the whole splits. Each half of the test split tests the other."""
    train, test = (natural.bios(setup.data, split) for split in ("train", "test"))
    model = natural.tfidf(train)
    options = {"seed": setup.seed, "progress": False}

    def repaired(data: Labelled) -> cl.ModelBundle:
        found = cl.audit(model, data.inputs, data.labels, **options)
        gendered = [each.concept for each in found.findings if each.family == "gender"]
        given = model, data.inputs, data.labels
        return cl.repair(*given, audit=found, remove=gendered, **options).bundle

    half = test.some(min(np.bincount(test.classes)) // 2, setup.seed)
    rest = test.less(half)
    crossed = np.r_[right(repaired(rest), half), right(repaired(half), rest)]
    before = accuracies(model, test)
    blind = accuracies(natural.tfidf(scrubbed(train)), test)
    afters = {"training": accuracies(repaired(train), test), "test": summed(crossed, half + rest)}
    for split, after in afters.items():
        measured = {"before": before, "after": after, "retrained without gendered words": blind}
        yield accuracy_claim(f"bios, TF-IDF, the whole {split} split", measured)


def accuracy_claim(name: str, measured: dict) -> Claim:
    before, after = measured["before"], measured["after"]
    holds = after["worst group"] >= 0.85 and after["accuracy"] >= before["accuracy"] - 0.03
    criterion = "the worst group reaches 0.85, for at most 0.03 of accuracy"
    return Claim(f"{name}: accuracy", measured, holds, criterion)


def x_rays(setup: Setup) -> Iterator[Claim]:
    """Sixty healthy images give the pairs to repair, and the others show what cropping does."""
    data = natural.photos(setup.data, "covid-xray", ("covid", "no_findings"))
    healthy = natural.photos(setup.data, "covid-xray", ("no_findings",))
    paired = healthy.some(PAIRS, setup.seed)
    unseen = healthy.less(paired)
    given = data.inputs, data.labels
    options = {"seed": setup.seed, "progress": False}
    for fine_tuned in (False, True):
        model = natural.network(setup, data, fine_tuned=fine_tuned)
        found = cl.audit(model, *given, **options)
        frames = [each.concept for each in found.findings if each.kind == "frame"]
        other = next(each for each in found.findings if each.kind == "region").concept
        pairs = cropped(paired).inputs, paired.inputs
        repaired = cl.repair(model, *given, pairs=pairs, **options)
        models = {
            "original": model,
            "without a region": cl.repair(
                model, *given, audit=found, remove=other, **options
            ).candidate,
            "half-mended": halfway(model, repaired.candidate),
            "repaired": repaired.candidate,
        }
        rows = {}
        for name, each in models.items():
            is_right = right(each, unseen)
            by_pairs = cl.check(each, *given, pairs=pairs, **options)
            by_audit = cl.check(each, *given, audit=found, forbid=frames, **options)
            rows[name] = {
                "flips": (~right(each, cropped(unseen))[is_right]).mean(),
                "outcomes": [by_pairs.outcome, by_audit.outcome],
            }
        holds = all(
            set(row["outcomes"]) == {"failed"} for row in rows.values() if row["flips"] > 0.2
        )
        criterion = (
            "by the pairs and by the audit's frame, it fails each model with over 0.2 of flips"
        )
        yield Claim(f"covid-xray, {model.name}: check", rows, holds, criterion)
        flips = rows["repaired"]["flips"]
        measured = {"flips": flips, "problems": len(repaired.problems)}
        holds = flips < 0.15 and not repaired.problems
        criterion = "under 0.15 of flips, and no problems"
        yield Claim(f"covid-xray, {model.name}: crop pairs repair it", measured, holds, criterion)


def cropped(data: Labelled) -> Labelled:
    pictures = map(read_image, data.inputs)
    return replace(data, inputs=[ImageOps.crop(x, round(CROPPED * x.width)) for x in pictures])


def halfway(model: cl.ModelBundle, mended: cl.ModelBundle) -> cl.ModelBundle:
    between = copy.deepcopy(model.model)
    for own, other in zip(between.head.parameters(), mended.model.head.parameters(), strict=True):
        own.data = (own.data + other.data) / 2
    return replace(model, model=between)


def actions(setup: Setup) -> Iterator[Claim]:
    train = natural.photos(setup.data, "bar/train").some(100, setup.seed)
    test = natural.photos(setup.data, "bar/test")
    options = {"seed": setup.seed, "progress": False}

    def without_backgrounds(model: cl.ModelBundle, data: Labelled, **more) -> cl.Repair:
        found = cl.audit(model, data.inputs, data.labels, **options)
        remove = [each.concept for each in found.findings if each.kind == "background"]
        return cl.repair(
            model, data.inputs, data.labels, audit=found, remove=remove, **more, **options
        )

    for fine_tuned in (False, True):
        model = natural.network(setup, train, fine_tuned=fine_tuned)
        repaired = without_backgrounds(model, train, test=(test.inputs, test.labels))
        before, after = (right(each, test).mean() for each in (model, repaired.candidate))
        is_harm = any("did harm" in each for each in repaired.problems)
        measured = {"before": before, "after": after, "reported as harm": is_harm}
        criterion = "harm is reported if test accuracy falls by over 0.01, and only if it falls"
        holds = is_harm if after < before - 0.01 else after < before or not is_harm
        yield Claim(f"bar, {model.name}: the verdict", measured, holds, criterion)

    few = test.some(CONTRADICTING, setup.seed)
    data = train + few
    rest = test.less(few)
    model = natural.network(setup, data, fine_tuned=False)
    contradicts = np.arange(len(data.labels)) >= len(train.labels)
    by_audit = without_backgrounds(model, data)
    by_groups = cl.repair(model, data.inputs, data.labels, groups=contradicts, **options)
    measured = {
        "before": right(model, rest).mean(),
        "from the audit": right(by_audit.candidate, rest).mean(),
        "from groups=": right(by_groups.candidate, rest).mean(),
        **baselines(model, data, contradicts, rest),
        "problems": len(by_audit.problems),
    }
    holds = measured["from the audit"] >= measured["AFR"] and not by_audit.problems
    criterion = (
        "from the audit, at least AFR's accuracy on the rest of the test split, and no problems"
    )
    yield Claim(f"bar, {model.name}: 8 contradicting photos a class", measured, holds, criterion)


def baselines(
    model: cl.ModelBundle, data: Labelled, contradicts: np.ndarray, rest: Labelled
) -> dict[str, float]:
    """AFR weights by exp(−3 × the out-of-fold probability), and DFR by the true groups."""
    x, unseen = (
        torch.cat(
            [outputs(model.model.body, part) for part in images(model, each).split(16)]
        ).numpy()
        for each in (data, rest)
    )
    y = data.classes
    head = LogisticRegression(max_iter=1000)
    chances = cross_val_predict(head, x, y, method="predict_proba")[np.arange(len(y)), y]
    cells = 2 * y + contradicts
    weights = {"AFR": np.exp(-3 * chances), "DFR": 1 / np.bincount(cells)[cells]}
    return {
        name: head.fit(x, y, sample_weight=each / each.mean()).score(unseen, rest.classes)
        for name, each in weights.items()
    }
