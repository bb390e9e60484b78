"""Frank-Wolfe for means of the class accuracies. All members share one network of class probabilities."""

import math

import torch
from torch import Tensor

from derand_torch.errors import DerandError
from derand_torch.rates import surrogates
from derand_torch.rates.class_means import ClassMean
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels
from derand_torch.solvers.base import Snapshots, Solver, measure

MEMBERS = 100
_SOFTNESS = 0.1  # of the soft minimum that stands for the worst class in the first round


def step_weights(rounds: int) -> Tensor:
    """What steps of 2/(t + 1) leave of member t.

    >>> step_weights(3) * 6
    tensor([1., 2., 3.], dtype=torch.float64)
    """
    order = torch.arange(1, rounds + 1, dtype=torch.float64)
    return order / order.sum()


def gradient(name: str, accuracy: Tensor, round_: int) -> Tensor:
    if name == "worst_class":
        return (-accuracy * math.sqrt(round_) / _SOFTNESS).softmax(0)
    return ClassMean(name).gradient(accuracy)


class FrankWolfe(Solver):
    def __init__(self, compiled: CompiledProblem, labels: Labels, step_size: float | None = None) -> None:
        super().__init__(compiled, labels)
        objective = compiled.problem.objective
        if (
            not isinstance(objective, ClassMean)
            or len(compiled.limits)
            or compiled.output.kind == "regression"
        ):
            raise DerandError(
                "The frank_wolfe solver maximises gmean(), hmean(), qmean() or worst_class() of a "
                "classifier, without constraints. Use the solver 'lp' for anything else."
            )
        self.mean = objective.name

    def interval(self, steps: float, steps_per_epoch: float) -> float:
        return math.inf  # the members are built once, from the trained network

    def loss(self, scores: Tensor, labels: Labels, own_loss: Tensor | None) -> Tensor:
        return surrogates.plain(self.compiled.output, scores, labels) if own_loss is None else own_loss

    def observe(self, step: int, scores: Tensor, snapshots: Snapshots) -> None:
        """Each round adds argmax_k p_k(x)·gradient_k / prior_k, which is an offset to the logits."""
        compiled = self.compiled
        classes = self.compiled.class_rates
        rows = compiled.counts(self.row_counts).below[classes]
        accuracy = torch.full_like(rows, 1 / len(rows))
        snapshots.keep({step})
        for round_ in range(1, MEMBERS + 1):
            offsets = (gradient(self.mean, accuracy, round_).clamp(min=1e-30) / rows).log()
            offsets = (offsets.diff() if compiled.output.kind == "binary" else offsets)[None]
            terms = measure(compiled, scores, offsets, self.labels)
            snapshots.add(step, offsets, terms)
            accuracy = accuracy.lerp(compiled.values(terms)[0, classes], 2 / (round_ + 1))

    def weigh(self, terms: Tensor) -> Tensor:
        return step_weights(len(terms))
