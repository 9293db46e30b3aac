"""The models and inputs of the speed rows. Those with random weights need no download or data."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import timm
import torch
import torchvision
import transformers
from PIL import Image

import conceptlens as cl
from benchmarks.fidelity import SENTIMENT
from conceptlens.readers.images import picture_to_input, read_image
from experiments.architectures import resnet20
from experiments.datasets import DEFAULT_FOLDER, locate

_WORDS = [f"w{a}{b}" for a in "abcdefghijkl" for b in "abcdefghijkl"]
_PUBLISHED = {
    "distilbert": SENTIMENT,
    "smollm": "hf:HuggingFaceTB/SmolLM2-135M-Instruct",
    "resnet18": "timm:resnet18.a1_in1k",
    "resnet50": "timm:resnet50.a1_in1k",
}


def _llama_1b() -> torch.nn.Module:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    config = transformers.LlamaConfig(
        **sizes, vocab_size=128_256, num_key_value_heads=8, tie_word_embeddings=True
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


_RANDOM: dict[str, Callable[[], torch.nn.Module]] = {
    "resnet20": resnet20,
    "vit_tiny": partial(timm.create_model, "vit_tiny_patch16_224"),
    "vit_base": partial(timm.create_model, "vit_base_patch16_224"),
    "bert": lambda: transformers.BertForSequenceClassification(transformers.BertConfig()),
    "llama": _llama_1b,
}


def load(name: str, device: str) -> cl.ModelBundle:
    """Published weights where a CPU's rows have them. Any other name is one of torchvision's."""
    if name in _PUBLISHED and (device == "cpu" or not name.startswith("resnet")):
        return cl.load_model(_PUBLISHED[name], device=device)
    torch.manual_seed(0)
    model = _RANDOM.get(name, partial(torchvision.models.get_model, name))().eval().to(device)
    tokenizer = None
    if name in ("bert", "llama"):
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS]
        tokenizer = transformers.BertTokenizer(
            vocab={word: k for k, word in enumerate(words)},
            model_input_names=["input_ids", "attention_mask"],
        )
        if name == "llama":  # As its own tokenizer does, it opens a text and does not close it.
            from tokenizers.processors import TemplateProcessing

            opening = TemplateProcessing(single="[CLS] $A", special_tokens=[("[CLS]", 2)])
            tokenizer.backend_tokenizer.post_processor = opening
    return cl.ModelBundle(model=model, name=name, tokenizer=tokenizer)


def text(name: str, words: int) -> str:
    if name in _PUBLISHED:
        return " ".join("the film is not bad but it is too long".split()[:words])  # noqa: SIM905
    return " ".join(_WORDS[:words])


def images(bundle: cl.ModelBundle, count: int) -> torch.Tensor:
    """Zebras for a published model, and smooth noise for a random one."""
    if bundle.preprocess is not None:
        files = sorted(locate(DEFAULT_FOLDER, "imagenet/zebra").iterdir())[:count]
        return torch.stack([picture_to_input(bundle, read_image(file)) for file in files])
    side = 32 if bundle.name == "resnet20" else 224
    pictures = (noise(seed).resize((side, side)) for seed in range(count))
    normalised = replace(bundle, normalisation=((0.45,), (0.225,)))
    return torch.stack([picture_to_input(normalised, each) for each in pictures])


def noise(seed: int) -> Image.Image:
    """An image of a photo's size, whose JPEG file is about as large as a photo's."""
    coarse = np.random.default_rng(seed).integers(256, size=(94, 125, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((500, 375))


def cells(count: int) -> cl.Patches:
    central = np.arange(64).reshape(8, 8)[1:7, 1:7].ravel()
    return cl.Patches(8, np.random.default_rng(0).permutation(central)[:count])
