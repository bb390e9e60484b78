"""Saving and loading a deterministic model, without pickle."""

import json
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

from torch import nn

from derand_torch import __version__
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError
from derand_torch.kernels.deterministic import Deterministic
from derand_torch.kernels.saved_module import SavedModule
from derand_torch.rates.expressions import Basic, Extreme, Gap, Worst, parts_of
from derand_torch.rates.problem import Problem, expressions_of, from_json, rates_of, to_json
from derand_torch.saving import checkpoint, folder
from derand_torch.saving.model import Model

__all__ = ["Model", "load", "save"]

_FORMAT_2_RATES = {"cost", "fnr", "tnr"}


@runtime_checkable
class _Convertible(Protocol):
    def _as_model(self) -> Model: ...


def save(
    model: Deterministic | Model | _Convertible,
    path: str | Path,
    *,
    schema: Schema | None = None,
    problem: Problem | None = None,
    strategy: Any = None,
) -> None:
    """Write a strategy's module, a fitted `Classifier` or a loaded model as the new folder `path`.

    Args:
        schema: How raw rows are encoded. Without it the model takes numbers.
        problem: The constraints that an audit holds the model to.
        strategy: The strategy that made the model, or its name.
    """
    model = as_model(model)
    name = getattr(strategy, "name", strategy)
    model = Model(model.module, schema or model.schema, problem or model.problem, name or model.strategy)
    folder.write(path, content_of(model), version=_format_version(model.module, model.schema, model.problem))


def as_model(model: Any) -> Model:
    if isinstance(model, _Convertible):
        model = model._as_model()
    if isinstance(model, Deterministic):
        model = Model(model)
    if not isinstance(model, Model):
        raise DerandError(
            f"A {type(model).__name__} cannot be saved or exported. Pass one of Derandomize's models, a "
            "loaded one or a dr.Classifier: of a search, its best_estimator_; of a Pipeline, a Classifier "
            "around that."
        )
    return model


def load(path: str | Path, network: nn.Module | None = None, *, strategy: str | None = None) -> Model:
    """Read a saved model, or the shipped model of a Lightning checkpoint. No code from either runs.

    Args:
        network: If the members have an architecture of your own, an instance of your module or of the
            network inside it. Its weights do not matter, and it is left as it is.
        strategy: Which of a checkpoint's models; by default the last strategy's.
    """
    if checkpoint.is_checkpoint(file := Path(path).expanduser()):
        return checkpoint.load_model(file, network, strategy)
    if strategy is not None:
        raise DerandError(f"strategy picks one of a checkpoint's models, but {path} is no checkpoint file.")
    content = folder.read(path, network)
    if not (isinstance(content, dict) and isinstance(content.get("module"), Deterministic)):
        raise DerandError(f"{path} holds no deterministic model. Give a folder such as run/models/varbin.")
    model = model_of(content)
    model.checksum = json.loads(Path(path, folder.DESCRIPTION).expanduser().read_bytes())["checksum"]
    return model


def content_of(model: Model) -> dict[str, Any]:
    version = _format_version(model.module, model.schema, model.problem)
    return {
        "written_by": __version__,
        "strategy": model.strategy,
        "origin": dict(model.module.origin),
        "problem": model.problem and to_json(model.problem),
        "schema": model.schema and model.schema.to_json(hints=version >= 3),
        "module": model.module,
    }


def model_of(content: dict[str, Any]) -> Model:
    module = content["module"]
    module.origin = content["origin"]
    schema = content["schema"] and Schema.from_json(content["schema"])
    problem = content["problem"] and from_json(content["problem"])
    return Model(module, schema, problem, content["strategy"])


def _format_version(module: Deterministic, schema: Schema | None, problem: Problem | None) -> int:
    """The oldest format that has all that the model uses."""
    versions = [part.format_version for part in module.modules() if isinstance(part, SavedModule)]
    if schema:
        versions.append(schema.format_version)
    if problem:
        versions.append(_problem_version(problem))
    return max(versions)


def _problem_version(problem: Problem) -> int:
    parts = [part for expression in expressions_of(problem) for part in parts_of(expression)]
    compares_formulas = any(isinstance(part, Gap) and not isinstance(part.rate, Basic) for part in parts)
    optimises_ratio = any(rate.definition.ratio for rate in problem.objective.leaves())
    if compares_formulas or optimises_ratio or any(isinstance(part, Worst | Extreme) for part in parts):
        return 3
    return 2 if any(rate.definition.name in _FORMAT_2_RATES for rate in rates_of(problem)) else 1
