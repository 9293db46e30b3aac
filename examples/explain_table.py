"""Explain one prediction of a gradient-boosting model on a CSV with text columns.

Without a CSV it makes up loans, which are approved for a high income AND a permanent job.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier

import conceptlens as cl

OUT = Path("conceptlens-out/explain_table")


def make_up_loans(count: int = 3000) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    loans = pd.DataFrame(
        {
            "income": rng.integers(15_000, 85_000, count),
            "job": rng.choice(["temporary", "permanent", "none"], count, p=[0.5, 0.4, 0.1]),
            "age": rng.integers(18, 70, count),
            "region": rng.choice(["north", "south", "east", "west"], count),
        }
    )
    loans.loc[0, ["income", "job"]] = 72_000, "permanent"
    qualifies = (loans["income"] > 60_000) & (loans["job"] == "permanent")
    approved = rng.random(count) < np.where(qualifies, 0.95, 0.05)
    return loans.assign(decision=np.where(approved, "approved", "refused"))


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("csv", nargs="?", type=Path, help="a table with a header")
parser.add_argument("--label-column", help="the column to predict (default: the last)")
parser.add_argument("--row", type=int, default=0, help="the row to explain, counted from 0")
args = parser.parse_args()

table = pd.read_csv(args.csv) if args.csv else make_up_loans()
labels = table.pop(args.label_column or table.columns[-1])
table = table.astype(dict.fromkeys(table.select_dtypes(exclude="number"), "category"))
model = HistGradientBoostingClassifier(max_depth=3, max_iter=40, random_state=0).fit(table, labels)

# A masked column takes the values of the reference's rows, and the scores are averaged. So each
# effect compares this row with the others.
explanation = cl.explain(model, table.iloc[args.row], reference=table)

print(explanation)
print("Report:", cl.report(explanation).save(OUT / "report.html"))
