"""What users stored with release 0.1.0, or wrote against it. Its folder is never written again."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from helpers import BLOCK, run_examples, trainer
from promises import programs

import derand_torch as dr

FOLDER = Path(__file__).with_name("release-0.1.0")
ROOT = Path(__file__).parents[2]
LOANS = pd.read_csv(FOLDER / "loans.csv")
DECISIONS = pd.read_csv(FOLDER / "loans-decisions.csv").prediction.tolist()
OF_OWN_MODULE = json.loads((FOLDER / "own-module.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore::derand_torch.DerandWarning")


def digits(model):
    return "".join(map(str, model(torch.tensor(programs.X).float()).tolist()))


def test_a_logged_mlflow_model_decides_as_it_did(tmp_path, monkeypatch):
    """Its zip of the package's code is not kept here, since an installed package takes precedence."""
    import mlflow.pyfunc

    monkeypatch.chdir(tmp_path)  # older versions of MLflow make a database where they load a model
    model = mlflow.pyfunc.load_model(str(shutil.copytree(FOLDER / "mlflow-model", "model")))
    assert list(model.predict(LOANS.fillna({"town": ""}))) == DECISIONS


def test_a_runs_config_repeats_the_run(derand):
    shutil.copy(FOLDER / "loans.csv", "loans.csv")
    shutil.copy(FOLDER / "config.yaml", "earlier.yaml")
    code, _, err = derand("train", "--config-dir", ".", "--config-name", "earlier")
    assert code == 0, err
    assert dr.load("run/models/varbin").predict(LOANS).tolist() == DECISIONS
    earlier = pd.read_csv(FOLDER / "results.csv")
    pd.testing.assert_frame_equal(pd.read_csv("run/results.csv")[earlier.columns], earlier, atol=1e-5)


def test_a_lightning_checkpoint_gives_its_models_again():
    post = dr.Derandomize(dr.VarBin(seed=1), dr.Hashing(seed=2))
    runner = trainer(dr.Lagrangian(every=3), post, max_epochs=10)
    runner.fit(
        programs.Scorer(),
        programs.loader(),
        ckpt_path=FOLDER / "own-module.ckpt",
        weights_only=True,
    )
    assert {name: digits(model) for name, model in post.models.items()} == OF_OWN_MODULE


def test_a_lightning_checkpoint_trains_on():
    lagrangian = dr.Lagrangian(every=3)
    runner = trainer(lagrangian, max_epochs=12)
    runner.fit(
        programs.Scorer(),
        programs.loader(),
        ckpt_path=FOLDER / "own-module.ckpt",
        weights_only=True,
    )
    assert [point["step"] for point in lagrangian.history] == list(range(3, 37, 3))


def test_a_model_of_a_users_network_decides_as_it_did():
    assert digits(dr.load(FOLDER / "own-module", network=programs.Scorer())) == OF_OWN_MODULE["varbin"]


def test_seeded_wrappers_decide_as_they_did():
    found = programs.wrapped_decisions()
    expected = json.loads((FOLDER / "wrapped.json").read_text())
    assert [name for name in expected if found[name] != expected[name]] == []


@pytest.mark.parametrize("page", sorted((FOLDER / "examples").iterdir()), ids=lambda page: page.name)
def test_the_examples_of_its_manual_run(page, derand):
    blocks = BLOCK.findall(page.read_text(encoding="utf-8"))
    today = ROOT / page.name if page.name == "README.md" else ROOT / "docs" / page.name
    if today.exists() and BLOCK.findall(today.read_text(encoding="utf-8"))[: len(blocks)] == blocks:
        pytest.skip("Today's page starts with the same examples, and test_docs.py runs those.")
    run_examples(page, derand)
