"""The application as a user runs it."""

import io
import json
import re
import shutil
import sys

import pandas as pd
import pytest
from fairlearn.metrics import equalized_odds_difference
from mlflow import MlflowClient

from derand_torch.app.cli import main
from derand_torch.app.output.files import planned_files
from derand_torch.app.output.folder import files_in, own_files
from derand_torch.app.settings.files import options
from derand_torch.app.tracking.store import tracking_uri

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
    strategies = options("strategy").keys() - {"distill"}
    assert set(found.index.unique("method")) == {"unconstrained", "stochastic", *strategies}
    for strategy in strategies:
        assert derand("predict", f"run/models/{strategy}", "loans.csv", "--out", f"{strategy}.csv")[0] == 0
        decided = pd.read_csv(f"{strategy}.csv").prediction[test] == "yes"
        gap = equalized_odds_difference(truth, decided, sensitive_features=frame.sex[test])
        assert found.objective[strategy, "test"] == pytest.approx((decided != truth).mean())
        assert found.disparity[strategy, "test"] == pytest.approx(gap)
        assert found.violation[strategy, "test"] == pytest.approx(gap - 0.02)
    assert found.violation["auto", "train"] <= 0.001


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


def test_conflicting_constraints_give_the_closest_model_marked_unmet(derand, table, runs, project):
    constraints = "task.constraints=[tpr() >= 0.99, positive_rate() <= 0.1, fpr(sex='Female') <= 0.9]"
    command = ["train", *table, *QUICK, "task=custom", constraints, "strategy=varbin"]
    code, out, err = derand(*command, "fail_on=[unmet,fails,unproven]", "out=run")
    assert code == 3 and "unmet and fails and unproven" in err
    assert (project / "run" / "report.html").exists()
    assert re.search(r"stochastic .* unmet", out)
    tags = runs()[0].data.tags
    assert tags["constraints"] == tags["stochastic/constraints"] == "unmet"
    for text in (tags["stochastic/unmet"], out.split("Unmet:")[1]):
        assert "tpr() >= 0.99" in text and "positive_rate() <= 0.1" in text and "fpr" not in text

    code, _, err = derand(*command, "-m", "fail_on=[],unmet")
    assert code == 3 and "Job 1" in err and "Job 0" not in err
    assert {run.info.status for run in runs()} == {"FINISHED"}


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


@pytest.mark.parametrize(
    "settings",
    [
        ["model=linear"],
        ["model=boosted"],
        ["model=thresholds", "model.score=income", "task.confidence=0.7", "task=demographic_parity"],
    ],
    ids=lambda settings: settings[0],
)
def test_the_frontier_has_the_figures_of_a_run_at_each_slack(derand, table, settings):
    command = ["train", *table, "strategy=threshold", *settings]
    assert derand(*command, "out=tight")[0] == 0
    code, _, err = derand(*command, "frontier.at=0.1", "out=loose")
    assert code == 0 and "Training" not in err
    runs = {"tight": 0.02, "loose": 0.1}
    if settings == ["model=boosted"]:  # only a network's training depends on the slack
        assert derand(*command, "task.slack=0.1", "cache=false", "out=anew")[0] == 0
        runs["anew"] = 0.1
    frontier = pd.read_csv("tight/frontier.csv").set_index(["slack", "split"]).drop(columns="members")
    for out, slack in runs.items():
        pd.testing.assert_frame_equal(results(out).loc["stochastic", frontier.columns], frontier.loc[slack])
    on_train = frontier.xs("train", level="split")
    assert on_train.objective[0.1] < on_train.objective[0.02]
    if settings == ["model=linear"]:
        assert (on_train.objective.diff().dropna() <= 1e-6).all() and (on_train.violation <= 1e-6).all()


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
        ("fail_on=[unmett]", "Did you mean 'unmet'?"),
        ("dataset.target=${cost:k}", "write \\${ in its place"),
        ("model.lr=1e38", "diverged"),
    ],
)
def test_a_mistake_ends_in_one_line(derand, table, runs, override, message):
    code, _, err = derand("train", *table, QUICK[1], override)
    assert code != 0
    assert err.count("\n") == 1 and message in err
    assert all(run.info.status == "FAILED" for run in runs())


