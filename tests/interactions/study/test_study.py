from math import comb

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch
from conceptlens.inputs.kinds.arrays.base import ArrayMasker
from conceptlens.network.network import Network
from tests.literal import all_coalitions, dividend, subsets

N = 4
GROUPS = subsets(range(N))[1:]
RNG = np.random.default_rng(0)
REFERENCE = torch.tensor(RNG.normal(1, [1, 2, 0.5, 3], size=(200, N)))
INPUTS, LABELS = REFERENCE[:9], torch.tensor([0, 1, 2, 0, 1, 2, 0, 1, 0])
OPTIONS = {"baseline": cl.Tau(1.0), "reference": REFERENCE, "progress": False}


def network(seed=0):
    with seeded_torch(seed):
        return nn.Sequential(nn.Linear(N, 12), nn.Tanh(), nn.Linear(12, 3)).double()


def literal_dividends(model, x, clean, label):
    mean, std = REFERENCE.mean(0), REFERENCE.std(0, correction=0)
    baseline = clean - std * ((clean - mean) / std).clamp(-1, 1)
    p = model(torch.where(torch.tensor(all_coalitions(N)), x, baseline)).softmax(1)[:, label]
    values = (p / (1 - p)).log().detach().numpy()
    return np.array([dividend(values, group) for group in GROUPS])


def literal_attack(model, x, label):
    std, moved = REFERENCE.std(0, correction=0), x
    for _ in range(5):
        moved = moved.detach().requires_grad_()
        nn.functional.cross_entropy(model(moved[None]), label[None]).backward()
        moved = moved + 3 / 255 * std * moved.grad.sign()
        moved = x + (moved - x).clamp(-16 / 255 * std, 16 / 255 * std)
    return moved


def test_some_of_each_class_are_studied_with_their_own_labels():
    model, asked = network(2), {"noise": 0, "attack": None, **OPTIONS}
    every = cl.study(model, INPUTS, LABELS, **asked).by_sample["strength"][0]
    some = cl.study(model, INPUTS, LABELS, per_class=2, **asked).by_sample["strength"][0]
    rows = [np.isclose(every, each).all(axis=1).tolist().index(True) for each in some]
    assert LABELS[rows].bincount().tolist() == [2, 2, 2]


def test_every_metric_equals_its_formula(monkeypatch):
    drawn, with_noise = [], ArrayMasker.with_noise

    def watched(*arguments):
        noisy = with_noise(*arguments)
        drawn.append(torch.tensor(noisy.kept))
        return noisy

    monkeypatch.setattr(ArrayMasker, "with_noise", watched)
    early, final = network(1), network(2)
    study = cl.study(final, INPUTS, LABELS, checkpoints={5: early}, **OPTIONS)
    draws = torch.stack(drawn[:45]).view(9, 5, N)
    assert ((draws - INPUTS[:, None]) / REFERENCE.std(0)).std() == pytest.approx(0.02, rel=0.2)

    pairs = list(zip(INPUTS, LABELS, strict=True))
    clean, last = (
        np.array([literal_dividends(m, x, x, y) for x, y in pairs]) for m in (early, final)
    )
    noisy = np.array(
        [[literal_dividends(early, z, x, y) for z in draws[k]] for k, (x, y) in enumerate(pairs)]
    )
    hit = np.array([literal_dividends(early, literal_attack(early, x, y), x, y) for x, y in pairs])
    of_concept = {
        "mean": np.abs(noisy.mean(1)).mean(0),
        "variance": noisy.var(1, ddof=1).mean(0),
        "consistency": np.mean(
            [np.abs(clean[c == LABELS].mean(0)) / clean[c == LABELS].std(0) for c in range(3)], 0
        ),
        "instability": np.abs(noisy - clean[:, None]).mean((0, 1)) / np.abs(clean).mean(0),
        "adversarial": np.abs(hit - clean).mean(0) / np.abs(clean).mean(0),
    }
    frame = study.to_frame().set_index(["checkpoint", "order"])
    intervals = study.intervals().set_index(["metric", "checkpoint", "order"])
    for order in range(1, N + 1):
        chosen = [len(group) == order for group in GROUPS]
        expected = {name: values[chosen].mean() for name, values in of_concept.items()}
        expected["stability"] = expected["mean"] / np.sqrt(expected["variance"])
        a, b = (np.hstack([d[:, chosen], -d[:, chosen]]).clip(min=0) for d in (clean, last))
        expected["similarity"] = np.mean(np.minimum(a, b).sum(1) / np.maximum(a, b).sum(1))
        assert frame.loc["5", order].to_dict() == pytest.approx(expected, rel=1e-6)
        assert frame.similarity["final", order] == 1
        for name, values in of_concept.items():
            assert intervals.spread[name, "5", order] == pytest.approx(
                values[chosen].std(), abs=1e-6
            )
    single = study.concept_frame("5").set_index("players").loc[[("x0", "x2")]].iloc[0]
    assert single.instability == pytest.approx(of_concept["instability"][GROUPS.index((0, 2))])
    shares = np.abs(clean) / np.abs(clean).max(1, keepdims=True)
    assert study.histogram[0] == pytest.approx(np.histogram(shares, 20, (0, 1))[0] / shares.size)


