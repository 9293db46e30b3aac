"""``conceptlens audit``, ``repair`` and ``check``."""

import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NoReturn

import typer

import conceptlens as cl
from conceptlens.cli.folder import REPORT_FILE, RESULT_FILE, output_folder, result_file
from conceptlens.cli.options import Run, analysis, lasting_analysis, option
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import collecting
from conceptlens.core.result import Result
from conceptlens.core.text import decoded

WEIGHTS_FILE = "weights.safetensors"
_INPUTS = option(
    "PATH",
    "A folder with one subfolder per class, or a table of texts or rows, with labels.",
    default=...,
)
_LABEL_COLUMN = option("NAME", "A table's column of labels. Default: label.")
_MASKS = option(
    "DIR", "Masks of the images' subjects, named as the images are. Default: found by DINOv2."
)
_GROUPS = option("COLUMN", "A table's column of known groups, such as sites. Repeatable.")
_PREVIOUS = option("MODEL", "An earlier version, to compare this one with.")
_PREVIOUS_WEIGHTS = option(
    "FILE", "The earlier version's weights. Without --previous, they load into MODEL."
)
_WITHOUT = option("PATH", "Your own pairs: inputs without the artefact.")
_WITH = typer.Option(
    None, "--with", metavar="PATH", help="The same inputs with it, in the same order."
)
_UNDECIDED_STATUS = 3
_TABLES = ["concepts.csv", "affected.csv", "groups.csv", "changed.csv", "duplicates.csv"]
_TABLES += ["slices.csv", "proxies.csv"]
_AUDIT_HELP = "An audit's result file, or its output folder."


@lasting_analysis(exports=_TABLES, subject=["label_column"])
def audit(
    run: Run,
    inputs: Path = _INPUTS,
    label_column: str | None = _LABEL_COLUMN,
    groups: list[str] | None = _GROUPS,
    previous: str | None = _PREVIOUS,
    previous_weights: Path | None = _PREVIOUS_WEIGHTS,
    masks: Path | None = _MASKS,
    layer: str | None = option("NAME", "For images. Default: the last stage with a feature map."),
    namer: str | None = option(
        "MODEL",
        "The image-text model that suggests names for the concepts of images. Default: SigLIP. "
        "Give --namer none to skip the names.",
    ),
    vocabulary: Path | None = option("FILE", "Names for the namer to choose from, one per line."),
) -> Result:
    """Find what each class relies on, and list the inputs that contain it."""
    from conceptlens.auditing.naming import DEFAULT_NAMER
    from conceptlens.readers.text import read_sentences

    words = None if vocabulary is None else read_sentences(vocabulary)
    result = cl.audit(
        run.open_model(),
        inputs,
        label_column,
        groups=_names(groups),
        previous=_earlier(run, previous, previous_weights),
        masks=masks,
        layer=layer,
        namer=None if namer == "none" else namer or DEFAULT_NAMER,
        vocabulary=words,
        seed=run.seed,
        batch_size=run.batch_size,
    )
    run.exports = result.to_csv
    return result


@lasting_analysis(exports=[WEIGHTS_FILE], subject=["label_column", "remove"])
def repair(
    run: Run,
    inputs: Path = _INPUTS,
    label_column: str | None = _LABEL_COLUMN,
    audit: Path | None = option("RESULT", _AUDIT_HELP),
    remove: list[str] | None = option("CONCEPT", "A concept's number or name. Repeatable."),
    without: Path | None = _WITHOUT,
    with_it: Path | None = _WITH,
    groups: list[str] | None = _GROUPS,
    test: Path | None = option("PATH", "Real inputs to judge the repair by, laid out as --inputs."),
    masks: Path | None = _MASKS,
) -> Result:
    """Remove a concept from a model, and write the new weights unless that failed or did harm."""
    from conceptlens.readers.inspection import owner_of
    from conceptlens.readers.weights import check_savable

    pairs = _pairs(without, with_it)
    found = None if audit is None else _saved_audit(audit)
    bundle = run.open_model()
    module = owner_of(bundle.model)
    if module is None:
        remedy = ""
        if found is not None and found.input_kind == "row" and remove:
            remedy = f" {found._columns_to_drop([found._finding(decoded(x)) for x in remove])}"
        raise ConceptLensError(
            f"{bundle.name} is not a PyTorch module, so it has no weights to write.{remedy} To "
            "repair a pipeline that ends in a linear model, call cl.repair in Python, and save its "
            "model."
        )
    check_savable(module)
    result = cl.repair(
        bundle,
        inputs,
        label_column,
        audit=found,
        remove=_names(remove),
        pairs=pairs,
        groups=_names(groups),
        test=test,
        masks=masks,
        seed=run.seed,
        batch_size=run.batch_size,
    )
    if not result.problems:
        run.exports = partial(_write_weights, run, result.bundle)
    elif run.out is not None and (run.out / WEIGHTS_FILE).exists():
        _keep_apart(result, run.out)
    else:
        print("No weights are written, since the repair failed or did harm.", file=sys.stderr)
        run.status = 2
    return result


