"""Models that embed two inputs apart, and score the pair by comparing the embeddings."""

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
from conceptlens.readers.processors import image_arguments

LABEL_TEMPLATE = "This is a photo of {}."
# Parts of the names of a ZeroShot's tensors, which no published model has together.
ZERO_SHOT_TENSORS = ("vision_model.", "classes.weight")
_TEXTS_AT_ONCE = 64  # Twice the library's default. It affects only speed and memory.
_DOCUMENT_PROMPTS = ("document", "passage", "corpus")  # In the order in which the library looks.

# A tensor with a row for each input, or a list with a vector or several for each.
Embeddings = torch.Tensor | list[torch.Tensor]


@dataclass(frozen=True)
class Towers(ABC):
    """Calls a model as its card does.

    Attributes:
        sides: the keys of the two inputs in a batch.
        usage: what to give such a model.
    """

    model: Any
    tokenizer: Any
    sides: ClassVar[tuple[Any, Any]]
    usage: ClassVar[str]

    @abstractmethod
    def takes(self, batch: Any) -> bool:
        """Whether a batch holds both sides, rather than the model's own arguments."""

    @property
    @abstractmethod
    def score(self) -> str:
        """What the result of the comparison is called."""

    @abstractmethod
    def embed(self, side: int, inputs: Any) -> Embeddings:
        """One for each input."""

    @abstractmethod
    def joined(self, first: Embeddings, second: Embeddings) -> torch.Tensor:
        """The scores ``(m, 1)`` of pairs of embeddings."""

    def __call__(self, batch: Any) -> torch.Tensor:
        return self.joined(*(self.embed(k, batch[key]) for k, key in enumerate(self.sides)))


class TextTowers(Towers):
    """A model of sentence-transformers, with its own modules, prompts and similarity."""

    sides = (0, 1)
    usage = (
        "An embedding model compares two texts. Give (first, second), or --text and --text-pair."
    )

    def takes(self, batch: Any) -> bool:
        return isinstance(batch, tuple) and all(isinstance(side, list) for side in batch)

    @property
    def score(self) -> str:
        name = str(self.model.similarity_fn_name)
        return name if name == "cosine" else f"{name}_similarity"

    def embed(self, side: int, inputs: list[str]) -> Embeddings:
        if callable(self.tokenizer):
            prompts = (
                self.model.prompts.get(k) for k in (_DOCUMENT_PROMPTS if side else ["query"])
            )
            prompt = next(filter(None, prompts), "")
            check_token_count(self.tokenizer, self._limit(side), [prompt + t for t in inputs])
        encode = self.model.encode_document if side else self.model.encode_query
        options = {} if self._has_several_vectors else {"convert_to_tensor": True}
        found: Embeddings = encode(
            inputs, show_progress_bar=False, batch_size=_TEXTS_AT_ONCE, **options
        )
        return found

    def joined(self, first: Embeddings, second: Embeddings) -> torch.Tensor:
        if not self._has_several_vectors:
            first, second = _stacked(first), _stacked(second)
        scores: torch.Tensor = self.model.similarity_pairwise(first, second)
        return scores.reshape(-1, 1)

    @property
    def _has_several_vectors(self) -> bool:
        """As ColBERT has one for each token."""
        return "maxsim" in self.score

    def _limit(self, side: int) -> int | None:
        reader = self.model[0]
        expansion = {} if side else getattr(reader, "query_expansion", None) or {}
        if expansion.get("strategy") == "fixed":
            return int(expansion["length"])
        own = getattr(reader, "document_length" if side else "query_length", None)
        limit: int | None = own or self.model.max_seq_length
        return limit


class ImageTextTowers(Towers):
    """CLIP, SigLIP and their kin: the logit is scale · cosine + bias."""

    sides = ("image", "text")
    usage = (
        'This model compares an image with a text. Give {"image": image, "text": caption}, or '
        "--image and --text. To use it as a classifier, give class_names= (--class-names)."
    )

    def takes(self, batch: Any) -> bool:
        return isinstance(batch, Mapping) and batch.keys() == set(self.sides)

    @property
    def score(self) -> str:
        return "logit"

    def embed(self, side: int, inputs: Any) -> torch.Tensor:
        if side:
            found = self.model.get_text_features(**self._tokens(inputs))
        else:
            found = self.model.get_image_features(**image_arguments(self.model, inputs))
        return normalize(getattr(found, "pooler_output", found), dim=1)

    def joined(self, first: Embeddings, second: Embeddings) -> torch.Tensor:
        cosines = (_stacked(first) * _stacked(second)).sum(dim=1, keepdim=True)
        scale = self.model.logit_scale.exp()
        bias = getattr(self.model, "logit_bias", 0)
        logits: torch.Tensor = cosines * scale + bias
        return logits

    def __call__(self, batch: Any) -> torch.Tensor:
        images = image_arguments(self.model, batch["image"])
        output = self.model(**images, **self._tokens(batch["text"]))
        logits: torch.Tensor = output.logits_per_image.diagonal()[:, None]
        return logits

    def _tokens(self, texts: Sequence[str]) -> dict[str, torch.Tensor]:
        if self.tokenizer is None:
            raise ConceptLensError("The model's tokenizer was not found. Give tokenizer=.")
        places = self.model.config.text_config.max_position_embeddings
        check_token_count(self.tokenizer, places, texts)
        # SigLIP reads its last place, and was trained on texts padded to its full length.
        if "siglip" in self.model.config.model_type:
            padding: dict[str, Any] = {
                "padding": "max_length",
                "max_length": places,
                "padding_side": "right",
            }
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


def _stacked(embeddings: Embeddings) -> torch.Tensor:
    return torch.stack(embeddings) if isinstance(embeddings, list) else embeddings


def check_token_count(
    tokenizer: Any, limit: int | None, texts: Sequence[str], *seconds: Sequence[str]
) -> None:
    """These models would cut a long text, or a pair with its second, short without a word."""
    tokens = tokenizer(list(texts), *map(list, seconds), verbose=False)["input_ids"]
    longest = max(map(len, tokens))
    if limit and longest > limit:
        raise ConceptLensError(
            f"The text that starts {max(texts, key=len)[:40]!r} has {longest:,} tokens, and the "
            f"model accepts {limit:,}. Shorten it: nothing is truncated for you."
        )
