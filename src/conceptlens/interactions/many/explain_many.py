"""``explain_many``: what does the model rely on across inputs?"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import pandas as pd
import torch
from numpy.typing import ArrayLike

from conceptlens.core.arrays import to_numpy
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.files import PathLike, shareable
from conceptlens.core.notes import Note, Notes, collecting, note_doubt, pass_on, with_notes
from conceptlens.core.progress import track
from conceptlens.core.text import by_cause, listed, unique_names
from conceptlens.inputs.examples import Examples
from conceptlens.inputs.kinds.base import InnerPlayers
from conceptlens.inputs.kinds.row import NO_VALUE
from conceptlens.inputs.masking import references
from conceptlens.inputs.masking.baselines import is_average, needs_rows
from conceptlens.inputs.types import BaselineLike, Inputs, PlayersLike, Tokenizer
from conceptlens.interactions.cache.cache import how_to_resume, resumable
from conceptlens.interactions.cluster import connected
from conceptlens.interactions.game.averaged_game import AveragedGame
from conceptlens.interactions.many.explanations import Explanations
from conceptlens.interactions.many.gap import lined_up
from conceptlens.interactions.many.preflight import Preflight
from conceptlens.interactions.many.worklist import Worklist, opposites_of
from conceptlens.interactions.single.by_trees import explain_by_trees
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.interactions.single.long_text import is_auto, players_by_length
from conceptlens.interactions.single.options import Options, announce_calls
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score, Target
from conceptlens.readers.bundle import Model
from conceptlens.readers.inspection import estimator_of
from conceptlens.readers.trees.libraries import has_trees

if TYPE_CHECKING:
    from distributed import Client

# So that a thousand different errors do not bury the result. All are kept in its ``failed``.
_NOTED_CAUSES = 10


@with_notes
def explain_many(
    model: Model,
    inputs: Inputs,
    *,
    groups: ArrayLike | None = None,
    players: PlayersLike | None = None,
    baseline: BaselineLike | None = None,
    reference: Inputs | None = None,
    target: Target | None = None,
    against: Target | None = None,
    score: Score | None = None,
    method: str = "auto",
    max_concepts: int = 30,
    budget: int | None = None,
    cache: PathLike | None = None,
    client: Client | str | None = None,
    path: str = "auto",
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Explanations:
    """Explain many predictions, and find the concepts that recur among them.

    The other options are those of ``explain``. ``budget`` is per input, and images default to a
    3 × 4 grid. An input on which the model fails is left out, and named in the result's ``failed``.

    Args:
        inputs: a table, an array or tensor with the samples along axis 0, a list of what
            ``explain`` takes, a dataset or a loader, a folder of images, a table's file, or a text
            file with one sentence per line.
        groups: one of two values for each input, as ``Explanations.gap`` takes them. The summary
            and the report then show the gap between the two groups.
        client: a ``distributed.Client`` or a scheduler's address, to run on a Dask cluster.

    Examples:
        >>> def model(rows):
        ...     return 3 * rows["rain"] * rows["cold"] + rows["wind"]
        >>> days = pd.DataFrame({"rain": [1.0, 1.0, 0.0], "cold": 1.0, "wind": 1.0})
        >>> many = cl.explain_many(model, days, baseline="zero")
        >>> many.to_frame()[["concept", "found"]].values.tolist()  # It rains on two days.
        [['rain AND cold', 2], ['wind', 3]]
    """
    options = Options(
        players=players,
        baseline=baseline,
        reference=reference,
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
    # Groups that do not fit are refused before the long work.
    given_groups = None if groups is None else lined_up(groups, labels)
    if is_auto(players):
        each_input = map(examples.given, range(len(examples)))
        options = replace(options, players=players_by_length(network, each_input))
    options = options.for_inputs(network, examples.given(0), len(examples))
    result = _explained(examples, labels, options, cache, client, progress=progress)
    if given_groups is None:
        return result
    return _with_groups(result, given_groups, getattr(groups, "name", None))


def _with_shared_reference(options: Options, examples: Examples) -> Options:
    """Read the reference once, and keep only what the baseline needs of it."""
    network = examples.network
    first = examples.given(0)
    is_whole = needs_rows(options.baseline)
    reference = references.loaded(options.reference, first, network, whole=is_whole)
    return replace(
        options,
        rare_means=references.rare_means(reference),
        reference=references.condensed(reference, first, network.bundle, options.baseline),
    )


@with_notes
def _explained(
    examples: Examples,
    labels: tuple[str, ...],
    options: Options,
    cache: PathLike | None,
    client: Client | str | None,
    *,
    progress: bool,
) -> Explanations:
    network = examples.network
    if isinstance(options.players, InnerPlayers):
        settled = options.players._settled_baseline(network, options.baseline, options.reference)
        options = replace(options, baseline=settled, reference=None)
    try:
        options = _with_shared_reference(options, examples)
    except ConceptLensError as error:
        raise ConceptLensError(f"Cannot explain “{labels[0]}”: {error}") from error
    by_trees = _by_trees(examples, labels, options, progress=progress)
    if by_trees is not None:
        return by_trees
    preflight = Preflight(options, labels, examples, progress=progress)
    if any(each.masker.is_paid for each in preflight.maskers.values()):
        announce_calls(network, preflight.cost, progress=progress)
    with (
        resumable(cache, network, options.score) as kept,
        connected(client) as cluster,
        network.running(),
        track("Masked inputs", preflight.cost, enabled=progress) as advance,
    ):
        work = Worklist(examples, preflight, kept, cluster, advance)
        work.explain(preflight.options, list(range(len(examples))))
        scores = {row: each.explanation.score for row, each in work.found.items()}
        if len(set(scores.values())) > 1:
            # Some log-odds were infinite, and effects can only be averaged on one scale.
            again = sorted(row for row, score in scores.items() if score != "probability")
            work.explain(replace(preflight.options, score="probability"), again)
    return _gathered(work, labels, cache)


def _by_trees(
    examples: Examples, labels: tuple[str, ...], options: Options, *, progress: bool
) -> Explanations | None:
    """All the rows of a table at once, if they can be read off a tree model's leaves."""
    network = examples.network
    if not is_average(options.baseline) or not has_trees(estimator_of(network.bundle.model)):
        return None
    notes: Notes = {}
    with suppress(ConceptLensError), network.running():  # One by one, the row at fault is named.
        with collecting(notes):
            masker = options.masker(network, examples.given(len(examples) - 1))
            game = options.game(network, masker, lambda steps: None)
        if not isinstance(game, AveragedGame) or not options.reads_trees(network, masker):
            return None
        rows = examples.as_inputs()
        if isinstance(rows, list) and isinstance(rows[0], pd.DataFrame):
            rows = pd.concat(rows)
        with track("Rows", len(examples), enabled=progress) as advance:
            found = explain_by_trees(
                game,
                pd.DataFrame(to_numpy(rows) if torch.is_tensor(rows) else rows),
                is_target_given=options.target is not None,
                advance=advance,
                limit=options.max_concepts,
                seed=options.seed,
            )
        if found is not None:
            pass_on(note for note in notes if not note.startswith(NO_VALUE))
            return Explanations(
                explanations=(*found,), names=labels, opposites=opposites_of(game.scorer)
            )
    return None


