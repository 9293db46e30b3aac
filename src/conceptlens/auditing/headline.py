"""The sentences with which an audit opens. They use only figures that its tables show."""

from collections.abc import Sequence

import pandas as pd

from conceptlens.auditing.findings import (
    ADD,
    DUPLICATES,
    REMOVE,
    SWAP,
    Fact,
    Finding,
    TestedEdit,
)

_DOING = {
    ADD: "Adding it to inputs of other classes",
    REMOVE: "Removing it from inputs that have it",
    SWAP: "Swapping it for a counterpart in inputs that have it",
}


def on_concepts(
    suspects: Sequence[Finding], findings: Sequence[Finding], *, without_subject: bool
) -> str:
    """The first sentence, which a report shows large."""
    opening = "The model is right without the subject. " if without_subject else ""
    if not suspects:
        return opening + _on_no_suspect(findings)
    first = suspects[0]
    named = f"{first.title} in the class “{first.label}”"
    if first.is_newly_relied_on:
        return (
            f"This version relies on {named} far more than the previous one did. {opening}".strip()
        )
    if without_subject:
        return (
            f"The model is right without the subject, so look first at {named}{_frame(suspects)}."
        )
    if first.is_like_its_class:
        return (
            f"All that was found looks like the classes themselves, and the strongest is {named}."
        )
    return f"Look first at {named}."


def evidence(found: Finding, description: str, share: float) -> str:
    amount = "under 1%" if 0 < share < 0.01 else f"{share:.0%}"
    sentences = [f"It is {description}, found in {amount} of the class.", on_edit(found)]
    newest = next((each for each in found.edits if each.is_new), None)
    if newest is not None:
        sentences[1] = on_edit(newest)
        sentences.append(f"The previous model's log-odds moved by {newest.previous:z.0%}.")
    return " ".join(sentences)


def on_edit(tested: TestedEdit) -> str:
    flips = f"flips {tested.flips:.0%} of them, while a control edit flips {tested.control:.0%}."
    if pd.isna(tested.shift):
        return f"{_DOING[tested.action]} {flips}"
    shift = f"moves their log-odds by {tested.shift:z.0%} of the gap between the classes"
    return f"{_DOING[tested.action]} {shift}, and {flips}"


def on_data(facts: Sequence[Fact]) -> list[str]:
    """The property that predicts the label best, and all duplicates."""
    properties = [each for each in facts if each.subject != DUPLICATES]
    duplicates = [each for each in facts if each.subject == DUPLICATES]
    return [each.sentence for each in properties[:1] + duplicates]


def on_groups(table: pd.DataFrame) -> str:
    worst = table.iloc[0]
    return (
        f"The worst group is “{worst['group']}” in the class “{worst['label']}”, with an accuracy "
        f"of {worst['accuracy']:.0%} on {worst['inputs']:,} inputs (95% interval "
        f"{worst['low']:.0%} to {worst['high']:.0%})."
    )


def on_changes(table: pd.DataFrame, *, any_is_new: bool) -> str:
    broken = (table["previous"] == table["label"]).sum()
    mended = (table["predicted"] == table["label"]).sum()
    sentence = (
        f"Since the previous model, the answer changed on {len(table):,} inputs: {broken:,} are "
        f"now wrong, and {mended:,} are now right."
    )
    return sentence if any_is_new else f"{sentence} None of the concepts that were found is new."


def _frame(suspects: Sequence[Finding]) -> str:
    """A background includes the margins, so a frame of half its weight may be the real cause."""
    first = suspects[0]
    frame = next((each for each in suspects if each.kind == "frame"), first)
    is_rival = frame is not first and frame.importance >= first.importance / 2
    return f", and at {frame.title} in “{frame.label}”" if is_rival else ""


def _on_no_suspect(findings: Sequence[Finding]) -> str:
    if not findings:
        return "No concept was found to test."
    most = max(findings, key=lambda each: each.flips - each.control)
    return (
        "No edit that was tried clearly moves the model. The most flips in the table are "
        f"{most.flips:.0%} of {most.hosts:,} inputs, against {most.control:.0%} under the control, "
        f"for {most.title}."
    )
