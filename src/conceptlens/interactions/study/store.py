"""Finished games, kept in SQLite by their model so that a killed run loses and repeats none."""

import hashlib
import itertools
import sqlite3
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import torch

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.files import PathLike
from conceptlens.core.notes import note
from conceptlens.core.seeding import generator
from conceptlens.interactions.model_game import ModelGame
from conceptlens.interactions.study.protocol import Protocol, Sample
from conceptlens.network.network import Network
from conceptlens.readers.bundle import ModelBundle
from conceptlens.readers.inspection import estimator_of

_FILE = "games.sqlite"
# The checksums have a table of their own, since older caches have none and are still read.
_SCHEMA = """
    PRAGMA journal_mode = WAL;
    PRAGMA synchronous = NORMAL;
    CREATE TABLE IF NOT EXISTS games_1 (key TEXT PRIMARY KEY, scores BLOB NOT NULL);
    CREATE TABLE IF NOT EXISTS checksums_1 (key TEXT PRIMARY KEY, crc INTEGER NOT NULL);
"""
_READ = "SELECT CAST(scores AS BLOB), crc FROM games_1 LEFT JOIN checksums_1 USING (key)"
_DAMAGE = (sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB)
_PROBES = 6


class GameStore:
    """Scores by key, in ``folder`` or else in a nameless file that goes when the store does."""

    def __init__(self, folder: PathLike | None) -> None:
        self._path = "" if folder is None else str(Path(folder) / _FILE)
        with self._explained():
            if folder is not None:
                Path(folder).mkdir(parents=True, exist_ok=True)
            if not self._opens_whole():
                self.close()
                Path(self._path).replace(f"{self._path}.damaged")
                note(f"{self._path} was damaged. It was set aside, and its games played again.")
                self._opens_whole()

    def __contains__(self, key: str) -> bool:
        return self._fetch("SELECT 1 FROM games_1 WHERE key = ?", key) is not None

    def get(self, key: str, count: int) -> np.ndarray | None:
        """The ``count`` scores under ``key``, or None if they are absent or damaged."""
        content, crc = self._fetch(f"{_READ} WHERE key = ?", key) or (b"", None)
        if len(content) != 8 * count or crc not in (None, zlib.crc32(content)):
            return None
        scores = np.frombuffer(content, "<f8")
        return scores if np.isfinite(scores).all() else None

    def __setitem__(self, key: str, scores: np.ndarray) -> None:
        content = scores.astype("<f8").tobytes()
        self._fetch("INSERT OR REPLACE INTO checksums_1 VALUES (?, ?)", key, zlib.crc32(content))
        self._fetch("INSERT OR REPLACE INTO games_1 VALUES (?, ?)", key, content)

    def close(self) -> None:
        self._database.close()

    def _opens_whole(self) -> bool:
        self._database = sqlite3.connect(self._path, timeout=60, isolation_level=None)
        try:
            self._database.executescript(f"{_SCHEMA} {_READ} LIMIT 1;")
            return self._database.execute("PRAGMA integrity_check(1)").fetchone() == ("ok",)
        except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
            # A locked or unwritable file is sound. An error's low byte is its kind.
            if getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT) & 0xFF not in _DAMAGE:
                raise
            return False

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


def has_weights(bundle: ModelBundle) -> bool:
    """Whether the model's state can be read, so that its games can be kept between runs."""
    return isinstance(bundle.model, torch.nn.Module) or estimator_of(bundle.model) is bundle.model


def identify(
    network: Network, protocol: Protocol, first: Sample, store: GameStore
) -> tuple[str, float]:
    """A key for the model and its score, and the machine epsilon of its output.

    Equal weights can sit in changed code, so the key also depends on a few real scores.
    """
    with network.running():
        game = ModelGame(
            network, first.masker, target=first.target, score=protocol.score, path="plain"
        )
        probed = game(generator(0, "probes").random((_PROBES, len(game.players))) < 0.5)
    scores, precision = np.concatenate([game.ends, probed]), game.scorer.task.precision
    if not has_weights(network.bundle):
        return uuid.uuid4().hex, precision
    score = getattr(protocol.score, "__qualname__", protocol.score)
    state = key_of(_state(network), network.bundle.normalisation, score, first.digest)
    # Another processor or batch size changes the last digits, and must not count as a change.
    tolerance = 64 * precision * np.abs(scores).max()
    keys = (key_of(state, variant) for variant in itertools.count())
    while (key := next(keys)) in store:
        # Where these scores are damaged, nothing says whose the games are, so they are passed over.
        stored = store.get(key, len(scores))
        if stored is not None and np.abs(stored - scores).max() <= tolerance:
            return key, precision
    store[key] = scores
    return key, precision


def _state(network: Network) -> str:
    if network.module is None:
        return str(joblib.hash(network.bundle.model, hash_name="sha1"))
    digest = hashlib.sha256()
    for name, part in network.module.named_modules():
        settings = {key: value for key, value in vars(part).items() if _is_setting(key, value)}
        digest.update(ascii((name, type(part).__qualname__, sorted(settings.items()))).encode())
        own = [*part.named_parameters(recurse=False), *part.named_buffers(recurse=False)]
        for key, tensor in own:
            digest.update(f"{key}{tensor.dtype}{tuple(tensor.shape)}".encode())
            flat = tensor.detach().cpu().contiguous().reshape(-1)
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _is_setting(key: str, value: Any) -> bool:
    if isinstance(value, tuple):
        return all(_is_setting(key, item) for item in value)
    return key != "training" and isinstance(value, int | float | str)
