import argparse
from pathlib import Path

import lightning
import numpy as np
import pytest
import safetensors.torch
import torch
import torchvision
import transformers
from torch import nn

from conceptlens import ConceptLensError, load_model
from conceptlens.readers.weights import load_weights, read_checkpoint, save_weights


def network(outputs=2):
    return nn.Sequential(nn.Linear(2, 2), nn.Linear(2, outputs))


def prefixed(state, prefix):
    return {prefix + name: tensor for name, tensor in state.items()}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda state: state,
        lambda state: {"epoch": 3, "model_state_dict": state, "optimizer": {"lr": 0.1}},
        lambda state: {"epoch": 3, "classifier": state},
        lambda state: {"state_dict": prefixed(state, "model.")},
        lambda state: prefixed(state, "module._orig_mod."),
        lambda state: {"generator": nn.Linear(1, 1).state_dict(), "critic": state},
        lambda state: {"args": argparse.Namespace(out=Path("runs")), "state_dict": state},
        lambda state: {"best": np.float64(0.9), "history": np.ones(3), "net": state},
    ],
)
def test_checkpoints_are_unwrapped(tmp_path, wrap):
    source, target = network(), network()
    torch.save(wrap(source.state_dict()), tmp_path / "w.pt")
    load_weights(target, tmp_path / "w.pt")
    torch.testing.assert_close(target.state_dict(), source.state_dict())


def test_safetensors_with_tied_weights(tmp_path):
    source, target = network(), network()
    for model in (source, target):
        model[1].weight = model[0].weight
    safetensors.torch.save_model(source, tmp_path / "w.safetensors")
    load_weights(target, tmp_path / "w.safetensors")
    torch.testing.assert_close(target.state_dict(), source.state_dict())


def test_weights_that_do_not_fit_change_nothing(tmp_path):
    torch.save(network(5).state_dict(), tmp_path / "w.pt")
    target = network()
    before = target[0].weight.clone()
    with pytest.raises(ConceptLensError, match=r"1\.weight \(\(5, 2\) in the file"):
        load_weights(target, tmp_path / "w.pt")
    assert torch.equal(target[0].weight, before)
    with pytest.raises(ConceptLensError, match=r"lacks 2\.weight"):
        load_weights(network(5).append(nn.Linear(5, 1)), tmp_path / "w.pt")


def test_a_truncated_file_is_named(tmp_path):
    torch.save(network().state_dict(), tmp_path / "w.pt")
    (tmp_path / "cut.pt").write_bytes((tmp_path / "w.pt").read_bytes()[:300])
    with pytest.raises(ConceptLensError, match=r"cut\.pt is damaged"):
        read_checkpoint(tmp_path / "cut.pt")


@pytest.mark.parametrize(
    ("wrap", "key"),
    [
        (lambda last, mean: {"state_dict_ema": mean, "state_dict": last}, "state_dict_ema"),
        (lambda last, mean: {"model": last, "ema": prefixed(mean, "module.")}, "ema"),
        (
            lambda last, mean: {"state_dict": prefixed(last, "model.") | prefixed(mean, "ema.")},
            "state_dict.ema",
        ),
    ],
)
def test_averaged_weights_are_named_and_can_be_chosen(tmp_path, wrap, key):
    last, mean, target = network().state_dict(), network().state_dict(), network()
    torch.save(wrap(last, mean), tmp_path / "w.pt")
    with pytest.warns(UserWarning) as said:
        load_weights(target, tmp_path / "w.pt")
    assert f"FILE:{key}" in str(said[0].message)
    torch.testing.assert_close(target.state_dict(), last)
    load_weights(target, f"{tmp_path}/w.pt:{key}")
    torch.testing.assert_close(target.state_dict(), mean)


def test_equal_sets_need_a_choice(tmp_path):
    sets = {"teacher": network().state_dict(), "student": network().state_dict()}
    torch.save(sets, tmp_path / "w.pt")
    with pytest.raises(ConceptLensError, match=r"several sets of weights \(teacher, student\)"):
        load_weights(network(), tmp_path / "w.pt")
    with pytest.raises(ConceptLensError, match="Did you mean 'student'"):
        load_weights(network(), f"{tmp_path}/w.pt:studnet")


class Lit(lightning.LightningModule):
    def __init__(self, activation=nn.ReLU, folder=Path("data")):
        super().__init__()
        self.save_hyperparameters()
        self.backbone, self.loss = network(), nn.CrossEntropyLoss(torch.tensor([1.0, 3.0]))


def test_a_checkpoint_of_lightnings_trainer(tmp_path):
    source, target = Lit(), network()
    trainer = lightning.Trainer(accelerator="cpu", logger=False, default_root_dir=tmp_path)
    trainer.strategy.connect(source)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    with pytest.warns(UserWarning, match=r"without loss\.weight"):
        load_weights(target, tmp_path / "last.ckpt")
    torch.testing.assert_close(target.state_dict(), source.backbone.state_dict())


def test_a_whole_pickled_model_is_refused(tmp_path):
    torch.save(network(), tmp_path / "w.pt")
    with pytest.raises(ConceptLensError, match="whole pickled model"):
        load_weights(network(), tmp_path / "w.pt")


def test_a_wrapped_model_takes_plain_weights(tmp_path):
    source, target = network(), network()
    torch.save(source.state_dict(), tmp_path / "w.pt")
    load_weights(nn.DataParallel(target), tmp_path / "w.pt")
    torch.testing.assert_close(target.state_dict(), source.state_dict())


def test_a_layer_that_asks_for_its_version_loads_from_safetensors(tmp_path):
    source = torchvision.models.mnasnet0_5(num_classes=2).state_dict()
    safetensors.torch.save_file(source, tmp_path / "w.safetensors")
    bundle = load_model("torchvision:mnasnet0_5", weights=tmp_path / "w.safetensors", device="cpu")
    torch.testing.assert_close(bundle.model.state_dict(), source)


def test_the_names_that_save_pretrained_writes(tmp_path):
    def vit(layers):
        sizes = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8}
        config = transformers.ViTConfig(num_hidden_layers=layers, image_size=16, **sizes)
        return transformers.ViTForImageClassification(config)

    source, target = vit(2), vit(2)
    source.save_pretrained(tmp_path)
    load_weights(target, tmp_path / "model.safetensors")
    torch.testing.assert_close(target.state_dict(), source.state_dict())
    for layers, fault in ((1, "the model has no"), (3, "it lacks")):
        with pytest.raises(ConceptLensError, match=fault):
            load_weights(vit(layers), tmp_path / "model.safetensors")


def test_a_setting_that_tensors_do_not_show_is_read_or_asked_for(tmp_path):
    source = torchvision.models.googlenet(num_classes=2, aux_logits=False, init_weights=False)
    torch.save(source.state_dict(), tmp_path / "w.pt")
    with pytest.raises(ConceptLensError, match=r"does not say.*googlenet\.IMAGENET1K_V1"):
        load_model("torchvision:googlenet", weights=tmp_path / "w.pt")
    tuned = load_model("torchvision:googlenet.IMAGENET1K_V1", weights=tmp_path / "w.pt").model
    for model, expected in ((tuned, True), (source, False)):
        file = tmp_path / f"{expected}.safetensors"
        save_weights(model, file, None)
        assert load_model("torchvision:googlenet", weights=file).model.transform_input is expected
