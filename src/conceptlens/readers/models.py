"""From whatever the user calls a model to a ``ModelBundle``."""

import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError, check_choice
from conceptlens.core.files import PathLike, shareable
from conceptlens.core.notes import note_doubt, with_notes
from conceptlens.core.seeding import seeded_torch
from conceptlens.core.text import listed
from conceptlens.readers.bundle import OUTPUTS, Model, ModelBundle, Normalisation
from conceptlens.readers.embedders import MODULES_FILE, describe_cross_encoder, is_cross_encoder
from conceptlens.readers.heads import is_image_text
from conceptlens.readers.huggingface import (
    describe_huggingface,
    find_companions,
    huggingface_outputs,
    load_huggingface,
)
from conceptlens.readers.inspection import (
    comes_from,
    estimator_of,
    is_huggingface,
    is_timm,
    lightning_network,
    normalisation_of,
    owner_of,
    unwrapped,
)
from conceptlens.readers.paths import first_line
from conceptlens.readers.processors import ProcessorTransform
from conceptlens.readers.served import Served
from conceptlens.readers.two_towers import ZERO_SHOT_TENSORS, as_classifier
from conceptlens.readers.user_code import call_builder
from conceptlens.readers.vision import describe_timm, load_timm, load_torchvision, timm_outputs
from conceptlens.readers.weights import has_tensor, load_weights, recorded_classes

_FORMS = (
    "hf:NAME, timm:NAME, torchvision:NAME, openai:NAME, a Hugging Face folder, or file.py:function"
)


@with_notes
def load_model(
    spec: PathLike,
    *,
    weights: PathLike | None = None,
    device: str | torch.device | None = None,
    trust_remote_code: bool = False,
    outputs: str | None = None,
    class_names: Sequence[str] | None = None,
    normalisation: tuple[Any, Any] | None = None,
) -> ModelBundle:
    """Load a model with its preprocessing and its class names.

    Args:
        spec: ``hf:NAME``, ``timm:NAME``, ``torchvision:NAME``, a Hugging Face folder, or
            ``file.py:function``. ``NAME@REVISION`` pins a revision on the hub. ``openai:NAME`` is
            a model of the server at ``OPENAI_BASE_URL``.
        weights: a safetensors or PyTorch file to use in place of the model's own weights.
            ``FILE:KEY`` chooses among several sets of weights in a checkpoint.
        device: where to put a PyTorch model. By default a published model goes to the GPU if CUDA
            has one, and a function's model stays where the function put it.
        trust_remote_code: allow a Hugging Face repository to run its own code.
        outputs: what the outputs are, as in ``ModelBundle``. By default, from the model's metadata.
        class_names: one name per output. An image-text model, such as SigLIP, becomes a
            zero-shot classifier, with the captions "This is a photo of NAME.".
        normalisation: as in ``ModelBundle``, for a model with no preprocessing of its own.

    Examples:
        >>> from pathlib import Path
        >>> _ = Path("net.py").write_text("import torch; build = lambda: torch.nn.Linear(1, 2)")
        >>> torch.save({"weight": torch.tensor([[1.0], [3.0]]), "bias": torch.zeros(2)}, "net.pt")
        >>> bundle = cl.load_model("net.py:build", weights="net.pt", class_names=["cat", "dog"])
        >>> bundle.name, bundle.class_names, bundle.model(torch.ones(1)).tolist()
        ('net.py:build', ('cat', 'dog'), [1.0, 3.0])
    """
    spec = os.fspath(spec)
    _check_device(device)
    if outputs is not None:
        check_choice("outputs", outputs, OUTPUTS)
    if isinstance(class_names, str):
        raise ConceptLensError("class_names is a single string. Give a list of names.")
    # A zero-shot classifier's weights fit only once the image-text model has been made into one.
    is_zero_shot = weights is not None and has_tensor(weights, *ZERO_SHOT_TENSORS)
    network_weights = None if is_zero_shot else weights
    path, _, function = spec.rpartition(":")
    # Building layers draws random numbers, which must not move the caller's generator.
    with seeded_torch(0, "model"), redirect_stdout(sys.stderr):
        if path.endswith(".py"):
            bundle = _load_own(path, function, network_weights)
        elif spec.startswith("openai:"):
            bundle = _served(spec, weights)
        else:
            bundle = _load_published(spec, network_weights, trust_remote_code)
            bundle.model.eval()
            device = device or ("cuda" if torch.cuda.is_available() else None)
    if device is not None and isinstance(bundle.model, torch.nn.Module):
        bundle.model.to(device)
    if normalisation is not None:
        if bundle.preprocess is not None:
            raise ConceptLensError(
                f"{bundle.name} has its own preprocessing. Leave out normalisation= "
                "(--normalisation), or change that preprocessing."
            )
        bundle = replace(bundle, normalisation=normalisation)
    names = bundle.class_names if class_names is None else tuple(class_names)
    bundle = replace(bundle, outputs=outputs or bundle.outputs, class_names=names)
    if weights is not None and is_zero_shot:
        return _with_zero_shot_weights(bundle, weights)
    return as_bundle(bundle)


