"""Labelled sets as people keep them. An image's brightest channel is its class."""

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader, Subset, SubsetRandomSampler, random_split

import conceptlens as cl
from conceptlens.core.notes import collecting
from conceptlens.inputs.classes import match_classes
from conceptlens.inputs.examples import Examples
from conceptlens.network.network import Network

CHANNELS = {"rose": 0, "leaf": 1, "sky": 2}  # Sorted as text, they are leaf, rose, sky.


def picture(name):
    return Image.new("RGB", (4, 4), tuple(200 * (k == CHANNELS[name]) for k in range(3)))


def folders(root, names=CHANNELS, count=6):
    for name in names:
        (root / name).mkdir(parents=True)
        for k in range(count):
            picture(name).save(root / name / f"{name}{k}.png")
    return root


def colours(names=tuple(CHANNELS), order=(0, 1, 2)):
    model = nn.Sequential(nn.Conv2d(3, 3, 1, bias=False), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    model[0].weight.data = torch.eye(3)[list(order), :, None, None]
    return cl.ModelBundle(model=model, name="colours", class_names=names, outputs="logits")


def sentiment(names=("POSITIVE", "NEGATIVE")):
    def model(texts):
        return [[float("good" in text), float("bad" in text)] for text in texts]

    return cl.ModelBundle(model=model, name="sentiment", class_names=names, outputs="logits")


def matched(model, inputs, labels=None):
    with collecting({}):
        return match_classes(Examples.with_labels(Network(model), inputs, labels))


def assert_are_colours(found, count):
    """Each input has the class of its own pixels, under that class's name."""
    brightest = [int(found.examples[k].mean(dim=(1, 2)).argmax()) for k in range(count)]
    assert found.indices.tolist() == brightest
    assert found.labels == [list(CHANNELS)[k] for k in brightest]


WRAPPINGS = {
    "whole": (lambda data: data, 18),
    "subset": (lambda data: Subset(data, range(17, 5, -1)), 12),
    "split": (lambda data: random_split(data, [15, 3], torch.Generator().manual_seed(0))[0], 15),
    "loader": (lambda data: DataLoader(Subset(data, range(3, 18)), 4, shuffle=True), 15),
    "sampled": (lambda data: DataLoader(data, sampler=SubsetRandomSampler(range(2, 16))), 14),
    "joined": (lambda data: ConcatDataset([data, Subset(data, range(4))]), 22),
}


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("as_tensors", [False, True])
def test_an_image_folder_is_matched_by_name(tmp_path, wrapping, as_tensors):
    vision = pytest.importorskip("torchvision")
    transform = vision.transforms.ToTensor() if as_tensors else None
    wrap, count = WRAPPINGS[wrapping]
    found = matched(colours(), wrap(vision.datasets.ImageFolder(folders(tmp_path), transform)))
    assert_are_colours(found, count)
    assert [origin.split("/")[0] for origin in found.examples.origins] == found.labels


def test_image_folders_with_different_classes_and_copied_targets(tmp_path):
    folder = pytest.importorskip("torchvision").datasets.ImageFolder
    a, b = folder(folders(tmp_path / "a", ["sky"])), folder(folders(tmp_path / "b"))
    found = matched(colours(), ConcatDataset([a, b]))
    assert_are_colours(found, 24)
    assert found.examples.origins[0] == "a/sky/sky0.png"
    assert_are_colours(matched(colours(), b, b.targets), 18)


def test_named_folders_for_a_model_without_names_are_sorted_if_the_model_agrees(tmp_path):
    found = matched(colours(None, order=(1, 0, 2)), folders(tmp_path))
    assert dict(zip(found.labels, found.indices, strict=True)) == {"leaf": 0, "rose": 1, "sky": 2}
    with pytest.raises(cl.ConceptLensError, match="name the outputs rose,leaf,sky"):
        matched(colours(None), tmp_path)


@pytest.mark.parametrize(
    ("first", "key"), [(0, int), (0, str), (1, int), (1, str)], ids=lambda each: str(each)
)
def test_numbered_folders_take_the_order_that_the_model_learnt(tmp_path, first, key):
    order = sorted(map(str, range(first, first + 12)), key=key)
    for name in order:
        (tmp_path / name).mkdir()
        (tmp_path / name / "texts.txt").write_text(f"{name}\n" * 3)
    found = matched(lambda texts: 3 * np.eye(12)[[order.index(text) for text in texts]], tmp_path)
    assert found.indices.tolist() == [order.index(label) for label in found.labels]


def test_an_order_that_the_model_cannot_settle_is_refused(tmp_path):
    for name in map(str, range(12)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "texts.txt").write_text(f"{name}\n" * 30)

    def knows_two(texts):  # Both orders agree on 0 and 1.
        return 3 * np.eye(12)[[int(text == "1") for text in texts]]

    with pytest.raises(cl.ConceptLensError, match="class_names"):
        matched(knows_two, tmp_path)


@pytest.mark.parametrize(
    ("splits", "read"),
    [(["val", "train"], "train"), (["test", "Valid"], "Valid"), (["validation"], "validation")],
)
def test_splits_above_the_classes(tmp_path, splits, read):
    for split in splits:
        folders(tmp_path / split)
    found = matched(colours(), tmp_path)
    assert_are_colours(found, 18)
    assert found.examples.origins[0] == f"{read}/leaf/leaf0.png"


def test_a_class_called_train_is_no_split(tmp_path):
    folders(tmp_path)
    (tmp_path / "rose").rename(tmp_path / "train")
    assert set(matched(colours(("train", "leaf", "sky")), tmp_path).labels) == {
        "train",
        "leaf",
        "sky",
    }


@pytest.mark.parametrize(
    "write",
    [
        lambda file, root: file.relative_to(root).as_posix(),
        lambda file, root: str(file.relative_to(root)).replace("/", "\\"),
        lambda file, root: str(file),
        lambda file, root: file.name,
        lambda file, root: file.stem,
    ],
)
def test_a_table_of_file_names(tmp_path, write):
    files = sorted(folders(tmp_path / "images").rglob("*.png"))
    rows = [(k, write(file, tmp_path), file.parent.name) for k, file in enumerate(files)]
    pd.DataFrame(rows, columns=["id", "file", "Label"]).to_csv(tmp_path / "all.csv", index=False)
    for given in (tmp_path / "all.csv", tmp_path):
        found = matched(colours(), given)
        assert_are_colours(found, 18)
        assert found.examples.origins[0] == "images/leaf/leaf0.png"
    files[4].unlink()
    with pytest.raises(cl.ConceptLensError, match="Row 4 of the table"):
        matched(colours(), tmp_path / "all.csv")


def test_a_list_of_paths_has_relative_origins(tmp_path):
    files = sorted(folders(tmp_path).rglob("*.png"))
    found = matched(colours(), list(map(str, files)), [file.parent.name for file in files])
    assert found.examples.origins[-1] == "sky/sky5.png"


@pytest.mark.parametrize("labels", [None, "label", "copied"])
def test_a_hugging_face_set_of_texts(labels):
    datasets = pytest.importorskip("datasets")
    rows = {"text": ["bad"] * 6 + ["good"] * 6, "label": [0] * 6 + [1] * 6}
    data = datasets.Dataset.from_dict(rows)
    data = data.cast_column("label", datasets.ClassLabel(names=["neg", "pos"]))
    labels = data["label"] if labels == "copied" else labels
    for given in (data, datasets.DatasetDict(test=data.select([0]), train=data)):
        found = matched(sentiment(), given, labels)
        assert found.indices.tolist() == [1] * 6 + [0] * 6
        assert found.labels == ["NEGATIVE"] * 6 + ["POSITIVE"] * 6


@pytest.mark.parametrize("form", ["plain", "torch", "transformed", "loader"])
def test_a_hugging_face_set_of_images(form):
    datasets = pytest.importorskip("datasets")
    names = sorted(CHANNELS)
    rows = {"img": [picture(name) for name in names * 5], "kind": [0, 1, 2] * 4 + [0, 1, -1]}
    data = datasets.Dataset.from_dict(rows).cast_column("kind", datasets.ClassLabel(names=names))

    def transform(batch):
        pixels = [torch.tensor(np.array(each)).permute(2, 0, 1) / 255 for each in batch["img"]]
        return batch | {"pixel_values": pixels}

    data = data.with_transform(transform) if form == "transformed" else data
    data = data.with_format("torch") if form == "torch" else data
    assert_are_colours(matched(colours(), DataLoader(data) if form == "loader" else data), 14)


@pytest.mark.parametrize("form", ["saved", "saved splits", "file.parquet", "repository"])
def test_a_hugging_face_set_on_disk(form, tmp_path, monkeypatch):
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")

    def on_disk(rows, names, path):
        data = datasets.Dataset.from_dict(rows)
        data = data.cast_column("label", datasets.ClassLabel(names=names))
        if form == "saved":
            data.save_to_disk(path)
        elif form == "saved splits":
            datasets.DatasetDict(test=data.select([0]), train=data).save_to_disk(path)
        elif form == "file.parquet":
            data.to_parquet(path)
        else:
            data.select([0]).to_parquet(path / "data/test-00000-of-00001.parquet")
            for k in range(2):
                shard = data.shard(2, k, contiguous=True)
                shard.to_parquet(path / f"data/train-0000{k}-of-00002.parquet")
        return path

    names = sorted(CHANNELS)
    rows = {"image": [picture(name) for name in names * 4], "label": [0, 1, 2] * 4}
    assert_are_colours(matched(colours(), on_disk(rows, names, tmp_path / f"images {form}")), 12)
    rows = {"text": ["bad"] * 6 + ["good"] * 6, "label": [0] * 6 + [1] * 6}
    found = matched(sentiment(), on_disk(rows, ["negative", "positive"], tmp_path / form))
    assert found.indices.tolist() == [1] * 6 + [0] * 6


def test_images_that_are_labelled_in_json_lines(tmp_path):
    (tmp_path / "train").mkdir()
    rows = [{"file_name": f"{k}.png", "label": name} for k, name in enumerate([*CHANNELS] * 4)]
    for row in rows:
        picture(row["label"]).save(tmp_path / "train" / row["file_name"])
    pd.DataFrame(rows).to_json(tmp_path / "train/metadata.jsonl", orient="records", lines=True)
    assert_are_colours(matched(colours(), tmp_path), 12)


def test_the_class_that_does_not_fit_is_the_one_blamed(tmp_path):
    with pytest.raises(cl.ConceptLensError, match=r"'unsup' is not one .* leave its inputs out"):
        matched(sentiment(), ["bad", "good", "so so"], ["neg", "pos", "unsup"])
    with pytest.raises(cl.ConceptLensError, match="3 outputs have no names, and the inputs have 2"):
        matched(colours(names=None), folders(tmp_path, ["leaf", "sky"]))


def test_texts_in_files_with_any_case_of_extension(tmp_path):
    for k, suffix in enumerate(["txt", "TXT", "Txt"] * 4):
        word, folder = ("good", "positive") if k % 2 else ("bad", "negative")
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / f"{k}.{suffix}").write_text(word)
    (tmp_path / "README.txt").write_text("About")
    found = matched(sentiment(), tmp_path)
    assert found.indices.tolist() == [1] * 6 + [0] * 6
    assert found.examples.origins[0] == "negative/0.txt"


