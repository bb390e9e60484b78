"""From a table of counts to intervals on the basic rates, and from those to any formula of them."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from derand_torch.guarantees.tails import Ends, clopper_pearson, hoeffding
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.rates.linear_forms import LinearForms


@dataclass(frozen=True)
class Sample:
    """What is needed of some rows to put intervals on the tables counted from them."""

    compiled: CompiledProblem
    rows: int
    worth: Tensor  # [rates]: how many independent rows one counted row is worth
    bounded: bool  # whether a row's squared error is at most 1

    @staticmethod
    def of(compiled: CompiledProblem, labels: Labels) -> "Sample":
        worth = torch.ones(len(compiled.rates), dtype=torch.float64)
        if labels.weight is not None:  # Kish's effective size
            total, squares = (
                compiled.counts(compiled.row_counts(replace(labels, weight=labels.weight**power)))[2]
                for power in (1, 2)
            )
            worth = (total / squares).nan_to_num(1.0)
        bounded = compiled.output.bounded and bool(((labels.y >= 0) & (labels.y <= 1)).all())
        return Sample(compiled, len(labels), worth, bounded)

    def ends(self, table: Tensor, level: float) -> tuple[Tensor, Tensor]:
        """Each rate's interval `[..., rates]`, which misses with probability at most `level`."""
        above, below, perfect = ((count * self.worth).numpy() for count in self.compiled.counts(table))
        low, high = clopper_pearson(above, below, level)
        for index, rate in enumerate(self.compiled.rates):
            at = (..., index)
            if rate.definition.binomial:
                continue
            if rate.definition.ratio:
                low[at], high[at] = _fscore(
                    above[at], below[at], perfect[at], float(rate.arguments[0]), level
                )
            else:
                low[at], high[at] = hoeffding(above[at], below[at], level) if self.bounded else (0, np.inf)
        return torch.from_numpy(low), torch.from_numpy(high)


def _fscore(above: np.ndarray, below: np.ndarray, perfect: np.ndarray, beta: float, level: float) -> Ends:
    """F₁ rises with the binomial share TP / (TP + FP + FN). Any F rises with both precision and recall."""
    hits = above / (1 + beta**2)
    positives = perfect / (1 + beta**2)
    if beta == 1:
        shares = np.array(clopper_pearson(hits, below - hits, level))
        low, high = 2 * shares / (1 + shares)
    else:
        precision = np.array(clopper_pearson(hits, below - beta**2 * positives, level / 2))
        recall = np.array(clopper_pearson(hits, positives, level / 2))
        low, high = (1 + beta**2) * precision * recall / np.maximum(beta**2 * precision + recall, 1e-300)
    return low, high


def is_rate(compiled: CompiledProblem, forms: LinearForms) -> Tensor:
    """Which entries of `forms` weigh a rate, and not a constant."""
    return (forms.index >= 0) & (forms.index < len(compiled.rates)) & (forms.weight != 0)


def rates_in(compiled: CompiledProblem, forms: LinearForms) -> Tensor:
    return forms.index[is_rate(compiled, forms)].unique()


def per_constraint(compiled: CompiledProblem, values: Tensor) -> Tensor:
    """The largest of `values` `[..., stated forms]` within each constraint."""
    largest = values.new_full((*values.shape[:-1], len(compiled.problem.constraints)), -torch.inf)
    return largest.scatter_reduce(-1, compiled.owner[compiled.stated].expand_as(values), values, "amax")
