"""What suffices and what is needed, against each game's own values."""

import re
from itertools import combinations

import numpy as np
import pytest
from scipy.special import expit

import conceptlens as cl

GAMES = 500


def random_game(seed):
    """Probabilities by bitmask: ORs of ANDs, with distractors, noise, guesses and known answers."""
    rng = np.random.default_rng(seed)
    n = int(rng.integers(2, 10))
    present = (np.arange(1 << n)[:, None] >> np.arange(n) & 1).astype(bool)
    groups = [rng.choice(n, rng.integers(1, min(n, 3) + 1), replace=False) for _ in range(3)]
    is_met = np.any([present[:, each].all(axis=1) for each in groups[: rng.integers(1, 4)]], axis=0)
    odds = rng.uniform(-9, 1) + rng.uniform(0, 10) * is_met
    odds += present @ rng.normal(0, rng.choice([0.1, 1.5]), n)
    return n, expit(odds + rng.normal(0, rng.choice([0, 0.5]), 1 << n))


def explained(n, chances, **options):
    sources = [f"<{k}>" for k in range(n)]

    def model(texts):
        masks = [sum(1 << k for k in range(n) if sources[k] in text) for text in texts]
        return np.column_stack([1 - chances[masks], chances[masks]])

    bundle = cl.ModelBundle(model=model, name="game", outputs="probabilities")
    players = cl.Spans(sources)
    text = " ".join([*sources, "?"])
    return cl.explain(bundle, text, players=players, target=1, max_concepts=3, **options)


def sets_in(phrase):
    """From "sources 1 and 3" or "source 2"."""
    named = re.findall(r"[Ss]ources? (\d+(?:(?:, | and )\d+)*)", phrase)
    return [{int(k) - 1 for k in re.findall(r"\d+", each)} for each in named]


def check_headline(summary, chances, holds, everyone):
    """Returns how many claims were read from it."""
    first, second = re.split(r"(?<=\.) ", summary)[:2]
    if first.startswith("The model is only guessing"):
        assert chances[-1] < 0.05
        assert float(second.rsplit(" ", 1)[1][:-1]) == pytest.approx(chances[-1], rel=0.5)
        return 1
    assert chances[-1] >= 0.05
    if first == "The answer needs no source.":
        assert holds(set())
        return 1
    if first.startswith("No small set"):
        return 0
    assert not holds(set())
    needed, rests = set(), sets_in(first)
    if first.startswith("The answer needs"):
        if "of the sources" in first.partition(", and")[0]:
            return 0
        needed, *rests = rests
        assert not any(holds(everyone - {k}) for k in needed)
        rests += [set()] * first.endswith("no other source.")
    else:
        assert "suffice" in first
    for rest in rests:
        assert holds(needed | rest)
        assert not any(holds((needed | rest) - {k}) for k in needed | rest)
    lost = sets_in(second) if second.startswith("With only") else []
    assert not any(holds(everyone - each) for each in lost)
    return len(needed) + len(rests) + len(lost)


def minimal(n, test):
    every = [each for size in range(n + 1) for each in combinations(range(n), size)]
    passing = [set(each) for each in every if test(set(each))]
    return [tuple(sorted(a)) for a in passing if not any(b < a for b in passing)]


@pytest.mark.parametrize("part", range(5))
def test_every_sentence_of_a_headline_is_true_of_the_game(part):
    claims = 0
    for seed in range(part, GAMES, 5):
        n, chances = random_game(seed)
        everyone = set(range(n))

        def holds(some, chances=chances):
            return chances[sum(1 << k for k in some)] >= chances[-1] / 2

        def is_lost(some, holds=holds, everyone=everyone):
            return not holds(everyone - some)

        e = explained(n, chances, progress=False, **({"budget": 80} if seed % 2 else {}))
        if e.method == "exact":
            assert (e.sufficient(), e.necessary()) == (minimal(n, holds), minimal(n, is_lost))
        for found, test in ((e.sufficient(), holds), (e.necessary(), is_lost)):
            for each in map(set, found):
                assert test(each) and not any(test(each - {k}) for k in each)
        claims += check_headline(e.summary(), chances, holds, everyone)
    assert claims > GAMES / 5


def test_a_score_that_is_no_probability_has_no_sets():
    e = cl.explain(lambda x: 5 * x.sum(axis=1), np.ones(3), baseline="zero")
    with pytest.raises(cl.ConceptLensError, match="defined by a probability"):
        e.sufficient()
