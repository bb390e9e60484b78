"""`previous=` and `max_flips=`, through `dr.Classifier`."""

import pickle
import shutil
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch
from lending import PARITY, along, applicants, distilled, gap, lightgbm, prepared, strangers
from sklearn.base import clone
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression

import derand_torch as dr
from derand_torch.retraining.pruning import curvature, pruned

pytestmark = pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")

CAP = 0.04
ESTIMATORS = {"boosted": None, "lightgbm": lightgbm(), "linear": prepared(LogisticRegression())}
NEW_X, NEW_Y, NEW_GROUP = applicants(8000, seed=1)


@cache
def first(family, strategy=dr.Distill()):  # noqa: B008
    """It has seen few rows, and none with a missing income."""
    X, y, group = applicants(700, seed=7)
    model = dr.Classifier(ESTIMATORS[family], PARITY, strategy=strategy)
    return model.fit(X.fillna({"income": 0.0}), y, group)


def successor(previous, cap=CAP, **settings):
    return clone(previous).set_params(previous=previous, max_flips=cap, **settings)


def flips(old, new, X=NEW_X):
    return (old.predict(X[old.feature_names_in_]) != new.predict(X)).mean()


def error(model):
    return (model.predict(NEW_X) != NEW_Y).mean()


def saved_bytes(model, folder):
    dr.save(model, folder)
    return sum(file.stat().st_size for file in folder.iterdir())


def changed(X):
    """With a new column in front, a new category, and one that has gone."""
    job = X.job.astype(object).replace("cook", "chef").mask(X.zip > 3, "diver")
    return X.assign(job=job.astype("category"), bonus=X.debt.abs())[["bonus", *reversed(X.columns)]]


@pytest.mark.parametrize("strategy", [dr.Distill(), None])
def test_retrains_keep_the_cap_and_the_constraint_and_stay_small(strategy, tmp_path):
    table = applicants(4000)
    model = start = dr.Classifier(None, PARITY, strategy=strategy).fit(*(part[:400] for part in table))
    for rows in (2000, 3000, 4000):
        X, y, group = (part[:rows] for part in table)
        old, model = model, successor(model).fit(X, y, group)
        assert 0 < flips(old, model) <= 1.3 * CAP
        assert gap(model.predict(X), group) <= 0.03
    fresh = clone(model).set_params(previous=None).fit(X, y, group)
    assert error(start) - error(model) >= (error(start) - error(fresh)) / 2 > 0
    assert saved_bytes(model, tmp_path / "last") <= 3 * saved_bytes(fresh, tmp_path / "fresh")
    assert hasattr(model, "decision_function") == (strategy is not None)


@pytest.mark.parametrize(
    ("old_family", "strategy", "family"),
    [
        ("boosted", dr.Distill(), "boosted"),
        ("lightgbm", dr.Distill(), "lightgbm"),
        ("linear", dr.Distill(), "linear"),
        ("boosted", dr.Distill(), "lightgbm"),
        ("lightgbm", dr.Distill(), "boosted"),
        ("lightgbm", dr.Hashing(), "lightgbm"),
        ("boosted", dr.Distill(), "linear"),
    ],
)
def test_no_flip_is_forced_by_new_columns_and_categories(old_family, strategy, family, tmp_path):
    old = first(old_family, strategy)
    X, y, _ = applicants(300)
    model = dr.Classifier(ESTIMATORS[family], previous=old, max_flips=0)
    for rows in (200, 300):
        model.fit(changed(X)[:rows], y[:rows])
        dr.save(model, tmp_path / str(rows))
        model.set_params(previous=tmp_path / str(rows))
    for unseen in (NEW_X[:2000], changed(NEW_X[:2000]), strangers()):
        assert flips(old, model, unseen.assign(bonus=1.0)[changed(X).columns]) == 0


@pytest.mark.parametrize("family", ESTIMATORS)
def test_a_retrain_stands_alone_and_is_one_score(family, tmp_path):
    dr.save(first(family), tmp_path / "old")
    model = clone(distilled(ESTIMATORS[family], previous=str(tmp_path / "old"), max_flips=0.05))
    X, y, group = applicants()
    model.fit(changed(X), y, group)
    shutil.rmtree(tmp_path / "old")
    dr.save(model, tmp_path / "new")
    rows = changed(NEW_X)
    assert np.array_equal(dr.load(tmp_path / "new").decision_function(rows) > 0, model.predict(rows))
    assert np.allclose(model.contributions(rows[:20]).sum(axis=1), model.decision_function(rows[:20]))
    assert 0 < flips(first(family), model, rows) <= 0.06
    assert gap(model.predict(rows), NEW_GROUP) < 0.06


def test_monotone_holds_after_it_is_added_and_after_pruning():
    monotone = {"income": 1, "debt": -1}
    with pytest.warns(dr.DerandWarning, match="could only be imitated"):
        model = successor(first("boosted"), 0.001, monotone=monotone, constraints=()).fit(*applicants(500))
    old, model = model, successor(model, 0.05, constraints=()).fit(*applicants(1000, seed=3))
    assert 0 < flips(old, model) <= 0.065
    for column, direction in monotone.items():
        assert (direction * np.diff(along(model.decision_function, column), axis=0) >= 0).all()


def test_a_model_of_another_strategy_is_imitated_by_one_forest():
    old = first("boosted", None)
    model = successor(old, 0.06, strategy=dr.Distill()).fit(*applicants())
    assert np.array_equal(model.decision_function(NEW_X) > 0, model.predict(NEW_X))
    assert flips(old, model) <= 0.07


