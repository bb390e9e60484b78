"""The same rows give the certificate that pandas counts, through every entry point and in every form."""

import json
import pickle
import warnings

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.pipeline import make_pipeline
from torch import nn

import derand_torch as dr
from derand_torch.estimators import classifier

GROUP_NAMES = {
    "text": ["Female", "Male", "Other"],
    "codes": ["3.1", "3.10", "3.2"],
    "zeros": ["01", "1", "2"],
    "negative": [-1, 0, 1],
    "long": [10**17 + 1, 10**17 + 2, 10**17 + 3],
    "blank": ["north", None, "south"],
}
LABEL_NAMES = [[0, 1], ["no", "yes"], [-1, 1], [False, True], ["cat", "dog"], [1, 2]]
LIMITS = ["gap(tpr()) <= 0.9", "gap(positive_rate()) <= 0.9"]
TRAIN, NEW = slice(400), slice(400, None)
QUICK = {"strategy": dr.Hashing(), "smoothing": False}


def table(seed, groups="text", labels=(0, 1), rows=1000):
    random = np.random.default_rng(seed)
    team, side = random.integers(3, size=rows), random.integers(2, size=rows)
    frame = pd.DataFrame({"a": random.normal(team + side), "b": random.normal(size=rows)}).round(3)
    passed = frame["a"] + frame["b"] + random.normal(size=rows) > 1.5
    return frame.assign(
        team=[GROUP_NAMES[groups][code] for code in team],
        side=np.array(["left", "right"])[side],
        passed=[labels[int(each)] for each in passed],
    )


def counted(decisions, rows, columns, positive):
    """The error and the two gaps, by pandas alone."""
    accepted = pd.Series(np.asarray(decisions) == positive, rows.index)
    deserved = rows["passed"] == positive

    def gap(chosen):
        rates = accepted[chosen].groupby([rows[name][chosen] for name in columns], dropna=False).mean()
        return rates.max() - rates.min()

    return [(accepted != deserved).mean(), gap(deserved), gap(rows.index >= 0)]


