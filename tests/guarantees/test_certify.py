import json

import numpy as np
import pandas as pd
import pytest
import torch
from fairlearn.metrics import demographic_parity_difference, true_positive_rate_difference
from helpers import people
from scipy import stats
from torch import nn

import derand_torch as dr
from derand_torch.encoding.prepare import prepare
from derand_torch.encoding.source import table_source
from derand_torch.estimators.certifying import certify
from derand_torch.guarantees.provenance import training_marks
from derand_torch.kernels.hashing import fingerprint

X, Y, GROUP = people(900)
SEX = np.array(["Female", "Male"])[GROUP]
REPAID = np.array(["no", "yes"])[Y]
PROBLEM = dr.Problem(dr.equal_opportunity(0.5))


class TwoInputs(nn.Module):
    def forward(self, first, second=None):
        first, second = (first["a"], first["b"]) if second is None else (first, second)
        return first[:, 0] + second[:, 0]


def gap_of(accepted, **settings):
    return true_positive_rate_difference(Y, np.asarray(accepted, int), sensitive_features=SEX, **settings)


@pytest.fixture(scope="module")
def module():
    torch.manual_seed(0)
    return dr.Derandomize(dr.Hashing()).fit([nn.Linear(5, 1), nn.Linear(5, 1)], [0.5, 0.5], X)["hashing"]


@pytest.fixture(scope="module")
def saved(make_case, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1], "sex": SEX, "repaid": REPAID}).round(3)
    frame.to_csv(folder / "rows.csv", index=False)
    data = prepare(table_source(folder / "rows.csv", "repaid", groups=["sex"]), seed=0)
    train = data.splits["train"]
    slopes = torch.linspace(1, -1, train.x.shape[1])[None, None]
    settings = {"slopes": slopes, "levels": data.schema.levels}
    case = make_case(train.x, train.labels.y, train.labels.attributes, PROBLEM.constraints, **settings)
    model = dr.Threshold().fit(case.ensemble, case.data)
    model.origin = training_marks([fingerprint([split.x]) for split in data.splits.values()])
    dr.save(model, folder / "model", schema=data.schema, problem=case.compiled.problem)
    return dr.load(folder / "model"), frame


@pytest.mark.parametrize("x", [(X[:, :1], X[:, 1:]), {"a": X[:, :1], "b": X[:, 1:]}])
def test_a_network_of_ones_own_takes_a_tuple_or_a_dict(x):
    (model,) = dr.Derandomize(dr.Threshold()).fit([TwoInputs()], [1.0], x).values()
    found = certify(model, x, Y, GROUP, problem=PROBLEM)
    (check,) = found.constraints
    assert check.value == pytest.approx(gap_of(X[:, 0] + X[:, 1] > 0))
    assert found.verdict == "holds"
    assert f"gap(tpr()) is {check.proven_limit}, with 95% confidence" in str(found)
    assert (
        json.loads(json.dumps(found.to_json()))["strategies"]["model"]["constraints"][0]["proven"]
        == check.proven
    )


def test_confidence_weights_and_keys(module):
    hits = module(X)[Y == 1]
    recall = dr.Problem(dr.tpr() >= 0.1)
    (check,) = certify(module, X, Y, problem=recall, confidence=0.9).constraints
    assert check.proven == pytest.approx(stats.binomtest(int(hits.sum()), len(hits)).proportion_ci(0.8).low)
    twice = torch.arange(900).repeat(2)
    ids = [f"customer {row}" for row in twice.tolist()]
    (keyed,) = certify(module, X[twice], Y[twice], problem=recall, key=ids, confidence=0.9).constraints
    assert keyed.proven == pytest.approx(check.proven)
    weight = X[:, 2].exp()
    (weighted,) = certify(module, X, Y, SEX, problem=PROBLEM, sample_weight=weight).constraints
    assert weighted.value == pytest.approx(gap_of(module(X), sample_weight=weight))


