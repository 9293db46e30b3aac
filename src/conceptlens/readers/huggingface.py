"""Hugging Face checkpoints, with their tokenizers, image processors and labels."""

import copy
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from PIL.Image import Image

from conceptlens.core.errors import ConceptLensError, import_extra
from conceptlens.core.files import PathLike
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.downloads import loading
from conceptlens.readers.inspection import normalisation_of, unwrapped
from conceptlens.readers.weights import build_with_weights

_LANGUAGE_MODEL = "ForCausalLM|LMHeadModel"
_AUTO_CLASSES = {
    "ForSequenceClassification": "AutoModelForSequenceClassification",
    "ForImageClassification": "AutoModelForImageClassification",
    _LANGUAGE_MODEL: "AutoModelForCausalLM",
}
_PROBLEMS = {
    "regression": "values",
    "single_label_classification": "logits",
    "multi_label_classification": "multi_label_logits",
}


@dataclass(frozen=True)
class ProcessorTransform:
    """A Hugging Face image processor as a function from one picture to one tensor."""

    processor: Any

    def __call__(self, picture: Image) -> torch.Tensor:
        return self.processor(images=picture, return_tensors="pt")["pixel_values"][0]

    @property
    def normalisation(self) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
        if not getattr(self.processor, "do_normalize", False):
            return None
        return normalisation_of(self.processor.image_mean, self.processor.image_std)


def load_huggingface(
    name: str, *, weights: PathLike | None, trust_remote_code: bool
) -> ModelBundle:
    """A checkpoint on the hub or in a folder, in float32."""
    trust = {"trust_remote_code": trust_remote_code}
    with _quiet_transformers() as transformers, loading(name):
        config = transformers.AutoConfig.from_pretrained(name, **trust)
        auto = _auto_class(transformers, config, name, own_weights=weights is not None)
        if weights is None:
            model = _pretrained(auto, name, config, **trust)
        else:
            model = build_with_weights(
                lambda classes: auto.from_config(_with_classes(config, classes), **trust).float(),
                config.num_labels,
                weights,
            )
            model.config.weights_file = str(weights)
        if _takes_pictures(model):
            processor = transformers.AutoImageProcessor.from_pretrained(name, **trust)
            return describe_huggingface(model, preprocess=ProcessorTransform(processor))
        return describe_huggingface(model, tokenizer=_tokenizer(transformers, name, **trust))


def describe_huggingface(
    model: Any, *, tokenizer: Any = None, preprocess: Any = None
) -> ModelBundle:
    """Bundle a loaded model. A companion that is not given is sought where the model came from."""
    source = str(getattr(model, "name_or_path", "") or "")
    if source and tokenizer is None and preprocess is None:
        tokenizer, preprocess = _find_companions(model, source)
    return ModelBundle(
        model=model,
        name=(Path(source).resolve().name if source and Path(source).is_dir() else source)
        or type(model).__name__,
        class_names=_class_names(model, tokenizer),
        tokenizer=tokenizer,
        preprocess=preprocess,
        normalisation=getattr(preprocess, "normalisation", None),
    )


def huggingface_outputs(model: Any) -> str | None:
    """What the config says that the outputs are, as ``ModelBundle.outputs``."""
    config, is_stock = model.config, type(model).forward.__module__.startswith("transformers.")
    # Backbones and language models inherit a classifier's settings, which do not apply to them.
    if is_language_model(model) or (is_stock and "Classifi" not in _lineage(model)):
        return None
    # A head that the user has changed may end in an activation, which only its numbers show.
    if isinstance([*model.modules()][-1], torch.nn.Sigmoid | torch.nn.Softmax):
        return None
    is_softmax = is_stock and config.num_labels > 1 and not hasattr(config, "weights_file")
    return _PROBLEMS.get(getattr(config, "problem_type", ""), "logits" if is_softmax else None)


