"""The dataclasses that a result file may hold, under names that never change.

Loading builds only these classes, so a file cannot name code to run.
"""

import importlib

_CLASSES = {
    "answer_parts": "interactions.single.explanation.AnswerParts",
    "audit": "auditing.result.Audit",
    "audit_backdrop": "edits.kinds.backdrop.Backdrop",
    "audit_condition": "edits.kinds.refill.Condition",
    "audit_crop": "edits.kinds.crop.Crop",
    "audit_delete": "edits.kinds.delete.Delete",
    "audit_exchange": "edits.kinds.exchange.Exchange",
    "audit_fact": "auditing.findings.Fact",
    "audit_finding": "auditing.findings.Finding",
    "audit_insert": "edits.kinds.insert.Insert",
    "audit_paste": "edits.kinds.paste.Paste",
    "audit_proxy": "auditing.findings.Proxy",
    "audit_refill": "edits.kinds.refill.Refill",
    "audit_reframe": "edits.kinds.reframe.Reframe",
    "audit_restyle": "edits.kinds.restyle.Restyle",
    "audit_slice": "auditing.findings.Slice",
    "audit_tested_edit": "auditing.findings.TestedEdit",
    "baseline_comparison": "interactions.single.comparison.BaselineComparison",
    "basis_decomposition": "directions.importance.results.basis.BasisDecomposition",
    "bottleneck_prediction": "trainable.bottleneck.results.BottleneckPrediction",
    "causal_effect": "directions.causal.result.CausalEffect",
    "check": "auditing.check_result.Check",
    "cloud_view": "inputs.views.CloudView",
    "completeness": "directions.completeness.result.Completeness",
    "concept_shap": "directions.completeness.result.ConceptSHAP",
    "concepts": "directions.concepts.Concepts",
    "counterfactuals": "interactions.single.changes.Counterfactuals",
    "discovery": "discovery.result.Discovery",
    "discovery_curves": "discovery.result.Curves",
    "discovery_firing": "discovery.result.Firing",
    "dissection": "discovery.counterfactual.result.Dissection",
    "explanation": "interactions.single.explanation.Explanation",
    "explanations": "interactions.many.explanations.Explanations",
    "fitted": "games.fitted.Fitted",
    "image_text_view": "inputs.views.ImageTextView",
    "image_view": "inputs.views.ImageView",
    "integrated_sensitivity": "directions.importance.results.integrated.IntegratedSensitivity",
    "interaction_index": "games.attribution.indices.InteractionIndex",
    "interaction_labels": "interplay.labels.InteractionLabels",
    "interactions": "games.attribution.dividends.Interactions",
    "interactive_concept": "games.terms.InteractiveConcept",
    "intervention_curve": "trainable.bottleneck.results.InterventionCurve",
    "leakage": "trainable.leakage_result.Leakage",
    "leaves": "games.trees.leaves.Leaves",
    "measured_concepts": "interplay.measured.MeasuredConcepts",
    "model_contrast": "directions.importance.results.contrast.ModelContrast",
    "plan_explanation": "plans.explain.PlanExplanation",
    "plan_reason": "plans.search.PlanReason",
    "proposals": "discovery.result.Proposals",
    "regression_concepts": "directions.importance.results.regression.RegressionConcepts",
    "repair": "auditing.repairing.result.Repair",
    "sampling": "games.sampled.estimate.Sampling",
    "series_view": "inputs.views.SeriesView",
    "study": "interactions.study.result.Study",
    "study_comparison": "interactions.study.result.StudyComparison",
    "table_view": "inputs.views.TableView",
    "tcav": "directions.tcav.result.TCAVResult",
    "text_view": "inputs.views.TextView",
    "tree_game": "games.trees.game.TreeGame",
    "walks": "games.sampled.walks.Walks",
}
_KINDS = {f"conceptlens.{path}": kind for kind, path in _CLASSES.items()}


def kind_of(cls: type) -> str | None:
    """The stored name of a class, if it has one."""
    return _KINDS.get(f"{cls.__module__}.{cls.__qualname__}")


def class_of(kind: str) -> type | None:
    """The class stored under ``kind``, imported only now since some need PyTorch."""
    if kind not in _CLASSES:
        return None
    module, _, name = _CLASSES[kind].rpartition(".")
    found: type = getattr(importlib.import_module(f"conceptlens.{module}"), name)
    return found
