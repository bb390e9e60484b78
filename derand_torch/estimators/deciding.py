"""Asks any model for its decisions, in the numbers that rates are counted in."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from derand_torch.encoding.features import Scalar
from derand_torch.encoding.schema import Schema
from derand_torch.encoding.target import Target
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.guarantees.provenance import reused_rows
from derand_torch.kernels.hashing import fingerprint
from derand_torch.kernels.inputs import Inputs, as_matrix
from derand_torch.kernels.output import Output
from derand_torch.rates.problem import Problem, is_regression
from derand_torch.saving.model import Model, keys_of


@dataclass(frozen=True)
class Decided:
    """A model's decisions on some rows, and all that a certificate needs to know of the model.

    Attributes:
        schema: Its names for labels and groups.
        took_tensors: Its rows were numbers already, so labels and groups may be numbered too.
        fingerprints: Of the rows, by which its `origin` knows those that trained it.
    """

    decisions: Tensor
    output: Output
    schema: Schema
    key: Tensor | None = None
    took_tensors: bool = False
    fingerprints: Tensor | None = None
    origin: Mapping[str, Any] = field(default_factory=dict)
    name: str = "model"
    checksum: str | None = None

    @property
    def reused_rows(self) -> int:
        """How many of these rows are known to have trained the model."""
        return 0 if self.fingerprints is None else reused_rows(self.origin, self.fingerprints)

    @staticmethod
    def of_predictions(predicted: np.ndarray, classes: Sequence[Any] | None, problem: Problem) -> "Decided":
        """From predictions in the user's own labels or units."""
        if is_regression(problem) and predicted.dtype.kind == "f":
            values = torch.tensor(predicted)
            bounded = bool(((values >= 0) & (values <= 1)).all())
            return Decided(values, Output("regression", bounded=bounded), Schema(Target.of([]), []))
        if classes is None:
            raise DerandError(
                "This model has no classes_. For a regression, give the problem squared_error()."
            )
        target = Target.of(np.asarray(classes, object).tolist())
        output = Output("binary") if len(classes) == 2 else Output("multiclass", len(classes))
        decisions = target.class_indices(pd.Series(predicted.reshape(len(predicted)), name="prediction"))
        return Decided(torch.from_numpy(decisions), output, Schema(target, []))

    @staticmethod
    def of_model(model: Model, inputs: Inputs, key: Tensor | None) -> "Decided":
        module = model.module
        device = inputs.tensors()[0].device
        return Decided(
            module.decisions(inputs, None if key is None else key.to(device)).cpu(),
            module.members.output,
            model.schema or Schema(Target.of(model._labels().tolist()), []),
            key,
            took_tensors=model.schema is None,
            fingerprints=fingerprint(module.members.identity(inputs.map(Tensor.cpu)).tensors()),
            origin=module.origin,
            name=model.strategy or "model",
            checksum=model.checksum,
        )

    @staticmethod
    def join(parts: Sequence["Decided"]) -> "Decided":
        """One model's decisions on consecutive chunks of rows."""
        names = [name for name, value in vars(parts[0]).items() if isinstance(value, Tensor)]
        joined: dict[str, Any] = {name: torch.cat([getattr(part, name) for part in parts]) for name in names}
        return replace(parts[0], **joined)


def decide(model: Any, x: Any, group: Any, key: Any, problem: Problem) -> Decided:
    if isinstance(model, Model):
        decided = _by_model(model, x, key)
        names = None if model.schema or is_regression(problem) else problem.levels.get("label")
        return replace(decided, schema=Schema(Target.of(names), [])) if names else decided
    if hasattr(model, "_decided"):  # what a from_* function returned
        decided = model._decided(x, group, key, problem)
    elif hasattr(model, "predict"):
        from derand_torch.conversion.user_estimator import by_name  # it needs scikit-learn

        predicted = np.asarray(model.predict(by_name(model, x)))
        decided = Decided.of_predictions(predicted, getattr(model, "classes_", None), problem)
    else:
        raise DerandError(
            f"A {type(model).__name__} makes no decisions to certify. Pass one of Derandomize's models, a "
            "loaded model, a Classifier, or what a from_* function returned."
        )
    return decided if key is None else replace(decided, key=keys_of(key, len(decided.decisions)))


def are_raw(model: Model, x: Tensor) -> bool:
    """Whether a tensor holds rows as `model.predict` takes them, and not the features of `model.encode`."""
    schema = model.schema
    if schema is None or x.ndim != 2 or x.shape[1] != len(schema.inputs):
        return False
    if x.shape[1] != len(schema.feature_names) or x.dtype != torch.float32:
        return True
    numbers = x.detach().cpu().numpy()
    for feature, places in schema.placed_features():
        if isinstance(feature, Scalar) and feature.far(numbers[:, places]).mean() > 0.5:
            return True
    message = "The tensor is read as the features that model.encode gives. For raw rows, pass x.numpy()."
    warnings.warn(message, DerandWarning, stacklevel=3)
    return False


def _by_model(model: Model, x: Any, key: Any) -> Decided:
    inputs = Inputs(x if isinstance(x, tuple) else (x,))
    if inputs.tensors():
        _warn_of_nan(inputs)
        key = None if key is None else keys_of(key, inputs.rows)
        return replace(Decided.of_model(model, inputs, key), took_tensors=True)
    return Decided.of_model(model, *model._inputs(x, key))


def _warn_of_nan(inputs: Inputs) -> None:
    """They are not refused, since a network may fill them in itself."""
    has_nan = torch.stack([as_matrix(tensor).isnan().any(1).cpu() for tensor in inputs.tensors()]).any(0)
    if has_nan.any():
        message = (
            f"{int(has_nan.sum()):,} of the rows hold a NaN, from row {int(has_nan.nonzero()[0])} on. Unless "
            "your network fills those in, its answers for them ignore their other values. Fill them in."
        )
        warnings.warn(message, DerandWarning, stacklevel=5)
