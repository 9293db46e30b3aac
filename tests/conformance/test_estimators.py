"""What the outputs of scikit-learn's estimators mean, against their own methods on one row."""

import numpy as np
import pytest
from scipy.sparse import csr_matrix
from scipy.special import logit
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import FixedThresholdClassifier
from sklearn.multiclass import OneVsRestClassifier
from sklearn.multioutput import ClassifierChain, MultiOutputClassifier
from sklearn.svm import SVC, LinearSVC

import conceptlens as cl
from tests.conformance.oracle import assert_explains

X = np.random.default_rng(0).normal(size=(120, 3))
TAGS = np.column_stack([X[:, 0] > 0, X[:, 0] + X[:, 1] > 0, X[:, 2] > 0]).astype(int)
CLASSES = np.array(["ox", "lion", "ant"])[X.argmax(axis=1)]


def chance(model, row):
    return logit(model.predict_proba(row)[0, 1])


# The estimator, its labels, the target, the score's name, and that score from its own method.
ESTIMATORS = {
    "softmax": (LogisticRegression(), CLASSES, "lion", "log_odds", chance),
    "float labels": (LogisticRegression(), 3.0 + TAGS[:, 0], "4", "log_odds", chance),
    "one against the rest": (
        OneVsRestClassifier(LogisticRegression()),
        TAGS,
        1,
        "log_odds",
        chance,
    ),
    "sparse labels": (
        OneVsRestClassifier(LogisticRegression()),
        csr_matrix(np.eye(3)[X.argmax(axis=1)]),
        1,
        "log_odds",
        chance,
    ),
    "chain": (ClassifierChain(LogisticRegression()), TAGS, 1, "log_odds", chance),
    "multi-output": (
        MultiOutputClassifier(LogisticRegression()),
        TAGS,
        1,
        "log_odds",
        lambda model, row: logit(model.predict_proba(row)[1][0, 1]),
    ),
    "forest that is certain": (
        RandomForestClassifier(3, random_state=0),
        TAGS[:, 0],
        1,
        "probability",
        lambda model, row: model.predict_proba(row)[0, 1],
    ),
    "one margin": (
        LinearSVC(),
        TAGS[:, 0],
        0,
        "margin",
        lambda model, row: -model.decision_function(row)[0],
    ),
    "regression": (Ridge(), X @ X[:3], 1, "output", lambda model, row: model.predict(row)[0, 1]),
}


@pytest.mark.parametrize("name", ESTIMATORS)
def test_the_score_is_the_estimators_own(name):
    model, labels, target, score, own = ESTIMATORS[name]
    found = cl.explain(model.fit(X, labels), X[0], baseline=-X[0], target=target)
    assert found.score == score
    assert_explains(found, lambda present: own(model, np.where(present, X[0], -X[0])[None]))


def test_the_default_target_is_what_predict_gives():
    model = FixedThresholdClassifier(LogisticRegression(), threshold=0.05).fit(X, TAGS[:, 0])
    row = np.array([-0.2, 0, 0])
    assert model.predict_proba(row[None])[0, 1] < 0.5
    assert cl.explain(model, row, baseline=1).target == model.predict(row[None])[0] == 1


def test_margins_of_pairs_of_classes_are_refused():
    with pytest.raises(cl.ConceptLensError, match="ovr"):
        cl.explain(SVC(decision_function_shape="ovo").fit(X, CLASSES), X[0], baseline=0)


def test_declared_probabilities_come_from_predict_proba():
    model = LogisticRegression().fit(X, CLASSES)
    bundle = cl.ModelBundle(model=model, name="model", outputs="probabilities")
    found = cl.explain(bundle, X[0], baseline=0, target="lion")
    assert found.prediction == pytest.approx(chance(model, X[:1]))
