"""Models that embed two inputs apart, and score the pair by the product of the embeddings."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch.nn.functional import normalize

from conceptlens.core.errors import ConceptLensError
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.heads import is_image_text
from conceptlens.readers.inspection import comes_from, unwrapped

LABEL_TEMPLATE = "This is a photo of {}."
# Parts of the names of a ZeroShot's tensors, which no published model has together.
ZERO_SHOT_TENSORS = ("vision_model.", "classes.weight")
_TEXTS_AT_ONCE = 64  # Twice the library's default. It affects only speed and memory.


@dataclass(frozen=True)
class Towers(ABC):
    """Calls a model as its card does.

    Attributes:
        sides: the keys of the two inputs in a batch.
        score: what the product is called.
        usage: what to give such a model.
    """

    model: Any
    tokenizer: Any
    sides: ClassVar[tuple[Any, Any]]
    score: ClassVar[str]
    usage: ClassVar[str]

    @abstractmethod
    def takes(self, batch: Any) -> bool:
        """Whether a batch holds both sides, rather than the model's own arguments."""

    @abstractmethod
    def embed(self, side: int, inputs: Any) -> torch.Tensor:
        """Unit vectors ``(m, d)``."""

    def joined(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        """The scores ``(m, 1)`` of pairs of embeddings."""
        return (first * second).sum(dim=1, keepdim=True)

    def __call__(self, batch: Any) -> torch.Tensor:
        return self.joined(*(self.embed(k, batch[key]) for k, key in enumerate(self.sides)))


class TextTowers(Towers):
    """A model of sentence-transformers, with its own pooling and its own prompts."""

    sides = (0, 1)
    score = "cosine"
    usage = (
        "An embedding model compares two texts. Give (first, second), or --text and --text-pair."
    )

    def takes(self, batch: Any) -> bool:
        return isinstance(batch, tuple) and all(isinstance(side, list) for side in batch)

    def embed(self, side: int, inputs: list[str]) -> torch.Tensor:
        if callable(self.tokenizer):
            prompt = self.model.prompts.get("document" if side else "query") or ""
            _check_length(self.tokenizer, [prompt + t for t in inputs], self.model.max_seq_length)
        encode = self.model.encode_document if side else self.model.encode_query
        found = encode(
            inputs, convert_to_tensor=True, show_progress_bar=False, batch_size=_TEXTS_AT_ONCE
        )
        return normalize(found, dim=1)


class ImageTextTowers(Towers):
    """CLIP, SigLIP and their kin: the logit is scale · cosine + bias."""

    sides = ("image", "text")
    score = "logit"
    usage = (
        'This model compares an image with a text. Give {"image": image, "text": caption}, or '
        "--image and --text. To use it as a classifier, give class_names= (--class-names)."
    )

    def takes(self, batch: Any) -> bool:
        return isinstance(batch, Mapping) and batch.keys() == set(self.sides)

    def embed(self, side: int, inputs: Any) -> torch.Tensor:
        if side:
            found = self.model.get_text_features(**self._tokens(inputs))
        else:
            found = self.model.get_image_features(pixel_values=inputs)
        return normalize(getattr(found, "pooler_output", found), dim=1)

    def joined(self, first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
        scale = self.model.logit_scale.exp()
        bias = getattr(self.model, "logit_bias", 0)
        logits: torch.Tensor = super().joined(first, second) * scale + bias
        return logits

    def __call__(self, batch: Any) -> torch.Tensor:
        output = self.model(pixel_values=batch["image"], **self._tokens(batch["text"]))
        logits: torch.Tensor = output.logits_per_image.diagonal()[:, None]
        return logits

    def _tokens(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        if self.tokenizer is None:
            raise ConceptLensError("The model's tokenizer was not found. Give tokenizer=.")
        places = self.model.config.text_config.max_position_embeddings
        _check_length(self.tokenizer, texts, places)
        # SigLIP reads its last place, and was trained on texts padded to its full length.
        if "siglip" in self.model.config.model_type:
            padding: dict[str, Any] = {"padding": "max_length", "max_length": places}
            unread = ["token_type_ids", "attention_mask"]
        else:
            padding = {"padding": True}
            unread = ["token_type_ids"]
        tokens = self.tokenizer(list(texts), return_tensors="pt", **padding)
        return {
            key: rows.to(self.model.device) for key, rows in tokens.items() if key not in unread
        }


class ZeroShot(torch.nn.Module):
    """An image-text model as a classifier. Its image tower's layers keep their names."""

    def __init__(self, towers: ImageTextTowers, labels: Sequence[str]) -> None:
        super().__init__()
        model = towers.model
        self._towers = towers
        for name, part in model.named_children():
            if not name.startswith("text"):
                self.add_module(name, part)
        modes = {each: each.training for each in model.modules()}
        with torch.no_grad():
            model.eval()
            texts = towers.embed(1, [LABEL_TEMPLATE.format(label) for label in labels])
            for each, mode in modes.items():
                each.training = mode
            self.classes = torch.nn.utils.skip_init(
                torch.nn.Linear, *texts.shape[::-1], device=texts.device, dtype=texts.dtype
            )
            self.classes.weight.copy_(texts * model.logit_scale.exp())
            self.classes.bias.fill_(float(getattr(model, "logit_bias", 0)))

    def forward(self, pixel_values: torch.Tensor, **tokens: torch.Tensor) -> Any:
        if tokens:  # The caller brings texts, and so wants the model's own output.
            return self._towers.model(pixel_values=pixel_values, **tokens)
        return self.classes(self._towers.embed(0, pixel_values))


def towers_of(bundle: ModelBundle) -> Towers | None:
    """How to call the model on a pair, if it has two towers."""
    model = unwrapped(bundle.model)
    if comes_from(model, "sentence_transformers") and hasattr(model, "encode_query"):
        return TextTowers(model, getattr(model, "tokenizer", None))
    return ImageTextTowers(model, bundle.tokenizer) if is_image_text(model) else None


def as_classifier(bundle: ModelBundle) -> ModelBundle:
    """An image-text model that has been given class names becomes a zero-shot classifier."""
    towers = towers_of(bundle) if bundle.class_names else None
    if not bundle.class_names or not isinstance(towers, ImageTextTowers):
        return bundle
    model = ZeroShot(towers, bundle.class_names)
    return replace(bundle, model=model, tokenizer=None, outputs=bundle.outputs or "logits")


def _check_length(tokenizer: Any, texts: Sequence[str], limit: int | None) -> None:
    """These models would cut a long text short without a word."""
    longest = max(map(len, tokenizer(list(texts), verbose=False)["input_ids"]))
    if limit and longest > limit:
        raise ConceptLensError(
            f"The text that starts {max(texts, key=len)[:40]!r} has {longest:,} tokens, and the "
            f"model accepts {limit:,}. Shorten it: nothing is truncated for you."
        )
