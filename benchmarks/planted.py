"""Does ``explain`` show the interactions that a model has, and no others?

``python -m benchmarks.planted [--models N] [--first-seed S] [--max-concepts K] [--budget B]``
"""

import argparse
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import conceptlens as cl
from conceptlens.games.terms import expanded

Key = tuple[str, tuple[int, ...]]

WEIGHTS: dict[str, Callable[[np.random.Generator, int], np.ndarray]] = {
    "normal": lambda rng, n: rng.normal(size=n),
    "equal": lambda rng, n: np.ones(n),
    "signs": lambda rng, n: rng.choice([-1.0, 1.0], n),
    "heavy-tailed": lambda rng, n: rng.lognormal(0, 1.5, n),
    "decaying": lambda rng, n: rng.permutation(rng.normal(size=n) * 0.8 ** np.arange(n)),
    "five read": lambda rng, n: rng.permutation(np.pad(rng.normal(size=5), (0, n - 5))),
    "one dominant": lambda rng, n: rng.permutation(np.append(100, np.ones(n - 1))),
}
FLAWS = ("clean", "noisy", "curved")


@dataclass(frozen=True)
class Model:
    """The sum of ``terms``, with noise of 2% of its spread, or bent by up to 5% at its extremes."""

    players: int
    terms: dict[Key, float]
    family: str
    flaw: str
    seed: int

    def __call__(self, z: np.ndarray) -> np.ndarray:
        score = self._sum(z > 0)
        if self.flaw == "curved":
            effects = np.array(list(self.terms.values()))
            reach = 2.5 * max(effects.clip(min=0).sum(), -effects.clip(max=0).sum())
            return reach * np.tanh(score / reach)
        if self.flaw == "noisy":  # A hash of the mask, so that a mask scores alike every time.
            rng = np.random.default_rng(self.seed)
            spread = self._sum(rng.random((1000, self.players)) < 0.5).std()
            phase = (z > 0) @ rng.integers(1, 2**31, self.players) + 1
            draws = [np.random.default_rng(each).normal() for each in phase]
            return score + 0.02 * spread * np.array(draws)
        return score

    def _sum(self, present: np.ndarray) -> np.ndarray:
        fires = {"and": np.all, "or": np.any}
        return sum(
            effect * fires[kind](present[:, group], axis=1)
            for (kind, group), effect in self.terms.items()
        )


def additive(seed: int) -> Model:
    rng = np.random.default_rng([0, seed])
    n, family = _players(rng), list(WEIGHTS)[seed % len(WEIGHTS)]
    terms = {("and", (k,)): w for k, w in enumerate(WEIGHTS[family](rng, n).tolist()) if w}
    return Model(n, terms, family, FLAWS[seed % len(FLAWS)], seed)


def planted(seed: int) -> Model:
    """Two to six terms of up to four players; alone, with a wide one, or among single players."""
    rng = np.random.default_rng([1, seed])
    n, family = _players(rng), ("alone", "alone", "wide", "crowded")[seed % 4]
    sizes = [rng.integers(2, 5), *rng.integers(1, 5, rng.integers(1, 6))]
    if family == "wide":
        sizes.append(rng.integers(5, min(n, 40) + 1))
    groups = dict.fromkeys(tuple(sorted(rng.permutation(n)[:size].tolist())) for size in sizes)
    if family == "crowded":
        used = {k for group in groups for k in group}
        groups |= dict.fromkeys((k,) for k in range(n) if k not in used)
    terms = {
        ("or" if len(group) > 1 and rng.random() < 0.5 else "and", group): float(
            rng.uniform(1, 3) * rng.choice([-1, 1])
        )
        for group in groups
    }
    return Model(n, terms, family, "noisy" if seed % 3 == 0 else "clean", seed)


def shown(model: Model, **options: int | None) -> set[Key]:
    e = cl.explain(model, np.ones(model.players), baseline=0, progress=False, **options)
    return {(each.kind, each.indices) for each in expanded(e.concepts)}


def _players(rng: np.random.Generator) -> int:
    return round(5 * 40 ** rng.random())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--max-concepts", type=int, default=30)
    parser.add_argument("--budget", type=int)
    asked = parser.parse_args()
    print("| Models | Right | With an unread player | Seconds | Wrong |")
    for make in (additive, planted):
        wrong, unread, started = Counter[str](), 0, time.perf_counter()
        for seed in range(asked.first_seed, asked.first_seed + asked.models):
            model = make(seed)
            found = shown(model, seed=seed, max_concepts=asked.max_concepts, budget=asked.budget)
            read = {k for _, group in model.terms for k in group}
            unread += any(not read.issuperset(group) for _, group in found)
            if found != set(model.terms) if make is planted else any(len(g) > 1 for _, g in found):
                wrong[f"{model.family}, {model.flaw}"] += 1
        print(
            f"| {asked.models} {make.__name__} | {asked.models - wrong.total()} | {unread} "
            f"| {time.perf_counter() - started:.0f} | {dict(wrong) or ''} |",
            flush=True,
        )
