"""How commands declare their options, and those that several share."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial, wraps
from pathlib import Path
from typing import Any

import typer

import conceptlens as cl
from conceptlens.cli import output
from conceptlens.cli.folder import REPORT_FILE, RESULT_FILE, output_folder
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import with_notes
from conceptlens.core.result import Result
from conceptlens.core.significance import DEFAULT_LEVEL
from conceptlens.core.text import decoded


def option(metavar: str, help: str, *, default: object = None) -> Any:
    """An option that takes a value. With ``...`` for a default, it is required."""
    return typer.Option(default, metavar=metavar, help=help)


def switch(flag: str, help: str) -> Any:
    """An option that is off unless it is given."""
    return typer.Option(False, flag, help=help)


TARGET = option("CLASS", "A label or an index. Default: the predicted class.")
LEVEL = option("Q", "The largest q-value that is significant.", default=DEFAULT_LEVEL)
LABEL_COLUMNS = option("NAME", "A column that the model does not take. Repeatable.")


@dataclass
class Run:
    """What every analysis is given, and what it hands back besides its result.

    Attributes:
        failures: what spoilt only a part of the work.
        exports: writes more files into the folder that it is given; see ``lasting_analysis``.
        status: the exit status, once all is written and printed.
    """

    model: str = typer.Argument(
        metavar="MODEL",
        help="hf:NAME, timm:NAME, torchvision:NAME, a Hugging Face folder, or file.py:function.",
    )
    weights: Path | None = option("FILE", "Weights to load into the model.")
    class_names: str | None = option(
        "A,B,...",
        "The classes' names, in the order of the outputs; for SigLIP or CLIP, any labels.",
    )
    outputs: str | None = option(
        "KIND",
        "What the model gives: logits, probabilities, multi_label_logits, "
        "multi_label_probabilities or values. Default: what its metadata says.",
    )
    normalisation: str | None = option(
        "MEAN/STD",
        "How pixels in [0, 1] become the input of a model with no preprocessing: 0/1 for as they "
        "are, imagenet, or as in 0.5/0.25 or 0.49,0.48,0.45/0.25,0.24,0.26.",
    )
    device: str | None = option("NAME", "Where the model runs, such as cuda or mps.")
    trust_remote_code: bool = switch(
        "--trust-remote-code", "Let a hub model run its own Python code."
    )
    batch_size: int | None = option("N", "Inputs in a batch. Default: to suit the device.")
    seed: int = option("N", "Seed of every random step.", default=0)
    out: Path | None = option(
        "DIR", "Folder for the report and the result. Default: a new one in ./conceptlens-out/."
    )
    as_json: bool = switch("--json", "Print one JSON object and nothing else.")
    failures: list[str] = field(default_factory=list, init=False)
    exports: Callable[[Path], None] | None = field(default=None, init=False)
    status: int = field(default=0, init=False)

    def open_model(self) -> "cl.ModelBundle":
        from conceptlens.cli.inputs import normalisation_in

        names = None
        if self.class_names is not None:
            names = [name.strip() for name in decoded(self.class_names).split(",")]
        return cl.load_model(
            self.model,
            weights=self.weights,
            device=self.device,
            outputs=self.outputs,
            normalisation=normalisation_in(self.normalisation),
            class_names=names,
            trust_remote_code=self.trust_remote_code,
        )


def lasting_analysis(
    *, exports: Sequence[str], subject: Sequence[str] = ()
) -> Callable[[Callable[..., Result]], Callable[..., None]]:
    """As ``analysis``, for files that later commands depend on, such as an audit or weights.

    Only a run on the same model and paths replaces them.

    Args:
        exports: the files that ``Run.exports`` may write.
        subject: more options that must be the same.
    """
    return partial(analysis, exports=exports, subject=("model", *subject))


def analysis(
    work: Callable[..., Result], *, exports: Sequence[str] = (), subject: Sequence[str] = ()
) -> Callable[..., None]:
    """Make a command of ``work(run, ...)``, with the options of ``Run`` around its own.

    It checks the output folder, does the work, keeps the result and its report, and prints it.
    """
    model, *shared = inspect.signature(Run).parameters.values()
    _, *own = inspect.signature(work).parameters.values()
    # These options take a command's folder in place of the result in it.
    take_results = [each.name for each in own if each.default.metavar == "RESULT"]

    @wraps(work)
    def command(**given: Any) -> None:
        paths = {name: _paths(value) for name, value in given.items() if name != "out"}
        paths = {name: some for name, some in paths.items() if some}
        inputs = [path for some in paths.values() for path in some]
        inputs += [given[name] / RESULT_FILE for name in take_results if given[name]]
        destination = output_folder(
            work.__name__,
            given["out"],
            [RESULT_FILE, REPORT_FILE, *exports],
            inputs=inputs,
            subject=paths | {name: given[name] for name in subject} if subject else None,
        )
        run = Run(**{each.name: given.pop(each.name) for each in (model, *shared)})
        with destination as folder, output.output_diverted():
            try:
                result = with_notes(work)(run, **given)
            except KeyboardInterrupt as interrupt:
                for text in getattr(interrupt, "__notes__", ()):
                    output.print_line(f"Interrupted. {text}")
                raise
            folder.keep({RESULT_FILE: result}, run.exports)
        if run.failures:
            raise ConceptLensError(
                f"{' '.join(run.failures)} The rest is in {folder.path / REPORT_FILE}."
            )
        output.show(result, folder.path, as_json=run.as_json)
        if run.status:
            raise typer.Exit(run.status)

    vars(command)["__signature__"] = inspect.Signature([model, *own, *shared])
    return command


def _paths(value: object) -> list[Path]:
    values = value if isinstance(value, list) else [value]
    return [each for each in values if isinstance(each, Path)]
