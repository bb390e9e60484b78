"""Row weights and costs, at the entry points."""

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import fit, people

import derand_torch as dr
from derand_torch.fitting.sampling import gather
from derand_torch.kernels.inputs import Inputs
from derand_torch.rates.labels import Labels

X, Y, GROUP = people(900)
TIMES = torch.randint(4, (900,), generator=torch.Generator().manual_seed(1))


def measured(metric, problem, *columns, **named):
    metric = metric(problem)
    metric.update(*columns, **named)
    return metric.compute().item()


@pytest.mark.parametrize("constraint", ["equalized_odds(0.02)", "precision() >= 0.9", "fnr(group=0) <= 0.1"])
def test_whole_weights_give_the_figures_and_loss_of_repeated_rows(constraint):
    problem = dr.Problem(constraint, objective=dr.cost(fn=5, fp=1))
    columns = X[:, 0].double(), Y, GROUP
    repeated = [column.repeat_interleave(TIMES) for column in columns]
    for metric in (dr.Objective, dr.Violation):
        assert measured(metric, problem, *columns, sample_weight=TIMES) == pytest.approx(
            measured(metric, problem, *repeated)
        )
    assert problem(*columns, sample_weight=TIMES).item() == pytest.approx(problem(*repeated).item())


def test_the_new_rates_are_what_they_say():
    accepted, positive = X[:, 0] > 0, Y == 1
    expected = {
        "fnr()": (~accepted[positive]).double().mean(),
        "tnr()": (~accepted[~positive]).double().mean(),
        "cost(fn=5, fp=0.5)": (5 * (positive & ~accepted) + 0.5 * (accepted & ~positive)).double().mean(),
    }
    for text, value in expected.items():
        assert measured(dr.Objective, dr.Problem(objective=text), X[:, 0], Y) == pytest.approx(value.item())


@pytest.mark.parametrize("solver", ["lp", "proxy"])
def test_the_shipped_model_meets_the_weighted_constraints(solver):
    weight = torch.where(X[:, 2] > 0, 1.0, 8.0) * torch.where((Y == 1) & (GROUP == 0), 4.0, 1.0)
    problem = dr.Problem(dr.demographic_parity(0.02))
    batch = X, Y, {"group": GROUP, "sample_weight": weight}
    post = fit(dr.Linear(problem, X), batch, dr.Auto(), lagrangian=dr.Lagrangian(solver))[1]
    decided = post.models["auto"](X).double()
    weighted = [np.average(decided[own], weights=weight[own]) for own in (GROUP == 0, GROUP == 1)]
    assert abs(weighted[0] - weighted[1]) <= 0.02
    assert abs(decided[GROUP == 0].mean() - decided[GROUP == 1].mean()) > 0.1


def test_the_units_of_a_cost_do_not_matter():
    def decisions(unit):
        problem = dr.Problem(dr.demographic_parity(0.02), objective=dr.cost(fn=4 * unit, fp=unit))
        model = dr.from_scorer(
            lambda rows: rows[:, 1] + rows[:, 0], X.numpy(), Y, GROUP, problem=problem, by_group=True
        )
        return model.probabilities(X.numpy(), GROUP)

    assert decisions(1e5) == pytest.approx(decisions(1), abs=1e-4)


def test_a_sample_keeps_each_cells_total_weight():
    labels = Labels.of(Y, GROUP, sample_weight=TIMES)
    sample = gather([(Inputs((X,)), labels)], max_rows=100).labels
    totals = [(2 * each.y + each.attributes["group"]).bincount(each.weight) for each in (labels, sample)]
    assert len(sample) < 200 and torch.allclose(*totals)


@pytest.mark.parametrize(
    ("wrong", "message"), [(-1.0, "-1 in row 7"), (float("nan"), "nan in row 7"), (0, "every")]
)
def test_a_bad_weight_is_named_with_its_row(wrong, message):
    weight = torch.ones(900).index_fill(0, torch.tensor(7), wrong) * bool(wrong)
    with pytest.raises(dr.DerandError, match=message):
        dr.Derandomize().fit([torch.nn.Linear(5, 1)], [1], X, Y, problem=dr.Problem(), sample_weight=weight)


def test_a_column_that_no_rate_names_is_pointed_out():
    with pytest.warns(dr.DerandWarning, match="'weight', so it has no effect.*sample_weight="):
        fit(dr.Linear(dr.Problem(), X), (X, Y, {"weight": TIMES / 3}), steps=2)


def test_the_best_possible_recall_gets_no_warning(recwarn):
    problem = dr.Problem(dr.positive_rate() <= 0.02, objective=dr.tpr())
    fit(dr.Linear(problem, X), (X, Y, GROUP), steps=30)
    assert not [each for each in recwarn if each.category is dr.DerandWarning]


def test_a_weighted_runs_figures_are_those_of_its_decisions_on_repeated_rows(derand, table):
    frame = pd.read_csv("loans.csv").round(1)  # scikit-learn is slow to bin many weighted values
    frame["times"] = np.random.default_rng(0).integers(1, 5, len(frame))
    frame.to_csv("loans.csv", index=False)
    assert (
        derand("train", *table, "model=boosted", "dataset.weight=times", "strategy=auto", "out=run")[0] == 0
    )
    frame["yes"] = dr.load("run/models/auto").predict(frame) == "yes"
    frame["split"] = pd.read_csv("run/splits.csv").split
    found = pd.read_csv("run/results.csv").query("method == 'auto'").set_index("split")
    for split, rows in frame.loc[frame.index.repeat(frame.times)].groupby("split"):
        rates = rows.groupby(["repaid", "sex"]).yes.mean().unstack()
        assert found.objective[split] == pytest.approx((rows.yes != (rows.repaid == "yes")).mean())
        assert found.disparity[split] == pytest.approx((rates.Male - rates.Female).abs().max())


def test_a_cost_is_certified_in_its_own_units():
    post = dr.Derandomize(dr.Threshold())
    model = post.fit([torch.nn.Linear(5, 1)], [1], X)["threshold"]
    each_row = 500.0 * ((Y == 1) & (model(X) == 0)) + 100.0 * ((Y == 0) & (model(X) == 1))
    error = (each_row.std() / len(Y) ** 0.5).item()
    (check,) = dr.certify(model, X, Y, problem=dr.Problem("cost(500, 100) <= 450")).constraints
    assert check.value == pytest.approx(each_row.mean().item())
    assert 1.6 * error < check.proven - check.value < 4 * error
