"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="hf:NAME, timm:NAME, torchvision:NAME, a Hugging Face folder, or file.py:function.",
    ),
]
Weights = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Weights to load into the model.")
]
ClassNames = Annotated[
    str | None,
    typer.Option(
        metavar="A,B,...", help="The classes' names, in the order of the model's outputs."
    ),
]
Outputs = Annotated[
    str | None,
    typer.Option(
        metavar="KIND",
        help="What the model gives: logits, probabilities, multi_label_logits, "
        "multi_label_probabilities or values. Default: what its metadata says.",
    ),
]
Device = Annotated[
    str | None, typer.Option(metavar="NAME", help="Where the model runs, such as cuda or mps.")
]
TrustRemoteCode = Annotated[
    bool, typer.Option("--trust-remote-code", help="Let a hub model run its own Python code.")
]
Target = Annotated[
    str | None,
    typer.Option(metavar="CLASS", help="A label or an index. Default: the predicted class."),
]
LabelColumns = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME", help="A column that the model does not take. Repeatable."),
]
BatchSize = Annotated[
    int | None, typer.Option(metavar="N", help="Inputs in a batch. Default: to suit the device.")
]
Seed = Annotated[int, typer.Option(metavar="N", help="Seed of every random step.")]
Out = Annotated[
    Path | None,
    typer.Option(
        metavar="DIR",
        help="Folder for the report and the result. Default: a new one in ./conceptlens-out/.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")]
