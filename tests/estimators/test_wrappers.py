import io

import numpy as np
import pandas as pd
import pytest
from fairlearn import reductions
from fairlearn.metrics import equalized_odds_difference
from fairlearn.postprocessing import ThresholdOptimizer
from helpers import people
from scipy import sparse
from scipy.optimize import linprog
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.svm import LinearSVC

import derand_torch as dr

X, Y, CODES = (column.numpy() for column in people(4000))
X, GROUP = X.astype(np.float64), np.array(["Female", "Male"])[CODES]


def coin(rows, **_):
    return np.full(rows.shape[0], 0.5)


def one_by_one(model, rows, groups=None):
    return np.concatenate(
        [model.predict(rows[[i]], None if groups is None else groups[[i]]) for i in range(len(rows))]
    )


@pytest.fixture(scope="module")
def scorer():
    return LogisticRegression().fit(X, Y)


@pytest.fixture(scope="module")
def reduction():
    parity = reductions.DemographicParity(difference_bound=0.01)
    return reductions.ExponentiatedGradient(LogisticRegression(), parity).fit(X, Y, sensitive_features=GROUP)


def test_a_threshold_optimizer_on_adult_served_one_row_a_call(adult):
    train = adult.splits["train"]
    x, y, sex = train.x.double().numpy(), train.labels.y.numpy(), train.labels.attributes["group"].numpy()
    mitigator = ThresholdOptimizer(estimator=LogisticRegression(max_iter=500), constraints="equalized_odds")
    stable = dr.from_fairlearn(mitigator.fit(x, y, sensitive_features=sex))
    decisions = stable.predict(x[::-1], sex[::-1])[::-1]
    tossed = (stable.probabilities(x, sex).max(1) < 1).nonzero()[0]  # the rows that a coin would decide
    served = np.r_[:500, tossed[-1000:]]
    assert len(tossed) > 1000
    assert (one_by_one(stable, x[served], sex[served]) == decisions[served]).all()
    assert equalized_odds_difference(y, decisions, sensitive_features=sex) <= 0.02
    assert np.allclose(stable.probabilities(x, sex), mitigator._pmf_predict(x, sensitive_features=sex))


def test_several_sensitive_features_and_unseen_groups(scorer):
    groups = pd.DataFrame({"sex": GROUP, "town": np.where(X[:, 4] > 0, "Paris, TX", "Lyon")})
    mitigator = ThresholdOptimizer(estimator=scorer, prefit=True).fit(X, Y, sensitive_features=groups)
    stable = dr.from_fairlearn(mitigator)
    assert np.allclose(stable.probabilities(X, groups), mitigator._pmf_predict(X, sensitive_features=groups))
    with pytest.raises(dr.DerandError, match="'Male & Rome' was not seen"):
        stable.predict(X[:1], [["Male", "Rome"]])
    with pytest.raises(dr.DerandError, match="sensitive_features="):
        stable.predict(X)


@pytest.mark.parametrize("strategy", [dr.Hashing(), dr.VarBin(), dr.LSH()], ids=lambda each: each.name)
def test_exponentiated_gradient_keeps_its_rates(reduction, strategy):
    stable, chance = dr.from_fairlearn(reduction, strategy, X=X), reduction._pmf_predict(X)[:, 1]
    decisions = stable.predict(X)
    assert np.allclose(stable.probabilities(X)[:, 1], chance)
    assert (one_by_one(stable, X[:100]) == decisions[:100]).all()
    assert max(abs((decisions - chance)[code == CODES].mean()) for code in (0, 1)) < 0.04


def test_the_vote_and_what_does_not_apply(reduction):
    assert (
        dr.from_fairlearn(reduction, dr.Threshold()).predict(X) == (reduction._pmf_predict(X)[:, 1] > 0.5)
    ).all()
    for strategy, message in [
        (dr.VarBin(), "X="),
        (dr.Balanced(), "does not apply"),
        (dr.Hashing(seeds=3), "seeds"),
    ]:
        with pytest.raises(dr.DerandError, match=message):
            dr.from_fairlearn(reduction, strategy)
    with pytest.raises(dr.DerandError, match="not a fitted"):
        dr.from_fairlearn(ThresholdOptimizer())


def test_a_regression_row_gets_one_members_value():
    loss = reductions.BoundedGroupLoss(reductions.SquareLoss(0, 1), upper_bound=0.15)
    mitigator = reductions.ExponentiatedGradient(LinearRegression(), loss, max_iter=6)
    mitigator.fit(X, Y, sensitive_features=GROUP)
    values = np.column_stack([mitigator.predictors_[index].predict(X) for index in mitigator.weights_.index])
    assert (dr.from_fairlearn(mitigator).predict(X)[:, None] == values).any(1).all()
    assert np.allclose(dr.from_fairlearn(mitigator, dr.Threshold()).predict(X), values @ mitigator.weights_)


