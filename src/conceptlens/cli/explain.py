"""``conceptlens explain``."""

import re
from pathlib import Path
from typing import Any

import conceptlens as cl
from conceptlens.cli.options import LABEL_COLUMNS, Run, analysis, option, switch
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import note_assumption
from conceptlens.core.result import Result
from conceptlens.core.text import decoded


@analysis
def explain(
    run: Run,
    text: list[str] | None = option("S", "A text to explain. Repeat for more."),
    text_pair: list[str] | None = option(
        "S", "The second text of a pair. Give one for each --text."
    ),
    text_file: Path | None = option("FILE", "Texts to explain, one on each line."),
    chat: Path | None = option("FILE", "Chat messages to explain, as a JSON list."),
    source: list[Path] | None = option(
        "FILE", "A text in the chat that is one player, such as a document. Repeatable."
    ),
    image: list[Path] | None = option(
        "FILE", "An image to explain, or a folder. Repeat for more. With --text, its caption."
    ),
    table: Path | None = option("FILE", "The table with the rows to explain."),
    row: list[str] | None = option("N", "A row counted from 0, a range such as 0-99, or all."),
    target: str | None = option(
        "CLASS",
        "A label or an index; for a language model, the continuation. "
        "Default: what the model predicts.",
    ),
    against: str | None = option("CLASS", "Explain why the target rather than this class."),
    method: str = option(
        "KIND", "exact, sampled, or auto: exact if the budget allows.", default="auto"
    ),
    budget: int | None = option("N", "The most masked inputs to run. Default: up to 4096."),
    players: str | None = option(
        "KIND",
        "columns, words, phrases[:WORDS], sentences[:LANGUAGE], superpixels[:COUNT] or "
        "patches[:ROWSxCOLUMNS].",
    ),
    baseline: list[str] | None = option(
        "KIND",
        "mean, mode, tau[:T], blur, zero or a number; for a table also average; for text mask, "
        "remove or a token. Repeat to compare them.",
    ),
    compare_baselines: bool = switch(
        "--compare-baselines", "Test the concepts under other baselines."
    ),
    reference: Path | None = option("FILE", "Typical inputs: a table, or a folder of images."),
    label_column: list[str] | None = LABEL_COLUMNS,
    gap: str | None = option(
        "NAME[=VALUE]",
        "Split the gap between two groups' mean scores among the columns. NAME is a column of two "
        "values, which the model need not take. NAME=VALUE compares one value with the rest.",
    ),
    score: str | None = option(
        "KIND", "log_odds (default), logit, log_probability or probability."
    ),
    max_concepts: int = option("N", "The most concepts to keep.", default=30),
    path: str = option(
        "KIND", "auto, or plain for one full forward pass per mask.", default="auto"
    ),
    cache: Path | None = option(
        "DIR", "A folder for the scores, so that a stopped run can resume."
    ),
    scheduler: str | None = option("ADDRESS", "A Dask scheduler to explain many inputs on."),
) -> Result:
    """Why this prediction? Find the groups of input parts that act together."""
    captions = text if text and image and len(text) == len(image) and not text_pair else None
    has_text = bool((text and not captions) or text_file)
    if table and not row:
        raise ConceptLensError("Say which rows to explain, as in --row 7, --row 0-99 or --row all.")
    if source and (not chat or players):
        raise ConceptLensError(
            "Each --source is a player in a chat. Give --chat, and no --players."
        )
    if has_text + bool(image) + bool(table) + bool(chat) != 1 or bool(table) != bool(row):
        raise ConceptLensError(
            "Give one input, or several of one kind: --text S, --text-file FILE, --chat FILE, "
            "--image FILE, --image FILE --text S, or --table FILE --row N."
        )
    if text_pair and (text_file or len(text_pair) != len(text or ())):
        raise ConceptLensError(
            "Give one --text-pair for each --text. Pairs in a file go in a --table, "
            "with the columns text and text_pair."
        )
    if gap and not table:
        raise ConceptLensError("--gap names a column. Give --table FILE and its rows.")
    compares = compare_baselines or len(baseline or ()) > 1

    from conceptlens.cli.gap import Grouping
    from conceptlens.cli.inputs import array_baseline, features, texts_or_images
    from conceptlens.cli.language import explain_long, is_long, read_chat
    from conceptlens.readers.heads import is_image_text

    messages, spans = read_chat(chat, source or []) if chat else (None, None)
    bundle = run.open_model()
    grouping = Grouping.read(gap, table, bundle.model) if gap and table else None
    inputs: Any
    typical: Any = reference
    if table is not None:
        paths = [table] if reference is None else [table, reference]
        hidden = [*(label_column or ()), *(grouping.hidden if grouping else ())]
        frames = features(paths, bundle.model, hidden)
        inputs, typical = frames[0].iloc[_rows(row or [], len(frames[0]), table)], frames[-1]
        grouping = grouping and grouping.of(inputs.index)
    elif chat:
        inputs = [messages]
    elif captions and image:
        if not is_image_text(bundle.model):
            raise ConceptLensError(
                "Only a model with two towers, such as SigLIP with no --class-names, takes an "
                "image with a text. Give one input: --image or --text."
            )
        inputs = [{"image": a, "text": decoded(b)} for a, b in zip(image, captions, strict=True)]
    elif text and text_pair:
        inputs = [(decoded(a), decoded(b)) for a, b in zip(text, text_pair, strict=True)]
    else:
        inputs = texts_or_images(text or [], text_file, image or [])
    kinds = [b if has_text or chat else array_baseline(b, bool(image)) for b in baseline or ()]
    masking = {"baselines": kinds} if len(kinds) > 1 else {"baseline": next(iter(kinds), None)}
    # What was asked for sets the form of the result, even if a folder holds one image.
    is_set = text_file or any(map(Path.is_dir, image or ())) or not "".join(row or "0").isdigit()
    call: Any = cl.compare_baselines if compares else cl.explain
    if len(inputs) > 1 and compares:
        raise ConceptLensError("Baselines are compared on one input. Give only one.")
    if len(inputs) > 1 or (is_set and not compares):
        call = cl.explain_many
    elif table is None:
        inputs = inputs[0]
    texts = inputs if call is cl.explain_many else [inputs]
    if has_text and not (players or compares) and all(is_long(bundle, each) for each in texts):
        note_assumption(
            "The text is long, so its sentences are the players. For words, give --players words."
        )
        players, call = "sentences", explain_long if call is cl.explain else call
    if scheduler and call is not cl.explain_many:
        raise ConceptLensError("--scheduler shares out many inputs. Leave it out for one.")
    if cache and compares:
        raise ConceptLensError("A comparison of baselines cannot be cached. Leave out --cache.")
    running = {name: given for name, given in (("cache", cache), ("client", scheduler)) if given}
    result: Result = call(
        bundle,
        inputs,
        **masking,
        **running,
        players=spans or players,
        method=method,
        reference=typical,
        target=target,
        against=against,
        score=score,
        max_concepts=max_concepts,
        budget=budget,
        path=path,
        seed=run.seed,
        batch_size=run.batch_size,
    )
    if grouping and isinstance(result, cl.Explanations):
        result = grouping.added_to(result, run.failures)
    if isinstance(result, cl.Explanations) and result.failed:
        _, name, cause = result.failed[0]
        given = len(result) + len(result.failed)
        run.failures.append(
            f"{len(result.failed):,} of {given:,} inputs have no explanation. “{name}”: {cause}"
        )
        run.failures += [f"Run it again with --cache {cache} to resume."] * bool(cache)
    return result


def _rows(given: list[str], count: int, table: Path) -> list[int]:
    """Each row once, in the order given. A range includes its end."""
    rows: list[int] = []
    for part in ",".join(given).replace(" ", "").split(","):
        found = re.fullmatch(
            r"(-?\d+)(?:-(\d+))?", f"0-{max(count - 1, 0)}" if part == "all" else part
        )
        if found is None or (found[2] and int(found[2]) < int(found[1])):
            raise ConceptLensError(f"Cannot read --row {part}. Write it as in 7, 0-99 or all.")
        first, last = int(found[1]), int(found[2] or found[1])
        if first < 0 or last >= count:
            raise ConceptLensError(
                f"{table} has no row {first if first < 0 else last}. "
                f"Give --row from 0 to {count - 1}."
            )
        rows += range(first, last + 1)
    return list(dict.fromkeys(rows))
