"""The application as a user runs it."""

import json
import re

import pandas as pd
import pytest
from fairlearn.metrics import equalized_odds_difference

from derand_torch.app.settings import options

QUICK = ["trainer.max_steps=60", "trainer.enable_progress_bar=false"]


def results(folder):
    return pd.read_csv(f"{folder}/results.csv").set_index(["method", "split"])


def test_the_default_command_meets_its_constraints_on_adult(derand, runs, project):
    code, out, err = derand("train", "+strategy=varbin", "out=run")
    assert code == 0
    assert "Warning" not in out + err and "Training" in err
    found = results("run")
    assert list(found.columns[:4]) == ["objective", "violation", "disparity", "drift"]
    assert found.index.unique("method").tolist() == ["unconstrained", "stochastic", "varbin"]
    assert found.violation["stochastic", "train"] <= 0 < found.violation["unconstrained", "train"]
    assert found.objective["stochastic", "test"] <= 0.159
    assert f"{found.objective['varbin', 'test']:.4f}" in out

    (run,) = runs()
    assert run.info.status == "FINISHED"
    assert run.data.metrics["test/objective"] == pytest.approx(found.objective["varbin", "test"])
    assert run.data.metrics["stochastic/test/violation"] == pytest.approx(
        found.violation["stochastic", "test"]
    )
    assert {"snapshot/objective", "snapshot/violation", "multiplier/1"} <= set(run.data.metrics)
    assert (run.data.params["strategy"], run.data.params["task.slack"]) == ("varbin", "0.02")
    assert run.inputs.dataset_inputs[0].dataset.name == "adult"
    assert {path.name for path in project.iterdir()} == {"mlruns", "outputs", "run"}
    assert pd.read_csv("run/splits.csv").row.tolist() == list(range(32561))


def test_reported_figures_equal_fairlearns_on_the_output_of_predict(derand, table):
    assert derand("train", *table, *QUICK, "out=run")[0] == 0
    frame, test = pd.read_csv("loans.csv"), pd.read_csv("run/splits.csv").query("split == 'test'").row
    found, truth = results("run"), frame.repaid[test] == "yes"
    assert set(found.index.unique("method")) == {"unconstrained", "stochastic", *options("strategy")}
    for strategy in options("strategy"):
        assert derand("predict", f"run/models/{strategy}", "loans.csv", "--out", f"{strategy}.csv")[0] == 0
        decided = pd.read_csv(f"{strategy}.csv").prediction[test] == "yes"
        gap = equalized_odds_difference(truth, decided, sensitive_features=frame.sex[test])
        assert found.objective[strategy, "test"] == pytest.approx((decided != truth).mean())
        assert found.disparity[strategy, "test"] == pytest.approx(gap)
        assert found.violation[strategy, "test"] == pytest.approx(gap - 0.02)
    assert found.violation["auto", "train"] <= 0.001


def test_a_sweep_trains_each_ensemble_once_and_shares_metric_names(derand, table, runs):
    code, _, err = derand(
        "train", "-m", *table, QUICK[0], "strategy=threshold,varbin", "seed=0,1", "out=sweep"
    )
    assert code == 0
    assert len(re.findall(r"^Training", err, re.MULTILINE)) == 2
    tracked = runs()
    assert [run.info.status for run in tracked] == ["FINISHED"] * 4
    assert len({frozenset(run.data.metrics) for run in tracked}) == 1
    assert len({run.data.tags["sweep"] for run in tracked}) == 1


def test_the_same_seed_gives_the_same_run_and_the_cache_follows_the_data(derand, table, project):
    def trains(out, *more):
        code, _, err = derand("train", *table, QUICK[0], "+strategy=hashing", f"out={out}", *more)
        assert code == 0
        return "Training" in err

    assert trains("first") and trains("again", "cache=false") and not trains("cached")
    for name in ("again", "cached"):
        pd.testing.assert_frame_equal(results("first"), results(name), check_exact=True)
    assert trains("faster", "model.lr=0.3")
    pd.read_csv("loans.csv").assign(debt=lambda frame: frame.debt**3).to_csv("loans.csv", index=False)
    assert trains("changed")


def test_conflicting_constraints_give_the_closest_model_marked_unmet(derand, table, runs):
    constraints = "task.constraints=[tpr() >= 0.99, positive_rate() <= 0.1, fpr(sex='Female') <= 0.9]"
    code, out, _ = derand("train", *table, *QUICK, "task=custom", constraints, "strategy=varbin")
    assert code == 0
    assert re.search(r"stochastic .* unmet", out)
    tags = runs()[0].data.tags
    assert tags["constraints"] == tags["stochastic/constraints"] == "unmet"
    for text in (tags["stochastic/unmet"], out.split("Unmet:")[1]):
        assert "tpr() >= 0.99" in text and "positive_rate() <= 0.1" in text and "fpr" not in text


