"""From the class that a user names to the index of an output."""

from numbers import Integral

from conceptlens.core.errors import ConceptLensError, suggest
from conceptlens.core.text import decoded
from conceptlens.readers.bundle import ModelBundle

Target = int | str


def class_names(bundle: ModelBundle, classes: int) -> tuple[str, ...] | None:
    """The bundle's class names, if there is one for each output."""
    names = bundle.class_names
    return names if names is not None and len(names) == classes else None


def class_index(target: Target, bundle: ModelBundle, classes: int) -> int:
    """Resolve a label or an index. An estimator's own integer labels go before indices."""
    names = class_names(bundle, classes)
    if hasattr(target, "item"):
        target = target.item()
    if isinstance(target, str):
        target = decoded(target)
    labels = list(getattr(bundle.model, "classes_", ()))
    if len(labels) == classes and target in labels:
        return labels.index(target)
    if (
        isinstance(target, str)
        and names is not None
        and (index := _find_label(str(target), names)) is not None
    ):
        return index
    if isinstance(target, str) and target.strip().isdecimal():
        target = int(target)
    if isinstance(target, Integral) and 0 <= target < classes:
        return int(target)
    indices = f"Give an index from 0 to {classes - 1}"
    if names is None or not isinstance(target, str):
        reason = "the model has no class names" if isinstance(target, str) else "no such output"
        if isinstance(target, str) and bundle.class_names:
            reason = f"{len(bundle.class_names)} names were given for {classes} outputs"
        raise ConceptLensError(f"There is no class {target!r} ({reason}). {indices}.")
    synonyms = [synonym.strip() for name in names for synonym in name.split(",")]
    raise ConceptLensError(f"There is no class {target!r}. {suggest(target, synonyms)}")


def _find_label(label: str, names: tuple[str, ...]) -> int | None:
    def plain(name: str) -> str:
        return name.strip().casefold().replace("_", " ")

    for found in (
        [index for index, name in enumerate(names) if name == label],
        [index for index, name in enumerate(names) if plain(name) == plain(label)],
        [index for index, name in enumerate(names) if plain(label) in map(plain, name.split(","))],
    ):
        if len(found) > 1:
            options = " or ".join(f"{index} ({names[index]})" for index in found)
            raise ConceptLensError(f"Several classes are called {label!r}. Give {options}.")
        if found:
            return found[0]
    return None
