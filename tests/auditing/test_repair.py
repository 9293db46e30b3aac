"""Repairs and checks, judged by adding the true mark to digits that they never saw."""

import copy
import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch import nn
from torch.nn.utils import prune
from torch.utils.data import DataLoader, TensorDataset

import conceptlens as cl
from conceptlens.synthetic.marked_digits import with_mark


def fooled(model, planted):
    x, y = planted.unseen
    return (model(with_mark(x[y != 8])).argmax(dim=1) == 8).float().mean()


def accuracy(model, planted):
    x, y = planted.unseen
    return (model(x).argmax(dim=1) == y).float().mean()


@pytest.mark.parametrize("way", ["audit", "pairs"])
def test_a_repair_removes_the_shortcut_from_a_copy(planted, way):
    before, hosts = copy.deepcopy(planted.model.state_dict()), planted.clean[0][:100]
    what = {"audit": planted.audit, "remove": planted.concept}
    what = what if way == "audit" else {"pairs": (hosts, with_mark(hosts))}
    result = cl.repair(planted.model, *planted.training, **what, progress=False)
    assert fooled(planted.model, planted) > 0.3 and fooled(result.model, planted) < 0.05
    assert accuracy(result.model, planted) >= accuracy(planted.model, planted) - 0.01
    assert not result.problems
    assert all(torch.equal(v, planted.model.state_dict()[k]) for k, v in before.items())
    changed = {k for k, v in result.model.state_dict().items() if not torch.equal(v, before[k])}
    assert changed == {"head.weight", "head.bias"}


def test_pairs_are_read_as_tcav_reads_them(planted, tmp_path):
    """Sorted, 1 comes before 10 but 1_marked after 10_marked, so the order would mispair them."""
    plain = (planted.clean[0][:24] * 255).round() / 255
    for folder, suffix, images in (("a", "", plain), ("b", "_marked", with_mark(plain))):
        (tmp_path / folder).mkdir()
        for k, image in enumerate(images):
            pixels = (image[0] * 255).round().byte().numpy()
            Image.fromarray(pixels).save(tmp_path / folder / f"{k}{suffix}.png")
    model = cl.ModelBundle(model=planted.model, name="digits", normalisation=((0.0,), (1.0,)))
    in_order = sorted(range(24), key=str)
    forms = (tmp_path / "a", tmp_path / "b"), (plain[in_order], with_mark(plain[in_order]))
    files, tensors = (
        cl.repair(model, *planted.training, pairs={"mark": pairs}, progress=False)
        for pairs in forms
    )
    assert files.removed == ("mark",)
    torch.testing.assert_close(
        files.candidate.model.head.weight, tensors.candidate.model.head.weight
    )


def test_a_repair_that_removes_the_class_itself_says_so():
    x, y = (
        torch.rand(80, 1, 4, 4, generator=torch.Generator().manual_seed(0)) / 4,
        np.arange(80) % 2,
    )
    x[y == 1] += 0.5
    model = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1, 2))
    model[2].weight.data, model[2].bias.data = torch.tensor([[0.0], [16]]), torch.tensor([6.0, 0])
    result = cl.repair(model, x, y, pairs=(x[y == 0], x[y == 0] + 0.5), progress=False)
    assert result.summary().startswith("The repair was rejected, so no weights were written.")
    with pytest.warns(UserWarning, match=r"not repaired.*did harm"):
        given = result.model, result.bundle.model
    assert all(each is not model and each(x).equal(model(x)) for each in given)
    assert (result.candidate.model(x).argmax(dim=1).numpy() == y).mean() < 0.7
    assert "rejected" in cl.report(result).html


def test_a_check_fails_the_planted_and_a_half_mended_model_and_passes_the_control(planted):
    halfway = copy.deepcopy(planted.model)
    what = {"audit": planted.audit, "progress": False}
    mended = cl.repair(planted.model, *planted.training, remove=planted.concept, **what).model
    halfway.head.weight.data = (halfway.head.weight + mended.head.weight).detach() / 2
    models = planted.model, halfway, mended, planted.control
    checks = [cl.check(each, *planted.unseen, forbid=planted.concept, **what) for each in models]
    assert [each.passed for each in checks] == [False, False, True, True]


def test_an_unknown_concept_and_another_architecture_are_refused(planted):
    with pytest.raises(cl.ConceptLensError, match="no concept 'watermark'"):
        cl.check(planted.model, *planted.unseen, audit=planted.audit, forbid="watermark")
    other = nn.Sequential(nn.Flatten(), nn.Linear(24 * 24, 10))
    nn.init.zeros_(other[1].weight)  # Random weights could fit the labels in another order.
    with pytest.raises(cl.ConceptLensError, match="another architecture"):
        cl.check(other, *planted.unseen, audit=planted.audit, forbid=planted.concept)


def test_a_model_that_does_not_end_in_its_linear_layer_is_refused(planted):
    model, x = nn.Sequential(planted.model, nn.Tanh()), planted.clean[0][:20]
    with pytest.raises(cl.ConceptLensError, match="last linear layer"):
        cl.repair(model, *planted.unseen, pairs=(x, with_mark(x)))


