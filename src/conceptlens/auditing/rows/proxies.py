"""The columns through which a model's scores differ between known groups."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from conceptlens.auditing.findings import Proxy
from conceptlens.auditing.rows.labelled import LabelledRows
from conceptlens.core.notes import collecting
from conceptlens.interactions.many.explain_many import explain_many
from conceptlens.interactions.many.gap import Gap
from conceptlens.interactions.many.overview import Overview
from conceptlens.readers.inspection import estimator_of
from conceptlens.readers.trees.libraries import has_trees

_MOST_GROUPS = 8
_SMALLEST_GROUP = 10
# The rows that are explained, in all. A share's standard error is then a few percent of a wide gap.
_EXPLAINED = 600
_EXPLAINED_BY_TREES = 4000  # Which take no longer.


def proxies_of(data: LabelledRows, groups: Sequence[str], scores: np.ndarray) -> tuple[Proxy, ...]:
    """Each group against the largest, for the class whose log-odds ``scores`` differ most."""
    sizes = Counter(groups).most_common(_MOST_GROUPS)
    names = [name for name, size in sizes if size >= _SMALLEST_GROUP]
    if len(names) < 2:
        return ()
    members = np.array(groups, dtype=object)
    means = pd.DataFrame(scores).groupby(members).mean().loc[names]
    targets = np.unique(data.classes)
    spreads = np.ptp(means[targets].to_numpy(), axis=0)
    target = int(targets[-1] if len(targets) == 2 else targets[spreads.argmax()])
    is_fast = len(targets) == 2 and has_trees(estimator_of(data.network.bundle.model))
    count = (_EXPLAINED_BY_TREES if is_fast else _EXPLAINED) // len(names)
    rows = np.concatenate([data.drawn(count, "proxies", members == name) for name in names])
    with collecting({}):  # How the rows were masked is no finding of the audit.
        many = explain_many(
            data.network.bundle,
            data.as_given(rows),
            reference=data.as_given(np.arange(len(members))),
            target=data.as_target(target),
            seed=data.seed,
            batch_size=data.network.given_batch_size,
            progress=data.progress,
        )
    explained = members[np.delete(rows, [position for position, _, _ in many.failed])]
    found = []
    for name in names[1:]:
        both = np.flatnonzero((explained == name) | (explained == names[0]))
        gap = Gap(Overview([many[k] for k in both.tolist()], None), explained[both].tolist())
        for row in gap.frame.itertuples():
            found.append(
                Proxy(
                    column=row.player,
                    higher=gap.higher,
                    lower=gap.lower,
                    score=many[0].subject,
                    share=row.share,
                    fraction=row.fraction,
                    standard_error=row.standard_error,
                )
            )
    return tuple(found)