@contextmanager
def _quiet_transformers() -> Iterator[ModuleType]:
    """The library, without its load reports: what matters in them is raised as an error here."""
    transformers = import_extra("transformers", extra="hub", purpose="A Hugging Face model")
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    # That also hid the hub's own bars, which are the only sign of life in a long download.
    if bars:
        from huggingface_hub.utils import enable_progress_bars

        enable_progress_bars()
    try:
        yield transformers
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


def _auto_class(transformers: Any, config: Any, name: str, *, own_weights: bool) -> Any:
    architectures = " ".join(config.architectures or [])
    for pattern, auto in _AUTO_CLASSES.items():
        if re.search(pattern, architectures):
            return getattr(transformers, auto)
    if own_weights or not architectures:
        if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            return transformers.AutoModelForImageClassification
        return transformers.AutoModelForSequenceClassification
    raise ConceptLensError(
        f"{name} is a {architectures}, which has no trained head for classifying texts or images "
        "or for predicting the next token, and a fresh head would give noise. Choose a fine-tuned "
        "checkpoint, or build the model in a function and give file.py:function."
    )


def _pretrained(auto: Any, name: str, config: Any, **options: Any) -> Any:
    model, report = auto.from_pretrained(name, config=config, output_loading_info=True, **options)
    buffers = dict(model.named_buffers())
    fresh = sorted(key for key in report["missing_keys"] if key not in buffers or "running_" in key)
    if fresh:
        raise ConceptLensError(
            f"{name} has no trained weights for {', '.join(fresh[:4])}, so its outputs would be "
            "noise. Choose a fine-tuned checkpoint, or give your own weights with --weights."
        )
    return model.float()


def _with_classes(config: Any, classes: int) -> Any:
    config = copy.deepcopy(config)
    if classes != config.num_labels:
        # This also replaces the labels, which no longer apply.
        config.problem_type, config.num_labels = None, classes
    return config


def _takes_pictures(model: Any) -> bool:
    return getattr(model, "main_input_name", None) == "pixel_values"


def _tokenizer(transformers: Any, name: str, **options: Any) -> Any:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, use_fast=True, **options)
    # Without its files, the library builds a tokenizer for which every word is unknown.
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens) + 1:
        raise ConceptLensError(
            f"{name} has no tokenizer files. Add them with tokenizer.save_pretrained(folder)."
        )
    if tokenizer.pad_token is None and tokenizer.eos_token is not None:
        tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


def _find_companions(model: Any, source: str) -> tuple[Any, ProcessorTransform | None]:
    """The tokenizer or the image transform, from the cache if it can be, else from the hub."""
    with _quiet_transformers() as transformers:
        for local in (True,) if Path(source).is_dir() else (True, False):
            options = {"local_files_only": local, "trust_remote_code": False}
            # A caller who brings tensors needs neither, so their absence is no error here.
            with suppress(Exception):
                if _takes_pictures(model):
                    processor = transformers.AutoImageProcessor.from_pretrained(source, **options)
                    return None, ProcessorTransform(processor)
                if model.main_input_name != "input_ids":
                    break
                return _tokenizer(transformers, source, **options), None
    return None, None


def is_language_model(model: Any) -> bool:
    """Whether the model predicts the next token."""
    return bool(re.search(_LANGUAGE_MODEL, _lineage(unwrapped(model, adapters=True))))


def _lineage(model: object) -> str:
    return " ".join(kind.__name__ for kind in type(model).__mro__)


def _class_names(model: Any, tokenizer: Any) -> tuple[str, ...] | None:
    if is_language_model(model):
        head = model.get_output_embeddings()
        if head is None or not getattr(tokenizer, "is_fast", False):
            return None
        tokens = [[token] for token in range(head.out_features)]
        return tuple(tokenizer.backend_tokenizer.decode_batch(tokens, skip_special_tokens=False))
    # A backbone's config has labels too, but its outputs are not classes.
    labels = getattr(model.config, "id2label", None)
    if not labels or not re.search("Classifi|Segmentation", _lineage(model)):
        return None
    return tuple(str(labels[index]) for index in sorted(labels, key=int))
