"""The runs' own records, and the tables of claims that the manual takes from them.

``python -m experiments.records`` writes those tables again.
"""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from experiments.frame import catalogue

FOLDER = Path(__file__).with_name("runs")
PAGE = Path(__file__).parents[1] / "docs/experiments.md"
_TABLE = re.compile(r"(<!-- claims: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_LONGEST_LIST = 6

Record = dict[str, Any]


def keep(record: Record) -> None:
    """Store a run, in place of any with the same preset and seed."""
    name = "{experiment}-{preset}-{seed}.json".format(**record)
    (FOLDER / name).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    PAGE.write_text(page(), encoding="utf-8")


def page() -> str:
    """The manual's page, with each experiment's table made from its records."""
    runs: dict[str, list[Record]] = {name: [] for name in catalogue()}
    for file in sorted(FOLDER.glob("*.json")):
        record = json.loads(file.read_text(encoding="utf-8"))
        runs[record["experiment"]].append(record)
    text = PAGE.read_text(encoding="utf-8")
    if missing := set(runs) - {found[2] for found in _TABLE.finditer(text)}:
        raise ValueError(f"{PAGE.name} needs a <!-- claims: NAME --> block for {sorted(missing)}.")
    return _TABLE.sub(lambda found: f"{found[1]}\n{tables(runs[found[2]])}\n{found[3]}", text)


def tables(runs: list[Record]) -> str:
    """For each preset, a row for every claim that any of its runs made."""
    presets = dict.fromkeys(run["preset"] for run in runs)
    found = [_table([run for run in runs if run["preset"] == each]) for each in presets]
    return "\n".join(found) or "No run has been recorded.\n"


def shown(value: Any, longest: int | None = None) -> str:
    """A measurement on one line, without any list that is longer than ``longest``."""
    if isinstance(value, dict):
        parts = {key: (each, shown(each, longest)) for key, each in value.items()}
        return ", ".join(
            f"{key.replace('_', ' ')}: " + (f"({text})" if isinstance(each, dict | list) else text)
            for key, (each, text) in parts.items()
            if text
        )
    if isinstance(value, list):
        texts = [shown(each, longest) for each in value]
        if len(value) > (longest or len(value)) or not all(texts):
            return ""
        return ("; " if any(isinstance(each, dict | list) for each in value) else ", ").join(texts)
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 1000 else f"{value:.0f}"
    return "none" if value is None else str(value)


def _table(runs: list[Record]) -> str:
    runs, claims = sorted(runs, key=lambda run: run["seed"]), defaultdict(dict)
    for run in runs:
        for claim in run["claims"]:
            claims[claim["claim"]][run["seed"]] = claim
    first = runs[0]
    lines = [
        f"Preset `{first['preset']}`, {_seeds([run['seed'] for run in runs])}, "
        f"{min(run['seconds'] for run in runs):,.0f} s a run.",
        "",
        f"| Claim | Criterion | Measured with seed {first['seed']} | Verdict |",
        "|---|---|---|---|",
    ]
    for name, by_seed in claims.items():
        claim = next(iter(by_seed.values()))
        measured = shown(claim["measured"], _LONGEST_LIST) or shown(claim["measured"])
        measured = measured if first["seed"] in by_seed else "in the record"
        cells = name, claim["criterion"], measured, _verdict(by_seed)
        lines.append("| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |")
    return "\n".join(lines) + "\n"


def _verdict(by_seed: dict[int, Record]) -> str:
    judged = {seed: each["holds"] for seed, each in by_seed.items() if each["holds"] is not None}
    failed = [seed for seed, holds in judged.items() if not holds]
    if not failed:
        return "holds" if judged else "not run"
    return "**fails**" if len(failed) == len(by_seed) else f"**fails** with {_seeds(failed)}"


def _seeds(seeds: list[int]) -> str:
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
