"""What is particular to ROC matching, whose heads are those of the population and then those of one group."""

from collections.abc import Sequence

import torch
from torch import Tensor

from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels


def offsets_at(targets: Sequence[float], group: int, scores: Tensor, labels: Labels) -> Tensor:
    """The offsets `[heads]` that put each head of `scores` at its target false-positive rate."""
    negative = labels.y == 0
    of_group = negative & (labels.attributes["group"] == group)
    heads = [(rows, target) for rows in (negative, of_group) for target in targets]
    return -torch.stack(
        [_quantile(scores[rows, head], labels[rows], 1 - target) for head, (rows, target) in enumerate(heads)]
    )


def fpr_error(targets: Sequence[float], compiled: CompiledProblem, rates: Tensor) -> float:
    """The largest miss of a target. A model can gain TPR that way, so it is reported beside the TPR."""
    return max(
        abs(value - targets[(rate.head or 0) % len(targets)])
        for rate, value in zip(compiled.rates, rates.tolist(), strict=True)
        if rate.definition.name == "fpr"
    )


def _quantile(scores: Tensor, labels: Labels, share: float) -> Tensor:
    if labels.weight is None:
        return scores.quantile(share)
    ordered, order = scores.sort()
    below = labels.weight[order].cumsum(0)
    return ordered[torch.searchsorted(below, share * below[-1])]
