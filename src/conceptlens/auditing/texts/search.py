"""The concepts of each class of texts: themes, phrases, markup, and words of identity."""

import math
import re
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

import numpy as np

from conceptlens.auditing.candidates import MOST_IN_A_CLASS, Candidate, Search
from conceptlens.auditing.findings import CLASS_NAME, MARKUP, REMOVE, SWAP, Previews
from conceptlens.auditing.labelled import Labelled
from conceptlens.auditing.reliance import ClassTrials, Reliance, TriedEdit
from conceptlens.auditing.texts.counterparts import Identity, identities
from conceptlens.auditing.texts.themes import Themes
from conceptlens.auditing.texts.vocabulary import FEWEST, Phrase, Vocabulary
from conceptlens.auditing.texts.wording import as_written
from conceptlens.edits import terms
from conceptlens.edits.base import EDITED, PLAIN
from conceptlens.edits.kinds.delete import Delete
from conceptlens.edits.kinds.exchange import Exchange
from conceptlens.edits.kinds.insert import Insert
from conceptlens.edits.trial import paired_trial
from conceptlens.layers.naming import LayerSpec

PASSES_FOR_A_CLASS = 1800  # About what the counts below come to. They are judgements.
_TERMS = 150  # That go best with the class. A signature alone may take ten.
_WEIGHED = 100  # The phrases that those form, each of which is deleted
_WEIGHINGS = 6  # from this many texts.
_TRIED = 2 * MOST_IN_A_CLASS  # The heaviest themes, each of which is deleted
_DELETIONS = 32  # from this many texts. Words of identity are swapped in as many.
_ADDITIONS = 48  # Texts of other classes that a concept is added to.
_NAMED = 5  # The words in a theme's name.
_CUT_OFF = 0.5  # A text has a phrase of the concept, or it has none.
# One theme, although the embeddings put "nobody" and "never" far from "no".
_NEGATION = re.compile(r"no|not|never|no(?:body|thing|ne|where|r)|neither|cannot|\w*n['’]t")


@dataclass(frozen=True)
class _Theme:
    """Its phrases, the heaviest first, with the ``swap`` of words of identity."""

    phrases: list[Phrase]
    family: str | None = None
    swap: TriedEdit | None = None


