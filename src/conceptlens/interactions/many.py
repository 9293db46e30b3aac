"""``explain_many``: what does the model rely on across inputs?"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import collecting, with_notes
from conceptlens.core.progress import Advance, track
from conceptlens.core.text import listed, unique_names
from conceptlens.inputs import references
from conceptlens.inputs.baselines import needs_rows
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.kinds.base import InnerPlayers, Masker
from conceptlens.inputs.types import BaselineLike, Inputs, PlayersLike, Tokenizer
from conceptlens.interactions.evaluators.convolutions import SharedConvolutions
from conceptlens.interactions.evaluators.packed import pack
from conceptlens.interactions.explanation import Explanation
from conceptlens.interactions.model_game import ModelGame
from conceptlens.interactions.options import Options
from conceptlens.interactions.preflight import Preflight
from conceptlens.interactions.recurrence import Explanations
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score, Scorer, Target
from conceptlens.readers.bundle import Model


@with_notes
def explain_many(
    model: Model,
    inputs: Inputs,
    *,
    players: PlayersLike | None = None,
    baseline: BaselineLike | None = None,
    reference: Inputs | None = None,
    target: Target | None = None,
    against: Target | None = None,
    score: Score | None = None,
    method: str = "auto",
    max_concepts: int = 30,
    budget: int | None = None,
    path: str = "auto",
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Explanations:
    """Explain many predictions, and find the concepts that recur among them.

    ``inputs`` is a table, an array or tensor with the samples along axis 0, a list of what
    ``explain`` takes, a dataset or a loader, a folder of images, a table's file, or a text file
    with a sentence on each line. The options are those of ``explain``; ``budget`` is for each
    input, and images default to a 3 × 4 grid.
    """
    options = Options(
        players=players,
        baseline=baseline,
        target=target,
        against=against,
        score=score,
        method=method,
        max_concepts=max_concepts,
        budget=budget,
        path=path,
        seed=seed,
    )
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    examples = Examples(network, inputs, name="the inputs", seed=seed, itemised=True)
    labels = unique_names(map(examples.title, range(len(examples))))
    if isinstance(players, InnerPlayers):
        settled = players._settled_baseline(network, baseline, reference)
        options, reference = replace(options, baseline=settled), None
    with _naming(labels[0]):
        first = examples.given(0)
        reference = references.loaded(reference, first, network, whole=needs_rows(baseline))
        options = replace(options, rare_means=references.rare_means(reference))
        reference = references.condensed(reference, first, network.bundle, baseline)
    preflight = Preflight(
        replace(options, reference=reference), labels, examples, progress=progress
    )
    options = preflight.options
    opposites: tuple[str, ...] | None = None

    def explain_rows(asked: Options, rows: list[int]) -> Iterator[Explanation]:
        nonlocal opposites
        for some in preflight.groups(rows):
            names = [labels[k] for k in some]
            maskers = [
                preflight.maskers.get(k) or asked.masker(network, examples.given(k)) for k in some
            ]
            games = list(_games(asked, network, names, maskers, advance))
            opposites = _opposites(games[0][0].scorer)
            for name, (game, notes) in zip(names, games, strict=True):
                with _naming(name):
                    found = asked.answer(game)
                yield replace(found, notes=(*found.notes, *notes))

    with network.running(), track("Masked inputs", preflight.cost, enabled=progress) as advance:
        found = list(explain_rows(options, list(range(len(examples)))))
        if len({each.score for each in found}) > 1:
            # Some log-odds were infinite, and effects can only be averaged on one scale.
            again = [k for k, each in enumerate(found) if each.score != "probability"]
            redone = explain_rows(replace(options, score="probability"), again)
            for k, each in zip(again, redone, strict=True):
                found[k] = each
    return Explanations(
        explanations=tuple(found),
        names=labels,
        opposites=opposites,
        notes=(*preflight.notes, *_notes(labels, found)),
    )


@contextmanager
def _naming(label: str) -> Iterator[None]:
    try:
        yield
    except ConceptLensError as error:
        raise ConceptLensError(f"Cannot explain “{label}”: {error}") from error


def _notes(labels: tuple[str, ...], found: list[Explanation]) -> Iterator[str]:
    """Each note once, with the inputs that it concerns unless it concerns them all."""
    concerned: dict[str, list[str]] = {}
    for label, each in zip(labels, found, strict=True):
        for note in each.notes:
            concerned.setdefault(note, []).append(f"“{label}”")
    for note, names in concerned.items():
        yield note if len(names) == len(found) else f"{listed(names, limit=3)}: {note}"


def _games(
    options: Options, network: Network, labels: list[str], maskers: list[Masker], advance: Advance
) -> Iterator[tuple[ModelGame, dict[str, None]]]:
    """The model sees every input here, so one that it refuses is found before the long work."""

    def runs_plainly(masker: Masker) -> bool:
        return not SharedConvolutions(network, masker).could_share(
            options.cost(masker), options.path
        )

    pack(network, [each for each in maskers if options.is_exact(each) and runs_plainly(each)])
    for label, masker in zip(labels, maskers, strict=True):
        notes: dict[str, None] = {}
        with _naming(label), collecting(notes):
            game = options.game(network, masker, advance)
        yield game, notes


def _opposites(scorer: Scorer) -> tuple[str, ...] | None:
    task = scorer.task
    if (
        task.count != 2
        or task.independent
        or scorer.against is not None
        or scorer.name not in ("log_odds", "probability", "margin")
    ):
        return None
    return None if task.lengthens else task.names or ("class 0", "class 1")
