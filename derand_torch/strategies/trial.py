"""Judges many selectors for one ensemble, at little cost for each."""

import torch

from derand_torch.kernels.deterministic import ByMember
from derand_torch.kernels.selectors import Selector
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.solvers.rows import Rows


class Trial:
    """Selectors of `model`'s family on some rows. Votes and clusters are computed once.

    Only the rows on which the members disagree depend on the selector, so the others are counted once too.
    """

    def __init__(self, model: ByMember, compiled: CompiledProblem, rows: Rows) -> None:
        self._compiled = compiled
        self._contested = []
        members = model.members
        self._settled = compiled.row_counts(rows.labels[:0]).to(rows.labels.y.device)
        for inputs, labels in rows:
            votes = members(members.project(inputs))
            is_settled = ~members.contested(votes)
            if is_settled.all():
                self._settled += compiled.table(votes[:, :1], labels)[0]
                continue
            if is_settled.any():
                self._settled += compiled.table(votes[is_settled, :1], labels[is_settled])[0]
                inputs = inputs[~is_settled]
                votes = votes[~is_settled]
                labels = labels[~is_settled]
            batch = members.project(inputs, labels.key, model.selector)
            self._contested.append((batch, model.chooser(votes), labels))

    @property
    def contested_rows(self) -> int:
        return sum(len(labels) for _, _, labels in self._contested)

    @property
    def work(self) -> int:
        """The decisions and inequalities that judging one selector takes."""
        return self.contested_rows * self._compiled.events + len(self._compiled.limits)

    def table(self, selector: Selector) -> torch.Tensor:
        table = self._settled
        for batch, choose, labels in self._contested:
            _, position = selector(batch)
            table = table + self._compiled.table(choose(position)[:, None], labels)[0]
        return table

    def violation(self, selector: Selector) -> float:
        return self._compiled.violation(self._compiled.terms(self.table(selector))).item()
