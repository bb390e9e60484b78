"""Many yes/no identity columns, of which a row may have several, with a constraint on each."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import trainer

import derand_torch as dr
from derand_torch.rates.cells import of_rows
from derand_torch.rates.compiled import CompiledProblem
from derand_torch.rates.labels import Labels

pytestmark = pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")

random = np.random.default_rng(0)
ROWS = 3000
COLUMNS = 16  # their combinations are more than the most cells
X = random.normal(size=(ROWS, 5)).astype(np.float32)
MENTIONS = 0.7 * X @ random.normal(size=(5, COLUMNS)) + random.logistic(size=(ROWS, COLUMNS)) > 1.5
IDENTITIES = pd.DataFrame(MENTIONS.astype(int)).add_prefix("i")
Y = (2 * X[:, 0] + X[:, 1] + random.logistic(size=ROWS) > 0).astype(int)
SLACK = 0.03
CONSTRAINTS = [f"fpr({name}=1) <= fpr() + {SLACK}" for name in IDENTITIES]


def excesses(accepted):
    accepted = np.asarray(accepted)
    return np.array([accepted[(Y == 0) & own].mean() for own in MENTIONS.T]) - accepted[Y == 0].mean()


def test_rates_and_costs_are_those_of_the_rows_whichever_columns_they_share():
    accepted = X[:, 0] > 0
    labels = Labels.of(Y, {**IDENTITIES, "old": X[:, 1] > 0})
    problem = dr.Problem(CONSTRAINTS, "tpr(i0=1, i1=0) - churn(old, i1=1) >= 0", "gap(error(), by=i2) <= 0")
    compiled = CompiledProblem.of(problem, 1, labels)
    terms = compiled.terms(compiled.table(torch.tensor(accepted)[:, None], labels)[0])
    first, second, third = MENTIONS.T[:3]
    wrong = accepted != Y
    expected = [
        *(excesses(accepted) - SLACK),
        (accepted != (X[:, 1] > 0))[second].mean() - accepted[first & ~second & (Y == 1)].mean(),
        abs(wrong[third].mean() - wrong[~third].mean()),
    ]
    assert compiled.figures(terms).excess.tolist() == pytest.approx(expected)
    assert compiled.cells.count < 6 * COLUMNS

    weights = torch.from_numpy(random.normal(size=len(terms)))
    costs = of_rows(compiled.costs(weights, compiled.row_counts(labels)), compiled.cells(labels)).numpy()
    assert (costs[:, 0] * accepted + costs[:, 1]).mean() == pytest.approx((weights @ terms).item())


@pytest.mark.parametrize("strategy", [dr.Auto(), dr.Distill()], ids=lambda each: each.name)
def test_a_classifier_meets_every_constraint_and_is_saved_and_certified(strategy, tmp_path):
    fitted = dr.Classifier(constraints=CONSTRAINTS, strategy=strategy).fit(X, Y, IDENTITIES)
    dr.save(fitted, tmp_path / "model")
    model = dr.load(tmp_path / "model")
    accepted = model.predict(X)
    assert (accepted == fitted.predict(X)).all()
    assert excesses(accepted).max() <= SLACK < 0.1 < excesses(X[:, 0] > 0).max()
    assert (accepted != Y).mean() < 0.33

    weight = np.ones(ROWS)
    checks = dr.certify(model, X, Y, IDENTITIES, sample_weight=weight).constraints
    assert [check.value for check in checks] == pytest.approx(excesses(accepted) - SLACK)


def test_rates_of_two_columns_are_not_taken_for_independent():
    """Here they count opposite errors on the same rows, so their difference varies the most that it can."""
    same = pd.DataFrame(dict.fromkeys("abcde", MENTIONS[:, 0].astype(int)))
    others = [f"error({name}=1) <= 1" for name in same]

    def proven(second):
        problem = dr.Problem(f"error(a=1) - accuracy({second}=1) <= 0", others)
        return dr.certify_decisions((X[:, 0] > 0).astype(int), Y, same, problem=problem).constraints[0].proven

    assert proven("b") == pytest.approx(proven("a"))


def test_the_callbacks_meet_every_constraint():
    class Module(dr.Linear):
        def training_step(self, batch, _):
            x, y, mentions = batch
            return self.problem(self(x), y, dict(zip(IDENTITIES, mentions.T, strict=True)))

    x = torch.from_numpy(X)
    post = dr.Derandomize(dr.Auto())
    batch = (x, torch.from_numpy(Y), torch.from_numpy(MENTIONS).long())
    loader = torch.utils.data.DataLoader([batch], batch_size=None)
    trainer(dr.Lagrangian(), post, max_epochs=60).fit(Module(dr.Problem(CONSTRAINTS), x), loader)
    accepted = post.models["auto"](x).numpy()
    assert excesses(accepted).max() <= SLACK
    assert (accepted != Y).mean() < 0.36
