"""``compare_baselines``: which concepts belong to the model, and which to the way of masking?"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import collecting, note_doubt, pass_on, with_notes
from conceptlens.core.progress import track
from conceptlens.core.text import listed, unique_names
from conceptlens.games.terms import InteractiveConcept, concept_sum, expanded, r_squared
from conceptlens.games.transform import every_coalition
from conceptlens.inputs.kinds.average import default_baseline
from conceptlens.inputs.kinds.base import Masker
from conceptlens.inputs.masking import references
from conceptlens.inputs.masking.baselines import needs_rows
from conceptlens.inputs.types import BaselineLike, Example, Inputs, PlayersLike, Tokenizer
from conceptlens.interactions.game.averaged_game import game_of
from conceptlens.interactions.single.comparison import BaselineComparison
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.interactions.single.long_text import is_auto, players_by_length
from conceptlens.interactions.single.options import Options
from conceptlens.interactions.single.wording import GOOD_FIDELITY, LISTED_PLAYERS
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score, Target
from conceptlens.network.tasks.base import CERTAIN
from conceptlens.readers.bundle import Model

# Each baseline costs a whole game, so no more than this many are compared unless they are given.
_MOST_DEFAULTS = 4
# Bounds the memory of the design matrix: 16 MB for 30 concepts.
_ROWS_AT_ONCE = 2**16
# A weight this small beside the largest is the rounding of least squares, and its sign is chance.
_NEGLIGIBLE_WEIGHT = 1e-10


@with_notes
def compare_baselines(
    model: Model,
    x: Example,
    *,
    baselines: Sequence[BaselineLike] | Mapping[str, BaselineLike] | None = None,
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
) -> BaselineComparison:
    """Explain ``x`` under the first baseline, and refit the same concepts under the others.

    This shows which concepts belong to the model, and which only to the way of masking. The other
    options are those of ``explain``, and ``budget`` is per baseline.

    Args:
        baselines: a list of two or more baselines, or a dictionary that names them. Without it,
            ``baseline`` (or the default one) is compared with the others that suit the input.

    Examples:
        >>> def model(rows):  # Masking b with -1 changes nothing, since b is squared.
        ...     return 2 * rows["a"] + rows["b"] ** 2
        >>> x = pd.Series({"a": 3.0, "b": 1.0})
        >>> compared = cl.compare_baselines(model, x, baselines=[0.0, -1.0])
        >>> compared.to_frame()[["concept", "verdict"]].values.tolist()
        [['a', 'keeps sign and size'], ['b', 'artefact of the baseline']]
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
    if is_auto(players):
        options = replace(options, players=players_by_length(network, [x]))
    if baselines is None:
        baseline = default_baseline(x, network, replace(options, reference=reference))
        options = replace(options, baseline=baseline)
    whole = _needs_reference_rows(x, baseline, baselines)
    options = replace(options, reference=references.loaded(reference, x, network, whole=whole))
    if baselines is None:
        named = _defaults(options, network, x)
    else:
        named = _given(options, network, x, baselines)
    first, *others = named.values()
    if any(masker.players != first.players for masker in others):
        raise ConceptLensError(
            "These baselines mask different players. Give baselines that mask the same arguments "
            "of the model."
        )
    total = options.cost(first) * len(named)
    with network.running(), track("Masked inputs", total, enabled=progress) as advance:
        game = options.game(network, first, advance)
        explanation = options.answer(game)
        masks, values, held_out = _masks_run(first, explanation)
        scorer = replace(game.scorer, name=explanation.score)
        games = [
            game_of(network, each, score=scorer, path=path, advance=advance) for each in others
        ]
        scores = [values, *(each(masks[:, each.masker.active]) for each in games)]
    if scorer.allows_certainty and np.abs(scores).max() >= CERTAIN:
        raise ConceptLensError(
            "Under some of the baselines the model gives probabilities of exactly 0 or 1, whose "
            'log-odds are infinite. Use score="probability".'
        )
    effects, fidelities = _refit(explanation.concepts, masks, np.column_stack(scores), held_out)
    pass_on(explanation.notes)
    _note_doubts(explanation, named, fidelities)
    other_evaluations = len(masks) * sum(each.inputs_a_mask for each in others)
    other_columns = ["concept", "verdict"]  # Of to_frame, in which each baseline is a column too.
    return BaselineComparison(
        explanation=explanation,
        baselines=unique_names([*other_columns, *named])[len(other_columns) :],
        effects=effects,
        fidelities=fidelities,
        evaluations=explanation.evaluations + other_evaluations,
    )


def _needs_reference_rows(x: Any, baseline: Any, baselines: Any) -> bool:
    """Whether any of the baselines needs more of the reference than its moments."""
    if baselines is None:
        # The mode is among the default alternatives for a vector alone.
        is_vector = isinstance(x, list) or getattr(x, "ndim", 0) == 1
        return is_vector or needs_rows(baseline)
    given = baselines.values() if isinstance(baselines, Mapping) else baselines
    return isinstance(given, Iterable) and any(map(needs_rows, given))


