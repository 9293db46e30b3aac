"""The probe of a concept's holders is a linear discriminant with a shrunk covariance."""

from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.covariance import shrunk_covariance

from conceptlens.auditing.holders import WithinClasses
from conceptlens.edits.base import EDITED, PLAIN
from conceptlens.edits.trial import Trial


@pytest.mark.parametrize("width", [6, 50])
def test_the_probe_agrees_with_a_direct_solve(width):
    rng = np.random.default_rng(0)
    classes = np.arange(20) % 2
    features = rng.normal(size=(20, width)) @ rng.normal(size=(width, width)) + classes[:, None]
    shift = rng.normal(size=width)
    sides = {PLAIN: features, EDITED: features + shift}
    trial = Trial({name: SimpleNamespace(features=each) for name, each in sides.items()})

    centred = features - np.array([features[classes == k].mean(axis=0) for k in (0, 1)])[classes]
    scale = centred.std(axis=0) + 0.1 * centred.std()
    covariance = shrunk_covariance(np.cov(centred / scale, rowvar=False), 0.3)
    weights = np.linalg.solve(covariance, shift / scale) / scale
    expected = (features - features.mean(axis=0)) @ weights / (shift @ weights)
    strengths = WithinClasses(features, classes).probe(trial)(features)
    np.testing.assert_allclose(strengths, expected, atol=1e-8)
