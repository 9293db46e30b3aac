"""Scores kept in SQLite, so that a killed run loses and repeats none."""

import os
import sqlite3
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.files import PathLike, shareable
from conceptlens.core.notes import note_assumption
from conceptlens.interactions.game.journal import SCORE_TYPE

_FILE = "games.sqlite"
_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS batches_1 (key TEXT, content BLOB, crc INTEGER);
    CREATE INDEX IF NOT EXISTS batches_by_key_1 ON batches_1 (key);
"""
# Another run may be writing to the same folder. A judgement: far longer than any one write.
_SECONDS_TO_WAIT_FOR_A_LOCK = 60
_DAMAGE = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_READ_BATCHES = "SELECT CAST(content AS BLOB), crc FROM batches_1"


class StoreFailure(ConceptLensError):
    """The store cannot be read or written."""


class GameStore:
    """Scores by key, in ``folder`` or else in a nameless file that goes when the store does.

    A study keeps each game as one batch. An explanation keeps each batch as it is scored.
    """

    def __init__(self, folder: PathLike | None) -> None:
        if not isinstance(folder, str | os.PathLike | None):
            raise ConceptLensError(f"cache is {folder!r}. Give the path of a folder.")
        self._path = "" if folder is None else str(Path(folder) / _FILE)
        with self._explained():
            if folder is not None:
                Path(folder).mkdir(parents=True, exist_ok=True)
            if not self._opens_whole():
                self.close()
                Path(self._path).replace(f"{self._path}.damaged")
                name = shareable(self._path)
                note_assumption(f"{name} was damaged, so it was set aside and a new cache started.")
                self._opens_whole()

    def get(self, key: str, count: int) -> np.ndarray | None:
        """The ``count`` scores under ``key``, or None if they are absent or damaged."""
        size = count * SCORE_TYPE.itemsize
        whole = [content for content in self.batches(key) if len(content) == size]
        return np.frombuffer(whole[-1], SCORE_TYPE) if whole else None

    def __setitem__(self, key: str, scores: np.ndarray) -> None:
        self.add(key, scores.astype(SCORE_TYPE).tobytes())

    def batches(self, key: str) -> list[bytes]:
        """The undamaged batches under ``key``, oldest first."""
        with self._explained():
            rows = self._database.execute(f"{_READ_BATCHES} WHERE key = ? ORDER BY rowid", (key,))
            return [each for each, crc in rows if each and crc == zlib.crc32(key.encode() + each)]

    def add(self, key: str, content: bytes) -> int:
        """Keep one more batch under ``key``, and give the number by which to ``drop`` it."""
        row = key, content, zlib.crc32(key.encode() + content)
        with self._explained():
            added = self._database.execute("INSERT INTO batches_1 VALUES (?, ?, ?)", row)
            return added.lastrowid or 0

    def drop(self, number: int) -> None:
        with self._explained():
            self._database.execute("DELETE FROM batches_1 WHERE rowid = ?", (number,))

    def close(self) -> None:
        self._database.close()

    def _opens_whole(self) -> bool:
        # The garbage collector may close the store from any thread.
        self._database = sqlite3.connect(
            self._path,
            timeout=_SECONDS_TO_WAIT_FOR_A_LOCK,
            isolation_level=None,
            check_same_thread=False,
        )
        try:
            self._database.executescript(f"{_SCHEMA} {_READ_BATCHES} LIMIT 1;")
            return self._database.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            # A locked or unwritable file is sound. An error's low byte is its kind.
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _DAMAGE:
                raise
            return False

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (OSError, sqlite3.Error) as error:
            raise StoreFailure(
                f"Cannot keep scores in {self._path or 'a temporary file'}: {error}. Give cache= "
                "(--cache) a writable folder with free space. Scores stored so far are kept."
            ) from error
