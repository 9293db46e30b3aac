"""Data sets of Hugging Face on disk, opened by their own library."""

import json
import re
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import Any

from conceptlens.core.errors import ConceptLensError, import_extra
from conceptlens.readers.downloads import loading

_SAVED_FILES = ("dataset_dict.json", "state.json")  # One of them marks what save_to_disk wrote.
_SHARD = re.compile(r"(?P<split>\w+)-\d+-of-\d+.*\.parquet")  # As the hub names them.
# What a column means is lost if these are read as a plain table.
_TYPED_COLUMNS = {"ClassLabel", "Image"}


def open_hub_dataset(path: Path) -> Any | None:
    """The data set at a path, or its splits by their names. None if the path holds another thing.

    It is a folder that ``save_to_disk`` wrote, a copy of a repository of Parquet files, or one
    Parquet file whose schema names classes or holds images.
    """
    if path.is_file():
        return _from_parquet([path]) if _has_typed_columns(path) else None
    is_saved = any((path / name).is_file() for name in _SAVED_FILES)
    if is_saved and any([*path.glob("*.arrow"), *path.glob("*/*.arrow")]):
        with loading(str(path)):
            return _library().load_from_disk(str(path))
    shards = _shards_by_split(path)
    if not shards:
        return None
    return _library().DatasetDict({split: _from_parquet(files) for split, files in shards.items()})


def _library() -> ModuleType:
    return import_extra("datasets", extra="hub", purpose="A Hugging Face data set")


def _from_parquet(files: list[Path]) -> Any:
    with loading(str(files[0])):
        return _library().Dataset.from_parquet([str(file) for file in files])


def _has_typed_columns(file: Path) -> bool:
    if file.suffix.lower() != ".parquet":
        return False
    parquet = import_extra("pyarrow.parquet", extra="tables", purpose="Reading a Parquet file")
    with loading(str(file)):
        metadata = parquet.read_schema(file).metadata or {}
        described = json.loads(metadata.get(b"huggingface", "{}"))
        features = described.get("info", {}).get("features", {}).values()
    return any(isinstance(each, dict) and each.get("_type") in _TYPED_COLUMNS for each in features)


def _shards_by_split(folder: Path) -> dict[str, list[Path]]:
    shards = defaultdict(list)
    for file in sorted([*folder.glob("*.parquet"), *folder.glob("*/*.parquet")]):
        named = _SHARD.fullmatch(file.name)
        if named is not None:
            shards[named["split"]].append(file)
    places = sorted({file.parent for files in shards.values() for file in files})
    if len(places) > 1:
        raise ConceptLensError(
            f"{folder} holds several data sets, such as {places[0]} and {places[1]}. Give one."
        )
    return shards
