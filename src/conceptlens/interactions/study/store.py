"""Finished games, kept in SQLite so that a killed run loses and repeats none."""

import hashlib
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.files import PathLike

_FILE = "games.sqlite"
_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS games_1 (key TEXT PRIMARY KEY, scores BLOB NOT NULL);
"""


class GameStore:
    """Scores by key, in ``folder`` or else in a nameless file that goes when the store does."""

    def __init__(self, folder: PathLike | None) -> None:
        self._path = "" if folder is None else str(Path(folder) / _FILE)
        with self._explained():
            if folder is not None:
                Path(folder).mkdir(parents=True, exist_ok=True)
            self._database = sqlite3.connect(self._path, timeout=60, isolation_level=None)
            self._database.executescript(_SCHEMA)

    def __contains__(self, key: str) -> bool:
        return self._fetch("SELECT 1 FROM games_1 WHERE key = ?", key) is not None

    def __getitem__(self, key: str) -> np.ndarray:
        return np.frombuffer(self._fetch("SELECT scores FROM games_1 WHERE key = ?", key)[0], "<f8")

    def __setitem__(self, key: str, scores: np.ndarray) -> None:
        self._fetch(
            "INSERT OR REPLACE INTO games_1 VALUES (?, ?)", key, scores.astype("<f8").tobytes()
        )

    def close(self) -> None:
        self._database.close()

    def _fetch(self, statement: str, *values: object) -> Any:
        with self._explained():
            return self._database.execute(statement, values).fetchone()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise ConceptLensError(
                f"Cannot keep games in {self._path or 'a temporary file'}: {error}. Give cache= "
                "(--cache) a writable folder with free space; games stored so far are kept."
            ) from error


def key_of(*parts: object) -> str:
    """One key from the parts' text."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()
