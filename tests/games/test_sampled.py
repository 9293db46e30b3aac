import numpy as np
import pytest

import conceptlens as cl
from conceptlens.games.attribution.indices import player_values
from conceptlens.games.terms import expanded, r_squared
from conceptlens.interactions.game.model_game import CHECKS
from tests.literal import all_coalitions, as_terms, planted_values


def explain(game, n, **options):
    return cl.explain(lambda x: game(x > 0), np.ones(n), baseline=0, **options)


def planted(n, count, seed, kinds=("and",)):
    rng, terms = np.random.default_rng(seed), {}
    while len(terms) < count:
        group = tuple(sorted(rng.choice(n, 1 + len(terms) % 4, replace=False).tolist()))
        terms[rng.choice(kinds) if len(group) > 1 else "and", group] = rng.normal()
    return terms


def saturating(n):
    weights = np.random.default_rng(n).normal(size=(n, 3)) * 0.8 ** np.arange(n)[:, None]
    return lambda coalitions: np.tanh((coalitions - 0.5) @ weights).sum(axis=1)


@pytest.mark.parametrize("seed", range(10))
def test_twenty_terms_among_64_players_come_back_exactly(seed):
    terms = planted(64, 20, seed)
    e = explain(lambda c: planted_values(c, terms, 1.0), 64, budget=4000, seed=seed)
    assert as_terms(e.concepts) == pytest.approx(terms)
    assert (e.method, e.interactions) == ("sampled", None)
    assert e.fidelity == pytest.approx(1)
    assert e.evaluations < 4000


@pytest.mark.parametrize("n", [13, 500])
def test_and_and_or_terms_among_few_and_many_players(n):
    terms = planted(n, 8, 0, kinds=("and", "or"))
    assert as_terms(explain(lambda c: planted_values(c, terms), n).concepts) == pytest.approx(terms)


def test_the_budget_holds_and_fidelity_is_that_on_fresh_masks():
    game, seen = saturating(30), []

    def counted(coalitions):
        seen.extend(map(bytes, coalitions))
        return game(coalitions)

    e = explain(counted, 30, budget=700)
    assert len(seen) <= 700  # With the masks that are run again, to check the batches.
    assert len(set(seen)) == e.evaluations == 700 - CHECKS
    assert e.sampling.values == pytest.approx(game(e.sampling.coalitions))
    assert e.intercept + sum(c.effect for c in e.concepts) == pytest.approx(e.prediction)
    fresh = np.random.default_rng(1).random((5000, 30)) < 0.5
    truth = r_squared(game(fresh), e.predict(fresh))
    assert truth > 0.9
    assert e.fidelity == pytest.approx(truth, abs=0.05)
    assert "sampled" in e.summary()


def test_held_out_masks_do_not_reach_the_fit():
    game = saturating(20)
    first = explain(game, 20, budget=300, max_concepts=8)
    held_out = set(map(bytes, first.sampling.coalitions[first.sampling.held_out]))
    spoilt = explain(
        lambda c: game(c) + [9 * (bytes(row) in held_out) for row in c],
        20,
        budget=300,
        max_concepts=8,
    )
    assert spoilt.concepts == first.concepts
    assert spoilt.fidelity < 0 < first.fidelity
    assert spoilt.sampling.local_error > 8


def test_noise_is_called_poor_first():
    rng = np.random.default_rng(0)
    e = explain(lambda c: rng.normal(size=len(c)), 40, budget=400)
    assert e.fidelity < 0.1
    assert e.summary().startswith("This explanation is poor")


def test_standard_errors_match_the_scatter_of_effects():
    terms = {("and", (0, 1)): 3.0, ("and", (2,)): -2.0, ("or", (3, 4)): 2.5}
    misses = []
    for seed in range(15):
        rng = np.random.default_rng(seed)

        def game(c, rng=rng):
            inside = c.any(axis=1) & ~c.all(axis=1)
            return planted_values(c, terms) + inside * rng.normal(0, 0.3, len(c))

        for concept in explain(game, 20, budget=300, max_concepts=3, seed=seed).concepts:
            assert concept.stability > 0.8
            misses.append(
                (concept.effect - terms[concept.kind, concept.indices]) / concept.standard_error
            )
    assert 0.6 < np.sqrt(np.mean(np.square(misses))) < 1.5


def test_shapley_values_are_unbiased_with_honest_errors():
    game = saturating(13)
    exact = cl.harsanyi(game(all_coalitions(13))).shapley()
    runs = [explain(game, 13, budget=600, max_concepts=3, seed=seed) for seed in range(6)]
    misses = np.array([(e.shapley() - exact) / e.sampling.shapley_errors for e in runs])
    assert 0.7 < np.sqrt(np.mean(misses**2)) < 1.4
    assert runs[0].shapley().sum() == pytest.approx(exact.sum())


def test_a_small_budget_gives_shapley_values_nearer_than_its_concepts_and_within_their_errors():
    game = saturating(13)
    exact = cl.harsanyi(game(all_coalitions(13))).shapley()
    runs = [explain(game, 13, budget=120, max_concepts=3, seed=seed) for seed in range(8)]
    misses = np.array([e.shapley() - exact for e in runs])
    of_concepts = np.array([player_values(expanded(e.concepts), 13, "SV") - exact for e in runs])
    assert np.mean(misses**2) < np.mean(of_concepts**2)
    assert np.mean(np.abs(misses) < 2 * np.array([e.sampling.shapley_errors for e in runs])) > 0.9
    assert runs[0].shapley().sum() == pytest.approx(exact.sum())


def test_sampling_a_small_or_constant_game_and_saving_it(tmp_path):
    terms = {("and", (0, 5)): 1.0}
    e = explain(lambda c: planted_values(c, terms), 6, method="sampled")
    assert as_terms(cl.load(cl.save(e, tmp_path / "e")).concepts) == pytest.approx(terms)
    assert explain(lambda c: np.ones(len(c)), 30, budget=100).concepts == ()


def test_players_at_their_baseline_leave_room_for_every_mask():
    x = np.zeros(80)
    x[[3, 70]] = 1
    e = cl.explain(lambda rows: rows[:, 3] * rows[:, 70], x, baseline=0)
    assert (e.evaluations, as_terms(e.concepts)) == (4, pytest.approx({("and", (3, 70)): 1}))


def test_budgets_that_cannot_work_are_refused():
    with pytest.raises(cl.ConceptLensError, match="too small for 30 players"):
        explain(pytest.fail, 30, budget=20)
    with pytest.raises(cl.ConceptLensError, match="over the budget"):
        explain(pytest.fail, 10, budget=500, method="exact")


def test_a_term_that_rarely_fires_gets_the_whole_budget():
    terms = {("and", (20,)): 1.0, ("and", tuple(range(8))): 5.0}
    e = explain(lambda c: planted_values(c, terms), 40)
    assert as_terms(e.concepts) == pytest.approx(terms)
    assert np.isfinite(explain(lambda c: 5.0 * c[:, :8].all(axis=1), 40, budget=1000).fidelity)