def test_a_loaded_model_takes_raw_rows_or_tensors_and_its_own_problem(saved):
    model, frame = saved
    frame = frame[1:]
    x, _ = model.encode(frame)
    bare = frame[["a", "b"]]
    calls = [
        (frame,),
        (bare, frame["repaid"], frame["sex"].str.lower()),
        (bare, list(frame["repaid"]), {"sex": SEX[1:]}),
        (bare, Y[1:], GROUP[1:]),
        (x, Y[1:], GROUP[1:]),
        (x, REPAID[1:], SEX[1:]),
    ]
    accepted = (model.predict(frame) == "yes").astype(int)
    expected = true_positive_rate_difference(Y[1:], accepted, sensitive_features=SEX[1:])
    assert [certify(model, *call).constraints[0].value for call in calls] == pytest.approx([expected] * 6)

    parity = certify(model, frame.drop(columns="repaid"), problem=dr.Problem(dr.demographic_parity(0.9)))
    assert parity.constraints[0].value == pytest.approx(
        demographic_parity_difference(Y[1:], accepted, sensitive_features=SEX[1:])
    )
    assert certify(model, frame[frame["sex"] == "Male"]).verdict == "not enough data"
    with pytest.warns(dr.DerandWarning, match="was trained on"):
        certify(model, saved[1])


def test_wrappers_take_text_labels_and_groups():
    rows = X.numpy()

    def chance(rows, sensitive_features):
        return (0.5 + rows[:, 1] - 0.2 * (np.asarray(sensitive_features) == "Male")).clip(0, 1)

    settings = {"problem": dr.Problem(dr.equal_opportunity(0.05)), "strategy": dr.Hashing()}
    by_group = dr.from_scorer(lambda rows: rows[:, 1], rows, REPAID, SEX, by_group=True, **settings)
    lottery = dr.from_probabilities(chance, classes=["no", "yes"])
    blind = dr.from_probabilities(lambda rows: (0.5 + rows[:, 1]).clip(0, 1))
    for model, y, accepted in [
        (by_group, REPAID, by_group.predict(rows, SEX) == "yes"),
        (lottery, REPAID, lottery.predict(rows, SEX) == "yes"),
        (blind, Y, blind.predict(rows)),
    ]:
        assert certify(model, rows, y, SEX, problem=PROBLEM).constraints[0].value == pytest.approx(
            gap_of(accepted)
        )


def test_anything_with_predict_and_classes():
    class Estimator:
        classes_ = np.array(["cat", "dog", "fox"])

        def predict(self, rows):
            return self.classes_[rows[:, :3].argmax(1)]

    rows = X.numpy()
    y = Estimator.classes_[rows[:, 1:4].argmax(1)]
    groups = pd.DataFrame({"side": np.where(rows[:, 4] > 0, "a", "b"), "number": GROUP})
    chosen = (y == "fox") & (groups["side"] == "b") & (groups["number"] == 1)
    found = certify(
        Estimator(), rows, y, groups, problem=dr.Problem("tpr(label='fox', group='b & 1') >= 0.1")
    )
    assert found.constraints[0].value == pytest.approx((Estimator().predict(rows)[chosen] == "fox").mean())


def test_mistakes_are_named(module, saved):
    model, frame = saved
    for arguments, settings, expected in [
        ((module, X, Y, GROUP), {"problem": None}, "Say what to certify"),
        ((nn.Linear(5, 1), X, Y, GROUP), {}, "makes no decisions"),
        ((module, X, Y[:5], GROUP), {}, "900 rows"),
        ((module, X, None, GROUP), {}, "Pass them as y"),
        ((module, X, Y), {}, "'group'"),
        ((module, X, SEX, GROUP), {}, "is no label of"),
        ((module, X[:0], Y[:0], GROUP[:0]), {}, "no rows"),
        ((module, X, Y, GROUP), {"confidence": 95}, "confidence"),
        ((module, X, Y, GROUP), {"sample_weight": -torch.ones(900)}, "sample_weight"),
        ((module, X, Y), {"problem": dr.Problem("squared_error() <= 1")}, "of its kind"),
        ((model, frame, None, np.where(GROUP, "M", "F")), {}, "knows no group"),
    ]:
        with pytest.raises(dr.DerandError, match=expected):
            certify(*arguments, **{"problem": PROBLEM} | settings)


def test_rows_with_a_nan_are_counted_in_a_warning(module):
    x = X.clone()
    x[7::100, 2] = torch.nan
    with pytest.warns(dr.DerandWarning, match="9 of the rows hold a NaN, from row 7 on"):
        certify(module, x, Y, GROUP, problem=PROBLEM)
