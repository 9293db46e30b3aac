"""How commands declare their options, and those that several share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import wraps
from pathlib import Path
from typing import Any

import typer

import conceptlens as cl
from conceptlens.cli import output
from conceptlens.core.errors import ConceptLensError
from conceptlens.core.notes import with_notes
from conceptlens.core.result import Result
from conceptlens.core.text import decoded


def option(metavar: str, help: str, *, default: object = None) -> Any:
    """An option that takes a value. With ``...`` for a default, it is required."""
    return typer.Option(default, metavar=metavar, help=help)


def switch(flag: str, help: str) -> Any:
    """An option that is off unless it is given."""
    return typer.Option(False, flag, help=help)


TARGET = option("CLASS", "A label or an index. Default: the predicted class.")
LABEL_COLUMNS = option("NAME", "A column that the model does not take. Repeatable.")


@dataclass
class Run:
    """What every analysis is given, and what it hands back besides its result.

    Attributes:
        failures: what spoilt only a part of the work.
        exports: writes more files into the output folder.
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
        loading = {name: getattr(self, name) for name in ("weights", "device", "outputs")}
        given = self.class_names
        names = None if given is None else [name.strip() for name in decoded(given).split(",")]
        return cl.load_model(
            self.model, **loading, class_names=names, trust_remote_code=self.trust_remote_code
        )


def analysis(work: Callable[..., Result]) -> Callable[..., None]:
    """Make a command of ``work(run, ...)``, with the options of ``Run`` around its own.

    It checks the output folder, does the work, keeps the result and its report, and prints it.
    """
    model, *shared = inspect.signature(Run).parameters.values()
    _, *own = inspect.signature(work).parameters.values()

    @wraps(work)
    def command(**given: Any) -> None:
        run = Run(**{each.name: given.pop(each.name) for each in (model, *shared)})
        with output.output_folder(work.__name__, run.out) as folder, output.output_diverted():
            try:
                result = with_notes(work)(run, **given)
            except KeyboardInterrupt as interrupt:
                for text in getattr(interrupt, "__notes__", ()):
                    output.print_line(f"Interrupted. {text}")
                raise
            output.keep({output.RESULT_FILE: result}, folder, run.exports)
        if run.failures:
            raise ConceptLensError(
                f"{' '.join(run.failures)} The rest is in {folder / output.REPORT_FILE}."
            )
        output.show(result, folder, as_json=run.as_json)
        if run.status:
            raise typer.Exit(run.status)

    vars(command)["__signature__"] = inspect.Signature([model, *own, *shared])
    return command
