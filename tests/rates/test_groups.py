"""Groups that gaps leave out: small ones, blank ones, and -1."""

import json
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit, people

import derand_torch as dr
from derand_torch.errors import DerandError, DerandWarning
from derand_torch.fitting.sampling import gather
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels
from derand_torch.training.modules import Linear

pytestmark = pytest.mark.filterwarnings("ignore::derand_torch.errors.DerandWarning")


class Sign:
    classes_ = (0, 1)

    def predict(self, x):
        return (x[:, 0] > 0).astype(int)


def gap_of(groups, accepted, **rules):
    metric = dr.Violation(dr.Problem(dr.demographic_parity(0), **rules))
    metric.update(torch.tensor(accepted) - 0.5, torch.zeros(len(groups)).long(), torch.tensor(groups))
    return metric.compute().item()


def test_minus_one_is_no_group_unless_groups_are_signs():
    assert gap_of([0, 0, 1, 1, -1], [0, 0, 0, 1, 1]) == 0.5
    assert gap_of([-1, -1, 1, 1], [0, 0, 0, 1]) == 0.5
    assert np.isnan(gap_of([-1, 0], [0, 1])) and np.isnan(gap_of([-1], [1]))


def test_a_metric_leaves_out_small_groups_while_two_others_remain():
    groups, accepted = [0, 0, 0, 1, 1, 2], [0, 0, 0, 0, 1, 1]
    assert [gap_of(groups, accepted, min_group=least) for least in (0, 2, 3)] == [1, 0.5, 1]


def test_callbacks_train_on_rows_in_no_group_without_constraining_them():
    x, y, group = people(1500)
    group[x[:, 1] > 1] = -1
    problem = dr.Problem(dr.demographic_parity(0.02))
    _, post = fit(Linear(problem, x, 1), (x, y, group), dr.Auto(), steps=40)
    (model,) = post.models.values()
    first, second, blank = (model(x)[group == code].float().mean() for code in (0, 1, -1))
    assert abs(first - second) <= 0.0201 and blank > first + 0.3

    statement = dr.certify(model, x, y, group, problem=dr.Problem(dr.demographic_parity(0.2)))
    assert (statement.constraints[0].verdict, statement.verdict) == ("holds", "not enough data")
    assert [each.rows for each in statement.caveats if each.about == "groups"] == [(group < 0).sum()]


def test_a_stray_row_blocks_a_proof_until_the_advice_is_taken():
    x = np.random.default_rng(0).normal(size=(4001, 1))
    group = ["north", "south"] * 2000 + ["Other"]
    blocked, proven = (
        dr.certify(Sign(), x, group=group, problem=dr.Problem(dr.demographic_parity(0.1), min_group=least))
        for least in (0, 30)
    )
    assert blocked.verdict == "not enough data" and "task.min_group=30" in blocked.caveats[0].text
    assert proven.verdict == "holds" and "'Other' (1 row)" in str(proven)
    assert proven.constraints[0].value == pytest.approx(abs((x[:4000:2] > 0).mean() - (x[1::2] > 0).mean()))

    too_many = dr.Problem(dr.demographic_parity(0.1), min_group=5000)
    assert dr.certify(Sign(), x, group=group, problem=too_many).verdict == "not enough data"


def test_a_classifier_keeps_blank_and_small_groups_for_the_objective(tmp_path):
    x, y, codes = (each.numpy() for each in people(2000))
    group = np.array(["a", "b"], object)[codes]
    group[is_blank := x[:, 1] > 1] = None
    group[x[:, 1].argsort()[:5]] = "few"
    model = dr.Classifier(constraints=dr.demographic_parity(0.02), min_group=30, blank_is_group=False)
    with pytest.warns(DerandWarning, match=r"left out .* 'few' \(5 rows\)"):
        accepted = model.fit(x, y, group).predict(x)
    assert abs(accepted[group == "a"].mean() - accepted[group == "b"].mean()) <= 0.0201
    assert accepted[is_blank].mean() > accepted[group == "a"].mean() + 0.3

    dr.save(model, tmp_path / "model")
    for same in (model, pickle.loads(pickle.dumps(model)), dr.load(tmp_path / "model")):
        statement = dr.certify(same, x, y, group)
        assert {rate.where.get("group") for rate in statement.rates} == {None, "a", "b"}
        assert any(each.is_partial and each.rows == is_blank.sum() for each in statement.caveats)

    with pytest.raises(DerandError, match="min_group=1,500 leaves no two groups"):
        model.set_params(min_group=1500).fit(x, y, group)


