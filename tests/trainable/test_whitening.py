import copy

import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.utils.data import DataLoader

import conceptlens as cl
from conceptlens.trainable.whitening.layer import pool


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def network():
    return nn.Sequential(
        *(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Tanh()),
        *(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.ReLU(inplace=True), nn.Linear(5, 2)),
    )


def task(size=600):
    x = torch.randn(size, 6)
    return x, (x[:, 0] + x[:, 2] > 0).long(), {"a": x[x[:, 0] > 0], "b": x[x[:, 1] > 0]}


@pytest.mark.parametrize("shape", [(4000,), (100, 40), (40, 10, 10)])
def test_covariance_is_the_identity_even_when_ill_conditioned(shape):
    turn = torch.linalg.qr(torch.randn(3, 3))[0]
    x = (torch.randn(*shape, 3) * torch.tensor([1, 0.1, 0.01]) @ turn + 5).movedim(-1, 1)
    layer = cl.ConceptWhitening(3)
    for mode in (True, False):
        rows = layer.train(mode)(x).transpose(0, 1).flatten(1)
        assert torch.allclose(rows.cov(), torch.eye(3), atol=0.01)
        assert rows.mean(dim=1).abs().max() < 1e-3


def test_gradient_matches_finite_differences_where_eigenvalues_repeat():
    x = torch.randn(12, 3).double()
    white = torch.linalg.qr(x - x.mean(dim=0))[0]
    for each in (x, white):
        assert torch.autograd.gradcheck(cl.ConceptWhitening(3).double(), each.requires_grad_())


@pytest.mark.parametrize("size", [1, 2, 8, 200])
def test_stays_finite_with_several_layers_a_constant_channel_and_small_batches(size):
    model = nn.Sequential(*(cl.ConceptWhitening(32, concepts=["a"]) for _ in range(3)))
    for _ in range(5):
        x = torch.randn(size, 32)
        x[:, 0], x[:, 1] = 7.3, x[:, 2]
        output = model(x.requires_grad_())
        (output * torch.randn_like(output)).sum().backward()
        assert output.abs().max() < 50 and x.grad.isfinite().all()
        cl.align_whitening(model, concepts={"a": x.detach()})
    assert model.training and model.eval()(x).isfinite().all()


def test_small_batches_learn_the_whole_covariance():
    x = torch.randn(1500, 4) @ torch.randn(4, 4)
    layer = cl.ConceptWhitening(4)
    for row in x.split(1):
        layer(row)
    assert torch.allclose(layer.eval()(x).T.cov(), torch.eye(4), atol=0.3)


def test_a_small_first_batch_does_not_blow_up_unseen_directions():
    layer = cl.ConceptWhitening(64)
    layer(torch.randn(8, 64))
    assert layer.eval()(torch.randn(100, 64)).std() < 2


