import sys

import matplotlib
import numpy as np
import pytest

import conceptlens as cl

shap, shapiq = map(pytest.importorskip, ("shap", "shapiq"))


class RandomGame(shapiq.Game):
    def __init__(self, n, *, normalize=False, names=None):
        self.table = np.random.default_rng(n).normal(size=1 << n)
        super().__init__(
            n, normalize=normalize, normalization_value=self.table[0], player_names=names
        )

    def value_function(self, coalitions):
        return self.table[coalitions @ (1 << np.arange(self.n_players))]


@pytest.mark.parametrize(("n", "normalize"), [(4, True), (6, False)])
@pytest.mark.parametrize(
    ("index", "order"),
    [("SV", 1), ("BV", 1), *((kind, k) for kind in ("SII", "STII", "FSII") for k in (1, 2, 3, 4))],
)
def test_indices_equal_those_of_shapiq(n, normalize, index, order):
    game = RandomGame(n, normalize=normalize)
    theirs = shapiq.ExactComputer(n_players=n, game=game)(index, order)
    ours = cl.harsanyi(game, progress=False).to_shapiq(index=index, order=order)
    # shapiq's Faith-Shap only approximates its two constraints, by a large weight.
    tolerance = 1e-6 if index == "FSII" else 1e-10
    assert ours.dict_values == pytest.approx(theirs.dict_values, abs=tolerance)
    assert ours.baseline_value == pytest.approx(theirs.baseline_value)
    assert (ours.index, ours.max_order, ours.estimated) == (theirs.index, order, False)


def test_a_shapiq_game_brings_its_players_and_normalisation():
    game = RandomGame(3, normalize=True, names=["z", "a", "m"])
    interactions = cl.harsanyi(game, progress=False)
    assert interactions.players == ("z", "a", "m")
    np.testing.assert_allclose(interactions.values, game.table - game.table[0], atol=1e-12)
    with pytest.raises(cl.ConceptLensError, match="3 players, not 2"):
        cl.harsanyi(game, players=2)


@pytest.mark.parametrize("plot", [shap.plots.waterfall, shap.plots.bar])
def test_the_plots_of_shap_accept_the_export(plot):
    matplotlib.use("Agg")
    from matplotlib import pyplot

    exported = cl.harsanyi([5, 4, 3, 7], players=["not", "bad"]).to_shap()
    assert exported.base_values + exported.values.sum() == 7
    plot(exported, show=False)
    labels = {text.get_text() for text in pyplot.gcf().axes[0].get_yticklabels()}
    pyplot.close("all")
    assert {"not", "bad"} <= labels


def test_values_have_one_order():
    with pytest.raises(cl.ConceptLensError, match="order 1 only"):
        cl.harsanyi([0, 1, 2, 4]).to_shapiq(index="BV", order=2)


@pytest.mark.parametrize("name", ["shap", "shapiq"])
def test_a_missing_library_is_named(name, monkeypatch):
    monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(cl.ConceptLensError, match=f"pip install {name}$"):
        getattr(cl.harsanyi([0, 1]), f"to_{name}")()
