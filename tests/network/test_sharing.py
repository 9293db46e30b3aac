import numpy as np
import pytest
import timm
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import conceptlens as cl
from conceptlens.core.seeding import seeded_torch
from conceptlens.network.fast import kernels, operations, tables
from conceptlens.network.fast.local import local_stages
from conceptlens.network.fast.trace import trace
from conceptlens.network.fast.winograd import Winograd

WIDTH = 4


class Apply(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x):
        return self.function(x, *self.parts)


def conv(kernel=3, inputs=WIDTH, **options):
    return nn.Conv2d(inputs, WIDTH, kernel, **{"padding": "same", **options})


def norm():
    layer = nn.BatchNorm2d(WIDTH)
    for tensor in (layer.running_mean, layer.running_var, layer.weight.data, layer.bias.data):
        tensor.uniform_(0.5, 1.5)
    return layer


def in_place_residual(x, first):
    y = first(x)
    y += x
    return y.relu_()


LOCAL = {
    "conv": conv,
    "even kernel": lambda: conv((2, 4), bias=False),
    "strided": lambda: conv((3, 2), stride=(2, 1), padding=(2, 1)),
    "dilated": lambda: conv(dilation=(2, 3), padding=(2, 3)),
    "grouped": lambda: conv(groups=2),
    "depthwise": lambda: conv(groups=WIDTH, stride=2, padding=2),
    "one by one": lambda: conv(1, padding=1),
    "replicate": lambda: conv(padding=1, padding_mode="replicate"),
    "circular": lambda: conv(padding=1, padding_mode="circular"),
    "folded": lambda: nn.Sequential(conv(), norm(), nn.ReLU(inplace=True)),
    "weight norm": lambda: nn.utils.parametrizations.weight_norm(conv()),
    "norm": norm,
    "gelu": nn.GELU,
    "prelu": lambda: nn.PReLU(WIDTH),
    "hardswish": lambda: nn.Sequential(nn.Hardswish(), nn.Dropout2d()),
    "gate": lambda: Apply(lambda x: x * x.sigmoid() - torch.arange(WIDTH).view(-1, 1, 1)),
    "max": lambda: nn.MaxPool2d(3, 2, 1, ceil_mode=True),
    "average": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "padded average": lambda: nn.AvgPool2d(2, 1, 1),
    "adaptive": lambda: nn.AdaptiveAvgPool2d((5, 7)),
    "upsample": lambda: nn.Upsample(size=(9, 11)),
    "subsample": lambda: Apply(lambda x: functional.pad(x[:, 1:, ::2], (0, 0, 0, 0, 1, 0))),
    "residual": lambda: Apply(in_place_residual, conv()),
    "concatenation": lambda: Apply(
        lambda x, a, b: b(torch.cat([a(x), x], dim=1)), conv(), conv(1, inputs=2 * WIDTH)
    ),
}
NOT_LOCAL = {
    "group norm": lambda: nn.GroupNorm(1, WIDTH),
    "excite": lambda: Apply(lambda x: x * x.mean(dim=(2, 3), keepdim=True).sigmoid()),
    "position": lambda: Apply(lambda x: x + torch.arange(x.shape[-1])),
    "batch view": lambda: Apply(lambda x: x.view(len(x) * 2, -1).softmax(1).view(x.shape)),
    "flip": lambda: Apply(lambda x: x + x.flip(-1)),
}
HEADS = {
    "pooled": lambda: [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 3)],
    "flat": lambda: [Apply(lambda x: x.view(x.size(0), -1)), nn.LazyLinear(3)],
    "dictionary": lambda: [Apply(lambda x: {"logits": x.mean(dim=(2, 3)), "maps": x})],
}


def build(blocks, head="pooled", seed=0):
    with seeded_torch(seed):
        layers = [{**LOCAL, **NOT_LOCAL}[b]() if isinstance(b, str) else b for b in blocks]
        model = nn.Sequential(conv(inputs=3), *layers, *HEADS[head]()).double().eval()
        image = torch.randn(3, 14, 17, dtype=torch.float64)
        model(image[None])
    return model, image


def both_paths(model, image, players="patches:2x3", **options):
    return [
        cl.explain(
            model, image, players=players, baseline=0.3, path=path, max_concepts=1, **options
        )
        for path in ("shared", "plain")
    ]


def assert_shared_and_equal(model, image, players="patches:2x3", tolerance=1e-10):
    shared, plain = both_paths(model, image, players)
    assert (shared.path, plain.path, shared.notes) == ("shared", "plain", plain.notes)
    np.testing.assert_allclose(
        shared.interactions.values, plain.interactions.values, atol=tolerance
    )


