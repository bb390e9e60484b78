"""Asks any of our models for its decisions, in the numbers that rates are counted in."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.schema import GROUP
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.estimators.numbering import class_indices
from derand_torch.kernels.inputs import Inputs, as_matrix
from derand_torch.kernels.output import Output
from derand_torch.rates.problem import Problem, is_regression
from derand_torch.saving.model import Model, keys_of


@dataclass(frozen=True)
class Decided:
    """A model's decisions on some rows, and what it knows of them.

    Attributes:
        classes: The labels, by their number; empty in regression.
        is_numbered: The model took numbers, so labels and groups may be numbered too.
        group_columns: Those whose intersection was the group in training, if they are known.
        features: The rows as a schema encodes them, by which the model's `origin` knows its training rows.
    """

    decisions: Tensor
    output: Output
    classes: list[Any]
    is_numbered: bool = False
    key: Tensor | None = None
    group_columns: Sequence[str] = ()
    features: Tensor | None = None
    origin: Mapping[str, Any] = field(default_factory=dict)

    @staticmethod
    def of(predicted: np.ndarray, classes: Sequence[Any] | None, problem: Problem) -> "Decided":
        """From predictions in the user's own labels or units."""
        if is_regression(problem) and predicted.dtype.kind == "f":
            values = torch.tensor(predicted)
            bounded = bool(((values >= 0) & (values <= 1)).all())
            return Decided(values, Output("regression", bounded=bounded), [])
        if classes is None:
            raise DerandError(
                "This model has no classes_. For a regression, give the problem squared_error()."
            )
        output = Output("binary") if len(classes) == 2 else Output("multiclass", len(classes))
        return Decided(class_indices(predicted, classes, "The prediction"), output, list(classes))


def problem_of(model: Any) -> Problem | None:
    """The one that it was saved or fitted with."""
    return model.problem if isinstance(model, Model) else getattr(model, "_problem", None)


def decide(model: Any, x: Any, group: Any, key: Any, problem: Problem) -> Decided:
    if isinstance(model, Model):
        return _by_module(model, x, key)
    if hasattr(model, "_decided"):  # a Classifier, or what a from_* function returned
        decided = model._decided(x, group, key, problem)
    elif hasattr(model, "predict"):
        decided = Decided.of(np.asarray(model.predict(x)), getattr(model, "classes_", None), problem)
    else:
        raise DerandError(
            f"A {type(model).__name__} makes no decisions to certify. Pass one of Derandomize's models, a "
            "loaded model, a Classifier, or what a from_* function returned."
        )
    return decided if key is None else replace(decided, key=keys_of(key, len(decided.decisions)))


def _warn_of_nan(inputs: Inputs) -> None:
    """They are not refused, since a network may fill them in itself."""
    has_nan = torch.stack([as_matrix(tensor).isnan().any(1).cpu() for tensor in inputs.tensors()]).any(0)
    if has_nan.any():
        message = (
            f"{int(has_nan.sum()):,} of the rows hold a NaN, from row {int(has_nan.nonzero()[0])} on. Unless "
            "your network fills those in, its answers for them ignore their other values. Fill them in."
        )
        warnings.warn(message, DerandWarning, stacklevel=5)


def _by_module(model: Model, x: Any, key: Any) -> Decided:
    inputs = Inputs(x if isinstance(x, tuple) else (x,))
    if inputs.tensors():
        _warn_of_nan(inputs)
        key = None if key is None else keys_of(key, inputs.rows)
    else:
        encoded, key = model.encode(x, key)
        inputs = Inputs((encoded,))
    features = inputs.tensors()[0]
    decisions = model.module.decisions(inputs, None if key is None else key.to(features.device)).cpu()
    output = model.module.members.output
    schema = model.schema
    if schema is None:
        classes = [] if output.kind == "regression" else list(range(output.classes))
        return Decided(decisions, output, classes, is_numbered=True, key=key)
    return Decided(
        decisions,
        output,
        schema.classes,
        is_numbered=not isinstance(x, pd.DataFrame),
        key=key,
        group_columns=schema.attributes[GROUP].columns if GROUP in schema.attributes else (),
        features=features,
        origin=model.module.origin,
    )