def test_the_other_concepts_are_watched_however_the_labels_are_written(planted):
    (x, y), clean = planted.training, planted.clean[0][:20]
    folders = [str(label) for label in y.tolist()]
    options = {"audit": planted.audit, "pairs": (clean, with_mark(clean)), "progress": False}
    assert planted.concept in set(cl.repair(planted.model, x, folders, **options).to_frame().group)


def save_digits(root, images, labels):
    for k, (x, label) in enumerate(zip(images, labels, strict=True)):
        (folder := root / str(int(label))).mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.uint8(255 * x[0])).save(folder / f"{k}.png")


def test_the_three_commands(planted, command, tmp_path):
    save_digits(tmp_path / "digits", *planted.audited)
    torch.save(planted.model, "whole.pt")
    source = "import torch\ndef build(): return torch.load('whole.pt', weights_only=False)"
    (tmp_path / "net.py").write_text(source)
    given = "net.py:build", "--inputs", "digits"
    rows = json.loads(command("audit", *given, "--namer", "none", "--out", "a", "--json").out)[
        "rows"
    ]
    concept = next(row["concept"] for row in rows if row["label"] == "8")
    marked = np.flatnonzero(planted.is_marked)[0]
    assert f"{marked}.png" in (tmp_path / "a" / "affected.csv").read_text("utf-8-sig")

    check = "check", *given, "--audit", "a", "--forbid", concept
    assert "replace the audit" in command(*check, "--out", "a").err
    assert command(*check).status == 1
    repair = "repair", "net.py:build", "--audit", "a", "--remove", concept, "--out", "r"
    assert "no inputs of 7 of the model's 10 classes" in command(*repair, "--inputs", "digits").err
    save_digits(tmp_path / "all", *(each[:400] for each in planted.training))
    assert command(*repair, "--inputs", "all").status == 0
    assert command(*check, "--weights", "r/weights.safetensors").status == 0
    mended = copy.deepcopy(planted.model)
    mended.load_state_dict(load_file("r/weights.safetensors"))
    assert fooled(mended, planted) < fooled(planted.model, planted) / 2


def test_a_check_follows_a_change_of_units_and_of_the_classes_order(planted):
    x, y = planted.audited
    names, labels = [f"digit {k}" for k in range(10)], [f"digit {k}" for k in y]
    known = {"name": "digits", "outputs": "logits"}
    old = cl.ModelBundle(model=planted.model, class_names=names, normalisation=([0], [1]), **known)
    audit = cl.audit(old, x, labels, namer=None, progress=False)
    new = cl.ModelBundle(
        model=lambda x: planted.model(torch.as_tensor(x) * 0.2 + 0.5).flip(1).detach(),
        class_names=names[::-1],
        normalisation=([0.5], [0.2]),
        **known,
    )
    what = {"audit": audit, "forbid": planted.concept, "progress": False}
    before, after = cl.check(old, x, labels, **what), cl.check(new, (x - 0.5) / 0.2, labels, **what)
    assert not after.passed and after.reliance == pytest.approx(before.reliance, abs=0.05)
    with pytest.raises(cl.ConceptLensError, match="would not fit"):
        cl.check(replace(new, normalisation=None), (x - 0.5) / 0.2, labels, **what)


def test_a_model_with_no_weights_does_not_pass(planted):
    blank = copy.deepcopy(planted.model)
    blank.head.weight.data.zero_()
    with pytest.raises(cl.ConceptLensError, match="cannot tell the class"):
        cl.check(blank, *planted.unseen, audit=planted.audit, forbid=planted.concept)


def test_a_pruned_last_layer_is_refused(planted):
    pruned = copy.deepcopy(planted.model)
    prune.l1_unstructured(pruned.head, "weight", 0.1)
    with pytest.raises(cl.ConceptLensError, match=r"prune\.remove"):
        cl.repair(pruned, *planted.unseen, audit=planted.audit, remove=planted.concept)


def test_a_dataset_brings_its_own_labels(planted):
    (x, y), what = planted.unseen, {"audit": planted.audit, "forbid": planted.concept}
    loader = DataLoader(TensorDataset(x, y.float()), 32, shuffle=True)
    found = cl.check(planted.model, loader, **what)
    assert found.reliance == pytest.approx(cl.check(planted.model, x, y, **what).reliance)


@pytest.mark.parametrize(("push", "reliance"), [(0, 0), (-1, 0), (0.75, 0.25), (3, 0.75)])
def test_an_edit_that_only_hides_evidence_is_no_reliance(push, reliance):
    """The word halves log-odds of ±3 and adds ``push``: others gain 1.5 + push, of a gap of 6."""

    def bundle(log_odds):
        return cl.ModelBundle(
            model=lambda texts: [[0.0, log_odds(text)] for text in texts],
            name="filter",
            outputs="logits",
        )

    def later(text):
        evidence = 3.0 if "prize" in text else -3.0
        return evidence / 2 + push if "iPhone" in text else evidence

    texts = [f"{word} number {k}" for word in ("meeting", "prize") for k in range(20)]
    labels = [0] * 20 + [1] * 20
    marked = texts[:20] + [f"{text} iPhone" for text in texts[:20]]
    audit = cl.audit(bundle(lambda text: 6.0 * ("iPhone" in text) - 3), marked, labels)
    found = cl.check(bundle(later), texts, labels, audit=audit, forbid="iPhone")
    assert found.reliance == pytest.approx([reliance])
