"""``python -m experiments NAME``: run one experiment and judge its paper's claims."""

import argparse
import json
import os
import sys
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path

import conceptlens as cl
from experiments import records
from experiments.frame import DEFAULT_FOLDER, PRESETS, Claim, Setup, catalogue, run


def main(arguments: Sequence[str] | None = None) -> int:
    """Return the exit status. A claim that does not hold is a finding, so it gives 0 too."""
    options = _parser().parse_args(arguments)
    stamp = f"{options.name}-{options.preset}-{time.strftime('%Y%m%d-%H%M%S')}"
    setup = Setup(
        preset=options.preset,
        data=options.data,
        out=options.out or Path("conceptlens-out", stamp),
        seed=options.seed,
        device=options.device,
    )
    started = time.monotonic()
    try:
        _check(setup)
        if options.record and setup.preset == "smoke":
            raise cl.ConceptLensError(
                "A smoke run is too small to record. Choose another --preset."
            )
        with redirect_stdout(sys.stderr):
            claims = run(options.name, setup)
    except cl.ConceptLensError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    record = {
        "experiment": options.name,
        "preset": setup.preset,
        "seed": setup.seed,
        "seconds": round(time.monotonic() - started, 1),
        "claims": [claim.to_json() for claim in claims],
    }
    text = json.dumps(record, indent=1)
    setup.path("claims.json").write_text(text, encoding="utf-8")
    if options.record:
        records.keep(record)
    print(text if options.json else "\n".join(map(_described, claims)))
    print(f"Figures and claims are in {setup.out}", file=sys.stderr)
    return 0


def _parser() -> argparse.ArgumentParser:
    known = catalogue()
    parser = argparse.ArgumentParser(
        prog="python -m experiments",
        description="Run one experiment and judge its paper's claims.",
        epilog="experiments:\n" + "\n".join(f"  {name:<18}{text}" for name, text in known.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("name", metavar="NAME", choices=known, help="one of the experiments below")
    add("--preset", choices=PRESETS, default="laptop", help="laptop, the default, fits two cores")
    add("--json", action="store_true", help="print one JSON object and nothing else")
    add("--data", metavar="DIR", type=Path, default=DEFAULT_FOLDER, help="the data sets' folder")
    add("--out", metavar="DIR", type=Path, help="by default a new folder in conceptlens-out")
    add("--record", action="store_true", help="keep the claims, and update the pages on them")
    add("--seed", type=int, default=0)
    add("--device", default="cpu", help="where networks are trained and run, such as cuda")
    return parser


def _check(setup: Setup) -> None:
    """Refuse now what would otherwise fail after the long work."""
    import torch

    if setup.seed < 0:
        raise cl.ConceptLensError(f"--seed is {setup.seed}. Give a whole number of at least 0.")
    existing = next(path for path in (setup.out, *setup.out.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise cl.ConceptLensError(f"Cannot write in {setup.out}. Give --out a writable folder.")
    try:
        torch.zeros(1, device=setup.device)
    except (RuntimeError, AssertionError) as error:
        raise cl.ConceptLensError(
            f"PyTorch cannot use the device {setup.device!r}. Give --device cpu, or a GPU it sees."
        ) from error


def _described(claim: Claim) -> str:
    lines = [f"{claim.claim}: {claim.verdict}"]
    if claim.criterion:
        lines.append(f"  criterion: {claim.criterion}")
    return "\n".join([*lines, f"  measured: {records.shown(claim.to_json()['measured'])}"])


if __name__ == "__main__":
    sys.exit(main())
