"""A problem's objective and violation as torchmetrics metrics."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from derand_torch.errors import DerandError, DerandWarning
from derand_torch.kernels.devices import exact_device
from derand_torch.kernels.output import Output
from derand_torch.rates.cells import add_up, column
from derand_torch.rates.compiled import CompiledProblem, Figures
from derand_torch.rates.counting import edges_of, events_of
from derand_torch.rates.groups import groups_of, numbered_groups
from derand_torch.rates.labels import TIMES, Labels, check_labels, score_matrix
from derand_torch.rates.problem import Problem, columns_of, output_of

_NEAR_AN_END = 0.02
_MISSING_ROWS = 5  # that a normal curve would put beyond 0 and 1; none are there by a chance below 1%
_MOST_KINDS = 5_000  # of row. With many overlapping columns few rows are alike, and merging only costs time


class _Counts(Metric):
    """Keeps one line for each kind of row seen: its label and columns, then its events, weight and rows.

    So the groups need not be known beforehand, and the state does not grow with the rows.
    """

    is_differentiable = False
    full_state_update = True  # the other way appends each batch's lines without merging them
    lines: list[Tensor]

    def __init__(self, problem: Problem, **kwargs: Any) -> None:
        if not isinstance(problem, Problem):
            raise DerandError(f"{type(self).__name__} takes a dr.Problem, not {problem!r}.")
        super().__init__(**{"dist_sync_fn": _from_all_processes} | kwargs)
        self._problem = problem
        self._edges = edges_of(problem)
        picked, self._compared, self._references = columns_of(problem)
        self._columns = sorted({*picked, *self._compared, *self._references})
        self._compiled: tuple[Any, CompiledProblem] | None = None
        self.add_state("lines", default=[], dist_reduce_fx="cat")

    def update(
        self, scores: Tensor, y: Tensor, group: Tensor | Mapping[str, Tensor] | None = None, **columns: Tensor
    ) -> None:
        """Takes what the problem does: raw scores, or a binary model's decisions, and the rows' labels."""
        columns.pop("loss", None)
        labels = Labels.of(y.to(exact_device(y.device)) if isinstance(y, Tensor) else y, group, **columns)
        scores = score_matrix(scores, len(labels)).detach().to(labels.y.device)
        output = output_of(self._problem, scores.shape[1])
        labels = replace(labels, attributes={name: column(labels, name) for name in self._columns})
        check_labels(labels, output, self._references)
        _check_scores(scores, output)
        events = events_of(output, self._edges, output.decide(scores[:, None]), labels.y)[:, 0]
        ones = torch.ones_like(events[:, 0])
        label = 0 * ones if output.kind == "regression" else labels.y
        kinds = [each.double() for each in (label, *labels.attributes.values())]
        counts = torch.column_stack([events, ones])
        lines = torch.column_stack(
            [*kinds, counts if labels.weight is None else counts * labels.weight[:, None], ones]
        )
        if self.lines and self.lines[0].shape[1] != lines.shape[1]:
            raise DerandError("The number of scores a row has changed. Call reset() between models.")
        if self.lines and len(self.lines[0]) > _MOST_KINDS:
            self.lines = [*self.lines, lines]
            return
        lines = torch.cat([*(earlier.to(lines) for earlier in self.lines), lines])
        distinct, kind = lines[:, : len(kinds)].unique(dim=0, return_inverse=True)
        counts = lines[:, len(kinds) :]
        counts = counts.new_zeros(len(distinct), counts.shape[1]).index_add_(0, kind, counts)
        self.lines = [torch.cat([distinct, counts], dim=1)]

    def _figures(self) -> Figures:
        if not len(self.lines):
            raise DerandError(f"{type(self).__name__} has seen no rows. Call update() first.")
        lines = dim_zero_cat(self.lines).cpu().double()
        # A gap needs two groups. Where fewer have been seen, empty ones make it NaN.
        spare = torch.zeros_like(lines[:1]).repeat(2, 1)
        for index, name in enumerate(self._columns, 1):
            codes = lines[:, index].long().unique().tolist()
            lone = name in self._compared and name not in self._problem.levels
            lone = lone and name not in self._references and len(numbered_groups(codes)) < 2
            spare[:, index] = codes[-1] + lone * torch.arange(1, 3)
        lines = lines if spare[0].equal(spare[1]) else torch.cat([lines, spare])
        kinds, counts, rows = lines.tensor_split([1 + len(self._columns), -1], dim=1)
        y, *values = kinds.long().unbind(1)
        labels = Labels(y, dict(zip(self._columns, values, strict=True)) | {TIMES: rows[:, 0].long()})
        compiled = self._compiled_for(labels, counts.shape[1] - 1 - len(self._edges))
        return compiled.figures(compiled.terms(add_up(counts, compiled.cells(labels), compiled.cells.count)))

    def _compiled_for(self, labels: Labels, width: int) -> CompiledProblem:
        """Built again only when the groups change."""
        key = width, [list(groups_of(self._problem, name, labels).compared) for name in self._compared]
        if self._compiled is None or self._compiled[0] != key:
            self._compiled = key, CompiledProblem(self._problem, output_of(self._problem, width), labels)
        return self._compiled[1]


class Objective(_Counts):
    """The problem's objective over all rows seen, in its own terms, such as the error rate."""

    @property
    def higher_is_better(self) -> bool:  # type: ignore[override]
        return self._problem.maximize

    def compute(self) -> Tensor:
        return torch.tensor(self._figures().objective, device=self.device)


class Violation(_Counts):
    """The most by which any constraint is exceeded over all rows seen; zero or less means all are met.

    Rates that have no rows yet are left out. If that leaves no constraint, it is NaN.
    """

    higher_is_better = False

    def compute(self) -> Tensor:
        return torch.tensor(self._figures().violation, device=self.device)


class ObjectiveAndViolation(_Counts):
    def compute(self) -> Tensor:
        figures = self._figures()
        return torch.tensor([figures.objective, figures.violation], dtype=torch.float64)


def _check_scores(scores: Tensor, output: Output) -> None:
    if scores.isnan().any():
        raise DerandError("The scores hold NaN. If training diverged, lower the learning rate.")
    if output.kind != "binary":
        return
    if not scores.is_floating_point():
        if scores.max() > 1:
            raise DerandError("With more than two classes, pass one score a class, or one-hot decisions.")
    elif _are_confined(scores.double()):
        message = "The scores look like probabilities, but any score above 0 is a positive. Pass logits."
        warnings.warn(message, DerandWarning, stacklevel=1)


def _are_confined(scores: Tensor) -> bool:
    """Whether scores crowd against 0 or 1 and never pass them, where logits that spread as far would."""
    low, high = (end.item() for end in scores.aminmax())
    if not (0 <= low < high <= 1 and min(low, 1 - high) < _NEAR_AN_END and scores.frac().any()):
        return False
    spread, mean = torch.std_mean(scores)
    outside = torch.special.ndtr(-mean / spread) + torch.special.ndtr((mean - 1) / spread)
    return bool(outside * scores.numel() >= _MISSING_ROWS)


def _from_all_processes(lines: Tensor, group: Any = None) -> list[Tensor]:
    """Unlike the default, this allows for a process that saw no rows."""
    shares: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(shares, lines.cpu(), group)
    return [share.to(lines.device) for share in shares if len(share)] or [lines]