def test_wordnet_ids_tell_the_two_cranes_apart(tmp_path):
    info = pytest.importorskip("timm.data").ImageNetInfo()
    ids = {"n02012849": 134, "n03126707": 517}

    def model(texts):
        return 3 * np.eye(1000)[[ids[text] for text in texts]]

    for names in (None, tuple(info.label_descriptions())):
        bundle = cl.ModelBundle(model=model, name="", class_names=names, outputs="logits")
        assert matched(bundle, [*ids] * 5, [*ids] * 5).indices.tolist() == [134, 517] * 5
    two = sentiment(("English springer", "tench"))
    found = matched(two, ["bad", "good"] * 5, ["n01440764", "n02102040"] * 5)
    assert found.labels[:2] == ["tench", "English springer"]


def test_results_use_the_names_of_the_model_and_a_check_needs_none():
    texts, labels = [f"{word} film {k}" for word in ("good", "bad") for k in range(10)], [0] * 10
    labels += [1] * 10
    found = cl.audit(sentiment(), texts, labels, progress=False)
    assert set(found.to_frame().query("name == 'bad'")["label"]) == {"NEGATIVE"}
    assert not cl.check(sentiment(None), texts, labels, audit=found, forbid="bad").passed


def test_a_text_is_never_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    picture("sky").save("good.png")
    texts = ["good.png", "http://example.org/bad.jpg", "a good day"]
    examples = Examples(Network(sentiment()), texts, name="the inputs")
    assert (examples.kind, [examples[k] for k in range(3)]) == ("text", texts)
    assert cl.explain(sentiment(), "so bad see cat.png", progress=False).target_name == "NEGATIVE"


