"""Exact explanations beside a plain loop over the masks."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import timm
import torch
import torchvision

import conceptlens as cl
from benchmarks.fidelity import SENTIMENT
from conceptlens.readers.images import picture_to_input, read_image
from experiments.architectures import resnet20
from experiments.datasets import DEFAULT_FOLDER, locate

SENTENCE = "the film is not bad but it is too long"


@dataclass(frozen=True)
class Case:
    """``cells`` of an 8 × 8 grid, or else superpixels or words, as players."""

    model: str
    cells: int | None = None
    batch: int = 32

    @property
    def players(self) -> int:
        return self.cells or (10 if self.model == "distilbert" else 12)

    @property
    def looped_masks(self) -> np.ndarray:
        """The masks that the plain loop runs; its time is extrapolated from them."""
        count = 3 * self.batch if self.batch == 32 else 2**self.players
        return np.random.default_rng(0).permutation(2**self.players)[:count]


def ours(case: Case) -> Callable[[], np.ndarray]:
    bundle, x, players = _problem(case)
    baseline = None if isinstance(x, str) else 0.0
    explain = cl.explain

    def work() -> np.ndarray:
        options = {"players": players, "baseline": baseline, "target": 1, "method": "exact"}
        return explain(bundle, x, **options, progress=False).interactions.values[case.looped_masks]

    return work


def plain_loop(case: Case) -> Callable[[], np.ndarray]:
    bundle, x, players = _problem(case)
    if isinstance(x, str):
        tokens = bundle.tokenizer(x, return_tensors="pt").input_ids[0]
        owners = torch.arange(len(tokens)) - 1
    else:
        owners = torch.from_numpy(players._divide(x.numpy(), 0, seed=0).owners)

    @torch.inference_mode()
    def score(masks: torch.Tensor) -> torch.Tensor:
        present = masks.view(-1, *[1] * owners.ndim) >> owners.clamp(min=0) & 1 == 1
        if isinstance(x, str):
            present[:, [0, -1]] = True
            logits = bundle.model(tokens.where(present, bundle.tokenizer.mask_token_id)).logits
        else:
            logits = bundle.model(x * (present & (owners >= 0)))
        logits = logits.double()
        return logits[:, 1] - logits.index_fill(1, torch.tensor([1]), -torch.inf).logsumexp(1)

    batches = torch.from_numpy(case.looped_masks).split(case.batch)
    score(batches[0])  # Warm, or the extrapolation would multiply the first batch's set-up.
    return lambda: torch.cat([score(batch) for batch in batches]).numpy()


def _problem(case: Case) -> tuple[cl.ModelBundle, torch.Tensor | str, object]:
    if case.model == "distilbert":
        return cl.load_model(SENTIMENT), SENTENCE, None
    torch.manual_seed(0)
    untrained = {
        "vgg11": torchvision.models.vgg11,
        "resnet20": resnet20,
        "vit_tiny": lambda: timm.create_model("vit_tiny_patch16_224"),
    }
    photo = read_image(min(locate(DEFAULT_FOLDER, "imagenet/zebra").iterdir()))
    if case.model in untrained:
        bundle = cl.ModelBundle(model=untrained[case.model]().eval(), name=case.model)
        side = 32 if case.model == "resnet20" else 224
        x = (picture_to_input(bundle, photo.resize((side, side))) - 0.45) / 0.225
    else:
        bundle = cl.load_model(f"timm:{case.model}.a1_in1k")
        x = picture_to_input(bundle, photo)
    if case.cells is None:
        return bundle, x, cl.Superpixels(12)
    central = np.arange(64).reshape(8, 8)[1:7, 1:7].ravel()
    return bundle, x, cl.Patches(8, np.random.default_rng(0).permutation(central)[: case.cells])
