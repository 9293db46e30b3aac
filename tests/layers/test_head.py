import pytest
import torch
from torch import nn

from conceptlens.inputs.examples import Examples
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.split import SplitModel
from conceptlens.network.network import Network
from conceptlens.network.outputs import output_matrix


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.merged, self.out = nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 3)

    def forward(self, x):
        if x.sum() > 1e9:  # Control flow on values, which no recording can follow.
            x = x / 2
        return self.out(self.merged(self.inner(x) + x))


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(9, 4), nn.Linear(4, 2)

    def forward(self, input_ids, attention_mask):
        mask = attention_mask[..., None]
        return self.out((self.embed(input_ids) * mask).sum(1) / mask.sum(1))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def opened(model, inputs, layer):
    network = Network(model)
    hooks = HookedLayers(network, layer)
    found = SplitModel(hooks, Examples(network, inputs, name="the inputs"), progress=False)
    return network, found, found.head


def test_a_traced_head_has_the_values_and_gradients_of_the_later_layers_alone():
    model = nn.Sequential(
        nn.Conv2d(1, 3, 3),
        nn.ReLU(inplace=True),
        nn.Conv2d(3, 4, 3),
        nn.BatchNorm2d(4),
        nn.Flatten(),
        nn.Linear(16, 3),
    ).eval()
    network, found, head = opened(model, torch.randn(7, 1, 6, 6), "0")
    assert head.is_traced
    assert head.is_cut
    assert found.activation.values.min() < 0
    model[0].register_forward_hook(lambda *_: pytest.fail("the first layer ran"))
    values = torch.randn(11, 3, 4, 4, requires_grad=True)
    with network.running(gradients=True):
        ours, theirs = head(values, [0] * 11, output_matrix), model[1:](values.clone())
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), values) for y in (ours, theirs)))


@pytest.mark.parametrize("count", [1, 3, 8])
def test_a_skip_connection_keeps_each_examples_own_input(count):
    model, inputs = Skip(), torch.randn(count, 4)
    network, _, head = opened(model, inputs, "inner")
    assert not head.is_traced
    assert count == 1 or not head.is_cut
    values, rows = torch.randn(9, 4), torch.arange(9) % count
    with network.running():
        torch.testing.assert_close(
            head(values, rows.tolist(), output_matrix), model.out((values + inputs[rows]).tanh())
        )


def test_what_precedes_the_layer_need_not_be_traceable():
    assert opened(Skip(), torch.randn(8, 4), "merged")[2].is_traced


def test_sequences_of_many_lengths_are_padded_and_a_mask_is_no_bypass():
    model, lengths = Masked(), [2, 2, 5, 3, 5]
    inputs = [
        {"input_ids": torch.randint(9, (n,)), "attention_mask": torch.ones(n, dtype=torch.long)}
        for n in lengths
    ]
    network, found, head = opened(model, inputs, "embed")
    assert found.activation.is_real.sum(dim=1).tolist() == lengths
    assert not head.is_traced
    assert head.is_cut
    values = torch.randn(5, 5, 4)
    with network.running():
        expected = model.out(torch.stack([values[k, :n].mean(0) for k, n in enumerate(lengths)]))
        torch.testing.assert_close(head(values, [*range(5)], output_matrix), expected)