@pytest.mark.parametrize(
    "overrides",
    [
        ["task=roc_matching", "dataset.protected=Female", "model=mlp", "strategy=auto"],
        ["task=histogram_matching", "dataset.protected=female", "dataset.target=income", "strategy=balanced"],
        [
            "task=demographic_parity",
            "solver=proxy",
            "trainer.max_steps=400",
            "batch_size=256",
            "strategy=lsh",
        ],
        [
            "task=equal_opportunity",
            "model=thresholds",
            "model.score=income",
            "model.by_group=true",
            "strategy=draw",
        ],
        [
            "task=custom",
            "task.constraints=four_fifths()",
            "task.objective=tpr() - fpr()",
            "strategy=best_iterate",
        ],
        ["task.slack=0.2", "task.confidence=0.9", "strategy=hashing", "strategy.seeds=8"],
        ["search.lr=[0.0,0.1]", "search.step_size=[0.3,0.6]", "strategy=varbin", "strategy.clusters=8"],
    ],
    ids=lambda overrides: overrides[0],
)
def test_every_kind_of_run_meets_its_constraints(derand, table, overrides, project):
    code, _, err = derand("train", *table, "out=run", *overrides)
    assert code == 0, err
    found = results("run")
    assert found.violation["stochastic", "train"] <= 0
    assert found.objective["stochastic", "train"] != found.objective["unconstrained", "train"]
    assert json.loads((project / "run" / "certificate.json").read_text())


def test_abalone_defaults_to_the_g_mean(derand, runs):
    assert derand("train", "dataset=abalone", "strategy=hashing", "out=run")[0] == 0
    assert runs()[0].data.params["solver"] == "frank_wolfe"
    found = results("run").objective
    assert found["stochastic", "train"] > max(0.28, found["unconstrained", "train"])


def test_a_point_of_the_frontier_is_saved_without_training_again(derand, table):
    assert derand("train", *table, "strategy=varbin", "out=tight")[0] == 0
    code, _, err = derand("train", *table, "strategy=varbin", "frontier.at=0.1", "out=loose")
    assert code == 0 and "Training" not in err
    frontier = pd.read_csv("tight/frontier.csv").query("split == 'train'").set_index("slack")
    assert (frontier.objective.diff().dropna() <= 1e-6).all() and (
        frontier.disparity <= frontier.index + 1e-6
    ).all()
    assert results("loose").objective["stochastic", "train"] == pytest.approx(frontier.objective[0.1])
    assert frontier.objective[0.1] < frontier.objective[0.02]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("+stratgy=varbin", "Did you mean 'strategy'?"),
        ("+strategy=varbim", "Did you mean 'varbin'?"),
        ("+strategy=[hashing,varbin]", "-m strategy=hashing,varbin"),
        ("task.slak=0.1", "Did you mean 'task.slack'?"),
        ("strategy.cluster=4", "Did you mean 'strategy.clusters'?"),
        ("trainer.max_step=4", "Did you mean 'trainer.max_steps'?"),
        ("dataset=adlt", "Did you mean 'adult'?"),
        ("model.hidden=[3]", "has no setting 'hidden'"),
        ("varbin", "Write key=value"),
        ("seed=0,1", "multirun"),
        ("seed=x", "seed must be a whole number"),
        ("task.slack=-1", "0 or more"),
        ("task.slack=big", "must be a number"),
        ("task.slack=2", "For 2%, write 0.02"),
        ("task.constraints=four_fifths()", "Add task=custom"),
        ("task=roc_matching", "dataset.protected"),
        ("dataset.groups=[]", "dataset.groups"),
        ("dataset.positive=>50K", "'>50K'"),
        ("trainer.accelerator=abacus", "abacus"),
        ("model.lr=1e38", "diverged"),
    ],
)
def test_a_mistake_ends_in_one_line(derand, table, runs, override, message):
    code, _, err = derand("train", *table, QUICK[1], override)
    assert code != 0
    assert err.count("\n") == 1 and message in err
    assert all(run.info.status == "FAILED" for run in runs())


def test_an_earlier_run_is_replaced_only_on_request(derand, table, project):
    command = ["train", *table, *QUICK, "out=run"]
    assert derand(*command, "strategy=varbin")[0] == 0
    (project / "run" / "notes.txt").write_text("mine")
    code, _, err = derand(*command, "strategy=hashing")
    assert code != 0 and "overwrite=true" in err
    assert derand(*command, "strategy=hashing", "overwrite=true")[0] == 0
    assert [path.name for path in (project / "run" / "models").iterdir()] == ["hashing"]
    assert (project / "run" / "notes.txt").read_text() == "mine"