def test_the_cap_gives_way_to_the_constraints_and_says_by_how_much():
    X, y, group = applicants(1000)
    unfair = distilled(None, ()).fit(X, y)
    with pytest.warns(dr.DerandWarning, match="The cap gave way") as caught:
        model = successor(unfair, 0.005, constraints=PARITY).fit(X, y, group)
    share = flips(unfair, model, X)
    said = " ".join(str(warning.message) for warning in caught)
    assert f"{share:.2%} of the training rows" in said and f"{100 * (share - 0.005):.2f} percentage" in said
    assert gap(model.predict(X), group) <= 0.03
    assert share < flips(unfair, distilled().fit(X, y, group), X) + 0.005


def test_the_order_of_the_rows_changes_no_margin():
    X, y, group = applicants(600)
    backwards = X[::-1], y[::-1], group[::-1]
    margins = [
        successor(first("boosted"), 0.1).fit(*rows).decision_function(NEW_X)
        for rows in ((X, y, group), backwards)
    ]
    assert np.array_equal(*margins)


def test_a_bound_on_churn_that_is_out_of_reach_names_retraining():
    X, y, _ = applicants(600)
    with pytest.warns(dr.DerandWarning, match="previous= and max_flips="):
        dr.Classifier(None, dr.churn("old") <= 0.01).fit(X, y, {"old": np.roll(y, 1)})


def test_a_pickle_holds_one_predecessor_and_can_be_fitted_again():
    X, y, group = applicants(800)
    third = successor(successor(first("linear")).fit(X, y, group))
    restored = pickle.loads(pickle.dumps(third))
    assert not hasattr(restored.previous, "previous")
    third.set_params(previous=FrozenEstimator(third.previous))
    margins = [clone(each).fit(X, y, group).decision_function(strangers()) for each in (third, restored)]
    assert np.array_equal(*margins)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_flips": None}, "needs max_flips"),
        ({"max_flips": 5}, "at most 1, not 5"),
        ({"previous": dr.Classifier()}, "this Classifier is none"),
        ({"previous": "nowhere"}, "nowhere"),
        ({"strategy": dr.VarBin()}, "varbin cannot start"),
        ({"strategy": None, "estimator": RandomForestClassifier()}, "RandomForestClassifier"),
        ({"positive": 0}, "same positive"),
    ],
)
def test_refusals(settings, message):
    with pytest.raises(dr.DerandError, match=message):
        successor(first("linear")).set_params(**settings).fit(*applicants(300))


def test_a_column_that_the_previous_model_reads_cannot_go():
    X, y, group = applicants(300)
    with pytest.raises(dr.DerandError, match="reads the column 'zip'"):
        successor(first("linear")).fit(X.drop(columns="zip"), y, group)


@pytest.mark.parametrize("family", ESTIMATORS)
@pytest.mark.parametrize("cells", [["low", "high"], pd.to_datetime(["2024-01-01", "2025-01-01"])])
def test_a_column_that_the_previous_model_reads_keeps_its_type(family, cells):
    X, y, group = applicants(300)
    with pytest.raises(dr.DerandError, match="previous model reads the column 'zip' as a number"):
        successor(first(family)).fit(X.assign(zip=np.resize(cells, 300)), y, group)


@pytest.mark.parametrize("family", ESTIMATORS)
def test_a_retrain_warns_of_categories_that_are_spelled_anew(family):
    X, y, group = applicants(300)
    with warnings.catch_warnings(record=True, action="always") as caught:
        successor(first(family)).fit(changed(X), y, group)
    assert not any("spell them as before" in str(each.message) for each in caught)
    with pytest.warns(dr.DerandWarning, match="knows the column 'job' by values"):
        successor(first(family)).fit(X.assign(job=X.job.cat.rename_categories(["A", "B", "C"])), y, group)


def test_a_retrain_warns_of_the_directions_that_it_drops(tmp_path):
    table = applicants(400)
    model = distilled(ESTIMATORS["linear"], monotone={"income": 1, "debt": -1}).fit(*table)
    with warnings.catch_warnings(record=True, action="always") as caught:
        dr.save(successor(model).fit(*table), tmp_path / "second")
    assert not any("monotone in" in str(each.message) for each in caught)
    with pytest.warns(dr.DerandWarning, match="is monotone in {'debt': -1}"):
        successor(model, monotone={"Income": 1}).set_params(previous=tmp_path / "second").fit(*table)


def test_pruning_gives_the_least_squares_scales_of_the_trees_that_stay():
    random = torch.Generator().manual_seed(0)
    values = torch.randn(500, 6, generator=random).double() @ torch.rand(6, 12, generator=random).double()
    values += 0.1 * torch.randn(500, 12, generator=random)
    scales, ones = torch.rand(12, generator=random).double(), torch.ones(500).double()
    found = pruned(scales, curvature(values, ones), torch.ones(12), most=7, keep_signs=False)
    kept = found.nonzero()[:, 0]
    centred = values - values.mean(0)
    best = np.linalg.lstsq(centred[:, kept], centred @ scales)[0]
    assert len(kept) == 7
    assert (centred @ (found - scales)).std() < 1.1 * (
        centred[:, kept] @ torch.tensor(best) - centred @ scales
    ).std()


def test_a_classifier_retrains_from_itself_month_after_month():
    model = dr.Classifier(None, PARITY, strategy=dr.Distill(), max_flips=CAP)
    decisions = []
    for rows in (600, 900, 1200):
        model.set_params(previous=model).fit(*(part[:rows] for part in (NEW_X, NEW_Y, NEW_GROUP)))
        decisions.append(model.predict(NEW_X[:1200]))
    assert 0 < (decisions[2] != decisions[1]).mean() <= CAP
    assert (model.get_params()["previous"].predict(NEW_X[:1200]) == decisions[1]).all()
