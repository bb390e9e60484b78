"""The forms in which a `Classifier` takes its previous model."""

from os import PathLike
from typing import Any

from sklearn.frozen import FrozenEstimator

from derand_torch.errors import DerandError
from derand_torch.retraining.previous import Previous
from derand_torch.retraining.retrain import check_retraining
from derand_torch.saving.model import Model
from derand_torch.saving.save_load import load
from derand_torch.strategies.base import Strategy


def previous_model(given: Any, strategy: Strategy, max_flips: Any) -> Previous | None:
    check_retraining(strategy, given, max_flips)
    if given is None:
        return None
    model = load(str(given)) if isinstance(given, str | PathLike) else model_in(given)
    if model is None:
        raise DerandError(
            "previous must be a saved folder, a loaded model or a fitted dr.Classifier, and this "
            f"{type(given).__name__} is none of those. In the grid of a search, wrap a fitted one in "
            "FrozenEstimator."
        )
    return Previous.of(model.module, model.schema)


def model_in(given: Any) -> Model | None:
    """That of a fitted `Classifier`, or the loaded one."""
    if isinstance(given, FrozenEstimator):
        return model_in(given.estimator)
    if hasattr(given, "_as_model") and given.__sklearn_is_fitted__():
        return given._as_model()
    return given if isinstance(given, Model) else None
