"""What a model's metadata says that its outputs are."""

import pytest
import timm
import torch
import torchvision
import transformers
from sklearn.svm import SVC
from torch import nn

import conceptlens as cl
from conceptlens.readers.models import as_bundle
from tests.readers.test_models import WORDS, bert


@pytest.mark.parametrize(
    ("problem", "labels", "outputs"),
    [
        (None, 2, "logits"),
        (None, 1, None),
        ("single_label_classification", 3, "logits"),
        ("multi_label_classification", 3, "multi_label_logits"),
        ("regression", 3, "values"),
    ],
)
def test_a_config_is_read_through_wrappers_and_bundles(problem, labels, outputs):
    model = bert(problem_type=problem, id2label=dict(enumerate("abc"[:labels])))
    for given in (model, nn.DataParallel(model), cl.ModelBundle(model=model, name="mine")):
        assert as_bundle(given).outputs == outputs
    assert as_bundle(cl.ModelBundle(model=model, name="", outputs="values")).outputs == "values"


def test_only_a_classifier_has_a_problem_type():
    for kind in (transformers.BertModel, transformers.BertLMHeadModel):
        assert as_bundle(bert(kind, problem_type="regression")).outputs is None


def test_only_a_published_head_is_known_to_give_logits(tmp_path):
    model = timm.create_model("test_resnet")
    assert as_bundle(model).outputs == "logits"
    torch.save(model.state_dict(), tmp_path / "w.pt")
    assert cl.load_model("timm:test_resnet", weights=tmp_path / "w.pt").outputs == "logits"
    torch.save(timm.create_model("test_resnet", num_classes=3).state_dict(), tmp_path / "w.pt")
    assert cl.load_model("timm:test_resnet", weights=tmp_path / "w.pt").outputs is None
    for head in (nn.Linear(96, 3), nn.Sequential(model.fc, nn.Sigmoid())):
        model.fc = head
        assert as_bundle(model).outputs is None


def test_own_weights_and_the_option(tmp_path):
    bert(problem_type="regression").save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    torch.save(bert(id2label=dict(enumerate("abc"))).state_dict(), tmp_path / "w.pt")
    assert cl.load_model(tmp_path).outputs == "values"
    assert as_bundle(cl.load_model(tmp_path, weights=tmp_path / "w.pt")).outputs is None
    assert cl.load_model(tmp_path, outputs="multi_label_logits").outputs == "multi_label_logits"


@pytest.mark.parametrize(
    ("kind", "problem", "outputs"),
    [
        (transformers.BertForSequenceClassification, None, "logits"),
        (transformers.BertForSequenceClassification, "regression", "values"),
        (transformers.BertModel, None, None),
    ],
)
def test_a_config_describes_other_weights_of_the_same_head(tmp_path, kind, problem, outputs):
    bert(kind, problem_type=problem).save_pretrained(tmp_path)
    (tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    torch.save(bert().state_dict(), tmp_path / "w.pt")
    assert cl.load_model(tmp_path, weights=tmp_path / "w.pt").outputs == outputs


@pytest.mark.parametrize(("classes", "outputs"), [(1000, "logits"), (3, None)])
def test_torchvision_describes_other_weights_of_the_same_head(tmp_path, classes, outputs):
    model = torchvision.models.squeezenet1_1(num_classes=classes)
    torch.save(model.state_dict(), tmp_path / "w.pt")
    assert cl.load_model("torchvision:squeezenet1_1", weights=tmp_path / "w.pt").outputs == outputs


def test_a_mistyped_kind_is_refused_before_loading(command):
    with pytest.raises(cl.ConceptLensError, match="Did you mean 'logits'"):
        cl.ModelBundle(model=abs, name="", outputs="logit")
    run = command("explain", "absent.py:build", "--text", "not bad", "--outputs", "multilabel")
    assert run.status != 0 and "Unknown outputs 'multilabel'" in run.err


def test_a_method_that_scores_the_classes_has_their_names():
    estimator = SVC().fit([[0], [1]], ["yes", "no"])
    assert as_bundle(estimator.decision_function).class_names == ("no", "yes")
    assert as_bundle(estimator.predict).class_names is None
