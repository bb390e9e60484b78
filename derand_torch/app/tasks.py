"""The tasks of `conf/task`: each says what it needs of a dataset, and states its problem."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from derand_torch.arguments import checked
from derand_torch.encoding.prepare import Dataset
from derand_torch.errors import DerandError
from derand_torch.fitting.evaluation import roc
from derand_torch.fitting.evaluation.baseline import Calibration
from derand_torch.rates import presets
from derand_torch.rates.basic import error, squared_error
from derand_torch.rates.class_means import ClassMean
from derand_torch.rates.compiled import CompiledProblem, Figures
from derand_torch.rates.expressions import Constraint, Rate, Sum
from derand_torch.rates.problem import Problem, columns_of, group_rules, is_regression


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    slack: float = 0.0
    confidence: float | None = None
    smoothing: bool | None = None  # by default, only for boosted trees
    min_group: int = 0
    blank_is_group: bool = True
    needs_protected: ClassVar[bool] = False

    def is_regression(self) -> bool:
        return False

    def columns(self) -> tuple[list[str], list[str]]:
        """The columns that the rates name: those that pick rows, and those of earlier decisions."""
        return [], []

    def statement(self, dataset: Dataset) -> tuple[Sequence[Constraint], Rate | str | None]:
        """The constraints and the objective."""
        raise NotImplementedError

    def problem(self, dataset: Dataset) -> Problem:
        constraints, objective = self.statement(dataset)
        classes = {"label": dataset.schema.classes} if dataset.schema.classes else {}
        levels = dataset.schema.levels | classes
        return Problem(
            constraints,
            objective=objective,
            levels=levels,
            min_group=self.min_group,
            blank_is_group=self.blank_is_group,
        )

    def width(self, dataset: Dataset) -> int:
        """How many scores a row gets."""
        return len(dataset.schema.classes) if dataset.schema.kind == "multiclass" else 1

    def has_own_objective(self) -> bool:
        """Whether the unconstrained model aims at something other than the least error."""
        return False

    def unconstrained(self, dataset: Dataset) -> Problem:
        if self.has_own_objective():
            whole = self.problem(dataset)
            return Problem(
                objective=whole.objective, maximize=whole.maximize, levels=whole.levels, **group_rules(whole)
            )
        return Problem(objective=squared_error() if self.is_regression() else error())

    def calibration(self, dataset: Dataset) -> Calibration | None:
        """How to move the unconstrained network's thresholds before it is compared, if at all."""
        return None

    def frontier_slacks(self) -> list[float]:
        return [
            round((self.slack or 0.02) * factor, 10) for factor in (0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10)
        ]

    def own_figures(self, compiled: CompiledProblem, figures: Figures) -> dict[str, float]:
        """Further columns for the results."""
        return {}

    def _protected(self, dataset: Dataset) -> str:
        if dataset.protected is None:
            raise DerandError(
                f"task={self.name} compares one group with the population. "
                "Name it with dataset.groups=[column] dataset.protected=VALUE."
            )
        return dataset.protected


@dataclass(frozen=True, kw_only=True)
class Parity(Task):
    objective: str | None = None

    def has_own_objective(self) -> bool:
        return Problem(objective=self.objective).objective != error()

    def statement(self, dataset: Dataset) -> tuple[Sequence[Constraint], str | None]:
        if "group" not in dataset.schema.levels:
            raise DerandError(f"task={self.name} compares groups. Set dataset.groups=[column].")
        return presets.PRESETS[self.name](self.slack), self.objective


@dataclass(frozen=True, kw_only=True)
class RocMatching(Task):
    fprs: Sequence[float]
    fpr_tolerance: float
    needs_protected = True

    def statement(self, dataset: Dataset) -> tuple[Sequence[Constraint], Rate]:
        if dataset.schema.kind != "binary":
            raise DerandError("task=roc_matching needs two classes. Set dataset.positive=LABEL.")
        if not (isinstance(self.fprs, list) and self.fprs and all(0 < rate < 1 for rate in self.fprs)):
            raise DerandError("task.fprs is a list of rates between 0 and 1, such as [0.1,0.2].")
        return presets.roc_matching(self._protected(dataset), self.slack, self.fprs, self.fpr_tolerance)

    def width(self, dataset: Dataset) -> int:
        return 2 * len(self.fprs)

    def unconstrained(self, dataset: Dataset) -> Problem:
        heads = 2 * len(self.fprs)
        return Problem(objective=Sum(tuple((1 / heads, error(head=head)) for head in range(heads))))

    def calibration(self, dataset: Dataset) -> Calibration:
        """Each head's threshold is put at its FPR, so that only the TPR gaps are left unconstrained."""
        group = dataset.schema.levels["group"].index(self._protected(dataset))
        return partial(roc.offsets_at, self.fprs, group)

    def own_figures(self, compiled: CompiledProblem, figures: Figures) -> dict[str, float]:
        return {"fpr_error": roc.fpr_error(self.fprs, compiled, figures.rates)}


@dataclass(frozen=True, kw_only=True)
class HistogramMatching(Task):
    bins: int
    needs_protected = True

    def is_regression(self) -> bool:
        return True

    def statement(self, dataset: Dataset) -> tuple[Sequence[Constraint], None]:
        bins = checked("task.bins", self.bins)
        return presets.histogram_matching(self._protected(dataset), self.slack, bins), None


@dataclass(frozen=True, kw_only=True)
class MeanOfClasses(Task):
    metric: str

    def statement(self, dataset: Dataset) -> tuple[Sequence[Constraint], Rate]:
        return [], ClassMean(self.metric)

    def frontier_slacks(self) -> list[float]:
        return []


@dataclass(frozen=True, kw_only=True)
class Custom(Task):
    constraints: Any
    objective: str | None

    def is_regression(self) -> bool:
        return is_regression(self._parsed())

    def has_own_objective(self) -> bool:
        """A class mean is compared with the usual classifier."""
        objective = self._parsed().objective
        return not isinstance(objective, ClassMean) and objective not in (error(), squared_error())

    def columns(self) -> tuple[list[str], list[str]]:
        picked, compared, references = columns_of(self._parsed())
        return sorted({*picked, *compared} - {*references}), references

    def statement(self, dataset: Dataset) -> tuple[Sequence[Constraint], str | None]:
        def loosened(constraint: Constraint) -> Constraint:
            room = self.slack if constraint.relation == "<=" else -self.slack
            return Constraint(constraint.left, constraint.relation, constraint.right + room)

        return [loosened(each) if self.slack else each for each in self._parsed().constraints], self.objective

    def frontier_slacks(self) -> list[float]:
        steps = (-0.02, -0.01, 0, 0.01, 0.02, 0.05, 0.1) if self.constraints else ()
        return [round(self.slack + step, 10) for step in steps]

    def _parsed(self) -> Problem:
        if not self.constraints and self.objective is None:
            raise DerandError("task=custom needs constraints, such as task.constraints='precision() >= 0.7'.")
        return Problem(self.constraints or [], objective=self.objective)
