"""Asks any of our models for its decisions, in the numbers that rates are counted in."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.estimators.labelling import class_indices
from derand_torch.estimators.stable import StableModel
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.inputs import Inputs
from derand_torch.kernels.output import Output
from derand_torch.rates.problem import Problem, is_regression
from derand_torch.saving.model import Model, keys_of


@dataclass(frozen=True)
class Decided:
    """`is_numbered` says that the model took numbers, so that labels and groups may be numbered too."""

    decisions: Tensor
    output: Output
    classes: list[Any]  # the labels, by their number; empty in regression
    is_numbered: bool
    key: Tensor | None
    features: Tensor | None = None  # as a schema encodes them


def decide(model: Any, x: Any, group: Any, key: Any, problem: Problem) -> Decided:
    if isinstance(model, Deterministic):
        model = Model(model)
    if isinstance(model, Model):
        return _by_module(model, x, key)
    if not hasattr(model, "predict"):
        raise DerandError(
            f"A {type(model).__name__} makes no decisions to certify. Pass one of Derandomize's models, a "
            "loaded model, a Classifier, or what a from_* function returned."
        )
    return _by_predict(model, x, group, key, problem)


def _by_module(model: Model, x: Any, key: Any) -> Decided:
    inputs = Inputs(x if isinstance(x, tuple) else (x,))
    if inputs.tensors():
        key = None if key is None else keys_of(plain(key), inputs.rows)
    else:
        encoded, key = model.encode(x, plain(key))
        inputs = Inputs((encoded,))
    device = inputs.tensors()[0].device
    decisions = model.module.decisions(inputs, None if key is None else key.to(device)).cpu()
    output = model.module.members.output
    classes = [] if output.kind == "regression" else list(range(output.classes))
    if model.schema is None:
        return Decided(decisions, output, classes, True, key)
    is_numbered = not isinstance(x, pd.DataFrame)
    return Decided(decisions, output, model.schema.classes, is_numbered, key, inputs.tensors()[0])


def _by_predict(model: Any, x: Any, group: Any, key: Any, problem: Problem) -> Decided:
    classes = getattr(model, "classes_", None)
    if isinstance(model, StableModel):
        sensitive_features = group if _reads_groups(model) else None
        predicted = model.predict(x, sensitive_features, None if model._rows.clustered else plain(key))
        classes = model._outside.classes
        if classes is None and not model._outside.values:
            classes = range(model.probabilities(x, sensitive_features).shape[1])
    else:
        predicted = np.asarray(model.predict(x))
    key = None if key is None else keys_of(plain(key), len(predicted))
    if is_regression(problem) and predicted.dtype.kind == "f":
        values = torch.tensor(predicted)
        output = Output("regression", bounded=bool(((values >= 0) & (values <= 1)).all()))
        return Decided(values, output, [], False, key)
    if classes is None:
        raise DerandError("This model has no classes_. For a regression, give the problem squared_error().")
    output = Output("binary") if len(classes) == 2 else Output("multiclass", len(classes))
    return Decided(class_indices(predicted, classes, "The prediction"), output, list(classes), False, key)


def _reads_groups(model: StableModel) -> bool:
    outside: Any = model._outside
    if outside.passes_groups:
        return "sensitive_features" in inspect.signature(outside.scores.args[0]).parameters
    return outside.groups is not None


def plain(values: Any) -> Any:
    """Tensors, on whichever device, as arrays."""
    if isinstance(values, dict):
        return {name: plain(column) for name, column in values.items()}
    return values.detach().cpu().numpy() if isinstance(values, Tensor) else values
