"""``concept_interactions``: how do human concepts combine in one prediction?"""

from typing import Any

from conceptlens.core.notes import with_notes
from conceptlens.directions.concepts import Concepts
from conceptlens.interactions.explain import explain
from conceptlens.interactions.explanation import Explanation
from conceptlens.interplay.players import ConceptPlayers
from conceptlens.network.network import Network
from conceptlens.network.tasks import Score, Target


@with_notes
def concept_interactions(
    model: Any,
    x: Any,
    *,
    concepts: Concepts,
    baseline: Any = None,
    reference: Any = None,
    target: Target | None = None,
    score: Score | None = None,
    method: str = "auto",
    max_concepts: int = 30,
    budget: int | None = None,
    tokenizer: Any = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Explanation:
    """Explain one prediction by groups of human concepts, as in "striped AND four-legged".

    For the activation a, its scores s = encode(a) and baseline scores b, a coalition S runs the
    rest of the model on a + Σ_{k∉S} (bₖ − sₖ)·cₖ. What lies outside the directions' span is kept,
    so the full coalition is the model itself. The other options are those of ``explain``.

    Args:
        x: one picture, vector or text, with no batch axis.
        concepts: linearly independent directions, over a layer's channels or over all of it.
        baseline: the score that an absent concept takes: a number, one for each concept, a
            dictionary by name, or one for each position and concept. By default ``"mean"`` if
            there is a ``reference``, and otherwise ``"zero"``.
        reference: inputs whose mean scores are the baseline, best those that lack the concepts.
    """
    players = ConceptPlayers(concepts)
    network = Network(model, tokenizer=tokenizer, batch_size=batch_size)
    return explain(
        network.bundle,
        x,
        players=players,
        baseline=players._settled_baseline(network, baseline, reference, progress=progress),
        target=target,
        score=score,
        method=method,
        max_concepts=max_concepts,
        budget=budget,
        seed=seed,
        batch_size=batch_size,
        progress=progress,
    )