def test_a_long_text_is_cut_as_the_tokenizer_would(tmp_path):
    transformers = pytest.importorskip("transformers")
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad"]
    (tmp_path / "vocab.txt").write_text("\n".join(words))
    tokenizer = transformers.BertTokenizerFast.from_pretrained(tmp_path, model_max_length=8)
    texts = ["good", "bad good " * 9]
    with pytest.warns(UserWarning, match="cut to fit: 1 of 2. The first is input 1"):
        examples = Examples.with_labels(Network(abs, tokenizer=tokenizer), texts, [0, 1])
    cut = tokenizer([examples[0], examples[1]])["input_ids"]
    assert cut == tokenizer(texts, truncation=True)["input_ids"]


@pytest.mark.parametrize(
    ("inputs", "kind"),
    [
        (torch.zeros(2, 3, 5, 5), "image"),
        (["a", "b"], "text"),
        ([("a b", "c d"), ("e f", "g h")], "pair"),
        (pd.DataFrame({"age": [1, 2]}), "row"),
        (torch.zeros(2, 2, 40), "other"),
    ],
)
def test_the_kind_of_a_set(inputs, kind):
    assert Examples(Network(nn.Identity()), inputs, name="the inputs").kind == kind


@pytest.mark.parametrize("table", ["train.csv", "train/metadata.csv"])
def test_flat_splits_with_a_table(tmp_path, table):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        for k, name in enumerate([*CHANNELS] * 4):
            picture(name if split == "train" else "sky").save(tmp_path / split / f"{k}.png")
    rows = {"file_name": [f"{k}.png" for k in range(12)], "label": [*CHANNELS] * 4}
    pd.DataFrame(rows).to_csv(tmp_path / table, index=False)
    assert_are_colours(matched(colours(), tmp_path), 12)


