import warnings

import pytest
import torch
from fairlearn.metrics import equalized_odds_difference
from sklearn.metrics import recall_score
from torchmetrics import MetricCollection
from training.users import GROUP, Scorer, X, Y, loader, train

import derand_torch as dr

PROBLEM, SCORES = dr.Problem(dr.equalized_odds(0.02)), X[:, 0] + X[:, 1] - 0.7


def expected(scores, y=Y, group=GROUP):
    decisions = (scores.flatten() > 0).long()
    gap = equalized_odds_difference(y, decisions, sensitive_features=group)
    return pytest.approx(
        {"Objective": (decisions != y).float().mean().item(), "Violation": gap - 0.02}, abs=1e-6
    )


def both(problem=PROBLEM):
    return MetricCollection([dr.Objective(problem), dr.Violation(problem)])


def plain(values):
    return {name: value.item() for name, value in values.items()}


def test_uneven_batches_that_lack_groups_add_up_exactly_in_constant_memory():
    metrics, group = both(), GROUP + 5 * (X[:, 2] > 0)
    for rows in group.argsort().split([1, 2, 97, 200, 300]):
        metrics(SCORES[rows], Y[rows], group[rows])
    assert plain(metrics.compute()) == expected(SCORES, group=group)
    assert [lines.shape for lines in metrics["Violation"].lines] == [(2 * 4, 5)]
    metrics.reset()
    metrics.update((SCORES[:50] > 0).long(), Y[:50], group=GROUP[:50])
    assert plain(metrics.compute()) == expected(SCORES[:50], Y[:50], GROUP[:50])


@pytest.mark.parametrize("levels", [None, {"group": ["a", "b"]}])
def test_one_group_alone_has_an_objective_but_no_gap(levels):
    values = both(dr.Problem(dr.equalized_odds(), levels=levels))(SCORES, Y, 0 * GROUP + 1)
    assert values["Objective"] == pytest.approx(((SCORES > 0) != Y).float().mean().item())
    assert values["Violation"].isnan()


def test_classes_regression_and_named_columns():
    y, metric = X[:, :3].argmax(1), dr.Objective(dr.Problem(objective="gmean()"))
    recall = recall_score(y, (scores := X[:, :3] + X[:, 2:]).argmax(1), average=None)
    metric.update(scores, y)
    assert metric.compute() == pytest.approx(recall.prod() ** (1 / 3))
    assert metric.higher_is_better

    metrics = both(dr.Problem("share(0.25, 1, sex=1) <= 0.1"))
    for rows in torch.arange(600).split(250):
        metrics.update(X[rows, 0], X[rows, 1], sex=GROUP[rows], unused=rows)
    share, error = (X[GROUP == 1, 0] >= 0.25).float().mean(), (X[:, 0] - X[:, 1]).square().mean()
    assert plain(metrics.compute()) == pytest.approx(
        {"Objective": error.item(), "Violation": share.item() - 0.1}
    )


def test_in_validation_step_with_a_sanity_check_that_sees_one_group():
    class Validating(Scorer):
        def __init__(self):
            super().__init__(problem=dr.Problem(dr.equalized_odds(0.02)))
            self.metrics = both(self.problem).clone()

        def forward(self, x):
            return self.net(x) / 2  # so that the members are copies of the whole module

        def validation_step(self, batch, _):
            self.metrics.update(self(batch[0]), *batch[1:])
            self.log_dict(self.metrics)

    module, order = Validating(), GROUP.argsort()
    _, post = train(module, loader(), loader(X[order], Y[order], GROUP[order], batch_size=70), max_epochs=2)
    assert plain(module.trainer.callback_metrics) == expected(module(X))
    assert post.models["varbin"](X).shape == (600,)


@pytest.mark.filterwarnings("error::derand_torch.DerandWarning")
def test_logits_that_happen_to_lie_between_0_and_1_are_no_probabilities():
    logits = 0.45 + 0.05 * X.sum(1)
    assert 0 < logits.min() < logits.max() < 1
    assert dr.Objective(PROBLEM)(logits, Y, GROUP).item() == pytest.approx((Y == 0).double().mean().item())


def test_misreadings_are_caught():
    with pytest.warns(dr.DerandWarning, match="probabilities"):
        dr.Objective(PROBLEM).update(SCORES.sigmoid(), Y, GROUP)
    for scores, y, message in (
        (SCORES / 0 * 0, Y, "NaN"),
        (SCORES, Y + 1, "y holds 2"),
        (Y + GROUP, Y, "one-hot"),
    ):
        with pytest.raises(dr.DerandError, match=message):
            dr.Objective(PROBLEM).update(scores, y, GROUP)
    with warnings.catch_warnings(action="ignore"), pytest.raises(dr.DerandError, match="no rows"):
        dr.Violation(PROBLEM).compute()
