"""``repair``: a copy of a model that no longer uses a concept, and the evidence."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.stats import binomtest

from conceptlens.auditing.candidates import Detectors, cut_between
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.refit import LastLayer, Weights, refitted
from conceptlens.auditing.result import Audit, Finding
from conceptlens.auditing.reuse import Reused
from conceptlens.auditing.trial import Trial, gap_of
from conceptlens.auditing.verdicts import THRESHOLD, Repair
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note, with_notes
from conceptlens.core.progress import track
from conceptlens.core.seeding import generator
from conceptlens.directions.sets import beside
from conceptlens.inputs.types import Inputs, Tokenizer
from conceptlens.readers.bundle import Model

Row = tuple[str, str, int, float, float]

_HELD_OUT = 4  # One in this many.
_FITTED_HOSTS, _TESTED_HOSTS, _OTHER_HOSTS, _OTHER_CONCEPTS = 160, 96, 24, 8
_FEWEST_PAIRS, _SMALLEST_GROUP = 8, 5
_LARGE_FALL, _STILL_FLIPS, _FLATTERED = 1 / 3, 1 / 3, 0.05


@dataclass(frozen=True)
class _Test:
    """The last layer's inputs for held-out hosts: as they are, edited, and under the control.

    Attributes:
        classes: the hosts' true ones, where those are known.
    """

    name: str
    target: int
    plain: np.ndarray
    edited: np.ndarray
    control: np.ndarray
    classes: np.ndarray | None = None


@torch.inference_mode(False)
@with_notes
def repair(
    model: Model,
    inputs: Inputs,
    labels: ArrayLike | str | None = None,
    *,
    audit: Audit | None = None,
    remove: str | int | Sequence[str | int] | None = None,
    pairs: tuple[Inputs, Inputs] | None = None,
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Repair:
    """Remove concepts from a copy of a model, by projecting them out and refitting its last layer.

    A quarter of the inputs and of the pairs is held out, to compare the model before and after.

    Args:
        model: a PyTorch classifier that ends in a linear layer. It is not changed.
        inputs: as in ``audit``. The training split works best, or plenty of inputs like it.
        labels: as in ``audit``.
        audit: an audit of this model.
        remove: the names or numbers of the audit's concepts to remove.
        pairs: in place of ``remove``, ``(without, with_it)``: the same inputs without and with
            the artefact, in the same order.

    Examples:
        Each image has two pixels, the object and a mark, and the model reads only the mark.

        >>> labels = torch.arange(80) % 2
        >>> images = labels.float().view(80, 1, 1, 1).repeat(1, 1, 1, 2)
        >>> model = nn.Sequential(nn.Flatten(), nn.Linear(2, 2))
        >>> model[1].weight.data = torch.tensor([[0.0, 0], [0, 8]])
        >>> model[1].bias.data = torch.tensor([4.0, 0])
        >>> without, marked = (images.index_fill(3, torch.tensor(1), value) for value in (0, 1))
        >>> repaired = cl.repair(model, images, labels, pairs=(without, marked)).model
        >>> [each(marked[:4]).argmax(dim=1).tolist() for each in (model, repaired)]
        [[1, 1, 1, 1], [0, 1, 0, 1]]
    """
    if (pairs is None) == (remove is None) or (remove is not None and audit is None):
        raise ConceptLensError(
            "Say what to remove in one way: audit= with remove= (--audit, --remove), or pairs= "
            "(--without, --with)."
        )
    data = Labelled(
        model,
        inputs,
        labels,
        tokenizer=tokenizer,
        seed=seed,
        batch_size=batch_size,
        progress=progress,
        must_beat_chance=True,
    )
    reused = None if audit is None else Reused(data, audit)
    findings = [] if reused is None or remove is None else reused.named(remove)
    others = [] if reused is None else reused.suspects(findings)[:_OTHER_CONCEPTS]
    last = LastLayer(data)
    sides = None if pairs is None else _sides(data, last, pairs)
    rows, is_held = data.run(capture=last.capture).rows, _held_out(data)
    fitted, tests = [], []
    if sides is not None:
        is_tested = generator(seed, "pairs").permutation(len(sides[0])) % _HELD_OUT == 0
        fitted.append((sides[0][~is_tested], sides[1][~is_tested]))
        without, with_it = (each[is_tested] for each in sides)
        present, (plain, edited) = np.unique(data.classes), map(last.weights, sides)
        target = int(present[(edited.logits - plain.logits).mean(axis=0)[present].argmax()])
        tests.append(_Test("the artefact", target, without, with_it, without))
    with track("Editing inputs", len(findings) + len(others), enabled=progress) as advance:
        for each in (*findings, *others):
            is_other = data.classes != each.target
            if each in findings:
                hosts = data.hosts(is_other & ~is_held, _FITTED_HOSTS, "fitted")
                edited_rows = data.run(each.edit(data.take(hosts))[0], last.capture).rows
                fitted.append((rows[hosts], edited_rows))
            count = _TESTED_HOSTS if each in findings else _OTHER_HOSTS
            hosts = data.hosts(is_other & is_held, count, "tested")
            tests.append(_edited(data, last, each, rows, hosts))
            advance(1)
    shifts = [with_it - without for without, with_it in fitted]
    if not all(each.any() for each in shifts):
        raise ConceptLensError(
            "The model sees no difference within the pairs. Check that one side has the artefact."
        )
    has_bias = last.module.bias is not None
    new = refitted(last.weights, rows[~is_held], data.classes[~is_held], shifts, has_bias=has_bias)
    detectors = Detectors(rows, data.classes)
    strengths = [detectors.of_pairs(*each)(rows) for each in fitted]
    holds = np.any([each >= cut_between(each) for each in strengths], axis=0)
    comparison = _Comparison(
        data, (last.weights, new), rows[is_held], data.classes[is_held], holds[is_held]
    )
    if len(np.unique(data.classes)) < data.task.count:
        note("Some of the model's classes have no inputs here. The effect on them is not known.")
    repaired = _with_weights(data, last, new)
    return Repair(
        model=repaired,
        bundle=replace(data.network.bundle, model=repaired),
        original=data.network.bundle.name,
        removed=tuple(each.name for each in tests[: len(fitted)]),
        layer=last.name,
        rows=(*comparison.accuracies(tests[: len(fitted)]), *comparison.reliances(tests)),
        problems=tuple(comparison.problems(tests[: len(fitted)], tests[len(fitted) :])),
        seed=seed,
    )


def _held_out(data: Labelled) -> np.ndarray:
    order = data.drawn(np.ones(len(data.classes), dtype=bool), len(data.classes), "held out")
    return np.isin(np.arange(len(order)), order[::_HELD_OUT])


def _sides(data: Labelled, last: LastLayer, pairs: tuple[Inputs, Inputs]) -> list[np.ndarray]:
    if not isinstance(pairs, tuple | list) or len(pairs) != 2:
        raise ConceptLensError("Give pairs as two sets of examples: (without, with_it).")
    names = "the inputs without the artefact", "the inputs with the artefact"
    sets = [
        beside(data.examples, each, name, data.seed, labelled=True)
        for each, name in zip(pairs, names, strict=True)
    ]
    if len(sets[0]) != len(sets[1]) or len(sets[0]) < _FEWEST_PAIRS:
        raise ConceptLensError(
            f"The pairs have {len(sets[0]):,} inputs without the artefact and {len(sets[1]):,} "
            f"with it. Give as many of each, and at least {_FEWEST_PAIRS}; 100 work well."
        )
    return [data.run(each, last.capture).rows for each in sets]


def _edited(
    data: Labelled, last: LastLayer, found: Finding, rows: np.ndarray, hosts: np.ndarray
) -> _Test:
    edited, control = (data.run(each, last.capture).rows for each in found.edit(data.take(hosts)))
    return _Test(found.title, found.target, rows[hosts], edited, control, data.classes[hosts])


def _with_weights(data: Labelled, last: LastLayer, weights: Weights) -> torch.nn.Module:
    copies: dict[int, object] = {}
    model = data.network.bundle.model
    new = copy.deepcopy(
        model if isinstance(model, torch.nn.Module) else data.network.module, copies
    )
    layer = copies[id(last.module)]
    assert isinstance(new, torch.nn.Module) and isinstance(layer, torch.nn.Linear | torch.nn.Conv2d)
    with torch.no_grad():
        layer.weight.copy_(torch.from_numpy(weights.matrix).reshape(layer.weight.shape))
        if layer.bias is not None:
            layer.bias.copy_(torch.from_numpy(weights.bias))
    return new


@dataclass(frozen=True)
class _Comparison:
    """The old and the new weights on the held-out inputs, of which some hold a removed concept."""

    data: Labelled
    both: tuple[Weights, Weights]
    rows: np.ndarray
    classes: np.ndarray
    holds: np.ndarray

    def accuracies(self, removed: list[_Test]) -> Iterator[Row]:
        right = self._right(self.rows, self.classes)
        yield _accuracy("all", right)
        groups = []
        for target in np.unique(self.classes).tolist():
            label, is_own = self.data.label_of(target), self.classes == target
            yield _accuracy(f"class {label}", right[:, is_own])
            for word, side in (("with", self.holds), ("without", ~self.holds)):
                if (is_own & side).any():
                    groups.append(
                        row := _accuracy(f"class {label}, {word} it", right[:, is_own & side])
                    )
                    if row[2] < is_own.sum():
                        yield row
        for test in removed:
            if test.classes is not None:
                groups.append(
                    _accuracy(
                        f"other classes, {test.name} added", self._right(test.edited, test.classes)
                    )
                )
                yield groups[-1]
        if groups := [row for row in groups if row[2] >= _SMALLEST_GROUP]:
            worst = [min(groups, key=lambda row: row[column]) for column in (3, 4)]
            yield "accuracy", "worst group", worst[0][2], worst[0][3], worst[1][4]

    def reliances(self, tests: list[_Test]) -> Iterator[Row]:
        for test in tests:
            before, after = self._trials(test)
            yield "reliance", test.name, len(test.plain), before.reliance, after.reliance
            movable = int((before.plain.predicted != test.target).sum())
            yield (
                "flips",
                test.name,
                movable,
                before.flips(before.edited),
                after.flips(after.edited),
            )

    def problems(self, removed: list[_Test], others: list[_Test]) -> Iterator[str]:
        for test in removed:
            old, new = self._trials(test)
            if new.reliance > THRESHOLD:
                yield (
                    f"The repair did not work: adding {test.name} still closes "
                    f"{new.reliance:.0%} of the gap in log-odds between its class and the others."
                )
            elif (flips := new.flips(new.edited)) > _STILL_FLIPS + new.flips(new.control):
                yield f"The repair did not work: {test.name} still flips {flips:.0%} of the inputs."
            elif old.reliance <= THRESHOLD / 2:
                yield (
                    f"There was little to repair: adding {test.name} closed only "
                    f"{old.reliance:z.0%} of the gap in log-odds between its class and the others."
                )
        # Inputs that the shortcut helped get harder without it, which is no harm.
        unhelped = ~(self.holds & np.isin(self.classes, [each.target for each in removed]))
        before, after = self._right(self.rows, self.classes)[:, unhelped]
        # A model that makes no error on them was probably trained on them, which flatters it.
        margin = _FLATTERED if before.all() else 0
        if _is_worse(before, after) and before.mean() - after.mean() > margin:
            yield (
                f"The repair did harm: on inputs that the concept did not help, accuracy fell from "
                f"{before.mean():.0%} to {after.mean():.0%}."
            )
        else:
            yield from self._lost_classes()
        for test in others:
            old, new = self._trials(test)
            if new.reliance > old.reliance + THRESHOLD:
                change = f"from {old.reliance:.0%} to {new.reliance:.0%}"
                note(f"The model's reliance on {test.name} rose {change}.")

    def _lost_classes(self) -> Iterator[str]:
        right = self._right(self.rows, self.classes)
        for target in np.unique(self.classes).tolist():
            before, after = right[:, self.classes == target]
            if before.mean() - after.mean() > _LARGE_FALL and _is_worse(before, after):
                yield (
                    f"The repair did harm: accuracy on “{self.data.label_of(target)}” fell from "
                    f"{before.mean():.0%} to {after.mean():.0%}."
                )

    def _right(self, rows: np.ndarray, classes: np.ndarray) -> np.ndarray:
        return np.array([weights(rows).predicted == classes for weights in self.both])

    def _trials(self, test: _Test) -> list[Trial]:
        return [
            Trial(
                test.target,
                gap_of(w(self.rows), self.classes, test.target),
                w(test.plain),
                w(test.edited),
                w(test.control),
            )
            for w in self.both
        ]


def _is_worse(before: np.ndarray, after: np.ndarray) -> bool:
    """McNemar's exact test, one-sided, on which inputs were right."""
    lost, won = int((before & ~after).sum()), int((after & ~before).sum())
    return lost > won and bool(binomtest(lost, lost + won, alternative="greater").pvalue < 0.05)


def _accuracy(group: str, right: np.ndarray) -> Row:
    return "accuracy", group, right.shape[1], float(right[0].mean()), float(right[1].mean())
