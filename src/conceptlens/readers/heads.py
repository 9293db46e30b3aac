"""Which head a Hugging Face model has, by the name of its class."""

import re
import sys

from conceptlens.readers.inspection import is_huggingface, unwrapped

CAUSAL = "ForCausalLM|LMHeadModel"
# The end of a class's name, the key in ``TASKS``, and the class that loads it.
PLACED_HEADS = (
    ("ForQuestionAnswering", "answer_span", "AutoModelForQuestionAnswering"),
    ("ForTokenClassification", "token_labels", "AutoModelForTokenClassification"),
    ("ForMaskedLM", "masked_token", "AutoModelForMaskedLM"),
)


def lineage(model: object) -> str:
    """The names of a model's class and of its ancestors."""
    return " ".join(kind.__name__ for kind in type(model).__mro__)


def is_stock(model: object) -> bool:
    """Whether transformers wrote its ``forward``, which then gives what the class's name says."""
    return is_huggingface(model) and type(model).forward.__module__.startswith("transformers.")  # type: ignore[attr-defined]


def generating_class(kinds: str) -> str | None:
    """The ``Auto`` class of a model that writes text, by the names of its architectures."""
    known = sys.modules["transformers"].models.auto.modeling_auto
    for auto, names in (
        ("AutoModelForSeq2SeqLM", known.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES),
        ("AutoModelForCausalLM", known.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    ):
        if not set(kinds.split()).isdisjoint(names.values()):
            return auto
    return None


def head_of(model: object) -> str | None:
    """The key in ``TASKS`` of a head that gives outputs for every token."""
    model = unwrapped(model, adapters=True)
    names = lineage(model)
    if re.search(CAUSAL, names):
        return "next_token"
    if not is_stock(model):
        return None
    placed = (task for ending, task, _ in PLACED_HEADS if ending in names)
    return next(placed, None) or ("next_token" if generating_class(names) else None)


def has_decoder(model: object) -> bool:
    """Whether the model writes text with a decoder, which takes tokens of its own."""
    config = getattr(unwrapped(model, adapters=True), "config", None)
    return bool(getattr(config, "is_encoder_decoder", False)) and head_of(model) == "next_token"


def is_image_text(model: object) -> bool:
    """Whether it embeds images and texts in one space, as CLIP and SigLIP do."""
    model = unwrapped(model, adapters=True)
    parts = ("get_image_features", "get_text_features", "logit_scale")
    return is_stock(model) and all(hasattr(model, part) for part in parts)