def test_the_interval_is_as_wide_as_the_standard_error():
    study = cl.study(network(), REFERENCE, np.arange(200) % 2, noise=0, attack=None, **OPTIONS)
    row = study.intervals().query("metric == 'mean' and order == 2").iloc[0]
    error = study.by_sample["mean"][0, :, 1].std() / np.sqrt(200)
    assert row.low < row.value < row.high
    assert row.high - row.low == pytest.approx(2 * 1.96 * error, rel=0.25)


def test_a_product_follows_theorem_3():
    ones, reference = np.ones((2, 3)), np.array([[-1.0] * 3, [1.0] * 3])
    study = cl.study(
        lambda x: x.prod(axis=1),
        ones,
        [0, 1],
        baseline=cl.Tau(1),
        reference=reference,
        noise=0.3,
        draws=1000,
    )
    assert study.to_frame().variance[2] == pytest.approx(1.09**3 - 1, rel=0.15)
    assert "gradients" in study.omitted["adversarial"]


def test_zero_denominators_are_left_out_and_counted():
    with seeded_torch(0):
        linear = nn.Linear(N, 2).double()
    study = cl.study(linear, INPUTS, LABELS % 2, **OPTIONS)
    rows = study.intervals().query("metric in ('consistency', 'instability', 'adversarial')")
    assert rows.value.notna().tolist() == (rows.order == 1).tolist()
    assert rows.left_out.tolist() == [comb(N, order) * (order > 1) for order in rows.order]


def test_an_attack_on_an_image_keeps_to_pixel_units(monkeypatch):
    moves, moved_to = [], ArrayMasker.moved_to
    monkeypatch.setattr(ArrayMasker, "moved_to", lambda m, x: moves.append(x) or moved_to(m, x))
    with seeded_torch(0):
        model, pixels = (
            nn.Sequential(nn.Flatten(), nn.Linear(64, 2)),
            torch.rand(1, 1, 8, 8).round(),
        )
    bundle = cl.ModelBundle(model=model, name="", normalisation=((0.5,), (0.25,)))
    study = cl.study(bundle, (pixels - 0.5) / 0.25, [1], baseline=0.0, noise=0)
    after = moves[0] * 0.25 + 0.5
    assert set(np.round(np.abs(after - pixels[0].numpy()) * 255, 3).ravel()) == {0, 15}
    assert after.min() >= 0 and after.max() <= 1
    assert len(study.players) == 12


class OnMPS(torch.Tensor):
    """Stands for a tensor on Apple's GPU, which has no float64."""

    is_mps = True

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        found = super().__torch_function__(function, types, args, kwargs)
        if function is torch.Tensor.cpu:
            return found.as_subclass(torch.Tensor)
        if isinstance(found, cls) and found.dtype == torch.float64:
            raise TypeError("MPS does not support float64")
        return found


