"""``conceptlens explain``."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from conceptlens.cli import options
from conceptlens.cli.inputs import array_baseline, features, open_model
from conceptlens.cli.output import run_command
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.text import decoded

if TYPE_CHECKING:
    from conceptlens.core.result import Result

_MOST_CONCEPTS_IN_A_FILE = 450_000  # A little under what the result format takes.


def explain(
    model: options.Model,
    text: Annotated[
        list[str] | None, typer.Option(metavar="S", help="A text to explain. Repeat for more.")
    ] = None,
    text_pair: Annotated[
        list[str] | None,
        typer.Option(metavar="S", help="The second text of a pair. Give one for each --text."),
    ] = None,
    text_file: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Texts to explain, one on each line.")
    ] = None,
    image: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="An image to explain, or a folder. Repeat for more."),
    ] = None,
    table: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A table that holds the rows to explain.")
    ] = None,
    row: Annotated[
        list[str] | None,
        typer.Option(metavar="N", help="A row counted from 0, a range such as 0-99, or all."),
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(
            metavar="CLASS",
            help="A label or an index; for a language model, the continuation. "
            "Default: what the model predicts.",
        ),
    ] = None,
    method: Annotated[
        str,
        typer.Option(metavar="KIND", help="exact, sampled, or auto: exact if the budget allows."),
    ] = "auto",
    budget: Annotated[
        int | None, typer.Option(metavar="N", help="The most masked inputs to run. Default: 4096.")
    ] = None,
    players: Annotated[
        str | None,
        typer.Option(
            metavar="KIND",
            help="columns, words, phrases[:WORDS], superpixels[:COUNT] or patches[:ROWSxCOLUMNS].",
        ),
    ] = None,
    baseline: Annotated[
        list[str] | None,
        typer.Option(
            metavar="KIND",
            help="mean, mode, tau[:T], blur, zero or a number; for text mask, remove or a token. "
            "Repeat to compare them.",
        ),
    ] = None,
    compare_baselines: Annotated[
        bool, typer.Option("--compare-baselines", help="Test the concepts under other baselines.")
    ] = False,
    reference: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Typical inputs: a table, or a folder of images."),
    ] = None,
    label_column: options.LabelColumns = None,
    score: Annotated[
        str | None, typer.Option(metavar="KIND", help="log_odds (default), logit or probability.")
    ] = None,
    max_concepts: Annotated[int, typer.Option(metavar="N", help="The most concepts.")] = 30,
    path: Annotated[
        str, typer.Option(metavar="KIND", help="plain runs the model itself on every mask.")
    ] = "auto",
    weights: options.Weights = None,
    class_names: options.ClassNames = None,
    outputs: options.Outputs = None,
    device: options.Device = None,
    trust_remote_code: options.TrustRemoteCode = False,
    batch_size: options.BatchSize = None,
    seed: options.Seed = 0,
    out: options.Out = None,
    as_json: options.Json = False,
) -> None:
    """Why this prediction? Find the groups of input parts that act together."""
    has_text = bool(text or text_file)
    if table and not row:
        raise ConceptLensError("Say which rows to explain, as in --row 7, --row 0-99 or --row all.")
    if has_text + bool(image) + bool(table) != 1 or bool(table) != bool(row):
        raise ConceptLensError(
            "Give one input, or several of one kind: --text S, --text-file FILE, --image FILE, "
            "or --table FILE --row N."
        )
    if text_pair and (text_file or len(text_pair) != len(text or ())):
        raise ConceptLensError(
            "Give one --text-pair for each --text. Pairs in a file go in a --table, "
            "with the columns text and text_pair."
        )
    compares = compare_baselines or len(baseline or ()) > 1

    def work() -> Result:
        import conceptlens as cl

        bundle = open_model(model, weights, class_names, outputs, device, trust_remote_code)
        inputs: Any
        typical: Any = reference
        if table is not None:
            paths = [table] if reference is None else [table, reference]
            frames = features(paths, bundle.model, label_column or [])
            inputs, typical = frames[0].iloc[_rows(row or [], len(frames[0]), table)], frames[-1]
        elif text and text_pair:
            inputs = [(decoded(a), decoded(b)) for a, b in zip(text, text_pair, strict=True)]
        else:
            inputs = _texts_or_images(text or [], text_file, image or [])
        _check_saveable(len(inputs), max_concepts)
        kinds = [b if has_text else array_baseline(b, bool(image)) for b in baseline or ()]
        masking = {"baselines": kinds} if len(kinds) > 1 else {"baseline": next(iter(kinds), None)}
        # What was asked for sets the form of the result, even if a folder holds one picture.
        is_set = (
            text_file or any(map(Path.is_dir, image or ())) or not "".join(row or "0").isdigit()
        )
        call: Any = cl.compare_baselines if compares else cl.explain
        if len(inputs) > 1 and compares:
            raise ConceptLensError("Baselines are compared on one input. Give only one.")
        if len(inputs) > 1 or (is_set and not compares):
            call = cl.explain_many
        elif table is None:
            inputs = inputs[0]
        result: Result = call(
            bundle,
            inputs,
            **masking,
            players=players,
            method=method,
            reference=typical,
            target=target,
            score=score,
            max_concepts=max_concepts,
            budget=budget,
            path=path,
            seed=seed,
            batch_size=batch_size,
        )
        return result

    run_command("explain", work, out=out, as_json=as_json)


def _check_saveable(inputs: int, max_concepts: int) -> None:
    """A command can only keep what it saves, so it must not learn of the limit after the work."""
    most = _MOST_CONCEPTS_IN_A_FILE // max(max_concepts, 30)
    if inputs > max(most, 1):
        raise ConceptLensError(
            f"The explanations of {inputs:,} inputs may not fit in one result file. Give at most "
            f"{max(most, 1):,} at a time."
        )


def _texts_or_images(texts: list[str], text_file: Path | None, images: list[Path]) -> list[Any]:
    from conceptlens.readers.images import list_images
    from conceptlens.readers.text import read_sentences

    files = [file for path in images for file in (list_images(path) if path.is_dir() else [path])]
    return [*map(decoded, texts), *(read_sentences(text_file) if text_file else ()), *files]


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
