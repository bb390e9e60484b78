"""A user's own module, dataset or strategy in the application, and tuning."""

import sys

import pandas as pd
import pytest

import derand_torch as dr

MINE = """
import pandas as pd
from torch import nn

import derand_torch as dr


def loans(path, most):
    return pd.read_csv(path).head(most)


class Net(nn.Sequential):
    def __init__(self, features, outputs, width):
        super().__init__(nn.Linear(features, width), nn.Tanh(), nn.Linear(width, outputs))


class Heaviest(dr.Strategy):
    def fit(self, ensemble, data):
        return self.member(ensemble, int(ensemble.weights.argmax()))
"""
QUICK = ["trainer.max_steps=12", "task.slack=0.1"]


@pytest.fixture
def mine(project, monkeypatch):
    (project / "mine.py").write_text(MINE)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    sys.modules.pop("mine", None)


def test_a_module_a_dataset_and_a_strategy_of_ones_own(derand, table, mine):
    own = ["model._target_=mine.Net", "model.width=3", "strategy._target_=mine.Heaviest"]
    own += ["dataset._target_=mine.loans", "dataset.most=1000", *table[1:]]
    code, _, err = derand("train", *own, *QUICK, "out=run")
    assert code == 0, err
    assert len(pd.read_csv("run/splits.csv")) == 1000
    loans = pd.read_csv("loans.csv")
    model = dr.load("run/models/heaviest", network=sys.modules["mine"].Net(5, 1, 3))
    assert (model.predict(loans) == loans.repaid).mean() > 0.65


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model._target_=mine.Nett", "can be imported"),
        ("model._target_=mine.Net", "'width'"),
        ("dataset._target_=builtins.object", "must return a pandas DataFrame"),
    ],
)
def test_mistakes_are_named(derand, table, mine, override, message):
    code, _, err = derand("train", *table, override, "strategy=threshold")
    assert code == 1
    assert message in err


def test_an_optuna_sweep_names_its_best_trial(derand, table, runs):
    pytest.importorskip("optuna")
    sweep = ["-m", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "model.lr=interval(0.001,0.3)"]
    code, out, err = derand("train", *sweep, *table, *QUICK, "strategy=threshold")
    assert code == 0, err
    figures = {
        run.data.params["model.lr"]: run.data.metrics["val/objective"]
        + 10 * max(0, run.data.metrics["val/violation"])
        for run in runs()
    }
    assert len(figures) == 2
    assert f"{min(figures.values()):.4f}" in out.partition("Best of 2 trials")[2]
    assert any(f"model.lr={lr}." in out for lr in figures if figures[lr] == min(figures.values()))