class TextSearch(Search):
    """Proposes phrases from counts, weighs each by deleting it, and tests them in themes."""

    def __init__(self, data: Labelled, layer: LayerSpec | None) -> None:
        super().__init__(data, layer)
        self._vocabulary = Vocabulary(data.texts)
        self._themes = Themes(data.texts, list(dict.fromkeys(data.labels)))
        self._identity_words = {word for each in identities() for word in each.words}
        self.runner = data.runner()
        self.outputs = self.runner(data.examples)

    def candidates(self, target: int) -> list[Candidate]:
        trials = self.trials(target)
        neutral = self._neutral(self.outputs.scores[:, target])
        themes = self._heaviest_themes(trials) + self._identities[target]
        tried = [(theme, self._removal(theme, neutral, trials)) for theme in themes]

        def importance(pair: tuple[_Theme, TriedEdit]) -> float:
            theme, removal = pair
            return trials.importance(theme.swap or removal, self._holds(theme.phrases))

        tried.sort(key=importance, reverse=True)
        # Words of identity are always tested in full, since a rare one matters as much.
        kept = [pair for k, pair in enumerate(tried) if k < MOST_IN_A_CLASS or pair[0].swap]
        return [self._candidate(*pair, importance(pair), neutral, trials) for pair in kept]

    def _signals(self, trials: ClassTrials) -> list[np.ndarray]:
        """The labels, the model's log-odds, and what of those the labels do not explain.

        The last shows a word behind errors, even if it is spread evenly over the labels.
        """
        classes = self._data.classes
        odds = self.outputs.scores[:, trials.target]
        means = np.bincount(classes, odds) / np.bincount(classes).clip(min=1)
        signals = [trials.is_own.astype(float), odds, odds - means[classes]]
        if self.previous is not None:
            before = self.previous[:, trials.target]
            signals.append(odds / (odds.std() or 1) - before / (before.std() or 1))
        return signals

    def _heaviest_themes(self, trials: ClassTrials) -> list[_Theme]:
        proposed = self._vocabulary.phrases(self._signals(trials), _TERMS)
        others = (each for each in proposed if not self._is_of_identity(each))
        phrases = list(islice(others, _WEIGHED))
        if not phrases:
            return []
        drops = dict(zip(phrases, self._drops(phrases, trials.target), strict=True))

        def weight(members: list[Phrase]) -> float:
            """What deleting them all would do to their texts, if their drops add, × √share."""
            total = sum(drops[each] * len(each.rows) for each in members)
            holds = self._holds(members)
            return float(total / holds.sum() * math.sqrt(trials.share(holds)))

        phrases.sort(key=lambda each: -weight([each]))
        heavy = [each for each in phrases if drops[each] > 0] or phrases[:1]
        themes = []
        for side in (0, 1):
            on_side = [each for each in heavy if each.side == side]
            markup = [each for each in on_side if _is_markup(each)]
            negations = [each for each in on_side if all(map(_NEGATION.fullmatch, each.terms))]
            words = [each for each in on_side if each not in markup + negations]
            groups = self._themes.of([self._written(each)[0] for each in words])
            themes += [_Theme([words[k] for k in group]) for group in groups]
            themes += [_Theme(markup, MARKUP), _Theme(negations)]
        themes = [theme for theme in themes if theme.phrases]
        return sorted(themes, key=lambda theme: -weight(theme.phrases))[:_TRIED]

    def _is_of_identity(self, phrase: Phrase) -> bool:
        return len(phrase.terms) == 1 and not self._identity_words.isdisjoint(
            phrase.terms[0].split()
        )

    def _drops(self, phrases: list[Phrase], target: int) -> list[float]:
        """The mean fall in log-odds from deleting each phrase, with all in one run of the model."""
        rows = [self._spread(each.rows, _WEIGHINGS) for each in phrases]
        shortened = []
        for phrase, some in zip(phrases, rows, strict=True):
            shortened += _deletion([phrase]).version(EDITED, self._texts(some))
        drops = self.outputs.scores[np.concatenate(rows), target]
        drops = drops - self.runner(shortened).scores[:, target]
        ends = np.cumsum([len(some) for some in rows])
        return [float(part.mean()) for part in np.split(drops, ends[:-1])]

    @cached_property
    def _identities(self) -> dict[int, list[_Theme]]:
        """Each identity that recurs, under the class that swapping its words costs most."""
        targets = np.unique(self._data.classes)
        neutral = self._neutral(self._data.classes == targets[0])
        found = defaultdict(list)
        for identity in identities():
            phrases = self._phrases_of(identity)
            if not phrases:
                continue
            rows = self._data.drawn(_DELETIONS, "deletions", self._holds(phrases))
            edit = Exchange(identity.counterparts, neutral)
            trial = paired_trial(self.runner, edit, self._texts(rows), plain=self.outputs[rows])
            drops = trial.outputs[PLAIN].scores - trial.outputs[EDITED].scores
            target = int(targets[drops[:, targets].mean(axis=0).argmax()])
            reliance = Reliance(target, self.trials(target).gap, trial, away=True)
            if reliance.value > 0:
                swap = TriedEdit(SWAP, edit, rows, reliance)
                found[target].append(_Theme(phrases, identity.family, swap))
        return found

    def _phrases_of(self, identity: Identity) -> list[Phrase]:
        """Its words that recur, the commonest first."""
        found = [phrase for word in identity.words for phrase in self._vocabulary.as_phrases(word)]
        return sorted(found, key=lambda each: -len(each.rows))

    def _neutral(self, values: np.ndarray) -> tuple[str, ...]:
        words = self._vocabulary.neutral_words(values.astype(float))
        return tuple(word for word in words if word not in self._identity_words)

    def _removal(self, theme: _Theme, neutral: tuple[str, ...], trials: ClassTrials) -> TriedEdit:
        rows = self._data.drawn(_DELETIONS, "deletions", self._holds(theme.phrases))
        return trials.tried(REMOVE, _deletion(theme.phrases, neutral), rows)

    def _candidate(
        self,
        theme: _Theme,
        removal: TriedEdit,
        importance: float,
        neutral: tuple[str, ...],
        trials: ClassTrials,
    ) -> Candidate:
        main = theme.phrases[0]
        words, place = self._written(main)
        unrelated = [word for word in neutral if word not in main.terms] or ["the"]
        control = " ".join(unrelated[: len(words.split())])
        holds = self._holds(theme.phrases)
        addition = trials.adding(Insert(words, control, place, (main.side,)), _ADDITIONS, holds)
        names = list(dict.fromkeys(self._written(each)[0] for each in theme.phrases))
        family = theme.family
        if family is None and self._themes.is_close(
            names[:_NAMED], self._data.label_of(trials.target)
        ):
            family = CLASS_NAME
        return Candidate(
            kind="words",
            importance=importance,
            edits=(addition, removal, theme.swap) if theme.swap else (addition, removal),
            strengths=holds.astype(float),
            cut_off=_CUT_OFF,
            show=partial(self._shown, _deletion(theme.phrases)),
            names=tuple(dict.fromkeys([", ".join(names[:_NAMED]), *names])),
            family=family,
        )

    def _shown(self, deletion: Delete, rows: np.ndarray) -> Previews:
        texts = self._texts(rows)
        return self._data.previews(texts, deletion.version(EDITED, texts))

    def _written(self, phrase: Phrase) -> tuple[str, float]:
        texts = self._texts(self._spread(phrase.rows, 2 * FEWEST))
        return as_written(phrase.terms, [terms.sides_of(text)[phrase.side] for text in texts])

    def _holds(self, phrases: list[Phrase]) -> np.ndarray:
        holds = np.zeros(self._vocabulary.count, dtype=bool)
        holds[np.concatenate([each.rows for each in phrases])] = True
        return holds

    def _spread(self, rows: np.ndarray, count: int) -> np.ndarray:
        """Up to ``count`` of the rows, evenly spaced by class, so that each class has its share."""
        by_class = rows[np.argsort(self._data.classes[rows], kind="stable")]
        count = min(count, len(rows))
        return by_class[((np.arange(count) + 0.5) * len(rows) / count).astype(int)]

    def _texts(self, rows: np.ndarray) -> list[terms.Text]:
        return [self._data.texts[row] for row in rows.tolist()]


def _is_markup(phrase: Phrase) -> bool:
    text = " ".join(phrase.terms)
    rest = terms.MARKUP.sub("", text)
    return rest != text and not any(map(str.isalpha, rest))


def _deletion(phrases: list[Phrase], neutral: tuple[str, ...] = ()) -> Delete:
    own = {term for each in phrases for term in each.terms}
    return Delete(
        phrases=tuple(dict.fromkeys(each.terms for each in phrases)),
        neutral=tuple(word for word in neutral if word not in own),
        sides=tuple(sorted({each.side for each in phrases})),
    )
