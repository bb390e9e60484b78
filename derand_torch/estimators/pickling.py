"""A `Classifier`'s pickled state. It names none of our private classes, so those are free to move."""

from typing import Any

from torch import Tensor

from derand_torch.conversion.user_estimator import OwnModel
from derand_torch.encoding.schema import Schema
from derand_torch.estimators.retraining import model_in
from derand_torch.estimators.unconverted import UnconvertedModel
from derand_torch.rates.expressions import Constraint, Rate
from derand_torch.rates.problem import Problem
from derand_torch.saving.model import Model
from derand_torch.saving.save_load import content_of, model_of
from derand_torch.saving.tree import flatten, unflatten

State = dict[str, Any]
# Older pickles lack these.
_LATER_SETTINGS = {
    "monotone": None,
    "previous": None,
    "max_flips": None,
    "min_group": 0,
    "blank_is_group": True,
}
_RELEASED_FIELDS = ("_outside", "_refusal", "_problem", "_group_columns")


def packed(state: State) -> State:
    state = state | {name: _in_problems(state[name]) for name in ("constraints", "objective")}
    if previous := model_in(state.get("previous")):  # without the chain of its own predecessors
        state |= {"previous": None, "previous_model": _flat(previous)}
    if (model := state.pop("_model", None)) is None:
        return state
    state["model"] = _flat(model)
    if isinstance(model, UnconvertedModel):
        encoding = model.estimator.encoding and model.estimator.encoding.to_json()
        state["unconverted"] = vars(model.estimator) | {"encoding": encoding}, model.refusal
    return state


def unpacked(state: State) -> State:
    state = packed(_from_release(state)) if "_outside" in state else dict(state)
    state = _LATER_SETTINGS | state
    if content := state.pop("previous_model", None):
        state["previous"] = _unflat(content)
    state |= {name: _from_problems(state[name]) for name in ("constraints", "objective")}
    if content := state.pop("model", None):
        state["_model"] = _unflat(content)
    if "unconverted" in state:
        fields, refusal = state.pop("unconverted")
        encoding = fields["encoding"] and Schema.from_json(fields["encoding"])
        state["_model"] = UnconvertedModel(
            state["_model"], OwnModel(**fields | {"encoding": encoding}), refusal
        )
    return state


def _flat(model: Model) -> dict[str, Any]:
    tensors: dict[str, Tensor] = {}
    return content_of(model) | {"module": (flatten(model.module, tensors), tensors)}


def _unflat(content: dict[str, Any]) -> Model:
    return model_of(content | {"module": unflatten(*content["module"])})


def _from_release(state: State) -> State:
    """Older pickles hold the objects themselves, whose classes `released_paths` finds."""
    kept = {name: value for name, value in state.items() if name not in _RELEASED_FIELDS}
    model: Model = state["_model"]
    if state["_outside"] is not None:
        model = UnconvertedModel(model, state["_outside"], state["_refusal"])
    return kept | {"_model": model}


def _in_problems(formulas: Any) -> Any:
    """Each formula inside a `Problem`, which pickles as text."""
    if isinstance(formulas, list | tuple):
        return type(formulas)(map(_in_problems, formulas))
    if isinstance(formulas, Rate):
        return Problem(objective=formulas, maximize=True)
    return Problem(formulas) if isinstance(formulas, Constraint) else formulas


def _from_problems(formulas: Any) -> Any:
    if isinstance(formulas, list | tuple):
        return type(formulas)(map(_from_problems, formulas))
    if isinstance(formulas, Problem):
        return formulas.constraints[0] if formulas.constraints else formulas.objective
    return formulas
