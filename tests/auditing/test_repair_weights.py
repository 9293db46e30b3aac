"""The command writes weights only for a sound repair, and they load again."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import conceptlens as cl
from conceptlens.readers.inspection import owner_of

SOURCE = """
from pathlib import Path

import torch
from torch import nn

class Net(nn.Module):
    '''Red is class 0 and green is class 1, which the blue artefact also counts for.'''
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(3, 3), nn.Linear(3, 2)
        self.body.weight.data, self.body.bias.data = torch.eye(3), torch.zeros(3)
        self.head.weight.data = torch.tensor([[9.0, 0, 0], [0, 9, 12]])
        self.head.bias.data = torch.tensor([1.0, 0])
    def forward(self, x):
        return self.head(self.body(x.mean(dim=(2, 3))))
    def halved(self, x):
        return self(x / 2)

class Stateful(Net):
    def get_extra_state(self): return {"epoch": 3}
    def set_extra_state(self, state): ...

class Reusing(Net):
    def forward(self, x):
        x = x.mean(dim=(2, 3))
        return self.head(x + 0.1 * nn.functional.pad(self.head(x), (0, 1)))

def plain(): return Net()
def parallel(): return nn.DataParallel(Net()) if not torch.cuda.is_available() else Net()
def compiled(): return torch.compile(Net(), backend="eager")
def rounded(): return Net().bfloat16()
def method(): return Net().halved
def stateful(): return Stateful()
def reusing(): return Reusing()
def shared():
    net = Net()
    net.alias, net.twin = net.head, nn.Linear(3, 3)
    net.twin.weight = net.body.weight
    return net
def tied():
    net = Net()
    net.embedding = nn.Embedding(2, 3)
    net.embedding.weight = net.head.weight
    return net
def changing():
    net = Net()
    net.register_buffer("seen", torch.zeros(len([*Path("out").rglob("*.safetensors")])))
    return net
"""
WEIGHTS = Path("out/weights.safetensors")
GIVEN = "--inputs", "photos", "--without", "without", "--with", "with", "--out", "out"


def save(folder, images):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for k, image in enumerate(images):
        Image.fromarray(image.astype(np.uint8)).save(f"{folder}/{k:02}.png")


@pytest.fixture
def images(command):
    """Red and green images in the command's folder, and pairs of them without and with blue."""
    Path("net.py").write_text(SOURCE)
    colours = np.random.default_rng(0).integers(0, 40, (32, 1, 1, 3)) + np.zeros((8, 8, 3))
    colours[:16, ..., 0] += 180
    colours[16:, ..., 1] += 180
    save("photos/0", colours[:16])
    save("photos/1", colours[16:])
    save("without", colours)
    save("with", colours + np.array([0, 0, 200]))
    return colours


@pytest.mark.parametrize("form", ["plain", "parallel", "compiled", "rounded", "method", "shared"])
def test_the_weights_load_again(command, images, form):
    run = command("repair", f"net.py:{form}", *GIVEN)
    assert run.status == 0, run.err
    old, new = (cl.load_model(f"net.py:{form}", weights=each).model for each in (None, WEIGHTS))
    red_and_blue = torch.tensor([0.8, 0.1, 0.9]).view(1, 3, 1, 1)
    red_and_blue = red_and_blue.to(next(owner_of(old).parameters()))
    assert [int(model(red_and_blue).argmax()) for model in (old, new)] == [1, 0]


@pytest.mark.parametrize(
    ("form", "cause"),
    [
        ("tied", "tied to those of embedding"),
        ("stateful", "_extra_state"),
        ("reusing", "also be used earlier"),
        ("changing", "would not load again"),
    ],
)
def test_weights_that_would_not_work_are_not_written(command, images, form, cause):
    run = command("repair", f"net.py:{form}", *GIVEN)
    assert run.status == 2 and cause in run.err
    assert not Path("out").exists()


def make_harmful(images):
    """The artefact becomes the very difference between the classes."""
    save("without", np.r_[images[:16], images[:16]])
    save("with", np.r_[images[16:], images[16:]])