def _with_groups(result: Explanations, groups: tuple[str, ...], column: object) -> Explanations:
    """If the gap cannot be had after all, the explanations are still kept."""
    try:
        result.gap(groups)
    except ConceptLensError as error:
        note_doubt(f"There is no gap to show. {error}")
        return result
    result = replace(result, groups=result._lined_up(groups))
    return result if column is None else replace(result, grouped_by=str(column))


def _gathered(work: Worklist, labels: tuple[str, ...], cache: PathLike | None) -> Explanations:
    if not work.found and work.first_error:
        row, error = work.first_error
        message = f"Cannot explain “{labels[row]}”: {error}"
        if len(labels) > 1:
            message += " No other input that was tried could be explained either."
        if cache is not None:
            message += f" {how_to_resume(cache)}"
        raise ConceptLensError(message) from error
    rows = sorted(work.found)
    found = [work.found[k].explanation for k in rows]
    names = tuple(labels[k] for k in rows)
    failed = tuple((row, labels[row], cause) for row, cause in sorted(work.causes.items()))
    for line in by_cause((name, cause) for _, name, cause in failed)[:_NOTED_CAUSES]:
        note_doubt(f"No explanation for {line}")
    if failed and (cache is not None or work.stopped):
        note_doubt(how_to_resume(cache and shareable(cache)))
    _pass_on_notes(names, found)
    return Explanations(
        explanations=tuple(found),
        names=names,
        opposites=work.found[rows[-1]].opposites,
        failed=failed,
    )


def _pass_on_notes(labels: tuple[str, ...], found: list[Explanation]) -> None:
    """Each note once, with the inputs that it concerns unless it concerns them all."""
    concerned: dict[Note, list[str]] = {}
    for label, each in zip(labels, found, strict=True):
        for note in each.notes:
            concerned.setdefault(note, []).append(f"“{label}”")
    for note, names in concerned.items():
        concerns_all = len(names) == len(found)
        pass_on([note], prefix="" if concerns_all else f"{listed(names, limit=3)}: ")
