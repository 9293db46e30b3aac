"""Fields that earlier releases stored in another form."""

from dataclasses import replace
from typing import Any

import numpy as np

from conceptlens.core.stored_notes import decode_note
from conceptlens.games.fitted import Fitted


def migrated(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """A stored result's fields, in today's form."""
    fields = dict(fields)
    if kind in ("completeness", "concept_shap") and "notes" not in fields:
        fields["notes"] = (*_doubts_of_completeness(fields), *fields.pop("assumptions", ()))
    if kind == "explanation" and "concepts" in fields:
        names = fields.keys() & {"concepts", "fidelity", "active_interactions", "sampling"}
        fields["fit"] = Fitted(**{name: fields.pop(name) for name in names})
    if kind == "audit":
        # Before pairs of texts could be audited, only images were searched in a layer.
        fields.setdefault("input_kind", "text" if fields["layer"] is None else "image")
        fields["findings"] = tuple(_with_errors(each, fields) for each in fields["findings"])
    if kind == "check" and "outcomes" not in fields:
        fields |= _outcomes_of_check(fields)
    if "notes" in fields:
        fields["notes"] = tuple(decode_note(note) for note in fields["notes"])
    return fields


def _doubts_of_completeness(fields: dict[str, Any]) -> list[str]:
    """Files without ``notes`` hold no doubts: their readers derived them by these rules."""
    doubts = []
    least_score = fields["score"] - 2 * fields["standard_error"]
    if any(score >= least_score for score in fields.get("random_scores", ())):
        doubts.append(
            "The same number of random directions can do as well, so this completeness is no "
            "evidence that the model uses these particular concepts."
        )
    if fields["held_out"] < 100:
        doubts.append(
            f"Only {fields['held_out']} inputs were held out, so small differences are noise."
        )
    return doubts


def _with_errors(finding: Any, audit: dict[str, Any]) -> Any:
    """Files whose findings have no ``errors`` tried none. Their readers estimated them so."""
    if finding.errors is not None:
        return finding
    is_own = audit["classes"] == finding.target
    is_chosen = audit["predicted"] == finding.target
    holds = np.zeros_like(is_own)
    holds[finding.holders] = True
    false_alarms = (holds & ~is_own & is_chosen).sum()
    having = is_chosen[is_own & holds]
    lacking = is_chosen[is_own & ~holds]
    extra_misses = len(lacking) * having.mean() - lacking.sum() if len(having) else 0
    return replace(finding, errors=int(false_alarms + round(max(extra_misses, 0))))


def _outcomes_of_check(fields: dict[str, Any]) -> dict[str, Any]:
    """Files without ``outcomes`` only added each concept, and went by its mean shift alone."""
    reliance = fields["reliance"]
    count = len(reliance)
    return {
        "outcomes": tuple(
            "passed" if each <= fields["threshold"] else "failed" for each in reliance
        ),
        "tried": (("adding it to inputs of other classes",),) * count,
        "upper": reliance + 1.645 * fields["standard_errors"],  # At 95%, on one side.
        "limits": np.full(count, fields["threshold"]),
        "most_flips": np.full(count, np.nan),
        "needed": (0,) * count,
    }
