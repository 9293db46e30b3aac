import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

from conceptlens import ConceptLensError
from conceptlens.inputs.examples import Examples
from conceptlens.layers.calls import default_layers
from conceptlens.layers.hooks import HookedLayers
from conceptlens.layers.reader import LayerReader
from conceptlens.network.network import Network


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def read(model, source, layer, *, batch_size=None, **options):
    network = Network(model, batch_size=batch_size)
    reader = LayerReader(HookedLayers(network, layer), **options)
    examples = Examples(network, source, name="the inputs")
    (gradients,) = reader.gradients(examples, target=0, score="logit").rows.values()
    (activations,) = reader.activations(examples).rows.values()
    return activations, gradients


def close(actual, expected):
    np.testing.assert_allclose(actual, torch.as_tensor(expected).detach(), atol=1e-5)


class Reuses(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.unused, self.head = nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(self.hidden(self.hidden(x).relu_()))


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(3, 5), nn.Linear(5, 2)

    def forward(self, x, lengths=None):
        x = x.transpose(0, 1)
        if lengths is not None:
            x = pack_padded_sequence(x, lengths, enforce_sorted=False)
        return self.head(self.lstm(x)[1][0][-1])


class Encoder(nn.Module):
    def __init__(self, batch_first):
        super().__init__()
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=batch_first)
        self.embed, self.axis = nn.Embedding(9, 8, padding_idx=0), int(not batch_first)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first)
        self.head = nn.Linear(8, 2)

    def forward(self, tokens):
        hidden = self.embed(tokens).movedim(0, self.axis)
        hidden = self.encoder(hidden, src_key_padding_mask=tokens == 0)
        return self.head(hidden.movedim(self.axis, 0)[:, 0])


def test_a_call_is_chosen_and_an_in_place_relu_corrupts_nothing():
    model, x = Reuses(), torch.randn(6, 4)
    activations, gradients = read(model, x, "hidden@0")
    close(activations, model.hidden(x))
    close(gradients, model.head.weight[0] @ model.hidden.weight * (model.hidden(x) > 0))
    close(read(model, x, "hidden@1")[1], model.head.weight[0].expand(6, -1))
    close(read(model, x, model.head)[0], model(x))


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("hidden", "called 2 times.*'hidden@0' to 'hidden@1'"),
        ("hidden@2", "called 2 times"),
        ("unused", "never called"),
        ("hiden", "Did you mean 'hidden'"),
        ("head[1]", "returns 1 floating-point"),
        (nn.ReLU(), "not inside this model"),
    ],
)
def test_a_wrong_layer_is_named(layer, message):
    with pytest.raises(ConceptLensError, match=message):
        read(Reuses(), torch.randn(2, 4), layer)


def test_replacing_a_layer():
    model = Reuses()
    network = Network(model)
    hooks = HookedLayers(network, "hidden@1")
    with network.running():
        output = hooks.run(torch.randn(3, 4), lambda found: 0 * found.values)
    close(output, model.head.bias.expand(3, -1))


def test_hooks_are_removed_on_an_interrupt():
    def interrupt(activation):
        raise KeyboardInterrupt

    network = Network(Reuses())
    with pytest.raises(KeyboardInterrupt):
        HookedLayers(network, "head").run(torch.ones(1, 4), interrupt)
    assert not network.module.head._forward_hooks
    assert torch.backends.mha.get_fastpath_enabled()


def test_an_lstm_with_time_first_and_as_many_steps_as_examples():
    model, x = Recurrent(), torch.randn(4, 4, 3)
    activations, gradients = read(model, x, "lstm[1]")
    close(activations, model.lstm(x.transpose(0, 1))[1][0][0])
    close(gradients, model.head.weight[0].expand(4, -1))
    assert default_layers(Network(model), x[:1]) == ["lstm[1]"]
    with pytest.raises(ConceptLensError, match=r"choose 'lstm\[1\]'"):
        read(model, x, "lstm")


def test_packed_sequences_are_read_and_put_back():
    model, x, lengths = Recurrent(), torch.randn(3, 4, 3), torch.tensor([2, 4, 3])
    network, found = Network(model), []
    hooks = HookedLayers(network, "lstm")
    model.lstm.register_forward_hook(lambda module, arguments, output: found.append(output[0]))
    with network.running():
        hooks.run((x, lengths), found.append)
    packed, activation = found
    assert torch.equal(hooks._restore(hooks.layers[0], packed, activation.values).data, packed.data)
    close(activation.rows("mean")[0], model.lstm(x[0, :2])[0].mean(dim=0))