@pytest.mark.parametrize("strategy", [dr.Hashing(), dr.VarBin()], ids=lambda each: each.name)
def test_a_row_hashes_alike_whatever_types_pandas_infers(strategy):
    cells = [["1", "2.5", "", "7"], ["12", "A7", "", "007"], ["True", "", "False"], ["x", "", "y"]]
    lines = [",".join(row) for row in pd.MultiIndex.from_product(cells)]
    frame = pd.read_csv(io.StringIO("\n".join(["a,b,c,d", *lines])))
    stable = dr.from_probabilities(coin, strategy, X=frame)
    expected = stable.predict(frame)
    assert 0.3 < expected.mean() < 0.7
    assert [stable.predict(pd.read_csv(io.StringIO(f"a,b,c,d\n{line}")))[0] for line in lines] == list(
        expected
    )
    for same in (frame.convert_dtypes(), frame.astype("category"), frame.to_numpy(), frame[list("dcba")]):
        assert (stable.predict(same) == expected).all()


def test_sparse_dense_and_float32_rows_hash_alike():
    stable, rows = dr.from_probabilities(coin), X * (X > 0)
    for same in (
        sparse.coo_matrix(rows),
        sparse.csr_array(rows),
        rows.astype(np.float32),
        pd.DataFrame(rows),
    ):
        assert (stable.predict(same) == stable.predict(rows)).all()


def test_a_key_or_a_group_enters_the_hash():
    stable, customers = dr.from_probabilities(coin), [f"c{index // 2}" for index in range(len(X))]
    decisions = stable.predict(X, key=customers)
    assert (decisions[::2] == decisions[1::2]).all() and abs(decisions.mean() - 0.5) < 0.04
    assert abs((stable.predict(X, ["a"] * len(X)) != stable.predict(X, ["b"] * len(X))).mean() - 0.5) < 0.04


def test_classes_come_out_in_their_shares():
    stable = dr.from_probabilities(lambda rows: np.tile([0.2, 0.0, 0.8], (len(rows), 1)), classes=list("abc"))
    assert pd.Series(stable.predict(X)).value_counts(normalize=True).to_dict() == pytest.approx(
        {"a": 0.2, "c": 0.8}, abs=0.025
    )
    assert len(stable.predict(X[:0])) == 0
    for function in (lambda rows: rows[:, 0], lambda rows: rows[:, 0] * np.nan, lambda rows: [0.5]):
        with pytest.raises(dr.DerandError, match=r"row"):
            dr.from_probabilities(function).predict(X)


@pytest.mark.parametrize("by_group", [False, True])
def test_a_frozen_scorer_reaches_the_optimum_of_the_full_program(scorer, by_group):
    def score(rows):
        return scorer.decision_function(rows).round(0).clip(-4, 4)

    problem = dr.Problem(dr.equalized_odds(0.03))
    stable = dr.from_scorer(score, X, Y, GROUP, problem=problem, by_group=by_group)
    assert equalized_odds_difference(Y, stable.predict(X, GROUP), sensitive_features=GROUP) <= 0.03

    cuts = np.arange(-4.5, 5)
    pairs = [(a, b) for a in cuts for b in cuts if by_group or a == b]
    accepts = np.array([score(X) > np.array(pair)[CODES] for pair in pairs])
    rate = {(g, y): accepts[:, (g == CODES) & (y == Y)].mean(1) for g in (0, 1) for y in (0, 1)}
    gaps = [rate[g, y] - rate[1 - g, y] for g, y in rate]
    best = linprog((accepts != Y).mean(1), gaps, [0.03] * 4, [np.ones(len(pairs))], [1])
    assert abs(stable.probabilities(X, GROUP)[:, 1] - Y).mean() == pytest.approx(best.fun, abs=1e-4)


def test_labels_and_named_columns_may_be_text():
    labels, columns = np.array(["repaid", "default"])[Y], pd.DataFrame({"sex": GROUP})
    problem = dr.Problem("tpr(sex='Female') >= 0.95")
    for positive in ("default", "repaid"):
        stable = dr.from_scorer(
            LinearSVC().fit(X, labels), X, labels, columns, problem=problem, positive=positive
        )
        decisions = stable.predict(X)
        assert (decisions[(labels == positive) & (CODES == 0)] == positive).mean() >= 0.95
        assert (decisions == labels).mean() > 0.65
    assert problem.levels == {}


def test_a_scorer_warns_and_refuses(scorer):
    with pytest.warns(dr.DerandWarning) as caught:
        dr.from_scorer(scorer, X, Y, problem=dr.Problem(dr.tpr() >= 0.99, dr.fpr() <= 0.01))
    assert "cannot all be met" in str(caught[0].message)
    problem = dr.Problem(dr.equal_opportunity(0.05))
    with pytest.raises(dr.DerandError, match="'Other' was not seen"):
        dr.from_scorer(scorer, X, Y, GROUP, problem=problem, by_group=True).predict(X[:1], ["Other"])
    for arguments, message in [
        ((scorer, X, Y[1:], GROUP), "4000 rows"),
        ((scorer, X, Y + 1, GROUP), "'2' in row 0 .* which is no label"),
        ((lambda rows: rows[:, 0] * np.nan, X, Y, GROUP), "row 0"),
        ((LinearRegression().fit(X, Y), X, Y, GROUP), "gives no scores"),
    ]:
        with pytest.raises(dr.DerandError, match=message):
            dr.from_scorer(*arguments, problem=problem)
