import numpy as np
import pytest
from sklearn.linear_model import Ridge

from sercore.encoders.ridge import cross_validate_ridge


@pytest.mark.parametrize("feature_count", [10, 40, 120], ids=["primal", "dual", "wide dual"])
@pytest.mark.parametrize("fold_count", [2, 7])
def test_cross_validation_matches_refitting_sklearn_ridge(feature_count, fold_count):
    rng = np.random.default_rng(0)
    features = rng.normal(0.5, 1, (80, feature_count)).astype(np.float32) / feature_count**0.5
    targets, weights = np.eye(3)[rng.integers(3, size=80)], rng.uniform(0.2, 20, 80)
    folds, penalties = np.array_split(rng.permutation(80), fold_count), (0.1, 10)

    fits = cross_validate_ridge(features, targets, weights, folds=folds, penalties=penalties)

    inputs = features.astype(float)
    for penalty, (solution, scores) in zip(penalties, fits, strict=True):
        expected = Ridge(penalty).fit(inputs, targets, weights)
        np.testing.assert_allclose(solution[:-1], expected.coef_.T, atol=1e-3)
        np.testing.assert_allclose(solution[-1], expected.intercept_, atol=1e-3)
        for test in folds:
            train = np.delete(np.arange(80), test)
            expected = Ridge(penalty).fit(inputs[train], targets[train], weights[train])
            np.testing.assert_allclose(scores[test], expected.predict(inputs[test]), atol=1e-3)