def test_items_whose_label_is_a_phrase_are_no_pairs():
    items = [("good", "well liked"), ("bad", "not liked")] * 5
    found = matched(sentiment(("well liked", "not liked")), items)
    assert (found.examples.kind, found.indices.tolist()) == ("text", [0, 1] * 5)


def test_texts_that_could_be_read_in_two_ways_are_refused():
    table = pd.DataFrame({"claim": ["it is a good film"], "reply": ["no, it is a bad film"]})
    with pytest.raises(cl.ConceptLensError, match="'claim', 'reply' all hold sentences"):
        matched(sentiment(), table, [0])
    with pytest.raises(cl.ConceptLensError, match="'food', recur as labels do"):
        Examples(Network(sentiment()), [("good", "food"), ("bad", "food")], name="the inputs")


def test_an_audit_of_named_folders_for_a_bare_module(tmp_path):
    rng = np.random.default_rng(0)
    for k in range(20):
        (folder := tmp_path / ("apple", "lime")[k % 2]).mkdir(exist_ok=True)
        pixels = rng.integers(60, size=(16, 16, 3)) + 150 * np.eye(3)[k % 2]
        Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{k}.png")
    model = colours().model.append(nn.Linear(3, 2, bias=False))
    model[-1].weight.data = 4 * torch.eye(2, 3)
    found = cl.audit(model, tmp_path, namer=None, progress=False)
    assert found.predicted.tolist() == found.classes.tolist() == [0] * 10 + [1] * 10
    assert (found.labels[0], found.inputs[0]) == ("apple", "apple/0.png")