def test_the_concept_loss_teaches_a_concept_that_the_task_ignores():
    x = torch.randn(500, 12)
    y, has = (x[:, 0] > 0).long(), x[:, 1] > 0
    model = nn.Sequential(nn.Linear(12, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    sets, areas = {"a": x[has]}, []
    for weight in (0, 0.3):
        white = cl.add_whitening(model, layers="1", concepts=sets)
        cl.fit_whitening(
            white, x, y, concepts=sets, epochs=8, learning_rate=0.05, concept_weight=weight
        )
        areas.append(roc_auc_score(has, cl.whitening_scores(white, x)["a"]))
    assert areas[0] < 0.9 < areas[1]


def test_rotation_reaches_the_nuclear_norm():
    model = nn.Sequential(cl.ConceptWhitening(5, concepts=["a", "b", "c"], pooling="mean"))
    model(torch.randn(200, 5, 4, 4))
    sets = {name: torch.randn(20, 5, 4, 4) + torch.randn(5, 1, 1) for name in "abc"}
    means = torch.stack([model.eval()(each).mean(dim=(0, 2, 3)) for each in sets.values()])
    cl.align_whitening(model, concepts=sets)
    reached = sum(cl.whitening_scores(model, each)[name].mean() for name, each in sets.items())
    assert reached == pytest.approx(torch.linalg.svdvals(means).sum().item(), rel=1e-4)
    assert torch.allclose(model[0].rotation @ model[0].rotation.T, torch.eye(5), atol=1e-5)


def test_poolings():
    maps = torch.tensor([[[1.0, -5, 3, -2, -1, -8]]])
    expected = {"mean": -2, "max": 3, "positive_mean": 2, "max_pool": 1}
    assert {name: pool(maps, name).item() for name in expected} == expected
    assert pool(torch.ones(1, 1, 1, 1), "max_pool").item() == 1


def test_swap_keeps_predictions_and_the_original():
    model, x = network(), torch.randn(50, 6)
    model(3 * x + 1)
    nn.init.normal_(model[1].weight), nn.init.normal_(model[1].bias)
    white = cl.add_whitening(model.eval(), layers=["1", model[4]], concepts=["a"])
    assert isinstance(model[1], nn.BatchNorm1d) and isinstance(white[4], cl.ConceptWhitening)
    assert torch.allclose(white(x), model(x), atol=1e-4)


def test_swap_keeps_the_activation_inside_a_timm_norm():
    norm = pytest.importorskip("timm.layers").BatchNormAct2d(3)
    model, x = nn.Sequential(norm).eval(), torch.randn(4, 3, 5, 5)
    white = cl.add_whitening(model, layers="0", concepts=["a"])
    assert torch.allclose(white(x), model(x), atol=1e-4)
    assert cl.whitening_scores(white, x, layer="0").shape == (4, 1)


def test_fit_aligns_whitens_and_survives_state_dict():
    (x, y, sets), (test, _, _) = task(), task()
    white, fresh = (cl.add_whitening(network(), layers=["4", "1"], concepts=sets) for _ in "12")
    state = torch.get_rng_state()
    cl.fit_whitening(white, x, y, concepts=sets, epochs=12, learning_rate=0.02, align_every=10)
    assert torch.equal(state, torch.get_rng_state())
    assert all(weight.requires_grad for weight in white.parameters())
    scores = cl.whitening_scores(white, test, layer="1")
    assert all(roc_auc_score(test[:, j] > 0, scores[name]) > 0.95 for j, name in enumerate(sets))
    axes = white[:5](x) / white[4].weight
    assert torch.allclose(axes.T.cov(), torch.eye(5), atol=0.01)
    fresh.load_state_dict(white.state_dict())
    assert torch.equal(fresh.eval()(test), white(test))


@pytest.mark.parametrize("layers", ["1", "4"])
def test_fit_learns_the_task(layers):
    (x, y, sets), (test, truth, _) = task(), task()
    white = cl.add_whitening(network(), layers=layers, concepts=sets)
    cl.fit_whitening(white, x, y, concepts=sets, epochs=36, learning_rate=0.02, align_every=10)
    assert (white(test).argmax(dim=1) == truth).float().mean() > 0.9


def test_bad_input_is_refused_and_changes_nothing():
    x, y, sets = task(60)
    white = cl.add_whitening(network(), layers=["1", "4"], concepts=sets)
    before = copy.deepcopy(white.state_dict())
    for message, call in {
        "not a batch norm": lambda: cl.add_whitening(network(), layers="0", concepts=sets),
        "3 concepts for 2": lambda: cl.ConceptWhitening(2, concepts=["a", "b", "c"]),
        "6 channels": lambda: white[1](x[:, :3]),
        "NaN": lambda: white(x * torch.nan),
        "no ConceptWhitening": lambda: cl.align_whitening(network(), concepts=sets),
        "exactly these names": lambda: cl.align_whitening(white, concepts={"a": x}),
        "no examples in the concept 'b'": lambda: cl.fit_whitening(
            white, x, y, concepts={"a": x, "b": x[:0]}
        ),
        "labels have shape": lambda: cl.fit_whitening(white, x, y[1:], concepts=sets),
        "shuffles": lambda: cl.fit_whitening(white, DataLoader(x, 8, True), y, concepts=sets),
        "from 0 to 1": lambda: cl.fit_whitening(white, x, y + 1, concepts=sets),
        "Give one of them": lambda: cl.whitening_scores(white, x),
    }.items():
        with pytest.raises(cl.ConceptLensError, match=message):
            call()
    assert all(torch.equal(value, before[key]) for key, value in white.state_dict().items())
