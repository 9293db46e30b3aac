"""``conceptlens layers``."""

from pathlib import Path
from typing import Any

import conceptlens as cl
from conceptlens.cli.options import LABEL_COLUMNS, Run, option, switch
from conceptlens.cli.output import output_diverted, print_json, print_line, print_table


def layers(
    model: str = Run.model,
    inputs: Path | None = option("PATH", "Examples to run, if the model's input is not known."),
    label_column: list[str] | None = LABEL_COLUMNS,
    every: bool = switch("--all", "Also list the modules inside a large model's blocks."),
    weights: Path | None = Run.weights,
    normalisation: str | None = Run.normalisation,
    device: str | None = Run.device,
    trust_remote_code: bool = Run.trust_remote_code,
    as_json: bool = Run.as_json,
) -> None:
    """List a model's layers with their shapes, and mark those that tcav uses by default."""
    import pandas as pd

    from conceptlens.cli.inputs import normalisation_in, without_columns
    from conceptlens.inputs.examples import Examples
    from conceptlens.layers.calls import list_layers, outline
    from conceptlens.network.network import Network

    with output_diverted():
        network = Network(
            cl.load_model(
                model,
                weights=weights,
                normalisation=normalisation_in(normalisation),
                device=device,
                trust_remote_code=trust_remote_code,
            )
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
