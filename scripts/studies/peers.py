"""The peers on equalized odds. Each returns a function from rows and groups to probabilities of a yes."""

from collections.abc import Callable
from typing import Any

import cooper
import numpy as np
import torch
from error_parity import RelaxedThresholdOptimizer
from fairlearn.postprocessing import ThresholdOptimizer
from fairlearn.reductions import EqualizedOdds, ExponentiatedGradient
from oxonfair import DataDict, FairPredictor, group_metrics
from sklearn.linear_model import LogisticRegression

SLACK = 0.02

Decide = Callable[[Any, Any], Any]


def logistic(x: Any, y: Any) -> LogisticRegression:
    return LogisticRegression(max_iter=1000).fit(x, y)


def exponentiated_gradient(x: Any, y: Any, group: Any) -> Decide:
    """Its bound is on each group against the whole, so half the slack gives the same pairwise gap."""
    mitigator = ExponentiatedGradient(
        LogisticRegression(max_iter=1000), EqualizedOdds(difference_bound=SLACK / 2)
    )
    mitigator.fit(x, y, sensitive_features=group)
    return lambda x, _: mitigator._pmf_predict(x)[:, 1]


def cooper_lagrangian(x: Any, y: Any, group: Any, steps: int = 2000) -> Decide:
    inputs, labels = torch.tensor(x).float(), torch.tensor(y).float()
    cells = torch.stack(
        [torch.tensor((y == label) & (group == g)) for label in (0, 1) for g in (0, 1)]
    ).float()
    means = cells / cells.sum(1, keepdim=True)
    gaps = torch.stack([means[0] - means[1], means[1] - means[0], means[2] - means[3], means[3] - means[2]])
    torch.manual_seed(0)
    model = torch.nn.Linear(x.shape[1], 1)

    class Fair(cooper.ConstrainedMinimizationProblem):
        def __init__(self) -> None:
            super().__init__()
            self.odds = cooper.Constraint(
                cooper.ConstraintType.INEQUALITY,
                multiplier=cooper.multipliers.DenseMultiplier(num_constraints=4),
            )

        def compute_cmp_state(self) -> cooper.CMPState:
            scores = model(inputs)[:, 0]
            state = cooper.ConstraintState(
                violation=gaps @ scores.sigmoid() - SLACK,
                strict_violation=gaps @ (scores > 0).float() - SLACK,
            )
            loss = torch.nn.functional.binary_cross_entropy_with_logits(scores, labels)
            return cooper.CMPState(loss=loss, observed_constraints={self.odds: state})

    problem = Fair()
    optimizer = cooper.optim.SimultaneousOptimizer(
        cmp=problem,
        primal_optimizers=torch.optim.Adam(model.parameters(), 0.01),
        dual_optimizers=torch.optim.SGD(problem.dual_parameters(), 0.05, maximize=True),
    )
    for _ in range(steps):
        optimizer.roll()
    return lambda x, _: (model(torch.tensor(x).float())[:, 0] > 0).numpy()


def threshold_optimizer(scorer: Any, x: Any, y: Any, group: Any) -> Decide:
    mitigator = ThresholdOptimizer(estimator=scorer, constraints="equalized_odds", prefit=True)
    mitigator.fit(x, y, sensitive_features=group)
    return lambda x, group: mitigator._pmf_predict(x, sensitive_features=group)[:, 1]


def error_parity(scorer: Any, x: Any, y: Any, group: Any) -> Decide:
    mitigator = RelaxedThresholdOptimizer(
        predictor=lambda x: scorer.predict_proba(x)[:, 1], constraint="equalized_odds", tolerance=SLACK
    )
    mitigator.fit(X=x, y=y, group=group)
    return lambda x, group: np.mean([mitigator(X=x, group=group) for _ in range(10)], axis=0)


def oxonfair(scorer: Any, x: Any, y: Any, group: Any) -> Decide:
    mitigator = FairPredictor(scorer, DataDict(y, x, group))
    mitigator.fit(group_metrics.accuracy, group_metrics.equalized_odds_max, SLACK)
    return lambda x, group: mitigator.predict(DataDict(np.zeros(len(x)), x, group))