def test_a_harmful_repair_gives_a_report_and_no_weights(command, images):
    make_harmful(images)
    run = command("repair", "net.py:plain", *GIVEN, "--json")
    assert run.status == 2 and "did harm" in json.loads(run.out)["problems"][0]
    assert Path("out/report.html").exists() and not WEIGHTS.exists()
    assert cl.load("out/result.conceptlens").problems


def test_a_harmful_repair_leaves_an_earlier_one_whole(command, images):
    assert command("repair", "net.py:plain", *GIVEN).status == 0
    before = {file: file.read_bytes() for file in Path("out").iterdir()}
    make_harmful(images)
    run = command("repair", "net.py:plain", *GIVEN)
    assert run.status == 2 and "earlier repair" in run.err
    assert {file: file.read_bytes() for file in Path("out").iterdir()} == before
    (result,) = Path("conceptlens-out").glob("*/result.conceptlens")
    assert cl.load(result).problems


def tiny(transformers, family):
    """A model of 8-pixel images, saved with its processor in the folder ``model``."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    sizes |= {"intermediate_size": 16}
    vision = sizes | {"image_size": 8, "patch_size": 4, "initializer_range": 0.3}
    transformers.ViTImageProcessor(size={"height": 8, "width": 8}).save_pretrained("model")
    if family == "ViT":
        return transformers.ViTForImageClassification(transformers.ViTConfig(**vision))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "red", "green"]
    vocabulary = {word: k for k, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary).save_pretrained("model")
    text = sizes | {"vocab_size": 7, "bos_token_id": 2, "eos_token_id": 3, "pad_token_id": 0}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision)
    return getattr(transformers, f"{family}Model")(config)


def pixels(images):
    return torch.tensor(images).float().permute(0, 3, 1, 2) / 127.5 - 1


def train(parameters, logits):
    optimizer = torch.optim.Adam(parameters, 0.01)
    for _ in range(25):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits(), torch.arange(32) // 16).backward()
        optimizer.step()


@pytest.mark.parametrize("family", ["CLIP", "Siglip"])
def test_a_zero_shot_classifier_loads_its_weights_with_their_names(command, images, family):
    model = tiny(pytest.importorskip("transformers"), family)
    model.save_pretrained("model")
    names = ("red", "green")
    classifier = cl.load_model("model", class_names=names, device="cpu").model
    train(classifier.vision_model.parameters(), lambda: classifier(pixels(images)))
    model.vision_model.load_state_dict(classifier.vision_model.state_dict())
    torch.save(model.state_dict(), "tuned.pt")
    run = command("repair", "model", "--weights", "tuned.pt", "--class-names", "red,green", *GIVEN)
    assert run.status == 0, run.err + run.out
    for given in (names, None):
        loaded = cl.load_model("model", weights=WEIGHTS, class_names=given, device="cpu")
        assert loaded.class_names == names
        torch.testing.assert_close(loaded.model.state_dict(), load_file(WEIGHTS))
    with pytest.raises(cl.ConceptLensError, match="red, green, in that order"):
        cl.load_model("model", weights=WEIGHTS, class_names=names[::-1])


@pytest.mark.parametrize("form", ["folder", "pipeline", "adapter"])
def test_a_transformers_model_loads_its_weights_and_keeps_its_metadata(command, images, form):
    model, spec = tiny(pytest.importorskip("transformers"), "ViT"), "model"
    train(model.parameters(), lambda: model(pixels(images)).logits)
    model.save_pretrained("model")
    if form == "pipeline":
        source = "import transformers\nbuild = lambda: transformers.pipeline({!r}, 'model')"
        Path("piped.py").write_text(source.format("image-classification"))
        spec = "piped.py:build"
    if form == "adapter":
        peft = pytest.importorskip("peft")
        model.name_or_path, spec = "model", "adapter"
        config = peft.LoraConfig(target_modules=["projection"], modules_to_save=["classifier"])
        peft.get_peft_model(model, config).save_pretrained(spec)
    run = command("repair", spec, *GIVEN)
    assert run.status == 0, run.err + run.out
    old, new = (cl.load_model(spec, weights=each, device="cpu") for each in (None, WEIGHTS))
    torch.testing.assert_close(new.model.state_dict(), load_file(WEIGHTS))
    assert (new.outputs, new.class_names) == (old.outputs, old.class_names)
