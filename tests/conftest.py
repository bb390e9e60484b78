import gc
import os
import shutil
import signal
import subprocess
import sys

import pytest

from derand_torch.app.cli import collect_less_garbage

collect_less_garbage()
os.environ |= {"MLFLOW_DISABLE_TELEMETRY": "true", "ORT_DISABLE_TELEMETRY": "1", "OMP_NUM_THREADS": "1"}
os.environ.pop("MLFLOW_TRACKING_URI", None)


def pytest_collection_finish():
    """What the tests have imported stays to the end, so no collection need look at it again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def own_environment():
    """MLflow writes its tracking address into the environment, which would redirect every later test."""
    before = dict(os.environ)
    yield
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory):
    """Creating MLflow's tables takes seconds, so it is done once."""
    from mlflow import MlflowClient

    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    MlflowClient(f"sqlite:///{path}")
    return path


@pytest.fixture
def project(tmp_path, monkeypatch, empty_database):
    """An empty working directory, but for the database."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mlruns").mkdir()
    shutil.copy(empty_database, tmp_path / "mlruns" / "mlflow.db")
    return tmp_path


@pytest.fixture
def derand(project, capsys, no_plots):
    """Runs the command in this process, and returns its exit code, stdout and stderr."""
    from derand_torch.app.cli import main

    def run(*arguments):
        capsys.readouterr()
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code or 0
        if isinstance(code, str):
            print(code, file=sys.stderr)
        return (1 if isinstance(code, str) else code), *capsys.readouterr()

    return run


@pytest.fixture
def no_plots(monkeypatch):
    """Drawing is a quarter of a small run, so a test that looks at plots asks for `with_plots`."""
    from derand_torch.app.output import plots

    draw_all = plots.draw_all
    monkeypatch.setattr(plots, "draw_all", lambda outcome: {})
    return draw_all


@pytest.fixture
def with_plots(no_plots, monkeypatch):
    monkeypatch.setattr("derand_torch.app.output.plots.draw_all", no_plots)


def hear_ctrl_c():
    """A test runner in the background ignores SIGINT, and its children would too."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


@pytest.fixture
def start(project):
    """Starts the command in a process of its own."""
    started = []

    def run(*arguments):
        command = [sys.executable, "-m", "derand_torch", *map(str, arguments)]
        started.append(
            subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, preexec_fn=hear_ctrl_c
            )
        )
        return started[-1]

    yield run
    for process in started:
        process.kill()
        process.wait()


@pytest.fixture
def runs(project):
    """The tracked runs, oldest first."""
    from mlflow import MlflowClient

    def search():
        client = MlflowClient(f"sqlite:///{project / 'mlruns' / 'mlflow.db'}")
        experiments = [each.experiment_id for each in client.search_experiments()]
        return client.search_runs(experiments, order_by=["attributes.start_time ASC"])

    return search


@pytest.fixture
def table(project):
    """Writes loans.csv, and returns the overrides that train on it."""
    import pandas as pd
    from helpers import people  # imports torch, which must see the settings above

    x, y, group = people(1800)
    frame = pd.DataFrame(x.numpy().round(3), columns=["income", "savings", "age", "debt", "tenure"])
    frame["sex"] = [["Female", "Male"][code] for code in group]
    frame["repaid"] = [["no", "yes"][label] for label in y]
    frame.to_csv("loans.csv", index=False)
    return ["dataset=table", "dataset.path=loans.csv", "dataset.target=repaid", "dataset.groups=[sex]"]


@pytest.fixture(scope="session")
def adult():
    from derand_torch.datasets import named_source
    from derand_torch.encoding.prepare import prepare

    return prepare(named_source("adult"), seed=0)
