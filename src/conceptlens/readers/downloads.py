"""Calling the libraries that download and load published models."""

import os
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from unittest.mock import patch

from conceptlens.core.errors import ConceptLensError, import_extra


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
        problem = f"{type(cause).__name__}: {textwrap.shorten(str(cause), 500)}"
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
