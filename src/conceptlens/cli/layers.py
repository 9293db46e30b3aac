"""``conceptlens layers``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from conceptlens.cli import options
from conceptlens.cli.inputs import without_columns
from conceptlens.cli.output import output_diverted, print_json, print_line, print_table


def layers(
    model: options.Model,
    inputs: Annotated[
        Path | None,
        typer.Option(metavar="PATH", help="Examples to run, if the model's input is not known."),
    ] = None,
    label_column: options.LabelColumns = None,
    every: Annotated[
        bool, typer.Option("--all", help="Also list the modules inside a large model's blocks.")
    ] = False,
    weights: options.Weights = None,
    device: options.Device = None,
    trust_remote_code: options.TrustRemoteCode = False,
    as_json: options.Json = False,
) -> None:
    """List a model's layers with their shapes, and mark those that tcav uses by default."""
    import pandas as pd

    from conceptlens.inputs.examples import Examples
    from conceptlens.layers.calls import list_layers, outline
    from conceptlens.network.network import Network
    from conceptlens.readers.models import load_model

    with output_diverted():
        network = Network(
            load_model(model, weights=weights, device=device, trust_remote_code=trust_remote_code)
        )
        one = None
        if inputs is not None:
            source = without_columns(network, inputs, label_column or [])
            one = Examples(network, source, name="the inputs").first()
        rows = list_layers(network, one)
    if as_json:
        print_json({"model": network.bundle.name, "rows": rows})
        return
    shown = rows if every else outline(rows)
    print_table(pd.DataFrame(map(_for_people, shown)))
    if len(shown) < len(rows):
        print_line(f"--all lists {len(rows) - len(shown):,} more layers inside these.")
    if all(row["shape"] is None for row in rows):
        print_line("Give --inputs to see the shapes and the default layers.")


def _for_people(row: dict[str, Any]) -> dict[str, str]:
    return {
        "layer": "  " * row["depth"] + row["layer"],
        "type": row["type"],
        "shape": " × ".join(map(str, row["shape"] or ())),
        "default": "yes" if row["default"] else "",
    }