@pytest.mark.usefixtures("with_plots")
def test_only_a_runs_own_files_are_replaced_and_tracked(derand, table, project, runs):
    for name in ("models/mine.pkl", "plots/mine.png"):
        (project / name).parent.mkdir()
        (project / name).write_text("mine")
    (project / "results.csv").write_text("mine")
    command = ["train", *table, *QUICK, "out=."]
    code, _, err = derand(*command, "overwrite=true")
    assert code == 1 and "results.csv is in the way" in err and not runs()
    (project / "results.csv").rename(project / "my results.csv")

    assert derand(*command, "strategy=varbin")[0] == 0
    assert "overwrite=true" in derand(*command, "strategy=varbin")[2]
    assert derand(*command, "strategy=hashing", "overwrite=true")[0] == 0
    assert {path.name for path in (project / "models").iterdir()} == {"hashing", "mine.pkl"}
    assert (project / "plots" / "mine.png").read_text() == "mine"

    run = runs()[-1]
    uploaded = files_in(project / "mlruns" / "artifacts" / run.info.run_id / "artifacts")
    assert [name for name in uploaded if not name.startswith("model/")] == own_files(project)
    assert set(own_files(project)) <= set(planned_files(["hashing"]))

    client = MlflowClient(tracking_uri())
    model = client.get_logged_model(run.outputs.model_outputs[0].model_id)
    assert (str(model.status), model.params["strategy"]) == ("READY", "hashing")
    figures = {metric.key: metric.value for metric in model.metrics}
    assert figures["test/objective"] == pytest.approx(results(".").objective["hashing", "test"])


def test_a_sweep_names_every_job_that_failed(derand, table):
    code, out, err = derand("train", "-m", *table, *QUICK, "strategy=draw", "task.slack=-1,0.1,7")
    assert code == 1 and "1 finished run," in out
    assert re.search(
        r"2 of 3 jobs failed.\nJob 0 task.slack=-1: .*0 or more.*\nJob 2 task.slack=7: .*7%", err
    )


def test_the_advice_on_a_missed_constraint_works(derand, table):
    command = ["train", *table, *QUICK, "+strategy=draw", "fail_on=unmet", "out=run"]
    code, out, _ = derand(*command)
    assert code == 3 and "Warning: draw" not in out
    assert derand(*command, re.search(r"Try (\S+),", out)[1], "overwrite=true")[0] == 0


def test_odd_names_in_an_odd_folder_on_an_old_terminal(table, project, monkeypatch):
    (folder := project / "My%20Project é").mkdir()
    shutil.copytree("mlruns", folder / "mlruns")
    frame = pd.read_csv("loans.csv").replace({"repaid": {"yes": "przyjęty", "no": "否"}})
    frame.rename(columns={"repaid": "cost ${k}", "sex": "1_2"}).to_csv(folder / "1.10", index=False)
    monkeypatch.chdir(folder)
    (folder / "2024_01_05").mkdir()
    monkeypatch.setattr(
        sys, "stdout", io.TextIOWrapper(printed := io.BytesIO(), "cp1252", write_through=True)
    )
    names = [
        "dataset.path=1.10",
        "dataset.target=cost ${k}",
        "dataset.positive=przyjęty",
        "dataset.groups=[1_2]",
    ]
    assert main(["train", "dataset=table", *names, *QUICK, "strategy=draw", "out=2024_01_05"]) == 0
    assert main(["compare"]) == 0
    assert b"przyj\\u0119ty" in printed.getvalue()
    assert main(["predict", "2024_01_05/models/draw", "1.10"]) == 0
    assert set(printed.getvalue().split()[-1800:]) == {"przyjęty".encode(), "否".encode()}
    assert {path.name for path in project.iterdir()} == {"loans.csv", "mlruns", folder.name}
    assert list(folder.glob("mlruns/artifacts/*/artifacts/results.csv"))
