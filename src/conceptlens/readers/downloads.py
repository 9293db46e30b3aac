"""Calling the libraries that download and load published models, and saying what they fetch."""

import json
import os
import textwrap
import urllib.request
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any
from unittest.mock import patch
from urllib.parse import urlparse

import torch
from rich.filesize import decimal

from conceptlens.core.errors import ConceptLensError, import_extra
from conceptlens.core.progress import announce

# The libraries take the first of these that a repository has. An index lists the real files.
_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.safetensors",
    "adapter_model.bin",
    "open_clip_model.safetensors",
    "open_clip_pytorch_model.bin",
)
_SETTINGS = (
    "config.json",
    "tokenizer_config.json",
    "preprocessor_config.json",
    "tokenizer.json",
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "spiece.model",
)
_SECONDS_TO_ANSWER = 10  # As the hub's own client waits for a file's metadata.
_LONGEST_QUOTED_ERROR = 500  # In characters. Some errors list every architecture.


def announce_hub_download(
    name: str, revision: str | None, *, weights: bool = True, is_missing: bool = False
) -> None:
    """Say what loading a repository will fetch, unless it is a folder or in the cache.

    Args:
        weights: whether they are needed, or only its settings and its tokenizer.
        is_missing: whether the caller has found that the cache lacks some of them.
    """
    from huggingface_hub import constants

    if Path(name).is_dir() or constants.HF_HUB_OFFLINE:
        return
    what = name if weights else f"the settings of {name}"
    wanted = _WEIGHTS if weights else _SETTINGS
    # The library's own request comes next, and its error says more than this one's would.
    with suppress(Exception):
        if is_missing or not any(_is_cached(name, file, revision) for file in wanted):
            announce(f"Asking the Hugging Face hub for {what}, to download it.")
        elif not weights:
            return
        # Cached weights are fetched again if the repository has replaced them.
        files = _weights_files(name, revision) if weights else _found(name, revision, wanted)
        blobs = Path(constants.HF_HUB_CACHE, f"models--{name.replace('/', '--')}", "blobs")
        sizes = [
            about.size
            for file, about in files
            if not (_is_cached(name, file, about.commit_hash) or (blobs / about.etag).is_file())
        ]
        if sizes:
            _announce(what, sum(sizes), constants.HF_HUB_CACHE)


def announce_torch_download(name: str, url: str, size: int | None = None) -> None:
    """The same for a file that ``torch.hub`` fetches. Its server is asked for an unknown size."""
    folder = Path(torch.hub.get_dir(), "checkpoints")
    if (folder / Path(urlparse(url).path).name).is_file():
        return
    if size is None:
        announce(f"Asking {urlparse(url).hostname} for {name}, to download it.")
        request = urllib.request.Request(url, method="HEAD")
        with suppress(OSError), urllib.request.urlopen(request, timeout=_SECONDS_TO_ANSWER) as head:
            size = int(head.headers.get("Content-Length", 0))
    if size:
        _announce(name, size, str(folder))


def _announce(what: str, size: int, folder: str) -> None:
    announce(f"Downloading {what} ({decimal(size)}) to {folder}.")


def _is_cached(name: str, file: str, revision: str | None) -> bool:
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(name, file, revision=revision), str)


def _found(name: str, revision: str | None, files: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Those of ``files`` that the repository has, each with its size, hash and commit."""
    from huggingface_hub import get_hf_file_metadata, hf_hub_url
    from huggingface_hub.errors import EntryNotFoundError

    for file in files:
        with suppress(EntryNotFoundError):
            url = hf_hub_url(name, file, revision=revision)
            yield file, get_hf_file_metadata(url, timeout=_SECONDS_TO_ANSWER)


def _weights_files(name: str, revision: str | None) -> Iterable[tuple[str, Any]]:
    from huggingface_hub import hf_hub_download

    for file, about in _found(name, revision, _WEIGHTS):
        if not file.endswith(".index.json"):
            return [(file, about)]
        index = json.loads(Path(hf_hub_download(name, file, revision=revision)).read_bytes())
        return _found(name, revision, sorted(set(index["weight_map"].values())))
    return []


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Let a library unpickle tensors alone, and pass on why it cannot load the model ``name``."""
    try:
        # Not every release of every library asks PyTorch for that. This overrides what it asks.
        with patch.dict(os.environ, TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"):
            os.environ.pop("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", None)
            yield
    except ConceptLensError:
        raise
    except Exception as error:
        # A hub's refusal is wrapped in an error that blames the connection.
        cause: BaseException | None = error
        while cause and not hasattr(cause, "response"):
            cause = cause.__cause__
        cause = cause or error
        problem = f"{type(cause).__name__}: {textwrap.shorten(str(cause), _LONGEST_QUOTED_ERROR)}"
        # The libraries' own remedies for these two name arguments that the user cannot reach.
        if "trust_remote_code" in str(error):
            problem = "It needs its repository's code. If you trust that, pass --trust-remote-code."
        elif "weights_only" in str(error):
            problem = (
                "Its checkpoint contains more than tensors and could run code. Use safetensors."
            )
        raise ConceptLensError(f"Cannot load {name}. {problem}") from error


@contextmanager
def quiet_transformers() -> Iterator[ModuleType]:
    """The library, without its load reports: what matters in them is raised as an error here."""
    transformers = import_extra("transformers", extra="hub", purpose="A Hugging Face model")
    logging = transformers.logging
    verbosity = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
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
