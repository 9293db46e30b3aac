"""Whether the audit of a table finds a known leak, known proxies, and slices that were planted.

Titanic's column ``boat`` is filled in only for those who were saved. In Adult, marriage and the
role in the household stand in for sex. Slices are planted in Adult's rows as errors of the labels.
"""

import numpy as np
import pandas as pd
from sklearn.ensemble import HistGradientBoostingClassifier

import conceptlens as cl
from conceptlens.auditing.rows.levels import Levels
from conceptlens.auditing.rows.slices import weak_slices
from experiments.datasets import adult, locate
from experiments.frame import Claim, Setup

ROWS = 5000
USUAL_ERRORS, WEAK_ERRORS = 0.1, 0.35
SLICE_SHARES = (0.03, 0.15)


def run(setup: Setup) -> list[Claim]:
    people = adult(setup.data, with_gaps=True).sample(frac=1, random_state=setup.seed)
    return [*leaks(setup), proxies(setup, people), *slices(setup, people)]


def audited(setup: Setup, table: pd.DataFrame, label: str, hidden: str | None = None) -> cl.Audit:
    """The model is fitted to two thirds of the rows, and audited on the rest."""
    table = table.sample(frac=1, random_state=setup.seed)
    labels = table.pop(label)
    groups = table.pop(hidden) if hidden else None
    for name in table.select_dtypes(exclude="number"):
        is_common = table[name].isin(table[name].value_counts().index[:250]) | table[name].isna()
        table[name] = table[name].where(is_common, "other").astype("category")
    cut = 2 * len(table) // 3
    model = HistGradientBoostingClassifier(random_state=setup.seed).fit(table[:cut], labels[:cut])
    groups = None if groups is None else groups[cut:]
    return cl.audit(model, table[cut:], labels[cut:], groups=groups, progress=False)


def leaks(setup: Setup) -> list[Claim]:
    table = pd.read_csv(locate(setup.data, "titanic/titanic.csv"))
    claims = []
    for name, dropped in (("titanic", []), ("titanic without its leaks", ["boat", "body"])):
        found = audited(setup, table.drop(columns=dropped), "survived")
        named = [each.names[0] for each in found.findings if each.family == "leak"]
        if dropped:
            claims.append(Claim(name, {"leaks": len(named)}, not named, "no leak is named"))
        else:
            holds = found.summary().startswith("The column “boat”")
            claims.append(Claim(name, {"leaks": named}, holds, "the headline names boat"))
    return claims


def proxies(setup: Setup, people: pd.DataFrame) -> Claim:
    some = people.head(setup.choose(smoke=1500, laptop=None, paper=None))
    found = audited(setup, some, "income", hidden="sex")
    fractions = found.proxies().set_index("column")["fraction"].head(4).to_dict()
    holds = set(list(fractions)[:2]) == {"relationship", "marital-status"}
    return Claim(
        "proxies of sex in Adult", fractions, holds, "relationship and marital-status lead"
    )


def slices(setup: Setup, people: pd.DataFrame) -> list[Claim]:
    runs = setup.choose(smoke=2, laptop=200, paper=1000)
    rng = np.random.default_rng(setup.seed)
    overlaps, alarms = [], []
    for run in range(runs):
        table = people.drop(columns="income").sample(ROWS, random_state=rng).reset_index(drop=True)
        columns = [Levels.of(column) for _, column in table.items()]
        alarms.append(bool(weak_slices(columns, rng.random(ROWS) < USUAL_ERRORS, run)))
        is_weak = planted(table, 1 + run % 3, rng)
        is_wrong = rng.random(ROWS) < np.where(is_weak, WEAK_ERRORS, USUAL_ERRORS)
        found = weak_slices(columns, is_wrong, run)
        inside = rows_of(found[0].conditions, columns) if found else np.zeros(ROWS, dtype=bool)
        overlaps.append((inside & is_weak).sum() / (inside | is_weak).sum())
    share = np.mean(np.array(overlaps) > 0.5)
    return [
        Claim(
            "a planted slice is found",
            {"found": share, "median overlap": np.median(overlaps), "runs": runs},
            share >= 0.9,
            "in 90% of runs the first slice and the planted one share over half of their rows",
        ),
        Claim(
            "errors at random give no slice",
            {"with a slice": np.mean(alarms), "runs": runs},
            np.mean(alarms) <= 0.05,
            "at most 5% of runs get one",
        ),
    ]


def planted(table: pd.DataFrame, conditions: int, rng: np.random.Generator) -> np.ndarray:
    """The rows that share a random row's category, or its side of a random threshold."""
    while True:
        row = table.iloc[rng.integers(len(table))]
        inside = np.ones(len(table), dtype=bool)
        for name in rng.choice(table.columns, conditions, replace=False):
            column = table[name]
            if pd.api.types.is_numeric_dtype(column):
                inside &= (
                    column >= row[name] if rng.random() < 0.5 else column <= row[name]
                ).values
            else:
                inside &= (column == row[name]).values
        if SLICE_SHARES[0] <= inside.mean() <= SLICE_SHARES[1]:
            return inside


def rows_of(conditions: tuple[str, ...], columns: list[Levels]) -> np.ndarray:
    meets = {
        str(levels.condition(chosen)): chosen[levels.codes]
        for levels in columns
        for chosen in levels.simple()
    }
    return np.all([meets[each] for each in conditions], axis=0)
