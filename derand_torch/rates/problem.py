"""The statement of what to optimise, which is also the loss that a training step returns."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from derand_torch.arguments import checked
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.kernels.devices import has_float64
from derand_torch.kernels.output import Output
from derand_torch.rates import surrogates
from derand_torch.rates.basic import error, squared_error
from derand_torch.rates.class_means import ClassMean
from derand_torch.rates.directions import better, check_lowered, span
from derand_torch.rates.expressions import Basic, Constraint, OverGroups, Rate, parts_of
from derand_torch.rates.labels import Labels, score_matrix
from derand_torch.rates.parser import parse_constraints, parse_objective

MAX_CONSTRAINTS = 2_000

Constraints = Constraint | str | Iterable["Constraints"]
# Given a call's scores, labels and own loss, it returns the loss, or None for the plain one.
Interceptor = Callable[[Tensor, Labels, Tensor | None], Tensor | None]

_interceptors: "WeakKeyDictionary[Problem, Interceptor | None]" = WeakKeyDictionary()


class Problem:
    """An objective under rate constraints. Call it in `training_step` and return what it gives.

    Args:
        constraints: Comparisons of rates, presets, or the text form of either.
        objective: The rate to optimise; by default the error, or the squared error in regression.
        maximize: The objective's direction, where its rates do not make that plain.
        levels: Names for the numbered values of columns, such as `{"group": ["Female", "Male"]}`.
            The entry "label" names the classes.
        subject_to: Further constraints as text, for a YAML file, which passes everything by keyword.
        min_group: Gaps and worst cases leave out the groups that have fewer rows.
        blank_is_group: If not, they also leave out the rows whose group is blank.
    """

    def __init__(
        self,
        *constraints: Constraints,
        objective: Rate | str | None = None,
        maximize: bool | None = None,
        levels: Mapping[str, Sequence[Any]] | None = None,
        subject_to: str | Sequence[str] = (),
        min_group: int = 0,
        blank_is_group: bool = True,
    ) -> None:
        self.constraints = list(islice(_flatten([constraints, subject_to]), MAX_CONSTRAINTS + 1))
        if len(self.constraints) > MAX_CONSTRAINTS:
            raise DerandError(
                f"A problem may have {MAX_CONSTRAINTS:,} constraints. One gap() covers all groups."
            )
        if isinstance(objective, str):
            objective, stated = parse_objective(objective)
            maximize = maximize if stated is None else stated
        if objective is None:
            regression = any(r.definition.regression for c in self.constraints for r in c.excess.leaves())
            objective = squared_error() if regression else error()
        if not isinstance(objective, Rate):
            raise DerandError(f"The objective must be a rate such as error(), not {objective!r}.")
        self.objective = objective
        self.maximize = _direction(objective) if maximize is None else maximize
        self.levels = {column: _names(column, names) for column, names in (levels or {}).items()}
        self.min_group = checked("min_group", min_group)
        if not isinstance(blank_is_group, bool):
            raise DerandError(f"blank_is_group is true or false, not {blank_is_group!r}.")
        self.blank_is_group = blank_is_group
        _check_supported(self)
        _warn_of_percentages(self.constraints)

    def __call__(
        self,
        scores: Tensor,
        y: Tensor,
        group: Tensor | Mapping[str, Tensor] | None = None,
        *,
        loss: Tensor | None = None,
        key: Tensor | None = None,
        sample_weight: Tensor | None = None,
        **columns: Tensor,
    ) -> Tensor:
        """The loss to descend, for the module's raw `scores` `[rows]` or `[rows, classes]`.

        Without gradients, as in validation, it is the plain loss, which does not move with the multipliers.

        Args:
            loss: Your own loss, to be descended in place of the objective's surrogate.
            key: Integer ids for `Hashing` to hash in place of the inputs.
            sample_weight: How much each row counts in every rate. Weigh your own `loss` by it too.
            columns: Further integer columns that the rates name.
        """
        if isinstance(scores, Tensor) and not has_float64(scores.device):
            labels = Labels.of(y.cpu() if isinstance(y, Tensor) else y, group, key, sample_weight, **columns)
            return self._loss(scores.cpu(), labels, None if loss is None else loss.cpu()).to(scores.device)
        return self._loss(scores, Labels.of(y, group, key, sample_weight, **columns), loss)

    def _loss(self, scores: Tensor, labels: Labels, loss: Tensor | None) -> Tensor:
        scores = score_matrix(scores, len(labels))
        interceptor = _interceptors.get(self)
        if interceptor and (steered := interceptor(scores, labels, loss)) is not None:
            return steered
        if scores.requires_grad and self.constraints:
            message = "The constraints have no effect until Lagrangian() is among the Trainer's callbacks."
            warnings.warn(message, DerandWarning, stacklevel=3)
        return surrogates.plain(output_of(self, scores.shape[1]), scores, labels) if loss is None else loss

    def __repr__(self) -> str:
        goal = f"{'maximize' if self.maximize else 'minimize'} {self.objective}"
        return "; ".join([goal, *map(str, self.constraints)])

    def __getstate__(self) -> dict[str, Any]:
        """As text, so that a checkpoint with a problem among its hyperparameters loads weights-only."""
        return vars(self) | to_json(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state | vars(from_json(state)))


torch.serialization.add_safe_globals([Problem])


def intercept(problem: Problem, interceptor: Interceptor | None) -> Interceptor | None:
    """Have `interceptor` answer the problem's calls, and return the one that did so until now.

    It is kept outside the problem, which stays a plain value that can be copied and saved.
    """
    earlier = _interceptors.get(problem)
    _interceptors[problem] = interceptor
    return earlier


def expressions_of(problem: Problem) -> list[Rate]:
    """The objective, and by how much each constraint is exceeded."""
    return [problem.objective, *(constraint.excess for constraint in problem.constraints)]


def rates_of(problem: Problem) -> list[Basic]:
    """The basic rates as they are written, so a gap's rate without its groups."""
    return [rate for expression in expressions_of(problem) for rate in expression.leaves()]


