"""Fields that earlier releases stored in another form."""

from typing import Any

from conceptlens.core.stored_notes import decode_note


def migrated(kind: str, fields: dict[str, Any]) -> dict[str, Any]:
    """A stored result's fields, with a kind for each of its notes."""
    fields = dict(fields)
    if kind in ("completeness", "concept_shap") and "notes" not in fields:
        fields["notes"] = (*_doubts_of_completeness(fields), *fields.pop("assumptions", ()))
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
