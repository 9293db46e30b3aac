"""Hugging Face checkpoints and PEFT adapters, with their labels."""

import copy
import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from conceptlens.core.errors import ConceptLensError, import_extra
from conceptlens.core.files import PathLike
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.downloads import loading, quiet_transformers
from conceptlens.readers.inspection import unwrapped
from conceptlens.readers.processors import companions, weights_files
from conceptlens.readers.weights import (
    build_with_weights,
    fresh_weights,
    load_weights,
    tuned_classes,
)

_LANGUAGE_MODEL = "ForCausalLM|LMHeadModel"
# By the name of a checkpoint's architecture, or of an adapter's task.
_AUTO_CLASSES = {
    "ForSequenceClassification|SEQ_CLS": "AutoModelForSequenceClassification",
    "ForImageClassification": "AutoModelForImageClassification",
    f"{_LANGUAGE_MODEL}|CAUSAL_LM": "AutoModelForCausalLM",
}
_PROBLEMS = {
    "regression": "values",
    "single_label_classification": "logits",
    "multi_label_classification": "multi_label_logits",
}


def load_huggingface(
    spec: str, *, weights: PathLike | None, trust_remote_code: bool
) -> ModelBundle:
    """A checkpoint or an adapter in float32, from a folder or the hub's ``NAME[@REVISION]``."""
    name, _, revision = (spec, "", "") if Path(spec).is_dir() else spec.partition("@")
    trust = {"trust_remote_code": trust_remote_code}
    options: dict[str, Any] = {"revision": revision or None, **trust}
    with quiet_transformers() as transformers, loading(spec):
        adapter = transformers.utils.find_adapter_config_file(name, revision=options["revision"])
        if adapter and not weights_files(Path(name)):
            model, found = _adapted(transformers, name, **options)
            if weights is not None:
                load_weights(model, weights)
            return replace(describe_huggingface(model, **found), name=_title(spec))
        config = transformers.AutoConfig.from_pretrained(name, **options)
        kinds = " ".join(config.architectures or [])
        auto = _auto_class(transformers, config, spec, kinds, own_weights=weights is not None)
        if weights is None:
            model = _pretrained(auto, name, config, **options)
        else:
            model = build_with_weights(
                lambda classes: auto.from_config(
                    _retrained(config, classes), dtype=torch.float32, **trust
                ),
                config.num_labels,
                weights,
            )
        found = companions(transformers, model, name, **options)
        return replace(describe_huggingface(model, **found), name=_title(spec))


def describe_huggingface(model: Any, **found: Any) -> ModelBundle:
    """Bundle a loaded model, wrapped or not, with its ``tokenizer`` or its ``preprocess``."""
    network = unwrapped(model, adapters=True)
    return ModelBundle(
        model=model,
        name=_title(str(getattr(network, "name_or_path", "") or "")) or type(network).__name__,
        class_names=_class_names(network, found.get("tokenizer")),
        **found,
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
    is_softmax = is_stock and config.num_labels > 1 and not hasattr(config, "is_retrained")
    return _PROBLEMS.get(getattr(config, "problem_type", ""), "logits" if is_softmax else None)


def is_language_model(model: object) -> bool:
    """Whether the model predicts the next token."""
    return bool(re.search(_LANGUAGE_MODEL, _lineage(unwrapped(model, adapters=True))))


def _adapted(transformers: Any, name: str, **options: Any) -> tuple[Any, dict[str, Any]]:
    """An adapter on its base model, and its companions. Its own files go before the base's."""
    peft = import_extra("peft", extra="hub", purpose="A PEFT adapter")
    revision = options["revision"]
    adapter = peft.PeftConfig.from_pretrained(name, revision=revision)
    if not (base := adapter.base_model_name_or_path):
        raise ConceptLensError(
            f"The adapter {name} names no base model. Set base_model_name_or_path in its "
            "adapter_config.json, or load it in a function and give file.py:function."
        )
    base_options = options | {"revision": adapter.revision}

    def holder(*files: str) -> tuple[str, dict[str, Any]]:
        has_own = any(transformers.utils.has_file(name, each, revision=revision) for each in files)
        return (name, options) if has_own else (base, base_options)

    source, where = holder("config.json")
    config = transformers.AutoConfig.from_pretrained(source, **where)
    kinds = adapter.task_type or (adapter.auto_mapping or {}).get("base_model_class", "")
    auto = _auto_class(transformers, config, name, kinds, own_weights=False)
    saved = peft.load_peft_weights(name, device="cpu", revision=revision)
    saved = {re.sub(r"^base_model\.(model\.)?", "", key): each for key, each in saved.items()}
    with torch.device("meta"):
        outline = auto.from_config(config, trust_remote_code=options["trust_remote_code"])
    classes = tuned_classes(outline, config.num_labels, saved)
    if classes != config.num_labels or (source == base and saved.keys() & outline.state_dict()):
        config = _retrained(config, classes)
    model = _pretrained(auto, base, config, supplied=saved, **base_options)
    source, where = holder("tokenizer_config.json", "preprocessor_config.json")
    found = companions(transformers, model, source, **where)
    if "tokenizer" in found and len(found["tokenizer"]) > len(model.get_input_embeddings().weight):
        model.resize_token_embeddings(len(found["tokenizer"]), mean_resizing=False)
    return peft.PeftModel.from_pretrained(model, name, revision=revision), found


def _auto_class(transformers: Any, config: Any, name: str, kinds: str, *, own_weights: bool) -> Any:
    for pattern, auto in _AUTO_CLASSES.items():
        if re.search(pattern, kinds):
            return getattr(transformers, auto)
    if own_weights or not kinds:
        if type(config) in transformers.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
            return transformers.AutoModelForImageClassification
        return transformers.AutoModelForSequenceClassification
    raise ConceptLensError(
        f"{name} is a {kinds} model, which has no trained head for classifying texts or images "
        "or for predicting the next token, and a fresh head would give noise. Choose a fine-tuned "
        "checkpoint, or build the model in a function and give file.py:function."
    )


def _pretrained(
    auto: Any, name: str, config: Any, supplied: Collection[str] = (), **options: Any
) -> Any:
    options |= {"ignore_mismatched_sizes": True, "output_loading_info": True}
    model, report = auto.from_pretrained(name, config=config, dtype=torch.float32, **options)
    derived = {key for key, _ in model.named_buffers() if "running_" not in key}
    if fresh := sorted(fresh_weights(report) - derived - set(supplied)):
        raise ConceptLensError(
            f"{name} has no trained weights for {', '.join(fresh[:4])}, so its outputs would be "
            "noise. Choose a fine-tuned checkpoint, or give your own weights with --weights."
        )
    return model


def _retrained(config: Any, classes: int) -> Any:
    """The config for a head of other weights, which may have been trained for another problem."""
    config = copy.deepcopy(config)
    config.is_retrained = True
    if classes != config.num_labels:
        config.problem_type, config.num_labels = None, classes  # This also replaces the labels.
    return config


def _title(source: str) -> str:
    return Path(source).resolve().name if source and Path(source).is_dir() else source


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