def test_the_attack_runs_on_a_device_without_float64(monkeypatch):
    def adversarial():
        study = cl.study(network().float(), INPUTS.float(), LABELS, noise=0, **OPTIONS)
        return study.by_order["adversarial"]

    expected, prepare = adversarial(), Network.prepare
    monkeypatch.setattr(Network, "prepare", lambda *given: prepare(*given).as_subclass(OnMPS))
    assert adversarial() == pytest.approx(expected, rel=1e-4)


def test_sentences_of_different_lengths():
    def model(texts):
        return [float("not" in text and "bad" in text) for text in texts]

    study = cl.study(model, ["not bad", "not so bad"], [1, 1])
    assert study.to_frame()["mean"].tolist() == pytest.approx([0, (1 + 1 / 3) / 2, 0])
    assert study.omitted.keys() == {
        "variance",
        "stability",
        "instability",
        "consistency",
        "adversarial",
    }


def test_an_estimator_on_a_table_with_text_labels():
    frame = pd.DataFrame(REFERENCE.numpy(), columns=list("abcd"))
    labels = np.where(frame.a > 1, "high", "low")
    model = LogisticRegression().fit(frame, labels)
    study = cl.study(model, frame[:20], labels[:20], reference=frame, draws=20)
    expected = (0.02 * model.coef_[0] * frame.std(ddof=0)) ** 2
    assert study.concept_frame().query("order == 1").variance.tolist() == pytest.approx(
        expected.tolist(), rel=0.25
    )


def test_a_recorder_and_files_equal_kept_checkpoints(tmp_path):
    model, recorder = network(1).train(), cl.Recorder(INPUTS, LABELS, **OPTIONS)
    recorder.record(model, 1)
    torch.save(model.state_dict(), tmp_path / "early.pt")
    model.load_state_dict(network(2).state_dict())
    recorder.record(model, 2)
    assert model.training
    assert all(weight.grad is None for weight in model.parameters())
    for early in (network(1), tmp_path / "early.pt"):
        kept = cl.study(model, INPUTS, LABELS, checkpoints={"1": early}, **OPTIONS)
        pd.testing.assert_frame_equal(kept.to_frame(), recorder.result().to_frame())
    both = cl.load(cl.save(cl.compare_studies({"a": kept, "b": kept}), tmp_path / "both"))
    pd.testing.assert_frame_equal(both.studies["b"].intervals(), kept.intervals())
    assert both.to_frame().model.tolist() == ["a"] * 8 + ["b"] * 8
    assert "stability goes from" in repr(both)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"labels": LABELS[:3]}, "9 inputs"),
        ({"labels": LABELS.clip(max=1) * 3}, "3 is not one of the model's classes"),
        ({"inputs": INPUTS.index_fill(0, torch.tensor([7]), torch.nan)}, "NaN in example 7"),
        ({"checkpoints": {"1": "missing.pt"}}, "missing.pt"),
        ({"checkpoints": [network()]}, "by name"),
        ({"draws": 1}, "at least 2"),
    ],
)
def test_mistakes_are_named(change, message):
    with pytest.raises(cl.ConceptLensError, match=message):
        cl.study(network(), **{"inputs": INPUTS, "labels": LABELS, **OPTIONS, **change})


def test_too_many_players_are_refused():
    with pytest.raises(cl.ConceptLensError, match="30 players"):
        cl.study(nn.Linear(30, 3), torch.ones(9, 30), LABELS, baseline=0)


def test_one_output_with_labels_that_are_not_binary_cannot_be_attacked():
    with seeded_torch(0):
        study = cl.study(nn.Linear(N, 1).double(), INPUTS, LABELS, noise=0, **OPTIONS)
    assert "sample 2" in study.omitted["adversarial"]
