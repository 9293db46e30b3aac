"""Models of sentence-transformers, each opened by the class that saved it."""

import json
from pathlib import Path
from typing import Any

import torch

from conceptlens.core.errors import ConceptLensError, import_extra
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.inspection import comes_from
from conceptlens.readers.two_towers import check_token_count

MODULES_FILE = "modules.json"
_SETTINGS_FILE = "config_sentence_transformers.json"
_KINDS = ("SentenceTransformer", "SparseEncoder", "MultiVectorEncoder", "CrossEncoder")


class CrossEncoderCall(torch.nn.Module):
    """A ``CrossEncoder``'s own ``predict``, with its prompts, before the last activation."""

    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, first: list[str], second: list[str] | None = None) -> torch.Tensor:
        if second is None:
            raise ConceptLensError(
                "A cross-encoder scores two texts. Give (first, second), or --text and --text-pair."
            )
        encoder = self.encoder
        check_token_count(encoder.tokenizer, encoder.tokenizer.model_max_length, first, second)
        scores: torch.Tensor = encoder.predict(
            list(zip(first, second, strict=True)),
            activation_fn=torch.nn.Identity(),
            convert_to_tensor=True,
            show_progress_bar=False,
        )
        return scores.reshape(len(first), -1)


def is_cross_encoder(model: object) -> bool:
    return comes_from(model, "sentence_transformers") and hasattr(model, "rank")


def describe_cross_encoder(encoder: Any, name: str = "CrossEncoder") -> ModelBundle:
    """Its activation says whether a lone output is a logit."""
    count = encoder.num_labels
    labels = encoder.config.id2label if count > 1 else {}
    has_sigmoid = isinstance(encoder.activation_fn, torch.nn.Sigmoid)
    return ModelBundle(
        model=CrossEncoderCall(encoder),
        name=name,
        class_names=tuple(str(labels[k]) for k in sorted(labels)) or None,
        outputs="multi_label_logits" if has_sigmoid else "logits" if count > 1 else "values",
    )


def saved_file(transformers: Any, source: str, file: str, revision: str | None) -> Path | None:
    """A file of a folder or of a repository, if it has one."""
    found = transformers.utils.cached_file(
        source, file, revision=revision, _raise_exceptions_for_missing_entries=False
    )
    return Path(found) if found else None


def load_embedder(transformers: Any, source: str, title: str, **options: Any) -> ModelBundle:
    """Any other class would swap the model's own head for a mean over its tokens."""
    library = import_extra("sentence_transformers", extra="hub", purpose="An embedding model")
    file = saved_file(transformers, source, _SETTINGS_FILE, options["revision"])
    settings = json.loads(file.read_bytes()) if file else {}
    kind = settings.get("model_type", _KINDS[0])
    if kind not in _KINDS or not hasattr(library, kind):
        raise ConceptLensError(
            f"{title} was saved as a {kind}, which this version of sentence-transformers does not "
            "open. Upgrade it, or load the model in a function and give file.py:function."
        )
    model = getattr(library, kind)(source, device="cpu", **options).float()
    if is_cross_encoder(model):
        return describe_cross_encoder(model, title)
    return ModelBundle(model=model, name=title)
