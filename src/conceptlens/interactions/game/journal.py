"""The scores of one game, kept batch by batch as they come."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from conceptlens.core.notes import Note, collecting, pass_on
from conceptlens.core.stored_notes import decode_note, encode_note

SCORE_TYPE = np.dtype("<f8")  # Little-endian everywhere, so that a cache can change machines.


class BatchStore(Protocol):
    """The part of a ``GameStore`` that keeps batches."""

    def batches(self, key: str) -> list[bytes]: ...
    def add(self, key: str, content: bytes) -> int: ...
    def drop(self, number: int) -> None: ...


@dataclass(frozen=True)
class Record:
    """One batch of a game. Stored, it is a line of JSON, then the scores, then the masks.

    Attributes:
        run: names the run that began the game. All the games of a run are of one model.
        ends: the game's, when it began.
        score, path, notes: the game's, when the batch was scored.
        masks: ``(m, ⌈width / 8⌉)``, packed into bits.
    """

    run: str
    ends: list[float]
    score: str
    path: str
    notes: list[Note]
    width: int
    scores: np.ndarray
    masks: np.ndarray

    def __bytes__(self) -> bytes:
        notes = [encode_note(note) for note in self.notes]
        head = json.dumps([self.run, self.ends, self.score, self.path, notes, self.width])
        return (
            f"{head}\n".encode() + self.scores.astype(SCORE_TYPE).tobytes() + self.masks.tobytes()
        )

    @classmethod
    def read(cls, content: bytes) -> Self:
        head, _, body = content.partition(b"\n")
        run, ends, score, path, notes, width = json.loads(head)
        notes = [decode_note(stored) for stored in notes]
        mask_bytes = math.ceil(width / 8)
        count = len(body) // (SCORE_TYPE.itemsize + mask_bytes)
        scores = np.frombuffer(body, SCORE_TYPE, count)
        masks = np.frombuffer(body[scores.nbytes :], np.uint8).reshape(count, mask_bytes)
        return cls(run, ends, score, path, notes, width, scores, masks)


class Journal:
    """Gives a game the scores in its ``earlier`` records, and adds its new ones to them."""

    def __init__(
        self, store: BatchStore, key: str, run: str, ends: list[float], earlier: list[Record]
    ) -> None:
        self._store = store
        self._key = key
        self._run = run
        self._ends = ends
        self._notes = dict.fromkeys(note for record in earlier for note in record.notes)
        self._added: dict[int, Record] = {}
        # By the score's name, since an averaged game may have to give up the log-odds part-way.
        names = {record.score for record in earlier}
        self._kept = {name: _indexed([r for r in earlier if r.score == name]) for name in names}
        self._width = earlier[0].width if earlier else 0

    def known(self, masks: np.ndarray, score: str) -> np.ndarray:
        """The scores of boolean ``masks`` ``(m, n)``, with NaN for those that are not kept."""
        if score not in self._kept:
            return np.full(len(masks), np.nan)
        kept, scores = self._kept[score]
        wanted = _sortable(np.packbits(masks, axis=1))
        places = np.searchsorted(kept, wanted).clip(max=len(kept) - 1)
        return np.where(kept[places] == wanted, scores[places], np.nan)

    def sample(self, count: int, score: str, rng: np.random.Generator) -> np.ndarray:
        """Up to ``count`` of the kept masks, as booleans."""
        kept = self._kept[score][0]
        drawn = kept[rng.choice(len(kept), min(count, len(kept)), replace=False)]
        bits = drawn.view(np.uint8).reshape(len(drawn), -1)
        return np.unpackbits(bits, axis=1, count=self._width).astype(bool)

    def add(self, masks: np.ndarray, scores: np.ndarray, score: str, path: str) -> None:
        record = Record(
            run=self._run,
            ends=self._ends,
            score=score,
            path=path,
            notes=list(self._notes),
            width=masks.shape[1],
            scores=scores,
            masks=np.packbits(masks, axis=1),
        )
        number = self._store.add(self._key, bytes(record))
        self._added[number] = record

    def retract(self) -> None:
        """Drop what this ``scoring`` has added, since its evaluator proved wrong."""
        while self._added:
            self._store.drop(self._added.popitem()[0])

    @contextmanager
    def scoring(self) -> Iterator[None]:
        """What is noted of the scores is kept with them, and said again when they are used."""
        self._added.clear()
        try:
            with collecting(self._notes):
                yield
            last = next(reversed(self._added.values()), None)
            if last and last.notes != list(self._notes):  # The final check has noted something.
                self._store.add(self._key, bytes(replace(last, notes=list(self._notes))))
        finally:
            pass_on(self._notes)


def _indexed(records: list[Record]) -> tuple[np.ndarray, np.ndarray]:
    """The records' masks in order, each with its latest score."""
    masks = _sortable(np.concatenate([record.masks for record in reversed(records)]))
    masks, first = np.unique(masks, return_index=True)
    return masks, np.concatenate([record.scores for record in reversed(records)])[first]


def _sortable(packed: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(packed).view(f"S{packed.shape[1]}").ravel()
