"""The runs' own records, and the pages that are filled from them.

``experiments/README.md`` gets a table of every claim, and the manual the claims that fail.
``python -m experiments.records`` fills both again.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

from experiments.frame import catalogue

FOLDER = Path(__file__).with_name("runs")
TABLES = Path(__file__).with_name("README.md")
MANUAL = Path(__file__).parents[1] / "docs/experiments.md"
_LONGEST_LIST = 6  # A longer one would not fit a table's cell, and stays in the record.
_NO_RUN = "No run has been recorded.\n"

Record = dict[str, Any]


def keep(record: Record) -> None:
    """Store a run, in place of any with the same preset and seed."""
    name = "{experiment}-{preset}-{seed}.json".format(**record)
    (FOLDER / name).write_text(json.dumps(record, indent=1) + "\n", encoding="utf-8")
    write_pages()


def write_pages() -> None:
    for file, text in pages().items():
        file.write_text(text, encoding="utf-8")


def pages() -> dict[Path, str]:
    """Each page's text, with its blocks made from the records."""
    runs: dict[str, list[Record]] = {name: [] for name in catalogue()}
    for file in sorted(FOLDER.glob("*.json")):
        record = json.loads(file.read_text(encoding="utf-8"))
        runs[record["experiment"]].append(record)
    return {
        TABLES: _filled(TABLES, "claims", _table, runs),
        MANUAL: _filled(MANUAL, "failures", _failures, runs),
    }


def _filled(
    page: Path, marker: str, describe: Callable[[list[Record]], str], runs: dict[str, list[Record]]
) -> str:
    """The page, in which each experiment's block describes its runs, preset by preset."""
    block = re.compile(rf"(<!-- {marker}: ([\w-]+) -->\n).*?(<!-- end -->)", re.DOTALL)
    text = page.read_text(encoding="utf-8")
    missing = set(runs) - {found[2] for found in block.finditer(text)}
    if missing:
        raise ValueError(f"{page} needs a <!-- {marker}: NAME --> block for {sorted(missing)}.")

    def written(found: re.Match[str]) -> str:
        by_preset = defaultdict(list)
        for run in sorted(runs[found[2]], key=lambda run: (run["preset"], run["seed"])):
            by_preset[run["preset"]].append(run)
        content = "\n".join(map(describe, by_preset.values())) or _NO_RUN
        return f"{found[1]}\n{content}\n{found[3]}"

    return block.sub(written, text)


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


def _claims(runs: list[Record]) -> dict[str, dict[int, Record]]:
    """Every claim that any of the runs made, by its name and then by seed."""
    claims = defaultdict(dict)
    for run in runs:
        for claim in run["claims"]:
            claims[claim["claim"]][run["seed"]] = claim
    return claims


def _failures(runs: list[Record]) -> str:
    verdicts = {name: _verdict(by_seed) for name, by_seed in _claims(runs).items()}
    holding = list(verdicts.values()).count("holds")
    first = runs[0]
    lines = [
        f"> `{first['experiment']}`, {_seeds([run['seed'] for run in runs])}: "
        f"{holding} of {len(verdicts)} claims hold."
    ]
    others = [f"> - “{name}” {text}" for name, text in verdicts.items() if text != "holds"]
    if others:
        lines += [">", *others]
    return "\n".join(lines) + "\n"


def _table(runs: list[Record]) -> str:
    first = runs[0]
    lines = [
        f"Preset `{first['preset']}`, {_seeds([run['seed'] for run in runs])}, "
        f"{min(run['seconds'] for run in runs):,.0f} s a run.",
        "",
        f"| Claim | Criterion | Measured with seed {first['seed']} | Verdict |",
        "|---|---|---|---|",
    ]
    for name, by_seed in _claims(runs).items():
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
    word = "seeds" if len(seeds) > 1 else "seed"
    return f"{word} {', '.join(map(str, seeds))}"


if __name__ == "__main__":
    write_pages()