def certified(*arguments, **settings):
    """The figures of a certificate, and its warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", dr.DerandWarning)
        found = dr.certify(*arguments, **settings)
    figures = [found.objective.value, *(check.value for check in found.constraints)]
    return figures, [str(each.message) for each in caught]


def forms(rows, columns):
    """`X`, `y` and the groups."""
    X, y, groups = rows[["a", "b"]], rows["passed"], rows[columns]
    in_polars = pl.DataFrame({name: [None if pd.isna(v) else v for v in rows[name]] for name in rows})
    yield X, y, groups
    yield X.to_numpy(), y.to_numpy(), groups.to_numpy(object)
    yield in_polars[["a", "b"]], in_polars["passed"], in_polars[columns]
    yield X, y.tolist(), {name: rows[name].tolist() for name in columns}
    yield X, y.to_frame(), groups.astype("category")
    if len(columns) == 1:
        yield X.to_numpy(), y.to_numpy(), rows["team"].to_numpy()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("seed", "groups"), list(enumerate([*GROUP_NAMES] * 2)))
def test_every_entry_point_counts_what_pandas_counts(seed, groups, derand, tmp_path):
    random = np.random.default_rng(seed)
    labels = LABEL_NAMES[random.integers(len(LABEL_NAMES))]
    positive = labels[random.integers(2)]
    columns = ["team", "side"][: 1 + seed // len(GROUP_NAMES)]
    rows = table(seed, groups, labels)
    train, new = rows[TRAIN], rows[NEW]
    trained_forms = list(forms(train, columns))
    given = trained_forms[random.integers(len(trained_forms))]
    problem = dr.Problem(LIMITS)

    linear = dr.Classifier(LogisticRegression(), LIMITS, positive=positive, **QUICK).fit(*given)
    dr.save(linear, tmp_path / "model")
    loaded = dr.load(tmp_path / "model")
    unconverted = dr.Classifier(GaussianNB(), LIMITS, positive=positive, **QUICK).fit(*given)
    scorer = linear.estimator_
    thresholds = dr.from_scorer(scorer, *given, problem=problem, positive=positive, strategy=dr.Threshold())
    negative = labels[labels[0] == positive]
    coin = dr.from_probabilities(lambda X: np.asarray(X)[:, 0].clip(0, 1), classes=[negative, positive])
    models = [linear, loaded, pickle.loads(pickle.dumps(unconverted)), thresholds, coin]
    models += [scorer] * (positive == labels[1])
    assert linear.classes_.tolist() == loaded.classes_.tolist() == labels

    heard = set()
    new_forms = list(forms(new, columns))
    for model in models:
        expected = counted(model.predict(new[["a", "b"]]), new, columns, positive)
        for place in random.permutation(len(new_forms))[:2]:
            figures, said = certified(model, *new_forms[place], problem=problem)
            assert figures == pytest.approx(expected)
            heard.add(tuple(said))
    blanks = f"{new['team'].isna().sum()} rows have no group."
    assert [[text[: len(blanks)] for text in said] for said in heard] == [[blanks] * (groups == "blank")]

    for model in (linear, loaded, unconverted, thresholds):
        assert "was trained on" in certified(model, *trained_forms[0], problem=problem)[1][0]

    schema = loaded.schema
    names = dict(zip(["a", "b", "passed", *columns], schema.inputs + schema.label_inputs, strict=True))
    new[list(names)].rename(columns=names).to_csv("new.csv", index=False)
    _, said, _ = derand("audit", tmp_path / "model", "new.csv", "--out", "audit")
    (entry,) = json.loads((tmp_path / "audit/certificate.json").read_text())["strategies"].values()
    figures = [entry["objective"]["value"], *(check["value"] for check in entry["constraints"])]
    assert figures == pytest.approx(counted(linear.predict(new[["a", "b"]]), new, columns, positive))
    assert (blanks in said) == (groups == "blank")


@pytest.mark.parametrize("groups", sorted(GROUP_NAMES.keys() - {"negative"}))  # for a module, -1 is no group
def test_a_module_takes_groups_by_name_too(groups, tmp_path):
    rows = table(0, groups)
    x = torch.tensor(rows[["a", "b"]].to_numpy(), dtype=torch.float32)
    torch.manual_seed(0)
    model = dr.Derandomize(dr.Hashing()).fit([nn.Linear(2, 1), nn.Linear(2, 1)], [1, 1], x[TRAIN])["hashing"]
    dr.save(model, tmp_path / "model")

    problem = dr.Problem(LIMITS)
    for each, columns in [(model, ["team"]), (dr.load(tmp_path / "model"), ["team", "side"])]:
        for _, y, group in forms(rows[NEW], columns):
            figures, _ = certified(each, x[NEW], y, group, problem=problem)
            assert figures == pytest.approx(counted(model(x[NEW]), rows[NEW], columns, 1))
        trained = rows[TRAIN]
        assert (
            "was trained on" in certified(each, x[TRAIN], trained.passed, trained.team, problem=problem)[1][0]
        )


@pytest.mark.parametrize(
    ("groups", "labels"), [("negative", [0, 1]), ("long", ["no", "yes"]), ("codes", [1, 2])]
)
def test_the_commands_model_is_certified_alike_in_python(groups, labels, derand):
    rows = table(1, groups, labels, rows=1500)
    rows[:900].to_csv("rows.csv", index=False)
    settings = ["dataset.target=passed", "dataset.groups=[team,side]", f"dataset.positive={labels[0]}"]
    settings += ["task=equal_opportunity", "trainer.max_steps=5", "+strategy=hashing", "out=run"]
    assert derand("train", "dataset=table", "dataset.path=rows.csv", *settings)[0] == 0

    model = dr.load("run/models/hashing")
    new = rows[900:]
    expected = counted(model.predict(new), new, ["team", "side"], labels[0])
    for form in [(new,), *forms(new, ["team", "side"])]:
        figures, said = certified(model, *form, problem=dr.Problem(LIMITS))
        assert (figures, said) == (pytest.approx(expected), [])


@pytest.fixture(scope="module")
def fitted():
    train = table(2, "codes")[TRAIN].query("team != '3.10'")
    model = dr.Classifier(LogisticRegression(), LIMITS, **QUICK)
    return model.fit(train[["a", "b"]], train["passed"], train["team"])


def test_a_group_that_training_did_not_see_is_compared_and_stated(fitted):
    new = table(3, "codes")
    stated = f"{(new['team'] == '3.10').sum()} rows have a group that training did not see: '3.10'"
    with pytest.warns(dr.DerandWarning, match=stated):
        found = dr.certify(fitted, new)
    figures = [found.objective.value, *(check.value for check in found.constraints)]
    assert figures == pytest.approx(counted(fitted.predict(new[["a", "b"]]), new, ["team"], 1))
    assert stated in str(found)
    assert [caveat["rows"] for caveat in found.to_json()["caveats"]] == [(new["team"] == "3.10").sum()]


@pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")
def test_nothing_holds_for_the_whole_if_rows_or_weights_are_left_out(fitted, derand):
    new = table(3, "codes").query("team != '3.10'")
    X, y, team = new[["a", "b"]], new["passed"], new["team"]
    assert dr.certify(fitted, new).verdict == "holds"

    late = dr.certify(fitted, X, y.where(new.index % 4 > 0), team)
    known = new[new.index % 4 > 0]
    assert [check.judged_on for check in late.constraints] == [len(known), len(new)]
    assert late.constraints[0].value == pytest.approx(
        counted(fitted.predict(known[["a", "b"]]), known, ["team"], 1)[1]
    )
    assert late.constraints[1].value == pytest.approx(counted(fitted.predict(X), new, ["team"], 1)[2])

    codes = np.where(new.index % 10 == 0, -1, team == "3.2")
    in_no_group = dr.certify(fitted._fitted_model(), fitted._fitted_model().encode(X)[0], y, codes)

    weighted = dr.Classifier(LogisticRegression(), LIMITS, **QUICK)
    weighted.fit(X[:300], y[:300], team[:300], sample_weight=1 + y[:300])
    assert dr.certify(weighted, new[300:], sample_weight=1 + y[300:]).verdict == "holds"
    unweighted = dr.certify(weighted, new[300:])

    for found, rows in [
        (late, len(new) - len(known)),
        (in_no_group, (codes < 0).sum()),
        (unweighted, len(new) - 300),
    ]:
        assert found.verdict == "not enough data"
        assert [(caveat.rows, caveat.is_partial) for caveat in found.caveats] == [(rows, True)]
        assert f"{rows} rows" in str(found)

    dr.save(weighted, "weighted")
    new[300:].to_csv("new.csv", index=False)
    status, printed, _ = derand("audit", "weighted", "new.csv", "--fail-on", "unproven")
    assert (status, "trained with weights" in printed) == (3, True)


@pytest.mark.filterwarnings("ignore:These rows include")
def test_a_tensor_is_certified_as_predict_reads_it(tmp_path):
    rows = table(9)
    x = torch.tensor(rows[["a", "b"]].to_numpy() + 50)
    y, team = rows["passed"], rows["team"]
    model = dr.Classifier(LogisticRegression(), LIMITS, positive=0, **QUICK).fit(x.numpy(), y, team)
    dr.save(model, tmp_path / "model")
    loaded = dr.load(tmp_path / "model")
    expected = pytest.approx(counted(model.predict(x), rows, ["team"], 0))
    for each, given in [(model, x.float()), (loaded, x), (loaded, x.float())]:
        assert certified(each, given, y, team)[0] == expected
    figures, said = certified(loaded, loaded.encode(x)[0], 1 - y, team)
    assert figures == expected and "features that model.encode gives" in said[0]


def test_one_index_in_two_orders_is_refused(fitted):
    rows = table(4, "codes")
    X, y, shuffled = rows[["a", "b"]], rows["passed"], rows["team"].sample(frac=1, random_state=0)
    problem = dr.Problem(LIMITS)
    for call in (
        lambda: dr.certify(fitted, X, y, shuffled),
        lambda: dr.certify(fitted, X.to_numpy(), y, {"team": shuffled}),
        lambda: dr.Classifier(constraints=LIMITS).fit(X, y, shuffled),
        lambda: dr.from_scorer(fitted.estimator_, X, y, shuffled, problem=problem),
    ):
        with pytest.raises(dr.DerandError, match="in another order"):
            call()


def test_a_frozen_model_gets_its_columns_by_name():
    lightgbm = pytest.importorskip("lightgbm")
    rows = table(5)
    X, y, team = rows[["a", "b"]], rows["passed"], rows["team"]
    trees = lightgbm.LGBMClassifier(n_estimators=5, verbose=-1, n_jobs=1).fit(X, y)
    swapped = X[["b", "a"]]
    figures, _ = certified(trees, swapped, y, team, problem=dr.Problem(LIMITS))
    assert figures == pytest.approx(counted(trees.predict(X), rows, ["team"], 1))
    model = dr.Classifier(FrozenEstimator(trees), LIMITS, **QUICK).fit(swapped, y, team)
    assert model.predict_score(swapped) == pytest.approx(trees.predict_proba(X)[:, 1], abs=1e-4)


def test_groups_made_by_cut_survive_saving(tmp_path):
    rows = table(6).assign(team=lambda rows: pd.cut(rows["b"], [-9, -0.5, 0.5, 9]))
    train, new = rows[TRAIN], rows[NEW]
    model = dr.Classifier(LogisticRegression(), LIMITS, **QUICK).fit(
        train[["a", "b"]], train.passed, train.team
    )
    dr.save(model, tmp_path / "model")
    figures, _ = certified(dr.load(tmp_path / "model"), new[["a", "b"]], new["passed"], new["team"])
    assert figures == pytest.approx(counted(model.predict(new[["a", "b"]]), new, ["team"], 1))


def test_a_pipeline_reads_texts_and_meets_its_limit():
    rows = table(7, rows=2000)
    texts = [f"a{round(2 * a) + 20} b{round(2 * b) + 20}" for a, b in zip(rows["a"], rows["b"], strict=True)]
    reader = make_pipeline(CountVectorizer(), LogisticRegression())
    model = dr.Classifier(reader, dr.demographic_parity(0.05)).fit(texts, rows["passed"], rows["side"])
    decisions = pickle.loads(pickle.dumps(model)).predict(pd.Series(texts))
    error, _, gap = counted(decisions, rows, ["side"], 1)
    assert gap < 0.08 < counted(model.estimator_.predict(texts), rows, ["side"], 1)[2]
    assert error < 0.3


def test_the_commands_limits_hold_for_a_classifier(monkeypatch):
    codes = np.arange(2000) % 990
    wide = pd.DataFrame({f"c{place}": pd.Categorical(codes) for place in range(25)})
    with pytest.raises(dr.DerandError, match="24,750 features, and the limit is 20,000"):
        dr.Classifier().fit(wide, codes % 2)

    rows = table(8, rows=4000)
    for module in ("derand_torch.fitting.sampling", classifier.__name__):
        monkeypatch.setattr(f"{module}.MAX_BYTES", 8 * 3000)
    model = dr.Classifier(LogisticRegression(), dr.demographic_parity(0.05))
    with pytest.warns(dr.DerandWarning, match="weighted sample"):
        model.fit(rows[["a", "b"]], rows["passed"], rows["side"])
    assert counted(model.predict(rows[["a", "b"]]), rows, ["side"], 1)[2] < 0.1
