"""The tasks of `conf/task`: each says what it needs of a dataset, and states its problem."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from derand_torch.encoding.prepare import Dataset
from derand_torch.errors import DerandError
from derand_torch.rates import presets
from derand_torch.rates.basic import error, squared_error
from derand_torch.rates.class_means import ClassMean
from derand_torch.rates.expressions import Constraint, Rate, Sum
from derand_torch.rates.labels import Labels
from derand_torch.rates.problem import Problem, columns_of


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str
    slack: float = 0.0
    confidence: float | None = None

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
        return Problem(constraints, objective=objective, levels=dataset.schema.levels | classes)

    def width(self, dataset: Dataset) -> int:
        """How many scores a row gets."""
        return len(dataset.schema.classes) if dataset.schema.kind == "multiclass" else 1

    def unconstrained(self) -> Problem:
        return Problem(objective=squared_error() if self.is_regression() else error())

    def calibration(self, scores: Tensor, labels: Labels, dataset: Dataset) -> Tensor:
        """The offsets `[width]` at which the unconstrained network, with these `scores`, is compared."""
        return scores.new_zeros(scores.shape[1])

    def frontier_slacks(self) -> list[float]:
        return [
            round((self.slack or 0.02) * factor, 10) for factor in (0, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10)
        ]

    def own_figures(self, rates: dict[str, float], dataset: Dataset) -> dict[str, float]:
        """Further columns for the results, from the values of the basic rates."""
        return {}

    def _protected(self, dataset: Dataset) -> str:
        if dataset.protected is None:
            raise DerandError(
                f"task={self.name} compares one group with the population. "
                "Name it with dataset.groups=[column] dataset.protected=VALUE."
            )
        return dataset.protected


class Parity(Task):
    def statement(self, dataset: Dataset) -> tuple[Sequence[Constraint], None]:
        if "group" not in dataset.schema.levels:
            raise DerandError(f"task={self.name} compares groups. Set dataset.groups=[column].")
        return presets.PRESETS[self.name](self.slack), None


@dataclass(frozen=True, kw_only=True)
class RocMatching(Task):
    fprs: Sequence[float]
    fpr_tolerance: float

    def statement(self, dataset: Dataset) -> tuple[Sequence[Constraint], Rate]:
        if dataset.schema.kind != "binary":
            raise DerandError("task=roc_matching needs two classes. Set dataset.positive=LABEL.")
        if not (isinstance(self.fprs, list) and self.fprs and all(0 < rate < 1 for rate in self.fprs)):
            raise DerandError("task.fprs is a list of rates between 0 and 1, such as [0.1,0.2].")
        return presets.roc_matching(self._protected(dataset), self.slack, self.fprs, self.fpr_tolerance)

    def width(self, dataset: Dataset) -> int:
        return 2 * len(self.fprs)

    def unconstrained(self) -> Problem:
        heads = 2 * len(self.fprs)
        return Problem(objective=Sum(tuple((1 / heads, error(head=head)) for head in range(heads))))

    def calibration(self, scores: Tensor, labels: Labels, dataset: Dataset) -> Tensor:
        """Each head's threshold is put at its FPR, so that only the TPR gaps are left unconstrained."""
        negative = labels.y == 0
        theirs = labels.attributes["group"] == dataset.schema.levels["group"].index(self._protected(dataset))
        heads = [(rows, rate) for rows in (negative, negative & theirs) for rate in self.fprs]
        return -torch.stack(
            [scores[rows, head].quantile(1 - rate) for head, (rows, rate) in enumerate(heads)]
        )

    def own_figures(self, rates: dict[str, float], dataset: Dataset) -> dict[str, float]:
        """A model can gain TPR by missing its FPR, so the largest miss is reported too."""
        targets = {
            str(rate): self.fprs[rate.head % len(self.fprs)]
            for constraint in self.statement(dataset)[0]
            for rate in constraint.left.leaves()
            if rate.definition.name == "fpr" and rate.head is not None
        }
        return {"fpr_error": max(abs(rates[name] - target) for name, target in targets.items())}


@dataclass(frozen=True, kw_only=True)
class HistogramMatching(Task):
    bins: int

    def is_regression(self) -> bool:
        return True

    def statement(self, dataset: Dataset) -> tuple[Sequence[Constraint], None]:
        if not (isinstance(self.bins, int) and 2 <= self.bins <= 100):
            raise DerandError(f"task.bins is a whole number from 2 to 100, not {self.bins!r}.")
        return presets.histogram_matching(self._protected(dataset), self.slack, self.bins), None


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
        return any(rate.definition.regression for rate in self._parsed()._leaves())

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
