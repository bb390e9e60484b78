import json
import re
import signal
import socket
import sys
from http.client import HTTPConnection
from pathlib import Path

import pandas as pd
import pytest
from mlflow import MlflowClient
from mlflow.entities import Metric, Param

from derand_torch.app.tracking.dashboard import EXPERIMENT_TAGS, where_served


@pytest.fixture
def record(project):
    """Adds a run to the store, with what `compare` reads of it."""
    client = MlflowClient(f"sqlite:///{project / 'mlruns' / 'mlflow.db'}")
    experiment = client.create_experiment("derand", (project / "artifacts").as_uri(), EXPERIMENT_TAGS)

    def add(objective, sweep=None, status="FINISHED", dataset="loans", **params):
        tags = {"dataset": dataset, "task": "equalized_odds", "objective": "error (lower is better)"}
        run = client.create_run(experiment, tags=tags | ({"sweep": sweep} if sweep else {})).info.run_id
        params = {"dataset": dataset, "strategy": "varbin", "seed": 0} | params
        metrics = [Metric("test/objective", objective, 0, 0), Metric("test/violation", 0.01, 0, 0)]
        client.log_batch(run, metrics, [Param(name, str(value)) for name, value in params.items()])
        client.set_terminated(run, status)

    return add


@pytest.fixture
def compare(derand):
    def run(*arguments):
        code, _, errors = derand("compare", "--csv", "table.csv", *arguments)
        assert code == 0, errors
        return pd.read_csv("table.csv")

    return run


def test_a_real_sweep_is_averaged_over_its_seeds_and_trains_each_once(derand, table, runs):
    sweep = ["strategy=threshold,hashing", "seed=0,1", "trainer.max_steps=10", "out=sweep"]
    code, ending, err = derand("train", *table, "-m", *sweep)
    assert code == 0 and len(re.findall(r"^Training", err, re.M)) == 2
    tracked = runs()
    assert [run.info.status for run in tracked] == ["FINISHED"] * 4
    assert len({(frozenset(run.data.metrics), run.data.tags["sweep"]) for run in tracked}) == 1
    code, printed, _ = derand("compare")
    assert code == 0 and printed.partition("\nPlot:")[0] in ending
    experiment, view = re.search(r"experiments/(\d+)/runs.*ShareKey=(\S+)\n\Z", ending).groups()
    client = MlflowClient("sqlite:///" + str(Path("mlruns/mlflow.db").resolve()))
    client.create_run(experiment, tags={"sweep": "another"})
    state = json.loads(
        json.loads(client.get_experiment(experiment).tags[f"mlflow.sharedViewState.{view}"])["state"]
    )
    assert len(client.search_runs([experiment], state["searchFilter"])) == 4
    assert sorted(state["selectedColumns"])[:2] == ["metrics.`test/objective`", "metrics.`test/violation`"]
    scatter = state["compareRunCharts"][0]
    assert (scatter["xaxis"]["key"], scatter["yaxis"]["key"]) == ("test/violation", "test/objective")
    for strategy in ("threshold", "hashing"):
        results = pd.concat(map(pd.read_csv, Path("sweep").glob(f"*{strategy}*/results.csv")))
        errors = results.query("method == @strategy and split == 'test'")["objective"]
        assert re.search(rf"^{strategy} +2 +{errors.mean():.4f} ± {errors.std():.4f}", printed, re.M)
    assert Path(re.search("Plot: (.*)", printed)[1]).read_bytes().startswith(b"\x89PNG")


def test_the_latest_sweep_is_the_default(record, compare):
    record(0.1, seed=1)
    assert compare()["seeds"].tolist() == [1]
    record(0.2, "first", seed=2)
    record(0.3, "second", seed=3)
    record(0.9, "second", "FAILED", seed=4)
    assert compare()["objective_mean"].tolist() == [0.3]
    assert compare("--sweep", "first")["objective_mean"].tolist() == [0.2]
    assert compare("--all")["objective_mean"].tolist() == pytest.approx([0.2])
    assert compare("--all", "--where", "seed=1")["objective_mean"].tolist() == [0.1]


def test_runs_are_grouped_by_the_settings_that_differ(record, compare, monkeypatch):
    monkeypatch.setattr("derand_torch.app.tracking.comparison._PAGE", 2)
    record(0.9, **{"strategy.clusters": 16})  # repeated below
    for objective, clusters, seed in [(0.1, 16, 0), (0.3, 16, 1), (0.5, 128, 0)]:
        record(objective, seed=seed, out=f"run{objective}", **{"strategy.clusters": clusters})
    record(0.7, strategy="lsh", **{"strategy.clusters": 1024, "strategy.keep": 0.25})
    table = compare()
    assert list(table.columns[3:6]) == ["strategy", "strategy.clusters", "seeds"]
    assert table["strategy.clusters"].tolist() == [1024, 16, 128]
    assert table["objective_mean"].tolist() == pytest.approx([0.7, 0.2, 0.5])


def test_each_dataset_has_its_own_plot_and_names_stay_text(record, compare):
    record(0.1, dataset="=1+1")
    record(0.2, dataset="../$\\odd$")
    assert set(compare()["dataset"]) == {"'=1+1", "../$\\odd$"}
    assert len(list(Path("outputs/compare").glob("*.png"))) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["compare", "--sweep", "frist"], "Did you mean 'first'?"),
        (["compare", "--experiment", "derant"], "Did you mean 'derand'?"),
        (["compare", "--where", "stratgy=varbin"], "Did you mean 'strategy'?"),
        (["compare", "--where", "strategy=varbim"], "Did you mean 'varbin'?"),
        (["compare", "--where", "strategy"], "KEY=VALUE"),
        (["compare", "--split", "val"], "None of these runs has val rows"),
        (["ui", "--port", "70000"], "from 1 to 65535"),
    ],
)
def test_a_mistake_gets_one_line(derand, record, arguments, message):
    record(0.1, "first")
    code, _, errors = derand(*arguments)
    assert (code, errors.count("\n")) == (1, 1)
    assert message in errors


def test_an_empty_store_is_explained(derand):
    assert "No run has finished" in derand("compare")[2]


@pytest.mark.parametrize("command", ["compare", "ui"])
def test_a_missing_store_is_not_created(derand, command):
    (database := Path("mlruns/mlflow.db")).unlink()
    assert "Run `derand train` first" in derand(command)[2]
    assert not database.exists()


def test_the_dashboard_refuses_a_taken_port(derand):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Choose another with --port" in derand("ui", "--port", taken.getsockname()[1])[2]


@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_the_dashboard_serves_the_store_and_ends_with_its_children(start, record, project):
    record(0.25)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    before, process = set(project.iterdir()), start("ui", "--port", port)
    try:
        link = next(line for line in process.stdout if f"http://127.0.0.1:{port}" in line)
        query = json.dumps({"experiment_ids": re.findall(r"experiments/(\d+)/runs", link)})
        connection = HTTPConnection("127.0.0.1", port)
        connection.request("POST", "/api/2.0/mlflow/runs/search", query, {"Content-Type": "application/json"})
        (run,) = json.load(connection.getresponse())["runs"]
        connection.close()
        assert where_served() == (f"http://127.0.0.1:{port}", True)  # where the link after a sweep leads
    finally:
        process.send_signal(signal.SIGTERM)
        process.communicate(timeout=60)  # returns only once every child has let go of the pipe
    assert process.returncode == 0
    assert where_served() == ("http://127.0.0.1:5000", False)
    assert 0.25 in [metric["value"] for metric in run["data"]["metrics"]]
    assert set(project.iterdir()) == before