@analysis
def check(
    run: Run,
    inputs: Path = _INPUTS,
    label_column: str | None = _LABEL_COLUMN,
    audit: Path | None = option("RESULT", _AUDIT_HELP),
    forbid: list[str] | None = option("CONCEPT", "A concept's number or name. Repeatable."),
    without: Path | None = _WITHOUT,
    with_it: Path | None = _WITH,
    groups: list[str] | None = _GROUPS,
    previous: str | None = _PREVIOUS,
    previous_weights: Path | None = _PREVIOUS_WEIGHTS,
    threshold: float = option(
        "SHARE",
        "The most that an edit may move the log-odds, as a share of the gap between the classes, "
        "and that two groups' accuracies may differ by.",
        default=0.2,
    ),
    masks: Path | None = _MASKS,
) -> Result:
    """Test a model on concepts, pairs or groups. Exit with 1 if it fails, or 3 if undecided."""
    pairs = _pairs(without, with_it)
    found = None if audit is None else _saved_audit(audit)
    result = cl.check(
        run.open_model(),
        inputs,
        label_column,
        audit=found,
        forbid=_names(forbid),
        pairs=pairs,
        groups=_names(groups),
        previous=_earlier(run, previous, previous_weights),
        threshold=threshold,
        masks=masks,
        seed=run.seed,
        batch_size=run.batch_size,
    )
    run.status = {"passed": 0, "failed": 1, "undecided": _UNDECIDED_STATUS}[result.outcome]
    return result


def _names(given: list[str] | None) -> list[str] | None:
    return [decoded(each) for each in given] if given else None


def _pairs(without: Path | None, with_it: Path | None) -> tuple[Path, Path] | None:
    if (without is None) != (with_it is None):
        raise ConceptLensError("Pairs have two sides. Give both --without and --with.")
    return (without, with_it) if without and with_it else None


def _earlier(run: Run, model: str | None, weights: Path | None) -> "cl.ModelBundle | None":
    if model is None and weights is None:
        return None
    return replace(run, model=model or run.model, weights=weights).open_model()


def _write_weights(run: Run, repaired: "cl.ModelBundle", folder: Path) -> None:
    """The folder is staged, so weights that do not come back through --weights are never kept."""
    import torch

    from conceptlens.readers.inspection import owner_of
    from conceptlens.readers.weights import save_weights

    module = owner_of(repaired.model)
    assert module is not None
    save_weights(module, folder / WEIGHTS_FILE, repaired.class_names)
    again = replace(run, weights=folder / WEIGHTS_FILE, device="cpu")
    try:
        with collecting({}):  # The first load has said these.
            loaded = owner_of(again.open_model().model)
        assert loaded is not None
        torch.testing.assert_close(
            loaded.state_dict(),
            module.state_dict(),
            rtol=0,
            atol=0,
            equal_nan=True,
            check_device=False,
        )
    except (ConceptLensError, AssertionError) as error:
        raise ConceptLensError(
            f"The repaired weights would not load again into {run.model}, so nothing was written. "
            f"Call cl.repair in Python, and save its model yourself. The cause: {error}"
        ) from error


def _keep_apart(failed: "cl.Repair", out: Path) -> NoReturn:
    """A failure must neither remove an earlier run's weights, nor stand beside them."""
    with output_folder("repair", None, [RESULT_FILE, REPORT_FILE]) as folder:
        folder.keep({RESULT_FILE: failed})
    raise ConceptLensError(
        f"{' '.join(failed.problems)} No weights were written, and {out} still holds an earlier "
        f"repair. This run's report is {folder.path / REPORT_FILE}."
    )


def _saved_audit(path: Path) -> "cl.Audit":
    path = result_file(path)
    result = cl.load(path)
    if not isinstance(result, cl.Audit):
        raise ConceptLensError(f"{path} is a {type(result).__name__}. Give a result of audit.")
    return result