def is_regression(problem: Problem) -> bool:
    return any(rate.definition.regression for rate in rates_of(problem))


def has_heads(problem: Problem) -> bool:
    return any(rate.head is not None for rate in rates_of(problem))


def output_of(problem: Problem, width: int) -> Output:
    """What `width` scores a row mean, going by the rates."""
    if is_regression(problem):
        if width != 1:
            raise DerandError(f"Regression takes one score a row, and the model gives {width}.")
        return Output("regression")
    return Output("binary" if has_heads(problem) or width == 1 else "multiclass", width)


def columns_of(problem: Problem) -> tuple[list[str], list[str], list[str]]:
    """The columns that pick rows, those whose groups are compared, and those that hold earlier decisions."""
    rates = rates_of(problem)
    parts = (part for expression in expressions_of(problem) for part in parts_of(expression))
    return (
        sorted({column for rate in rates for column, _ in rate.where}),
        sorted({part.by for part in parts if isinstance(part, OverGroups)}),
        sorted({rate.reference for rate in rates if rate.reference is not None}),
    )


def named_columns(problem: Problem) -> list[str]:
    return sorted(set().union(*columns_of(problem)))


def group_rules(problem: Problem) -> dict[str, Any]:
    """The arguments that leave groups out, where they are in use."""
    small = {"min_group": problem.min_group} if problem.min_group else {}
    return small | ({} if problem.blank_is_group else {"blank_is_group": False})


def to_json(problem: Problem) -> dict[str, Any]:
    return {
        "constraints": [str(constraint) for constraint in problem.constraints],
        "objective": str(problem.objective),
        "maximize": problem.maximize,
        "levels": problem.levels,
        **group_rules(problem),
    }


def from_json(stored: Mapping[str, Any]) -> Problem:
    rules = {name: stored[name] for name in ("min_group", "blank_is_group") if name in stored}
    return Problem(
        stored["constraints"], **{k: stored[k] for k in ("objective", "maximize", "levels")}, **rules
    )


def _flatten(constraints: Any) -> Iterator[Constraint]:
    if isinstance(constraints, Constraint):
        yield constraints
    elif isinstance(constraints, str):
        yield from parse_constraints(constraints)
    elif isinstance(constraints, Iterable) and not isinstance(constraints, Tensor | Mapping):
        for each in constraints:
            yield from _flatten(each)
    else:
        raise DerandError(f"{constraints!r} is not a constraint. Compare a rate, as in tpr() >= 0.9.")


def _names(column: str, names: Sequence[Any]) -> list[str]:
    spelt = [str(name) for name in names]
    if isinstance(names, str | Mapping | set) or len(set(spelt)) < len(spelt):
        raise DerandError(f"The levels of {column!r} must be a list of distinct names, for 0, 1 and so on.")
    return spelt


def _direction(objective: Rate) -> bool:
    """Whether to maximise: every term must pull the same way, as in tpr() - fpr()."""
    if not (pull := better(objective)):
        raise DerandError(f"Say which way is better: 'minimize {objective}' or 'maximize {objective}'.")
    return pull > 0


def _check_supported(problem: Problem) -> None:
    """Refuse what no rows and no model could make trainable."""
    objective = problem.objective
    if not isinstance(objective, ClassMean):
        check_lowered(objective, -1.0 if problem.maximize else 1.0)
    elif not problem.maximize:
        raise DerandError(f"{objective} is a mean of accuracies, so it can only be maximised.")
    for constraint in problem.constraints:
        check_lowered(constraint.excess)
    if is_regression(problem) and (others := [r for r in rates_of(problem) if not r.definition.regression]):
        raise DerandError(f"Regression takes only squared_error() and share(), and not {others[0]}.")


def _warn_of_percentages(constraints: Sequence[Constraint]) -> None:
    for constraint in constraints:
        least, most = span(constraint.excess)
        if least > 0 or most < 0:
            who = "No" if least > 0 else "Every"
            message = f"{who} model meets {constraint}. Rates are shares from 0 to 1: for 5%, write 0.05."
            warnings.warn(message, DerandWarning, stacklevel=3)
