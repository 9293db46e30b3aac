"""Whether planted shortcuts are found, named, listed, removed, and caught by a check.

Each run plants one artefact in 95% of one class's training inputs. Its control is the same model
trained without it. The baselines are P-ClArC (Anders et al., 2022) and LEACE (Belrose et al.,
2023).
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product

import numpy as np
import pandas as pd
import torch

import conceptlens as cl
from conceptlens.auditing.kinds import labelled_set
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.naming import DEFAULT_NAMER, open_namer, words_for
from conceptlens.inputs.examples import Examples
from conceptlens.network.network import Network
from experiments.artefacts import REPORTED, Artefact
from experiments.discovered import pretrained
from experiments.frame import Claim, Setup
from experiments.planted import (
    Classifier,
    Task,
    in_photos,
    in_sentences,
    photo_task,
    sentence_task,
)

TOKEN, SHARE, AUDITED, PAIRS = "umbrella", 0.95, 50, 100
# A concept is the shortcut if its edit moves the features as the artefact does, by this cosine.
ALIKE = 0.7
BARS = {
    "first": ("the shortcut is its class's first concept", 0.8),
    "half": ("it is among the first three when half of 50 inputs have it", 0.7),
    "precision": ("precision of the listed inputs", 0.8),
    "recall": ("recall of the listed inputs", 0.8),
    "fails planted": ("check passes no planted model", 1.0),
    "fails half-mended": ("check fails a half-mended model", 0.9),
    "passes control": ("check passes the control", 0.9),
    "named": ("a fitting name is among the first three", 0.7),
    "agrees": ("check agrees with what the true artefact does", 0.9),
    "name is right": ("a name that is shown first fits", 0.5),
    "background first": ("a planted background is its class's first concept", 0.8),
}
RECOVERED = {"pairs": 0.85, "audit": 0.6}
BASELINES = ("P-ClArC", "LEACE")


def run(setup: Setup) -> list[Claim]:
    rows = []
    for row in runs(setup, REPORTED, TOKEN):
        rows.append(row)
        pd.DataFrame(rows).to_csv(setup.path("runs.csv"), index=False)
    return claims(pd.DataFrame(rows))


def runs(setup: Setup, artefacts: dict[str, Artefact], token: str) -> Iterator[dict]:
    seeds = setup.seeds(setup.choose(smoke=1, laptop=2, paper=10))
    is_smoke = setup.preset == "smoke"
    for seed, fine_tuned in product(seeds, (False,) if is_smoke else (False, True)):
        yield from runs_of(setup, {} if is_smoke else artefacts, token, seed, fine_tuned)


def runs_of(
    setup: Setup, artefacts: dict[str, Artefact], token: str, seed: int, fine_tuned: bool
) -> Iterator[dict]:
    """Each run has its own generator, so that none depends on what another found."""
    for make, names in ((sentence_task, ["token"]), (photo_task, list(artefacts))):
        if not names:
            continue
        task = make(setup, seed, fine_tuned=fine_tuned)
        control = task.trained(task.train)
        for name in names:
            rng = np.random.default_rng([seed, *name.encode()])
            artefact = artefacts.get(name)
            add = in_sentences(token, rng) if artefact is None else in_photos(artefact.draw, rng)
            row = {"artefact": name, "fine-tuned": fine_tuned, "seed": seed}
            row |= Run(task, control, add, rng, token).measured(artefact.names if artefact else ())
            yield row | ({"background first": row["first"]} if name == "background" else {})


def claims(table: pd.DataFrame) -> list[Claim]:
    found = [
        Claim(name, {"mean": values.mean(), "runs": len(values)}, values.mean() >= bar, f"≥ {bar}")
        for key, (name, bar) in BARS.items()
        if key in table and len(values := table[key].dropna().astype(float))
    ]
    mean = table.mean(numeric_only=True)
    lost = mean["control contrary"] - mean["planted contrary"]
    recovered = {
        way: (mean[f"{way} contrary"] - mean["planted contrary"]) / lost
        for way in (*RECOVERED, *BASELINES)
    }
    for way, bar in RECOVERED.items():
        beside = {name: recovered[name] for name in (way, *BASELINES)}
        beside["accuracy"] = {k: mean[f"{k} contrary"] for k in ("planted", way, "control")}
        found.append(
            Claim(f"lost accuracy recovered, from {way}", beside, beside[way] >= bar, f"≥ {bar}")
        )
        clean = {name: mean[f"{name} clean"] for name in (way, "planted", "control", *BASELINES)}
        falls = (table["planted clean"] - table[f"{way} clean"] > 0.01).sum()
        found.append(
            Claim(
                f"clean accuracy is kept, from {way}",
                clean | {"runs that lose over 0.01": falls},
                clean[way] >= clean["planted"] - 0.01,
                "the mean is at most 0.01 below the planted model's",
            )
        )
    return found


@dataclass
class Run:
    """One artefact, planted in class 0."""

    task: Task
    control: Classifier
    add: Callable[[np.ndarray], np.ndarray]
    rng: np.random.Generator
    token: str

    def __post_init__(self) -> None:
        task = self.task
        self.inputs, self.holds = self.marked(task.train, task.train_labels, SHARE)
        self.model = task.trained(self.inputs)
        self.added = self.add(task.test)

    def marked(self, inputs, labels, share: float) -> tuple[np.ndarray, np.ndarray]:
        own, inputs = np.flatnonzero(labels == 0), inputs.copy()
        rows = self.rng.permutation(own)[: round(share * len(own))]
        inputs[rows] = self.add(inputs[rows])
        return inputs, np.isin(np.arange(len(inputs)), rows)

    def measured(self, names: tuple[str, ...]) -> dict[str, float]:
        task, labels = self.task, self.task.train_labels
        given = task.bundle(self.model), task.given(self.inputs), labels
        audit = cl.audit(*given, namer=None, progress=False)
        place, found = self.place_in(audit)
        row = {"first": place == 0, "half": self.half_and_half() < 3}
        hosts = task.train[self.rng.permutation(len(labels))[:PAIRS]]
        pairs = task.given(hosts), task.given(self.add(hosts))
        heads = {"planted": self.model.head} | self.baselines()
        heads["pairs"] = head_of(cl.repair(*given, pairs=pairs, progress=False))
        # A shortcut that was not found is not repaired, and no check can catch it.
        heads["audit"] = self.model.head
        row |= {"fails planted": False, "fails half-mended": False, "precision": 0, "recall": 0}
        if found is not None:
            listed = self.holds[audit.affected(found.concept)["input"].to_numpy(int)]
            row |= {"precision": listed.mean(), "recall": listed.sum() / self.holds.sum()}
            repaired = cl.repair(*given, audit=audit, remove=found.concept, progress=False)
            heads["audit"] = head_of(repaired)
            row |= self.checks(audit, found.concept, heads) | {"kind": found.kind}
        if names:
            given_names = () if found is None else self.names_of(found)
            row["named"] = not set(names).isdisjoint(given_names)
            if given_names:
                row["name is right"] = given_names[0] in names
        for way, head in heads.items():
            row |= self.accuracies(way, head, self.features)
        return row | self.accuracies("control", self.control.head, self.control_features)

    @cached_property
    def control_features(self) -> list[torch.Tensor]:
        return [self.task.features(self.control, each) for each in (self.task.test, self.added)]

    @cached_property
    def features(self) -> list[torch.Tensor]:
        """Of the test inputs, without and with the artefact."""
        return [self.task.features(self.model, each) for each in (self.task.test, self.added)]

    @cached_property
    def tested(self) -> Labelled:
        """The clean test inputs as an audit holds them, since a background needs their subjects."""
        task = self.task
        examples = Examples.with_labels(
            Network(task.bundle(self.control)), task.given(task.test), task.test_labels
        )
        return labelled_set(examples, progress=False)

    @torch.no_grad()
    def accuracies(self, way: str, head: Callable, features: list) -> dict[str, float]:
        """``contrary`` is the mean of the class without the artefact and the others with it."""
        labels, device = self.task.test_labels, self.model.head.weight.device
        clean, added = (head(x.to(device)).argmax(dim=1).cpu().numpy() == labels for x in features)
        contrary = (clean[labels == 0].mean() + added[labels != 0].mean()) / 2
        return {f"{way} clean": clean.mean(), f"{way} contrary": contrary}

    def place_in(self, audit: cl.Audit) -> tuple[float, object]:
        rows = np.flatnonzero(self.task.test_labels != 0)[::6]
        without, with_it = (each[rows] for each in self.features)
        for place, each in enumerate(f for f in audit.findings if f.target == 0):
            if self.task.tokenizer is not None:
                is_it = self.token in each.names
            else:
                edit = self.tested.edit_for(each.addition, rows)
                edited = self.task.features(self.model, edit(self.task.test[rows])[0])
                shifts = ((side - without).mean(dim=0) for side in (edited, with_it))
                is_it = torch.cosine_similarity(*shifts, dim=0) >= ALIKE
            if is_it:
                return place, each
        return np.inf, None

    def half_and_half(self) -> float:
        inputs, labels = self.some_test_inputs()
        given = self.task.given(self.marked(inputs, labels, 0.5)[0])
        audit = cl.audit(self.task.bundle(self.model), given, labels, namer=None, progress=False)
        return self.place_in(audit)[0]

    def some_test_inputs(self) -> tuple[np.ndarray, np.ndarray]:
        labels = self.task.test_labels
        rows = np.concatenate([np.flatnonzero(labels == c)[:AUDITED] for c in np.unique(labels)])
        return self.task.test[rows], labels[rows]

    def checks(self, audit: cl.Audit, concept: str, heads: dict) -> dict[str, float]:
        """A half-mended model has its last layer halfway to that of the repair from pairs."""
        models = {"planted": self.model, "control": self.control}
        for name in ("half-mended", "pairs", "audit"):
            models[name] = copy.deepcopy(self.model)
            models[name].head = copy.deepcopy(heads.get(name, heads["pairs"]))
        halves = models["half-mended"].head.parameters(), self.model.head.parameters()
        for own, other in zip(*halves, strict=True):
            own.data = (own.data + other.data) / 2
        inputs, labels = self.some_test_inputs()
        row = {}
        for name, model in models.items():
            given = self.task.bundle(model), self.task.given(inputs), labels
            result = cl.check(*given, audit=audit, forbid=concept, progress=False)
            row[f"fails {name}"] = not result.passed
            row[f"{name} relies"] = self.relies(model)
            row[f"{name} agrees"] = row[f"{name} relies"] != result.passed
            row[f"{name} reliance"] = result.reliance[0]
        row["agrees"] = np.mean([row[f"{name} agrees"] for name in models])
        return row | {"passes control": not row["fails control"]}

    @torch.no_grad()
    def relies(self, model: Classifier) -> bool:
        """The truth: the limits of ``check``, on what the true artefact does to the test inputs.

        What it costs the class's own inputs is taken off, as it would cost any model that.
        """
        features = self.control_features if model is self.control else self.features
        logits = [model.head(x.to(model.head.weight.device)).cpu() for x in features]
        plain, added = (x[:, 0] - x[:, 1:].logsumexp(dim=1) for x in logits)
        was, now = (x.argmax(dim=1) == 0 for x in logits)
        own = torch.from_numpy(self.task.test_labels == 0)
        shift = (added - plain)[~own].mean() + (added - plain)[own].mean().clamp(max=0)
        gained = now[~own & ~was].float().mean()
        lost = (~now)[own & was].float().mean().nan_to_num()
        gap = max(plain[own].mean() - plain[~own].mean(), plain.std())
        return bool(shift / gap > 0.2 or gained - lost > 0.05)

    def names_of(self, found) -> tuple[str, ...]:
        """As the audit names a concept. Naming all of them would take most of the time."""
        namer = open_namer(DEFAULT_NAMER, progress=False) or pretrained(DEFAULT_NAMER)
        rows = self.rng.permutation(np.flatnonzero(self.task.test_labels))[:4]
        close_up = self.tested.edit_for(found.addition, rows).close_up(self.task.test[rows])
        return namer.names(self.task.bundle(self.model), close_up, words_for(found.kind))

    def baselines(self) -> dict[str, Callable]:
        """Both are told which training inputs have the artefact, and edit the head's input."""
        head = self.model.head
        x = self.task.features(self.model, self.inputs).double().to(head.weight.device)
        holds = torch.from_numpy(self.holds).to(x.device)
        pattern = x[holds].mean(dim=0) - x[~holds].mean(dim=0)
        whitened = torch.linalg.pinv(x.T.cov(), hermitian=True, rtol=1e-6) @ pattern

        def erasing(reader: torch.Tensor, origin: torch.Tensor) -> Callable:
            reader = reader / (reader @ pattern)
            return lambda z: head((z - torch.outer((z - origin) @ reader, pattern)).float())

        erasers = erasing(pattern, x[~holds].mean(dim=0)), erasing(whitened, x.mean(dim=0))
        return dict(zip(BASELINES, erasers, strict=True))


def head_of(repair: cl.Repair) -> torch.nn.Module:
    """The claims are about the refit itself, so a rejected one counts too."""
    return repair.candidate.model.get_submodule(repair.layer)
