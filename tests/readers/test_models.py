import json
import sys

import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image
from sklearn.linear_model import LogisticRegression

from conceptlens.core.errors import ConceptLensError
from conceptlens.readers.images import picture_to_input, read_image
from conceptlens.readers.models import as_bundle, load_model

TINY = {
    "hidden_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "intermediate_size": 8,
    "id2label": {0: "sad", 1: "glad"},
}
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "not", "bad"]


def bert(kind=transformers.BertForSequenceClassification, **changes):
    return kind(transformers.BertConfig(vocab_size=len(WORDS), **TINY | changes))


@pytest.fixture
def folder(tmp_path):
    bert().half().save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    return tmp_path


def test_a_local_text_classifier(folder, capsys):
    state = torch.get_rng_state()
    bundle = load_model(folder, device="cpu")
    assert bundle.class_names == ("sad", "glad")
    assert bundle.model.dtype == torch.float32
    assert bundle.tokenizer("not bad")["input_ids"] == [2, 5, 6, 3]
    assert torch.equal(torch.get_rng_state(), state)
    assert capsys.readouterr().out == ""


def test_a_bare_model_and_a_pipeline_bring_their_tokenizer(folder):
    pipeline = transformers.pipeline("text-classification", model=str(folder), device="cpu")
    assert as_bundle(pipeline).tokenizer is pipeline.tokenizer
    bundle = as_bundle(pipeline.model.train())
    assert bundle.tokenizer.tokenize("not bad") == ["not", "bad"]
    assert bundle.model is pipeline.model and bundle.model.training


def test_a_model_from_a_bare_config_seeks_nothing(monkeypatch):
    sought = []
    monkeypatch.setattr(
        transformers.AutoTokenizer, "from_pretrained", lambda *args, **_: sought.append(args)
    )
    bundle = as_bundle(bert())
    assert (bundle.tokenizer, bundle.class_names, sought) == (None, ("sad", "glad"), [])
    assert as_bundle(bert(transformers.BertModel)).class_names is None


def test_a_fresh_head_is_refused(folder):
    bert(transformers.BertModel).save_pretrained(folder)
    with pytest.raises(ConceptLensError, match=r"BertModel.*noise"):
        load_model(folder)
    config = json.loads((folder / "config.json").read_text())
    config["architectures"] = ["BertForSequenceClassification"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ConceptLensError, match=r"classifier\.weight.*noise"):
        load_model(folder)


def test_own_weights_with_other_classes_drop_the_labels(folder):
    tuned = bert(id2label=dict(enumerate("abc")))
    torch.save(tuned.state_dict(), folder / "tuned.pt")
    bundle = load_model(folder, weights=folder / "tuned.pt", device="cpu")
    torch.testing.assert_close(bundle.model.state_dict(), tuned.state_dict())
    assert bundle.class_names == ("LABEL_0", "LABEL_1", "LABEL_2")


def test_a_folder_without_a_tokenizer(folder):
    (folder / "vocab.txt").unlink()
    with pytest.raises(ConceptLensError, match="tokenizer"):
        load_model(folder)


def test_a_local_image_classifier(tmp_path):
    config = transformers.ViTConfig(image_size=8, patch_size=4, **TINY)
    transformers.ViTForImageClassification(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained(tmp_path)
    bundle = load_model(tmp_path)
    assert bundle.normalisation == ((0.5,) * 3, (0.5,) * 3)
    black = picture_to_input(bundle, Image.new("RGB", (20, 30)))
    torch.testing.assert_close(black, -torch.ones(3, 8, 8))


def test_a_timm_record_applies_only_where_it_fits():
    bundle = as_bundle(timm.create_model("test_resnet"))
    assert bundle.class_names[340] == "zebra"
    other = as_bundle(timm.create_model("test_resnet", num_classes=3, in_chans=1))
    assert (other.class_names, other.preprocess, other.normalisation) == (None, None, None)
    small = as_bundle(timm.create_model("test_vit", img_size=32))
    assert picture_to_input(small, Image.new("RGB", (50, 60))).shape == (3, 32, 32)


@pytest.mark.parametrize("classes", [1000, 3])
@pytest.mark.parametrize(
    ("spec", "build"),
    [
        ("timm:test_resnet", timm.create_model),
        ("torchvision:squeezenet1_1", torchvision.models.get_model),
    ],
)
def test_an_architecture_with_own_weights(tmp_path, spec, build, classes):
    tuned = build(spec.partition(":")[2], num_classes=classes)
    torch.save(tuned.state_dict(), tmp_path / "w.pt")
    bundle = load_model(spec, weights=tmp_path / "w.pt", device="cpu")
    torch.testing.assert_close(bundle.model.state_dict(), tuned.state_dict())
    assert not bundle.model.training
    assert bundle.class_names[340] == "zebra" if classes == 1000 else bundle.class_names is None


def test_a_published_model_sees_a_zebra(hub, data):
    bundle = hub("timm:resnet18.a1_in1k")
    picture = picture_to_input(bundle, read_image(min((data / "imagenet/zebra").iterdir())))
    scores = bundle.model(picture[None].to(next(bundle.model.parameters()).device))
    assert bundle.class_names[scores.argmax()] == "zebra"


@pytest.fixture
def script(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_sizes.py").write_text("WIDTH = 3")
    (tmp_path / "net.py").write_text(
        "import torch, own_sizes\n"
        "from conceptlens.readers.bundle import ModelBundle\n"
        "def build(): print('building'); return torch.nn.Linear(own_sizes.WIDTH, 2)\n"
        "def named(): return ModelBundle(model=abs, name='mine', class_names=('a', 'b'))\n"
        "def fails(): return 1 / 0\n"
        "def forgets(): pass\n"
        "def needs(width): pass\n"
        "def text(): return {}\n"
    )
    return tmp_path / "net.py"


def test_a_function_with_siblings_and_weights(script, tmp_path, capsys):
    trained = torch.nn.Linear(3, 2)
    torch.save(trained.state_dict(), tmp_path / "w.pt")
    bundle = load_model(f"{script}:build", weights=tmp_path / "w.pt")
    assert torch.equal(bundle.model.weight, trained.weight)
    assert (bundle.name, capsys.readouterr().out) == ("net.py:build", "")
    assert as_bundle(f"{script}:named").class_names == ("a", "b")


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("{}:biuld", "Did you mean 'build'"),
        ("{}:fails", "line 5, raised ZeroDivisionError"),
        ("{}:forgets", "returned None"),
        ("{}:needs", "needs arguments"),
        ("{}:text", "dict is not a model"),
        ("{}", "Name the function"),
        ("absent.py:build", "does not exist"),
        ("resnet18", "timm:NAME"),
        ("timm:resnt18", "Did you mean 'resnet18'"),
        ("torchvision:resnt18", "Did you mean 'resnet18'"),
    ],
)
def test_mistaken_specs(script, spec, message):
    with pytest.raises(ConceptLensError, match=message):
        load_model(spec.format(script))


def test_an_unknown_device(script):
    with pytest.raises(ConceptLensError, match="device 'gpu'"):
        load_model(f"{script}:build", device="gpu")


def test_estimators_name_their_classes():
    estimator = LogisticRegression().fit([[0], [1]], ["yes", "no"])
    assert as_bundle(estimator).class_names == ("no", "yes")
    assert as_bundle(estimator.predict_proba).class_names == ("no", "yes")
