"""The tokenizer or the image processor that goes with a Hugging Face model."""

from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from PIL import Image

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note
from conceptlens.readers.bundle import Normalisation
from conceptlens.readers.downloads import quiet_transformers
from conceptlens.readers.inspection import normalisation_of


@dataclass(frozen=True)
class ProcessorTransform:
    """A Hugging Face image processor as a function from one picture to one tensor."""

    processor: Any

    def __call__(self, picture: Image.Image) -> torch.Tensor:
        return self.processor(images=picture, return_tensors="pt")["pixel_values"][0]

    @cached_property
    def colours(self) -> tuple[Normalisation | None, list[int]]:
        """The normalisation, and the channels that hold red, green and blue.

        They are measured on plain pictures, as some processors do more than their settings say.
        """
        stated = None
        if getattr(self.processor, "do_normalize", False):
            stated = normalisation_of(self.processor.image_mean, self.processor.image_std)
        with suppress(Exception):  # One that gives no plain picture back keeps its settings.
            plain = (Image.new("RGB", (64, 64), each) for each in ("black", "white", (0, 51, 255)))
            seen = torch.stack([self(picture) for picture in plain]).double()
            black, white, blue = seen[:, :, seen.shape[2] // 2, seen.shape[3] // 2]
            measured = torch.stack([-black, torch.ones(3)]) / (white - black)
            shares, order = ((blue - black) / (white - black)).sort()
            if shares.float().allclose(torch.tensor([0, 0.2, 1]), atol=1e-2):
                as_stated = measured.float().allclose(torch.tensor(stated or [[0.0], [1.0]]), 1e-4)
                return stated if as_stated else normalisation_of(*measured), order.tolist()
        return stated, [0, 1, 2]


def companions(transformers: Any, model: Any, source: str, **options: Any) -> dict[str, Any]:
    """The model's ``preprocess`` or its ``tokenizer``, from a repository or a folder."""
    if model.main_input_name == "pixel_values":
        processor = transformers.AutoImageProcessor.from_pretrained(source, **options)
        return {"preprocess": ProcessorTransform(processor)}
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, use_fast=True, **options)
    # Without its files, the library builds a tokenizer for which every word is unknown.
    if tokenizer.vocab_size <= len(tokenizer.all_special_tokens) + 1:
        raise ConceptLensError(
            f"{source} has no tokenizer files. Add them with tokenizer.save_pretrained(folder)."
        )
    if tokenizer.pad_token is None and tokenizer.eos_token is not None:
        tokenizer.pad_token = tokenizer.eos_token
    return {"tokenizer": tokenizer}


def find_companions(model: Any) -> dict[str, Any]:
    """Those of a loaded model, from the cache if it can be, else from the hub; else none."""
    source = str(getattr(model, "name_or_path", "") or "")
    if source and getattr(model, "main_input_name", None) in ("pixel_values", "input_ids"):
        revision = getattr(model.config, "_commit_hash", None) or _cached_revision(model, source)
        for local in (True,) if Path(source).is_dir() else (True, False):
            options = {"revision": revision, "local_files_only": local, "trust_remote_code": False}
            # A caller who brings tensors needs neither, so their absence is no error here.
            with quiet_transformers() as transformers, suppress(Exception):
                return companions(transformers, model, source, **options)
    return {}


def weights_files(folder: Path) -> list[Path]:
    """The files in which ``save_pretrained`` keeps a whole model."""
    return [*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]


def _cached_revision(model: Any, source: str) -> str | None:
    """transformers 5 does not record a model's revision, but the hub's cache has its weights."""
    from huggingface_hub.constants import HF_HUB_CACHE

    snapshots = Path(HF_HUB_CACHE, f"models--{source.replace('/', '--')}", "snapshots")
    files = [file for folder in snapshots.glob("*") for file in weights_files(folder)]
    revisions = {file.parent.name for file in files}
    if len(revisions) > 1:
        revisions -= {file.parent.name for file in files if _differs(model, file)}
        if len(revisions) != 1:
            note(
                f"The model does not say which revision of {source} it is, so the main branch's "
                f"tokenizer or image processor is used. For another, give hf:{source}@REVISION."
            )
    return revisions.pop() if len(revisions) == 1 else None


def _differs(model: torch.nn.Module, file: Path) -> bool:
    saved = safetensors.torch.load_file(file) if file.suffix == ".safetensors" else {}
    return any(
        name in saved and not saved[name].flatten()[:64].to(own).equal(own.flatten()[:64])
        for name, own in model.state_dict().items()
    )