@pytest.mark.filterwarnings("ignore:Using padding")
@settings(max_examples=60)
@given(
    blocks=st.lists(st.sampled_from([*LOCAL, *NOT_LOCAL]), min_size=1, max_size=5),
    head=st.sampled_from(list(HEADS)),
    players=st.sampled_from(["patches:2x3", cl.Patches(4, [0, 5, 6, 11, 15]), "scattered"]),
    cramped=st.booleans(),
    move=st.sampled_from([0, 40]),
    seed=st.integers(0, 1000),
)
def test_random_architectures_agree(blocks, head, players, cramped, move, seed):
    model, image = build(blocks, head, seed)
    if players == "scattered":
        players = cl.Regions(np.random.default_rng(seed).integers(5, size=(7, 17)).repeat(2, 0))
    with pytest.MonkeyPatch.context() as patch:
        # Free moves make tiny networks take the routes that wide ones do.
        patch.setattr(operations, "_MOVE", move)
        if cramped:
            patch.setattr(tables.Sizes, "of", lambda _: tables.Sizes(1, 4000, 2500))
            patch.setattr(tables, "_FEWEST_ROWS", 50)
        assert_shared_and_equal(model, image, players)


@pytest.mark.filterwarnings("ignore:Using padding")
@pytest.mark.parametrize("block", [*LOCAL, *NOT_LOCAL])
def test_just_the_local_operations_run_on_tables(block, monkeypatch):
    model, image = build([block], "flat")
    with torch.no_grad():
        reaches_the_head = local_stages(trace(model, image))[-1].steps[-1].name == "linear"
    assert reaches_the_head == (block in LOCAL)
    monkeypatch.setattr(operations.Convolution, "pays", lambda *_: True)
    assert_shared_and_equal(model, image)


def halve_through_a_view(x):
    x = x.clone()
    x[:, :2].mul_(0.5)
    return x


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.relu() if x.abs().sum() > 0 else x,
        lambda x: torch.from_numpy(np.tanh(x.detach().numpy())),
        halve_through_a_view,
    ],
)
def test_what_cannot_be_traced_takes_the_plain_path(function):
    tried, plain = both_paths(*build([Apply(function)]))
    assert tried.path == "plain"
    assert "could not be traced" in " ".join(tried.notes)
    np.testing.assert_array_equal(tried.interactions.values, plain.interactions.values)


def test_a_disagreement_is_caught(monkeypatch):
    right = operations._sum_rows
    monkeypatch.setattr(operations, "_sum_rows", lambda *given: right(*given) * 1.001)
    tried, plain = both_paths(*build(["average"]))
    assert tried.path == "plain"
    assert "differed" in " ".join(tried.notes)
    np.testing.assert_array_equal(tried.interactions.values, plain.interactions.values)


def test_hooks_are_followed_and_the_model_is_untouched():
    model, image = build(["folded"])
    model[0].register_forward_hook(lambda module, inputs, output: output.tanh())
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert_shared_and_equal(model, image)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_batch_statistics_never_mix_masks():
    model, image = build([nn.BatchNorm2d(WIDTH, track_running_stats=False), "gelu"])
    _, alone = both_paths(model, image, batch_size=1)
    for found in both_paths(model, image):
        np.testing.assert_allclose(found.interactions.values, alone.interactions.values)


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv3_small_050", "hub resnet"])
def test_published_architectures(name):
    with seeded_torch(0):
        config = transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[16, 32], num_labels=3)
        hub = name.startswith("hub")
        model = (
            transformers.ResNetForImageClassification(config) if hub else timm.create_model(name)
        )
        image = torch.randn(3, 96, 96)
    assert_shared_and_equal(model, image, "patches:2x2", tolerance=1e-5)


@pytest.mark.parametrize("size", [(7, 7), (3, 16), (5, 14)])
def test_winograd_equals_the_convolution(size):
    with seeded_torch(0):
        layer, x = nn.Conv2d(64, 48, 3, padding=1), torch.randn(2, 64, *size)
    with torch.no_grad():
        torch.testing.assert_close(
            Winograd(layer.weight, layer.bias)(x), layer(x), atol=2e-5, rtol=0
        )


def test_fast_linear_equals_the_product():
    with seeded_torch(0):
        x, weight, bias = torch.randn(4, 100, 128), torch.randn(128, 128), torch.randn(128)
    expected = (x.double() @ weight.double() + bias).float()
    with torch.no_grad(), kernels.FastLinear():
        found = [functional.linear(x, weight.T, bias), torch.addmm(bias, x.flatten(0, 1), weight)]
    for product in found:
        torch.testing.assert_close(product.view(4, 100, 128), expected, atol=1e-4, rtol=0)


def test_a_model_that_normalises_by_its_batch_runs_each_mask_alone():
    model, image = build([Apply(lambda x: (x - x.mean()) / x.std()), "gelu"])
    _, alone = both_paths(model, image, batch_size=1)
    for found in both_paths(model, image):
        np.testing.assert_allclose(found.interactions.values, alone.interactions.values)
        assert any("ran alone" in note for note in found.notes)


def test_sampled_masks_are_shared_within_the_budget():
    model, image = build(["strided", "max"])
    shared, plain = both_paths(model, image, "patches:4", budget=200)
    assert shared.path == "shared"
    np.testing.assert_allclose(shared.sampling.values, plain.sampling.values)
    untraceable, image = build([Apply(lambda x: x if x.max() > 0 else -x)], "flat")
    rows = []
    untraceable.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    cl.explain(untraceable, image, players="patches:4", budget=200, path="shared")
    assert sum(rows) <= 200
