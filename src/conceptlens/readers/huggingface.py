"""Hugging Face checkpoints and PEFT adapters, with their labels, tokenizers and processors."""

import copy
import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

from conceptlens.core.errors import ConceptLensError, import_extra
from conceptlens.core.files import PathLike, shareable
from conceptlens.core.notes import note_assumption
from conceptlens.core.text import listed
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.downloads import announce_hub_download, loading, quiet_transformers
from conceptlens.readers.embedders import MODULES_FILE, load_embedder, saved_file
from conceptlens.readers.heads import (
    CAUSAL,
    PLACED_HEADS,
    generating_class,
    head_of,
    is_image_text,
    is_stock,
    lineage,
)
from conceptlens.readers.inspection import unwrapped
from conceptlens.readers.processors import ProcessorTransform
from conceptlens.readers.weights import (
    build_with_weights,
    fresh_weights,
    has_tensor,
    load_weights,
    tuned_classes,
)

# By the name of a checkpoint's architecture, or of an adapter's task.
_AUTO_CLASSES = {
    "ForSequenceClassification|SEQ_CLS": "AutoModelForSequenceClassification",
    "ForImageClassification": "AutoModelForImageClassification",
    f"{CAUSAL}|CAUSAL_LM": "AutoModelForCausalLM",
}
_TOKEN_HEADS = {
    **{ending: auto for ending, _, auto in PLACED_HEADS},
    "QUESTION_ANS": "AutoModelForQuestionAnswering",
    "TOKEN_CLS": "AutoModelForTokenClassification",
    "SEQ_2_SEQ_LM": "AutoModelForSeq2SeqLM",
}
_PROBLEMS = {
    "regression": "values",
    "single_label_classification": "logits",
    "multi_label_classification": "multi_label_logits",
}
_COMPARED_VALUES = 64  # Of each tensor. Training moves nearly all, so a few tell revisions apart.


def load_huggingface(
    spec: str, *, weights: PathLike | None, trust_remote_code: bool
) -> ModelBundle:
    """A checkpoint or an adapter in float32, from a folder or the hub's ``NAME[@REVISION]``."""
    name = spec
    revision = ""
    if not Path(spec).is_dir():
        name, _, revision = spec.partition("@")
    trust = {"trust_remote_code": trust_remote_code}
    options: dict[str, Any] = {"revision": revision or None, **trust}
    with quiet_transformers() as transformers, loading(spec):
        announce_hub_download(name, options["revision"], weights=weights is None)
        if weights is None and _embeds(transformers, name, options["revision"]):
            return load_embedder(transformers, name, _title(spec), **options)
        adapter = transformers.utils.find_adapter_config_file(name, revision=options["revision"])
        if adapter and not _weights_files(Path(name)):
            model, found = _adapted(transformers, name, **options)
            if weights is not None:
                load_weights(model, weights)
            return replace(describe_huggingface(model, **found), name=_title(spec))
        config = transformers.AutoConfig.from_pretrained(name, **options)
        kinds = " ".join(config.architectures or [])
        # Weights that bring a head make a classifier of any checkpoint.
        own_head = weights is not None and not has_tensor(weights, "logit_scale")
        auto = _auto_class(transformers, config, spec, kinds, own_weights=own_head)

        def build(classes: int) -> Any:
            is_described = classes == config.num_labels and "Classification" in kinds
            fitting = config if is_described else _retrained(config, classes)
            return auto.from_config(fitting, dtype=torch.float32, **trust)

        if weights is None:
            model = _pretrained(auto, name, config, **options)
        else:
            model = build_with_weights(build, config.num_labels, weights)
        found = _companions(transformers, model, name, **options)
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
    config = model.config
    # Backbones and language models inherit a classifier's settings, which do not apply to them.
    if head_of(model) or (is_stock(model) and "Classifi" not in lineage(model)):
        return None
    # A head that the user has changed may end in an activation, which only its numbers show.
    if isinstance([*model.modules()][-1], torch.nn.Sigmoid | torch.nn.Softmax):
        return None
    is_softmax = is_stock(model) and config.num_labels > 1 and not hasattr(config, "is_retrained")
    return _PROBLEMS.get(getattr(config, "problem_type", ""), "logits" if is_softmax else None)


def find_companions(model: Any) -> dict[str, Any]:
    """Those of a loaded model, from the cache if it can be, else from the hub; else none."""
    source = str(getattr(model, "name_or_path", "") or "")
    if source and getattr(model, "main_input_name", None) in ("pixel_values", "input_ids"):
        revision = getattr(model.config, "_commit_hash", None) or _cached_revision(model, source)
        for local in (True,) if Path(source).is_dir() else (True, False):
            options = {"revision": revision, "local_files_only": local, "trust_remote_code": False}
            # A caller who brings tensors needs neither, so their absence is no error here.
            with quiet_transformers() as transformers, suppress(Exception):
                if not local:
                    announce_hub_download(source, revision, weights=False, is_missing=True)
                return _companions(transformers, model, source, **options)
    return {}


def _adapted(transformers: Any, name: str, **options: Any) -> tuple[Any, dict[str, Any]]:
    """An adapter on its base model, and its companions. Its own files go before the base's."""
    peft = import_extra("peft", extra="hub", purpose="A PEFT adapter")
    revision = options["revision"]
    adapter = peft.PeftConfig.from_pretrained(name, revision=revision)
    base = adapter.base_model_name_or_path
    if not base:
        raise ConceptLensError(
            f"The adapter {name} names no base model. Set base_model_name_or_path in its "
            "adapter_config.json, or load it in a function and give file.py:function."
        )
    announce_hub_download(base, adapter.revision)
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
    found = _companions(transformers, model, source, **where)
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
    heads = (auto for pattern, auto in _TOKEN_HEADS.items() if pattern in kinds)
    head = next(heads, None) or generating_class(kinds)
    if head:
        return getattr(transformers, head)
    if type(config) in transformers.MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING:
        return transformers.AutoModelForZeroShotImageClassification
    raise ConceptLensError(
        f"{name} is a {kinds} model, which has no trained head that conceptlens can read, and a "
        "fresh head would give noise. Choose a fine-tuned checkpoint, or build the model in a "
        "function and give file.py:function."
    )


