import pytest
import torch
from torch import nn

from conceptlens.inputs.examples import Examples
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.reader import LayerReader
from conceptlens.network.network import Network
from conceptlens.network.outputs import output_matrix


@pytest.fixture
def case():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 3, 3), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(12, 2))
    inputs = torch.randn(7, 1, 4, 4)
    network = Network(model, batch_size=3)
    reader = LayerReader(HookedLayers(network, ["0", "1"]), pooling="mean", progress=False)
    return model, inputs, reader, Examples(network, inputs, name="the inputs")


def test_one_reader_gives_several_layers_pooled_or_whole(case):
    model, inputs, reader, examples = case
    pooled = reader.activations(examples)
    whole = reader.activations(examples, pooled=False, read=output_matrix)
    for name, expected in {"0": model[0](inputs), "1": model[:2](inputs)}.items():
        torch.testing.assert_close(whole.tensors[name].values, expected)
        torch.testing.assert_close(pooled.rows[name], expected.mean(dim=(2, 3)))
    torch.testing.assert_close(whole.outputs, model(inputs))


@pytest.mark.parametrize("pooled", [True, False])
def test_passes_end_at_the_deepest_layer_unless_the_output_is_wanted(case, pooled):
    model, _, reader, examples = case
    reader.activations(examples)  # The first pass checks the model, and runs all of it.
    reached = []
    model[3].register_forward_hook(lambda _, arguments, output: reached.append(len(output)))
    reader.activations(examples, pooled=pooled)
    assert reached == []
    reader.activations(examples, pooled=pooled, read=output_matrix)
    assert sum(reached) == 7
