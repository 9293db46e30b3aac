"""timm and torchvision classifiers, with their evaluation transforms and class names."""

from collections.abc import Mapping
from typing import Any

import torch

from conceptlens.core.errors import ConceptLensError, import_extra, suggest
from conceptlens.core.files import PathLike, shareable
from conceptlens.core.notes import note_doubt
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.downloads import announce_hub_download, announce_torch_download, loading
from conceptlens.readers.inspection import input_channels
from conceptlens.readers.weights import build_with_weights, has_tensor, recorded_transform_input


def load_timm(name: str, *, weights: PathLike | None) -> ModelBundle:
    """``name`` is an architecture with an optional tag, or a repository on the hub."""
    timm = import_extra("timm", extra="hub", purpose="A timm model")
    name = name.removeprefix("timm/")
    if "@" in name and "/" not in name.partition("@")[0] and ":" not in name:
        name = f"timm/{name}"  # Only a repository has revisions.
    source = f"hf-hub:{name}" if "/" in name and ":" not in name else name
    if ":" not in source and not timm.is_model(source):
        raise ConceptLensError(f"timm has no model {name!r}. {suggest(name, timm.list_models())}")
    with loading(name):
        _announce_timm(timm, source, weights=weights is None)
        model = timm.create_model(source, pretrained=weights is None)
        if weights is not None:
            # A backbone that was published without a head may have been tuned with one.
            head = f"{model.pretrained_cfg.get('classifier')}.weight"
            model = build_with_weights(
                lambda classes: timm.create_model(source, num_classes=classes),
                model.num_classes or int(has_tensor(weights, head)),
                weights,
            )
    if not model.num_classes:
        note_doubt(
            f"{name} has no trained head, so its outputs are features and not classes. "
            "For classes, choose a fine-tuned checkpoint or give one with --weights."
        )
    return describe_timm(model, name=shareable(name))


def _announce_timm(timm: Any, source: str, *, weights: bool) -> None:
    scheme, _, repository = source.rpartition(":")
    if not scheme:
        published = timm.models.get_pretrained_cfg(source) if weights else None
        repository = getattr(published, "hf_hub_id", None) or ""
        url = getattr(published, "url", None)
        if url and not repository:
            announce_torch_download(source, url)
    if repository:
        name, _, revision = repository.partition("@")
        announce_hub_download(name, revision or None, weights=weights)


def describe_timm(model: Any, *, name: str | None = None) -> ModelBundle:
    """Bundle a timm model with those parts of its ``pretrained_cfg`` that still apply.

    timm leaves that record as published when a model is built with other classes, channels or size.
    """
    data = import_extra("timm.data", extra="hub", purpose="A timm model")
    config = dict(model.pretrained_cfg)
    settings = data.resolve_data_config(pretrained_cfg=config)
    channels, *size = settings["input_size"]
    size = getattr(getattr(model, "patch_embed", None), "img_size", None) or size
    settings["input_size"] = (channels, *size)
    classes = _head_size(model) or getattr(model, "num_classes", 0)
    fits = channels == 3 and input_channels(model) in (None, 3)
    return ModelBundle(
        model=model,
        name=name or config.get("architecture") or type(model).__name__,
        class_names=_timm_class_names(data, config, classes),
        preprocess=data.create_transform(**settings) if fits else None,
        normalisation=(tuple(settings["mean"]), tuple(settings["std"])) if fits else None,
    )


def timm_outputs(model: Any) -> str | None:
    """``"logits"`` for a head of ImageNet's classes. Others may be multi-label, as taggers are."""
    data = import_extra("timm.data", extra="hub", purpose="A timm model")
    config = model.pretrained_cfg
    if not type(model).forward.__module__.startswith("timm."):
        return None
    if _head_size(model) == 0:
        return "values"
    is_published = _head_size(model) == config.get("num_classes")
    return "logits" if is_published and data.infer_imagenet_subset(config) else None


def _head_size(model: Any) -> int | None:
    """The rows of a head of one layer. ``num_classes`` misses one that was assigned by hand."""
    head = model.get_classifier() if hasattr(model, "get_classifier") else None
    head = head[0] if isinstance(head, tuple) else head  # A distilled model has two alike.
    if isinstance(head, torch.nn.Identity):
        return 0
    return getattr(head, "out_features", getattr(head, "out_channels", None))


def load_torchvision(name: str, *, weights: PathLike | None) -> ModelBundle:
    """``name`` is an architecture with an optional version: ``resnet50.IMAGENET1K_V1``."""
    models = import_extra("torchvision.models", extra="hub", purpose="A torchvision model")
    architecture, _, named_version = name.partition(".")
    architecture = architecture.lower()
    version = named_version.upper() or "DEFAULT"
    known = models.list_models(module=models)
    if architecture not in known:
        raise ConceptLensError(
            f"torchvision has no classifier {architecture!r}. {suggest(architecture, known)}"
        )
    versions = models.get_model_weights(architecture).__members__
    if version not in versions:
        raise ConceptLensError(
            f"{architecture} has no weights {version!r}. {suggest(version, versions)}"
        )
    published = versions[version]
    categories = tuple(published.meta["categories"])
    transform = published.transforms()
    class_count = len(categories)

    def build(classes: int) -> Any:
        nonlocal class_count
        class_count = classes
        return models.get_model(architecture, num_classes=classes, **options)

    with loading(name):
        if weights is None:
            size = round(published.meta["_file_size"] * 2**20)  # It is given in MiB.
            announce_torch_download(name, published.url, size)
            model = models.get_model(architecture, weights=published)
        else:
            options = _torchvision_options(
                architecture, transform.crop_size[0], weights, is_tuned=bool(named_version)
            )
            model = build_with_weights(build, len(categories), weights)
    is_described = class_count == len(categories)
    return ModelBundle(
        model=model,
        name=name,
        class_names=categories if is_described else None,
        preprocess=transform,
        normalisation=(tuple(transform.mean), tuple(transform.std)),
        outputs="logits" if is_described else None,
    )


def _torchvision_options(
    architecture: str, size: int, weights: PathLike, *, is_tuned: bool
) -> dict[str, Any]:
    """The settings that torchvision applies only when it downloads the weights itself.

    Args:
        is_tuned: whether the user has named the published weights that these come from.
    """
    if architecture.startswith("vit_"):
        return {"image_size": size}
    if architecture not in ("googlenet", "inception_v3"):
        return {}
    transform_input = recorded_transform_input(weights)
    if transform_input is None and not is_tuned:
        raise ConceptLensError(
            f"{architecture} rescales its input (transform_input=True) if it started from the "
            "published weights, and by default does not otherwise. The weights file does not say "
            f"which. If yours started from them, give torchvision:{architecture}.IMAGENET1K_V1. "
            "If not, build the model in a function and give file.py:function."
        )
    return {
        "transform_input": True if transform_input is None else transform_input,
        "init_weights": False,
        "aux_logits": has_tensor(weights, "aux"),
    }


def _timm_class_names(data: Any, config: dict[str, Any], classes: int) -> tuple[str, ...] | None:
    if not classes or classes != config.get("num_classes"):
        return None
    labels = config.get("label_names") or ()
    if isinstance(labels, Mapping):
        # JSON turns its keys into strings, and timm allows gaps.
        labels = [labels.get(str(index), labels.get(index, index)) for index in range(classes)]
    if len(labels) == classes:
        return tuple(map(str, labels))
    subset = data.infer_imagenet_subset(config)
    if subset is None:
        return None
    return tuple(data.ImageNetInfo(subset).label_descriptions())
