"""``python -m benchmarks.census [--rows N] [--out DIR]``: a table, averaged over real rows.

Gradient boosting learns income from UCI Adult without the column ``sex``. Held-out rows are then
explained, and the gap between the sexes is split among the other 13 columns.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from sklearn.ensemble import HistGradientBoostingClassifier

import conceptlens as cl
from benchmarks.measure import measure
from experiments.datasets import DEFAULT_FOLDER, adult


def prepare(rows: int, out: Path) -> Callable[[], str]:
    table = adult(DEFAULT_FOLDER).sample(frac=1, random_state=0)
    income, sex = table.pop("income"), table.pop("sex")
    table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
    model = HistGradientBoostingClassifier(random_state=0).fit(table[rows:], income[rows:])

    def work() -> str:
        started = time.process_time()
        many = cl.explain_many(model, table[:rows], baseline="average", reference=table[rows:])
        cl.save(many, out / "result.conceptlens")
        cl.report(many).save(out / "report.html")
        exact = sum(each.method == "exact" for each in many)
        return (
            f"{many!r}\n{many.gap(sex)}\n{exact} of {rows} rows are exact. "
            f"Processor time: {time.process_time() - started:.0f} s."
        )

    return work


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=300)
    parser.add_argument("--out", type=Path, default=Path("conceptlens-out"))
    asked = parser.parse_args()
    asked.out.mkdir(parents=True, exist_ok=True)
    found = measure(partial(prepare, asked.rows, asked.out))
    print(f"{found.result}\nTime: {found.seconds:.0f} s. Peak memory: {found.gigabytes:.2f} GB.")
