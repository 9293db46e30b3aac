"""The sentences with which an audit opens. They use only figures that its tables show."""

from collections.abc import Sequence
from itertools import groupby

import pandas as pd

from conceptlens.auditing.findings import (
    ADD,
    DUPLICATES,
    LEAK,
    REMOVE,
    SWAP,
    Fact,
    Finding,
    Proxy,
    Slice,
    TestedEdit,
)
from conceptlens.core.text import listed

_NAMED = 3  # Leaks or proxies, as many as a sentence holds.
_STANDARD_ERRORS = 3  # For a proxy, since it is the best of many columns.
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
    if first.family == LEAK:
        return (
            f"The column “{first.names[0]}” looks like a leak, and the model relies on it "
            f"({first.concept}, in the class “{first.label}”)."
        )
    if first.kind == "column":
        return f"No column that the model relies on looks like a leak. It relies most on {named}."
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
    """The first leaks, the property that predicts the label best, and all duplicates."""
    properties = [each for each in facts if each.subject not in (DUPLICATES, LEAK)]
    leaks = [each for each in facts if each.subject == LEAK][:_NAMED]
    duplicates = [each for each in facts if each.subject == DUPLICATES]
    return [each.sentence for each in leaks + properties[:1] + duplicates]


def on_slices(slices: Sequence[Slice]) -> str:
    if not slices:
        return "No slice of up to three conditions had clearly more errors on held-out rows."
    worst = slices[0]
    return (
        f"Its clearest weak slice is where {' and '.join(worst.conditions)}: it is wrong on "
        f"{worst.error_rate:.0%} of {worst.tested:,} held-out rows there, and on "
        f"{worst.elsewhere:.0%} elsewhere."
    )


def by_gap(proxies: Sequence[Proxy]) -> list[list[Proxy]]:
    """Those of each pair of groups."""
    return [list(some) for _, some in groupby(proxies, lambda each: (each.higher, each.lower))]


def on_gap(proxy: Proxy, gap: float) -> str:
    """With no full stop."""
    groups = f"for “{proxy.higher}” than for “{proxy.lower}”"
    return f"On average {proxy.score} is {gap:.2g} higher {groups}"


def on_proxies(proxies: Sequence[Proxy]) -> str:
    """For the two groups with the widest gap."""
    shares = max(by_gap(proxies), key=lambda some: sum(each.share for each in some))
    first = shares[0]
    gap = sum(each.share for each in shares)
    sentence = on_gap(first, gap)
    clear = [each for each in shares if each.share > _STANDARD_ERRORS * each.standard_error]
    names = [f"“{each.column}” ({each.share:.2g})" for each in clear[:_NAMED]]
    if not names:
        return f"{sentence}, and no column clearly carries that."
    return f"{sentence}, most of all through {listed(names)}."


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