def test_a_sample_does_not_make_a_group_small():
    group = (torch.arange(20_000) < 700).long()
    rows = gather([(Inputs((group[:, None],)), Labels(0 * group, {"group": group}))], 1000, min_group=600)
    assert rows.is_sample and rows.labels.attributes["group"].sum() == 600


def test_a_run_names_the_groups_that_it_leaves_out(derand, table, project):
    frame = pd.read_csv("loans.csv")
    frame.loc[:30, "sex"] = ["Other"] + ["x"] * 10 + [None] * 20
    frame.to_csv("loans.csv", index=False)
    rules = "task.min_group=30", "task.blank_is_group=false"
    code, out, err = derand("train", *table, *rules, "+strategy=threshold", "trainer.max_steps=10", "out=run")
    assert code == 0, err
    assert "'Other' (" in out and "'x' (" in out and "no gap covers them" in out
    (entry,) = json.loads((project / "run/certificate.json").read_text())["strategies"].values()
    assert {rate["where"].get("group") for rate in entry["rates"]} == {None, "Female", "Male"}

    for flags, is_compared in (((), False), (("--min-group", 5), True)):
        assert (
            "tpr(group='x')" in derand("audit", "run/models/threshold", "loans.csv", *flags)[1]
        ) == is_compared


def test_counted_rows_make_a_group_large(derand):
    counts = {"team": ["a", "a", "b", "b", "c", None], "accepted": [0, 1, 0, 1, 1, 1]}
    pd.DataFrame(counts | {"n": [900, 100, 880, 120, 29, 500]}).to_csv("log.csv", index=False)
    log = "log.csv", "--decisions", "accepted", "--groups", "team", "--count", "n"
    rules = "--min-group", 30, "--no-blank-is-group", "--constraint", "demographic_parity(0.1)"
    _, out, err = derand("audit", *log, *rules)
    assert "It is 0.0200" in out and "'c' (29 rows)" in out and "500 rows have no group" in out, err


def test_a_period_names_the_groups_that_its_verdict_leaves_out(derand, project):
    counts = {"team": list("aabbc") * 2, "accepted": [0, 1, 0, 1, 0] * 2, "month": ["May"] * 5 + ["June"] * 5}
    pd.DataFrame(counts | {"n": [900] * 4 + [20] + [900] * 4 + [40]}).to_csv("log.csv", index=False)
    log = "log.csv", "--decisions", "accepted", "--groups", "team", "--count", "n", "--by", "month"
    _, out, err = derand("audit", *log, "--min-group", 30, "--constraint", "four_fifths()", "--out", "audit")
    assert "May: With fewer rows than min_group=30" in out and "June: With" not in out, err
    may, june = pd.read_csv(project / "audit/periods.csv").fillna("").itertuples()
    assert (may.verdict, june.verdict) == ("holds", "fails")
    assert "'c' (20 rows)" in may.left_out and not june.left_out


@pytest.mark.parametrize(
    ("constraint", "others", "advice"),
    [
        ("equal_opportunity(0.02)", ["a", "b"], "task.min_group=21 "),
        ("equal_opportunity(0.02)", ["a", "a"], None),
        (["tpr(group=few) >= tpr()", "gap(fpr()) <= 1"], ["a", "b"], None),
    ],
)
def test_min_group_is_advised_only_where_it_leaves_the_group_out(constraint, others, advice):
    x, y, codes = (each.numpy() for each in people(600))
    group = np.array(others, object)[codes]
    group[:20] = "few"
    with pytest.warns(DerandWarning) as caught:
        dr.Classifier(constraints=constraint).fit(x, y, group)
    (message,) = (str(each.message) for each in caught if "chance alone" in str(each.message))
    assert "group='few'" in message
    assert advice in message if advice else "min_group" not in message
