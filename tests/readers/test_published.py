"""Revisions, precision, records and colours of published models. The hub is a cache made here."""

import json

import huggingface_hub
import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image
from timm.models._hub import save_for_hf

import conceptlens as cl
from conceptlens.readers.downloads import loading
from conceptlens.readers.images import input_to_pixels, picture_to_input
from conceptlens.readers.models import as_bundle
from conceptlens.readers.processors import ProcessorTransform
from tests.readers.test_models import WORDS, bert

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def snapshots(tmp_path, monkeypatch):
    """Where the revisions of ``timm/own`` go. The main branch is NEW, and the tag v1 is OLD."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (refs := tmp_path / "models--timm--own/refs").mkdir(parents=True)
    (refs / "main").write_text(NEW)
    (refs / "v1").write_text(OLD)
    return refs.parent / "snapshots"


def publish(snapshots, old, new):
    for revision, model, words in ((OLD, old, WORDS), (NEW, new, [*WORDS[:5], "bad", "not"])):
        model.save_pretrained(snapshots / revision)
        (snapshots / revision / "vocab.txt").write_text("\n".join(words))


@pytest.mark.parametrize(("revision", "token"), [(OLD, 5), ("v1", 5), ("main", 6)])
def test_a_revision_has_its_own_weights_and_tokenizer(snapshots, revision, token):
    models = {5: bert(), 6: bert()}
    publish(snapshots, *models.values())
    pinned = cl.load_model(f"hf:timm/own@{revision}", device="cpu")
    torch.testing.assert_close(pinned.model.state_dict(), models[token].state_dict())
    loaded = transformers.BertForSequenceClassification.from_pretrained(
        "timm/own", revision=revision
    )
    for bundle in (pinned, as_bundle(loaded)):
        assert bundle.tokenizer("not")["input_ids"][1] == token


def test_a_revision_that_cannot_be_told_is_noted(snapshots):
    publish(snapshots, model := bert(), model)
    model.name_or_path = "timm/own"
    with pytest.warns(UserWarning, match="hf:timm/own@REVISION"):
        as_bundle(model)


@pytest.mark.parametrize("spec", ["timm:own@v1", "timm:timm/own@v1"])
def test_a_revision_of_a_timm_repository_with_a_dictionary_of_labels(snapshots, spec):
    for revision, labels in ((OLD, {0: "cat", 2: "dog"}), (NEW, ["a", "b", "c"])):
        model, config = timm.create_model("test_resnet", num_classes=3), {"label_names": labels}
        save_for_hf(model, snapshots / revision, model_config=config, safe_serialization=True)
    assert cl.load_model(spec).class_names == ("cat", "1", "dog")


def test_the_hubs_own_message_is_passed_on(snapshots):
    with pytest.raises(cl.ConceptLensError, match=r"Cannot load timm/own@v9.*(offline|cached)"):
        cl.load_model("hf:timm/own@v9")


def test_a_refusal_is_not_blamed_on_the_connection():
    refusal = OSError("403 Forbidden: this model is gated")
    refusal.response = None
    with pytest.raises(cl.ConceptLensError, match="this model is gated"), loading("some/model"):
        raise OSError("Check your internet connection") from refusal


def test_a_config_in_low_precision_does_not_round_the_weights(tmp_path):
    (model := bert()).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    config = json.loads((tmp_path / "config.json").read_text()) | {"dtype": "bfloat16"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    for weights in (None, tmp_path / "model.safetensors"):
        loaded = cl.load_model(tmp_path, weights=weights, device="cpu").model
        torch.testing.assert_close(loaded.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_timm_backbone_gives_features_until_weights_bring_a_head(tmp_path):
    save_for_hf(timm.create_model("test_resnet", num_classes=0), tmp_path, safe_serialization=True)
    with pytest.warns(UserWarning, match="features and not classes"):
        assert cl.load_model(f"timm:local-dir:{tmp_path}").outputs == "values"
    tuned = timm.create_model("test_resnet", num_classes=3).state_dict()
    torch.save(tuned, tmp_path / "w.pt")
    bundle = cl.load_model(f"timm:local-dir:{tmp_path}", weights=tmp_path / "w.pt", device="cpu")
    torch.testing.assert_close(bundle.model.state_dict(), tuned)


def test_a_pipeline_brings_its_processor():
    sizes = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1}
    model = transformers.ViTForImageClassification(transformers.ViTConfig(**sizes))
    pipeline = transformers.pipeline(
        "image-classification",
        model,
        image_processor=transformers.ViTImageProcessor(),
        device="cpu",
    )
    bundle, picture = as_bundle(pipeline), Image.radial_gradient("L").convert("RGB")
    chances = bundle.model(picture_to_input(bundle, picture)[None]).logits.softmax(1)
    assert chances.max().item() == pytest.approx(pipeline(picture)[0]["score"])
    assert bundle.normalisation == ((0.5,) * 3, (0.5,) * 3)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("MobileViT", {"size": {"shortest_edge": 288}}),
        ("EfficientNet", {}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("TimmWrapper", {"pretrained_cfg": timm.get_pretrained_cfg("resnet18").to_dict()}),
        ("ViT", {"do_rescale": False, "do_normalize": False}),
        ("CLIP", {}),
    ],
)
def test_a_picture_is_shown_in_its_own_colours(kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessor")(**settings)
    bundle = as_bundle(cl.ModelBundle(model=abs, name="", preprocess=ProcessorTransform(processor)))
    tensor = picture_to_input(bundle, Image.new("RGB", (40, 40), (200, 120, 30)))
    assert np.unique(input_to_pixels(bundle, tensor).reshape(-1, 3), axis=0).tolist() == [
        [200, 120, 30]
    ]
    if kind == "CLIP":  # To the last digit, since a study's stored games are found by it.
        assert bundle.normalisation == (tuple(processor.image_mean), tuple(processor.image_std))