def _alternative(options: Options, network: Network, x: Any, baseline: Any) -> Masker:
    with collecting({}):  # The concepts are those of the first baseline, and so are the notes.
        return replace(options, baseline=baseline).masker(network, x)


def _given(options: Options, network: Network, x: Any, baselines: Any) -> dict[str, Masker]:
    if options.baseline is not None:
        raise ConceptLensError("Give baseline= or baselines=, not both.")
    if not isinstance(baselines, list | tuple | Mapping) or len(baselines) < 2:
        raise ConceptLensError("Give baselines= a list or a dictionary of at least two baselines.")
    given = list(baselines.values() if isinstance(baselines, Mapping) else baselines)
    maskers = [replace(options, baseline=given[0]).masker(network, x)]
    maskers += [_alternative(options, network, x, each) for each in given[1:]]
    described = [
        f"the value {each}" if isinstance(each, Real) and "given" in m.baseline else m.baseline
        for each, m in zip(given, maskers, strict=True)
    ]
    names = unique_names(baselines if isinstance(baselines, Mapping) else described)
    return dict(zip(names, maskers, strict=True))


def _defaults(options: Options, network: Network, x: Any) -> dict[str, Masker]:
    first = options.masker(network, x)
    named = {first.baseline: first}
    for candidate in first.alternatives:
        with suppress(ConceptLensError):  # Not every input has a reference, or a mask token.
            masker = _alternative(options, network, x, candidate)
            if not masker.inert.all():
                named.setdefault(masker.baseline, masker)
    if len(named) < 2:
        raise ConceptLensError(
            f"Only one baseline ({first.baseline}) suits this input, so there is nothing to "
            "compare. Give typical inputs as reference=, or your own baselines as baselines=."
        )
    return dict(list(named.items())[:_MOST_DEFAULTS])


def _masks_run(
    masker: Masker, explanation: Explanation
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    sampling = explanation.sampling
    if sampling is not None:
        return sampling.coalitions, sampling.values, sampling.held_out
    assert explanation.active_interactions is not None
    values = explanation.active_interactions.values
    return masker.with_inert(every_coalition(len(masker.active))), values, None


def _refit(
    concepts: tuple[InteractiveConcept, ...],
    masks: np.ndarray,
    scores: np.ndarray,
    held_out: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Least squares for each column of ``scores``.

    The two ends are not pinned, or whatever another baseline adds would be forced on these terms.
    """
    starts = np.cumsum([0, *(len(each.shares) or 1 for each in concepts)])[:-1]
    concepts = tuple(expanded(concepts))
    rows = np.arange(len(masks)) if held_out is None else np.flatnonzero(~held_out)
    centred = scores - scores[0]
    size = len(concepts) + 1
    gram = np.zeros((size, size))
    moments = np.zeros((size, scores.shape[1]))
    for part in np.array_split(rows, 1 + len(rows) // _ROWS_AT_ONCE):
        chunk = masks[part]
        design = np.column_stack([np.ones(len(part)), *(c.is_active(chunk) for c in concepts)])
        gram += design.T @ design
        moments += design.T @ centred[part]
    weights = np.linalg.lstsq(gram, moments, rcond=None)[0]
    weights[np.abs(weights) < _NEGLIGIBLE_WEIGHT * np.abs(weights).max()] = 0
    tested = slice(None) if held_out is None else held_out
    fidelities = []
    for (intercept, *effects), truth in zip(weights.T, centred[tested].T, strict=True):
        terms = [replace(c, effect=effect) for c, effect in zip(concepts, effects, strict=True)]
        fidelities.append(r_squared(truth, concept_sum(intercept, terms, masks[tested])))
    return np.add.reduceat(weights[1:], starts), np.array(fidelities)


def _note_doubts(first: Explanation, named: dict[str, Masker], fidelities: np.ndarray) -> None:
    used = sorted({k for each in first.concepts for k in each.indices})
    for (name, masker), fidelity in list(zip(named.items(), fidelities, strict=True))[1:]:
        same = [first.players[k] for k in used if masker.inert[k]]
        if same:
            note_doubt(
                f"Under {name}, masking changes nothing in {listed(same, limit=LISTED_PLAYERS)}, "
                "so that baseline cannot show their concepts."
            )
        if fidelity < GOOD_FIDELITY <= first.fidelity:
            note_doubt(
                f"Under {name}, these concepts fit poorly (R² = {fidelity:.2f}), so that baseline "
                "gives different concepts. Put it first in baselines= to see them."
            )
    if first.sampling is not None:
        note_doubt("Masks were sampled, so the verdict on a weak concept may be noise.")
