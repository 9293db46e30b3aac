"""``explain``: why this prediction?"""

from dataclasses import replace
from functools import partial

from conceptlens.core.files import PathLike
from conceptlens.core.notes import with_notes
from conceptlens.core.progress import track
from conceptlens.inputs.types import BaselineLike, Example, Inputs, PlayersLike, Tokenizer
from conceptlens.interactions.cache.cache import how_to_resume, resumable
from conceptlens.interactions.single.explanation import Explanation
from conceptlens.interactions.single.long_text import is_auto, players_by_length, with_closer_look
from conceptlens.interactions.single.options import Options, announce_calls
from conceptlens.network.network import ModelFailure, Network
from conceptlens.network.tasks import Score, Target
from conceptlens.readers.bundle import Model


@with_notes
def explain(
    model: Model,
    x: Example,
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
    cache: PathLike | None = None,
    path: str = "auto",
    tokenizer: Tokenizer | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    progress: bool = True,
) -> Explanation:
    """Explain one prediction by a few groups of input parts that act together.

    Args:
        model: a PyTorch module, a Hugging Face or timm model, a scikit-learn estimator, a function
            of a batch, a ``ModelBundle``, or a spec such as ``"hf:NAME"`` or ``"openai:NAME"``.
        x: one sample with no batch axis: a tensor or array, a text or a pair of texts, chat
            messages, a row of a table, an image or its path, or a tuple or dictionary of tensors.
        players: how to divide ``x`` into the parts that are masked. By default each column, each
            word, or twelve regions of an image. ``"auto"`` is the same, except that a long text is
            explained by its sentences, with a ``closer_look`` at the words of the strongest.
        baseline: what replaces a masked player: ``"mean"``, ``"mode"``, ``"blur"``, ``"zero"``,
            ``Tau``, or given values; for text ``"mask"``, ``"remove"`` or a token. For a row
            with a ``reference`` the default is ``"average"``: the mean score over its real rows.
        reference: typical inputs, which are averaged over or give the mean, the mode and ``Tau``.
        target: a class's index or label. By default the predicted class. For a language model,
            the continuation or a token's id; by default its likeliest next token.
        against: another class, to ask "why the target and not this?". The score is then the
            log-odds of the target against this class or, for any other ``score``, the target's
            score minus this class's.
        score: ``"log_odds"``, ``"logit"``, ``"probability"``, ``"log_probability"``, or a function
            from the model's output to one number per example. By default the log-odds, unless the
            model gives probabilities of exactly 0 or 1. A regression's output, a margin and a
            single output of unknown meaning are used unchanged.
        method: ``"exact"`` evaluates all 2ⁿ masks and ``"sampled"`` at most ``budget`` of them;
            ``"auto"`` is exact when they all fit the budget.
        max_concepts: the most concepts in the explanation.
        budget: the most masks to evaluate; by default 4,096, and fewer for a slow or served model.
        cache: a folder that stores scores as they are computed, so that a run can be resumed.
        path: ``"auto"`` shares a convolutional network's or a language model's work between masks
            when that is faster, and ``"shared"`` whenever it can. It reads a tree model's leaves,
            and runs no masks. ``"plain"`` runs a whole forward pass for every mask.

    Examples:
        >>> def model(rows):
        ...     return 3 * rows["rain"] * rows["cold"] + rows["wind"]
        >>> x = pd.Series({"rain": 1.0, "cold": 1.0, "wind": 1.0})
        >>> e = cl.explain(model, x, baseline="zero")
        >>> [(concept.name, round(concept.effect, 3)) for concept in e.concepts]
        [('rain AND cold', 3.0), ('wind', 1.0)]
        >>> round(e.fidelity, 3)
        1.0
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
    options = options.for_inputs(network, x, 1)
    run = partial(_explained, network, cache=cache, progress=progress)
    if not is_auto(players):
        return run(x, options)
    sentences = players_by_length(network, [x])
    whole = run(x, replace(options, players=sentences))
    if sentences is None or network.is_served:  # A closer look would be calls beyond those said.
        return whole
    return with_closer_look(whole, options, run)


@with_notes
def _explained(
    network: Network, x: Example, options: Options, *, cache: PathLike | None, progress: bool
) -> Explanation:
    masker = options.masker(network, x)
    if masker.is_paid:
        announce_calls(network, options.cost(masker), progress=progress)
    with (
        resumable(cache, network, options.score) as kept,
        network.running(),
        track("Masked inputs", options.cost(masker), enabled=progress) as advance,
    ):
        key = kept.keys(network, options.for_cache_keys())(masker) if kept else ""
        try:
            game = options.game(network, masker, advance)
            if kept:
                kept.attach(key, game)
            return options.answer(game)
        except ModelFailure as failure:
            if kept and kept.holds(key):
                raise ModelFailure(f"{failure} {how_to_resume(cache)}") from failure.__cause__
            raise
