"""What scikit-learn's inspection tools ask of a fitted estimator, without importing scikit-learn."""

from typing import Any, NoReturn

import numpy as np

from derand_torch.errors import DerandError


class Inspectable:
    """For a model with `predict`, `_labels` (none in regression) and `_probabilities` of those labels."""

    def predict(self, frame: Any) -> np.ndarray:
        raise NotImplementedError

    def _labels(self) -> np.ndarray:
        raise NotImplementedError

    def _probabilities(self, frame: Any) -> np.ndarray:
        raise NotImplementedError

    @property
    def classes_(self) -> np.ndarray:
        """Sorted, as scikit-learn's metrics assume, so the positive label need not be the last."""
        return self._labels()[self._sorted()]

    def predict_proba(self, frame: Any) -> np.ndarray:
        """The estimated probability of each of `classes_`. The likeliest need not be the decision."""
        if not len(self._labels()):
            raise DerandError("A regression model has no classes to give probabilities of. Use predict.")
        return self._probabilities(frame)[:, self._sorted()]

    def score(self, frame: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy, or in regression R². For the risk score of each row, see `predict_score`."""
        from sklearn.metrics import accuracy_score, r2_score

        measure = accuracy_score if len(self._labels()) else r2_score
        return float(measure(y, self.predict(frame), sample_weight=sample_weight))

    def fit(self, *args: Any, **kwargs: Any) -> NoReturn:
        """scikit-learn tells an estimator by this method."""
        raise DerandError("A loaded model cannot be fitted again. Train a new one.")

    def __sklearn_is_fitted__(self) -> bool:
        return True

    def __sklearn_tags__(self) -> Any:
        from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin

        kind = ClassifierMixin if len(self._labels()) else RegressorMixin
        return type("Like", (kind, BaseEstimator), {})().__sklearn_tags__()

    def _sorted(self) -> list[int]:
        labels = self._labels().tolist()
        return sorted(range(len(labels)), key=lambda index: (isinstance(labels[index], str), labels[index]))