def as_bundle(model: Model, *, tokenizer: Any = None) -> ModelBundle:
    """Bundle ``model``, unaltered, with what it says of itself. ``tokenizer`` takes precedence.

    ``model`` is a bundle, a spec for ``load_model``, a transformers pipeline, a PyTorch module, a
    scikit-learn estimator or a callable on a batch.
    """
    bundle = _describe(model, tokenizer)
    changes: dict[str, Any] = {}
    if isinstance(bundle.model, torch.export.ExportedProgram):
        changes["model"] = bundle.model.module()
    outputs = bundle.outputs or _outputs(bundle.model)
    if outputs != bundle.outputs:
        changes["outputs"] = outputs
    if tokenizer is not None:
        changes["tokenizer"] = tokenizer
    if bundle.normalisation is None:
        known = _normalisation(bundle.preprocess)
        if known:
            changes["normalisation"] = known
    else:
        checked = _checked_normalisation(bundle.normalisation)
        if repr(checked) != repr(bundle.normalisation):  # Arrays do not compare with ==.
            changes["normalisation"] = checked
    return as_classifier(replace(bundle, **changes) if changes else bundle)


def _served(spec: str, weights: PathLike | None) -> ModelBundle:
    name = spec.partition(":")[2]
    if not name or weights is not None:
        raise ConceptLensError(
            "A served model is known by its name alone. Give openai:NAME, and no weights."
        )
    return ModelBundle(model=Served(name), name=shareable(name))


def _load_published(spec: str, weights: PathLike | None, trust_remote_code: bool) -> ModelBundle:
    source, _, name = spec.partition(":")
    if source == "timm" and name:
        return load_timm(name, weights=weights)
    if source == "torchvision" and name:
        return load_torchvision(name, weights=weights)
    if not (source == "hf" and name):
        name = str(_model_folder(spec))
    return load_huggingface(name, weights=weights, trust_remote_code=trust_remote_code)


def _model_folder(spec: str) -> Path:
    path = Path(spec).expanduser()
    if any(
        (path / file).is_file() for file in ("config.json", "adapter_config.json", MODULES_FILE)
    ):
        return path
    if spec and path.is_dir():
        problem = f"The folder {spec} has no config.json. Save the model with save_pretrained."
    elif path.suffix == ".py":
        problem = f"Name the function that returns the model, as in {spec}:build."
    elif path.is_file():
        problem = (
            f"{spec} is not loaded directly, as loading it could run code. If you trust it, write "
            f"model.py with `def build(): return joblib.load({path.name!r})`, or whatever loads "
            "it, and give model.py:build. PyTorch weights go in --weights."
        )
    elif len(path.parts) == 2 and not path.suffix and not path.parent.exists():
        problem = (
            f"Cannot find the model {spec!r}. For one on the Hugging Face hub, give hf:{spec}."
        )
    else:
        problem = f"Cannot find the model {spec!r}. Give {_FORMS}."
    raise ConceptLensError(problem)


def _load_own(path: str, function: str, weights: PathLike | None) -> ModelBundle:
    built = call_builder(path, function)
    bundle = as_bundle(built)
    if not isinstance(built, ModelBundle):
        bundle = replace(bundle, name=f"{Path(path).name}:{function}")
    if weights is not None:
        load_weights(_weighted(bundle), weights)
    return bundle


def _weighted(bundle: ModelBundle) -> torch.nn.Module:
    module = owner_of(bundle.model)
    if module is None:
        raise ConceptLensError(
            f"Weights need a PyTorch module, but {bundle.name} returned a "
            f"{type(bundle.model).__name__}. Leave out --weights and load it in the function."
        )
    return module


