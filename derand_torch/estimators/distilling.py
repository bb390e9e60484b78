"""What a `Classifier` tells `Distill` of its table and its estimator, and what it refuses for it."""

import warnings
from typing import Any

import pandas as pd

from derand_torch.conversion.convert import Converted, require_known_parts
from derand_torch.conversion.monotone import Inherited, directions_in
from derand_torch.conversion.preprocessing import Unconvertible
from derand_torch.conversion.user_estimator import OwnModel, steps_of
from derand_torch.distillation.distill import Distill, cannot_distill, check_output, warn_not_monotone
from derand_torch.distillation.monotone import directions_of, require_order
from derand_torch.encoding.frames import type_of
from derand_torch.encoding.schema import Schema
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.kernels.heads import LabelModel, LinearLogits, TreeLogits
from derand_torch.kernels.output import Output
from derand_torch.retraining.retrain import Retrain
from derand_torch.strategies.base import Strategy


def check(strategy: Strategy, estimator: Any, monotone: Any, frame: pd.DataFrame, classes: int) -> None:
    """Refuse all that can be known before the estimator is fitted."""
    for column in directions_of(monotone, list(frame.columns)):
        require_order(column, type_of(frame[column]))
    if not isinstance(strategy, Distill):
        return
    check_output(Output("binary") if classes == 2 else Output("multiclass", classes))
    if estimator is not None:
        try:
            require_known_parts(estimator)
        except Unconvertible as reason:
            raise cannot_distill("this estimator", reason) from None


def unread_features(strategy: Strategy, label: LabelModel | None, schema: Schema) -> set[int]:
    """Those that a correction may not read, and so the group's trees neither.

    From trees that knew more of a row's group, the correction would learn the training rows by heart.
    """
    if not isinstance(strategy, Distill | Retrain):
        return set()
    read: set[int] = set()
    if isinstance(label, TreeLogits):
        read = read.union(*label.forest.columns.spans())
    elif isinstance(label, LinearLogits):
        read = set(label.weight.any(0).nonzero()[:, 0].tolist())
    return set(range(len(schema.feature_names))) - read if read else set()


def require_converted(converted: Converted | str | None) -> None:
    if isinstance(converted, str):
        raise cannot_distill("this estimator", converted)


def for_table(
    strategy: Strategy, schema: Schema, monotone: Any, own: OwnModel | None, converted: Converted | str | None
) -> Strategy:
    """The strategy, bound to the monotone columns. `converted` is `own` as a kernel, or why it is none."""
    directions = directions_of(monotone, schema.inputs)
    if not isinstance(strategy, Distill):
        if directions or (own and directions_in(steps_of(own.estimator)[1])):
            warn_not_monotone(strategy.name)
        return strategy
    require_converted(converted)
    inherited = converted.monotone if isinstance(converted, Converted) else Inherited()
    for column, direction in directions.items():
        if inherited.directions.get(column) == -direction:
            raise DerandError(
                f"monotone gives {column!r} the direction {direction}, and the estimator's own constraint is "
                "the opposite. monotone is about the positive label. Change one of them."
            )
    if own and own.order[0] and (unsaid := sorted(inherited.directions.keys() - directions.keys())):
        other, positive = schema.classes
        message = (
            f"The estimator's own monotone constraints are about {other!r}, which sorts last, and not about "
            f"the positive label {positive!r}. So a greater {unsaid[0]!r} can only "
            f"{'raise' if inherited.directions[unsaid[0]] > 0 else 'lower'} the score of {positive!r}. If "
            "that is wrong, reverse their signs; if it is right, say so with monotone=."
        )
        warnings.warn(message, DerandWarning, stacklevel=3)
    return strategy.for_table(schema, inherited.directions | directions, inherited.indirect - set(directions))
