"""`+strategy=distill` and retraining, through the command."""

import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import derand_torch as dr
from derand_torch.app.output.recommendation import _advice_on_a_miss

PARITY = ["task=demographic_parity", "task.slack=0.03", "+strategy=distill"]


def lines_under(heading, folder="run"):
    """The cells of the report's table after that heading."""
    page = Path(folder, "report.html").read_text(encoding="utf-8")
    table = page.partition(heading)[2].partition("</table>")[0]
    lines = (re.findall(r"<td.*?>(?:<bdi>)?([^<]*)", line) for line in table.split("<tr>"))
    return {first: [cell.strip() for cell in cells] for first, *cells in filter(None, lines)}


@pytest.mark.parametrize("model", ["boosted", "linear"])
def test_a_run_is_monotone_and_its_report_names_the_proxy(derand, project, model):
    random = np.random.default_rng(0)
    sex = random.integers(2, size=2400)
    loans = pd.DataFrame({"income": random.normal(sex), "debt": random.normal(size=2400), "sex": sex})
    loans["zip"] = random.normal(3 * sex)
    loans["repaid"] = (2 * loans.income - loans.debt + random.logistic(size=2400) > 1).astype(int)
    loans.to_csv("loans.csv", index=False)
    table = ["dataset=table", "dataset.path=loans.csv", "dataset.target=repaid", "dataset.groups=[sex]"]
    code, out, _ = derand("train", *table, *PARITY, f"model={model}", "model.monotone={debt:-1}", "out=run")
    assert code == 0 and "meets its constraint" in out

    loaded = dr.load("run/models/distill")
    margins = [loaded.decision_function(loans[:200].assign(debt=debt)) for debt in np.linspace(-4, 4, 20)]
    assert (np.diff(margins, axis=0) <= 0).all()
    assert next(iter(lines_under("Which columns the correction leans on"))) == "zip"

    test = loans[pd.read_csv("run/splits.csv").split == "test"]
    rows, up, down = (int(cell.split()[0]) for cell in lines_under("Who moves across the cut")["“0”"])
    assert rows == (test.sex == 0).sum() and up > down


def test_a_retrain_may_take_the_place_of_its_previous_model(derand, table):
    assert derand("train", *table, "task=demographic_parity", "+strategy=varbin", "out=run")[0] == 0
    loans = pd.read_csv("loans.csv")
    before = dr.load("run/models/varbin").predict(loans)
    retrain = ["model=boosted", "model.previous=run/models/varbin", "model.max_flips=0.04"]
    code, out, _ = derand("train", *table, "task=demographic_parity", *retrain, "out=run", "overwrite=true")
    assert code == 0 and "dataset.split=COLUMN" in out

    flipped = pd.Series(dr.load("run/models/auto").predict(loans) != before)
    share = flipped.groupby(pd.read_csv("run/splits.csv").split).mean()
    assert 0 < share["train"] <= 0.04
    assert f"{share['train']:.2%} of the training rows and {share['test']:.2%} of the test rows" in out


def test_a_retrain_reads_its_table_as_the_previous_model_did(derand, table):
    loans = pd.read_csv("loans.csv")
    loans.loc[::6, "income"] = -999
    loans["debt"] = loans.debt.round().astype(int)
    loans.to_csv("loans.csv", index=False)
    train = ["train", *table, *PARITY, "model=boosted"]
    assert derand(*train, "dataset.missing=[-999]", "dataset.types={debt:category}", "out=old")[0] == 0
    old = dr.load("old/models/distill")
    retrain = [*train, "model.previous=old/models/distill", "model.max_flips=0.04", "seed=1"]
    out = derand(*retrain, "out=run")[1]

    new = dr.load("run/models/distill")
    flipped = (new.predict(loans) != old.predict(loans))[pd.read_csv("run/splits.csv").split == "train"]
    assert f"{flipped.mean():.2%} of the training rows and" in out
    assert [each.type for each in new.schema.features if each.column == "debt"] == ["category"]

    X = loans.drop(columns=["sex", "repaid"])
    model = dr.Classifier(None, dr.demographic_parity(0.03), previous=old, max_flips=0.04)
    with pytest.warns(
        dr.DerandWarning, match="reads 'debt' as a category, and this table has it as a number"
    ):
        model.fit(X, loans.repaid, loans.sex)
    assert (model.predict(X) != old.predict(X)).mean() == pytest.approx(model._model.module.origin["flips"])

    out = derand(*retrain, "dataset.missing=[0]", "out=other")[1]
    assert "does not read '0' as missing" in " ".join(out.split())


def test_an_audit_knows_the_training_table_after_its_labels_have_come(derand, table):
    loans = pd.read_csv("loans.csv")
    loans[:900].assign(repaid=loans.repaid.mask(loans.index % 5 == 0)).to_csv("loans.csv", index=False)
    assert (
        derand("train", *table, *PARITY, "model=boosted", "dataset.skip_unlabelled=true", "out=run")[0] == 0
    )
    audit = ["audit", "run/models/distill", "later.csv", "--against", "run/models/distill", "--top", "0"]
    for rows, is_reused in ((loans, True), (loans[::-1], True), (loans[900:], False)):
        rows.to_csv("later.csv", index=False)
        said = derand(*audit)[2]
        assert ("the model was trained on" in said) == ("the old model was trained on" in said) == is_reused


def test_the_unconstrained_model_does_not_depend_on_the_confidence(derand, table):
    train = [
        "train",
        *table,
        "model=boosted",
        "task.objective='cost(fn=5)'",
        "task.slack=0.3",
        "+strategy=auto",
    ]
    baselines = []
    for confidence in ("null", "0.9"):
        assert derand(*train, f"task.confidence={confidence}", f"out=at-{confidence}")[0] == 0
        results = pd.read_csv(f"at-{confidence}/results.csv", index_col="method")
        baselines.append(results.objective["unconstrained"].tolist())
    assert baselines[0] == baselines[1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model=mlp"], "cannot turn model=mlp"),
        (["task=roc_matching", "dataset.protected=Female"], "has 8 heads"),
        (["dataset.use_groups=true"], "does not read the group"),
        (["model.monotone={incme:1}"], "income"),
        (["model.max_flips=2"], "model.max_flips must be"),
        (["model.previous=absent", "model.max_flips=0.01"], "absent"),
    ],
)
def test_refusals_come_before_training(derand, table, runs, settings, message):
    code, _, error = derand("train", *table, "+strategy=distill", *settings)
    assert code == 1 and message in error
    assert not runs()


def test_a_miss_that_smoothing_caused_is_not_blamed_on_the_strategy():
    outcome = SimpleNamespace(
        models={"distill": None},
        meet_smoothed={"stochastic", "distill"},
        unmet=lambda method: ["gap(tpr()) <= 0.05"] * (method == "distill"),
    )
    assert "task.smoothing=false" in _advice_on_a_miss(outcome)
    outcome.meet_smoothed = {"stochastic"}
    assert "the strategy lost that" in _advice_on_a_miss(outcome)


def test_a_constant_model_of_a_rare_label_is_blamed_on_the_limits_if_they_caused_it(derand, table):
    loans = pd.read_csv("loans.csv")
    is_rare = (loans.savings > loans.savings.quantile(0.8)) & (loans.sex == "Male")
    loans.assign(repaid=is_rare, age=loans.sex == "Male").to_csv("loans.csv", index=False)
    out = derand(
        "train", *table, "task=demographic_parity", "task.slack=0", "model=boosted", "+strategy=distill"
    )[1]
    assert "The limits leave too little room" in " ".join(out.split())
