"""``conceptlens explain``."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Any

import conceptlens as cl
from conceptlens.cli.options import LABEL_COLUMNS, Run, analysis, option, switch
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.result import Result
from conceptlens.core.text import decoded

if TYPE_CHECKING:
    import pandas as pd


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
        "mean, mode, tau[:T], blur, zero or a number; for a table also average, its default; for "
        "text mask, remove or a token. Repeat to compare them.",
    ),
    compare_baselines: bool = switch(
        "--compare-baselines", "Test the concepts under other baselines."
    ),
    counterfactuals: bool = switch(
        "--counterfactuals", "For one row: find the fewest columns that change the decision."
    ),
    fixed: list[str] | None = option("COLUMN", "A column that may not change. Repeatable."),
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
    if table and not row:
        raise ConceptLensError("Say which rows to explain, as in --row 7, --row 0-99 or --row all.")
    if source and (not chat or players):
        raise ConceptLensError(
            "Each --source is a player in a chat. Give --chat, and no --players."
        )
    texts = [decoded(each) for each in text or ()]
    images = image or []
    are_captions = bool(texts) and len(texts) == len(images) and not text_pair
    has_text = bool(text_file) or (bool(texts) and not are_captions)
    kinds_given = [kind for kind in (has_text, images, table, chat) if kind]
    if len(kinds_given) != 1 or (row and not table):
        raise ConceptLensError(
            "Give one input, or several of one kind: --text S, --text-file FILE, --chat FILE, "
            "--image FILE, --image FILE --text S, or --table FILE --row N."
        )
    if text_pair and (text_file or len(text_pair) != len(texts)):
        raise ConceptLensError(
            "Give one --text-pair for each --text. Pairs in a file go in a --table, "
            "with the columns text and text_pair."
        )
    if gap and not table:
        raise ConceptLensError("--gap names a column. Give --table FILE and its rows.")
    if fixed and not counterfactuals:
        raise ConceptLensError("--fixed holds a column for --counterfactuals. Give both.")
    if counterfactuals and not (row and len(row) == 1 and row[0].isdigit()):
        raise ConceptLensError("--counterfactuals is for one row. Give --table FILE --row N.")
    compares = compare_baselines or len(baseline or ()) > 1
    if cache and compares:
        raise ConceptLensError("A comparison of baselines cannot be cached. Leave out --cache.")

    from conceptlens.cli.chat import read_chat
    from conceptlens.cli.inputs import array_baseline, texts_or_images

    messages, spans = read_chat(chat, source or []) if chat else (None, None)
    bundle = run.open_model()
    inputs: Any
    typical: Any = reference
    groups = None
    if table:
        inputs, typical, groups = _table(bundle, table, row or [], reference, label_column, gap)
    elif chat:
        inputs = [messages]
    elif are_captions:
        inputs = _captioned(bundle, images, texts)
    elif text_pair:
        inputs = list(zip(texts, map(decoded, text_pair), strict=True))
    else:
        inputs = texts_or_images(text or [], text_file, images)

    if counterfactuals:
        held = [decoded(each) for each in fixed or ()]
        return cl.counterfactuals(
            bundle,
            inputs,
            reference=typical,
            target=target,
            fixed=held,
            seed=run.seed,
            batch_size=run.batch_size,
        )

    baselines: list[Any] = baseline or []
    if not (has_text or chat):
        baselines = [array_baseline(each, bool(images)) for each in baselines]
    if has_text and not (players or compares):
        players = "auto"
    options: dict[str, Any] = {
        "players": spans or players,
        "method": method,
        "reference": typical,
        "target": target,
        "against": against,
        "score": score,
        "max_concepts": max_concepts,
        "budget": budget,
        "path": path,
        "seed": run.seed,
        "batch_size": run.batch_size,
    }
    if len(baselines) > 1:
        options["baselines"] = baselines
    elif baselines:
        options["baseline"] = baselines[0]

    needs_many = len(inputs) > 1 or bool(gap)
    if needs_many and compares:
        raise ConceptLensError("Baselines are compared on one input. Give only one.")
    # What was asked for sets the form of the result, even if a folder holds one image.
    is_range = bool(row) and not "".join(row or ()).isdigit()
    is_set = bool(text_file) or is_range or any(map(Path.is_dir, images))
    if needs_many or (is_set and not compares):
        many = cl.explain_many(
            bundle, inputs, groups=groups, cache=cache, client=scheduler, **options
        )
        run.failures += _failures(many, groups, cache)
        return many
    if scheduler:
        raise ConceptLensError("--scheduler shares out many inputs. Leave it out for one.")
    x = inputs if table else inputs[0]
    if compares:
        return cl.compare_baselines(bundle, x, **options)
    return cl.explain(bundle, x, cache=cache, **options)


def _table(
    bundle: "cl.ModelBundle",
    table: Path,
    rows: list[str],
    reference: Path | None,
    label_columns: list[str] | None,
    gap: str | None,
) -> "tuple[pd.DataFrame, pd.DataFrame, pd.Series | None]":
    """The rows to explain, the typical rows, and the groups of the former."""
    from conceptlens.cli.gap import is_fitted_on, read_groups
    from conceptlens.cli.inputs import features

    hidden = list(label_columns or ())
    groups = read_groups(gap, table, bundle.model) if gap else None
    if groups is not None and not is_fitted_on(bundle.model, str(groups.name)):
        hidden.append(str(groups.name))
    paths = [table] if reference is None else [table, reference]
    frames = features(paths, bundle.model, hidden)
    chosen = _rows(rows, len(frames[0]), table)
    return frames[0].iloc[chosen], frames[-1], None if groups is None else groups.iloc[chosen]


def _captioned(
    bundle: "cl.ModelBundle", images: list[Path], texts: list[str]
) -> list[dict[str, object]]:
    from conceptlens.readers.heads import is_image_text

    if not is_image_text(bundle.model):
        raise ConceptLensError(
            "Only a model with two towers, such as SigLIP with no --class-names, takes an "
            "image with a text. Give one input: --image or --text."
        )
    return [{"image": image, "text": text} for image, text in zip(images, texts, strict=True)]


def _failures(many: "cl.Explanations", groups: "pd.Series | None", cache: Path | None) -> list[str]:
    """What was asked for and is missing from the result."""
    failures = []
    if groups is not None and not many.groups:
        try:
            many.gap(groups)
        except ConceptLensError as error:
            failures.append(f"There is no gap to show. {error}")
    if many.failed:
        _, name, cause = many.failed[0]
        given = len(many) + len(many.failed)
        failures.append(
            f"{len(many.failed):,} of {given:,} inputs have no explanation. “{name}”: {cause}"
        )
        if cache:
            failures.append(f"Run it again with --cache {cache} to resume.")
    return failures


def _rows(given: list[str], count: int, table: Path) -> list[int]:
    """Each row once, in the order given. A range includes its end."""
    rows: list[int] = []
    for part in ",".join(given).replace(" ", "").split(","):
        spelt = f"0-{max(count - 1, 0)}" if part == "all" else part
        found = re.fullmatch(r"(-?\d+)(?:-(\d+))?", spelt)
        if found is None or (found[2] and int(found[2]) < int(found[1])):
            raise ConceptLensError(f"Cannot read --row {part}. Write it as in 7, 0-99 or all.")
        first = int(found[1])
        last = int(found[2] or found[1])
        if first < 0 or last >= count:
            raise ConceptLensError(
                f"{table} has no row {first if first < 0 else last}. "
                f"Give --row from 0 to {count - 1}."
            )
        rows += range(first, last + 1)
    return list(dict.fromkeys(rows))