def _pretrained(
    auto: Any, name: str, config: Any, supplied: Collection[str] = (), **options: Any
) -> Any:
    options |= {"ignore_mismatched_sizes": True, "output_loading_info": True}
    model, report = auto.from_pretrained(name, config=config, dtype=torch.float32, **options)
    derived = {key for key, _ in model.named_buffers() if "running_" not in key}
    fresh = sorted(fresh_weights(report) - derived - set(supplied))
    if fresh:
        raise ConceptLensError(
            f"{name} has no trained weights for {listed(fresh)}, so its outputs would be "
            "noise. Choose a fine-tuned checkpoint, or give your own weights with --weights."
        )
    return model


def _retrained(config: Any, classes: int) -> Any:
    """The config for a head that it does not describe, which may be for another problem."""
    config = copy.deepcopy(config)
    config.is_retrained = True
    if classes != config.num_labels:
        config.problem_type = None
        config.num_labels = classes  # This also replaces the labels.
    return config


def _title(source: str) -> str:
    return Path(source).resolve().name if source and Path(source).is_dir() else shareable(source)


def _embeds(transformers: Any, name: str, revision: str | None) -> bool:
    """Whether sentence-transformers saved it, and it has no classifier's head of its own."""
    if not saved_file(transformers, name, MODULES_FILE, revision):
        return False
    config = saved_file(transformers, name, "config.json", revision)
    kinds = json.loads(config.read_bytes()).get("architectures") if config else None
    return "Classification" not in " ".join(kinds or ())


def _class_names(model: Any, tokenizer: Any) -> tuple[str, ...] | None:
    if head_of(model) in ("next_token", "masked_token"):
        head = model.get_output_embeddings()
        if head is None or not getattr(tokenizer, "is_fast", False):
            return None
        tokens = [[token] for token in range(head.out_features)]
        return tuple(tokenizer.backend_tokenizer.decode_batch(tokens, skip_special_tokens=False))
    # A backbone's config has labels too, but its outputs are not classes.
    labels = getattr(model.config, "id2label", None)
    if not labels or not re.search("Classifi|Segmentation", lineage(model)):
        return None
    return tuple(str(labels[index]) for index in sorted(labels, key=int))


def _companions(transformers: Any, model: Any, source: str, **options: Any) -> dict[str, Any]:
    """The model's ``preprocess``, its ``tokenizer`` or both, from a repository or a folder."""
    found = {}
    if model.main_input_name == "pixel_values" or is_image_text(model):
        processor = transformers.AutoImageProcessor.from_pretrained(source, **options)
        found = {"preprocess": ProcessorTransform(processor)}
        if not is_image_text(model):
            return found
    tokenizer = _tokenizer(transformers, source, **options)
    # Without its files, the library builds a tokenizer for which every word is unknown.
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens) + 1:
        raise ConceptLensError(
            f"{source} has no tokenizer files. Add them with tokenizer.save_pretrained(folder)."
        )
    if tokenizer.pad_token is None and tokenizer.eos_token is not None:
        tokenizer.pad_token = tokenizer.eos_token
    return found | {"tokenizer": tokenizer}


def _tokenizer(transformers: Any, source: str, **options: Any) -> Any:
    """The library's choice, unless that has rebuilt the saved one so that it cannot read.

    For some types of model it overrules the class that was saved, which is right for their
    published checkpoints and wrong for a tokenizer of the user's own.
    """
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, use_fast=True, **options)
    if not tokenizer.is_fast or tokenizer.unk_token_id not in tokenizer("a a")["input_ids"]:
        return tokenizer
    settings = transformers.models.auto.tokenization_auto.get_tokenizer_config(source, **options)
    saved = getattr(transformers, settings.get("tokenizer_class", ""), type(tokenizer))
    return (
        tokenizer
        if saved.__name__ in type(tokenizer).__name__
        else saved.from_pretrained(source, **options)
    )


def _weights_files(folder: Path) -> list[Path]:
    """The files in which ``save_pretrained`` keeps a whole model."""
    return [*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]


def _cached_revision(model: Any, source: str) -> str | None:
    """transformers 5 does not record a model's revision, but the hub's cache has its weights."""
    from huggingface_hub.constants import HF_HUB_CACHE

    snapshots = Path(HF_HUB_CACHE, f"models--{source.replace('/', '--')}", "snapshots")
    files = [file for folder in snapshots.glob("*") for file in _weights_files(folder)]
    revisions = {file.parent.name for file in files}
    if len(revisions) > 1:
        revisions -= {file.parent.name for file in files if _differs(model, file)}
        if len(revisions) != 1:
            note_assumption(
                f"The model does not say which revision of {source} it is, so the main branch's "
                f"tokenizer or image processor is used. For another, give hf:{source}@REVISION."
            )
    return revisions.pop() if len(revisions) == 1 else None


def _differs(model: torch.nn.Module, file: Path) -> bool:
    saved = safetensors.torch.load_file(file) if file.suffix == ".safetensors" else {}
    for name, tensor in model.state_dict().items():
        own = tensor.flatten()[:_COMPARED_VALUES]
        if name in saved and not saved[name].flatten()[:_COMPARED_VALUES].to(own).equal(own):
            return True
    return False
