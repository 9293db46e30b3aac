"""A plan beside its alternative, and the reasons for the difference."""

import math
from itertools import zip_longest

import numpy as np
import pandas as pd

from conceptlens.plans.explain import PlanExplanation
from conceptlens.reporting.figures import Axis, Chart, Series, panels
from conceptlens.reporting.sections.base import Section
from conceptlens.reporting.style import number


def plan_explanation(result: PlanExplanation) -> Section:
    pairs = zip_longest(
        _steps(result.plan, result.plan_costs),
        _steps(result.alternative, result.alternative_costs),
        fillvalue="",
    )
    steps = [(step, *pair) for step, pair in enumerate(pairs, 1)]
    errors = [(name, *rates) for name, rates in result.error_rates.items() if any(rates)]
    chart = _cost_chart(result)
    return Section(
        title="Why this plan, and not the alternative?",
        content={
            "chart": chart,
            "candidates": result.to_frame(),
            "steps": pd.DataFrame(steps, columns=["step", "plan", "alternative"]),
            "errors": pd.DataFrame(errors, columns=["concept", "miss rate", "false alarm rate"]),
        },
        figure=panels(9, 3.6, chart.draw),
        settings={"Concepts": len(result.error_rates), "Distinct states": result.states or None},
        warns=result.verdict == "unexplained",
    )


def _steps(actions: tuple[str, ...], costs: tuple[float, ...]) -> list[str]:
    return [
        f"{action} ({'fails' if math.isinf(cost) else number(cost)})"
        for action, cost in zip(actions, costs, strict=True)
    ]


def _cost_chart(result: PlanExplanation) -> Chart:
    ours = np.cumsum([0.0, *result.plan_costs])
    theirs = np.cumsum([0.0, *result.alternative_costs])
    name = "Alternative, until it fails" if math.isinf(theirs[-1]) else "Alternative"
    series = [
        Series("Plan", np.arange(len(ours)), ours, "line"),
        Series(name, np.arange(len(theirs)), theirs, "joined", "negative"),
    ]
    x = Axis.linear("Step", [0, max(len(ours), len(theirs)) - 1], whole=True)
    y = Axis.linear("Cost so far", [*ours, *theirs])
    return Chart("The plan and the alternative", x, y, series)