@pytest.mark.parametrize("batch_first", [True, False])
def test_padding_changes_nothing(batch_first):
    model, tokens = Encoder(batch_first), torch.tensor([[1, 2, 0], [3, 4, 5], [6, 0, 0]])
    padded = read(model, tokens, "encoder.layers.0")
    bare = read(model, [row[row > 0] for row in tokens], "encoder.layers.0")
    close(padded[0], bare[0])
    close(padded[1], bare[1])


class BackAndForth(nn.Module):
    """Only ``mixer`` puts time first, although it comes before ``norm``."""

    def __init__(self):
        super().__init__()
        self.mixer = nn.TransformerEncoderLayer(8, 2, 16)
        self.norm, self.head = nn.LayerNorm(8), nn.Linear(8, 2)

    def forward(self, x):
        mixed = self.mixer(x.transpose(0, 1)).transpose(0, 1)
        return self.head(self.norm(mixed).mean(dim=1).tanh())


@pytest.mark.parametrize("batch_size", [4, 3, 1])
@pytest.mark.parametrize("steps", [4, 1])
def test_a_batch_as_long_as_its_sequences(batch_size, steps):
    model, x = BackAndForth().eval(), torch.randn(8, steps, 8)
    mixed = model.mixer(x.transpose(0, 1)).transpose(0, 1)
    for layer, expected in (("mixer", mixed), ("norm", model.norm(mixed))):
        activations, gradients = read(model, x, layer, batch_size=batch_size)
        close(activations, expected.mean(dim=1))
        close(gradients, read(model, x, layer, batch_size=8)[1])


def test_padding_that_the_model_reads_keeps_its_gradient():
    class LastStep(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(9, 3, padding_idx=0)
            self.lstm, self.head = nn.LSTM(3, 5, batch_first=True), nn.Linear(5, 2)

        def forward(self, tokens):
            return self.head(self.lstm(self.embed(tokens))[0][:, -1])

    model, tokens = LastStep(), torch.tensor([[1, 2, 0], [3, 4, 5]])
    steps = model.lstm(model.embed(tokens))[0]
    activations, gradients = read(model, tokens, "lstm")
    close(gradients, model.head.weight[0].expand(2, -1))
    close(activations[0], steps[0, :2].mean(dim=0))
    close(read(model, tokens, "lstm", pooling="flatten")[0], steps.flatten(1))


def test_a_model_that_needs_the_usual_memory_order():
    class Views(nn.Sequential):
        def forward(self, x):
            return self[1](self[0](x.mul_(2)).view(len(x), -1))

    model, x = Views(nn.Conv2d(3, 4, 1), nn.Linear(16, 2)), torch.randn(5, 3, 2, 2)
    close(read(model, x, "0")[0], model[0](2 * x).flatten(1))
    close(read(model, x, "1")[0], model(x.clone()))


def test_a_model_that_changes_its_input_in_place():
    class Doubles(nn.Sequential):
        def forward(self, x):
            return super().forward(x.mul_(2))

    model, x = Doubles(nn.Linear(3, 4), nn.Linear(4, 2)), torch.randn(6, 3)
    close(read(model, x, "0")[0], model[0](2 * x))


def test_a_hugging_face_model_with_its_dictionary_and_outputs():
    pytest.importorskip("transformers")
    from transformers import BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 8, "num_attention_heads": 2, "intermediate_size": 8}
    model = BertForSequenceClassification(BertConfig(vocab_size=9, num_hidden_layers=3, **sizes))
    tokens = torch.tensor([[1, 2, 7], [3, 4, 5]])
    batch = {"input_ids": tokens, "attention_mask": torch.tensor([[1, 1, 0], [1, 1, 1]])}
    for layer in ("bert.encoder.layer.1", "bert.encoder", "bert[1]"):
        padded = read(model, batch | {"labels": torch.zeros(2)}, layer)
        bare = read(model, [{"input_ids": [1, 2]}, {"input_ids": [3, 4, 5]}], layer)
        close(padded[0], bare[0])
        close(padded[1], bare[1])


def test_channels_of_a_one_dimensional_convolution():
    model = nn.Sequential(nn.Conv1d(2, 4, 1), nn.ReLU(), nn.Flatten(), nn.Linear(16, 2))
    x = torch.randn(3, 2, 4)
    close(read(model, x, "1")[0], model[:3](x))
    activations, gradients = read(model, x, "1", pooling="mean")
    close(activations, model[:2](x).mean(dim=2))
    close(gradients[0], model[3].weight[0].reshape(4, 4).sum(dim=1))


def test_default_layers_of_a_resnet():
    pytest.importorskip("torchvision")
    from torchvision.models import resnet18

    chosen = default_layers(Network(resnet18()), torch.ones(1, 3, 32, 32))
    assert chosen == ["layer2", "layer3", "layer4"]
