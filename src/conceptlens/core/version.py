"""The versions that every result records."""

import sys

__version__ = "0.1.0"


def versions() -> dict[str, str]:
    """This package's version, and those of the loaded libraries that can change a number."""
    libraries = ("numpy", "torch", "sklearn", "transformers", "timm")
    found = {"conceptlens": __version__}
    for name in libraries:
        module = sys.modules.get(name)
        if module is not None:
            found[name] = str(module.__version__)
    return found