def _with_zero_shot_weights(bundle: ModelBundle, weights: PathLike) -> ModelBundle:
    """The file's last layer replaces the captions, so other names would only mislabel it."""
    recorded = recorded_classes(weights)
    names = bundle.class_names or recorded
    if recorded and names and tuple(names) != recorded:
        raise ConceptLensError(
            f"The weights in {weights} are for the classes {listed(recorded)}, in that order. "
            "Give those names, or leave out class_names= (--class-names)."
        )
    if not names and is_image_text(bundle.model):
        raise ConceptLensError(
            f"The weights in {weights} are those of a zero-shot classifier. Give the names that "
            "it was made with, in order, as class_names= (--class-names)."
        )
    bundle = as_bundle(replace(bundle, class_names=names))
    load_weights(_weighted(bundle), weights)
    return bundle


def _check_device(device: str | torch.device | None) -> None:
    try:
        if device is not None:
            torch.empty(0, device=device)
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConceptLensError(
            f"Cannot use the device {str(device)!r}: {first_line(error)}. "
            "Give cpu, or a GPU that this machine has, such as cuda:0 or mps."
        ) from error


def _describe(model: Any, tokenizer: Any) -> ModelBundle:
    if isinstance(model, ModelBundle):
        return model
    if isinstance(model, str | os.PathLike):
        return load_model(model)
    if isinstance(model, type):
        raise ConceptLensError(f"{model.__name__} is a class. Give a trained instance of it.")
    if is_cross_encoder(model):
        return describe_cross_encoder(model)
    network = unwrapped(model, adapters=True)
    if is_huggingface(network):
        found = find_companions(network) if tokenizer is None or is_image_text(network) else {}
        if tokenizer is not None:
            found["tokenizer"] = tokenizer
        return describe_huggingface(model, **found)
    if is_timm(network):
        return replace(describe_timm(network), model=model)
    if comes_from(model, "transformers") and hasattr(model, "task") and hasattr(model, "model"):
        transform = model.image_processor and ProcessorTransform(model.image_processor)
        tokenizer = model.tokenizer if tokenizer is None else tokenizer
        return describe_huggingface(model.model, tokenizer=tokenizer, preprocess=transform)
    if not (callable(model) or hasattr(model, "predict") or hasattr(model, "predict_proba")):
        raise ConceptLensError(
            f"A {type(model).__name__} is not a model. Give a PyTorch module, a scikit-learn "
            f"estimator, a function on a batch, or one of {_FORMS}."
        )
    name = getattr(network, "__name__", type(network).__name__)
    part = lightning_network(network)
    if part and tokenizer is None:
        note_doubt(
            f"{name} does more than call its {part}, so that network's preprocessing and class "
            "names are not used. Give your own in a ModelBundle."
        )
    return ModelBundle(model=model, name=name, class_names=_estimator_classes(model))


def _outputs(model: object) -> str | None:
    """What the model's own metadata says that its outputs are."""
    network = unwrapped(model, adapters=True)
    if is_huggingface(network):
        return huggingface_outputs(network)
    return timm_outputs(network) if is_timm(network) else None


def _estimator_classes(model: Any) -> tuple[str, ...] | None:
    estimator = estimator_of(model)
    # The method predict gives a label, and not a score for each class.
    if estimator is not None and getattr(model, "__name__", None) != "predict":
        model = estimator
    classes = getattr(model, "classes_", None)
    # An estimator with several targets keeps a list of arrays, which names no single output.
    if classes is None or any(getattr(label, "ndim", 0) for label in classes):
        return None
    return tuple(map(str, classes))


def _checked_normalisation(given: Any) -> Normalisation:
    """Numbers, lists or tensors, as two tuples of one length."""
    try:
        mean, deviation = np.broadcast_arrays(*normalisation_of(*given))
        is_sound = np.isfinite(mean).all() and (deviation > 0).all()
    except (TypeError, ValueError, RuntimeError):
        is_sound = False
    if not is_sound:
        raise ConceptLensError(
            f"The normalisation is {given!r}. Give a mean and a standard deviation above 0, such "
            "as (0, 1), or one of each for every channel."
        )
    return tuple(mean.tolist()), tuple(deviation.tolist())


def _normalisation(preprocess: Any) -> Normalisation | None:
    """The mean and deviation of a transform whose last step is torchvision's ``Normalize``."""
    if isinstance(preprocess, ProcessorTransform):
        return preprocess.colours[0]
    last = (getattr(preprocess, "transforms", None) or [preprocess])[-1]
    if not (comes_from(last, "torchvision") and hasattr(last, "mean") and hasattr(last, "std")):
        return None
    return normalisation_of(last.mean, last.std)
